"""AUROC and AUPRC from scores that are already sorted, for callers that need thousands of them."""

import numpy as np

from secondsite.parallel import kernel


@kernel
def auroc_and_auprc(events: np.ndarray, others: np.ndarray) -> tuple[float, float]:
    """Return AUROC and AUPRC from the ascending scores of the events and of the other rows.

    Ties count as one half in AUROC, and AUPRC is the step-wise average precision.
    """
    n_events, n_others = len(events), len(others)
    twice_wins, precision = 0, 0.0
    i, below = 0, 0  # the events and the others that are under the current score
    while i < n_events:
        score, tied = events[i], 1
        while i + tied < n_events and events[i + tied] == score:
            tied += 1
        # Counting four at a time causes far fewer branch mispredictions than one at a time.
        step = 4
        while step == 4 and below + 4 <= n_others:
            at = np.uintp(below)  # unsigned, so that no code is made for negative indices
            step = (others[at] < score) + (others[at + np.uintp(1)] < score)
            step += (others[at + np.uintp(2)] < score) + (others[at + np.uintp(3)] < score)
            below += step
        level = below
        while level < n_others and others[np.uintp(level)] <= score:
            below += others[np.uintp(level)] < score
            level += 1
        twice_wins += tied * (below + level)
        precision += tied * (n_events - i) / (n_events - i + n_others - below)
        i, below = i + tied, level
    return twice_wins / (2.0 * n_events * n_others), precision / n_events
