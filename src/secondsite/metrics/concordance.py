"""Harrell's and Uno's C: how often the row with the earlier event has the higher risk of a pair.

Follow-up is cut at the horizon. A row with a competing event never has the event, so it is compared
with later events too (Wolbers et al., Biostatistics 2014;15:526).
"""

import numpy as np

from secondsite.metrics.censoring import COMPETING, EVENT, FollowUp
from secondsite.parallel import kernel

CONCORDANCES = ("harrell_c", "uno_c")
NO_PAIR = "no row outlasts one with the event"


def concordances(follow_up: FollowUp, risks: np.ndarray) -> dict[str, tuple[float, np.ndarray]]:
    """Return each C with the (N,) change in it that one more unit of weight on each row makes."""
    rank, status = np.unique(risks, return_inverse=True)[1], follow_up.status
    event, competing = status == EVENT, status == COMPETING
    place, inverse = 2 * follow_up.level + ~event, 1 / follow_up.still_followed
    everyone, forever = np.ones(len(rank)), np.where(competing, place.max(initial=0) + 1, place)
    uno = _pairs(place, rank, event * inverse**2, everyone)
    if competing.any():
        uno += _pairs(-place, rank, event * inverse, competing * inverse)
    found = {}
    for key, (agreeing, compared) in zip(
        CONCORDANCES, (_pairs(forever, rank, event * 1.0, everyone), uno), strict=True
    ):
        if total := compared.sum() / 2:  # each pair is counted at both its rows
            value = agreeing.sum() / 2 / total
            found[key] = float(value), (agreeing - value * compared) / total
        else:
            found[key] = np.nan, np.zeros(len(rank))
    return found


def _pairs(
    place: np.ndarray, rank: np.ndarray, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Return (2, N): the weight of each row's concordant pairs, and that of all its pairs.

    A pair is a row i and a row j at a later place. It weighs first[i] · second[j], and is
    concordant if i has the higher rank. Equal ranks count as one half.
    """
    order = np.argsort(place, kind="stable")
    as_first = _passed(order[::-1].copy(), place, rank, second)
    as_second = _passed(order, place, rank.max(initial=0) - rank, first)
    return as_first * first + as_second * second


@kernel
def _passed(
    order: np.ndarray, place: np.ndarray, rank: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Go through the rows in `order`. Return (2, N): the weight of the rows at the places before
    each row's own that have a lower rank, and that of all those rows. It uses a Fenwick tree."""
    size = len(order)
    tree, at_rank, found = np.zeros(size + 1), np.zeros(size), np.zeros((2, size))
    total, added = 0.0, 0
    for row in order:
        while place[order[added]] != place[row]:
            other = order[added]
            added += 1
            if weight[other]:
                total += weight[other]
                at_rank[rank[other]] += weight[other]
                node = rank[other] + 1
                while node <= size:
                    tree[node] += weight[other]
                    node += node & -node
        node, lower = rank[row], at_rank[rank[row]] / 2
        while node > 0:
            lower += tree[node]
            node -= node & -node
        found[0, row], found[1, row] = lower, total
    return found
