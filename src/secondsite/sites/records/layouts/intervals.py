"""Read a table with several intervals of follow-up for each patient as that patient's visits.

This is the start-stop, or counting process, form of survival data. A row's values were known at
its start, and its label says how it ended.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.notices import notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.dictionary import UNUSED
from secondsite.sites.records.layouts.role_columns import endings_in, times_in
from secondsite.sites.records.layouts.roles import (
    continuing_column,
    find_role,
    repeating_records,
    require_whole_follow_ups,
    successive_rows,
)
from secondsite.sites.records.raw import FOLLOW_UP
from secondsite.sites.records.stays import VISIT
from secondsite.tables.durations import UNITS
from secondsite.tables.table import Table
from secondsite.tables.times import TimeReader, not_a_time

_BEGINNINGS = ("time", "start", "entry")  # the roles in which the intervals' start may be named
SLACK = 1e-6  # hours


def with_known_start(
    table: Table, others: Sequence[Table], description: Description
) -> Description:
    """Return a description that takes its time from the same column as the model, or the sites
    before it, if they have visits with follow-up.

    New patients may have one interval each, or no end and label yet, so their rows alone do not
    show which column that is. `others` are the site's other tables.
    """
    named, known = description.columns, description.followed
    if not known or description.step != VISIT or named.time:
        return description
    roles = named.by_name()
    entries = (
        (column, description.known_entry(column))
        for column in table.cells.columns
        if roles.get(column.casefold(), "start") == "start"
    )
    start = next((column for column, entry in entries if entry and entry.type == "time"), None)
    if not start or find_role(table, description, "time"):
        return description
    columns: dict[str, Any] = {"time": start} | (
        {"start": None} if start.casefold() in roles else {}
    )
    update: dict[str, Any] = {}
    stay, patient = (find_role(table, description, role) for role in ("id", "patient"))
    entry = description.known_entry(stay) if stay else None
    if patient and not named.eye and (not (stay or named.id) or (entry and entry.type == UNUSED)):
        columns["id"] = patient
        update["ignore"] = (*description.ignore, *filter(None, [stay]))
    outcome = (
        *named.follow_ups,
        *([named.label] if named.label else description.names_for("label")),
    )
    if named.follow_up and not any(one.find(*outcome) for one in (table, *others)):
        columns |= {FOLLOW_UP: None, "label": None}
        update |= {"horizon": None, "competing": (), "positive": None}
    if known.time_unit and not description.has_time_unit:
        update["time_unit"] = known.time_unit
    return description.model_copy(update=update | {"columns": named.model_copy(update=columns)})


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
    label = find_role(table, description, "label")
    given = {role: find_role(table, description, role) for role in _BEGINNINGS}
    known, beginnings = list(filter(None, (stay, patient))), list(filter(None, given.values()))
    free = [
        column
        for column in ([] if patient or named.id else table.cells.columns)
        if column not in (stop, label, *beginnings)
        and description.uses(column)
        and not description.is_variable(column)
    ]
    clock = TimeReader(UNITS[description.time_unit], description.day_first, description.zone)
    for key, record in repeating_records(table, known, list(filter(None, within)), free):
        if pl.DataFrame([record, table.text(stop)]).drop_nulls().n_unique() <= record.max() + 1:
            continue
        ends = times_in(table, stop, clock, description.missing, whole_days=True)
        start = continuing_column(
            table, record, stop, ends, clock, beginnings, guessed=key not in known
        )
        if not start and label and not given["time"]:
            ended = endings_in(table, label, description) > 0
            require_whole_follow_ups(table, key, record, stop, ends, ended, clock)
        if start := start or (given["start"] if key == stay and not given["time"] else None):
            break
    else:
        return None
    if start == given["entry"]:
        raise InputError(
            f"{table.source}: the rows of a {key} are intervals from {start} to {stop}, and each "
            f"risk counts from its {start}, so entry has no use. Remove it. For the risk from the "
            f"time 0, keep one row for each {key}, with the first {start} and the last {stop}."
        )

    begins = times_in(table, start, clock, description.missing, whole_days=True)
    if len(unknown := np.flatnonzero(np.isnan(begins.hours))):
        raise not_a_time(table, start, unknown[0])
    order = np.lexsort((ends.hours, begins.hours, record))
    earlier, later = successive_rows(record, ends.hours, begins.hours)
    if len(unknown := earlier[np.isnan(ends.hours[earlier])]):
        raise not_a_time(table, stop, unknown[0])
    gaps = begins.hours[later] - ends.hours[earlier]
    # Where both ends are whole days, an interval may begin on the day after the last one's end.
    longest = 24 if ends.dated or description.time_unit == "days" else 0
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
