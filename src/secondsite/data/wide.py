"""A table with a row for each stay and time step, and a column for each variable."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from secondsite.data import splits
from secondsite.data.grid import Rows, require_size, to_grid
from secondsite.data.labels import binary_labels
from secondsite.data.stays import Stays
from secondsite.data.tables import Table
from secondsite.errors import InputError, listed
from secondsite.notices import notice

PATIENT_NAMES = ("patient", "patient_id", "patientid", "subject", "subject_id", "person_id", "mrn")
_ID_NAME = r"(?i).*[_ .]id|(record|stay|encounter|admission)id|mrn"


def read_wide(
    table: Table, positive: str | None, by: Sequence[str]
) -> tuple[Stays, np.ndarray | None]:
    """The stays, and the part of each if the table has a `split` column."""
    fix = "A table of stays needs the columns id and time, and label to train on it."
    id_column, clock = table.require("id", fix), table.require("time", fix)
    label, split = table.find("label"), table.find("split")
    patient = next(filter(None, map(table.find, PATIENT_NAMES)), None)
    groups = pl.DataFrame([table.groups(c) for c in dict.fromkeys(map(table.require, by))])
    words = [column.name for column in groups if not column.dtype.is_numeric()]  # are no inputs
    others = [
        c for c in table.cells.columns if c not in (id_column, clock, label, patient, split, *words)
    ]
    require_size(table.source, len(table), len(others))

    row_ids = table.filled_text(id_column)
    ids = row_ids.unique().sort()
    stay = ids.search_sorted(row_ids).to_numpy().astype(np.int64)
    patients = _by_stay(table, patient, table.filled_text(patient), stay) if patient else ids
    columns = _variables(table, others, several_stays=len(ids) > 1)
    variables, values = tuple(columns), np.column_stack(list(columns.values()))
    labels = binary_labels(table, label, positive) if label else np.full(len(table), np.nan)
    rows = Rows(stay, table.numbers(clock), labels, values, variables, clock, table.where)
    stays = to_grid(table.name, ids, patients, rows)
    if by:
        order = np.argsort(rows.time, kind="stable")
        stays = stays.with_groups(groups[order], stay[order])
    return stays, _own_split(table, split, stay, patients) if split else None


def _variables(table: Table, others: list[str], several_stays: bool) -> dict[str, np.ndarray]:
    """Ids and row numbers are no inputs: in a file sorted by outcome they give the label away."""
    kept = {}
    for column in others:
        if not re.fullmatch(_ID_NAME, column):
            numbers = table.numbers(column)
            if not (several_stays and len(table) >= 20 and (np.diff(numbers) == 1).all()):
                kept[column] = numbers.astype(np.float32)
    if ids := [column for column in others if column not in kept]:
        notice(f"{table.name}: left out, as ids or row numbers: {listed(ids)}.")
    if not kept:
        raise InputError(f"{table.source} has no variables. Add a column for each measurement.")
    return kept


def _by_stay(table: Table, column: str, cells: pl.Series, stay: np.ndarray) -> pl.Series:
    """The one value that each stay has in a column."""
    first = cells.gather(np.unique(stay, return_index=True)[1])
    if len(differing := (first.gather(stay) != cells).arg_true()):
        raise InputError(
            f"{table.where(differing[0])}: {column} changes within a stay. "
            "Give each stay an id of its own."
        )
    return first


def _own_split(table: Table, column: str, stay: np.ndarray, patients: pl.Series) -> np.ndarray:
    names = table.filled_text(column).str.to_lowercase()
    if len(unknown := (~names.is_in(list(splits.PART_NAMES))).arg_true()):
        raise InputError(
            f"{table.where(unknown[0])}: {column} is {names[unknown[0]][:40]!r}. "
            "Make it train, tune or test."
        )
    parts = _by_stay(table, column, names.replace_strict(splits.PART_NAMES), stay)
    return splits.own_split(table.source, patients, parts)
