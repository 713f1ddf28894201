"""Small inputs for the tests."""

import zipfile
from dataclasses import replace

import numpy as np
import polars as pl

from secondsite.metrics.decisions import AT_THRESHOLD
from secondsite.metrics.sample import Outcome, Sample
from secondsite.metrics.stays import ALARM_MEASURES
from secondsite.sites.records.reader import StayReader
from secondsite.sites.records.stays import Stays, offsets_of
from secondsite.storage.model_file import read_model_file

NAN = float("nan")


def make_stays(*stays, variables=("HR",), labels=None, treatments=()):
    """Each stay is a list of rows, or of single values for one variable."""
    rows = [np.array(stay, np.float32).reshape(len(stay), -1) for stay in stays]
    ids = pl.Series([f"s{index}" for index in range(len(rows))])
    time = np.concatenate([np.arange(1, len(stay) + 1) for stay in rows])
    return Stays(
        ids,
        ids,
        offsets_of(np.array([len(stay) for stay in rows])),
        time,
        np.zeros(len(time), np.float32) if labels is None else np.array(labels, np.float32),
        np.concatenate(rows),
        tuple(variables),
        frozenset(treatments),
    )


def records(site):
    """The table of a simulated hospital."""
    return pl.read_csv(site / "simulated_stays.csv", infer_schema_length=None)


def first_stays(frame, count):
    return frame.filter(pl.col("id").is_in(frame["id"].unique().sort().head(count).to_list()))


def write(path, content):
    if isinstance(content, pl.DataFrame):
        content = content.write_csv()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def classifier(task, rows, width, seed=0, coarse=False):
    """Features, labels, and a head (weight, bias) that is partly right about them.

    `coarse` makes every sum exact and ties common, with dead and repeated features.
    """
    rng = np.random.default_rng(seed)
    outputs = {"binary": 1, "two classes": 2, "classes": 4, "labels": 3}[task]
    features = rng.normal(size=(rows, width))
    truth = rng.normal(size=(outputs, width)) * (rng.random(width) < 0.6)
    weight, bias = truth + rng.normal(size=truth.shape) / 2, rng.normal(size=outputs)
    if coarse:
        features = features.round().clip(0, 2) * (rng.random(width) < 0.8)
        weight, bias = weight.round(), bias.round()
        features[:, -1], weight[:, -1] = features[:, 0], weight[:, 0]
    logits = features @ truth.T / np.sqrt(width) * 2 + rng.logistic(size=(rows, outputs))
    if task in ("binary", "labels"):
        labels = (logits > np.linspace(0, 4, outputs)).astype(int)
        labels[:2, 0] = 0, 1
        return features, labels[:, 0] if task == "binary" else labels, (weight, bias)
    labels = (logits - np.arange(outputs) ** 2 / 2).argmax(1)  # the last class is rare or absent
    labels[:2] = 0, 1
    return features, labels, (weight, bias)


def make_sample(labels, risks, patient=None, threshold=None, **more):
    """A binary sample, in which each row is a patient unless `patient` says otherwise."""
    labels, risks = (np.array(column, float)[:, None] for column in (labels, risks))
    patient = np.arange(len(labels)) if patient is None else np.array(patient)
    alarms = None if threshold is None else risks >= threshold
    return Sample(Outcome(), labels, risks, patient, alarms, threshold, **more)


def prediction_table(patients=300, seed=0):
    """Hourly risks at two sites, with an age and a sex for each patient."""
    rng = np.random.default_rng(seed)
    lengths = rng.integers(2, 30, patients)
    who = np.repeat(np.arange(patients), lengths)
    hour = np.concatenate([np.arange(1, length + 1) for length in lengths])
    septic = rng.random(patients) < 0.3
    label = septic[who] & (hour > lengths[who] - 6)
    logit = -2.5 + 1.5 * label + rng.normal(size=patients)[who] + rng.normal(size=len(who)) / 2
    return pl.DataFrame(
        {
            "site": np.where(who % 2, "south", "north"),
            "patient": [f"p{index // 4:03}" for index in who],
            "id": [f"{index:04}" for index in who],
            "time": hour,
            "label": label.astype(int),
            "risk": 1 / (1 + np.exp(-logit)),
            "age": rng.integers(18, 95, patients)[who],
            "sex": rng.choice(["F", "M"], patients)[who],
        }
    )


def read_site(source, positive=None, by=()):
    (site,) = StayReader(positive, by)(source)
    return site


def unhidden(path, folder):
    """The site at this path, as one whose reports hide no count."""
    return write(folder / path.stem / "site.toml", f"data = '{path}'\nmin_cell_count = 1").parent


def assert_same_scores(report, run):
    """A consortium's measures are those of a local run, except where either must withhold more.

    A node withholds measures at the threshold and in bands of time. Only a local run has totals
    that make it withhold a large count, and round the measures beside it.
    """
    assert report.metrics["sites"].keys() == run.metrics["sites"].keys()
    for site, measures in run.metrics["sites"].items():
        sent = report.metrics["sites"][site]
        assert sent.keys() == measures.keys()
        if (
            report.metrics["counts"][site]["patients_with_event"]
            == run.metrics["counts"][site]["patients_with_event"]
        ):
            by_node = (*AT_THRESHOLD, *ALARM_MEASURES, "accuracy", "auroc_hours", "auroc_years")
            for key, found in measures.items():
                assert sent[key] == found or (
                    key.startswith(by_node) and sent[key]["value"] is None
                )
        elif measures["auroc"]["value"] is not None:
            assert round(sent["auroc"]["value"], 3) == measures["auroc"]["value"]


def trained_part(model):
    """A checksum of all of a model's file but its calibration and its threshold."""
    file = read_model_file(model)
    closing = dict.fromkeys(["calibration", "threshold", "threshold_events", "record"])
    return replace(file, details=file.details | {"card": file.details["card"] | closing}).checksum()


def cohort(patients=600, sites=3, seed=0):
    """A simulated cohort table with a curved effect, a category and missing values."""
    rng = np.random.default_rng(seed)
    site, age = rng.integers(sites, size=patients), rng.normal(65, 12, patients).round()
    pressure, marker = rng.normal(130, 20, patients).round(), rng.lognormal(size=patients).round(2)
    stage, smoker = (
        rng.choice(["i", "ii", "iii"], patients, p=[0.5, 0.3, 0.2]),
        rng.random(patients) < 0.3,
    )
    logit = -1.6 + (age - 65) / 15 + ((pressure - 130) / 30) ** 2 + 0.4 * np.log(marker + 0.01)
    logit += 0.8 * (stage == "iii") + 0.5 * smoker
    columns = {"site": [f"h{at:03}" for at in site], "age": age, "pressure": pressure}
    columns["marker"] = pl.Series(
        np.where(rng.random(patients) < 0.15, NAN, marker), nan_to_null=True
    )
    columns |= {"stage": stage, "smoker": smoker.astype(int)}
    return pl.DataFrame(columns | {"label": (logit > rng.logistic(size=patients)).astype(int)})
