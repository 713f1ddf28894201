"""Multiple imputation, against the complete data.

multiple_imputation.py [measures] [coefficients]

`measures` gives the bias and the coverage of a validation's measures at a simulated site, which has
40% of two predictors missing. The truth is the measure with complete predictors.
`coefficients` gives the same for the coefficients of a regression with `imputations`.
"""

import logging
import sys
from itertools import product

import numpy as np
import polars as pl
from scipy import stats
from scipy.special import expit

from secondsite import Regression
from secondsite.learners.regression.multiple_imputation import validation_logits
from secondsite.metrics.measures import measure
from secondsite.metrics.sample import Outcome, Sample
from secondsite.sites.records.reader import StayReader

IMPUTATIONS, REPEATS = 20, 200
EFFECTS = np.array([0.5, 0.8, 0.8, 0.3, 0, 0, 0, 0])
MEASURES = ("auroc", "slope", "observed_expected", "brier")


def patients(rng, size, effects=EFFECTS):
    """Return correlated predictors, of which the third is a binary, and their labels."""
    x = 0.5 * rng.normal(size=(size, 1)) + 0.866 * rng.normal(size=(size, len(effects)))
    x[:, 2] = x[:, 2] > 0
    return x, (rng.random(size) < expit(x @ effects - 1.5)).astype(int)


def table_of(rng, x, labels, mechanism):
    """Blank the second and the third predictor: anywhere, or by the first one and the outcome."""
    share = 0.4 if mechanism == "MCAR" else expit(0.7 * x[:, :1] + 0.7 * labels[:, None] - 0.7)
    x = x.copy()
    x[:, 1:3][rng.random((len(x), 2)) < share] = np.nan
    columns = {f"x{at}": column for at, column in enumerate(x.T)}
    return pl.DataFrame(columns | {"label": labels}, nan_to_null=True)


def measured(labels, x, resamples, imputed=None):
    risks, patient = expit(x @ EFFECTS - 1.5)[:, None], np.arange(len(x))
    sample = Sample(Outcome(), labels[:, None] * 1.0, risks, patient, imputed=imputed)
    draws = measure(sample, resamples)
    return [draws[key].estimate() for key in MEASURES]


def measures():
    """Where the model fails, its two incomplete predictors have no effect at the site."""
    print("bias and coverage of", *MEASURES, "and the coverage with complete data")
    sites = {"holds": EFFECTS, "fails": EFFECTS * [1, 0, 0, 1, 1, 1, 1, 1]}
    for name, size, mechanism in product(sites, (150, 1000), ("MCAR", "MAR")):
        rng, found = np.random.default_rng(0), []
        truths = [one.value for one in measured(*patients(rng, 10**6, sites[name])[::-1], 0)]
        for _ in range(REPEATS):
            x, labels = patients(rng, size, sites[name])
            stays = StayReader()(table_of(rng, x, labels, mechanism))[0].data

            def logits(copy):  # a value that is still missing counts as the mean
                means = np.eye(len(EFFECTS))[2] / 2
                return (np.where(np.isnan(copy.values), means, copy.values) @ EFFECTS)[
                    :, None
                ] - 1.5

            imputed = validation_logits(logits, stays.variables, stays, IMPUTATIONS)
            if imputed is not None:
                ours = measured(stays.labels, x, 500, expit(imputed))
                found.append(
                    [
                        (a.value - b.value, not a.excludes(truth), not b.excludes(truth))
                        for a, b, truth in zip(ours, measured(labels, x, 500), truths, strict=True)
                    ]
                )
        cells = ("{:+.3f} {:.0%} ({:.0%})".format(*one) for one in np.mean(found, 0))
        print(f"{name}, {size}, {mechanism}, {len(found)} imputed:", *cells, sep="  ", flush=True)


def coefficients():
    print("bias and coverage of the first four coefficients, whose truth is", *EFFECTS[:4])
    logging.disable()
    formula = " + ".join(f"x{at}" for at in range(len(EFFECTS)))

    def fitted(table, imputations):
        learner = Regression(formula=formula, penalty=0, imputations=imputations)
        model = learner.fit(table.drop("label"), table["label"]).model_
        errors, degrees = model.inference.errors, model.inference.degrees or np.inf
        halves = stats.t.ppf(0.975, degrees) * np.array(errors)
        return model.coefficients[1:5], abs(model.coefficients[1:] - EFFECTS)[:4] < halves[1:5]

    for mechanism in ("MCAR", "MAR"):
        rng, found = np.random.default_rng(0), []
        for _ in range(REPEATS):
            table = table_of(rng, *patients(rng, 1000), mechanism)
            found.append([fitted(table, IMPUTATIONS), fitted(table, None)])
        for name, (means, covered) in zip(("multiple", "single"), np.mean(found, 0), strict=True):
            cells = map("{:+.3f} {:.0%}".format, means - EFFECTS[:4], covered)
            print(f"{mechanism}, {name} imputation:", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["measures", "coefficients"]:
        globals()[part]()
