"""Keep only the values that a time step can hold, and gather each variable's from all tables."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import Exclusion, notice
from secondsite.sites.records.column_types import Tally, column_type, typed
from secondsite.sites.records.description import Description
from secondsite.sites.records.dictionary import NUMBER, VARIABLES, Entry
from secondsite.sites.records.grid import MAX_STEPS, MAX_VARIABLES, SLACK
from secondsite.sites.records.rates import zero_stops
from secondsite.sites.records.raw import Readings
from secondsite.sites.records.stays import VISIT, Step
from secondsite.sites.records.variables import is_dose, usable_values
from secondsite.tables.numbers import USUAL_CODES

BATCH_ROWS = 2_000_000  # values that wait before they are thinned out
_NO_VALUES = pl.DataFrame(
    schema={"stay": pl.UInt32, "hours": pl.Float64, "value": pl.Float64}
    | dict.fromkeys(("text", "unit"), pl.Categorical)
)


@dataclass(frozen=True)
class Account:
    """What is known of a table of measurements, besides its values."""

    table: str
    long: bool  # whether the names of its variables come from its cells
    tallies: dict[str, Tally]  # of each variable's values, before any was dropped
    entries: list[Entry]  # of its columns
    ignored: list[str]  # the names under `ignore` that are among its columns or its items
    notices: list[str]
    exclusions: list[Exclusion]


@dataclass(frozen=True)
class Collected:
    """The values of one table, before it is decided which variables are categories."""

    values: list[pl.DataFrame]  # of each variable in `account.tallies`
    account: Account


@dataclass
class Collector:
    """Takes frames with the columns `variable`, `stay`, `hours`, `value`, `text` and `unit`.

    `variable` is what `number` gives, and `text` is null where the value is a plain number. Rates
    may have the hour of their end as `until`. Memory grows with the steps of the stays, and not
    with the rows of the table.
    """

    description: Description
    step: Step
    _names: list[str] = field(default_factory=list)
    _places: dict[str, int] = field(default_factory=dict)
    _waiting: list[pl.DataFrame] = field(default_factory=list)
    _tallies: dict[str, Tally] = field(default_factory=dict)
    _kept: dict[int, list[pl.DataFrame]] = field(default_factory=dict)

    def number(self, variable: str) -> int:
        """Return a variable's number. From now on the site has it, even with no value."""
        if (key := variable.casefold()) not in self._places:
            if len(self._names) == MAX_VARIABLES:
                raise InputError(
                    f"The tables have over {MAX_VARIABLES:,} variables, which is the limit. List "
                    "those that the model needs under variables in site.toml."
                )
            self._places[key] = len(self._names)
            self._names.append(variable)
            self._tallies[variable] = Tally()
        return self._places[key]

    def add(self, values: pl.DataFrame) -> None:
        self._waiting.append(values)
        if sum(map(len, self._waiting)) >= BATCH_ROWS:
            self._thin_out()

    def finished(self) -> tuple[list[pl.DataFrame], dict[str, Tally]]:
        """Return the values and the tally of each variable."""
        self._thin_out()
        parts = (self._kept.pop(number, [_NO_VALUES]) for number in range(len(self._names)))
        return list(map(pl.concat, parts)), self._tallies

    def _thin_out(self) -> None:
        waiting, self._waiting = self._waiting, []
        each = pl.concat(waiting).partition_by("variable", as_dict=True) if waiting else {}
        for (number,), measured in each.items():
            name, measured = self._names[number], measured.drop("variable")
            odd, text = measured["text"].is_not_null().arg_true(), measured["text"].drop_nulls()
            values = measured["value"].to_numpy(writable=True)
            rest = zero_stops(name, values, odd.to_numpy(), text, self.description)
            self._tallies[name] += Tally.of(values, *rest)
            measured = measured.with_columns(value=values)
            kept = _last_of_each_step(name, measured, self.description, self.step, as_text=False)
            self._kept.setdefault(number, []).append(kept)


