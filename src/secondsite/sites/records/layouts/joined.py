"""Read a wide or long table of measurements, with any tables of static values and outcomes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.sites.records.description import USUAL_NAMES, Description
from secondsite.sites.records.dictionary import HIDDEN, IDENTIFIER, NOT_IN_EQUATION, UNUSED, Entry
from secondsite.sites.records.layouts.readings import (
    column_entries,
    column_readings,
    event_readings,
    rows_by_name,
)
from secondsite.sites.records.layouts.role_columns import AGE, RoleColumns
from secondsite.sites.records.layouts.roles import (
    STAY_TIME_ROLES,
    find_role,
    likely_follow_ups,
    likely_statuses,
    require_role,
)
from secondsite.sites.records.layouts.stay_rows import StayIndex, StayRows
from secondsite.sites.records.layouts.untimed import (
    FEWEST_RISES,
    check_survival_columns,
    needs_follow_up,
)
from secondsite.sites.records.raw import FOLLOW_UP, RawStays, Readings
from secondsite.sites.records.variables import raise_or_defer
from secondsite.tables.table import Table

_ROLES = ("id", "date", "time", "label", "patient", "split", "site", *STAY_TIME_ROLES)

_SIDES = {"R": "OD", "RE": "OD", "RIGHT": "OD", "L": "OS", "LE": "OS", "LEFT": "OS"}


class JoinedTables(RoleColumns):
    """A site's tables, joined by stay.

    A column with a role, such as the label or the patient, is looked for in the outcomes first,
    then in the static values, and then in the measurements.
    """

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
        long = (self.variable, self.value) if self.variable and self.value else None
        index = self._index = StayIndex(main, description, long)
        self.ids, self.clock, self.main, self.timed = (
            index.ids,
            index.clock,
            index.main,
            index.timed,
        )
        self.grid_notices = index.grid_notices
        given = index.joined(static, may_be_timed=False) if static else None
        self.statics = [part for part in (given, index.static) if part]
        self.outcomes = index.joined(outcomes, may_be_timed=True) if outcomes else None
        self.parts = [part for part in (self.outcomes, *self.statics, self.main) if part]
        self.events = (
            dict(rows_by_name(self.main.table.text(self.variable))) if self.variable else {}
        )

    def read(self, wanted: Sequence[str]) -> RawStays:
        """Return the stays, with each one's first value of the columns or variables `wanted`."""
        layout = "a long table" if self.variable else "a wide table"
        raw = RawStays(
            self.main.table.name, layout, self.ids, self.main.timeline(), [], not self.variable
        )
        if not self.timed:
            raw.layout, raw.timed = "a cohort table", False
        raw.grid_notices, raw.lines = self.grid_notices, self.main.first_lines(len(self.ids))
        self.read_roles(raw)
        self._read_labels(raw)
        raw.attributes |= {name: self.attribute(name) for name in wanted}
        self._read_variables(raw)
        self._find_patients(raw)
        raw.readings = self.with_age(raw.readings)
        if image := self._image_column():
            raw.images = self.main.table.categories(image)
        elif self.timed and self.main.table.find("image") and self.description.uses("image"):
            notice(
                f"{raw.name} has a column image. For a twin to read those photographs, name their "
                "folder as images in site.toml."
            )
        dated = any(times.dated for times in raw.stay_times.values())
        if not self.timed and raw.stay_times.keys() >= {FOLLOW_UP, "start"}:
            dated |= raw.stay_times["start"].on_calendar
        if self.description.selects_by_date or dated:
            _give_dates(raw)
        return raw

    def _find(self, *names: str) -> tuple[StayRows, str, str] | None:
        """A variable of a long table counts as a column too."""
        if found := super()._find(*names):
            return found
        wanted = {name.casefold() for name in names}
        event = next((event for event in self.events if event.casefold() in wanted), None)
        return (
            (self.main.take(self.events[event]), self.value, event)
            if event and self.value
            else None
        )

    def _known_names(self) -> list[str]:
        return [*self.events, *super()._known_names()]

    def _image_column(self) -> str | None:
        """Return the column that names each visit's photograph, if the site has any."""
        description, main = self.description, self.main.table
        if not description.images:
            return None
        if self.variable:
            raise InputError(
                f"{main.source} is a long table, but photographs need a row for each visit."
            )
        named = description.columns.image
        return main.require(named) if named else main.find("image")

    def _read_labels(self, raw: RawStays) -> None:
        """Set the labels of `raw`, by step if they are timed and otherwise by stay."""
        description = self.description
        held = self._role_column("label")
        if not held and (event := self._find(*description.names_for("label"))):
            held = self._used("label", event)
        if not held:
            if self.outcomes and "event_time" not in raw.stay_times:
                require_role(self.outcomes.table, description, "label")
            return
        part, column = held
        labels = self.labels_in(part, column)
        once = description.at is not None or raw.stay_times.keys() & {"prediction_time", FOLLOW_UP}
        if part.times and not once:
            raw.step_labels = raw.timeline if part is self.main else part.timeline(), labels
        else:
            raw.stay_labels = self._by_stay(part, column, labels)

    def _table_roles(self) -> dict[tuple[str, str], str]:
        """Return the role of each column that has one, by its table's source and its name."""
        description, main = self.description, self.main.table
        roles = {(main.source, column): role for column, role in self._index.roles.items()}
        unit = find_role(main, description, "unit") if self.value else None
        eye = description.columns.eye and main.find(description.columns.eye)
        others = {"variable": self.variable, "value": self.value, "unit": unit, "eye": eye}
        others["image"] = self._image_column()
        roles |= {(main.source, column): role for role, column in others.items() if column}
        roles = self.roles | roles
        by_name = {column.casefold(): role for (_, column), role in roles.items()}
        for table in (part.table for part in self.parts):  # such as the id, which all tables have
            for column in table.cells.columns:
                if role := by_name.get(column.casefold()):
                    roles.setdefault((table.source, column), role)
        return roles

    def _why_unused(self, name: str, named_as: Mapping[str | None, str]) -> str | None:
        """Say why a column, or a variable of the long table, is not to be an input.

        `named_as` has the role whose usual name each of a table's columns has.
        """
        description, key = self.description, name.casefold()
        if key in map(str.casefold, description.ignore):
            return "site.toml lists it under ignore"
        if not description.keeps(name):
            if description.is_for_published:
                return NOT_IN_EQUATION
            return "site.toml does not list it under predictors"
        if key in USUAL_NAMES["label"] and not description.is_variable(name):
            return "it is named like the label"
        if name in named_as and key != "iculos":
            return f"its name is that of the {named_as[name]}, for which this site has no use"
        return None

    def _read_variables(self, raw: RawStays) -> None:
        """Give the stays the readings of every variable, and an entry for every other column."""
        description, main = self.description, self.main.table
        self._require_named()
        roles, reasons = self._table_roles(), dict[tuple[str, str], str]()

        def variables(table: Table) -> list[str]:
            names = (
                name
                for name in table.cells.columns
                if HIDDEN not in name
                and ((table.source, name) not in roles or name.casefold() == "iculos")
            )
            named_as = {find_role(table, description, role): role for role in _ROLES}
            why = {name: self._why_unused(name, named_as) for name in names}
            reasons.update({(table.source, name): text for name, text in why.items() if text})
            return [name for name, text in why.items() if not text]

        if self.value:
            unit = find_role(main, description, "unit")
            events = self._events(roles, raw.dictionary)
            raw.readings = event_readings(main, self.value, unit, events, description)
            if unused := variables(main):
                why = "only one column of a long table has values"
                reasons |= {(main.source, name): why for name in unused}
                notice(
                    f"{main.name}: a long table's other columns are not used as inputs: "
                    f"{listed(unused)}."
                )
        else:
            columns, stay = variables(main), self.main.stay
            if not raw.stay_times.keys() & {FOLLOW_UP, "event_time"}:
                self._check_survival_data(columns)
            raw.readings = column_readings(main, columns, description, stay, static=False)
            if self.timed and (copies := _note_repeats(self.main)).any():
                raw.readings = [_without(one, copies) for one in raw.readings]
        for part in self.statics:
            columns = variables(part.table)
            found = column_readings(part.table, columns, description, part.stay, static=True)
            from_cells = bool(self.value) and part is self._index.static
            raw.readings += [replace(one, long=from_cells) for one in found]
        listed_apart = (p for p in self.parts[::-1] if not (self.value and p is self._index.static))
        tables, unused_why = [p.table for p in listed_apart], "it is in the table of outcomes"
        raw.dictionary[:0] = column_entries(tables, roles, reasons, unused_why, description)

    def _check_survival_data(self, variables: list[str]) -> None:
        """Keep a follow-up that was not named from being read as a predictor, or as the time within
        a stay. Beside a model or an earlier site, the layout is theirs."""
        description, table = self.description, self.main.table
        held = self._holder("label")
        label, known = held[2] if held else None, any(map(description.known_levels, variables))
        if not self.timed:
            if not known:
                check_survival_columns(table, description, variables, label)
            return
        time = self._index.time
        one_each = len(self.ids) == len(table) >= FEWEST_RISES
        if not one_each or description.columns.time or table.cells[time].n_unique() == 1:
            return
        is_meant = known or description.step or description.length or description.at is not None
        status = label or next(iter(likely_statuses(table)), None)
        if status and not is_meant and likely_follow_ups(table, [time]):
            raise needs_follow_up(table, time, status, "name it as time or list it under ignore")
        notice(
            f"{table.name}: {time} is read as the time within a stay, but every stay has one row. "
            "If it says how long each patient was followed, name it as follow_up under [columns] "
            "in site.toml, and give a horizon. If it has no use, list it under ignore."
        )

    def _events(
        self, roles: dict[tuple[str, str], str], entries: list[Entry]
    ) -> list[tuple[str, np.ndarray]]:
        """Return the long table's variables with their rows, and add entries for the others."""
        table, kept = self.main.table, []
        for name, rows in self.events.items():
            role, why = roles.get((table.source, name)), self._why_unused(name, {})
            if role in ("label", FOLLOW_UP, "birth", "age_year", "entry"):
                entries.append(Entry(name, table.name, role, "it is named as that", long=True))
            elif why:
                entries.append(Entry(name, table.name, UNUSED, why, long=True))
            else:
                kept.append((name, rows))
        return kept

    def _require_named(self) -> None:
        """Refuse a name under `ignore` or `predictors` that no table has."""
        description = self.description
        new_names = {new.casefold() for new in description.rename.values()}
        new_names |= {AGE.casefold()} if description.columns.birth else set()
        for name in description.ignore + description.predictors:
            if name in description.predictors and name.casefold() in new_names:
                continue
            try:
                self._require(name)
            except InputError as error:
                raise_or_defer(name, error)
        named_so = self._find(FOLLOW_UP) and not description.is_variable(FOLLOW_UP)
        if named_so and description.uses(FOLLOW_UP) and not self.follow_up_column():
            notice(
                f"{self.main.table.name}: {FOLLOW_UP} is used as a predictor. If it says how long "
                "each patient was followed, name it as follow_up under [columns], and give a "
                "horizon."
            )

    def _find_patients(self, raw: RawStays) -> None:
        """If no column names the patients, take an identifier that repeats between stays for it."""
        found = (one for one in raw.readings if one.type and one.type.type == IDENTIFIER)
        for one in (one for one in found if one.tally.identifies and not one.long):
            part, column, _ = self._require(one.name)
            patients = part.first(part.table.ids(column), len(self.ids))
            if "patient" not in raw.attributes and patients.drop_nulls().is_duplicated().any():
                raw.attributes["patient"] = patients
                why = "its values are those of an identifier, and they repeat"
                raw.dictionary.append(Entry(column, one.table, "patient", why))
                raw.readings = [other for other in raw.readings if other is not one]
                notice(
                    f"{one.table}: {column} looks like an identifier, and it repeats. So it is "
                    "read as the patient, whose rows are kept together. If it is not, list it "
                    "under ignore or predictors in site.toml."
                )


