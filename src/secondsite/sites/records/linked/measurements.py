"""Read one table of measurements in chunks: find each row's variable, stay and hour, and account
for the rows that are left out."""

import re
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed, suggestion
from secondsite.notices import (
    Exclusion,
    exclude,
    keep_notices,
    kept_exclusions,
    kept_notices,
    notice,
)
from secondsite.sites.records.column_types import ID_NAME
from secondsite.sites.records.description import USUAL_NAMES, Description
from secondsite.sites.records.dictionary import UNUSED, Entry
from secondsite.sites.records.grid import SLACK
from secondsite.sites.records.linked.collecting import Account, Collected, Collector
from secondsite.sites.records.linked.dates import DatesAlone
from secondsite.sites.records.linked.items import Items, Meaning, Specimens, plain_code
from secondsite.sites.records.linked.placing import Placer, Spans, require_unit
from secondsite.sites.records.linked.settings import Measurements
from secondsite.sites.records.linked.tables import (
    NAMED,
    NOT_LISTED,
    Folder,
    RowFilters,
    StayTables,
    giving,
    has_column,
    key_text,
    unmatched,
)
from secondsite.sites.records.linked.weights import Weights
from secondsite.sites.records.stays import VISIT, Step
from secondsite.sites.selection import NothingLeft, matches
from secondsite.tables.durations import UNITS
from secondsite.tables.names import normalised, places_in
from secondsite.tables.numbers import ParsedNumbers
from secondsite.tables.sieve import Wanted
from secondsite.tables.table import MAX_SKIPPED_SHARE, Table
from secondsite.tables.times import TimeReader, Times, has_time_of_day, not_a_time, note_midnights

MOST_NAMED = 5  # items that are no variable
FEWEST_ROWS = 20  # a rarer item may be a patient's own text, so no entry quotes it
LEAST_WITHIN = 0.1  # of the rows that name a stay; with fewer inside it, the times are misread

_REQUIRED = ("key", "time", "end", "date", "value", "unit")
# A result such as ">182*." or "LESS THAN 20 NG/ML". A comment may follow it, after a stop.
_LIMIT = (
    r"(?i)^\s*(?:[<>]=?|[≤≥]|(?:greater|less) than)\s*(-?\d+(?:[.,]\d+)*|\.\d+)"
    r"\s*(?:%|\w+/\w+)?\*?\s*(?:[.,]?\s*$|[.,]\s)"
)
_UNMAPPED, _NO_STAY, _UNTIMED = "an item that is no variable", "no such stay", "no readable time"


