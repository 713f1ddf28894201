"""Read times that are numbers, durations or timestamps, and turn them all into hours.

Polars reads the usual ISO timestamps. Other formats are taken apart here, because the libraries
guess where they should refuse. On a year of timestamps with the day first, pandas and dateutil
silently swap the day and the month in 36% of the rows. Polars' inference reads no date with the
month first or with the month's name. benchmarks/dates.py has the comparison.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.tables.durations import HOUR_MS, UNITS
from secondsite.tables.names import places_in
from secondsite.tables.numbers import NO_NUMBER
from secondsite.tables.table import Table

LATEST_HOUR = 20_000  # times that start later than this are refused unless `time_unit` is set
SERIAL_DATES = 29_221, 120_000  # a spreadsheet's numbers for the years 1980 to 2228
SERIAL_1970 = 25_569
FEWEST_MIDNIGHTS = 3
REST_OF_DAY = 24 - 1 / 60  # hours
RUN_TOGETHER = 18e6, 23e6  # dates such as 20240131, in the years 1800 to 2299

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_QUICK = ("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%d %H:%M", "%Y-%m-%dT%H:%M:%S%.f")
_DATE = (
    r"^(?<a>\d{4}|\d\d?|[a-z]{3,9})(?<mark>[-/. ]*)(?<b>\d\d?|[a-z]{3,9})[-/., ]*(?<c>\d{4}|\d\d?)"
)
_TIME = r"(?:[t:, ]+(?<H>\d\d?)[:.](?<M>\d\d)(?:[:.](?<S>\d\d(?:[.,]\d+)?))?\s*(?<half>am|pm)?)?"
_ZONE = r"\s*(?<zone>z|utc|gmt|(?<sign>[+-])(?<zH>\d\d):?(?<zM>\d\d)?)?$"
_LOOKS_DATED = (
    r"(?i)^(\d{1,4}[-/.]\d\d?[-/.]\d{1,4}([t ,]|$)"
    r"|\d\d?[-/. ]*(MONTH)[a-z]*[-/. ]*\d\d|(MONTH)[a-z]* \d\d?,? \d{4})"
).replace("MONTH", "|".join(_MONTHS))
_DOTTED_TIME = r"(?i)\d[t, ]+\d\d?\.\d\d"
# As pandas, PostgreSQL, SPSS and .NET write one: "-1 days +22:00", "2 02:00" or "2.02:00:00".
_DURATION = (
    r"^(?:(?<days>[-+]?\d+) ?d(?:ays?)?,? |(?<all>[-+])?(?<D>\d+)[ .])?"
    r"(?<sign>[-+])?(?<H>\d+):(?<M>[0-5]\d)(?::(?<S>[0-5]\d(?:[.,]\d+)?))?$"
)
# As ISO 8601 and lubridate do: "P2DT2H30M" or "2d 2H 30M 0S".
_IN_UNITS = (
    r"^(?<all>-)?p?(?:(?<D>N) ?d(?:ays?)?)?[t, ]*(?:(?<H>N) ?h(?:ours?|rs?)?)?[, ]*"
    r"(?:(?<M>N) ?m(?:in(?:ute)?s?)?)?[, ]*(?:(?<S>N) ?s(?:ec(?:ond)?s?)?)?$"
).replace("N", r"-?\d+(?:\.\d+)?")
_HAS_UNIT = r"(?i)^-?pt?\d|\d ?(d|days?|h|hours?|hrs?|min(ute)?s?|s|sec(ond)?s?)\b"
# Python's readers of Excel give a time past 24 hours as one of the first days of 1900.
_DAY_OF_1900 = r"^1900-01-(\d\d)[ T]"


@dataclass(frozen=True)
class Times:
    """A column of times in hours, with what is needed to write them in their original form."""

    hours: np.ndarray  # NaN where missing or unreadable; since 1970 if dated
    dated: bool = False
    zoned: bool = False  # the hours are in UTC
    unit: float = 1.0  # the hours in one of the column's own units

    @property
    def on_calendar(self) -> bool:
        """Whether these numbers are a spreadsheet's serial dates, or Unix times since 1980."""
        if self.dated:
            return False
        known = self.hours[~np.isnan(self.hours)]
        if not len(known):
            return False
        usual, (first, last) = np.median(known[:: 1 + len(known) // 1000]) / 24, SERIAL_DATES
        if self.unit == UNITS["days"]:
            return bool(first <= usual <= last)
        return bool(self.unit <= UNITS["seconds"] and first <= usual + SERIAL_1970 <= last)

    def as_dates(self) -> "Times":
        """Return numbers that are on a calendar as dates, and any other times as they are."""
        if not self.on_calendar:
            return self
        if self.unit == UNITS["days"]:
            return Times(self.hours - 24 * SERIAL_1970, dated=True)
        return Times(self.hours, dated=True, zoned=True)

    def __getitem__(self, rows: np.ndarray) -> "Times":
        return Times(self.hours[rows], self.dated, self.zoned, self.unit)


def looks_dated(text: pl.Series) -> bool:
    """Return whether most of a column's first values look like dates."""
    sample = text.drop_nulls().head(200)
    return 2 * sample.str.contains(_LOOKS_DATED).sum() > len(sample)


def looks_elapsed(text: pl.Series) -> bool:
    """Return whether a column's first values look like elapsed times or times of day."""
    sample = text.drop_nulls().head(200)
    if looks_dated(sample):
        clock = sample.str.contains(r"^\d\d:\d\d")
        return clock.any() and (clock | sample.str.contains(_DAY_OF_1900)).all()
    return sample.str.contains(":").any() or 2 * sample.str.contains(_HAS_UNIT).sum() > len(sample)


@dataclass
class TimeReader:
    """Reads the time columns of one site. The order of day and month, once seen, is kept."""

    unit: float = 1.0
    day_first: bool | None = None
    zone: str | None = None  # of timestamps that name none
    fix: str = "Set day_first = true or false in site.toml."
    note_dates_alone: Callable[[str], None] = notice

    def read(
        self, table: Table, column: str, *, whole_days: bool = False
    ) -> tuple[Times, np.ndarray]:
        """Return a column's times, and the rows that hold something else.

        Dates without a time of day give a notice, unless `whole_days` says to expect them.
        """
        cells = table.cells[column]
        if cells.dtype == pl.Time or cells.dtype == pl.Duration:
            times = Times(cells.cast(pl.Duration("us")).dt.total_microseconds().to_numpy() / 3.6e9)
        elif cells.dtype.is_temporal():
            times = self._stamps(cells.cast(pl.Datetime("ms")) if cells.dtype == pl.Date else cells)
        elif cells.dtype.is_numeric():
            times = self._numbers(cells.cast(pl.Float64).to_numpy())
        elif looks_elapsed(text := table.text(column)):
            times = Times(_durations(text))
        elif looks_dated(text):
            times = self._dates(table, column, text)
        else:
            times = self._numbers(table.parsed(column).values)
        unread = np.flatnonzero(~np.isfinite(times.hours))
        times.hours[unread] = np.nan
        if times.dated and not whole_days and (count := _dates_alone(cells)):
            self.note_dates_alone(
                f"{table.name}: {count:,} value(s) of {column} have no time of day, and are "
                "taken as midnight."
            )
        words = table.take(unread).text(column).str.to_lowercase()
        return times, unread[(~words.is_in(NO_NUMBER)).fill_null(False).to_numpy()]

    def with_dates(self, table: Table, column: str, date: str | None, times: Times) -> Times:
        """Add the column `date` to the `times` that were read from `column`.

        With no dates, give a notice if the times look like times of day.
        """
        of_day = is_time_of_day(table.cells[column], times)
        if not date:
            if of_day:
                notice(
                    f"{table.name}: {column} is read as the time since the stay began. If it is a "
                    "time of day, name the column of its date as date in site.toml."
                )
            return times
        local = replace(self, zone=None)
        days = local.read(table, date, whole_days=True)[0].as_dates()
        self.day_first = local.day_first
        if not days.dated:
            raise not_a_time(table, date, 0)
        if days.zoned:
            return Times(days.hours + times.hours, True, True)
        # A time of day is on the clock, which may have changed since midnight.
        start = days.hours // 24 * 24 + times.hours if of_day else days.hours
        stamps = timestamps(np.nan_to_num(start), zoned=False).set(pl.Series(np.isnan(start)), None)
        found = self._stamps(stamps)
        return found if of_day else replace(found, hours=found.hours + times.hours)

    def _numbers(self, values: np.ndarray) -> Times:
        if self.unit >= 1 and (stamps := _run_together(values)) is not None:
            return self._stamps(stamps)
        hours = values * self.unit
        return Times(
            _unrounded(hours, self.unit) if self.unit == UNITS["days"] else hours, unit=self.unit
        )

    def _stamps(self, stamps: pl.Series) -> Times:
        """Convert timestamps to hours since 1970, in the site's zone if they name none."""
        zoned = bool(getattr(stamps.dtype, "time_zone", None))
        if self.zone and not zoned:
            stamps = stamps.dt.replace_time_zone(
                self.zone, ambiguous="earliest", non_existent="null"
            )
        return Times(stamps.dt.epoch("ms").to_numpy() / HOUR_MS, True, zoned or bool(self.zone))

    def _dates(self, table: Table, column: str, text: pl.Series) -> Times:
        """Read timestamps from text. Polars reads ISO ones, and a pattern takes the rest apart."""
        head = text.drop_nulls().head(50)
        quick = max(_QUICK, key=lambda form: head.str.to_datetime(form, strict=False).count())
        stamps = text.str.to_datetime(quick, time_unit="ms", strict=False, cache=False)
        stamps = stamps.set((stamps.dt.year() < 1000).fill_null(False), None)  # 01-02-03 is not ISO
        hours = np.array(self._stamps(stamps).hours)
        rows = (stamps.is_null() & text.is_not_null()).arg_true().to_numpy()
        if not len(rows):
            return Times(hours, True, bool(self.zone))
        odd = text.gather(rows)
        spellings = odd.unique(maintain_order=True)
        at = places_in(spellings, odd)
        parts = (
            spellings.str.to_lowercase().str.extract_groups(_DATE + _TIME + _ZONE).struct.unnest()
        )
        local = self._assembled(parts, f"{table.where(rows[0])}: {column} is {odd[0][:40]!r}")
        offsets = parts.select(
            (pl.col("zH").cast(float).fill_null(0) + pl.col("zM").cast(float).fill_null(0) / 60)
            * pl.when(sign="-").then(-1).otherwise(1)
        ).to_series()
        zoned, in_utc = (
            parts["zone"].is_not_null(),
            local.dt.epoch("ms").to_numpy() / HOUR_MS - offsets.to_numpy(),
        )
        hours[rows] = np.where(zoned, in_utc, self._stamps(local).hours)[at]
        if zoned.any() and not self.zone and (stamps.count() or local.filter(~zoned).count()):
            raise InputError(
                f"{table.source}: some times in {column} name a zone and others do not. "
                'Give the zone of the others in site.toml: zone = "Europe/Paris".'
            )
        return Times(hours, True, zoned.any() or bool(self.zone))

    def _assembled(self, parts: pl.DataFrame, example: str) -> pl.Series:
        """Build timestamps without a zone from their parts, with null for an impossible one."""
        a, b, c = (pl.col(name).cast(pl.Int32, strict=False) for name in "abc")
        months = {month: number for number, month in enumerate(_MONTHS, 1)}
        named_a, named_b = (
            pl.col(name).str.slice(0, 3).replace_strict(months, default=None) for name in "ab"
        )
        year_first = (pl.col("a").str.len_chars() == 4) & a.is_not_null()
        numeric = parts.filter(~year_first, a.is_not_null(), b.is_not_null())
        day_first = self._day_first(numeric.select(a, b, "mark"), example) if len(numeric) else True
        by_day = b.is_null() | (a.is_not_null() & day_first)
        year = pl.when(year_first).then(a).when(c < 69).then(c + 2000).when(c < 100).then(c + 1900)
        month = (
            pl.when(year_first | by_day).then(b.fill_null(named_b)).otherwise(a.fill_null(named_a))
        )
        day = pl.when(year_first).then(c).when(by_day).then(a).otherwise(b)
        date = pl.format("{}-{}-{}", year.otherwise(c), month, day).str.to_date(
            "%Y-%m-%d", strict=False
        )
        H, M, S = (
            pl.col(n).str.replace(",", ".", literal=True).cast(float).fill_null(0) for n in "HMS"
        )
        hour = pl.when(half="am").then(H % 12).when(half="pm").then(H % 12 + 12).otherwise(H)
        since = pl.duration(
            milliseconds=((hour * 60 + M) * 60_000 + S * 1000).round().cast(pl.Int64)
        )
        real = (H <= 24) & (M < 60) & (S < 61)
        return parts.select(pl.when(real).then(date.cast(pl.Datetime("ms")) + since)).to_series()

    def _day_first(self, numeric: pl.DataFrame, example: str) -> bool:
        """Decide whether the day comes before the month, and refuse dates that leave it open."""
        if self.day_first is None:
            a, b = numeric["a"], numeric["b"]
            by_day, by_month = ((a > 12) & (b <= 12)).any(), ((b > 12) & (a <= 12)).any()
            if by_day and by_month:
                raise InputError(
                    f"{example}, and the column has dates with the day first and others with the "
                    "month first. Export them as year-month-day."
                )
            if not (by_day or by_month or (numeric["mark"] == ".").all() or (a == b).all()):
                raise InputError(
                    f"{example}, where the day or the month may come first. {self.fix}"
                )
            if not (by_day or by_month):
                return True
            self.day_first = by_day
        return self.day_first


def is_time_of_day(cells: pl.Series, times: Times) -> bool:
    """Return whether the cells from which these times were read look like 14:30."""
    colons = cells.dtype == pl.String and cells.head(200).str.contains(":").any()
    return bool((colons or cells.dtype == pl.Time) and not (times.hours > 24).any())


def _run_together(values: np.ndarray) -> pl.Series | None:
    """Return the timestamps that numbers such as 20240131 or 202401311400 spell, or None if the
    numbers are of another kind. Under 4% of other numbers of that size are a date by chance."""
    if not ((values >= RUN_TOGETHER[0]) & np.isfinite(values)).any():
        return None
    known = values[np.isfinite(values)]
    known = known[:: 1 + len(known) // 1000]
    usual, (first, last) = np.median(known), (1e6 * number for number in RUN_TOGETHER)
    scale = next((number for number in (1e6, 100, 1) if first <= usual * number < last), None)
    if scale is None:
        return None

    def stamps(numbers: np.ndarray) -> pl.Series:
        digits = pl.Series(np.where(numbers == numbers.round(), numbers * scale, np.nan))
        digits = digits.set(~digits.is_between(first, last), None).cast(pl.Int64).cast(pl.String)
        return digits.str.to_datetime("%Y%m%d%H%M%S", time_unit="ms", strict=False)

    return stamps(values) if stamps(known).count() > 0.9 * len(known) else None


def _unrounded(hours: np.ndarray, unit: float) -> np.ndarray:
    """Undo the rounding of a fraction of a day, which puts 10:00 just after its hour.

    If all the times are whole minutes, as far as four decimals can show, they are made so.
    Otherwise they are made whole seconds.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        minutes = (hours * 60).round() / 60
        exact = not (np.abs(minutes - hours) > 0.51e-4 * unit).any()
        return minutes if exact else (hours * 3600).round() / 3600


def are_serial_dates(times: Times) -> bool:
    """Return whether plain numbers are a spreadsheet's dates, with a time of day."""
    values, (first, last) = times.hours, SERIAL_DATES
    inside = not times.dated and len(values) and first <= values.min() <= values.max() <= last
    return bool(inside and (values != values.round()).any())


def serial_hours(days: np.ndarray) -> np.ndarray:
    """Convert a spreadsheet's dates to hours since 1970."""
    return _unrounded((days - SERIAL_1970) * 24, UNITS["days"])


def on_the_clock(times: Times, zone: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Mark the timestamps that are at midnight in `zone`, and those at any other full hour."""
    if not (times := times.as_dates()).dated:
        return np.zeros(len(times.hours), bool), np.zeros(len(times.hours), bool)
    hours = times.hours
    hours = np.where(np.isnan(hours), hours, local_hours(hours, zone)) if zone else hours
    midnight = np.rint(hours / 24) * 24 == hours  # quicker than a remainder
    return midnight, (np.rint(hours) == hours) & ~midnight


def has_time_of_day(times: Times, zone: str | None) -> bool:
    """Return whether any of these is a timestamp that is not at midnight."""
    dated = times.as_dates().dated
    return dated and not (on_the_clock(times, zone)[0] | np.isnan(times.hours)).all()


def are_dates_alone(midnights: Any, other_full_hours: Any) -> Any:
    """Tell from these counts whether a variable's midnights stand for dates with no time of day.

    Chance and regular charting give midnight no more often than the other full hours together.
    """
    return midnights >= FEWEST_MIDNIGHTS * (1 + other_full_hours)


def rest_of_day(times: Times, zone: str | None) -> np.ndarray:
    """Return the hours from these midnights to 23:59, by when a value of that date was measured."""
    hours = times.as_dates().hours
    gained = local_hours(hours + 24, zone) - local_hours(hours, zone) - 24 if zone else 0
    return np.zeros(len(hours)) + REST_OF_DAY - gained  # the clocks may change in that day


def note_midnights(source: str, variables: list[str]) -> None:
    if variables:
        notice(
            f"{source}: values of {listed(variables)} are at midnight, as if only the date were "
            "known. So that the model sees none early, they count from the end of their day. If "
            "they really are known at midnight, give them the time 00:01."
        )


def _dates_alone(cells: pl.Series) -> int:
    """Count the dates that have no time of day."""
    if cells.dtype == pl.String:
        rest = cells.filter(~cells.str.contains(":", literal=True))
        return int((rest.str.contains(_LOOKS_DATED) & ~rest.str.contains(_DOTTED_TIME)).sum())
    return cells.count() if cells.dtype == pl.Date else 0


def _durations(text: pl.Series) -> np.ndarray:
    """Return the hours in text such as 47:30, "1 days 02:00:00" or "2d 2h"."""
    spellings = text.drop_nulls().unique()
    plain = spellings.str.replace(_DAY_OF_1900, "$1 ").str.to_lowercase()
    days, D, H, M, S = (
        pl.col(name).str.replace(",", ".", literal=True).cast(float).fill_null(0)
        for name in ("days", *"DHMS")
    )
    whole, sign = (pl.when(pl.col(name) == "-").then(-1).otherwise(1) for name in ("all", "sign"))
    clock = H + M / 60 + S / 3600

    def read(pattern: str, hours: pl.Expr) -> pl.Series:
        parts = plain.str.extract_groups(pattern).struct.unnest()
        return parts.select(pl.when(pl.coalesce(*"DHMS").is_not_null()).then(hours)).to_series()

    hours = read(_DURATION, 24 * days + whole * (24 * D + sign * clock))
    in_units = read(_IN_UNITS, whole * (24 * D + clock))
    may_be_months = plain.str.contains(r"^-?p?[\d. ]+m$")
    hours = hours.fill_null(in_units.set(may_be_months, None))
    return text.replace_strict(spellings, hours, default=None, return_dtype=pl.Float64).to_numpy(
        writable=True
    )


def not_a_time(table: Table, column: str, row: int) -> InputError:
    value = table.take(np.array([row])).text(column)[0]
    found = "is missing" if value is None else f"is {value[:40]!r}, which is not a time"
    return InputError(
        f"{table.where(row)}: {column} {found}. Give a number, or a date like 2024-01-31 14:00."
    )


def timestamps(hours: np.ndarray, zoned: bool) -> pl.Series:
    """Convert hours since 1970 back to timestamps, which are in UTC if `zoned`."""
    stamps = pl.Series((hours * HOUR_MS).round().astype(np.int64)).cast(pl.Datetime("ms"))
    return stamps.dt.replace_time_zone("UTC") if zoned else stamps


def local_hours(hours: np.ndarray, zone: str) -> np.ndarray:
    """Convert hours since 1970 in UTC to those on the clocks of a zone."""
    stamps = timestamps(np.nan_to_num(hours), zoned=True).dt.convert_time_zone(zone)
    return stamps.dt.replace_time_zone(None).dt.epoch("ms").to_numpy() / HOUR_MS
