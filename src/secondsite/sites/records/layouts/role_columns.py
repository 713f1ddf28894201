"""Read the columns that have a role, such as the label or the start, from a site's tables."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cached_property

import numpy as np
import polars as pl

from secondsite.errors import InputError, suggestion
from secondsite.notices import notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.layouts.roles import (
    ENTRY,
    STAY_TIME_ROLES,
    find_role,
    likely_entry,
)
from secondsite.sites.records.layouts.stay_rows import StayRows
from secondsite.sites.records.raw import FOLLOW_UP, RawStays, Readings
from secondsite.sites.records.stays import VISIT
from secondsite.sites.site import START
from secondsite.tables.durations import UNITS
from secondsite.tables.labels import (
    binary_labels,
    canonical,
    endings,
    labels_found,
    require_direction,
    require_positive,
    without_codes,
    without_label_codes,
    without_time_codes,
)
from secondsite.tables.missingness import first_filled, require_no_code, without_dates
from secondsite.tables.numbers import likely_codes
from secondsite.tables.table import Table
from secondsite.tables.times import TimeReader, Times, local_hours, not_a_time, timestamps

AGE = "Age"
MOST_LATER = 0.1  # a column that is only named start is another thing, if it is more often too late


def times_in(
    table: Table,
    column: str,
    clock: TimeReader,
    missing: Sequence[str | float],
    *,
    whole_days: bool,
) -> Times:
    """Read a column of times that has a role, with NaN for each code for a missing value."""
    table = without_time_codes(table, column, missing)
    times, wrong = clock.read(table, column, whole_days=whole_days)
    if len(wrong):
        raise not_a_time(table, column, wrong[0])
    return without_dates(times, [code for code in missing if isinstance(code, str)])


def endings_in(table: Table, column: str, description: Description) -> np.ndarray:
    """Read a column of labels that say how follow-up ended."""
    table, known = without_label_codes(table, column, description.missing), description.followed
    positive, competing = description.positive, description.competing
    if known and not competing and positive in (None, known.positive):
        # Two labels could be coded in any way, so only three are read as the model's were.
        found = labels_found(table, column)
        if len(found) > 2 and found & set(map(canonical, known.competing)):
            positive, competing = known.positive, known.competing
    return endings(table, column, positive, competing)


class RoleColumns:
    """The base of a site's tables, joined by stay. A column is looked for in `parts` in turn."""

    description: Description
    ids: pl.Series
    clock: TimeReader
    main: StayRows
    parts: list[StayRows]

    @cached_property
    def roles(self) -> dict[tuple[str, str], str]:
        """The role in which each column has been read, by its table's source and its name. A
        variable of a long table counts as a column."""
        return {}

    def read_roles(self, raw: RawStays) -> None:
        """Give the stays their patients, splits, sites and times."""
        for role in ("patient", "split"):
            if held := self._role_column(role):
                raw.attributes[role] = self._only_id(*held)
        if held := self._role_column("site"):
            raw.attributes["site"] = held[0].first(held[0].table.categories(held[1]), len(self.ids))
        for role in STAY_TIME_ROLES if raw.timed else ():
            if held := self._role_column(role):
                raw.stay_times[role] = self._stay_time(*held)
        if times := self._follow_up():
            raw.stay_times[FOLLOW_UP] = times
            if held := self._role_column(ENTRY):
                raw.stay_times[ENTRY] = self._stay_time(*held, whole_days=True)
        if not raw.timed:
            self._read_start_of_cohort(raw)
        if self.description.columns.start and not raw.timed:  # `monitor` may be its only use
            self._role_column("start")
        self._require_uses(raw)

    def _require_uses(self, raw: RawStays) -> None:
        """Refuse a setting of the outcome or of time that nothing here would use."""
        description, named, times = self.description, self.description.columns, raw.stay_times
        dated = any(one.as_dates().dated for one in (raw.timeline.times, *times.values()))
        others = named.birth or named.age_year or self._holder("start") or description.stays
        labelled = self._holder("label") or self._find(*description.names_for("label"))
        lacks = {
            "competing": description.competing and FOLLOW_UP not in times and FOLLOW_UP,
            ENTRY: named.entry and FOLLOW_UP not in times and FOLLOW_UP,
            "positive": description.has_positive and not labelled and "label",
            "time_unit": description.has_time_unit
            and not (raw.timed or times or others)
            and "time",
            "day_first": description.day_first is not None and not (dated or others) and "date",
            "zone": description.zone and not (dated or others) and "date",
        }
        for setting, column in lacks.items():
            if column:
                raise InputError(
                    f"{raw.name} has {setting}, but no {column} for it to apply to. Name that "
                    f"column under [columns] in site.toml, or remove {setting}."
                )
        if description.at is not None and "prediction_time" in times:
            raise InputError(
                f"{raw.name} has both at and a prediction_time. Remove one, or list that column "
                "under ignore in site.toml."
            )
        if named.entry and named.entry.casefold() == (named.start or "").casefold():
            raise InputError(
                f"{raw.name} has {named.entry} as both start and entry. As start, the risk counts "
                "from it. As entry, the risk counts from the time 0 before it. Keep one."
            )

    def follow_up_columns(self) -> list[tuple[StayRows, str]]:
        """Find the follow-up. A column that only has its usual name needs a horizon to count."""
        description = self.description
        if named := description.columns.follow_ups:
            return [self._used(FOLLOW_UP, self._require(name)) for name in named]
        wanted = (description.horizon or description.followed) and not self._holder("event_time")
        return [held] if wanted and (held := self._role_column(FOLLOW_UP)) else []

    def follow_up_column(self) -> tuple[StayRows, str] | None:
        return next(iter(self.follow_up_columns()), None)

    def _follow_up(self) -> Times | None:
        """Return each stay's time from the first column of follow-up in which it has one."""
        columns = self.follow_up_columns()
        if not (each := [self._stay_time(*held, whole_days=True, ends=True) for held in columns]):
            return None
        filled = [times for times in each if not np.isnan(times.hours).all()] or each
        if len({(times.as_dates().dated, times.zoned) for times in filled}) > 1:
            raise InputError(
                f"{self.main.table.source}: the columns of follow_up must all be durations, or all "
                "be dates with a zone or without one."
            )
        names = self.description.columns.follow_ups or [FOLLOW_UP]
        by_name = {name: times.hours for name, times in zip(names, each, strict=True)}
        hours = first_filled(by_name, self.main.table.source, self.stay_labels)
        return replace(filled[0], hours=hours)

    def _read_start_of_cohort(self, raw: RawStays) -> None:
        """Read the date at which each row begins, or count its follow-up from a number."""
        description, times = self.description, raw.stay_times
        if description.selects_by_date or any(one.as_dates().dated for one in times.values()):
            if held := self._role_column("start"):
                times["start"] = self._stay_time(*held, whole_days=True)
        elif FOLLOW_UP in times and (found := self._holder("start")):
            self._count_from(raw, found)
        elif FOLLOW_UP in times and ENTRY not in times:
            self._note_entry(raw)

    def _count_from(self, raw: RawStays, found: tuple[StayRows, str, str]) -> None:
        """Count the follow-up and any entry from a start that is a number on the same clock."""
        named, times, (part, column, _) = self.description.columns.start, raw.stay_times, found
        if not named and len(part.table.parsed(column).wrong):
            return
        start = self._stay_time(part, column, whole_days=True)
        later = start.hours > times[FOLLOW_UP].hours
        if not named and later.mean() > MOST_LATER:
            return
        self._used("start", found)
        if start.as_dates().dated:  # the follow-up is a duration, which counts from it already
            return
        if later.any():
            raise InputError(
                f"{raw.name}, id {self.ids[int(later.argmax())]}: {column} is after the end of "
                f"follow-up, as it is for {later.sum():,} in all. If follow_up already counts from "
                f"it, name no start, and list {column} under ignore in site.toml."
            )
        for role in times:
            times[role] = replace(times[role], hours=(times[role].hours - start.hours).round(9))
        if ENTRY not in times and (start.hours > 0).any():
            notice(
                f"{raw.name}: follow-up and the horizon count from each row's {column}. For the "
                f"risk from the time 0 before it, with delayed entry, name {column} as entry under "
                "[columns] in site.toml.",
                raw.name,
            )

    def _note_entry(self, raw: RawStays) -> None:
        """Give a notice of a column that looks like the beginning of follow-up, but has no role."""
        part, follow_up = self.follow_up_columns()[0]
        known = {n.casefold() for n in (*self.description.ignore, *self.description.predictors)}
        others = [name for name in part.table.cells.columns if name.casefold() in known]
        if column := likely_entry(part.table, follow_up, others):
            notice(
                f"{raw.name}: everyone counts as followed from the time 0. If follow-up begins at "
                f"{column}, name that under [columns] in site.toml: as start for the risk from "
                "then, or as entry for the risk from the time 0.",
                raw.name,
            )

    def labels_in(self, part: StayRows, column: str) -> np.ndarray:
        """Read a column of labels, which with follow-up say how that ended."""
        description = self.description
        table = without_label_codes(part.table, column, description.missing)
        if description.has_positive:
            require_positive(table, column, description.positive)
        if self.follow_up_column():
            return endings_in(table, column, description)
        require_direction(table, column, description.positive, followed=False)
        return binary_labels(table, column, description.positive)

    def stay_labels(self) -> np.ndarray | None:
        """Return the (S,) outcome of each stay, or None if no column has it."""
        if not (held := self._role_column("label")):
            return None
        return self._by_stay(*held, self.labels_in(*held))

    def attribute(self, name: str) -> pl.Series:
        """Return each stay's first value of a column or variable, by its old or its new name."""
        if name == START:
            return self._start()
        is_age = name.casefold() == AGE.casefold()
        if is_age and self.description.columns.birth:
            return pl.Series(name, self._age_from_birth(), nan_to_null=True)
        renames = self.description.rename.items()
        former = (old for old, new in renames if new.casefold() == name.casefold())
        part, column, title = self._require(name, *former)
        cells = part.table.groups(column)
        if cells.dtype.is_numeric():
            codes = [code for code in self.description.missing if not isinstance(code, str)]
            cells = cells.replace(codes, None)
        title = title if title.casefold() == name.casefold() else name
        found = part.first(cells, len(self.ids)).alias(title)
        later = is_age and self.description.columns.age_year and cells.dtype.is_numeric()
        return (found + pl.Series(self._years_since_age())).fill_nan(None) if later else found

    def _start(self) -> pl.Series:
        """Return each stay's start as a local date, or as the time since the site's time 0."""
        description, hours, dated = self.description, np.full(len(self.ids), np.nan), True
        if held := self._role_column("start"):
            start = self._stay_time(*held, whole_days=True).as_dates()
            if (dated := start.dated) or description.has_time_unit:
                zone = start.zoned and description.zone
                hours = local_hours(start.hours, zone) + 0 * start.hours if zone else start.hours
        stamps = timestamps(np.nan_to_num(hours), zoned=False).set(pl.Series(np.isnan(hours)), None)
        return (stamps if dated else stamps - datetime(1970, 1, 1)).alias(START)

    def with_age(self, readings: list[Readings]) -> list[Readings]:
        """Return the readings with the age at the start of the stay, as far as the description
        says how to find it."""
        description, every = self.description, np.arange(len(self.ids))
        if description.columns.birth and description.uses(AGE):
            readings = [*readings, Readings(AGE, self._age_from_birth(), every, static=True)]
        if not description.columns.age_year:
            return readings
        later = self._years_since_age()

        def at_start(one: Readings) -> Readings:
            is_age = AGE.casefold() in description.names_of(one.name)
            if not (is_age and isinstance(one.values, np.ndarray)):
                return one
            age = one.values + (later[one.rows] if one.static else 0)
            return replace(one, values=np.where(description.is_code(one.values), np.nan, age))

        return list(map(at_start, readings))

    def _years_since_age(self) -> np.ndarray:
        """Return the years from that in which each age was recorded to the start of its stay."""
        if not (named := self.description.columns.age_year):
            return np.zeros(len(self.ids))
        part, column = self._used("age_year", self._require(named))
        start = self._dates("start", "age_year").hours
        year = timestamps(np.nan_to_num(start), zoned=False).dt.year().to_numpy()
        table = without_codes(part.table, [column], list(map(str, self.description.missing)))
        recorded = self._by_stay(part, column, table.numbers(column))
        self._require_no_code(Times(recorded), table, column)
        return year - recorded

    def _age_from_birth(self) -> np.ndarray:
        start, birth = (self._dates(role, "birth").hours for role in ("start", "birth"))
        age = (start - birth) / UNITS["years"]
        if unborn := int((age < 0).sum()):
            notice(
                f"{self.main.table.name}: {unborn:,} stay(s) begin before the date of birth, so "
                "their age is missing. Write years with four digits.",
                self.main.table.name,
            )
        return np.where(age < 0, np.nan, age)

    def _dates(self, role: str, needed_for: str) -> Times:
        held = self._role_column(role)
        times = self._stay_time(*held, whole_days=True).as_dates() if held else None
        if not (times and times.dated):
            raise InputError(
                f"{self.main.table.source}: to find the age from {needed_for}, {role} must be a "
                "column of dates. Name it under [columns] in site.toml."
            )
        return times

    def _only_id(self, part: StayRows, column: str) -> pl.Series:
        """Return each stay's one value. If `part` has none for a stay, the measurements may."""
        table, main = part.table, self.main
        if codes := set(self.description.missing):  # one that lies among the other ids is an id
            numbers = table.text(column).cast(pl.Float64, strict=False).to_numpy()
            apart = codes & {*likely_codes(numbers), *numbers[numbers < 0].tolist()}
            table = without_codes(table, [column], list(map(str, apart)))
        found = part.only(table.ids(column), len(self.ids))
        if found.has_nulls() and (in_main := main.table.find(column)):
            return found.fill_null(main.only(main.table.ids(in_main), len(self.ids)))
        return found

    def _by_stay(self, part: StayRows, column: str, values: np.ndarray) -> np.ndarray:
        return part.only(pl.Series(column, values, nan_to_null=True), len(self.ids)).to_numpy()

    def _find(self, *names: str) -> tuple[StayRows, str, str] | None:
        """Find a column by any of these names.

        Return its rows, the column that holds its values, and its name as the data spells it.
        """
        found = ((part, part.table.find(*names)) for part in self.parts)
        return next(((part, column, column) for part, column in found if column), None)

    def _known_names(self) -> list[str]:
        return [column for part in self.parts for column in part.table.cells.columns]

    def _require(self, *names: str) -> tuple[StayRows, str, str]:
        if found := self._find(*names):
            return found
        hint = suggestion(names[0], self._known_names())
        raise InputError(f"{self.main.table.source} has no column {names[0]!r}. {hint}")

    def _role_column(self, role: str) -> tuple[StayRows, str] | None:
        """Return the rows and the column to be read in a role, or None if no table has it."""
        found = self._holder(role)
        return self._used(role, found) if found else None

    def _holder(self, role: str) -> tuple[StayRows, str, str] | None:
        """Find the column that has a role, as `_find` does, without counting it as read."""
        if named := getattr(self.description.columns, role):
            return self._require(named)
        columns = ((part, find_role(part.table, self.description, role)) for part in self.parts)
        return next(((part, column, column) for part, column in columns if column), None)

    def _used(self, role: str, found: tuple[StayRows, str, str]) -> tuple[StayRows, str]:
        """Note that a column is read in a role, and return its rows and its column of values."""
        part, column, title = found
        self.roles.setdefault((part.table.source, title), role)
        return part, column

    def _stay_time(
        self, part: StayRows, column: str, *, whole_days: bool = False, ends: bool = False
    ) -> Times:
        """Read a column that gives one time for each stay, such as its start. With `ends`, that is
        the end of its follow-up."""
        whole_days |= self.description.step == VISIT
        times = times_in(
            part.table, column, self.clock, self.description.missing, whole_days=whole_days
        )
        times = replace(times, hours=self._by_stay(part, column, times.hours))
        self._require_no_code(times, part.table, column, ends=ends)
        return times

    def _require_no_code(
        self, times: Times, table: Table, column: str, *, ends: bool = False
    ) -> None:
        """The published databases have no such codes, and their dates are shifted by centuries."""
        if not self.description.published:
            labels = self.stay_labels if ends else lambda: None
            require_no_code(times, table.source, column, "missing = [{}] to site.toml", labels)
