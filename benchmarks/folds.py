"""The folds by which `train regression` judges a cohort's model.

folds.py [speed] [bias]

`speed` times the fit to all the patients and in every fold, on the International Stroke Trial,
against a statsmodels loop over the same folds with the same terms. Both use one thread.
`bias` compares each estimate of the AUROC with the saved model's true one, in simulated cohorts.
"""

import logging
import sys
import time
import warnings
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import polars as pl
import statsmodels.formula.api as smf
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from stroke import BASELINE, trial
from threadpoolctl import threadpool_limits

from secondsite.experiments.internal_validation import held_out
from secondsite.learners.fit import fit, read_for, with_tests
from secondsite.learners.options import options_of
from secondsite.progress import hide_progress
from secondsite.storage.checkpoints import JobStore

OPTIONS = options_of("regression")
NUMBERS = "AGE", "RSBP", "RDELAY"
COHORTS, PREDICTORS, REPEATS = 60, 12, 2


def judged(read):
    model = fit(OPTIONS, with_tests(OPTIONS, read.development, 0), read.card)
    return model, held_out(model, OPTIONS, read, JobStore(None), 1)


def loop(rows, fold):
    """A level that a fold lacks must be named, and a blank becomes a level of its own."""
    terms = [
        f"cr({name}, df=3, constraints='center')"
        if name in NUMBERS
        else f"C({name}, levels={sorted(rows[name].unique())})"
        for name in BASELINE
    ]

    def fitted(part):
        model = smf.logit(f"label ~ {' + '.join(terms)}", part)
        try:
            return model.fit(disp=0)
        except np.linalg.LinAlgError:  # Newton's method is its quickest, but needs every level
            return model.fit(method="lbfgs", disp=0, skip_hessian=True)

    fitted(rows)
    return [fitted(rows[fold != at]).predict(rows[fold == at]) for at in np.unique(fold)]


def cpu_seconds(work):
    times = []
    for _ in range(REPEATS):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def speed():
    rows = trial("COUNTRY", *BASELINE).drop_nulls("label").with_row_index("id")
    alone = rows.drop("site")
    for table in (*(alone.sample(n, seed=0) for n in (400, 1000, 5000)), alone, rows):
        read = read_for(OPTIONS, table)
        _, held = judged(read)
        keys, fold = held.predictions.keys, held.fold_of_row
        if fold is None:
            places = {name: at for at, names in enumerate(held.folds) for name in names}
            fold = keys["site"].replace_strict(places).to_numpy()
        same = rows[keys["id"].cast(int)].with_columns(pl.col(pl.String).fill_null("missing"))
        same = pd.DataFrame(same.to_dict(as_series=False))
        ours, theirs = cpu_seconds(partial(judged, read)), cpu_seconds(partial(loop, same, fold))
        print(
            f"{len(table):,} patients, {held.count} folds of {held.by}: {ours:.2f} s, "
            f"statsmodels {theirs:.2f} s, ratio {ours / theirs:.2f}",
            flush=True,
        )


def bias():
    rng = np.random.default_rng(0)

    def drawn(patients, strength):
        x = rng.normal(size=(patients, PREDICTORS))
        label = rng.random(patients) < expit(strength * x.sum(1) / PREDICTORS**0.5 - 1.5)
        return pl.DataFrame(x).with_columns(label=label.astype(int))

    def auroc(model, data):
        return roc_auc_score(data.labels, model.logits(data)[:, 0])

    print("patients, true AUROC, and the mean errors: apparent, all folds at once, within folds")
    for patients, strength in product((100, 300), (0.0, 0.5, 1.0)):
        new, found = read_for(OPTIONS, drawn(5000, strength)).development[0].data, []
        for _ in range(COHORTS):
            read = read_for(OPTIONS, drawn(patients, strength))
            model, held = judged(read)
            if held.by == "patients":
                pooled = roc_auc_score(held.predictions.labels, held.predictions.risks)
                each = auroc(model, read.development[0].data), pooled, held.auroc_within_folds()
                found.append([true := auroc(model, new), *np.subtract(each, true)])
        print(patients, np.mean(found, 0).round(3), flush=True)


if __name__ == "__main__":
    logging.disable()
    warnings.simplefilter("ignore")  # statsmodels' on separation in a rare level
    with hide_progress(), threadpool_limits(1):
        for name in sys.argv[1:] or ("speed", "bias"):
            {"speed": speed, "bias": bias}[name]()