class MeasurementReader:
    """Reads the values of one table. What a model knows of its variables plays no part."""

    def __init__(
        self,
        folder: Folder,
        source: Any,
        settings: Measurements,
        stays: StayTables,
        spans: Spans,
        step: Step,
    ) -> None:
        description: Description = stays.description
        self.folder, self.source, self.settings = folder, source, settings
        self.description, self._stays, self._step = description, stays, step
        self.name = Path(source).name if isinstance(source, str | PathLike) else "measurements"
        self.keys = stays.keys(settings, self.name)
        lookback = np.inf if settings.end else settings.lookback or 0  # see `_place`
        self.placer = Placer(self.name, self.keys, spans, lookback, stays.may_share(settings))
        self.clock = TimeReader(
            UNITS[settings.time_unit or description.time_unit],
            stays.clock.day_first if settings.day_first is None else settings.day_first,
            settings.zone or description.zone,
        )
        self.items, self._filters = Items(folder, settings, description), RowFilters(settings)
        # Visits count in whole days, and so do long steps from a start that is only a date.
        start_is_timed = spans.start and has_time_of_day(spans.start, description.zone)
        by_hour = step != VISIT and (step < 24 or start_is_timed)
        self._dates = DatesAlone(self.clock.zone) if by_hour else None
        self._begin()

    def _begin(self) -> None:
        """Start to read the table from its first row."""
        self.collector = Collector(self.description, self._step)
        self.weights = Weights(self.name, self.settings, self._stays)
        self._known: str | None = None
        self._text: list[str] = []  # the columns of the setting `text` that the table has
        self._entries: dict[str, Entry] = {}  # by column
        self._specimens: Specimens | None = None
        self._held: list[pl.DataFrame] = []  # values that wait for their specimen's kind
        self._unmapped, self._lost = Counter[str](), Counter[str]()
        self._timed = self._within = self._used = 0  # rows: with a stay, inside it, and kept
        self._nearly_matched = self._never_known = 0  # rows: see `_account`
        self._dated: bool | None = None  # whether the times are dates
        self._marks, self._seen = Counter[str](), set[str]()  # of decimals, and the wanted items
        self._untimed: InputError | None = None  # the error of the first row with no time
        self._unmatched: InputError | None = None  # the error to raise if no row has a stay

    def read(self) -> Collected:
        """Return the table's values, with the notices and exclusions that are still to be given."""
        of_chunks, exclusions = self._read_chunks()
        if self._dates and self._dates.settle():
            self._begin()
            of_chunks, exclusions = self._read_chunks()
        with keep_notices(quietly=True):
            for message in _summed(of_chunks):
                notice(message)
            self._note_dates_alone()
            if self._specimens and self._held:
                self._judge_specimens(self._specimens)
            self._account()
            notices, exclusions = kept_notices(), exclusions + kept_exclusions()
        values, tallies = self.collector.finished()
        long = bool(self.settings.item and not self.settings.variables)
        entries = self._counted_entries(sum(exclusion.count for exclusion in exclusions))
        names = {*map(plain_code, self._entries)}.union(*map(self.items.spellings, self._unmapped))
        ignored = [name for name in self.description.ignore if plain_code(name) in names]
        account = Account(self.name, long, tallies, entries, ignored, notices, exclusions)
        return Collected(values, account)

    def _read_chunks(self) -> tuple[list[str], list[Exclusion]]:
        """Read all the rows, and return the notices and the exclusions that the chunks give."""
        notices, exclusions = list[str](), list[Exclusion]()
        with closing(self.folder.in_chunks(self.source, self.name, self._wanted)) as chunks:
            while True:
                with keep_notices(quietly=True):
                    if (table := next(chunks, None)) is None:
                        return notices, exclusions
                    if not self._entries:
                        self._find_columns(table)
                    self._read_chunk(table)
                    notices += kept_notices()
                    exclusions += kept_exclusions()

    def _at_days_end(self, role: str, table: Table, times: Times) -> Times:
        """Move the times of any item that has only dates.

        In a wide table, a row's item is the first variable that it has a value of.
        """
        if not (self._dates and times.dated):
            return times
        if self.settings.item:
            return self._dates.moved(role, table.text(table.require(self.settings.item)), times)
        items = pl.repeat("", len(table), eager=True)
        for column, meaning in reversed(self._wide_columns(table)):
            items = items.set(table.categories(column).is_not_null(), meaning.variable)
        return self._dates.moved(role, items, times)

    def _note_dates_alone(self) -> None:
        for role, items in self._dates.found.items() if self._dates else ():
            if self.settings.item:
                items = {found.variable for item in items if (found := self.items.meaning(item))}
            column = f" ({self._known})" * (role == "known")
            note_midnights(f"{self.name}{column}", sorted(filter(None, items)))

    @property
    def _named_columns(self) -> dict[str, str]:
        """The role of each column that the settings name, but for the variables of a wide table."""
        table, specimen = self.settings, self.settings.specimen
        roles = dict.fromkeys([*table.filter, *table.exclude], "filter")
        if specimen:
            roles |= dict.fromkeys(filter(None, (specimen.key, specimen.value)), "specimen")
        roles |= dict.fromkeys(table.text, "text")
        roles |= dict.fromkeys(table.stopped, "stopped") | dict.fromkeys(table.weight, "weight")
        named = table.model_dump(include={*_REQUIRED, "known", "item"})
        return roles | {column: role for role, column in named.items() if column}

    @property
    def _wanted(self) -> Wanted:
        settings = self.settings
        wide = () if settings.item else (column for column, *_ in settings.listed_items())
        columns = {normalised(name).casefold() for name in (*self._named_columns, *wide)}
        return Wanted(
            columns if settings.item or settings.variables else (),
            settings.item and normalised(settings.item).casefold(),
            lambda item: bool(self.items.meaning(item)) or self._gives_kind(item),
            self._unmapped,
        )

    def _gives_kind(self, item: str) -> bool:
        specimen = self.settings.specimen
        return bool(specimen and plain_code(specimen.item) in self.items.spellings(item))

    def _find_columns(self, table: Table) -> None:
        """Refuse a column that is named and absent, even if no row should come to need it."""
        settings = self.settings
        for column in (*(getattr(settings, role) for role in _REQUIRED), *settings.stopped):
            if column:
                table.require(column)
        self.weights.require_columns(table)
        if settings.known and has_column(settings, self.name, table.find, settings.known):
            self._known = table.require(settings.known)
        present = (c for c in settings.text if has_column(settings, self.name, table.find, c))
        self._text = [table.require(name) for name in present]
        self._specimens = Specimens.of(settings, table)
        why = "no setting names it" if settings.item else NOT_LISTED
        self._entries = {name: Entry(name, self.name, UNUSED, why) for name in table.cells.columns}
        for column, meaning in () if settings.item else self._wide_columns(table):
            self._seen.add(meaning.variable)
            self.collector.number(meaning.variable)
            self._entries[column] = giving(column, self.name, meaning.variable)
        for name, role in self._named_columns.items():
            if column := table.find(name):
                self._entries[column] = Entry(column, self.name, role, NAMED)

    def _counted_entries(self, lost: int) -> list[Entry]:
        """Return the columns' entries, and those of the commonest items that are no variable."""
        counts = f"{NAMED}, and {self._used:,} of {self._used + lost:,} rows are used"
        entries = [
            replace(e, reason=counts) if e.type == "key" else e for e in self._entries.values()
        ]
        rows = self._unmapped
        for item in sorted(rows, key=lambda item: (-rows[item], item))[:MOST_NAMED]:
            if item and rows[item] >= FEWEST_ROWS and not self._gives_kind(item):
                why = f"this item of {rows[item]:,} rows is not among the variables"
                entries.append(Entry(self.items.name(item), self.name, UNUSED, why, long=True))
        return entries

    def _read_chunk(self, table: Table) -> None:
        settings = self.settings
        self._marks = replace(table, other_marks=self._marks).decimal_marks
        table = replace(table, other_marks=self._marks)  # for numbers such as 1,250
        if settings.item:
            table = self._with_wanted_items(table, table.require(settings.item))
        table, kept = table.without(self.description.missing_words), np.ones(len(table), bool)
        for column, passes in self._filters.passing(table):
            self._lost[f"the filter on {column}"] += int((kept & ~passes).sum())
            kept &= passes
        if settings.value:
            table = _with_limits(table, table.require(settings.value), self._text)
            empty = kept & table.categories(table.require(settings.value)).is_null().to_numpy()
            empty &= ~self._stopped(table)
            self._lost["no value"] += int(empty.sum())
            kept &= ~empty
        if not len(table := table.take(kept)):
            return
        keys = key_text(table, table.require(settings.key))
        numbers = self.placer.numbers(keys)
        if numbers.has_nulls():
            self._lost[_NO_STAY] += numbers.null_count()
            self._nearly_matched += self.placer.nearly_matching(keys.filter(numbers.is_null()))
            if not numbers.count():
                self._unmatched = self._unmatched or unmatched(table, keys, self.keys)
                return
            table = table.take(numbers.is_not_null().to_numpy())
        self._place(table, numbers.drop_nulls().to_numpy())

    def _stopped(self, table: Table) -> np.ndarray:
        """Mark the rows that say that their rate has stopped."""
        stopped = np.zeros(len(table), bool)
        for column, condition in self.settings.stopped.items():
            with suppress(NothingLeft):
                stopped |= matches(table.groups(table.require(column)), condition, table.source)
        return stopped

    def _place(self, table: Table, key: np.ndarray) -> None:
        """Hand over the rows that lie within a stay. `key` is as in `Placer.place`."""
        times, spans = self._at_days_end("time", table, self._times(table)), self.placer.spans
        if not len(timed := np.flatnonzero(~np.isnan(times.hours))):
            return
        rows, stay, hours = self.placer.place(key[timed], times[timed])
        if end := self.settings.end:  # a rate from before the stay counts if it is still running
            until = self._ends(table.take(timed[rows]), end, stay)
            near = hours >= -(self.settings.lookback or 0) - SLACK
            near |= not self.placer.shared  # or else one with no end may be an earlier stay's
            counts = np.where(np.isnan(until), near, (until > 0) | (hours >= 0))
            rows, stay, hours = rows[counts], stay[counts], hours[counts]
        self._within += _distinct(rows)
        wanted = spans.reach(stay, hours)
        rows, stay, hours = timed[rows[wanted]], stay[wanted], hours[wanted]
        self._lost["a time outside the stay, or after its length"] += len(timed) - _distinct(rows)
        if self._known and len(rows):
            hours = self._when_known(table.take(rows), self._known, stay, hours)
            wanted, read = spans.reach(stay, hours), _distinct(rows[~np.isnan(hours)])
            self._lost[_UNTIMED] += _distinct(rows) - read
            rows, stay, hours = rows[wanted], stay[wanted], hours[wanted]
            self._lost["a value known only after the stay or its length"] += read - _distinct(rows)
        self._used += _distinct(rows)
        if len(rows):
            self._hand_over(table.take(rows), pl.DataFrame({"stay": stay, "hours": hours}))

    def _hours_in(
        self, role: str, table: Table, column: str, stay: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a second column of times as hours of these stays, and its unreadable rows."""
        times, wrong = self.clock.read(table, column)
        if np.isnan((times := times.as_dates()).hours).all():
            return times.hours, wrong
        if times.dated != self._dated:
            raise InputError(
                f"{table.source}: one of {column} and {self.settings.time} has dates, and the "
                f"other has none. Give {role} as a column of the same kind "
                "as the times."
            )
        times = self._at_days_end(role, table, times)
        return self.placer.spans.since_start(times, stay, self.name), wrong

    def _ends(self, table: Table, end: str, stay: np.ndarray) -> np.ndarray:
        """Return the hour at which each row's rate ends, which is NaN if the row gives none."""
        until, wrong = self._hours_in("end", table, column := table.require(end), stay)
        if len(wrong):  # to skip it would let the rate run on
            raise not_a_time(table, column, wrong[0])
        return until

    def _with_wanted_items(self, table: Table, column: str) -> Table:
        items = table.text(column).fill_null("")
        counts = dict(items.value_counts(name="\0rows").rows())
        if self._specimens and (of_kinds := list(filter(self._gives_kind, counts))):
            rows = table.take(items.is_in(of_kinds).to_numpy())
            self._specimens.add(rows.without(self.description.missing_words))
        dropped = {item: count for item, count in counts.items() if not self.items.meaning(item)}
        self._unmapped.update(dropped)
        self._seen |= counts.keys() - dropped.keys()
        return table.take(~items.is_in(list(dropped)).to_numpy()) if dropped else table

    def _times(self, table: Table) -> Times:
        """Return the rows' times, and count the rows that have none."""
        column = table.require(self.settings.time)
        times = alone = self.clock.read(table, column)[0]
        if not times.dated:
            date = self.settings.date and table.require(self.settings.date)
            times = self.clock.with_dates(table, column, date, times).as_dates()
        if self._dated is None and not np.isnan(times.hours).all():
            self._dated = times.dated
            self._require_use(table, column, alone.dated)
            if not (self.settings.time_unit or self.description.has_time_unit):
                require_unit(times, f"{table.source}: {column}")
        if times.dated != self._dated:  # a stray number among dates must not count as hours
            times = Times(np.full(len(table), np.nan))
        self._timed += len(table)
        if len(unread := np.flatnonzero(np.isnan(times.hours))):
            self._lost[_UNTIMED] += len(unread)
            self._untimed = self._untimed or not_a_time(table, column, unread[0])
        return times

    def _require_use(self, table: Table, column: str, holds_dates: bool) -> None:
        """Refuse a setting of the table's times that cannot apply to times of their kind."""
        useless = ("date", "time_unit") if holds_dates else ("zone", "day_first")
        for setting in useless if holds_dates or not self._dated else ():
            if getattr(self.settings, setting) is not None:
                raise InputError(
                    f"{table.source}: {column} holds {'dates' if holds_dates else 'no dates'}, so "
                    f"{setting} cannot apply to it. Remove that setting, or name another time."
                )

    def _when_known(
        self, table: Table, column: str, stay: np.ndarray, hours: np.ndarray
    ) -> np.ndarray:
        """Return the hour from which each value counts, which is NaN if it cannot be read."""
        known, wrong = self._hours_in("known", table, column, stay)
        self._never_known += int(np.isnan(known).sum()) - len(wrong)
        hours = np.fmax(hours, known)
        if len(wrong):
            self._untimed = self._untimed or not_a_time(table, column, wrong[0])
            hours[wrong] = np.nan
        return hours

    def _hand_over(self, table: Table, places: pl.DataFrame) -> None:
        """Give the collector the values of these rows, whose stays and hours are in `places`."""
        settings = self.settings
        if settings.end:
            until = self._ends(table, settings.end, places["stay"].to_numpy())
            places = places.with_columns(until=until)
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
            roles = {plain_code(column) for column in self._named_columns}
            named = self.description.columns.model_dump().values()
            roles |= {plain_code(column) for column in named if isinstance(column, str)}
            roles |= {*map(plain_code, self.description.columns.follow_ups)}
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
        unit = pl.Series([meaning.unit for meaning in meanings], dtype=pl.Categorical).gather(at)
        if self.settings.unit:
            given = table.categories(table.require(self.settings.unit))
            unit = unit.fill_null(given.cast(pl.Categorical))
        parsed.values[stopped := self._stopped(table)] = 0
        text = _as_typed(table, column, parsed)
        numbers = [self.collector.number(meaning.variable) for meaning in meanings]
        values = places.with_columns(
            variable=np.array(numbers, np.uint16)[at],
            value=parsed.values,
            text=text.scatter(np.flatnonzero(stopped), None) if stopped.any() else text,
            unit=unit,
        )
        if self.settings.weight:
            values = self.weights.divided(values, table, [m.variable for m in meanings], at)
        fractions = {name.casefold() for name in self.settings.fractions}
        if (either := np.array([m.variable.casefold() in fractions for m in meanings])).any():
            values = _in_percent(values, either[at], self.description.is_code(parsed.values))
        filled = ~np.isnan(parsed.values) | values["text"].is_not_null().to_numpy()
        if specimens := self._specimens:
            held = filled & np.array([specimens.limits(m.variable) for m in meanings])[at]
            if held.any():
                of_rows = {"specimen": specimens.keys(table.take(held)), "line": table.lines[held]}
                self._held.append(values.filter(held).with_columns(**of_rows))
            filled &= ~held
        self.collector.add(values.filter(filled))

    def _judge_specimens(self, specimens: Specimens) -> None:
        """Hand over the values that were held back, if their specimen is of a kind to keep."""
        values, settings = pl.concat(self._held), specimens.settings
        typed, kept = specimens.judged(values["specimen"])
        unknown, other = (values["line"].filter(m).n_unique() for m in (~typed, typed & ~kept))
        self._lost["a specimen of another kind"] += other
        self._lost["a specimen of unknown kind"] += unknown
        self._used -= other + unknown
        self.collector.add(values.filter(kept).drop("specimen", "line"))
        if 2 * typed.sum() < len(values) or not kept.any():
            notice(
                f"{self.name}: most values of {listed(settings.variables)} are left out, "
                f"{other + unknown:,} in all, since no row with the item {settings.item} says "
                f"{' or '.join(settings.keep)} of their specimen."
            )

    def _account(self) -> None:
        """Refuse a table that was probably misread, and count the rows that are left out."""
        settings, name, untimed = self.settings, self.name, self._lost[_UNTIMED]
        if self._unmatched and not self._timed:
            raise self._unmatched
        if self._untimed and untimed > MAX_SKIPPED_SHARE * self._timed:
            raise InputError(f"{self._untimed} {untimed:,} of {self._timed:,} rows are like this.")
        self._require_variables()
        lost = +Counter({_UNMAPPED: self._unmapped.total(), **self._lost})
        for reason, count in lost.items():
            exclude(name, reason, count, "row")
        if not self._used and (self._lost.total() or not settings.variables):
            reasons = "; ".join(f"{count:,} for {reason}" for reason, count in lost.items())
            notice(f"{name}: no row is used. Left out: {reasons}. Check its settings.")
        elif not self.placer.shared and self._within < LEAST_WITHIN * self._timed:
            notice(
                f"{name}: only {self._within:,} of {self._timed:,} rows lie within their stay. "
                "Check its time and its time_unit."
            )
        if untimed:
            notice(f"{name}: {untimed:,} row(s) have no readable time, and are left out.")
        if self._nearly_matched:
            notice(
                f"{name}: {self._nearly_matched:,} row(s) are left out, whose {settings.key} "
                "differs from a stay's only in leading zeros or letter case. Write both alike."
            )
        if self._never_known:
            notice(
                f"{name}: {self._never_known:,} row(s) have no {self._known}, so they count from "
                "when they were measured, which may be before they were known."
            )
        self._filters.note_unmet(name)
        self.weights.note_lacking()
        if settings.item:
            self.items.note_absent(name, [*self._seen, *self._unmapped])

    def _require_variables(self) -> None:
        """Refuse a setting that names a variable which this table neither lists nor has."""
        if self.settings.variables:
            return
        found = {(self.items.meaning(name) or Meaning(name)).variable for name in self._seen}
        for setting, name in self.settings.named_variables():
            if self.description.uses(name) and name.casefold() not in map(str.casefold, found):
                raise InputError(
                    f"{self.name}: {setting} names {name!r}, which is not one of its variables. "
                    f"{suggestion(name, sorted(found))}"
                )


def _with_limits(table: Table, column: str, texts: list[str]) -> Table:
    """Fill each empty cell of a column with the first limit that the columns of text give."""
    if not texts or not len(empty := table.categories(column).is_null().arg_true().to_numpy()):
        return table
    rows = table.take(empty)
    each = (rows.text(name).str.extract(_LIMIT) for name in texts)
    limits = pl.select(pl.coalesce(*each)).to_series()
    if not limits.count():
        return table
    filled = table.text(column).clone().scatter(empty, limits)
    return replace(table, cells=table.cells.with_columns(filled))


def _summed(messages: list[str]) -> list[str]:
    """Return one notice for those of a table's chunks that differ only in their numbers. It has the
    sum of their first counts, and the line numbers of the first."""
    count, kinds = re.compile(r"(?<=: )[\d,]+(?= \w+\(s\))"), dict[str, list[str]]()
    for message in messages:
        kinds.setdefault(re.sub(r"(?<!\w)[\d, ]+(and [\d,]+ more)?", " ", message), []).append(
            message
        )
    summed = []
    for alike in kinds.values():
        total = sum(int(found[0].replace(",", "")) for m in alike if (found := count.search(m)))
        summed.append(count.sub(f"{total:,}", alike[0], count=1))
    return summed


def _distinct(rows: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(rows)))


def _as_typed(table: Table, column: str, parsed: ParsedNumbers) -> pl.Series:
    """Return each cell that is not written as its number would be, and null for the others."""
    spelled = np.zeros(len(table), bool)
    if table.cells[column].dtype == pl.String:
        plain = pl.Series(parsed.values).cast(pl.String).str.strip_suffix(".0")
        spelled = (table.cells[column] != plain).fill_null(False).to_numpy(writable=True)
    spelled[parsed.odd] = spelled[parsed.wrong] = True
    if not spelled.any():
        return pl.repeat(None, len(table), dtype=pl.Categorical, eager=True)
    return table.categories(column).set(pl.Series(~spelled), None).cast(pl.Categorical)


def _in_percent(values: pl.DataFrame, either: np.ndarray, codes: np.ndarray) -> pl.DataFrame:
    """Give the rows that may be `either` in percent, whatever unit they name. `codes` marks the
    values that stand for a missing one."""
    number = values["value"].to_numpy()
    fraction = either & ~codes & (number > 0) & (number <= 1)
    percent = pl.when(pl.Series(either)).then(pl.lit("percent", pl.Categorical)).otherwise("unit")
    return values.with_columns(value=np.where(fraction, 100 * number, number), unit=percent)
