"""Check what is missing from the columns of an outcome and its times.

A code for an unknown time must not be read as a time. Rows with a blank are left out, which biases
every risk if it happens to one outcome more than to the other.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import date

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.tables.numbers import USUAL_CODES
from secondsite.tables.times import Times

TIME_CODES = (*(code for code in USUAL_CODES if code != 9), 99.9, 999.9, 998, 9998, 8888, 999_999)
# The day 0 of spreadsheets, databases and statistical programs, and the usual "not yet".
DATE_CODES = np.array(
    [
        *("0001-01-01", "1582-10-14", "1753-01-01", "1800-01-01", "1899-12-30", "1899-12-31"),
        *("1900-01-01", "1901-01-01", "1904-01-01", "1960-01-01", "1970-01-01", "2099-01-01"),
        *("2099-12-31", "2100-01-01", "2999-01-01", "2999-12-31", "3000-01-01", "4712-12-31"),
        *("9999-01-01", "9999-09-09", "9999-12-31"),
    ],
    "datetime64[D]",
).astype(np.int64)
APART_DAYS = 5 * 365  # a date so far from all the others is no real one
FEW = 5  # rows; fewer make no heap of one value, and no pattern of blanks
NEIGHBOURS = 5  # values on either side, with which a heap is compared

CHANCE = 12.0  # a G statistic that blanks at random exceed once in 2,000 times
LEAST_KEPT = 0.9  # one outcome must keep this much of the share that the other keeps


def require_no_code(times: Times, source: str, column: str, fix: str) -> None:
    """Refuse times that hold a usual code for a missing one. `fix` has {} for the code."""
    found: tuple[str, int] | None = None
    if not times.dated and (number := _code_among((times.hours / times.unit).round(4), False)):
        found = f"{number[0]:g}", number[1]
    elif (dates := times.as_dates()).dated and (day := _code_among(_days(dates), True)):
        found = f'"{np.datetime64(int(day[0]), "D")}"', day[1]
    if found:
        raise InputError(
            f"{source}: {column} is {found[0]} for {found[1]:,} of {len(times.hours):,}, which "
            f"looks like a code for an unknown time. If so, add {fix.format(found[0])}. If not, "
            "correct it."
        )


def without_dates(times: Times, words: Sequence[str]) -> Times:
    """Empty the times on the days that these words name as year-month-day, in whichever format
    the table has them."""
    days = []
    for word in words:
        with suppress(ValueError):
            days.append((date.fromisoformat(word) - date(1970, 1, 1)).days)
    if not (days and (dates := times.as_dates()).dated):
        return times
    return replace(times, hours=np.where(np.isin(_days(dates), days), np.nan, times.hours))


def _days(dates: Times) -> np.ndarray:
    """Return the days since 1970. A zone's midnight may lie on either side of that in UTC."""
    return np.floor(dates.hours / 24 + dates.zoned / 2)


def _code_among(values: np.ndarray, dated: bool) -> tuple[float, int] | None:
    """Return a usual code that lies apart from the other values or forms a heap, and its count."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    coded = np.isin(distinct, DATE_CODES if dated else TIME_CODES)
    others, theirs = distinct[~coded], counts[~coded]
    for code, count in zip(distinct[coded], counts[coded], strict=True) if len(others) else ():
        if dated:
            apart = not others[0] - APART_DAYS < code < others[-1] + APART_DAYS
        else:
            factor = 1.25 if count > 1 or code > 100 else 2
            apart = code < 0 <= others[0] or code > max(factor * others[-1], 0)
        at = int(np.searchsorted(others, code))
        near = theirs[max(at - NEIGHBOURS, 0) : at + NEIGHBOURS]
        # Planned visits and dates that give only the year make many heaps, and a code makes one.
        heap = count >= FEW and count > 3 * near.max() and (theirs >= count).sum() < 3
        if apart or (heap and (dated or abs(code) >= 99)):
            return float(code), int(count)
    return None


def unequal_blanks(
    blank: np.ndarray, group: np.ndarray, sites: pl.Series | None = None, least: float = LEAST_KEPT
) -> str | None:
    """Say how many are blank inside an (N,) group and outside it, if the shares differ beyond
    chance and by enough to matter. Each site may have a share of its own."""
    if not blank.any():
        return None
    site = np.zeros(len(blank), int) if sites is None else sites.rank("dense").fill_null(0)
    cell = 4 * np.asarray(site, np.int64) + 2 * group + blank
    counts = np.bincount(cell, minlength=4 * (cell.max() // 4 + 1)).reshape(-1, 2, 2)
    margins = counts.sum(2, keepdims=True) * counts.sum(1, keepdims=True)
    expected = (margins / counts.sum((1, 2), keepdims=True).clip(min=1)).sum(0)
    if not expected.all():
        return None
    seen = counts.sum(0)
    statistic = 2 * (seen * np.log(seen.clip(min=1) / expected)).sum()
    kept = seen[:, 0] / expected[:, 0]
    if statistic < CHANCE or kept.min() >= least * kept.max():
        return None
    inside, outside = (f"{seen[at, 1]:,} of the {seen[at].sum():,}" for at in (1, 0))
    return f"{inside} {{}}, and for {outside} others"


def require_both_outcomes(labels: np.ndarray, source: str) -> None:
    """Refuse labels that are written for the events alone."""
    blank, events = int(np.isnan(labels).sum()), int((labels > 0).sum())
    if blank >= max(FEW, 0.05 * len(labels)) and blank + events == len(labels) and events >= FEW:
        raise InputError(
            f"{source}: the label is blank for {blank:,} of {len(labels):,}, and all the others "
            "have an event. Leaving out the blanks would leave only events. Write 0, or the label "
            "for no event, for each patient who had none."
        )
