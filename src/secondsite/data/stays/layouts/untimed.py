"""Read a table with no time column as a cohort table, unless it looks like a time series."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import polars as pl

from secondsite.data.stays.description import Description
from secondsite.data.stays.layouts.roles import USUAL_NAMES, UnknownLayout, find_role
from secondsite.data.stays.layouts.template import named_like, template
from secondsite.data.tables.table import Table
from secondsite.errors import InputError, listed
from secondsite.notices import notice

ROW_NUMBER = "\0row"  # the column that stands in for the id of a cohort table that has none
FEWEST_RISES = 20  # fewer could be chance
_TIME_SETTINGS = ("at", "horizon", "step", "length")
_TIME_ROLES = ("date", "end", "event_time", "prediction_time", "variable", "value")


def is_untimed(table: Table, description: Description) -> bool:
    """Return whether a table of measurements has no time, and none is named for it."""
    return not (description.columns.time or find_role(table, description, "time"))


def with_id(table: Table, description: Description) -> tuple[Table, str]:
    """Return a cohort table and its column of ids.

    Where it has no id, its patients serve if each has one row, and otherwise the rows' numbers.
    """
    if description.columns.id:
        return table, table.require(description.columns.id)
    if column := table.find(ROW_NUMBER) or find_role(table, description, "id"):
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
    if timing := named + [key for key in _TIME_SETTINGS if getattr(description, key) is not None]:
        raise InputError(
            f"{table.source} has no column 'time', so it has no use for {listed(timing)}. Name its "
            "time under [columns] in site.toml, or remove that setting if each row is a patient."
        )
    ignored = {name.casefold() for name in description.ignore}
    patient = find_role(table, description, "patient")
    keys = [*named_like(table, "id"), *named_like(table, "patient"), *filter(None, [patient])]
    for key in dict.fromkeys([id_column, *(k for k in keys if k.casefold() not in ignored)]):
        sites = table.categories(site) if site else None
        rows = pl.DataFrame({"key": table.categories(key), "site": sites}).drop_nulls("key")
        if not len(repeated := rows.filter(rows.is_duplicated())):
            continue
        times = [name for name in named_like(table, "time") if name.casefold() not in ignored]
        two_each = key == patient and not times and len(rows) <= 2 * rows.n_unique()  # two eyes
        if key == id_column or not (description.columns.patient or two_each):
            raise _needs_time(
                table, id_column, key, f"{key} {repeated['key'][0]} is in several rows"
            )
        if key == patient:
            notice(f"{table.name}: some patients have several rows, which are kept together.")
    described = description.predictors or description.columns.patient or id_column != ROW_NUMBER
    if not described and (found := _key_and_clock(table, {*ignored, f"{site}".casefold()})):
        raise _needs_time(table, id_column, found[0], "{1} rises within each {0}".format(*found))
    notice(f"{table.name} has no time column, so it is read as a cohort, with a risk for each row.")


def _key_and_clock(table: Table, skipped: set[str]) -> tuple[str, str] | None:
    """Find, among the first columns, one whose values come in runs and one that rises in each."""
    head = table.take(np.arange(min(len(table), 1000)))
    names = [n for n in head.cells.columns if n != ROW_NUMBER and n.casefold() not in skipped][:5]
    for key, clock in permutations(names, 2):
        own, times = head.text(key), head.text(clock)
        same = (own == own.shift()).fill_null(False)
        if (numbers := times.cast(pl.Float64, strict=False)).count():
            times = numbers
        rises = (times > times.shift()).fill_null(False)
        runs = (
            same.sum() >= max(FEWEST_RISES, len(head) / 2) and own.n_unique() == (~same).sum() > 2
        )
        if runs and rises.filter(same).all() and not rises[1:].all():
            return key, clock
    return None


def _needs_time(table: Table, id_column: str, key: str, sign: str) -> UnknownLayout:
    lacks = "no column 'id' and no column 'time'" if id_column == ROW_NUMBER else "no column 'time'"
    return UnknownLayout(
        f"{table.source} has {lacks}, but {sign}. If those rows follow each other in time, name "
        "the columns in a site.toml; `secondsite inspect` prints one to start from. If not, give "
        f"each row its own id, or name {key} as patient under [columns].",
        template(replace(table, cells=table.cells.drop(ROW_NUMBER, strict=False)), USUAL_NAMES),
    )
