"""Forecast a site's recorded stays from their past, and score those forecasts.

A twin on a grid is scored at the next step and at several horizons. A twin of visits is scored at
the next visit and at any later one. The results are plain dataclasses that hold no patient's row,
since a consortium's nodes send them as JSON.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from secondsite.arguments import PATHS
from secondsite.learners.twin.encoding import expand
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.paths import (
    Origins,
    each_chunk,
    interval,
    observed_future,
    paths_for,
    run_paths,
    sampled_origins,
    shared_draws,
    teacher_forced,
    usual_care,
)
from secondsite.learners.twin.predictor import is_image_state
from secondsite.learners.twin.routes import forecast_pairs, visit_pairs
from secondsite.metrics.bootstrap import Draws
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.forecasts import (
    NO_PAIR,
    Errors,
    ForecastAccuracy,
    Forecasts,
    Paired,
    accuracy,
    error_terms,
    over_variables,
    paired,
    risk_measures,
)
from secondsite.sites.records.stays import Stays
from secondsite.tables.durations import UNITS

HORIZONS = (1, 2, 3, 6, 12)
MOST_ORIGINS, MOST_NEXT_VISITS, MOST_PAIRS = 2000, 5000, 3000  # that are scored at a site
YEAR_BANDS = (0, 0.25, 0.5, 1, 2, 4, 8, 150)  # of the time ahead; each includes its end
FEWEST_IN_BAND = 20

Pair = tuple[Estimate, Estimate]  # the twin's error, and that of repeating the last step


@dataclass(frozen=True)
class NextStep:
    """The errors one step ahead."""

    latent_mse: Pair
    vital_rmse: dict[str, Pair]  # in each vital's units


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


@dataclass(frozen=True)
class GridErrors:
    """The errors of a twin's forecasts at one site, one step ahead and further ahead."""

    next_step: NextStep
    by_time_ahead: list[Horizon]

    def measures(self) -> dict[str, Estimate]:
        """Return the errors at the next step under their names in metrics.json."""
        flat = _latent_measures(self.next_step.latent_mse)
        for name, (twin, carried) in self.next_step.vital_rmse.items():
            flat |= {f"next_rmse_{name}": twin, f"carried_rmse_{name}": carried}
        return flat


@dataclass(frozen=True)
class Band:
    """The forecasts of all the measurements, within one band of the time ahead."""

    years: tuple[float, float]
    forecasts: int  # the pairs of a visit and a later one
    relative_mse: float | None  # the mean over variables of the MSE divided by the carried value's
    coverage: float | None  # the mean over variables


@dataclass(frozen=True)
class VisitErrors:
    """The errors of a twin's forecasts at one site, of the next visit and of all later ones."""

    next_visit: dict[str, Paired]  # the RMSE of each measurement, in its units
    image_state: Paired | None  # the MSE of the image state, whose variance in training is 1
    latent_mse: Pair
    by_time_ahead: list[Band]

    def measures(self) -> dict[str, Estimate]:
        """Return the errors at the next visit under their names in metrics.json."""
        flat = _latent_measures(self.latent_mse)
        for name, error in self.next_visit.items():
            flat |= {f"next_rmse_{name}": error.twin, f"carried_rmse_{name}": error.carried}
            flat |= {
                f"rmse_difference_{name}": error.difference,
                f"coverage_{name}": error.coverage,
            }
        if state := self.image_state:
            flat |= {"image_state_mse": state.twin, "image_state_carried_mse": state.carried}
            flat["image_state_mse_difference"] = state.difference
        return flat


Evidence = GridErrors | VisitErrors


def _latent_measures(latent_mse: Pair) -> dict[str, Estimate]:
    return {"latent_mse": latent_mse[0], "latent_persistence_mse": latent_mse[1]}


def forecast_errors(twin: TwinModel, stays: Stays, resamples: int) -> Evidence:
    """Score a twin's forecasts at one site. An error that rests on few patients is withheld."""
    if twin.network.by_visit:
        return visit_errors(twin, stays, resamples)
    return GridErrors(next_step_errors(twin, stays), horizon_errors(twin, stays, resamples))


def next_step_errors(twin: TwinModel, stays: Stays) -> NextStep:
    """Return the mean squared error of the next state, and the RMSE of each vital."""
    limit, (of_state, of_vitals) = stays.limits.min_cell_count, _next_steps(twin, stays)
    (state,) = paired(of_state, limit, 0, root=False).values()
    vitals = paired(of_vitals, limit, 0, root=True)
    return NextStep(
        (state.twin, state.carried), {n: (v.twin, v.carried) for n, v in vitals.items()}
    )


