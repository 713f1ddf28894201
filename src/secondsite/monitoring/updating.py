"""Go through a site's history in order of date, updating the risks and raising alarms."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from secondsite.calibration.calibrator import (
    Calibrations,
    log_log_loss,
    log_loss,
    risks_of,
    scores_of,
)
from secondsite.calibration.dynamic import Posterior
from secondsite.metrics.calibration import Calibration
from secondsite.monitoring.alarms import (
    Alarm,
    Change,
    input_alarms,
    likely_variable,
    outcome_changes,
)
from secondsite.monitoring.batches import Batches
from secondsite.monitoring.history import BY, INPUT, History

RISK = "the original risk"  # is watched as an input where the model's own inputs are not known
TO_BLAME = 1000  # rows after a change that may tell its cause, even those since the alarm
_WORDS = {
    "calibration": (
        "Fewer events occur, for the same risks.",
        "More events occur, for the same risks.",
    ),
    "discrimination": ("The AUROC fell.", "The AUROC rose."),
}


@dataclass(frozen=True)
class Track:
    """The updates of one outcome, or of all the classes. Each holds after its day."""

    columns: list[int]
    days: np.ndarray  # (U,)
    updates: list[Calibrations]  # U + 1, of which the first changes nothing
    posterior: Posterior | None  # after the last
    rows: np.ndarray  # whose outcomes it has learned from


@dataclass(frozen=True)
class Course:
    """What happened at a site."""

    history: History
    tracks: list[Track]
    alarms: list[Alarm]

    @property
    def latest(self) -> Calibrations:
        """The update that all the known outcomes give."""
        return tuple(line for track in self.tracks for line in track.updates[-1])

    def risks(self, original: np.ndarray, day: np.ndarray) -> np.ndarray:
        """Update (N, K) risks from the outcomes that were known before each one's day."""
        about, risks = self.history.about, original.copy()
        scores = scores_of(about.outcome.task, original, about.of_hazard)
        for track in self.tracks:
            lines = np.array([[(c.intercept, c.slope) for c in each] for each in track.updates])
            at = track.days.searchsorted(np.nan_to_num(day, nan=-np.inf))
            cells, lines = np.ix_(at > 0, track.columns), lines[at[at > 0]]
            updated = lines[..., 0] + lines[..., 1] * scores[cells]
            risks[cells] = risks_of(about.outcome.task, updated, about.of_hazard)
        return risks


def course_of(history: History) -> Course:
    limits, inputs = history.about.limits, history.columns(INPUT)
    fewest = max(limits.min_patients, limits.min_cell_count)
    risk = [] if inputs.width else [pl.Series(RISK, history.risks[:, 0], nan_to_null=True)]
    known = {name.casefold() for name in inputs.columns}
    groups = [column for column in history.columns(BY) if column.name.casefold() not in known]
    inputs = pl.DataFrame([*inputs, *groups, *risk])
    of_inputs = input_alarms(inputs, history.day, history.patient, fewest)
    tracks, alarms = [], list(of_inputs)
    for number, columns in enumerate(history.tracks):
        start, known_rows = history.start_of(number), ~np.isnan(history.labels[:, columns[0]])
        rows = np.flatnonzero(known_rows & (history.due > (start.day if start else -np.inf)))
        batches = Batches.of(rows, history.due, history.patient, fewest, history.follow_up)
        events = history.labels[batches.rows][:, columns].sum(1) > 0
        batches = batches.by_patient(events, history.patient[batches.rows])
        found = list(_outcome_alarms(history, batches, columns, inputs, of_inputs))
        changed = {alarm.day for alarm in found if alarm.kind == "calibration"}
        tracks.append(_track(history, batches, columns, start, changed))
        alarms += found
    return Course(history, tracks, sorted(alarms, key=lambda alarm: alarm.day))


def _track(
    history: History,
    batches: Batches,
    columns: list[int],
    posterior: Posterior | None,
    changed: set[int],
) -> Track:
    """Update on one batch after another. On the days on which the calibration `changed`, the
    earlier outcomes lose most of their say."""
    about, cells = history.about, np.ix_(batches.rows, np.array(columns))
    labels, spreads = history.labels[cells], [about.spreads[k] for k in columns]
    scores = scores_of(about.outcome.task, history.risks[cells], about.of_hazard)
    days, updates = [], [(Calibration(),) * len(columns)]
    if posterior:
        days, updates = [posterior.day], [*updates, posterior.calibrations]
    loss = log_log_loss if about.of_hazard else log_loss
    for day, *bounds in zip(
        map(int, batches.days), batches.bounds, batches.bounds[1:], strict=False
    ):
        rows = slice(*bounds)
        posterior = posterior or Posterior.before_outcomes(scores[rows], spreads, day)
        posterior = posterior.updated(labels[rows], scores[rows], batches.weights[rows], day, loss)
        if day in changed:
            posterior = posterior.after_a_change(spreads)
        days.append(day)
        updates.append(posterior.calibrations)
    return Track(columns, np.array(days), updates, posterior, batches.rows)


def _outcome_alarms(
    history: History,
    batches: Batches,
    columns: list[int],
    inputs: pl.DataFrame,
    of_inputs: list[Alarm],
) -> Iterator[Alarm]:
    outcome, days = history.about.outcome, history.day[batches.rows]

    def with_cause(alarm: Alarm, change: Change, labels: np.ndarray, risks: np.ndarray) -> Alarm:
        """Blame an input that changed at about that time, whose date is the surer one, or else an
        input that tells who is affected."""
        start, onset, end = batches.bounds[[change.start, change.onset, change.end]]
        near = [
            other
            for other in of_inputs
            if other.day <= alarm.day
            and other.variable != RISK
            and abs(other.since - alarm.since) <= days[end - 1] - alarm.since
        ]
        if near:
            nearest = min(near, key=lambda other: abs(other.since - alarm.since))
            return replace(alarm, variable=nearest.variable, since=nearest.since)
        rows = slice(start, max(end, onset + TO_BLAME))
        each = inputs[batches.rows[rows]].drop(RISK, strict=False)
        name = likely_variable(
            each, labels[rows], risks[rows], batches.weights[rows], onset - start
        )
        return replace(alarm, variable=name)

    for k in columns if len(batches) else ():
        labels, risks = history.labels[batches.rows, k], history.risks[batches.rows, k]
        found = outcome_changes(
            batches, labels, risks, history.about.spreads[k], len(outcome.names)
        )
        for kind, changes in zip(("calibration", "discrimination"), found, strict=True):
            for change in changes:
                raised, since = batches.days[change.end - 1], days[batches.bounds[change.onset]]
                name = None if outcome.task == "binary" else outcome.names[k]
                alarm = Alarm(kind, int(raised), int(since), _WORDS[kind][change.rises], None, name)  # type: ignore[arg-type]
                yield with_cause(alarm, change, labels, risks)
