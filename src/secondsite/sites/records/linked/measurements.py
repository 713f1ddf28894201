"""Read one table of measurements, chunk by chunk, and account for each of its rows."""

import re
from collections import Counter
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import exclude, keep_notices, kept_exclusions, kept_notices, notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.layouts.readings import ID_NAME
from secondsite.sites.records.layouts.roles import USUAL_NAMES
from secondsite.sites.records.linked.collecting import Collector
from secondsite.sites.records.linked.items import Items, Meaning, plain_code
from secondsite.sites.records.linked.placing import Placer, Spans
from secondsite.sites.records.linked.settings import Measurements
from secondsite.sites.records.linked.stay_tables import StayTables, unmatched
from secondsite.sites.records.linked.tables import Folder, key_text, passing
from secondsite.tables.codes import places_in
from secondsite.tables.durations import UNITS
from secondsite.tables.names import normalised
from secondsite.tables.sieve import Wanted
from secondsite.tables.table import MAX_SKIPPED_SHARE, Table
from secondsite.tables.times import TimeReader, Times, not_a_time

_UNMAPPED, _NO_STAY = "an item that is no variable", "no such stay"


class MeasurementReader:
    """Hands the values of one table to the collector."""

    def __init__(
        self,
        folder: Folder,
        source: Any,
        settings: Measurements,
        stays: StayTables,
        spans: Spans,
        collector: Collector,
    ) -> None:
        description: Description = stays.description
        self.folder, self.source, self.settings = folder, source, settings
        self.description, self.collector = description, collector
        self.name = Path(source).name if isinstance(source, str | PathLike) else "measurements"
        self.keys = stays.keys(settings, self.name)
        self.placer = Placer(
            self.name, self.keys, spans, settings.lookback or 0, stays.may_share(settings)
        )
        self.clock = TimeReader(
            UNITS[settings.time_unit or description.time_unit],
            stays.clock.day_first if settings.day_first is None else settings.day_first,
            settings.zone or description.zone,
        )
        self.items = Items(folder, settings, description)
        self._unmapped, self._lost = Counter[str](), Counter[str]()
        self._timed = self._used = 0  # the rows whose time was read, and those in a stay
        self._dated: bool | None = None  # whether the times are dates
        self._marks, self._seen = Counter[str](), set[str]()  # of decimals, and the variables
        self._untimed: InputError | None = None  # the error of the first row with no time
        self._unmatched: InputError | None = None  # the error to raise if no row has a stay

    def read(self) -> None:
        own = self.settings
        named = (
            own.key,
            own.time,
            own.date,
            own.item,
            own.value,
            own.unit,
            *own.filter,
            *own.exclude,
        )
        columns = [*filter(None, named), *(() if own.item else (c for c, *_ in own.listed_items()))]
        wanted = Wanted(
            {normalised(name).casefold() for name in columns if own.item or own.variables},
            own.item and normalised(own.item).casefold(),
            lambda item: self.items.meaning(item) is not None,
            self._unmapped,
        )
        with keep_notices(quietly=True):
            for table in self.folder.in_chunks(self.source, self.name, wanted):
                self._read_chunk(table)
            notices, exclusions = kept_notices(), kept_exclusions()
        kinds: dict[str, list[str]] = {}
        for message in notices:
            kinds.setdefault(re.sub(r"[\d, ]+", " ", message), []).append(message)
        for first, *others in kinds.values():
            notice(f"{first} Further parts of the file are like this." if others else first)
        for exclusion in exclusions:
            exclude(**vars(exclusion))
        self._account()

    def _read_chunk(self, table: Table) -> None:
        own = self.settings
        for column in filter(None, (own.key, own.time, own.date, own.value, own.unit)):
            table.require(column)
        self._marks = replace(table, other_marks=self._marks).decimal_marks
        table = replace(table, other_marks=self._marks)  # for numbers such as 1,250
        if own.item:
            table = self._with_wanted_items(table, table.require(own.item))
        table, kept = table.without(self.description.missing_words), np.ones(len(table), bool)
        for column, passes in passing(table, own):
            self._lost[f"the filter on {column}"] += int((kept & ~passes).sum())
            kept &= passes
        if own.value:
            empty = kept & table.categories(table.require(own.value)).is_null().to_numpy()
            self._lost["no value"] += int(empty.sum())
            kept &= ~empty
        if not len(table := table.take(kept)):
            return
        keys = key_text(table, table.require(own.key))
        numbers = self.placer.numbers(keys)
        self._lost[_NO_STAY] += numbers.null_count()
        if not numbers.count():
            self._unmatched = self._unmatched or unmatched(table, keys, self.keys)
            return
        table, key = table.take(numbers.is_not_null().to_numpy()), numbers.drop_nulls().to_numpy()
        times = self._times(table)
        if not len(known := np.flatnonzero(~np.isnan(times.hours))):
            return
        rows, stay, hours = self.placer.place(key[known], times[known])
        used = int(np.count_nonzero(np.bincount(rows)))
        self._lost["a time outside the stay, or after its length"] += len(known) - used
        self._used += used
        if used:
            self._hand_over(table.take(known[rows]), pl.DataFrame({"stay": stay, "hours": hours}))

    def _with_wanted_items(self, table: Table, column: str) -> Table:
        items = table.text(column).fill_null("")
        counts = items.value_counts(name="\0rows").rows()
        dropped = {item: count for item, count in counts if not self.items.meaning(item)}
        self._unmapped.update(dropped)
        self._seen |= {own.variable for item, _ in counts if (own := self.items.meaning(item))}
        return table.take(~items.is_in(list(dropped)).to_numpy()) if dropped else table

    def _times(self, table: Table) -> Times:
        """Return the rows' times, and count the rows that have none."""
        column = table.require(self.settings.time)
        times, _ = self.clock.read(table, column)
        if not times.dated:
            date = self.settings.date and table.require(self.settings.date)
            times = self.clock.with_dates(table, column, date, times).as_dates()
        if self._dated is None and not np.isnan(times.hours).all():
            self._dated = times.dated
        if times.dated != self._dated:  # a stray number among dates must not count as hours
            times = Times(np.full(len(table), np.nan))
        self._timed += len(table)
        if len(unread := np.flatnonzero(np.isnan(times.hours))):
            self._lost["no readable time"] += len(unread)
            self._untimed = self._untimed or not_a_time(table, column, unread[0])
        return times

    def _hand_over(self, table: Table, places: pl.DataFrame) -> None:
        """Give the collector the values of these rows, whose stays and hours are in `places`."""
        own = self.settings
        if own.item and own.value:
            items = table.text(table.require(own.item))
            spellings = items.unique().sort()
            meanings = [self.items.meaning(item) or Meaning(item) for item in spellings]
            column, at = table.require(own.value), places_in(spellings, items)
            self._add(table, column, meanings, at, places)
            return
        for column, meaning in self._wide_columns(table):
            self._add(table, column, [meaning], np.zeros(len(table), np.uint32), places)

    def _wide_columns(self, table: Table) -> list[tuple[str, Meaning]]:
        """Return the listed columns or, if none is, all that have no role and are no ids."""
        own = self.settings
        if own.variables:
            found = [
                (table.require(c), Meaning(name, unit)) for c, name, unit in own.listed_items()
            ]
        else:
            roles = {
                plain_code(c or "")
                for c in (own.key, own.time, own.date, *own.filter, *own.exclude)
            }
            roles |= {plain_code(c or "") for c in self.description.columns.model_dump().values()}
            roles |= {*USUAL_NAMES["label"], *USUAL_NAMES["patient"], "split", "site"}
            found = [
                (column, Meaning(column))
                for column in table.cells.columns
                if plain_code(column) not in roles and not re.fullmatch(ID_NAME, column)
            ]
        return [pair for pair in found if self.description.uses(pair[1].variable)]

    def _add(
        self,
        table: Table,
        column: str,
        meanings: list[Meaning],
        at: np.ndarray,
        places: pl.DataFrame,
    ) -> None:
        """Hand over one column of values. Row i means `meanings[at[i]]`."""
        parsed = table.parsed(column, measured=True)
        spelled = np.array([self.description.is_categorical(m.variable) for m in meanings])[at]
        spelled[parsed.wrong] = True
        text = pl.repeat(None, len(table), dtype=pl.Categorical, eager=True)
        if spelled.any():
            text = table.categories(column).set(pl.Series(~spelled), None).cast(pl.Categorical)
        unit = pl.Series([own.unit for own in meanings], dtype=pl.Categorical).gather(at)
        if self.settings.unit:
            given = table.categories(table.require(self.settings.unit))
            unit = unit.fill_null(given.cast(pl.Categorical))
        numbers = [self.collector.number(own.variable) for own in meanings]
        values = places.with_columns(
            variable=np.array(numbers, np.uint16)[at], value=parsed.values, text=text, unit=unit
        )
        self.collector.add(values.filter(pl.col("value").is_not_nan() | text.is_not_null()))

    def _account(self) -> None:
        """Refuse a table that was probably misread, and count the rows that are left out."""
        if self._unmatched and not self._timed:
            raise self._unmatched
        if (
            self._untimed
            and (count := self._lost["no readable time"]) > MAX_SKIPPED_SHARE * self._timed
        ):
            raise InputError(f"{self._untimed} {count:,} of {self._timed:,} rows are like this.")
        lost = +Counter({_UNMAPPED: self._unmapped.total(), **self._lost})
        for reason, count in lost.items():
            exclude(self.name, reason, count, "row")
        if lost:
            reasons = "; ".join(f"{count:,} for {reason}" for reason, count in lost.items())
            notice(f"{self.name}: {self._used:,} row(s) are used. Left out: {reasons}.")
        if self._timed and not self._used:
            notice(f"{self.name}: no row lies within its stay. Check its time and its time_unit.")
        listed_here = filter(self.description.uses, self.settings.variables)
        if self.settings.item and (absent := [v for v in listed_here if v not in self._seen]):
            notice(f"{self.name} has none of the items that are listed for {listed(absent, 8)}.")
        self.items.note_unmapped(self.name, self._unmapped)
