"""Check what is missing from the columns of an outcome and its times.

A code for an unknown time must not be read as a time. Rows with a blank are left out, which biases
every risk if it happens to one outcome more than to the other.
"""

import re
from collections.abc import Callable, Sequence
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
FEWEST_DISTINCT = 10  # fewer times may be planned visits, with gaps of any size between them

CHANCE = 12.0  # a G statistic that blanks at random exceed once in 2,000 times
LEAST_KEPT = 0.9  # one outcome must keep this much of the share that the other keeps


# Returns how each row's follow-up ended: 0 if censored, and NaN if unknown. It is seldom needed.
Endings = Callable[[], np.ndarray | None]


def require_no_code(
    times: Times, source: str, column: str, fix: str, endings: Endings = lambda: None
) -> None:
    """Refuse times that hold a code for a missing one. `fix` has {} for the code.

    For follow-up, the `endings` tell a code from the end of the study.
    """
    found: tuple[str, int] | None = None
    numbers = (times.hours / times.unit).round(4)
    if not times.dated and (number := _code_among(numbers, False, endings)):
        found = f"{number[0]:.15g}", number[1]
    elif (dates := times.as_dates()).dated and (day := _code_among(_days(dates), True, endings)):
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


def _code_among(values: np.ndarray, dated: bool, endings: Endings) -> tuple[float, int] | None:
    """Return a code and its count. It is a usual one that lies apart from the other values or forms
    a heap, or any heap that is far from them."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    coded = np.isin(distinct, DATE_CODES if dated else TIME_CODES)
    others, theirs = distinct[~coded], counts[~coded]
    for code, count in zip(distinct[coded], counts[coded], strict=True) if len(others) else ():
        at = int(np.searchsorted(others, code))
        near = theirs[max(at - NEIGHBOURS, 0) : at + NEIGHBOURS].max()
        if dated:
            apart = not others[0] - APART_DAYS < code < others[-1] + APART_DAYS
            if _is_new_year(code):  # which also stands for a date of which only the year is known
                alike = _is_new_year(others) & (abs(others - code) < NEIGHBOURS * 367)
                near = theirs[alike].max(initial=near)
        else:
            factor = 1.25 if count > 1 or code > 100 else 2
            apart = code < 0 <= others[0] or code > max(factor * others[-1], 0)
        # Planned visits make many heaps, and a code makes one.
        heap = count >= FEW and count > 3 * near and (theirs >= count).sum() < 3
        heap = heap and (dated or abs(code) >= 99)
        if heap and not (dated or apart) and _follows_on(code, others):
            events = np.inf if (ended := endings()) is None else (ended[values == code] > 0).sum()
            heap = events > min(near + 1, count / 4)  # the last day has its share of events
        if apart or heap:
            return float(code), int(count)
    for at in _far_heaps(distinct, counts, dated):
        if not _ends_study(distinct[at], values, dated, endings()):
            return float(distinct[at]), int(counts[at])
    return None


def is_ordinary(time: float, times: np.ndarray) -> bool:
    """Return whether a time lies well within the others, and forms no heap there."""
    distinct, counts = np.unique(times[~np.isnan(times) & (times != time)], return_counts=True)
    at = int(np.searchsorted(distinct, time))
    if len(distinct) - at < FEWEST_DISTINCT:
        return False
    near = counts[max(at - NEIGHBOURS, 0) : at + NEIGHBOURS].max()
    return bool((times == time).sum() <= max(FEW - 1, 3 * near))


def _is_new_year(days: np.ndarray) -> np.ndarray:
    dates = days.astype(np.int64).astype("datetime64[D]")
    return dates == dates.astype("datetime64[Y]")


def _follows_on(last: float, others: np.ndarray) -> bool:
    """Return whether the sorted other times run up to this one, and none is later."""
    spacing = np.diff(others[-FEWEST_DISTINCT:]).max(initial=0)
    return bool(0 < last - others[-1] <= max(last / 20, 2 * spacing))


def _repeats_digit(number: float) -> bool:
    return bool(re.search(r"([1-9])\1\1|^(77|88|99)$", f"{number:.15g}".replace(".", "")))


def _far_heaps(distinct: np.ndarray, counts: np.ndarray, dated: bool) -> list[int]:
    """Return the places of the heaps that a wide gap parts from all but a few of the values."""
    found = []
    for sign in (1, -1) if dated else (1,):
        places = np.arange(len(distinct))[::sign]
        values = sign * distinct[places]
        for first in range(max(len(values) - FEW, FEWEST_DISTINCT), len(values)):
            last, beyond = values[first - 1], values[first]
            if dated:
                far = beyond - last > max(APART_DAYS, (last - values[0]) / 4)
            else:
                far = beyond > (1.25 if _repeats_digit(beyond) else 2) * last > 0
            fewest = 2 if not dated and beyond > 3 * last else FEW
            found += [int(at) for at in places[first:] if far and counts[at] >= fewest]
    return found


def _ends_study(time: float, values: np.ndarray, dated: bool, ended: np.ndarray | None) -> bool:
    """Return whether a heap may be the planned end of a study whose events all came early.

    It then holds no event, and most of the rows that have none.
    """
    if dated:
        possible = ended is not None and time <= (date.today() - date(1970, 1, 1)).days
    else:
        possible = not _repeats_digit(time) and time < 10 * values[values < time].max()
    ended, heap = np.zeros(len(values)) if ended is None else ended, values == time
    most = 2 * heap.sum() > ((ended == 0) & ~np.isnan(values)).sum()
    return bool(possible and most and not (ended[heap] > 0).any())


def first_filled(columns: dict[str, np.ndarray], source: str, endings: Endings) -> np.ndarray:
    """Return each row's follow-up from the first of these columns in which it has one.

    A column of last contacts must not hide the later times in a column of events.
    """
    (name, time), *later = columns.items()
    earlier = {name: ~np.isnan(time)}  # the rows whose time each column gives
    for name, times in later:
        filled, hidden = ~np.isnan(times), times > time
        if hidden.any() and (ended := endings()) is not None and (ended > 0).any():
            censored, given = ended == 0, filled & (times != 0)
            kind = max(np.unique(ended[ended > 0]), key=lambda end: given[ended == end].mean())
            of_events = given[censored].sum() <= (1 - LEAST_KEPT) * censored.sum()
            for contact, rows in earlier.items() if of_events else ():
                wrong = (rows & hidden & (ended == kind)).sum()
                if wrong and 2 * (rows & censored).sum() > censored.sum():
                    raise InputError(
                        f"{source}: {name} is given for events, and for {wrong:,} of them it is "
                        f"later than {contact}. The first column of follow_up that has a time "
                        f"counts, so list {name} before {contact}."
                    )
        earlier[name] = filled & np.isnan(time)
        time = np.where(earlier[name], times, time)
    return time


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
