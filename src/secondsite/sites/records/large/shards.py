"""Divide a large site's tables by stay, so that each shard can be read like a small site."""

import math
from collections.abc import Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import polars as pl

from secondsite.errors import InputError
from secondsite.progress import progress
from secondsite.sites.records.description import Description
from secondsite.sites.records.layouts.roles import require_role
from secondsite.sites.records.layouts.untimed import ROW_NUMBER, cohort_id, is_untimed, numbered
from secondsite.tables.chunks import cell_count, chunks
from secondsite.tables.reading import table_of
from secondsite.tables.table import Table

LARGE_CELLS = 100_000_000  # of a site's main table; a smaller one is read whole
SHARD_CELLS = 20_000_000
MAX_TABLE_CELLS = 20_000_000_000
ROLES = ("data", "static", "outcomes")
_LINE = "\0line"


def cells_of(source: Any) -> int:
    """Estimate the cells of a table that can be read in chunks. Any other source has 0."""
    path = Path(source) if isinstance(source, str | PathLike) else None
    return cell_count(path) if path and path.is_file() and path.suffix.lower() != ".psv" else 0


def is_large(description: Description) -> bool:
    """Return whether a site must be read in shards, and refuse one that is too large even so."""
    if (cells := cells_of(description.data)) > MAX_TABLE_CELLS:
        raise InputError(
            f"{description.data} has about {cells:,} cells; the limit is {MAX_TABLE_CELLS:,}. "
            "Split it into several sites."
        )
    return cells > LARGE_CELLS


def shard_count(description: Description) -> int:
    return math.ceil(cells_of(description.data) / SHARD_CELLS)


def shards(description: Description, scratch: Path) -> Iterator[Description]:
    """Yield a description of each shard, which has all the rows of its stays in their order."""
    count, forms, key, rows = shard_count(description), {}, None, 0
    for role in ROLES:
        if (source := getattr(description, role)) is None:
            continue
        cells = cells_of(source)
        tables = (
            chunks(Path(source), description.encoding)
            if cells > SHARD_CELLS
            else [table_of(source, role, lenient=True, encoding=description.encoding)]
        )
        with progress("Sorting a large table by stay", cells) as advance:
            for at, table in enumerate(tables):
                if role == "data" and _needs_row_numbers(table, description):
                    table, key, rows = numbered(table, rows), ROW_NUMBER, rows + len(table)
                column = (key and table.find(key)) or require_role(table, description, "id")
                key, forms[role] = key or column, replace(table, cells=table.cells.clear())
                shard = table.text(column).hash(0) % count
                lined = table.cells.with_columns(pl.Series(_LINE, table.lines))
                for index in range(count):
                    own = lined.filter(shard == index)
                    own.write_ipc(scratch / f"{role}-{index}-{at:06}.arrow", compression="lz4")
                advance(len(table) * table.cells.width)
    for index in range(count):
        found = {
            role: _gathered(form, scratch, f"{role}-{index}-*") for role, form in forms.items()
        }
        if found["data"]:
            yield description.model_copy(update={role: own or None for role, own in found.items()})


def _needs_row_numbers(table: Table, description: Description) -> bool:
    """Return whether this is a cohort table with no id, whose rows are counted across shards."""
    return is_untimed(table, description) and not cohort_id(table, description)


def _gathered(form: Table, scratch: Path, pattern: str) -> Table:
    """Join one shard's temporary files into a table like `form`, and delete them."""
    files = sorted(scratch.glob(pattern))
    cells = pl.concat([pl.read_ipc(file.read_bytes()) for file in files], rechunk=True)
    for file in files:
        file.unlink()
    return replace(form, cells=cells.drop(_LINE), lines=cells[_LINE].to_numpy())
