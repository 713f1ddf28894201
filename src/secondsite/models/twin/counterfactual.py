"""Follow what really happened after an origin, and infer the noise that made it happen."""

from collections.abc import Iterator

import torch
from torch import Tensor

from secondsite.models.twin.draws import PathNoise
from secondsite.models.twin.encoding import compress
from secondsite.models.twin.network import TwinNetwork, TwinState
from secondsite.models.twin.origins import ObservedFuture


def teacher_forced(
    network: TwinNetwork, moment: TwinState, facts: ObservedFuture
) -> Iterator[TwinState]:
    """The twin at the origin, and then at each step of the real record."""
    yield moment
    for doses, standard, measured in zip(facts.doses, facts.standard, facts.measured, strict=True):
        moment = network.advance(moment, doses, compress(standard), measured)
        yield moment


def inferred_draws(
    network: TwinNetwork, origin: TwinState, facts: ObservedFuture, fresh: PathNoise
) -> PathNoise:
    """Draws under which usual care repeats the record. `fresh` ones fill in what the record leaves
    open: the values that nobody measured, and all after the stay's end."""
    steps, moments = [], teacher_forced(network, origin, facts)
    recorded = torch.cat([torch.ones_like(facts.real[:1]), facts.real])[:, :, None, None]
    for at, moment in zip(range(len(facts.real)), moments, strict=False):
        doses, known = facts.doses[at], facts.measured[at] & network.scaling.dynamic
        care, given = network.usual_doses(moment), doses != 0
        z = network.next_values(moment, doses).noise(facts.standard[at])
        measuring = _uniform(fresh.measuring[at], network.usual_measuring(moment), known)
        start, length = care.span_of(doses)
        treating = start[:, None] + length[:, None] * fresh.treating[at]
        dosing = (doses - care.dose.mean) / care.dose.log_sd.exp()
        steps.append(
            (
                torch.where(known[:, None], z[:, None], fresh.values[at]),
                torch.where(recorded[at + 1], measuring, fresh.measuring[at]),
                torch.where(recorded[at], treating, fresh.treating[at]),
                torch.where(given[:, None], dosing[:, None], fresh.dosing[at]),
                known[:, None],
            )
        )
    return PathNoise(*map(torch.stack, zip(*steps, strict=True)))


def _uniform(u: Tensor, logit: Tensor, happened: Tensor) -> Tensor:
    """A uniform draw, given whether it fell under the chance."""
    chance = logit.sigmoid()[:, None]
    return torch.where(happened[:, None], u * chance, chance + u * (1 - chance))
