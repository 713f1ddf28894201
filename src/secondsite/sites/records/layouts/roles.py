"""Find which column of a table has each role, such as the id, the time or the label.

For a table whose columns have unknown names, write a `site.toml` of guesses to start from.
"""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import polars as pl

from secondsite.errors import InputError
from secondsite.sites.records.description import Description
from secondsite.tables.labels import PLAIN, canonical
from secondsite.tables.names import PATIENT_NAMES, toml_value
from secondsite.tables.table import Table
from secondsite.tables.times import looks_dated

STAY_TIME_ROLES = ("start", "end", "event_time", "prediction_time")
USUAL_NAMES = {
    "id": ("stay_id", "icustay_id", "id", "stay", "recordid"),
    "time": ("time", "iculos", "charttime", "timestamp"),
    "label": ("label", "sepsislabel"),
    "patient": PATIENT_NAMES,
    "variable": ("variable", "parameter"),
    "unit": ("unit", "units", "valueuom", "uom", "unit_source_value"),
}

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


class UnknownLayout(InputError):
    """The columns of a table were not recognised. `template` is a `site.toml` to start from."""

    def __init__(self, message: str, template: str) -> None:
        super().__init__(message)
        self.template = template


def find_role(table: Table, description: Description, role: str) -> str | None:
    """Return the column that the description names for a role, or else one with a usual name."""
    named = getattr(description.columns, role)
    ignored = {name.casefold() for name in description.ignore if role != "id"}
    if role == "time":  # the follow-up is often called time
        ignored.update(map(str.casefold, description.columns.follow_ups))
    usual = (name for name in USUAL_NAMES.get(role, (role,)) if name not in ignored)
    return table.find(named) if named else table.find(*usual)


def require_role(table: Table, description: Description, role: str) -> str:
    """Return the column that has a role, or raise an error that carries a starting `site.toml`."""
    if column := find_role(table, description, role):
        return column
    if named := getattr(description.columns, role):
        return table.require(named)
    fix = "Name it in a site.toml; `secondsite inspect` prints one to start from."
    if role == "id" and (time := find_role(table, description, "time")):
        fix += f" If each row is a patient, list {time} under ignore there."
    try:
        return table.require(role, fix)
    except InputError as error:
        raise UnknownLayout(str(error), template(table)) from None


def template(table: Table) -> str:
    """Return the text of a `site.toml` with a guess for each role, which the user must check."""
    roles = _guesses(table)
    columns = [
        f"{role} = {toml_value(roles[role])}" if role in roles else f'# {role} = ""'
        for role in ("id", "time", "label", "patient")
    ]
    horizon = []
    if "follow_up" in roles:
        columns.append(f"follow_up = {toml_value(roles['follow_up'])}")
        horizon = [
            '# time_unit = "days"   # of the follow-up',
            '# horizon = "1y"   # the time by which the risk is wanted',
            "# competing = []   # the labels of a competing event",
        ]
    left = [name for name in table.cells.columns if name not in roles.values()]
    return "\n".join(
        [
            "# A starting site.toml: save it beside the data, as any .toml, and check each guess.",
            f"data = {toml_value(Path(table.source).name)}",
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
            *(f'# {toml_value(name)} = ""' for name in left[:MOST_LISTED]),
            "",
            "[units]",
            '# Temp = "F to C"',
        ]
    )


def _guesses(table: Table) -> dict[str, str]:
    """Guess the column of each role from its name or, failing that, from its content."""
    found = {role: column for role in _NAMES if (column := table.find(*USUAL_NAMES[role]))}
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
        return f'# positive = ""   # the label of the event: {" or ".join(map(toml_value, values))}'
    return '# positive = "yes"   # the label of the event, if labels are not 0 and 1'
