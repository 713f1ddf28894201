"""Find the rows of stays from which forecasts start."""

import contextlib
import re
from collections.abc import Sequence
from datetime import date

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.notices import notice
from secondsite.sites.records.stays import VISIT, Stays
from secondsite.tables.durations import duration_words, hours_of
from secondsite.tables.reading import frame_table
from secondsite.tables.times import TimeReader

Time = float | str | date
EVERY = "all"
STEP_TOLERANCE = 1e-6  # a time this share of a step before a row counts as that row's
VISIT_TOLERANCE = 1 / 3600  # and so does one this many hours before a visit


def origin_rows(stays: Stays, at: Time | Sequence[Time] | None, site: str) -> np.ndarray:
    """Return each stay's last row at or before each of the times `at`, in ascending order.

    With no time, return each stay's last row, and with "all", every row. A stay that does not cover
    a time is skipped, with a notice that names the `site`.
    """
    times = [] if at is None else np.ravel(np.array(at, object)).tolist()
    if not times:
        return stays.offsets[1:] - 1
    if any(str(time).casefold() == EVERY for time in times):
        return np.arange(len(stays.time))
    first, found = stays.offsets[:-1], []
    for time in times:
        if stays.clock.step == VISIT:  # a record's last visit holds however late the time is
            steps = _last_visits(stays, time, site)
        else:
            steps = (_hours(stays, time) - stays.time[first]) / stays.clock.step
        inside = (steps >= -STEP_TOLERANCE) & (steps <= stays.lengths - 1 + STEP_TOLERANCE)
        found.append(first[inside] + np.floor(steps[inside] + STEP_TOLERANCE).astype(np.int64))
        if not inside.all():
            notice(
                f"{site}: {(~inside).sum():,} {stays.unit}(s) do not reach over {time}, and are "
                "skipped."
            )
    if not len(rows := np.unique(np.concatenate(found))):
        clock = stays.keys()["time"]
        raise InputError(
            f"`at={times[0]}` lies outside every {stays.unit} of {site}, whose times run from "
            f"{clock.min()!s} to {clock.max()!s}. Choose a time between them."
        )
    return rows


def _last_visits(stays: Stays, time: Time, site: str) -> np.ndarray:
    """Return the place of each record's last visit by this time, or −1 if it has none."""
    hours, first = _hours(stays, time), stays.offsets[:-1]
    by_then = stays.time <= hours[stays.stay_of_row] + VISIT_TOLERANCE
    steps = np.add.reduceat(by_then.astype(np.int64), first) - 1
    earlier = (hours - stays.time[first + steps])[steps >= 0]
    if len(earlier) and earlier.max() > 24:
        notice(
            f"{site}: the forecasts count from each record's last visit by {time}, which is up to "
            f"{duration_words(earlier.max(), rough=True)} earlier. The column time has that visit."
        )
    return steps


def _hours(stays: Stays, time: Time) -> np.ndarray:
    """Convert a time to hours on each stay's own clock, with one value for each stay."""
    if stays.clock.step == VISIT and re.fullmatch(r"[\d.]+ *(h|d|w|mo|y)[a-z]*", str(time).lower()):
        with contextlib.suppress(ValueError):
            return np.full(len(stays), hours_of(str(time)))
    clock, table = stays.clock, frame_table(pl.DataFrame({"at": [str(time)]}), "`at`")
    read = TimeReader(clock.unit, fix="Give it as year-month-day.").read(table, "at")[0]
    if np.isnan(read.hours[0]):
        raise InputError(
            f"`at={time}` is not a time. Give a number, a date like '2024-01-31 14:00', or {EVERY}."
        )
    if clock.dated and not read.dated:
        if clock.step == VISIT:
            raise InputError(
                f"`at={time}` is a number, but the visits have dates. Give a date, or 2y."
            )
        notice("The data's times are dates, so `at` is taken as hours into each stay.")
        return np.full(len(stays), read.hours[0] / read.unit)
    if read.dated and not clock.dated:
        raise InputError(f"`at={time}` is a date, but the data's times are numbers. Give a number.")
    if read.zoned != clock.zoned:
        fix = "Add a zone, such as +01:00 or Z" if clock.zoned else "Leave its zone out"
        raise InputError(f"Only one of `at={time}` and the data's times names a zone. {fix}.")
    return read.hours[0] - (
        np.zeros(len(stays)) if stays.start_hours is None else stays.start_hours
    )
