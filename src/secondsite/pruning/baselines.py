"""The magnitude and L1 baselines, on the head alone."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from secondsite.errors import InputError
from secondsite.progress import progress
from secondsite.pruning.base import Pruner, grid, require_tune
from secondsite.pruning.criterion import Criterion
from secondsite.pruning.heads import LinearHead
from secondsite.pruning.inputs import LabelledFeatures, masked_logits
from secondsite.pruning.search import best_setting, fewest_groups, tune_scores

SHARES = [twentieth / 20 for twentieth in range(1, 21)]
L1_GRID = [0.003, 0.01, 0.03, 0.1, 0.3, 0.6]
L1_ROWS, L1_CELLS = 50_000, 20_000_000  # a larger training set is sampled for the refit
ABSENT_LOGIT = 20.0  # for an output that has one outcome only


class MagnitudePruner(Pruner):
    """Keep the features whose weights in the head have the largest norm.

    Args:
        head: The trained last layer, as `(weight, bias)` with a weight of shape (C, L), a
            `torch.nn.Linear`, or a fitted scikit-learn linear model.
        keep: The share of the features to keep. Give one value, a list, or None for 0.05 to 1 in
            steps of 0.05. Choosing among several needs tune data.
        refit: Whether to refit the calibration intercept and slope on the tune data, if `fit` is
            given any.

    Attributes:
        support_: The (L,) mask of the kept features.
        scores_: The (L,) norm of each feature's weights.
        keep_: The chosen share.
    """

    def __init__(
        self, head: Any, keep: float | Sequence[float] | None = None, *, refit: bool = True
    ) -> None:
        self.head = head
        self.keep = keep
        self.refit = refit

    def _select(self, train: LabelledFeatures, tune: LabelledFeatures | None) -> np.ndarray:
        if not isinstance(self.head_, LinearHead):
            raise InputError("Magnitude pruning needs the weights of a linear head.")
        shares = grid("keep", self.keep, SHARES, 0, 1)
        require_tune(tune, len(shares), "keep")
        self.scores_ = np.linalg.norm(self.head_.weight, axis=0)
        ranked = np.argsort(-self.scores_, kind="stable")
        kept, best = np.array([[fewest_groups(share, len(ranked), 1) for share in shares]]), 0
        if tune is not None:
            best = best_setting(tune_scores(self.head_, tune, self.outcome_, [ranked], kept), kept)
        self.keep_ = shares[best]
        return np.isin(np.arange(len(ranked)), ranked[: kept[0, best]])


class L1Pruner(Pruner):
    """Refit the head with an L1 penalty, and keep the features that still have a weight.

    Each output is fitted against the rest, on standardised features.

    Args:
        head: The trained last layer, as `(weight, bias)` with a weight of shape (C, L), a
            `torch.nn.Linear`, a fitted scikit-learn linear model, or any function from features to
            logits. It defines the outputs, and its weights are not used.
        penalty: The strength of the penalty, as a share of the smallest one that would keep no
            feature. Give one value, a list, or None for six values from 0.003 to 0.6. Choosing
            among several needs tune data.
        refit: Whether to refit the calibration intercept and slope on the tune data, if `fit` is
            given any.

    Attributes:
        support_: The (L,) mask of the kept features.
        scores_: The (L,) norm of each standardised feature's new weights.
        head_: The refitted head, which makes the predictions.
        penalty_: The chosen penalty.
    """

    def __init__(
        self, head: Any, penalty: float | Sequence[float] | None = None, *, refit: bool = True
    ) -> None:
        self.head = head
        self.penalty = penalty
        self.refit = refit

    def _select(self, train: LabelledFeatures, tune: LabelledFeatures | None) -> np.ndarray:
        penalties = grid("penalty", self.penalty, L1_GRID, 1e-6, 1)
        require_tune(tune, len(penalties), "penalty")
        rows, width = train.features.shape
        count = min(rows, L1_ROWS, math.ceil(L1_CELLS / width))
        sample = np.sort(np.random.default_rng(0).choice(rows, count, replace=False))
        x, y = train.features[sample].astype(np.float64), train.labels[sample]
        mean, sd = x.mean(0), np.where(np.ptp(x, axis=0) > 0, x.std(0), np.inf)
        x = (x - mean) / sd
        largest_penalty = max(np.abs(x.T @ (y - y.mean(0))).max(), 1e-9)

        heads = []
        with progress("Refitting with an L1 penalty", len(penalties) * y.shape[1]) as advance:
            for penalty in penalties:
                fits = []
                for labels in y.T:
                    fits.append(_lasso(x, labels, penalty * largest_penalty))
                    advance(1)
                weight = np.array([w for w, _ in fits]) / sd
                heads.append(LinearHead(weight, np.array([b for _, b in fits]) - weight @ mean))
        masks, best = np.array([head.weight.any(0) for head in heads]), 0
        if tune is not None:
            score = Criterion(tune, self.outcome_, by_site=True).of_logits
            pairs = zip(heads, masks, strict=True)
            scores = np.array([score(masked_logits(h, tune.features, mask)) for h, mask in pairs])
            best = best_setting(scores, masks.sum(1))
        self.head_, self.penalty_ = heads[best], penalties[best]
        self.scores_ = np.linalg.norm(heads[best].weight * np.where(sd < np.inf, sd, 0), axis=0)
        return masks[best]


def _lasso(x: np.ndarray, labels: np.ndarray, penalty: float) -> tuple[np.ndarray, float]:
    """Return the weights and the intercept of a logistic regression with an L1 penalty."""
    if labels.all() or not labels.any():
        return np.zeros(x.shape[1]), ABSENT_LOGIT if labels.all() else -ABSENT_LOGIT
    # This solver penalises the intercept too; scaling its column makes that negligible.
    model = LogisticRegression(
        C=1 / penalty,
        l1_ratio=1,
        solver="liblinear",
        intercept_scaling=100,
        tol=1e-3,
        random_state=0,
    )
    # A fit that stops early can still be used, since the tune data choose among the fits.
    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
        model.fit(x, labels)
    return model.coef_[0], float(model.intercept_[0])
