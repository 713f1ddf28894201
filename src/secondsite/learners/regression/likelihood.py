"""The logistic likelihood of a site's rows, and the quadratic term that stands in for it.

Terms add up over sites. A model carries a precision P, which is the prior's plus every site's H,
and a vector h, which is the sum of theirs. The coefficients are P⁻¹h (Laplace propagation).
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit, log_expit

DECIMALS = 2  # of a sum of weights that may rest on a few patients


@dataclass(frozen=True)
class Rows:
    """Some of a site's rows."""

    columns: np.ndarray  # (N, P)
    labels: np.ndarray  # (N,), or (N, 3) for follow-up: its hours, its ending, and its hours in H
    patient: np.ndarray  # (N,) a number for each of the site's patients, from 0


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
        p = expit(logits)
        loss -= log_expit((2 * rows.labels - 1) * logits).sum()
        score += (rows.labels - p) @ rows.columns
        weighted = rows.columns * np.sqrt(p * (1 - p))[:, None]
        precision += weighted.T @ weighted
        if clusters:
            add_by_patient(scores, rows.columns.T * (rows.labels - p), rows.patient)
    variability = scores.T @ scores if clusters else precision
    return loss, Term(precision, precision @ beta + score, variability)


def add_by_patient(sums: np.ndarray, each: np.ndarray, patient: np.ndarray) -> None:
    """Add the (P, N) values of rows to the sums of their patients."""
    if len(starts := np.flatnonzero(np.diff(patient, prepend=-1))):
        np.add.at(sums, patient[starts], np.add.reduceat(each, starts, axis=1).T)
