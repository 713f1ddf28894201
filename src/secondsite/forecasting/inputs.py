"""Read and check what a user asks of a twin: how far to look, from where, and under which plan.

A plan is a table with `step`, a column for each treatment, and optionally `id`.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from secondsite.arguments import MAX_SEED, PATHS, Ahead, Sources, Time, Times, checked
from secondsite.errors import InputError, listed, require_range, suggestion
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.settings import MAX_HORIZON, TwinSettings
from secondsite.notices import notice
from secondsite.sites.predictions.reading import require_distinct
from secondsite.sites.records.levels import Level, category, level_of, variable_of
from secondsite.sites.records.stays import VISIT, Stays
from secondsite.sites.site import Site
from secondsite.sites.sources import only_site, read_each
from secondsite.tables.durations import (
    UNITS,
    bare_number,
    duration_words,
    stated_hours,
    two_meanings,
    unit_name,
)
from secondsite.tables.reading import frame_table, table_of
from secondsite.tables.table import Table
from secondsite.tables.times import TimeReader

MAX_PATHS, MAX_YEARS_AHEAD = 10_000, 50
EVERY = "all"
STEP_TOLERANCE = 1e-6  # a time this share of a step before a row counts as that row's
VISIT_TOLERANCE = 1 / 3600  # and so does one this many hours before a visit
USUAL_CELL = "usual"  # a cell with this word leaves the dose to usual care
_OTHER_COLUMNS = ("id", "step", "rare", "assumes")  # that a plan may have beside its treatments


@dataclass(frozen=True)
class ForecastOptions:
    """The arguments of a forecast, checked as far as they can be without the twin and the site."""

    steps: int
    hours: np.ndarray | None  # the ascending times ahead, if any stand in for the steps
    at: Times
    plan: Any
    against: Any
    counterfactual: bool
    paths: int
    seed: int

    @property
    def causal(self) -> bool:
        """Whether the forecast sets treatments, and so rests on causal assumptions."""
        return self.plan is not None or self.counterfactual

    def hours_ahead(self, settings: TwinSettings) -> np.ndarray | None:
        """Return the times that a twin of visits forecasts, or None for a twin on a grid.

        Steps stand for visits at the twin's usual gap.
        """
        if not settings.usual_gap:
            if self.hours is not None:
                raise InputError(
                    "`ahead` is for a twin of visits, and this one has regular steps. Give `steps`."
                )
            return None
        usual = settings.usual_gap * np.arange(1, self.steps + 1)
        hours = usual if self.hours is None else self.hours
        if hours[-1] > settings.longest_record:
            notice(
                "The longest records that the twin learned from span about "
                f"{duration_words(settings.longest_record, rough=True)}. A forecast beyond that is "
                "an extrapolation, and its interval is not calibrated."
            )
        return hours

    def plans(self, twin: TwinModel) -> tuple["Plan", "Plan"]:
        """Read the plan and the one that it is compared with. Each is usual care by default."""
        no_doses = np.full((self.steps, 1, len(twin.treatments)), np.nan, np.float32)
        plan, against = (
            Plan("usual care", None, no_doses)
            if source is None
            else read_plan(source, argument, twin.treatments, self.steps)
            for argument, source in (("`plan`", self.plan), ("`against`", self.against))
        )
        return plan, against


@checked
def forecast_options(
    steps: int | None = None,
    ahead: Ahead = None,
    at: Times = None,
    plan: Any = None,
    against: Any = None,
    counterfactual: bool = False,
    *,
    paths: int = PATHS,
    seed: int = 0,
) -> ForecastOptions:
    """Refuse arguments with which no paths can be simulated. They are those of `forecast`."""
    hours = np.unique([_hours_ahead(time) for time in as_list(ahead)])
    if (steps is None) == (not len(hours)):
        raise InputError(
            "Say how far to look: give either `steps` or, for a twin of visits, a time such as "
            "`ahead='6mo'`."
        )
    if len(hours) > MAX_HORIZON:
        raise InputError(f"`ahead` names {len(hours)} times, and the limit is {MAX_HORIZON}.")
    require_range("steps", steps, 1, MAX_HORIZON)
    require_range("paths", paths, 2, MAX_PATHS)
    require_range("seed", seed, 0, MAX_SEED)
    if against is not None and plan is None:
        raise InputError("`against` is what a plan is compared with. Give `plan` too.")
    if counterfactual and len(hours):
        raise InputError("A counterfactual replays the recorded visits. Give `steps`, not `ahead`.")
    if counterfactual and at is None:
        raise InputError("A counterfactual replays what followed a time. Give that time as `at`.")
    count, times = (len(hours), hours) if steps is None else (int(steps), None)
    return ForecastOptions(count, times, at, plan, against, counterfactual, int(paths), int(seed))


def as_list(given: Any) -> list[Any]:
    """Return the values of an argument that may be None, one value or several."""
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _hours_ahead(time: object) -> float:
    if (hours := stated_hours(time, "ahead")) is None:
        raise InputError(
            f"`ahead='{time}'` is not a time with a clear unit. Write it as 10d, 6w, 6mo or 2y."
        )
    if not 0 < hours <= MAX_YEARS_AHEAD * UNITS["years"]:
        raise InputError(f"`ahead='{time}'` must be over 0, and at most {MAX_YEARS_AHEAD} years.")
    return hours


def read_stays(twin: TwinModel, site: Sources, *, causal: bool) -> Site[Stays]:
    """Read and check the one site of a forecast. `causal` says that treatments will be set."""
    read = only_site(read_each(twin.reader(()), site), "A twin is rolled forward")
    twin.check_site(read)
    if causal and (unrecorded := read.data.lacking(list(twin.treatments))):
        notice(
            f"{read.name} does not record {listed(unrecorded)}: none is taken to have been given."
        )
    if read.simulated or twin.card.simulated:
        notice("These results rest on simulated data.")
    return replace(read, data=twin.readable(read.data))


def origin_rows(stays: Stays, at: Times, site: str) -> np.ndarray:
    """Return each stay's last row at or before each of the times `at`, in ascending order.

    With no time, return each stay's last row, and with "all", every row. A stay that does not cover
    a time is skipped, with a notice that names the `site`.
    """
    times = as_list(at)
    if not times:
        return stays.offsets[1:] - 1
    if any(str(time).casefold() == EVERY for time in times):
        return np.arange(len(stays.time))
    first, found = stays.offsets[:-1], []
    for time in times:
        if stays.clock.step == VISIT:  # a record's last visit holds however late the time is
            steps = _last_visits(stays, time, site)
        else:
            steps = (_hours_at(stays, time) - stays.time[first]) / stays.clock.step
        inside = (steps >= -STEP_TOLERANCE) & (steps <= stays.lengths - 1 + STEP_TOLERANCE)
        found.append(first[inside] + np.floor(steps[inside] + STEP_TOLERANCE).astype(np.int64))
        if not inside.all():
            notice(
                f"{site}: {(~inside).sum():,} {stays.unit}(s) do not cover {time}, and are skipped."
            )
    if not len(rows := np.unique(np.concatenate(found))):
        clock = stays.keys()["time"]
        raise InputError(
            f"`at={times[0]}` lies outside every {stays.unit} of {site}, whose times run from "
            f"{clock.min()!s} to {stays.clock.moment(clock.max())}. Choose a time between them."
        )
    return rows


def _last_visits(stays: Stays, time: Time, site: str) -> np.ndarray:
    """Return the place of each record's last visit by this time, or −1 if it has none."""
    hours, first = _hours_at(stays, time), stays.offsets[:-1]
    by_then = stays.time <= hours[stays.stay_of_row] + VISIT_TOLERANCE
    steps = np.add.reduceat(by_then.astype(np.int64), first) - 1
    earlier = (hours - stays.time[first + steps])[steps >= 0]
    if len(earlier) and earlier.max() > 24:
        notice(
            f"{site}: the forecasts count from each record's last visit by {time}, which is up to "
            f"{duration_words(earlier.max(), rough=True)} earlier. The column time has that visit."
        )
    return steps


