"""A wide or long table of measurements, joined with any tables of static values and outcomes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from secondsite.data.description import Description
from secondsite.data.export import Export, Timeline, first_values
from secondsite.data.labels import binary_labels
from secondsite.data.layouts.readings import column_readings, event_readings, rows_by_name
from secondsite.data.layouts.roles import USUAL_NAMES, find_role, require_role
from secondsite.data.selection import matches
from secondsite.data.tables import Table
from secondsite.data.times import UNITS, TimeReader, Times, not_a_time
from secondsite.errors import InputError, listed, suggestion
from secondsite.notices import notice

FACTS, MOMENTS = ("patient", "split", "site"), ("start", "end", "event_time", "prediction_time")
_SITE_MARK = "\x1f"  # between an id and its site, where ids repeat from site to site
LATEST_HOUR = 20_000  # a clock that starts later than this is counting something else
ROLES = ("id", "date", "time", "label", *FACTS, *MOMENTS)


@dataclass(frozen=True)
class _Part:
    """A table's rows that belong to known stays."""

    table: Table
    stay: np.ndarray
    timeline: Timeline | None = None

    def by_stay(self, cells: pl.Series, stays: int) -> pl.Series:
        """(S,) the one value that each stay has in a column. Empty cells may stand beside it."""
        found = first_values(cells, self.stay, np.zeros(len(cells)), stays)
        if len(differing := (found.gather(self.stay) != cells).fill_null(False).arg_true()):
            raise InputError(
                f"{self.table.where(differing[0])}: {cells.name} changes within a stay. "
                "Give each stay an id of its own, and one such value."
            )
        return found


def join_tables(
    main: Table,
    static: Table | None,
    outcomes: Table | None,
    description: Description,
    wanted: Sequence[str],
) -> Export:
    """`wanted` names columns or variables whose first value in each stay is needed."""
    return _Joiner(main, static, outcomes, description).export(wanted)


