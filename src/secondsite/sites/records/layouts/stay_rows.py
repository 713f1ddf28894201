"""Decide which rows of a site's tables are usable, and find the stay and the time of each."""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import exclude, notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.layouts.readings import ADDED_UNIT
from secondsite.sites.records.layouts.roles import STAY_TIME_ROLES, find_role, require_role
from secondsite.sites.records.layouts.untimed import (
    ROW_NUMBER,
    check_cohort_table,
    is_untimed,
    with_id,
)
from secondsite.sites.records.raw import Timeline, first_values
from secondsite.sites.selection import matches
from secondsite.tables.durations import UNITS
from secondsite.tables.names import places_in
from secondsite.tables.numbers import MISSING, USUAL_CODES, likely_codes
from secondsite.tables.table import Table
from secondsite.tables.times import LATEST_HOUR, TimeReader, Times, is_time_of_day, not_a_time

_SITE_MARK = "\x1f"  # between an id and its site, where ids repeat from site to site


@dataclass(frozen=True)
class StayRows:
    """A table's rows that belong to known stays."""

    table: Table
    stay: np.ndarray
    times: Times | None = None  # None if it has a row for each stay

    def take(self, rows: np.ndarray) -> "StayRows":
        return StayRows(self.table.take(rows), self.stay[rows], self.times and self.times[rows])

    def timeline(self) -> Timeline:
        """Return the rows' stays and times, with their places in the file but not their cells."""
        places = replace(self.table, cells=pl.DataFrame())
        times = self.times or Times(np.zeros(len(self.stay)))
        return Timeline(self.stay, times, places.where, places.tolerate)

    def first_lines(self, stays: int) -> np.ndarray:
        """Return the (S,) line of the table at which each stay first appears."""
        lines = np.full(stays, np.iinfo(np.int64).max)
        np.minimum.at(lines, self.stay, self.table.lines.astype(np.int64))
        return lines

    def first(self, cells: pl.Series, stays: int) -> pl.Series:
        """Return the (S,) earliest value of each stay in a column."""
        return first_values(cells, self.stay, self.timeline().times.hours, stays)

    def only(self, cells: pl.Series, stays: int) -> pl.Series:
        """Return the (S,) single value that each stay has in a column. Empty cells are ignored."""
        found = self.first(cells, stays)
        if len(differing := (found.gather(self.stay) != cells).fill_null(False).arg_true()):
            raise InputError(
                f"{self.table.where(differing[0])}: {cells.name} changes within a stay. "
                "Give each stay an id of its own, and one such value."
            )
        return found


