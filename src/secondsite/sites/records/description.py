"""The settings of `site.toml` for a cohort, for stays and for visits.

docs/guides/your-data.md explains them, and docs/guides/raw-tables.md those of linked tables.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import date, datetime
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
import polars as pl
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from secondsite.errors import InputError
from secondsite.sites.photos.files import on_disk
from secondsite.sites.records.dictionary import BY_NAME, UNTIL_CHANGED, ColumnType, Declared, Entry
from secondsite.sites.records.levels import level_of, variable_of
from secondsite.sites.records.linked.settings import Join, Measurements, StayTable
from secondsite.sites.records.stays import VISIT, Step, Target
from secondsite.sites.settings import (
    Bounds,
    Hours,
    SiteSettings,
    StrictSettings,
    Word,
    Words,
    as_hours,
    as_list,
    read_toml,
    validated,
)
from secondsite.tables.durations import TimeUnit, bare_number, two_meanings
from secondsite.tables.names import PATIENT_NAMES, normalised

# The databases whose descriptions ship with the package, each with its table of stays.
DATABASES = {"mimic3": "icustays", "mimic4": "icustays", "eicu": "patient"}

T = TypeVar("T")
LARGEST = float(np.finfo(np.float32).max)
_DURATIONS = ("step", "length", "at", "horizon")
OF_VARIABLES = ("predictors", "units", "ranges", "categorical", "amounts", "treatments", "rates")
USUAL_NAMES = {
    "id": ("stay_id", "icustay_id", "id", "stay", "recordid"),
    "time": ("time", "iculos", "charttime", "timestamp"),
    "label": ("label", "sepsislabel"),
    "patient": PATIENT_NAMES,
    "variable": ("variable", "parameter"),
    "unit": ("unit", "units", "valueuom", "uom", "unit_source_value"),
}  # of the other roles, the usual name is the role's
# No column has one of these roles by its name alone, if a published equation reads it.
_OF_STAYS = ("time", "date", "end", "event_time", "prediction_time", "variable", "value", "split")
ONE_KIND_OF_OUTCOME = "horizon is for an event time, and at is for an outcome by stay: give one"


def database_name(name: str) -> str:
    """Return a database's name as `DATABASES` has it, which MIMIC-IV is too."""
    plain = re.sub(r"[\W_]", "", name.casefold()).replace("iii", "3").replace("iv", "4")
    if plain not in DATABASES:
        raise ValueError(f"no database is called {name!r}; they are {', '.join(DATABASES)}")
    return plain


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


def _no_number(value: object) -> object:
    """Refuse a year alone, which would be taken for the seconds since 1970."""
    if isinstance(value, int | float) or (isinstance(value, str) and value.strip().isdigit()):
        raise ValueError(f"{value} is no date: write it as in 2021-01-01")
    return value


def _as_rates(value: object) -> object:
    """Return the hours for which each rate stays in force. One in a list runs until changed."""
    if not isinstance(value, dict):
        return dict.fromkeys(TypeAdapter(Words).validate_python(value), math.inf)
    for name, time in value.items():
        if time != math.inf and bare_number(time) is not None:
            raise ValueError(f'give the time of {name} a unit, as in "{time}h"')
    return {name: math.inf if t == UNTIL_CHANGED else as_hours(t) for name, t in value.items()}


def _as_prediction_time(value: object) -> object:
    """Return the hours, which are infinite for each stay's "last" step."""
    return math.inf if isinstance(value, str) and value == "last" else as_hours(value)


Rates = Annotated[dict[str, Annotated[float, Field(gt=0)]], BeforeValidator(_as_rates)]
Date = Annotated[date | datetime, BeforeValidator(_no_number)]


class ColumnNames(StrictSettings):
    """The site's own name for each column that has a role."""

    id: str | None = None
    time: str | None = None
    date: str | None = None
    label: str | None = None
    patient: str | None = None
    split: str | None = None
    variable: str | None = None
    value: str | None = None
    unit: str | None = None
    start: str | None = None
    end: str | None = None
    event_time: str | None = None
    prediction_time: str | None = None
    site: str | None = None
    birth: str | None = None
    age_year: str | None = None
    eye: str | None = None
    image: str | None = None
    follow_up: str | tuple[str, ...] | None = None  # of several, the first that is filled counts
    entry: str | None = None  # when follow-up begins, if that is after its time 0

    @property
    def follow_ups(self) -> tuple[str, ...]:
        return (self.follow_up,) if isinstance(self.follow_up, str) else self.follow_up or ()

    def by_name(self) -> dict[str, str]:
        """Return the role of each column that is named here, by its name in lower case."""
        named = self.model_dump(exclude_none=True, exclude={"follow_up"})
        pairs = [*((name, "follow_up") for name in self.follow_ups), *map(reversed, named.items())]
        return {name.casefold(): role for name, role in pairs}


