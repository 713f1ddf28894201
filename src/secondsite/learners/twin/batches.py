"""Put stays into padded batches. Stays of similar length go together, to keep the padding small."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from secondsite.learners.censoring import label_weights
from secondsite.learners.twin.network import TwinNetwork
from secondsite.sites.records.stays import VISIT, Stays

PREDICTION_STEPS = 8192  # in one batch
LENGTH_JITTER = 0.1  # noise on the log of a stay's length, so that batches differ between epochs
MIN_BATCHES, MIN_BATCH_STEPS = 32, 256  # a small site gets smaller batches, and more updates
FULL_BATCH_VARIABLES = 128  # a twin with more predicts in smaller batches
WIDE_VARIABLES = 512  # one with more also trains in smaller batches, and forecasts on one thread


@dataclass(frozen=True)
class Batch:
    """A batch of B stays, each padded at its end to T steps."""

    values: Tensor  # (T, B, V) in the order of the twin's variables; NaN where missing
    labels: Tensor  # (T, B) NaN where unknown
    real: Tensor  # (T, B) false on padding
    rows: np.ndarray  # the rows of the stays that the real steps came from
    hours: Tensor | None = None  # (T, B) until the next visit, NaN if there is none; None on a grid
    weights: Tensor | None = None  # (T, B) of the labels, where some patients are censored


@dataclass(frozen=True)
class StaySamples:
    """Stays in the form that the training loop takes. Each time step counts as one sample."""

    stays: Stays
    network: TwinNetwork  # its variables are looked up for each batch, since a site can add some

    @cached_property
    def weights(self) -> np.ndarray | None:
        return label_weights(self.stays)

    def __len__(self) -> int:
        return len(self.stays.time)

    def batches(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Return the stays of each batch of one epoch, with the batches in random order."""
        lengths = self.stays.lengths
        order = np.argsort(np.log(lengths) + rng.normal(0, LENGTH_JITTER / 2, len(lengths)))
        steps = min(self.network.settings.batch_steps, len(self) // MIN_BATCHES)
        least = MIN_BATCH_STEPS * WIDE_VARIABLES // max(WIDE_VARIABLES, len(self.network.variables))
        batches = pack(order, lengths, max(steps, least))
        return [batches[index] for index in rng.permutation(len(batches))]

    def load(self, indices: np.ndarray, device: torch.device) -> Batch:
        """Return these stays as a batch, with the labels that training uses."""
        batch = load_batch(self.stays, indices, self.network.names, device)
        if self.stays.target.kind != "stay" and self.weights is None:
            return batch
        starts, ends = self.stays.offsets[indices], self.stays.offsets[indices + 1]
        rows = np.minimum(starts + np.arange(len(batch.real))[:, None], ends - 1)
        if self.stays.target.kind == "stay":
            rows[:] = ends - 1  # its one label is the target at every earlier step too
        labels = torch.from_numpy(self.stays.labels[rows]).to(device)
        if self.weights is None:
            return replace(batch, labels=torch.where(batch.real, labels, torch.nan))
        weights = torch.from_numpy(self.weights[rows]).to(labels)
        labels = torch.where(batch.real & (weights > 0), labels, torch.nan)
        return replace(batch, labels=labels, weights=weights)


def fitting(count: int, network: TwinNetwork) -> int:
    """Return how many of `count` steps or paths to run at once, given the twin's variables.

    The memory of a batch is then no larger for thousands of variables than for a hundred.
    """
    return min(count, count * FULL_BATCH_VARIABLES // len(network.variables))


def pack(order: np.ndarray, lengths: np.ndarray, steps: int) -> list[np.ndarray]:
    """Divide stays, in this order, into batches that hold about `steps` steps when padded."""
    cuts, start, longest = [], 0, 0
    for at, length in enumerate(lengths[order].tolist()):
        longest = max(longest, length)
        if at > start and longest * (at - start + 1) > steps:
            cuts.append(at)
            start, longest = at, length
    return np.split(order, cuts) if len(order) else []


def load_batch(
    stays: Stays, indices: np.ndarray, variables: Sequence[str], device: torch.device
) -> Batch:
    """Return the stays with these indices as a batch, with its columns in the order given."""
    starts = stays.offsets[indices]
    lengths = stays.offsets[indices + 1] - starts
    step = np.arange(lengths.max())[:, None]
    real = step < lengths
    rows = starts + step * real
    values, labels = stays.aligned(variables, rows), stays.labels[rows]
    values[~real] = labels[~real] = np.nan
    tensors = (torch.from_numpy(array).to(device) for array in (values, labels, real))
    hours = hours_after(stays, rows, real, device)
    return Batch(next(tensors), next(tensors), next(tensors), rows[real], hours)


def hours_after(
    stays: Stays, rows: np.ndarray, real: np.ndarray, device: torch.device
) -> Tensor | None:
    """Return the hours from each of (T, B) successive visits to the next, or None on a grid."""
    if stays.clock.step != VISIT:
        return None
    hours = np.diff(np.where(real, stays.time[rows], np.nan), axis=0, append=np.nan)
    return torch.from_numpy(hours.astype(np.float32)).to(device)
