"""Find which column of a table has each role, such as the id, the time or the label."""

from secondsite.errors import InputError
from secondsite.sites.records.description import Description
from secondsite.sites.records.layouts.template import template
from secondsite.tables.names import PATIENT_NAMES
from secondsite.tables.table import Table

STAY_TIME_ROLES = ("start", "end", "event_time", "prediction_time")
USUAL_NAMES = {
    "id": ("stay_id", "icustay_id", "id", "stay", "recordid"),
    "time": ("time", "iculos", "charttime", "timestamp"),
    "label": ("label", "sepsislabel"),
    "patient": PATIENT_NAMES,
    "variable": ("variable", "parameter"),
    "unit": ("unit", "units", "valueuom", "uom", "unit_source_value"),
}


class UnknownLayout(InputError):
    """The columns of a table were not recognised. `template` is a `site.toml` to start from."""

    def __init__(self, message: str, template: str) -> None:
        super().__init__(message)
        self.template = template


def find_role(table: Table, description: Description, role: str) -> str | None:
    """Return the column that the description names for a role, or else one with a usual name."""
    named = getattr(description.columns, role)
    ignored = {name.casefold() for name in description.ignore if role != "id"}
    if role == "time" and description.columns.follow_up:  # which is often called time
        ignored.add(description.columns.follow_up.casefold())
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
        raise UnknownLayout(str(error), template(table, USUAL_NAMES)) from None
