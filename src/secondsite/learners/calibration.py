"""Fit a model's calibration and choose its alarm threshold. Nothing else sets either.

Each function changes the card in place. They differ in what they do when the rows hold few events.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit, logit

from secondsite.calibration.recalibration import (
    Calibrations,
    calibrated,
    refit,
    refit_after_pruning,
    temperature,
)
from secondsite.calibration.shrinkage import shrunk_refit
from secondsite.disclosure import rounded_down
from secondsite.learners.card import BAND, Card
from secondsite.learners.censoring import rows_to_learn
from secondsite.learners.sums import SortedKeys, Totals, histogram, summed, totals_of
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.estimate import Undefined
from secondsite.metrics.utility import youden_gains
from secondsite.notices import notice
from secondsite.pruning.heads import LinearHead
from secondsite.sites.records.stays import VISIT
from secondsite.sites.site import Data

MIN_TUNE_EVENTS = 20  # patients with the event, to replace a calibration or a threshold
MIN_TUNE_PATIENTS = 20  # patients in a tune part, for early stopping to be trusted
DECIMALS = 9  # of a fit to totals, so that the order in which the sites are added changes nothing
BITS = 14  # of the number of a band
FINEST_SHARE = 1 / 256  # of the rows; bands with fewer are not divided
LEAST_SLOPE = 1e-6  # a calibration never reverses the order of the risks


def folded(head: LinearHead, calibrations: Calibrations) -> LinearHead:
    """Return the head whose logits are those of `head` after calibration."""
    slopes = np.array([[own.slope] for own in calibrations])
    return LinearHead(slopes * head.weight, calibrated(head.bias, calibrations))


class Tune(ABC):
    """The patients on whom a calibration and a threshold are chosen."""

    patients: np.ndarray  # (2, K) how many have a row without each outcome, and a row with it

    @property
    def events(self) -> int:
        """The patients with the event, or with the rarest of several outcomes."""
        return int(self.patients[1].min())

    @abstractmethod
    def refit(self, card: Card, base: Calibrations, *, slope: bool) -> Calibrations:
        """Fit a correction to the logits as `base` calibrates them, or raise `Undefined`."""

    @abstractmethod
    def best_threshold(self, card: Card) -> float | None:
        """Return the threshold whose alarms gain most, or None if there is none to choose from."""


@dataclass(frozen=True)
class TuneRows(Tune):
    """The labelled rows of those patients."""

    labels: np.ndarray  # (N, K)
    logits: np.ndarray  # (N, K) before calibration
    gains: np.ndarray  # (N,) what an alarm at each row is worth
    patient: np.ndarray  # (N,) a number for each row's patient
    patients: np.ndarray

    @classmethod
    def of(cls, tune: Data, logits: np.ndarray, train: Data | None = None) -> Self:
        """Take the rows of `tune` that have a label, with their logits. With follow-up, they are
        given the observed risk that they have together with the site's part `train`."""
        labels, rows = tune.label_matrix, rows_to_learn(tune, train)
        patient = tune.keys()["patient"].rank("dense").to_numpy()
        gains = alarm_gains_at([tune], labels[rows])
        return cls(
            labels[rows], logits[rows], gains, patient[rows], patients_by_label(labels, patient)
        )

    def labels_to_fit(self, card: Card) -> np.ndarray:
        """Return the labels, with none left of an outcome that too few patients have, or lack."""
        few = self.patients.min(0) < card.min_patients
        if few.all() or (card.outcome.task == "classes" and few.any()):
            raise Undefined(too_few(card))
        return np.where(few, 0 * self.labels, self.labels)

    def refit(self, card: Card, base: Calibrations, *, slope: bool) -> Calibrations:
        logits = calibrated(self.logits, base)
        return refit(card.outcome.task, self.labels_to_fit(card), logits, slope=slope)

    def best_threshold(self, card: Card) -> float | None:
        return best_cut(totals_of([Bands(self, card.min_patients)]), card)


class Bands:
    """What one site adds to the choice of a threshold: its rows in narrow bands of the logit."""

    def __init__(self, rows: TuneRows, limit: int) -> None:
        self.rows, self.limit = rows, limit

    @summed
    def sort_into_bands(self, calibration: Calibrations) -> np.ndarray:
        bands = np.rint(calibrated(self.rows.logits, calibration)[:, 0] / BAND) + 2 ** (BITS - 1)
        self._bands = bands.clip(0, 2**BITS - 1).astype(np.int64)
        order = np.argsort(self._bands)
        self._sorted = SortedKeys(self._bands[order], self.rows.patient[order])
        return np.empty(0)

    @summed
    def count(self, starts: np.ndarray, width: int) -> np.ndarray:
        return self._sorted.count(starts, width, self.limit)

    @summed
    def between(self, cuts: np.ndarray) -> np.ndarray:
        """Return the rows without the event, those with it, and the gain of alarms at them all."""
        place, labels = np.digitize(self._bands, cuts), self.rows.labels[:, 0]
        each = 1 - labels, labels, np.nan_to_num(self.rows.gains)
        return np.array([np.bincount(place, weights, len(cuts) + 1) for weights in each])