class StayIndex:
    """The stays in the table of measurements, to which the site's other tables are joined."""

    def __init__(self, main: Table, description: Description, long: tuple[str, str] | None) -> None:
        """Read the table of measurements. If it is `long`, those are its names and its values."""
        self.description = description
        self.grid_notices: list[str] = []
        self.roles: dict[str, str] = {}  # of the columns that are read here, by their names
        self.clock = TimeReader(
            UNITS[description.time_unit],
            description.day_first,
            description.zone,
            note_dates_alone=self.grid_notices.append,
        )
        self.timed = bool(long) or not is_untimed(main, description)
        if self.timed:
            self._id, time = (require_role(main, description, role) for role in ("id", "time"))
            self.roles[time], self.time = "time", time
        else:
            main, self._id = with_id(main, description)
        self.roles[self._id] = "id"
        main, static = _without_missing(main, description), None
        if self.timed:
            main, static = split_off_untimed(main, description, self._id, time, long)
        main = self._filtered(main)
        main = _with_filled(main, main.ids(self._id))
        if long:
            main = _with_filled(main, main.text(long[0]))  # as text, since one may be called Na
        main, times = self._timed(main, time) if self.timed else (main, None)

        self._site = find_role(main, description, "site")
        if self._site == self._id:
            raise InputError(
                f"{main.source}: {self._id} is both the id and the site. Name another."
            )
        if not self.timed:
            check_cohort_table(main, description, self._id, self._site)
        if (
            self._site
            and main.cells.select(self._id, self._site).n_unique()
            == main.cells[self._id].n_unique()
        ):
            self._site = None
        row_keys = self._row_keys(main, self._id)
        self._keys = row_keys if self._id == ROW_NUMBER else row_keys.unique().sort()
        self.ids = self._keys.str.split(_SITE_MARK).list.first()
        self.main = StayRows(main, self._stays(row_keys), times)
        self.static = (
            self.joined(static, may_be_timed=False) if static else None
        )  # from rows with no time

    def joined(self, table: Table, *, may_be_timed: bool) -> StayRows:
        """Match another table's rows to the stays. With `may_be_timed`, it may be by step."""
        if self._id == ROW_NUMBER:
            raise InputError(
                f"{self.main.table.source} has no id by which to join {table.name} to it. "
                "Name the column that both have, as id under [columns] in a site.toml."
            )
        column = table.find(self._id) or require_role(table, self.description, "id")
        table = _without_missing(table, self.description)
        table, times = _with_filled(table, table.ids(column)), None
        self.roles[column] = "id"
        time = find_role(table, self.description, "time") if may_be_timed and self.timed else None
        if time and time not in (
            find_role(table, self.description, role) for role in (*STAY_TIME_ROLES, "follow_up")
        ):
            if self._row_keys(table, column).is_unique().all() and len(self.main.stay) > len(
                self.ids
            ):
                raise InputError(
                    f"{table.source} has one row for each stay, so {time} is not the time of a "
                    "step. Name it as event_time or prediction_time under [columns], or list it "
                    "under ignore."
                )
            table, times = self._timed(table, time)
            self.roles[time] = "time"
        row_keys = self._row_keys(table, column)
        known = row_keys.is_in(self._keys.implode()).to_numpy()
        if not known.any():
            raise InputError(
                f"{table.source} has none of the stays of the measurements: its {column} is like "
                f"{row_keys[0]!r}, and theirs like {self._keys[0]!r}. Write the ids "
                "alike, zeros included."
            )
        if strays := row_keys.filter(~known).n_unique():
            notice(f"{table.name}: {strays:,} stay(s) have no measurements, and are left out.")
            exclude(table.name, "no measurements", strays, "stay" if self.timed else "patient")
        part = StayRows(
            table.take(known), self._stays(row_keys.filter(known)), times and times[known]
        )
        if absent := len(self.ids) - len(np.unique(part.stay)):
            notice(f"{table.name} has no row for {absent:,} of the stays.")
        if not times and len(again := (~pl.Series(part.stay).is_first_distinct()).arg_true()):
            raise InputError(
                f"{part.table.where(again[0])}: this {column} is repeated. Give each stay one row "
                "here, or add a time column if these are outcomes by step."
            )
        return part

    def _row_keys(self, table: Table, column: str) -> pl.Series:
        """Return the key of each row's stay: its id, with its site if ids repeat between sites."""
        if not self._site:
            return table.text(column)
        site = table.require(self._site, "Ids repeat between the sites, so every table needs it.")
        sites = table.categories(site).str.to_lowercase().fill_null("")
        return table.text(column) + _SITE_MARK + sites

    def _stays(self, row_keys: pl.Series) -> np.ndarray:
        return places_in(self._keys, row_keys).astype(np.uint32)

    def _filtered(self, table: Table) -> Table:
        """Keep the rows that pass the description's filters on this table's columns."""
        for name, condition in self.description.filter.items():
            if column := table.find(name):
                lost, unit = self._count(table), "stay" if self.timed else "patient"
                try:
                    kept = matches(table.groups(column), condition, table.source)
                    table = table.take(kept)
                    lost -= self._count(table)
                finally:  # a shard of which nothing is left must be counted too
                    exclude(table.name, f"the filter on {column}", lost, unit)
                notice(f"{table.name}: the filter on {column} leaves out {(~kept).sum():,} row(s).")
        return table

    def _count(self, main: Table) -> int:
        """Count the stays in the table of measurements."""
        site = find_role(main, self.description, "site")
        return main.cells.select(*{self._id, site or self._id}).n_unique()

    def _timed(self, table: Table, column: str) -> tuple[Table, Times]:
        """Return the rows whose time can be read, and those times."""
        times, _ = self.clock.read(table, column)
        if not times.dated:
            self._remove_codes(table, column, times)
            times = self._with_dates(table, column, times)
        unread = np.isnan(times.hours)
        what = f"have no readable {column}, and are skipped"
        table.tolerate(np.flatnonzero(unread), what, lambda row: not_a_time(table, column, row))
        exclude(table.name, f"no readable {column}", unread.sum(), "row")
        return (table.take(~unread), times[~unread]) if unread.any() else (table, times)

    def _remove_codes(self, table: Table, column: str, times: Times) -> None:
        """Empty the declared codes among times that are numbers, and refuse any other code.

        Only one that lies apart from all the times counts, since 0 or -1 may be a time too.
        """
        usual = np.array([code * times.unit for code in USUAL_CODES if abs(code) >= 99])
        if not np.isin(
            [np.nanmin(times.hours, initial=0), np.nanmax(times.hours, initial=0)], usual
        ).any():
            return
        numbers = (times.hours / times.unit).round(6)
        for code, count in likely_codes(numbers).items():
            if code in self.description.missing:
                times.hours[numbers == code] = np.nan
            elif count > 1 and abs(code) > 99:
                raise InputError(
                    f"{table.source}: {column} is {code:g} in {count:,} rows, far from its other "
                    f"values. If that is a code for an unknown time, add missing = [{code:g}] to "
                    "site.toml."
                )

    def _with_dates(self, table: Table, column: str, times: Times) -> Times:
        """Add a column of dates to times of day, and refuse numbers that stand for dates."""
        hours, cells = times.hours[~np.isnan(times.hours)], table.cells[column]
        usual = np.quantile(hours, 0.005) if len(hours) else 0
        if usual > LATEST_HOUR and "time_unit" not in self.description.model_fields_set:
            raise InputError(
                f"{table.source}: {column} starts around {usual:,.0f}, too late for hours. "
                'Export it as dates, or set time_unit in site.toml: "days" for serial dates, or '
                '"seconds" or "milliseconds".'
            )
        if not (is_time_of_day(cells, times) or self.description.columns.date):
            return times
        if date := find_role(table, self.description, "date"):
            self.roles[date] = "date"
        return self.clock.with_dates(table, column, date, times)


