"""Read a table's variables: one from each column if it is wide, or row by row if it is long."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.progress import tracked
from secondsite.sites.records.column_types import ID_NAME, Tally, typed
from secondsite.sites.records.description import Description
from secondsite.sites.records.dictionary import BY_NAME, HIDDEN, NUMBER, UNUSED, VARIABLES, Entry
from secondsite.sites.records.grid import require_size
from secondsite.sites.records.identifiers import are_id_numbers, are_id_words, is_row_number
from secondsite.sites.records.rates import zero_stops
from secondsite.sites.records.raw import Readings
from secondsite.tables.names import places_in
from secondsite.tables.table import Table

ADDED_UNIT = f"_{HIDDEN}unit"  # ends the name of a column of units that is not in the user's table
_UNIT_ENDINGS = ("_unit", "_units", "_uom", " unit", " units", ADDED_UNIT)
_NEEDS = {
    "unit": "that is for a long table, and a wide one names it after its variable, as in Temp_unit",
    "date": "that is for times of day, and the times here need none",
    "image": "no folder of images is given",
}
_HEAD = 1000  # rows that show at once that most columns are no identifier


def column_entries(
    tables: Iterable[Table],
    roles: Mapping[tuple[str, str], str],
    reasons: Mapping[tuple[str, str], str],
    usual_reason: str,
    description: Description,
) -> list[Entry]:
    """Return an entry for each column, and refuse one that was named for a role in vain.

    `roles` and `reasons` say, by a table's source and its column, what role that has been read in
    or why it is not used. The entries of the variables replace theirs later.
    """
    declared, entries = description.columns.by_name(), []
    added = description.columns.id if description.columns.eye else None  # by `by_eye`
    for table in tables:
        for column in (
            name for name in table.cells.columns if HIDDEN not in name and name != added
        ):
            if role := roles.get((table.source, column)):
                why = "site.toml names it" if column.casefold() in declared else BY_NAME
                if why == BY_NAME and column.casefold() in description.patient_columns:
                    why = "it is known as the patient"
            else:
                why = reasons.get((table.source, column), usual_reason)
            entries.append(Entry(column, table.name, role or UNUSED, why))
    read = {column.casefold() for _, column in roles}
    for key, role in declared.items():
        if key not in read and role not in ("birth", "age_year") and not description.published:
            raise InputError(
                f"{entries[0].table}: {key} is named as {role} under [columns], but "
                f"{_NEEDS.get(role, 'this site has no use for that')}. Remove that line."
            )
    return entries


def column_readings(
    table: Table,
    columns: list[str],
    description: Description,
    stay: np.ndarray,
    *,
    static: bool = True,
) -> list[Readings]:
    """Read these columns of a wide table or a `static` one, whose rows belong to these stays.

    A column that is no variable, such as an identifier, gives readings without values.
    """
    require_size(table.source, len(table), len(columns))
    found = []
    for column in tracked(f"Reading {table.name}", columns):
        tally, values, wrong = Tally(temporal=True), np.empty(0), np.empty(0, np.int64)
        dtype = table.cells[column].dtype
        if not dtype.is_temporal() or (dtype == pl.Duration and description.is_variable(column)):
            parsed = table.parsed(column, measured=True)
            values = parsed.values
            text = table.text(column).gather(parsed.odd) if len(parsed.odd) else pl.Series([])
            tally = Tally.of(values, *zero_stops(column, values, parsed.odd, text, description))
            wrong = parsed.wrong[np.isnan(values[parsed.wrong])]
            if dtype == pl.String and "categorical" in description.declaring(column):
                tally = replace(tally, merges=_merges(table.categories(column), values))
            tally = replace(tally, identifies=_identifies(table, column, values, tally, stay))
        tally = replace(tally, named_as_id=bool(re.fullmatch(ID_NAME, column)))
        tally = replace(tally, categorical=column in table.categorical)
        kind = typed(table.name, column, tally, description)
        one = Readings(column, values, stay if static else slice(None), static)
        if kind.type not in VARIABLES:
            one = replace(one, values=np.empty(0), rows=slice(0))
        elif kind.from_text:
            one = replace(one, values=table.categories(column))
        else:
            if kind.type == NUMBER and not kind.placeholders:
                _tolerate(table, column, wrong, tally.has_bands_or_codes)
            if unit := table.find(*(column + ending for ending in _UNIT_ENDINGS)):
                one = replace(one, units=table.categories(unit))
        found.append(replace(one, table=table.name, type=kind, tally=tally))
    return found


def _merges(text: pl.Series, values: np.ndarray) -> bool:
    """Tell whether codes with decimals, such as 250.0 and 250.00, would be one as numbers."""
    numbers = np.unique(values[read := ~np.isnan(values)])
    return bool((numbers % 1).any() and text.filter(read).n_unique() > len(numbers))


def _identifies(
    table: Table, column: str, values: np.ndarray, tally: Tally, stay: np.ndarray
) -> bool:
    """Tell whether a column's values identify its rows, or its stays or their patients."""
    if 2 * tally.count("words") > tally.filled:
        rows = pl.DataFrame({"stay": stay, "text": table.categories(column)}).drop_nulls()
        return tally.has_many_levels and are_id_words(rows.unique()["text"])
    head = values[:_HEAD]
    if column.casefold() == "iculos" or (head != head.round())[~np.isnan(head)].any():
        return False
    if len(np.unique(head)) == len(head) and is_row_number(values, int(table.lines.max(initial=0))):
        return True
    known = np.flatnonzero(~np.isnan(values))
    by_stay = np.full(stay.max(initial=0) + 1, np.nan)
    by_stay[stay[known]] = values[known]
    if len(known) > len(by_stay) and (by_stay[stay[known]] == values[known]).all():
        return are_id_numbers(by_stay)
    return (len(known) <= len(by_stay) or len(np.unique(head)) == len(head)) and are_id_numbers(
        values
    )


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
    wrong, odd = np.zeros((2, len(table)), bool)
    wrong[parsed.wrong], odd[parsed.odd], coded = True, True, False
    text = table.text(value) if len(parsed.odd) else pl.Series([])
    units = table.categories(unit) if unit else None
    for name, rows in variables:
        values, places = parsed.values[rows], np.flatnonzero(odd[rows])
        cells = text.gather(rows[places])
        tally = Tally.of(values, *zero_stops(name, values, places, cells, description))
        kind = typed(table.name, name, tally, description)
        one = Readings(name, values, rows, table=table.name, long=True, type=kind, tally=tally)
        if kind.type not in VARIABLES:
            one = replace(one, values=np.empty(0), rows=slice(0))
        elif kind.from_text:
            one = replace(one, values=table.take(rows).categories(value))
        else:
            one = replace(one, units=None if units is None else units.gather(rows))
            if kind.type == NUMBER and not kind.placeholders:
                tolerated.append(rows[wrong[rows] & np.isnan(values)])
                coded |= tally.has_bands_or_codes
        found.append(one)
    _tolerate(table, value, np.sort(np.concatenate(tolerated)), coded)
    return found


def _tolerate(table: Table, column: str, wrong: np.ndarray, coded: bool) -> None:
    """Give a notice of a few cells that are not numbers, or raise an error if there are many."""

    def error(row: int) -> InputError:
        fault = str(table.not_a_number(column, row))
        if not coded:
            return InputError(f"{fault} In site.toml, such words can be listed under missing.")
        return InputError(
            f"{fault.removesuffix(' Correct or empty the cell.')} If it is a band or a code, list "
            "the variable under categorical in site.toml. If not, write it as a number."
        )

    table.tolerate(wrong, f"have no number in {column}, which counts as missing", error)
