"""Write a `site.toml` to start from, for a table whose columns have unknown names."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import polars as pl

from secondsite.tables.labels import PLAIN, canonical
from secondsite.tables.table import Table
from secondsite.tables.times import looks_dated

# Patterns for a column's name, in lower case and with single spaces between its words.
_NUMBER = "( ?(id|no|nr|number))?"
_NAMES = {
    "patient": rf"^(patient|subject|person|mrn){_NUMBER}$",
    "id": rf"^(icu ?)?(stay|encounter|admission|visit|case|episode){_NUMBER}$",
    "label": r"\b(label|outcome|sepsis|death|died|mortal|event|target)",
    "time": r"\b(time|hour|date|offset|when)",
}
_FOLLOW_UP = r"follow ?up( time| days| months| years)?|futime"
MOST_LISTED = 100  # variables


def template(table: Table, usual: Mapping[str, Sequence[str]]) -> str:
    """Return the text of a `site.toml` with a guess for each role, which the user must check.

    `usual` has the names, by role, that are recognised without guessing.
    """
    roles = _guesses(table, usual)
    columns = [
        f"{role} = {_quoted(roles[role])}" if role in roles else f'# {role} = ""'
        for role in ("id", "time", "label", "patient")
    ]
    horizon = []
    if "follow_up" in roles:
        columns.append(f"follow_up = {_quoted(roles['follow_up'])}")
        horizon = [
            '# time_unit = "days"   # of the follow-up',
            '# horizon = "1y"   # the time by which the risk is wanted',
            "# competing = []   # the labels of a competing event",
        ]
    left = [name for name in table.cells.columns if name not in roles.values()]
    return "\n".join(
        [
            "# A starting site.toml: save it beside the data, as any .toml, and check each guess.",
            f"data = {_quoted(Path(table.source).name)}",
            _positive(table, roles.get("label")),
            *horizon,
            '# step = "1h"',
            "# predictors = []   # the variables to keep; by default, all",
            "# treatments = []   # variables that are given, not measured",
            "",
            "[columns]",
            *columns,
            '# variable = ""   # these two for a table with a row for each measurement',
            '# value = ""',
            "",
            "[rename]   # to the names that the other sites use",
            *(f'# {_quoted(name)} = ""' for name in left[:MOST_LISTED]),
            "",
            "[units]",
            '# Temp = "F to C"',
        ]
    )


def _guesses(table: Table, usual: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """Guess the column of each role from its name or, failing that, from its content."""
    found = {role: column for role in _NAMES if (column := table.find(*usual[role]))}
    cells, names = table.cells, table.cells.columns

    def guess(role: str, likely: Iterable[str]) -> None:
        if role not in found and (
            column := next((c for c in likely if c not in found.values()), "")
        ):
            found[role] = column

    named = partial(named_like, table)
    guess("follow_up", (c for c in names if re.fullmatch(_FOLLOW_UP, _words(c))))
    guess("patient", named("patient"))
    guess("id", named("id"))
    if "id" not in found and "patient" in found:
        found["id"] = found.pop("patient")
    first = (c for c in names[:1] if c != table.find("site"))
    guess("id", (c for c in first if not (cells[c].has_nulls() or _dated(cells[c]))))
    guess("label", (c for c in named("label") if cells[c].drop_nulls().n_unique() <= 2))
    times = [*named("time"), *(name for name in names if _dated(cells[name]))]
    if (stay := found.get("id")) and (stays := cells[stay].n_unique()) < len(cells):
        pairs = {c: cells[[stay, c]].n_unique() for c in (*times, *names[:5]) if c != stay}
        times = [c for c in times if pairs.get(c, 0) > stays]  # it changes within a stay
        times += [c for c, count in pairs.items() if count == len(cells)]
    guess("time", times)
    return found


def named_like(table: Table, role: str) -> list[str]:
    """Return the columns whose names suggest this role."""
    return [name for name in table.cells.columns if re.search(_NAMES[role], _words(name))]


def _words(name: str) -> str:
    """Split a name such as `PatientID` or `patient_id` into words in lower case."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def _dated(cells: pl.Series) -> bool:
    return cells.dtype.is_temporal() or (cells.dtype == pl.String and looks_dated(cells))


def _positive(table: Table, label: str | None) -> str:
    """Return the line for `positive`, which lists the labels if they are not 0 and 1."""
    values = table.categories(label).drop_nulls().unique().sort().to_list() if label else []
    if len(values) == 2 and not {canonical(value) for value in values} <= set(PLAIN):
        return f'# positive = ""   # the label of the event: {" or ".join(map(_quoted, values))}'
    return '# positive = "yes"   # the label of the event, if labels are not 0 and 1'


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
