"""Discrimination, which is how well scores separate events from other rows: AUROC and AUPRC."""

import numpy as np

from secondsite.metrics.bootstrap import Statistic
from secondsite.metrics.estimate import why_not_both
from secondsite.parallel import kernel

CURVE_POINTS = 400

Curve = tuple[np.ndarray, np.ndarray]


def discrimination_statistic(
    labels: np.ndarray, scores: np.ndarray, patient: np.ndarray
) -> Statistic:
    """Return the statistic for `auroc` and `auprc`.

    Ties count as one half in AUROC, and AUPRC is the step-wise average precision.
    """

    def ranked(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        falling = -scores[rows].astype(np.float64)
        order = np.argsort(falling)
        return falling[order], patient[rows][order].astype(np.uint32)

    (event_scores, events), (other_scores, others) = ranked(labels == 1), ranked(labels == 0)
    levels = np.unique(event_scores)
    ends = np.column_stack(
        [
            np.searchsorted(other_scores, levels, "left"),
            np.searchsorted(other_scores, levels, "right"),
            np.searchsorted(event_scores, levels, "right"),
        ]
    )
    names = ("auroc", "auprc")

    def compute(counts: np.ndarray) -> dict[str, np.ndarray]:
        tally = np.zeros(1, float if counts.dtype.kind == "f" else np.int32)
        return dict(zip(names, _reweigh(events, others, ends, counts, tally), strict=True))

    return Statistic(compute, dict.fromkeys(names, why_not_both(labels)))


@kernel
def _reweigh(
    events: np.ndarray,
    others: np.ndarray,
    ends: np.ndarray,
    counts: np.ndarray,
    tally: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return AUROC and AUPRC in each resample, from one pass down the events' distinct scores.

    `events` and `others` hold the patient of each row, from the highest score down. For each
    distinct score, `ends` counts the other rows above it, the other rows at or above it, and the
    events at or above it. `tally` has the type for sums of counts, which may be weights.
    """
    lanes = counts.shape[1]
    false, tied, here = np.zeros((3, lanes), tally.dtype)
    true, lost, precision = np.zeros((3, lanes))
    passed, found = 0, 0
    for over, level, reached in ends:
        _add_counts(false, others, passed, over, counts)
        _add_counts(tied, others, over, level, counts)
        _add_counts(here, events, found, reached, counts)
        passed, found = level, reached
        for lane in range(lanes):
            lost[lane] += here[lane] * (false[lane] + 0.5 * tied[lane])
        for lane in range(lanes):
            false[lane] += tied[lane]
            tied[lane] = 0
        for lane in range(lanes):
            true[lane] += here[lane]
            precision[lane] += here[lane] * true[lane] / max(true[lane] + false[lane], 1.0)
        here[:] = 0
    _add_counts(false, others, passed, len(others), counts)
    return 1 - lost / (true * false), np.where(false > 0, precision / true, np.nan)


@kernel
def _add_counts(
    total: np.ndarray, patient: np.ndarray, start: int, end: int, counts: np.ndarray
) -> None:
    """Add to `total` the counts of the patients of the rows from `start` up to `end`."""
    for row in range(start, end):
        who = patient[row]
        for lane in range(len(total)):
            total[lane] += counts[who, lane]


def descending(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of the rows from the highest score down, and where each tie ends in it."""
    order = np.argsort(scores)[::-1]
    ordered = scores[order]
    return order, np.flatnonzero(np.r_[ordered[1:] != ordered[:-1], True])


def discrimination_curves(labels: np.ndarray, scores: np.ndarray) -> tuple[Curve, Curve]:
    """Return the ROC and precision–recall curves, reduced to few enough points to draw.

    The labels must include both outcomes.
    """
    order, ends = descending(scores)
    true = np.cumsum(labels[order], dtype=np.float64)[ends]
    false = ends + 1 - true
    recall, false_rate = true / true[-1], false / false[-1]
    after = np.searchsorted(recall + false_rate, np.linspace(0, 2, CURVE_POINTS))
    kept = np.unique(np.r_[after, np.maximum(after - 1, 0)])
    recall, false_rate, precision = recall[kept], false_rate[kept], (true / (true + false))[kept]
    return (np.r_[0, false_rate], np.r_[0, recall]), (
        np.r_[0, recall],
        np.r_[precision[0], precision],
    )


@kernel
def auroc_and_auprc(events: np.ndarray, others: np.ndarray) -> tuple[float, float]:
    """Return AUROC and AUPRC from the ascending scores of the events and of the other rows.

    They are those of `discrimination_statistic`, for callers that need thousands of them.
    """
    n_events, n_others = len(events), len(others)
    twice_wins, precision = 0, 0.0
    i, block, u = 0, 0, np.uintp  # unsigned, so that no code is made for negative indices
    while i < n_events:
        score, tied = events[u(i)], 1
        while i + tied < n_events and events[u(i + tied)] == score:
            tied += 1
        # The others under the score are counted in blocks of 16, and then by fours and by ones with
        # no branch. That mispredicts few branches, and no event waits for the one before it.
        while block + 16 <= n_others and others[u(block + 15)] < score:
            block += 16
        below = block
        if block + 16 <= n_others:
            for step in (4, 1):
                a, b = others[u(below + step - 1)], others[u(below + 2 * step - 1)]
                c = others[u(below + 3 * step - 1)]
                below += step * ((a < score) + (b < score) + (c < score))
        level = below
        while level < n_others and others[u(level)] <= score:
            below += others[u(level)] < score
            level += 1
        twice_wins += tied * (below + level)
        precision += tied * (n_events - i) / (n_events - i + n_others - below)
        i += tied
    return twice_wins / (2.0 * n_events * n_others), precision / n_events
