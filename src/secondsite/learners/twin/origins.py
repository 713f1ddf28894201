"""Bring a twin to the rows from which forecasts start, and work on them in parallel chunks."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import itemgetter
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from secondsite.learners.twin.batches import WIDE_VARIABLES, fitting, hours_after, load_batch, pack
from secondsite.learners.twin.model import PREDICTION_STEPS
from secondsite.learners.twin.network import TwinNetwork, TwinState
from secondsite.parallel import ahead
from secondsite.progress import progress
from secondsite.sites.records.stays import Stays
from secondsite.training.devices import device_of, one_thread

CPU_PATHS, GPU_PATHS = 2048, 2**16  # paths in one chunk; a CPU's chunk must fit in its cache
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
    scaling, names = network.scaling, [variable.name for variable in network.variables]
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
    scaling, names = network.scaling, [variable.name for variable in network.variables]
    stay, done = np.searchsorted(stays.offsets, rows, side="right") - 1, 0
    steps = max(fitting(PREDICTION_STEPS, network), 16 * size)
    for indices in pack(np.unique(stay), stays.lengths, steps):
        index = np.arange(done, done := int(np.searchsorted(stay, indices[-1], side="right")))
        batch = load_batch(stays, indices, names, device_of(network))
        values, twin_state = batch.values, network.read(batch.values, batch.hours)
        for part in np.array_split(index, -(-len(index) // size)):
            at = rows[part] - stays.offsets[stay[part]], np.searchsorted(indices, stay[part])
            doses = scaling.scale_doses(values[at][:, scaling.given])
            yield Origins(part, twin_state.map(itemgetter(at)), doses)
