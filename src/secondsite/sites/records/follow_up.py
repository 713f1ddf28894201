"""Give each row of a site its follow-up: the time that it has left, and how that ends."""

import numpy as np

from secondsite.errors import InputError
from secondsite.notices import notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.grid import SLACK, Grid
from secondsite.sites.records.raw import RawStays
from secondsite.sites.records.stays import VISIT, Target
from secondsite.tables.durations import UNITS, duration_words
from secondsite.tables.endings import checked_follow_up
from secondsite.tables.times import local_hours

FOLLOW_UP = "follow_up"
GIVE_UNIT = 'Give its unit in site.toml, such as time_unit = "days".'
MOST_MINUTES = 120  # a horizon up to this, such as "6m", was probably meant to be in months


def with_horizon(description: Description, raw: RawStays) -> Description:
    """Return the description with the horizon of a site with follow-up in hours.

    A bare number is in the unit of the follow-up. A model's horizon replaces the site's own.
    """
    if FOLLOW_UP not in raw.stay_times:
        if description.competing:
            raise InputError(
                f"{raw.name} has competing, but no follow_up. Name it under [columns]."
            )
        return description
    _require_units(description, raw)
    own, known = description.horizon, description.followed
    if own and description.is_bare("horizon"):
        own *= UNITS[description.time_unit]
    if not (horizon := known.horizon if known else own):
        raise InputError(
            f"{raw.name} has a follow_up, but no horizon. Give one in site.toml, such as "
            'horizon = "1y".'
        )
    if known and own and not np.isclose(own, horizon):
        if known.time_unit and not _unit(raw, description):
            raise InputError(
                f"{raw.name} has another horizon than {known.words}, and no time_unit. {GIVE_UNIT}"
            )
        notice(f"{raw.name} has another horizon than the model, so it is judged on {known.words}.")
    return description.at_horizon(horizon)


def _unit(raw: RawStays, description: Description) -> str:
    """Return the unit in which a site's own follow-up is shown, or nothing if that is unknown."""
    if description.has_time_unit:
        return str(description.time_unit)
    if raw.stay_times[FOLLOW_UP].dated:
        return "hours" if raw.timed and (description.horizon or np.inf) < 48 else "days"
    return "hours" if raw.timed and not raw.timeline.times.dated else ""


def _require_units(description: Description, raw: RawStays) -> None:
    """Refuse a site whose follow-up or horizon could be in more than one unit."""
    own, known, unit = description.horizon, description.followed, _unit(raw, description)
    if raw.timed and not unit:
        raise InputError(f"{raw.name}: the times are dates, but follow_up is a number. {GIVE_UNIT}")
    if known and unit and not known.time_unit:
        raise InputError(
            f"{raw.name}: follow_up is in {unit}, but the model's has no unit. Give time_unit at "
            "every site, or at none."
        )
    if not own:
        return
    if description.is_bare("horizon"):
        if raw.stay_times[FOLLOW_UP].dated and not description.has_time_unit:
            raise InputError(
                f'{raw.name}: follow_up is a date, so horizon needs a unit, such as "{own:g}d".'
            )
    elif not (unit or (known and known.time_unit)):
        raise InputError(f"{raw.name}: horizon has a unit, but follow_up has none. {GIVE_UNIT}")
    elif own <= MOST_MINUTES / 60 and (
        UNITS[description.time_unit] > 1 or not raw.timed or description.step == VISIT
    ):
        raise InputError(
            f'{raw.name}: the horizon is {own * 60:g} minutes. For months, write "{own * 60:g}mo".'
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
        return f"an event by the time {horizon:g} of follow-up"
    return f"an event within {duration_words(horizon)}"


def follow_up_on(grid: Grid, zone: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the (R, 2) hours of follow-up after each step with how it ends, and the (R,) mask of
    the steps at or after an event. A step that has no follow-up left is NaN."""
    raw, lengths = grid.raw, np.diff(grid.offsets)
    if raw.stay_labels is None:
        return np.full((lengths.sum(), 2), np.nan), np.zeros(lengths.sum(), bool)
    times = raw.stay_times[FOLLOW_UP]
    if times.dated and not (raw.timeline.times.dated or "start" in raw.stay_times):
        raise InputError(
            f"{raw.name}: follow_up is a date, so name the date on which it begins as start under "
            "[columns] in site.toml."
        )
    hours, present = grid.hours(times), lengths > 0
    if raw.visits and times.dated:  # a date with no time of day may be that of the first visit
        hours = np.where(hours > -24, np.maximum(hours, 0), hours)
    elif raw.timed and times.dated and grid.step < 24:
        local = (local_hours(times.hours, zone) if zone else times.hours)[~np.isnan(hours)]
        if not (local % 24).any():
            notice(f"{raw.name}: follow_up has no time of day, so it lasts until the day's end.")
            hours = hours + 24
    ids = raw.ids.filter(present)
    by_stay = checked_follow_up(
        hours[present], raw.stay_labels[present], raw.name, lambda at: f"{raw.name}, id {ids[at]}"
    )
    time, ending = by_stay.repeat(lengths[present], axis=0).T
    left = (time - grid.time).round(6)
    at_end = left[lengths[present].cumsum() - 1]
    if raw.timed and (late := (at_end < -max(24, grid.step)).sum()):
        notice(
            f"{raw.name}: {late:,} {raw.unit}(s) go on for over a day after their follow-up ends, "
            "and are not scored there. Check that follow_up is on the same clock as the times."
        )
    over = (left <= SLACK * grid.step) & raw.timed
    return np.where(over[:, None], np.nan, np.column_stack([left, ending])), over & (ending > 0)
