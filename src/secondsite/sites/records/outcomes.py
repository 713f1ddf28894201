"""Put labels on the grid. They may be given by step, by stay, as the time of an event, or with
follow-up."""

from dataclasses import dataclass

import numpy as np

from secondsite.disclosure import is_small
from secondsite.errors import InputError
from secondsite.metrics.censoring import in_unit, labels_by
from secondsite.notices import notice
from secondsite.sites.records.cohorts import COHORT_TARGET
from secondsite.sites.records.description import ONE_KIND_OF_OUTCOME, Description
from secondsite.sites.records.grid import MAX_STEPS, MAX_YEARS, SLACK, Grid
from secondsite.sites.records.layouts.roles import ENTRY
from secondsite.sites.records.raw import FOLLOW_UP, RawStays
from secondsite.sites.records.stays import VISIT, Stays, Target
from secondsite.tables.durations import UNITS, duration_words
from secondsite.tables.labels import at_horizon, checked_follow_up
from secondsite.tables.missingness import require_both_outcomes
from secondsite.tables.times import local_hours

GIVE_UNIT = 'Give its unit in site.toml, such as time_unit = "days".'
_LAST = "its last"
MOST_MINUTES = 120  # a horizon up to this, such as "6m", was probably meant to be in months


@dataclass(frozen=True)
class Labels:
    """The label of each step, and how the site gave its outcome."""

    target: Target
    values: np.ndarray  # (R,) NaN at each step that is not scored
    cutoffs: np.ndarray  # (S,) how many of a stay's steps may enter a loss or a measure
    too_short: np.ndarray  # (S,) whether it ends, or has its event, before it could be judged
    follow_up: np.ndarray | None = None  # as in `Stays`


def labels_on(grid: Grid, description: Description) -> Labels:
    """Return the labels of the grid's steps, in whichever way the site gives its outcome."""
    raw, lengths = grid.raw, np.diff(grid.offsets)
    values = np.full(grid.offsets[-1], np.nan, np.float32)
    if FOLLOW_UP in raw.stay_times:
        return _by_follow_up(grid, description)
    if not raw.timed and description.horizon:
        raise InputError(
            f"{raw.name} has no column 'time' and no follow_up, so it has no use for horizon. Name "
            "one of them under [columns] in site.toml, or remove that setting."
        )
    if description.horizon and (description.at is not None or description.columns.prediction_time):
        raise InputError(f"{raw.name}: {ONE_KIND_OF_OUTCOME}.")
    if raw.stay_labels is not None and "event_time" not in raw.stay_times:
        require_both_outcomes(raw.stay_labels[lengths > 0], raw.name)
    if not raw.timed:
        given = values if raw.stay_labels is None else raw.stay_labels[lengths > 0]
        return Labels(COHORT_TARGET, given.astype(np.float32), lengths, lengths < 0)
    if "event_time" in raw.stay_times:
        if not description.horizon:
            raise InputError(
                f"{raw.name} has an event_time, but no horizon. "
                'Say in site.toml how far ahead to warn: horizon = "12h".'
            )
        return _before_event(grid, description.horizon, description.min_cell_count)
    if description.horizon:
        raise InputError(
            f"{raw.name} has a horizon, but no event_time or follow_up. Name one under [columns]."
        )
    if raw.stay_labels is not None:
        return _by_stay(grid, raw.stay_labels, description.at)
    if raw.step_labels:
        timeline, labels = raw.step_labels
        require_both_outcomes(labels, raw.name)
        cells = grid.cells(timeline)
        np.fmax.at(values, cells[cells >= 0], labels[cells >= 0].astype(np.float32))
    target = Target(words="the label of each visit") if raw.visits else Target()
    return Labels(target, values, lengths, lengths < 0)


