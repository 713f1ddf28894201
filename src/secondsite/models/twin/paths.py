"""Many paths from each origin, gathered. Forecasts and plans are made of these."""

from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from secondsite.models.twin.draws import PathNoise
from secondsite.models.twin.encoding import expand
from secondsite.models.twin.network import TwinNetwork
from secondsite.models.twin.origins import Origins
from secondsite.models.twin.rollout import as_recorded, roll

PATHS = 100
TAIL = 0.05  # outside an interval, on each side
RARE = 0.05  # a plan is rare if usual care makes one of its choices less often
NORMAL_BOUND = NormalDist().inv_cdf(1 - TAIL)


@dataclass(frozen=True)
class Paths:
    """H steps from O origins, along P paths."""

    values: Tensor  # (H, O, P, M) standard
    mean: Tensor  # (H, O, M) standard, as is the next
    width: Tensor  # (H, O, M) about a standard deviation
    logits: Tensor  # (H, O, P) of the risk, before calibration
    doses: Tensor  # (H, O, P, A) scaled
    chance: Tensor  # (H, O, A) that usual care would give the planned dose; 1 where it is open


def run_paths(network: TwinNetwork, origins: Origins, plan: Tensor, draws: PathNoise) -> Paths:
    """`plan` (H, O or 1, A) holds scaled doses, and NaN for usual care."""
    steps = []
    followed = roll(network, origins.moment, as_recorded(plan, origins.doses), draws)
    for at, (planned, step) in enumerate(zip(plan, followed, strict=True)):
        # The last draw is averaged out exactly, which leaves less to the number of paths.
        means, width = step.expected.mean, step.expected.width
        if draws.known is not None:
            means, width = (
                torch.where(draws.known[at], step.values, means),
                width * ~draws.known[at],
            )
        mean = means.mean(1)
        variance = ((means - mean[:, None]).square() + width.square()).mean(1)
        chance = torch.where(planned.isnan(), 1, step.care.chance(step.doses).mean(1))
        logits = network.logit(step.moment)
        steps.append((step.values, mean, variance.sqrt(), logits, step.doses, chance))
    return Paths(*map(torch.stack, zip(*steps, strict=True)))


def over_paths(values: Tensor) -> Tensor:
    """(3, ..., X) the mean and the interval of values (..., P, X)."""
    ordered, outside = values.sort(-2).values, int(TAIL * values.shape[-2])
    return torch.stack([values.mean(-2), ordered[..., outside, :], ordered[..., -1 - outside, :]])


def around_mean(triple: Tensor) -> Tensor:
    """An interval of very skewed paths is widened to hold their mean."""
    return torch.stack([triple[0], triple.amin(0), triple.amax(0)])


def interval(
    network: TwinNetwork, mean: Tensor, width: Tensor, last: Tensor, calibrated: bool = True
) -> Tensor:
    """(3, H, O, M) the mean and its bounds in the variables' own units, from step 1 on.
    `last` (O, M) are the origins' scaled values."""
    bounds = network.bounds[:, : len(mean), None] * calibrated
    normal = bounds.new_tensor([-NORMAL_BOUND, NORMAL_BOUND]).view(2, 1, 1, 1)
    ends = mean + torch.where(bounds == 0, normal, bounds) * width
    return within_range(network, torch.cat([mean[None], ends]), last)


def within_range(network: TwinNetwork, standard: Tensor, last: Tensor) -> Tensor:
    """In own units, and no further out than any value in training or the origin's own."""
    scaling = network.scaling
    values, own = scaling.in_units(standard), scaling.in_units(expand(last))
    low, high = torch.minimum(scaling.range[0], own), torch.maximum(scaling.range[1], own)
    return torch.where(scaling.dynamic, values.clamp(low, high), values)
