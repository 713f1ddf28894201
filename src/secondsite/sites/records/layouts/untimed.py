"""Read a table with no time column as a cohort table, unless it looks like a time series."""

import re
from dataclasses import replace
from itertools import permutations

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.sites.records.column_types import ID_NAME
from secondsite.sites.records.description import Description
from secondsite.sites.records.layouts.roles import (
    UnknownLayout,
    find_role,
    is_survival_time,
    likely_follow_ups,
    likely_statuses,
    named_like,
    template,
)
from secondsite.sites.records.raw import FOLLOW_UP
from secondsite.tables.table import Table

ROW_NUMBER = "\0row"  # the column that stands in for the id of a cohort table that has none
FEWEST_RISES = 20  # fewer could be chance
_TIME_SETTINGS = ("at", "step", "length", "images")
_TIME_ROLES = ("date", "end", "event_time", "prediction_time", "variable", "value")


def is_untimed(table: Table, description: Description) -> bool:
    """Return whether a table of measurements has no time, and none is named for it."""
    return not (description.columns.time or find_role(table, description, "time"))


def cohort_id(table: Table, description: Description) -> str | None:
    """Return a cohort table's column of ids. One that is ignored or has another role is not."""
    if description.columns.id:
        return table.require(description.columns.id)
    others = {*map(str.casefold, description.ignore), *description.columns.by_name()}
    others |= description.patient_columns
    return table.find(*(name for name in description.names_for("id") if name not in others))


def with_id(table: Table, description: Description) -> tuple[Table, str]:
    """Return a cohort table and its column of ids.

    Where it has no id, its patients serve if each has one row, and otherwise the rows' numbers.
    """
    if column := table.find(ROW_NUMBER) or cohort_id(table, description):
        return table, column
    patient = find_role(table, description, "patient")
    if patient and table.categories(patient).drop_nulls().n_unique() == len(table):
        return table, patient
    return numbered(table), ROW_NUMBER


def numbered(table: Table, rows_before: int = 0) -> Table:
    """Return the table with a column that counts its rows, from 1."""
    numbers = pl.Series(ROW_NUMBER, np.arange(len(table)) + rows_before + 1)
    return replace(table, cells=table.cells.with_columns(numbers))


def check_cohort_table(
    table: Table, description: Description, id_column: str, site: str | None
) -> None:
    """Refuse a table that is more likely a time series whose time has an unusual name.

    Ids may repeat from one value of the column `site` to the next.
    """
    named = [role for role in _TIME_ROLES if getattr(description.columns, role)]
    timing = named + [key for key in _TIME_SETTINGS if getattr(description, key) is not None]
    if timing == ["step"] and description.followed and description.followed.timed:
        raise InputError(
            f"{table.source} has no column 'time', but the model has a risk for each visit. Give "
            "each row the time at which it begins, such as 0, and name that as time under "
            "[columns] in site.toml."
        )
    if timing:
        raise InputError(
            f"{table.source} has no column 'time', so it has no use for {listed(timing)}. Name its "
            "time under [columns] in site.toml, or remove that setting if each row is a patient."
        )
    roles = (
        find_role(table, description, role) for role in ("label", "site", "split", "follow_up")
    )
    ignored = {name.casefold() for name in (*description.ignore, *filter(None, roles))}
    _require_one_row_each(table, description, id_column, site, ignored)
    if not table.find(*description.patient_columns) and (
        found := _key_and_clock(
            table, {*ignored, ROW_NUMBER}, find_role(table, description, "start")
        )
    ):
        sign = "{1} rises within each {0}".format(*found)
        if not (description.predictors or description.is_for_published) and id_column == ROW_NUMBER:
            raise _needs_time(table, id_column, found[0], sign)
        notice(
            f"{table.name}: {sign}. If that is a patient's time, name both under [columns] in "
            "site.toml, or one patient's rows may be in both training and the internal test."
        )


def check_survival_columns(
    table: Table, description: Description, variables: list[str], label: str | None
) -> None:
    """Lead to `follow_up` where a cohort's `variables` hold a time beside a status.

    With a `label`, such a time would be a predictor, and those who were lost would count as free
    of the event. So it is refused if its name leaves no doubt.
    """
    unknown = (c for c in variables if not description.is_variable(c) and c.casefold() != FOLLOW_UP)
    if not (times := likely_follow_ups(table, unknown)):
        return
    if label and is_survival_time(times[0]):
        raise needs_follow_up(table, times[0], label, "list it under ignore or predictors")
    statuses = (c for c in likely_statuses(table) if label in (None, c) and c.casefold() != "label")
    if status := next(statuses, None):
        notice(
            f"{table.name}: {times[0]} is read as a predictor. If it says how long each patient "
            f"was followed, name it as follow_up and {status} as label under [columns] in a "
            "site.toml, and give a horizon; `secondsite describe` prints one to start from."
        )


