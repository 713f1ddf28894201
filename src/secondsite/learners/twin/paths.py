"""Simulate many paths from each origin, and summarise them for forecasts and plans."""

from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from secondsite.learners.twin.draws import PathNoise
from secondsite.learners.twin.encoding import expand
from secondsite.learners.twin.gaps import gap_band
from secondsite.learners.twin.network import TwinNetwork
from secondsite.learners.twin.origins import Origins
from secondsite.learners.twin.rollout import as_recorded, roll

PATHS = 100
TAIL = 0.05  # the share of values that falls outside an interval on each side
RARE = 0.05  # a plan is rare if usual care makes one of its choices less often than this
NORMAL_BOUND = NormalDist().inv_cdf(1 - TAIL)


@dataclass(frozen=True)
class Paths:
    """The result of simulating H steps from O origins, along P paths."""

    values: Tensor  # (H, O, P, M) each path's standard values
    mean: Tensor  # (H, O, M) their expected value
    width: Tensor  # (H, O, M) about one standard deviation of them
    logits: Tensor  # (H, O, P) the logits of the risk, before calibration
    doses: Tensor  # (H, O, P, A) the scaled doses
    chance: Tensor  # (H, O, A) how likely usual care is to give the planned dose; 1 if none is set


def run_paths(
    network: TwinNetwork,
    origins: Origins,
    plan: Tensor,
    draws: PathNoise,
    hours: Tensor | None = None,
) -> Paths:
    """Simulate the paths under a plan (H, O or 1, A) of scaled doses, with NaN for usual care."""
    steps = []
    followed = roll(network, origins.twin_state, as_recorded(plan, origins.doses), draws, hours)
    for at, (planned, step) in enumerate(zip(plan, followed, strict=True)):
        # This step's noise is averaged out by formula, so that fewer paths are needed.
        means, width = step.expected.mean, step.expected.width
        if draws.known is not None:
            means = torch.where(draws.known[at], step.values, means)
            width = width * ~draws.known[at]
        mean = means.mean(1)
        variance = ((means - mean[:, None]).square() + width.square()).mean(1)
        chance = torch.where(planned.isnan(), 1, step.care.chance(step.doses).mean(1))
        logits = network.logit(step.twin_state)
        steps.append((step.values, mean, variance.sqrt(), logits, step.doses, chance))
    return Paths(*map(torch.stack, zip(*steps, strict=True)))


def over_paths(values: Tensor) -> Tensor:
    """Summarise values (..., P, X) over the paths as their mean and interval, (3, ..., X)."""
    ordered, outside = values.sort(-2).values, int(TAIL * values.shape[-2])
    return torch.stack([values.mean(-2), ordered[..., outside, :], ordered[..., -1 - outside, :]])


def around_mean(triple: Tensor) -> Tensor:
    """Widen an interval to include its mean, which may lie outside if the paths are very skewed."""
    return torch.stack([triple[0], triple.amin(0), triple.amax(0)])


def interval(
    network: TwinNetwork,
    mean: Tensor,
    width: Tensor,
    last: Tensor,
    calibrated: bool = True,
    ahead: Tensor | None = None,
) -> Tensor:
    """Return the mean, lower and upper bound (3, H, O, M) in the variables' own units.

    `mean` and `width` begin at step 1, and `last` (O, M) holds the origins' scaled values. The
    bounds are those of a normal distribution wherever the twin has not been calibrated, and
    everywhere if `calibrated` is false. A twin of visits chooses them by the hours `ahead` (H, O).
    """
    bounds = network.bounds[:, : len(mean), None]
    if ahead is not None:
        bounds = network.bounds[:, gap_band(ahead.to(mean) / network.settings.usual_gap)]
    if not calibrated:
        bounds = torch.zeros_like(bounds)
    normal = bounds.new_tensor([-NORMAL_BOUND, NORMAL_BOUND]).view(2, 1, 1, 1)
    ends = mean + torch.where(bounds == 0, normal, bounds) * width
    return within_range(network, torch.cat([mean[None], ends]), last)


def within_range(network: TwinNetwork, standard: Tensor, last: Tensor) -> Tensor:
    """Convert standard values to their own units, and clip them to a plausible range.

    That is the variable's plausible range, widened to include the origin's own value.
    """
    scaling = network.scaling
    values, own = scaling.in_units(standard), scaling.in_units(expand(last))
    low, high = torch.minimum(scaling.range[0], own), torch.maximum(scaling.range[1], own)
    return torch.where(scaling.dynamic, values.clamp(low, high), values)
