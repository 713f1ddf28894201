"""Read a large text or Parquet file one chunk at a time. Text may be gzipped."""

import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from isal import igzip
from isal.igzip_lib import IsalError

from secondsite.errors import InputError
from secondsite.parallel import in_background
from secondsite.tables.delimited import SAMPLE_BYTES, Delimited, parse_delimited
from secondsite.tables.files import GZIP, as_utf8, damaged_gzip
from secondsite.tables.names import normalised
from secondsite.tables.reading import (
    UNREADABLE_PARQUET,
    damaged_parquet,
    frame_table,
    is_parquet,
    require_decodable,
    text_table,
)
from secondsite.tables.sieve import NEWLINE, QUOTE, Sieve, Sifted, Wanted, count_of
from secondsite.tables.statistical import STATISTICAL_SUFFIXES
from secondsite.tables.summary_rows import without_second_header
from secondsite.tables.table import Table

CHUNK_BYTES, CHUNK_CELLS = 2**25, 2**23
PEEK_BYTES, LINE_BYTES = 2**20, 2**12
SIEVE_BYTES = 2**22  # smaller blocks stay in the processor's cache while they are sifted

Block = tuple[int, bytearray]  # whole lines, after the number of lines before them


def cell_count(path: Path) -> int:
    """Estimate a table's cells. Return 0 for a file that has no chunks, such as a workbook."""
    with path.open("rb") as file:
        sample = file.read(PEEK_BYTES)
    read = len(sample)
    try:
        if is_parquet(path):
            lazy = pl.scan_parquet(path, glob=False)
            return lazy.select(pl.len()).collect().item() * len(lazy.collect_schema())
        if sample.startswith(GZIP):
            packed = zlib.decompressobj(wbits=31)
            sample = packed.decompress(sample, 4 * PEEK_BYTES)
            read -= len(packed.unused_data or packed.unconsumed_tail)
    except (*UNREADABLE_PARQUET, zlib.error):
        return 0
    lines = sample.count(b"\n")
    if b"\0" in sample or not lines or path.suffix.lower() in STATISTICAL_SUFFIXES:
        return 0
    fields = lines + max(map(sample.count, (b",", b";", b"\t", b"|")))
    return fields * path.stat().st_size // read


def chunks(path: Path, encoding: str | None, wanted: Wanted | None = None) -> Iterator[Table]:
    """Return the file's chunks, as tables that know the places of their rows in the whole file.

    The first has every column and all its rows. The others may lack what is not `wanted`.
    """
    return _of_parquet(path, wanted) if is_parquet(path) else _of_text(path, encoding, wanted)


