"""Store a torch module with its Fisher and its visits, load it, and describe its training."""

from collections.abc import Iterable
from dataclasses import asdict, replace

import numpy as np
import torch
from torch import nn

from secondsite.disclosure import rounded_down
from secondsite.storage.model_file import ModelFile
from secondsite.training.devices import device_of
from secondsite.training.fisher import Anchor
from secondsite.training.loop import Journey, Visit
from secondsite.training.recipe import Recipe


def stored_tensors(module: nn.Module, journey: Journey) -> dict[str, np.ndarray]:
    """Return the weights and the Fisher under the names that they have in a model file."""
    groups = {"weights": module.state_dict(), "fisher": journey.anchor.total}
    return {
        f"{group}.{name}": tensor.cpu().numpy()
        for group, named in groups.items()
        for name, tensor in named.items()
    }


def load_into(module: nn.Module, file: ModelFile, visits: tuple[Visit, ...]) -> Journey:
    """Give the module its stored weights, and return the stored Fisher with these visits.

    Raises `ValueError` or `RuntimeError` if the tensors do not fit the module.
    """
    weights, fisher = (
        {name: torch.from_numpy(own).to(device_of(module)) for name, own in file.group(g).items()}
        for g in ("weights", "fisher")
    )
    own = module.state_dict()
    for name, tensor in (*weights.items(), *fisher.items()):
        if name not in own or tensor.dtype != own[name].dtype:
            raise ValueError(f"its network has no {name} of that type")
    for name, tensor in fisher.items():  # it is smaller if variables were added since
        shapes = tensor.shape, own[name].shape
        if (tensor < 0).any() or any(a > b for a, b in zip(*shapes, strict=True)):
            raise ValueError(f"its Fisher of {name} does not fit")
    module.load_state_dict(weights)
    return Journey(Anchor(fisher), visits)


def training_settings(recipe: Recipe, journey: Journey) -> dict[str, object]:
    """Return the recipe and the visits as a report lists them."""
    visits = [f"{v.name} (epoch {v.kept_epoch} of {v.epochs})" for v in journey.visits]
    anchored = ", ".join(recipe.anchored) or "all"
    precision = "on CUDA" if recipe.mixed_precision else "never"
    return asdict(recipe) | {
        "anchored": anchored,
        "mixed_precision": precision,
        "visits": "; ".join(visits),
    }


def rounded_visits(visits: tuple[Visit, ...], limit: int, first: int = 0) -> tuple[Visit, ...]:
    """Round down the samples of each visit from the `first` on, so that they differ by no small
    number from another count of the same site."""
    rounded = (replace(v, samples=rounded_down(v.samples, limit)) for v in visits[first:])
    return (*visits[:first], *rounded)


def merged_visits(own: tuple[Visit, ...], copies: Iterable[tuple[Visit, ...]]) -> tuple[Visit, ...]:
    """Return a model's own visits, and after them those that each of its copies has added."""
    return (*own, *(visit for visits in copies for visit in visits[len(own) :]))
