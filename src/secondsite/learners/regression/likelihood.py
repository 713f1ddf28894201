"""The likelihood of a site's rows, and the quadratic term that stands in for it.

It is logistic or, with follow-up, that of discrete-time hazards. Terms add up over sites. A model
carries a precision P, which is the prior's plus every site's H, and a vector h, which is the sum of
theirs. The coefficients are P⁻¹h (Laplace propagation).
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import expit, log_expit

from secondsite.metrics.censoring import CENSORED, COMPETING, EVENT
from secondsite.tables.durations import SAME_TIME

DECIMALS = 2  # of a sum of weights that may rest on a few patients


@dataclass(frozen=True)
class Rows:
    """Some of a site's rows."""

    columns: np.ndarray  # (N, P)
    labels: np.ndarray  # (N,), or (N, 3) for follow-up: its hours, its ending, and its hours in H
    patient: np.ndarray  # (N,) a number for each of the site's patients, from 0
    entry: np.ndarray | None = None  # (N, 2) the hours of any delayed entry, and those in H
    weights: np.ndarray | None = None  # (N,) of a sample of rows that have no follow-up

    def only(self, columns: list[int]) -> np.ndarray:
        """Return these columns, which are in ascending order."""
        return self.columns if len(columns) == self.columns.shape[1] else self.columns[:, columns]