def needs_follow_up(table: Table, time: str, status: str, otherwise: str) -> UnknownLayout:
    return UnknownLayout(
        f"{table.source} has {time} beside {status}, and a row for each patient, as survival data "
        f"has. If {time} says how long each was followed, name it as follow_up under [columns] in "
        "a site.toml, and give a horizon; `secondsite inspect` prints one to start from. If not, "
        f"{otherwise} there.",
        template(replace(table, cells=table.cells.drop(ROW_NUMBER, strict=False))),
    )


def _require_one_row_each(
    table: Table, description: Description, id_column: str, site: str | None, ignored: set[str]
) -> None:
    """Refuse an id that repeats, or a column that is named like one and does."""
    patient = find_role(table, description, "patient")
    other_uses = ignored | {n.casefold() for n in table.cells.columns if description.is_variable(n)}
    named = (
        [*named_like(table, "id"), *named_like(table, "patient")] if id_column == ROW_NUMBER else []
    )
    named *= not description.is_for_published
    likely = [n for n in named if n.casefold() not in other_uses and _could_identify(table, n)]
    for key in dict.fromkeys([id_column, *filter(None, [patient]), *likely]):
        sites = table.categories(site) if site else None
        rows = pl.DataFrame({"key": table.categories(key), "site": sites}).drop_nulls("key")
        if not len(repeated := rows.filter(rows.is_duplicated())):
            continue
        times = [name for name in named_like(table, "time") if name.casefold() not in other_uses]
        two_each = key == patient and not times and len(rows) <= 2 * rows.n_unique()  # two eyes
        if key == id_column or not (table.find(*description.patient_columns) or two_each):
            sign = f"{key} {repeated['key'][0]} is in several rows"
            raise _needs_time(table, id_column, key, sign)
        if key == patient:
            notice(
                f"{table.name}: some patients have several rows, which are kept together.",
                minor=True,
            )


def _could_identify(table: Table, column: str) -> bool:
    """Return false for a column of words or of a few codes, such as a kind of admission."""
    values = table.categories(column).drop_nulls().unique()
    return values.str.contains(r"\d").any() and (len(values) > 2 or len(table) < FEWEST_RISES)


def _key_and_clock(table: Table, skipped: set[str], start: str | None) -> tuple[str, str] | None:
    """Find a column whose values come in runs, and one that rises within each run.

    The first few columns are tried, and any that are named like an id or a time. The `start` is no
    key, since many patients come on one day.
    """
    head = table.take(np.arange(min(len(table), 1000)))
    names = [name for name in head.cells.columns if name.casefold() not in skipped]
    ids = [at for at, name in enumerate(names) if re.fullmatch(ID_NAME, name)][:5]
    beside_ids = (name for at in ids for name in names[at : at + 2])
    times = [name for name in named_like(table, "time") if name in names][:5]
    tried = {
        name: head.text(name)
        for name in (*names[:5], *beside_ids, *times)
        if not head.cells[name].dtype.is_nested()
    }
    for (key, keys), (clock, values) in permutations(tried.items(), 2):
        same = (keys == keys.shift()).fill_null(False)
        if (
            key == start
            or same.sum() < max(FEWEST_RISES, len(head) / 2)
            or not keys.n_unique() == (~same).sum() > 2
        ):
            continue
        if (numbers := values.cast(pl.Float64, strict=False)).count():
            values = numbers
        rises = (values > values.shift()).fill_null(False)
        if rises.filter(same).all() and not rises[1:].all():
            return key, clock
    return None


def _needs_time(table: Table, id_column: str, key: str, sign: str) -> UnknownLayout:
    lacks = "no column 'id' and no column 'time'" if id_column == ROW_NUMBER else "no column 'time'"
    return UnknownLayout(
        f"{table.source} has {lacks}, but {sign}. If those rows follow each other in time, name "
        "the columns in a site.toml; `secondsite inspect` prints one to start from. If not, say "
        f"there what {key} is: the patient or the site, one of the predictors, or one to ignore.",
        template(replace(table, cells=table.cells.drop(ROW_NUMBER, strict=False))),
    )
