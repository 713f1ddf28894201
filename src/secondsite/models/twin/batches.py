"""Stays as padded batches. Stays of like length go together, so that little is padding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from secondsite.data.stays.stays import Stays
from secondsite.models.twin.network import TwinNetwork

LENGTH_JITTER = 0.1  # of the log length, so that a stay meets other neighbours in each epoch
MIN_BATCHES, MIN_BATCH_STEPS = 32, 256  # a small site takes smaller batches, for enough updates


@dataclass(frozen=True)
class Batch:
    """B stays, padded at the end to T steps."""

    values: Tensor  # (T, B, V) in the order of the twin's variables; NaN where missing
    labels: Tensor  # (T, B) NaN where unknown
    real: Tensor  # (T, B) false on padding
    rows: np.ndarray  # the rows of the stays that the real steps came from


@dataclass(frozen=True)
class StaySamples:
    """Stays for the site-by-site loop, in which a sample is one time step."""

    stays: Stays
    network: TwinNetwork  # asked for its variables at each batch, since it grows on arrival

    def __len__(self) -> int:
        return len(self.stays.time)

    def batches(self, rng: np.random.Generator) -> list[np.ndarray]:
        lengths = self.stays.lengths
        order = np.argsort(np.log(lengths) + rng.normal(0, LENGTH_JITTER / 2, len(lengths)))
        steps = min(self.network.settings.batch_steps, len(self) // MIN_BATCHES)
        batches = pack(order, lengths, max(steps, MIN_BATCH_STEPS))
        return [batches[index] for index in rng.permutation(len(batches))]

    def load(self, indices: np.ndarray, device: torch.device) -> Batch:
        names = [variable.name for variable in self.network.variables]
        batch = load_batch(self.stays, indices, names, device)
        if self.stays.target.kind != "stay":
            return batch
        # A stay's one label is on its last step here, and teaches all the steps before it too.
        outcome = torch.from_numpy(self.stays.labels[self.stays.offsets[indices + 1] - 1]).to(
            device
        )
        return replace(batch, labels=torch.where(batch.real, outcome, torch.nan))


def pack(order: np.ndarray, lengths: np.ndarray, steps: int) -> list[np.ndarray]:
    """Cut stays, in this order, into batches that hold about `steps` steps when padded."""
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
    starts = stays.offsets[indices]
    lengths = stays.offsets[indices + 1] - starts
    step = np.arange(lengths.max())[:, None]
    real = step < lengths
    rows = starts + step * real
    values, labels = stays.aligned(variables, rows), stays.labels[rows]
    values[~real] = labels[~real] = np.nan
    tensors = (torch.from_numpy(array).to(device) for array in (values, labels, real))
    return Batch(next(tensors), next(tensors), next(tensors), rows[real])
