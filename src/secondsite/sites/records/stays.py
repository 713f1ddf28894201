"""Hold patients' stays as time steps in flat arrays, and find shared stays in them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import ClassVar, Final, Literal, Self

import numpy as np
import polars as pl

from secondsite.disclosure import Limits, is_small
from secondsite.metrics.censoring import in_unit, joined_follow_up, known_by
from secondsite.metrics.stays import alarm_gains, youden_gains
from secondsite.sites.cache import blocks, column_of, release, stacked
from secondsite.sites.records.levels import Level, category, level_of, told_apart, variable_of
from secondsite.sites.records.profile import MOST_COMPARED, Profile
from secondsite.sites.site import MIN_DISTINCT_VALUES, Data, equal_pairs, value_hashes
from secondsite.tables.durations import UNITS, duration_words, unit_name
from secondsite.tables.times import timestamps

EARLY_EVENT = "the event comes by the first"  # step or visit, so that a stay cannot be judged
VISIT: Final = "visit"
Step = float | Literal["visit"]  # the hours between the steps of a grid, or a step for each visit

OPENING_VALUES = 8  # the first values of a variable in a stay that are compared
OPENING_DISTINCT = 5  # how many of those must differ, so that a match is not chance
OPENING_VARIABLES = 2  # how many variables must match


@dataclass(frozen=True)
class Target:
    """How a site gives its outcome: by step, by stay, as the time of an event, or by row of a
    cohort table."""

    kind: Literal["step", "stay", "event", "patient"] = "step"
    words: str = "the label of each step"
    # If a site gives follow-up: the hours within which an event counts, the unit in which its times
    # are shown (empty if it names none), and the labels of a competing event and of the event.
    horizon: float | None = None
    time_unit: str = ""
    competing: tuple[str, ...] = ()
    positive: str | tuple[str, ...] | None = None

    @property
    def unit(self) -> float:
        """The hours in one `time_unit`."""
        return UNITS[self.time_unit or "hours"]

    @property
    def timed(self) -> bool:
        """Whether the data follows stays over time, which a cohort table does not."""
        return self.kind != "patient"


@dataclass(frozen=True)
class Clock:
    """How to convert the hours of a stay back to the times that the data uses."""

    step: Step = 1.0
    unit: float = 1.0  # the hours in one of the data's units, if it is not dated
    dated: bool = False
    zoned: bool = False
    named_unit: str = field(default="", compare=False)  # the site's own time_unit, if it sets one

    @property
    def duration_unit(self) -> float:
        """The hours in the unit of a time ahead: the data's own, or a day if it has dates."""
        return 24.0 if self.dated else self.unit

    @property
    def units(self) -> str:
        """A sentence that gives the units of a forecast's columns."""
        time = "a date" if self.dated else f"in {unit_name(self.unit)}"
        if self.step == VISIT:
            return f"The column time is {time}, and ahead is in {unit_name(self.duration_unit)}."
        return f"The column time is {time}, and each step is {duration_words(self.step)}."

    def moment(self, time: object) -> str:
        """Write a time on the data's own clock, with its unit."""
        if self.dated:
            return str(time)
        unit = unit_name(self.unit)
        return f"{time} {unit.removesuffix('s') if time == 1 else unit}"


def step_setting(step: Step | None) -> dict[str, Step]:
    """Return a model's step as reports and exports list it. A cohort table has none."""
    return {"step" if step == VISIT else "step_hours": step} if step else {}


