"""What a fit says beside its coefficients: their errors, a risk's, and a test of each predictor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import chdtrc, fdtrc

from secondsite.learners.regression.design import Design, Factor
from secondsite.learners.regression.expressions import parse
from secondsite.learners.regression.likelihood import Hazards, Term
from secondsite.learners.regression.penalty import Penalty, in_blocks, orthogonal_basis
from secondsite.metrics.rubin import pooled
from secondsite.sites.records.levels import variable_of

Hypothesis = Literal["overall", "non-linearity", "interaction"]


@dataclass(frozen=True)
class WaldTest:
    """A test that some of a predictor's coefficients, or all, are 0."""

    predictor: str
    of: Hypothesis
    chi_squared: float
    degrees: int
    p: float


@dataclass(frozen=True)
class Inference:
    """The errors of all the parameters, in the features' own units, and the tests.

    Multiple imputation also gives each one's degrees of freedom and its fraction of missing
    information. `approximate` says that the model's covariance lacks that between variables.
    """

    errors: tuple[float, ...] = ()
    tests: tuple[WaldTest, ...] = ()
    degrees: tuple[float, ...] = ()
    missing_information: tuple[float, ...] = ()
    approximate: bool = False


def to_own_units(design: Design, hazards: Hazards | None, scaled: np.ndarray) -> np.ndarray:
    """Return the parameters of centred and scaled columns, along the last axis, in own units."""
    found = scaled / (hazards.spread(design.scales, 1.0) if hazards else design.scales)
    for columns in [b.columns for b in hazards.blocks] if hazards else [slice(0, None)]:
        found[..., columns.start] -= found[..., columns] @ design.shifts
    return found


def estimates_of(
    design: Design, hazards: Hazards | None, fits: Sequence[Term], penalty: Penalty
) -> tuple[np.ndarray, np.ndarray, Inference]:
    """Return the scaled parameters, their covariance and the inference, from the total of a fit
    with its penalty. Several, of one imputation each, are pooled by Rubin's rules."""

    def own(covariance: np.ndarray) -> np.ndarray:
        return to_own_units(design, hazards, to_own_units(design, hazards, covariance).T)

    betas, covariance, inverse = [], np.zeros(()), np.zeros(())
    for fit in fits:
        one = np.linalg.inv(fit.precision)
        betas.append(one @ fit.information)
        is_plain = np.array_equal(fit.variability, fit.precision)
        covariance = covariance + (one if is_plain else one @ fit.variability @ one) / len(fits)
        inverse = inverse + one / len(fits)
    each = np.array(betas)
    tests = tuple(_tests(design, each, covariance, inverse, penalty))
    if len(fits) == 1:
        return each[0], covariance, Inference(_rounded(own(covariance).diagonal() ** 0.5), tests)
    found = pooled(to_own_units(design, hazards, each), own(covariance)[None])
    errors, degrees = found.covariance.diagonal() ** 0.5, found.degrees.clip(max=1e9)
    inference = Inference(
        _rounded(errors), tests, _rounded(degrees), _rounded(found.missing_information)
    )
    return each.mean(0), pooled(each, covariance[None]).covariance, inference


def _rounded(values: np.ndarray) -> tuple[float, ...]:
    """With all their digits, errors could undo the rounding of a sum that rests on few patients."""
    return tuple(float(f"{value:.7g}") for value in values.tolist())


