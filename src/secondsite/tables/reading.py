"""Read text, Excel, Parquet, a file of Stata, SPSS or SAS, or a data frame into a `Table`."""

import io
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed, with_article
from secondsite.notices import exclude, notice
from secondsite.tables.delimited import Delimited, parse_delimited, parse_headless
from secondsite.tables.files import (
    MAX_BYTES,
    read_bytes,
    require_bytes,
    require_encoding,
    require_exists,
)
from secondsite.tables.names import normalised
from secondsite.tables.statistical import STATISTICAL_SUFFIXES, statistical_cells
from secondsite.tables.summary_rows import patients_only
from secondsite.tables.table import MAX_SKIPPED_SHARE, Table
from secondsite.tables.workbooks import SeveralSheets, read_sheet

_INDEX_NAME = r"Unnamed: \d+|__index_level_\d+__|\.\.\.\d+"  # pandas, Arrow and readr
_GUARDED = r"^'('*[=+\-@\t\r])"
_PARQUET = b"PAR1"
_WORKBOOK = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_USUAL_CHUNK = 100_000  # lines; a short last chunk is allowed as many faults as this
UNREADABLE_PARQUET = (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError)
CELL_BYTES = 4  # what a cell of a Parquet file counts for against the limit on size

_DECODE_EACH = """
import gzip, os, sys
import polars as pl

for name in map(os.fsdecode, sys.stdin.buffer.read().split(b"\\0")):
    print(flush=True)
    with open(name, "rb") as file:
        source = gzip.open(name).read(int(sys.argv[1])) if file.read(2) == b"\\x1f\\x8b" else name
    with open(os.devnull, "wb") as nowhere:
        pl.scan_parquet(source, glob=False).sink_ipc(nowhere)
"""
_passed: set[tuple[Path, int, int]] = set()

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".xlsx", ".xls", ".gz", *STATISTICAL_SUFFIXES)


@dataclass(frozen=True)
class InSheet:
    """A path, with the sheet to read in the workbook that it names or describes."""

    path: str | PathLike[str]
    sheet: str

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


def read_table(
    path: Path, *, lenient: bool = False, encoding: str | None = None, sheet: str | None = None
) -> Table:
    """Read a file by what it holds. Only those of Stata, SPSS and SAS are known by their suffix.

    With `lenient`, a few lines that have the wrong number of fields are skipped.
    """
    require_sheet_applies(path, sheet)
    require_encoding(encoding)
    if path.suffix.lower() in STATISTICAL_SUFFIXES and path.is_file():
        cells, codes = statistical_cells(path, encoding)
        return patients_only(replace(_tidy(str(path), cells.columns, cells, 1), codes=codes))
    content = read_bytes(path)
    if content.startswith(_PARQUET):
        return patients_only(parquet_table(path, content))
    if content.startswith(_WORKBOOK):
        return _excel(path, content, sheet)
    text = parse_delimited(str(path), content, encoding)
    del content  # free a large file's bytes before its cells are tidied
    return patients_only(text_table(str(path), text, lenient))


