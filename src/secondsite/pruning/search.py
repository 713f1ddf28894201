"""The greedy search of Pham et al. (CVPR 2026), for every setting of a grid at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from secondsite.metrics.outcome import Outcome
from secondsite.progress import progress
from secondsite.pruning.criterion import Criterion
from secondsite.pruning.heads import Head
from secondsite.pruning.inputs import LabelledFeatures
from secondsite.pruning.sweeps import Sweep, sweeper


@dataclass(frozen=True)
class PrefixCurve:
    """The result of the search for one group size.

    The groups are ordered from best to worst. A prefix is the first so many groups in that order,
    and each prefix has a training score.
    """

    group_size: int
    solo: np.ndarray  # (L,) the score of each feature's group on its own
    ranked: np.ndarray  # (L,) the features, best group first
    kept: np.ndarray  # (S,) the number of features in each prefix
    scores: np.ndarray  # (S,)

    def best(self, min_keep: float) -> int:
        """Return the number of features in the best prefix that keeps at least `min_keep` of them.

        Of prefixes with equal scores, the shortest wins.
        """
        least = fewest_groups(min_keep, len(self.ranked), self.group_size)
        return int(self.kept[least - 1 + self.scores[least - 1 :].argmax()])


def fewest_groups(min_keep: float, width: int, group_size: int) -> int:
    """Return the fewest groups to keep, K = max(1, ⌈r·L/n⌉).

    The arithmetic is exact, so that a share of 0.1 · 3 of 10 features is 3 and not 4.
    """
    return max(1, math.ceil(Fraction(min_keep).limit_denominator(10**6) * width / group_size))


def prefix_curves(
    head: Head, train: LabelledFeatures, outcome: Outcome, order: np.ndarray, sizes: Sequence[int]
) -> list[PrefixCurve]:
    """Run the search for each group size.

    A group is a run of consecutive features in `order`. Groups are scored on all rows, and prefixes
    on the worst site if sites are given.
    """
    width = len(order)
    pooled = Criterion(train, outcome)
    worst = pooled if train.sites is None else Criterion(train, outcome, by_site=True)
    alone = [Sweep(order, np.r_[n:width:n, width], cumulative=False) for n in sizes]
    with progress("Pruning", 2 * sum(len(sweep.stops) for sweep in alone)) as advance:
        sweep = sweeper(head, train.features)
        solos, prefixes = sweep(alone, pooled, advance), []
        for size, solo in zip(sizes, solos, strict=True):
            group = np.arange(width) // size
            ranked = order[np.argsort(-solo[group], kind="stable")]
            kept = np.cumsum(np.bincount(group)[np.argsort(-solo, kind="stable")])
            prefixes.append(Sweep(ranked, kept, cumulative=True))
        scores = sweep(prefixes, worst, advance)
    place = np.argsort(order)
    return [
        PrefixCurve(size, solo[place // size], prefix.features, prefix.stops, curve)
        for size, solo, prefix, curve in zip(sizes, solos, prefixes, scores, strict=True)
    ]


def tune_scores(
    head: Head,
    tune: LabelledFeatures,
    outcome: Outcome,
    orders: Sequence[np.ndarray],
    kept: np.ndarray,
) -> np.ndarray:
    """Return the tune score of the first `kept[i, j]` features of `orders[i]`, for each i, j."""
    sweeps = [Sweep(r, np.unique(k), cumulative=True) for r, k in zip(orders, kept, strict=True)]
    criterion = Criterion(tune, outcome, by_site=True)
    with progress("Scoring on tune data", sum(len(sweep.stops) for sweep in sweeps)) as advance:
        scores = sweeper(head, tune.features)(sweeps, criterion, advance)
    rows = zip(sweeps, scores, kept, strict=True)
    return np.array([score[np.searchsorted(sweep.stops, counts)] for sweep, score, counts in rows])


def best_setting(scores: np.ndarray, kept: np.ndarray) -> int:
    """Return the flat index of the highest score.

    Ties go to the fewest features, and then to the first setting.
    """
    return int(np.lexsort((kept.ravel(), -scores.ravel()))[0])
