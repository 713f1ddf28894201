"""Follow-up that may end before the horizon, and the weights that make up for those who are lost.

A row whose outcome at the horizon is known weighs 1 / G, where G is the Kaplan–Meier estimate of
still being followed: just before its event, or at the horizon if it outlasts that. The weighted
share of events is then exactly Kaplan and Meier's risk or, with a competing event, Aalen and
Johansen's. At equal times, events come before losses, and those before entries.

Follow-up is held as (N, 2) times and endings. With delayed entry, a third column has the time after
which each row is at risk. G is then the share at risk of those who would still be free of any
event, so that the same weights make up for those whose event came before they could enter (Geskus,
Biometrics 2011;67:39).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from secondsite.parallel import kernel

CENSORED, EVENT, COMPETING = 0, 1, 2  # how follow-up ended
OUTLASTED = 3  # it was still going on at the horizon
ENTERS = 4  # in `FollowUp.history`, a row begins to be at risk
FEW_REMAIN = "too few were followed until the horizon"
FEW_BEGIN = "too few were followed from the start"
FEWEST_FOLLOWED = 0.05  # a horizon is past nearly all follow-up if G is lower there
EARLY, FEWEST_EARLY = 0.1, 0.02  # by this share of the horizon, this share of the rows must enter


@dataclass(frozen=True)
class FollowUp:
    """How long N rows were followed, and how that ended, as far as the horizon."""

    time: np.ndarray  # (N,) at most the horizon
    status: np.ndarray  # (N,) CENSORED, EVENT or COMPETING by the horizon, or else OUTLASTED
    horizon: float
    entry: np.ndarray  # (N,) before the row's time, or 0 for one that is at risk from the start

    @classmethod
    def of(cls, pairs: np.ndarray, horizon: float) -> Self:
        """Cut follow-up at the horizon, before which every row has entered. A loss at the horizon
        itself is no loss."""
        time, ending = pairs.T[:2]
        outlasted = (time > horizon) | ((time == horizon) & (ending == CENSORED))
        status = np.where(outlasted, OUTLASTED, ending).astype(np.int8)
        return cls(np.minimum(time, horizon), status, horizon, entries(pairs))

    def select(self, rows: np.ndarray) -> Self:
        return type(self)(self.time[rows], self.status[rows], self.horizon, self.entry[rows])

    @cached_property
    def is_delayed(self) -> bool:
        """Whether any row enters after the time 0."""
        return bool(self.entry.any())

    def backwards(self) -> Self:
        """Return the follow-up with time running back from the horizon, so that a delayed entry
        is a loss."""
        status = np.where(self.entry > 0, CENSORED, OUTLASTED).astype(np.int8)
        return type(self)(self.horizon - self.entry, status, self.horizon, self.horizon - self.time)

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

    @cached_property
    def entry_level(self) -> np.ndarray:
        """The (N,) rank of the first distinct time at which each row is at risk."""
        return np.searchsorted(np.unique(self.time), self.entry, "right") * (self.entry > 0)

    def by_level(self, values: np.ndarray) -> np.ndarray:
        """Add up (N,) values at each distinct time."""
        return np.bincount(self.level, values, int(self.level.max(initial=-1)) + 1)

    def from_level(self, values: np.ndarray) -> np.ndarray:
        """Add up (N,) values at each distinct time and after it."""
        return self.by_level(values)[::-1].cumsum()[::-1]

    def at_risk(self, values: np.ndarray) -> np.ndarray:
        """Add up the (N,) values of the rows that are at risk at each distinct time."""
        later = self.from_level(values)
        if not self.is_delayed:
            return later
        return later - np.bincount(self.entry_level, values, len(later) + 1)[:0:-1].cumsum()[::-1]

    def while_at_risk(self, by_level: np.ndarray) -> np.ndarray:
        """Return each row's (N,) sum of these values, over the times at which it is at risk."""
        before = np.r_[0.0, by_level.cumsum()]
        return before[self.level + 1] - (before[self.entry_level] if self.is_delayed else 0)

    def losses(self, rates: np.ndarray | float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Return, for each distinct time, the rows lost then and the summed `rates` of those that
        could have been."""
        ended = np.isin(self.status, (EVENT, COMPETING))
        exposed = self.at_risk(np.ones(len(ended)) * rates) - self.by_level(ended * rates)
        return self.by_level(self.status == CENSORED), exposed

    @cached_property
    def still_followed(self) -> np.ndarray:
        """The (N,) value of G just before each row's time. It is infinite once all who were at risk
        have had an event, since the later rows then stand for nobody."""
        lost, exposed = self.losses()
        if not self.is_delayed:
            return np.r_[1.0, np.cumprod(1 - lost / exposed.clip(min=1))][self.level]
        at_risk = self.at_risk(np.ones(len(self.time)))
        free = np.r_[1.0, np.cumprod(exposed / at_risk)[:-1]]
        with np.errstate(divide="ignore"):
            return (at_risk / (len(self.time) * free))[self.level]

    @cached_property
    def weights(self) -> np.ndarray:
        """The (N,) weights, which are 0 for the rows that were lost."""
        return (self.status != CENSORED) / self.still_followed

    def mean(self, values: np.ndarray) -> float:
        """Return the mean of (N,) values over those whose risk is observed. With delayed entry,
        the rows themselves are healthier than those, having lived long enough to enter."""
        weighted = self.is_delayed and self.weights.any()
        return float(np.average(values, weights=self.weights if weighted else None))

    @property
    def begins_in_time(self) -> bool:
        """Whether enough rows are at risk early on to stand in for any that enter later."""
        return not self.is_delayed or bool(
            (self.entry <= EARLY * self.horizon).mean() >= FEWEST_EARLY
            and np.isfinite(self.still_followed).all()
        )

    @property
    def reaches_horizon(self) -> bool:
        """Whether enough rows remain at the horizon to stand in for any that were lost."""
        if not (self.status == CENSORED).any():
            return True
        last = self.order[-1]
        return bool(
            self.time[last] == self.horizon and self.still_followed[last] >= FEWEST_FOLLOWED
        )

    @property
    def why_unobserved(self) -> str | None:
        """The reason why the risk by the horizon cannot be estimated, if there is one."""
        if not self.begins_in_time:
            return FEW_BEGIN
        return None if self.reaches_horizon else FEW_REMAIN

    @cached_property
    def history(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows in `order` with their status, and among them each delayed one as it ENTERS."""
        late = np.flatnonzero(self.entry)
        late = late[np.argsort(self.entry[late], kind="stable")]
        places = np.searchsorted(self.time[self.order], self.entry[late], "right")
        return (
            np.insert(self.order, places, late),
            np.insert(self.status[self.order], places, ENTERS),
        )

    def observed_by(self, times: np.ndarray) -> np.ndarray:
        """Return the observed risk by each of these times."""
        order = self.order
        risks = np.cumsum((self.weights * (self.status == EVENT))[order]) / len(order)
        return np.r_[0.0, risks][np.searchsorted(self.time[order], times, side="right")]

    def observed_in(self, rows: np.ndarray) -> float:
        """Return the observed risk by the horizon among the rows of an (N,) mask."""
        status = self.history[1][rows[self.history[0]]]
        once = np.ones((1, 1), np.uint8)
        events, total, _ = redistribute(np.zeros(len(status), np.uint32), status, once, NO_WEIGHTS)
        return float(events[0] / max(total[0], 1))


NO_WEIGHTS = np.empty((0, 0), np.float32)
NO_WEIGHT = 1e-6  # less than this is left by rounding alone


@kernel
def redistribute(
    patient: np.ndarray, status: np.ndarray, counts: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Estimate G afresh in each resample, by handing each lost row's weight on to the later rows.

    The rows are those of `FollowUp.history`. Unless it is empty, `weights` is filled with a line
    for each row that was not lost. The results are each resample's weighted events, its rows, and
    whether it has weight that no row was left to take, or none left for a row that enters.
    """
    lanes = counts.shape[1]
    total, at_risk, events = np.zeros(lanes), np.zeros(lanes), np.zeros(lanes)
    for row in range(len(patient)):
        drawn, enters = counts[patient[row]], status[row] == ENTERS
        for lane in range(lanes):
            total[lane] += (1.0 - enters) * drawn[lane]
            at_risk[lane] += (1.0 - 2.0 * enters) * drawn[lane]
    left, stranded, share, kept = total.copy(), np.zeros(lanes), np.zeros(lanes), 0
    for row in range(len(patient)):
        drawn = counts[patient[row]]
        if status[row] == ENTERS:
            for lane in range(lanes):
                stranded[lane] += drawn[lane] * (left[lane] < NO_WEIGHT)
                at_risk[lane] += drawn[lane]
            continue
        if status[row] == CENSORED:
            for lane in range(lanes):
                at_risk[lane] -= drawn[lane]
            continue
        is_event = status[row] == EVENT
        for lane in range(lanes):
            share[lane] = drawn[lane] * (left[lane] / max(at_risk[lane], 1.0))
            events[lane] += is_event * share[lane]
            left[lane] -= share[lane]
            at_risk[lane] -= drawn[lane]
        if len(weights):
            for lane in range(lanes):
                weights[kept, lane] = share[lane]
            kept += 1
    return events, total, (stranded > 0) | (left > NO_WEIGHT)


def entries(pairs: np.ndarray) -> np.ndarray:
    """Return the (N,) times after which the rows of some follow-up are at risk."""
    return pairs[:, 2] if pairs.shape[1] > 2 else np.zeros(len(pairs))


def joined_follow_up(parts: Sequence[np.ndarray]) -> np.ndarray:
    """Join the follow-up of several sites, of which only some may have delayed entry."""
    width = max(part.shape[1] for part in parts)
    return np.concatenate([np.pad(part, ((0, 0), (0, width - part.shape[1]))) for part in parts])


def in_unit(pairs: np.ndarray, unit: float) -> np.ndarray:
    """Convert follow-up in hours to a unit of this many hours."""
    return (pairs / [unit, 1, unit][: pairs.shape[1]]).round(9)


def followed_within(pairs: np.ndarray, horizon: float) -> np.ndarray:
    """Return the (N,) mask of the rows that have follow-up, and enter before the horizon."""
    return ~np.isnan(pairs).any(1) & (entries(pairs) < horizon)


def labels_by(pairs: np.ndarray, horizon: float) -> np.ndarray:
    """Return 1 where follow-up has the event by the horizon, NaN where there is none by then, and
    otherwise 0. A row that was lost has a 0 too, which only its weight of 0 makes harmless."""
    seen = (pairs[:, 0] <= horizon) & (pairs[:, 1] == EVENT)
    return np.where(followed_within(pairs, horizon), seen, np.nan)


def known_by(pairs: np.ndarray, horizon: float) -> np.ndarray:
    """Return 1 where follow-up shows the outcome at the horizon, 0 where it was lost before then,
    and NaN where there is none by then."""
    lost = (pairs[:, 0] < horizon) & (pairs[:, 1] == CENSORED)
    return np.where(followed_within(pairs, horizon), ~lost, np.nan)


def repeated_rows(labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return ascending row numbers, in which each labelled row occurs about as often as it weighs.

    A fit that takes no weights can then be used as it is. Rounding errors cancel within each label.
    """
    times = np.zeros(len(labels), np.int64)
    for rows in (labels == 0, labels == 1):
        times[rows] = np.diff(np.rint(np.cumsum(weights[rows])), prepend=0)
    return np.repeat(np.arange(len(labels)), times)
