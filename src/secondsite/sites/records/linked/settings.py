"""The settings of each linked table in `site.toml`, which docs/guides/raw-tables.md explains."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from secondsite.sites.settings import Bounds, Hours, StrictSettings, Word, Words
from secondsite.tables.durations import TimeUnit


def _by_name(value: object) -> object:
    """A list of names stands for variables that keep those names."""
    names = [value] if isinstance(value, str) else value
    return {name: name for name in names} if isinstance(names, list | tuple) else value


class _Table(StrictSettings):
    file: Any  # a path within the site's folder, or a data frame
    filter: dict[str, Bounds | Words] = Field(default_factory=dict)
    exclude: dict[str, Bounds | Words] = Field(default_factory=dict)


class StayTable(_Table):
    """The table that has a row for each stay."""

    variables: Annotated[dict[str, Word], BeforeValidator(_by_name)] = Field(default_factory=dict)


class Join(StayTable):
    """A table that has at most one row for each stay, such as that of its patient."""

    key: str
    on: str | None = None  # the stays' column that `key` matches, if it has another name
    optional: bool = False


class Dictionary(StrictSettings):
    """A table that says what each item code means."""

    file: Any
    item: str
    variable: str
    unit: str | None = None
    optional: bool = False


class Measurements(_Table):
    """A wide or a long table of measurements."""

    key: str
    on: str | None = None
    optional: bool = False
    time: str
    date: str | None = None
    time_unit: TimeUnit | None = None
    day_first: bool | None = None
    zone: str | None = None
    lookback: Hours | None = None
    item: str | None = None  # this and `value` make it a long table
    value: str | None = None
    unit: str | None = None
    dictionary: Dictionary | None = None
    # Each variable's items, or a wide table's columns. They may be grouped by their unit.
    variables: Annotated[dict[str, dict[str, Words] | Words], BeforeValidator(_by_name)] = Field(
        default_factory=dict
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.item) != bool(self.value) or (
            not self.item and (self.unit or self.dictionary)
        ):
            raise ValueError("a long table needs both item and value")
        return self

    def listed_items(self) -> Iterator[tuple[str, str, str | None]]:
        """Yield each listed item or column, with its variable and its unit."""
        for variable, items in self.variables.items():
            by_unit = items.items() if isinstance(items, dict) else [(None, items)]
            yield from ((item, variable, unit) for unit, codes in by_unit for item in codes)
