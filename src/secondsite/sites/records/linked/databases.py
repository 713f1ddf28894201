"""Recognise MIMIC-III, MIMIC-IV and eICU, and lay a user's settings over their descriptions."""

import math
import tomllib
from collections.abc import Mapping
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from secondsite.notices import keep_notices
from secondsite.sites.records.description import DATABASES, Description, stay_description
from secondsite.sites.records.dictionary import EITHER, RATE, Entry
from secondsite.sites.records.levels import as_written, variable_of
from secondsite.sites.records.linked.tables import Folder, table_name
from secondsite.sites.records.units import rate_unit
from secondsite.tables.durations import hours_of
from secondsite.tables.sieve import Wanted

_PUBLISHED = Path(__file__).with_name("published")


def shipped_text(name: str) -> str:
    """Return a database's description, with the units and ranges that all three share."""
    return "\n".join((_PUBLISHED / f"{file}.toml").read_text("utf-8") for file in (name, "shared"))


def database_in(path: Path) -> str | None:
    """Return the database whose table of stays, with its id, and another table are in a folder."""
    folder = Folder(path)
    present = {table_name(file): file for file in folder.files}
    for name, stays in DATABASES.items() if len(present) > 1 else ():
        if stays not in present:
            continue
        settings = tomllib.loads(shipped_text(name))
        if any(
            table["file"] in present
            for table in (*settings.get("joins", ()), *settings["measurements"])
        ):
            with keep_notices(quietly=True):
                first = next(folder.in_chunks(present[stays], stays, Wanted(())))
            if first.find(settings["columns"]["id"]):
                return name
    return None


def with_database(description: Description, given: Mapping[str, Entry]) -> Description:
    """Fill in the description of the database that is named, or that the folder holds.

    The user's settings come first. The rates, and those under [columns], [units], [ranges] and
    [rename], are laid over the database's one by one. `given` is what `how_given` says of a model,
    which may have learned a setting of the ventilator as a measurement.
    """
    data, name = description.data, description.published
    if not (name or description.stays) and isinstance(data, str | PathLike) and Path(data).is_dir():
        name = database_in(Path(data))
    if not name:
        return description
    settings: dict[str, Any] = {
        key: getattr(description, key) for key in description.model_fields_set
    }
    settings["columns"] = description.columns.model_dump(exclude_none=True)
    shipped = tomllib.loads(shipped_text(name))
    if description.horizon or description.columns.prediction_time or description.at == math.inf:
        del shipped["at"], shipped["length"]
    elif description.at is not None:
        shipped["length"] = max(description.at, hours_of(shipped["length"]))
    no_rates = {key for key, entry in given.items() if entry.given not in (RATE, EITHER)}
    no_rates |= {name.casefold() for name in description.amounts}
    drugs = set[str]()
    if description.measurements:  # the user's own tables may have these in any unit
        drugs = {name.casefold() for name, unit in shipped["units"].items() if rate_unit(unit)}
        del shipped["rates"]
    for key in ("columns", "units", "ranges", "rename", "rates"):
        by_user = settings.get(key, {})
        replaced = {name.casefold() for name in by_user} | (no_rates if key == "rates" else drugs)
        if key == "ranges":  # a shipped range is in the shipped unit
            replaced |= {name.casefold() for name in description.units}
        settings[key] = {
            k: v for k, v in shipped.get(key, {}).items() if k.casefold() not in replaced
        }
        settings[key] |= by_user
    merged = stay_description(name, shipped | settings | {"published": name})
    merged._bare = tuple(key for key in description.model_fields_set if description.is_bare(key))
    for key in {"stays", "joins", "measurements"} - description.model_fields_set:
        tables = getattr(merged, key)
        for table in [tables] if key == "stays" else tables:
            table._shipped = True
    return _for_its_variables(merged, description)


def _for_its_variables(merged: Description, given: Description) -> Description:
    """Drop the database's units and ranges of variables that the user's settings leave out."""
    joined = (table.variables for table in (merged.stays, *merged.joins) if table)
    listed = chain(*joined, *(table.variables for table in merged.measurements))
    used = set(filter(merged.uses, listed))
    used |= {"Age"} if merged.columns.birth and merged.uses("Age") else set()
    update = {
        key: {
            name: value
            for name, value in getattr(merged, key).items()
            if name in used or variable_of(as_written(name)) in used or name in getattr(given, key)
        }
        for key in ("units", "ranges", "rename", "rates")
    }
    return merged.model_copy(update=update)
