"""Read a table with no time column as a cohort table, unless it looks like a time series."""

from dataclasses import replace

import numpy as np
import polars as pl

from secondsite.data.stays.description import Description
from secondsite.data.stays.layouts.roles import USUAL_NAMES, UnknownLayout, find_role
from secondsite.data.stays.layouts.template import named_like, template
from secondsite.data.tables.table import Table
from secondsite.errors import InputError, listed
from secondsite.notices import notice

ROW_NUMBER = "\0row"  # the column that stands in for the id of a cohort table that has none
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
            raise UnknownLayout(
                f"{table.source} has no column 'time', but {key} {repeated['key'][0]} "
                "is in several rows. If they follow each other in time, name the time under "
                "[columns] in a site.toml; `secondsite inspect` prints one to start from. If not, "
                f"give each row its own id, or name {key} as patient there.",
                template(table, USUAL_NAMES),
            )
        if key == patient:
            notice(f"{table.name}: some patients have several rows, which are kept together.")
    notice(f"{table.name} has no time column, so it is read as a cohort, with a risk for each row.")