class _Joiner:
    def __init__(
        self, main: Table, static: Table | None, outcomes: Table | None, description: Description
    ) -> None:
        self.description = description
        self.clock = TimeReader(
            UNITS[description.time_unit], description.day_first, description.zone
        )
        self.id = require_role(main, description, "id")
        require_role(main, description, "time")
        value = self.role(main, "value")
        self.variable = self.role(main, "variable") if value else None
        if description.columns.variable or description.columns.value:
            self.variable, value = (
                require_role(main, description, r) for r in ("variable", "value")
            )
        self.value = value if self.variable else None

        main = self._filtered(self._without_missing_words(main))
        main = self._with_filled(main, self.id)
        main = self._with_filled(main, self.variable) if self.variable else main
        main, times = self._timed(main)
        site = self.role(main, "site")
        repeats = (
            site and main.cells.select(self.id, site).n_unique() > main.cells[self.id].n_unique()
        )
        self.site = site if repeats else None
        row_ids = self._keys(main, self.id)
        self.ids = row_ids.unique().sort()
        stay = row_ids.cast(pl.Enum(self.ids)).to_physical().to_numpy().astype(np.uint32)
        self.main = _Part(main, stay, _timeline(main, stay, times))
        self.static = self._joined(static, may_be_timed=False) if static else None
        self.outcomes = self._joined(outcomes, may_be_timed=True) if outcomes else None
        self.parts = [part for part in (self.outcomes, self.static, self.main) if part]
        self.events = dict(rows_by_name(main.text(self.variable))) if self.variable else {}

    def role(self, table: Table, role: str) -> str | None:
        return find_role(table, self.description, role)

    def export(self, wanted: Sequence[str]) -> Export:
        main, timeline = self.main.table, self.main.timeline
        assert timeline
        layout = "a long table" if self.variable else "a wide table"
        export = Export(
            main.name,
            layout,
            self.ids.str.split(_SITE_MARK).list.first(),
            timeline,
            [],
            one_row_a_time=not self.variable,
        )
        for role in (*FACTS, *MOMENTS):
            self._read_role(export, role)
        self._read_labels(export)
        label = self.description.columns.label or ""
        for name in wanted:
            export.facts[name] = self._fact(name)

        skipped = {
            name.casefold() for name in (*self.description.ignore, *USUAL_NAMES["label"], label)
        }
        known = [*self.events, *(c for part in self.parts for c in part.table.cells.columns)]
        if stray := [
            n for n in self.description.ignore if n.casefold() not in map(str.casefold, known)
        ]:
            raise InputError(
                f"{main.source}: ignore names {stray[0]!r}. {suggestion(stray[0], known)}"
            )

        def variables(table: Table) -> list[str]:
            taken = {self.role(table, role) for role in ROLES} | {self.variable, self.value}
            others = [c for c in table.cells.columns if c not in taken or c.casefold() == "iculos"]
            return [column for column in others if column.casefold() not in skipped]

        if self.value:
            kept = [
                (name, rows) for name, rows in self.events.items() if name.casefold() not in skipped
            ]
            export.readings += event_readings(main, self.value, kept)
            if unused := variables(main):
                notice(
                    f"{main.name}: a long table's other columns are no inputs: {listed(unused)}."
                )
        else:
            _require_one_row_a_time(main, self.role(main, "time") or "", timeline)
            export.readings += column_readings(main, variables(main))
        if self.static:
            table = self.static.table
            export.readings += column_readings(table, variables(table), self.static.stay)
        return export

    def _keys(self, table: Table, column: str) -> pl.Series:
        """What tells stays apart: the id, and the site too if ids repeat between sites."""
        if not self.site:
            return table.text(column)
        site = table.require(self.site, "Ids repeat between the sites, so every table needs it.")
        return (
            table.text(column)
            + _SITE_MARK
            + table.categories(site).str.to_lowercase().fill_null("")
        )

    def _without_missing_words(self, table: Table) -> Table:
        words = [word.lower() for word in self.description.missing if isinstance(word, str)]
        text = pl.col(pl.String)
        kept = pl.when(~text.str.to_lowercase().is_in(words)).then(text).name.keep()
        return replace(table, cells=table.cells.with_columns(kept)) if words else table

    def _filtered(self, table: Table) -> Table:
        for name, condition in self.description.filter.items():
            if column := table.find(name):
                kept = matches(table.groups(column), condition, table.source)
                notice(f"{table.name}: the filter on {column} leaves out {(~kept).sum():,} row(s).")
                table = table.take(kept)
        return table

    def _with_filled(self, table: Table, column: str) -> Table:
        cells = table.categories(column) if column != self.variable else table.text(column)
        empty = cells.is_null().to_numpy()  # a variable may well be called Na
        table.excuse(
            np.flatnonzero(empty),
            f"have no {column}, and are skipped",
            lambda row: table.empty(column, row),
        )
        return table.take(~empty) if empty.any() else table

    def _timed(self, table: Table) -> tuple[Table, Times]:
        column = self.role(table, "time") or ""
        times, _ = self.clock.read(table, column)
        if not times.dated:
            times = self._with_dates(table, column, times)
        unread = np.isnan(times.hours)
        what = f"have no readable {column}, and are skipped"
        table.excuse(np.flatnonzero(unread), what, lambda row: not_a_time(table, column, row))
        return (table.take(~unread), times[~unread]) if unread.any() else (table, times)

    def _with_dates(self, table: Table, column: str, times: Times) -> Times:
        """Add a column of dates to times of day, and refuse numbers that stand for dates."""
        usual = np.nanmedian(times.hours) if np.isfinite(times.hours).any() else 0
        if usual > LATEST_HOUR and "time_unit" not in self.description.model_fields_set:
            raise InputError(
                f"{table.source}: {column} is around {usual:,.0f}, which is no hour "
                "of a stay. Export "
                'it as dates, or set time_unit in site.toml: "days" for serial dates.'
            )
        kind = table.cells[column].dtype
        clock = kind == pl.Time or (
            kind == pl.String and table.cells[column].head(200).str.contains(":").any()
        )
        date = self.role(table, "date")
        if (
            not (clock and (times.hours[~np.isnan(times.hours)] <= 24).all())
            and not self.description.columns.date
        ):
            return times
        if not date:
            notice(
                f"{table.name}: {column} is read as the time since the stay began. If it is a "
                "time of day, name its date under [columns]."
            )
            return times
        days, _ = self.clock.read(table, date, whole_days=True)
        if not days.dated:
            raise not_a_time(table, date, 0)
        return Times(days.hours + times.hours, True, days.zoned)

    def _joined(self, table: Table, *, may_be_timed: bool) -> _Part:
        column = table.find(self.id) or require_role(table, self.description, "id")
        table, times = self._with_filled(self._without_missing_words(table), column), None
        time = self.role(table, "time") if may_be_timed else None
        spoken_for = (
            *(self.role(table, moment) for moment in MOMENTS),
            table.find(*self.description.ignore),
        )
        if time and time not in spoken_for:
            if self._keys(table, column).is_unique().all() and len(self.main.stay) > len(self.ids):
                raise InputError(
                    f"{table.source} has one row for each stay, so {time} is not "
                    "the time of a step. "
                    "Name it as event_time or prediction_time under [columns], or "
                    "list it under ignore."
                )
            table, times = self._timed(table)
        row_ids = self._keys(table, column)
        known = row_ids.is_in(self.ids.implode()).to_numpy()
        if not known.any():
            raise InputError(
                f"{table.source} has none of the stays of the measurements: its {column} is like "
                f"{row_ids[0]!r}, and theirs like {self.ids[0]!r}. Write the ids "
                "alike, zeros included."
            )
        if not known.all():
            strays = row_ids.filter(~known).n_unique()
            notice(f"{table.name}: {strays:,} stay(s) have no measurements, and are left out.")
        table = table.take(known)
        stay = (
            row_ids.filter(known).cast(pl.Enum(self.ids)).to_physical().to_numpy().astype(np.uint32)
        )
        if absent := len(self.ids) - len(np.unique(stay)):
            notice(f"{table.name} has no row for {absent:,} of the stays.")
        if times:
            return _Part(table, stay, _timeline(table, stay, times[known]))
        if len(again := (~pl.Series(stay).is_first_distinct()).arg_true()):
            raise InputError(
                f"{table.where(again[0])}: this {column} is repeated. Give each stay one row here, "
                "or add a time column if these are outcomes by step."
            )
        return _Part(table, stay)

    def _holder(self, role: str) -> tuple[_Part, str] | None:
        return next(((p, c) for p in self.parts if (c := self.role(p.table, role))), None)

    def _read_role(self, export: Export, role: str) -> None:
        named, held = getattr(self.description.columns, role), self._holder(role)
        if role == "site" and (named or held):
            export.facts[role] = self._fact(named or role, text=True)
        elif held and role in FACTS:
            export.facts[role] = held[0].by_stay(held[0].table.categories(held[1]), len(self.ids))
        elif held:
            (part, column), table = held, held[0].table
            times, wrong = self.clock.read(table, column)
            if len(wrong):
                raise not_a_time(table, column, wrong[0])
            hours = part.by_stay(pl.Series(column, times.hours, nan_to_null=True), len(self.ids))
            export.moments[role] = Times(hours.to_numpy(), times.dated, times.zoned)
        elif named:
            raise self._unknown(named)

    def _read_labels(self, export: Export) -> None:
        description, held = self.description, self._holder("label")
        if held:
            part, column = held
        elif event := self._event(
            *[description.columns.label] if description.columns.label else USUAL_NAMES["label"]
        ):
            rows = self.events[event]
            table, stay, column = self.main.table.take(rows), self.main.stay[rows], self.value or ""
            part = _Part(table, stay, _timeline(table, stay, export.timeline.times[rows]))
        elif description.columns.label:
            raise self._unknown(description.columns.label)
        else:
            if self.outcomes and "event_time" not in export.moments:
                require_role(self.outcomes.table, description, "label")
            return
        labels = binary_labels(part.table, column, description.positive)
        if part.timeline and description.at is None and "prediction_time" not in export.moments:
            export.step_labels = part.timeline, labels
        else:
            cells = pl.Series(column, labels, nan_to_null=True)
            export.stay_labels = part.by_stay(cells, len(self.ids)).to_numpy()

    def _event(self, *names: str) -> str | None:
        return next(
            (e for name in names for e in self.events if e.casefold() == name.casefold()), None
        )

    def _fact(self, name: str, *, text: bool = False) -> pl.Series:
        """(S,) the first value of a column or variable, under its old name or its new one."""
        names = (
            name,
            *(
                old
                for old, new in self.description.rename.items()
                if new.casefold() == name.casefold()
            ),
        )
        main, timeline = self.main, self.main.timeline
        assert timeline
        if held := next(((p, c) for p in self.parts if (c := p.table.find(*names))), None):
            (part, column), title = held, held[1]
            table, stay = part.table, part.stay
            hours = part.timeline.times.hours if part.timeline else np.zeros(len(stay))
        elif event := self._event(*names):
            rows, column, title = self.events[event], self.value or "", event
            table, stay, hours = main.table.take(rows), main.stay[rows], timeline.times.hours[rows]
        else:
            raise self._unknown(name)
        cells = table.categories(column) if text else table.groups(column)
        if cells.dtype.is_numeric():
            cells = cells.replace(
                [n for n in self.description.missing if not isinstance(n, str)], None
            )
        title = title if title.casefold() == name.casefold() else name
        return first_values(cells, stay, hours, len(self.ids)).alias(title)

    def _unknown(self, name: str) -> InputError:
        known = [
            *self.events,
            *(column for part in self.parts for column in part.table.cells.columns),
        ]
        return InputError(
            f"{self.main.table.source} has no column {name!r}. {suggestion(name, known)}"
        )


def _timeline(table: Table, stay: np.ndarray, times: Times) -> Timeline:
    """It keeps the places of the table's rows, and lets go of its cells."""
    places = Table(table.source, pl.DataFrame(), table.lines, table.unit, table.locate)
    own = Times(np.require(times.hours, requirements="W"), times.dated, times.zoned, times.unit)
    return Timeline(stay, own, places.where, places.excuse)


def _require_one_row_a_time(table: Table, clock: str, timeline: Timeline) -> None:
    def error(row: int) -> InputError:
        return InputError(
            f"{table.where(row)}: {clock} {table.take(np.array([row])).text(clock)[0]} is repeated "
            "in this stay. Keep one row for each stay and time."
        )

    what = "repeat the stay and time of another, so the larger values are used"
    if len(repeats := timeline.repeats()):
        copies = table.cells.select(~pl.struct(pl.all()).is_first_distinct()).to_series().to_numpy()
        if copies.any():
            notice(
                f"{table.name}: {copies.sum():,} row(s) are exact copies of others, and count once."
            )
        table.excuse(repeats[~copies[repeats]], what, error)
