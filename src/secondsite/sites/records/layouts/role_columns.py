"""Read the columns that have a role, such as the label or the start, from a site's tables."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import polars as pl

from secondsite.errors import InputError, suggestion
from secondsite.notices import notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.layouts.roles import (
    STAY_TIME_ROLES,
    find_role,
)
from secondsite.sites.records.layouts.stay_rows import StayRows
from secondsite.sites.records.raw import FOLLOW_UP, RawStays, Readings
from secondsite.sites.records.stays import VISIT
from secondsite.tables.durations import UNITS
from secondsite.tables.labels import (
    binary_labels,
    canonical,
    codes_of_follow_up,
    endings,
    labels_found,
    without_codes,
)
from secondsite.tables.times import TimeReader, Times, not_a_time, timestamps

AGE = "Age"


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
        dated = self.description.selects_by_date
        if held := self.follow_up_column():
            (part, column), codes = held, codes_of_follow_up(self.description.missing)
            part = replace(part, table=without_codes(part.table, [column], codes))
            times = raw.stay_times[FOLLOW_UP] = self._stay_time(part, column, whole_days=True)
            dated |= times.dated or times.on_calendar
        for role in STAY_TIME_ROLES if raw.timed else ["start"] if dated else []:
            if held := self._role_column(role):
                raw.stay_times[role] = self._stay_time(*held, whole_days=not raw.timed)

    def follow_up_column(self) -> tuple[StayRows, str] | None:
        """Find the follow-up. A column that only has its usual name needs a horizon to count."""
        description = self.description
        wanted = (description.horizon or description.followed) and not self._holder("event_time")
        return self._role_column(FOLLOW_UP) if wanted or description.columns.follow_up else None

    def labels_in(self, part: StayRows, column: str) -> np.ndarray:
        """Read a column of labels, which with follow-up say how that ended."""
        description = self.description
        positive, competing, known = (
            description.positive,
            description.competing,
            description.followed,
        )
        if not self.follow_up_column():
            return binary_labels(part.table, column, positive)
        if known and not competing and positive in (None, known.positive):
            # Two labels could be coded in any way, so only three are read as the model's were.
            found = labels_found(part.table, column)
            if len(found) > 2 and found & set(map(canonical, known.competing)):
                positive, competing = known.positive, known.competing
        return endings(part.table, column, positive, competing)

    def stay_labels(self) -> np.ndarray | None:
        """Return the (S,) outcome of each stay, or None if no column has it."""
        if not (held := self._role_column("label")):
            return None
        return self._by_stay(*held, self.labels_in(*held))

    def attribute(self, name: str) -> pl.Series:
        """Return each stay's first value of a column or variable, by its old or its new name."""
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

    def with_age(self, readings: list[Readings]) -> list[Readings]:
        """Return the readings with the age at the start of the stay, as far as the description
        says how to find it."""
        description, every = self.description, np.arange(len(self.ids))
        if description.columns.birth and description.uses(AGE):
            readings = [*readings, Readings(AGE, self._age_from_birth(), every, static=True)]
        if not (description.columns.age_year or description.oldest):
            return readings
        later = self._years_since_age()

        def at_start(one: Readings) -> Readings:
            is_age = AGE.casefold() in description.names_of(one.name)
            if not (is_age and isinstance(one.values, np.ndarray)):
                return one
            age = one.values + (later[one.rows] if one.static else 0)
            age = np.minimum(age, description.oldest or np.inf)
            return replace(one, values=np.where(description.is_code(one.values), np.nan, age))

        return list(map(at_start, readings))

    def _years_since_age(self) -> np.ndarray:
        """Return the years from that in which each age was recorded to the start of its stay."""
        if not (named := self.description.columns.age_year):
            return np.zeros(len(self.ids))
        part, column = self._used("age_year", self._require(named))
        start = self._dates("start", "age_year").hours
        year = timestamps(np.nan_to_num(start), zoned=False).dt.year().to_numpy()
        return year - self._by_stay(part, column, part.table.numbers(column))

    def _age_from_birth(self) -> np.ndarray:
        start, birth = (self._dates(role, "birth").hours for role in ("start", "birth"))
        age = (start - birth) / UNITS["years"]
        if unborn := int((age < 0).sum()):
            notice(
                f"{self.main.table.name}: {unborn:,} stay(s) begin before the date of birth, so "
                "their age is missing. Write years with four digits."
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
        found, main = part.only(part.table.ids(column), len(self.ids)), self.main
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

    def _stay_time(self, part: StayRows, column: str, *, whole_days: bool = False) -> Times:
        """Read a column that gives one time for each stay, such as its start."""
        whole_days |= self.description.step == VISIT
        times, wrong = self.clock.read(part.table, column, whole_days=whole_days)
        if len(wrong):
            raise not_a_time(part.table, column, wrong[0])
        return replace(times, hours=self._by_stay(part, column, times.hours))
