"""Run a twin freely: give doses, draw the next values, measure some, and feed those back.

The random numbers are drawn beforehand, so that two plans can share them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from secondsite.learners.twin.distributions import Care, Values
from secondsite.learners.twin.encoding import compress, expand
from secondsite.learners.twin.network import TwinNetwork, TwinState


@dataclass(frozen=True)
class PathNoise:
    """The draws for H steps, from O origins, along P paths. An axis of length 1 is shared."""

    values: Tensor  # (H, O, P, M) standard normal, for the next values
    measuring: Tensor  # (H, O, P, M) uniform, for whether each is measured
    treating: Tensor  # (H, O, P, A) uniform, for whether each treatment is given
    dosing: Tensor  # (H, O, P, A) standard normal, for its dose
    known: Tensor | None = None  # (H, O, 1, M) true where `values` was inferred from a record


def paired_draws(network: TwinNetwork, steps: int, origins: int) -> PathNoise:
    """Return the draws for training, which come from torch's generator.

    Each origin gets four paths: two independent ones, and then both again with the opposite noise.
    """
    measured, given = len(network.scaling.measured), len(network.scaling.given)
    shape, device = (steps, origins, 2), network.mask.device
    z, dosing = (torch.randn(*shape, size, device=device) for size in (measured, given))
    measuring, treating = (torch.rand(*shape, size, device=device) for size in (1, given))
    halves = (z, -z), (measuring, measuring), (treating, 1 - treating), (dosing, -dosing)
    return PathNoise(*(torch.cat(pair, dim=2) for pair in halves))


def shared_draws(network: TwinNetwork, steps: int, paths: int, seed: int) -> PathNoise:
    """Return draws that all origins share, so that no forecast depends on the other stays.

    A step's draws do not depend on the horizon either. Paths come in pairs with opposite noise, and
    each variable's noise is made uncorrelated between steps. Where the twin is linear, the mean and
    the spread of the paths therefore have no sampling error. A single draw decides everything that
    is measured at a step, because laboratory tests are ordered together.
    """
    pairs, given = (paths + 1) // 2, len(network.scaling.given)
    mixing = _square_root(network.correlation.cpu().double().numpy())
    values = np.empty((steps, pairs, len(mixing)))
    measuring, treating, dosing = [], [], []
    for step in range(steps):
        rng = np.random.default_rng([seed, step])
        z = rng.normal(size=values.shape[1:]) @ mixing
        earlier = values[step - step % pairs : step]
        z -= (earlier * (earlier * z).mean(1, keepdims=True)).sum(0)
        values[step] = z / np.sqrt(np.mean(z**2, axis=0))
        measuring.append(np.tile(_stratified(pairs, 1, rng), (2, 1))[:paths])
        treating.append(_stratified(paths, given, rng))
        dosing.append(rng.normal(size=(paths, given)))
    arrays = np.concatenate([values, -values], axis=1)[:, :paths], measuring, treating, dosing
    return PathNoise(*(torch.from_numpy(np.array(a)[:, None]).to(network.bounds) for a in arrays))


def _stratified(count: int, columns: int, rng: np.random.Generator) -> np.ndarray:
    """Return uniform draws, with one in each of `count` equal parts of (0, 1) in every column."""
    ranks = rng.random((count, columns)).argsort(0)
    return (ranks + rng.random((count, columns))) / count


def _square_root(correlation: np.ndarray) -> np.ndarray:
    """Return the square root of a correlation matrix, after raising eigenvalues that are too low.

    Each pair of variables was estimated on different rows, so the matrix may not be positive
    definite.
    """
    np.fill_diagonal(correlation, 1)
    if np.count_nonzero(correlation) == len(correlation):  # it is the identity until calibrated
        return correlation
    sizes, axes = np.linalg.eigh(correlation)
    return (axes * np.sqrt(sizes.clip(0.01))) @ axes.T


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
    start = expand(origin.inputs.last.detach())[:, None] + len(plan) * scaling.tick
    low, high = torch.minimum(low, start) - RANGE_MARGIN, torch.maximum(high, start) + RANGE_MARGIN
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