@dataclass(frozen=True)
class Stays(Data):
    """S stays with R steps in all and V variables. Stay i is rows `offsets[i]:offsets[i + 1]`."""

    unit: ClassVar[str] = "stay"

    ids: pl.Series  # (S,) text
    patients: pl.Series  # (S,) text
    offsets: np.ndarray  # (S + 1,)
    time: np.ndarray  # (R,) the hour of the stay at which each step ends
    labels: np.ndarray  # (R,) 0, 1, or NaN where a step is not scored
    values: np.ndarray  # (R, V) float32, NaN where not measured
    variables: tuple[str, ...]
    treatments: frozenset[str] = frozenset()  # those of `variables` that are given, not measured
    groups: pl.DataFrame = field(default_factory=pl.DataFrame)  # (S, columns for subgroups)
    target: Target = Target()
    clock: Clock = Clock()
    start_hours: np.ndarray | None = None  # (S,) hour 0 on the data's own clock
    cutoffs: np.ndarray | None = None  # (S,) the steps up to the prediction time or the event
    long: bool = False  # the variables' names come from a table's cells, and not from its header
    too_short: np.ndarray | None = None  # (S,) it ends, or has its event, before it can be judged
    # (R, 2) the hours of follow-up after each step, and how that ends. A step that is censored
    # before the horizon has the label 0, so a learner must weigh the labels. A third column has
    # the hours until any delayed entry.
    follow_up: np.ndarray | None = None
    limits: Limits = field(default=Limits(), kw_only=True)
    rates: frozenset[str] = field(default=frozenset(), kw_only=True)  # variables, in lower case

    @property
    def lengths(self) -> np.ndarray:
        """The (S,) number of steps in each stay."""
        return np.diff(self.offsets)

    @property
    def stay_of_row(self) -> np.ndarray:
        """The (R,) stay that each row belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def step_of_row(self) -> np.ndarray:
        """The (R,) place of each row in its stay, counted from 0."""
        return np.arange(len(self.time)) - np.repeat(self.offsets[:-1], self.lengths)

    def steps_after(self, rows: np.ndarray) -> np.ndarray:
        """Return how many steps follow each of these rows in its stay."""
        return self.offsets[np.searchsorted(self.offsets, rows, side="right")] - rows - 1

    @property
    def hours(self) -> np.ndarray | None:
        return self.time

    @property
    def label_matrix(self) -> np.ndarray:
        return self.labels[:, None]

    def followed(self) -> tuple[np.ndarray, float] | None:
        if self.follow_up is None or self.target.horizon is None:
            return None
        unit = self.target.unit
        return in_unit(self.follow_up, unit), round(self.target.horizon / unit, 9)

    @cached_property
    def measured_variables(self) -> list[str]:
        """The variables with at least one value."""
        empty = np.all([np.isnan(self.values[rows]).all(0) for rows in blocks(self.values)], axis=0)
        return [name for name, absent in zip(self.variables, empty, strict=True) if not absent]

    @property
    def patients_with_event(self) -> int:
        return self.patients.gather(np.unique(self.stay_of_row[self.labels == 1])).n_unique()

    def alarm_gains(self) -> np.ndarray:
        """Return what an alarm is worth at each labelled step.

        Labels by step use the utility of the PhysioNet 2019 challenge, and others Youden's index.
        """
        known = ~np.isnan(self.labels)
        if self.target.kind != "step":
            return youden_gains(self.labels[known])
        return alarm_gains(self.labels[known], self.stay_of_row[known], self.time[known])

    @classmethod
    def pooled_alarm_gains(cls, parts: Sequence[Self]) -> np.ndarray:
        return np.concatenate([part.alarm_gains() for part in parts])

    def select(self, chosen: np.ndarray) -> Self:
        """Return the stays at which the (S,) mask is true."""
        return self._cut(self.lengths * chosen)

    def trainable(self) -> Self:
        """Return the stays without their steps after the prediction time or the event."""
        whole = self.cutoffs is None or np.array_equal(self.cutoffs, self.lengths)
        return self if self.cutoffs is None or whole else self._cut(self.cutoffs)

    @classmethod
    def pool(cls, parts: Sequence[Self]) -> Self:
        """Join several sites' stays. The result has every variable that any of them has."""
        different = {id(part.variables): part.variables for part in reversed(parts)}.values()
        names = {name.casefold(): name for each in different for name in each}
        variables = told_apart([names[key] for key in sorted(names)])
        given = {name.casefold() for part in parts for name in part.treatments}
        aligned = (
            part.aligned(variables, np.arange(*block.indices(len(part.time))))
            for part in parts
            for block in blocks(part.values)
        )
        followed = [part.follow_up for part in parts if part.follow_up is not None]
        return cls(
            ids=pl.concat([f"{index}/" + part.ids for index, part in enumerate(parts)]),
            patients=pl.concat([f"{index}/" + part.patients for index, part in enumerate(parts)]),
            offsets=offsets_of(np.concatenate([part.lengths for part in parts])),
            time=np.concatenate([part.time for part in parts]),
            labels=np.concatenate([part.labels for part in parts]),
            values=stacked(aligned, len(variables), [part.values for part in parts]),
            variables=variables,
            treatments=frozenset(name for name in variables if name.casefold() in given),
            target=parts[0].target,
            clock=parts[0].clock,
            long=any(part.long for part in parts),
            follow_up=joined_follow_up(followed) if len(followed) == len(parts) else None,
            limits=Limits.strictest(part.limits for part in parts),
            rates=frozenset().union(*(part.rates for part in parts)),
        )

    def _cut(self, lengths: np.ndarray) -> Self:
        """Keep the first `lengths[i]` steps of each stay i, and drop the stays left with none."""
        kept, rows = lengths > 0, self.step_of_row < np.repeat(lengths, self.lengths)
        kept_rows = (self.values[block][rows[block]] for block in blocks(self.values))
        return replace(
            self,
            ids=self.ids.filter(kept),
            patients=self.patients.filter(kept),
            offsets=offsets_of(lengths[kept]),
            time=self.time[rows],
            labels=self.labels[rows],
            values=stacked(kept_rows, len(self.variables), [self.values]),
            groups=self.groups.filter(kept) if self.groups.width else self.groups,
            start_hours=None if self.start_hours is None else self.start_hours[kept],
            cutoffs=None if self.cutoffs is None else self.cutoffs[kept],
            too_short=None if self.too_short is None else self.too_short[kept],
            follow_up=None if self.follow_up is None else self.follow_up[rows],
        )

    def keys(self) -> pl.DataFrame:
        """Return each row's patient, id and time on the data's own clock, and its subgroups."""
        stay = self.stay_of_row
        hours = self.time if self.start_hours is None else self.time + self.start_hours[stay]
        if self.clock.dated:
            time = timestamps(hours, self.clock.zoned)
        else:
            numbers = (hours / self.clock.unit).round(9)
            time = pl.Series(
                numbers.astype(np.int64) if (numbers == numbers.round()).all() else numbers
            )
        by_stay = pl.DataFrame({"patient": self.patients, "id": self.ids}).with_columns(self.groups)
        return by_stay[stay].insert_column(2, time.alias("time"))

    def columns(self, variables: Sequence[str]) -> np.ndarray:
        """Return the column of each named variable, in any letter case, or −1 if it is absent."""
        place = self._column_of_name
        return np.array([place.get(name.casefold(), -1) for name in variables], dtype=np.int64)

    @cached_property
    def _column_of_name(self) -> dict[str, int]:
        return {name.casefold(): at for at, name in enumerate(self.variables)}

    def column(self, index: int) -> np.ndarray:
        """Return the (R,) values of one variable."""
        return column_of(self.values, index)

    def aligned(self, variables: Sequence[str], rows: np.ndarray) -> np.ndarray:
        """Return the named variables' values at these rows, with shape (*rows.shape, variables).

        A variable that the site lacks is NaN. A level that the site lacks is 0 wherever its
        categorical variable was recorded.
        """
        columns = self.columns(variables)
        factors = np.where(columns < 0, np.nan, 1).astype(np.float32)
        if (columns < 0).any():
            siblings = self._column_of_category
            for at in np.flatnonzero(columns < 0).tolist():
                if category(variables[at]) in siblings:
                    columns[at], factors[at] = siblings[category(variables[at])], 0
        return self.values.take(rows, axis=0).take(columns, axis=-1) * factors

    def recorded(self, name: str) -> np.ndarray:
        """Mark the (R,) rows that have a value of this number, or any level of this category."""
        at = self._column_of_category.get(category(name))
        return np.zeros(len(self.time), bool) if at is None else ~np.isnan(self.column(at))

    def blanks(self, name: str) -> np.ndarray:
        """Mark the (R,) rows by which a stay has never had this variable `recorded`."""
        if len(self.time) == len(self):
            return ~self.recorded(name)
        counts = np.r_[0, np.cumsum(self.recorded(name))]
        return counts[1:] == np.repeat(counts[self.offsets[:-1]], self.lengths)

    @cached_property
    def _column_of_category(self) -> dict[str, int]:
        return {category(name): at for at, name in enumerate(self.variables)}

    def lacking(self, variables: Sequence[str]) -> list[str]:
        """Return those of the named variables that have no value at this site."""
        measured = {category(name) for name in self.measured_variables}
        return [name for name in variables if category(name) not in measured]

    def digest(self) -> str:
        """Return a SHA-256 that does not depend on the files' layout, names or order of columns."""
        digest = hashlib.sha256(self.offsets.astype("<i8").tobytes())
        digest.update((self.time + 0.0).astype("<f4").tobytes())
        names = sorted(name.casefold() for name in self.variables)
        digest.update("\0".join(names).encode())
        outcomes = [self.labels] if self.follow_up is None else list(self.follow_up.T)
        for column in chain(outcomes, map(self.column, self.columns(names))):
            digest.update(np.where(np.isnan(column), np.inf, column).astype("<f4").tobytes())
        return digest.hexdigest()

    def beyond_digest(self) -> bytes:
        """The digest has the follow-up, which is the same at any horizon."""
        return repr(self.target.horizon).encode() if self.target.horizon else b""

    def shared_with(self, other: Self) -> np.ndarray:
        return shared_stays(self, other)

    def unjudged(self) -> dict[str, np.ndarray]:
        if self.too_short is None:
            return {}
        if self.target.kind == "event":
            step = "visit" if self.clock.step == VISIT else "step"
            return {f"{EARLY_EVENT} {step}": self.too_short}
        return {f"it does not reach {self.target.words.partition('judged at ')[2]}": self.too_short}

    def unit_labels(self) -> np.ndarray:
        return np.fmax.reduceat(self.labels, self.offsets[:-1])[:, None]

    def lost_units(self) -> np.ndarray:
        if not (followed := self.followed()):
            return super().lost_units()
        return np.fmax.reduceat(known_by(*followed), self.offsets[:-1]) == 0

    @classmethod
    def characteristics(cls, parts: Sequence[Self]) -> pl.DataFrame:
        """Give each variable's first value before the prediction time, and categories as text."""
        firsts = cls.pool([part._first_values() for part in parts])
        kinds: dict[str, list[int]] = {}
        for at, name in enumerate(firsts.variables):
            kinds.setdefault(category(name), []).append(at)
        columns = {}
        for places in kinds.values():
            values, names = firsts.values[:, places], [firsts.variables[at] for at in places]
            column = pl.Series(values[:, 0], nan_to_null=True)
            if isinstance(names[0], Level):
                levels = pl.Series([level_of(level) for level in names])
                chosen = values == 1
                column = levels.gather(chosen.argmax(1)).set(pl.Series(~chosen.any(1)), None)
            patients = firsts.patients.filter(column.is_not_null()).n_unique()
            if not (firsts.long and is_small(patients, firsts.limits.min_cell_count)):
                columns[variable_of(names[0])] = column  # a name from a cell may be a patient's
        return pl.DataFrame(columns)

    def _first_values(self) -> Self:
        """Return stays of one step, which holds the first value of each variable."""
        if len(self.time) == len(self):
            return self
        firsts = np.full((len(self), len(self.variables)), np.nan, np.float32)
        stay, usable = self.stay_of_row, self.lengths if self.cutoffs is None else self.cutoffs
        early = self.step_of_row < usable[stay]
        for rows in reversed(list(blocks(self.values))):
            measured = ~np.isnan(self.values[rows]) & early[rows, None]
            for at in range(len(self.variables)):
                known = rows.start + np.flatnonzero(measured[:, at])
                first = known[np.diff(stay[known], prepend=-1) > 0]
                firsts[stay[first], at] = self.values[first, at]
            release(self.values)
        starts = self.offsets[:-1]
        steps = {"time": self.time[starts], "labels": self.labels[starts]}
        return replace(
            self, offsets=np.arange(len(self) + 1), values=firsts, follow_up=None, **steps
        )

    def profiles(self) -> dict[str, Profile]:
        return _profiles(self)


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """Return the (S + 1,) positions where runs of these lengths start, and where the last ends."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def _profiles(stays: Stays) -> dict[str, Profile]:
    """Return the profile of each variable that has a value, by its name in lower case."""
    found, stay = {}, stays.stay_of_row
    for index, name in enumerate(stays.variables):
        column = stays.column(index)
        if len(rows := np.flatnonzero(~np.isnan(column))):
            kept = np.linspace(0, len(rows) - 1, min(len(rows), MOST_COMPARED)).round().astype(int)
            count = int(np.count_nonzero(np.diff(stay[rows]))) + 1
            ordered = np.sort(column[rows])[kept].astype(np.float64)
            usual = column[rows] == ordered[len(ordered) // 2]
            each = (np.count_nonzero(np.diff(stay[rows[m]], prepend=-1)) for m in (~usual, usual))
            found[name.casefold()] = Profile(
                name, ordered, count, count / len(stays), len(rows) / len(stay), *map(int, each)
            )
    return found


def shared_stays(first: Stays, second: Stays) -> np.ndarray:
    """Return the (P, 2) indices of the pairs of stays that are the same at both sites.

    Two stays are the same if all their values are equal, step by step, or if two variables begin
    with the same eight varied values. Only variables that both sites measure are compared, and a
    variable that counts the hours is not. So a copy is found whatever its ids, labels and starting
    time, even if it was cut short or some columns were recoded.
    """
    names = sorted(_compared(first) & _compared(second))
    pairs = [np.empty((0, 2), np.int64)]
    for columns in zip(first.columns(names), second.columns(names), strict=True):
        (left, left_keys), (right, right_keys) = map(_openings, (first, second), columns)
        i, j = equal_pairs(left_keys, right_keys).T
        pairs.append(np.column_stack([left[i], right[j]]))
    matched, votes = np.unique(np.concatenate(pairs), axis=0, return_counts=True)
    found = [matched[votes >= OPENING_VARIABLES], _wholly_equal(first, second, names)]
    return np.unique(np.concatenate(found), axis=0)


def _openings(stays: Stays, column: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the stays whose first values of a variable vary enough, and a hash of those values."""
    rows = np.flatnonzero(~np.isnan(stays.values[:, column]))
    bounds = np.searchsorted(rows, stays.offsets)
    stay = np.flatnonzero(np.diff(bounds) >= OPENING_VALUES)
    values = stays.values[rows[bounds[stay, None] + np.arange(OPENING_VALUES)], column]
    varied = (np.diff(np.sort(values)) > 0).sum(1) + 1 >= OPENING_DISTINCT
    distinctive = (
        varied & (values[:, 1:] < values[:, :-1]).any(1) & (values[:, 1:] > values[:, :-1]).any(1)
    )
    keys = value_hashes(np.arange(OPENING_VALUES, dtype=np.uint64), values[distinctive]).sum(1)
    return stay[distinctive], keys


