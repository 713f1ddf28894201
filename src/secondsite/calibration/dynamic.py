"""A calibration that is updated as outcomes arrive, and that may drift in between.

This is dynamic logistic regression (McCormick et al., Biometrics 2012;68:23). The slope and the
intercepts take a random walk, and each batch of outcomes updates their normal distribution by
Laplace's approximation. The update that is applied is averaged with no update at all, by how well
each has predicted the outcomes so far. So a model that is already right loses next to nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy

from secondsite.calibration.calibrator import Calibrations, Loss, Spread, unpacked
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.newton import newton

YEARLY_DRIFT = Spread(0.15, 0.05)  # the standard deviations of a year's random walk
FIRST_LOG_ODDS = 1.0  # that a new site needs an update, before any outcome
LEAST_LOG_ODDS, MOST_LOG_ODDS = -3.0, 10.0  # so that a long past never outweighs the present
LEAST_SLOPE = 0.05  # an update never reverses the order of the risks
CLOSE_ENOUGH = 1e-4  # a step of Newton's method


@dataclass(frozen=True)
class Posterior:
    """What is known of the calibration of one outcome, or of several classes, on some day.

    The parameters are the slope, and then each output's new score at its `centre`.
    """

    centre: tuple[float, ...]
    mean: tuple[float, ...]
    covariance: tuple[tuple[float, ...], ...]
    log_odds: float  # that an update predicts better than none
    day: int

    def __post_init__(self) -> None:
        size = len(self.centre) + 1
        if {len(self.mean), len(self.covariance), *map(len, self.covariance)} != {size}:
            raise ValueError("the parts of its update do not match")

    @classmethod
    def before_outcomes(cls, scores: np.ndarray, spreads: Sequence[Spread], day: int) -> Self:
        """Start from how far a model is off at a new site. `scores` are the first patients'."""
        p = scipy.special.expit(scores)
        weights = (p * (1 - p)).clip(1e-12) if scores.shape[1] == 1 else None
        centre = np.average(scores, 0, weights).round(1).tolist()
        covariance = _nested(np.diag(_variances(spreads)))
        return cls(tuple(centre), (1.0, *centre), covariance, FIRST_LOG_ODDS, day)

    @property
    def calibrations(self) -> Calibrations:
        """The update to apply."""
        none = np.array([1.0, *self.centre])
        beta = none + scipy.special.expit(self.log_odds) * (np.array(self.mean) - none)
        slope = max(float(beta[0]), LEAST_SLOPE)
        return tuple(Calibration(at, slope) for at in (beta[1:] - slope * none[1:]).tolist())

    def updated(
        self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray, day: int, loss: Loss
    ) -> Self:
        """Let the calibration drift until `day`, and then learn from these (N, K) outcomes."""
        drift = _variances([YEARLY_DRIFT] * len(self.centre)) * (day - self.day) / 365.25
        mean, covariance = np.array(self.mean), self.covariance + np.diag(drift)
        precision, centred = np.linalg.inv(covariance), scores - self.centre
        tried: dict[bytes, tuple[float, np.ndarray]] = {}

        def derivatives(beta: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient, hessian = unpacked(loss(labels, centred, beta, weights), len(beta))
            pull, hessian = precision @ (beta - mean), hessian + precision
            value += pull @ (beta - mean) / 2
            tried[beta.tobytes()] = value, hessian
            return value, -np.linalg.solve(hessian, gradient + pull)

        mode = newton(derivatives, mean, CLOSE_ENOUGH)[0]
        value, hessian = tried[mode.tobytes()]
        with_update = value + np.linalg.slogdet(covariance @ hessian)[1] / 2
        without = loss(labels, centred, np.array([1.0, *self.centre]), weights)[0]
        log_odds = min(max(self.log_odds + without - with_update, LEAST_LOG_ODDS), MOST_LOG_ODDS)
        narrowed = _nested(np.linalg.inv(hessian))
        return type(self)(self.centre, tuple(mode.tolist()), narrowed, float(log_odds), day)

    def after_a_change(self, spreads: Sequence[Spread]) -> Self:
        """Become as unsure as at a new site, so that the next outcomes count for much."""
        widened = _nested(self.covariance + np.diag(_variances(spreads)))
        return replace(self, covariance=widened, log_odds=max(self.log_odds, FIRST_LOG_ODDS))


def _variances(spreads: Sequence[Spread]) -> np.ndarray:
    slope = sum(one.slope for one in spreads) / len(spreads)
    return np.square([slope, *(one.intercept for one in spreads)])


def _nested(matrix: np.ndarray) -> tuple[tuple[float, ...], ...]:
    return tuple(map(tuple, matrix.tolist()))
