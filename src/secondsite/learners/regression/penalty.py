"""A regression's ridge penalty, and its choice by marginal likelihood.

The penalty is Σ λ_g γ² / 2, where γ are the coefficients of the scaled columns once each has been
made orthogonal to the simpler ones within it: a spline's bends to its line, and an interaction to
its main effects. A category's levels are shrunk towards each other, whichever is the reference.
Lines, bends and interactions each have their own λ. The choice needs only the summed matrix, so it
is the same with or without pooling.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np
from scipy.linalg import cholesky, lapack

from secondsite.learners.regression.design import INDICATOR_SCALE, Design
from secondsite.learners.regression.likelihood import STEP_RIDGE, Hazards, Term
from secondsite.learners.variables import two_digits
from secondsite.metrics.newton import bounded_step, newton

KINDS = ("lines", "bends", "interactions")
INTERCEPT_RIDGE = 0.01
LEAST_RIDGE = 1.0  # that is chosen, so that separated outcomes still give finite coefficients
# The mean of an exponential prior on λ, in multiples of the intercept's information. It matters
# only for terms that show no effect at all, whose intervals would otherwise shrink to nothing.
VAGUE = 100.0
LEAST_STEP_RIDGE = 1e-4  # a period with no event would have no finite hazard
LEAST_OTHER_RIDGE = 0.01  # nor would a category in which nobody has a competing event
LAST_STEP = 0.3  # in log λ; so short a step of Newton's method ends within a few per cent
SETTLED = 0.05  # a change in log λ that is not worth another pass


@dataclass(frozen=True)
class Penalty:
    """A weight for each parameter, and the basis U in which they apply: β = Uγ."""

    weights: np.ndarray
    basis: np.ndarray | None = None  # None for the identity

    @classmethod
    def fixed(cls, ridge: float, design: Design, hazards: Hazards | None) -> "Penalty":
        """Return one weight for every scaled column as it is."""
        each = np.r_[min(INTERCEPT_RIDGE, ridge), np.full(len(design.owners) - 1, ridge)]
        of_steps = STEP_RIDGE if ridge else LEAST_STEP_RIDGE
        if not hazards:
            return cls(each)
        weights = hazards.spread(each, of_steps)
        others = weights[hazards.blocks[0].steps.stop :]
        others.clip(LEAST_OTHER_RIDGE, out=others)
        return cls(weights)

    @cached_property
    def inverse_basis(self) -> np.ndarray:
        return np.eye(len(self.weights)) if self.basis is None else np.linalg.inv(self.basis)

    @cached_property
    def term(self) -> Term:
        if self.basis is None:
            return Term.prior(np.diag(self.weights))
        rooted = self.inverse_basis * np.sqrt(self.weights)[:, None]
        return Term.prior(rooted.T @ rooted)


def kinds_of(design: Design) -> np.ndarray:
    """Return each column's place among the `KINDS`, which is −1 for the intercept."""
    interacts = np.array([False, *(len(one.factors) > 1 for one in design.inputs)])
    return np.where(interacts[design.owners + 1], 2, design.is_bend - (design.owners < 0) * 1)


def orthogonal_basis(design: Design, gram: np.ndarray) -> np.ndarray:
    """Return the (P, P) matrix U for which the columns of XU are those of X, less their regression
    on the simpler columns within them. `gram` is XᵀWX. A residual is scaled like a line."""
    kinds, basis = kinds_of(design), np.eye(len(design.owners))
    terms = [
        frozenset(f.term.casefold() for f in one.factors) or frozenset([one.term.casefold()])
        for one in design.inputs
    ]
    # The gap between any two levels gets the prior of one standard deviation of a number.
    two_valued = np.array([False, *(one.is_level or one.is_binary for one in design.inputs)])
    two_valued = two_valued[design.owners + 1] | design.is_flag
    levels = np.array([False, *(one.is_level for one in design.inputs)])[design.owners + 1]
    levels &= ~design.is_flag
    basis[two_valued, two_valued] = INDICATOR_SCALE
    at, variable = np.flatnonzero(levels), design.variable_of_column
    shared = np.linalg.cholesky((np.eye(len(at)) + (variable[at, None] == variable[at])) / 2)
    basis[np.ix_(at, at)] = INDICATOR_SCALE * shared
    joint = np.array([False, *(len(one.variables) > 1 for one in design.inputs)])[design.owners + 1]
    for column in np.flatnonzero((kinds > 0) | joint).tolist():
        owner, bends = design.owners[column], design.is_bend
        within = (design.owners == owner) & (np.arange(len(kinds)) < column)
        if kinds[column] == 2 or joint[column]:
            whole = design.inputs[owner].variables
            each = zip(terms, design.inputs, strict=True)
            simpler = np.array([False, *(t < terms[owner] or i.variables < whole for t, i in each)])
            within = simpler[design.owners + 1] & (bends[column] | ~bends) & ~design.is_flag
            if bends[column]:
                alike = np.array([False, *(term == terms[owner] for term in terms)])
                within |= alike[design.owners + 1] & (~bends | (np.arange(len(kinds)) < column))
        others = np.flatnonzero(within | (kinds < 0))
        slopes = np.linalg.lstsq(gram[np.ix_(others, others)], gram[others, column], 1e-10)[0]
        variance = (gram[column, column] - slopes @ gram[others, column]) / gram[0, 0]
        # A rare cell of a table keeps its scale, as a rare category does.
        if not two_valued[column]:
            basis[column, column] = two_digits(max(variance, 1e-6) ** -0.5)
        basis[others, column] = (-slopes * basis[column, column]).round(3)
    return basis