def _without_missing(table: Table, description: Description) -> Table:
    """Empty the words for a missing value, and the value labels of the codes for one.

    A code does not apply to a column that names things, and the label has a rule for 0 and 1.
    """
    spared = {
        table.find(name)
        for role in ("id", "patient", "site", "split", "variable", "label")
        for name in (getattr(description.columns, role), *description.names_for(role))
        if name
    }
    columns = [column for column in table.cells.columns if column not in spared]
    return table.without(description.missing_words).without_labelled(description.missing, columns)


def _with_filled(table: Table, cells: pl.Series) -> Table:
    """Return the rows in which a column is filled. It is an error if many are empty."""
    empty, column = cells.is_null().to_numpy(), cells.name
    what = f"have no {column}, and are skipped"
    table.tolerate(np.flatnonzero(empty), what, lambda row: table.empty(column, row))
    exclude(table.name, f"no {column}", empty.sum(), "row")
    return table.take(~empty) if empty.any() else table


def split_off_untimed(
    table: Table, description: Description, stay: str, time: str, long: tuple[str, str] | None
) -> tuple[Table, Table | None]:
    """Return the table without the stays' own values, and those as a row for each stay.

    They are the variables that never have a time, if half the stays or more have such a row.
    `stay` is the column of ids, and `long` has those of a long table's names and values.
    """
    cells, times = table.cells, table.cells[time]
    if times.dtype == pl.String:
        spelled = times.filter(times.str.len_bytes() <= max(map(len, MISSING))).unique()
        lacking = times.is_in(spelled.filter(spelled.str.to_lowercase().is_in(MISSING)).implode())
    else:
        lacking = times.is_nan() if times.dtype.is_float() else times.is_null()
    if not (lacking := lacking.fill_null(True)).any():
        return table, None
    untimed, timed = lacking & cells[stay].is_not_null(), cells.filter(~lacking)
    site = find_role(table, description, "site")
    on_every_row = site and not table.categories(site).filter(~lacking).has_nulls()
    keys = list(dict.fromkeys([stay, site if site and on_every_row else stay]))
    values: dict[str, pl.Expr]
    if long:
        variable, value = long
        moved = untimed & ~cells[variable].is_in(timed[variable].unique().implode()).fill_null(True)
        names = cells[variable].filter(moved).unique().sort().to_list()
        sources = {"": value, ADDED_UNIT: find_role(table, description, "unit")}
        values = {
            name + ending: pl.when(pl.col(variable) == name).then(pl.col(source))
            for name in names
            for ending, source in sources.items()
            if source
        }
    else:
        filled = {name: table.categories(name).is_not_null() for name in cells.columns}
        names = [n for n, has in filled.items() if has.any() and not has.filter(~lacking).any()]
        moved = untimed & pl.Series(
            np.any([filled[name] for name in names] or [untimed & False], 0)
        )
        values = {name: pl.when(filled[name].filter(moved)).then(pl.col(name)) for name in names}
    if not len(timed) or 2 * cells.filter(moved).n_unique(keys) < cells.n_unique(keys):
        return table, None

    set_apart, ignored = (
        table.take(moved.to_numpy()),
        {name.casefold() for name in description.ignore},
    )
    by_stay = (
        set_apart.cells.select(*keys, **values)
        .with_row_index("\0row")
        .group_by(keys, maintain_order=True)
    )
    for column in by_stay.agg(pl.col(names).drop_nulls().n_unique()).drop(keys):
        if (column > 1).any() and column.name.casefold() not in ignored:
            raise InputError(
                f"{table.source}: {column.name} has no {time}, but several values in one stay. "
                "Give those rows their times."
            )
    static = by_stay.agg(pl.all().drop_nulls().first())
    notice(f"{table.name}: these have no {time}, and are read as each stay's own: {listed(names)}.")
    rest = table.take(~moved.to_numpy())
    if not long:
        rest = replace(rest, cells=rest.cells.drop(names))
        _note_lost(set_apart, rest, keys, time)
    return rest, replace(
        set_apart, cells=static.drop("\0row"), lines=set_apart.lines[static["\0row"].to_numpy()]
    )


def _note_lost(set_apart: Table, rest: Table, keys: list[str], time: str) -> None:
    """Give a notice of the values on those rows whose variables change over time."""
    shared = [
        name
        for name in rest.cells.columns
        if set_apart.categories(name).count() and name not in keys
    ]
    stays = rest.cells.n_unique(keys)
    for name in (name for name in shared if rest.cells.n_unique([*keys, name]) > stays):
        count = set_apart.categories(name).count()
        notice(f"{set_apart.name}: {count:,} value(s) of {name} have no {time}, and are skipped.")
