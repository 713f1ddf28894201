"""Find the times at which many patients' follow-up ends, as it does if times are whole months.

A hazard that is constant between fixed cuts would spread the events of such a time over a period
that goes on after it, so that the risk by that time would lack some of them.
"""

from dataclasses import replace

import numpy as np

from secondsite.learners.regression.design import Design
from secondsite.learners.regression.disclosure import period_starts
from secondsite.learners.regression.likelihood import CUTS, Hazards
from secondsite.learners.regression.rows import SiteSums
from secondsite.learners.regression.survey import BITS, values_of
from secondsite.metrics.sums import Totals
from secondsite.tables.durations import SAME_TIME

LEAST_TIED = 1 / 4096  # of the rows; a time with fewer is not looked for
HEAVY = 1 / 50  # of the events; a time with as many gets a period of its own


def with_periods(hazards: Hazards, design: Design, totals: Totals, limit: int) -> Hazards:
    """Return the hazards with their periods, and with any ties that the sites' times have."""

    def cut_at(ties: np.ndarray, zero: float = 0.0) -> Hazards:
        tied = replace(hazards, ties=tuple(ties.tolist()), zero=zero)
        totals(SiteSums.adopt, design, tied)
        starts = period_starts(totals, tied.horizon, tied.timed, limit, tied.ties)
        return replace(tied, starts=starts)

    times, events = _shared_times(totals, limit)
    times, heavy = times / hazards.horizon, events >= HEAVY
    found = cut_at(ties := _chosen(times[times > 0], heavy[times > 0]))
    if not (events[times == 0] > 0).any():
        return found
    # A time of 0 is too short to have been recorded, so it gets half of the interval after it.
    # The first period holds the times of 0, so that interval ends with the second at the latest.
    zero = min([*found.starts[2:3], *ties[:1].tolist(), 1.0]) / 2
    return cut_at(np.r_[zero, ties], zero)


def _shared_times(totals: Totals, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the ascending hours at which the follow-up of `limit` patients ends, and the share of
    the events at each. Ranges are halved, so that none with fewer patients is looked into."""
    starts = np.zeros(1, np.int64)
    least = LEAST_TIED * totals(SiteSums.count_times, starts, 1 << BITS)[0, 0]
    for width in (1 << level for level in reversed(range(BITS))):
        halves = np.sort(np.r_[starts, starts + width])
        rows, patients = totals(SiteSums.count_times, halves, width)
        if not len(starts := halves[(patients >= limit) & (rows >= least)]):
            return np.empty(0), np.empty(0)
    *events, everywhere = totals(SiteSums.events_at, starts)
    return values_of(starts), np.array(events) / max(everywhere, 1)


def _chosen(times: np.ndarray, heavy: np.ndarray) -> np.ndarray:
    """Choose the ties among shared times, in horizons: the first, each `heavy` one with the one
    before it, and the last one by each of the usual cuts. Others lie within a period, where they
    change little."""
    for cut in CUTS[1:-1]:
        times = np.where(np.isclose(times, cut, SAME_TIME, 0), cut, times)
    by_cut = (np.searchsorted(times, CUTS, "right") - 1).clip(min=0)
    wanted = heavy | np.r_[heavy[1:], False][: len(heavy)] | np.isin(np.arange(len(times)), by_cut)
    ties = times[wanted]
    return ties[np.diff(ties, prepend=0) > SAME_TIME * ties]
