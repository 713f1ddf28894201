"""Put a site's rows on a grid of time steps. A step holds the last value measured within it."""

from dataclasses import dataclass, replace

import numpy as np

from secondsite.errors import InputError
from secondsite.notices import exclude, notice
from secondsite.sites.records.levels import told_apart, variable_of
from secondsite.sites.records.raw import RawStays, Readings, Timeline
from secondsite.sites.records.stays import offsets_of
from secondsite.tables.names import toml_value
from secondsite.tables.times import (
    Times,
    are_dates_alone,
    has_time_of_day,
    note_midnights,
    on_the_clock,
    rest_of_day,
)

MAX_STEPS = 20_000  # in one stay: over two years of hours
MAX_YEARS = 150  # of one record of visits
MAX_VARIABLES = 2_000
MAX_CELLS = 1_000_000_000  # steps × variables in one site: 4 GB
MAX_CLOCK = 1e9  # steps; beyond this, rounding errors in the hours would exceed SLACK
COLUMN_BLOCK = 16  # columns written at once, since one alone would touch every cache line
ROW_BLOCK = 2**15  # rows placed at once, so that the arrays in between stay in the cache
INTERVAL_BLOCK = 2**10  # rates written at once, each of which may fill a whole stay
SLACK = 1e-6  # the fraction of a step that is allowed for rounding errors in the times

LONG_GAP = 1_000  # a gap of more steps than this probably comes from a wrong date


def require_size(source: str, steps: int, variables: int) -> None:
    """Refuse a site that exceeds the limits on size, before its arrays are made."""
    if variables > MAX_VARIABLES:
        raise InputError(
            f"{source} has {variables:,} variables; the limit is {MAX_VARIABLES:,}. "
            "Keep only those that the model needs."
        )
    if steps * variables > MAX_CELLS:
        raise InputError(
            f"{source} has {steps:,} steps of {variables:,} variables; the limit is "
            f"{MAX_CELLS:,} values. Use a longer step, or split it into several sites."
        )


