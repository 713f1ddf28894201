"""Find a variable that gives the label away. No real measurement ranks an outcome this well."""

from typing import TYPE_CHECKING

import numpy as np

from secondsite.notices import notice

if TYPE_CHECKING:
    from secondsite.data.stays.stays import Stays

TOO_GOOD = 0.97  # AUROC, either way round
FEWEST = 10  # stays with each outcome


def warn_of_leaks(stays: "Stays", site: str) -> None:
    stay, labels = stays.stay_of_row, stays.labels
    outcome = np.full(len(stays), np.nan)  # whether a stay ever has the event
    outcome[stay[labels == 0]], outcome[stay[labels == 1]] = 0, 1
    events, others = (outcome == 1).sum(), (outcome == 0).sum()
    if min(events, others) < FEWEST:
        return
    for index, name in enumerate(stays.variables):
        column = stays.column(index)
        rows = np.flatnonzero(~np.isnan(column))
        values, owner = column[rows], stay[rows]
        firsts = np.flatnonzero(np.diff(owner, prepend=-1))
        measured = np.isin(np.arange(len(stays)), owner[firsts])
        views = {"being measured at all": (measured, outcome)}
        if (outcome[measured] == 1).sum() >= max(FEWEST, events / 2):
            views["its first value in a stay"] = values[firsts], outcome[owner[firsts]]
            views["its value at a step"] = values, labels[rows]
        for what, (scores, truth) in views.items():
            if (auroc := _auroc(scores, truth)) >= TOO_GOOD:
                notice(
                    f"{site}: {name} may give the label away: {what} has an AUROC of "
                    f"{auroc:.3f}. If it is not known in time, list it under ignore in site.toml."
                )
                break


def _auroc(scores: np.ndarray, truth: np.ndarray) -> float:
    events, others = (np.sort(scores[truth == y].astype(np.float64)) for y in (1, 0))
    if min(len(events), len(others)) < FEWEST:
        return 0.5
    twice_wins = sum(np.searchsorted(others, events, side).sum() for side in ("left", "right"))
    auroc = twice_wins / (2 * len(events) * len(others))  # a tie counts as half a win
    return max(auroc, 1 - auroc)