def in_blocks(basis: np.ndarray, hazards: Hazards | None) -> np.ndarray:
    """Repeat a (P, P) change of the columns' basis for each hazard."""
    if not hazards:
        return basis
    whole = np.eye(hazards.blocks[-1].steps.stop)
    for block in hazards.blocks:
        whole[block.columns, block.columns] = basis
    return whole


def _inverse(precision: np.ndarray) -> tuple[np.ndarray, float]:
    """Return a positive definite matrix's inverse and log determinant, and overwrite it."""
    factor = cholesky(precision.T, overwrite_a=True, check_finite=False)
    log_determinant = 2 * np.log(factor.diagonal()).sum()
    upper = lapack.dpotri(factor, overwrite_c=True)[0]
    np.fill_diagonal(upper, upper.diagonal() / 2)
    return upper + upper.T, log_determinant


def chosen_penalty(
    data: Term, design: Design, hazards: Hazards | None, before: Penalty
) -> Penalty | None:
    """Return the penalty under which the sites' quadratic term is likeliest, or None if that is
    about the one `before`.

    At that maximum, λ_g = Σ_g (1 − λ_g (P⁻¹)_jj) / Σ_g γ_j². Newton's method finds it in log λ, in
    a few steps where that formula takes dozens.
    """
    kinds, size = kinds_of(design), len(design.owners)
    group = np.full(len(before.weights), -1)
    for at, columns in enumerate([b.columns for b in hazards.blocks] if hazards else [slice(None)]):
        group[columns] = np.where(kinds < 0, -1, kinds + at * len(KINDS))
    members = (group == np.unique(group[group >= 0])[:, None]).astype(float)
    if not len(members):
        return None
    basis, precision, information = None, data.precision, data.information
    if (kinds > 0).any() or len(design.indicators) or design.products:
        basis = in_blocks(orthogonal_basis(design, precision[:size, :size]), hazards)
        precision, information = basis.T @ precision @ basis, information @ basis
    counts, vague = members.sum(1), VAGUE * data.precision[0, 0]

    @cache
    def derivatives(*logs: float) -> tuple[float, np.ndarray]:
        """Return twice the negative log marginal likelihood, and Newton's step."""
        ridge = np.exp(logs)
        weights = np.where(group < 0, before.weights, ridge @ members)
        inverse, log_determinant = _inverse(precision + np.diag(weights))
        gamma = inverse @ information
        loss = (
            log_determinant
            - gamma @ information
            - counts @ np.array(logs)
            + 2 * ridge.sum() / vague
        )
        own = ridge * (members @ (inverse.diagonal() + gamma**2) + 2 / vague)
        pulls = members * gamma
        between = members @ inverse**2 @ members.T + 2 * pulls @ inverse @ pulls.T
        hessian = np.diag(own) - np.outer(ridge, ridge) * between
        return loss, bounded_step(own - counts, hessian, 2.0)

    start = np.log(members @ before.weights / counts)
    logs = newton(lambda logs: derivatives(*logs), start, LAST_STEP)[0]
    logs = (logs + derivatives(*logs)[1]).clip(np.log(LEAST_RIDGE))
    if np.abs(logs - start).max() < SETTLED and (basis is None) == (before.basis is None):
        return None
    ridge = np.array([two_digits(value) for value in np.exp(logs)])
    return replace(
        before, weights=np.where(group < 0, before.weights, ridge @ members), basis=basis
    )


def by_kind(penalty: Penalty, design: Design) -> dict[str, float]:
    """Return the weight of each kind of column in the logit, or in the hazard of the event."""
    each = dict(zip(kinds_of(design).tolist(), penalty.weights.tolist(), strict=False))
    return {kind: each[at] for at, kind in enumerate(KINDS) if at in each}
