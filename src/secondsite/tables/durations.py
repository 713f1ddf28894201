"""The units of time, and durations as people write them, such as "90d" or "2 years".

Every argument and setting that takes a time reads it here. A bare number is taken only where it can
mean one thing.
"""

import math
import re
from datetime import timedelta
from typing import Literal, get_args

import polars as pl

from secondsite.errors import InputError

HOUR_MS = 3_600_000
TimeUnit = Literal[
    "seconds", "minutes", "hours", "days", "weeks", "months", "years", "milliseconds"
]
_HOURS = 1 / 3600, 1 / 60, 1.0, 24.0, 168.0, 730.5, 8766.0, 1 / HOUR_MS
UNITS: dict[str, float] = dict(zip(get_args(TimeUnit), _HOURS, strict=True))
_SHORT = {
    "seconds": "s",
    "minutes": "min",
    "hours": "h",
    "days": "d",
    "weeks": "w",
    "months": "mo",
    "years": "y",
    "milliseconds": "ms",
}
SAME_TIME = 1e-5  # times that differ by this share are one, written with six or seven digits
Duration = float | str | timedelta


def hours_of(duration: Duration) -> float:
    """Return the hours in a number of hours, a timedelta, or text such as "15min" or "2 days"."""
    if isinstance(duration, timedelta):
        return duration.total_seconds() / 3600
    if not isinstance(duration, str):
        return float(duration)
    text = re.sub(r"(?<![a-z])(yr|wk|hr|min|sec|mo)s\b", r"\1", duration.lower())
    for short, full in (("yr", "y"), ("wk", "w"), ("hr", "h"), ("ms", "milli")):
        text = re.sub(rf"{short}\b", full, text)
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]*)\s*", text)
    units = [hours for name, hours in UNITS.items() if found and name.startswith(found[2] or "h")]
    if not (found and units):
        raise ValueError('give hours as a number, or text such as "15min" or "2d"')
    return float(found[1]) * units[0]


def bare_number(given: object) -> float | None:
    """Return the number that was given with no unit, also as text, or else None."""
    try:
        return float(str(given))
    except ValueError:
        return None


def stated_hours(given: object, argument: str) -> float | None:
    """Return the hours in a time that states its unit, such as "90d", and None for anything else.

    A lone m is refused as the value of this `argument`, since it could be minutes or months.
    """
    if bare_number(given) is not None or not isinstance(given, str | timedelta):
        return None
    if found := re.fullmatch(r"\s*(\d+\.?\d*)\s*m\s*", str(given).lower()):
        meanings = two_meanings(float(found[1]), "minutes", "months")
        raise InputError(f"`{argument}='{given}'` {meanings}")
    try:
        return hours_of(given)
    except ValueError:
        return None


def two_meanings(number: float, one: str, other: str) -> str:
    """End a sentence that refuses a number which could be in either of two units."""
    count = f"{number:.10g}"
    return (
        f"could mean {count} {one} or {count} {other}. "
        f'Write "{count}{_SHORT[one]}" or "{count}{_SHORT[other]}".'
    )


def unit_name(hours: float) -> str:
    """Return the name of the unit that has this many hours."""
    return min(UNITS, key=lambda name: abs(UNITS[name] / hours - 1))


def horizon_in(given: Duration, unit: str) -> float:
    """Return the argument `horizon` in the `unit` of follow-up, which is empty if it is unknown."""
    number, hours = bare_number(given), stated_hours(given, "horizon")
    if hours is not None and unit:
        number = round(hours / UNITS[unit], 9)
    if number is None or not 0 < number < math.inf:
        forms = f"{unit}, or a time such as 90d or 6mo" if unit else "the unit of follow-up"
        fault = "has a unit, but the follow-up has none" if hours and not unit else "is not a time"
        raise InputError(f"`horizon={given}` {fault}. It must be a positive number in {forms}.")
    return number


def elapsed_or_clock(spans: pl.Series) -> pl.Series:
    """Return durations as times of day if all of them could be, and otherwise as they are."""
    if ((spans < timedelta(0)) | (spans >= timedelta(days=1))).any():
        return spans
    return spans.dt.total_nanoseconds().cast(pl.Time)


def duration_words(hours: float, *, rough: bool = False) -> str:
    """Write a duration in the largest unit that it fills, such as "18 months" or "2 years".

    Unless it may be `rough`, a unit of which it is a whole number comes first.
    """
    counts = {name: hours / UNITS[name] for name in ("years", "months", "weeks", "days", "hours")}
    filled = [name for name, count in counts.items() if abs(count) >= 1 - 1e-9] or ["hours"]
    whole = [name for name in filled if name != "hours" and round(counts[name], 6) % 1 == 0]
    unit = filled[0] if rough or not whole else whole[0]
    count = f"{round(counts[unit], 1 if rough else 4):g}"
    return f"{count} {unit.removesuffix('s') if count == '1' else unit}"
