"""Train a network at one site by gradient descent: its head on features, or all of it on pixels."""

import math
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, Self

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.errors import InputError
from secondsite.learners.base import PlannedVisit
from secondsite.learners.calibration import MIN_TUNE_PATIENTS, note_small_tune_part
from secondsite.learners.images.features import pooled_features
from secondsite.learners.images.labels import label_counts
from secondsite.learners.images.network import ImageNetwork
from secondsite.learners.images.settings import Training
from secondsite.learners.torch_io import rounded_visits
from secondsite.metrics.sample import Task
from secondsite.parallel import in_threads
from secondsite.sites.photos.decoding import Framing, quiet_decoders
from secondsite.sites.photos.photos import Photos
from secondsite.sites.site import SiteFragment
from secondsite.storage.checkpoints import EpochFile
from secondsite.training import Fragment, Journey, TensorSamples, Terms, tour
from secondsite.training.objective import Objective


def train_network(
    network: ImageNetwork,
    task: Task,
    visit: PlannedVisit,
    journey: Journey,
    checkpoint: EpochFile | None,
) -> Journey:
    """Train the anchored head, or fine-tune the whole network, and return the longer journey."""
    settings, fragment = network.settings, visit.fragment
    with ExitStack() as files:
        if settings.training is Training.ANCHORED_HEAD:
            trained: nn.Module = nn.ModuleDict({"head": network.head})
            objective, samples = _head_objective(network, task), _on_features(network, fragment)
        else:
            train, tune = (
                files.enter_context(PixelSamples(part, settings.framing, settings.batch_size))
                for part in (fragment.train, fragment.tune)
            )
            cautious = bool(journey.visits) and _too_little_tune(fragment)
            trained, objective = network, pixel_objective(task)
            samples = Fragment(fragment.name, train, tune, fragment.key, cautious)
        recipe = settings.recipe if visit.fisher_needed else replace(settings.recipe, anchored=())
        journey = tour(
            trained, objective, [samples], recipe, journey=journey, checkpoint=checkpoint
        )
    limit, tuned = fragment.train.limits.min_patients, fragment.tune.patients.n_unique()
    visits = rounded_visits(journey.visits, limit, first=-1, tune_patients=tuned)
    return replace(journey, visits=visits)


def pixel_objective(task: Task) -> Objective:
    """Return the objective that trains the whole network on pixels."""

    def objective(network: ImageNetwork, batch: tuple[Tensor, Tensor]) -> Terms:
        return terms(task, network(batch[0]), batch[1])

    return objective


def _head_objective(network: ImageNetwork, task: Task) -> Objective:
    """Return the objective that trains the head alone on features, with a ridge prior.

    The weights of any detectors stay as they are, since they have chosen the features' patches.
    """
    width = network.term_width
    ridge = network.settings.ridge * width

    def objective(parts: nn.ModuleDict, batch: tuple[Tensor, Tensor, Tensor]) -> Terms:
        (features, labels, share), weight = batch, network.head.weight
        logits = parts["head"](nn.functional.pad(features[:, :width], (0, weight.shape[1] - width)))
        logits = logits + features[:, width:] @ weight[:, width:].detach().T
        found = terms(task, logits, labels)
        prior = ridge * share.sum() * (weight[:, :width] ** 2).sum()
        return replace(found, loss=prior - found.log_likelihood.sum())

    return objective


def _on_features(network: ImageNetwork, fragment: SiteFragment[Photos]) -> Fragment:
    train = fragment.train
    features = torch.from_numpy(network.standardised(pooled_features(network, train)))
    labels = torch.from_numpy(train.labels)
    share = torch.full((len(train),), 1 / len(train))  # each image's share of the prior
    samples = TensorSamples(features, labels, share, batch_size=network.settings.batch_size)
    return Fragment(fragment.name, samples, TensorSamples(torch.empty(0)), fragment.key)


def _too_little_tune(fragment: SiteFragment[Photos]) -> bool:
    if little := fragment.tune.patients.n_unique() < MIN_TUNE_PATIENTS:
        note_small_tune_part(fragment.name)
    return little


@torch.no_grad()
def initialise(network: ImageNetwork, task: Task, train: Photos) -> None:
    """Start the risks at the outcomes' rates, and learn a frozen backbone's feature scales."""
    ill, well = label_counts(train.labels, train.limits.min_patients)
    rate = (ill + 0.5) / (ill + well + 1)
    odds = rate if task == "classes" else rate / (1 - rate)
    network.head.bias.copy_(torch.from_numpy(np.log(odds)))
    if network.settings.frozen:
        pooled = torch.from_numpy(pooled_features(network, train))
        spread = pooled.std(0, correction=0)
        network.centre.copy_(pooled.mean(0))
        # A feature that is nearly dead here must not be blown up at the next site.
        network.spread.copy_(spread.clamp(min=max(0.1 * float(spread.mean()), 1e-12)))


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
