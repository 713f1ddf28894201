"""Share a forest's logit among its features, as TreeSHAP does (Lundberg et al., 2020).

A feature that is left out sends a row both ways at its splits, in the shares that training saw.
"""

import numpy as np

from secondsite.learners.trees.forest import LEAF, MAX_NODES, Forest
from secondsite.parallel import kernel

DEEPEST = MAX_NODES // 2 + 1


def shapley_values(forest: Forest, rows: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the mean logit in training, and the (N, L) values that add up to the rest."""
    longest = min(DEEPEST, int(np.diff(forest.starts).max(initial=0)) // 2 + 1)
    # A Shapley weight is the integral of tᵏ(1 − t)ⁿ⁻ᵏ⁻¹, for which this quadrature is exact.
    points, weights = np.polynomial.legendre.leggauss(longest // 2 + 1)
    values = np.zeros(rows.shape)
    arrays = forest.feature, forest.threshold, forest.missing_left, forest.right, forest.share
    base = _add_leaves(
        rows, forest.starts, *arrays, forest.value, (points + 1) / 2, weights / 2, values
    )
    return base, values


@kernel
def _add_leaves(
    rows: np.ndarray,
    starts: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    missing_left: np.ndarray,
    right: np.ndarray,
    share: np.ndarray,
    value: np.ndarray,
    points: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
) -> float:
    """Add each leaf's part to `out`, and return the mean logit.

    For each feature on the path to a leaf, `reach` is the share of training that passes its splits
    and `passes` is whether the row does.
    """
    base, read, reach = 0.0, np.empty(DEEPEST, np.int64), np.empty(DEEPEST)
    passes = np.empty((DEEPEST, len(rows)))
    for tree in range(len(starts) - 1):
        for leaf in range(starts[tree], starts[tree + 1]):
            if feature[leaf] != LEAF:
                continue
            node, count = starts[tree], 0
            while node != leaf:
                left, slot = leaf < node + right[node], 0
                while slot < count and read[slot] != feature[node]:
                    slot += 1
                if slot == count:
                    read[slot], reach[slot], passes[slot], count = (
                        feature[node],
                        1.0,
                        1.0,
                        count + 1,
                    )
                reach[slot] *= np.float64(share[node]) if left else 1 - np.float64(share[node])
                for i in range(len(rows)):
                    x = rows[i, feature[node]]
                    if (missing_left[node] if np.isnan(x) else x <= threshold[node]) != left:
                        passes[slot, i] = 0.0
                node += 1 if left else right[node]
            base += value[leaf] * reach[:count].prod()
            for i in range(len(rows)):
                for k in range(len(points)):
                    product = value[leaf] * weights[k]
                    for slot in range(count):
                        product *= reach[slot] + points[k] * (passes[slot, i] - reach[slot])
                    for slot in range(count):
                        gap = passes[slot, i] - reach[slot]
                        out[i, read[slot]] += product * gap / (reach[slot] + points[k] * gap)
    return base
