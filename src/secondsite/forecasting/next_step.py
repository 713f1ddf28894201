"""Score a twin's forecast of the next step against persistence, which repeats the last value."""

from dataclasses import dataclass

import numpy as np
import torch

from secondsite.disclosure import is_small
from secondsite.learners.twin.encoding import expand
from secondsite.learners.twin.model import TwinModel
from secondsite.learners.twin.photographs import is_image_state
from secondsite.metrics.bootstrap import Draws, Statistic, resample, weighted_sums
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.publishing import HIDDEN
from secondsite.sites.records.stays import Stays

NO_PAIR = "nothing is measured twice"


@dataclass(frozen=True)
class NextStep:
    """The errors one step ahead, as pairs of the twin's and that of persistence."""

    latent_mse: tuple[Estimate, Estimate]
    vital_rmse: dict[str, tuple[Estimate, Estimate]]  # in each vital's own units

    def measures(self) -> dict[str, Estimate]:
        """Return the errors under their names in metrics.json."""
        flat = dict(zip(("latent_mse", "latent_persistence_mse"), self.latent_mse, strict=True))
        for name, (twin, carried) in self.vital_rmse.items():
            flat |= {f"next_rmse_{name}": twin, f"carried_rmse_{name}": carried}
        return flat


def next_step_errors(twin: TwinModel, stays: Stays) -> NextStep:
    """Return the mean squared error of the next state, and the RMSE of each vital.

    An error that rests on a small count of patients is withheld.
    """
    stays = stays.trainable()
    names, sums = _sums(twin, stays)

    def means(at: int, power: float) -> tuple[Estimate, Estimate]:
        patients = stays.patients.filter(sums[:, at, 2] > 0).n_unique()
        few = is_small(patients, stays.limits.min_cell_count)
        return (HIDDEN, HIDDEN) if few else _means(sums[:, at].sum(0), power)

    return NextStep(means(0, 1.0), {name: means(at, 0.5) for at, name in enumerate(names, 1)})


def next_step_draws(twin: TwinModel, stays: Stays, resamples: int, seed: int) -> dict[str, Draws]:
    """Return the errors one step ahead for each bootstrap resample of the patients.

    `vital_mse` is the twin's MSE divided by that of persistence, averaged over the vitals.
    """
    stays = stays.trainable()
    names, sums = _sums(twin, stays)
    patients, patient = np.unique(stays.patients.to_numpy(), return_inverse=True)
    totals = weighted_sums(patient, list(sums.reshape(len(sums), 3 * (1 + len(names))).T))
    varying = np.flatnonzero(sums[:, 1:, 1].any(0))

    def compute(counts: np.ndarray) -> dict[str, np.ndarray]:
        ours, persistence, count = totals(counts).reshape(1 + len(names), 3, -1).transpose(1, 0, 2)
        found = {
            "latent_mse": ours[0] / count[0],
            "latent_persistence_mse": persistence[0] / count[0],
        }
        found["vital_mse"] = (ours / persistence)[1 + varying].sum(0) / np.float64(len(varying))
        errors = np.sqrt(ours / count)[1:]
        return found | {f"next_rmse_{name}": own for name, own in zip(names, errors, strict=True)}

    draws = resample([Statistic(compute)], len(patients), resamples, seed)
    return {key: Draws(own.values, NO_PAIR) for key, own in draws.items()}


@torch.no_grad()
def _sums(twin: TwinModel, stays: Stays) -> tuple[list[str], np.ndarray]:
    """Return the names of the vitals, and the sums of squared errors in each of S stays.

    The sums have shape (S, 1 + vitals, 3). The second axis has the state and then each vital. The
    third has the twin's squared error, that of persistence, and the number of steps. A vital is
    scored at each step at which it is measured, if it was also measured before.
    """
    network, scaling = twin.network, twin.network.scaling
    measured = [variable for variable in network.variables if not variable.treatment]
    vitals = [at for at, v in enumerate(measured) if v.vital and not is_image_state(v.name)]
    sums, stay = np.zeros((len(stays), 1 + len(vitals), 3)), stays.stay_of_row
    for batch, twin_state in twin.passes(stays):
        inputs, state, real = twin_state.inputs, twin_state.state, batch.real[1:]
        doses = scaling.scale_doses(batch.values[..., scaling.given])
        following = network.next_state(twin_state, doses, batch.hours).mean
        predicted = torch.stack([following[:-1], state[:-1]])
        latent = torch.cat([(predicted - state[1:]).square().mean(-1), real[None]]) * real

        truth = batch.values[1:, :, scaling.measured[vitals]].nan_to_num()
        scored = (inputs.fresh[1:] * inputs.recency[:-1])[..., vitals] > 0
        forecast = network.next_values(twin_state, doses, batch.hours).mean
        predicted = scaling.in_units(torch.stack([forecast, expand(inputs.last)]))[
            :, :-1, :, vitals
        ]
        errors = ((predicted - truth) * scored).cpu().double().square()
        both = torch.cat([latent.cpu()[..., None], torch.cat([errors, scored[None].cpu()])], dim=-1)
        sums[stay[batch.rows[: real.shape[1]]]] = both.sum(1).permute(1, 2, 0).numpy()
    return [measured[index].name for index in vitals], sums


def _means(sums: np.ndarray, power: float) -> tuple[Estimate, Estimate]:
    """Return the mean squared errors of the twin and of persistence, raised to `power`."""
    twin, persistence, count = sums.tolist()
    if not count:
        return (Estimate(None, reason=NO_PAIR),) * 2
    return Estimate((twin / count) ** power), Estimate((persistence / count) ** power)
