"""Recalibrate on few patients, with the update shrunk towards no change.

An unpenalised fit to 50 patients is so noisy that it does more harm than good. This is instead the
mode of a posterior, whose prior says how far a model is usually off at a new site.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
from pydantic import Field

from secondsite.calibration.recalibration import Calibrations, fit_each
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.estimate import Undefined
from secondsite.metrics.meta_analysis import Pooled
from secondsite.metrics.outcome import Task
from secondsite.metrics.special import expit, log_expit, log_softmax
from secondsite.metrics.validation import Validation

FREEDOM = 4  # the prior is Student's t, whose tails let many patients overrule it completely
USUAL_SITES = 3  # a measured spread is averaged with the usual one, which counts as this many sites
MOST_EXPECTED = 10  # if this many patients should have had the event and none has, a label is wrong

Scale = Annotated[float, Field(gt=0, le=1000)]


@dataclass(frozen=True)
class Spread:
    """How far a model's calibration is from perfect at a new site, as root mean squares."""

    intercept: Scale = 0.4
    slope: Scale = 0.15
    sites: Annotated[int, Field(ge=0)] = 0  # at which it was measured; with 0 it is the usual one

    @classmethod
    def of(cls, intercept: Pooled, slope: Pooled) -> Self:
        """Take it from the meta-analyses of the calibration intercept and slope."""

        def averaged(found: Pooled, perfect: float, usual: float) -> float:
            if found.value is None or found.tau is None:
                return usual
            square = (found.value - perfect) ** 2 + found.tau**2
            mean = (found.sites * square + USUAL_SITES * usual**2) / (found.sites + USUAL_SITES)
            return min(mean**0.5, 1000.0)

        usual, sites = cls(), 0 if intercept.value is None else intercept.sites
        return cls(averaged(intercept, 0, usual.intercept), averaged(slope, 1, usual.slope), sites)


def spreads_in(validation: Validation) -> tuple[Spread, ...]:
    """Return the spread of each outcome's calibration across the sites of a validation."""
    return tuple(
        Spread.of(*(validation.across[validation.key(key, k)] for key in ("intercept", "slope")))
        for k in range(len(validation.outcome.names))
    )


def shrunk_refit(
    task: Task,
    labels: np.ndarray,
    logits: np.ndarray,
    patient: np.ndarray,
    spreads: Sequence[Spread],
    *,
    slope: bool = True,
) -> Calibrations:
    """Do as `refit` does, under a prior for each outcome. `patient` numbers the rows' patients.

    The labels and logits are (N, K). There is a result even without an event, unless many were
    expected.
    """
    if task == "classes":
        known = ~np.isnan(labels[:, 0])
        return _posterior_mode(labels[known], logits[known], patient[known], spreads, slope)

    def fit(k: int) -> Calibration:
        known = ~np.isnan(labels[:, k])
        y, z = labels[known, k : k + 1], logits[known, k : k + 1]
        _require_plausible(y[:, 0], z[:, 0], patient[known])
        (one,) = _posterior_mode(y, z, patient[known], [spreads[k]], slope)
        return one

    return fit_each(fit, len(spreads))


def _require_plausible(labels: np.ndarray, logits: np.ndarray, patient: np.ndarray) -> None:
    for label, words in ((1, "no row has the event"), (0, "every row has the event")):
        highest = np.zeros(patient.max(initial=0) + 1)
        np.maximum.at(highest, patient, expit(logits if label else -logits))
        if not (labels == label).any() and highest.sum() >= MOST_EXPECTED:
            raise Undefined(f"{words}, which the risks make very unlikely, so check the labels")


def _posterior_mode(
    labels: np.ndarray,
    logits: np.ndarray,
    patient: np.ndarray,
    spreads: Sequence[Spread],
    slope: bool,
) -> Calibrations:
    """Fit a shift of each output, and the logarithm of one slope around the mean logit.

    One output is an event against none, and several are classes.
    """
    from scipy.optimize import minimize  # slow to import, and prediction does not need it

    if not len(labels):
        raise Undefined("no row has a label")
    labels, classes = labels.astype(np.float64), labels.shape[1] > 1

    def loss_and_risks(z: np.ndarray) -> tuple[float, np.ndarray]:
        if classes:
            return -(labels * (log_p := log_softmax(z))).sum(), np.exp(log_p)
        return -log_expit((2 * labels - 1) * z).sum(), expit(z)

    # Around this centre, a change of the slope leaves the mean risk much as it is.
    p = loss_and_risks(logits)[1]
    information = (p * (1 - p)).clip(1e-12)
    centre = np.average(logits, 0, None if classes else information)
    weight, centred = 1 / _rows_per_patient(labels, patient), logits - centre
    sds = np.array([np.mean([own.slope for own in spreads]), *(own.intercept for own in spreads)])
    squares = (FREEDOM - 2) * sds**2  # the degrees of freedom times the squared scale

    def objective(beta: np.ndarray) -> tuple[float, np.ndarray]:
        stretched = np.exp(beta[0]) * centred
        loss, risks = loss_and_risks(centre + beta[1:] + stretched)
        score = np.r_[((risks - labels) * stretched).sum(), (risks - labels).sum(0)]
        penalty = (FREEDOM + 1) / 2 * np.log1p(beta**2 / squares).sum()
        return weight * loss + penalty, weight * score + (FREEDOM + 1) * beta / (squares + beta**2)

    bounds = [(-5, 5) if slope else (0, 0), *[(None, None)] * len(spreads)]
    options = {"ftol": 1e-14, "gtol": 1e-8}
    beta = minimize(objective, 0 * sds, jac=True, bounds=bounds, options=options).x
    factor = float(np.exp(beta[0]))
    return tuple(Calibration(float(own), factor) for own in beta[1:] + (1 - factor) * centre)


def _rows_per_patient(labels: np.ndarray, patient: np.ndarray) -> float:
    """Return how many rows say no more than one independent row would.

    A patient's rows with the event are taken as one event. Without an event, all a patient's rows
    are taken as one.
    """
    events = labels[:, 0] == 1
    rows = patient[events] if labels.shape[1] == 1 and events.any() else patient
    return len(rows) / len(np.unique(rows))
