"""Which column of a table plays which role."""

import json
from pathlib import Path

import polars as pl

from secondsite.data.description import Description
from secondsite.data.tables import Table
from secondsite.data.times import looks_dated
from secondsite.errors import InputError

PATIENT_NAMES = ("patient", "patient_id", "patientid", "subject", "subject_id", "person_id", "mrn")
MOMENTS = ("start", "end", "event_time", "prediction_time")
USUAL_NAMES = {
    "id": ("stay_id", "icustay_id", "id", "stay", "recordid"),
    "time": ("time", "iculos", "charttime", "timestamp"),
    "label": ("label", "sepsislabel"),
    "patient": PATIENT_NAMES,
    "variable": ("variable", "parameter"),
}
_GUESSES = {
    "id": ("stay", "encounter", "admission", "visit", "case", "episode", "id", "nr", "no"),
    "time": ("time", "hour", "date", "offset", "when"),
    "label": ("label", "outcome", "sepsis", "death", "died", "mortal", "event", "target"),
    "patient": ("patient", "subject", "person", "mrn"),
}


class UnknownLayout(InputError):
    """A table whose columns have other names. `template` is a `site.toml` to start from."""

    def __init__(self, message: str, template: str) -> None:
        super().__init__(message)
        self.template = template


def find_role(table: Table, description: Description, role: str) -> str | None:
    """The column that the description names for a role, or else one with a usual name."""
    named = getattr(description.columns, role)
    ignored = {name.casefold() for name in description.ignore if role != "id"}
    usual = (name for name in USUAL_NAMES.get(role, (role,)) if name not in ignored)
    return table.find(named) if named else table.find(*usual)


def require_role(table: Table, description: Description, role: str) -> str:
    if column := find_role(table, description, role):
        return column
    if named := getattr(description.columns, role):
        return table.require(named)
    try:
        return table.require(
            role, "Name it in a site.toml; `secondsite inspect` prints one to start from."
        )
    except InputError as error:
        raise UnknownLayout(str(error), template(table)) from None


def template(table: Table) -> str:
    """A description with guesses for the roles, to be checked by the user."""
    left, lines = list(table.cells.columns), []
    for role in ("patient", "time", "label", "id"):
        likely = [c for word in _GUESSES[role] for c in left if word in c.casefold()]
        if role == "time":
            likely += [
                c for c in left if table.cells[c].dtype.is_temporal() or _dated(table.cells[c])
            ]
        if guess := table.find(*USUAL_NAMES[role]) or next(iter(likely), None):
            left = [column for column in left if column != guess]
        line = f"{role} = {json.dumps(guess or '', ensure_ascii=False)}"
        lines.append(line if guess else f"# {line}")
    return "\n".join(
        [
            "# A starting site.toml: save it beside the data, and check each guess.",
            f"data = {json.dumps(Path(table.source).name, ensure_ascii=False)}",
            '# positive = "yes"   # the label of the event, if labels are not 0 and 1',
            '# step = "1h"',
            "",
            "[columns]",
            *reversed(lines),
            '# variable = ""   # these two for a table with a row for each measurement',
            '# value = ""',
            "",
            "[rename]   # to the names that the model knows",
            *(f'# {json.dumps(name, ensure_ascii=False)} = ""' for name in left[:100]),
        ]
    )


def _dated(cells: pl.Series) -> bool:
    return cells.dtype == pl.String and looks_dated(cells)
