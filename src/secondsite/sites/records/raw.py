"""Hold a site's stays as they were read from any layout, before they are put on a grid."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from secondsite.sites.records.column_types import Tally
from secondsite.sites.records.dictionary import ColumnType, Entry
from secondsite.tables.times import Times

FOLLOW_UP = "follow_up"


@dataclass(frozen=True)
class Readings:
    """One variable's values, as numbers or as the text of categories."""

    name: str
    values: np.ndarray | pl.Series
    rows: np.ndarray | slice  # their rows in the timeline, or their stays if they are static
    static: bool = False
    units: pl.Series | None = None  # each value's unit, if a column gives it
    amount: bool = False  # its values within a step are added up
    dose: bool = False  # it is a treatment but no rate, or is named like an amount
    until: np.ndarray | None = None  # the hour of the stay at which each rate ends, or NaN
    table: str = ""  # the name of its file
    long: bool = False  # its name comes from that table's cells
    type: ColumnType | None = None  # None if its layout has nothing but numbers
    tally: Tally = field(default_factory=Tally)  # of its cells, which decided that type


@dataclass(frozen=True)
class Timeline:
    """The stay and the time of each of N rows, in any order."""

    stay: np.ndarray  # (N,) an index into `RawStays.ids`
    times: Times
    where: Callable[[int], str]  # the file and line of a row
    tolerate: Callable[..., None]  # deals with faulty rows, as `Table.tolerate` does

    def repeats(self) -> np.ndarray:
        """Return the rows that have the same stay and time as an earlier row."""
        keys = pl.DataFrame({"stay": self.stay, "hours": self.times.hours})
        return (
            keys.select(~pl.struct(pl.all()).is_first_distinct()).to_series().arg_true().to_numpy()
        )


@dataclass
class RawStays:
    """S stays, sorted by id, with their measurements at the times that the data gives."""

    name: str
    layout: str
    ids: pl.Series
    timeline: Timeline
    readings: list[Readings]
    one_row_per_time: bool = False
    step_labels: tuple[Timeline, np.ndarray] | None = None
    stay_labels: np.ndarray | None = None  # (S,)
    # Each stay's patient, split and site, and any columns for subgroups and filters, each (S,).
    attributes: dict[str, pl.Series] = field(default_factory=dict)
    # Each stay's start, end, event time and prediction time, where they are given, each (S,).
    stay_times: dict[str, Times] = field(default_factory=dict)
    lines: np.ndarray | None = None  # (S,) each stay's first line in the main table
    timed: bool = True  # if not, it is a cohort table, and each row is a stay at hour 0
    visits: bool = False  # whether each of its times is a step
    images: pl.Series | None = None  # (N,) the name of the photograph in each row of the timeline
    grid_notices: list[str] = field(default_factory=list)  # which do not matter to visits
    likely_codes: dict[str, str] = field(default_factory=dict)  # as in `Site`
    dictionary: list[Entry] = field(default_factory=list)  # the readings' entries replace theirs

    @property
    def unit(self) -> str:
        return "patient" if not self.timed else "record" if self.visits else "stay"

    @property
    def timelines(self) -> list[Timeline]:
        """The times of the measurements and, if they have their own, those of the labels."""
        labelled = self.step_labels[0] if self.step_labels else self.timeline
        return [self.timeline] if labelled is self.timeline else [self.timeline, labelled]


def first_values(cells: pl.Series, stay: np.ndarray, hours: np.ndarray, stays: int) -> pl.Series:
    """Return the (S,) earliest value of each stay, which is null if the stay has none."""
    rows = pl.DataFrame({"stay": stay, "hours": hours, "value": cells}).drop_nulls()
    firsts = rows.group_by("stay").agg(pl.col("value").sort_by("hours", "value").first())
    every = pl.DataFrame({"stay": np.arange(stays, dtype=stay.dtype)})
    return every.join(firsts, on="stay", how="left", maintain_order="left")["value"].alias(
        cells.name
    )


def refuse_any(rows: np.ndarray, what: str, error: Callable[[int], Exception]) -> None:
    """Raise the error of the first faulty row. A strict layout uses this for `Table.tolerate`."""
    if len(rows):
        raise error(int(rows[0]))
