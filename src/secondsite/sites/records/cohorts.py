"""Hold a cohort table, which has a row for each patient and no time, and find shared rows in it."""

import hashlib
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import polars as pl

from secondsite.sites.cache import blocks
from secondsite.sites.records.stays import VISIT, Stays, Step, Target
from secondsite.sites.records.visits import Visits
from secondsite.sites.site import equal_pairs, value_hashes

COHORT_TARGET = Target("patient", "the outcome of each patient")
CHANCE = 1e-6  # equal rows are copies only if chance would give them more rarely than this
MANY_VALUES = 10  # a variable with so many different values can make a row distinctive


@dataclass(frozen=True)
class CohortTable(Stays):
    """Any model of stays can read these rows, but they have no clock."""

    unit: ClassVar[str] = "patient"
    content: ClassVar[str] = "values"

    @property
    def hours(self) -> None:
        return None

    def keys(self) -> pl.DataFrame:
        return super().keys().with_columns(time=pl.lit(None, pl.Int64))

    def digest(self) -> str:
        """Return a SHA-256 that does not depend on the order of the rows either."""
        names = sorted(name.casefold() for name in self.variables)
        rows = row_hashes(self, names)
        if self.follow_up is None:
            rows = rows + np.nan_to_num(self.labels, nan=2).astype(np.uint64)
        else:
            rows = rows + value_hashes(
                np.arange(self.follow_up.shape[1], dtype=np.uint64),
                np.nan_to_num(self.follow_up, nan=-1).astype(np.float32),
            ).sum(1)
        return hashlib.sha256(
            "\0".join(names).encode() + np.sort(rows).astype("<u8").tobytes()
        ).hexdigest()

    def beyond_digest(self) -> bytes:
        """Without ids, the order of the rows decides the split."""
        return super().digest().encode() + super().beyond_digest()

    def shared_with(self, other: Self) -> np.ndarray:
        return shared_rows(self, other)


def stays_class(target: Target, step: Step | None) -> type[Stays]:
    """Return the class that holds data with this kind of outcome and of step."""
    if not target.timed:
        return CohortTable
    return Visits if step == VISIT else Stays


def shared_rows(first: Stays, second: Stays) -> np.ndarray:
    """Return the (P, 2) indices of the rows that two cohort tables share beyond chance.

    Patients with the same few values are common. So equal rows count only if their values are too
    rare to meet by chance, or if the two tables have far more equal rows between them than each
    has within itself, or if one table is the other in another order. In the last two cases nothing
    tells the copies from the others, so every equal row counts.
    """
    measured = ({name.casefold() for name in table.measured_variables} for table in (first, second))
    names = sorted(set.intersection(*measured))
    prints = row_hashes(first, names), row_hashes(second, names)
    pairs = equal_pairs(*prints)
    if not (names and len(pairs)):
        return pairs[:0]
    common = np.unique(prints[0][left := pairs[:, 0]])
    if len(common) >= MANY_VALUES and np.array_equal(np.sort(prints[0]), np.sort(prints[1])):
        return pairs
    rows, counts = np.unique(np.concatenate(prints), return_counts=True)
    twice = np.isin(common, rows[counts == 2])
    if _beyond_chance(int(twice.sum()), int((counts == 2).sum()), len(first), len(second)):
        return pairs
    log_expected = np.full(len(pairs), np.log(len(first) * len(second)))
    for columns in zip(first.columns(names), second.columns(names), strict=True):
        both = np.concatenate([first.column(columns[0]), second.column(columns[1])])
        _, place, counts = np.unique(both, return_inverse=True, return_counts=True)
        if len(counts) >= MANY_VALUES:
            log_expected += np.log(counts[place[left]] / len(both))
    return pairs[log_expected < np.log(CHANCE)]


def row_hashes(table: Stays, names: list[str]) -> np.ndarray:
    """Return an (R,) hash of each row's values of these variables."""
    columns, places = table.columns(names), np.arange(len(names), dtype=np.uint64)
    chunks = (table.values[rows][:, columns] for rows in blocks(table.values))
    each = (
        np.where(np.isnan(chunk), np.uint64(0), value_hashes(places, chunk)) for chunk in chunks
    )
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
