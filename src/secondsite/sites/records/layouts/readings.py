"""Read a table's variables: one from each column if it is wide, or row by row if it is long."""

import re
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.progress import tracked
from secondsite.sites.records.description import Description
from secondsite.sites.records.grid import require_size
from secondsite.sites.records.raw import Readings
from secondsite.tables.names import places_in
from secondsite.tables.numbers import ParsedNumbers
from secondsite.tables.table import MAX_SKIPPED_SHARE, Table

ID_NAME = r"(?i)(.*[_ .])?id|(record|stay|encounter|admission)id|mrn"
_FEWEST_COUNTED = 20  # with fewer rows, a measurement could look like a row number by chance
_MOST_CODES = 10  # more different whole numbers than this are measurements
_MOST_PLACEHOLDERS = 10  # the ways of writing "missing" in one column
_MOST_BESIDE_WHOLE = 3  # the same beside a few whole numbers
_FEWEST_QUOTED = 10  # a rarer word may be a patient's own value, so no notice quotes it
ADDED_UNIT = "_\0unit"  # ends the name of a column of units that is not in the user's table
_UNIT_ENDINGS = ("_unit", "_units", "_uom", " unit", " units", ADDED_UNIT)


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
            kind = _kind(table, column, column, parsed, description)
            if kind == "text":
                values = table.categories(column)
            elif kind == "numbers":
                _tolerate(table, column, parsed, parsed.wrong)
            unit = table.find(*(column + ending for ending in _UNIT_ENDINGS))
            units = table.categories(unit) if unit and kind != "text" else None
            place = slice(None) if rows is None else rows
            found.append(Readings(column, values, place, rows is not None, units))
    for what, names in {"ids or row numbers": ids, "dates or durations": dates}.items():
        if names:
            notice(f"{table.name}: these columns are left out, as {what}: {listed(names)}.")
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
    table: Table,
    value: str,
    unit: str | None,
    variables: Iterable[tuple[str, np.ndarray]],
    description: Description,
) -> list[Readings]:
    """Read each of a long table's `variables` from the column `value`, as numbers or as text.

    The column `unit`, if there is one, has each value's unit.
    """
    parsed, found, tolerated = table.parsed(value, measured=True), [], [np.empty(0, np.uint32)]
    wrong, units = np.zeros(len(table), bool), table.categories(unit) if unit else None
    wrong[parsed.wrong] = True
    for name, rows in variables:
        values, faults, kind = parsed.values[rows], wrong[rows], "numbers"
        if faults.any() or description.is_categorical(name):
            events = table.take(rows)
            words = events.parsed(value, measured=True).words if parsed.words else 0
            part = ParsedNumbers(values, np.flatnonzero(faults), np.empty(0, np.int64), words)
            if (kind := _kind(events, value, name, part, description)) == "text":
                found.append(Readings(name, events.categories(value), rows))
                continue
        found.append(
            Readings(name, values, rows, units=None if units is None else units.gather(rows))
        )
        if kind == "numbers":
            tolerated.append(rows[faults])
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


def _kind(
    table: Table, column: str, name: str, parsed: ParsedNumbers, description: Description
) -> Literal["text", "numbers", "numbers beside words"]:
    """Decide what the variable `name` is, and give a notice if words count as missing in it.

    What a model or an earlier site knows of it comes first, so that a patient's values are read
    in the same way whoever else is in the file.
    """
    levels, others = description.known_levels(name), len(parsed.wrong)
    if description.is_categorical(name):
        return "text" if others or (parsed.words and not levels & {"0", "1"}) else "numbers"
    if not others:
        return "numbers"
    numbers = parsed.values[~np.isnan(parsed.values)]
    digits = len(numbers) - parsed.words
    spellings = table.text(column).gather(parsed.wrong).str.to_lowercase().unique()
    tolerable = others <= min(digits, MAX_SKIPPED_SHARE * len(table))  # so their lines are named
    if digits and not tolerable and _are_placeholders(spellings, numbers, others > digits):
        what = f"are {listed(spellings.sort(), longest=12)} in place of a number"
        what = what if others >= _FEWEST_QUOTED * len(spellings) else "are not numbers"
    elif others <= digits:
        return "numbers"
    elif levels == {""}:
        what = "are neither yes nor no" if parsed.words else "are not numbers"
        what += ", which is all that is known of it so far"
    else:
        if digits and len(spellings) <= _MOST_PLACEHOLDERS:
            notice(
                f"{table.name}: {name} holds both words and numbers, and is read as categories. If "
                "the words mean that a value is missing, list them under missing in site.toml."
            )
        return "text"
    notice(
        f"{table.name}: {others:,} value(s) of {name} {what}, and count as missing. To read them "
        "as categories, list it under categorical in the first site's site.toml."
    )
    _note_bounds(table, column, parsed)
    return "numbers beside words"


def _are_placeholders(spellings: pl.Series, numbers: np.ndarray, most_cells: bool) -> bool:
    """Tell whether these words stand for missing numbers, and are not categories like `ICU`.

    Beside small whole numbers, which may be codes, only a sign such as `n.d.` or `***` counts.
    """
    if len(spellings) > _MOST_PLACEHOLDERS:
        return False
    digit = spellings.str.contains(r"\d").any()
    if (numbers != numbers.round()).any() or len(np.unique(numbers)) > _MOST_CODES:
        return most_cells or not digit
    large = np.abs(numbers).max() > _MOST_CODES and len(spellings) <= _MOST_BESIDE_WHOLE
    return not digit and bool(large or spellings.str.contains(r"[^\w ]").all())


def _tolerate(table: Table, column: str, parsed: ParsedNumbers, wrong: np.ndarray) -> None:
    """Give a notice of a few cells that are not numbers, or raise an error if there are many."""
    what = f"have no number in {column}, which counts as missing"
    fix = "In site.toml, such words can be listed under missing."
    table.tolerate(wrong, what, lambda row: InputError(f"{table.not_a_number(column, row)} {fix}"))
    _note_bounds(table, column, parsed)


def _note_bounds(table: Table, column: str, parsed: ParsedNumbers) -> None:
    if parsed.bounds:
        notice(
            f"{table.name}: {parsed.bounds:,} value(s) of {column} like <0.01 are "
            "read as their bound."
        )
