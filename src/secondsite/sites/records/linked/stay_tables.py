"""Read the table of stays, and join to it the tables of their admissions, patients and outcomes."""

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed, suggestion
from secondsite.notices import exclude, notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.layouts.readings import column_readings
from secondsite.sites.records.layouts.role_columns import RoleColumns
from secondsite.sites.records.layouts.roles import require_role
from secondsite.sites.records.layouts.stay_rows import StayRows
from secondsite.sites.records.linked.settings import Join, Measurements, StayTable
from secondsite.sites.records.linked.tables import Folder, key_text, passing
from secondsite.sites.records.raw import Readings
from secondsite.tables.durations import UNITS
from secondsite.tables.table import Table
from secondsite.tables.times import TimeReader


class StayTables(RoleColumns):
    """The S stays, sorted by id, with all that their tables say of each."""

    def __init__(self, folder: Folder, stays: StayTable, description: Description) -> None:
        self.description = description
        self.clock = TimeReader(
            UNITS[description.time_unit], description.day_first, description.zone
        )
        whole = folder.whole(folder.source(stays.file), "stays")
        table, column = self._chosen(whole, stays, "stay"), require_role(whole, description, "id")
        self._id, self._filtered = column, len(table) < len(whole)
        table, keys = _one_row_each(table, column, "stays need ids of their own", "stay")
        order = keys.arg_sort().to_numpy()
        self.ids = keys.gather(order)
        self.main = StayRows(table.take(order), np.arange(len(order), dtype=np.uint32))
        self.parts, self._variables = [self.main], [stays.variables]
        for join in description.joins:
            lost = f", so there is no {listed(join.variables)}" if join.variables else ""
            source = folder.source(join.file, optional=join.optional, lost=lost)
            if source is not None:
                self.parts.append(self._joined(folder.whole(source, f"joined by {join.key}"), join))
                self._variables.append(join.variables)

    def keys(self, table: Join | Measurements, name: str) -> pl.Series:
        """Return the (S,) value of each stay that the key of the table `name` is matched with."""
        wanted = table.on or table.key
        if not (found := self._find(wanted)):
            known = [column for part in self.parts for column in part.table.cells.columns]
            raise InputError(
                f"{name} is joined by {wanted}, but the stays have no such column. Name theirs as "
                f"on, beside key, in site.toml. {suggestion(wanted, known)}"
            )
        part, column, _ = found
        return part.first(key_text(part.table, column), len(self.ids))

    def may_share(self, table: Measurements) -> bool:
        """Return whether stays that the filters left out may have the same key as those kept."""
        return self._filtered and (table.on or table.key).casefold() != self._id.casefold()

    def _find(self, *names: str) -> tuple[StayRows, str, str] | None:
        """A column can also be found by the name of its variable."""
        wanted = {name.casefold() for name in names}
        listed_as = (
            (part, part.table.require(column), name)
            for part, variables in zip(self.parts, self._variables, strict=True)
            for name, column in variables.items()
            if name.casefold() in wanted
        )
        return super()._find(*names) or next(listed_as, None)

    def static_readings(self) -> list[Readings]:
        """Return the listed variables of every table. No other column becomes an input, since
        many of them are known only after the outcome."""
        found = []
        for part, variables in zip(self.parts, self._variables, strict=True):
            for name, column in variables.items():
                if self.description.uses(name):
                    cells = part.table.cells[part.table.require(column)].alias(name).to_frame()
                    own = Table(part.table.source, cells, part.table.lines, part.table.unit)
                    chosen = self.description.model_copy(update={"predictors": (name,)})
                    found += column_readings(own, [name], chosen, part.stay)
        return found

    def _chosen(self, table: Table, settings: StayTable, unit: str) -> Table:
        """Return the rows that pass a table's filters, and count the others as `unit`."""
        table, kept = table.without(self.description.missing_words), np.ones(len(table), bool)
        for column, passes in passing(table, settings):
            if not (kept & passes).any():
                held = listed(table.text(column).drop_nulls().unique().sort())
                raise InputError(
                    f"{table.source}: the filter on {column} leaves nothing. It holds {held}."
                )
            if lost := int((kept & ~passes).sum()):
                notice(f"{table.name}: the filter on {column} leaves out {lost:,} {unit}(s).")
                exclude(table.name, f"the filter on {column}", lost, unit)
            kept &= passes
        return table.take(kept)

    def _joined(self, table: Table, join: Join) -> StayRows:
        """Return the row of each stay that has one. No stay is repeated or lost."""
        own, column = self.keys(join, table.source), table.require(join.key)
        table = self._chosen(table, join, "row")
        every = key_text(table, column)
        if not (used := every.is_in(own.implode()).fill_null(False)).any():
            raise unmatched(table, every, own)
        why = "the join would repeat a stay. Choose one row with filter, or list it as measurements"
        table, keys = _one_row_each(table.take(used.to_numpy()), column, why, "row")
        rows = own.replace_strict(keys, range(len(keys)), default=None, return_dtype=pl.Int64)
        if absent := rows.null_count():
            notice(
                f"{table.name} has no row for {absent:,} of the {len(own):,} stays. They are kept, "
                "and its values are missing for them."
            )
        stay = rows.is_not_null().arg_true().to_numpy()
        return StayRows(table.take(rows.drop_nulls().to_numpy()), stay)


def unmatched(table: Table, keys: pl.Series, own: pl.Series) -> InputError:
    theirs, ours = (next(iter(each.drop_nulls()), "") for each in (keys, own))
    return InputError(
        f"{table.source} matches no stay: its {keys.name} is like {theirs!r}, and their {own.name} "
        f"like {ours!r}. Check key and on in site.toml, and write both alike, zeros included."
    )


def _one_row_each(table: Table, column: str, why: str, unit: str) -> tuple[Table, pl.Series]:
    """Return the rows that have a key, with it, and refuse a key that has two different rows."""
    keys = key_text(table, column)
    if empty := keys.null_count():
        notice(f"{table.name}: {empty:,} row(s) have no {column}, and are left out.")
        exclude(table.name, f"no {column}", empty, unit)
    kept = keys.is_not_null()
    if not kept.any():
        raise table.empty(column, 0)
    if keys.drop_nulls().is_duplicated().any():
        first = table.cells.select(pl.struct(pl.all()).is_first_distinct()).to_series()
        if copies := (kept & ~first).sum():
            notice(f"{table.name}: {copies:,} row(s) are exact copies, and count once.")
        kept &= first
    table, keys = table.take(kept.to_numpy()), keys.filter(kept)
    if len(again := (~keys.is_first_distinct()).arg_true()):
        raise InputError(
            f"{table.where(again[0])}: this {column} is repeated, as in {len(again):,} row(s) in "
            f"all, and {why}."
        )
    return table, keys
