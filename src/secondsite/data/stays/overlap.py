"""Find stays that two sites share. Ids differ between sites, so measurements are compared."""

from typing import TYPE_CHECKING

import numpy as np

from secondsite.data.hashing import MIN_DISTINCT_VALUES, value_hashes

if TYPE_CHECKING:
    from secondsite.data.stays.stays import Stays

OPENING_VALUES = 8  # the first values of a variable in a stay that are compared
OPENING_DISTINCT = 5  # how many of those must differ, so that a match is not chance
OPENING_VARIABLES = 2  # how many variables must match


def shared_stays(first: "Stays", second: "Stays") -> np.ndarray:
    """Return the (P, 2) indices of the pairs of stays that are the same at both sites.

    Two stays are the same if all their values are equal, step by step, or if two variables begin
    with the same eight varied values. Only variables that both sites measure are compared, and a
    variable that counts the hours is not. So a copy is found whatever its ids, labels and starting
    time, even if it was cut short or some columns were recoded.
    """
    names = sorted(_compared(first) & _compared(second))
    pairs = [np.empty((0, 2), np.int64)]
    for columns in zip(first.columns(names), second.columns(names), strict=True):
        (left, left_keys), (right, right_keys) = map(_openings, (first, second), columns)
        _, i, j = np.intersect1d(left_keys, right_keys, return_indices=True)
        pairs.append(np.column_stack([left[i], right[j]]))
    matched, votes = np.unique(np.concatenate(pairs), axis=0, return_counts=True)
    found = [matched[votes >= OPENING_VARIABLES], _wholly_equal(first, second, names)]
    return np.unique(np.concatenate(found), axis=0)


def _openings(stays: "Stays", column: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the stays whose first values of a variable vary enough, and a hash of those values."""
    rows = np.flatnonzero(~np.isnan(stays.values[:, column]))
    bounds = np.searchsorted(rows, stays.offsets)
    stay = np.flatnonzero(np.diff(bounds) >= OPENING_VALUES)
    values = stays.values[rows[bounds[stay, None] + np.arange(OPENING_VALUES)], column]
    varied = (np.diff(np.sort(values)) > 0).sum(1) + 1 >= OPENING_DISTINCT
    distinctive = (
        varied & (values[:, 1:] < values[:, :-1]).any(1) & (values[:, 1:] > values[:, :-1]).any(1)
    )
    keys = value_hashes(np.arange(OPENING_VALUES, dtype=np.uint64), values[distinctive]).sum(1)
    return stay[distinctive], keys


def _wholly_equal(first: "Stays", second: "Stays", names: list[str]) -> np.ndarray:
    """Return the pairs of stays whose values are all equal, and too varied to be so by chance."""
    prints = _fingerprints(first, names), _fingerprints(second, names)
    _, left, right = np.intersect1d(*prints, return_indices=True)
    columns = first.columns(names)

    def distinctive(stay: int) -> bool:
        values = first.values[first.offsets[stay] : first.offsets[stay + 1], columns]
        return len(np.unique(values[~np.isnan(values)])) >= MIN_DISTINCT_VALUES

    return np.column_stack([left, right])[np.array([distinctive(stay) for stay in left], bool)]


def _compared(stays: "Stays") -> set[str]:
    """Return the names of the variables that have values and do not just count the hours."""

    def informative(column: np.ndarray) -> bool:
        return not (np.isnan(column).all() or np.array_equal(column, stays.time))

    by_name = zip(stays.variables, stays.values.T, strict=True)
    return {name.casefold() for name, column in by_name if informative(column)}


def _fingerprints(stays: "Stays", names: list[str]) -> np.ndarray:
    """Return an (S,) hash of each stay, from the step, variable and value of its measurements."""
    total = np.zeros(len(stays.time), np.uint64)
    step = stays.step_of_row.astype(np.uint64)
    for place, column in enumerate(stays.columns(names)):
        rows = np.flatnonzero(~np.isnan(stays.values[:, column]))
        cell = step[rows] * np.uint64(len(names)) + np.uint64(place)
        total[rows] += value_hashes(cell, stays.values[rows, column])
    return np.add.reduceat(total, stays.offsets[:-1])
