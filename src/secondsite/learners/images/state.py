"""Describe a photograph by a few numbers, its image state, which a twin takes among its inputs.

The state has up to six numbers: two scores for lesions, three principal components of the whole
picture, and a score for the outcome if cross-validation shows that the photographs predict it. It
is linear in the features that an image model reads. It is chosen once, at the first site that has
enough photographs, and is fixed from then on as a variable's scale is.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from sklearn.cluster import KMeans

from secondsite.arguments import ModelSource
from secondsite.disclosure import Limits
from secondsite.errors import InputError
from secondsite.learners.card import Card
from secondsite.learners.few_patients import patient_numbers
from secondsite.learners.images.build import new_network
from secondsite.learners.images.committee import FOLDS, floored, folds_of
from secondsite.learners.images.detectors import Survey, learn_detectors, precision_of, survey
from secondsite.learners.images.features import DescribedPhotos, described
from secondsite.learners.images.labels import learnable, ridge_head
from secondsite.learners.images.model import ImageModel
from secondsite.learners.images.network import ON_RETINA
from secondsite.learners.options import ImageOptions
from secondsite.learners.registry import load_as
from secondsite.metrics.small_samples import count_patients
from secondsite.pruning.heads import LinearHead
from secondsite.sites.photos.photos import Photos
from secondsite.storage.model_file import ModelFile
from secondsite.training import Journey

LESION_SCORES, COMPONENTS = 2, 3  # in the state
CANDIDATE_COMPONENTS = 16  # that the outcome's score may draw on
CLUSTERS = 8  # of the unusual dark patches, and as many of the bright ones
CLUSTERED_PHOTOS = 300
RIDGES = (10.0, 100.0, 1000.0)


@dataclass(frozen=True)
class StateMap:
    """What turns the pooled features of a photograph into its K numbers."""

    names: tuple[str, ...]
    detectors: np.ndarray  # (M, D) float32; they choose the patches that are pooled
    head: LinearHead  # its weight is (K, (1 + M) · D)


@dataclass
class ImageState:
    """An image model or a bare backbone, and the map from its features to the state."""

    model: ImageModel
    map: StateMap | None = None
    _states: dict[bytes, np.ndarray] = field(default_factory=dict)  # so far, by an image's hash

    @classmethod
    def create(cls, image_model: ModelSource | None, device: str) -> Self:
        """Build it on the image model that is given, or else on the default frozen backbone."""
        if image_model is None:
            network, _ = new_network(card := Card(0, limits=Limits()), ImageOptions())
            return cls(ImageModel(network.to(device).eval(), card))
        model = load_as(ImageModel, image_model, device).shareable()
        if model.network.architecture.custom:
            raise InputError(
                "The backbone of `image_model` is a module of your own, which a twin's file could "
                "not rebuild. Use one that has a name, or a timm module whose layers are unchanged."
            )
        return cls(ImageModel(model.network, model.card, Journey()))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the K numbers. There are none until `fit` has chosen them."""
        return self.map.names if self.map else ()

    def words(self) -> str:
        """Say what reads the photographs, for a report."""
        network = self.model.network
        if not self.model.head.weight.any():
            return f"{network.architecture.name}, frozen"
        kept = f"{self.model.mask.sum():,} of {len(network.mask):,} features"
        return f"an image model on {network.architecture.name}, with {kept}"

    def fit(self, photos: Photos) -> None:
        """Choose the numbers from a site's training photographs and their labels."""
        with described(self.model.network, photos, several_passes=True) as site:
            self.map, self._states = fit_state(self.model, site), {}

    def encode(self, photos: Photos) -> np.ndarray:
        """Return the (N, K) numbers. Those of a photograph depend on no other."""
        assert self.map is not None
        names, count = photos.contents.tolist(), self.model.network.settings.top_patches
        if (unknown := np.array([name not in self._states for name in names], bool)).any():
            new, detectors = photos.select(unknown), torch.tensor(self.map.detectors)
            with described(self.model.network, new) as each:
                for name, photo in zip(new.contents.tolist(), each, strict=True):
                    pooled = photo.patches.pooled(detectors, count).numpy()
                    self._states[name] = self.map.head(pooled)[0]
        return np.array([self._states[name] for name in names]).reshape(len(names), -1)

    def to_file(self) -> ModelFile:
        file = self.model.to_file()
        if not self.map:
            return file
        arrays = {"detectors": self.map.detectors, **vars(self.map.head)}
        tensors = file.tensors | {f"state.{name}": array for name, array in arrays.items()}
        return replace(file, tensors=tensors, details=file.details | {"state": self.map.names})

    @classmethod
    def from_file(cls, file: ModelFile, device: str) -> Self:
        model = ImageModel.from_file(file, device)
        if not (arrays := file.group("state")):
            return cls(model)
        names = tuple(map(str, file.details["state"]))
        detectors = arrays["detectors"].astype(np.float32)
        shapes = arrays["weight"].shape, arrays["bias"].shape, detectors.shape[1:]
        width, size = model.network.term_width, len(names)
        if shapes != ((size, (1 + len(detectors)) * width), (size,), (width,)):
            raise ValueError("its image state does not fit its backbone")
        return cls(model, StateMap(names, detectors, LinearHead(arrays["weight"], arrays["bias"])))


