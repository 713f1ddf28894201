"""What the workflows need of a model of any kind, and how they load one."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import polars as pl

from secondsite.data.arrays import open_arrays
from secondsite.data.features import has_several_labels
from secondsite.data.predictions.table import Predictions
from secondsite.data.site import Site
from secondsite.errors import InputError, listed, require_range
from secondsite.models import linear_head as bare_head
from secondsite.models.card import Card, SeenSite
from secondsite.pruning.heads import LinearHead
from secondsite.runs.sources import Sources, first_source
from secondsite.storage import run_folder
from secondsite.storage.model_file import IMAGES, ModelFile, is_model_file, read_model_file

if TYPE_CHECKING:
    import torch

    from secondsite.models.images.model import Classifier


class Model(Protocol):
    """`features(data)`, and then a linear head."""

    card: Card

    @property
    def head(self) -> LinearHead: ...
    @property
    def mask(self) -> np.ndarray: ...
    def replace_head(self, head: LinearHead, mask: np.ndarray) -> None: ...
    def reader(self, by: Sequence[str]) -> Callable[[Any], list[Site]]:
        """A function from what a user names as a site to the sites in it."""

    def meet(self, site: Site) -> None:
        """Refuse a site that the model cannot score, and tell of any differences."""

    def features(self, data: Any) -> np.ndarray: ...
    def logits(self, data: Any) -> np.ndarray: ...
    def settings(self) -> dict[str, object]: ...
    def to_file(self) -> ModelFile: ...


def load_model(
    path: Path, sites: Sources, positive: str | None, device: str, seed: int | None = None
) -> Model:
    """A model file, or anybody's head. For that, the first of `sites` shows whether the outputs are
    classes or labels, and `seed` sets the split."""
    require_range("--seed", seed, 0, 2**32 - 1)
    path, positive = run_folder.model_path(path), None if positive is None else str(positive)
    if not is_model_file(path):
        if path.suffix.lower() in (".pt", ".pth", ".ckpt", ".bin"):
            raise InputError(
                f"{path} is a PyTorch checkpoint. Make a model of it first: "
                f"secondsite train images SITE --backbone {path} --epochs 0 --out DIR"
            )
        with open_arrays(path) as arrays:
            several_labels = partial(has_several_labels, first_source(sites))
            return bare_head.imported_head(arrays, several_labels, positive, seed or 0)
    model = _stored(path, positive, device)
    if seed not in (None, model.card.split_seed):
        raise InputError("The model file fixes the split that it was made on. Leave --seed out.")
    return model


def _stored(path: Path, positive: str | None, device: str) -> Model:
    file = read_model_file(path)
    if file.kind == bare_head.KIND:
        head = bare_head.stored_head(path, file)
        if positive is not None and head.card.outcome.names != (positive,):
            raise InputError(
                f"{path} predicts {listed(head.card.outcome.names)}. Leave --positive out."
            )
        return head
    from secondsite.training.devices import choose_device  # torch is loaded only where it is needed

    model = stored_model(path, file, choose_device(device))
    model.card.positive = model.card.positive if positive is None else positive
    return model


def stored_model(path: Path, file: ModelFile, device: "torch.device") -> Model:
    """A twin or a classifier of photographs. `path` is for messages."""
    if file.kind == IMAGES:
        from secondsite.models.images.model import stored_classifier

        return stored_classifier(path, file, device)
    from secondsite.models.twin.model import stored_twin

    return stored_twin(path, file, device)


def load_classifier(path: Path, device: str) -> "Classifier":
    """For the commands that only an image model can serve."""
    from secondsite.models.images.model import stored_classifier
    from secondsite.training.devices import choose_device

    path = run_folder.model_path(path)
    return stored_classifier(path, read_model_file(path), choose_device(device))


def predictions_at(site: Site, card: Card, logits: np.ndarray) -> Predictions:
    keys = site.data.keys().select(pl.lit(site.name).alias("site"), pl.all())
    labels, risks = site.data.label_matrix, card.risks(logits)
    return Predictions(
        card.outcome, keys, labels, risks, threshold=card.threshold, hours=site.data.hours
    )


def remember(card: Card, sites: Sequence[Site]) -> None:
    """Note that these sites' rows have shaped the model."""
    seen = [SeenSite(site.name, site.digest, site.simulated) for site in sites]
    card.sites = tuple(dict.fromkeys([*card.sites, *seen]))
