"""The calibration intercept and slope under censoring, on the complementary log-log scale.

The slope is that of a Cox model with follow-up cut at the horizon (McLernon et al., Ann Intern Med
2023;176:105). With a competing event it comes from a regression on pseudo-observations (van Geloven
et al., BMJ 2022;377:e069249), as the intercept always does.
"""

import numpy as np

from secondsite.metrics.calibration import clipped
from secondsite.metrics.censoring import CENSORED, COMPETING, EVENT, OUTLASTED, FollowUp
from secondsite.metrics.estimate import Undefined
from secondsite.metrics.logistic import MAX_ITERATIONS, TOLERANCE

Fit = tuple[float, np.ndarray]  # a value, and how far one more unit of weight on each row moves it
STEEPEST = 30.0  # a coefficient beyond this is on its way to infinity
FLAT = 1e-14
_NO_FIT = "the fit on the complementary log-log scale does not converge"


def cloglog(risks: np.ndarray) -> np.ndarray:
    return np.log(-np.log1p(-clipped(risks)))


def intercept_fit(follow_up: FollowUp, risks: np.ndarray) -> Fit:
    """Return the shift in the risks' complementary log-log that fits best, with a slope of 1."""
    return _least_squares(pseudo_observations(follow_up), np.ones((1, len(risks))), cloglog(risks))


def slope_fit(follow_up: FollowUp, risks: np.ndarray) -> Fit:
    x = cloglog(risks)
    if np.ptp(x) < 1e-9:
        raise Undefined("all risks are equal")
    if not (follow_up.status == COMPETING).any():
        return _cox(follow_up, x - x.mean())
    design = np.stack([np.ones(len(x)), x - x.mean()])
    more, influence = _least_squares(pseudo_observations(follow_up), design, x)
    return 1 + more, influence


def pseudo_observations(follow_up: FollowUp) -> np.ndarray:
    """Return each row's share in the observed risk, by the infinitesimal jackknife.

    Their mean is that risk, and with no censoring they are the labels.
    """
    level, status = follow_up.level, follow_up.status
    own, (lost, exposed) = follow_up.weights * (status == EVENT), follow_up.losses()
    later = follow_up.from_level(own) - follow_up.by_level(own)
    if_lost = later / exposed.clip(min=1)
    if_kept = if_lost - later / (exposed - lost).clip(min=1)
    here = (status == CENSORED) * if_lost[level] + (status == OUTLASTED) * if_kept[level]
    return own + np.r_[0.0, if_kept.cumsum()][level] + here


def _least_squares(observed: np.ndarray, design: np.ndarray, offset: np.ndarray) -> Fit:
    """Fit risks with a complementary log-log link by Gauss and Newton's method, and return the
    last coefficient of the (K, N) design."""

    def errors_at(beta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        hazard = np.exp(np.minimum(offset + beta @ design, STEEPEST))
        return observed + np.expm1(-hazard), design * (hazard * np.exp(-hazard))

    beta = np.zeros(len(design))
    errors, slopes = errors_at(beta)
    for _ in range(4 * MAX_ITERATIONS):
        information = slopes @ slopes.T
        least, most = np.linalg.eigvalsh(information)[[0, -1]]
        if least <= max(most * FLAT, FLAT**2):  # the fitted risks have run off to 0 or 1
            break
        moves = np.linalg.solve(information, slopes * errors)
        step, lowest = moves.sum(1).clip(-2, 2), errors @ errors
        if np.abs(step).max() < TOLERANCE and np.abs(beta).max() < STEEPEST:
            return float(beta[-1]), moves[-1]
        errors, slopes = errors_at(beta + step)
        while errors @ errors > lowest * (1 + 1e-12) and np.abs(step).max() > TOLERANCE:
            step = step / 2
            errors, slopes = errors_at(beta + step)
        beta = beta + step
    raise Undefined(_NO_FIT)


def _cox(follow_up: FollowUp, x: np.ndarray) -> Fit:
    """Fit a Cox model with one predictor, and with Efron's correction for tied events."""
    event = follow_up.status == EVENT
    level, tied = np.sort(follow_up.level[event]), follow_up.by_level(event)
    gone = (np.arange(len(level)) - np.searchsorted(level, level)) / tied[level]
    beta = 0.0
    for _ in range(MAX_ITERATIONS):
        rate = np.exp(beta * x - (beta * x).max())
        total, first, second = (
            follow_up.from_level(own)[level] - gone * follow_up.by_level(own * event)[level]
            for own in (rate, rate * x, rate * x * x)
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            mean = first / total
            information = (second / total - mean**2).sum()
        if not information > 1e-9 or abs(beta) > STEEPEST:
            break
        if abs(step := (x[event].sum() - mean.sum()) / information) < TOLERANCE:
            hazard, centred = (
                np.bincount(level, own / total, len(tied)).cumsum()[follow_up.level]
                for own in (np.ones(len(level)), mean)
            )
            expected = (np.bincount(level, mean, len(tied)) / tied.clip(min=1))[follow_up.level]
            scores = event * (x - expected) - rate * (x * hazard - centred)
            return beta, (scores - scores.mean()) / information
        beta += float(np.clip(step, -1, 1))
    raise Undefined(_NO_FIT)
