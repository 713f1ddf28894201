"""The bias of the folds by which `train regression` judges a cohort's model.

It compares each estimate of the AUROC with the saved model's true one, in 60 simulated cohorts for
each of six settings: 100 or 300 patients, and three strengths of the predictors.
"""

import logging
from itertools import product

import numpy as np
import polars as pl
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits

from secondsite.experiments.internal_validation import held_out
from secondsite.learners.fit import fit, read_for, with_tests
from secondsite.learners.options import options_of
from secondsite.progress import hide_progress
from secondsite.storage.checkpoints import JobStore

OPTIONS = options_of("regression")
COHORTS, PREDICTORS = 60, 12


def judged(read):
    model = fit(OPTIONS, with_tests(OPTIONS, read.development, 0), read.card)
    return model, held_out(model, OPTIONS, read, JobStore(None), 1)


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
    with hide_progress(), threadpool_limits(1):
        bias()
