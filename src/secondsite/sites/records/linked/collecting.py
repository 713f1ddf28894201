"""Gather each variable's values from all tables, and keep only those that a time step can hold."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.grid import MAX_STEPS, MAX_VARIABLES, SLACK
from secondsite.sites.records.raw import Readings
from secondsite.sites.records.stays import VISIT, Step
from secondsite.sites.records.variables import is_dose, usable_values

BATCH_ROWS = 2_000_000  # values that wait before they are thinned out


@dataclass
class Collector:
    """Takes frames with the columns `variable`, `stay`, `hours`, `value`, `text` and `unit`.

    `variable` is what `number` gives, and `text` is null where the value is a plain number. Memory
    grows with the steps of the stays, and not with the rows of the tables.
    """

    description: Description
    step: Step
    names: list[str] = field(default_factory=list)
    _numbers: dict[str, int] = field(default_factory=dict)
    _waiting: list[pl.DataFrame] = field(default_factory=list)
    _lead_of_words: Counter[str] = field(default_factory=Counter)  # over numbers, by variable
    _kept: list[list[pl.DataFrame]] = field(default_factory=list)

    def number(self, variable: str) -> int:
        """Return a variable's number. From now on the site has it, even with no value."""
        if (key := variable.casefold()) not in self._numbers:
            if len(self.names) == MAX_VARIABLES:
                raise InputError(
                    f"The tables have over {MAX_VARIABLES:,} variables, which is the limit. List "
                    "those that the model needs under variables in site.toml."
                )
            self._numbers[key] = len(self.names)
            self.names.append(variable)
            self._kept.append([])
        return self._numbers[key]

    def add(self, values: pl.DataFrame) -> None:
        self._waiting.append(values)
        if sum(map(len, self._waiting)) >= BATCH_ROWS:
            self._thin_out()

    def _thin_out(self) -> None:
        waiting, self._waiting = self._waiting, []
        each = pl.concat(waiting).partition_by("variable", as_dict=True) if waiting else {}
        for (number,), measured in each.items():
            name, measured = self.names[number], measured.drop("variable")
            self._lead_of_words[name] += 2 * int(measured["value"].is_nan().sum()) - len(measured)
            self._kept[number].append(self._last_of_each_step(name, measured, as_text=False))

    def readings(self, source: str) -> Iterator[tuple[Readings, np.ndarray, np.ndarray]]:
        """Yield each variable's readings, with the stay and the hour of each. Their `rows` are
        left for the caller to set. A value from before the stay counts at hour 0."""
        self._thin_out()
        wrong = {}
        for name, parts in zip(self.names, self._kept, strict=True):
            if not parts:
                yield Readings(name, np.empty(0), slice(0)), np.empty(0, np.uint32), np.empty(0)
                continue
            measured = pl.concat(parts)
            parts.clear()
            if as_text := self._is_text(name, measured):
                numbers = pl.col("value").fill_nan(None).cast(pl.String).str.strip_suffix(".0")
                measured = measured.with_columns(
                    text=pl.col("text").cast(pl.String).fill_null(numbers)
                )
            elif count := measured["value"].is_nan().sum():
                wrong[name] = count
            measured = self._last_of_each_step(name, measured, as_text=as_text)
            values = measured["text"] if as_text else measured["value"].to_numpy()
            found = Readings(name, values, slice(0), units=None if as_text else _units(measured))
            # Earlier hours keep their order, within what the grid allows for rounding errors.
            hours, step = measured["hours"].to_numpy(), 1.0 if self.step == VISIT else self.step
            early = SLACK * step / 2 * hours / (1 + np.abs(hours))
            yield found, measured["stay"].to_numpy(), np.where(hours < 0, early, hours)
        if wrong:
            counts = listed((f"{count:,} of {name}" for name, count in wrong.items()), 20)
            notice(
                f"{source}: these values are not numbers, and count as missing: {counts}. If a "
                "variable's words are categories, list it under categorical in site.toml."
            )

    def _is_text(self, name: str, measured: pl.DataFrame) -> bool:
        """What is declared or known of a variable comes first. Otherwise most values decide."""
        words, levels = measured["value"].is_nan().sum(), self.description.known_levels(name)
        if self.description.is_categorical(name):
            spelled = measured["text"].drop_nulls().unique().cast(pl.String)
            yes_or_no = spelled.cast(pl.Float64, strict=False).has_nulls()
            return bool(words or (yes_or_no and not levels & {"0", "1"}))
        numeric = levels == {""} or self.description.has_range_or_unit(name)
        return not numeric and self._lead_of_words[name] > 0

    def _last_of_each_step(
        self, name: str, measured: pl.DataFrame, *, as_text: bool
    ) -> pl.DataFrame:
        """Drop each value that a later one replaces in its step.

        A value that will count as missing replaces none, and stays to be counted in a notice.
        """
        if self.step == VISIT or is_dose(name, self.description):
            return measured
        usable, hours = np.ones(len(measured), bool), measured["hours"].to_numpy()
        if not as_text:
            usable = usable_values(
                name, measured["value"].to_numpy(), _units(measured), self.description
            )
        step = np.ceil(hours / self.step - SLACK).clip(0, MAX_STEPS).astype(np.int64)
        cell = measured["stay"].to_numpy().astype(np.int64) * (MAX_STEPS + 1) + step
        rows = pl.DataFrame({"cell": cell, "hours": np.where(usable, hours, -np.inf)})
        latest = rows.select(pl.max("hours").over("cell")).to_series().to_numpy()
        return measured.filter(~usable | (hours == latest))


def _units(measured: pl.DataFrame) -> pl.Series | None:
    return measured["unit"] if measured["unit"].count() else None