def _of_parquet(path: Path, wanted: Wanted | None) -> Iterator[Table]:
    lazy, done = pl.scan_parquet(path, glob=False), 0
    names = lazy.collect_schema().names()
    rows = max(1, CHUNK_CELLS // len(names))
    require_decodable(path)
    while True:
        try:
            cells = lazy.slice(done, rows).collect()
        except UNREADABLE_PARQUET:
            raise damaged_parquet(path) from None
        if cells.is_empty():
            return
        table = frame_table(cells, str(path))
        yield replace(table, lines=table.lines + np.uint32(done + 1))
        if wanted and not done:
            lazy = lazy.select(pl.nth(wanted.places(_tidied(names))))
        done += len(cells)


def _of_text(path: Path, encoding: str | None, wanted: Wanted | None) -> Iterator[Table]:
    """Yield chunks of whole lines. Each is parsed under a copy of the file's header."""
    with _opened(path) as lines:
        source, blocks = str(path), lines.blocks(SAMPLE_BYTES if wanted else CHUNK_BYTES)
        _, body = next(blocks, (0, bytearray()))
        first = parse_delimited(source, bytes(body), encoding)
        yield without_second_header(text_table(source, first, lenient=True))
        above = first.first_line - 1
        top = b"".join(line + b"\n" for line in body.split(b"\n", above)[:above])
        form = _Form(source, encoding, replace(first, cells=first.cells.clear()), top)
        del first
        if not wanted:
            yield from (form.in_full(before, body) for before, body in blocks)
            return
        with closing(in_background(form.sifted(lines, wanted))) as parts:
            for part in parts:
                if not isinstance(part, Sifted):
                    yield form.in_full(*part)
                    continue
                wanted.dropped.update(part.dropped)
                if part.text:
                    yield form.quickly(part, wanted)


@dataclass
class _Lines:
    """An open file, which is read in whole lines."""

    file: Any
    before: int = 0  # the lines that have been dealt with

    def read(self, size: int) -> bytearray:
        """Read about this many bytes, straight into an array with room for the last line's end."""
        body = bytearray((size := min(size, CHUNK_BYTES)) + LINE_BYTES)
        del body[self.file.readinto(memoryview(body)[:size]) :]
        body += self.file.readline(CHUNK_BYTES)
        return body

    def completed(self, body: bytearray) -> Block:
        """Add the rest of a quoted cell that continues past these lines, and count them."""
        quotes, end, before = count_of(body, QUOTE), len(body) + PEEK_BYTES, self.before
        while quotes % 2 and len(body) < end and (line := self.file.readline(PEEK_BYTES)):
            body += line
            quotes += line.count(b'"')
        self.before += count_of(body, NEWLINE)
        return before, body

    def blocks(self, size: int) -> Iterator[Block]:
        while body := self.read(size):
            if not (block := self.completed(body))[1].isspace():
                yield block


@contextmanager
def _opened(path: Path) -> Iterator[_Lines]:
    with path.open("rb") as file:
        packed = file.read(2) == GZIP
    try:
        with igzip.open(path) if packed else path.open("rb") as file:
            yield _Lines(file)
    except (EOFError, OSError, IsalError) as error:  # type: ignore[misc]
        if packed:
            raise damaged_gzip(path, error) from None
        raise


@dataclass(frozen=True)
class _Form:
    """What the first chunk of a text file shows of all the others."""

    source: str
    encoding: str | None
    first: Delimited
    top: bytes  # the lines down to the header

    def sifted(self, lines: _Lines, wanted: Wanted) -> Iterator[Sifted | Block]:
        """Yield the wanted lines of several blocks at a time, and any irregular block as it is."""
        header = [name.casefold() for name in _tidied(self.first.header)]
        item = header.index(wanted.item) if wanted.item in header else None
        sieve = Sieve(self.first.separator, len(header), item, wanted.wants)
        while body := lines.read(SIEVE_BYTES):
            if (count := sieve.sift(body, lines.before)) is not None:
                lines.before += count
            else:
                before, body = lines.completed(body)
                if not body.isspace() and sieve.sift(body, before) is None:
                    yield sieve.take()
                    yield before, body
            if sieve.waiting_bytes >= CHUNK_BYTES:
                yield sieve.take()
        yield sieve.take()

    def quickly(self, sifted: Sifted, wanted: Wanted) -> Table:
        """Parse the wanted columns of lines that are known to be regular."""
        header, separator = self.first.header, self.first.separator
        places = wanted.places(_tidied(header))
        text = as_utf8(self.source, sifted.text, self.encoding)
        cells = pl.read_csv(
            text, has_header=False, separator=separator, infer_schema=False, columns=places
        )
        parsed = Delimited(
            [header[at] for at in places], cells, 0, [], False, b"'" in text, separator
        )
        table = text_table(self.source, parsed, lenient=True)
        return replace(table, lines=sifted.lines[table.lines].astype(np.uint32))

    def in_full(self, before: int, body: bytearray) -> Table:
        text = parse_delimited(self.source, self.top + body, self.encoding)
        if (text.header, text.first_line) != (self.first.header, self.first.first_line):
            raise InputError(
                f"{self.source} changes its form after line {before:,}. Export it again."
            )
        skipped = before - (text.first_line - 1)
        ragged = [(line + skipped, fields) for line, fields in text.ragged]
        text = replace(text, first_line=text.first_line + skipped, ragged=ragged)
        return text_table(self.source, text, lenient=True, before=before)


def _tidied(header: list[str]) -> list[str]:
    return [normalised(name.strip()) for name in header]
