"""The regression for follow-up: a discrete-time hazard for each cause, on patient-periods.

Time is counted in horizons, and cut into periods that grow longer. Within a period the hazard is
constant, so a patient counts for just the part of it in which they were followed. The likelihood is
then Poisson's, and a coefficient is the logarithm of a hazard ratio. It is concave, so sums over
the sites fit it exactly.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from secondsite.learners.regression.likelihood import Rows, Term, add_by_patient
from secondsite.metrics.censoring import COMPETING, EVENT

# A model's periods are these, with any in which few patients' follow-up ends joined to the next.
WITHIN_HORIZON = (0, 1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4, 1)
BEYOND_HORIZON = (1, 1.5, 2, 3, 4, 6, 8, 16, 32, np.inf)
CUTS = WITHIN_HORIZON + BEYOND_HORIZON[1:]
STEP_RIDGE = 2.0  # on the change in the log hazard from one period to the next
MOST_LOG_HAZARD = 30.0
LEAST_RISK = 1e-15  # so that its logit is finite


@dataclass(frozen=True)
class Block:
    """One cause's hazard over K successive periods, with coefficients of its own.

    Its parameters are those of the P columns, whose intercept is the first period's log hazard, and
    then the K − 1 changes in the log hazard from period to period.
    """

    cause: int
    cuts: np.ndarray  # (K + 1,) in horizons
    columns: slice  # of all the parameters
    steps: slice

    def exposure(self, time: np.ndarray | float) -> np.ndarray:
        """Return how much of each period lies before these times, as (..., K)."""
        return np.diff(np.minimum(np.asarray(time)[..., None], self.cuts))

    def baseline(self, parameters: np.ndarray) -> np.ndarray:
        """Return the (K,) log hazard of each period, less that of the first."""
        return np.r_[0.0, parameters[self.steps].cumsum()]

    def log_hazards(self, columns: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """Return the (N, K) log hazards of rows with these (N, P) columns."""
        each = (columns @ parameters[self.columns])[:, None] + self.baseline(parameters)
        return np.minimum(each, MOST_LOG_HAZARD)


@dataclass(frozen=True)
class Hazards:
    """The layout of the parameters for P columns.

    A value that changes over time says less about the far future than about the near one. So rows
    that are `timed` have other coefficients beyond the horizon, and a cohort's have the same.
    """

    horizon: float  # the hours that the periods are multiples of
    columns: int
    competing: bool
    timed: bool
    starts: tuple[float, ...] = CUTS[:-1]  # of the periods, in horizons
    unused_later: tuple[int, ...] = ()  # columns that too few patients have beyond the horizon

    def __post_init__(self) -> None:
        within = not self.timed or self.starts[-1:] < (1,) or 1 in self.starts
        unordered = self.starts[:1] != (0,) or (np.diff(self.starts) <= 0).any()
        if self.horizon <= 0 or unordered or not within:
            raise ValueError("its periods are not in order")

    @property
    def has_later(self) -> bool:
        """Whether it has other coefficients beyond the horizon."""
        return self.timed and 1 in self.starts

    @cached_property
    def blocks(self) -> list[Block]:
        """The first is that of the event, from the time 0."""
        spans = [(*self.starts, np.inf)]
        if self.timed:
            spans = [(*(start for start in self.starts if start < 1), 1)]
            spans += [(*self.starts[len(spans[0]) - 1 :], np.inf)] if self.has_later else []
        found, start = [], 0
        for cause in (EVENT, COMPETING) if self.competing else (EVENT,):
            for cuts in spans:
                middle, end = start + self.columns, start + self.columns + len(cuts) - 2
                found.append(Block(cause, np.array(cuts), slice(start, middle), slice(middle, end)))
                start = end
        return found

    def spread(self, of_columns: np.ndarray, of_steps: float) -> np.ndarray:
        """Return a value for every parameter, from those of the P columns and that of a step."""
        each = np.full(self.blocks[-1].steps.stop, of_steps)
        for block in self.blocks:
            each[block.columns] = of_columns
        return each

    def risks(self, columns: np.ndarray, parameters: np.ndarray, hours: float) -> np.ndarray:
        """Return the (N,) risk of the event by this time, before any competing event."""
        by_cause: dict[int, list[np.ndarray]] = {}
        for block in self.blocks:
            hazards = np.exp(block.log_hazards(columns, parameters))
            by_cause.setdefault(block.cause, []).append(
                hazards * block.exposure(hours / self.horizon)
            )
        event, *others = (np.hstack(each) for each in by_cause.values())
        either = sum(others, event)
        free_before = np.exp(-np.cumsum(np.pad(either[:, :-1], ((0, 0), (1, 0))), axis=1))
        return (free_before * -np.expm1(-either) * event / either.clip(min=1e-300)).sum(1)

    def term_at(
        self, chunks: Iterable[Rows], parameters: np.ndarray, clusters: int
    ) -> tuple[float, Term]:
        """Return the negative log likelihood, and its term, as `likelihood.term_at` does."""
        size = len(parameters)
        loss, score, precision = 0.0, np.zeros(size), np.zeros((size, size))
        scores = np.zeros((clusters, size))
        for rows, block in ((rows, block) for rows in chunks for block in self.blocks):
            x, steps, columns = rows.columns, block.steps, block.columns
            if block.cuts[0] and self.unused_later:
                x = x * ~np.isin(np.arange(self.columns), self.unused_later)
            log_hazards, seen = block.log_hazards(x, parameters), self._events(block, rows)
            hazards, times = np.exp(log_hazards), rows.labels[:, ::2].T / self.horizon
            expected, weights = hazards * block.exposure(times)
            loss += expected.sum() - log_hazards[seen].sum()
            # A step raises the hazard of its own period and of every later one.
            later, surplus = (a[:, ::-1].cumsum(1)[:, ::-1] for a in (weights, seen - expected))
            score[columns] += surplus[:, 0] @ x
            score[steps] += surplus[:, 1:].sum(0)
            weighted, totals = x * np.sqrt(later[:, :1]), later[:, 1:].sum(0)
            precision[columns, columns] += weighted.T @ weighted
            precision[columns, steps] += (mixed := x.T @ later[:, 1:])
            precision[steps, columns] += mixed.T
            precision[steps, steps] += np.minimum.outer(totals, totals)
            if clusters:
                each = np.hstack([x * surplus[:, :1], surplus[:, 1:]])
                add_by_patient(scores[:, columns.start : steps.stop], each.T, rows.patient)
        variability = scores.T @ scores if clusters else precision
        return loss, Term(precision, precision @ parameters + score, variability)

    def _events(self, block: Block, rows: Rows) -> np.ndarray:
        """Mark the (N, K) period of each event of the block's cause. A period includes its end."""
        time, ending, _ = rows.labels.T
        period = np.searchsorted(block.cuts, np.maximum(time / self.horizon, 1e-300)) - 1
        period[ending != block.cause] = -1
        return period[:, None] == np.arange(len(block.cuts) - 1)
