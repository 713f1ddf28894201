"""Run a twin freely: give doses, draw the next values, measure some, and feed those back."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from secondsite.learners.twin.distributions import Care, Values
from secondsite.learners.twin.draws import PathNoise
from secondsite.learners.twin.encoding import compress, expand
from secondsite.learners.twin.network import TwinNetwork, TwinState

RANGE_MARGIN = 2.0  # a path may go this many spreads beyond the range of training and its origin


@dataclass(frozen=True)
class PathStep:
    """One step of P paths from each of O origins. Every tensor has shape (O, P, ·)."""

    care: Care  # what usual care would have given just before this step
    doses: Tensor  # what was given, scaled
    expected: Values  # the distribution from which the values were drawn
    values: Tensor  # the standard values, whether or not they were measured
    twin_state: TwinState


def roll(
    network: TwinNetwork,
    origin: TwinState,
    plan: Tensor,
    draws: PathNoise,
    hours: Tensor | None = None,
) -> Iterator[PathStep]:
    """Yield each step of the paths that start from the states `origin` (O, ·).

    `plan` (H, O, A) holds scaled doses, and NaN where usual care decides. `hours` (H, O) are the
    lengths of the steps of a twin of visits, which by default are its usual gap.
    """
    scaling, paths = network.scaling, draws.values.shape[2]
    low, high = scaling.standard(scaling.range)
    own = expand(origin.inputs.last.detach())[:, None] + len(plan) * scaling.tick
    low, high = torch.minimum(low, own) - RANGE_MARGIN, torch.maximum(high, own) + RANGE_MARGIN
    twin_state = origin.map(lambda t: t[:, None].expand(-1, paths, *t.shape[1:]))
    for at, planned in enumerate(plan[:, :, None]):
        with torch.no_grad():
            care = network.usual_doses(twin_state)
            usual = care.doses(draws.treating[at], draws.dosing[at])
            measured = draws.measuring[at] < network.usual_measuring(twin_state).sigmoid()
        doses = torch.where(planned.isnan(), usual, planned)
        gap = None if hours is None else hours[at, :, None]
        expected = network.next_values(twin_state, doses, gap)
        values = expected.value(draws.values[at])
        if draws.known is None:  # a real record may leave the range, so it is not clipped
            values = values.clamp(low, high)
        seen = (measured & scaling.dynamic) | ((twin_state.inputs.fresh > 0) & ~scaling.dynamic)
        twin_state = network.advance(twin_state, doses, compress(values), seen, gap)
        yield PathStep(care, doses, expected, values, twin_state)


def as_recorded(plan: Tensor, doses: Tensor) -> Tensor:
    """Fill the open doses of a plan's first step with the `doses` (O, A) in the origin's row.

    That row is known, so usual care just before step 1 is what was really given.
    """
    first = torch.where(plan[0].isnan(), doses, plan[0])
    return torch.cat([first[None], plan[1:].expand(-1, *first.shape)])


def usual_care(network: TwinNetwork, steps: int) -> Tensor:
    """Return the plan (H, 1, A) that leaves every dose to usual care."""
    return network.bounds.new_full((steps, 1, len(network.scaling.given)), torch.nan)
