"""Greedy feature pruning as a scikit-learn selector."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from secondsite.errors import InputError, require_choice
from secondsite.notices import notice
from secondsite.pruning.base import Pruner, grid, require_tune
from secondsite.pruning.grouping import correlated_order
from secondsite.pruning.inputs import LabelledFeatures
from secondsite.pruning.search import best_setting, prefix_curves, tune_scores

GROUP_SIZES = [2**power for power in range(9)]
MIN_KEEPS = [tenth / 10 for tenth in range(10)]
SATURATED = 0.99  # above this training score, all candidate sets of features score nearly alike


class GreedyFeaturePruner(Pruner):
    """Drop the features that a trained head does better without (Pham et al., CVPR 2026).

    The features are divided into groups, and each group is scored on its own by the mean of AUROC
    and AUPRC. The groups are then added from best to worst, and the set with the highest training
    score is kept. Nothing is retrained.

    Args:
        head: The trained last layer, as `(weight, bias)` with a weight of shape (C, L), a
            `torch.nn.Linear`, a fitted scikit-learn linear model, or any function from features to
            logits. A function is much slower.
        group_size: The number of features in a group, the paper's n. Give one value, a list, or
            None for 1, 2, 4 and so on up to 256. Choosing among several needs tune data.
        min_keep: The smallest share of the features to keep, the paper's r. Give one value, a list,
            or None for 0 to 0.9 in steps of 0.1.
        grouping: "contiguous" groups neighbouring features, as published. "correlated" groups
            features that vary together.
        refit: Whether to refit the calibration intercept and slope on the tune data, if `fit` is
            given any.

    Attributes:
        support_: The (L,) mask of the kept features.
        scores_: The (L,) score of each feature's group on its own.
        group_size_: The chosen group size.
        min_keep_: The chosen smallest share.
        curve_: The training score after each group is added, for the chosen group size.
        grid_: The `group_size`, `min_keep`, number `kept` and, with tune data, `tune_score` of
            every setting.
    """

    def __init__(
        self,
        head: Any,
        group_size: int | Sequence[int] | None = None,
        min_keep: float | Sequence[float] | None = None,
        *,
        grouping: str = "contiguous",
        refit: bool = True,
    ) -> None:
        self.head = head
        self.group_size = group_size
        self.min_keep = min_keep
        self.grouping = grouping
        self.refit = refit

    def _select(self, train: LabelledFeatures, tune: LabelledFeatures | None) -> np.ndarray:
        require_choice("grouping", self.grouping, ("contiguous", "correlated"))
        given = grid("group_size", self.group_size, GROUP_SIZES, 1, math.inf)
        sizes, shares = [int(n) for n in given], grid("min_keep", self.min_keep, MIN_KEEPS, 0, 1)
        if sizes != given:
            raise InputError(f"group_size must be a whole number, not {self.group_size!r}.")
        require_tune(tune, len(sizes) * len(shares), "group_size and for min_keep")

        width = train.features.shape[1]
        order = (
            correlated_order(train.features) if self.grouping == "correlated" else np.arange(width)
        )
        curves = prefix_curves(self.head_, train, self.outcome_, order, sizes)
        if (full := curves[0].scores[-1]) > SATURATED:
            notice(
                f"The unpruned head scores {full:.3f} on its training data, so the candidate sets "
                "of features can hardly be told apart. Trust only the scores on other data."
            )
        kept = np.array([[curve.best(share) for share in shares] for curve in curves])
        by_size, by_share = np.meshgrid(sizes, shares, indexing="ij")
        self.grid_ = {
            "group_size": by_size.ravel(),
            "min_keep": by_share.ravel(),
            "kept": kept.ravel(),
        }
        best = 0
        if tune is not None:
            scores = tune_scores(self.head_, tune, self.outcome_, [c.ranked for c in curves], kept)
            self.grid_["tune_score"], best = scores.ravel(), best_setting(scores, kept)
        self.curve_ = curves[best // len(shares)]
        self.group_size_, self.min_keep_ = self.curve_.group_size, shares[best % len(shares)]
        self.scores_ = self.curve_.solo
        return np.isin(np.arange(width), self.curve_.ranked[: kept.flat[best]])
