"""Find a stay's own values on rows that have no time, as in an export of REDCap."""

from dataclasses import replace

import polars as pl

from secondsite.data.tables.table import Table
from secondsite.errors import InputError, listed
from secondsite.notices import notice


def split_off_untimed(
    table: Table, keys: list[str], time: str, long: tuple[str, str] | None
) -> tuple[Table, Table | None]:
    """Return the table without the stays' own values, and those as a row for each stay.

    They are the variables that never have a time, if half the stays or more have such a row.
    `keys` are the columns that identify a stay, and `long` a long table's names and values.
    """
    if not table.cells[time].has_nulls():
        return table, None
    cells = table.cells
    untimed = cells[time].is_null() & cells[keys[0]].is_not_null()
    timed = cells.filter(cells[time].is_not_null())
    values: dict[str, pl.Expr]
    if long:
        variable, value = long
        moved = untimed & ~cells[variable].is_in(timed[variable].unique().implode()).fill_null(True)
        names = cells[variable].filter(moved).unique().sort().to_list()
        values = {name: pl.when(pl.col(variable) == name).then(pl.col(value)) for name in names}
    else:
        names = [c.name for c in timed if not c.count() and cells[c.name].filter(untimed).count()]
        values = {name: pl.col(name) for name in names}
        moved = (
            untimed
            & cells.select(
                pl.any_horizontal(False, *(v.is_not_null() for v in values.values()))
            ).to_series()
        )
    if not len(timed) or 2 * cells.filter(moved).n_unique(keys) < cells.n_unique(keys):
        return table, None

    own = table.take(moved.to_numpy())
    by_stay = (
        own.cells.select(*keys, **values)
        .with_row_index("\0row")
        .group_by(keys, maintain_order=True)
    )
    for column in by_stay.agg(pl.col(names).drop_nulls().n_unique()).drop(keys):
        if (column > 1).any():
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
    shared = [name for name in rest.cells.columns if own.cells[name].count() and name not in keys]
    stays = rest.cells.n_unique(keys)
    for name in (name for name in shared if rest.cells.n_unique([*keys, name]) > stays):
        count = own.cells[name].count()
        notice(f"{own.name}: {count:,} value(s) of {name} have no {time}, and are skipped.")
