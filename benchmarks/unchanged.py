"""Record the digests, risks and measures of every layout and learner, to show that a redesign has
changed none. It uses only the public functions, so it runs on any checkout.

    PYTHONPATH=EARLIER/src python benchmarks/unchanged.py record.json
    python benchmarks/unchanged.py record.json [WORD...]

The first call writes the record, and a later one compares with it. WORDs choose cases by name.
"""

import json
import logging
import os
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import polars as pl

import secondsite

DATA = Path(os.environ["SECONDSITE_DATA"])
TEMPORARY = tempfile.TemporaryDirectory()
FOLDER = Path(TEMPORARY.name)
SHOWN = {"min_cell_count": 1}
TINY = {"backbone": "test_resnet", "weights": "random", "size": 32}


def out():
    return Path(tempfile.mkdtemp(dir=FOLDER))


@cache
def hospitals():
    return secondsite.simulate(FOLDER / "hospitals", stays=200).sites


def heart():
    columns = {"label": "disease"}
    return secondsite.describe_site(DATA / "cohorts/heart.csv", columns=columns, ignore="num")


def cirrhosis():
    """Visits with follow-up and a competing event."""
    columns = {"time": "day", "follow_up": "futime", "label": "status"}
    settings = {"time_unit": "days", "horizon": "2y", "positive": "2", "competing": "1"}
    rows = pl.read_csv(DATA / "visits/pbcseq.csv", null_values="NA")
    return secondsite.describe_site(rows, columns=columns, step="visit", **settings)


def numbers(found, place=""):
    """Yield every number in nested metrics, by its place."""
    if isinstance(found, dict | list):
        for key, inner in found.items() if isinstance(found, dict) else enumerate(found):
            if key not in ("settings", "savings", "attachments", "training"):
                yield from numbers(inner, f"{place}/{key}")
    elif isinstance(found, int | float):
        yield place, [float(found)]


def floats(frame):
    return {column.name: column.to_list() for column in frame if column.dtype.is_float()}


def of_run(run):
    digests = {"digests": sorted(run.metrics.get("data_hashes", ()))}
    return (
        dict(numbers(run.metrics)) | digests | floats(getattr(run, "predictions", pl.DataFrame()))
    )


def digests(site):
    read = secondsite.inspect(site, out=out()).sites
    return {
        name: [(site if hasattr(site, "ids") else site.data).digest()]
        for name, site in read.items()
    }


@cache
def trained(kind, data, **settings):
    sites, external = {
        "stays": lambda: (hospitals()[:2], hospitals()[2]),
        "cohort": lambda: (heart(), ()),
        "visits": lambda: (cirrhosis(), ()),
        "photographs": lambda: (acrima(), ()),
    }[data]()
    settings |= {"epochs": 2} if kind == "twin" else TINY if kind == "images" else {}
    train = getattr(secondsite, f"train_{kind}")
    return train(sites, out(), external=external, resamples=30, **settings)


def study():
    north, south, east = map(str, hospitals())
    variants = ["no-penalty", "fisher", "temperature", "gru", "logistic", "regression"]
    settings = {"sites": [north, south], "external": east, "seeds": 1, "epochs": 1, "resamples": 30}
    return floats(secondsite.study(settings | {"variants": variants}, out(), cores=1).findings)


def after(command, kind, data, site, **settings):
    """The result of a command on a trained model."""
    model = trained(kind, data, **{"frozen": True} if kind == "images" else {}).model
    found = getattr(secondsite, command)(model, site(), out() / "result", **settings)
    return of_run(found) if hasattr(found, "metrics") else floats(getattr(found, command))


def east():
    return hospitals()[2]


def acrima():
    return secondsite.describe_site(DATA / "fundus/acrima", positive="glaucoma")


LAYOUTS = ["yaib/aki/eicu_demo", "yaib/mortality24/mimic_demo", "meds"]
LAYOUTS += ["raw/eicu", "raw/mimic3", "raw/mimic4", "fundus/idrid"]
QUICK = {"resamples": 30}
CASES = {
    **{f"read {name}": partial(digests, DATA / name) for name in LAYOUTS},
    **{
        f"train {kind} {data}": partial(lambda *given: of_run(trained(*given)), kind, data)
        for kind in ("regression", "trees", "twin")
        for data in ("stays", "cohort", "visits")
    },
    "train twin paper": lambda: of_run(trained("twin", "stays", preset="paper")),
    "train images frozen": lambda: of_run(trained("images", "photographs", frozen=True)),
    "train images tuned": lambda: of_run(trained("images", "photographs", epochs=1)),
    "crossvalidate regression trees": lambda: of_run(
        secondsite.crossvalidate("regression", heart(), out(), against="trees", cores=1, **QUICK)
    ),
    "study twin": study,
    "recalibrate regression": partial(after, "recalibrate", "regression", "stays", east, **QUICK),
    "recalibrate unshrunk regression": partial(
        after, "recalibrate", "regression", "stays", east, shrink=False, **QUICK
    ),
    "recalibrate twin": partial(after, "recalibrate", "twin", "stays", east, **QUICK),
    "prune images": partial(after, "prune", "images", "photographs", acrima, **QUICK),
    "forecast twin stays": partial(after, "forecast", "twin", "stays", east, steps=3, paths=10),
    "forecast twin visits": partial(
        after, "forecast", "twin", "visits", cirrhosis, ahead="1y", paths=10
    ),
    "validate": lambda: of_run(
        secondsite.validate(trained("trees", "cohort").folder, out(), **QUICK, **SHOWN)
    ),
}


def gap(before, now):
    if before and isinstance(before[0], str):
        return 0.0 if before == now else np.inf
    before, now = np.array(before, float), np.array(now, float)
    if before.shape != now.shape or (np.isnan(before) != np.isnan(now)).any():
        return np.inf
    return float(np.nan_to_num(abs(before - now) / np.maximum(1, abs(before))).max(initial=0))


if __name__ == "__main__":
    logging.getLogger("secondsite").setLevel(logging.ERROR)
    path, words = Path(sys.argv[1]), sys.argv[2:]
    record = json.loads(path.read_text()) if path.exists() else {}
    for name, case in CASES.items():
        if words and not any(word in name for word in words):
            continue
        now = case()
        if name not in record:
            path.write_text(json.dumps(record := record | {name: now}))
            print(f"{name}: recorded {len(now):,} series")
            continue
        gaps = {key: gap(before, now.get(key)) for key, before in record[name].items()}
        worst = max(gaps, key=gaps.get)
        print(
            f"{name}: "
            + (f"differs by {gaps[worst]:.1e} at {worst}" if gaps[worst] else "the same")
        )
