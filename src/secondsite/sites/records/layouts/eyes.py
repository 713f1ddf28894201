"""Give each eye a record of its own, in tables whose id is that of the person."""

from dataclasses import replace

import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.layouts.roles import find_role, require_role
from secondsite.tables.table import Table

_SIDES = {"R": "OD", "RE": "OD", "RIGHT": "OD", "L": "OS", "LE": "OS", "LEFT": "OS"}


def by_eye(
    main: Table, static: Table | None, outcomes: Table | None, description: Description
) -> tuple[Table, Table | None, Table | None, Description]:
    """Return the tables with an id for each eye, and the description that reads them so.

    The person becomes the patient, so that both eyes stay in one part. A row of another table that
    has no column for the eye holds for both. Without `eye` in the description, nothing changes.
    """
    if not (named := description.columns.eye):
        _note_two_eyes(main, description)
        return main, static, outcomes, description
    patient = None if description.columns.id else find_role(main, description, "patient")
    person = find_role(main, description, "id") or patient or require_role(main, description, "id")
    eye = main.require(named)
    name = f"{person} with {eye}"
    eyes = pl.DataFrame([main.ids(person), _sides(main, eye)]).drop_nulls().unique()
    if len(many := eyes.filter(pl.len().over(person) > 2)):
        raise InputError(
            f"{main.source}: {eye} has more than two values for one {person}, among "
            f"{listed(many[eye].unique().sort())}. Write each side in one way."
        )

    def keyed(table: Table) -> Table:
        ids = table.ids(table.require(person))
        if not table.find(eye):
            rows = ids.alias(person).to_frame().with_row_index("\0row")
            both = rows.join(eyes, person, "left").sort("\0row", eye)
            table = table.take(both["\0row"].to_numpy())
            ids, sides = both[person], both[eye].fill_null("?")
        else:
            sides = _sides(table, table.require(eye))
        key = (ids + " " + sides).alias(name)
        return replace(table, cells=table.cells.with_columns(key))

    owner = find_role(main, description, "patient") or person
    roles = description.columns.model_copy(update={"id": name, "patient": owner})
    ignored = (*description.ignore, eye, *([person] if person != owner else []))
    own = description.model_copy(update={"columns": roles, "ignore": ignored})
    return keyed(main), static and keyed(static), outcomes and keyed(outcomes), own


def _sides(table: Table, column: str) -> pl.Series:
    return table.categories(column).str.to_uppercase().replace(_SIDES)


def _note_two_eyes(table: Table, description: Description) -> None:
    """Give a notice if a column that looks like the eye changes within the records of a table."""
    eye, stay = table.find("eye", "laterality"), find_role(table, description, "id")
    if not (eye and stay and find_role(table, description, "time")):
        return
    if table.cells.n_unique([stay, eye]) > table.cells.n_unique(stay):
        notice(
            f"{table.name}: {eye} changes within one {stay}, whose rows are read as one record. If "
            f"they are two eyes, name {eye} as eye under [columns] in site.toml."
        )
