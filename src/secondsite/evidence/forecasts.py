"""Forecasts against what followed: their error, their intervals' coverage, and their risks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secondsite.evidence.estimate import Estimate
from secondsite.evidence.measures import measure
from secondsite.evidence.outcome import Outcome
from secondsite.evidence.sample import Sample

RISK_MEASURES = ("observed_expected", "slope", "auroc")
ROUNDING = 1e-5  # relative; a value on a bound, such as a saturation of 100, is covered


@dataclass(frozen=True)
class Accuracy:
    """Of one variable, in its own units."""

    values: int
    rmse: float
    carried_rmse: float  # of the last value at the origin
    coverage: float
    width: float


@dataclass(frozen=True)
class Rollouts:
    """One kind of rollout at one horizon."""

    variables: dict[str, Accuracy]
    relative_mse: float | None  # as a share of the carried value's; the mean over variables
    coverage: float | None  # likewise
    risk: dict[str, Estimate]


@dataclass(frozen=True)
class Horizon:
    steps: int
    free_running: Rollouts
    teacher_forced: Rollouts


def evaluate_horizon(
    steps: int,
    names: Sequence[str],
    values: np.ndarray,
    labels: np.ndarray,
    risks: np.ndarray,
    patient: np.ndarray,
    resamples: int,
) -> Horizon:
    """`values` (8, N, V) are the truth, NaN where it is not scored; the carried value; and the
    mean, lower and upper end of each kind of rollout. `risks` (2, N) are of each kind too."""
    kinds = []
    for forecast, risk in zip((values[2:5], values[5:]), risks, strict=True):
        columns = np.concatenate([values[:2], forecast]).transpose(2, 0, 1)
        scored = {n: c[:, ~np.isnan(c[0])] for n, c in zip(names, columns, strict=True)}
        variables = {name: accuracy(*c) for name, c in scored.items() if c.shape[1]}
        shares = [(a.rmse / a.carried_rmse) ** 2 for a in variables.values() if a.carried_rmse]
        covered = [a.coverage for a in variables.values()]
        sample = Sample(Outcome(), labels[:, None], risk[:, None], patient).scorable()
        draws = measure(sample, resamples)
        judged = {key: draws[key].estimate() for key in RISK_MEASURES}
        kinds.append(Rollouts(variables, _mean(shares), _mean(covered), judged))
    return Horizon(steps, *kinds)


def accuracy(
    truth: np.ndarray, carried: np.ndarray, mean: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> Accuracy:
    slack = ROUNDING * np.maximum(np.abs(truth), upper - lower)
    return Accuracy(
        len(truth),
        float(np.sqrt(np.mean((mean - truth) ** 2))),
        float(np.sqrt(np.mean((carried - truth) ** 2))),
        float(np.mean((lower - slack <= truth) & (truth <= upper + slack))),
        float(np.mean(upper - lower)),
    )


def _mean(numbers: list[float]) -> float | None:
    return float(np.mean(numbers)) if numbers else None