def _by_follow_up(grid: Grid, description: Description) -> Labels:
    """Label each step by whether the event is seen within the horizon from there.

    With a prediction time, only that step has a label.
    """
    raw, lengths = grid.raw, np.diff(grid.offsets)
    follow_up, after_event = follow_up_on(grid, description)
    cutoffs = np.diff(np.r_[0, (~after_event).cumsum()][grid.offsets])
    target, too_short = Target("event") if raw.timed else COHORT_TARGET, cutoffs == 0
    if description.at is not None or "prediction_time" in raw.stay_times:
        if raw.visits:
            once, follow_up = _from_landmark(grid, follow_up, description.at)
        else:
            once = _by_stay(grid, np.zeros(len(lengths)), description.at)
        follow_up[np.isnan(once.values)] = np.nan
        target, cutoffs, too_short = once.target, np.minimum(cutoffs, once.cutoffs), once.too_short
    target = followed_target(raw, description, target)
    unit, horizon = _unit(raw, description) or target.time_unit, target.horizon or 0
    hours = UNITS[unit or "hours"]
    put = (
        at_horizon(in_unit(follow_up, hours), horizon / hours, unit, raw.name)[:, 0]
        == horizon / hours
    )
    follow_up[put, 0] = horizon
    values = labels_by(follow_up, horizon).astype(np.float32)
    return Labels(target, values, cutoffs, too_short, follow_up)


def _from_landmark(
    grid: Grid, follow_up: np.ndarray, at: float | None
) -> tuple[Labels, np.ndarray]:
    """Mark the last visit by the prediction time, and count its follow-up from that time.

    Every record that is still followed then is scored. To ask for a later visit would choose the
    patients by their future.
    """
    raw, lengths = grid.raw, np.diff(grid.offsets)
    hours, when = prediction_times(grid, at)
    cutoffs = grid.steps_by(hours)[0].astype(np.int64)
    waited = (hours.repeat(lengths) - grid.time).round(6)
    follow_up = _after(follow_up, waited)
    last = grid.offsets[:-1] + cutoffs - 1
    scored = (cutoffs > 0) & (follow_up[last, 0] > SLACK * grid.step)
    if (missed := ((lengths > 0) & ~scored).sum()) and raw.stay_labels is not None:
        notice(
            f"{raw.name}: {missed:,} record(s) have no visit by {when} or are no longer followed "
            "then, so they are not scored.",
            raw.name,
            minor=True,
        )
    values = np.full(len(follow_up), np.nan, np.float32)
    values[last[scored]] = 0
    return Labels(_judged_at(grid, when), values, cutoffs, ~scored), follow_up


def _after(follow_up: np.ndarray, hours: np.ndarray) -> np.ndarray:
    """Return the follow-up as it is left after these (R,) hours."""
    time, ending, *entry = follow_up.T
    later = ((one - hours).round(6).clip(min=0) for one in entry)
    return np.column_stack([(time - hours).round(6), ending, *later])


def _before_event(grid: Grid, horizon: float, limit: int) -> Labels:
    """Label a step 1 if the event is at most `horizon` hours ahead, and otherwise 0.

    The steps from the event onwards have no label.
    """
    lengths = np.diff(grid.offsets)
    event = _event_hours(grid)
    ahead = np.repeat(event, lengths) - grid.time
    before = ahead > SLACK * grid.step
    values = np.where(before, ahead <= horizon + SLACK * grid.step, np.nan).astype(np.float32)
    cutoffs = np.diff(np.r_[0, before.cumsum()][grid.offsets])
    if early := ((cutoffs == 0) & (lengths > 0)).sum():
        notice(
            f"{grid.raw.name}: {_count_text(early, limit)} {grid.raw.unit}(s) have the event by "
            f"their first {_step(grid)}, and are not scored.",
            grid.raw.name,
            minor=True,
        )
    _note_short_records(grid, event, horizon, limit)
    target = Target("event", f"an event within {grid.words(horizon)}")
    return Labels(target, values, cutoffs, cutoffs == 0)


def _count_text(count: int, limit: int) -> str:
    """Notices go into reports, so they give no small count of patients with or without an event."""
    return f"under {limit}" if is_small(count, limit) else f"{count:,}"


def _note_short_records(grid: Grid, event: np.ndarray, horizon: float, limit: int) -> None:
    """Count the stays without the event that are taken to be free of it past their own end."""
    raw, present = grid.raw, np.diff(grid.offsets) > 0
    ends = last = grid.time[grid.offsets[1:] - 1]
    for role in raw.stay_times.keys() & {"end", "event_time"}:
        ends = np.fmax(ends, grid.hours(raw.stay_times[role]))
    if short := (present & np.isinf(event) & (ends < last + horizon)).sum():
        notice(
            f"{raw.name}: {_count_text(short, limit)} {raw.unit}(s) without the event end before "
            f"the horizon of their last {_step(grid)}s, and count as free of it. That is right if "
            "discharge ends the risk. If their follow-up just ended, name the time at which each "
            "was last seen as follow_up under [columns] in site.toml, in place of event_time.",
            raw.name,
        )


