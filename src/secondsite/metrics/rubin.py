"""Pool the estimates from several imputations of the same patients, by Rubin's rules."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from secondsite.metrics import special
from secondsite.metrics.bootstrap import LEVEL, Draws
from secondsite.metrics.meta_analysis import AS_IT_IS, Scale

LEAST_CHI_SQUARE = 0.01  # without it, a t with one or two degrees of freedom has no variance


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


def pooled_draws(
    each: Sequence[Draws], shares: Sequence[int], scale: Scale, bounds: tuple[float, float]
) -> Draws:
    """Pool a measure over the imputations, of which each gives its `share` of the resamples.

    A pooled resample is the mean, plus that resample's deviation within its imputation, plus a draw
    of Student's t with the variance between the imputations. Every measure has the same draws, so
    differences have their variances too. The result is undefined if any imputation's is.
    """
    count, unreliable = len(each), any(draws.unreliable for draws in each)
    scale = AS_IT_IS if unreliable else scale  # with few events, a value may be at its bound
    scaled = [scale.forward(d.values[..., : 1 + n]) for d, n in zip(each, shares, strict=True)]
    estimates = np.stack([values[..., 0] for values in scaled], -1)
    mean = estimates.mean(-1, keepdims=True)
    apart = (estimates - mean) * np.sqrt((1 + 1 / count) / (count - 1))
    within = np.concatenate([values[..., 1:] - values[..., :1] for values in scaled], -1)
    resampled = mean + within + apart @ _student_draws(count, sum(shares))
    values = scale.back(np.concatenate([mean, resampled], -1)).clip(*bounds)
    limits = None
    if halves := [np.subtract(d.limits, d.values[0]) for d in each if d.limits]:
        between = special.stdtrit(count - 1, (1 + LEVEL) / 2) ** 2 * (apart @ apart)
        ends = mean + np.sqrt(np.square(halves).mean(0) + between) * [-1, 1]
        limits = tuple(ends.clip(*bounds).tolist())
    reason = next((d.reason for d in each if np.isnan(d.values[..., 0]).any()), each[0].reason)
    return Draws(values, reason, unreliable, limits)


@lru_cache(4)
def _student_draws(count: int, resamples: int) -> np.ndarray:
    """Return (count, resamples) draws of a multivariate t with `count` − 1 degrees of freedom."""
    rng = np.random.default_rng(0)
    squares = (rng.chisquare(count - 1, resamples) / (count - 1)).clip(min=LEAST_CHI_SQUARE)
    return rng.normal(size=(count, resamples)) / np.sqrt(squares)
