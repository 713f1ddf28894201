"""The greedy search of Pham et al. (CVPR 2026), for every setting of a grid at once.

Groups of features are scored alone, and then as growing prefixes. A linear head's logits are a sum
over features, so a running sum gives every prefix for the price of one pass. Any other head is
called once for each score.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Protocol

import numpy as np

from secondsite.metrics.sample import Outcome
from secondsite.parallel import in_threads, kernel, thread_count
from secondsite.progress import progress
from secondsite.pruning.criterion import Criterion, arrange
from secondsite.pruning.heads import Head, LabelledFeatures, LinearHead, masked_logits, row_slices

KEPT_BYTES = 1_200_000_000  # features up to this size are transposed once and kept in memory
BLOCK_BYTES = 600_000_000  # larger ones are transposed in blocks, of this size over all threads
ARRANGED_BYTES = 2**20  # scores that wait for their sort; about what a core's cache holds
Advance = Callable[[float], None]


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


@dataclass(frozen=True)
class Sweep:
    """An order in which to add features, and the stops at which to take a score."""

    features: np.ndarray
    stops: np.ndarray  # ascending counts of features
    cumulative: bool  # if not, start again from no features after each stop

    @property
    def cost(self) -> float:
        """Estimate the work in units of one score.

        Adding a feature costs far less than a score's sort.
        """
        return len(self.stops) + self.stops[-1] / 16

    def chunks(self, count: int) -> Iterator["Sweep"]:
        """Split the sweep into `count` sweeps that together give exactly the same scores."""
        done = 0
        for stops in np.array_split(self.stops, min(count, len(self.stops))):
            yield replace(self, features=self.features[done : stops[-1]], stops=stops - done)
            done = 0 if self.cumulative else stops[-1]


class Sweeper(Protocol):
    """A function that scores sweeps for one head and one set of features."""

    def __call__(
        self, sweeps: Sequence[Sweep], criterion: Criterion, advance: Advance
    ) -> list[np.ndarray]:
        """Return the scores at each sweep's stops, and tell `advance` how many were just taken."""


def sweeper(head: Head, features: np.ndarray) -> Sweeper:
    """Return the fastest sweeper that suits this head."""
    return (
        LinearSweeper(head, features)
        if isinstance(head, LinearHead)
        else _FunctionSweeper(head, features)
    )


@dataclass(frozen=True)
class _FunctionSweeper:
    """A sweeper for any head, which calls it once for each score."""

    head: Head
    features: np.ndarray

    def __call__(
        self, sweeps: Sequence[Sweep], criterion: Criterion, advance: Advance
    ) -> list[np.ndarray]:
        def score(kept: np.ndarray) -> float:
            mask = np.isin(np.arange(self.features.shape[1]), kept)
            advance(1)
            return criterion.of_logits(masked_logits(self.head, self.features, mask))

        def run(sweep: Sweep) -> np.ndarray:
            starts = np.zeros_like(sweep.stops) if sweep.cumulative else np.r_[0, sweep.stops[:-1]]
            spans = zip(starts, sweep.stops, strict=True)
            return np.array([score(sweep.features[start:stop]) for start, stop in spans])

        return [run(sweep) for sweep in sweeps]  # a user's head may not be thread-safe


