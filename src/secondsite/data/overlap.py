"""Find stays that two sites share, by their measurements. Ids say nothing between sites."""

import numpy as np

from secondsite.data.stays import Stays

MIN_DISTINCT_VALUES = 8  # a stay with fewer could equal another by chance


def shared_stays(first: Stays, second: Stays) -> np.ndarray:
    """(K, 2) indices of the stays with the same values at the same steps.

    Only variables that both sites measure are compared, and no clock, so a copy is found
    whatever its ids, labels, column order or starting time.
    """
    names = sorted(_compared(first) & _compared(second))
    prints = _fingerprints(first, names), _fingerprints(second, names)
    _, left, right = np.intersect1d(*prints, return_indices=True)
    columns = first.columns(names)

    def telling(stay: int) -> bool:
        values = first.values[first.offsets[stay] : first.offsets[stay + 1], columns]
        return len(np.unique(values[~np.isnan(values)])) >= MIN_DISTINCT_VALUES

    return np.column_stack([left, right])[np.array([telling(stay) for stay in left], bool)]


def _compared(stays: Stays) -> set[str]:
    def informative(column: np.ndarray) -> bool:
        return not (np.isnan(column).all() or np.array_equal(column, stays.time))

    by_name = zip(stays.variables, stays.values.T, strict=True)
    return {name.casefold() for name, column in by_name if informative(column)}


def _fingerprints(stays: Stays, names: list[str]) -> np.ndarray:
    """(S,) a sum of hashes of each measurement's step, variable and value."""
    total = np.zeros(len(stays.time), np.uint64)
    step = stays.step_of_row.astype(np.uint64)
    for place, column in enumerate(stays.columns(names)):
        values = stays.values[:, column] + np.float32(0)  # contiguous, and −0 becomes 0
        rows = np.flatnonzero(~np.isnan(values))
        cell = step[rows] * np.uint64(len(names)) + np.uint64(place)
        total[rows] += _scramble(cell << np.uint64(32) | values[rows].view(np.uint32))
    return np.add.reduceat(total, stays.offsets[:-1])


def _scramble(keys: np.ndarray) -> np.ndarray:
    for _ in range(3):
        keys = (keys + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio
        keys ^= keys >> np.uint64(29)
    return keys
