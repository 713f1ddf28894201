"""Impute a cohort's missing values many times, by chained equations and predictive mean matching.

Each incomplete variable is regressed in turn on all the others and on the outcome, with a random
intercept for each site, and with a ridge that is drawn as well. A missing value is then that of a
patient whose prediction is close, so it is always a possible one. The regressions are solved from
sums of products, which change only by the rows that were imputed.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import compress
from math import ceil

import numpy as np
from scipy.linalg import solve_triangular

from secondsite.metrics.censoring import COMPETING, EVENT, FollowUp, followed_within
from secondsite.metrics.small_samples import FEWEST_EVENTS
from secondsite.sites.records.levels import category, category_numbers
from secondsite.sites.records.stays import Stays

BURN_IN, SPACING = 10, 3  # rounds of the chain before the first copy, and between two copies
MOST_DONORS = 10  # the closest patients, of whom one gives the value; fewer in a small cohort
TIE_BREAK = 1e-6  # the noise that puts equal predictions in a random order
MOST_SPREADS = 5.0  # standard deviations from the mean, at which a value is cut off in a regression
# The prior variances of the sites' intercepts and of the slopes, and the weight of either prior.
SITE_VARIANCE, SLOPE_VARIANCE, PRIOR_WEIGHT = 0.05, 0.01, 4


def completed_copies(parts: Sequence[Stays], count: int, seed: int) -> Iterator[Stays]:
    """Yield `count` imputations of a cohort, whose sites are the `parts`.

    Several parts are joined by `Stays.pool`. Only a variable with no value at all stays missing.
    """
    cohort = parts[0] if len(parts) == 1 else Stays.pool(parts)
    site = np.repeat(np.arange(len(parts)), [len(part.time) for part in parts])
    chain = _Chain(cohort, site, np.random.default_rng(seed))
    for copy in range(count):
        for _ in range(SPACING if copy else BURN_IN):
            chain.advance()
        yield replace(cohort, values=chain.values.copy())


def validation_logits(
    logits: Callable[[Stays], np.ndarray], variables: Sequence[str], scored: Stays, count: int
) -> np.ndarray | None:
    """Return a model's (N, count, K) `logits` in imputations of its `variables`, if any are made.

    Only the `scored` patients are used. An imputation that learned from the model's own patients
    would carry their effects over, and so confirm the model wherever it is taken. A variable that
    is known in too few is left to the model's own imputer.
    """
    wanted, known = set(map(category, variables)), ~np.isnan(scored.values)
    rarer = np.minimum(*(known[scored.labels == label].sum(0) for label in (0, 1)))
    chosen = np.array([category(name) in wanted for name in scored.variables], bool)
    chosen &= rarer >= max(FEWEST_EVENTS, scored.limits.min_cell_count)
    if known[:, chosen].all():
        return None
    names = tuple(compress(scored.variables, chosen))
    part, each = replace(scored, values=scored.values[:, chosen], variables=names), []
    for copy in completed_copies([part], count, zlib.crc32(known.tobytes())):
        values = np.array(scored.values)
        values[:, chosen] = copy.values
        each.append(logits(replace(scored, values=values)))
    return np.stack(each, 1)


def _outcome_columns(cohort: Stays) -> np.ndarray:
    """Return the (N, C) label, and whether it is missing.

    Follow-up adds each event's indicator and Nelson–Aalen cumulative hazard, up to the horizon and
    in all (White and Royston, Stat Med 2009;28:1982).
    """
    columns = [np.nan_to_num(cohort.labels), np.isnan(cohort.labels)]
    if cohort.follow_up is not None and cohort.target.horizon:
        for horizon in (cohort.target.horizon, np.inf):
            rows = followed_within(cohort.follow_up, horizon)
            followed = FollowUp.of(cohort.follow_up[rows], horizon)
            at_risk = followed.at_risk(np.ones(rows.sum())).clip(min=1)
            for happened in (followed.status == EVENT, followed.status == COMPETING):
                pair = np.zeros((2, len(rows)))
                pair[:, rows] = (
                    happened,
                    followed.while_at_risk(followed.by_level(happened) / at_risk),
                )
                columns += list(pair)
    return np.column_stack(columns)


class _Chain:
    """A cohort's current imputation.

    Attributes:
        values: The (N, V) raw values.
        z: The same, standardised, and then the outcome's columns and a column of ones.
        sums: The products of the columns of `z`, with each site's sums of them in the rows below.
        incomplete: Each incomplete variable's columns, the rows that have it, and the others.
        site_ratios: For each column's regression, σ² over the variance of the sites' intercepts.
        ridges: Likewise, σ² over the variance of its slopes.
    """

    def __init__(self, cohort: Stays, site: np.ndarray, rng: np.random.Generator) -> None:
        self.site, self.rng, self.values = site, rng, np.array(cohort.values)
        self.incomplete: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        variable = category_numbers(cohort.variables)
        for number in np.unique(variable):
            columns = np.flatnonzero(variable == number)
            blank = np.isnan(self.values[:, columns]).any(1)
            known, missing = np.flatnonzero(~blank), np.flatnonzero(blank)
            if len(known) and len(missing):
                given = self.values[np.ix_(known, columns)]
                self.values[np.ix_(missing, columns)] = rng.choice(given, len(missing))
                commonest_first = columns[np.argsort(-given.sum(0, float), kind="stable")]
                self.incomplete.append((commonest_first, known, missing))
        if not self.incomplete:
            return
        raw = np.nan_to_num(np.column_stack([self.values, _outcome_columns(cohort)]).astype(float))
        self.means, self.spreads = raw.mean(0), np.where(np.ptp(raw, axis=0), raw.std(0), np.inf)
        self.z = np.column_stack([self._standard(raw, slice(None)), np.ones(len(raw))])
        self.varying = np.r_[np.isfinite(self.spreads), True]
        self.sums = self._sums(np.arange(len(raw)))
        self.site_ratios = np.full(len(self.means), 1 / SITE_VARIANCE)
        self.ridges = np.full(len(self.means), 1 / SLOPE_VARIANCE)

    def _standard(self, raw: np.ndarray, columns: np.ndarray | slice) -> np.ndarray:
        scaled = (raw - self.means[columns]) / self.spreads[columns]
        return scaled.clip(-MOST_SPREADS, MOST_SPREADS)

    def _sums(self, rows: np.ndarray) -> np.ndarray:
        z, site = self.z[rows], self.site[rows]
        starts = np.flatnonzero(np.diff(site, prepend=-1))
        by_site = np.zeros((self.site[-1] + 1, z.shape[1]))
        by_site[site[starts]] = np.add.reduceat(z, starts)
        return np.vstack([z.T @ z, by_site])

    def advance(self) -> None:
        """Impute each variable afresh.

        A category is imputed level by level: those who do not get one level are matched again,
        with the patients who have none of the levels so far.
        """
        for columns, known, missing in self.incomplete:
            others = self.varying.copy()
            others[columns] = False
            self.sums -= self._sums(missing)
            donors, takers = known, missing
            for column in columns:
                if not len(takers):
                    break
                if np.ptp(self.values[donors, column]):
                    sums = self.sums if donors is known else self._sums(donors)
                    chosen = self._matches(column, np.flatnonzero(others), sums, donors, takers)
                else:
                    chosen = self.rng.choice(donors, len(takers))
                self.values[np.ix_(takers, columns)] = self.values[np.ix_(chosen, columns)]
                donors, takers = (r[self.values[r, column] == 0] for r in (donors, takers))
            cells = np.ix_(missing, columns)
            self.z[cells] = self._standard(self.values[cells], columns)
            self.sums += self._sums(missing)

    def _matches(
        self,
        column: int,
        others: np.ndarray,
        sums: np.ndarray,
        donors: np.ndarray,
        takers: np.ndarray,
    ) -> np.ndarray:
        """Return a donor for each taker, by a posterior draw of a column's regression on `others`.

        The donors are a bootstrap sample, as in Rubin and Schenker's hot deck. They are predicted
        by the same draw as the takers, who would otherwise fall beside any cluster of predictions
        and share the few atypical donors at its edge.
        """
        rng, width, ratio = self.rng, self.z.shape[1], self.site_ratios[column]
        by_site, sizes = sums[width:], sums[width:, -1]
        products = sums[:width] - by_site.T @ (by_site / (sizes + ratio)[:, None])
        shrunk = others < self.values.shape[1]  # so that the tie to the outcome is not weakened
        ridge = np.where(shrunk, self.ridges[column], others < width - 1)
        root = np.linalg.cholesky(products[np.ix_(others, others)] + np.diag(ridge))
        fitted = solve_triangular(root, products[others, column], lower=True)
        squares = max(products[column, column] - fitted @ fitted, 1e-9)
        sigma, beta = np.sqrt(squares / rng.chisquare(len(donors) - 1)), np.zeros(width)
        beta[others] = solve_triangular(root.T, rng.normal(fitted, sigma))
        residuals = by_site[:, column] - by_site @ beta
        intercepts = rng.normal(residuals / (sizes + ratio), sigma / np.sqrt(sizes + ratio))
        self.site_ratios[column] = self._ratio(sigma, intercepts[sizes > 0.5], SITE_VARIANCE)
        self.ridges[column] = self._ratio(sigma, beta[others[shrunk]], SLOPE_VARIANCE)
        predicted, donors = self.z @ beta + intercepts[self.site], rng.choice(donors, len(donors))
        wanted, offered = (predicted[r] + TIE_BREAK * rng.random(len(r)) for r in (takers, donors))
        return donors[_close_to(wanted, offered, rng)]

    def _ratio(self, sigma: float, effects: np.ndarray, prior: float) -> float:
        """Draw σ² / τ², where τ² is the variance of these effects, which is about `prior`."""
        squares = PRIOR_WEIGHT * prior + effects @ effects
        return max(sigma**2 * self.rng.chisquare(PRIOR_WEIGHT + len(effects)) / squares, 1e-3)


def _close_to(wanted: np.ndarray, offered: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return, for each wanted value, the place of one of the closest offered ones."""
    order, few = np.argsort(offered), min(MOST_DONORS, ceil(len(offered) ** 0.5 / 2))
    ordered = offered[order]
    first = np.searchsorted((ordered[few:] + ordered[:-few]) / 2, wanted)
    return order[first + rng.integers(few, size=len(wanted))]
