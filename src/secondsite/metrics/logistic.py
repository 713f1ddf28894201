"""Unpenalised logistic regression on a few columns, and each row's influence on the fit."""

import numpy as np

from secondsite.metrics.estimate import Undefined
from secondsite.metrics.special import expit, log_expit

TOLERANCE = 1e-7
MAX_ITERATIONS = 60


def fit_logistic(
    labels: np.ndarray, design: np.ndarray, start: np.ndarray, offset: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return the coefficients for a (K, N) design, found by Newton's method from `start`.

    A step that lowers the likelihood is halved until it does not.
    """
    sign = 2.0 * labels - 1

    def likelihood(beta: np.ndarray) -> float:
        return log_expit(sign * (offset + beta @ design)).sum()

    beta, best = start, likelihood(start)
    for _ in range(MAX_ITERATIONS):
        p = expit(offset + beta @ design)
        step = np.linalg.lstsq(curvature(design, p), design @ (labels - p))[0]
        while np.abs(step).max() > TOLERANCE and (trial := likelihood(beta + step)) < best:
            step /= 2
        beta = beta + step
        if np.abs(step).max() <= TOLERANCE:
            return beta
        best = trial
    raise Undefined("the logistic fit does not converge")


def influence(labels: np.ndarray, design: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """Return how far one more unit of weight on each row moves each coefficient, as (K, N).

    The change is that of one Newton step.
    """
    return np.linalg.pinv(curvature(design, fitted)) @ (design * (labels - fitted))


def curvature(design: np.ndarray, p: np.ndarray) -> np.ndarray:
    return (design * (p * (1 - p))) @ design.T
