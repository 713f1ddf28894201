"""Give a table's cells as text, numbers or categories, with errors that name the file and line."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed, suggestion
from secondsite.notices import notice
from secondsite.tables.names import in_one_case, normalised, rounded_ids
from secondsite.tables.numbers import (
    MISSING,
    ParsedNumbers,
    are_bands,
    decimal_marks,
    parse_numbers,
)

MAX_SKIPPED_SHARE = 0.01  # of a table's rows, at most this share may be skipped for one cause


@dataclass(frozen=True)
class Table:
    """Named columns, with the place of each row in its file."""

    source: str
    cells: pl.DataFrame
    lines: np.ndarray
    unit: str = "row"  # what `lines` counts
    locate: Callable[[int], str] | None = None  # for a table joined from many files
    other_marks: Counter[str] = field(default_factory=Counter)  # `decimal_marks` of other chunks
    categorical: frozenset[str] = frozenset()  # the columns that a frame or a file stores as such
    codes: Mapping[str, Mapping[str, float | str]] = field(default_factory=dict)  # by value label

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def name(self) -> str:
        """The source without its folder. Notices use this, because reports are shared."""
        return Path(self.source).name

    def where(self, row: int) -> str:
        """Return the file and the line of a row, for a message."""
        line = int(self.lines[row])
        return self.locate(line) if self.locate else f"{self.source}, {self.unit} {line}"

    def take(self, rows: np.ndarray) -> "Table":
        """Return these rows, which are given by index or by mask."""
        cells = self.cells.filter(rows) if rows.dtype == bool else self.cells[rows]
        return replace(self, cells=cells, lines=self.lines[rows])

    def without(self, words: Sequence[str]) -> "Table":
        """Empty the cells that hold one of these words, in any letter case."""
        text, lower = pl.col(pl.String), [word.lower() for word in words]
        other = ~text.str.to_lowercase().str.replace_all("\xa0", " ").is_in(lower)
        kept = pl.when(other).then(text).name.keep()
        return replace(self, cells=self.cells.with_columns(kept)) if words else self

    def without_labelled(self, codes: Sequence[float | str], columns: Sequence[str]) -> "Table":
        """Empty those cells of these columns that show the value label of one of these codes."""
        wanted = {str(code).removesuffix(".0").casefold() for code in codes}
        emptied = {}
        for column in self.codes.keys() & set(columns):
            labels = [
                label
                for label, code in self.codes[column].items()
                if str(code).removesuffix(".0").casefold() in wanted
            ]
            emptied[column] = self.cells[column].replace(labels, None)
        return replace(self, cells=self.cells.with_columns(**emptied)) if emptied else self

    def tolerate(self, rows: np.ndarray, what: str, error: Callable[[int], InputError]) -> None:
        """Give a notice of a few faulty rows, or raise the first one's `error` if there are many.

        `what` completes the notice's sentence, as in "have no id, and are skipped".
        """
        if not len(rows):
            return
        if len(rows) > MAX_SKIPPED_SHARE * len(self):
            many = (
                f" {len(rows):,} of the {len(self):,} rows are like this." if len(rows) > 1 else ""
            )
            raise InputError(f"{error(int(rows[0]))}{many}")
        places = f" ({self.unit} {listed(self.lines[rows])})" if self.locate is None else ""
        notice(f"{self.name}: {len(rows):,} row(s) {what}{places}.")

    @cached_property
    def _by_key(self) -> dict[str, str]:
        return {column.casefold(): column for column in self.cells.columns}

    def find(self, *names: str) -> str | None:
        """Return the first of these columns that the table has, in any letter case."""
        present = self._by_key
        wanted = (normalised(name).casefold() for name in names)
        return next((present[name] for name in wanted if name in present), None)

    def require(self, name: str, fix: str = "") -> str:
        """Return a column's name as the table spells it, or raise an error that ends in `fix`."""
        if (column := self.find(name)) is None:
            hint = suggestion(name, self.cells.columns)
            raise InputError(f"{self.source} has no column {name!r}. {hint} {fix}".rstrip())
        return column

    def text(self, column: str) -> pl.Series:
        """Return a column as text, null where it is empty. Ids such as 007 stay as they are."""
        cells = self.cells[column]
        if cells.dtype.is_float():  # a spreadsheet's or a frame's 7.0 was typed as 7
            return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
        if cells.dtype == pl.Duration:
            return cells.dt.to_string("iso")
        try:
            return cells.cast(pl.String)
        except pl.exceptions.PolarsError:
            raise InputError(
                f"{self.source}: {column} has the type {cells.dtype}. Store it as numbers or text."
            ) from None

    def categories(self, column: str) -> pl.Series:
        """Return a column as text, with null for each usual spelling of a missing value."""
        cells = self.text(column)
        spellings = cells.drop_nulls().unique()
        missing = spellings.filter(spellings.str.to_lowercase().is_in(MISSING)).to_list()
        return cells.replace(missing, None) if missing else cells

    def ids(self, column: str) -> pl.Series:
        """Return a column of ids as `categories` does, and refuse ids that have been rounded."""
        cells, text = self.cells[column], self.categories(column)
        if cells.dtype == pl.Float32:
            rounded = cells.fill_nan(None).abs() >= 2**24
        else:
            rounded = text.is_in(rounded_ids(text.drop_nulls().unique()).implode())
            rounded |= cells.fill_nan(None).abs() >= 2**53 if cells.dtype.is_float() else False
        if rounded.any():
            row = rounded.arg_true()[0]
            raise InputError(
                f"{self.where(row)}: {column} is {text[row][:40]}. The ids were rounded, as a "
                "spreadsheet does to long numbers, so different ones may have become the same. "
                "Export them again as text."
            )
        return text

    def filled(self, cells: pl.Series) -> pl.Series:
        """Return one of the table's columns unchanged, and refuse it if a cell is empty."""
        if cells.has_nulls():
            raise self.empty(cells.name, cells.is_null().arg_true()[0])
        return cells

    def parsed(self, column: str, *, measured: bool = False) -> ParsedNumbers:
        """Read a column as numbers, and note the rows that are not. Ambiguity is an error."""
        cells, nowhere = self.cells[column], np.empty(0, np.int64)
        if cells.dtype == pl.Duration and measured:
            cells = cells.dt.total_microseconds() / 3.6e9  # hours
        if cells.dtype.is_numeric() or cells.dtype == pl.Boolean:
            found = ParsedNumbers(cells.cast(pl.Float64).to_numpy(writable=True), nowhere, nowhere)
        else:
            found = parse_numbers(self.text(column), lambda: self.decimal_marks, measured)
        if len(found.unsure):
            value = cells[int(found.unsure[0])]
            raise InputError(
                f"{self.where(found.unsure[0])}: {column} is {value!r}, where the "
                f"{'comma' if ',' in value else 'point'} may mark decimals or thousands. "
                "Export numbers with a decimal point and no grouping."
            )
        if len(huge := np.flatnonzero(np.abs(found.values) > np.finfo(np.float32).max)):
            found.values[huge] = np.nan
            wrong, odd = (np.union1d(rows, huge) for rows in (found.wrong, found.odd))
            found = replace(found, wrong=wrong, odd=odd)
        return found

    def numbers(self, column: str) -> np.ndarray:
        """Return a column as float64, NaN where missing. Text and infinities are errors."""
        found = self.parsed(column)
        if len(found.wrong):
            raise self.not_a_number(column, found.wrong[0])
        return found.values

    def groups(self, column: str) -> pl.Series:
        """Return a column as numbers if it holds nothing else, and otherwise as categories."""
        found, words = self.parsed(column, measured=True), self.categories(column)
        if len(found.wrong) or found.words or words.str.contains(r"^0\d").any():
            return in_one_case(words)
        if len(bounded := found.odd[~np.isnan(found.values[found.odd])]):
            cells = pl.DataFrame({"text": words.gather(bounded), "value": found.values[bounded]})
            plain = np.unique(np.delete(found.values, bounded))
            bounds = dict(cells.unique().iter_rows())
            if are_bands(plain[~np.isnan(plain)].tolist(), bounds, len(bounded)):
                return words
        return pl.Series(column, found.values, nan_to_null=True)

    @cached_property
    def decimal_marks(self) -> Counter[str]:
        """How many cells show that the comma marks decimals, and how many that the point does."""
        return sum(map(decimal_marks, self.cells.select(pl.col(pl.String))), self.other_marks)

    def empty(self, column: str, row: int) -> InputError:
        return InputError(f"{self.where(row)}: {column} is empty. Fill it in or remove the row.")

    def not_a_number(self, column: str, row: int) -> InputError:
        value = self.take(np.array([row])).text(column)[0][:40]
        huge = pl.Series([value]).cast(pl.Float64, strict=False).count()
        return InputError(
            f"{self.where(row)}: {column} is {value!r}, which is "
            f"{'infinite or too large' if huge else 'not a number'}. Correct or empty the cell."
        )
