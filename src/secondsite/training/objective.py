"""What the training loop needs to know about a model and its data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Terms:
    """What an objective computes for one batch.

    Args:
        log_likelihood: One value for each sample, in any shape. The Fisher information comes from
            the gradients of these.
        loss: The quantity to minimise, summed over the batch. By default it is minus the sum of the
            log-likelihoods.
        logits: The model's outputs, in a shape that `confidence_penalty` takes. They are needed
            only if the recipe uses that penalty.
        labels: The true outcomes that go with `logits`.
    """

    log_likelihood: Tensor
    loss: Tensor | None = None
    logits: Tensor | None = None
    labels: Tensor | None = None


# An objective takes a module and a batch, and returns Terms or just the samples' log-likelihoods.
Objective = Callable[[Any, Any], Terms | Tensor]


def terms_of(objective: Objective, module: torch.nn.Module, batch: object) -> Terms:
    """Run an objective on a batch, and return its result as checked `Terms`."""
    result = objective(module, batch)
    terms = result if isinstance(result, Terms) else Terms(result)
    if terms.log_likelihood.ndim == 0:
        raise ValueError(
            "The objective gave one number for a batch. The Fisher needs each sample's "
            "log-likelihood: use reduction='none'."
        )
    return terms


class Samples(Protocol):
    """The training data or the tune data of one fragment. Any class with these methods will do."""

    def __len__(self) -> int:
        """Return the number of samples."""

    def batches(self, rng: np.random.Generator) -> Sequence[np.ndarray]:
        """Divide the data into the batches of one epoch.

        Args:
            rng: The generator to use for all shuffling, so that training can be repeated exactly.

        Returns:
            An array of indices for each batch, which `load` will receive.
        """

    def load(self, indices: np.ndarray, device: torch.device) -> Any:
        """Load one batch.

        Args:
            indices: One of the arrays from `batches`, or a part of it if several processes train.
            device: The device on which the model runs.

        Returns:
            The batch, in the form that the objective takes.
        """


class TensorSamples:
    """Samples that are held in memory as tensors.

    Args:
        *tensors: Tensors of equal length with one row for each sample, such as features and labels.
        batch_size: The number of samples in a batch. The last batch of an epoch may have fewer.
    """

    def __init__(self, *tensors: Tensor, batch_size: int = 64) -> None:
        self.tensors = tensors
        self.batch_size = batch_size

    def __len__(self) -> int:
        return len(self.tensors[0])

    def batches(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Shuffle the samples, and divide them into the batches of one epoch.

        Args:
            rng: The generator that shuffles them.

        Returns:
            The row numbers of each batch.
        """
        order = rng.permutation(len(self))
        return [order[at : at + self.batch_size] for at in range(0, len(self), self.batch_size)]

    def load(self, indices: np.ndarray, device: torch.device) -> tuple[Tensor, ...]:
        """Load one batch.

        Args:
            indices: The row numbers of the batch.
            device: The device to which the rows are moved.

        Returns:
            Those rows of each tensor, in the order in which the tensors were given.
        """
        return tuple(tensor[torch.from_numpy(indices)].to(device) for tensor in self.tensors)
