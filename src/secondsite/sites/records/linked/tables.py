"""Find and open the tables that a description names, and join those that describe each stay."""

import os
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed, suggestion
from secondsite.notices import exclude, notice
from secondsite.progress import progress
from secondsite.sites.records.description import Description
from secondsite.sites.records.dictionary import Entry
from secondsite.sites.records.layouts.readings import column_entries, column_readings
from secondsite.sites.records.layouts.role_columns import AGE, RoleColumns
from secondsite.sites.records.layouts.roles import require_role
from secondsite.sites.records.layouts.stay_rows import StayRows
from secondsite.sites.records.linked.settings import (
    File,
    Join,
    Measurements,
    StaticTable,
    StayTable,
)
from secondsite.sites.records.raw import Readings
from secondsite.sites.selection import NothingLeft, matches
from secondsite.sites.settings import Bounds
from secondsite.tables.chunks import cell_count, chunks
from secondsite.tables.durations import UNITS
from secondsite.tables.labels import canonical
from secondsite.tables.names import normalised
from secondsite.tables.reading import (
    TABLE_SUFFIXES,
    InSheet,
    require_sheet_applies,
    table_of,
)
from secondsite.tables.sieve import Wanted
from secondsite.tables.table import Table
from secondsite.tables.times import TimeReader, Times

WHOLE_CELLS = 1_000_000  # a larger table of measurements is read in chunks
NAMED, NOT_LISTED = "site.toml names it", "site.toml does not list it under variables"
MOST_ENTRIES = 2000  # of a folder, which are looked at for tables


def table_name(path: Path) -> str:
    """Return a table's name in lower case, without its folder and its suffixes."""
    name = normalised(path.name).casefold().removesuffix(".gz")
    return name.rpartition(".")[0] if name.endswith(TABLE_SUFFIXES) else name


@dataclass(frozen=True)
class Folder:
    """A site's folder, whose tables may lie in it or one level down."""

    path: Path
    encoding: str | None = None

    @cached_property
    def files(self) -> list[Path]:
        """The tables. Of a gzipped one and its unpacked copy, only the copy is listed."""
        top = _entries(self.path)
        found = {
            path
            for path in (
                *top,
                *(entry for path in top if path.is_dir() for entry in _entries(path)),
            )
            if path.name.lower().endswith(TABLE_SUFFIXES) and path.is_file()
        }
        return sorted(p for p in found if p.suffix != ".gz" or p.with_suffix("") not in found)

    def find(self, file: str | PathLike[str]) -> Path | None:
        """Return the file with this path or else with this name, in any case and any format."""
        if (exact := self.path / file).is_file():
            return exact
        named = [path for path in self.files if table_name(path) == table_name(Path(file))]
        if len(named) > 1:
            names = listed(path.relative_to(self.path).as_posix() for path in named)
            raise InputError(f"{self.path} holds both {names}. Name the one to use in site.toml.")
        return next(iter(named), None)

    def source(self, table: File, *, optional: bool = False) -> Any:
        """Return a table's path or its data frame, or None for an optional one that is absent."""
        if not isinstance(file := table.file, str | PathLike):
            require_sheet_applies(file, table.sheet)
            return file
        if path := self.find(file):
            return InSheet(path, table.sheet) if table.sheet else path
        if not optional:
            hint = suggestion(table_name(Path(file)), map(table_name, self.files))
            raise InputError(f"{self.path} has no table {file}. {hint}")
        return None

    def whole(self, source: Any, name: str) -> Table:
        return table_of(source, name, lenient=True, encoding=self.encoding)

    def in_chunks(self, source: Any, name: str, wanted: Wanted) -> Generator[Table, None, None]:
        """Yield a table in one piece or, if it is large, in several."""
        if not isinstance(source, Path) or (cells := cell_count(source)) <= WHOLE_CELLS:
            yield self.whole(source, name)
            return
        with progress(f"Reading {source.name}", cells) as advance:
            width = line = 0
            for table in chunks(source, self.encoding, wanted):
                yield table
                width = width or table.cells.width
                advance((int(table.lines[-1]) - line) * width)
                line = int(table.lines[-1])


def _entries(folder: Path) -> list[Path]:
    try:
        with os.scandir(folder) as entries:
            names = [entry.name for entry in islice(entries, MOST_ENTRIES)]
    except OSError:
        return []
    return [folder / name for name in names if not name.startswith((".", "__MACOSX"))]


def has_column(
    table: StaticTable | Measurements, source: str, find: Callable[[str], object], name: str
) -> bool:
    """Return False, with a notice, for an optional column that `find` does not find."""
    if find(name) or name.casefold() not in map(str.casefold, table.optional_columns):
        return True
    notice(f"{source} has no column {name}, so the setting that names it is not applied.")
    return False


