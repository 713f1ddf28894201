"""Fit a model's calibration and choose its alarm threshold. Nothing else sets either.

Each function changes the card in place. They differ in what they do when the rows hold few events.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit, logit

from secondsite.data.site import Data
from secondsite.evidence.calibration import Calibration
from secondsite.evidence.estimate import Undefined
from secondsite.evidence.recalibration import (
    Calibrations,
    calibrated,
    refit,
    refit_after_pruning,
    temperature,
)
from secondsite.evidence.shrinkage import shrunk_refit
from secondsite.evidence.utility import best_threshold, youden_gains
from secondsite.models.card import Card
from secondsite.models.censoring import rows_to_learn
from secondsite.notices import notice
from secondsite.pruning.heads import LinearHead

MIN_TUNE_EVENTS = 20  # patients with the event, to replace a calibration or a threshold
MIN_TUNE_PATIENTS = 20  # patients in a tune part, for early stopping to be trusted
LEAST_SLOPE = 1e-6  # a calibration never reverses the order of the risks


def folded(head: LinearHead, calibrations: Calibrations) -> LinearHead:
    """Return the head whose logits are those of `head` after calibration."""
    slopes = np.array([[own.slope] for own in calibrations])
    return LinearHead(slopes * head.weight, calibrated(head.bias, calibrations))


@dataclass(frozen=True)
class TuneRows:
    """The labelled rows on which a calibration and a threshold are chosen."""

    labels: np.ndarray  # (N, K)
    logits: np.ndarray  # (N, K) before calibration
    gains: np.ndarray  # (N,) what an alarm at each row is worth
    events_by_outcome: tuple[int, ...]  # the patients with each outcome

    @property
    def events(self) -> int:
        """The patients with the event, or with the rarest of several outcomes."""
        return min(self.events_by_outcome)

    @classmethod
    def of(cls, tune: Data, logits: np.ndarray, train: Data | None = None) -> Self:
        """Take the rows of `tune` that have a label, with their logits. With follow-up, they are
        given the observed risk that they have together with the site's part `train`."""
        labels, patients = tune.label_matrix, tune.keys()["patient"]
        rows = rows_to_learn(tune, train)
        events = tuple(patients.filter(column == 1).n_unique() for column in labels.T)
        return cls(labels[rows], logits[rows], alarm_gains_at([tune], labels[rows]), events)


def alarm_gains_at(parts: Sequence[Data], labels: np.ndarray) -> np.ndarray:
    """Return what an alarm is worth at the parts' `rows_to_learn`, which have these labels."""
    if any(part.followed() for part in parts):
        return youden_gains(labels[:, 0])
    return parts[0].pooled_alarm_gains(parts)


def choose_threshold(card: Card, rows: TuneRows) -> None:
    """Set the alarm threshold that gains most on these rows. Only a binary outcome has one."""
    if card.outcome.task == "binary":
        card.threshold = best_threshold(rows.gains, card.risks(rows.logits)[:, 0])
        card.threshold_events = rows.events


def calibrate_after_training(
    card: Card, rows: TuneRows, site: str | None, *, fit: bool = True
) -> None:
    """Fit the intercept and slope, unless `fit` is false, and choose the threshold.

    The rows are those of `site`, or of several sites if that is None. With few events the
    calibration stays as it is, and so does a threshold that an earlier run chose on more events.
    """
    enough = rows.events >= MIN_TUNE_EVENTS
    if fit and enough:
        with contextlib.suppress(Undefined):  # the tune data is separable, so no fit exists
            card.calibration = refit(card.outcome.task, rows.labels, rows.logits)
    replaces = enough or rows.events >= max(card.threshold_events, 1)
    if not enough and card.outcome.task == "binary":
        kept = "is unchanged" if card.threshold_events else f"is a placeholder, {card.threshold}"
        who = f"{site} has" if site else "The sites together have"
        notice(
            f"{who} under {MIN_TUNE_EVENTS} tune patients with the event, "
            f"so the alarm threshold {'is rough' if replaces else kept}."
        )
    if replaces:
        choose_threshold(card, rows)


def calibrate_after_pruning(card: Card, rows: TuneRows, *, fit: bool = True) -> None:
    """Refit the calibration if `fit` is true and a fit exists, and choose the threshold."""
    if fit and (fitted := refit_after_pruning(card.outcome.task, rows.labels, rows.logits)):
        card.calibration = fitted
    choose_threshold(card, rows)


def calibrate_like(card: Card, logits: np.ndarray, earlier: np.ndarray) -> None:
    """Calibrate (N, K) logits so that, by least squares, they give the same calibrated logits as
    the `earlier` ones do. Classes share their slope."""
    target = calibrated(earlier, card.calibration)
    x, y = logits - logits.mean(0), target - target.mean(0)
    axis = None if card.outcome.task == "classes" else 0
    if axis is None:
        x = x - x.mean(1, keepdims=True)
    slopes = np.maximum((x * y).sum(axis) / ((x * x).sum(axis) + 1e-12), LEAST_SLOPE)
    pairs = np.broadcast(target.mean(0) - slopes * logits.mean(0), slopes)
    card.calibration = tuple(Calibration(float(a), float(b)) for a, b in pairs)


def calibrate_by_temperature(card: Card, rows: TuneRows, site: str, *, fit: bool = True) -> None:
    """Replace the calibration by a temperature, or by none if `fit` is false, and choose the
    threshold afresh."""
    fitted = Calibration()
    if fit:
        try:
            fitted = temperature(card.outcome.task, rows.labels, rows.logits)
        except Undefined as reason:
            notice(f"No temperature was fitted at {site}: {reason}.")
    card.calibration, card.threshold_events = (fitted,) * len(card.outcome.names), 0
    calibrate_after_training(card, rows, site, fit=False)


def update_calibration(
    card: Card, rows: TuneRows, *, slope: bool, patients: np.ndarray | None = None
) -> Calibrations:
    """Correct the present calibration at a new site, and return the correction of each outcome.

    If `patients` numbers the patient of each row, the correction is shrunk towards no change.
    Raises `Undefined` if no fit exists. With few events the threshold moves with the risks.
    """
    logits = calibrated(rows.logits, card.calibration)
    if patients is None:
        fitted = refit(card.outcome.task, rows.labels, logits, slope=slope)
    else:
        fitted = shrunk_refit(
            card.outcome.task, rows.labels, logits, patients, card.spreads, slope=slope
        )
    card.calibration = tuple(
        Calibration(new.intercept + new.slope * old.intercept, new.slope * old.slope)
        for old, new in zip(card.calibration, fitted, strict=True)
    )
    if card.threshold is None or rows.events >= min(MIN_TUNE_EVENTS, card.threshold_events or 1):
        choose_threshold(card, rows)
    else:
        card.threshold = float(expit(fitted[0].intercept + fitted[0].slope * logit(card.threshold)))
        notice(
            f"Under {MIN_TUNE_EVENTS} of the fitted patients have the event, which is too few to "
            "choose an alarm threshold. It moves with the risks, so the same rows alarm as before."
        )
    return fitted


def note_small_tune_part(site: str) -> None:
    """Tell the user that early stopping cannot be trusted at this site, and what follows."""
    notice(
        f"{site} has too little tune data to check its training, "
        "so it moves the model only by its share of all the data so far.",
        site,
    )