def fit_state(model: ImageModel, site: DescribedPhotos) -> StateMap:
    """A trained `model` brings its own detectors and scores. For a bare backbone they are learned.

    Every number is linear in the pooled features, so each is built up as a row of weights on them.
    """
    network, seen = model.network, survey(site)
    if model.head.weight.any():
        detectors, weight, names = _of_model(model)
    else:
        detectors, weight, names = _learned(site, seen)
    scores, tensor = np.empty((len(site.photos), len(weight))), torch.from_numpy(detectors)
    for row, photo in zip(scores, site, strict=True):
        row[:] = weight @ photo.patches.pooled(tensor, network.settings.top_patches)[0].numpy()

    scale = model.mask[: network.term_width] / floored(seen.wholes.std(0))
    axes = _principal_axes(seen.wholes * scale, CANDIDATE_COMPONENTS) * scale
    weight = np.vstack([weight, np.pad(axes, ((0, 0), (0, detectors.size)))])
    candidates = np.hstack([scores, seen.wholes @ axes.T])
    centre, spread = candidates.mean(0), candidates.std(0).clip(1e-9)
    x, each = (candidates - centre) / spread, np.eye(len(weight))

    count = scores.shape[1]
    chosen = dict(zip(names, each, strict=False))
    if not names:
        lesions = _principal_axes(x[:, :count], LESION_SCORES) @ each[:count]
        chosen = {f"score {at}": axis for at, axis in enumerate(lesions, 1)}
    chosen |= {f"component {at}": axis for at, axis in enumerate(each[count:][:COMPONENTS], 1)}
    if (outcome := _outcome_score(x, site)) is not None:
        chosen = {"outcome score": outcome} | chosen
    mixing = np.array(list(chosen.values())).reshape(len(chosen), len(weight))
    mixing /= (x @ mixing.T).std(0).clip(1e-9)[:, None] * spread
    return StateMap(tuple(chosen), detectors, LinearHead(mixing @ weight, -mixing @ centre))


@torch.no_grad()
def _of_model(model: ImageModel) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return a model's detectors, the weights of its logits, and their names if they are few."""
    network = model.network
    masked, detectors = network.head.weight * network.mask, torch.empty(0, network.term_width)
    if network.settings.top_patches:
        detectors = network.detectors(masked)
    names = ["image model"] if len(masked) == 1 else []
    return detectors.cpu().numpy(), (masked / network.spread).cpu().double().numpy(), names


def _learned(site: DescribedPhotos, seen: Survey) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Return detectors, the weights of their scores, and the names of the first if labels taught
    them. Each score is the mean over the few patches that its detector ranks highest."""
    taught = learn_detectors(site, seen, np.ones((1, len(site.photos)), bool)).weights[0]
    detectors = np.vstack([taught, _unusual_patches(site, seen)]).astype(np.float32)
    count, width = detectors.shape
    weight = np.zeros((count, 1 + count, width))
    weight[np.arange(count), 1 + np.arange(count)] = detectors
    names = ["dark patches", "bright patches"] if len(taught) == LESION_SCORES else []
    return detectors, weight.reshape(count, (1 + count) * width), names


def _unusual_patches(site: DescribedPhotos, seen: Survey) -> np.ndarray:
    """Return a detector for each cluster of the patches that are least like the ordinary one.

    This needs no labels, so it also serves a site whose outcomes are too few to teach a detector.
    A cluster of too few patients' patches gives none.
    """
    width, count = site.network.term_width, site.network.settings.top_patches
    if not seen.covariance.any():
        return np.empty((0, width))
    whitening = np.linalg.cholesky(precision_of(seen.covariance)).astype(np.float32)
    ordinary, stride = seen.means.mean(0), -(-len(site.photos) // CLUSTERED_PHOTOS)
    found: dict[bool, list[np.ndarray]] = {False: [], True: []}
    owners: dict[bool, list[int]] = {False: [], True: []}  # the patient of each patch
    patient, limit = patient_numbers(site.photos), site.photos.limits.min_patients
    for index, photo in enumerate(site):
        if index % stride:
            continue
        inside = photo.patches.lit[0].numpy() > ON_RETINA
        white = (photo.patches.values[0].numpy() - ordinary).astype(np.float32) @ whitening
        for bright, patches in found.items():
            alike = white[inside & (photo.bright == bright)]
            patches.append(alike[np.argsort(np.square(alike).sum(1))[-count:]])
            owners[bright] += [patient[index]] * len(patches[-1])
    centres = [np.empty((0, width))]
    for bright, patches in found.items():
        if len(np.unique((unusual := np.vstack(patches))[:, 0])) >= CLUSTERS:
            fit, whose = KMeans(CLUSTERS, random_state=0).fit(unusual), np.array(owners[bright])
            shared = [count_patients(whose[fit.labels_ == at]) >= limit for at in range(CLUSTERS)]
            centres.append(fit.cluster_centers_[shared])
    return np.vstack(centres) @ whitening.T


def _principal_axes(x: np.ndarray, most: int) -> np.ndarray:
    """Return up to `most` principal axes of the rows of `x`, along each of which they vary."""
    if not x.size:
        return np.empty((0, x.shape[1]))
    _, sizes, axes = np.linalg.svd(x - x.mean(0), full_matrices=False)
    return axes[sizes > 1e-4 * sizes[0]][:most]


def _outcome_score(x: np.ndarray, site: DescribedPhotos) -> np.ndarray | None:
    """Return the weights of a ridge regression of the label on `x`, or None if it predicts
    held-out patients no better than their event rate does."""
    labels, fold = site.photos.labels, folds_of(site.photos.patients)
    if not learnable(site.photos).all():
        return None

    def held_out_loss(inputs: np.ndarray, ridge: float) -> float:
        logits = np.empty(labels.shape)
        for out in (fold == index for index in range(FOLDS)):
            logits[out] = ridge_head("binary", inputs[~out], labels[~out], ridge)(inputs[out])
        return float(np.nansum(np.logaddexp(0, logits) - labels * logits))

    loss, ridge = min((held_out_loss(x, ridge), ridge) for ridge in RIDGES)
    if loss >= held_out_loss(x[:, :0], 1.0):
        return None
    return ridge_head("binary", x, labels, ridge).weight[0]
