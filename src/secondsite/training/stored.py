"""A trained module and its journey, in a model file and in a report."""

from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.storage.model_file import ModelFile
from secondsite.training.loop import Journey
from secondsite.training.recipe import Recipe


def stored_tensors(module: nn.Module, journey: Journey) -> dict[str, np.ndarray]:
    groups = {"weights": module.state_dict(), "fisher": journey.anchor.total}
    return {
        f"{group}.{name}": tensor.cpu().numpy()
        for group, named in groups.items()
        for name, tensor in named.items()
    }


def tensor_group(file: ModelFile, group: str, device: torch.device) -> dict[str, Tensor]:
    return {name: torch.from_numpy(own).to(device) for name, own in file.group(group).items()}


def journey_words(recipe: Recipe, journey: Journey) -> dict[str, object]:
    visits = [f"{v.name} (epoch {v.kept_epoch} of {v.epochs})" for v in journey.visits]
    anchored = ", ".join(recipe.anchored) or "all"
    precision = "on CUDA" if recipe.mixed_precision else "never"
    return asdict(recipe) | {
        "anchored": anchored,
        "mixed_precision": precision,
        "visits": "; ".join(visits),
    }