_ROLE_NAMES = {n for role in ColumnNames.model_fields for n in USUAL_NAMES.get(role, (role,))}
_ROLE_NAMES -= {"iculos"}  # which is both the time and a variable


class Description(SiteSettings):
    """The settings of a site of stays. docs/guides/your-data.md explains each of them."""

    table_kinds: ClassVar = {"stays": StayTable, "joins": Join, "measurements": Measurements}

    data: Any  # each of these three is a path or a data frame
    static: Any = None
    outcomes: Any = None
    images: Annotated[Path, AfterValidator(on_disk)] | None = None
    skip_unusable: bool = False
    published: Annotated[str, AfterValidator(database_name)] | None = None
    stays: StayTable | None = None
    joins: tuple[Join, ...] = ()
    measurements: tuple[Measurements, ...] = ()
    name: str | None = None
    simulated: bool = False
    encoding: str | None = None
    sheet: str | dict[Literal["data", "static", "outcomes"], str] | None = None
    columns: ColumnNames = ColumnNames()

    positive: Word | tuple[Word, ...] | None = None
    at: Annotated[float, BeforeValidator(_as_prediction_time), Field(gt=-math.inf)] | None = None
    horizon: Hours | None = None
    competing: Words = ()

    step: Annotated[Step, BeforeValidator(as_step)] | None = None
    length: Hours | None = None
    time_unit: TimeUnit = "hours"
    day_first: bool | None = None
    zone: str | None = None
    oldest: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None

    predictors: Words = ()
    treatments: Words = ()
    rates: Rates = Field(default_factory=dict)
    amounts: Words = ()
    categorical: Words = ()
    ignore: Words = ()
    missing: Annotated[tuple[float | str, ...], BeforeValidator(as_list)] = ()
    rename: dict[str, str] = Field(default_factory=dict)
    units: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False, strict=True)] | str] = Field(
        default_factory=dict
    )
    ranges: dict[str, tuple[float, float]] = Field(default_factory=dict)

    filter: dict[str, Bounds | Words] = Field(default_factory=dict)
    since: Date | None = None
    before: Date | None = None
    periods: tuple[Date, ...] = ()

    _known: dict[str, set[str]] = PrivateAttr(default_factory=dict)  # no setting; see `beside`
    _entries: dict[str, Entry] = PrivateAttr(default_factory=dict)
    _given: Mapping[str, Entry] = PrivateAttr(default_factory=dict)
    _decided: Mapping[tuple[str, str], ColumnType] = PrivateAttr(default_factory=dict)
    _borrows_positive: bool = PrivateAttr(False)
    _bare: tuple[str, ...] = PrivateAttr(())  # the durations that were given with no unit
    _followed: Target | None = PrivateAttr(None)  # see `following`
    _borrows_unit: bool = PrivateAttr(False)
    _for_published: bool = PrivateAttr(False)
    _declared: Declared = PrivateAttr(Declared())

    @model_validator(mode="wrap")
    @classmethod
    def _with_bare_durations(cls, given: Any, build: Callable[[Any], Self]) -> Self:
        built = build(given)
        if isinstance(given, dict):
            built._bare = tuple(k for k in _DURATIONS if bare_number(given.get(k)) is not None)
        return built

    def require_clear_durations(self, source: str) -> None:
        """Refuse a bare duration, which could be in hours or in the unit of the site's times."""
        each = [(key, getattr(self, key), self.time_unit) for key in self._bare]
        each += [
            ("lookback", table.lookback, table.time_unit or self.time_unit)
            for table in self.measurements
            if table.has_bare_lookback
        ]
        for key, value, unit in each:
            if value and unit != "hours":
                raise InputError(
                    f"{source}: {key} = {value:g} {two_meanings(value, 'hours', unit)}"
                )

    def beside(self, known: Collection[str], dictionary: Iterable[Entry] = ()) -> Self:
        """Return a copy that reads its columns as a model, or the sites before it, know them.

        `known` are their variables and levels, and `dictionary` says how their columns were read.
        """
        copy, levels = self.model_copy(), defaultdict[str, set[str]](set)
        for name in known:
            levels[variable_of(name).casefold()].add(level_of(name).casefold())
        ranked = sorted(dictionary, key=lambda entry: not entry.variable)[::-1]
        copy._entries = {entry.variable.casefold(): entry for entry in ranked if entry.variable}
        for entry in ranked:  # a name that is known as a variable's stays that
            if (key := entry.column.casefold()) not in levels or entry.variable.casefold() == key:
                copy._entries[key] = entry
        copy._known = dict(levels)
        return copy

    def with_given(self, given: Mapping[str, Entry]) -> Self:
        """Return a copy that knows `how_given` a model, or the sites before it, have each one."""
        copy = self.model_copy()
        copy._given = given
        return copy

    def known_given(self, variable: str) -> Entry | None:
        return self._given.get(self.names_of(variable)[-1])

    def known_treatments(self) -> list[tuple[str, str, float | None]]:
        """Return what the known treatments change in reading."""
        return sorted((key, e.given, e.lasts) for key, e in self._given.items() if e.given)

    def giving(self, variable: str) -> set[str]:
        """Return which of treatments, rates and amounts name a variable, or one merged with it."""
        name = self.names_of(variable)[-1]
        keys = ("treatments", "rates", "amounts")
        return {
            key for key in keys if any(self.names_of(n)[-1] == name for n in getattr(self, key))
        }

    def lasting(self, variable: str) -> float | None:
        """Return the hours that `rates` gives a variable, or one that is merged with it."""
        name = self.names_of(variable)[-1]
        return next((h for n, h in self.rates.items() if self.names_of(n)[-1] == name), None)

    def with_declared(self, declared: Declared) -> Self:
        """Return a copy that reads a formula's columns as if it listed them itself."""
        copy = self.model_copy()
        copy._declared = declared
        return copy

    def for_published(self) -> Self:
        """Return a copy for a published equation. It reads no column that nobody has named, and
        does not take the equation's unit of time for its own."""
        copy = self.model_copy()
        copy._for_published = True
        return copy

    @property
    def is_for_published(self) -> bool:
        return self._for_published

    def known_entry(self, column: str) -> Entry | None:
        """Return how a model, or a site before this one, has read a column of this name."""
        return self._entries.get(column.casefold())

    def replayed(self) -> list[object]:
        """Return what the known entries change in reading, apart from the variables' types."""
        found: list[object] = []
        for key, entry in sorted(self._entries.items()):
            renamed = {old: new for old, new in entry.levels.items() if old.casefold() != new}
            role = entry.type in ("id", "patient") and not getattr(self.columns, entry.type)
            changes = (
                not self.missing and entry.missing,
                not self.rename and (renamed or self.new_name(key).casefold() != key),
                not self.setting(self.units, key) and entry.unit,
                role and key not in USUAL_NAMES[entry.type],
                entry.variable and key in _ROLE_NAMES and not self.declaring(key),
            )
            found += [(key, changes)] if any(changes) else []
        return found

    def with_types(self, decided: Mapping[tuple[str, str], ColumnType]) -> Self:
        """Return a copy for one part of a large table, whose types the whole has decided."""
        copy = self.model_copy()
        copy._decided = decided
        return copy

    def decided(self, table: str, variable: str) -> ColumnType | None:
        return self._decided.get((table, variable.casefold()))

    def with_positive(self, positive: str | None) -> Self:
        """Return a copy with a command's `positive`, unless the site names its own."""
        if positive is None or self.positive is not None:
            return self
        copy = self.model_copy(update={"positive": positive})
        copy._borrows_positive = True
        return copy

    @property
    def has_positive(self) -> bool:
        """Whether the site names its own `positive`. A command's may be another site's word."""
        return self.positive is not None and not self._borrows_positive

    def sheet_of(self, table: str) -> str | None:
        """Return the sheet of the table `data`, `static` or `outcomes`."""
        sheets = self.sheet if isinstance(self.sheet, dict) else {"data": self.sheet}
        return next((sheet for role, sheet in sheets.items() if role == table), None)

    def is_bare(self, duration: str) -> bool:
        return duration in self._bare

    def at_horizon(self, hours: float) -> Self:
        copy = self.model_copy(update={"horizon": hours})
        copy._bare = tuple(key for key in self._bare if key != "horizon")
        return copy

    @property
    def followed(self) -> Target | None:
        """The outcome of the model or of the sites before this one, if that has follow-up."""
        return self._followed

    def following(self, target: Target | None) -> Self:
        """Return a copy that knows how those read their follow-up. A cohort that names no unit
        takes theirs, since it has no other times."""
        unit = target.time_unit if target and not target.timed else ""
        borrows = bool(unit and not self.has_time_unit)
        copy = self.model_copy(update={"time_unit": unit} if borrows else {})
        copy._followed, copy._borrows_unit = target, borrows
        return copy

    @property
    def has_time_unit(self) -> bool:
        """Whether the site names its own `time_unit`."""
        return "time_unit" in self.model_fields_set and not self._borrows_unit

    def known_levels(self, variable: str) -> set[str]:
        """Return the categories that a variable is known to have. The empty one means a number."""
        return self._known.get(self.names_of(variable)[-1], set())

    def declaring(self, variable: str) -> set[str]:
        """Return the settings that name a variable, by its own name or its new one."""
        names = set(self.names_of(variable))
        return {
            key
            for key in OF_VARIABLES
            if names & {name.casefold() for name in getattr(self, key)}
            or names & getattr(self._declared, key, set())
        } | {"rename" for old in self.rename if old.casefold() == variable.casefold()}

    def is_variable(self, column: str) -> bool:
        """Return whether a column is declared or known to be a variable, whatever it is called."""
        entry = self.known_entry(column)
        return bool(self.declaring(column) - {"rename"} or (entry and entry.variable))

    def names_for(self, role: str) -> list[str]:
        """Return the names by which a column may have a role that the site has named none for.

        A column that is ignored, is a variable or has another role does not. Only the id and the
        patient may be one column, and the outcomes may have a column of their own called time.
        """
        if self._for_published and role in _OF_STAYS:
            return []
        named, ignored = self.columns.by_name(), {name.casefold() for name in self.ignore}
        who, names = ("id", "patient"), [*USUAL_NAMES.get(role, (role,))]
        if role in who:
            names += [key for key, entry in self._entries.items() if entry.type == role]

        def is_free(name: str) -> bool:
            if name in named:
                in_outcomes = role == "time" and named[name] in ("event_time", "prediction_time")
                return in_outcomes or (role in who and named[name] in who)
            if role == "label" or name == "iculos":  # the latter is the time and a variable
                entry = self.known_entry(name) if role == "label" else None
                return not (name in ignored or (entry and entry.variable))
            if role in ("variable", "value", "unit"):
                return not (name in ignored or self.declaring(name))
            return not (self.is_variable(name) or (name in ignored and role != "id"))

        return list(filter(is_free, names))

    @property
    def patient_columns(self) -> set[str]:
        """The column that is named as the patient, or else any that is known to be that by more
        than its name. All are in lower case."""
        if self.columns.patient:
            return {self.columns.patient.casefold()}
        known = self._entries.items()
        return {key for key, e in known if e.type == "patient" and e.reason != BY_NAME}

    def new_name(self, variable: str) -> str:
        """Return a variable's name after `rename`. If that lacks it, a known new name holds too,
        unless the values under that name were converted."""
        key = normalised(variable).casefold()
        for old, new in self.rename.items():
            if old.casefold() == key:
                return new
        entry = self._entries.get(key)
        replays = entry and entry.variable and not entry.converted and not self.rename
        if entry and replays and entry.variable.casefold() != key:
            return entry.variable
        return normalised(variable)

    def names_of(self, variable: str) -> list[str]:
        """Return a variable's own name and then any new one, in lower case."""
        return list(dict.fromkeys([variable.casefold(), self.new_name(variable).casefold()]))

    def keeps(self, variable: str) -> bool:
        """Return whether `predictors` lists a variable, by its own or its new name, or is empty."""
        names = self.names_of(variable)
        if self._for_published:
            renames = any(old.casefold().startswith(f"{names[0]}=") for old in self.rename)
            named = renames or self.declaring(variable) or (self.oldest and "age" in names)
            return bool(named or self.known_levels(variable))
        return not self.predictors or any(name.casefold() in names for name in self.predictors)

    def uses(self, variable: str) -> bool:
        """Return whether a variable is kept and is not ignored."""
        return self.keeps(variable) and all(
            n.casefold() != variable.casefold() for n in self.ignore
        )

    def setting(self, values: Mapping[str, T], variable: str) -> T | None:
        """Return what one of the settings has for a variable, under its old name or its new one."""
        by_name = {name.casefold(): value for name, value in values.items()}
        return next((by_name[name] for name in self.names_of(variable) if name in by_name), None)

    def is_code(self, values: np.ndarray) -> np.ndarray:
        """Return the mask of the numbers that stand for a missing value."""
        codes = [code for code in self.missing if not isinstance(code, str)]
        return np.isin(values, np.clip(codes, -LARGEST, LARGEST).astype(values.dtype))

    @property
    def missing_words(self) -> list[str]:
        return [word for word in self.missing if isinstance(word, str)]

    @property
    def selects_by_date(self) -> bool:
        return bool(self.since or self.before or self.periods)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """Refuse settings that contradict each other, and an unknown time zone."""
        if self.columns.event_time and self.columns.follow_up:
            raise ValueError("give an event_time or a follow_up, and not both")
        if self.columns.event_time and (self.at is not None or self.columns.prediction_time):
            raise ValueError(ONE_KIND_OF_OUTCOME)
        if self.columns.event_time and not self.horizon:
            raise ValueError('an event time needs a horizon, such as horizon = "12h"')
        if self.skip_unusable and not self.images:
            raise ValueError("skip_unusable is for photographs, but no folder of images is named")
        left_out = {name.casefold() for name in self.ignore}
        if both := [name for name in self.predictors if name.casefold() in left_out]:
            raise ValueError(f"{both[0]} is listed under both predictors and ignore")
        if both := [name for name in self.rates if "amounts" in self.giving(name)]:
            raise ValueError(f"{both[0]} is listed under both rates and amounts")
        if backwards := [name for name, (low, high) in self.ranges.items() if not low <= high]:
            raise ValueError(f"the range of {backwards[0]} must be [lowest, highest]")
        if self.images and self.step not in (None, VISIT):
            raise ValueError('photographs belong to visits: set step = "visit"')
        linked = self.stays or self.published
        if linked and (self.images or self.columns.eye or self.columns.image):
            raise ValueError("images and eyes are for one table with a row for each visit")
        if (self.joins or self.measurements) and not linked:
            raise ValueError("joins and measurements need [stays], the table with a row for each")
        if linked and (self.static is not None or self.outcomes is not None):
            raise ValueError("beside [stays], list static and outcomes under [[joins]]")
        if linked and self.sheet:
            raise ValueError("beside [stays], each table names its own sheet")
        in_folder = isinstance(self.data, str | PathLike) and Path(self.data).is_dir()
        for key in ("static", "outcomes"):
            if self.sheet_of(key) and getattr(self, key) is None and not in_folder:
                raise ValueError(f"sheet names one for {key}, so name its workbook as {key} too")
        of_rows = self.columns.model_dump(include={"time", "date", "variable", "value", "unit"})
        if linked and (role := next((role for role in of_rows if of_rows[role]), None)):
            raise ValueError(f"beside [stays], each table of measurements names its own {role}")
        for zone in {self.zone, *(table.zone for table in self.measurements)} - {None}:
            try:
                pl.Series([datetime(2000, 1, 1)]).dt.replace_time_zone(zone)
                ZoneInfo(str(zone))
            except (pl.exceptions.PolarsError, ZoneInfoNotFoundError, ValueError):
                raise ValueError(
                    f'zone {zone!r} is unknown: give one like "Europe/Paris"'
                ) from None
        return self


def read_description(path: Path) -> Description:
    """Read a `site.toml`. If it has tables or a step, the data is beside it by default."""
    settings = read_toml(path, ("data", "static", "outcomes", "images"))
    if "terms" in settings:
        raise InputError(f"{path} is an equation, where a site is needed. Give the model first.")
    in_folder = settings.keys() & {"stays", "published", "measurements", "images", "step"}
    beside = {"data": path.parent} if in_folder else {}
    return stay_description(str(path), beside | settings)


def stay_description(source: str, settings: dict[str, Any]) -> Description:
    return validated(source, settings, Description, ColumnNames, "guides/your-data.md")