def _hypotheses(design: Design) -> Iterator[tuple[str, Hypothesis, np.ndarray]]:
    """Yield the columns of each test. A predictor's include its interactions, as in rms's anova.

    In `age + I(age^2)`, all the columns that read only age, but its line, are not linear.
    """
    owned = ~design.is_flag & (design.owners >= 0)
    readers: dict[str, list[int]] = {}
    interactions: dict[str, list[int]] = {}
    for at, one in enumerate(design.inputs):
        if one.factors and one.value.op == "missing":
            continue
        for key in one.variables:
            readers.setdefault(key, []).append(at)
        if len(one.factors) > 1:
            interactions.setdefault(one.term, []).append(at)
    names = {
        variable_of(one.variable).casefold(): variable_of(one.variable) for one in design.features
    }
    for key, inputs in readers.items():
        if not (columns := np.isin(design.owners, inputs) & owned).any():
            continue
        name, bends = names.get(key, key), columns & design.is_bend
        yield name, "overall", columns
        each = {at: design.inputs[at] for at in inputs}
        has_line = any(one.scales and one.quartiles and not one.factors for one in each.values())
        for at, one in each.items():
            if len(one.factors) == 1 and len(one.variables) == 1 and has_line:
                bends |= design.owners == at
            elif len(one.factors) > 1 and not any(_bends(f, key) for f in one.factors):
                bends &= design.owners != at  # it is the other predictor's spline
        if bends.any():
            yield name, "non-linearity", bends
    for name, inputs in interactions.items():
        yield name, "interaction", np.isin(design.owners, inputs)


def _bends(factor: Factor, variable: str) -> bool:
    value = parse(factor.text)
    return value.op == "spline" and variable in map(str.casefold, value.names)


def _tests(
    design: Design, betas: np.ndarray, covariance: np.ndarray, inverse: np.ndarray, penalty: Penalty
) -> Iterator[WaldTest]:
    """Test each hypothesis with its own columns' penalty taken off, so shrinkage hides nothing.

    That is Wald's test if there is no penalty. Imputations are pooled as by Li, Raghunathan and
    Rubin (JASA 1991;86:1065).
    """
    if penalty.basis is not None:
        to = penalty.inverse_basis
        betas, covariance, inverse = betas @ to.T, to @ covariance @ to.T, to @ inverse @ to.T
    for name, hypothesis, marked in _hypotheses(design):
        at, count = np.flatnonzero(marked), len(betas)
        square, mean = np.ix_(at, at), betas[:, at].mean(0)
        variance = covariance[square] - inverse[square] * penalty.weights[at] @ inverse[square]
        values, vectors = np.linalg.eigh(variance)
        kept = values > 1e-10 * covariance[square].diagonal().max()
        if not (degrees := int(kept.sum())):
            continue
        whitened = vectors[:, kept] / np.sqrt(values[kept])
        statistic = ((mean @ whitened) ** 2).sum()
        p = chdtrc(degrees, statistic)
        if count > 1 and (spread := (betas[:, at] @ whitened).var(0, ddof=1).mean()) > 1e-12:
            increase, t = (1 + 1 / count) * spread, degrees * (count - 1)
            below = t * (1 + 1 / degrees) * (1 + 1 / increase) ** 2 / 2
            below = 4 + (t - 4) * (1 + (1 - 2 / t) / increase) ** 2 if t > 4 else below
            statistic /= 1 + increase
            p = fdtrc(degrees, below, statistic / degrees)
        statistic, p = _rounded(np.array([statistic, p]))
        yield WaldTest(name, hypothesis, statistic, degrees, p)


def within_variables(
    design: Design, hazards: Hazards | None, covariance: np.ndarray, precision: np.ndarray
) -> np.ndarray:
    """Return a covariance from which the sums do not follow, for a file that must lack them.

    It takes the variables' effects to be independent of each other and of the average patient's
    risk, once interactions are orthogonal to their main effects. A risk's interval is then rough.
    """
    size, group = len(design.owners), design.variable_of_column
    basis = orthogonal_basis(design, precision[:size, :size])
    means = (precision[0, :size] @ basis)[1:] / precision[0, 0]
    basis[0, 1:] -= means.round(2)
    basis = in_blocks(basis, hazards)
    if hazards:
        group = hazards.spread(group, -1)
        for at, block in enumerate(hazards.blocks):
            group[block.columns.start : block.steps.stop] += at * (size + len(design.inputs) + 1)
    inverse = np.linalg.inv(basis)
    return basis @ (inverse @ covariance @ inverse.T * (group[:, None] == group)) @ basis.T
