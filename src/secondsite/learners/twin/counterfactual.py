"""Follow what really happened after an origin, and infer the random draws that would explain it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from secondsite.learners.twin.draws import PathNoise
from secondsite.learners.twin.encoding import compress
from secondsite.learners.twin.network import TwinNetwork, TwinState
from secondsite.learners.twin.origins import ObservedFuture


def teacher_forced(
    network: TwinNetwork, twin_state: TwinState, future: ObservedFuture
) -> Iterator[TwinState]:
    """Yield the twin's state at the origin, and then after each step of the real record."""
    yield twin_state
    for at, doses in enumerate(future.doses):
        values = compress(future.standard[at])
        twin_state = network.advance(twin_state, doses, values, future.measured[at], future.gap(at))
        yield twin_state


def inferred_draws(
    network: TwinNetwork, origin: TwinState, future: ObservedFuture, fresh: PathNoise
) -> PathNoise:
    """Return the draws under which a path of usual care would repeat the record.

    The `fresh` draws fill in what the record leaves open: the values that nobody measured, and
    everything after the end of the stay.
    """
    steps, twin_states = [], teacher_forced(network, origin, future)
    recorded = torch.cat([torch.ones_like(future.real[:1]), future.real])[:, :, None, None]
    for at, twin_state in zip(range(len(future.real)), twin_states, strict=False):
        doses, known = future.doses[at], future.measured[at] & network.scaling.dynamic
        care, given = network.usual_doses(twin_state), doses != 0
        z = network.next_values(twin_state, doses, future.gap(at)).noise(future.standard[at])
        measuring = _uniform(fresh.measuring[at], network.usual_measuring(twin_state), known)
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
    """Map the uniform draws `u` into the part of (0, 1) that agrees with what `happened`.

    An event happens when its draw falls below the probability that `logit` gives.
    """
    chance = logit.sigmoid()[:, None]
    return torch.where(happened[:, None], u * chance, chance + u * (1 - chance))
