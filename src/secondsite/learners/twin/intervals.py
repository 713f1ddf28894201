"""Calibrate a twin's intervals, its noise and its habits of measuring, on held-out stays."""

import numpy as np
import torch
from scipy.special import expit
from threadpoolctl import threadpool_limits

from secondsite.arguments import PATHS
from secondsite.learners.calibration import MIN_TUNE_PATIENTS
from secondsite.learners.few_patients import patient_numbers
from secondsite.learners.twin.layers import band_logs, gap_band
from secondsite.learners.twin.network import TwinNetwork
from secondsite.learners.twin.paths import (
    TAIL,
    Origins,
    each_chunk,
    observed_future,
    paths_for,
    run_paths,
    sampled_origins,
    shared_draws,
    usual_care,
)
from secondsite.learners.twin.predictor import TwinPredictor
from secondsite.learners.twin.routes import PAIR_PATHS, forecast_pairs, visit_pairs
from secondsite.learners.twin.settings import MAX_HORIZON
from secondsite.metrics.small_samples import count_patients
from secondsite.progress import tracked
from secondsite.sites.records.stays import Stays
from secondsite.training.devices import one_thread

MAX_CALIBRATION_STAYS = 4000
# Long paths cost more, so the steps beyond NEAR_STEPS use fewer origins.
NEAR_STEPS, NEAR_ORIGINS, FAR_ORIGINS = 12, 2000, 300
MOST_PAIRS = 4000  # of a visit and a later one
ENOUGH_HELD_OUT_VISITS = 1000
# Errors on new patients are usually this much larger than in training. That counts as much as so
# many held-out visits do.
USUAL_OPTIMISM, OPTIMISM_VISITS = 1.05, 200
NEIGHBOUR_FACTOR = 1.35  # horizons within this factor of each other pool their errors
ENOUGH_ERRORS = 400  # more distant horizons are pooled too, until there are this many errors
ENOUGH_PAIR_ERRORS = 1000  # the same for visits, each of which is in several pairs
MEASURING_STEPS = 8  # of Newton's method
ENOUGH_PAIRS = 30  # the joint measurements that are needed to estimate a correlation

Errors = tuple[np.ndarray, np.ndarray]  # (N, M) errors, and (N,) a row of the stay of each


@torch.no_grad()
@one_thread()
def calibrate_intervals(twin: TwinPredictor, stays: Stays, trained: Stays | None = None) -> None:
    """Set the bounds for each variable and step, so that a share TAIL of values falls beyond each.

    A twin of visits has bounds for each band of the time ahead instead. Few held-out visits give
    too rough a quantile, so those that it was `trained` on then count too, with widened errors.

    A variable that too few of these patients have keeps the bounds that it has.
    """
    if not stays.target.timed:
        return
    network, widening = twin.network, np.ones(len(stays))
    if network.by_visit and trained and len(stays.time) < ENOUGH_HELD_OUT_VISITS:
        widening = np.r_[np.full(len(trained), _optimism(twin, trained, stays)), widening]
        stays = stays.pool([trained, stays])
    chosen = np.random.default_rng(0).permutation(len(stays)) < MAX_CALIBRATION_STAYS
    stays, widening = stays.select(chosen), widening[chosen]
    limit = stays.limits.min_patients
    fewest = max(MIN_TUNE_PATIENTS, limit)
    if stays.patients.n_unique() < fewest or not len(sampled_origins(stays, 1, 1)):
        return
    patient = patient_numbers(stays)[stays.stay_of_row]
    noise, first, rows = _first_steps(twin, stays)
    with threadpool_limits(1):  # more threads spend longer waiting than these small products take
        _correlate(network, noise, patient[rows], limit)
    if network.by_visit:
        by_step, logs = _errors_by_gap(network, stays, widening), band_logs()
    else:
        near = _errors(network, stays, sampled_origins(stays, NEAR_ORIGINS, 1), NEAR_STEPS)
        far = _errors(
            network, stays, sampled_origins(stays, FAR_ORIGINS, NEAR_STEPS + 1), MAX_HORIZON
        )
        by_step = [(first, rows), *near[1:], *far[NEAR_STEPS:]]
        logs = np.log(np.arange(MAX_HORIZON) + 1)
    enough = ENOUGH_PAIR_ERRORS if network.by_visit else ENOUGH_ERRORS
    measuring = np.array([count_patients(patient[rows[seen]]) for seen in ~np.isnan(first.T)])
    for variable in tracked("Setting intervals", np.flatnonzero(measuring >= fewest)):
        errors, patients = [], []
        for step, origins in by_step:
            seen = ~np.isnan(step[:, variable])
            errors.append(step[seen, variable])
            patients.append(np.unique(patient[origins[seen]]))
        if count_patients(np.concatenate(patients)) >= limit:
            bounds = _bounds(errors, patients, logs, enough, limit)
            network.bounds[:, :, variable] = torch.from_numpy(bounds)


