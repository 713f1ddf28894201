"""How a twin's forecasts fare further and further ahead, free-running and teacher-forced."""

import numpy as np
import torch

from secondsite.data.stays.stays import Stays
from secondsite.evidence.forecasts import Horizon, evaluate_horizon
from secondsite.models.twin.counterfactual import teacher_forced
from secondsite.models.twin.draws import shared_draws
from secondsite.models.twin.encoding import expand
from secondsite.models.twin.model import Twin
from secondsite.models.twin.origins import Origins, each_chunk, observed_future, sampled_origins
from secondsite.models.twin.paths import PATHS, interval, run_paths
from secondsite.models.twin.rollout import usual_care

HORIZONS = (1, 2, 3, 6, 12)
ORIGINS = 2000


def evaluate_horizons(twin: Twin, stays: Stays, resamples: int) -> list[Horizon]:
    """On a sample of origins. Teacher-forced, the twin sees the record up to the step before."""
    network, scaling, stays = twin.network, twin.network.scaling, stays.trainable()
    rows, steps, at = sampled_origins(stays, ORIGINS, 1), max(HORIZONS), np.array(HORIZONS) - 1
    if not len(rows):
        return []
    draws, plan = shared_draws(network, steps, PATHS, 0), usual_care(network, steps)
    measured = [variable for variable in network.variables if not variable.treatment]
    vitals = [index for index, variable in enumerate(measured) if variable.vital]

    def work(origins: Origins) -> tuple[np.ndarray, np.ndarray]:
        facts, start = (
            observed_future(network, stays, rows[origins.index], steps),
            origins.moment.inputs,
        )
        paths = run_paths(network, origins, plan, draws)
        moments = list(teacher_forced(network, origins.moment, facts))
        forced = []
        for moment, doses in zip(moments, facts.doses, strict=False):
            one = network.next_values(moment, doses)
            forced.append(interval(network, one.mean[None], one.width[None], moment.inputs.last))
        scored = facts.measured & (start.recency > 0)
        truth = torch.where(scored, scaling.in_units(facts.standard), torch.nan)
        carried = scaling.in_units(expand(start.last)).expand_as(truth)
        free = interval(network, paths.mean, paths.width, start.last)
        values = torch.cat([truth[None], carried[None], free, torch.cat(forced, dim=1)])
        logits = torch.stack([network.logit(moment) for moment in moments[1:]])
        risks = twin.calibrated(paths.logits).sigmoid().mean(-1), twin.calibrated(logits).sigmoid()
        return values.cpu().numpy()[:, at][..., vitals], torch.stack(risks).cpu().numpy()[:, at]

    chunks = each_chunk(work, network, stays, rows, PATHS, "Scoring forecasts")
    values, risks = (np.concatenate(part, 2, dtype=float) for part in zip(*chunks, strict=True))
    stay, names = stays.stay_of_row[rows], [measured[index].name for index in vitals]
    patient = stays.patients.rank("dense").to_numpy()[stay]
    return [
        evaluate_horizon(
            step, names, values[:, k], _labels(stays, rows, step), risks[:, k], patient, resamples
        )
        for k, step in enumerate(HORIZONS)
    ]


def _labels(stays: Stays, rows: np.ndarray, step: int) -> np.ndarray:
    """So many steps after each row, and NaN past the stay's end."""
    last = rows + stays.steps_after(rows)
    labelled = last if stays.target.kind == "stay" else np.minimum(rows + step, last)
    return np.where(rows + step <= last, stays.labels[labelled], np.nan)
