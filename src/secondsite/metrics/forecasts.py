"""Compare forecasts with what happened: their errors, their intervals and their risks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import measure
from secondsite.metrics.outcome import Outcome
from secondsite.metrics.publishing import measures_of
from secondsite.metrics.sample import Sample
from secondsite.metrics.subgroups import patients_with_event

RISK_MEASURES = ("observed_expected", "slope", "auroc")
ROUNDING = 1e-5  # relative; a value on a bound, such as a saturation of 100, is covered


@dataclass(frozen=True)
class ForecastAccuracy:
    """The accuracy of one variable's forecasts, in its own units.

    `values` counts the scored values, and `coverage` and `width` describe the forecast intervals.
    """

    values: int
    rmse: float
    carried_rmse: float  # of carrying forward the last value at the origin
    coverage: float
    width: float


@dataclass(frozen=True)
class Rollouts:
    """The accuracy of one kind of rollout at one horizon."""

    variables: dict[str, ForecastAccuracy]
    relative_mse: float | None  # the mean over variables of the MSE divided by the carried value's
    coverage: float | None  # the mean over variables
    risk: dict[str, Estimate]


@dataclass(frozen=True)
class Horizon:
    """The accuracy of both kinds of rollout at one number of steps ahead."""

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
    limit: int,
) -> Horizon:
    """Score the free-running and the teacher-forced rollouts at one horizon.

    `values` is (8, N, V). It holds the true values (NaN where they are not scored), the values
    carried forward, and then the mean, lower limit and upper limit of each kind of rollout. `risks`
    is (2, N), with a row for each kind. Nothing is given that rests on under `limit` patients.
    """
    kinds, known = [], ~np.isnan(values[0].T)
    enough = [
        n for n, rows in zip(names, known, strict=True) if len(np.unique(patient[rows])) >= limit
    ]
    for forecast, risk in zip((values[2:5], values[5:]), risks, strict=True):
        columns = np.concatenate([values[:2], forecast]).transpose(2, 0, 1)
        scored = {n: c[:, ~np.isnan(c[0])] for n, c in zip(names, columns, strict=True)}
        variables = {name: accuracy(*c) for name, c in scored.items() if name in enough}
        shares = [(a.rmse / a.carried_rmse) ** 2 for a in variables.values() if a.carried_rmse]
        covered = [a.coverage for a in variables.values()]
        sample = Sample(Outcome(), labels[:, None], risk[:, None], patient).scorable()
        draws = measure(sample, resamples)
        estimates = {key: draws[key].estimate() for key in RISK_MEASURES}
        (events,) = patients_with_event(sample)
        estimates = measures_of(estimates, sample.patient_count, events, limit)
        kinds.append(Rollouts(variables, _mean(shares), _mean(covered), estimates))
    return Horizon(steps, *kinds)


def accuracy(
    truth: np.ndarray, carried: np.ndarray, mean: np.ndarray, lower: np.ndarray, upper: np.ndarray
) -> ForecastAccuracy:
    """Score one variable's forecasts, and the value carried forward, against the true values."""
    return ForecastAccuracy(
        len(truth),
        float(np.sqrt(np.mean((mean - truth) ** 2))),
        float(np.sqrt(np.mean((carried - truth) ** 2))),
        float(np.mean(is_covered(truth, lower, upper))),
        float(np.mean(upper - lower)),
    )


def is_covered(truth: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return whether each value lies within its interval, or on one of its bounds."""
    slack = ROUNDING * np.maximum(np.abs(truth), upper - lower)
    return (lower - slack <= truth) & (truth <= upper + slack)


def _mean(numbers: list[float]) -> float | None:
    return float(np.mean(numbers)) if numbers else None