def table_of(
    source: Any,
    name: str,
    *,
    lenient: bool = False,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Table:
    """Read a path or a data frame into a table. Messages call a data frame by `name`."""
    if isinstance(source, str | PathLike):
        sheet = source.sheet if isinstance(source, InSheet) else sheet
        try:
            return read_table(Path(source), lenient=lenient, encoding=encoding, sheet=sheet)
        except SeveralSheets as error:
            if name not in ("static", "outcomes"):
                raise
            fix = f'Choose that of each table in site.toml: sheet = {{ data = "", {name} = "" }}.'
            raise InputError(f"{str(error).partition(' Choose one ')[0]} {fix}") from None
    require_sheet_applies(source, sheet)
    return source if isinstance(source, Table) else patients_only(frame_table(source, name))


def _signature(source: Any) -> bytes:
    """Return the first bytes of a file, which name its format, and none for any other source."""
    if not (isinstance(source, str | PathLike) and Path(source).is_file()):
        return b""
    with Path(source).open("rb") as file:
        return file.read(4)


def is_parquet(source: Any) -> bool:
    return _signature(source) == _PARQUET


def is_workbook(source: Any) -> bool:
    return _signature(source) in _WORKBOOK and Path(source).suffix.lower() not in (".zip", ".npz")


def require_sheet_applies(source: Any, sheet: str | None) -> None:
    """Refuse a sheet of a table that is no workbook."""
    if sheet is None or is_workbook(source):
        return
    if is_path := isinstance(source, str | PathLike):
        require_exists(Path(source))
    raise InputError(
        f"{source if is_path else 'The table'} is not an Excel workbook, so it has no sheet "
        f"{sheet!r}. Leave sheet out."
    )


def require_encoding_applies(sources: Iterable[Any], encoding: str | None) -> None:
    """Refuse an encoding if all these tables are Unicode: data frames, Parquet or Excel."""
    paths = (source for source in sources if isinstance(source, str | PathLike))
    if encoding and all(is_parquet(path) or is_workbook(path) for path in paths):
        raise InputError(
            "Data frames, Parquet and Excel are always Unicode, so no encoding can apply to them. "
            "Leave encoding out or, if the text looks wrong, export the table again."
        )


def headed_table(
    path: Path,
    header: Sequence[str],
    skip: int,
    encoding: str | None = None,
    sheet: str | None = None,
) -> Table:
    """Read a file's first columns under the names in `header`, ignoring its first `skip` rows."""
    require_sheet_applies(path, sheet)
    content = read_bytes(path)
    if content.startswith(_WORKBOOK):
        return _excel(path, content, sheet, header, skip)
    text = parse_headless(str(path), content, header, skip, encoding)
    return patients_only(text_table(str(path), text, lenient=False))


def parse_table(source: str, content: bytes) -> Table:
    """Read delimited text that is already in memory."""
    return text_table(source, parse_delimited(source, content), lenient=False)


def text_table(source: str, text: Delimited, lenient: bool, before: int = 0) -> Table:
    """Turn parsed text into a table, and refuse text that seems to have been cut short.

    If it is a chunk of a file, `before` counts the lines of the earlier chunks.
    """
    if text.ragged:
        line, fields = text.ragged[0]
        cut_short = (
            text.ends_mid_line and text.ragged[-1][0] == text.first_line + len(text.cells) - 1
        )
        most = MAX_SKIPPED_SHARE * max(len(text.cells), min(before, _USUAL_CHUNK))
        if cut_short or not lenient or len(text.ragged) > most:
            line, fields = text.ragged[-1] if cut_short and lenient else (line, fields)
            raise InputError(
                f"{source}, line {line}: {fields} fields under a header of {len(text.header)}. "
                "The file may be cut short, or a separator is out of place; export it again."
            )
        notice(
            f"{Path(source).name}: {len(text.ragged):,} row(s) have the wrong number of fields, "
            f"and are skipped (line {listed(line for line, _ in text.ragged)})."
        )
        exclude(Path(source).name, "the wrong number of fields", len(text.ragged), "row")
    table = _tidy(source, text.header, text.cells, text.first_line, "line")
    if text.has_apostrophes:  # remove any that was added to keep text from running as a formula
        cells = table.cells.select(pl.all().str.replace(_GUARDED, "$1"))
        table = replace(table, cells=cells.rename(lambda name: re.sub(_GUARDED, r"\1", name)))
    last = table.cells.get_columns()[-1]
    if text.ends_mid_line and last[-1] is None and last.null_count() == 1:
        raise InputError(
            f"{table.where(-1)} is cut short before its {last.name}. Export the file again or, "
            "if that value is missing, end the line."
        )
    return table


def is_frame(source: Any) -> bool:
    """Return whether this is a polars or pandas data frame, without importing pandas."""
    return isinstance(source, pl.DataFrame) or (hasattr(type(source), "iloc") and source.ndim == 2)


def frame_table(frame: Any, source: str) -> Table:
    """Turn a polars or pandas frame into a table. A pandas index with names counts as columns."""
    if isinstance(frame, pl.DataFrame):
        return _tidy(source, frame.columns, frame, 0)
    if not is_frame(frame):
        raise InputError(f"{source} is {with_article(type(frame))}. Give a path, or a data frame.")
    if all(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    columns = [_from_pandas(frame.iloc[:, at]).alias(str(at)) for at in range(frame.shape[1])]
    return _tidy(source, [str(name) for name in frame.columns], pl.DataFrame(columns), 0)


def _from_pandas(column: Any) -> pl.Series:
    """Convert a pandas column without pyarrow, which polars' own conversion needs."""
    if column.dtype.kind == "M":
        stamps = pl.Series(column.to_numpy("datetime64[us]"))  # in UTC, if it has a zone
        return stamps.dt.replace_time_zone("UTC") if getattr(column.dtype, "tz", None) else stamps
    if column.dtype.kind == "m":
        return pl.Series(column.to_numpy("timedelta64[us]"))
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiub":
        return pl.Series(column.to_numpy(), nan_to_null=True)
    cells = zip(column.tolist(), column.isna().tolist(), strict=True)
    text = pl.Series([None if missing else str(cell) for cell, missing in cells], dtype=pl.String)
    return text.cast(pl.Categorical) if column.dtype.name == "category" else text


def parquet_table(path: Path, content: bytes, wanted: tuple[str, ...] | None = None) -> Table:
    """Read all the columns of a Parquet file, or those of the `wanted` ones that it has."""
    try:
        lazy = pl.scan_parquet(io.BytesIO(content))
        columns = [name for name in lazy.collect_schema() if wanted is None or name in wanted]
        require_bytes(path, lazy.select(pl.len()).collect().item() * len(columns) * CELL_BYTES)
        require_decodable(path)
        cells = lazy.select(pl.selectors.by_name(columns)).collect()
    except UNREADABLE_PARQUET:
        raise damaged_parquet(path) from None
    return _tidy(str(path), cells.columns, cells, 1)


def _excel(
    path: Path, content: bytes, sheet: str | None, header: Sequence[str] = (), skip: int = 0
) -> Table:
    """Read one sheet of a workbook. `header` and `skip` are as in `headed_table`."""
    found = read_sheet(path, content, sheet, skip if header else None)
    cells = found.cells[:, : len(header)] if header else found.cells
    table = _tidy(str(path), list(header[: cells.width] or found.header), cells, found.first_row)
    return patients_only(table, found.summaries)


def _tidy(
    source: str, header: list[str], cells: pl.DataFrame, first: int, unit: str = "row"
) -> Table:
    """Strip padding, compose accents, and drop empty rows and columns with no name."""
    names = ["" if re.fullmatch(_INDEX_NAME, name) else normalised(name.strip()) for name in header]
    counts = Counter(name.casefold() for name in names if name)
    if repeated := [name for name in names if counts[name.casefold()] > 1]:
        raise InputError(f"{source}: column {repeated[0]!r} is repeated. Rename or remove one.")
    if nested := [name for name, kind in cells.schema.items() if kind.is_nested()]:
        raise InputError(f"{source}: column {nested[0]!r} holds lists. Give each cell one value.")
    if cells.is_empty():
        raise InputError(f"{source} has a header but no rows. Export it again.")
    cells = pl.DataFrame([column.alias(str(at)) for at, column in enumerate(cells)])
    factors = pl.selectors.categorical() | pl.selectors.enum()
    categorical = frozenset(names[int(at)] for at in cells.select(factors).columns)
    cells = cells.with_columns(factors.cast(pl.String))
    text = pl.col(pl.String)
    size = text.str.len_bytes()
    padded = cells.select(((text.str.strip_chars().str.len_bytes() < size) | (size == 0)).any())
    stripped = [pl.col(c.name).str.strip_chars().replace("", None) for c in padded if c.item()]
    accented = cells.select((text.str.len_chars() < size).any())
    normal = [_composed(pl.col(c.name)) for c in accented if c.item()]
    columns = list(zip(names, cells.with_columns(stripped).with_columns(normal), strict=True))
    if unnamed := sum(not name and column.count() > 0 for name, column in columns):
        notice(f"{Path(source).name}: {unnamed} column(s) with no name were left out.")
    cells = pl.DataFrame({name: column for name, column in columns if name})
    if not cells.width or cells.null_count().min_horizontal().item() == len(cells):
        raise InputError(f"{source} has a header but no rows. Export it again.")
    lines = np.arange(first, first + len(cells), dtype=np.uint32)
    table = Table(source, cells, lines, unit, categorical=categorical)
    filled = cells.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
    return table if filled.all() else table.take(filled.to_numpy())


def _composed(text: pl.Expr) -> pl.Expr:
    """Compose accents, and turn a number in the wide digits of East Asian text into a plain one."""
    is_wide = text.str.contains(r"^[\uff0b-\uff0e\uff10-\uff190-9.]+$")
    return pl.when(is_wide).then(text.str.normalize("NFKC")).otherwise(text.str.normalize("NFC"))


def damaged_parquet(path: Path) -> InputError:
    return InputError(
        f"{path} is a damaged Parquet file, or too much for the memory. Export it again."
    )


def parquet_rows(path: Path) -> int:
    try:
        return pl.scan_parquet(path, glob=False).select(pl.len()).collect().item()
    except UNREADABLE_PARQUET:
        raise damaged_parquet(path) from None


def require_decodable(*paths: Path) -> None:
    """Refuse a Parquet file that polars cannot decode.

    A file is tried only once unless it changes. Pass many at a time, because a process is slow to
    start.
    """
    states = {path: (path.resolve(), (s := path.stat()).st_size, s.st_ctime_ns) for path in paths}
    if untried := [path for path in paths if states[path] not in _passed]:
        names = b"\0".join(bytes(path.absolute()) for path in untried)
        trial = subprocess.run(
            [sys.executable, "-P", "-c", _DECODE_EACH, str(MAX_BYTES)],
            input=names,
            capture_output=True,
        )
        if trial.returncode and (begun := trial.stdout.count(b"\n")):
            raise damaged_parquet(untried[begun - 1])
        _passed.update(states.values())
