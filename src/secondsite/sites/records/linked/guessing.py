"""Guess what the tables of an unknown folder are, from their columns and their first rows."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import polars as pl

from secondsite.errors import InputError
from secondsite.sites.records.linked.tables import Folder, table_name
from secondsite.tables.chunks import cell_count, chunks
from secondsite.tables.table import Table
from secondsite.tables.times import looks_dated

SAMPLE_CELLS = 15_000_000  # of one table
MOST_TABLES = 100

# Patterns for a column's name, in lower case and without spaces or underscores.
KEY = r"(id|nr|no|key|number|nummer|mrn|csn)$"
KEY += r"|^(stay|patient|subject|admission|encounter|case|fall|visit)$"
ROW_ID = r"^row(id|nr|no|number)$"
STAY, ADMISSION = r"stay|icu", r"adm|enc|visit|case|episode|fall|csn"
PATIENT = r"^(unique|pseudo)?(pat|patient|subject|person|p)(id|nr|no|key|number)?$|mrn"
TIME = r"time$|date|offset|^(hours?|minutes?|days?|when|zeit)|(taken|recorded|measured|charted)"
LATE_TIME = r"store|entry|entered|revised|updated"
START, END = r"^in|admit|admission|start|begin|aufnahme", r"^out|disch|end|stop|entlass"
ITEM = r"item|code|variable|param|test|analyte|label|name|concept"
VALUE = r"valuenum|^value|value$|result$|wert|rate$|amount"
UNIT, NAME = r"uom$|^units?$|unitname|einheit", r"label|name|descr|title|meaning|variable|text"
OUTCOME = r"death|died|dead|expire|mortal|outcome|dischargestatus|^label$"


@dataclass
class Sample:
    """The first rows of one of the folder's tables."""

    name: str  # as site.toml can give it
    table: Table
    whole: bool
    _unique: dict[str, bool] = field(default_factory=dict)

    def named(self, pattern: str, among: Iterable[str] | None = None) -> list[str]:
        """Return the columns whose names fit, those that fit an earlier alternative first."""
        columns = list(self.table.cells.columns if among is None else among)
        alternatives = re.split(r"\|(?![^()]*\))", pattern)
        fitting = (c for own in alternatives for c in columns if re.search(own, plain(c)))
        return list(dict.fromkeys(fitting))

    def is_unique(self, column: str) -> bool:
        if column not in self._unique:
            cells = self.table.cells[column].drop_nulls()
            self._unique[column] = len(cells) > 0 and cells.n_unique() == len(cells)
        return self._unique[column]

    def numeric_share(self, column: str) -> float:
        """Return the share of a column's filled cells that are numbers."""
        text = self.table.text(column).drop_nulls()
        text = text.gather_every(1 + len(text) // 5000).str.replace(",", ".", literal=True)
        return text.cast(pl.Float64, strict=False).count() / max(len(text), 1)

    def is_dated(self, column: str) -> bool:
        cells = self.table.cells[column]
        return cells.dtype in (pl.Date, pl.Datetime) or (
            cells.dtype == pl.String and looks_dated(cells)
        )

    @cached_property
    def keys(self) -> list[str]:
        return [column for column in self.named(KEY) if not re.search(ROW_ID, plain(column))]

    @cached_property
    def times(self) -> list[str]:
        """The columns of dates, and then those of numbers that are named like times. The times at
        which rows were entered come last."""
        dated = [column for column in self.table.cells.columns if self.is_dated(column)]
        counted = [c for c in self.named(TIME) if c not in dated and self.numeric_share(c) > 0.9]
        return sorted(dated + counted, key=lambda column: bool(re.search(LATE_TIME, plain(column))))

    def values(self, column: str) -> pl.Series:
        return self.table.text(column).drop_nulls().unique()


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def samples_of(folder: Folder) -> list[Sample]:
    """Read the start of each table. A file that is no table, such as a licence, is skipped."""
    names, found = [table_name(path) for path in folder.files], []
    for path, name in list(zip(folder.files, names, strict=True))[:MOST_TABLES]:
        name = name if names.count(name) == 1 else path.relative_to(folder.path).as_posix()
        with suppress(InputError):
            found.append(Sample(name, *_start_of(folder, path)))
    return found


def _start_of(folder: Folder, path: Path) -> tuple[Table, bool]:
    if cell_count(path) <= SAMPLE_CELLS:
        return folder.whole(path, path.name), True
    return next(chunks(path, folder.encoding)), False


def matching(sample: Sample, others: Iterable[Sample]) -> list[tuple[str, Sample, str]]:
    """Return each key of a table that matches a key of another, with that table and its key.

    Keys match by name or, if no name does, where nearly all the values of one are the other's.
    """
    pairs = [(own, other, key) for other in others for key in other.keys for own in sample.keys]
    alike = [pair for pair in pairs if plain(pair[0]) == plain(pair[2])]
    return alike or [
        (own, other, key)
        for own, other, key in pairs
        if len(values := sample.values(own)) > 1
        and values.is_in(other.values(key).implode()).sum() >= 0.9 * len(values)
    ]


def stay_table(samples: list[Sample]) -> tuple[Sample, str] | None:
    """Return the table with a row for each stay, and its id.

    Another table must refer to that id, unless it is named like a stay's and its table has times.
    """

    def rank(pair: tuple[Sample, str]) -> tuple[bool, bool, bool, int]:
        sample, key = pair
        kinds = (bool(re.search(own, plain(key))) for own in (STAY, ADMISSION))
        return next(kinds), next(kinds), bool(sample.times), len(sample.table.cells[key])

    candidates = [
        (sample, key)
        for sample in samples
        for key in sample.keys
        if sample.is_unique(key)
        and not sample.named(ITEM, [key])
        and any(
            theirs == key
            for other in samples
            if other is not sample and other.times
            for _, _, theirs in matching(other, [sample])
        )
    ]
    candidates += [
        (sample, key)
        for sample in samples
        for key in sample.named(f"{STAY}|{ADMISSION}", sample.keys)
        if sample.times and sample.is_unique(key)
    ]
    return max(candidates, key=rank, default=None)


def dictionary_for(
    sample: Sample, item: str, others: list[Sample]
) -> tuple[Sample, str, str] | None:
    """Return the table that explains most of an item column's codes, with its codes and names."""
    codes, found = sample.values(item), []
    for other in (other for other in others if not other.times):
        for column in filter(other.is_unique, other.named(f"{ITEM}|{KEY}")):
            names = [c for c in other.named(NAME) if c != column and other.numeric_share(c) < 0.5]
            covered = codes.is_in(other.values(column).implode()).sum()
            if names and 2 * covered > len(codes):
                found.append(((plain(column) == plain(item), covered), (other, column, names[0])))
    return max(found, key=lambda pair: pair[0])[1] if found else None
