"""The units of time, and durations as people write them, such as "90d" or "2 years"."""

import re
from datetime import timedelta
from typing import Literal, get_args

import polars as pl

HOUR_MS = 3_600_000
TimeUnit = Literal[
    "seconds", "minutes", "hours", "days", "weeks", "months", "years", "milliseconds"
]
_HOURS = 1 / 3600, 1 / 60, 1.0, 24.0, 168.0, 730.5, 8766.0, 1 / HOUR_MS
UNITS: dict[str, float] = dict(zip(get_args(TimeUnit), _HOURS, strict=True))


def hours_of(duration: float | str) -> float:
    """Return the hours in a number of hours, or in text such as "15min" or "2 days"."""
    if not isinstance(duration, str):
        return float(duration)
    text = re.sub(r"yrs?\b", "y", re.sub(r"wks?\b", "w", duration.lower().replace("ms", "milli")))
    found = re.fullmatch(r"\s*(\d+\.?\d*)\s*([a-z]*)\s*", text)
    units = [hours for name, hours in UNITS.items() if found and name.startswith(found[2] or "h")]
    if not (found and units):
        raise ValueError('give hours as a number, or text such as "15min" or "2d"')
    return float(found[1]) * units[0]


def hours_with_unit(text: str) -> float:
    """Return the hours in a time such as "90d". A bare m could be minutes or months, and a bare
    number anything, so both raise a ValueError."""
    if re.search(r"[\d\s.]m?$", text.strip().casefold()):
        raise ValueError("its unit is not clear")
    return hours_of(text)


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
