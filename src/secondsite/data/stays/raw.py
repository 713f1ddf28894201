"""What every layout of stays is read into, before it is put on a grid."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from secondsite.data.tables.times import Times


@dataclass(frozen=True)
class Readings:
    """One variable's values: numbers, or the text of categories."""

    name: str
    values: np.ndarray | pl.Series
    rows: np.ndarray | slice  # which of the export's rows they are on; for a static one, its stays
    static: bool = False


@dataclass(frozen=True)
class Timeline:
    """N rows, in any order."""

    stay: np.ndarray  # (N,) an index into the export's ids
    times: Times
    where: Callable[[int], str]  # the file and line of a row
    excuse: Callable[..., None]  # as `Table.excuse`

    def repeats(self) -> np.ndarray:
        """The rows with the stay and time of an earlier one."""
        keys = pl.DataFrame({"stay": self.stay, "hours": self.times.hours})
        return (
            keys.select(~pl.struct(pl.all()).is_first_distinct()).to_series().arg_true().to_numpy()
        )


@dataclass
class RawStays:
    """S stays, sorted by id."""

    name: str
    layout: str
    ids: pl.Series
    timeline: Timeline
    readings: list[Readings]
    one_row_a_time: bool = False
    step_labels: tuple[Timeline, np.ndarray] | None = None
    stay_labels: np.ndarray | None = None  # (S,), as are the values of the next two
    facts: dict[str, pl.Series] = field(default_factory=dict)  # patient, split and any asked for
    moments: dict[str, Times] = field(default_factory=dict)  # start, end, event and prediction time


def first_values(cells: pl.Series, stay: np.ndarray, hours: np.ndarray, stays: int) -> pl.Series:
    """(S,) each stay's earliest value, null if it has none."""
    rows = pl.DataFrame({"stay": stay, "hours": hours, "value": cells}).drop_nulls()
    firsts = rows.group_by("stay").agg(pl.col("value").sort_by("hours", "value").first())
    every = pl.DataFrame({"stay": np.arange(stays, dtype=stay.dtype)})
    return every.join(firsts, on="stay", how="left", maintain_order="left")["value"].alias(
        cells.name
    )


def strictly(rows: np.ndarray, what: str, error: Callable[[int], Exception]) -> None:
    """In place of `Table.excuse`, for a layout in which no fault is usual."""
    if len(rows):
        raise error(int(rows[0]))
