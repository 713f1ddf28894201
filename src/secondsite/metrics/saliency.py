"""Measure how much of a saliency map lies on lesions, and make a baseline map to compare with."""

from collections.abc import Mapping

import numpy as np

from secondsite.metrics.bootstrap import Draws, Statistic, resample, weighted_sums

BLOB_WIDTH = 0.25  # the Gaussian's sigma, as a share of the picture's side


def centre_blob(size: int) -> np.ndarray:
    """Return a baseline map that ignores the image: a Gaussian at the centre of a square."""
    across = ((np.arange(size) + 0.5) / size - 0.5) / BLOB_WIDTH
    return np.exp(-(across[:, None] ** 2 + across**2) / 2)


def share_on(lesions: np.ndarray, saliency: np.ndarray) -> float:
    """Return the share of the saliency that lies on lesions, which is 0 for an empty map."""
    total = saliency.sum()
    return float((saliency * lesions).sum() / total) if total > 0 else 0.0


def mean_shares(
    shares: Mapping[str, np.ndarray], patient: np.ndarray, resamples: int
) -> dict[str, Draws]:
    """Return each kind of map's mean share over the images, in the same resamples of patients."""
    sums = weighted_sums(patient, [np.ones(len(patient)), *shares.values()])

    def means(counts: np.ndarray) -> dict[str, np.ndarray]:
        images, *totals = sums(counts)[:, 0]
        return {name: total / images for name, total in zip(shares, totals, strict=True)}

    return resample([Statistic(means)], int(patient.max()) + 1, resamples)
