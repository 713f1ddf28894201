"""Set a model's calibration and its alarm threshold. Nothing else sets either.

They are chosen on one site's tune rows, or from totals over several sites' tune rows. Each function
changes the card in place, and adds what it did to the card's record. They differ in what they do
when the rows hold few events.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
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
from secondsite.disclosure import Limits, rounded_down
from secondsite.learners.card import Card
from secondsite.learners.censoring import rows_to_learn
from secondsite.learners.record import GIVEN, Among, How, Step, Steps, outdated
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.estimate import Undefined
from secondsite.metrics.stays import suits_utility, youden_gains
from secondsite.metrics.sums import FEWEST_MASKED, Totals, summed, totals_of
from secondsite.notices import notice
from secondsite.pruning.heads import LinearHead
from secondsite.sites.photos.photos import Photos
from secondsite.sites.records.stays import Stays
from secondsite.sites.records.visits import Visits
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
    size: int  # how many they are
    among: Among  # which of their sites' patients they are
    utility_votes: int  # see `utility_votes`

    def step(self, how: How, card: Card) -> Step:
        """Return the record that this was done on these patients."""
        fitted = card.trained_at and not any(site.drawn for site in card.sites if site.trained)
        among = "training" if fitted and self.among == "tune" else self.among
        return Step.on(how, among, self.size, self.events, card.limits or Limits())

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
    utility_votes: int = 0
    among: Among = "tune"

    @property
    def size(self) -> int:  # type: ignore[override]
        return len(np.unique(self.patient))

    @classmethod
    def of(cls, tune: Data, logits: np.ndarray, train: Data | None = None) -> Self:
        """Take the rows of `tune` that have a label, with their logits. With follow-up, they are
        given the observed risk that they have together with the site's part `train`.

        A photograph that has no logit is left out.
        """
        if isinstance(tune, Photos) and not (has := ~np.isnan(logits).any(1)).all():
            kept = tune.select(has)
            return cls.of(kept, logits[has], kept if tune is train else train)
        labels, rows = tune.label_matrix, rows_to_learn(tune, None if tune is train else train)
        patient = tune.keys()["patient"].rank("dense").to_numpy()
        gains = alarm_gains_at([tune], labels[rows])
        counts, votes = patients_by_label(labels, patient), utility_votes([tune])
        among: Among = "training" if tune is train else "tune"
        return cls(labels[rows], logits[rows], gains, patient[rows], counts, votes, among)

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


CrossFit = Callable[[], TuneRows | None]  # gives a site's cross-fitted rows, if it can have any


class TuneSums(Bands):
    """What one site adds to a calibration from totals.

    If its part can be told from the totals (`alone`), a site with too few patients adds nothing,
    and one with too few of an outcome adds nothing to that outcome's calibration.
    """

    def __init__(
        self, rows: TuneRows | None, card: Card, *, alone: bool, cross_fit: CrossFit = lambda: None
    ) -> None:
        self._card, self._alone, self._cross_fit = card, alone, cross_fit
        self._take(rows)

    def _take(self, rows: TuneRows | None) -> None:
        limit, outcomes, alone = self._card.min_patients, len(self._card.outcome.names), self._alone
        if rows is None or (alone and rows.size < limit):
            nothing = np.empty((0, outcomes))
            rows = TuneRows(
                nothing, nothing, np.empty(0), np.empty(0, int), np.zeros((2, outcomes))
            )
        super().__init__(rows.labels, rows.logits, rows.gains, rows.patient, limit)
        few = alone & ((rows.patients > 0) & (rows.patients < limit)).any(0)
        self._rows, self._fitted = rows, np.where(few, np.nan, rows.labels.astype(np.float64))

    @summed
    def cross_fit(self) -> np.ndarray:
        """Take the training patients too from now on, and return whether this site could."""
        if rows := self._cross_fit():
            self._take(rows)
        return np.array(float(rows is not None))

    @summed
    def patients(self) -> np.ndarray:
        return self._rows.patients

    @summed
    def size_and_votes(self) -> np.ndarray:
        return np.array([self._rows.size, self._rows.utility_votes])

    @summed
    def log_loss(self, base: Calibrations, columns: list[int], beta: np.ndarray) -> np.ndarray:
        labels, logits = self._fitted[:, columns], calibrated(self.logits, base)[:, columns]
        known = ~np.isnan(labels).any(1)
        return log_loss(labels[known], logits[known], beta)


@dataclass
class SummedTune(Tune):
    """The tune parts of several sites, of which only the totals of `TuneSums` are known."""

    totals: Totals
    among: Among = "tune"

    def __post_init__(self) -> None:
        self.patients = self.totals(TuneSums.patients)
        self.size, self.utility_votes = (round(n) for n in self.totals(TuneSums.size_and_votes))

    @classmethod
    def of(
        cls, sites: Sequence[TuneRows | None], card: Card, cross_fits: Sequence[CrossFit] = ()
    ) -> Self:
        """Do on one machine just what a consortium of these sites does."""
        alone, each = len(sites) < FEWEST_MASKED, cross_fits or [lambda: None] * len(sites)
        sums = [
            TuneSums(rows, card, alone=alone, cross_fit=cross_fit)
            for rows, cross_fit in zip(sites, each, strict=True)
        ]
        return cls(totals_of(sums), next((rows.among for rows in sites if rows), "tune"))

    def cross_fitted_if_few(self) -> Self:
        """Return these patients or, if they have too few events, any that cross-fitting gives."""
        if self.events < MIN_TUNE_EVENTS and round(float(self.totals(TuneSums.cross_fit))):
            return replace(self, among="cross-fitted")
        return self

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


def utility_votes(parts: Sequence[Data]) -> int:
    """Count the parts whose labels suit the sepsis challenge's utility, less those whose do not.

    A part with no event has no vote. The utility chooses a threshold only if the result is over 0.
    """

    def suits(part: Data) -> bool:
        if not isinstance(part, Stays) or isinstance(part, Visits) or part.followed():
            return False
        known = ~np.isnan(part.labels)
        rows = part.labels[known], part.stay_of_row[known], part.time[known]
        return part.target.kind == "step" and suits_utility(*rows)

    return sum(1 if suits(part) else -1 for part in parts if (part.label_matrix == 1).any())


def _record(card: Card, **steps: Steps) -> None:
    card.record = replace(card.record, **steps)  # type: ignore[arg-type]


def _is_chosen(card: Card) -> bool:
    """Return whether the model's threshold is one that we choose, and not the user's."""
    return card.outcome.task == "binary" and card.record.threshold != GIVEN


def choose_threshold(card: Card, tune: Tune) -> bool:
    """Set the alarm threshold that gains most, and return whether there was one to choose.

    Only a binary outcome has a threshold. One from very few patients would tell their risks.
    """
    if not _is_chosen(card) or tune.patients.min() < card.min_patients:
        return False
    youden = tune.utility_votes <= 0
    threshold = best_threshold(tune.bands(card), card.calibration, card.min_patients, youden=youden)
    if threshold is not None:
        card.threshold = threshold
        card.threshold_events = rounded_down(tune.events, card.min_patients)
        _record(card, threshold=(tune.step("youden" if youden else "utility", card),))
    return threshold is not None


def _outdate_threshold(card: Card) -> None:
    if _is_chosen(card) and card.record.threshold:
        _record(card, threshold=outdated(card.record.threshold))


def _too_few(card: Card) -> str:
    return f"under {card.min_patients} patients have an outcome, or lack it"


def calibrate_after_training(card: Card, tune: Tune, site: str | None, *, fit: bool = True) -> None:
    """Fit the intercept and slope, unless `fit` is false, and choose the threshold.

    The patients are those of `site`, or of several sites if that is None. With few events the
    calibration stays as it is, and so does a threshold that an earlier run chose on more events.
    """
    none = (Calibration(),) * len(card.calibration)
    how: How = "few events"
    if fit and tune.events >= MIN_TUNE_EVENTS:
        try:
            card.calibration, how = tune.refit(card, none, slope=True), "fitted"
        except Undefined:  # the risks separate the outcomes, or are in the wrong order
            how = "no fit"
    steps: Steps = (tune.step(how, card) if fit else Step("not asked"),)
    if how != "fitted" and card.calibration != none:
        steps = outdated(card.record.calibration)
    _record(card, calibration=steps, folds=())
    if fit and how != "fitted":
        why = f"Under {MIN_TUNE_EVENTS} patients for calibration have the event"
        why = "No calibration fits the development data" if how == "no fit" else why
        result = (
            "risks are not calibrated"
            if card.calibration == none
            else "earlier calibration is kept"
        )
        notice(f"{why}, so the {result}.")
    _outdate_threshold(card)
    set_threshold(card, tune, site)


def set_threshold(card: Card, tune: Tune, site: str | None) -> None:
    """Choose the threshold, unless an earlier one rests on more events and these are few."""
    enough = tune.events >= MIN_TUNE_EVENTS
    chosen = (enough or tune.events >= card.threshold_events) and choose_threshold(card, tune)
    if not (enough and chosen) and _is_chosen(card):
        result = "the alarm threshold is " + ("rough" if chosen else "unchanged")
        if not card.record.threshold:
            result = "no alarm threshold is chosen. To have alarms, give `threshold`"
        who = f"{site} has" if site else "The sites together have"
        patients = "tune patients" if tune.among == "tune" else "patients"
        lack = f"under {MIN_TUNE_EVENTS} {patients} with the event"
        if enough:
            lack = f"too few {patients} on either side of any threshold"
        notice(f"{who} {lack}, so {result}.")


def calibrate_after_pruning(
    card: Card, rows: TuneRows, *, fit: bool = True, carried_over: bool = False
) -> None:
    """Refit the calibration if `fit` is true and a fit exists, and choose the threshold.

    One that was `carried_over` by `calibrate_like` already suits the pruned model.
    """
    before = card.record.calibration
    _record(card, calibration=(*before, Step("carried over")) if carried_over else outdated(before))
    try:
        task = card.outcome.task
        if fit and (fitted := refit_after_pruning(task, rows.labels_to_fit(card), rows.logits)):
            card.calibration, both = fitted, any(line.slope != 1 for line in fitted)
            _record(card, calibration=(rows.step("fitted" if both else "intercept", card),))
    except Undefined as reason:
        notice(f"Calibration was not refitted: on tune data {reason}.")
    _outdate_threshold(card)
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
    card.reset_calibration()
    how: How = "not asked"
    if fit:
        try:
            fitted = temperature(card.outcome.task, rows.labels_to_fit(card), rows.logits)
            card.calibration, how = (fitted,) * len(card.outcome.names), "temperature"
        except Undefined as reason:
            notice(f"No temperature was fitted at {site}: {reason}.")
            how = "no fit"
    _record(card, calibration=(rows.step(how, card),))
    set_threshold(card, rows, site)


def update_calibration(card: Card, tune: Tune, *, slope: bool, shrink: bool) -> Calibrations:
    """Correct the present calibration at a new site, and return the correction of each outcome.

    With `shrink`, which needs the rows, the correction is shrunk towards no change. Raises
    `Undefined` if no fit exists. With few events a chosen threshold moves with the risks.
    """
    if shrink and isinstance(tune, TuneRows):
        if tune.size < card.min_patients:
            raise Undefined(f"under {card.min_patients} patients are left to fit it to")
        logits = calibrated(tune.logits, card.calibration)
        fitted = refit(
            card.outcome.task, tune.labels, logits, tune.patient, card.spreads, slope=slope
        )
    else:
        fitted = tune.refit(card, card.calibration, slope=slope)
    correct(card, fitted)
    step = tune.step("updated" if slope else "intercept updated", card)
    _record(card, calibration=(*card.record.calibration, step))
    enough = tune.events >= min(MIN_TUNE_EVENTS, card.threshold_events)
    if not (enough and choose_threshold(card, tune)) and move_threshold(card, fitted):
        notice(
            f"Under {MIN_TUNE_EVENTS} of the fitted patients have the event, which is too few to "
            "choose an alarm threshold. It moves with the risks, so the same rows alarm as before."
        )
    return fitted


def correct(card: Card, fitted: Calibrations) -> None:
    """Apply a correction after the present calibration."""
    card.calibration = tuple(
        Calibration(new.intercept + new.slope * old.intercept, new.slope * old.slope)
        for old, new in zip(card.calibration, fitted, strict=True)
    )


def move_threshold(card: Card, fitted: Calibrations) -> bool:
    """Move a threshold that we chose along with the risks, and return whether there is one."""
    if not (_is_chosen(card) and (old := card.alarm_threshold)):
        return False
    _record(card, threshold=(*card.record.threshold, Step("moved")))
    card.threshold = float(expit(fitted[0].intercept + fitted[0].slope * logit(old)))
    return True


def note_small_tune_part(site: str) -> None:
    """Tell the user that early stopping cannot be trusted at this site, and what follows."""
    notice(
        f"{site} has too little tune data to check its training, "
        "so it moves the model only by its share of all the data so far.",
        site,
    )