@torch.no_grad()
def calibrate_measuring(twin: TwinPredictor, stays: Stays) -> None:
    """Shift the log odds of measuring each variable, so that paths order tests as this site does.

    A test that is ordered raises the risk, so paths with another site's habits have wrong risks.
    A variable that too few of these patients have counts as never measured.
    """
    network, limit = twin.network, stays.limits.min_patients
    stays = stays.select(np.random.default_rng(0).permutation(len(stays)) < MAX_CALIBRATION_STAYS)
    patient = patient_numbers(stays)[stays.stay_of_row]
    goes_on = stays.steps_after(np.arange(len(patient))) > 0
    if count_patients(patient[goes_on]) < max(MIN_TUNE_PATIENTS, limit):
        return
    logits = twin.by_row(stays, network.usual_measuring, len(network.measurements))[goes_on]
    following = np.flatnonzero(goes_on) + 1
    seen = ~np.isnan(stays.aligned([v.name for v in network.measurements], following))
    counts = seen.sum(0) * [count_patients(patient[following[rows]]) >= limit for rows in seen.T]
    shift = np.zeros(len(counts), np.float32)
    for _ in range(MEASURING_STEPS):  # with a standard normal prior
        chance = expit(logits + shift)
        step = (counts - chance.sum(0) - shift) / ((chance * (1 - chance)).sum(0) + 1)
        shift += step.clip(-1, 1)
    bias = network.measuring.bias
    bias.add_(torch.from_numpy(shift).to(bias) * network.scaling.dynamic)


