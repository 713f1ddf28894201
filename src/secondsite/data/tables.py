"""The one table reader: text, Excel, Parquet or a data frame in, checked columns out."""

import contextlib
import io
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import fastexcel
import numpy as np
import polars as pl

from secondsite.data.delimited import SAMPLE_ROWS, header_index, parse_delimited
from secondsite.data.files import members, read_bytes
from secondsite.errors import InputError, suggestion
from secondsite.notices import notice

MISSING = ("", "na", "n/a", "nan", "null", "none", "#n/a", "<na>", "\\n", ".", "-", "--", "?")
_INDEX_NAME = r"Unnamed: \d+|__index_level_\d+__|\.\.\.\d+"  # pandas, Arrow and readr
_GUARDED = r"^'('*[=+\-@\t\r])"
_POINT_THOUSANDS = r"^[+-]?[1-9]\d{0,2}\.\d{3}$"
_COMMA_DECIMAL = r"^[+-]?\d*,\d+([eE][+-]?\d+)?$"
_COMMA_THOUSANDS = r"^[+-]?[1-9]\d{0,2},\d{3}$"


@dataclass(frozen=True)
class Table:
    """Named columns, with the place of each row in its file for messages."""

    source: str
    cells: pl.DataFrame
    lines: np.ndarray
    separator: str = ""

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def name(self) -> str:
        """The source without its folder, for notices, which are shared."""
        return Path(self.source).name

    def where(self, row: int) -> str:
        return f"{self.source}, {'line' if self.separator else 'row'} {self.lines[row]}"

    def find(self, name: str) -> str | None:
        """The column of this name, in any letter case."""
        return next((c for c in self.cells.columns if c.casefold() == name.casefold()), None)

    def require(self, name: str, fix: str = "") -> str:
        if (column := self.find(name)) is None:
            hint = suggestion(name, self.cells.columns)
            raise InputError(f"{self.source} has no column {name!r}. {hint} {fix}".rstrip())
        return column

    def text(self, column: str) -> pl.Series:
        """A column as text, null where empty. Ids such as 007 and NA stay as they are."""
        cells = self.cells[column]
        if cells.dtype.is_float():  # a spreadsheet's or a frame's 7.0 was typed as 7
            return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
        try:
            return cells.cast(pl.String)
        except pl.exceptions.PolarsError:
            raise InputError(
                f"{self.source}: {column} has the type {cells.dtype}. Store it as numbers or text."
            ) from None

    def filled_text(self, column: str) -> pl.Series:
        """A column as text, which no row may lack."""
        cells = self.text(column)
        if cells.has_nulls():
            row = cells.is_null().arg_true()[0]
            raise InputError(f"{self.where(row)}: {column} is empty. Fill it in or remove the row.")
        return cells

    def identifiers(self, column: str) -> pl.Series:
        """Like `filled_text`, but R's NA and its kind do not pass for one patient."""
        return replace(self, cells=self.categories(column).to_frame()).filled_text(column)

    def categories(self, column: str) -> pl.Series:
        """A column as text, null for each usual spelling of a missing value but "none" and "-"."""
        cells = self.text(column)
        spellings = [word for word in MISSING if word not in ("none", "-")]
        return cells.set(cells.str.to_lowercase().is_in(spellings).fill_null(False), None)

    def numbers(self, column: str) -> np.ndarray:
        """A column as float64, NaN where missing. Text and infinities are errors."""
        cells = self.cells[column]
        if not (cells.dtype.is_numeric() or cells.dtype == pl.Boolean):
            cells = self._parse_numbers(column)
        numbers = cells.cast(pl.Float64).to_numpy()
        too_large = np.flatnonzero(np.abs(numbers) > np.finfo(np.float32).max)
        if len(too_large):
            raise self._not_a_number(column, too_large[0], "infinite or too large")
        return numbers

    def groups(self, column: str) -> pl.Series:
        """A column as numbers if it holds nothing else, and otherwise as categories."""
        with contextlib.suppress(InputError):
            if not self.categories(column).str.contains(r"^(0\d|[tTfF])").any():
                return pl.Series(column, self.numbers(column), nan_to_null=True)
        return self.categories(column)

    def times(self, column: str) -> pl.Series:
        """A column of numbers, or of ISO dates and times, which no row may lack."""
        cells = self.cells[column]
        if cells.dtype == pl.String and cells.str.contains(r"^\d{4}-\d\d-\d\d").any():
            with contextlib.suppress(pl.exceptions.PolarsError):
                cells = cells.str.to_datetime(time_zone="UTC", strict=False)
        if cells.dtype not in (pl.Datetime, pl.Date):
            cells = pl.Series(column, self.numbers(column), nan_to_null=True)
        if cells.has_nulls():
            raise InputError(
                f"{self.where(cells.is_null().arg_true()[0])}: {column} is missing or not a time. "
                "Give hours as numbers, or dates like 2024-01-31 14:00."
            )
        return cells if cells.dtype.is_float() else cells.dt.epoch("ms").cast(pl.Datetime("ms"))

    def _parse_numbers(self, column: str) -> pl.Series:
        text = self.text(column)
        numbers = text.cast(pl.Float64, strict=False)
        if self._has_decimal_commas and len(
            grouped := text.str.contains(_POINT_THOUSANDS).arg_true()
        ):
            raise self._ambiguous(column, grouped[0], "point")
        if numbers.null_count() == text.null_count():
            return numbers
        text = text.str.to_lowercase().str.replace("−", "-", literal=True)
        text = text.set(text.is_in(MISSING).fill_null(False), None)
        text = text.replace({"true": "1", "false": "0"})
        with_comma = text.str.contains(_COMMA_DECIMAL).fill_null(False)
        if with_comma.any() and not text.str.contains(".", literal=True).any():
            if not self._has_decimal_commas:
                raise self._ambiguous(column, with_comma.arg_true()[0], "comma")
            text = text.str.replace(",", ".", literal=True)
        numbers = text.cast(pl.Float64, strict=False)
        wrong = (numbers.is_null() & text.is_not_null()).arg_true()
        if len(wrong):
            raise self._not_a_number(column, wrong[0], "not a number")
        return numbers

    @cached_property
    def _has_decimal_commas(self) -> bool:
        """Whether some number has a comma that cannot be marking thousands."""
        text = pl.col(pl.String)
        certain = text.str.contains(_COMMA_DECIMAL) & ~text.str.contains(_COMMA_THOUSANDS)
        return any(self.cells.select(certain.any()).row(0))

    def _ambiguous(self, column: str, row: int, mark: str) -> InputError:
        return InputError(
            f"{self.where(row)}: {column} is {self.cells[column][row]!r}, where the {mark} may "
            "mark decimals or thousands. Export numbers with a decimal point and no grouping."
        )

    def _not_a_number(self, column: str, row: int, fault: str) -> InputError:
        value = self.text(column)[int(row)][:40]
        return InputError(
            f"{self.where(row)}: {column} is {value!r}, which is {fault}. "
            "Correct or empty the cell; if the column is text, code it as numbers or remove it."
        )


