"""Find and open the tables that a description names, and choose their rows."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed, suggestion
from secondsite.notices import notice
from secondsite.progress import progress
from secondsite.sites.records.large.deferred_errors import NothingLeft
from secondsite.sites.records.linked.settings import Measurements, StayTable
from secondsite.sites.selection import matches
from secondsite.tables.chunks import cell_count, chunks
from secondsite.tables.names import normalised
from secondsite.tables.reading import TABLE_SUFFIXES, table_of
from secondsite.tables.sieve import Wanted
from secondsite.tables.table import Table

WHOLE_CELLS = 1_000_000  # a larger table of measurements is read in chunks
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
            for path in (*top, *(own for path in top if path.is_dir() for own in _entries(path)))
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

    def source(self, file: Any, *, optional: bool = False, lost: str = "") -> Any:
        """Return a table's path or its data frame. For an optional one that is absent, return None
        and give a notice, which ends in `lost`."""
        if not isinstance(file, str | PathLike):
            return file
        if path := self.find(file):
            return path
        if not optional:
            hint = suggestion(table_name(Path(file)), map(table_name, self.files))
            raise InputError(f"{self.path} has no table {file}. {hint}")
        notice(f"{self.path.resolve().name} has no table {Path(file).name}{lost}.")
        return None

    def whole(self, source: Any, name: str) -> Table:
        return table_of(source, name, lenient=True, encoding=self.encoding)

    def in_chunks(self, source: Any, name: str, wanted: Wanted) -> Iterator[Table]:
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


def passing(table: Table, settings: StayTable | Measurements) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the column of each of a table's row filters, and the mask of the rows that pass it."""
    for keeps, conditions in ((True, settings.filter), (False, settings.exclude)):
        for name, condition in conditions.items():
            column = table.require(name)
            try:
                met = matches(table.groups(column), condition, table.source)
            except NothingLeft:
                met = np.zeros(len(table), bool)
            yield column, met == keeps


def key_text(table: Table, column: str) -> pl.Series:
    """Return a column of keys in the form in which the tables are matched.

    A program that took them for numbers may have written 100000 as 100000.0 or as 1e+05.
    """
    keys = table.text(column)
    first = keys.is_first_distinct() & keys.is_not_null()
    spellings, usable = keys.filter(first), table.take(first.to_numpy()).ids(column)
    odd = usable.str.contains(r"^\d+\.0+$|^\d(\.\d+)?e\+\d\d$").fill_null(True)
    whole = [own and f"{Decimal(own):.0f}" for own in usable.filter(odd)]
    return keys.replace(spellings.filter(odd), pl.Series(whole, dtype=pl.String)) if whole else keys
