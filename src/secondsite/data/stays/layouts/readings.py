"""Read a table's variables: one from each column if it is wide, or row by row if it is long."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from secondsite.data.stays.description import Description
from secondsite.data.stays.grid import require_size
from secondsite.data.stays.raw import Readings
from secondsite.data.tables.codes import places_in
from secondsite.data.tables.numbers import ParsedNumbers
from secondsite.data.tables.table import Table
from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.progress import tracked

ID_NAME = r"(?i)(.*[_ .])?id|(record|stay|encounter|admission)id|mrn"
_FEWEST_COUNTED = 20  # with fewer rows, a measurement could look like a row number by chance


def column_readings(
    table: Table, columns: list[str], description: Description, rows: np.ndarray | None = None
) -> list[Readings]:
    """Read the columns of a wide table, or of a static one if `rows` gives each row's stay.

    Ids and row numbers are left out, because they give the label away in a file that is sorted by
    outcome. Columns that the user has listed as predictors are not taken for ids.
    """
    require_size(table.source, len(table), len(columns))
    found, ids, dates, chosen = [], [], [], bool(description.predictors)
    for column in tracked(f"Reading {table.name}", columns):
        if not chosen and re.fullmatch(ID_NAME, column):
            ids.append(column)
        elif table.cells[column].dtype.is_temporal():
            dates.append(column)
        else:
            parsed = table.parsed(column, measured=True)
            if not chosen and column.casefold() != "iculos" and _counts_rows(parsed.values, table):
                ids.append(column)
                continue
            values: np.ndarray | pl.Series = parsed.values
            digits = np.count_nonzero(~np.isnan(parsed.values)) - parsed.words
            if _is_text(description, column, len(parsed.wrong), digits, parsed.words):
                values = table.categories(column)
            elif len(parsed.wrong) > digits:
                _note_other_words(table, column, len(parsed.wrong))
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
    table: Table, value: str, variables: Iterable[tuple[str, np.ndarray]], description: Description
) -> list[Readings]:
    """Read each of a long table's `variables` from the column `value`, as numbers or as text."""
    parsed, found, tolerated = table.parsed(value, measured=True), [], [np.empty(0, np.uint32)]
    wrong = np.zeros(len(table), bool)
    wrong[parsed.wrong] = True
    for name, rows in variables:
        values, faults = parsed.values[rows], rows[wrong[rows]]
        matters = parsed.words and (len(faults) or description.is_categorical(name))
        words = table.take(rows).parsed(value, measured=True).words if matters else 0
        digits = np.count_nonzero(~np.isnan(values)) - words
        if _is_text(description, name, len(faults), digits, words):
            found.append(Readings(name, table.take(rows).categories(value), rows))
            continue
        found.append(Readings(name, values, rows))
        if len(faults) > digits:
            _note_other_words(table, name, len(faults))
        else:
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


def _is_text(
    description: Description, name: str, others: int, digits: int | np.integer, words: int
) -> bool:
    """Decide whether a variable is text, from its numbers, its words like yes and no, and the rest.

    What a model or an earlier site knows of it comes first, so that a patient's values are read
    in the same way whoever else is in the file.
    """
    levels = description.known_levels(name)
    if description.is_categorical(name):
        return bool(others or (words and not levels & {"0", "1"}))
    return bool(others > digits) and not (words and levels == {""})


def _note_other_words(table: Table, name: str, count: int) -> None:
    notice(
        f"{table.name}: {count:,} value(s) of {name} are neither yes nor no, which is all that is "
        "known of it so far, and count as missing. To train on them as categories, list it under "
        "categorical in the first site's site.toml."
    )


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
