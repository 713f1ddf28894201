"""A table's variables: a column each if it is wide, or named row by row if it is long."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from secondsite.data.stays.grid import require_size
from secondsite.data.stays.raw import Readings
from secondsite.data.tables.codes import places_in
from secondsite.data.tables.numbers import Parsed
from secondsite.data.tables.table import Table
from secondsite.errors import InputError, listed
from secondsite.notices import notice

_ID_NAME = r"(?i)(.*[_ .])?id|(record|stay|encounter|admission)id|mrn"
_FEWEST_COUNTED = 20  # rows, for a column that counts them to be more than chance


def column_readings(
    table: Table, columns: list[str], rows: np.ndarray | None = None
) -> list[Readings]:
    """The columns of a wide table or, with the `rows` of stays that they are for, a static one.

    Ids and row numbers are no inputs: in a file sorted by outcome they give the label away.
    """
    require_size(table.source, len(table), len(columns))
    found, ids, dates = [], [], []
    for column in columns:
        if re.fullmatch(_ID_NAME, column):
            ids.append(column)
        elif table.cells[column].dtype.is_temporal():
            dates.append(column)
        else:
            parsed = table.parsed(column, measured=True)
            if column.casefold() != "iculos" and _counts_rows(parsed.values, table):
                ids.append(column)
                continue
            values: np.ndarray | pl.Series = parsed.values
            if _is_text(
                len(parsed.wrong), np.count_nonzero(~np.isnan(parsed.values)) - parsed.words
            ):
                values = table.categories(column)
            else:
                _excuse(table, column, parsed, parsed.wrong)
            found.append(
                Readings(column, values, slice(None) if rows is None else rows, rows is not None)
            )
    for kind, names in {"ids or row numbers": ids, "dates or durations": dates}.items():
        if names:
            notice(f"{table.name}: left out, as {kind}: {listed(names)}.")
    return found


def rows_by_name(names: pl.Series) -> Iterator[tuple[str, np.ndarray]]:
    """Each variable of a long table and its rows. Spellings that differ in case are one."""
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
    parsed, found, excused = table.parsed(value, measured=True), [], [np.empty(0, np.uint32)]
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
            excused.append(faults)
    _excuse(table, value, parsed, np.sort(np.concatenate(excused)))
    return found


def _counts_rows(values: np.ndarray, table: Table) -> bool:
    """In any order, and though some rows were left out or lie in another shard."""
    if len(values) < _FEWEST_COUNTED or not (values == values.round()).all():
        return False
    return bool(
        values.min() >= 0
        and values.max() <= 2 * max(len(values), int(table.lines.max()))
        and len(np.unique(values)) == len(values)
    )


def _is_text(other_cells: int, numbers: int | np.integer) -> bool:
    return bool(other_cells > numbers)


def _excuse(table: Table, column: str, parsed: Parsed, wrong: np.ndarray) -> None:
    what = f"have no number in {column}, which counts as missing"
    fix = "In site.toml, such words can be listed under missing."
    table.excuse(wrong, what, lambda row: InputError(f"{table.not_a_number(column, row)} {fix}"))
    if parsed.bounds:
        notice(
            f"{table.name}: {parsed.bounds:,} value(s) of {column} like <0.01 are "
            "read as their bound."
        )
