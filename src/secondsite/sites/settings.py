"""Read a TOML file of settings, check its values, and explain its first fault in plain words."""

import tomllib
from collections.abc import Mapping, Sequence
from datetime import timedelta
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
)

from secondsite.disclosure import MIN_CELL_COUNT, MIN_PATIENTS, Limits, MinCellCount, MinPatients
from secondsite.errors import InputError, suggestion
from secondsite.tables.durations import hours_of
from secondsite.tables.files import as_utf8, read_bytes
from secondsite.tables.names import normalised

DESCRIPTION_FILE = "site.toml"

_PLACES = (
    "data",
    "static",
    "outcomes",
    "images",
    "masks",
    "parts",
    "sites",
    "external",
    "scenarios",
)


def as_hours(value: object) -> object:
    return hours_of(value) if isinstance(value, str | timedelta) else value


def _text(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else value


def as_list(value: object) -> object:
    return value if isinstance(value, list | tuple | dict) else [value]


Hours = Annotated[float, BeforeValidator(as_hours), Field(gt=0, allow_inf_nan=False)]
Word = Annotated[str, BeforeValidator(_text)]
Words = Annotated[tuple[Word, ...], BeforeValidator(as_list)]


class StrictSettings(BaseModel):
    """The base of settings that cannot be changed, and that refuse an unknown key."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    # The settings of each table of data that has a heading of its own, by that heading.
    table_kinds: ClassVar[Mapping[str, type["StrictSettings"]]] = {}


class SiteSettings(StrictSettings):
    """The settings that a site of any kind has."""

    min_patients: MinPatients = MIN_PATIENTS
    min_cell_count: MinCellCount = MIN_CELL_COUNT

    @property
    def limits(self) -> Limits:
        return Limits(self.min_patients, self.min_cell_count)


class Bounds(StrictSettings):
    """A filter that keeps the numbers from `min` to `max`, both included."""

    min: float = -float("inf")
    max: float = float("inf")


def read_toml(path: Path, paths: Sequence[str]) -> dict[str, Any]:
    """Read a TOML file. The settings named in `paths` are relative to the file's own folder."""
    text = as_utf8(str(path), read_bytes(path)).decode()
    try:
        settings = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    for key in settings.keys() & set(paths):
        if not isinstance(settings[key], str | PathLike):
            raise InputError(f"{path}: {key} must be a path, in quotes.")
        settings[key] = path.parent / settings[key]
        try:
            settings[key].exists()
        except OSError as error:
            raise InputError(
                f"{path}: {key} cannot be opened: {error.strerror}. Check it."
            ) from None
    return settings


S = TypeVar("S", bound=StrictSettings)


def validated(
    source: str, settings: dict[str, Any], kind: type[S], columns: type[StrictSettings], page: str
) -> S:
    """Check the settings against the class `kind`, and explain the first fault in plain words.

    `columns` is the class of the `[columns]` table, and is used to suggest where a misplaced key
    belongs. `page` is the page of the docs that the message points to.
    """
    try:
        as_given = {*_PLACES, *kind.table_kinds}
        paths = {key: value for key, value in settings.items() if key in as_given}
        return kind.model_validate(normalised(settings) | paths)
    except ValidationError as error:
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        place = [str(part) for part in fault["loc"][:2]]
        if place and place[0] in kind.table_kinds:
            raise InputError(
                f"{source}: {_table_fault(fault, kind)} See docs/guides/raw-tables.md."
            ) from None
        if fault["type"] == "extra_forbidden" and place[0] not in ("filter", "parts"):
            known = columns if len(place) > 1 else kind
            hint = suggestion(place[-1], known.model_fields)
            if len(place) == 1 and place[0] in columns.model_fields:
                hint = "It belongs under [columns]."
            elif len(place) > 1 and place[1] in kind.model_fields:
                hint = "It belongs above the first [heading]."
            raise InputError(f"{source}: {'.'.join(place)!r} is not a setting. {hint}") from None
        cause = fault["msg"].replace("tuple", "list").removeprefix("Value error, ").rstrip(".")
        key = f"{'.'.join(place)}: " if place else ""
        raise InputError(
            f"{source}: {key}{cause[0].lower()}{cause[1:]}. See docs/{page}."
        ) from None


def _table_fault(fault: Mapping[str, Any], kind: type[StrictSettings]) -> str:
    """Say in a sentence what is wrong in the settings of one of a site's tables."""
    heading, *rest = fault["loc"]
    place = f"[{heading}]" if heading == "stays" else f"[[{heading}]]"
    if rest and isinstance(rest[0], int):
        place += f" number {rest.pop(0) + 1}"
    elif heading != "stays":
        return f"each such table goes under a heading {place}, with two brackets."
    key = ".".join(map(str, rest[:2]))
    if fault["type"] == "missing":
        return f"{place} needs the setting {key}."
    if fault["type"] != "extra_forbidden":
        cause = fault["msg"].replace("tuple", "list").removeprefix("Value error, ").rstrip(".")
        return f"{place}: {key + ': ' if key else ''}{cause[0].lower()}{cause[1:]}."
    hint = suggestion(key, kind.table_kinds[heading].model_fields)
    if key in kind.model_fields:
        hint = "It belongs above the first [heading]."
    return f"{key!r} is not a setting of {place}. {hint}"