@dataclass(frozen=True)
class Term:
    """A quadratic stand-in for a log likelihood, or a sum of them.

    Attributes:
        precision: H = XᵀWX.
        information: h = Hβ + Xᵀ(y − p).
        variability: The variance of the score. It is H where each patient has one row, and
            otherwise the sum of the outer products of the patients' scores.
    """

    precision: np.ndarray
    information: np.ndarray
    variability: np.ndarray

    @classmethod
    def prior(cls, precision: np.ndarray) -> Self:
        return cls(precision, np.zeros(len(precision)), precision)

    def plus(self, other: Self, sign: int = 1) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*(ours + sign * theirs for ours, theirs in pairs))

    def mean(self) -> np.ndarray:
        return np.linalg.solve(self.precision, self.information)

    def covariance(self) -> np.ndarray:
        """Return the sandwich estimate, which is P⁻¹ where each patient has one row."""
        inverse = np.linalg.inv(self.precision)
        return inverse @ self.variability @ inverse

    def rounded(self, among: np.ndarray, beta: np.ndarray) -> Self:
        """Round the entries for each two of the marked columns, and keep the score at β.

        If one patient alone has two indicators, their entry is that patient's p(1 − p). With all
        its digits, it would tell the one row that has exactly that risk.
        """
        precision, variability = (
            np.where(np.outer(among, among), matrix.round(DECIMALS), matrix)
            for matrix in (self.precision, self.variability)
        )
        information = self.information + (precision - self.precision) @ beta
        return type(self)(precision, information, variability)

    def flat(self, *, with_variability: bool) -> np.ndarray:
        """Return its distinct numbers, as a site sends them."""
        upper = np.tri(len(self.information), dtype=bool).T
        matrices = (self.precision, self.variability) if with_variability else (self.precision,)
        return np.concatenate([self.information, *(matrix[upper] for matrix in matrices)])

    @classmethod
    def from_flat(cls, numbers: np.ndarray, size: int) -> Self:
        halves = numbers[size:].reshape(-1, size * (size + 1) // 2)
        return cls(symmetric(halves[0], size), numbers[:size], symmetric(halves[-1], size))


def symmetric(upper: np.ndarray, size: int) -> np.ndarray:
    """Return the symmetric matrix that has this upper triangle, row by row."""
    matrix, mask = np.empty((size, size)), np.tri(size, dtype=bool).T
    matrix[mask] = matrix.T[mask] = upper
    return matrix


def term_at(chunks: Iterable[Rows], beta: np.ndarray, clusters: int) -> tuple[float, Term]:
    """Return the summed log loss at β, and the term that stands in for it there.

    `clusters` is the number of patients if the variability is to be clustered by them, or else 0.
    """
    loss, score, precision = 0.0, np.zeros(len(beta)), np.zeros((len(beta),) * 2)
    scores = np.zeros((clusters, len(beta)))
    for rows in chunks:
        logits = rows.columns @ beta
        p, weights = expit(logits), 1 if rows.weights is None else rows.weights
        loss -= (weights * log_expit((2 * rows.labels - 1) * logits)).sum()
        score += (surplus := weights * (rows.labels - p)) @ rows.columns
        weighted = rows.columns * np.sqrt(weights * p * (1 - p))[:, None]
        precision += weighted.T @ weighted
        if clusters:
            add_by_patient(scores, rows.columns.T * surplus, rows.patient)
    variability = scores.T @ scores if clusters else precision
    return loss, Term(precision, precision @ beta + score, variability)


def add_by_patient(sums: np.ndarray, each: np.ndarray, patient: np.ndarray) -> None:
    """Add the (P, N) values of rows to the sums of their patients."""
    if len(starts := np.flatnonzero(np.diff(patient, prepend=-1))):
        np.add.at(sums, patient[starts], np.add.reduceat(each, starts, axis=1).T)


# A model's periods end at these and at its ties. Any in which few patients' follow-up ends is
# joined to the next.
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

    def period_of(self, time: np.ndarray) -> np.ndarray:
        """Mark the (N, K) period of each time, if it has one here. A period includes its end."""
        period = np.searchsorted(self.cuts, np.maximum(time, 1e-300)) - 1
        return period[:, None] == np.arange(len(self.cuts) - 1)

    def baseline(self, parameters: np.ndarray) -> np.ndarray:
        """Return the (K,) log hazard of each period, less that of the first."""
        return np.r_[0.0, parameters[self.steps].cumsum()]

    def log_hazards(self, columns: np.ndarray, parameters: np.ndarray) -> np.ndarray:
        """Return the (N, K) log hazards of rows with these (N, P) columns."""
        each = (columns @ parameters[self.columns])[:, None] + self.baseline(parameters)
        return np.minimum(each, MOST_LOG_HAZARD)


@dataclass(frozen=True)
class Hazards:
    """A hazard for each cause, on patient-periods, and the layout of its parameters for P columns.

    Time is counted in horizons, and cut into periods that grow longer. Within a period the hazard
    is constant, so a patient counts for just the part of it in which they were followed. The
    likelihood is then Poisson's, and a coefficient is the logarithm of a hazard ratio. It is
    concave, so sums over the sites fit it exactly.

    Times that are recorded in whole months, say, have `ties`. An event at a tie is known only to
    have come since the tie or the cut before it, and has the likelihood of that whole interval
    (Prentice and Gloeckler, Biometrics 1978;34:57). So the risk by a tie includes its events.

    A value that changes over time says less about the far future than about the near one. So rows
    that are `timed` have other coefficients beyond the horizon, and a cohort's have the same.
    """

    horizon: float  # the hours that the periods are multiples of
    columns: int
    competing: bool
    timed: bool
    starts: tuple[float, ...] = CUTS[:-1]  # of the periods, in horizons
    unused_later: tuple[int, ...] = ()  # columns that too few patients have beyond the horizon
    ties: tuple[float, ...] = ()  # the times at which many patients' follow-up ends, in horizons
    zero: float = 0.0  # the tie that a time of 0 stands for, if many events have that time
    # Whether a calibration scales the hazard at other horizons. In older files it moves the logit.
    scaled: bool = False

    def __post_init__(self) -> None:
        within = not self.timed or self.starts[-1:] < (1,) or 1 in self.starts
        unordered = self.starts[:1] != (0,) or bool((np.diff(self.starts) <= 0).any())
        unordered |= not (np.diff([0, *self.ties, np.inf]) > 0).all()
        if self.zero not in (0, *self.ties) or self.horizon <= 0 or unordered or not within:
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
        """Return the negative log likelihood, and its term, as the function `term_at` does."""
        size = len(parameters)
        loss, score, precision = 0.0, np.zeros(size), np.zeros((size, size))
        scores = np.zeros((clusters, size))
        for rows, ends, block in self._each(chunks, parameters):
            x, steps, columns = self._columns(block, rows.columns), block.steps, block.columns
            log_hazards, last = block.log_hazards(x, parameters), block.period_of(ends.times[0])
            hazards, seen = np.exp(log_hazards), last & (rows.labels[:, 1:2] == block.cause)
            exposure = block.exposure(ends.times)
            if rows.entry is not None:
                exposure -= block.exposure(np.minimum(rows.entry.T / self.horizon, ends.times))
            expected, weights = hazards * exposure
            loss += ends.allow_for_ties(hazards, last, expected, weights)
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

    def on_ties(self, times: np.ndarray) -> np.ndarray:
        """Put the times, in horizons, that only rounding parts from a tie exactly on it."""
        if not self.ties:
            return times
        times, ties = np.where(times == 0, self.zero, times), np.array(self.ties)
        tie = ties[np.searchsorted(ties * (1 + SAME_TIME), times).clip(max=len(ties) - 1)]
        return np.where(np.abs(times - tie) <= SAME_TIME * tie, tie, times)

    def _columns(self, block: Block, columns: np.ndarray) -> np.ndarray:
        if block.cuts[0] and self.unused_later:
            return columns * ~np.isin(np.arange(self.columns), self.unused_later)
        return columns

    def _each(
        self, chunks: Iterable[Rows], parameters: np.ndarray
    ) -> Iterator[tuple[Rows, "_Ends", Block]]:
        """Yield each chunk once for each block, with how its rows' follow-up ends."""
        bounds = np.union1d(self.starts, self.ties)
        for rows in chunks:
            times = self.on_ties(rows.labels[:, ::2].T / self.horizon)
            tied = np.flatnonzero(np.isin(times[0], self.ties) & (rows.labels[:, 1] != CENSORED))
            if not self.competing:
                tied = tied[rows.labels[tied, 1] == EVENT]
            time, rate = times[0, tied], np.zeros(len(tied))
            since = bounds[np.searchsorted(bounds, time) - 1]
            if rows.entry is not None:
                since = np.clip(rows.entry[tied, 0] / self.horizon, since, time)
            for block in self.blocks:
                logs = block.log_hazards(self._columns(block, rows.columns[tied]), parameters)
                rate += (np.exp(logs) * block.period_of(time)).sum(1)
            ends = _Ends(times, tied, time - since, rate)
            yield from ((rows, ends, block) for block in self.blocks)


@dataclass(frozen=True)
class _Ends:
    """When some rows' follow-up ends, and the T of them that have an event at a tie."""

    times: np.ndarray  # (2, N) in horizons: the real ones, and those in H
    tied: np.ndarray  # (T,) the rows
    width: np.ndarray  # (T,) of the interval in which each one's event came
    rate: np.ndarray  # (T,) the hazard of any event in that interval

    def allow_for_ties(
        self, hazards: np.ndarray, last: np.ndarray, expected: np.ndarray, weights: np.ndarray
    ) -> float:
        """Turn one block's (N, K) `expected` events and `weights` in H, which count each tied row
        to the end of its interval, into those of the interval's likelihood. Return the change in
        the loss that they do not make. `last` marks the period in which each row ends.

        With x = rate × width, the event comes on average after the share 1/x − 1/(eˣ − 1) of the
        interval. Not knowing when takes the variance of that time out of H. The entries of H
        between two causes are left at 0, which changes no estimate.
        """
        tied, x = self.tied, (self.rate * self.width).clip(min=1e-6)
        own, any_event = hazards[tied] * last[tied] * self.width[:, None], -np.expm1(-x)
        lived = 1 / x - np.exp(-x) / any_event
        unknown = 1 - (x / any_event) ** 2 * np.exp(-x)
        share, spared = own / x[:, None], own * (1 - lived)[:, None]
        expected[tied] -= spared
        # A row whose time is hidden in H must not be set apart there.
        shown = (self.times[0, tied] == self.times[1, tied])[:, None]
        weights[tied] = (weights[tied] - shown * (spared + unknown[:, None] * share**2)).clip(0)
        return -share.sum(1) @ (x * lived + np.log(any_event / x))
