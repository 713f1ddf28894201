"""Hold a cohort table, which has a row for each patient and no time, as stays of one step."""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
import polars as pl

from secondsite.data.stays import overlap
from secondsite.data.stays.stays import Stays, Target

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

    def shared_with(self, other: Self) -> np.ndarray:
        return overlap.shared_rows(self, other)


def stays_class(target: Target) -> type[Stays]:
    """Return the class that holds data with this kind of outcome."""
    return Stays if target.timed else CohortTable