def _first_steps(twin: TwinPredictor, stays: Stays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the errors of forecasts one step ahead, which need no simulated paths.

    The first array holds each error as a standard normal draw, and the second in multiples of the
    predicted width. Both have shape (N, M) for N transitions, with NaN where nothing was measured.
    The third (N,) holds the row at which each transition ends.
    """
    network, scaling = twin.network, twin.network.scaling
    found, rows = [], []
    for batch, twin_state in twin.passes(stays):
        doses = scaling.scale_doses(batch.values[..., scaling.given])
        expected = network.next_values(twin_state, doses, batch.hours)
        later = batch.values.roll(-1, 0)
        truth = scaling.standard(later[..., scaling.measured])
        scored = (scaling.scale(later)[1] & scaling.dynamic)[:-1]
        both = torch.stack([expected.noise(truth), (truth - expected.mean) / expected.width])
        found.append(torch.where(scored, both[:, :-1], torch.nan)[:, batch.real[1:]].cpu().numpy())
        rows.append(batch.rows[batch.real.shape[1] :])
    noise, errors = np.concatenate(found, axis=1)
    return noise, errors, np.concatenate(rows)


def _correlate(network: TwinNetwork, noise: np.ndarray, patient: np.ndarray, limit: int) -> None:
    """Update the correlation of the noise for each pair of variables that has enough data.

    Outliers are clipped, and an estimate from few joint measurements is shrunk towards 0.
    """
    seen, z = (~np.isnan(noise)).astype(np.float64), np.nan_to_num(noise).clip(-3, 3).astype(float)
    pairs, squares = seen.T @ seen, (z**2).T @ seen
    found = z.T @ z / np.sqrt(squares * squares.T).clip(1e-12) * pairs / (pairs + ENOUGH_PAIRS)
    patients, order = np.zeros(pairs.shape, int), np.argsort(patient)
    for rows in np.split(order, np.flatnonzero(np.diff(patient[order])) + 1):
        measured = np.flatnonzero(seen[rows].any(0))
        together = seen[np.ix_(rows, measured)]
        patients[np.ix_(measured, measured)] += together.T @ together > 0
    enough = (pairs >= ENOUGH_PAIRS) & (patients >= limit)
    kept = np.where(enough, found, network.correlation.cpu().numpy())
    network.correlation.copy_(torch.from_numpy(kept))


def _errors(network: TwinNetwork, stays: Stays, rows: np.ndarray, steps: int) -> list[Errors]:
    """Return the errors of free-running forecasts at each step, in multiples of their width.

    They are NaN where nothing was measured.
    """
    count = PAIR_PATHS if network.rereads else paths_for(steps, PATHS)
    draws, plan = shared_draws(network, steps, count, 0), usual_care(network, steps)

    def work(origins: Origins) -> np.ndarray:
        paths = run_paths(network, origins, plan, draws, risk=False)
        future = observed_future(network, stays, rows[origins.index], steps)
        errors = (future.standard - paths.mean) / paths.width
        return torch.where(future.measured, errors, torch.nan).cpu().numpy()

    chunks = each_chunk(work, network, stays, rows, count, "Calibrating forecasts")
    errors = np.concatenate([np.empty((steps, 0, len(network.correlation))), *chunks], axis=1)
    return [(step, rows) for step in errors]


def _optimism(twin: TwinPredictor, trained: Stays, held_out: Stays) -> float:
    """Return the factor by which errors on held-out visits exceed those in training."""
    if not len(sampled_origins(held_out, 1, 1)):
        return USUAL_OPTIMISM
    inside, outside = (np.abs(_first_steps(twin, part)[0]) for part in (trained, held_out))
    if np.isnan(inside).all() or np.isnan(outside).all():
        return USUAL_OPTIMISM
    weight = len(outside) / (len(outside) + OPTIMISM_VISITS)
    ratio = float(np.nanmean(outside) / np.nanmean(inside))
    return max(1.0, weight * ratio + (1 - weight) * USUAL_OPTIMISM)


def _errors_by_gap(network: TwinNetwork, stays: Stays, widening: np.ndarray) -> list[Errors]:
    """Return the errors of forecasts of later visits, in each band of the time ahead.

    Those of each stay are multiplied by its `widening`.
    """
    rows, targets = visit_pairs(stays, MOST_PAIRS)
    found = forecast_pairs(network, stays, rows, targets, "Calibrating forecasts")
    band = gap_band(torch.from_numpy(found.hours / network.settings.usual_gap)).numpy()
    errors = found.error * widening[stays.stay_of_row[rows], None]
    return [(errors[band == at], rows[band == at]) for at in range(MAX_HORIZON)]


def _bounds(
    errors: list[np.ndarray], patients: list[np.ndarray], logs: np.ndarray, enough: int, limit: int
) -> np.ndarray:
    """Return the lower and upper bounds (2, H) of one variable, from its errors at each of H
    horizons, whose logarithms are `logs`. Each bound rests on `limit` of their `patients`."""
    bounds, counts = [], np.array([len(e) for e in errors])
    for distance in np.abs(logs - logs[:, None]):
        order = np.argsort(distance, kind="stable")
        nearest = np.searchsorted(counts[order].cumsum(), enough) + 1
        nearest = max(nearest, (distance <= np.log(NEIGHBOUR_FACTOR)).sum())
        while count_patients(np.concatenate([patients[step] for step in order[:nearest]])) < limit:
            nearest += 1
        pooled = np.concatenate([errors[step] for step in order[:nearest]])
        bounds.append(np.quantile(pooled, [TAIL, 1 - TAIL], method="weibull"))
    return np.array(bounds).T
