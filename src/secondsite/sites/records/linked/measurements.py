"""Read one table of measurements in chunks: find each row's variable, stay and hour, and account
for the rows that are left out."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import exclude, keep_notices, kept_exclusions, kept_notices, notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.grid import SLACK
from secondsite.sites.records.layouts.readings import ID_NAME
from secondsite.sites.records.layouts.roles import USUAL_NAMES
from secondsite.sites.records.linked.collecting import Collector
from secondsite.sites.records.linked.settings import Dictionary, Measurements
from secondsite.sites.records.linked.tables import Folder, StayTables, key_text, passing, unmatched
from secondsite.tables.durations import UNITS
from secondsite.tables.names import normalised, places_in
from secondsite.tables.sieve import Wanted
from secondsite.tables.table import MAX_SKIPPED_SHARE, Table
from secondsite.tables.times import TimeReader, Times, not_a_time

MOST_NAMED = 5
FEWEST_ROWS = 20  # a rarer item may be a patient's own text, so no notice quotes it

_UNMAPPED, _NO_STAY = "an item that is no variable", "no such stay"


@dataclass(frozen=True)
class Meaning:
    variable: str
    unit: str | None = None


@lru_cache(2**16)
def plain_code(code: str) -> str:
    """Return one spelling for an item, so that 211.0 equals 211 and FIO2 equals FiO2."""
    code = normalised(code).strip().casefold()
    return code[:-2] if code.endswith(".0") and code[:-2].isdigit() else code


class Items:
    """The meanings of a long table's items.

    Listed variables name their items, by code or by the dictionary's name. If none is listed, each
    item is a variable, under the dictionary's name for it if there is a dictionary.
    """

    def __init__(self, folder: Folder, table: Measurements, description: Description) -> None:
        self._uses = description.uses
        self.dictionary = _dictionary(folder, table.dictionary) if table.dictionary else None
        self._listed: dict[str, Meaning] = {}
        for item, variable, unit in table.listed_items():
            meaning = Meaning(variable, unit)
            if self._listed.setdefault(plain_code(item), meaning) != meaning:
                raise InputError(
                    f"The item {item} is listed twice in site.toml, the second time for "
                    f"{variable}. Give each item one variable and one unit."
                )

    def meaning(self, item: str) -> Meaning | None:
        """Return what an item is, or None if it is not wanted."""
        code = plain_code(item)
        known = self.dictionary.get(code) if self.dictionary else None
        if self._listed:
            found = self._listed.get(code) or (
                known and self._listed.get(plain_code(known.variable))
            )
            if found and known and not found.unit:
                found = Meaning(found.variable, known.unit)
        else:
            found = known if self.dictionary else Meaning(item)
        return found if found and code and self._uses(found.variable) else None

    def name(self, item: str) -> str:
        """Return an item's code with the dictionary's name for it."""
        known = self.dictionary.get(plain_code(item)) if self.dictionary else None
        return f"{item} ({known.variable})" if known else item

    def note_unmapped(self, source: str, rows: Counter[str]) -> None:
        commonest = sorted(rows, key=lambda item: (-rows[item], item))[:MOST_NAMED]
        named = [f"{self.name(i)} in {rows[i]:,} rows" for i in commonest if rows[i] >= FEWEST_ROWS]
        if named:
            notice(
                f"{source}: the commonest items that are no variable are {listed(named, 5, 90)}."
            )


def _dictionary(folder: Folder, settings: Dictionary) -> dict[str, Meaning] | None:
    """Read a dictionary, and refuse one that gives a code two meanings."""
    lost = ", so items are known only by their codes"
    if (source := folder.source(settings.file, optional=settings.optional, lost=lost)) is None:
        return None
    table, found = folder.whole(source, "the dictionary"), dict[str, Meaning]()
    codes, names = (
        table.text(table.require(column)) for column in (settings.item, settings.variable)
    )
    units = table.categories(table.require(settings.unit)) if settings.unit else [None] * len(table)
    for row, (code, name, unit) in enumerate(zip(codes, names, units, strict=True)):
        meaning = Meaning(name, unit)
        if code and name and found.setdefault(plain_code(code), meaning) != meaning:
            raise InputError(
                f"{table.where(row)}: the item {code} is repeated with another meaning. Keep one."
            )
    return found


@dataclass(frozen=True)
class Spans:
    """When each of S stays takes place."""

    start: Times | None
    end: np.ndarray  # (S,) in hours since the start; infinite if it is unknown
    length: float  # the hours after which no row is wanted

    def since_start(self, times: Times, stay: np.ndarray | slice, source: str) -> np.ndarray:
        """Convert times to hours of the stay. Beside a start that is a date, a number is such."""
        start = self.start
        if times.dated and not (start and start.dated):
            raise InputError(
                f"{source} has dates, but the stays have no date at which they begin. Name its "
                "column as start under [columns] in site.toml."
            )
        if start and times.dated and times.zoned != start.zoned:
            raise InputError(
                f"Either {source} or the stays' start names a time zone, and the other does not. "
                'Give the zone of the other in site.toml: zone = "Europe/Paris".'
            )
        same_clock = start and times.dated == start.dated
        return times.hours - start.hours[stay] if start and same_clock else times.hours


class Placer:
    """Finds the stay of each row of one table, by its key and, if stays share keys, its time."""

    def __init__(
        self, source: str, keys: pl.Series, spans: Spans, lookback: float, shared: bool
    ) -> None:
        """`shared` says that a stay which is left out may have the key of a kept one."""
        self.source, self.spans, self.lookback = source, spans, lookback
        stays = pl.DataFrame({"key": keys}).with_row_index("stay").drop_nulls()
        self._keys = stays["key"].unique(maintain_order=True)
        self._shared = shared or len(self._keys) < len(stays)
        self._stays = stays.with_columns(key=self.numbers(stays["key"]))
        if self._shared:
            self._order_by_start(keys.name)

    def _order_by_start(self, key: str) -> None:
        start, end = self.spans.start, self.spans.end
        if not (start and np.isfinite(end).any()):
            raise InputError(
                f"Several stays may have the same {key}, so the rows of {self.source} are placed "
                "by their time. Name each stay's start and end under [columns] in site.toml."
            )
        stay = self._stays["stay"].to_numpy()
        stays = self._stays.with_columns(start=start.hours[stay], end=(start.hours + end)[stay])
        self._stays = stays.filter(pl.col("start").is_not_nan()).sort("start", "stay")
        # A row after the end of a stay may lie within an earlier one that outlasts it.
        end_known = pl.when(pl.col("end").is_finite()).then("end").otherwise("start")
        longest = pl.when(end_known == end_known.cum_max()).then("stay").forward_fill()
        self._stays = self._stays.with_columns(outer=longest.over("key"))
        if endless := int(np.isinf(end[stay]).sum()):
            notice(
                f"{endless:,} stay(s) have no end, so they take the rows of {self.source} with "
                f"their {key} until the next stay begins."
            )
        earlier = pl.col("end").shift().over("key")
        if count := len(self._stays.filter(pl.col("start") < earlier - SLACK, earlier.is_finite())):
            notice(
                f"{count:,} stay(s) begin before the last one with the same {key} has ended. A "
                "measurement in both goes to the one that began later."
            )

    def numbers(self, keys: pl.Series) -> pl.Series:
        """Return a number for each key, which is null if no stay has that key."""
        known = pl.DataFrame({"key": self._keys}).with_row_index("number")
        joined = keys.to_frame("key").join(known, on="key", how="left", maintain_order="left")
        return joined["number"]

    def place(self, key: np.ndarray, times: Times) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the rows that lie within a stay, that stay, and the hour in it.

        `key` has the `numbers` of the rows' keys. A row may be within one stay and within the
        lookback of the next, and is then returned twice.
        """
        rows, stay = self._candidates(key, times)
        hours = self.spans.since_start(times[rows], stay, self.source)
        latest = np.minimum(self.spans.end, self.spans.length)[stay]
        inside = (hours >= -self.lookback - SLACK) & (hours <= latest + SLACK)
        return rows[inside], stay[inside], hours[inside]

    def _candidates(self, key: np.ndarray, times: Times) -> tuple[np.ndarray, np.ndarray]:
        if not self._shared:
            return np.arange(len(key)), self._stays["stay"].to_numpy()[key]
        if self.spans.start and self.spans.start.dated and not times.dated:
            raise InputError(
                f"The times of {self.source} count from the start of a stay, but its key does not "
                "say of which. Join it by the stay's id, or give it dates."
            )
        rows = pl.DataFrame({"key": key, "time": times.hours}).with_row_index("row").sort("time")
        on: dict[str, Any] = {"left_on": "time", "right_on": "start", "by": "key"}
        nearest = partial(rows.join_asof, self._stays, check_sortedness=False, **on)
        stay = pl.when(pl.col("time") > pl.col("end") + SLACK).then("outer").otherwise("stay")
        pairs = nearest().with_columns(stay=stay)
        if self.lookback:
            pairs = pl.concat([pairs, nearest(strategy="forward", allow_exact_matches=False)])
        pairs = pairs.drop_nulls("stay")
        return pairs["row"].to_numpy(), pairs["stay"].to_numpy()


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
        settings = self.settings
        named = (
            settings.key,
            settings.time,
            settings.date,
            settings.item,
            settings.value,
            settings.unit,
            *settings.filter,
            *settings.exclude,
        )
        columns = [
            *filter(None, named),
            *(() if settings.item else (c for c, *_ in settings.listed_items())),
        ]
        wanted = Wanted(
            {
                normalised(name).casefold()
                for name in columns
                if settings.item or settings.variables
            },
            settings.item and normalised(settings.item).casefold(),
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
        settings = self.settings
        for column in filter(
            None, (settings.key, settings.time, settings.date, settings.value, settings.unit)
        ):
            table.require(column)
        self._marks = replace(table, other_marks=self._marks).decimal_marks
        table = replace(table, other_marks=self._marks)  # for numbers such as 1,250
        if settings.item:
            table = self._with_wanted_items(table, table.require(settings.item))
        table, kept = table.without(self.description.missing_words), np.ones(len(table), bool)
        for column, passes in passing(table, settings):
            self._lost[f"the filter on {column}"] += int((kept & ~passes).sum())
            kept &= passes
        if settings.value:
            empty = kept & table.categories(table.require(settings.value)).is_null().to_numpy()
            self._lost["no value"] += int(empty.sum())
            kept &= ~empty
        if not len(table := table.take(kept)):
            return
        keys = key_text(table, table.require(settings.key))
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
        self._seen |= {
            meaning.variable for item, _ in counts if (meaning := self.items.meaning(item))
        }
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
        settings = self.settings
        if settings.item and settings.value:
            items = table.text(table.require(settings.item))
            spellings = items.unique().sort()
            meanings = [self.items.meaning(item) or Meaning(item) for item in spellings]
            column, at = table.require(settings.value), places_in(spellings, items)
            self._add(table, column, meanings, at, places)
            return
        for column, meaning in self._wide_columns(table):
            self._add(table, column, [meaning], np.zeros(len(table), np.uint32), places)

    def _wide_columns(self, table: Table) -> list[tuple[str, Meaning]]:
        """Return the listed columns or, if none is, all that have no role and are no ids."""
        settings = self.settings
        if settings.variables:
            found = [
                (table.require(c), Meaning(name, unit)) for c, name, unit in settings.listed_items()
            ]
        else:
            roles = {
                plain_code(c or "")
                for c in (
                    settings.key,
                    settings.time,
                    settings.date,
                    *settings.filter,
                    *settings.exclude,
                )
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
        unit = pl.Series([meaning.unit for meaning in meanings], dtype=pl.Categorical).gather(at)
        if self.settings.unit:
            given = table.categories(table.require(self.settings.unit))
            unit = unit.fill_null(given.cast(pl.Categorical))
        numbers = [self.collector.number(meaning.variable) for meaning in meanings]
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
