"""The learners of tables on the International Stroke Trial, with death at six months.

stroke.py [hospitals] [countries] [crossvalidate] [recalibrate]

`hospitals` fits the regression to masked sums from the 466 hospitals, and compares the pooled fit.
The coordinator and the nodes are the real ones, in this process.
`countries` leaves out, in four groups, the countries that have 200 patients or more.
`crossvalidate` runs that command, with the countries and with the hospitals as the sites.
`recalibrate` gives the log loss at a country that was left out, after an update on a few patients.
"""

import json
import logging
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
from common import command, real_data
from consortium import Consortium
from scipy.special import logit

import secondsite
from secondsite.calibration.calibrator import Spread, calibrated, refit, spreads_in
from secondsite.learners.card import Card
from secondsite.learners.fit import fit, with_tests
from secondsite.learners.options import options_of
from secondsite.learners.predictions import sample_at
from secondsite.learners.registry import load
from secondsite.metrics.calibration import Calibration, clipped
from secondsite.metrics.estimate import Undefined
from secondsite.metrics.measures import measure
from secondsite.metrics.sample import Outcome
from secondsite.metrics.site import evaluate_site
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.progress import hide_progress
from secondsite.sites.predictions.columns import Columns
from secondsite.sites.predictions.reading import read_predictions
from secondsite.sites.records.reader import StayReader
from secondsite.tables.reading import table_of

BASELINE = ["RDELAY", "RCONSC", "SEX", "AGE", "RSLEEP", "RATRIAL", "RCT", "RVISINF", "RHEP24"]
BASELINE += ["RASP3", "RSBP", *(f"RDEF{n}" for n in range(1, 9)), "STYPE", "RXASP", "RXHEP"]
GROUPS, SEEDS = 4, 5
FEWEST_PATIENTS, DRAWS = 400, 200


def trial(column, *variables):
    path = real_data("cohorts") / "ist.csv.gz"
    rows = pl.read_csv(path, encoding="utf8-lossy", infer_schema_length=None)
    died = pl.when(pl.col("OCCODE").is_between(1, 4)).then(pl.col("OCCODE") == 1).cast(int)
    return rows.select(*variables, site=column, label=died)


def sites_by(column):
    return StayReader()(trial(column, *BASELINE))


def fitted(kind, sites, **options):
    """Split, train and calibrate, as `train` does between reading and scoring."""
    options = options_of(kind, **options)
    sites = [replace(site, drawn=kind != "regression") for site in sites]
    schedule = with_tests(options, sites, options.seed or 0).require_training()
    return fit(options, schedule, Card(0, target=sites[0].data.target)), schedule


def hospitals():
    """Two hospitals know nobody's state at six months, so there any recorded death counts."""
    rows = trial("HOSPNUM", *BASELINE, "DIED")
    unknown = pl.col("label").count().over("site") == 0
    rows = rows.with_columns(label=pl.when(unknown).then("DIED").otherwise("label")).drop("DIED")
    with tempfile.TemporaryDirectory() as name:
        folder, sites = Path(name), {}
        for (number,), part in rows.group_by("site", maintain_order=True):
            part.drop("site").write_csv(sites.setdefault(f"h{number}", folder / f"h{number}.csv"))
        consortium = Consortium(sites, folder)
        consortium.run()
        pooled = secondsite.train_regression(sites, folder / "pooled", pooled=True, resamples=0)
        models = [load(path, "cpu") for path in (consortium.out, pooled.model)]
    everyone = StayReader()(rows.drop("site"))[0].data
    gap = np.abs(np.subtract(*(m.card.risks(m.logits(everyone)) for m in models))).max()
    ratios = np.sqrt(np.divide(*(m.covariance.diagonal() for m in models)))
    sent = sum(len(reply) for _, _, reply in consortium.said) / len(sites) / 1e6
    print(f"{len(sites)} hospitals, {len(consortium.methods(next(iter(sites))))} totals")
    print(f"{sent:.1f} MB from each; gap in risks {gap:.1e}, in errors {np.ptp([*ratios, 1]):.1%}")


def countries():
    sites = sites_by("COUNTRY")
    large = sorted((s for s in sites if len(s.data) >= 200), key=lambda site: -len(site.data))
    print(f"Means over {len(large)} countries of AUROC, observed/expected and slope, by seed")
    for kind in ("regression", "trees", "twin"):
        for seed in range(SEEDS):
            found = []
            for group in (large[at::GROUPS] for at in range(GROUPS)):
                names = {site.name for site in group}
                model, _ = fitted(kind, [s for s in sites if s.name not in names], seed=seed)
                for site in group:
                    draws = measure(sample_at(site, model.card, model.logits(site.data)), 0)
                    found.append(
                        [draws[k].estimate().value for k in ("auroc", "observed_expected", "slope")]
                    )
            print(kind, seed, np.mean(found, 0).round(3), flush=True)


def crossvalidate():
    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder) / "ist.csv", Path(folder) / "run"
        for column, kind in product(("COUNTRY", "HOSPNUM"), ("regression", "trees")):
            trial(column, *BASELINE).write_csv(path)
            command("crossvalidate", kind, path, "--out", out, "--force")
            metrics = json.loads((out / "metrics.json").read_text())
            print(f"{kind} by {column}: {len(metrics['folds'])} folds")
            print(*metrics["summary"][:1], flush=True)


def recalibrate():
    """Update on random patients of a country, and score the rest. The spread between countries is
    measured without that country."""
    with tempfile.TemporaryDirectory() as folder:
        run = secondsite.crossvalidate(
            "regression", trial("COUNTRY", *BASELINE), folder, resamples=0
        )
    models = {
        "regression": run.predictions,
        "EXPD6": trial("COUNTRY", pl.col("EXPD6").alias("risk")),
    }
    for name, rows in models.items():
        samples = read_predictions(
            table_of(rows.drop_nulls("label"), name), Columns(), None
        ).samples()
        sites = [EvaluatedSite(n, None, False, evaluate_site(s, 1000)) for n, s in samples.items()]
        large = [site for site in sites if site.evidence.counts.patients >= FEWEST_PATIENTS]
        print(f"{name}, {len(large)} countries; none, intercept, both, usual prior, measured")
        for patients in (10, 25, 50, 100, 200, 300):
            rng, losses = np.random.default_rng(0), []
            for site in large:
                others = Validation(Outcome(), [s for s in sites if s is not site], None, 1000)
                spread = spreads_in(others)
                losses += [
                    update_losses(samples[site.name], patients, spread, rng) for _ in range(DRAWS)
                ]
            print(patients, np.mean(losses, 0).round(4), flush=True)


def update_losses(sample, patients, spread, rng):
    fit, rest = np.split(rng.permutation(len(sample.labels)), [patients])
    y, z = sample.labels, logit(clipped(sample.risks))
    fits = [(Calibration(),)] * 3
    for at, slope in ((1, False), (2, True)):
        with suppress(Undefined):  # then the model stays as it is
            fits[at] = refit("binary", y[fit], z[fit], slope=slope)
    fits += [
        refit("binary", y[fit], z[fit], np.arange(patients), prior)
        for prior in ([Spread()], spread)
    ]
    return [np.logaddexp(0, (1 - 2 * y[rest]) * calibrated(z[rest], line)).mean() for line in fits]


if __name__ == "__main__":
    logging.getLogger("secondsite").setLevel(logging.ERROR)
    with hide_progress():
        parts = {part.__name__: part for part in (hospitals, countries, crossvalidate, recalibrate)}
        for name in sys.argv[1:] or parts:
            parts[name]()
