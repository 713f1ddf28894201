"""Pool the estimates from several imputations of the same patients, by Rubin's rules."""

from typing import NamedTuple

import numpy as np


class Combined(NamedTuple):
    """P parameters, pooled over the imputations."""

    mean: np.ndarray  # (P,)
    covariance: np.ndarray  # (P, P) within the imputations and between them
    degrees: np.ndarray  # (P,) of freedom of Student's t; infinite if the imputations agree
    missing_information: np.ndarray  # (P,) the fraction that the missing values cost


def pooled(
    estimates: np.ndarray, covariances: np.ndarray, complete_degrees: float = np.inf
) -> Combined:
    """Pool (M, P) estimates with their (M, P, P) covariances.

    `complete_degrees` are the degrees of freedom that complete data would have. If they are finite,
    the result has Barnard and Rubin's (Biometrika 1999;86:948).
    """
    count, mean = len(estimates), estimates.mean(0)
    apart = (estimates - mean) * (np.ptp(estimates, axis=0) > 0)
    between = (1 + 1 / count) * apart.T @ apart / (count - 1)
    total = covariances.mean(0) + between
    share = between.diagonal() / total.diagonal().clip(min=np.finfo(float).tiny)
    with np.errstate(divide="ignore", over="ignore"):
        inverse = share**2 / (count - 1)
        if np.isfinite(n := complete_degrees):
            inverse += (n + 3) / ((n + 1) * n * (1 - share))
        degrees = 1 / inverse
    return Combined(mean, total, degrees, share + (1 - share) * 2 / (degrees + 3))
