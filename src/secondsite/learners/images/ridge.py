"""Fit a linear head with a ridge penalty, for an event, several classes or several labels."""

import numpy as np
from scipy.optimize import Bounds, minimize

from secondsite.metrics.outcome import Task
from secondsite.metrics.special import expit, log_softmax
from secondsite.pruning.heads import LinearHead

INTERCEPT_RIDGE = 0.1  # it keeps the intercept of an outcome that the site lacks finite


def ridge_head(
    task: Task,
    x: np.ndarray,
    labels: np.ndarray,
    ridge: float,
    limits: tuple[np.ndarray, np.ndarray] | None = None,
) -> LinearHead:
    """Minimise the summed log loss plus ridge · ‖w‖² / 2, for features (N, L) and labels (N, K).

    A label that is NaN is unknown. `limits` are the least and the most that each of the (K, L)
    weights may be.
    """
    known, y = ~np.isnan(labels), np.nan_to_num(labels).astype(np.float64)
    x, shape = np.column_stack([x, np.ones(len(x))]), (labels.shape[1], x.shape[1] + 1)
    penalty = np.r_[np.full(shape[1] - 1, ridge), INTERCEPT_RIDGE]

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logits = x @ (w := flat.reshape(shape)).T
        if task == "classes":
            log_p = log_softmax(logits)
            each, risks = -y * log_p, np.exp(log_p)
        else:
            each, risks = np.logaddexp(0, logits) - y * logits, expit(logits)
        gradient = ((risks - y) * known).T @ x + penalty * w
        return (each * known).sum() + (penalty * w**2).sum() / 2, gradient.ravel()

    free = np.full((shape[0], 1), np.inf)
    bounds = limits and Bounds(np.c_[limits[0], -free].ravel(), np.c_[limits[1], free].ravel())
    start = np.zeros(shape).ravel()
    w = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x.reshape(shape)
    return LinearHead(w[:, :-1], w[:, -1])
