"""Run a twin freely along many paths, and summarise them for forecasts and plans.

A path gives doses, draws the next values, measures some, and feeds those back. Its random numbers
are drawn beforehand, so that two plans can share them.

In order: the draws and the steps, the rows from which paths start, the paths' intervals, and the
draws that would explain a real record.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from operator import attrgetter, itemgetter
from statistics import NormalDist
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from secondsite.learners.twin.batches import (
    PREDICTION_STEPS,
    WIDE_VARIABLES,
    fitting,
    hours_after,
    load_batch,
    pack,
)
from secondsite.learners.twin.compiled import CompiledSteps
from secondsite.learners.twin.encoding import Inputs, compress, expand
from secondsite.learners.twin.layers import (
    Care,
    Values,
    gap_band,
    gap_features,
    gap_ratio,
)
from secondsite.learners.twin.network import TwinNetwork, TwinState
from secondsite.parallel import ahead
from secondsite.progress import progress
from secondsite.sites.records.stays import Stays
from secondsite.training.devices import device_of, one_thread


@dataclass(frozen=True)
class PathNoise:
    """The draws for H steps, from O origins, along P paths. An axis of length 1 is shared."""

    values: Tensor  # (H, O, P, M) standard normal, for the next values
    measuring: Tensor  # (H, O, P, M) uniform, for whether each is measured
    treating: Tensor  # (H, O, P, A) uniform, for whether each treatment is given
    dosing: Tensor  # (H, O, P, A) standard normal, for its dose
    known: Tensor | None = None  # (H, O, 1, M) true where `values` was inferred from a record
    # (H, P, A, M + 1) what the twin misses of a dose's effect, by the steps since; see `Correction`
    correction: Tensor | None = None
    gap_slope: Tensor | None = None  # (P, A, M + 1) its change at lag 0 with the log of a gap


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


def paths_for(steps: int, most: int) -> int:
    """Return how many paths give a good mean and width so far ahead. A pair for each step would be
    just enough for `shared_draws` to make the steps uncorrelated."""
    return min(4 * steps, most)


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
    twin_state: TwinState  # the next step may overwrite its inputs
    logit: Tensor | None  # (O, P) the risk's logit with any correction, if it was asked for


@dataclass
class TorchSteps:
    """One run of paths from `twin_state` (O, P, ·), within `limits` (2, O, 1, M)."""

    network: TwinNetwork
    twin_state: TwinState
    limits: Tensor

    def next_values(self, doses: Tensor, hours: Tensor | None) -> Values:
        return self.network.next_values(self.twin_state, doses, hours)

    def advance(
        self, doses: Tensor, hours: Tensor | None, expected: Values, z: Tensor, u: Tensor
    ) -> Tensor:
        """Return the values that the normal draws `z` give, and go on to the next state with those
        of them that the uniform draws `u` choose to measure."""
        network, before, dynamic = self.network, self.twin_state, self.network.scaling.dynamic
        values = expected.value(z).clamp(*self.limits)
        with torch.no_grad():
            measured = u < network.usual_measuring(before).sigmoid()
        seen = (measured & dynamic) | ((before.inputs.fresh > 0) & ~dynamic)
        self.twin_state = network.advance(before, doses, compress(values), seen, hours)
        return values

    def logit(self) -> Tensor:
        return self.network.logit(self.twin_state)


def roll(
    network: TwinNetwork,
    origin: TwinState,
    plan: Tensor,
    draws: PathNoise,
    hours: Tensor | None = None,
    recorded: Tensor | None = None,
    *,
    risk: bool = False,
) -> Iterator[PathStep]:
    """Yield each step of the paths that start from the states `origin` (O, ·).

    `plan` (H, O, A) holds scaled doses, and NaN where usual care decides. `hours` (H, O) are the
    lengths of the steps of a twin of visits, which by default are its usual gap.

    Any correction in `draws` applies to the plan's departures from usual care. In a counterfactual
    those are from the replayed doses, and at first from the `recorded` ones (O, A), since its draws
    hold whatever the twin misses of their effect.
    """
    departures: list[Tensor] = []  # the latest comes first
    scaling, paths = network.scaling, draws.values.shape[2]
    low, high = scaling.standard(scaling.range)
    start = expand(origin.inputs.last.detach())[:, None] + len(plan) * scaling.tick
    margin = RANGE_MARGIN if draws.known is None else math.inf  # a record may leave the range
    limits = torch.stack([torch.minimum(low, start) - margin, torch.maximum(high, start) + margin])
    first = origin.map(lambda t: t[:, None].expand(-1, paths, *t.shape[1:]))
    kind = CompiledSteps if CompiledSteps.can_run(network) else TorchSteps
    steps = kind(network, first, limits)
    for at, planned in enumerate(plan[:, :, None]):
        if at == 0 or len(scaling.given):
            with torch.no_grad():
                care = network.usual_doses(steps.twin_state)
                usual = care.doses(draws.treating[at], draws.dosing[at])
        doses = torch.where(planned.isnan(), usual, planned)
        gap = None if hours is None else hours[at, :, None]
        expected = steps.next_values(doses, gap)
        logit_shift: Tensor | float = 0.0
        if draws.correction is not None:
            unplanned = expected_doses(care) if draws.known is None else usual
            if at == 0 and recorded is not None and draws.known is not None:
                unplanned = recorded[:, None].expand_as(doses)
            departures.insert(0, (planned - unplanned).nan_to_num(0.0))
            shift = torch.einsum(
                "lopa,lpam->opm", torch.stack(departures), draws.correction[: at + 1]
            )
            if at:  # with no measurement since, the twin has not seen the last step's correction
                unseen = torch.einsum("opa,pam->opm", departures[1], draws.correction[0])
                shift[..., :-1] += unseen[..., :-1] * (1 - steps.twin_state.inputs.fresh)
            if draws.gap_slope is not None:
                log_gap = gap_features(gap_ratio(gap, network.settings.usual_gap, doses))[..., :1]
                shift += log_gap * torch.einsum("opa,pam->opm", departures[0], draws.gap_slope)
            expected = replace(expected, mean=expected.mean + expected.width * shift[..., :-1])
            logit_shift = shift[..., -1]
        values = steps.advance(doses, gap, expected, draws.values[at], draws.measuring[at])
        logit = steps.logit() + logit_shift if risk else None
        yield PathStep(care, doses, expected, values, steps.twin_state, logit)


def expected_doses(care: Care) -> Tensor:
    """Return the scaled doses that usual care gives on average."""
    return care.logit.sigmoid() * care.dose.mean.clamp(care.lowest, care.highest)


def as_recorded(plan: Tensor, doses: Tensor) -> Tensor:
    """Fill the open doses of a plan's first step with the `doses` (O, A) in the origin's row.

    That row is known, so usual care just before step 1 is what was really given.
    """
    first = torch.where(plan[0].isnan(), doses, plan[0])
    return torch.cat([first[None], plan[1:].expand(-1, *first.shape)])


def usual_care(network: TwinNetwork, steps: int) -> Tensor:
    """Return the plan (H, 1, A) that leaves every dose to usual care."""
    return network.bounds.new_full((steps, 1, len(network.scaling.given)), torch.nan)


CPU_PATHS, GPU_PATHS = 4096, 2**16  # paths in one chunk; a CPU's chunk must fit in its cache
FULL_SAMPLE_STAYS = 1000  # a smaller site gives a smaller sample of origins

R = TypeVar("R")


@dataclass(frozen=True)
class Origins:
    """The O rows from which paths start, with the twin's state at each."""

    index: np.ndarray  # (O,) their positions among all the origins that were asked for
    twin_state: TwinState  # (O, ·)
    doses: Tensor  # (O, A) the scaled doses that those rows record


