"""Measures of how well the classes are separated in feature space, before and after pruning.

Dropping any features lowers a summed variance, so each measure is also computed for random masks of
the same size.
"""

from dataclasses import dataclass

import numpy as np
from sklearn.metrics import pairwise_distances, silhouette_score

from secondsite.metrics.estimate import Undefined
from secondsite.metrics.sample import Task

RANDOM_MASKS = 10
VARIANCE_ROWS, SILHOUETTE_ROWS = 20_000, 1_500  # larger data are sampled down to these


@dataclass(frozen=True)
class Separability:
    """Three measures of how well one set of features separates the classes."""

    within_variance: float  # the mean squared distance to the centre of one's class
    fisher_ratio: float  # between-class over within-class variance
    silhouette: float


def separability(
    features: np.ndarray, labels: np.ndarray, task: Task, mask: np.ndarray
) -> dict[str, Separability]:
    """Measure separability for `all` features, the `kept` ones and `random` masks.

    The labels are (N, K), and the result for random masks is a mean over several.
    """
    rng = np.random.default_rng(0)
    sample = rng.permutation(len(features))[:VARIANCE_ROWS]
    x, y = features[sample].astype(np.float64), labels[sample]
    partitions = [y.argmax(1)] if task == "classes" else list(y.T)
    near = slice(SILHOUETTE_ROWS)
    partitions = [p for p in partitions if 1 < len(np.unique(p[near])) < len(p[near])]
    if not partitions:
        raise Undefined("there are too few rows of each class")
    within = np.array(
        [sum(x[p == c].var(0) * np.mean(p == c) for c in np.unique(p)) for p in partitions]
    )
    between = x.var(0) - within

    def measure(kept: np.ndarray) -> list[float]:
        inside = within[:, kept].sum(1)
        if not inside.all():
            return [float(inside.mean()), np.nan, np.nan]
        distances = pairwise_distances(x[near, kept])
        silhouettes = [
            silhouette_score(distances, p[near], metric="precomputed") for p in partitions
        ]
        ratio = between[:, kept].sum(1) / inside
        return [float(inside.mean()), float(ratio.mean()), float(np.mean(silhouettes))]

    random = np.array([measure(rng.permutation(mask)) for _ in range(RANDOM_MASKS)])
    random, kept = random[~np.isnan(random).any(1)], measure(mask)
    if not len(random) or np.isnan(kept).any():
        raise Undefined("the features do not vary within the classes")
    return {
        "all": Separability(*measure(np.ones_like(mask))),
        "kept": Separability(*kept),
        "random": Separability(*random.mean(0).tolist()),
    }