def _wholly_equal(first: Stays, second: Stays, names: list[str]) -> np.ndarray:
    """Return the pairs of stays whose values are all equal, and too varied to be so by chance."""
    prints = _fingerprints(first, names), _fingerprints(second, names)
    left, right = equal_pairs(*prints).T
    columns = first.columns(names)

    def distinctive(stay: int) -> bool:
        values = first.values[first.offsets[stay] : first.offsets[stay + 1], columns]
        return len(np.unique(values[~np.isnan(values)])) >= MIN_DISTINCT_VALUES

    return np.column_stack([left, right])[np.array([distinctive(stay) for stay in left], bool)]


def _compared(stays: Stays) -> set[str]:
    """Return the names of the variables that have values and do not just count the hours."""

    def informative(column: np.ndarray) -> bool:
        return not (np.isnan(column).all() or np.array_equal(column, stays.time))

    by_name = zip(stays.variables, stays.values.T, strict=True)
    return {name.casefold() for name, column in by_name if informative(column)}


def _fingerprints(stays: Stays, names: list[str]) -> np.ndarray:
    """Return an (S,) hash of each stay, from the step, variable and value of its measurements."""
    total = np.zeros(len(stays.time), np.uint64)
    step = stays.step_of_row.astype(np.uint64)
    for place, column in enumerate(stays.columns(names)):
        rows = np.flatnonzero(~np.isnan(stays.values[:, column]))
        cell = step[rows] * np.uint64(len(names)) + np.uint64(place)
        total[rows] += value_hashes(cell, stays.values[rows, column])
    return np.add.reduceat(total, stays.offsets[:-1])
