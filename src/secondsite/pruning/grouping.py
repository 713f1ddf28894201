"""An order of the features in which correlated ones are neighbours."""

import numpy as np

from secondsite.errors import InputError

MAX_ROWS = 5_000  # evenly spaced; enough for a correlation
MAX_FEATURES = 8_192  # the memory for the correlations grows with the square of this


def correlated_order(features: np.ndarray) -> np.ndarray:
    """Return the features in the order of average-linkage clustering on 1 − |correlation|."""
    from scipy.cluster.hierarchy import leaves_list, linkage  # slow to import, and rarely needed

    width = features.shape[1]
    if width > MAX_FEATURES:
        raise InputError(
            f"Correlated groups take at most {MAX_FEATURES:,} features, not {width:,}. "
            "Use contiguous groups."
        )
    if width < 3:
        return np.arange(width)
    sample = features[:: -(-len(features) // MAX_ROWS)].astype(np.float64)
    sample -= sample.mean(0)
    sample /= np.maximum(np.linalg.norm(sample, axis=0), np.finfo(float).tiny)
    distance = 1 - np.abs(sample.T @ sample)[np.triu(np.ones((width, width), bool), 1)]
    return leaves_list(linkage(distance.clip(min=0), "average")).astype(np.int64)