@dataclass(frozen=True)
class ObservedFuture:
    """What really happened in the H steps after each of O origins."""

    real: Tensor  # (H, O) false after the stay's end
    standard: Tensor  # (H, O, M) the standard values; 0 where not measured
    measured: Tensor  # (H, O, M) true where a value was measured
    doses: Tensor  # (H, O, A) the scaled doses that were given just before each step
    hours: Tensor | None  # (H, O) from the visit before, NaN after the last; None on a grid

    def gap(self, step: int) -> Tensor | None:
        """Return the (O,) hours before one of the steps, if they are visits."""
        return None if self.hours is None else self.hours[step]


def sampled_origins(stays: Stays, most: int, steps: int) -> np.ndarray:
    """Return up to `most` random rows that have `steps` steps after them, in ascending order."""
    rows = np.flatnonzero(stays.steps_after(np.arange(len(stays.time))) >= steps)
    count = min(most, math.ceil(most * len(stays) / FULL_SAMPLE_STAYS))
    return np.sort(np.random.default_rng(0).permutation(rows)[:count])


def observed_future(
    network: TwinNetwork, stays: Stays, rows: np.ndarray, steps: int
) -> ObservedFuture:
    """Return the record of the `steps` steps that follow each of these rows."""
    scaling, names = network.scaling, network.names
    later = np.arange(steps + 1)[:, None]
    real = later <= stays.steps_after(rows)
    values = stays.aligned(names, rows + later * real)
    values[~real] = np.nan
    raw = torch.from_numpy(values).to(device_of(network))
    hours = hours_after(stays, rows + later * real, real, raw.device)
    return ObservedFuture(
        torch.from_numpy(real[1:]).to(raw.device),
        scaling.standard(raw[1:, :, scaling.measured]),
        scaling.scale(raw[1:])[1],
        scaling.scale_doses(raw[:-1, :, scaling.given]),
        None if hours is None else hours[:-1],
    )