def _give_dates(raw: RawStays) -> None:
    """Turn times that count days or seconds on a calendar into dates, to go with other dates."""
    main = replace(raw.timeline, times=raw.timeline.times.as_dates())
    if raw.step_labels:
        of_labels, labels = raw.step_labels
        raw.step_labels = (
            main
            if of_labels is raw.timeline
            else replace(of_labels, times=of_labels.times.as_dates()),
            labels,
        )
    raw.timeline = main
    raw.stay_times = {role: times.as_dates() for role, times in raw.stay_times.items()}


def _without(one: Readings, rows: np.ndarray) -> Readings:
    """Return the readings with no number in these rows, so that no amount counts twice."""
    if not isinstance(one.values, np.ndarray) or not len(one.values):
        return one
    return replace(one, values=np.where(rows, np.nan, one.values))


def _note_repeats(part: StayRows) -> np.ndarray:
    """Give notices of the rows that repeat a stay and time, and mark the exact copies."""
    table, copies = part.table, np.zeros(len(part.table), bool)
    if len(repeats := part.timeline().repeats()):
        copies = table.cells.select(~pl.struct(pl.all()).is_first_distinct()).to_series().to_numpy()
        if copies.any():
            notice(f"{table.name}: {copies.sum():,} row(s) are exact copies, and count once.")
        if len(others := repeats[~copies[repeats]]):
            notice(
                f"{table.name}: {len(others):,} row(s) repeat the stay and time of another, so the "
                f"larger values are used, or the sums of amounts "
                f"({table.unit} {listed(table.lines[others])})."
            )
    return copies


