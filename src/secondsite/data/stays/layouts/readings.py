"""Read a table's variables: one from each column if it is wide, or row by row if it is long."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from secondsite.data.stays.grid import require_size
from secondsite.data.stays.raw import Readings
from secondsite.data.tables.codes import places_in
from secondsite.data.tables.numbers import ParsedNumbers
from secondsite.data.tables.table import Table
from secondsite.errors import InputError, listed
from secondsite.notices import notice

_ID_NAME = r"(?i)(.*[_ .])?id|(record|stay|encounter|admission)id|mrn"
_FEWEST_COUNTED = 20  # with fewer rows, a measurement could look like a row number by chance


def column_readings(
    table: Table, columns: list[str], chosen: bool, rows: np.ndarray | None = None
) -> list[Readings]:
    """Read the columns of a wide table, or of a static one if `rows` gives each row's stay.

    Ids and row numbers are left out, because they give the label away in a file that is sorted by
    outcome. Columns that the user has `chosen` as predictors are not taken for ids.
    """
    require_size(table.source, len(table), len(columns))
    found, ids, dates = [], [], []
    for column in columns:
        if not chosen and re.fullmatch(_ID_NAME, column):
            ids.append(column)
        elif table.cells[column].dtype.is_temporal():
            dates.append(column)
        else:
            parsed = table.parsed(column, measured=True)
            if not chosen and column.casefold() != "iculos" and _counts_rows(parsed.values, table):
                ids.append(column)
                continue
            values: np.ndarray | pl.Series = parsed.values
            if _is_text(
                len(parsed.wrong), np.count_nonzero(~np.isnan(parsed.values)) - parsed.words
            ):
                values = table.categories(column)
            else:
                _tolerate(table, column, parsed, parsed.wrong)
            found.append(
                Readings(column, values, slice(None) if rows is None else rows, rows is not None)
            )
    for kind, names in {"ids or row numbers": ids, "dates or durations": dates}.items():
        if names:
            notice(f"{table.name}: these columns are left out, as {kind}: {listed(names)}.")
    return found


def rows_by_name(names: pl.Series) -> Iterator[tuple[str, np.ndarray]]:
    """Return each variable of a long table with its rows. Letter case in its name is ignored."""
    spellings = names.unique().sort()
    keys, first, merged = np.unique(
        [s.casefold() for s in spellings], return_index=True, return_inverse=True
    )
    codes = merged.astype(np.min_scalar_type(len(keys)))[places_in(spellings, names)]
    order = np.argsort(codes, kind="stable").astype(np.uint32)
    groups = np.split(order, np.cumsum(np.bincount(codes))[:-1])
    return zip(spellings.gather(first), groups, strict=True)


def event_readings(
    table: Table, value: str, variables: Iterable[tuple[str, np.ndarray]]
) -> list[Readings]:
    """Read each of a long table's `variables` from the column `value`, as numbers or as text."""
    parsed, found, tolerated = table.parsed(value, measured=True), [], [np.empty(0, np.uint32)]
    wrong = np.zeros(len(table), bool)
    wrong[parsed.wrong] = True
    for name, rows in variables:
        values, faults = parsed.values[rows], rows[wrong[rows]]
        digits = np.count_nonzero(~np.isnan(values))
        if len(faults) and parsed.words:
            digits -= table.take(rows).parsed(value, measured=True).words
        if _is_text(len(faults), digits):
            found.append(Readings(name, table.take(rows).categories(value), rows))
        else:
            found.append(Readings(name, values, rows))
            tolerated.append(faults)
    _tolerate(table, value, parsed, np.sort(np.concatenate(tolerated)))
    return found


def _counts_rows(values: np.ndarray, table: Table) -> bool:
    """Return whether a column looks like row numbers.

    They may be in any order, and some may have been filtered out or be in another shard.
    """
    if len(values) < _FEWEST_COUNTED or not (values == values.round()).all():
        return False
    return bool(
        values.min() >= 0
        and values.max() <= 2 * max(len(values), int(table.lines.max()))
        and len(np.unique(values)) == len(values)
    )


def _is_text(other_cells: int, numbers: int | np.integer) -> bool:
    return bool(other_cells > numbers)


def _tolerate(table: Table, column: str, parsed: ParsedNumbers, wrong: np.ndarray) -> None:
    """Give a notice of a few cells that are not numbers, or raise an error if there are many."""
    what = f"have no number in {column}, which counts as missing"
    fix = "In site.toml, such words can be listed under missing."
    table.tolerate(wrong, what, lambda row: InputError(f"{table.not_a_number(column, row)} {fix}"))
    if parsed.bounds:
        notice(
            f"{table.name}: {parsed.bounds:,} value(s) of {column} like <0.01 are "
            "read as their bound."
        )
