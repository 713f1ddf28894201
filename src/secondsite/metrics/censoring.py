"""Follow-up that may end before the horizon, and the weights that make up for those who are lost.

A row whose outcome at the horizon is known weighs 1 / G, where G is the Kaplan–Meier estimate of
still being followed: just before its event, or at the horizon if it outlasts that. The weighted
share of events is then exactly Kaplan and Meier's risk or, with a competing event, Aalen and
Johansen's. At equal times, events come before losses.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from secondsite.parallel import kernel

CENSORED, EVENT, COMPETING = 0, 1, 2  # how follow-up ended
OUTLASTED = 3  # it was still going on at the horizon
FEW_REMAIN = "too few were followed until the horizon"
FEWEST_FOLLOWED = 0.05  # a horizon is past nearly all follow-up if G is lower there


@dataclass(frozen=True)
class FollowUp:
    """How long N rows were followed, and how that ended, as far as the horizon."""

    time: np.ndarray  # (N,) at most the horizon
    status: np.ndarray  # (N,) CENSORED, EVENT or COMPETING by the horizon, or else OUTLASTED
    horizon: float

    @classmethod
    def of(cls, pairs: np.ndarray, horizon: float) -> Self:
        """Cut (N, 2) times and endings at the horizon. A loss at the horizon itself is no loss."""
        time, ending = pairs.T
        outlasted = (time > horizon) | ((time == horizon) & (ending == CENSORED))
        status = np.where(outlasted, OUTLASTED, ending).astype(np.int8)
        return cls(np.minimum(time, horizon), status, horizon)

    def select(self, rows: np.ndarray) -> Self:
        return type(self)(self.time[rows], self.status[rows], self.horizon)

    @cached_property
    def order(self) -> np.ndarray:
        """The rows in order of time. Of equal times, events come first and the outlasting last."""
        return np.lexsort((np.array([1, 0, 0, 2])[self.status], self.time))

    @cached_property
    def level(self) -> np.ndarray:
        """The (N,) rank of each row's time among the distinct times."""
        ranks = np.empty(len(self.time), np.int64)
        ranks[self.order] = np.cumsum(np.diff(self.time[self.order], prepend=-np.inf) > 0) - 1
        return ranks

    def by_level(self, values: np.ndarray) -> np.ndarray:
        """Add up (N,) values at each distinct time."""
        return np.bincount(self.level, values, int(self.level.max(initial=-1)) + 1)

    def from_level(self, values: np.ndarray) -> np.ndarray:
        """Add up (N,) values at each distinct time and after it."""
        return self.by_level(values)[::-1].cumsum()[::-1]

    def losses(self, rates: np.ndarray | float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each distinct time, the rows lost then and the summed `rates` of those that
        could have been."""
        ended = np.isin(self.status, (EVENT, COMPETING))
        exposed = self.from_level(np.ones(len(ended)) * rates) - self.by_level(ended * rates)
        return self.by_level(self.status == CENSORED), exposed

    @cached_property
    def still_followed(self) -> np.ndarray:
        """The (N,) value of G just before each row's time."""
        lost, exposed = self.losses()
        return np.r_[1.0, np.cumprod(1 - lost / exposed.clip(min=1))][self.level]

    @cached_property
    def weights(self) -> np.ndarray:
        """The (N,) weights, which are 0 for the rows that were lost."""
        return (self.status != CENSORED) / self.still_followed

    @property
    def reaches_horizon(self) -> bool:
        """Whether enough rows remain at the horizon to stand in for any that were lost."""
        if not (self.status == CENSORED).any():
            return True
        last = self.order[-1]
        return bool(
            self.time[last] == self.horizon and self.still_followed[last] >= FEWEST_FOLLOWED
        )

    def observed_by(self, times: np.ndarray) -> np.ndarray:
        """Return the observed risk by each of these times."""
        order = self.order
        risks = np.cumsum((self.weights * (self.status == EVENT))[order]) / len(order)
        return np.r_[0.0, risks][np.searchsorted(self.time[order], times, side="right")]

    def observed_in(self, rows: np.ndarray) -> float:
        """Return the observed risk by the horizon among the rows of an (N,) mask."""
        status = self.status[self.order[rows[self.order]]]
        once = np.ones((1, 1), np.uint8)
        events, total, _ = redistribute(np.zeros(len(status), np.uint32), status, once, NO_WEIGHTS)
        return float(events[0] / max(total[0], 1))


NO_WEIGHTS = np.empty((0, 0), np.float32)


@kernel
def redistribute(
    patient: np.ndarray, status: np.ndarray, counts: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Estimate G afresh in each resample, by handing each lost row's weight on to the later rows.

    The rows are in `FollowUp.order`. Unless it is empty, `weights` is filled with a line for each
    row that was not lost. The results are each resample's weighted events, its rows, and whether it
    has weight that no row was left to take.
    """
    lanes = counts.shape[1]
    remaining, events, factor = np.zeros(lanes), np.zeros(lanes), np.ones(lanes)
    for who in patient:
        for lane in range(lanes):
            remaining[lane] += counts[who, lane]
    total, stranded, kept = remaining.copy(), np.zeros(lanes), 0
    for row in range(len(patient)):
        drawn = counts[patient[row]]
        if status[row] == CENSORED:
            for lane in range(lanes):
                left = remaining[lane] - drawn[lane]
                stranded[lane] += drawn[lane] * (left == 0)
                factor[lane] *= remaining[lane] / max(left, 1.0)
                remaining[lane] = left
            continue
        is_event = status[row] == EVENT
        for lane in range(lanes):
            events[lane] += is_event * drawn[lane] * factor[lane]
            remaining[lane] -= drawn[lane]
        if len(weights):
            for lane in range(lanes):
                weights[kept, lane] = drawn[lane] * factor[lane]
            kept += 1
    return events, total, stranded > 0


def labels_by(pairs: np.ndarray, horizon: float) -> np.ndarray:
    """Return 1 where (N, 2) follow-up has the event by the horizon, NaN where it is unknown, and
    otherwise 0. A row that was lost has a 0 too, which only its weight of 0 makes harmless."""
    seen = (pairs[:, 0] <= horizon) & (pairs[:, 1] == EVENT)
    return np.where(np.isnan(pairs).any(1), np.nan, seen)


def known_by(pairs: np.ndarray, horizon: float) -> np.ndarray:
    """Return 1 where (N, 2) follow-up shows the outcome at the horizon, 0 where it was lost before
    then, and NaN where there is none."""
    lost = (pairs[:, 0] < horizon) & (pairs[:, 1] == CENSORED)
    return np.where(np.isnan(pairs).any(1), np.nan, ~lost)


def repeated_rows(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return ascending row numbers, in which each labelled row occurs about as often as it weighs.

    A fit that takes no weights can then be used as it is. Rounding errors cancel within each label.
    """
    times = np.zeros(len(labels), np.int64)
    for rows in (labels == 0, labels == 1):
        times[rows] = np.diff(np.rint(np.cumsum(weights[rows])), prepend=0)
    return np.repeat(np.arange(len(labels)), times)
