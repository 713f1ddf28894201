"""Read a large text or Parquet file one chunk at a time. Text may be gzipped."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
from isal import igzip_threaded, isal_zlib

from secondsite.data.files import GZIP, damaged_gzip
from secondsite.data.tables.decoding import as_utf8
from secondsite.data.tables.delimited import Delimited, parse_delimited
from secondsite.data.tables.names import normalised
from secondsite.data.tables.parquet_check import damaged_parquet, require_decodable
from secondsite.data.tables.reading import frame_table, text_table
from secondsite.data.tables.sieve import Sifted, Wanted, sift
from secondsite.data.tables.statistical import STATISTICAL_SUFFIXES
from secondsite.data.tables.table import Table
from secondsite.errors import InputError
from secondsite.parallel import ahead

CHUNK_BYTES, CHUNK_CELLS = 2**25, 2**23
PEEK_BYTES = 2**20


def cell_count(path: Path) -> int:
    """Estimate a table's cells. Return 0 for a file that has no chunks, such as a workbook."""
    with path.open("rb") as file:
        sample = file.read(PEEK_BYTES)
    read = len(sample)
    try:
        if sample.startswith(b"PAR1"):
            lazy = pl.scan_parquet(path, glob=False)
            return lazy.select(pl.len()).collect().item() * len(lazy.collect_schema())
        if sample.startswith(GZIP):
            packed = zlib.decompressobj(wbits=31)
            sample = packed.decompress(sample, 4 * PEEK_BYTES)
            read -= len(packed.unused_data or packed.unconsumed_tail)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, zlib.error):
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
    with path.open("rb") as file:
        parquet = file.read(4) == b"PAR1"
    return _of_parquet(path, wanted) if parquet else _of_text(path, encoding, wanted)


def _of_parquet(path: Path, wanted: Wanted | None) -> Iterator[Table]:
    lazy, done = pl.scan_parquet(path, glob=False), 0
    names = lazy.collect_schema().names()
    rows = max(1, CHUNK_CELLS // len(names))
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
        if wanted and not done:
            lazy = lazy.select(pl.nth(wanted.places(_tidied(names))))
        done += len(cells)


def _of_text(path: Path, encoding: str | None, wanted: Wanted | None) -> Iterator[Table]:
    """Yield chunks of whole lines. Each is parsed under a copy of the file's header."""
    source, blocks = str(path), _blocks(path, PEEK_BYTES if wanted else CHUNK_BYTES)
    before, body = next(blocks, (0, b""))
    first = parse_delimited(source, body, encoding)
    yield text_table(source, first, lenient=True)
    above = first.first_line - 1
    top = b"".join(line + b"\n" for line in body.split(b"\n", above)[:above])
    form = _Form(source, encoding, replace(first, cells=first.cells.clear()), top, wanted)
    del first
    for before, body, sifted in ahead(form.sifted, blocks, None if wanted else 1):
        if table := form.quickly(before, body, sifted) if sifted else form.in_full(before, body):
            yield table


@dataclass(frozen=True)
class _Form:
    """What the first chunk of a text file shows of all the others."""

    source: str
    encoding: str | None
    first: Delimited
    top: bytes  # the lines down to the header
    wanted: Wanted | None

    def sifted(self, block: tuple[int, bytes]) -> tuple[int, bytes, Sifted | None]:
        wanted, header = self.wanted, [name.casefold() for name in _tidied(self.first.header)]
        if not wanted or self.first.separator == " ":
            return *block, None
        item = header.index(wanted.item) if wanted.item in header else None
        return *block, sift(block[1], self.first.separator, len(header), item, wanted.wants)

    def quickly(self, before: int, body: bytes, sifted: Sifted) -> Table | None:
        """Parse the wanted columns of lines that are known to be regular."""
        header, wanted = self.first.header, self.wanted or Wanted(())
        places, cells = wanted.places(_tidied(header)), pl.DataFrame()
        if sifted.text:
            try:
                cells = pl.read_csv(
                    as_utf8(self.source, sifted.text, self.encoding),
                    has_header=False,
                    separator=self.first.separator,
                    infer_schema=False,
                    columns=places,
                )
            except pl.exceptions.PolarsError:
                return self.in_full(before, body)
        if len(cells) != len(sifted.lines):
            return self.in_full(before, body)
        wanted.dropped.update(sifted.dropped)
        if cells.is_empty():
            return None
        names = [header[at] for at in places]
        text = Delimited(names, cells, 0, [], False, b"'" in sifted.text, self.first.separator)
        table = text_table(self.source, text, lenient=True)
        return replace(table, lines=(before + 1 + sifted.lines[table.lines]).astype(np.uint32))

    def in_full(self, before: int, body: bytes) -> Table:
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


def _blocks(path: Path, first_size: int) -> Iterator[tuple[int, bytes]]:
    """Yield blocks of whole lines, each with the number of lines before it."""
    with path.open("rb") as file:
        packed, size, before = file.read(2) == GZIP, min(first_size, CHUNK_BYTES), 0
    try:
        with igzip_threaded.open(path, "rb") if packed else path.open("rb") as file:
            while body := file.read(size) + file.readline(CHUNK_BYTES):
                rest, quotes = bytearray(), _count(body, '"')
                # A quoted cell may continue past the end of the block.
                while quotes % 2 and len(rest) < PEEK_BYTES and (line := file.readline(size)):
                    rest += line
                    quotes += line.count(b'"')
                body, size = body + rest if rest else body, CHUNK_BYTES
                if not body.isspace():
                    yield before, body
                before += _count(body, "\n")
    except (EOFError, OSError, isal_zlib.IsalError) as error:
        if packed:
            raise damaged_gzip(path, error) from None
        raise


def _count(text: bytes, mark: str) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(mark)))
