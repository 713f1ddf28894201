"""Read a table with several intervals of follow-up for each patient as that patient's visits.

This is the start-stop, or counting process, form of survival data. A row's values were known at
its start, and its label says how it ended.
"""

from dataclasses import replace

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.notices import notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.layouts.role_columns import endings_in, times_in
from secondsite.sites.records.layouts.roles import continuing_column, find_role, record_numbers
from secondsite.sites.records.raw import FOLLOW_UP
from secondsite.tables.durations import UNITS
from secondsite.tables.table import Table
from secondsite.tables.times import TimeReader, not_a_time

_BEGINNINGS = ("time", "start", "entry")  # the roles in which the intervals' start may be named
MOST_INTERVALS = 50  # of the average patient, in a table that names none
SLACK = 1e-6  # hours


def as_visits(table: Table, description: Description) -> tuple[Table, Description] | None:
    """Return the table with each patient's whole follow-up and last label in all their rows, and
    the description that reads it so. Return None if its rows are no intervals."""
    named = description.columns
    wanted = named.follow_up or description.horizon or description.followed
    stop = find_role(table, description, FOLLOW_UP)
    if not (wanted and stop) or len(named.follow_ups) > 1:
        return None
    table = table.without(description.missing_words)
    stay, patient, *within = (
        find_role(table, description, role) for role in ("id", "patient", "site", "eye")
    )
    first = table.cells.columns[
        0
    ]  # with neither, the intervals themselves may show it to be the id
    unnamed = (
        not (stay or patient) and description.uses(first) and not description.is_variable(first)
    )
    guessed = unnamed and MOST_INTERVALS * table.cells[first].n_unique() >= len(table)
    for key in filter(None, (stay, patient, first if guessed else None)):
        if (record := record_numbers(table, [key, *filter(None, within)])).max() + 1 < len(table):
            break
    else:
        return None
    if pl.DataFrame([record, table.text(stop)]).drop_nulls().n_unique() <= record.max() + 1:
        return None
    clock = TimeReader(UNITS[description.time_unit], description.day_first, description.zone)
    ends = times_in(table, stop, clock, description, whole_days=True)
    given = {role: find_role(table, description, role) for role in _BEGINNINGS}
    start = continuing_column(table, record, stop, ends, clock, list(filter(None, given.values())))
    if not (start := start or (given["start"] if key == stay and not given["time"] else None)):
        return None

    begins = times_in(table, start, clock, description, whole_days=True)
    if len(unknown := np.flatnonzero(np.isnan(begins.hours))):
        raise not_a_time(table, start, unknown[0])
    order = np.lexsort((ends.hours, begins.hours, record))
    earlier, later = (rows[np.diff(record[order]) == 0] for rows in (order[:-1], order[1:]))
    if len(unknown := earlier[np.isnan(ends.hours[earlier])]):
        raise not_a_time(table, stop, unknown[0])
    gaps = begins.hours[later] - ends.hours[earlier]
    # Where both ends are whole days, an interval may begin on the day after the last one's end.
    longest = 24 if ends.dated or description.time_unit == "days" else 0
    label = find_role(table, description, "label")
    ended = endings_in(table, label, description)[earlier] > 0 if label else earlier < 0
    faults = {
        f"{stop} is before {start}. Correct it.": np.flatnonzero(ends.hours < begins.hours),
        f"this interval overlaps an earlier one of the same {key}. Correct them, or give each "
        "record an id of its own.": later[gaps < -SLACK],
        f"this interval ends in an event, but the same {key} has later ones. A risk is that of the "
        "first event, so remove the rows after it. If every row has the patient's final status, "
        "keep it in the last one only.": earlier[ended],
        f"this interval begins after the last one of the same {key} has ended. If an event in "
        "between would be known, close the gap. If not, give each unbroken run of intervals an id "
        f"of its own, and name {key} as patient and {start} as start under [columns].": later[
            gaps > longest + SLACK
        ],
    }
    for fault, rows in faults.items():
        if len(rows):
            raise InputError(
                f"{table.where(rows.min())}: {fault} {len(rows):,} row(s) are like it."
            )

    notice(
        f"{table.name}: the rows of a {key} are intervals from {start} to {stop}, so each is read "
        f"as a visit at its {start}, and is followed until the end of the last one.",
        table.name,
    )
    last = order[np.diff(record[order], append=-1) != 0][record]
    cells = table.cells.with_columns(table.cells[[stop, *filter(None, [label])]][last])
    roles: dict[str, str | None] = {role: None for role in _BEGINNINGS if given[role] == start}
    roles |= {"id": key, "time": start, FOLLOW_UP: stop}
    ignored = (*description.ignore, *([stay] if stay and stay != key else []))
    update = {"columns": named.model_copy(update=roles), "ignore": ignored}
    return replace(table, cells=cells), description.model_copy(update=update)
