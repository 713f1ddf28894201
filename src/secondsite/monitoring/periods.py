"""Observed against expected outcomes, by period and by subgroup, with no count that is too small.

Periods are joined until each has enough patients with the outcome and without it, and small
subgroups are pooled. So no cell needs hiding, and none follows from the others by subtraction.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from scipy.special import xlogy

from secondsite.metrics.bootstrap import Z
from secondsite.metrics.calibration import CLIP, clipped
from secondsite.metrics.censoring import CENSORED
from secondsite.metrics.estimate import Estimate
from secondsite.monitoring.history import BY, History
from secondsite.sites.predictions.table import grouping

MOST_PERIODS, MOST_BY_SUBGROUP = 24, 8
MOST_GROUPS = 8  # of one column; the smaller ones are pooled
EVENTS_WANTED = 25  # in a period, where that leaves a few, since with fewer its band is very wide
POOLED = "the others together"
_CALENDAR = "1d", "1w", "1mo", "1q", "6mo", "1y"


@dataclass(frozen=True)
class Observed:
    """How one outcome's risks did in some patients, from the first of their days to the last."""

    first: int
    last: int
    patients: int
    observed: Estimate  # the share with the outcome
    original: float  # the mean risk before updating, and after it
    updated: float

    def ratio(self, expected: float) -> Estimate:
        """Return observed/expected, for one of the two mean risks."""
        one = self.observed
        value, lower, upper = (
            end and end / max(expected, CLIP) for end in (one.value, one.lower, one.upper)
        )
        return Estimate(value, lower, upper)


@dataclass(frozen=True)
class OverTime:
    """The results in some patients: over the whole time, and period by period."""

    whole: Observed
    periods: list[Observed]


@dataclass(frozen=True)
class Performance:
    """One outcome's results in all the patients, and by column and name in each subgroup."""

    everyone: OverTime
    original_loss: float  # the mean log loss
    updated_loss: float
    subgroups: dict[str, dict[str, OverTime]]