def gathered(
    listed_names: Iterable[str],
    tables: list[Collected],
    description: Description,
    step: Step,
    source: str,
) -> Iterator[tuple[Readings, np.ndarray, np.ndarray]]:
    """Yield each variable's readings from all tables, with the stay and the hour of each.

    Their `rows` are left for the caller to set. A value from before the stay counts at hour 0.
    """
    names, parts = dict[str, str](), defaultdict[str, list[tuple[pl.DataFrame, Tally]]](list)
    accounts, wrong = defaultdict[str, list[Account]](list), {}
    for name in listed_names:
        names.setdefault(name.casefold(), name)
    of_cells = dict.fromkeys(names, False)
    for table in tables:
        for (name, tally), values in zip(table.account.tallies.items(), table.values, strict=True):
            names.setdefault(key := name.casefold(), name)
            of_cells.setdefault(key, table.account.long)
            parts[key].append((values, tally))
            accounts[key].append(table.account)
        table.values.clear()
    for key, name in names.items():
        frames, tallies = zip((_NO_VALUES, Tally()), *parts.pop(key, ()), strict=True)
        measured, tally = pl.concat(frames, how="diagonal"), sum(tallies, Tally())
        files = ", ".join(dict.fromkeys(account.table for account in accounts[key]))
        if description.published:  # its variables are many, so one notice counts all their words
            kind = column_type(name, tally, description, files or source)
        else:
            kind = typed(files or source, name, tally, description)
        if kind.type == NUMBER and tally.words and (description.published or not kind.placeholders):
            wrong[name] = tally.count("words")
        if kind.type not in VARIABLES:
            measured = _NO_VALUES
        if as_text := kind.from_text and not measured.is_empty():
            plain = pl.col("value").fill_nan(None).cast(pl.String).str.strip_suffix(".0")
            measured = measured.with_columns(text=pl.col("text").cast(pl.String).fill_null(plain))
        measured = _last_of_each_step(name, measured, description, step, as_text=as_text)
        cells = measured["text"] if as_text else measured["value"].to_numpy()
        found = Readings(name, cells, slice(0), units=None if as_text else _units(measured))
        found = replace(found, table=files, long=of_cells[key], type=kind, tally=tally)
        if "until" in measured.columns:
            found = replace(found, until=measured["until"].to_numpy())
        # Earlier hours keep their order, within what the grid allows for rounding errors.
        hours, length = measured["hours"].to_numpy(), 1.0 if step == VISIT else step
        early = SLACK * length / 2 * hours / (1 + np.abs(hours))
        yield found, measured["stay"].to_numpy(), np.where(hours < 0, early, hours)
    if wrong:
        counts = listed((f"{count:,} of {name}" for name, count in wrong.items()), 20)
        notice(
            f"{source}: these values are not numbers, and count as missing: {counts}. If a "
            "variable's words are categories, list it under categorical in site.toml."
        )


def _last_of_each_step(
    name: str, measured: pl.DataFrame, description: Description, step: Step, *, as_text: bool
) -> pl.DataFrame:
    """Drop each value that a later one replaces in its step.

    A value that will count as missing replaces none, and stays to be counted in a notice. Nor does
    one that a model may know as a code for a missing value.
    """
    if step == VISIT or "until" in measured or is_dose(name, description) or measured.is_empty():
        return measured
    usable, hours = np.ones(len(measured), bool), measured["hours"].to_numpy()
    if not as_text:
        values = measured["value"].to_numpy()
        usable = usable_values(name, values, _units(measured), description)
        usable &= ~np.isin(values, USUAL_CODES)
    place = np.ceil(hours / step - SLACK).clip(0, MAX_STEPS).astype(np.int64)
    cell = measured["stay"].to_numpy().astype(np.int64) * (MAX_STEPS + 1) + place
    rows = pl.DataFrame({"cell": cell, "hours": np.where(usable, hours, -np.inf)})
    latest = rows.select(pl.max("hours").over("cell")).to_series().to_numpy()
    return measured.filter(~usable | (hours == latest))


def _units(measured: pl.DataFrame) -> pl.Series | None:
    return measured["unit"] if measured["unit"].count() else None
