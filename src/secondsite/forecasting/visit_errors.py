"""Score the forecasts of a twin of visits against what later visits found."""

from dataclasses import dataclass

import numpy as np

from secondsite.forecasting.next_step import next_step_errors
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.photographs import is_image_state
from secondsite.learners.twin.visit_paths import PairForecasts, forecast_pairs, visit_pairs
from secondsite.metrics.bootstrap import Statistic, resample, weighted_sums
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.forecasts import is_covered
from secondsite.metrics.publishing import HIDDEN
from secondsite.sites.records.stays import Stays
from secondsite.tables.durations import UNITS

MOST_NEXT_VISITS, MOST_PAIRS = 5000, 3000  # that are scored at a site
YEAR_BANDS = (0, 0.25, 0.5, 1, 2, 4, 8, 150)  # of the time ahead; each includes its end
FEWEST_IN_BAND = 20
NO_PAIR = "no record has two values"


@dataclass(frozen=True)
class Paired:
    """The error of the twin, that of carrying the last value forward, and their difference."""

    twin: Estimate
    carried: Estimate
    difference: Estimate
    coverage: Estimate  # of the twin's 90% intervals


@dataclass(frozen=True)
class Band:
    """The forecasts of all the measurements, within one band of the time ahead."""

    years: tuple[float, float]
    forecasts: int  # the pairs of a visit and a later one
    relative_mse: float | None  # the mean over variables of the MSE divided by the carried value's
    coverage: float  # the mean over variables


@dataclass(frozen=True)
class VisitErrors:
    """The errors of a twin's forecasts at one site, of the next visit and of all later ones."""

    next_visit: dict[str, Paired]  # the RMSE of each measurement, in its own units
    image_state: Paired | None  # the MSE of the image state, whose variance in training is 1
    latent_mse: tuple[Estimate, Estimate]  # the twin's and that of persistence
    by_time_ahead: list[Band]

    def measures(self) -> dict[str, Estimate]:
        """Return the errors at the next visit under their names in metrics.json."""
        flat = dict(zip(("latent_mse", "latent_persistence_mse"), self.latent_mse, strict=True))
        for name, own in self.next_visit.items():
            flat |= {f"next_rmse_{name}": own.twin, f"carried_rmse_{name}": own.carried}
            flat |= {f"rmse_difference_{name}": own.difference, f"coverage_{name}": own.coverage}
        if state := self.image_state:
            flat |= {"image_state_mse": state.twin, "image_state_carried_mse": state.carried}
            flat["image_state_mse_difference"] = state.difference
        return flat


def visit_errors(twin: TwinModel, stays: Stays, resamples: int) -> VisitErrors:
    """A value is scored if its variable had been measured by the origin. An error that rests on a
    small count of patients is withheld."""
    limit = stays.limits.min_cell_count
    network, stays = twin.network, twin.readable(stays)
    variables = [variable for variable in network.variables if not variable.treatment]
    of_image = [at for at, v in enumerate(variables) if v.dynamic and is_image_state(v.name)]
    measured = [at for at, v in enumerate(variables) if v.dynamic and at not in of_image]
    rows = np.flatnonzero(stays.steps_after(np.arange(len(stays.time))))
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:MOST_NEXT_VISITS])
    following = _sums(forecast_pairs(network, stays, rows, rows + 1, "Scoring forecasts"))
    owners = stays.patients.gather(stays.stay_of_row[rows]).to_numpy()
    patient = np.unique(owners, return_inverse=True)[1]
    next_visit = {
        variables[at].name: _paired(following[..., at], patient, resamples, 0.5, limit)
        for at in measured
    }
    state = (
        _paired(following[..., of_image].sum(2), patient, resamples, 1, limit) if of_image else None
    )
    origins, targets = visit_pairs(stays, MOST_PAIRS)
    later = forecast_pairs(network, stays, origins, targets, "Scoring forecasts")
    whose = stays.patients.rank("dense").to_numpy()[stays.stay_of_row[origins]]
    bands = _bands(_sums(later)[..., measured], later.hours / UNITS["years"], whose, limit)
    return VisitErrors(next_visit, state, next_step_errors(twin, stays).latent_mse, bands)


def _sums(found: PairForecasts) -> np.ndarray:
    """Return (4, N, M): whether each value is scored, the squared errors of the twin and of the
    carried value, and whether the interval covers it."""
    scored, (mean, *bounds) = ~np.isnan(found.truth + found.carried), found.forecast
    errors = (np.stack([mean, found.carried]) - found.truth) ** 2
    return np.where(scored, np.stack([scored, *errors, is_covered(found.truth, *bounds)]), 0.0)


def _paired(
    sums: np.ndarray, patient: np.ndarray, resamples: int, power: float, limit: int
) -> Paired:
    """Return the mean squared errors raised to `power`, with intervals from resampled patients."""
    if not sums[0].any():
        return Paired(*[Estimate(None, reason=NO_PAIR)] * 4)
    if len(np.unique(patient[sums[0] > 0])) < limit:
        return Paired(*[HIDDEN] * 4)
    totals = weighted_sums(patient, list(sums))

    def compute(counts: np.ndarray) -> dict[str, np.ndarray]:
        count, ours, carried, covered = totals(counts)[:, 0]
        ours, carried = (ours / count) ** power, (carried / count) ** power
        each = ours, carried, ours - carried, covered / count
        return dict(zip(("twin", "carried", "difference", "coverage"), each, strict=True))

    draws = resample([Statistic(compute)], int(patient.max()) + 1, resamples)
    return Paired(**{key: own.estimate() for key, own in draws.items()})


def _bands(sums: np.ndarray, years: np.ndarray, patient: np.ndarray, limit: int) -> list[Band]:
    bands, place = [], np.digitize(years, YEAR_BANDS[1:-1], right=True)
    for at in range(len(YEAR_BANDS) - 1):
        count, ours, carried, covered = sums[:, place == at].sum(1)
        patients = np.array(
            [len(np.unique(patient[(place == at) & (rows > 0)])) for rows in sums[0].T]
        )
        if not (enough := (count >= FEWEST_IN_BAND) & (patients >= limit)).any():
            continue
        moving = enough & (carried > 0)
        relative = float(np.mean(ours[moving] / carried[moving])) if moving.any() else None
        coverage = float(np.mean(covered[enough] / count[enough]))
        span = YEAR_BANDS[at], YEAR_BANDS[at + 1]
        bands.append(Band(span, int((place == at).sum()), relative, coverage))
    return bands
