"""Labels on the grid: given by step, by stay, or as the time of an event."""

from dataclasses import dataclass

import numpy as np

from secondsite.data.stays.description import Description
from secondsite.data.stays.grid import MAX_STEPS, SLACK, Grid
from secondsite.data.stays.stays import Target
from secondsite.errors import InputError
from secondsite.notices import notice


@dataclass(frozen=True)
class Labels:
    target: Target
    values: np.ndarray  # (R,) NaN at each step that is not judged
    cutoffs: np.ndarray  # (S,) how many of a stay's steps may enter a loss or a measure


def labels_on(grid: Grid, description: Description) -> Labels:
    export, lengths = grid.export, np.diff(grid.offsets)
    values = np.full(grid.offsets[-1], np.nan, np.float32)
    if "event_time" in export.moments:
        if not description.horizon:
            raise InputError(
                f"{export.name} has an event_time, but no horizon. "
                "Say in site.toml how many hours ahead to warn: horizon = 12."
            )
        return _before_event(grid, description.horizon)
    if description.horizon:
        raise InputError(
            f"{export.name} has a horizon, but no event_time. Name it under [columns]."
        )
    if export.stay_labels is not None:
        return _by_stay(grid, export.stay_labels, description.at)
    if export.step_labels:
        timeline, labels = export.step_labels
        cells = grid.cells(timeline)
        np.fmax.at(values, cells[cells >= 0], labels[cells >= 0].astype(np.float32))
    return Labels(Target(), values, lengths)


def _before_event(grid: Grid, horizon: float) -> Labels:
    """1 if the event is at most `horizon` ahead. From the event on there is no label."""
    lengths = np.diff(grid.offsets)
    event = _event_hours(grid)
    ahead = np.repeat(event, lengths) - grid.time
    before = ahead > SLACK * grid.step
    values = np.where(before, ahead <= horizon + SLACK * grid.step, np.nan).astype(np.float32)
    cutoffs = np.diff(np.r_[0, before.cumsum()][grid.offsets])
    if early := ((cutoffs == 0) & (lengths > 0)).sum():
        notice(
            f"{grid.export.name}: {early:,} stay(s) have the event by their first step, "
            "and are not judged."
        )
    return Labels(Target("event", f"an event within {horizon:g} hours"), values, cutoffs)


def _event_hours(grid: Grid) -> np.ndarray:
    """(S,) infinite with no event. Beside a label of 0, the time is that of censoring."""
    export = grid.export
    event, status = grid.hours(export.moments["event_time"]), export.stay_labels
    if export.step_labels:
        status = np.full(len(event), np.nan)
        np.fmax.at(status, export.step_labels[0].stay, export.step_labels[1])
    faults = {
        "has the event but no event_time": np.isnan(event) & (status == 1),
        f"has an event_time over {MAX_STEPS:,} steps away": abs(event / grid.step - grid.first)
        > MAX_STEPS,
    }
    for fault, stays in faults.items():
        if len(wrong := np.flatnonzero(stays & (np.diff(grid.offsets) > 0))):
            raise InputError(
                f"{export.name}: the stay {export.ids[int(wrong[0])]} {fault}. Correct it."
            )
    return np.where(np.isnan(event) | (status == 0), np.inf, event)


def _by_stay(grid: Grid, labels: np.ndarray, at: float | None) -> Labels:
    """The label goes on the last step that ends by the prediction time."""
    export, lengths = grid.export, np.diff(grid.offsets)
    present, when = lengths > 0, "its prediction time"
    if stated := export.moments.get("prediction_time"):
        hours = grid.hours(stated)
    elif at is not None:
        hours, when = np.full(len(lengths), at), f"hour {at:g}"
    else:
        hours, when = (grid.first + lengths - 1) * grid.step, "its last step"
        if len(ends := np.unique(hours[present])) == 1:
            when = f"hour {ends[0]:g}"
        else:
            notice(
                f"{export.name}: each stay is judged at its last step, which may be so near the "
                "outcome that it flatters the model. Set at = HOUR in site.toml."
            )
    wanted = np.floor(hours / grid.step + SLACK) - grid.first + 1
    judged = present & (wanted >= 1) & (wanted <= lengths)
    if missed := (present & ~judged).sum():
        notice(
            f"{export.name}: the records of {missed:,} stay(s) do not reach {when}, so they are "
            "not judged. If they were still in the unit, give end or length in site.toml."
        )
    if (unknown := (judged & np.isnan(labels)).sum()) and not np.isnan(labels).all():
        notice(f"{export.name}: {unknown:,} stay(s) have no outcome, and are not judged.")
    cutoffs = np.clip(np.nan_to_num(wanted), 0, lengths).astype(np.int64)
    values = np.full(grid.offsets[-1], np.nan, np.float32)
    values[(grid.offsets[:-1] + cutoffs - 1)[judged]] = labels[judged]
    return Labels(Target("stay", f"the outcome of the stay, judged at {when}"), values, cutoffs)
