"""A `site.toml` to start from, for a table whose columns have unknown names."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import polars as pl

from secondsite.data.labels import PLAIN, canonical
from secondsite.data.tables import Table
from secondsite.data.times import looks_dated

# What a word of the column's name may start with, the likeliest first.
_WORDS = {
    "patient": ("patient", "subject", "person", "mrn"),
    "time": ("time", "hour", "date", "offset", "when"),
    "label": ("label", "outcome", "sepsis", "death", "died", "mortal", "event", "target"),
    "id": ("stay", "encounter", "admission", "visit", "case", "episode", "id$", "nr$", "no$"),
}
MOST_LISTED = 100  # variables


def template(table: Table, usual: Mapping[str, Sequence[str]]) -> str:
    """`usual` has the names that need no guess. The user must check the rest."""
    roles = _guesses(table, usual)
    columns = [
        f"{role} = {_quoted(roles[role])}" if role in roles else f'# {role} = ""'
        for role in ("id", "time", "label", "patient")
    ]
    left = [name for name in table.cells.columns if name not in roles.values()]
    return "\n".join(
        [
            "# A starting site.toml: save it beside the data, as any .toml, and check each guess.",
            f"data = {_quoted(Path(table.source).name)}",
            _positive(table, roles.get("label")),
            '# step = "1h"',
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
    """By name; and failing that, by content."""
    found = {role: column for role in _WORDS if (column := table.find(*usual[role]))}

    def guess(role: str, likely: Sequence[str]) -> None:
        fitting = (c for c in likely if c not in found.values() and _could_be(role, table, c))
        if role not in found and (column := next(fitting, None)):
            found[role] = column

    names = table.cells.columns
    for role, starts in _WORDS.items():
        guess(role, [c for s in starts for c in names if any(re.match(s, w) for w in _words(c))])
    guess("time", [name for name in names if _dated(table.cells[name])])
    if "id" not in found and "patient" in found:
        found["id"] = found.pop("patient")
    guess("id", names[:1])
    if stay := found.get("id"):
        guess("time", [c for c in names[:5] if c != stay and _tells_rows_apart(table, stay, c)])
    return found


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _could_be(role: str, table: Table, column: str) -> bool:
    cells = table.cells[column]
    if role == "label":
        return cells.drop_nulls().n_unique() <= 2
    return 2 * cells.null_count() < len(cells) and (role == "time" or not _dated(cells))


def _tells_rows_apart(table: Table, stay: str, column: str) -> bool:
    return table.cells[[stay, column]].n_unique() == len(table)


def _dated(cells: pl.Series) -> bool:
    return cells.dtype.is_temporal() or (cells.dtype == pl.String and looks_dated(cells))


def _positive(table: Table, label: str | None) -> str:
    values = table.categories(label).drop_nulls().unique().sort().to_list() if label else []
    if len(values) == 2 and not {canonical(value) for value in values} <= set(PLAIN):
        return f'# positive = ""   # the label of the event: {" or ".join(map(_quoted, values))}'
    return '# positive = "yes"   # the label of the event, if labels are not 0 and 1'


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
