"""A wide or long table of measurements, with any tables of static values and outcomes."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from secondsite.data.stays.description import Description
from secondsite.data.stays.large.deferred_errors import lacks
from secondsite.data.stays.layouts.parts import Parts, StayRows
from secondsite.data.stays.layouts.readings import column_readings, event_readings, rows_by_name
from secondsite.data.stays.layouts.roles import MOMENTS, USUAL_NAMES, find_role, require_role
from secondsite.data.stays.raw import RawStays, Readings
from secondsite.data.tables.labels import binary_labels
from secondsite.data.tables.table import Table
from secondsite.data.tables.times import Times, not_a_time
from secondsite.errors import InputError, listed, suggestion
from secondsite.notices import notice

_ROLES = ("id", "date", "time", "label", "patient", "split", "site", *MOMENTS)


class JoinedTables:
    """Finds each role in whichever table holds it: the outcomes, the static values, or the main."""

    def __init__(
        self, main: Table, static: Table | None, outcomes: Table | None, description: Description
    ) -> None:
        self.description, named = description, description.columns
        self.variable = self.value = None
        pair = ("variable", "value")
        if (
            named.variable
            or named.value
            or all(find_role(main, description, role) for role in pair)
        ):
            self.variable, self.value = (require_role(main, description, role) for role in pair)
        parts = Parts(main, description, self.variable)
        self.ids, self.clock, self.main = parts.ids, parts.clock, parts.main
        self.static = parts.joined(static, may_be_timed=False) if static else None
        self.outcomes = parts.joined(outcomes, may_be_timed=True) if outcomes else None
        self.parts = [part for part in (self.outcomes, self.static, self.main) if part]
        self.events = (
            dict(rows_by_name(self.main.table.text(self.variable))) if self.variable else {}
        )

    def export(self, wanted: Sequence[str]) -> RawStays:
        """`wanted` names columns or variables whose first value in each stay is needed."""
        layout = "a long table" if self.variable else "a wide table"
        export = RawStays(
            self.main.table.name, layout, self.ids, self.main.timeline(), [], not self.variable
        )
        for role in ("patient", "split"):
            if held := self._holder(role):
                export.facts[role] = held[0].only(held[0].table.categories(held[1]), len(self.ids))
        if held := self._holder("site"):
            export.facts["site"] = held[0].first(held[0].table.categories(held[1]), len(self.ids))
        for role in MOMENTS:
            if held := self._holder(role):
                export.moments[role] = self._moment(*held)
        self._read_labels(export)
        export.facts |= {name: self._fact(name) for name in wanted}
        export.readings = self._readings()
        return export

    def _find(self, *names: str) -> tuple[StayRows, str, str] | None:
        """A column or a long table's variable: its rows, the column with its values, its name."""
        for part in self.parts:
            if column := part.table.find(*names):
                return part, column, column
        wanted = {name.casefold() for name in names}
        event = next((event for event in self.events if event.casefold() in wanted), None)
        return (
            (self.main.take(self.events[event]), self.value, event)
            if event and self.value
            else None
        )

    def _require(self, *names: str) -> tuple[StayRows, str, str]:
        if found := self._find(*names):
            return found
        known = [
            *self.events,
            *(column for part in self.parts for column in part.table.cells.columns),
        ]
        raise InputError(
            f"{self.main.table.source} has no column {names[0]!r}. {suggestion(names[0], known)}"
        )

    def _holder(self, role: str) -> tuple[StayRows, str] | None:
        if named := getattr(self.description.columns, role):
            return self._require(named)[:2]
        columns = ((part, find_role(part.table, self.description, role)) for part in self.parts)
        return next(((part, column) for part, column in columns if column), None)

    def _moment(self, part: StayRows, column: str) -> Times:
        times, wrong = self.clock.read(part.table, column)
        if len(wrong):
            raise not_a_time(part.table, column, wrong[0])
        hours = part.only(pl.Series(column, times.hours, nan_to_null=True), len(self.ids))
        return Times(hours.to_numpy(), times.dated, times.zoned)

    def _read_labels(self, export: RawStays) -> None:
        description = self.description
        ignored = {name.casefold() for name in description.ignore}
        held = self._holder("label") or self._find(*(set(USUAL_NAMES["label"]) - ignored))
        if not held:
            if self.outcomes and "event_time" not in export.moments:
                require_role(self.outcomes.table, description, "label")
            return
        part, column = held[:2]
        labels = binary_labels(part.table, column, description.positive)
        if part.times and description.at is None and "prediction_time" not in export.moments:
            export.step_labels = export.timeline if part is self.main else part.timeline(), labels
        else:
            cells = pl.Series(column, labels, nan_to_null=True)
            export.stay_labels = part.only(cells, len(self.ids)).to_numpy()

    def _fact(self, name: str) -> pl.Series:
        """(S,) the first value of a column or variable, under its old name or its new one."""
        renames = self.description.rename.items()
        former = (old for old, new in renames if new.casefold() == name.casefold())
        part, column, title = self._require(name, *former)
        cells = part.table.groups(column)
        if cells.dtype.is_numeric():
            codes = [code for code in self.description.missing if not isinstance(code, str)]
            cells = cells.replace(codes, None)
        title = title if title.casefold() == name.casefold() else name
        return part.first(cells, len(self.ids)).alias(title)

    def _readings(self) -> list[Readings]:
        description, main = self.description, self.main.table
        for name in description.ignore:
            try:
                self._require(name)
            except InputError as error:
                lacks(name, error)
        labels = (*USUAL_NAMES["label"], description.columns.label or "")
        skipped = {name.casefold() for name in (*description.ignore, *labels)}

        def variables(table: Table) -> list[str]:
            taken = {self.variable, self.value, *(find_role(table, description, r) for r in _ROLES)}
            others = [c for c in table.cells.columns if c not in taken or c.casefold() == "iculos"]
            return [column for column in others if column.casefold() not in skipped]

        if self.value:
            kept = (event for event in self.events.items() if event[0].casefold() not in skipped)
            readings = event_readings(main, self.value, kept)
            if unused := variables(main):
                notice(
                    f"{main.name}: a long table's other columns are no inputs: {listed(unused)}."
                )
        else:
            _require_one_row_a_time(self.main, require_role(main, description, "time"))
            readings = column_readings(main, variables(main))
        if static := self.static:
            readings += column_readings(static.table, variables(static.table), static.stay)
        return readings


def _require_one_row_a_time(part: StayRows, clock: str) -> None:
    table = part.table

    def error(row: int) -> InputError:
        return InputError(
            f"{table.where(row)}: {clock} {table.take(np.array([row])).text(clock)[0]} is repeated "
            "in this stay. Keep one row for each stay and time."
        )

    if len(repeats := part.timeline().repeats()):
        copies = table.cells.select(~pl.struct(pl.all()).is_first_distinct()).to_series().to_numpy()
        if copies.any():
            notice(f"{table.name}: {copies.sum():,} row(s) are exact copies, and count once.")
        what = "repeat the stay and time of another, so the larger values are used"
        table.excuse(repeats[~copies[repeats]], what, error)
