"""What the loop needs to know about a model and its data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Terms:
    """What a model makes of one batch."""

    log_likelihood: Tensor  # one for each sample, in any shape; the Fisher is of these
    loss: Tensor | None = None  # summed over the batch; by default, minus the log-likelihood
    logits: Tensor | None = None  # with `labels`, for the confidence penalty
    labels: Tensor | None = None


# (module, batch) -> Terms, or just the samples' log-likelihoods
Objective = Callable[[Any, Any], Terms | Tensor]


def terms_of(objective: Objective, module: torch.nn.Module, batch: object) -> Terms:
    result = objective(module, batch)
    terms = result if isinstance(result, Terms) else Terms(result)
    if terms.log_likelihood.ndim == 0:
        raise ValueError(
            "The objective gave one number for a batch. The Fisher needs each sample's "
            "log-likelihood: use reduction='none'."
        )
    return terms


class Samples(Protocol):
    """One part of one site's data."""

    def __len__(self) -> int:
        """The number of samples."""

    def batches(self, rng: np.random.Generator) -> Sequence[np.ndarray]:
        """One epoch: the indices of each batch."""

    def load(self, indices: np.ndarray, device: torch.device) -> Any:
        """A batch, in the form that the objective takes."""


class TensorSamples:
    """Samples held as tensors with a row for each. A batch is a tuple of their rows."""

    def __init__(self, *tensors: Tensor, batch_size: int = 64) -> None:
        self.tensors = tensors
        self.batch_size = batch_size

    def __len__(self) -> int:
        return len(self.tensors[0])

    def batches(self, rng: np.random.Generator) -> list[np.ndarray]:
        order = rng.permutation(len(self))
        return [order[at : at + self.batch_size] for at in range(0, len(self), self.batch_size)]

    def load(self, indices: np.ndarray, device: torch.device) -> tuple[Tensor, ...]:
        return tuple(tensor[torch.from_numpy(indices)].to(device) for tensor in self.tensors)