def each_chunk(
    work: Callable[[Origins], R],
    network: TwinNetwork,
    stays: Stays,
    rows: np.ndarray,
    paths: int,
    label: str,
) -> Iterator[R]:
    """Yield the result of `work` for each chunk of the origins, in order.

    `rows` must be in ascending order. `paths` is the number of paths that `work` runs at once from
    each origin, which sets the size of a chunk. `label` names the progress bar.
    """
    on_cpu = device_of(network.eval()).type == "cpu"
    size = max(1, fitting(CPU_PATHS if on_cpu else GPU_PATHS, network) // paths)

    @torch.no_grad()
    def worked(origins: Origins) -> tuple[int, R]:
        return len(origins.index), work(origins)

    threaded = on_cpu and len(network.variables) <= WIDE_VARIABLES
    chunks = _chunks(network, stays, rows, size)
    with one_thread(), progress(label, len(rows)) as advance:
        for count, result in ahead(worked, chunks, None if threaded else 1):
            yield result
            advance(count)


@torch.no_grad()
def _chunks(network: TwinNetwork, stays: Stays, rows: np.ndarray, size: int) -> Iterator[Origins]:
    """Run the network over the stays, and yield the origins in chunks of at most `size`."""
    stay, lengths = np.searchsorted(stays.offsets, rows, side="right") - 1, stays.lengths
    steps = max(fitting(PREDICTION_STEPS, network), 16 * size)

    def read(indices: np.ndarray, among: np.ndarray) -> Origins:
        """Read these stays, and return those of the origins `among` that lie in them."""
        indices, index = np.sort(indices), among[np.isin(stay[among], indices)]
        batch = load_batch(stays, indices, network.names, device_of(network))
        at = rows[index] - stays.offsets[stay[index]], np.searchsorted(indices, stay[index])
        doses = network.scaling.scale_doses(batch.values[at][:, network.scaling.given])
        return Origins(index, network.read(batch.values, batch.hours).map(itemgetter(at)), doses)

    for first in range(0, len(rows), count := steps // 4 // size * size):
        among = np.arange(first, min(first + count, len(rows)))
        indices = np.unique(stay[among])
        if network.transition_module:  # its states share their batch's record, and cannot be joined
            groups: Iterable[Origins] = (
                read(part, among) for part in pack(indices, lengths, steps)
            )
        else:  # stays of similar lengths need little padding
            indices = indices[np.argsort(lengths[indices], kind="stable")]
            groups = [_in_order([read(part, among) for part in pack(indices, lengths, steps)])]
        for found in groups:
            for at in range(0, len(found.index), size):
                part = itemgetter(slice(at, at + size))
                yield Origins(part(found.index), found.twin_state.map(part), part(found.doses))


def _in_order(parts: list[Origins]) -> Origins:
    """Join the origins of a twin with the built-in GRU, in the order of their positions."""
    order = np.argsort(index := np.concatenate([part.index for part in parts]))

    def joined(name: str) -> Tensor:
        return torch.cat([attrgetter(name)(part) for part in parts])[order]

    inputs = Inputs(*(joined(f"twin_state.inputs.{field.name}") for field in fields(Inputs)))
    twin_state = TwinState(inputs, joined("twin_state.state"), joined("twin_state.memory"))
    return Origins(index[order], twin_state, joined("doses"))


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
    *,
    risk: bool = True,
) -> Paths:
    """Simulate the paths under a plan (H, O or 1, A) of scaled doses, with NaN for usual care.

    Without `risk`, they take less time and have no logits.
    """
    steps, filled = [], as_recorded(plan, origins.doses)
    followed = roll(network, origins.twin_state, filled, draws, hours, origins.doses, risk=risk)
    for at, (planned, step) in enumerate(zip(plan, followed, strict=True)):
        # This step's noise is averaged out by formula, so that fewer paths are needed.
        means, width = step.expected.mean, step.expected.width
        if draws.known is not None:
            means = torch.where(draws.known[at], step.values, means)
            width = width * ~draws.known[at]
        mean = means.mean(1)
        variance = (means - mean[:, None]).square_().addcmul_(width, width).mean(1)
        chance = torch.ones_like(origins.doses)
        if not planned.isnan().all():
            chance = torch.where(planned.isnan(), 1, step.care.chance(step.doses).mean(1))
        logits = mean[:, :0] if step.logit is None else step.logit
        steps.append((step.values, mean, variance.sqrt(), logits, step.doses, chance))
    return Paths(*map(torch.stack, zip(*steps, strict=True)))


def over_paths(values: Tensor, tail: float = TAIL) -> Tensor:
    """Summarise values (..., P, X) over the paths as their mean and interval, (3, ..., X)."""
    ordered, outside = values.sort(-2).values, int(tail * values.shape[-2])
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
    """Convert standard values to their own units, and make them `plausible`."""
    return plausible(network, network.scaling.in_units(standard), last)


def plausible(network: TwinNetwork, values: Tensor, last: Tensor) -> Tensor:
    """Clip values to each variable's plausible range, widened to include the origin's own value."""
    scaling = network.scaling
    start = scaling.in_units(expand(last))
    low, high = torch.minimum(scaling.range[0], start), torch.maximum(scaling.range[1], start)
    return torch.where(scaling.dynamic, values.clamp(low, high), values)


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
    values, measuring, treating, dosing, inferred = map(torch.stack, zip(*steps, strict=True))
    return PathNoise(
        values, measuring, treating, dosing, inferred, fresh.correction, fresh.gap_slope
    )


def _uniform(u: Tensor, logit: Tensor, happened: Tensor) -> Tensor:
    """Map the uniform draws `u` into the part of (0, 1) that agrees with what `happened`.

    An event happens when its draw falls below the probability that `logit` gives.
    """
    chance = logit.sigmoid()[:, None]
    return torch.where(happened[:, None], u * chance, chance + u * (1 - chance))