class RowFilters:
    """A table's `filter` and `exclude`, which may be applied to one chunk after another."""

    def __init__(self, settings: StaticTable | Measurements) -> None:
        self._settings = settings
        self._unmet: dict[tuple[bool, str], list[str]] = {}  # the listed values that no row has

    def passing(self, table: Table) -> Iterator[tuple[str, np.ndarray]]:
        """Yield the column of each filter, and the mask of the rows that pass it."""
        settings = self._settings
        for keeps, conditions in ((True, settings.filter), (False, settings.exclude)):
            for name, condition in conditions.items():
                if not has_column(settings, table.name, table.find, name):
                    continue
                cells = table.groups(column := table.require(name))
                try:
                    met = matches(cells, condition, table.source)
                except NothingLeft:
                    met = np.zeros(len(table), bool)
                if not (isinstance(condition, Bounds) or settings.is_shipped):
                    found = {canonical(str(value)) for value in cells.filter(met).unique()}
                    unmet = self._unmet.get((keeps, column), condition)
                    self._unmet[keeps, column] = [v for v in unmet if canonical(v) not in found]
                yield column, met == keeps

    def note_unmet(self, source: str) -> None:
        """Give a notice of the listed values that no row had, since they may be misspelled."""
        unmet = [f"{column} = {v}" for (_, column), values in self._unmet.items() for v in values]
        if unmet:
            notice(f"{source}: filter or exclude lists what no row has: {listed(unmet)}.")


def key_text(table: Table, column: str) -> pl.Series:
    """Return a column of keys in the form in which the tables are matched.

    A program that took them for numbers may have written 100000 as 100000.0 or as 1e+05.
    """
    keys = table.text(column)
    first = keys.is_first_distinct() & keys.is_not_null()
    spellings, usable = keys.filter(first), table.take(first.to_numpy()).ids(column)
    odd = usable.str.contains(r"^\d+\.0+$|^\d(\.\d+)?e\+\d\d$").fill_null(True)
    whole = [key and f"{Decimal(key):.0f}" for key in usable.filter(odd)]
    return keys.replace(spellings.filter(odd), pl.Series(whole, dtype=pl.String)) if whole else keys


