"""Choose a sheet of an Excel workbook, and read its cells."""

import logging
import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import fastexcel
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.tables.delimited import SAMPLE_ROWS
from secondsite.tables.durations import elapsed_or_clock
from secondsite.tables.files import members
from secondsite.tables.headings import header_index
from secondsite.tables.names import normalised, toml_value

logging.getLogger("fastexcel").setLevel(logging.ERROR)  # it warns of each empty column

_ERROR = rb'<c r="(\w+)"[^>]* t="e"[^>]*>(?:<f[^>]*>[^<]*(?:</f>)?)?<v>(?!#N/A|#NULL!)([^<]*)'
# A formula that sums up cells of its own column, or a column of a table that Excel has formatted.
_SUMMARY = (
    rb'<c r="([A-Z]+)(\d+)"[^>]*><f[^>]*>(?:ROUND\()?'
    rb"(?:(?:SUM|AVERAGE|MEDIAN|COUNTA?|SUBTOTAL)\((?:\d+,)?\$?\1\$?\d+:\$?\1\$?\d+\)"
    rb"|SUBTOTAL\(\d+,\w*\[)"
)
# A workbook counts days from 1900 or 1904, so it shows an elapsed time as a date just after that.
_FIRST_DAYS = r"^(1899-12-3|190[04]-)[-\d]+ \d\d:"


@dataclass(frozen=True)
class Sheet:
    """The cells of a sheet, under their header."""

    header: list[str]
    cells: pl.DataFrame
    first_row: int
    summaries: list[int]  # the rows whose formulas sum up other rows


def read_sheet(path: Path, content: bytes, name: str | None, skip: int | None) -> Sheet:
    """Read the sheet of this name, or else the only visible one with data.

    Its cells begin after `skip` rows or, if that is None, under the header.
    """
    markup = _markup(path) if content.startswith(b"PK") else {}
    try:
        book = fastexcel.read_excel(content)
        chosen = _chosen(path, book, name)
        sample = [[cell or "" for cell in row] for row in chosen.to_polars().rows()]
        skip = header_index(sample) + 1 if skip is None else skip
        cells = _cells(book, chosen.name, skip)
    except fastexcel.FastExcelError:
        raise _unreadable(path) from None
    xml = markup.get(chosen.name, b"")
    _require_no_error_cell(path, xml)
    return Sheet(sample[min(skip, len(sample)) - 1], cells, skip + 1, _summaries(xml))


def _unreadable(path: Path) -> InputError:
    return InputError(f"{path} is not a readable Excel workbook. Save it again.")


def _markup(path: Path) -> dict[str, bytes]:
    """Return the XML of each sheet by its name. A workbook is a zip, under the same limits."""
    with members(path, suffix="") as found:
        parts = {part.name: part for part in found}
        if "xl/workbook.xml" not in parts:
            return {}
        try:
            book, links = (
                ElementTree.fromstring(parts[name].read())
                for name in ("xl/workbook.xml", "xl/_rels/workbook.xml.rels")
            )
            files = {link.get("Id"): link.attrib["Target"].rpartition("xl/")[2] for link in links}
            return {
                sheet.attrib["name"]: parts[f"xl/{files[link]}"].read()
                for sheet in book.iterfind(".//{*}sheet")
                for key, link in sheet.items()
                if key.endswith("}id")
            }
        except (ElementTree.ParseError, LookupError, ValueError):
            raise _unreadable(path) from None


def _chosen(path: Path, book: fastexcel.ExcelReader, name: str | None) -> fastexcel.ExcelSheet:
    """Return the first rows of the sheet to read, as text."""

    def plain(text: str) -> str:
        return normalised(text).strip().casefold()

    names = [one for one in book.sheet_names if name is None or plain(one) == plain(name)]
    sheets = [
        book.load_sheet(one, header_row=None, skip_rows=0, n_rows=SAMPLE_ROWS, dtypes="string")
        for one in ([name] if name in names else names)
    ]
    filled = [
        sheet
        for sheet in sheets
        if (name or sheet.visible == "visible")
        and any(column.str.strip_chars().str.len_bytes().sum() for column in sheet.to_polars())
    ]
    if len(filled) == 1:
        return filled[0]
    if name is not None:
        raise InputError(
            f"{path} has no sheet {name!r} with data. Its sheets are "
            f"{listed(map(repr, book.sheet_names), most=30)}."
        )
    if not filled:
        raise InputError(f"{path} has no sheet with data. Export it again.")
    longest = max(filled, key=lambda sheet: sheet.total_height).name
    raise SeveralSheets(
        f"{path} has {len(filled)} sheets with data: "
        f"{listed((repr(sheet.name) for sheet in filled), most=30)}. Choose one with `sheet`, or "
        f"in site.toml, as in sheet = {toml_value(longest)}."
    )


class SeveralSheets(InputError):
    """A workbook has several sheets with data, and none was chosen."""


def _cells(book: fastexcel.ExcelReader, name: str, skip: int) -> pl.DataFrame:
    """Return the cells after `skip` rows, with times of day and elapsed times as such."""
    load = partial(book.load_sheet, name, header_row=None, skip_rows=skip, schema_sample_rows=None)
    try:
        cells = load().to_polars()
    except fastexcel.UnsupportedColumnTypeCombinationError:  # such as a word among elapsed times
        cells = load(dtypes="string").to_polars()
    if not (timed := [at for at, column in enumerate(cells) if _holds_times(column)]):
        return cells
    spans = load(dtypes="duration").to_polars()
    for at in timed:
        column, span = cells.to_series(at), spans.to_series(at)
        if span.abs().max() < timedelta(days=366):  # type: ignore[operator]
            exact = column.dtype != pl.String
            times = elapsed_or_clock(span) if exact else _as_text(span).fill_null(column)
            cells.replace_column(at, times.alias(column.name))
    return cells


def _holds_times(column: pl.Series) -> bool:
    if column.dtype == pl.String:
        return column.head(SAMPLE_ROWS).str.contains(_FIRST_DAYS).any()
    return column.dtype == pl.Datetime and (column < datetime(1905, 1, 1)).any()


def _as_text(spans: pl.Series) -> pl.Series:
    """Write elapsed times as 50:30:00, to stand in a column that has text too."""
    seconds = (pl.first().dt.total_milliseconds() / 1000).round().cast(pl.Int64)
    sign, whole = pl.when(seconds < 0).then(pl.lit("-")).otherwise(pl.lit("")), seconds.abs()
    rest = (part.cast(pl.String).str.zfill(2) for part in (whole // 60 % 60, whole % 60))
    return spans.to_frame().select(pl.format("{}{}:{}:{}", sign, whole // 3600, *rest)).to_series()


def _require_no_error_cell(path: Path, xml: bytes) -> None:
    """Refuse a sheet with an error such as #DIV/0!, which the library would read as empty.

    Only #N/A and the #NULL! of SPSS are allowed, because they do mean a missing value.
    """
    if b't="e"' in xml and (found := re.search(_ERROR, xml)):
        place, error = (part.decode(errors="replace") for part in found.groups())
        raise InputError(f"{path}, cell {place}: the formula gives {error}. Correct or empty it.")


def _summaries(xml: bytes) -> list[int]:
    """Return the rows of totals whose formulas were never computed, so that no value shows it."""
    if b"<f" not in xml:
        return []
    rows = {int(found[2]) for found in re.finditer(_SUMMARY, xml)}
    typed = rb'<c r="[A-Z]+(\d+)"(?![^>]* t="(?:s|str|inlineStr)")[^>]*><v>'
    return sorted(rows - set(map(int, re.findall(typed, xml)))) if rows else []
