"""Hold a cohort table, which has a row for each patient and no time, as stays of one step."""

import hashlib
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import polars as pl

from secondsite.sites.hashing import value_hashes
from secondsite.sites.records import overlap
from secondsite.sites.records.stays import VISIT, Stays, Step, Target
from secondsite.sites.records.visits import Visits

COHORT_TARGET = Target("patient", "the outcome of each patient")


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
        rows = overlap.row_hashes(self, names)
        if self.follow_up is None:
            rows = rows + np.nan_to_num(self.labels, nan=2).astype(np.uint64)
        else:
            rows = rows + value_hashes(
                np.arange(2, dtype=np.uint64),
                np.nan_to_num(self.follow_up, nan=-1).astype(np.float32),
            ).sum(1)
        return hashlib.sha256(
            "\0".join(names).encode() + np.sort(rows).astype("<u8").tobytes()
        ).hexdigest()

    def beyond_digest(self) -> bytes:
        """Without ids, the order of the rows decides the split."""
        return super().digest().encode() + super().beyond_digest()

    def shared_with(self, other: Self) -> np.ndarray:
        return overlap.shared_rows(self, other)


def stays_class(target: Target, step: Step | None) -> type[Stays]:
    """Return the class that holds data with this kind of outcome and of step."""
    if not target.timed:
        return CohortTable
    return Visits if step == VISIT else Stays
