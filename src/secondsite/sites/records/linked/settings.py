"""The settings of each linked table in `site.toml`, which docs/guides/raw-tables.md explains."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from secondsite.sites.settings import Bounds, Hours, StrictSettings, Word, Words
from secondsite.tables.durations import TimeUnit, bare_number


def _by_name(value: object) -> object:
    """A list of names stands for variables that keep those names."""
    names = [value] if isinstance(value, str) else value
    return {name: name for name in names} if isinstance(names, list | tuple) else value


class File(StrictSettings):
    """Where a table is."""

    file: Any  # a path within the site's folder, or a data frame
    sheet: str | None = None


class _Table(File):
    filter: dict[str, Bounds | Words] = Field(default_factory=dict)
    exclude: dict[str, Bounds | Words] = Field(default_factory=dict)
    optional_columns: Words = ()  # a setting that names one which is absent is not applied
    # A description that ships with the package lists values and items that few exports have all of.
    _shipped: bool = PrivateAttr(False)

    @property
    def is_shipped(self) -> bool:
        return self._shipped


class StaticTable(_Table):
    """A table whose rows describe whole stays."""

    variables: Annotated[dict[str, Word], BeforeValidator(_by_name)] = Field(default_factory=dict)


class StayTable(StaticTable):
    """The table that has a row for each stay."""

    until: Words = ()  # columns of times, such as that of death, which end a stay before its end
    youngest: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None


class Join(StaticTable):
    """A table that has at most one row for each stay, such as that of its patient."""

    key: str
    on: str | None = None  # the stays' column that `key` matches, if it has another name
    optional: bool = False


class Dictionary(File):
    """A table that says what each item code means."""

    item: str
    variable: str
    unit: str | None = None
    optional: bool = False


class Specimen(StrictSettings):
    """The item whose row gives the kind of a specimen, and the kinds that some variables need."""

    item: Word
    keep: Annotated[Words, Field(min_length=1)]
    variables: Annotated[Words, Field(min_length=1)]
    key: str | None = None  # by default, a specimen's rows have the same key and time
    value: str | None = None  # by default, the table's own column of values


class Measurements(_Table):
    """A wide or a long table of measurements."""

    key: str
    on: str | None = None
    optional: bool = False
    time: str
    date: str | None = None
    known: str | None = None  # when each value became known
    end: str | None = None  # when each rate ends
    stopped: dict[str, Bounds | Words] = Field(default_factory=dict)  # rows that end a rate
    weight: Words = ()  # columns of kilograms, here or among the stays', or a number of them
    time_unit: TimeUnit | None = None
    day_first: bool | None = None
    zone: str | None = None
    lookback: Hours | None = None
    item: str | None = None  # this and `value` make it a long table
    value: str | None = None
    text: Words = ()  # columns that may give a limit, such as >150, where `value` is empty
    unit: str | None = None
    dictionary: Dictionary | None = None
    specimen: Specimen | None = None
    fractions: Words = ()  # variables in percent, whose values up to 1 are fractions
    # Each variable's items, or a wide table's columns. They may be grouped by their unit.
    variables: Annotated[dict[str, dict[str, Words] | Words], BeforeValidator(_by_name)] = Field(
        default_factory=dict
    )

    _bare_lookback: bool = PrivateAttr(False)

    @model_validator(mode="wrap")
    @classmethod
    def _with_bare_lookback(cls, given: Any, build: Callable[[Any], Self]) -> Self:
        built = build(given)
        if isinstance(given, dict):
            built._bare_lookback = bare_number(given.get("lookback")) is not None
        return built

    @property
    def has_bare_lookback(self) -> bool:
        return self._bare_lookback

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.item) != bool(self.value) or (
            not self.item and (self.unit or self.text or self.dictionary or self.specimen)
        ):
            raise ValueError("a long table needs both item and value")
        listed = {name.casefold() for name in self.variables}
        for setting, name in self.named_variables():
            if listed and name.casefold() not in listed:
                raise ValueError(f"{setting} names {name!r}, which is not under its variables")
        return self

    def named_variables(self) -> Iterator[tuple[str, str]]:
        """Yield each variable that another setting than `variables` names, after that setting."""
        yield from (("fractions", name) for name in self.fractions)
        yield from (("specimen", name) for name in self.specimen.variables) if self.specimen else ()

    def listed_items(self) -> Iterator[tuple[str, str, str | None]]:
        """Yield each listed item or column, with its variable and its unit."""
        for variable, items in self.variables.items():
            by_unit = items.items() if isinstance(items, dict) else [(None, items)]
            yield from ((item, variable, unit) for unit, codes in by_unit for item in codes)