def next_step_draws(twin: TwinModel, stays: Stays, resamples: int, seed: int) -> dict[str, Draws]:
    """Return the errors one step ahead for each bootstrap resample of the patients.

    `vital_mse` is the twin's MSE divided by that of persistence, averaged over the vitals.
    """
    of_state, of_vitals = _next_steps(twin, stays)
    latent, persistence = of_state.draws(resamples, seed)[:, 0]
    mse, carried = of_vitals.draws(resamples, seed)
    varying = of_vitals.sums[2].any(0)
    with np.errstate(divide="ignore", invalid="ignore"):
        relative = (mse / carried)[varying].sum(0) / varying.sum()
    found = {
        "latent_mse": latent,
        "latent_persistence_mse": persistence,
        "vital_mse": np.where(np.isinf(relative), np.nan, relative),
        **{f"next_rmse_{n}": rmse for n, rmse in zip(of_vitals.names, np.sqrt(mse), strict=True)},
    }
    return {key: Draws(values, NO_PAIR) for key, values in found.items()}


@torch.no_grad()
def _next_steps(twin: TwinModel, stays: Stays) -> tuple[Errors, Errors]:
    """Return the errors in the next state and in the next vitals, summed over each stay's steps."""
    network, scaling, stays = twin.network, twin.network.scaling, stays.trainable()
    measured = network.measurements
    vitals = [at for at, v in enumerate(measured) if v.vital and not is_image_state(v.name)]
    of_state, of_vitals = np.zeros((3, len(stays), 1)), np.zeros((3, len(stays), len(vitals)))

    def summed(truth: Tensor, scored: Tensor, carried: Tensor, mean: Tensor) -> np.ndarray:
        """Compare each step's `carried` and `mean` (T, B, V) with the next step's `truth`."""
        columns = torch.where(scored, truth[1:], torch.nan), carried[:-1], mean[:-1]
        terms = error_terms(*(column.cpu().double().numpy() for column in columns))
        return np.asarray(terms.sum(1))

    stay_of_row = stays.stay_of_row
    for batch, twin_state in twin.passes(stays):
        inputs, state = twin_state.inputs, twin_state.state
        stay = stay_of_row[batch.rows[: batch.real.shape[1]]]
        doses = scaling.scale_doses(batch.values[..., scaling.given])
        following = network.next_state(twin_state, doses, batch.hours).mean
        of_state[:, stay, 0] = summed(state, batch.real[1:, :, None], state, following).sum(-1)

        scored = (inputs.fresh[1:] * inputs.recency[:-1])[..., vitals] > 0
        forecast = network.next_values(twin_state, doses, batch.hours).mean
        carried, mean = scaling.in_units(torch.stack([expand(inputs.last), forecast]))[..., vitals]
        truth = batch.values[..., scaling.measured[vitals]]
        of_vitals[:, stay] = summed(truth, scored, carried, mean)
    names, patient = [measured[at].name for at in vitals], _patient_of_stay(stays)
    return Errors(["state"], patient, of_state), Errors(names, patient, of_vitals)


def _patient_of_stay(stays: Stays) -> np.ndarray:
    return stays.patients.rank("dense").to_numpy()


