"""Calibrate a twin's noise on held-out stays: its correlation, and the bounds of the intervals."""

import numpy as np
import torch

from secondsite.data.stays.stays import Stays
from secondsite.models.calibration import MIN_TUNE_PATIENTS
from secondsite.models.twin.draws import shared_draws
from secondsite.models.twin.model import Twin
from secondsite.models.twin.network import TwinNetwork
from secondsite.models.twin.origins import Origins, each_chunk, observed_future, sampled_origins
from secondsite.models.twin.paths import PATHS, TAIL, run_paths
from secondsite.models.twin.rollout import usual_care
from secondsite.models.twin.settings import MAX_STEPS

MAX_STAYS = 4000
NEAR_STEPS, NEAR_ORIGINS, FAR_ORIGINS = 12, 2000, 300
NEIGHBOURS = 1.35  # steps within this factor of each other share their errors
ENOUGH_ERRORS = 400  # steps further off join in until there are so many
ENOUGH_PAIRS = 30


@torch.no_grad()
def calibrate_intervals(twin: Twin, stays: Stays) -> None:
    """Set each variable's and step's bounds so that TAIL of the real values fall beyond each.
    A variable that too few of these stays measure keeps what it has."""
    network = twin.network
    stays = stays.select(np.random.default_rng(0).permutation(len(stays)) < MAX_STAYS)
    if len(stays) < MIN_TUNE_PATIENTS or not len(sampled_origins(stays, 1, 1)):
        return
    noise, first, measuring = _first_steps(twin, stays)
    _correlate(network, noise)
    near = _errors(network, stays, sampled_origins(stays, NEAR_ORIGINS, 1), NEAR_STEPS)
    far = _errors(network, stays, sampled_origins(stays, FAR_ORIGINS, NEAR_STEPS + 1), MAX_STEPS)
    by_step = [first, *near[1:], *far[NEAR_STEPS:]]
    for variable in np.flatnonzero(measuring >= MIN_TUNE_PATIENTS):
        errors = [step[~np.isnan(step[:, variable]), variable] for step in by_step]
        network.bounds[:, :, variable] = torch.from_numpy(_bounds(errors))


def _first_steps(twin: Twin, stays: Stays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each transition's noise and its error in widths, (N, M) with NaN where nothing was measured,
    and the number of stays that measure each variable. One step needs no paths."""
    network, scaling = twin.network, twin.network.scaling
    found, measuring = [], np.zeros(len(scaling.measured))
    for batch, moment in twin.passes(stays):
        doses = scaling.scale_doses(batch.values[..., scaling.given])
        expected, later = network.next_values(moment, doses), batch.values.roll(-1, 0)
        truth = scaling.standard(later[..., scaling.measured])
        scored = (scaling.scale(later)[1] & scaling.dynamic)[:-1]
        both = torch.stack([expected.noise(truth), (truth - expected.mean) / expected.width])
        found.append(torch.where(scored, both[:, :-1], torch.nan)[:, batch.real[1:]].cpu().numpy())
        measuring += scored.any(0).sum(0).cpu().numpy()
    noise, errors = np.concatenate(found, axis=1)
    return noise, errors, measuring


def _correlate(network: TwinNetwork, noise: np.ndarray) -> None:
    seen, z = (~np.isnan(noise)).astype(np.float64), np.nan_to_num(noise).clip(-3, 3).astype(float)
    pairs, squares = seen.T @ seen, (z**2).T @ seen
    found = z.T @ z / np.sqrt(squares * squares.T).clip(1e-12) * pairs / (pairs + ENOUGH_PAIRS)
    kept = np.where(pairs >= ENOUGH_PAIRS, found, network.correlation.cpu().numpy())
    network.correlation.copy_(torch.from_numpy(kept))


def _errors(network: TwinNetwork, stays: Stays, rows: np.ndarray, steps: int) -> np.ndarray:
    """(H, O, M) of free-running paths, in widths; NaN where nothing was measured."""
    draws, plan = shared_draws(network, steps, PATHS, 0), usual_care(network, steps)

    def work(origins: Origins) -> np.ndarray:
        paths = run_paths(network, origins, plan, draws)
        facts = observed_future(network, stays, rows[origins.index], steps)
        errors = (facts.standard - paths.mean) / paths.width
        return torch.where(facts.measured, errors, torch.nan).cpu().numpy()

    chunks = each_chunk(work, network, stays, rows, PATHS, "Calibrating forecasts")
    return np.concatenate([np.empty((steps, 0, len(network.correlation))), *chunks], axis=1)


def _bounds(errors: list[np.ndarray]) -> np.ndarray:
    """(2, H) from one variable's errors at each step."""
    logs, counts = np.log(np.arange(1, len(errors) + 1)), np.array([len(e) for e in errors])
    bounds = []
    for distance in np.abs(logs - logs[:, None]):
        order = np.argsort(distance, kind="stable")
        enough = np.searchsorted(counts[order].cumsum(), ENOUGH_ERRORS) + 1
        shared = order[: max(enough, (distance <= np.log(NEIGHBOURS)).sum())]
        pooled = np.concatenate([errors[step] for step in shared])
        bounds.append(np.quantile(pooled, [TAIL, 1 - TAIL], method="weibull"))
    return np.array(bounds).T
