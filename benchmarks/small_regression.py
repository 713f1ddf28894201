"""The regression on small samples of the International Stroke Trial, and with blanks.

small_regression.py [penalty] [blanks] [SAMPLES]

`penalty` fits 400, 1,000 and 4,000 patients, and scores 8,000 others. It compares the chosen
penalty with a fixed one, and with scikit-learn's cross-validated ridge on the same predictors.
`blanks` empties a share of the cells at random, and compares imputation with the median.
"""

import sys
import warnings
from unittest.mock import patch

import numpy as np
import polars as pl
from scipy.special import logit
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from stroke import BASELINE, trial

from secondsite import Regression

warnings.simplefilter("ignore")
ROWS = trial("COUNTRY", *BASELINE).drop("site").drop_nulls("label")
NUMBERS = ["RDELAY", "AGE", "RSBP"]
SCORED = 8000
SAMPLES = next((int(word) for word in sys.argv[1:] if word.isdigit()), 20)


def scores(model, rows):
    """Return the AUROC, the calibration slope and the log loss."""
    risks, labels = model.predict_proba(rows.drop("label"))[:, 1], rows["label"]
    slope = LogisticRegression(C=np.inf).fit(logit(risks)[:, None], labels).coef_[0, 0]
    return roc_auc_score(labels, risks), slope, log_loss(labels, risks)


def fitted(model, rows):
    return model.fit(rows.drop("label"), rows["label"])


def with_medians(rows, **settings):
    with patch("secondsite.learners.regression.fit.MOST_IMPUTED", 0):
        return fitted(Regression(**settings), rows)


def ridge(rows):
    words = [name for name in BASELINE if name not in NUMBERS]
    levels = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = make_column_transformer((StandardScaler(), NUMBERS), (levels, words))
    peer = LogisticRegressionCV(Cs=np.logspace(-3, 1, 17), scoring="neg_log_loss", max_iter=1000)
    return fitted(make_pipeline(columns, peer), rows)


def samples(patients):
    for seed in range(SAMPLES):
        rows = ROWS.sample(fraction=1, shuffle=True, seed=seed)
        yield seed, rows[:patients], rows[-SCORED:]


def show(title, found):
    for name, each in found.items():
        auroc, slope, loss = np.median(each, 0)
        low, high = np.quantile(np.array(each)[:, 1], [0.1, 0.9])
        print(
            f"{title}, {name}: AUROC {auroc:.4f}, slope {slope:.2f} ({low:.2f} to {high:.2f}), "
            f"log loss {loss:.4f}",
            flush=True,
        )


def penalty():
    learners = {
        "chosen": lambda rows: fitted(Regression(), rows),
        "a penalty of 1, and medians": lambda rows: with_medians(rows, penalty=1),
        "scikit-learn": ridge,
    }
    for patients in (400, 1000, 4000):
        found = {name: [] for name in learners}
        for _, train, test in samples(patients):
            for name, learner in learners.items():
                found[name].append(scores(learner(train), test))
        show(f"{patients} patients", found)


def blanked(rows, share, seed):
    rng = np.random.default_rng(seed)
    kept = {name: pl.Series(rng.random(len(rows)) >= share) for name in BASELINE}
    return rows.with_columns(pl.when(kept[name]).then(name) for name in BASELINE)


def blanks():
    for patients, in_training in ((1000, 0), (1000, 0.3), (10_000, 0), (10_000, 0.3)):
        found = {"imputed": [], "median": []}
        for seed, train, test in samples(patients):
            train, test = blanked(train, in_training, seed), blanked(test, 0.3, seed + SAMPLES)
            found["imputed"].append(scores(fitted(Regression(), train), test))
            found["median"].append(scores(with_medians(train), test))
        show(f"{patients} patients with {in_training:.0%} blank", found)
        gains = np.subtract(found["median"], found["imputed"])[:, 2]
        print(f"imputation has the lower log loss in {(gains > 0).sum()} of {SAMPLES}", flush=True)


if __name__ == "__main__":
    parts = penalty, blanks
    for part in [part for part in parts if part.__name__ in sys.argv] or parts:
        part()