def _hours_at(stays: Stays, time: Time) -> np.ndarray:
    """Convert a time to hours on each stay's clock, with one value for each stay."""
    if (stated := stated_hours(time, "at")) is not None:
        return np.full(len(stays), stated)
    clock, table = stays.clock, frame_table(pl.DataFrame({"at": [str(time)]}), "`at`")
    read = TimeReader(clock.unit, fix="Give it as year-month-day.").read(table, "at")[0]
    if np.isnan(read.hours[0]):
        raise InputError(
            f"`at={time}` is not a time. Give one such as 13h, a date like '2024-01-31 14:00', "
            f"or {EVERY}."
        )
    if (number := bare_number(time)) and not read.dated:
        _require_one_meaning(stays, number)
    if clock.dated and not read.dated:
        if number:
            notice("The data's times are dates, so `at` is taken as hours into each stay.")
        return np.full(len(stays), read.hours[0] / read.unit)
    if read.dated and not clock.dated:
        raise InputError(
            f"`at={time}` is a date, but the data's times are numbers. Give one such as 13h."
        )
    if read.zoned != clock.zoned:
        fix = "Add a zone, such as +01:00 or Z" if clock.zoned else "Leave its zone out"
        raise InputError(f"Only one of `at={time}` and the data's times names a zone. {fix}.")
    return read.hours[0] - (
        np.zeros(len(stays)) if stays.start_hours is None else stays.start_hours
    )


