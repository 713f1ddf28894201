"""Read the follow-up in a table of predictions: its length, its ending and its horizon."""

from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.metrics.censoring import CENSORED, COMPETING
from secondsite.notices import notice
from secondsite.sites.predictions.columns import Columns
from secondsite.sites.predictions.table import ENTRY_COLUMN, FOLLOW_UP_COLUMNS, UNIT_COLUMN
from secondsite.sites.records.layouts.role_columns import MOST_LATER
from secondsite.sites.records.layouts.roles import (
    continuing_column,
    holds_dates,
    likely_entry,
    repeating_records,
    require_whole_follow_ups,
)
from secondsite.tables.durations import UNITS, Duration, horizon_in, stated_hours
from secondsite.tables.labels import (
    at_horizon,
    canonical,
    checked_follow_up,
    endings,
    labels_found,
    require_followed,
    without_label_codes,
    without_time_codes,
)
from secondsite.tables.missingness import Endings, first_filled, require_no_code
from secondsite.tables.names import PATIENT_NAMES
from secondsite.tables.table import Table
from secondsite.tables.times import TimeReader, Times, looks_dated


def stated_horizon(table: Table) -> float | None:
    """Return the horizon of a table that has it in every row, beside the follow-up."""
    time, horizon = map(table.find, FOLLOW_UP_COLUMNS)
    if not (time and horizon) or table.text(horizon).n_unique() != 1:
        return None
    value = table.text(horizon).head(1).str.replace(",", ".").cast(pl.Float64, strict=False)[0]
    return value if value and 0 < value < np.inf else None


def with_horizon(table: Table, columns: Columns, horizon: Duration | None) -> Columns:
    """Add the `horizon` in the unit of follow-up, which our own predictions.csv names."""
    unit, column = columns.time_unit, table.find(UNIT_COLUMN)
    if column and len(stated := table.text(column).unique()) == 1 and stated[0] in UNITS:
        ours = [table.find(name) for name in columns.follow_up] in ([], [table.find("follow_up")])
        if ours and unit not in ("", stated[0]):
            raise InputError(
                f"{table.source} has its follow-up in {stated[0]}. Leave `time_unit` out."
            )
        unit = stated[0] if ours else unit
    if horizon is not None and not unit and stated_hours(horizon, "horizon"):
        raise InputError(
            f"`horizon={horizon}` has a unit, but that of the follow-up is not known. Give it too, "
            "as in `time_unit='days'`."
        )
    number = None if horizon is None else horizon_in(horizon, unit)
    return replace(columns, horizon=number, time_unit=unit)


def with_usual_follow_up(table: Table, columns: Columns) -> Columns:
    """Complete the user's options from the columns that our own predictions.csv has."""
    time, stated = table.find(FOLLOW_UP_COLUMNS[0]), stated_horizon(table)
    label = table.find(columns.label or "label")
    named = [table.find(name) for name in columns.follow_up]
    usual = named in ([], [time]) and label == table.find("label")
    if stated and label and usual:
        if columns.horizon and not np.isclose(columns.horizon, stated):
            notice(f"The risks are for a horizon of {stated:g}, but judged at {columns.horizon:g}.")
        competing, coded = columns.competing, labels_found(table, label)
        if canonical(columns.positive or "1") == "1" and coded >= {str(CENSORED), str(COMPETING)}:
            competing = competing or [str(COMPETING)]
        entry, horizon = columns.entry or table.find(ENTRY_COLUMN), columns.horizon or stated
        return replace(
            columns, follow_up=[str(time)], entry=entry, horizon=horizon, competing=competing
        )
    if time and not (columns.follow_up or columns.horizon):
        notice(
            f"{table.name}: {time} is not used, so a censored patient counts as free of the "
            f"event. To allow for that, give `follow_up='{time}'` and `horizon=T`."
        )
    if bool(columns.follow_up) != bool(columns.horizon) or (
        (columns.competing or columns.entry or columns.start) and not columns.horizon
    ):
        raise InputError(
            "For censored data, give both `follow_up=COL` and `horizon=T`, in that column's unit."
        )
    return columns


