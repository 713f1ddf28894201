"""Fit a regression site by site, so that it equals the fit to the pooled rows.

This is Laplace propagation. The model carries a precision P, which is the prior's plus every site's
H, and a vector h, which is the sum of theirs. The coefficients are P⁻¹h.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from secondsite.evidence.special import expit, log_expit

TOLERANCE = 1e-7  # Newton's method ends when no coefficient would move further
MOST_PASSES = 200


@dataclass(frozen=True)
class Rows:
    """Some of a site's rows."""

    columns: np.ndarray  # (N, P)
    labels: np.ndarray  # (N,), or (N, 2) for follow-up
    patient: np.ndarray  # (N,) a number for each of the site's patients, from 0


@dataclass(frozen=True)
class SiteRows:
    """A site's rows, which may have to be made afresh for each pass over them."""

    chunks: Callable[[], Iterable[Rows]]
    patients: int
    clustered: bool  # whether any patient has several rows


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
    def prior(cls, ridge: np.ndarray) -> Self:
        return cls(np.diag(ridge), np.zeros(len(ridge)), np.diag(ridge))

    def plus(self, other: Self, sign: int = 1) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return type(self)(*(own + sign * theirs for own, theirs in pairs))

    def mean(self) -> np.ndarray:
        return np.linalg.solve(self.precision, self.information)

    def covariance(self) -> np.ndarray:
        """Return the sandwich estimate, which is P⁻¹ where each patient has one row."""
        inverse = np.linalg.inv(self.precision)
        return inverse @ self.variability @ inverse


def term_at(site: SiteRows, beta: np.ndarray) -> tuple[float, Term]:
    """Return a site's summed log loss at β, and the term that stands in for it there."""
    loss, score, precision = 0.0, np.zeros(len(beta)), np.zeros((len(beta),) * 2)
    scores = np.zeros((site.patients if site.clustered else 0, len(beta)))
    for rows in site.chunks():
        logits = rows.columns @ beta
        p = expit(logits)
        loss -= log_expit((2 * rows.labels - 1) * logits).sum()
        score += (rows.labels - p) @ rows.columns
        weighted = rows.columns * np.sqrt(p * (1 - p))[:, None]
        precision += weighted.T @ weighted
        if site.clustered:
            add_scores(scores, rows.columns.T * (rows.labels - p), rows.patient)
    variability = scores.T @ scores if site.clustered else precision
    return loss, Term(precision, precision @ beta + score, variability)


def add_scores(scores: np.ndarray, each: np.ndarray, patient: np.ndarray) -> None:
    """Add the (P, N) scores of rows to those of their patients."""
    if len(starts := np.flatnonzero(np.diff(patient, prepend=-1))):
        np.add.at(scores, patient[starts], np.add.reduceat(each, starts, axis=1).T)


def visit(
    total: Term,
    site: SiteRows,
    left_at: np.ndarray | None,
    term_at: Callable[[SiteRows, np.ndarray], tuple[float, Term]] = term_at,
) -> tuple[Term, np.ndarray]:
    """Put a site's term into the total. Return the new total, and the β at which the term is made.

    A site that has been here before makes its earlier term again, from the β that it `left_at`,
    and takes that out first. Then β minimises the site's loss plus the rest of the total, by
    Newton's method with step halving. `term_at` gives the likelihood.
    """
    beta = total.mean()
    rest = total if left_at is None else total.plus(term_at(site, left_at)[1], -1)
    best, kept, lowest, step = beta, total, np.inf, np.zeros(len(beta))
    for _ in range(MOST_PASSES):
        loss, term = term_at(site, beta)
        loss += beta @ (rest.precision @ beta / 2 - rest.information)
        if loss <= lowest + 1e-12 * abs(lowest):
            best, kept, lowest = beta, rest.plus(term), loss
            step = kept.mean() - best
        else:
            step = step / 2
        if np.abs(step).max() < TOLERANCE:
            break
        beta = best + step
    return kept, best
