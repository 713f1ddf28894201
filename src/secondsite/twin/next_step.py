"""How well a twin predicts the next step, beside simply repeating the last."""

from dataclasses import dataclass

import numpy as np
import torch

from secondsite.data.stays import Stays
from secondsite.evidence.estimate import Estimate
from secondsite.twin.encoding import expand
from secondsite.twin.model import Twin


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


@torch.no_grad()
def next_step_errors(twin: Twin, stays: Stays) -> NextStep:
    """A vital is scored at each step where it is measured and was measured before."""
    network, scaling, stays = twin.network, twin.network.scaling, stays.until_cutoff()
    measured = [variable for variable in network.variables if not variable.treatment]
    vitals = [index for index, variable in enumerate(measured) if variable.vital]
    latent, observed = np.zeros(3), np.zeros((3, len(vitals)))  # twin, persistence, count
    for batch, moment in twin.passes(stays):
        inputs, state, real = moment.inputs, moment.state, batch.real[1:]
        doses = scaling.scale_doses(batch.values[..., scaling.given])
        guesses = torch.stack([network.next_state(moment, doses).mean[:-1], state[:-1]])
        errors = (guesses - state[1:]).square().mean(-1)
        latent += (torch.cat([errors, real[None]]) * real).sum((1, 2)).cpu().numpy()

        truth = batch.values[1:, :, scaling.measured[vitals]].nan_to_num()
        scored = (inputs.fresh[1:] * inputs.recency[:-1])[..., vitals] > 0
        forecast = network.next_values(moment, doses).mean
        guesses = scaling.in_units(torch.stack([forecast, expand(inputs.last)]))[:, :-1, :, vitals]
        errors = ((guesses - truth) * scored).cpu().double().square()
        observed += torch.cat([errors, scored[None].cpu()]).sum((1, 2)).numpy()
    return NextStep(
        _means(latent, 1.0),
        {measured[v].name: _means(sums, 0.5) for v, sums in zip(vitals, observed.T, strict=True)},
    )


def _means(sums: np.ndarray, power: float) -> tuple[Estimate, Estimate]:
    twin, persistence, count = sums.tolist()
    if not count:
        return (Estimate(None, reason="no stay has two measurements"),) * 2
    return Estimate((twin / count) ** power), Estimate((persistence / count) ** power)