class StayTables(RoleColumns):
    """The S stays, sorted by id, with all that their tables say of each."""

    def __init__(self, folder: Folder, stays: StayTable, description: Description) -> None:
        self.description = description
        self.clock = TimeReader(
            UNITS[description.time_unit], description.day_first, description.zone
        )
        whole = folder.whole(folder.source(stays), "stays")
        table, column = self._chosen(whole, stays, "stay"), require_role(whole, description, "id")
        self._id, self._filtered = column, len(table) < len(whole)
        table, keys = _one_row_each(table, column, "stays need ids of their own", "stay")
        self.roles[table.source, column] = "id"
        order = keys.arg_sort().to_numpy()
        self.ids = keys.gather(order)
        self.main = StayRows(table.take(order), np.arange(len(order), dtype=np.uint32))
        self.parts, self._settings = [self.main], list[StaticTable]([stays])
        self.absent: list[Join | Measurements] = []  # the optional tables that the folder lacks
        for join in description.joins:
            if (source := folder.source(join, optional=join.optional)) is None:
                self.absent.append(join)
            else:
                self.parts.append(self._joined(folder.whole(source, f"joined by {join.key}"), join))
                self._settings.append(join)
        if stays.youngest:
            self._leave_out_younger(stays.youngest)

    def _leave_out_younger(self, youngest: float) -> None:
        """Leave out the stays that begin before this age. One with no age is kept."""
        age, table = self.attribute(AGE), self.main.table
        if not age.dtype.is_numeric():
            raise InputError(f"{table.source}: youngest needs ages, but {age.name} holds text.")
        if (young := (age < youngest).fill_null(False).to_numpy()).all():
            raise InputError(f"{table.source}: every age is under youngest = {youngest:g}.")
        if count := int(young.sum()):
            notice(f"{table.name}: {count:,} stay(s) under the age of {youngest:g} are left out.")
            exclude(table.name, f"an age under {youngest:g}", count, "stay")
            number = (np.cumsum(~young) - 1).astype(np.uint32)
            kept = (part.take(~young[part.stay]) for part in self.parts)
            self.parts = [StayRows(part.table, number[part.stay]) for part in kept]
            self.ids, self.main, self._filtered = self.ids.filter(~young), self.parts[0], True

    def early_ends(self, stays: StayTable) -> Iterator[tuple[str, Times]]:
        """Yield each column that `until` names, with its (S,) times."""
        for name in stays.until:
            if has_column(stays, f"{self.main.table.name}, with its joins,", self._find, name):
                yield name, self._stay_time(*self._used("until", self._require(name))).as_dates()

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

    def has(self, column: str) -> bool:
        return bool(self._find(column))

    def may_share(self, table: Measurements) -> bool:
        """Return whether stays that the filters left out may have the same key as those kept."""
        return self._filtered and (table.on or table.key).casefold() != self._id.casefold()

    def _find(self, *names: str) -> tuple[StayRows, str, str] | None:
        """A column can also be found by the name of its variable."""
        wanted = {name.casefold() for name in names}
        listed_as = (
            (part, part.table.require(column), name)
            for part, settings in zip(self.parts, self._settings, strict=True)
            for name, column in settings.variables.items()
            if name.casefold() in wanted
        )
        return super()._find(*names) or next(listed_as, None)

    def static_readings(self) -> list[Readings]:
        """Return the listed variables of every table. No other column becomes an input, since
        many of them are known only after the outcome."""
        found = []
        for part, settings in zip(self.parts, self._settings, strict=True):
            for name, column in settings.variables.items():
                if self.description.uses(name):
                    cells = part.table.cells[part.table.require(column)].alias(name).to_frame()
                    alone = Table(part.table.source, cells, part.table.lines, part.table.unit)
                    chosen = self.description.model_copy(update={"predictors": (name,)})
                    found += column_readings(alone, [name], chosen, part.stay)
        return found

    def entries(self) -> list[Entry]:
        """Return an entry for each column of the stays' tables, once all have been read."""
        tables, roles, gives = [part.table for part in self.parts], dict(self.roles), {}
        for table, settings in zip(tables, self._settings, strict=True):
            keys = [settings.key] if isinstance(settings, Join) else []
            others = {"key": keys, "filter": [*settings.filter, *settings.exclude]}
            for role, names in others.items():
                for column in filter(None, map(table.find, names)):
                    roles.setdefault((table.source, column), role)
            for name, listed_column in settings.variables.items():
                if self.description.uses(name):
                    gives[table.name, table.require(listed_column)] = name
        return [
            giving(entry.column, entry.table, gives[entry.table, entry.column])
            if (entry.table, entry.column) in gives and not entry.has_role
            else replace(entry, reason=NAMED)
            if entry.type in ("key", "filter", "until")
            else entry
            for entry in column_entries(tables, roles, {}, NOT_LISTED, self.description)
        ]

    def _chosen(self, table: Table, settings: StaticTable, unit: str) -> Table:
        """Return the rows that pass a table's filters, and count the others as `unit`."""
        table, kept = table.without(self.description.missing_words), np.ones(len(table), bool)
        filters = RowFilters(settings)
        for column, passes in filters.passing(table):
            if not (kept & passes).any():
                held = listed(table.text(column).drop_nulls().unique().sort())
                raise InputError(
                    f"{table.source}: the filter on {column} leaves nothing. It holds {held}."
                )
            exclude(table.name, f"the filter on {column}", lost := (kept & ~passes).sum(), unit)
            if lost and unit == "stay":
                notice(f"{table.name}: the filter on {column} leaves out {lost:,} stay(s).")
            kept &= passes
        filters.note_unmet(table.name)
        return table.take(kept)

    def _joined(self, table: Table, join: Join) -> StayRows:
        """Return the row of each stay that has one. No stay is repeated or lost."""
        stay_keys, column = self.keys(join, table.source), table.require(join.key)
        table = self._chosen(table, join, "row")
        every = key_text(table, column)
        if not (used := every.is_in(stay_keys.implode()).fill_null(False)).any():
            raise unmatched(table, every, stay_keys)
        why = "the join would repeat a stay. Choose one row with filter, or list it as measurements"
        table, keys = _one_row_each(table.take(used.to_numpy()), column, why, "row")
        rows = stay_keys.replace_strict(keys, range(len(keys)), default=None, return_dtype=pl.Int64)
        if absent := rows.null_count():
            notice(
                f"{table.name} has no row for {absent:,} of the {len(stay_keys):,} stays. They are "
                "kept, and its values are missing for them."
            )
        stay = rows.is_not_null().arg_true().to_numpy()
        return StayRows(table.take(rows.drop_nulls().to_numpy()), stay)


def giving(column: str, table: str, variable: str) -> Entry:
    """Return the entry of a column that is listed for a variable, which has an entry too."""
    return Entry(column, table, "value", f"it gives {variable}")


def unmatched(table: Table, keys: pl.Series, stay_keys: pl.Series) -> InputError:
    theirs, ours = (next(iter(each.drop_nulls()), "") for each in (keys, stay_keys))
    return InputError(
        f"{table.source} matches no stay: its {keys.name} is like {theirs!r}, and their "
        f"{stay_keys.name} like {ours!r}. Check key and on in site.toml, and write both alike, "
        "zeros included."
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
            exclude(table.name, "an exact copy of another row", int(copies), "row")
        kept &= first
    table, keys = table.take(kept.to_numpy()), keys.filter(kept)
    if len(again := (~keys.is_first_distinct()).arg_true()):
        raise InputError(
            f"{table.where(again[0])}: this {column} is repeated, as in {len(again):,} row(s) in "
            f"all, and {why}."
        )
    return table, keys
