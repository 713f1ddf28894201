"""Find the date of each row of a site, or of a table of predictions."""

from dataclasses import dataclass
from datetime import date, timedelta
from typing import Self

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.sites.records.stays import Stays
from secondsite.sites.records.visits import Visits
from secondsite.sites.site import LANDMARK, START, Data
from secondsite.tables.durations import HOUR_MS, UNITS
from secondsite.tables.reading import table_of
from secondsite.tables.table import Table
from secondsite.tables.times import TimeReader, Times, not_a_time

EPOCH = date(1970, 1, 1)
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
                _read(table_of(cells, "the site"), "start", "") if cells["start"].count() else None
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
    def in_table(cls, table: Table, named: str | None, time: pl.Series, time_unit: str) -> Self:
        """`time` is that of the predictions' keys, which dates the rows if there is no start."""
        column = (
            table.require(named, "Name its column with `start`.") if named else table.find("start")
        )
        own = _hours(time) if time.dtype.is_temporal() else None
        if not column:
            hours = np.full(len(table), np.nan) if own is None else own
            return cls(hours // 24, hours, True)
        start = _read(table, column, time_unit)
        if own is None or not start.dated:
            own = start.hours + (0 if time.dtype.is_temporal() else time.fill_null(0).to_numpy())
        return cls(start.hours // 24, np.fmax(own, start.hours), start.dated)


def _hours(column: pl.Series) -> np.ndarray:
    if column.dtype == pl.Duration:
        return column.dt.total_milliseconds().to_numpy() / HOUR_MS
    return column.dt.epoch("ms").to_numpy() / HOUR_MS


def _read(table: Table, column: str, time_unit: str) -> Times:
    clock = TimeReader(UNITS[time_unit or "days"], fix=_AS_ISO)
    times, wrong = clock.read(table, column, whole_days=True)
    if len(wrong):
        raise not_a_time(table, column, wrong[0])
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
