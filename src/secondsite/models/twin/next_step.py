"""How well a twin predicts the next step, beside simply repeating the last."""

from dataclasses import dataclass

import numpy as np
import torch

from secondsite.data.stays.stays import Stays
from secondsite.evidence.bootstrap import Draws, Statistic, resample, summer
from secondsite.evidence.estimate import Estimate
from secondsite.models.twin.encoding import expand
from secondsite.models.twin.model import Twin

NO_PAIR = "no stay has two measurements"


@dataclass(frozen=True)
class NextStep:
    """Each entry is the twin's error and that of persistence, on the same steps."""

    latent_mse: tuple[Estimate, Estimate]
    vital_rmse: dict[str, tuple[Estimate, Estimate]]  # in each vital's own units

    def measures(self) -> dict[str, Estimate]:
        """Under their names in metrics.json."""
        flat = dict(zip(("latent_mse", "latent_persistence_mse"), self.latent_mse, strict=True))
        for name, (twin, carried) in self.vital_rmse.items():
            flat |= {f"next_rmse_{name}": twin, f"carried_rmse_{name}": carried}
        return flat


def next_step_errors(twin: Twin, stays: Stays) -> NextStep:
    names, sums = _sums(twin, stays.trainable())
    latent, *vitals = sums.sum(0)
    errors = {name: _means(own, 0.5) for name, own in zip(names, vitals, strict=True)}
    return NextStep(_means(latent, 1.0), errors)


def next_step_draws(twin: Twin, stays: Stays, resamples: int, seed: int) -> dict[str, Draws]:
    """The same over resamples of patients. `vital_mse` is the mean over vitals of the twin's MSE
    as a share of that of persistence."""
    stays = stays.trainable()
    names, sums = _sums(twin, stays)
    patients, patient = np.unique(stays.patients.to_numpy(), return_inverse=True)
    totals = summer(patient, list(sums.reshape(len(sums), 3 * (1 + len(names))).T))
    varying = np.flatnonzero(sums[:, 1:, 1].any(0))

    def compute(counts: np.ndarray) -> dict[str, np.ndarray]:
        ours, plain, count = totals(counts).reshape(1 + len(names), 3, -1).transpose(1, 0, 2)
        found = {"latent_mse": ours[0] / count[0], "latent_persistence_mse": plain[0] / count[0]}
        found["vital_mse"] = (ours / plain)[1 + varying].sum(0) / np.float64(len(varying))
        errors = np.sqrt(ours / count)[1:]
        return found | {f"next_rmse_{name}": own for name, own in zip(names, errors, strict=True)}

    draws = resample([Statistic(compute)], len(patients), resamples, seed)
    return {key: Draws(own.values, NO_PAIR) for key, own in draws.items()}


@torch.no_grad()
def _sums(twin: Twin, stays: Stays) -> tuple[list[str], np.ndarray]:
    """The vitals; and (S, 1 + vitals, 3): in each stay, for the state and then each vital, the
    twin's squared error, that of persistence, and their count. A vital is scored at each step where
    it is measured and was measured before."""
    network, scaling = twin.network, twin.network.scaling
    measured = [variable for variable in network.variables if not variable.treatment]
    vitals = [index for index, variable in enumerate(measured) if variable.vital]
    sums, stay = np.zeros((len(stays), 1 + len(vitals), 3)), stays.stay_of_row
    for batch, moment in twin.passes(stays):
        inputs, state, real = moment.inputs, moment.state, batch.real[1:]
        doses = scaling.scale_doses(batch.values[..., scaling.given])
        guesses = torch.stack([network.next_state(moment, doses).mean[:-1], state[:-1]])
        latent = torch.cat([(guesses - state[1:]).square().mean(-1), real[None]]) * real

        truth = batch.values[1:, :, scaling.measured[vitals]].nan_to_num()
        scored = (inputs.fresh[1:] * inputs.recency[:-1])[..., vitals] > 0
        forecast = network.next_values(moment, doses).mean
        guesses = scaling.in_units(torch.stack([forecast, expand(inputs.last)]))[:, :-1, :, vitals]
        errors = ((guesses - truth) * scored).cpu().double().square()
        both = torch.cat([latent.cpu()[..., None], torch.cat([errors, scored[None].cpu()])], dim=-1)
        sums[stay[batch.rows[: real.shape[1]]]] = both.sum(1).permute(1, 2, 0).numpy()
    return [measured[index].name for index in vitals], sums


def _means(sums: np.ndarray, power: float) -> tuple[Estimate, Estimate]:
    twin, persistence, count = sums.tolist()
    if not count:
        return (Estimate(None, reason=NO_PAIR),) * 2
    return Estimate((twin / count) ** power), Estimate((persistence / count) ** power)
