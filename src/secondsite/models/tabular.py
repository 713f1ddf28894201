"""Logistic regression and LightGBM on hand-made features of stays, with all the data pooled."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from secondsite.data.site import SiteFragment
from secondsite.data.stays.stays import Stays
from secondsite.errors import InputError
from secondsite.evidence.estimate import why_not_both
from secondsite.models.calibration import TuneRows, choose_on_tune
from secondsite.models.card import Card
from secondsite.models.variables import Variable, updated_variables

WINDOWS = (6, 24)  # steps
LEAF_ROWS, LEAF_SHARE = 2000, 0.02  # a leaf has so many rows, or that share of a small site's
PENALTIES = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)  # scikit-learn's C, tried from the strongest
Rows = tuple[np.ndarray, np.ndarray]  # features and labels


@dataclass
class Baseline:
    card: Card
    variables: Sequence[Variable]
    predict: Callable[[np.ndarray], np.ndarray]

    def logits(self, data: Stays) -> np.ndarray:
        return self.predict(summaries(data, self.variables)).astype(np.float64)[:, None]


def summaries(stays: Stays, variables: Sequence[Variable]) -> np.ndarray:
    """(R, L): each variable's last value. Of a changing one, also its last change, the steps since
    and its count; of a vital, its least, greatest, mean and SD in each window."""
    values = stays.aligned([variable.name for variable in variables], np.arange(len(stays.time)))
    frame = pl.DataFrame(values, orient="row", nan_to_null=True).fill_nan(None)
    step, features = pl.int_range(pl.len()), []
    for name, variable in zip(frame.columns, variables, strict=True):
        column = pl.col(name).fill_null(0) if variable.treatment else pl.col(name)
        features.append(last := column.forward_fill())
        if variable.dynamic:
            since = step - pl.when(column.is_not_null()).then(step).forward_fill()
            features += [(column - last.shift()).forward_fill(), since, column.cum_count()]
        if variable.vital or variable.treatment:
            rolling = (
                column.rolling_min,
                column.rolling_max,
                column.rolling_mean,
                column.rolling_std,
            )
            features += [over(window, min_samples=1) for over in rolling for window in WINDOWS]
    each = (f.over("stay").cast(pl.Float32).alias(str(at)) for at, f in enumerate(features))
    return frame.with_columns(stay=stays.stay_of_row).select(each).to_numpy(writable=True)


def fit_baseline(kind: str, pooled: SiteFragment[Stays], card: Card) -> Baseline:
    variables = [
        variable for variable in updated_variables([], pooled.train, pooled.name) if variable.spread
    ]
    parts = []
    for part, stays in (("training", pooled.train), ("tune", pooled.tune)):
        known = ~np.isnan(stays.labels)
        if reason := why_not_both(stays.labels[known]):
            raise InputError(f"In the {part} part of {pooled.name}, {reason}. Give it more stays.")
        parts.append((summaries(stays, variables)[known], stays.labels[known]))
    fit = _boosted_trees if kind == "lightgbm" else _logistic
    model = Baseline(card, variables, fit(parts[0], parts[1], card.split_seed))
    rows = TuneRows.of(pooled.tune, model.logits(pooled.tune))
    choose_on_tune(card, rows, pooled.name, recalibrate=False)
    return model


def _boosted_trees(train: Rows, tune: Rows, seed: int) -> Callable[[np.ndarray], np.ndarray]:
    import lightgbm

    leaf = min(LEAF_ROWS, max(1, int(LEAF_SHARE * len(train[1]))))
    settings = {"objective": "binary", "num_leaves": 15, "min_data_in_leaf": leaf}
    settings |= {
        "feature_fraction": 0.3,
        "lambda_l2": 100 * leaf / LEAF_ROWS,
        "learning_rate": 0.05,
    }
    settings |= {"seed": seed % 2**31, "num_threads": 1, "verbose": -1}
    stop = lightgbm.early_stopping(50, verbose=False)
    trees = lightgbm.train(
        settings, lightgbm.Dataset(*train), 3000, [lightgbm.Dataset(*tune)], callbacks=[stop]
    )
    return lambda features: np.asarray(trees.predict(features, raw_score=True, num_threads=1))


def _logistic(train: Rows, tune: Rows, seed: int) -> Callable[[np.ndarray], np.ndarray]:
    """Features are standardised and cut off at 5 SD; a missing one is the mean."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # an empty feature
        moments = [(np.nanmean(x, dtype=float), np.nanstd(x, dtype=float)) for x in train[0].T]
    centre, spread = np.nan_to_num(np.array(moments, np.float32)).T

    def standard(features: np.ndarray) -> np.ndarray:
        features -= centre
        features /= np.where(spread > 0, spread, np.inf)
        return np.nan_to_num(features, copy=False).clip(-5, 5, out=features)

    (x, y), (x_tune, y_tune) = ((standard(x), y) for x, y in (train, tune))
    model, fits = LogisticRegression(warm_start=True, max_iter=300, random_state=seed), []
    for penalty in PENALTIES:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            model.set_params(C=penalty).fit(x, y)
        loss = np.logaddexp(0, (1 - 2 * y_tune) * model.decision_function(x_tune)).mean()
        fits.append((loss, model.coef_[0].copy(), float(model.intercept_[0])))
    _, weight, bias = min(fits, key=lambda fit: fit[0])
    return lambda features: standard(features) @ weight + bias
