"""Read a large CSV or Parquet file one chunk at a time."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from secondsite.data.tables.delimited import parse_delimited
from secondsite.data.tables.parquet_check import damaged_parquet, require_decodable
from secondsite.data.tables.reading import frame_table, text_table
from secondsite.data.tables.table import Table
from secondsite.errors import InputError

CHUNK_BYTES, CHUNK_CELLS = 2**25, 2**23
PEEK_BYTES = 2**20


def cell_count(path: Path) -> int:
    """Estimate a table's cells. Return 0 for a file that has no chunks, such as a workbook."""
    with path.open("rb") as file:
        sample = file.read(PEEK_BYTES)
    try:
        if sample.startswith(b"PAR1"):
            lazy = pl.scan_parquet(path, glob=False)
            return lazy.select(pl.len()).collect().item() * len(lazy.collect_schema())
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
        return 0
    if b"\0" in sample or not (lines := sample.count(b"\n")):
        return 0
    fields = lines + max(map(sample.count, (b",", b";", b"\t", b"|")))
    return fields * path.stat().st_size // len(sample)


def chunks(path: Path, encoding: str | None) -> Iterator[Table]:
    """Return the file's chunks, as tables that know the places of their rows in the whole file."""
    with path.open("rb") as file:
        parquet = file.read(4) == b"PAR1"
    return _of_parquet(path) if parquet else _of_text(path, encoding)


def _of_parquet(path: Path) -> Iterator[Table]:
    lazy, done = pl.scan_parquet(path, glob=False), 0
    rows = max(1, CHUNK_CELLS // len(lazy.collect_schema()))
    require_decodable(path)
    while True:
        try:
            cells = lazy.slice(done, rows).collect()
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError):
            raise damaged_parquet(path) from None
        if cells.is_empty():
            return
        table = frame_table(cells, str(path))
        yield replace(table, lines=table.lines + np.uint32(done + 1))
        done += len(cells)


def _of_text(path: Path, encoding: str | None) -> Iterator[Table]:
    """Yield chunks of whole lines. Each is parsed under a copy of the file's header."""
    source, top, header, before = str(path), b"", [""], 0
    with path.open("rb") as file:
        while body := file.read(CHUNK_BYTES) + file.readline(CHUNK_BYTES):
            if body.count(b'"') % 2:  # a quoted cell continues past the end of the chunk
                rest = file.read(PEEK_BYTES)
                used = _to_closing_line(rest)
                body += rest[:used]
                file.seek(used - len(rest), 1)
            if body.isspace():
                continue
            text = parse_delimited(source, top + body, encoding)
            if not top:
                above, header = text.first_line - 1, text.header
                top, skipped = (
                    b"".join(line + b"\n" for line in body.split(b"\n", above)[:above]),
                    0,
                )
            elif text.header != header or text.first_line != above + 1:
                raise InputError(
                    f"{source} changes its form after line {before:,}. Export it again."
                )
            else:
                skipped = before - above
            ragged = [(line + skipped, fields) for line, fields in text.ragged]
            text = replace(text, first_line=text.first_line + skipped, ragged=ragged)
            yield text_table(source, text, lenient=True)
            before += body.count(b"\n")


def _to_closing_line(text: bytes) -> int:
    """Return the length up to the end of the line that closes an open quote, or 0 if none does."""
    length = quotes = 0
    for line in text.split(b"\n")[:-1]:
        length, quotes = length + len(line) + 1, quotes + line.count(b'"')
        if quotes % 2:
            return length
    return 0
