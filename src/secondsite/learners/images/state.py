"""Describe a photograph by a few numbers, its image state, which a twin takes among its inputs.

The state is linear in the features that an image model reads: those of the whole picture, and those
of the patches that each detector scores highest. It is chosen once, at the first site that has
enough photographs, and is fixed from then on as a variable's scale is.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch

from secondsite.arguments import ModelSource
from secondsite.disclosure import Limits
from secondsite.learners.abilities import PhotoEncoder
from secondsite.learners.card import Card, SeenSite
from secondsite.learners.images.build import new_network
from secondsite.learners.images.features import described
from secondsite.learners.images.model import ImageModel
from secondsite.learners.images.state_fit import StateMap, fit_state
from secondsite.learners.options import ImageOptions
from secondsite.learners.registry import load_as
from secondsite.pruning.heads import LinearHead
from secondsite.sites.photos.photos import Photos
from secondsite.storage.model_file import ModelFile
from secondsite.training import Journey


@dataclass
class ImageState(PhotoEncoder):
    """An image model or a bare backbone, and the map from its features to the state."""

    model: ImageModel
    map: StateMap | None = None
    _states: dict[bytes, np.ndarray] = field(default_factory=dict)  # so far, by an image's hash

    @classmethod
    def create(cls, image_model: ModelSource | None, device: str) -> Self:
        if image_model is None:
            network, _ = new_network(card := Card(0, limits=Limits()), ImageOptions())
            return cls(ImageModel(network.to(device).eval(), card))
        model = load_as(ImageModel, image_model, device).shareable()
        return cls(ImageModel(model.network, model.card, Journey()))

    @property
    def names(self) -> tuple[str, ...]:
        return self.map.names if self.map else ()

    @property
    def sites(self) -> tuple[SeenSite, ...]:
        return self.model.card.sites

    def words(self) -> str:
        network = self.model.network
        if not self.model.head.weight.any():
            return f"{network.architecture.name}, frozen"
        kept = f"{self.model.mask.sum():,} of {len(network.mask):,} features"
        return f"an image model on {network.architecture.name}, with {kept}"

    def fit(self, photos: Photos) -> None:
        with described(self.model.network, photos, several_passes=True) as site:
            self.map, self._states = fit_state(self.model, site), {}

    def encode(self, photos: Photos) -> np.ndarray:
        assert self.map is not None
        names, count = photos.contents.tolist(), self.model.network.settings.top_patches
        if (unknown := np.array([name not in self._states for name in names], bool)).any():
            new, detectors = photos.select(unknown), torch.tensor(self.map.detectors)
            with described(self.model.network, new) as each:
                for name, photo in zip(new.contents.tolist(), each, strict=True):
                    pooled = photo.patches.pooled(detectors, count).numpy()
                    self._states[name] = self.map.head(pooled)[0]
        return np.array([self._states[name] for name in names]).reshape(len(names), -1)

    def keep_the_rule(self) -> None:
        self.model.shareable()

    def to_file(self) -> ModelFile:
        file = self.model.to_file()
        if not self.map:
            return file
        own = {"detectors": self.map.detectors, **vars(self.map.head)}
        tensors = file.tensors | {f"state.{name}": array for name, array in own.items()}
        return replace(file, tensors=tensors, details=file.details | {"state": self.map.names})

    @classmethod
    def from_file(cls, file: ModelFile, device: str) -> Self:
        model = ImageModel.from_file(file, device)
        if not (own := file.group("state")):
            return cls(model)
        names, detectors = (
            tuple(map(str, file.details["state"])),
            own["detectors"].astype(np.float32),
        )
        shapes = own["weight"].shape, own["bias"].shape, detectors.shape[1:]
        width, size = model.network.term_width, len(names)
        if shapes != ((size, (1 + len(detectors)) * width), (size,), (width,)):
            raise ValueError("its image state does not fit its backbone")
        return cls(model, StateMap(names, detectors, LinearHead(own["weight"], own["bias"])))