def read_table(path: Path) -> Table:
    """Read a file by what it holds, whatever its suffix."""
    content = read_bytes(path)
    if content.startswith(b"PAR1"):
        return _parquet(path, content)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _excel(path, content)
    return parse_table(str(path), content)


def frame_table(frame: Any, source: str) -> Table:
    """Take a polars or pandas frame. A pandas index that has names counts as columns."""
    if isinstance(frame, pl.DataFrame):
        return _tidy(source, frame.columns, frame, 0)
    if not hasattr(frame, "iloc") or frame.ndim != 2:
        raise InputError(f"{source} is a {type(frame).__name__}. Give a path, or a data frame.")
    if all(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    columns = [_from_pandas(frame.iloc[:, at]).alias(str(at)) for at in range(frame.shape[1])]
    return _tidy(source, [str(name) for name in frame.columns], pl.DataFrame(columns), 0)


def _from_pandas(column: Any) -> pl.Series:
    """Without pyarrow, which polars' own conversion needs."""
    if column.dtype.kind == "M":
        return pl.Series(column.to_numpy("datetime64[us]"))
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub":
        return pl.Series(column.to_numpy(), nan_to_null=True)
    cells = zip(column.tolist(), column.isna().tolist(), strict=True)
    return pl.Series([None if missing else str(cell) for cell, missing in cells], dtype=pl.String)


def parse_table(source: str, content: bytes) -> Table:
    """Read delimited text that is already in memory."""
    table = _tidy(source, *parse_delimited(source, content))
    if b"'" in content:  # take off the apostrophe that keeps text from running as a formula
        cells = table.cells.select(pl.all().str.replace(_GUARDED, "$1"))
        table = replace(table, cells=cells.rename(lambda name: re.sub(_GUARDED, r"\1", name)))
    last = table.cells.get_columns()[-1]
    if content.endswith(table.separator.encode()) and last[-1] is None and last.null_count() == 1:
        raise InputError(
            f"{table.where(-1)} is cut short before its {last.name}. Export the file again or, "
            "if that value is missing, end the line."
        )
    return table


def _parquet(path: Path, content: bytes) -> Table:
    try:
        cells = pl.read_parquet(io.BytesIO(content))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        raise InputError(f"{path} is a damaged Parquet file. Export it again.") from None
    return _tidy(str(path), cells.columns, cells, 1)


def _excel(path: Path, content: bytes) -> Table:
    if content.startswith(b"PK"):
        with members(path, suffix="") as parts:  # a workbook is a zip, under the same limits
            for sheet in (part for part in parts if part.name.startswith("xl/worksheets/")):
                _require_no_error_cell(path, sheet.read())
    try:
        book = fastexcel.read_excel(content)
        sheets = [book.load_sheet(name, header_row=None, skip_rows=0, n_rows=SAMPLE_ROWS,
                                  dtypes="string") for name in book.sheet_names]  # fmt: skip
        filled = [sheet for sheet in sheets if sheet.width and sheet.visible == "visible"]
        if len(filled) != 1:
            raise InputError(
                f"{path} has {len(filled)} sheets with data. Save the table as the only one."
            )
        sample = [[cell or "" for cell in row] for row in filled[0].to_polars().rows()]
        top = header_index(sample)
        cells = book.load_sheet(
            filled[0].name, header_row=None, skip_rows=top + 1, schema_sample_rows=None
        ).to_polars()
    except fastexcel.FastExcelError:
        raise InputError(f"{path} is not a readable Excel workbook. Save it again.") from None
    return _tidy(str(path), sample[top], cells, top + 2)


def _require_no_error_cell(path: Path, sheet: bytes) -> None:
    """The Excel library reads #DIV/0! and its kind as empty. Only #N/A means that."""
    cell = rb'<c r="(\w+)"[^>]* t="e"[^>]*>(?:<f[^>]*>[^<]*(?:</f>)?)?<v>(?!#N/A)([^<]*)'
    if b't="e"' in sheet and (found := re.search(cell, sheet)):
        place, error = (part.decode(errors="replace") for part in found.groups())
        raise InputError(f"{path}, cell {place}: the formula gives {error}. Correct or empty it.")


def _tidy(
    source: str, header: list[str], cells: pl.DataFrame, first_line: int, separator: str = ""
) -> Table:
    """Strip padding, and drop empty rows and columns with no name."""
    names = ["" if re.fullmatch(_INDEX_NAME, name) else name.strip() for name in header]
    counts = Counter(name.casefold() for name in names if name)
    if repeated := [name for name in names if counts[name.casefold()] > 1]:
        raise InputError(f"{source}: column {repeated[0]!r} is repeated. Rename or remove one.")
    if nested := [name for name, kind in cells.schema.items() if kind.is_nested()]:
        raise InputError(f"{source}: column {nested[0]!r} holds lists. Give each cell one value.")
    if cells.is_empty():
        raise InputError(f"{source} has a header but no rows. Export it again.")
    cells = cells.with_columns(pl.col(pl.String).str.strip_chars().replace("", None))
    columns = list(zip(names, cells.get_columns(), strict=True))
    if unnamed := sum(not name and column.count() > 0 for name, column in columns):
        notice(f"{Path(source).name}: {unnamed} column(s) with no name were left out.")
    cells = pl.DataFrame({name: column for name, column in columns if name})
    filled = cells.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    if not filled.any():
        raise InputError(f"{source} has a header but no rows. Export it again.")
    return Table(source, cells.filter(filled), first_line + filled.arg_true().to_numpy(), separator)
