"""Read a wide or long table of measurements, with any tables of static values and outcomes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed, suggestion
from secondsite.notices import notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.layouts.readings import (
    ADDED_UNIT,
    column_readings,
    event_readings,
    rows_by_name,
)
from secondsite.sites.records.layouts.roles import (
    STAY_TIME_ROLES,
    USUAL_NAMES,
    find_role,
    require_role,
)
from secondsite.sites.records.layouts.stay_rows import StayIndex, StayRows
from secondsite.sites.records.layouts.untimed import FEWEST_RISES, ROW_NUMBER, cohort_id
from secondsite.sites.records.raw import FOLLOW_UP, RawStays, Readings
from secondsite.sites.records.stays import VISIT
from secondsite.sites.records.variables import raise_or_defer
from secondsite.tables.durations import UNITS
from secondsite.tables.labels import (
    binary_labels,
    canonical,
    codes_of_follow_up,
    endings,
    labels_found,
    without_codes,
)
from secondsite.tables.table import Table
from secondsite.tables.times import TimeReader, Times, not_a_time, timestamps

AGE = "Age"

_ROLES = ("id", "date", "time", "label", "patient", "split", "site", *STAY_TIME_ROLES)

_SIDES = {"R": "OD", "RE": "OD", "RIGHT": "OD", "L": "OS", "LE": "OS", "LEFT": "OS"}


class RoleColumns:
    """The base of a site's tables, joined by stay. A column is looked for in `parts` in turn."""

    description: Description
    ids: pl.Series
    clock: TimeReader
    main: StayRows
    parts: list[StayRows]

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
        wanted = (description.horizon or description.followed) and not self._role_column(
            "event_time"
        )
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
        part, column, _ = self._require(named)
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
        """Return the rows and the column that have a role, or None if no table has it."""
        if named := getattr(self.description.columns, role):
            return self._require(named)[:2]
        columns = ((part, find_role(part.table, self.description, role)) for part in self.parts)
        return next(((part, column) for part, column in columns if column), None)

    def _stay_time(self, part: StayRows, column: str, *, whole_days: bool = False) -> Times:
        """Read a column that gives one time for each stay, such as its start."""
        whole_days |= self.description.step == VISIT
        times, wrong = self.clock.read(part.table, column, whole_days=whole_days)
        if len(wrong):
            raise not_a_time(part.table, column, wrong[0])
        return replace(times, hours=self._by_stay(part, column, times.hours))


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
        index = StayIndex(main, description, long)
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
        raw.grid_notices = self.grid_notices
        self.read_roles(raw)
        self._read_labels(raw)
        raw.attributes |= {name: self.attribute(name) for name in wanted}
        raw.readings = self.with_age(self._readings())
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
        ignored = {name.casefold() for name in description.ignore}
        held = self._role_column("label") or self._find(*(set(USUAL_NAMES["label"]) - ignored))
        if not held:
            if self.outcomes and "event_time" not in raw.stay_times:
                require_role(self.outcomes.table, description, "label")
            return
        part, column = held[:2]
        labels = self.labels_in(part, column)
        once = description.at is not None or raw.stay_times.keys() & {"prediction_time", FOLLOW_UP}
        if part.times and not once:
            raw.step_labels = raw.timeline if part is self.main else part.timeline(), labels
        else:
            raw.stay_labels = self._by_stay(part, column, labels)

    def _readings(self) -> list[Readings]:
        """Return the readings of every variable that has no role and is not ignored."""
        description, main = self.description, self.main.table
        new_names = {new.casefold() for new in description.rename.values()}
        new_names |= {AGE.casefold()} if description.columns.birth else set()
        for name in description.ignore + description.predictors:
            if name in description.predictors and name.casefold() in new_names:
                continue
            try:
                self._require(name)
            except InputError as error:
                raise_or_defer(name, error)
        labels = (*USUAL_NAMES["label"], description.columns.label or "")
        if held := self.follow_up_column():
            labels += (held[1],)
        elif self._find(FOLLOW_UP) and description.uses(FOLLOW_UP):
            notice(
                f"{main.name}: {FOLLOW_UP} is used as a predictor. If it says how long each "
                "patient was followed, name it as follow_up under [columns], and give a horizon."
            )
        of_age = filter(None, (description.columns.birth, description.columns.age_year))
        skipped = {name.casefold() for name in (*description.ignore, *labels, *of_age)}

        def wanted(name: str) -> bool:
            return name.casefold() not in skipped and description.keeps(name)

        def variables(table: Table) -> list[str]:
            taken = {self.variable, self.value, *(find_role(table, description, r) for r in _ROLES)}
            taken |= {ROW_NUMBER, self._image_column()}
            if not self.timed and not description.columns.id and not cohort_id(table, description):
                taken.discard(find_role(table, description, "id"))
            others = [c for c in table.cells.columns if c not in taken or c.casefold() == "iculos"]
            return [c for c in others if wanted(c) and not c.endswith(ADDED_UNIT)]

        if self.value:
            kept = (event for event in self.events.items() if wanted(event[0]))
            unit = (
                require_role(main, description, "unit")
                if description.columns.unit
                else find_role(main, description, "unit")
            )
            readings = event_readings(main, self.value, unit, kept, description)
            if unused := [name for name in variables(main) if name != unit]:
                notice(
                    f"{main.name}: a long table's other columns are not used as inputs: "
                    f"{listed(unused)}."
                )
        else:
            readings = column_readings(main, variables(main), description)
            if self.timed:
                copies = _note_repeats(self.main, require_role(main, description, "time"))
                readings = [_without(one, copies) for one in readings] if copies.any() else readings
        for static in self.statics:
            columns = variables(static.table)
            readings += column_readings(static.table, columns, description, static.stay)
        return readings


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
    if not isinstance(one.values, np.ndarray):
        return one
    return replace(one, values=np.where(rows, np.nan, one.values))


def _note_repeats(part: StayRows, clock: str) -> np.ndarray:
    """Give notices of the rows that repeat a stay and time, and mark the exact copies."""
    table, copies = part.table, np.zeros(len(part.table), bool)
    if (
        part.stay.max(initial=0) + 1 == len(table) >= FEWEST_RISES
        and table.cells[clock].n_unique() > 1
    ):
        notice(
            f"{table.name}: {clock} is read as the time within a stay, but every stay has one row. "
            f"If each row is a patient, list {clock} under ignore in site.toml."
        )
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
