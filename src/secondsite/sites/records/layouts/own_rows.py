"""Find a stay's own values on rows that have no time, as in an export of REDCap."""

from dataclasses import replace

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.layouts.readings import OWN_UNIT
from secondsite.sites.records.layouts.roles import find_role
from secondsite.tables.numbers import MISSING
from secondsite.tables.table import Table


def split_off_untimed(
    table: Table, description: Description, stay: str, time: str, long: tuple[str, str] | None
) -> tuple[Table, Table | None]:
    """Return the table without the stays' own values, and those as a row for each stay.

    They are the variables that never have a time, if half the stays or more have such a row.
    `stay` is the column of ids, and `long` has those of a long table's names and values.
    """
    cells, times = table.cells, table.cells[time]
    if times.dtype == pl.String:
        spelled = times.filter(times.str.len_bytes() <= max(map(len, MISSING))).unique()
        lacking = times.is_in(spelled.filter(spelled.str.to_lowercase().is_in(MISSING)).implode())
    else:
        lacking = times.is_nan() if times.dtype.is_float() else times.is_null()
    if not (lacking := lacking.fill_null(True)).any():
        return table, None
    untimed, timed = lacking & cells[stay].is_not_null(), cells.filter(~lacking)
    site = find_role(table, description, "site")
    on_every_row = site and not table.categories(site).filter(~lacking).has_nulls()
    keys = list(dict.fromkeys([stay, site if site and on_every_row else stay]))
    values: dict[str, pl.Expr]
    if long:
        variable, value = long
        moved = untimed & ~cells[variable].is_in(timed[variable].unique().implode()).fill_null(True)
        names = cells[variable].filter(moved).unique().sort().to_list()
        sources = {"": value, OWN_UNIT: find_role(table, description, "unit")}
        values = {
            name + ending: pl.when(pl.col(variable) == name).then(pl.col(source))
            for name in names
            for ending, source in sources.items()
            if source
        }
    else:
        filled = {name: table.categories(name).is_not_null() for name in cells.columns}
        names = [n for n, own in filled.items() if own.any() and not own.filter(~lacking).any()]
        moved = untimed & pl.Series(
            np.any([filled[name] for name in names] or [untimed & False], 0)
        )
        values = {name: pl.when(filled[name].filter(moved)).then(pl.col(name)) for name in names}
    if not len(timed) or 2 * cells.filter(moved).n_unique(keys) < cells.n_unique(keys):
        return table, None

    own, ignored = table.take(moved.to_numpy()), {name.casefold() for name in description.ignore}
    by_stay = (
        own.cells.select(*keys, **values)
        .with_row_index("\0row")
        .group_by(keys, maintain_order=True)
    )
    for column in by_stay.agg(pl.col(names).drop_nulls().n_unique()).drop(keys):
        if (column > 1).any() and column.name.casefold() not in ignored:
            raise InputError(
                f"{table.source}: {column.name} has no {time}, but several values in one stay. "
                "Give those rows their times."
            )
    static = by_stay.agg(pl.all().drop_nulls().first())
    notice(f"{table.name}: these have no {time}, and are read as each stay's own: {listed(names)}.")
    rest = table.take(~moved.to_numpy())
    if not long:
        rest = replace(rest, cells=rest.cells.drop(names))
        _note_lost(own, rest, keys, time)
    return rest, replace(
        own, cells=static.drop("\0row"), lines=own.lines[static["\0row"].to_numpy()]
    )


def _note_lost(own: Table, rest: Table, keys: list[str], time: str) -> None:
    """Give a notice of the values on those rows whose variables change over time."""
    shared = [
        name for name in rest.cells.columns if own.categories(name).count() and name not in keys
    ]
    stays = rest.cells.n_unique(keys)
    for name in (name for name in shared if rest.cells.n_unique([*keys, name]) > stays):
        count = own.categories(name).count()
        notice(f"{own.name}: {count:,} value(s) of {name} have no {time}, and are skipped.")
