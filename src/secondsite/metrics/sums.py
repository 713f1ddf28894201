"""Learn from totals over sites: the same code runs on one machine and in a consortium.

A contributor is an object that holds one site's rows. Its methods that are marked `summed` each
return an array of sums, and whoever learns sees only the total of those arrays over the sites.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

import numpy as np

from secondsite.parallel import kernel

P = ParamSpec("P")
Method = TypeVar("Method", bound=Callable[..., np.ndarray])

FEWEST_MASKED = 3  # sites; of two, each can subtract its part from a total and get the other's
SUMMED: dict[str, Callable[..., np.ndarray]] = {}  # all that a hospital can be asked to add up
SUMS_OF_VALUES = set[str]()  # those of them by which a model learns from the patients' values


def summed(method: Method) -> Method:
    """Mark a contributor's method as one whose total a coordinator may ask for."""
    SUMMED[method.__qualname__] = method
    return method


def summed_values(method: Method) -> Method:
    """Do as `summed` does, for sums of values. A hospital records with whom it adds those up."""
    SUMS_OF_VALUES.add(method.__qualname__)
    return summed(method)


class Totals(Protocol):
    """Calls a method at every site, with the same arguments, and adds up the results."""

    def __call__(
        self, method: Callable[Concatenate[Any, P], np.ndarray], /, *args: P.args, **named: P.kwargs
    ) -> np.ndarray: ...


def totals_of(contributors: Sequence[object]) -> Totals:
    """Return the totals of contributors that are all in this process."""

    def totals(method: Callable[..., np.ndarray], /, *args: Any, **named: Any) -> np.ndarray:
        return sum((method(site, *args, **named) for site in contributors), np.zeros(()))

    return totals


@dataclass(frozen=True)
class SortedKeys:
    """A site's values as whole numbers in ascending order, so that it can count any range."""

    keys: np.ndarray
    patient: np.ndarray | None  # of each key; None if no patient has two keys in one range

    def count(self, starts: np.ndarray, width: int, limit: int) -> np.ndarray:
        """Return the (2, n) rows and patients in n ranges. Patients are counted up to `limit`."""
        starts = starts.astype(np.int64)
        first, last = np.searchsorted(self.keys, np.column_stack([starts, starts + width])).T
        if self.patient is None:
            return np.array([last - first, np.minimum(last - first, limit)])
        return np.array([last - first, _count_patients(self.patient, first, last, limit)])


@kernel
def _count_patients(
    patient: np.ndarray, first: np.ndarray, last: np.ndarray, limit: int
) -> np.ndarray:
    counts, seen = np.zeros(len(first), np.int64), np.empty(limit, patient.dtype)
    for at in range(len(first)):
        for row in range(first[at], last[at]):
            if patient[row] not in seen[: counts[at]]:
                seen[counts[at]] = patient[row]
                counts[at] += 1
                if counts[at] == limit:
                    break
    return counts


@dataclass(frozen=True)
class Histogram:
    """Bins of keys in ascending order, each of which holds at least the limit of patients."""

    middles: np.ndarray  # a key within the span of each bin's values, or the one that they share
    rows: np.ndarray  # in each bin
    cuts: np.ndarray  # keys that have the limit of patients between any two, and beyond each end


def histogram(
    count: Callable[[np.ndarray, int], np.ndarray], groups: int, bits: int, limit: int, share: float
) -> Histogram:
    """Find bins by halving ranges of keys, so that no range with few patients is looked into.

    Group g has the keys from g · 2^bits. `count` is the total of `SortedKeys.count`. A half with
    under `limit` patients joins the other half. A range with under `share` of its group's rows is
    not divided, unless it is the group's first or last.
    """
    start = np.arange(groups, dtype=np.int64) << bits
    total, patients = count(start, 1 << bits)
    start = start[patients >= limit]
    # A range stands for the rows ranked from `low` to `high`. Its own first row has this `rank`.
    rank, low, high = np.zeros(len(start)), np.zeros(len(start)), total[start >> bits]
    middles, sizes, cuts = [], [], [start[:0]]
    for width in (1 << level for level in reversed(range(bits))):
        if not len(start):
            break
        halves = np.column_stack([start, start + width])  # in order, which is quickest to search
        rows, patients = count(halves.ravel(), width).reshape(2, -1, 2).swapaxes(1, 2)
        (left, right), middle, whole = patients >= limit, rank + rows[0], total[start >> bits]
        both, inner = left & right, (low > 0) & (high < whole)
        done = ~(left | right) | (both & inner & (high - low < share * whole))
        middles.append(start[done] + width)
        sizes.append((high - low)[done])
        cuts.append(start[both] + width)
        kept = np.column_stack([left & ~done, right & ~done])
        start, rank = halves[kept], np.column_stack([rank, middle])[kept]
        low, high = (
            np.column_stack([low, np.where(both, middle, low)])[kept],
            np.column_stack([np.where(both, middle, high), high])[kept],
        )
    keys, rows = np.concatenate([*middles, start]), np.concatenate([*sizes, high - low])
    order = np.argsort(keys)
    return Histogram(keys[order], rows[order], np.sort(np.concatenate(cuts)))
