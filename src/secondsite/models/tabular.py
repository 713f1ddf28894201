"""A study's pooled baselines: logistic regression and LightGBM on summaries of each stay's past."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import polars as pl
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from secondsite.data.site import SiteFragment
from secondsite.data.stays.stays import Stays
from secondsite.errors import InputError
from secondsite.evidence.estimate import why_not_both
from secondsite.extras import require_extra
from secondsite.models.base import Learner, PlannedVisit
from secondsite.models.calibration import TuneRows, calibrate_after_training
from secondsite.models.card import Card
from secondsite.models.options import TrainOptions
from secondsite.models.variables import Variable, updated_variables
from secondsite.storage.checkpoints import EpochFile

WINDOWS = (6, 24)  # steps
LEAF_ROWS, LEAF_SHARE = 2000, 0.02  # a leaf has so many rows, or that share of a small site's
RIDGE_GRID = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)  # scikit-learn's C, tried from the strongest
Rows = tuple[np.ndarray, np.ndarray]  # features and labels
Fitted = Callable[[np.ndarray], np.ndarray]  # from features to logits


@dataclass
class _Baseline(Learner):
    """A model on the summaries of each stay's past. It is fitted once, on the pooled data."""

    card: Card
    variables: Sequence[Variable]
    _predict: Fitted = field(init=False)

    @classmethod
    def create(
        cls, first: SiteFragment[Stays], card: Card, options: TrainOptions, device: str
    ) -> Self:
        return cls(card, [v for v in updated_variables([], first.train, first.name) if v.spread])

    def fit_site(self, visit: PlannedVisit, checkpoint: EpochFile | None) -> None:
        pooled, parts = visit.fragment, []
        for part, stays in (("training", pooled.train), ("tune", pooled.tune)):
            known = ~np.isnan(stays.labels)
            if reason := why_not_both(stays.labels[known]):
                raise InputError(
                    f"In the {part} part of {pooled.name}, {reason}. Give it more stays."
                )
            parts.append((summaries(stays, self.variables)[known], stays.labels[known]))
        self._predict = self._fit(parts[0], parts[1], self.card.split_seed)
        self.calibrate(pooled.tune, pooled.name)

    def calibrate(self, tune: Stays, site: str) -> None:
        """A baseline keeps its own calibration, and gets only a threshold."""
        calibrate_after_training(self.card, TuneRows.of(tune, self.logits(tune)), site, fit=False)

    def logits(self, data: Stays) -> np.ndarray:
        return self._predict(summaries(data, self.variables)).astype(np.float64)[:, None]

    @abstractmethod
    def _fit(self, train: Rows, tune: Rows, seed: int) -> Fitted: ...


def summaries(stays: Stays, variables: Sequence[Variable]) -> np.ndarray:
    """Return (R, L) features that summarise each step's past.

    Every variable gives its last value. One that changes also gives its last change, the steps
    since it was measured, and its count. A vital sign or a treatment also gives its least value,
    greatest value, mean and SD in each window.
    """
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


class PooledTrees(_Baseline):
    """LightGBM, stopped early on the tune data."""

    @classmethod
    def check_options(cls, options: TrainOptions) -> None:
        require_extra("lightgbm", "lightgbm")

    def _fit(self, train: Rows, tune: Rows, seed: int) -> Fitted:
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


class PooledLogistic(_Baseline):
    """A ridge logistic regression, with its penalty chosen on the tune data."""

    def _fit(self, train: Rows, tune: Rows, seed: int) -> Fitted:
        """Features are standardised and cut off at 5 SD; a missing one is set to the mean."""
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # an empty feature
            moments = [(np.nanmean(x, dtype=float), np.nanstd(x, dtype=float)) for x in train[0].T]
        centre, spread = np.nan_to_num(np.array(moments, np.float32)).T

        def standard(features: np.ndarray) -> np.ndarray:
            features -= centre
            features /= np.where(spread > 0, spread, np.inf)
            return np.nan_to_num(features, copy=False).clip(-5, 5, out=features)

        (x, y), (x_tune, y_tune) = ((standard(x), y) for x, y in (train, tune))
        model, fits = LogisticRegression(warm_start=True, max_iter=300, random_state=seed), []
        for penalty in RIDGE_GRID:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                model.set_params(C=penalty).fit(x, y)
            loss = np.logaddexp(0, (1 - 2 * y_tune) * model.decision_function(x_tune)).mean()
            fits.append((loss, model.coef_[0].copy(), float(model.intercept_[0])))
        _, weight, bias = min(fits, key=lambda fit: fit[0])
        return lambda features: standard(features) @ weight + bias
