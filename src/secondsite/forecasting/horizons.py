"""Evaluate a twin's forecasts at several horizons, both free-running and teacher-forced."""

import numpy as np
import torch

from secondsite.learners.twin.counterfactual import teacher_forced
from secondsite.learners.twin.draws import shared_draws
from secondsite.learners.twin.encoding import expand
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.origins import Origins, each_chunk, observed_future, sampled_origins
from secondsite.learners.twin.paths import PATHS, interval, run_paths
from secondsite.learners.twin.rollout import usual_care
from secondsite.metrics.forecasts import Horizon, evaluate_horizon
from secondsite.sites.records.stays import Stays

HORIZONS = (1, 2, 3, 6, 12)
SCORED_ORIGINS = 2000


def evaluate_horizons(twin: TwinModel, stays: Stays, resamples: int) -> list[Horizon]:
    """Score the forecasts of the vitals and the risk at each of HORIZONS, on a sample of origins.

    A free-running forecast sees nothing after its origin. A teacher-forced one sees the real record
    up to the step before the one that it predicts.
    """
    network, scaling, stays = twin.network, twin.network.scaling, stays.trainable()
    rows, steps, at = (
        sampled_origins(stays, SCORED_ORIGINS, 1),
        max(HORIZONS),
        np.array(HORIZONS) - 1,
    )
    if not len(rows):
        return []
    draws, plan = shared_draws(network, steps, PATHS, 0), usual_care(network, steps)
    measured = [variable for variable in network.variables if not variable.treatment]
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

    chunks = each_chunk(work, network, stays, rows, PATHS, "Scoring forecasts")
    values, risks = (np.concatenate(part, 2, dtype=float) for part in zip(*chunks, strict=True))
    stay, names = stays.stay_of_row[rows], [measured[index].name for index in vitals]
    patient = stays.patients.rank("dense").to_numpy()[stay]
    return [
        evaluate_horizon(
            step,
            names,
            values[:, k],
            _labels(stays, rows, step),
            risks[:, k],
            patient,
            resamples,
            stays.limits.min_cell_count,
        )
        for k, step in enumerate(HORIZONS)
    ]


def _labels(stays: Stays, rows: np.ndarray, step: int) -> np.ndarray:
    """Return the label `step` steps after each row, or NaN if the stay has ended by then.

    Labels that follow-up has censored would bias these measures, so then there are none.
    """
    if stays.follow_up is not None:
        return np.full(len(rows), np.nan)
    last = rows + stays.steps_after(rows)
    labelled = last if stays.target.kind == "stay" else np.minimum(rows + step, last)
    return np.where(rows + step <= last, stays.labels[labelled], np.nan)