def by_eye(
    main: Table, static: Table | None, outcomes: Table | None, description: Description
) -> tuple[Table, Table | None, Table | None, Description]:
    """Return the tables with an id for each eye, and the description that reads them so.

    The person becomes the patient, so that both eyes stay in one part. A row of another table that
    has no column for the eye holds for both. Without `eye` in the description, nothing changes.
    """
    if not (named := description.columns.eye):
        _note_two_eyes(main, description)
        return main, static, outcomes, description
    patient = None if description.columns.id else find_role(main, description, "patient")
    person = find_role(main, description, "id") or patient or require_role(main, description, "id")
    eye = main.require(named)
    name = f"{person} with {eye}"
    eyes = pl.DataFrame([main.ids(person), _sides(main, eye)]).drop_nulls().unique()
    if len(many := eyes.filter(pl.len().over(person) > 2)):
        raise InputError(
            f"{main.source}: {eye} has more than two values for one {person}, among "
            f"{listed(many[eye].unique().sort())}. Write each side in one way."
        )

    def keyed(table: Table) -> Table:
        ids = table.ids(table.require(person))
        if not table.find(eye):
            rows = ids.alias(person).to_frame().with_row_index("\0row")
            both = rows.join(eyes, person, "left").sort("\0row", eye)
            table = table.take(both["\0row"].to_numpy())
            ids, sides = both[person], both[eye].fill_null("?")
        else:
            sides = _sides(table, table.require(eye))
        key = (ids + " " + sides).alias(name)
        return replace(table, cells=table.cells.with_columns(key))

    owner = find_role(main, description, "patient") or person
    roles = description.columns.model_copy(update={"id": name, "patient": owner})
    ignored = (*description.ignore, eye, *([person] if person != owner else []))
    for_eyes = description.model_copy(update={"columns": roles, "ignore": ignored})
    return keyed(main), static and keyed(static), outcomes and keyed(outcomes), for_eyes


def _sides(table: Table, column: str) -> pl.Series:
    return table.categories(column).str.to_uppercase().replace(_SIDES)


def _note_two_eyes(table: Table, description: Description) -> None:
    """Give a notice if a column that looks like the eye changes within the records of a table."""
    eye, stay = table.find("eye", "laterality"), find_role(table, description, "id")
    if not (eye and stay and find_role(table, description, "time")):
        return
    if table.cells.n_unique([stay, eye]) > table.cells.n_unique(stay):
        notice(
            f"{table.name}: {eye} changes within one {stay}, whose rows are read as one record. If "
            f"they are two eyes, name {eye} as eye under [columns] in site.toml."
        )