def _step(grid: Grid) -> str:
    return "visit" if grid.raw.visits else "step"


def _event_hours(grid: Grid) -> np.ndarray:
    """Return the (S,) hour of each stay's event, which is infinite if it has none.

    In a stay whose label is 0, the given time is that of censoring and not of an event.
    """
    raw = grid.raw
    event, status = grid.hours(raw.stay_times["event_time"]), raw.stay_labels
    if raw.step_labels:
        status = np.full(len(event), np.nan)
        np.fmax.at(status, raw.step_labels[0].stay, raw.step_labels[1])
    limit = f"{MAX_YEARS} years" if raw.visits else f"{MAX_STEPS:,} steps"
    faults = {
        "has the event but no event_time": np.isnan(event) & (status == 1),
        f"has an event_time over {limit} away": abs(event / grid.step - grid.first) > MAX_STEPS,
    }
    for fault, stays in faults.items():
        if len(wrong := np.flatnonzero(stays & (np.diff(grid.offsets) > 0))):
            which = f"the {raw.unit} {raw.ids[int(wrong[0])]}"
            raise InputError(f"{raw.name}: {which} {fault}. Correct it.")
    return np.where(np.isnan(event) | (status == 0), np.inf, event)


def prediction_times(grid: Grid, at: float | None) -> tuple[np.ndarray, str]:
    """Return the (S,) hours at which the stays are judged, and the words for that time."""
    raw = grid.raw
    if stated := raw.stay_times.get("prediction_time"):
        return grid.hours(stated), "its prediction time"
    if at not in (None, np.inf):
        return grid.hours_at(at), grid.moment(at)
    hours, when = grid.time[grid.offsets[1:] - 1], f"{_LAST} {_step(grid)}"
    if len(ends := np.unique(hours[np.diff(grid.offsets) > 0])) == 1:
        return hours, grid.moment(ends[0])
    return hours, when


def _by_stay(grid: Grid, labels: np.ndarray, at: float | None) -> Labels:
    """Put each stay's label on the last step that ends by its prediction time."""
    raw, lengths = grid.raw, np.diff(grid.offsets)
    present, (hours, when) = lengths > 0, prediction_times(grid, at)
    wanted, reached = grid.steps_by(hours)
    scored = present & (wanted >= 1) & reached
    ended = np.zeros(len(lengths), bool)
    if (end := raw.stay_times.get("end")) and (
        "prediction_time" in raw.stay_times or at not in (None, np.inf)
    ):
        ended = present & (grid.hours(end) < hours - SLACK * grid.step)  # even within that step
    scored &= ~ended
    if ended.any():
        notice(
            f"{raw.name}: {ended.sum():,} {raw.unit}(s) end before {when}, so they are not scored.",
            raw.name,
            minor=True,
        )
    if missed := (present & ~scored & ~ended).sum():
        who, still = ("", "followed") if raw.visits else ("the records of ", "in the unit")
        notice(
            f"{raw.name}: {who}{missed:,} {raw.unit}(s) do not reach {when}, so they are "
            f"not scored. If they were still {still}, give end or length in site.toml.",
            raw.name,
        )
    if (unknown := (scored & np.isnan(labels)).sum()) and not np.isnan(labels).all():
        notice(
            f"{raw.name}: {unknown:,} {raw.unit}(s) have no outcome, and are not scored.",
            raw.name,
            minor=True,
        )
    cutoffs = np.clip(np.nan_to_num(wanted), 0, lengths).astype(np.int64)
    values = np.full(grid.offsets[-1], np.nan, np.float32)
    values[(grid.offsets[:-1] + cutoffs - 1)[scored]] = labels[scored]
    return Labels(_judged_at(grid, when), values, cutoffs, ~scored)


