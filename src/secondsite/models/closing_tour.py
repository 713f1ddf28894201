"""Calibrate a model and choose its threshold from the sums of several sites' tune parts."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from secondsite.data.stays.stays import VISIT
from secondsite.evidence.calibration import Calibration
from secondsite.evidence.estimate import Undefined
from secondsite.models.calibration import MIN_TUNE_EVENTS, TuneRows, calibrate_after_training
from secondsite.models.card import Card
from secondsite.models.tune_sums import TuneSums, as_rows, total

MOST_PASSES = 20  # over the sites, for several classes
TOLERANCE = 1e-5

# It gathers each site's sums, under the calibration that the card has when it is called.
Gather = Callable[[], Sequence[TuneSums]]


def closing_tour(card: Card, gather: Gather, *, fit: bool) -> None:
    """Fit the card's calibration, unless `fit` is false, and choose its alarm threshold."""
    if card.outcome.task != "classes":
        calibrate_after_training(card, summed_rows(card, gather()), None, fit=fit)
    elif fit:
        with contextlib.suppress(Undefined):
            fit_classes(card, gather, slope=True)


def summed_rows(card: Card, sums: Sequence[TuneSums]) -> TuneRows:
    """Return what stands in for the sites' tune rows, for any outcome but several classes."""
    by_utility = card.target is not None and card.target.kind == "step" and card.step != VISIT
    return as_rows(sums, len(card.outcome.names), by_utility)


def fit_classes(card: Card, gather: Gather, *, slope: bool) -> None:
    """Fit an intercept for each class and, if `slope` is true, their shared slope.

    Each pass over the sites is one step of Newton's method, and a step that raises the loss is
    halved. If there is no fit, the card is left as it was and `Undefined` is raised.
    """
    before, count = card.calibration, len(card.outcome.names)
    free = slice(0 if slope else 1, None)
    best, lowest = np.r_[before[0].slope, [own.intercept for own in before]], np.inf
    step = np.zeros(count + 1)
    reason = "the fit does not converge"
    for _ in range(MOST_PASSES):
        sums = gather()
        if total([site.events for site in sums] + [(0,) * count]).min() < MIN_TUNE_EVENTS:
            reason = f"a class has under {MIN_TUNE_EVENTS} patients"
            break
        (loss,), gradient, hessian = np.split(total([s.softmax for s in sums]), [1, count + 2])
        if loss > lowest:
            step /= 2
        else:
            best, lowest = best + step, loss
            curvature = hessian.reshape(count + 1, -1)[free, free]
            step[free] = -np.linalg.lstsq(curvature, gradient[free], rcond=1e-10)[0]
        shared, *intercepts = (best + step).tolist()
        card.calibration = tuple(Calibration(intercept, shared) for intercept in intercepts)
        if np.abs(step).max() < TOLERANCE and shared > 0:
            return
    card.calibration = before
    raise Undefined(reason)