def read_follow_up(
    table: Table, columns: Columns, outcomes: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return the (N,) length of each row's follow-up, how it ended, and any delayed entry."""
    if outcomes > 1:
        raise InputError("`follow_up` is for one event. Name its column of risks with `risk`.")
    ending, time = _endings(table, columns), _ends(table, columns)
    entry = _durations(table, columns.entry, "entry", columns) if columns.entry else None
    return time, ending, entry


def follow_up_by(
    horizon: float,
    table: Table,
    columns: Columns,
    time: np.ndarray,
    ending: np.ndarray,
    entry: np.ndarray | None,
    site: pl.Series,
) -> np.ndarray:
    """Check what `read_follow_up` gave, and return it from the time 0 as `Predictions` holds it."""
    if not _is_ours(table, columns):
        _require_no_intervals(table, columns, time, ending)
    time, entry = _from_start(table, columns, time, entry)
    follow_up = checked_follow_up(time, ending, entry, horizon, table.name, table.where, site)
    follow_up = at_horizon(follow_up, horizon, columns.time_unit, table.name)
    if not columns.ongoing:
        require_followed(follow_up, horizon)
    return follow_up


def _endings(table: Table, columns: Columns) -> np.ndarray:
    label = table.require(columns.label or "label", "Name the column of outcomes with `label`.")
    labelled = without_label_codes(table, label, columns.missing)
    return endings(labelled, label, columns.positive, columns.competing)


def _ends(table: Table, columns: Columns) -> np.ndarray:
    """Return each row's time from the first column of follow-up in which it has one."""
    ended = partial(_endings, table, columns)
    times = {n: _durations(table, n, "follow_up", columns, ended) for n in columns.follow_up}
    return first_filled(times, table.source, ended)


def _durations(
    table: Table, name: str, option: str, columns: Columns, ended: Endings = lambda: None
) -> np.ndarray:
    column = table.require(name, f"Name its column with `{option}`.")
    if table.cells[column].dtype.is_temporal() or looks_dated(table.text(column)):
        raise InputError(
            f"{table.source}: {column} must be a number, such as the days since the prediction."
        )
    values = without_time_codes(table, column, columns.missing).numbers(column)
    require_no_code(Times(values), table.source, column, "`missing={}`", ended)
    return values


def _is_ours(table: Table, columns: Columns) -> bool:
    """Return whether the follow-up is that of our own predictions.csv."""
    stop = table.require(columns.follow_up[0])
    return table.find(FOLLOW_UP_COLUMNS[0]) == stop and bool(stated_horizon(table))


def start_column(table: Table, columns: Columns) -> str | None:
    """Return the column from which follow-up counts. As in a site, one that is only named start
    must hold numbers on the clock of the follow-up."""
    if columns.start:
        return table.require(columns.start, "Name its column with `start`.")
    others = map(table.find, filter(None, (*columns.follow_up, columns.entry, columns.time)))
    start = table.find("start")
    if not (start and columns.follow_up) or start in others or _is_ours(table, columns):
        return None
    found = without_time_codes(table, start, columns.missing).parsed(start)
    if holds_dates(table.cells[start]) or len(found.wrong) or not (found.values > 0).any():
        return None
    return start if (found.values > _ends(table, columns)).mean() <= MOST_LATER else None


def _from_start(
    table: Table, columns: Columns, time: np.ndarray, entry: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Count the follow-up and any entry from the start, or give a notice of a likely one."""
    stop = table.require(columns.follow_up[0])
    if not (column := start_column(table, columns)):
        if not (columns.entry or _is_ours(table, columns)) and (found := likely_entry(table, stop)):
            notice(
                f"{table.name}: everyone counts as followed from the time 0. If follow-up begins "
                f"at {found}, give `start='{found}'` for risks from then, or `entry='{found}'` for "
                "risks from the time 0."
            )
        return time, entry
    if columns.entry and table.find(columns.entry) == column:
        raise InputError(
            f"{column} is both `start` and `entry`. As start, the risks count from it. As entry, "
            "they count from the time 0 before it. Keep one."
        )
    start = _durations(table, column, "start", columns)
    if len(later := np.flatnonzero(start > time)):
        raise InputError(
            f"{table.where(later[0])}: {column} is after the end of follow-up, as it is in "
            f"{len(later):,} row(s). If {stop} already counts from it, remove that column."
        )
    if not (columns.start or columns.entry):
        notice(
            f"{table.name}: follow-up and the horizon count from each row's {column}. For risks "
            f"from the time 0 before it, with delayed entry, give `entry='{column}'`."
        )
    return (time - start).round(9), None if entry is None else (entry - start).round(9)


def _require_no_intervals(
    table: Table, columns: Columns, time: np.ndarray, ending: np.ndarray
) -> None:
    """Refuse rows that are successive intervals of one follow-up."""
    stop, label = table.require(columns.follow_up[0]), table.find(columns.label or "label")
    patient = table.find(*filter(None, [columns.patient, *PATIENT_NAMES]))
    known = list(filter(None, [patient, table.find(columns.id or "id")]))
    within = list(filter(None, [table.find(columns.site or "site")]))
    taken = (stop, label, table.find(columns.risk or "risk"))
    free = [] if patient else [c for c in table.cells.columns if c not in taken]
    day = UNITS["days"]  # any unit will do for numbers, and this one suits a start that is a date
    ends, clock = Times(time * day, unit=day), TimeReader(day)
    for key, record in repeating_records(table, known, within, free):
        if start := continuing_column(table, record, stop, ends, clock, guessed=key not in known):
            raise InputError(
                f"{table.source}: the rows of a {key} are intervals from {start} to {stop}, and "
                f"not each a whole follow-up. Give every row the time from its {start} to the end "
                "of that patient's last interval, and the label of that one."
            )
        require_whole_follow_ups(table, key, record, stop, ends, ending > 0, clock)
