"""Find the date of each row of a site, or of a table of predictions."""

from dataclasses import dataclass
from datetime import date, timedelta
from typing import Self

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.sites.predictions.columns import Columns
from secondsite.sites.predictions.table import Predictions
from secondsite.sites.records.layouts.role_columns import times_in
from secondsite.sites.records.stays import Stays
from secondsite.sites.records.visits import Visits
from secondsite.sites.site import LANDMARK, START, Data
from secondsite.tables.durations import HOUR_MS, UNITS
from secondsite.tables.missingness import require_no_code
from secondsite.tables.reading import table_of
from secondsite.tables.table import Table
from secondsite.tables.times import TimeReader, Times

EPOCH = date(1970, 1, 1)
FARTHEST = 300 * UNITS["years"]  # from 1970. MIMIC's dates are shifted to about 2200.
_AS_ISO = "Write the dates as year-month-day."


@dataclass(frozen=True)
class Dates:
    """When N rows were, counted from 1970 or, unless they are `dated`, from the site's time 0."""

    day: np.ndarray  # (N,) the patient's date, or NaN
    hours: np.ndarray  # (N,) the moment of the risk, from which the wait for its outcome counts
    dated: bool

    @classmethod
    def at_site(cls, data: Data) -> Self:
        """The data has been read with `START` among its groups. A stay's date is that of its start,
        and each visit has its own."""
        if not isinstance(data, Stays):
            cells = data.groups[START].alias("start").to_frame()
            start = (
                _read(table_of(cells, "the site"), "start", Columns())
                if cells["start"].count()
                else None
            )
            hours = np.full(len(data), np.nan) if start is None else start.hours
            return cls(hours // 24, hours, True)
        column = data.groups[START]
        origin, dated = _hours(column), column.dtype != pl.Duration
        if data.clock.dated and data.start_hours is not None:
            origin, dated = data.start_hours, True
        stay = data.stay_of_row
        hours = origin[stay] + data.time * data.target.timed
        day = (hours if isinstance(data, Visits) else origin[stay]) // 24
        if LANDMARK in data.groups.columns:  # follow-up counts from there, and not from the visit
            hours = np.fmax(hours, (origin + data.groups[LANDMARK].to_numpy())[stay])
        return cls(day, hours, dated)

    @classmethod
    def in_table(cls, table: Table, columns: Columns, rows: Predictions) -> Self:
        """A row's time dates it if there is no start, and otherwise counts from that."""
        named, time = columns.start, rows.keys["time"]
        column = (
            table.require(named, "Name its column with `start`.") if named else table.find("start")
        )
        own = _hours(time) if time.dtype.is_temporal() else None
        if not column:
            hours = np.full(len(table), np.nan) if own is None else own
            return cls(hours // 24, hours, True)
        start = _read(table, column, columns)
        if rows.years is not None and (own is None or not start.dated):
            own = start.hours + rows.years * UNITS["years"]
        elif own is None and time.n_unique() > 1 and not columns.time_unit:
            raise InputError(
                f"{table.source}: the unit of time is not known, so neither is the date of each "
                "risk. Give it as in `time_unit='hours'`."
            )
        elif own is None:
            own = start.hours + time.fill_null(0).to_numpy() * UNITS[columns.time_unit or "hours"]
        hours = np.maximum(own, start.hours)
        return cls((start.hours if rows.years is None else hours) // 24, hours, start.dated)

    def __post_init__(self) -> None:
        if (np.abs(self.hours) > FARTHEST).any():
            raise InputError(
                "Some starts are centuries away. List any code for an unknown date under "
                "`missing`, and check the `time_unit` of any numbers."
            )


def _hours(column: pl.Series) -> np.ndarray:
    if column.dtype == pl.Duration:
        return column.dt.total_milliseconds().to_numpy() / HOUR_MS
    return column.dt.epoch("ms").to_numpy() / HOUR_MS


def _read(table: Table, column: str, columns: Columns) -> Times:
    time_unit = columns.time_unit
    clock = TimeReader(UNITS[time_unit or "days"], fix=_AS_ISO)
    times = times_in(table, column, clock, columns.missing, whole_days=True)
    require_no_code(times, table.source, column, "`missing={}`")
    if not ((times := times.as_dates()).dated or time_unit or np.isnan(times.hours).all()):
        raise InputError(
            f"{table.source}: {column} holds numbers, whose unit is not known. {_AS_ISO} For a "
            "table of predictions, you can instead give `time_unit='days'`."
        )
    return times


def day_of(given: date | str | float, dated: bool) -> int:
    """Return the day of the argument `as_of`."""
    try:
        return (
            (date.fromisoformat(str(given)[:10]) - EPOCH).days if dated else int(float(str(given)))
        )
    except (ValueError, OverflowError):
        form = (
            "a date such as 2025-01-31" if dated else "a number of days, as the starts are numbers"
        )
        raise InputError(f"`as_of={given}` must be {form}.") from None


def day_in_words(day: int, dated: bool) -> str:
    return str(EPOCH + timedelta(day)) if dated else f"day {day}"
