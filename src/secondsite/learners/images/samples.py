"""Serve photographs to the training loop in batches, and compute a batch's likelihood."""

import math
import tempfile
from pathlib import Path
from typing import IO, Self

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.errors import InputError
from secondsite.metrics.outcome import Task
from secondsite.parallel import in_threads
from secondsite.sites.photos.decoding import quiet_decoders
from secondsite.sites.photos.framing import Framing
from secondsite.sites.photos.photos import Photos
from secondsite.training import Terms


class PixelSamples:
    """Batches of framed photographs, to be used in a `with` block.

    Each photograph is decoded once. Its pixels are then kept in an unnamed temporary file, so that
    memory does not grow with the number of photographs.
    """

    _file: IO[bytes]

    def __init__(self, photos: Photos, framing: Framing, batch_size: int) -> None:
        self.photos, self.framing, self.batch_size = photos, framing, batch_size
        self._offsets: dict[int, int] = {}

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile(buffering=0)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self.photos)

    def batches(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Shuffle the indices into batches of nearly equal size.

        A last batch of one picture would make batch norm fail.
        """
        return np.array_split(rng.permutation(len(self)), math.ceil(len(self) / self.batch_size))

    def load(self, indices: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the uint8 pixels (B, S, S, 3) and the labels (B, K) of a batch."""
        if new := [index for index in indices.tolist() if index not in self._offsets]:
            self._store(new)
        size = self.framing.size
        pixels = np.empty((len(indices), size, size, 3), np.uint8)
        for picture, index in zip(pixels, indices.tolist(), strict=True):
            self._file.seek(self._offsets[index])
            picture[:] = np.frombuffer(self._file.read(picture.size), np.uint8).reshape(
                size, size, 3
            )
        labels = self.photos.labels[indices]
        return torch.from_numpy(pixels).to(device), torch.from_numpy(labels).to(device)

    def _store(self, indices: list[int]) -> None:
        with quiet_decoders():
            pictures = in_threads(self.framing.pixels, map(Path, self.photos.paths.gather(indices)))
        try:
            for index, picture in zip(indices, pictures, strict=True):
                self._offsets[index] = self._file.seek(0, 2)
                if self._file.write(picture.tobytes()) < picture.size:
                    raise OSError
        except OSError:
            raise InputError(
                "The folder for temporary files has no room for the framed images. "
                "Set TMPDIR to one that has."
            ) from None


def terms(task: Task, logits: Tensor, labels: Tensor) -> Terms:
    """Return a batch's terms for the training objective, from (B, K) logits and labels.

    Where there are several labels, an unknown one adds nothing to the log-likelihood.
    """
    logits = logits.float()
    if task == "classes":
        return Terms((logits.log_softmax(1) * labels).sum(1), None, logits, labels.argmax(1))
    known, labels = ~labels.isnan(), labels.nan_to_num()
    loss = nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
    return Terms(-(loss * known).sum(1), None, logits * known, labels)