def unstated_time(source: str, stays: Stays, description: Description, model: Target | None) -> str:
    """Ask for the prediction time, if the stays would be scored at their last steps although
    neither the site nor the `model` says so. Otherwise return nothing. Visits get a notice."""
    when = stays.target.words.partition(", judged at ")[2]
    stated = description.at is not None or (model and model.words == stays.target.words)
    if stated or not when.startswith(_LAST) or np.isnan(stays.labels).all():
        return ""
    if stays.clock.step == VISIT:  # a twin learns its forecasts from every visit up to that time
        notice(
            f"{source}: each record is scored at {when}, which may be so near the outcome that it "
            'flatters the model. Set a time in site.toml, such as at = "1y", or set at = "last".',
            source,
        )
        return ""
    return (
        f"{source} has an outcome for each {stays.unit}, but no time at which to predict it. To "
        f"score each at {when}, which may be just before the outcome, would flatter the model. Set "
        'a time in site.toml, such as at = "24h". If the data ends at the time of '
        'prediction, set at = "last".'
    )


def _judged_at(grid: Grid, when: str) -> Target:
    return Target("stay", f"the outcome of the {grid.raw.unit}, judged at {when}")


def with_horizon(description: Description, raw: RawStays) -> Description:
    """Return the description with the horizon of a site with follow-up in hours.

    A bare number is in the unit of the follow-up. A model's horizon replaces the site's own.
    """
    if FOLLOW_UP not in raw.stay_times:
        return description
    if description.is_for_published:
        description = _on_one_clock(description, raw)
    _require_units(description, raw)
    declared, known = description.horizon, description.followed
    if declared and description.is_bare("horizon"):
        declared *= UNITS[description.time_unit]
    if not (horizon := known.horizon if known else declared):
        raise InputError(
            f"{raw.name} has a follow_up, but no horizon. Give one in site.toml, such as "
            'horizon = "1y".'
        )
    if known and declared and not np.isclose(declared, horizon):
        if known.time_unit and not _unit(raw, description):
            raise InputError(
                f"{raw.name} has another horizon than {known.words}, and no time_unit. {GIVE_UNIT}"
            )
        notice(
            f"{raw.name} has another horizon than the model, so it is judged on {known.words}.",
            raw.name,
        )
    return description.at_horizon(horizon)


def _on_one_clock(description: Description, raw: RawStays) -> Description:
    """If only one of a site and an equation states its unit of time, both must have the same number
    as their horizon. The site's own horizon is then used."""
    known, unit, declared = description.followed, _unit(raw, description), description.horizon
    if not (known and known.horizon) or (unit and known.time_unit) or raw.stay_labels is None:
        return description
    ours = known.horizon / known.unit
    bare = description.is_bare("horizon")
    same = declared and (bare or unit) and np.isclose(declared / (1 if bare else UNITS[unit]), ours)
    if known.time_unit and not same:
        raise InputError(
            f"{raw.name}: the equation predicts {known.words}, but follow_up has no unit. "
            f"{GIVE_UNIT}"
        )
    if not same and (unit or declared):
        raise InputError(
            f"{raw.name}: the equation's horizon of {ours:g} has no unit, and is not this site's "
            f'horizon. Give it one in the equation\'s file, such as horizon = "{ours:g}d" or '
            f'"{ours:g}y".'
        )
    if not same:
        notice(
            f"{raw.name}: the equation's horizon of {ours:g} is taken to be in the unit of "
            "follow_up, since neither states one."
        )
    return description.following(None) if unit else description


def _unit(raw: RawStays, description: Description) -> str:
    """Return the unit in which a site's own follow-up is shown, or nothing if that is unknown."""
    if description.has_time_unit:
        return str(description.time_unit)
    if raw.stay_times[FOLLOW_UP].dated:
        return "hours" if raw.timed and (description.horizon or np.inf) < 48 else "days"
    return "hours" if raw.timed and not raw.timeline.times.dated else ""


