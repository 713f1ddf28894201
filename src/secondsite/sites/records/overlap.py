"""Find stays that two sites share. Ids differ between sites, so measurements are compared."""

from typing import TYPE_CHECKING

import numpy as np

from secondsite.sites.hashing import MIN_DISTINCT_VALUES, value_hashes
from secondsite.sites.records.mapped import blocks

if TYPE_CHECKING:
    from secondsite.sites.records.stays import Stays

OPENING_VALUES = 8  # the first values of a variable in a stay that are compared
OPENING_DISTINCT = 5  # how many of those must differ, so that a match is not chance
OPENING_VARIABLES = 2  # how many variables must match
CHANCE = 1e-6  # equal rows are copies only if chance would give them more rarely than this
MANY_VALUES = 10  # a variable with so many different values can make a row distinctive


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


def shared_rows(first: "Stays", second: "Stays") -> np.ndarray:
    """Return the (P, 2) indices of the rows that two cohort tables share beyond chance.

    Patients with the same few values are common. So equal rows count only if their values are too
    rare to meet by chance, or if the two tables have far more equal rows between them than each
    has within itself, or if one table is the other in another order.
    """
    measured = ({name.casefold() for name in own.measured_variables} for own in (first, second))
    names = sorted(set.intersection(*measured))
    prints = row_hashes(first, names), row_hashes(second, names)
    common, left, right = np.intersect1d(*prints, return_indices=True)
    pairs = np.column_stack([left, right])
    if not (names and len(pairs)):
        return pairs[:0]
    if len(common) >= MANY_VALUES and np.array_equal(np.sort(prints[0]), np.sort(prints[1])):
        return pairs
    rows, counts = np.unique(np.concatenate(prints), return_counts=True)
    twice = np.isin(common, rows[counts == 2])
    if _beyond_chance(int(twice.sum()), int((counts == 2).sum()), len(first), len(second)):
        return pairs[twice]
    log_expected = np.full(len(pairs), np.log(len(first) * len(second)))
    for columns in zip(first.columns(names), second.columns(names), strict=True):
        both = np.concatenate([first.column(columns[0]), second.column(columns[1])])
        _, place, counts = np.unique(both, return_inverse=True, return_counts=True)
        if len(counts) >= MANY_VALUES:
            log_expected += np.log(counts[place[left]] / len(both))
    return pairs[log_expected < np.log(CHANCE)]


def row_hashes(table: "Stays", names: list[str]) -> np.ndarray:
    """Return an (R,) hash of each row's values of these variables."""
    columns, places = table.columns(names), np.arange(len(names), dtype=np.uint64)
    chunks = (table.values[rows][:, columns] for rows in blocks(table.values))
    each = (np.where(np.isnan(own), np.uint64(0), value_hashes(places, own)) for own in chunks)
    return np.concatenate([hashes.sum(1) for hashes in each])


def _beyond_chance(across: int, twice: int, first: int, second: int) -> bool:
    """Test whether too many of the rows that occur exactly twice have one copy in each table.

    By chance, the two copies fall into the tables as any two rows would, and a difference between
    the sites only keeps them together. This is Chernoff's bound on the binomial tail.
    """
    share = 2 * first * second / ((first + second) * (first + second - 1))
    if across <= share * twice:
        return False
    log_tail = across * np.log(share * twice / across)
    if within := twice - across:
        log_tail += within * np.log((1 - share) * twice / within)
    return bool(log_tail < np.log(CHANCE))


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
