"""Set a model's calibration and its alarm threshold. Nothing else sets either.

They are chosen on one site's tune rows, or from totals over several sites' tune rows. Each function
changes the card in place. They differ in what they do when the rows hold few events.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import expit, logit

from secondsite.calibration.calibrator import (
    Calibrations,
    calibrated,
    log_loss,
    refit,
    refit_after_pruning,
    refit_from_totals,
    temperature,
)
from secondsite.calibration.thresholds import Bands, best_threshold
from secondsite.disclosure import rounded_down
from secondsite.learners.card import Card
from secondsite.learners.censoring import rows_to_learn
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.estimate import Undefined
from secondsite.metrics.stays import youden_gains
from secondsite.metrics.sums import FEWEST_MASKED, Totals, summed, totals_of
from secondsite.notices import notice
from secondsite.pruning.heads import LinearHead
from secondsite.sites.records.stays import VISIT
from secondsite.sites.site import Data

MIN_TUNE_EVENTS = 20  # patients with the event, to replace a calibration or a threshold
MIN_TUNE_PATIENTS = 20  # patients in a tune part, for early stopping to be trusted
LEAST_SLOPE = 1e-6  # a calibration never reverses the order of the risks


def folded(head: LinearHead, calibrations: Calibrations) -> LinearHead:
    """Return the head whose logits are those of `head` after calibration."""
    slopes = np.array([[calibration.slope] for calibration in calibrations])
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
    def bands(self, card: Card) -> Totals:
        """Return the totals of `Bands`, from which a threshold is chosen."""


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
            raise Undefined(_too_few(card))
        return np.where(few, 0 * self.labels, self.labels)

    def refit(self, card: Card, base: Calibrations, *, slope: bool) -> Calibrations:
        logits = calibrated(self.logits, base)
        return refit(card.outcome.task, self.labels_to_fit(card), logits, slope=slope)

    def bands(self, card: Card) -> Totals:
        bands = Bands(self.labels, self.logits, self.gains, self.patient, card.min_patients)
        return totals_of([bands])


class TuneSums(Bands):
    """What one site adds to a calibration from totals.

    If its part can be told from the totals (`alone`), a site with too few patients adds nothing,
    and one with too few of an outcome adds nothing to that outcome's calibration.
    """

    def __init__(self, rows: TuneRows | None, card: Card, *, alone: bool) -> None:
        limit, outcomes = card.min_patients, len(card.outcome.names)
        if rows is None or (alone and len(np.unique(rows.patient)) < limit):
            nothing = np.empty((0, outcomes))
            rows = TuneRows(
                nothing, nothing, np.empty(0), np.empty(0, int), np.zeros((2, outcomes))
            )
        super().__init__(rows.labels, rows.logits, rows.gains, rows.patient, limit)
        few = alone & ((rows.patients > 0) & (rows.patients < limit)).any(0)
        self._patients = rows.patients
        self._fitted = np.where(few, np.nan, rows.labels.astype(np.float64))

    @summed
    def patients(self) -> np.ndarray:
        return self._patients

    @summed
    def log_loss(self, base: Calibrations, columns: list[int], beta: np.ndarray) -> np.ndarray:
        labels, logits = self._fitted[:, columns], calibrated(self.logits, base)[:, columns]
        known = ~np.isnan(labels).any(1)
        return log_loss(labels[known], logits[known], beta)


@dataclass
class SummedTune(Tune):
    """The tune parts of several sites, of which only the totals of `TuneSums` are known."""

    totals: Totals

    @classmethod
    def of(cls, sites: Sequence[TuneRows | None], card: Card) -> Self:
        """Do on one machine just what a consortium of these sites does."""
        alone = len(sites) < FEWEST_MASKED
        return cls(totals_of([TuneSums(rows, card, alone=alone) for rows in sites]))

    @cached_property
    def patients(self) -> np.ndarray:  # type: ignore[override]
        return self.totals(TuneSums.patients)

    def refit(self, card: Card, base: Calibrations, *, slope: bool) -> Calibrations:
        def total(columns: list[int], beta: np.ndarray) -> np.ndarray:
            if self.patients[:, columns].min() < card.min_patients:
                raise Undefined(_too_few(card))
            return self.totals(TuneSums.log_loss, base, columns, beta)

        return refit_from_totals(card.outcome.task, len(base), total, slope=slope)

    def bands(self, card: Card) -> Totals:
        return self.totals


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
    youden = card.target is None or card.target.kind != "step" or card.step == VISIT
    threshold = best_threshold(tune.bands(card), card.calibration, card.min_patients, youden=youden)
    if threshold is not None:
        card.threshold = threshold
        card.threshold_events = rounded_down(tune.events, card.min_patients)
    return threshold is not None


def _too_few(card: Card) -> str:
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
        fitted = refit(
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
