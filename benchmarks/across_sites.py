"""Results across sites: the prediction interval's coverage, and the time for many sites.

across_sites.py [coverage] [speed]

All the data is simulated.
"""

import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from common import command, seconds
from scipy.special import expit

import secondsite
from secondsite.metrics.measures import measure
from secondsite.metrics.site import evaluate_site
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.sites.predictions.reading import Columns, read_predictions
from secondsite.tables.reading import table_of

KEYS = ("auroc", "observed_expected", "intercept", "slope", "net_benefit")
THRESHOLD, RESAMPLES = 0.2, 200
SITES, NEW_SITES, ANALYSES = 3000, 400, 2000
# The SDs between sites of the true intercept, the true slope and the logarithm of the case mix.
SPREADS = {"large": (0.4, 0.15, 0.15), "small": (0.1, 0.04, 0.04)}


def site_rows(rng, patients, spread):
    shift, tilt, mix = rng.normal(0, spread)
    z = rng.normal(0, 1.3 * np.exp(mix), patients)
    label = rng.random(patients) < expit(-1.5 + shift + (1 + tilt) * z)
    return pl.DataFrame({"label": label, "risk": expit(z - 1.5)})


def sample_of(rows, name):
    table = table_of(rows.with_columns(site=pl.lit(name)), name)
    return read_predictions(table, Columns(), THRESHOLD).samples()[name]


def coverage():
    """Draw each analysis from a pool of sites. A new site's truth comes from 100,000 patients."""
    rng = np.random.default_rng(0)
    print("spread, sites:", *KEYS)
    for name, spread in SPREADS.items():
        pool = []
        for at, size in enumerate(np.exp(rng.uniform(np.log(100), np.log(2000), SITES))):
            sample = sample_of(site_rows(rng, int(size), spread), str(at))
            pool.append(
                EvaluatedSite(str(at), None, True, evaluate_site(sample, RESAMPLES, curves=False))
            )
        each = (
            measure(sample_of(site_rows(rng, 100_000, spread), "new"), 0) for _ in range(NEW_SITES)
        )
        truths = np.array([[draws[key].values[0] for key in KEYS] for draws in each])
        for count in (10, 30):
            covered = []
            for _ in range(ANALYSES):
                sites = [pool[at] for at in rng.choice(SITES, count, replace=False)]
                across = Validation(sample.outcome, sites, THRESHOLD, RESAMPLES).across
                low, high = np.array(
                    [[across[k].prediction_lower, across[k].prediction_upper] for k in KEYS]
                ).T
                covered.append(((low <= truths) & (truths <= high)).mean(0))
            print(
                f"{name}, {count}:", *(f"{share:.1%}" for share in np.mean(covered, 0)), flush=True
            )


def speed():
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder) / "predictions.csv", Path(folder) / "report"

        def timed(rows):
            rows.write_csv(path)
            options = "--threshold", THRESHOLD, "--out", out, "--force"
            return min(command("validate", path, *options)[0] for _ in range(3))

        def in_python(rows):
            return seconds(
                lambda: secondsite.validate(rows, out, threshold=THRESHOLD, force=True), 3
            )

        for count, patients in ((500, 10), (500, 40), (500, 200), (2000, 50)):
            each = (
                site_rows(rng, patients, SPREADS["large"]).with_columns(site=at)
                for at in range(count)
            )
            rows = pl.concat(each)
            many, one = timed(rows), timed(rows.drop("site"))
            print(
                f"{count} sites of {patients}: {many:.1f} s, {many / one:.1f}× one site", end="; "
            )
            many, one = in_python(rows), in_python(rows.drop("site"))
            print(f"without start-up {many:.1f} s, {many / one:.1f}×", flush=True)


logging.getLogger("secondsite").setLevel(logging.ERROR)
for part in sys.argv[1:] or ["coverage", "speed"]:
    {"coverage": coverage, "speed": speed}[part]()