def _require_one_meaning(stays: Stays, number: float) -> None:
    """Refuse a bare `at` that could be hours into a stay, and a time in another unit too."""
    clock = stays.clock
    slow = clock.step == VISIT or clock.step >= UNITS["days"]
    if clock.dated and clock.step == VISIT:
        raise InputError(
            f"`at={number:g}` is a number, but the visits have dates. Give a date, or 2y."
        )
    if clock.dated:
        other = "days" if slow else "hours"
    elif (slow and clock.unit >= UNITS["days"]) or not 0 < number <= stays.time.max():
        return  # nobody would count these in hours, or no stay lasts for so many
    else:
        other = unit_name(clock.unit)
    if other != "hours":
        raise InputError(f"`at={number:.10g}` {two_meanings(number, other, 'hours')}")


@dataclass(frozen=True)
class Plan:
    """The doses of A treatments over H steps, in their units."""

    source: str  # what messages call it
    ids: pl.Series | None  # (S,) the stays that it is for, or None if it is for every stay
    doses: np.ndarray  # (H, S or 1, A) the doses just before each step; NaN for usual care

    def covers(self, ids: pl.Series) -> np.ndarray:
        """Tell, for each of these stays, whether the plan has doses for it."""
        return (
            np.full(len(ids), True)
            if self.ids is None
            else ids.is_in(self.ids.implode()).to_numpy()
        )

    def for_stays(self, ids: pl.Series) -> np.ndarray:
        """Return the doses (H, len(ids), A) for these stays, all of which the plan must cover."""
        if self.ids is None:
            return np.broadcast_to(self.doses, (len(self.doses), len(ids), self.doses.shape[2]))
        return self.doses[:, ids.replace_strict(self.ids, range(len(self.ids))).to_numpy()]


def require_treatments(treatments: Collection[str], what: str) -> None:
    """Refuse a model that knows no treatments. `what` is the argument that needs them."""
    if not treatments:
        raise InputError(
            f"{what} needs a model that knows treatments, and this one was trained without any, so "
            "it cannot tell what they do. Name their columns as treatments in site.toml, and "
            "train again."
        )


