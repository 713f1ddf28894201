"""The kinds of value that the settings of a `site.toml` have."""

import re
from collections.abc import Mapping
from typing import Annotated, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from secondsite.disclosure import MIN_CELL_COUNT, MIN_PATIENTS, Limits, MinCellCount, MinPatients
from secondsite.sites.records.stays import VISIT
from secondsite.tables.durations import hours_of

# The databases whose descriptions ship with the package, each with its table of stays.
DATABASES = {"mimic3": "icustays", "mimic4": "icustays", "eicu": "patient"}


def database_name(name: str) -> str:
    """Return a database's name as `DATABASES` has it, which MIMIC-IV is too."""
    plain = re.sub(r"[\W_]", "", name.casefold()).replace("iii", "3").replace("iv", "4")
    if plain not in DATABASES:
        raise ValueError(f"no database is called {name!r}; they are {', '.join(DATABASES)}")
    return plain


def as_hours(value: object) -> object:
    return hours_of(value) if isinstance(value, str) else value


def as_step(value: object) -> object:
    """Return "visit" for that word in any spelling, and otherwise a positive number of hours."""
    if isinstance(value, str) and value.strip().casefold() in ("visit", "visits"):
        return VISIT
    try:
        return TypeAdapter(Hours).validate_python(value)
    except ValidationError as error:
        raise ValueError(
            f'{error.errors()[0]["msg"].removeprefix("Value error, ")}, or "visit"'
        ) from None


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