def horizon_errors(twin: TwinModel, stays: Stays, resamples: int) -> list[Horizon]:
    """Score the forecasts of the vitals and the risk at each of HORIZONS, on a sample of origins.

    A free-running forecast sees nothing after its origin. A teacher-forced one sees the real record
    up to the step before the one that it predicts.
    """
    network, scaling, stays = twin.network, twin.network.scaling, stays.trainable()
    rows = sampled_origins(stays, MOST_ORIGINS, 1)
    steps, at = max(HORIZONS), np.array(HORIZONS) - 1
    if not len(rows):
        return []
    count = paths_for(steps, PATHS)
    draws, plan = shared_draws(network, steps, count, 0), usual_care(network, steps)
    measured = network.measurements
    vitals = [index for index, variable in enumerate(measured) if variable.vital]

    def work(origins: Origins) -> tuple[np.ndarray, np.ndarray]:
        future = observed_future(network, stays, rows[origins.index], steps)
        start = origins.twin_state.inputs
        paths = run_paths(network, origins, plan, draws)
        twin_states = list(teacher_forced(network, origins.twin_state, future))
        forced = []
        for twin_state, doses in zip(twin_states, future.doses, strict=False):
            one = network.next_values(twin_state, doses)
            forced.append(
                interval(network, one.mean[None], one.width[None], twin_state.inputs.last)
            )
        scored = future.measured & (start.recency > 0)
        truth = torch.where(scored, scaling.in_units(future.standard), torch.nan)
        carried = scaling.in_units(expand(start.last)).expand_as(truth)
        free = interval(network, paths.mean, paths.width, start.last)
        values = torch.cat([truth[None], carried[None], free, torch.cat(forced, dim=1)])
        logits = torch.stack([network.logit(twin_state) for twin_state in twin_states[1:]])
        risks = twin.calibrated(paths.logits).sigmoid().mean(-1), twin.calibrated(logits).sigmoid()
        return values.cpu().numpy()[:, at][..., vitals], torch.stack(risks).cpu().numpy()[:, at]

    chunks = each_chunk(work, network, stays, rows, count, "Scoring forecasts")
    values, risks = (np.concatenate(part, 2, dtype=float) for part in zip(*chunks, strict=True))
    names, limit = [measured[index].name for index in vitals], stays.limits.min_cell_count
    patient = _patient_of_stay(stays)[stays.stay_of_row[rows]]
    whose, ahead = np.tile(patient, len(HORIZONS)), np.repeat(HORIZONS, len(rows))
    truth, carried, *ends = values.reshape(len(values), len(ahead), len(names))

    def by_horizon(forecast: list[np.ndarray], risks: np.ndarray) -> Iterator[Rollouts]:
        forecasts = Forecasts(names, whose, ahead, truth, carried, *forecast)
        for step, risk in zip(HORIZONS, risks, strict=True):
            variables = accuracy(forecasts.errors(forecasts.ahead == step), limit)
            of_risk = risk_measures(_labels(stays, rows, step), risk, patient, limit, resamples)
            yield Rollouts(variables, *over_variables(variables), of_risk)

    free, forced = by_horizon(ends[:3], risks[0]), by_horizon(ends[3:], risks[1])
    return [Horizon(*each) for each in zip(HORIZONS, free, forced, strict=True)]


def _labels(stays: Stays, rows: np.ndarray, step: int) -> np.ndarray:
    """Return the label `step` steps after each row, or NaN if the stay has ended by then.

    Labels that follow-up has censored would bias these measures, so then there are none.
    """
    if stays.follow_up is not None:
        return np.full(len(rows), np.nan)
    last = rows + stays.steps_after(rows)
    labelled = last if stays.target.kind == "stay" else np.minimum(rows + step, last)
    return np.where(rows + step <= last, stays.labels[labelled], np.nan)


def visit_errors(twin: TwinModel, stays: Stays, resamples: int) -> VisitErrors:
    """Score the forecasts of a sample of next visits, and of a sample of all later visits."""
    limit, stays = stays.limits.min_cell_count, twin.readable(stays)
    changing = [v.name for v in twin.network.variables if v.dynamic and not v.treatment]
    of_image = [name for name in changing if is_image_state(name)]
    measured = [name for name in changing if not is_image_state(name)]

    rows = np.flatnonzero(stays.steps_after(np.arange(len(stays.time))))
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:MOST_NEXT_VISITS])
    following = _visit_forecasts(twin, stays, rows, rows + 1).errors()
    next_visit, image_state = paired(following.only(measured), limit, resamples, root=True), None
    if of_image:
        state = following.only(of_image).together("image state")
        (image_state,) = paired(state, limit, resamples, root=False).values()

    later, bands = _visit_forecasts(twin, stays, *visit_pairs(stays, MOST_PAIRS)), []
    band = np.digitize(later.ahead / UNITS["years"], YEAR_BANDS[1:-1], right=True)
    for at, years in enumerate(pairwise(YEAR_BANDS)):
        if variables := accuracy(later.errors(band == at).only(measured), limit, FEWEST_IN_BAND):
            bands.append(Band(years, int((band == at).sum()), *over_variables(variables)))
    return VisitErrors(next_visit, image_state, next_step_errors(twin, stays).latent_mse, bands)


def _visit_forecasts(
    twin: TwinModel, stays: Stays, rows: np.ndarray, targets: np.ndarray
) -> Forecasts:
    """Forecast each of the visits `targets` from an earlier visit in `rows`."""
    found = forecast_pairs(twin.network, stays, rows, targets, "Scoring forecasts")
    names = [variable.name for variable in twin.network.measurements]
    patient = _patient_of_stay(stays)[stays.stay_of_row[rows]]
    return Forecasts(names, patient, found.hours, found.truth, found.carried, *found.forecast)
