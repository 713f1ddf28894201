"""Greedy feature pruning as the paper states it: mask, apply the head, call scikit-learn."""

import math
from fractions import Fraction

import numpy as np
from sklearn.metrics import average_precision_score, roc_auc_score


def log_odds(logits, k):
    """Return the log odds of class k.

    Sorting makes rows tie that differ only in the order of their classes.
    """
    others = np.sort(np.delete(logits, k, axis=1), axis=1)
    top = others[:, -1:]
    return (logits[:, k] - top[:, 0]) - np.log(np.exp(others - top).sum(1))


def score(Z, y, head, mask):
    """Return M, averaged over the classes or labels that have both outcomes."""
    logits = (Z * mask) @ head[0].T + head[1]
    if y.ndim == 2:
        pairs = list(zip(y.T, logits.T, strict=True))
    elif logits.shape[1] <= 2:
        pairs = [(y, logits[:, 0] if logits.shape[1] == 1 else log_odds(logits, 1))]
    else:
        pairs = [(y == k, log_odds(logits, k)) for k in range(logits.shape[1])]
    each = [
        (roc_auc_score(truth, s) + average_precision_score(truth, s)) / 2
        for truth, s in pairs
        if 0 < truth.sum() < len(truth)
    ]
    return round(float(np.mean(each)), 12)


def worst_score(Z, y, head, mask, sites):
    if sites is None:
        return score(Z, y, head, mask)
    return min(score(Z[sites == site], y[sites == site], head, mask) for site in set(sites))


def prune(Z, y, head, n, shares, sites=None):
    """Return the mask for each r in `shares`, and the score of each feature's group on its own."""
    L = Z.shape[1]
    group = np.arange(L) // n
    S = math.ceil(L / n)
    solo = [score(Z, y, head, group == g) for g in range(S)]
    ranked = sorted(range(S), key=lambda g: -solo[g])
    prefix = {
        t: worst_score(Z, y, head, np.isin(group, ranked[:t]), sites) for t in range(1, S + 1)
    }
    masks = []
    for r in shares:
        K = min(S, max(1, math.ceil(Fraction(str(r)) * L / n)))
        masks.append(np.isin(group, ranked[: max(range(K, S + 1), key=prefix.get)]))
    return masks, np.array(solo)[group]


def prune_on_grid(Z, y, head, Z_tune, y_tune):
    shares = [tenth / 10 for tenth in range(10)]
    masks = [mask for power in range(9) for mask in prune(Z, y, head, 2**power, shares)[0]]
    return max(masks, key=lambda mask: (score(Z_tune, y_tune, head, mask), -mask.sum()))