@dataclass(frozen=True)
class Grid:
    """The R time steps of S stays. A stay that has no usable row has no step."""

    raw: RawStays
    step: float  # hours
    start_hours: np.ndarray  # (S,) hour 0 of each stay, on the data's own clock
    first: np.ndarray  # (S,) the number of each stay's first step
    limits: tuple[np.ndarray, np.ndarray]  # (S,) the hours between which a row counts
    offsets: np.ndarray  # (S + 1,) where each stay's steps begin, and where the last ones end

    @property
    def time(self) -> np.ndarray:
        """The (R,) hour of the stay at which each step ends."""
        lengths = np.diff(self.offsets)
        return (
            np.arange(self.offsets[-1]) + np.repeat(self.first - self.offsets[:-1], lengths)
        ) * self.step

    def hours(self, times: Times, stay: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Convert times to hours of the stay. `stay` says which stay each time belongs to."""
        return _since_start(self.raw, self.start_hours, times, stay)

    def cells(self, timeline: Timeline) -> np.ndarray:
        """Return the (N,) step that each row falls in, or −1 for a row outside its stay."""
        hours = self.hours(timeline.times, timeline.stay)
        cells, lengths = np.empty(len(hours), np.int64), np.diff(self.offsets)
        low, high = self.limits[0] - SLACK * self.step, self.limits[1] + SLACK * self.step
        for start in range(0, len(hours), ROW_BLOCK):
            rows = slice(start, start + ROW_BLOCK)
            stay, hour = timeline.stay[rows].astype(np.intp), hours[rows]
            with np.errstate(over="ignore"):  # an absurd time is outside its stay
                place = np.ceil(hour / self.step - SLACK) - self.first[stay]
            inside = (low[stay] <= hour) & (hour <= high[stay])
            inside &= (place >= 0) & (place < lengths[stay])
            cells[rows] = np.where(inside, self.offsets[stay] + place, -1)
        return cells

    def hours_at(self, hour: float) -> np.ndarray:
        """Return the (S,) hours that the setting `at` stands for."""
        return np.full(len(self.first), hour)

    def steps_by(self, hours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how many of each stay's steps end by these (S,) hours, and whether it lasts
        until then."""
        count = np.floor(hours / self.step + SLACK) - self.first + 1
        return count, count <= np.diff(self.offsets)

    def words(self, hours: float) -> str:
        """Write a duration for a message."""
        return f"{hours:g} hours"

    def moment(self, hours: float) -> str:
        """Write a time within a stay for a message."""
        return f"hour {hours:g}"

    def note_gaps(self, filled: np.ndarray) -> None:
        """Give notices of empty steps that suggest wrong times. `filled` marks the others."""
        note_empty_steps(self, filled)

    def values(self, readings: list[Readings]) -> tuple[tuple[str, ...], np.ndarray]:
        """Return the names of the V variables and their (R, V) values.

        Each step gets its last value, or the sum of an amount. Of two values with the same time,
        the larger is kept. A static value fills every step of its stay.
        """
        names = {r.name.casefold(): r.name for r in reversed(readings)}
        keys = list(dict.fromkeys(r.name.casefold() for r in readings))
        steps, timeline = int(self.offsets[-1]), self.raw.timeline
        require_size(self.raw.name, steps, len(keys))
        cells, values = self.cells(timeline), np.empty((steps, len(keys)), np.float32)
        block = np.empty((min(COLUMN_BLOCK, len(keys)), steps), np.float32)
        note_outside(self, cells)
        filled = np.zeros(steps, bool)
        filled[cells[cells >= 0]] = True
        self.note_gaps(filled)
        named: dict[str, list[Readings]] = {key: [] for key in keys}
        for one in readings:
            named[one.name.casefold()].append(one)
        row_for_step = len(cells) == steps and (cells == np.arange(steps)).all()
        for index, key in enumerate(keys):
            column, latest = np.full(steps, np.nan, np.float32), np.full(steps, -np.inf)
            for one in sorted(named[key], key=lambda one: not one.static):
                numbers = np.asarray(one.values, np.float32)
                if one.until is not None:
                    numbers = np.where(np.isnan(one.until), numbers, np.nan)
                if one.static:
                    by_stay = np.full(len(self.first), np.nan, np.float32)
                    by_stay[one.rows] = numbers
                    column = np.fmax(column, np.repeat(by_stay, np.diff(self.offsets)))
                elif row_for_step and len(named[key]) == 1 and not one.amount:
                    column[one.rows] = numbers
                elif one.amount:
                    _add_up(column, cells[one.rows], numbers)
                else:
                    _keep_last(
                        column, latest, cells[one.rows], timeline.times.hours[one.rows], numbers
                    )
            for one in (one for one in named[key] if one.until is not None):
                self._run_until(column, one, cells[one.rows])
            note_dropped_doses(self.raw, named[key], cells, column)
            place = index % COLUMN_BLOCK
            block[place] = column
            if place + 1 == COLUMN_BLOCK or index + 1 == len(keys):
                values[:, index - place : index + 1] = block[: place + 1].T
        return told_apart([names[key] for key in keys]), values

    def _run_until(self, column: np.ndarray, rates: Readings, cells: np.ndarray) -> None:
        """Write each rate that has an end into the steps that end while it runs, and 0 into the
        next. Of several that run at once, the highest is kept."""
        assert rates.until is not None
        rows = (cells >= 0) & ~np.isnan(rates.until)
        first, numbers = cells[rows], np.asarray(rates.values, np.float32)[rows]
        stay = np.repeat(np.arange(len(self.first)), np.diff(self.offsets))
        # Complex numbers are ordered by the stay, and then by the time.
        ends = stay[first] + 1j * (rates.until[rows] - SLACK)
        stop = np.maximum(np.searchsorted(stay + 1j * self.time, ends), first)
        np.fmax.at(column, stop[stop < self.offsets[stay[first] + 1]], 0)
        for start in range(0, len(first), INTERVAL_BLOCK):
            block = slice(start, start + INTERVAL_BLOCK)
            counts = stop[block] - first[block]
            steps = np.arange(counts.sum()) + (first[block] - offsets_of(counts)[:-1]).repeat(
                counts
            )
            np.fmax.at(column, steps, numbers[block].repeat(counts))


@dataclass(frozen=True)
class StayBounds:
    """Where each of S stays begins and ends, as far as the data or its description says."""

    raw: RawStays
    step: float
    start_hours: np.ndarray  # (S,) hour 0 of each stay, on the data's own clock
    limits: tuple[np.ndarray, np.ndarray]  # (S,) the hours between which a row counts

    def hours_within(self, timeline: Timeline) -> np.ndarray:
        """Return each row's hour of its stay, which is NaN if it lies outside or is impossible."""
        hours = _since_start(self.raw, self.start_hours, timeline.times, timeline.stay)
        (low, high), slack = self.limits, SLACK * self.step
        inside = (hours >= low[timeline.stay] - slack) & (hours <= high[timeline.stay] + slack)
        return _without_far(timeline, np.where(inside, hours, np.nan), len(low), self.step)


def stay_bounds(raw: RawStays, step: float, length: float | None) -> StayBounds:
    """A stay runs from its start to its end or its declared `length`, whichever comes first."""
    count, main = len(raw.ids), raw.timeline
    start, start_hours = raw.stay_times.get("start"), np.zeros(count)
    absolute = main.times.dated or main.times.on_calendar
    if start and (main.times.dated or not start.dated):
        if main.times.dated != start.dated:
            raise InputError(f"{raw.name}: the times are dates, but start is not. Make it a date.")
        _require_same_zone(start, main.times, raw.name)
        start_hours = start.hours
    elif absolute:
        hours = _without_far(main, main.times.hours, count, step)
        start_hours = _extremes(main.stay, hours, count)[0]
    if length:
        _require_steps(raw, length / step)
    low = np.full(count, 0.0 if start or length or absolute else -np.inf)
    high = np.full(count, length or np.inf)
    if end := raw.stay_times.get("end"):
        high = np.fmin(high, _since_start(raw, start_hours, end, slice(None)))
    return StayBounds(raw, step, start_hours, (low, high))


def make_grid(raw: RawStays, step: float, length: float | None) -> Grid:
    """Work out the steps of each stay, each `step` hours long.

    A stay with no given start begins at its first row, and one with no end stops at its last.
    """
    count, bounds = len(raw.ids), stay_bounds(raw, step, length)
    start_hours, (low, high) = bounds.start_hours, bounds.limits
    earliest, latest = np.full(count, np.inf), np.full(count, -np.inf)
    for timeline in raw.timelines:
        spans = _extremes(timeline.stay, bounds.hours_within(timeline), count)
        earliest, latest = np.fmin(earliest, spans[0]), np.fmax(latest, spans[1])

    first = np.ceil(np.where(np.isfinite(low), low, earliest) / step - SLACK)
    last = np.ceil(np.where(np.isfinite(high), high, latest) / step - SLACK)
    usable = np.isfinite(first) & np.isfinite(last) & np.isfinite(start_hours) & (last >= first)
    if not usable.any():
        raise InputError(
            f"{raw.name} has no row within a stay. Check its times, start, end and length."
        )
    if dropped := (~usable).sum():
        notice(f"{raw.name}: {dropped:,} stay(s) have no start or no usable row, and are left out.")
        exclude(raw.name, "no start or no usable row", dropped, raw.unit)
    lengths = np.where(usable, last, -1) - np.where(usable, first, 0) + 1
    _require_steps(raw, lengths.max(), int(lengths.argmax()))
    first = np.where(usable, first, 0)
    clock = np.abs(first + np.where(usable, start_hours, 0) / step)
    if clock[farthest := int(clock.argmax())] > MAX_CLOCK:
        raise InputError(
            f"{raw.name}: the stay {raw.ids[farthest]} has an impossible time. Correct it."
        )
    first = first.astype(np.int64)
    return Grid(raw, step, start_hours, first, (low, high), offsets_of(lengths.astype(np.int64)))


def _require_steps(raw: RawStays, steps: float, stay: int | None = None) -> None:
    """Refuse a stay of more than `MAX_STEPS` steps."""
    if steps > MAX_STEPS:
        which = "a stay" if stay is None else f"the stay {raw.ids[stay]}"
        raise InputError(
            f"{raw.name}: {which} would have {steps:,.0f} steps; the limit is {MAX_STEPS:,} "
            "steps. Correct its dates, or set a longer step or a shorter length in site.toml."
        )


def _since_start(
    raw: RawStays, start_hours: np.ndarray, times: Times, stay: np.ndarray | slice
) -> np.ndarray:
    origin = replace(raw.timeline.times, hours=start_hours)
    return since_start(times, origin, raw.stay_times.get("start"), stay, raw.name)


def since_start(
    times: Times, origin: Times, start: Times | None, stay: np.ndarray | slice, source: str
) -> np.ndarray:
    """Convert times to hours since each stay's `origin`, which is on the measurements' clock.

    Where that has dates, a time that is a plain number already counts from there.
    """
    if times.dated and not origin.dated:
        if not (start and start.dated):
            raise InputError(
                f"{source} gives its measurements' times as numbers, and others as dates. "
                "Name the date at which each stay begins, as start under [columns]."
            )
        return times.hours - start.hours[stay]
    _require_same_zone(times, origin, source)
    return times.hours - origin.hours[stay] if times.dated == origin.dated else times.hours


def _require_same_zone(times: Times, others: Times, source: str) -> None:
    if times.dated and others.dated and times.zoned != others.zoned:
        raise InputError(
            f"{source}: some of its times name a zone and others do not. "
            'Give the zone of the others in site.toml: zone = "Europe/Paris".'
        )


def _without_far(timeline: Timeline, hours: np.ndarray, stays: int, step: float) -> np.ndarray:
    """Return the hours with NaN for each row that is impossibly far from the others of its stay.

    Such a row is skipped, and its time in `timeline` is set to NaN too.
    """
    earliest, latest = _extremes(timeline.stay, hours, stays)
    too_long = latest - earliest >= MAX_STEPS * step
    if not too_long.any():
        return hours
    rows = np.flatnonzero(too_long[timeline.stay] & ~np.isnan(hours))
    rows = rows[np.lexsort((hours[rows], timeline.stay[rows]))]
    _, starts, counts = np.unique(timeline.stay[rows], return_index=True, return_counts=True)
    medians = np.repeat(hours[rows[starts + (counts - 1) // 2]], counts)
    far = np.sort(rows[np.abs(hours[rows] - medians) >= MAX_STEPS * step / 2])

    def error(row: int) -> InputError:
        return InputError(
            f"{timeline.where(row)}: the time is so far from the others that its stay would "
            f"be too long; the limit is {MAX_STEPS:,} steps of a grid, or {MAX_YEARS} years of "
            "visits. Correct it, or set time_unit or step."
        )

    timeline.tolerate(far, "have a time far from the others of their stay, and are skipped", error)
    timeline.times.hours[far] = np.nan
    hours = hours.copy()
    hours[far] = np.nan
    return hours


def _extremes(stay: np.ndarray, hours: np.ndarray, stays: int) -> tuple[np.ndarray, np.ndarray]:
    earliest, latest = np.full(stays, np.inf), np.full(stays, -np.inf)
    np.fmin.at(earliest, stay, hours)
    np.fmax.at(latest, stay, hours)
    return earliest, latest


def _add_up(column: np.ndarray, cells: np.ndarray, values: np.ndarray) -> None:
    """Add each value to its step in `column`. A step with no value stays missing."""
    usable = (cells >= 0) & ~np.isnan(values)
    column[cells[usable]] = np.nan_to_num(column[cells[usable]])
    np.add.at(column, cells[usable], values[usable])


def _keep_last(
    column: np.ndarray, latest: np.ndarray, cells: np.ndarray, hours: np.ndarray, values: np.ndarray
) -> None:
    """Write the last value of each step into `column`, or the largest of those at that time.

    `latest` has the time of each value that is already in `column`, and is kept up to date.
    """
    usable = np.flatnonzero((cells >= 0) & ~np.isnan(values))
    cells, hours, values = cells[usable], hours[usable], values[usable]
    column[cells[hours > latest[cells]]] = np.nan
    np.maximum.at(latest, cells, hours)
    last = hours == latest[cells]
    cells, values = cells[last], values[last]
    earlier = column[cells]
    np.fmax.at(column, cells, values)
    # Of 0.0 and −0.0 the first is kept. They are equal, but a site's digest tells them apart.
    first = np.where(earlier == 0, earlier, values)
    zeros = np.flatnonzero((first == 0) & (column[cells] == 0))[::-1]
    column[cells[zeros]] = first[zeros]


def note_dropped_doses(
    raw: RawStays, readings: list[Readings], cells: np.ndarray, kept: np.ndarray
) -> None:
    """Give a notice if a step keeps only the last of several doses."""
    doses = [one for one in readings if one.dose and not (one.amount or one.static)]
    doses = [one for one in doses if not np.isin(np.nan_to_num(one.values), (0, 1)).all()]
    given = sum(np.count_nonzero(np.nan_to_num(one.values)[cells[one.rows] >= 0]) for one in doses)
    if doses and (dropped := given - np.count_nonzero(np.nan_to_num(kept))) > 0:
        notice(
            f"{raw.name}: {dropped:,} value(s) of {doses[0].name} are dropped, since each "
            "step keeps only its last. If they are amounts and not rates, have them added up: "
            f"amounts = {toml_value([doses[0].name])} in site.toml."
        )


def with_dates_at_days_end(
    raw: RawStays, readings: list[Readings], zone: str | None
) -> list[Readings]:
    """Move the values that have only a date to the end of that day, in the timeline too.

    At midnight, a model would see its values before they were measured. Nothing moves if the site
    counts in whole days, as it does if no time at all, or no label's, has a time of day. Call this
    once the grid is laid out, since the new times must not make a stay longer.
    """
    timeline = raw.timeline
    midnight, full_hour = on_the_clock(timeline.times, zone)
    if raw.visits or not midnight.any():
        return readings
    clocks = [timeline.times, *raw.stay_times.values()]
    clocks = [raw.step_labels[0].times] if raw.step_labels else clocks
    if not any(has_time_of_day(times, zone) for times in clocks):
        return readings
    places, alone = np.arange(len(midnight)), dict[int, np.ndarray]()  # by place in `readings`
    kept = np.zeros(len(places), bool)  # the rows that other variables need where they are
    for at, one in enumerate(readings):
        if not one.static:
            filled = ~np.isnan(one.values)
            rows = places[one.rows][filled & midnight[one.rows]]
            if are_dates_alone(len(rows), np.count_nonzero(filled & full_hour[one.rows])):
                alone[at] = rows
            else:
                kept[rows] = True
    if not alone:
        return readings
    note_midnights(raw.name, list(dict.fromkeys(variable_of(readings[at].name) for at in alone)))
    moved = np.unique(np.concatenate(list(alone.values())))
    copied, new = moved[kept[moved]], places.copy()
    new[copied] = len(places) + np.arange(len(copied))
    origin = np.r_[places, copied]
    times = timeline.times[origin]
    times.hours[new[moved]] += rest_of_day(timeline.times[moved], zone)
    raw.timeline = replace(
        timeline,
        stay=timeline.stay[origin],
        times=times,
        where=lambda row: timeline.where(int(origin[row])),
    )
    return [
        one if one.static else replace(one, rows=(new if at in alone else places)[one.rows])
        for at, one in enumerate(readings)
    ]


def note_outside(grid: Grid, cells: np.ndarray) -> None:
    """Give notices of the rows that lie outside their stays."""
    raw = grid.raw
    name, inside = raw.name, cells[cells >= 0]
    if outside := len(cells) - len(inside):
        notice(
            f"{name}: {outside:,} row(s) lie before the start or after the end of their "
            f"{raw.unit}, and are left out.",
            minor=2 * outside < len(cells),
        )
        exclude(name, f"a time outside the {raw.unit}", outside, "row")
        stay, count = raw.timeline.stay, len(grid.first)
        kept, lost = (np.bincount(stay[rows], minlength=count) for rows in (cells >= 0, cells < 0))
        if lonely := ((kept == 1) & (lost > 1)).sum():
            notice(
                f"{name}: {lonely:,} {raw.unit}(s) keep one row only. Check whether "
                "the date of that row is wrong."
            )


def note_empty_steps(grid: Grid, filled: np.ndarray) -> None:
    """Give notices of steps with no row, and of gaps that suggest wrong times."""
    raw, name = grid.raw, grid.raw.name
    if raw.one_row_per_time and not filled.all():
        notice(
            f"{name}: {(~filled).sum():,} time steps have no row, and count as nothing measured.",
            minor=True,
        )
    if (gaps := (np.diff(np.flatnonzero(filled)) > LONG_GAP).sum()) and np.isinf(
        grid.limits[1]
    ).all():
        notice(
            f"{name}: {gaps:,} gap(s) of over {LONG_GAP:,} steps lie within stays. "
            "Check their dates."
        )
    elif filled.mean() < 0.05 and not raw.timeline.times.dated and raw.timeline.times.unit == 1:
        notice(f"{name}: under 5% of the steps have a row. If time is not in hours, set time_unit.")
