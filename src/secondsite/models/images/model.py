"""A trained classifier of photographs: what it predicts, and how it is stored."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from pydantic import TypeAdapter

from secondsite.data.photos.photos import Photos
from secondsite.data.photos.reader import PhotoReader
from secondsite.data.site import Site
from secondsite.errors import InputError
from secondsite.models.card import Card, StoredCard
from secondsite.models.images import channels
from secondsite.models.images.architecture import Architecture, build
from secondsite.models.images.features import pooled_features
from secondsite.models.images.network import ImageNetwork
from secondsite.models.images.settings import LARGEST_SIZE, ImageSettings
from secondsite.models.torch_io import load_into, stored_tensors, training_settings
from secondsite.pruning.heads import LinearHead, linear_head
from secondsite.storage.model_file import IMAGES, ModelFile, damaged
from secondsite.training import Anchor, Journey, Visit


@dataclass
class Classifier:
    network: ImageNetwork
    card: Card
    journey: Journey = field(default_factory=Journey)
    unpruned: LinearHead | None = None  # the head before pruning, while the backbone is the same

    @property
    def head(self) -> LinearHead:
        return linear_head(self.network.head.weight, self.network.head.bias)

    @property
    def mask(self) -> np.ndarray:
        return self.network.mask.cpu().numpy().copy()

    def replace_head(self, head: LinearHead, mask: np.ndarray) -> None:
        self.unpruned = self.unpruned or self.head
        self.set_head(head)
        self.network.mask.copy_(torch.from_numpy(mask))

    @torch.no_grad()
    def set_head(self, head: LinearHead) -> None:
        self.network.head.weight.copy_(torch.from_numpy(head.weight).float())
        self.network.head.bias.copy_(torch.from_numpy(head.bias).float())

    def remove_masked_channels(self) -> bool:
        """Where the backbone allows it. The risks stay the same."""
        network = self.network
        kept, layers = network.mask.nonzero()[:, 0], channels.last_layers(network.backbone)
        if not layers or not 0 < len(kept) < len(network.mask):
            return False
        rows = {id(parameter) for layer in layers for parameter in layer.parameters()}
        total = dict(self.journey.anchor.total)
        for name, parameter in network.named_parameters():
            if name in total and (id(parameter) in rows or name == "head.weight"):
                total[name] = total[name].index_select(int(name == "head.weight"), kept)
        self.journey = replace(self.journey, anchor=Anchor(total))
        channels.keep_channels(network.backbone, kept)
        channels.keep_rows(network, kept, "centre", "spread", "mask")
        network.head.weight = torch.nn.Parameter(network.head.weight.detach()[:, kept])
        network.head.in_features = len(kept)
        network.architecture = replace(network.architecture, channels=len(kept))
        self.unpruned = None
        return True

    def reader(self, by: Sequence[str]) -> PhotoReader:
        return PhotoReader(self.card.positive, by, self.card.outcome)

    def meet(self, site: Site[Photos]) -> None:
        """Any photograph can be scored."""

    def features(self, data: Photos) -> np.ndarray:
        """(N, L) what the head reads."""
        found, network = pooled_features(self.network, data), self.network
        found -= network.centre.cpu().numpy()
        found *= self.mask / network.spread.cpu().numpy()
        return found

    def logits(self, data: Photos) -> np.ndarray:
        return self.head(self.features(data))

    def settings(self) -> dict[str, object]:
        settings = self.network.settings
        shown = {k: v for k, v in asdict(settings).items() if k not in ("recipe", "framing")}
        return {
            "model": f"{self.network.architecture.name}, with {len(self.mask):,} features",
            **({"event": self.card.positive} if self.card.positive else {}),
            "framing": settings.framing.words,
            **shown,
            **training_settings(settings.recipe, self.journey),
        }

    def to_file(self) -> ModelFile:
        network = self.network
        tensors = stored_tensors(network, self.journey)
        if self.unpruned:
            tensors |= {f"unpruned.{name}": array for name, array in vars(self.unpruned).items()}
        details = _Details(network.architecture, network.settings, self.journey.visits, self.card)
        return ModelFile(IMAGES, tensors, asdict(details))


@dataclass(frozen=True)
class _Details:
    """The JSON of an image model's file."""

    architecture: Architecture
    settings: ImageSettings
    visits: tuple[Visit, ...]
    card: StoredCard


def stored_classifier(path: Path, file: ModelFile, device: torch.device) -> Classifier:
    if file.kind != IMAGES:
        raise InputError(f"{path} is a model of kind {file.kind!r}, not one for photographs.")
    try:
        details = TypeAdapter(_Details).validate_python(file.details)
        if not 0 < (size := details.settings.framing.size) <= LARGEST_SIZE:
            raise ValueError(f"its pictures are {size} pixels wide")
        with torch.random.fork_rng([]):
            backbone = build(details.architecture, size)
            network = ImageNetwork(details.architecture, details.settings, backbone)
            network.add_head(len(file.tensors["weights.mask"]), len(details.card.outcome.names))
        journey = load_into(network.to(device), file, details.visits)
        if network.eval().width() != len(network.mask):
            raise ValueError("its head does not fit its backbone")
        before = file.group("unpruned")
        unpruned = linear_head(before["weight"], before["bias"]) if before else None
    except (ValueError, RuntimeError, LookupError, TypeError, AssertionError) as error:
        raise damaged(path, error) from None
    return Classifier(network, details.card, journey, unpruned)