def read_plan(source: Any, argument: str, usual: Mapping[str, float], steps: int) -> Plan:
    """Read and check a plan from a file or a data frame. Rows beyond `steps` are not used.

    `usual` gives each treatment's usual dose, which is 0 if it was never given in training.
    `argument` names the plan in messages.
    """
    treatments = list(dict.fromkeys(map(variable_of, usual)))
    require_treatments(treatments, argument)
    table = table_of(source, argument)
    known = {name.casefold() for name in (*treatments, *_OTHER_COLUMNS)}
    step = _steps(table)
    if unknown := [name for name in table.cells.columns if name.casefold() not in known]:
        raise InputError(
            f"{table.source}: {unknown[0]!r} is not one of the model's treatments. "
            f"{suggestion(unknown[0], treatments)}"
        )
    columns = [table.find(name) for name in treatments]
    if not any(columns):
        raise InputError(f"{table.source} names no treatment. Add a column: {listed(treatments)}.")
    if absent := [name for name, column in zip(treatments, columns, strict=True) if not column]:
        notice(f"{table.name} has no column for {listed(absent)}, which follow(s) usual care.")

    named = table.find("id")
    of_row = _ids(table, named) if named else pl.repeat("", len(table), eager=True)
    keys = pl.DataFrame({"id": of_row, "step": step} if named else {"step": step})
    require_distinct(
        table, keys, "Give each step once." if named else "Keep one, or add a column id."
    )
    stay, used = of_row.rank("dense").to_numpy() - 1, step <= steps
    ids = of_row.unique().sort()
    if len(short := np.flatnonzero(np.bincount(stay[used], minlength=len(ids)) < steps)):
        first = np.setdiff1d(np.arange(1, steps + 1), step[stay == short[0]])[0]
        whose = f" for {ids[int(short[0])]}" if named else ""
        raise InputError(
            f"{table.source} is shorter than the horizon of {steps} step(s): it has no step {first}"
            f"{whose}. Add its row, or lower `steps`."
        )
    doses, rows = np.full((steps, len(ids), len(usual)), np.nan, np.float32), table.take(used)
    for at, (name, amount) in enumerate(usual.items()):
        if column := table.find(variable_of(name)):
            given = (
                _level(rows, column, name, usual)
                if isinstance(name, Level)
                else _doses(rows, column)
            )
            if not amount and len(never_given := np.flatnonzero(np.nan_to_num(given))):
                raise InputError(
                    f"{rows.where(never_given[0])}: {name} was never given in training, so the "
                    "model cannot tell what it does. Leave it out of the plan."
                )
            doses[step[used] - 1, stay[used], at] = given
    return Plan(table.source, ids if named else None, doses)


def _ids(table: Table, column: str) -> pl.Series:
    """Read the ids, without the apostrophe that our files put before formula-like text."""
    return table.filled(table.ids(column)).str.replace(r"^'('*[=+\-@])", "$1")


def _steps(table: Table) -> np.ndarray:
    """Read the column `step`, which must hold whole numbers from 1 upwards."""
    column = table.require("step", "A plan has a row for each step.")
    step = table.numbers(column)
    if len(wrong := np.flatnonzero(~((step >= 1) & (step == step.round())))):
        if np.isnan(step[wrong[0]]):
            raise table.empty(column, wrong[0])
        raise InputError(
            f"{table.where(wrong[0])}: {column} is {step[wrong[0]]:g}. Count 1, 2, 3: step 1 holds "
            "what is given between the origin and the first forecast."
        )
    return step.clip(max=2**62).astype(np.int64)


def _doses(table: Table, column: str) -> np.ndarray:
    """Read a column of doses, with NaN where the plan says to follow usual care."""
    fixed = (table.text(column).str.to_lowercase() != USUAL_CELL).fill_null(True).to_numpy()
    doses, given = np.full(len(table), np.nan), table.take(fixed)
    doses[fixed] = given.numbers(column)
    if len(empty := np.flatnonzero(np.isnan(doses[fixed]))):
        raise InputError(
            f"{given.where(empty[0])}: {column} is empty. Write 0 for no dose, or {USUAL_CELL} for "
            "usual care."
        )
    return doses


def _level(table: Table, column: str, level: str, names: Iterable[str]) -> np.ndarray:
    """Read the doses of one level, `name=word`, of a treatment that is given as a category.

    The dose is 1 where the column names this level, 0 where it names another, and NaN for usual
    care.
    """
    chosen = table.filled(table.text(column)).str.to_lowercase()
    words = {level_of(n).lower() for n in names if category(n) == category(level)}
    if len(wrong := (~chosen.is_in([*words, USUAL_CELL])).arg_true()):
        raise InputError(
            f"{table.where(wrong[0])}: {column} is {chosen[wrong[0]][:40]!r}. "
            f"Write one of {listed([*sorted(words), USUAL_CELL], 20)}."
        )
    left = (chosen == USUAL_CELL).to_numpy() & (USUAL_CELL not in words)
    return np.where(left, np.nan, chosen == level_of(level).lower())