def performance(history: History, updated: np.ndarray) -> dict[str, Performance]:
    """Judge the risks that each patient had at the time. An outcome with too few is left out."""
    found = {}
    for columns in history.tracks:
        rows = np.flatnonzero(~np.isnan(history.labels[:, columns[0]]))
        cells = _Cells(history, updated, columns)
        if not cells.has_enough(rows):
            continue
        rows = rows[np.argsort(history.day[rows], kind="stable")]
        events = min(history.patients_in(rows[y == 1]) for y in history.labels[rows][:, columns].T)
        wanted = int(np.clip(events // EVENTS_WANTED, 4, MOST_PERIODS))
        periods = cells.joined(_calendar(history, rows, wanted), [None])
        by = {column.name: cells.subgroups(column, rows, periods) for column in history.columns(BY)}
        for k in columns:
            before, after = (cells.log_loss(rows, k, risks) for risks in (history.risks, updated))
            groups = {
                column: {name: cells.over_time(shared, k, mask) for name, mask in masks.items()}
                for column, (masks, shared) in by.items()
            }
            name = history.about.outcome.names[k]
            found[name] = Performance(cells.over_time(periods, k), before, after, groups)
    return found


def _calendar(history: History, rows: np.ndarray, most: int) -> list[np.ndarray]:
    """Cut rows that are in order of date into at most so many days, weeks, months or the like."""
    days = pl.Series(history.day[rows]).cast(pl.Int32).cast(pl.Date)
    for every in _CALENDAR:
        starts = np.flatnonzero(np.diff(days.dt.truncate(every).to_physical().to_numpy())) + 1
        if len(starts) < most:
            break
    step = len(starts) // most + 1
    return np.split(rows, starts[step - 1 :: step])


@dataclass(frozen=True)
class _Cells:
    """Measures sets of a history's rows, for outcomes that share their periods."""

    history: History
    updated: np.ndarray
    columns: list[int]

    def has_enough(self, rows: np.ndarray) -> bool:
        """Tell whether enough patients have each outcome, and enough are known never to have it."""
        history, limit = self.history, self.history.about.limits.min_cell_count
        if history.follow_up is not None:
            rows = rows[history.follow_up.status[rows] != CENSORED]
        patients = history.patients_in(rows)
        for k in self.columns:
            events = history.labels[rows, k] == 1
            with_event, without = (history.patients_in(rows[part]) for part in (events, ~events))
            if min(with_event, without) < limit or 0 < patients - with_event < limit:
                return False
        return True

    def joined(
        self, periods: Sequence[np.ndarray], groups: Sequence[np.ndarray | None]
    ) -> list[np.ndarray]:
        """Join periods with those after them until each of the groups, as masks, has enough."""
        found, waiting = list[np.ndarray](), periods[0][:0]
        for rows in periods:
            waiting = np.r_[waiting, rows]
            if all(self.has_enough(waiting if g is None else waiting[g[waiting]]) for g in groups):
                found, waiting = [*found, waiting], waiting[:0]
        return [*found[:-1], np.concatenate([*found[-1:], waiting])]

    def subgroups(
        self, column: pl.Series, rows: np.ndarray, periods: Sequence[np.ndarray]
    ) -> tuple[dict[str, np.ndarray], list[np.ndarray]]:
        """Return each subgroup's mask and the periods that they share, if two have enough."""
        groups = grouping(column, self.history.patient)
        each = {name: groups.of_row == at for at, name in enumerate(groups.names)}
        by_size = sorted(each, key=lambda name: -each[name][rows].sum())
        shown = [name for name in by_size if self.has_enough(rows[each[name][rows]])][:MOST_GROUPS]
        while shown:
            rest = ~np.any([each[name] for name in shown], axis=0)
            if not rest[rows].any() or self.has_enough(rows[rest[rows]]):
                break
            shown.pop()
        masks = {name: mask for name, mask in each.items() if name in shown}
        if shown and rest[rows].any():
            masks[POOLED] = rest
        if len(masks) < 2:
            return {}, []
        step = -(-len(periods) // MOST_BY_SUBGROUP)
        longer = [np.concatenate(periods[at : at + step]) for at in range(0, len(periods), step)]
        shared = self.joined(longer, list(masks.values()))
        return masks, shared

    def over_time(
        self, periods: Sequence[np.ndarray], k: int, group: np.ndarray | None = None
    ) -> OverTime:
        whole = self.observed(np.concatenate(periods), k, group)
        return OverTime(whole, [self.observed(rows, k, group) for rows in periods])

    def _weights(self, rows: np.ndarray) -> np.ndarray:
        follow_up = self.history.follow_up
        return np.ones(len(rows)) if follow_up is None else follow_up.select(rows).weights

    def observed(self, period: np.ndarray, k: int, group: np.ndarray | None) -> Observed:
        """The interval is for the logit of the share, and takes the patients' risks as given."""
        rows = period if group is None else period[group[period]]
        history, weights = self.history, self._weights(rows)
        events, original, updated = (
            weights * history.labels[rows, k],
            history.risks[rows, k],
            self.updated[rows, k],
        )
        delayed = history.follow_up is not None and history.follow_up.is_delayed
        means = [
            float(np.average(x, weights=weights if delayed else None)) for x in (original, updated)
        ]
        share = float(clipped(events.mean()))
        patient = np.unique(history.patient[rows], return_inverse=True)[1]
        residuals = np.bincount(patient, events - weights * updated * share / max(means[1], CLIP))
        reach = np.exp(Z * np.linalg.norm(residuals) / len(rows) / (share * (1 - share)))
        lower, upper = (
            float(odds / (1 + odds)) for odds in share / (1 - share) * reach ** np.array([-1, 1])
        )
        days = history.day[period]
        return Observed(
            int(days.min()), int(days.max()), len(residuals), Estimate(share, lower, upper), *means
        )

    def log_loss(self, rows: np.ndarray, k: int, risks: np.ndarray) -> float:
        y, p = self.history.labels[rows, k], clipped(risks[rows, k])
        return float(-np.average(xlogy(y, p) + xlogy(1 - y, 1 - p), weights=self._weights(rows)))
