"""Score forecasts against what was later measured, and against carrying the last value forward.

Forecasts on a grid and forecasts of visits both come here as `Forecasts`. Every score is a ratio of
the sums in `Errors`. No score is given that rests on fewer than `limit` patients.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from secondsite.metrics.bootstrap import Draws, Statistic, resample, weighted_sums
from secondsite.metrics.counts import patients_with_event
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import measure
from secondsite.metrics.publishing import HIDDEN, measures_of
from secondsite.metrics.sample import Outcome, Sample

RISK_MEASURES = ("observed_expected", "slope", "auroc")
ROUNDING = 1e-5  # relative; a value on a bound, such as a saturation of 100, is covered
NO_PAIR = "nothing is measured twice"


def error_terms(
    truth: np.ndarray, carried: np.ndarray, mean: np.ndarray, *bounds: np.ndarray
) -> np.ndarray:
    """Return what each forecast adds to the sums of `Errors`, along a new first axis.

    A value is scored if it was measured, and its variable had been measured by the origin.
    """
    scored = ~np.isnan(truth + carried)
    terms = [scored, (mean - truth) ** 2, (carried - truth) ** 2]
    if bounds:
        lower, upper = bounds
        slack = ROUNDING * np.maximum(np.abs(truth), upper - lower)
        terms += [(lower - slack <= truth) & (truth <= upper + slack), upper - lower]
    return np.where(scored, np.stack(terms), 0)


@dataclass(frozen=True)
class Errors:
    """The errors in V variables, summed within N groups of forecasts, each of one patient.

    The first axis of `sums` has the number of scored values, and the squared errors of the forecast
    and of the carried value. If there are intervals, it goes on with the number of values that they
    cover, and their width.
    """

    names: Sequence[str]
    patient: np.ndarray  # (N,)
    sums: np.ndarray  # (3 or 5, N, V)

    def only(self, names: Sequence[str]) -> Self:
        """Return the errors in some of the variables."""
        columns = [self.names.index(name) for name in names]
        return replace(self, names=names, sums=self.sums[..., columns])

    def together(self, name: str) -> Self:
        """Return the errors with all the variables counted as one."""
        return replace(self, names=[name], sums=self.sums.sum(2, keepdims=True))

    def patient_counts(self) -> list[int]:
        """Return the number of patients on whom each variable's errors rest."""
        patient = np.unique(self.patient, return_inverse=True)[1]
        return [len(np.unique(patient[counts > 0])) for counts in self.sums[0].T]

    def draws(self, resamples: int, seed: int = 0) -> np.ndarray:
        """Return each sum but the first as a mean over the scored values, (2 or 4, V, lanes).

        The first lane has the data, and each other lane a resample of the patients.
        """
        terms, rows, variables = self.sums.shape
        patients, patient = np.unique(self.patient, return_inverse=True)
        columns = self.sums.transpose(0, 2, 1).reshape(terms * variables, rows)
        totals = weighted_sums(patient, list(columns))

        def means(counts: np.ndarray) -> dict[str, np.ndarray]:
            sums = totals(counts).reshape(terms, variables, counts.shape[1])
            return {"means": sums[1:] / sums[0]}

        return resample([Statistic(means)], len(patients), resamples, seed)["means"].values


@dataclass(frozen=True)
class Forecasts:
    """N forecasts of V variables beside what happened, in the variables' units."""

    names: Sequence[str]
    patient: np.ndarray  # (N,) whose origin each forecast starts from
    ahead: np.ndarray  # (N,) how far it looks, in steps or in hours
    truth: np.ndarray  # (N, V) NaN where nothing was measured
    carried: np.ndarray  # (N, V) the last value at the origin, or NaN if there is none
    mean: np.ndarray  # (N, V)
    lower: np.ndarray  # (N, V)
    upper: np.ndarray  # (N, V)

    def errors(self, rows: np.ndarray | slice = slice(None)) -> Errors:
        """Return the errors of these rows, such as those that look equally far ahead."""
        columns = self.truth, self.carried, self.mean, self.lower, self.upper
        terms = error_terms(*(column[rows] for column in columns))
        return Errors(self.names, self.patient[rows], terms)


@dataclass(frozen=True)
class Paired:
    """The error of the twin, that of carrying the last value forward, and their difference."""

    twin: Estimate
    carried: Estimate
    difference: Estimate
    coverage: Estimate  # of the twin's 90% intervals; it has no value if there are none


def paired(errors: Errors, limit: int, resamples: int, *, root: bool) -> dict[str, Paired]:
    """Return each variable's MSE, or with `root` its RMSE, with intervals from the bootstrap."""
    found = {}
    means = errors.draws(resamples).swapaxes(0, 1)
    for name, patients, (twin, carried, *of_intervals) in zip(
        errors.names, errors.patient_counts(), means, strict=True
    ):
        if not patients or patients < limit:
            found[name] = Paired(*[HIDDEN if patients else Estimate(None, reason=NO_PAIR)] * 4)
            continue
        if root:
            twin, carried = np.sqrt(twin), np.sqrt(carried)
        coverage = Draws(of_intervals[0]).estimate() if of_intervals else Estimate(None)
        ours, theirs, gap = (Draws(mean).estimate() for mean in (twin, carried, twin - carried))
        found[name] = Paired(ours, theirs, gap, coverage)
    return found


@dataclass(frozen=True)
class ForecastAccuracy:
    """The accuracy of one variable's forecasts, in its units.

    `values` counts the scored values, and `coverage` and `width` describe the forecast intervals.
    """

    values: int
    rmse: float
    carried_rmse: float  # of carrying forward the last value at the origin
    coverage: float
    width: float


def accuracy(errors: Errors, limit: int, fewest_values: int = 1) -> dict[str, ForecastAccuracy]:
    """Return the accuracy of each variable that has enough patients and scored values."""
    totals = errors.sums.sum(1, dtype=float).T.tolist()
    return {
        name: ForecastAccuracy(
            int(count),
            (twin / count) ** 0.5,
            (carried / count) ** 0.5,
            covered / count,
            width / count,
        )
        for name, patients, (count, twin, carried, covered, width) in zip(
            errors.names, errors.patient_counts(), totals, strict=True
        )
        if patients >= limit and count >= fewest_values
    }


def over_variables(variables: dict[str, ForecastAccuracy]) -> tuple[float | None, float | None]:
    """Return the means over variables of the MSE divided by the carried value's, and of the
    coverage. The first leaves out a variable whose carried value is never wrong."""
    relative = [(v.rmse / v.carried_rmse) ** 2 for v in variables.values() if v.carried_rmse]
    covered = [v.coverage for v in variables.values()]
    return (
        float(np.mean(relative)) if relative else None,
        float(np.mean(covered)) if covered else None,
    )


def risk_measures(
    labels: np.ndarray, risks: np.ndarray, patient: np.ndarray, limit: int, resamples: int
) -> dict[str, Estimate]:
    """Score N forecast risks against the labels, which are NaN where they are not known."""
    sample = Sample(Outcome(), labels[:, None], risks[:, None], patient).scorable()
    draws, (events,) = measure(sample, resamples), patients_with_event(sample)
    estimates = {key: draws[key].estimate() for key in RISK_MEASURES}
    return measures_of(estimates, sample.patient_count, events, limit)