def best_cut(totals: Totals, card: Card) -> float | None:
    """Return the threshold that gains most, of those with enough patients between each two.

    One halfway between two patients' risks would tell which two rows have just those risks.
    """
    totals(Bands.sort_into_bands, card.calibration)

    def count(starts: np.ndarray, width: int) -> np.ndarray:
        return totals(Bands.count, starts, width)

    if not len(cuts := histogram(count, 1, BITS, card.min_patients, FINEST_SHARE).cuts):
        return None
    others, events, gains = totals(Bands.between, cuts)
    if card.target is None or card.target.kind != "step" or card.step == VISIT:
        gains = events / max(events.sum(), 1) - others / max(others.sum(), 1)  # Youden's index
    best = cuts[::-1][gains[:0:-1].cumsum().round(DECIMALS).argmax()]
    return float(expit((best - 0.5 - 2 ** (BITS - 1)) * BAND))


def patients_by_label(labels: np.ndarray, patient: np.ndarray) -> np.ndarray:
    """Return the (2, K) patients who have a row without each outcome, and a row with it."""
    return np.array([[len(np.unique(patient[y == label])) for y in labels.T] for label in (0, 1)])


def alarm_gains_at(parts: Sequence[Data], labels: np.ndarray) -> np.ndarray:
    """Return what an alarm is worth at the parts' `rows_to_learn`, which have these labels."""
    if any(part.followed() for part in parts):
        return youden_gains(labels[:, 0])
    return parts[0].pooled_alarm_gains(parts)


def choose_threshold(card: Card, tune: Tune) -> bool:
    """Set the alarm threshold that gains most, and return whether there was one to choose.

    Only a binary outcome has a threshold. One from very few patients would tell their risks.
    """
    if card.outcome.task != "binary" or tune.patients.min() < card.min_patients:
        return False
    if (threshold := tune.best_threshold(card)) is not None:
        card.threshold = threshold
        card.threshold_events = rounded_down(tune.events, card.min_patients)
    return threshold is not None


def too_few(card: Card) -> str:
    return f"under {card.min_patients} patients have an outcome, or lack it"


def calibrate_after_training(card: Card, tune: Tune, site: str | None, *, fit: bool = True) -> None:
    """Fit the intercept and slope, unless `fit` is false, and choose the threshold.

    The patients are those of `site`, or of several sites if that is None. With few events the
    calibration stays as it is, and so does a threshold that an earlier run chose on more events.
    """
    enough = tune.events >= MIN_TUNE_EVENTS
    if fit and enough:
        with contextlib.suppress(Undefined):  # the tune data is separable, so no fit exists
            card.calibration = tune.refit(
                card, (Calibration(),) * len(card.calibration), slope=True
            )
    chosen = (enough or tune.events >= card.threshold_events) and choose_threshold(card, tune)
    if not (enough and chosen) and card.outcome.task == "binary":
        kept = "is unchanged" if card.threshold_events else f"is a placeholder, {card.threshold}"
        who = f"{site} has" if site else "The sites together have"
        lack = f"under {MIN_TUNE_EVENTS} tune patients with the event"
        if enough:
            lack = "too few tune patients on either side of any threshold"
        notice(f"{who} {lack}, so the alarm threshold {'is rough' if chosen else kept}.")


def calibrate_after_pruning(card: Card, rows: TuneRows, *, fit: bool = True) -> None:
    """Refit the calibration if `fit` is true and a fit exists, and choose the threshold."""
    try:
        task = card.outcome.task
        if fit and (fitted := refit_after_pruning(task, rows.labels_to_fit(card), rows.logits)):
            card.calibration = fitted
    except Undefined as reason:
        notice(f"Calibration was not refitted: on tune data {reason}.")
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
            fitted = temperature(card.outcome.task, rows.labels_to_fit(card), rows.logits)
        except Undefined as reason:
            notice(f"No temperature was fitted at {site}: {reason}.")
    card.calibration, card.threshold_events = (fitted,) * len(card.outcome.names), 0
    calibrate_after_training(card, rows, site, fit=False)


def update_calibration(card: Card, tune: Tune, *, slope: bool, shrink: bool) -> Calibrations:
    """Correct the present calibration at a new site, and return the correction of each outcome.

    With `shrink`, which needs the rows, the correction is shrunk towards no change. Raises
    `Undefined` if no fit exists. With few events the threshold moves with the risks.
    """
    if shrink and isinstance(tune, TuneRows):
        if len(np.unique(tune.patient)) < card.min_patients:
            raise Undefined(f"under {card.min_patients} patients are left to fit it to")
        logits = calibrated(tune.logits, card.calibration)
        fitted = shrunk_refit(
            card.outcome.task, tune.labels, logits, tune.patient, card.spreads, slope=slope
        )
    else:
        fitted = tune.refit(card, card.calibration, slope=slope)
    card.calibration = tuple(
        Calibration(new.intercept + new.slope * old.intercept, new.slope * old.slope)
        for old, new in zip(card.calibration, fitted, strict=True)
    )
    enough = tune.events >= min(MIN_TUNE_EVENTS, card.threshold_events)
    if card.threshold is not None and not (enough and choose_threshold(card, tune)):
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
