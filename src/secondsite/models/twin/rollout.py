"""Free-running paths: treat, draw the next values, measure some, and feed those back."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from secondsite.models.twin.distributions import Care, Values
from secondsite.models.twin.draws import PathNoise
from secondsite.models.twin.encoding import compress, expand
from secondsite.models.twin.network import TwinNetwork, TwinState

MARGIN = 2.0  # spreads by which a path may leave the range of training and of its own origin


@dataclass(frozen=True)
class Step:
    """One step of P paths from each of O origins: every tensor is (O, P, ·)."""

    care: Care  # what usual care would have given on the way here
    doses: Tensor  # what was given, scaled
    expected: Values
    values: Tensor  # standard, whether or not they were measured
    moment: TwinState


def roll(network: TwinNetwork, origin: TwinState, plan: Tensor, draws: PathNoise) -> Iterator[Step]:
    """From origins (O, ·), under the scaled doses of `plan` (H, O, A); NaN there is usual care."""
    scaling, paths = network.scaling, draws.values.shape[2]
    low, high = scaling.standard(scaling.range)
    own = expand(origin.inputs.last.detach())[:, None] + len(plan) * scaling.tick
    low, high = torch.minimum(low, own) - MARGIN, torch.maximum(high, own) + MARGIN
    moment = origin.map(lambda t: t[:, None].expand(-1, paths, *t.shape[1:]))
    for at, planned in enumerate(plan[:, :, None]):
        with torch.no_grad():
            care = network.usual_doses(moment)
            usual = care.doses(draws.treating[at], draws.dosing[at])
            measured = draws.measuring[at] < network.usual_measuring(moment).sigmoid()
        doses = torch.where(planned.isnan(), usual, planned)
        expected = network.next_values(moment, doses)
        values = expected.value(draws.values[at])
        if draws.known is None:  # a record may go where training never did
            values = values.clamp(low, high)
        seen = (measured & scaling.dynamic) | ((moment.inputs.fresh > 0) & ~scaling.dynamic)
        moment = network.advance(moment, doses, compress(values), seen)
        yield Step(care, doses, expected, values, moment)


def as_recorded(plan: Tensor, doses: Tensor) -> Tensor:
    """The origin's row is seen, so usual care on the way to step 1 is the `doses` (O, A) in it."""
    first = torch.where(plan[0].isnan(), doses, plan[0])
    return torch.cat([first[None], plan[1:].expand(-1, *first.shape)])


def usual_care(network: TwinNetwork, steps: int) -> Tensor:
    """(H, 1, A) the plan that leaves everything open."""
    return network.bounds.new_full((steps, 1, len(network.scaling.given)), torch.nan)
