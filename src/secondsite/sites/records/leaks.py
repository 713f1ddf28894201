"""Find the variables that give the label away."""

from collections.abc import Sequence

import numpy as np

from secondsite.notices import notice
from secondsite.sites.records.stays import Stays
from secondsite.sites.site import Site

SUSPICIOUS_AUROC = 0.97  # high values may predict either the event or its absence
MIN_STAYS_PER_OUTCOME = 10


def note_leaks(stays: Stays, site: str) -> None:
    """Give a notice for each variable that predicts the label almost perfectly on its own.

    Three things are tried: whether the variable is measured at all, its first value in a stay, and
    its value at each step.
    """
    stay, labels = stays.stay_of_row, stays.labels
    outcome = np.full(len(stays), np.nan)  # whether a stay ever has the event
    outcome[stay[labels == 0]], outcome[stay[labels == 1]] = 0, 1
    events, others = (outcome == 1).sum(), (outcome == 0).sum()
    if min(events, others) < MIN_STAYS_PER_OUTCOME:
        return
    for index, name in enumerate(stays.variables):
        column = stays.column(index)
        rows = np.flatnonzero(~np.isnan(column))
        values, owner = column[rows], stay[rows]
        firsts = np.flatnonzero(np.diff(owner, prepend=-1))
        measured = np.isin(np.arange(len(stays)), owner[firsts])
        views = {"being measured at all": (measured, outcome)}
        if (outcome[measured] == 1).sum() >= max(MIN_STAYS_PER_OUTCOME, events / 2):
            first = "its first value in a stay" if stays.target.timed else "its value"
            views[first] = values[firsts], outcome[owner[firsts]]
            if stays.target.timed:
                views["its value at a step"] = values, labels[rows]
        for what, (scores, truth) in views.items():
            if (auroc := _auroc(scores, truth)) >= SUSPICIOUS_AUROC:
                notice(
                    f"{site}: {name} may give the label away: {what} has an AUROC of "
                    f"{auroc:.3f}. If it is not yet known at the time of prediction, list it "
                    "under ignore in site.toml.",
                    site,
                )
                break


def _auroc(scores: np.ndarray, truth: np.ndarray) -> float:
    """Return the AUROC or its complement, whichever is larger, or 0.5 if there are too few rows."""
    events, others = (np.sort(scores[truth == y].astype(np.float64)) for y in (1, 0))
    if min(len(events), len(others)) < MIN_STAYS_PER_OUTCOME:
        return 0.5
    twice_wins = sum(np.searchsorted(others, events, side).sum() for side in ("left", "right"))
    auroc = twice_wins / (2 * len(events) * len(others))  # a tie counts as half a win
    return max(auroc, 1 - auroc)


def check_leaks(sites: Sequence[Site], *, refuse: bool) -> None:
    """Look for leaks in the sites of one run. `inspect` does not `refuse` any."""
    for site in sites:
        if isinstance(site.data, Stays):
            note_leaks(site.data.trainable(), site.name)
