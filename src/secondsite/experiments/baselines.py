"""A study's pooled baselines: logistic regression and LightGBM on summaries of each stay's past."""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from secondsite.errors import InputError
from secondsite.learners.base import Fittable, PlannedVisit
from secondsite.learners.card import Card
from secondsite.learners.censoring import rows_to_learn
from secondsite.learners.options import TrainOptions
from secondsite.learners.tabular.summaries import Feature, feature_chunks, feature_rows, features_of
from secondsite.learners.trees.lightgbm_process import Growing, Labelled, grown
from secondsite.learners.variables import updated_variables
from secondsite.metrics.estimate import why_not_both
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import SiteFragment
from secondsite.storage.checkpoints import EpochFile

LEAF_ROWS, LEAF_SHARE = 2000, 0.02  # a leaf has so many rows, or that share of a small site's
RIDGE_GRID = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)  # scikit-learn's C, tried from the strongest
Fitted = Callable[[np.ndarray], np.ndarray]  # from features to logits


@dataclass
class _Baseline(Fittable):
    """A model on the summaries of each stay's past. It is fitted once, on the pooled data."""

    card: Card
    features: Sequence[Feature]
    _predict: Fitted = field(init=False)

    @classmethod
    def create(
        cls, first: SiteFragment[Stays], card: Card, options: TrainOptions, device: str
    ) -> Self:
        variables = [v for v in updated_variables([], first.train, first.name) if v.spread]
        return cls(card, features_of(variables, first.train.target.timed))

    def fit_site(self, visit: PlannedVisit, checkpoint: EpochFile | None) -> None:
        pooled, parts = visit.fragment, []
        for part, stays in (("training", pooled.train), ("tune", pooled.tune)):
            times = np.bincount(rows := rows_to_learn(stays), minlength=len(stays.labels))
            if reason := why_not_both(stays.labels[rows]):
                raise InputError(
                    f"In the {part} part of {pooled.name}, {reason}. Give it more {stays.unit}s."
                )
            features = feature_rows(stays, self.features, times > 0)
            if times.max() > 1:
                features = features.repeat(times[times > 0], axis=0)
            parts.append((features, stays.labels[rows]))
        self._predict = self._fit(parts[0], parts[1], self.card.split_seed)

    @property
    def fits_calibration(self) -> bool:
        """A baseline keeps its own calibration, and gets only a threshold."""
        return False

    def logits(self, data: Stays) -> np.ndarray:
        each = map(self._predict, feature_chunks(data, self.features))
        return np.concatenate([np.empty(0), *each])[:, None]

    @abstractmethod
    def _fit(self, train: Labelled, tune: Labelled, seed: int) -> Fitted: ...


class PooledTrees(_Baseline):
    """LightGBM, stopped early on the tune data."""

    def _fit(self, train: Labelled, tune: Labelled, seed: int) -> Fitted:
        leaf = min(LEAF_ROWS, max(1, int(LEAF_SHARE * len(train[1]))))
        settings = {"num_leaves": 15, "min_data_in_leaf": leaf, "feature_fraction": 0.3}
        settings |= {
            "lambda_l2": 100 * leaf / LEAF_ROWS,
            "learning_rate": 0.05,
            "seed": seed % 2**31,
        }
        (forest,) = grown([Growing(train, settings, 3000, tune)])
        return forest.logits


class PooledLogistic(_Baseline):
    """A ridge logistic regression, with its penalty chosen on the tune data."""

    def _fit(self, train: Labelled, tune: Labelled, seed: int) -> Fitted:
        """Features are standardised and cut off at 5 SD; a missing one is set to the mean."""
        from sklearn.exceptions import ConvergenceWarning  # only this baseline needs scikit-learn
        from sklearn.linear_model import LogisticRegression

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
