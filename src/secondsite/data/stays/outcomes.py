"""Put labels on the grid. They may be given by step, by stay, or as the time of an event."""

from dataclasses import dataclass

import numpy as np

from secondsite.data.stays.cohort_table import COHORT_TARGET
from secondsite.data.stays.description import Description
from secondsite.data.stays.grid import MAX_STEPS, SLACK, Grid
from secondsite.data.stays.stays import Target
from secondsite.errors import InputError
from secondsite.notices import notice


@dataclass(frozen=True)
class Labels:
    """The label of each step, and how the site gave its outcome."""

    target: Target
    values: np.ndarray  # (R,) NaN at each step that is not scored
    cutoffs: np.ndarray  # (S,) how many of a stay's steps may enter a loss or a measure
    too_short: np.ndarray  # (S,) whether it ends, or has its event, before it could be judged


def labels_on(grid: Grid, description: Description) -> Labels:
    """Return the labels of the grid's steps, in whichever way the site gives its outcome."""
    raw, lengths = grid.raw, np.diff(grid.offsets)
    values = np.full(grid.offsets[-1], np.nan, np.float32)
    if not raw.timed:
        given = values if raw.stay_labels is None else raw.stay_labels[lengths > 0]
        return Labels(COHORT_TARGET, given.astype(np.float32), lengths, lengths < 0)
    if "event_time" in raw.stay_times:
        if not description.horizon:
            raise InputError(
                f"{raw.name} has an event_time, but no horizon. "
                "Say in site.toml how many hours ahead to warn: horizon = 12."
            )
        return _before_event(grid, description.horizon)
    if description.horizon:
        raise InputError(f"{raw.name} has a horizon, but no event_time. Name it under [columns].")
    if raw.stay_labels is not None:
        return _by_stay(grid, raw.stay_labels, description.at)
    if raw.step_labels:
        timeline, labels = raw.step_labels
        cells = grid.cells(timeline)
        np.fmax.at(values, cells[cells >= 0], labels[cells >= 0].astype(np.float32))
    return Labels(Target(), values, lengths, lengths < 0)


def _before_event(grid: Grid, horizon: float) -> Labels:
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
            f"{grid.raw.name}: {early:,} stay(s) have the event by their first step, "
            "and are not scored."
        )
    target = Target("event", f"an event within {horizon:g} hours")
    return Labels(target, values, cutoffs, cutoffs == 0)


def _event_hours(grid: Grid) -> np.ndarray:
    """Return the (S,) hour of each stay's event, which is infinite if it has none.

    In a stay whose label is 0, the given time is that of censoring and not of an event.
    """
    raw = grid.raw
    event, status = grid.hours(raw.stay_times["event_time"]), raw.stay_labels
    if raw.step_labels:
        status = np.full(len(event), np.nan)
        np.fmax.at(status, raw.step_labels[0].stay, raw.step_labels[1])
    faults = {
        "has the event but no event_time": np.isnan(event) & (status == 1),
        f"has an event_time over {MAX_STEPS:,} steps away": abs(event / grid.step - grid.first)
        > MAX_STEPS,
    }
    for fault, stays in faults.items():
        if len(wrong := np.flatnonzero(stays & (np.diff(grid.offsets) > 0))):
            raise InputError(f"{raw.name}: the stay {raw.ids[int(wrong[0])]} {fault}. Correct it.")
    return np.where(np.isnan(event) | (status == 0), np.inf, event)


def _by_stay(grid: Grid, labels: np.ndarray, at: float | None) -> Labels:
    """Put each stay's label on the last step that ends by its prediction time."""
    raw, lengths = grid.raw, np.diff(grid.offsets)
    present, when = lengths > 0, "its prediction time"
    if stated := raw.stay_times.get("prediction_time"):
        hours = grid.hours(stated)
    elif at is not None:
        hours, when = np.full(len(lengths), at), f"hour {at:g}"
    else:
        hours, when = (grid.first + lengths - 1) * grid.step, "its last step"
        if len(ends := np.unique(hours[present])) == 1:
            when = f"hour {ends[0]:g}"
        else:
            notice(
                f"{raw.name}: each stay is scored at its last step, which may be so near the "
                "outcome that it flatters the model. Set at = HOUR in site.toml."
            )
    wanted = np.floor(hours / grid.step + SLACK) - grid.first + 1
    scored = present & (wanted >= 1) & (wanted <= lengths)
    ended = np.zeros(len(lengths), bool)
    if (end := raw.stay_times.get("end")) and (stated or at is not None):
        ended = present & (grid.hours(end) < hours - SLACK * grid.step)  # even within that step
    scored &= ~ended
    if ended.any():
        notice(f"{raw.name}: {ended.sum():,} stay(s) end before {when}, so they are not scored.")
    if missed := (present & ~scored & ~ended).sum():
        notice(
            f"{raw.name}: the records of {missed:,} stay(s) do not reach {when}, so they are "
            "not scored. If they were still in the unit, give end or length in site.toml."
        )
    if (unknown := (scored & np.isnan(labels)).sum()) and not np.isnan(labels).all():
        notice(f"{raw.name}: {unknown:,} stay(s) have no outcome, and are not scored.")
    cutoffs = np.clip(np.nan_to_num(wanted), 0, lengths).astype(np.int64)
    values = np.full(grid.offsets[-1], np.nan, np.float32)
    values[(grid.offsets[:-1] + cutoffs - 1)[scored]] = labels[scored]
    target = Target("stay", f"the outcome of the stay, judged at {when}")
    return Labels(target, values, cutoffs, ~scored)
