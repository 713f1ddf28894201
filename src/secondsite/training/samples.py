"""The data that the training loop takes: tensors, a `DataLoader`, or any class like `Samples`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from secondsite.errors import InputError, with_article
from secondsite.training.devices import seeded

CPU = torch.device("cpu")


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


class _LoaderSamples:
    """The samples of a `DataLoader`, whose batches are drawn beforehand so that processes can
    share them. With `whole`, a last short batch is kept even if the loader drops it."""

    def __init__(self, loader: DataLoader, whole: bool) -> None:
        if isinstance(loader.dataset, IterableDataset) or loader.batch_sampler is None:
            raise InputError(
                "A DataLoader needs a `batch_size` or a `batch_sampler`, and a Dataset with "
                "`__len__` and `__getitem__`, since the Fisher anchor must count the samples."
            )
        self.loader, self.sampler = loader, loader.batch_sampler
        if whole and loader.batch_size:
            self.sampler = BatchSampler(loader.sampler, loader.batch_size, drop_last=False)

    @cached_property
    def _count(self) -> int:
        return sum(map(len, self.batches(np.random.default_rng(0))))

    def __len__(self) -> int:
        return self._count

    def batches(self, rng: np.random.Generator) -> list[np.ndarray]:
        with seeded(rng, CPU):
            return [np.array(indices) for indices in self.sampler]

    def load(self, indices: np.ndarray, device: torch.device) -> Any:
        return next(self.load_each([indices], device))

    def load_each(self, batches: Iterable[np.ndarray], device: torch.device) -> Iterator[Any]:
        names = "num_workers", "prefetch_factor", "worker_init_fn", "multiprocessing_context"
        loader = DataLoader(
            self.loader.dataset,
            batch_sampler=[indices.tolist() for indices in batches],
            collate_fn=self.loader.collate_fn,
            pin_memory=self.loader.pin_memory,
            timeout=self.loader.timeout,
            **{name: getattr(self.loader, name) for name in names},
        )
        return (_moved(batch, device) for batch in loader)


def _moved(batch: Any, device: torch.device) -> Any:
    """Return a batch with its tensors on the device, however they are nested."""
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: _moved(part, device) for key, part in batch.items()}
    if isinstance(batch, list | tuple):
        parts = [_moved(part, device) for part in batch]
        return getattr(batch, "_make", type(batch))(parts)  # a named tuple has `_make`
    return batch


Data = Samples | DataLoader | Dataset


def as_samples(data: Data | None, *, whole: bool = True) -> Samples:
    """Return any data as `Samples`. A plain `Dataset` is shuffled into batches of 64."""
    if hasattr(data, "batches") and hasattr(data, "load"):
        return data  # type: ignore[return-value]
    if isinstance(data, Dataset):
        sized = hasattr(data, "__len__") and not isinstance(data, IterableDataset) and len(data)
        data = DataLoader(data, 64, shuffle=bool(sized))
    if isinstance(data, DataLoader):
        return _LoaderSamples(data, whole)
    if data is None or (isinstance(data, list | tuple) and not data):
        return TensorSamples(torch.empty(0))
    raise InputError(
        "The data of a fragment must be a DataLoader, a Dataset or TensorSamples, "
        f"not {with_article(type(data))}."
    )


def loaded(samples: Samples, batches: Iterable[np.ndarray], device: torch.device) -> Iterator[Any]:
    """Load these batches in turn. The workers of a `DataLoader` load them ahead."""
    if isinstance(samples, _LoaderSamples):
        return samples.load_each(batches, device)
    return (samples.load(indices, device) for indices in batches)