class LinearSweeper:
    """A sweeper for a linear head, which keeps a running sum of the logits and uses threads."""

    def __init__(self, head: LinearHead, features: np.ndarray) -> None:
        self.weight, self.bias = np.ascontiguousarray(head.weight.T), head.bias
        self.features = features
        exact_in_32 = np.can_cast(features.dtype, np.float32)
        self.dtype = np.dtype(np.float32 if exact_in_32 else np.float64)
        self.columns: np.ndarray | None = None
        if features.size * self.dtype.itemsize <= KEPT_BYTES:
            columns = self.columns = np.empty(features.shape[::-1], self.dtype)
            slices = row_slices(features, 64 * features.shape[1] + 2**16)
            in_threads(lambda rows: np.copyto(columns[:, rows], features[rows].T), slices)

    def __call__(
        self, sweeps: Sequence[Sweep], criterion: Criterion, advance: Advance
    ) -> list[np.ndarray]:
        share = sum(sweep.cost for sweep in sweeps) / (2 * thread_count())
        cut = [list(sweep.chunks(int(np.ceil(sweep.cost / share)))) for sweep in sweeps]
        largest_first = sorted((p for chunks in cut for p in chunks), key=lambda p: -p.cost)
        results = in_threads(lambda chunk: self._run(chunk, criterion, advance), largest_first)
        scores = dict(zip(map(id, largest_first), results, strict=True))
        return [np.concatenate([scores[id(chunk)] for chunk in chunks]) for chunks in cut]

    def _run(self, sweep: Sweep, criterion: Criterion, advance: Advance) -> np.ndarray:
        """Return the scores of one sweep."""
        total = np.zeros(criterion.place.shape)
        arranged = np.empty((max(1, ARRANGED_BYTES // total.nbytes), *total.shape))
        stop = np.zeros(len(sweep.features), bool)
        stop[sweep.stops - 1] = True
        scores = []
        for span, columns, index in self._blocks(sweep.features):
            weight, at = self.weight[sweep.features[span]], 0
            while at < len(index):
                at, count = _accumulate(
                    columns, index, weight, stop[span], at, sweep.cumulative,
                    total, self.bias, criterion.softmax, criterion.place, arranged,
                )  # fmt: skip
                scores.append(criterion.of_arranged(arranged[:count]))
                advance(count)
        return np.concatenate(scores)

    def _blocks(self, wanted: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """Yield the wanted features in blocks.

        Each block is a span of `wanted`, a (columns, N) array, and the index of each of the span's
        features in that array.
        """
        if self.columns is not None:
            yield slice(None), self.columns, wanted
            return
        rows = len(self.features)
        width = max(1, BLOCK_BYTES // (thread_count() * rows * self.dtype.itemsize))
        block = np.empty((min(width, len(wanted)), rows), self.dtype)
        for start in range(0, len(wanted), width):
            span = slice(start, start + width)
            chosen, index = np.unique(wanted[span], return_inverse=True)
            for first in range(0, rows, 512):
                part = slice(first, first + 512)
                block[: len(chosen), part] = self.features[part].take(chosen, axis=1).T
            yield span, block, index


@kernel
def _accumulate(
    columns: np.ndarray,
    index: np.ndarray,
    weight: np.ndarray,
    stop: np.ndarray,
    at: int,
    cumulative: bool,
    total: np.ndarray,
    bias: np.ndarray,
    softmax: bool,
    place: np.ndarray,
    arranged: np.ndarray,
) -> tuple[int, int]:
    """Add features to the logits in `total`, starting at `at`, until `arranged` is full.

    Return the position of the next feature, and the number of sets of scores written.
    """
    count = 0
    while at < len(index) and count < len(arranged):
        if at + 4 <= len(index) and not (stop[at] or stop[at + 1] or stop[at + 2]):
            a, b = columns[index[at]], columns[index[at + 1]]
            c, d = columns[index[at + 2]], columns[index[at + 3]]
            for k in range(len(total)):
                row, (wa, wb, wc, wd) = total[k], weight[at : at + 4, k]
                for i in range(len(row)):  # in the same order as one by one
                    row[i] = row[i] + wa * a[i] + wb * b[i] + wc * c[i] + wd * d[i]
            at += 4
        else:
            a = columns[index[at]]
            for k in range(len(total)):
                row, wa = total[k], weight[at, k]
                for i in range(len(row)):
                    row[i] += wa * a[i]
            at += 1
        if stop[at - 1]:
            arrange(total, bias, softmax, place, arranged[count])
            count += 1
            if not cumulative:
                total[:] = 0.0
    return at, count