def _require_units(description: Description, raw: RawStays) -> None:
    """Refuse a site whose follow-up or horizon could be in more than one unit."""
    declared, known, unit = description.horizon, description.followed, _unit(raw, description)
    if raw.timed and not unit:
        raise InputError(f"{raw.name}: the times are dates, but follow_up is a number. {GIVE_UNIT}")
    if known and unit and not known.time_unit:
        raise InputError(
            f"{raw.name}: follow_up is in {unit}, but the model's has no unit. Give time_unit at "
            "every site, or at none."
        )
    if not declared:
        return
    if description.is_bare("horizon"):
        if raw.stay_times[FOLLOW_UP].dated and not description.has_time_unit:
            raise InputError(
                f"{raw.name}: follow_up is a date, so horizon needs a unit, such as "
                f'"{declared:g}d".'
            )
    elif not (unit or (known and known.time_unit)):
        raise InputError(f"{raw.name}: horizon has a unit, but follow_up has none. {GIVE_UNIT}")
    elif declared <= MOST_MINUTES / 60 and (
        UNITS[description.time_unit] > 1 or not raw.timed or description.step == VISIT
    ):
        count = f"{declared * 60:g}"
        raise InputError(
            f'{raw.name}: the horizon is {count} minutes. For months, write "{count}mo".'
        )


def followed_target(raw: RawStays, description: Description, target: Target) -> Target:
    """Return what a site with follow-up predicts. `target` says at which rows it does."""
    known, horizon = description.followed, description.horizon
    assert horizon is not None
    unit = known.time_unit if known else _unit(raw, description)
    words = event_within(horizon, unit) + "".join(target.words.partition(", judged at ")[1:])
    codes = known if known and not description.competing else description
    return Target(target.kind, words, horizon, unit, codes.competing, codes.positive)


def event_within(horizon: float, time_unit: str) -> str:
    """Describe an outcome. Follow-up that has no `time_unit` is counted as if it were hours."""
    if not time_unit:
        return f"an event by time {horizon:g}"
    return f"an event within {duration_words(horizon)}"


def follow_up_on(grid: Grid, description: Description) -> tuple[np.ndarray, np.ndarray]:
    """Return the follow-up after each step, as `Stays` holds it, and the (R,) mask of the steps at
    or after an event. A step that has no follow-up left is NaN."""
    raw, lengths, zone = grid.raw, np.diff(grid.offsets), description.zone
    times, entry = raw.stay_times[FOLLOW_UP], raw.stay_times.get(ENTRY)
    if raw.stay_labels is None:
        return np.full((lengths.sum(), 2), np.nan), np.zeros(lengths.sum(), bool)
    for role in (FOLLOW_UP, ENTRY) if entry else (FOLLOW_UP,):
        if raw.stay_times[role].dated and not (
            raw.timeline.times.dated or "start" in raw.stay_times
        ):
            raise InputError(
                f"{raw.name}: {role} is a date, so name the date of the time 0 as start under "
                "[columns] in site.toml."
            )
    if entry and times.dated and not (entry.dated or description.has_time_unit):
        raise InputError(f"{raw.name}: follow_up is a date, but entry is a number. {GIVE_UNIT}")
    if entry and entry.dated and not (times.dated or _unit(raw, description)):
        raise InputError(f"{raw.name}: entry is a date, but follow_up is a number. {GIVE_UNIT}")
    hours, present = grid.hours(times), lengths > 0
    if raw.visits and times.dated:  # a date with no time of day may be that of the first visit
        hours = np.where(hours > -24, np.maximum(hours, 0), hours)
    elif raw.timed and times.dated and grid.step < 24:
        local = (local_hours(times.hours, zone) if zone else times.hours)[~np.isnan(hours)]
        if not (local % 24).any():
            notice(
                f"{raw.name}: follow_up has no time of day, so it lasts until the day's end.",
                raw.name,
            )
            hours = hours + 24
    ids, sites = raw.ids.filter(present), raw.attributes.get("site")
    by_stay = checked_follow_up(
        hours[present],
        raw.stay_labels[present],
        grid.hours(entry)[present] if entry else None,
        description.horizon or np.inf,
        raw.name,
        lambda at: f"{raw.name}, id {ids[at]}",
        None if sites is None else sites.filter(present),
    )
    follow_up = _after(by_stay.repeat(lengths[present], axis=0), grid.time)
    left, ending = follow_up.T[:2]
    at_end = left[lengths[present].cumsum() - 1]
    if raw.timed and (late := (at_end < -max(24, grid.step)).sum()):
        notice(
            f"{raw.name}: {late:,} {raw.unit}(s) go on for over a day after their follow-up ends, "
            "and are not scored there. Check that follow_up is on the same clock as the times.",
            raw.name,
        )
    over = (left <= SLACK * grid.step) & raw.timed
    return np.where(over[:, None], np.nan, follow_up), over & (ending > 0)
