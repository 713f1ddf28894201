"""Read a third party's file of weights without running its code, and load it into a backbone."""

import argparse
import math
import pathlib
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from torch import Tensor

from secondsite.errors import InputError, listed
from secondsite.pruning.heads import LinearHead, linear_head
from secondsite.tables.files import require_exists

State = dict[str, Tensor]

_WRAPPERS = ("state_dict", "model_state_dict", "model", "teacher", "net", "network", "module")
# What training scripts save beside the weights. None of these runs code when it is loaded.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    pathlib.PosixPath,
    np.dtype,
    np.ndarray,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
    *(
        (function, f"numpy.{core}.multiarray.{function.__name__}")
        for function in (np.float64().__reduce__()[0], np.zeros(0).__reduce__()[0])
        if callable(function)
        for core in ("core", "_core")
    ),
]
# Weights that only pretraining uses, and that are ignored.
_PRETRAINING_ONLY = re.compile(
    r"decoder|mask_token|dino_head|ibot_head|pooler\.|num_batches_tracked"
)


@dataclass(frozen=True)
class Checkpoint:
    """The weights in a file, by name."""

    source: str
    state: State
    classes: tuple[str, ...] = ()  # the label of each output, if the file says


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a safetensors or PyTorch file, and find the weights inside any wrapping dicts."""
    require_exists(path)
    try:
        with path.open("rb") as file:
            safetensors = file.read(9)[8:] == b"{"
        with torch.serialization.safe_globals(_HARMLESS):
            content = load_file(path) if safetensors else torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        held = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"{path} holds {held[1] if held else 'something other than weights'}, which cannot be "
            "loaded safely. Save the weights alone: torch.save(model.state_dict(), path)."
        ) from None
    except (SafetensorError, RuntimeError, EOFError, OSError, LookupError, ValueError):
        raise InputError(
            f"{path} is damaged, or is no PyTorch or safetensors file of weights. Copy it again."
        ) from None
    classes = _classes(content) if isinstance(content, Mapping) else ()
    while isinstance(content, Mapping) and (
        inner := [content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping)]
    ):
        content = inner[0]
    entries = content.items() if isinstance(content, Mapping) else ()
    state = {
        re.sub(r"blocks\.\d+\.(?=\d+\.(norm[12]|attn|mlp|ls[12])\.)", "blocks.", str(name)): tensor
        for name, tensor in entries
        if isinstance(tensor, Tensor)
    }  # DINOv2 numbers its blocks within chunks
    if not state:
        raise InputError(f"{path} holds no weights. Save them as model.state_dict().")
    return Checkpoint(str(path), state, classes)


def _classes(content: Mapping) -> tuple[str, ...]:
    """Return the class names that a training script saved beside the weights, if any."""
    if isinstance(places := content.get("class_to_idx"), Mapping):
        return tuple(str(name) for name in sorted(places, key=lambda name: places[name]))
    names = content.get("classes", content.get("class_names"))
    return tuple(map(str, names)) if isinstance(names, list | tuple) else ()


def without_prefix(state: State, *endings: str) -> State:
    """Strip a wrapper's prefix, such as `module.` or `backbone.`, from the weights' names.

    The prefix is whatever comes before one of `endings` in the shortest name that ends so.
    """
    found = [
        name.removesuffix(ending)
        for name in state
        for ending in endings
        if f".{name}".endswith(f".{ending}")
    ]
    prefix = min(found, key=len, default="")
    return {name.removeprefix(prefix): tensor for name, tensor in state.items()}


def load_into(backbone: Any, name: str, checkpoint: Checkpoint) -> State:
    """Load a checkpoint into a backbone, and return the weights that are left over.

    The checkpoint must hold every weight of the backbone. Errors call the backbone `name`.
    """
    own = {key: t for key, t in backbone.state_dict().items() if not _PRETRAINING_ONLY.search(key)}
    state = without_prefix(checkpoint.state, next(iter(own)))
    if "pos_embed" in state and "pos_embed" in own:
        state["pos_embed"] = _resized(state["pos_embed"].float(), own["pos_embed"])
    leftover = {
        key: t for key, t in state.items() if key not in own and not _PRETRAINING_ONLY.search(key)
    }
    body = {key.partition(".")[0] for key in own} - {"head"}
    faults = {
        "it lacks": [key for key in own if key not in state],
        "it has another shape for": [k for k in own if state.get(k, own[k]).shape != own[k].shape],
        "it also has": [k for k in leftover if k.partition(".")[0] in body or "token" in k],
    }
    for fault, keys in faults.items():
        if keys:
            raise InputError(
                f"{checkpoint.source} does not fit {name}: {fault} {listed(keys, 3)}. "
                "Give its timm architecture as `backbone`, and the file as `weights`."
            )
    if not all(state[key].isfinite().all() for key in own):
        raise InputError(f"{checkpoint.source} holds NaN or infinity. Use an earlier checkpoint.")
    backbone.load_state_dict({key: state[key] for key in own}, strict=False)
    return leftover


def _resized(positions: Tensor, like: Tensor) -> Tensor:
    """Interpolate a ViT's position embedding to the shape of `like`, for another picture size."""
    if positions.shape == like.shape or positions.ndim != 3:
        return positions
    side = math.isqrt(like.shape[1])
    prefix_tokens = like.shape[1] - side**2  # the class token
    if math.isqrt(positions.shape[1]) ** 2 + prefix_tokens != positions.shape[1]:
        return positions
    return resample_abs_pos_embed(positions, [side, side], None, prefix_tokens, antialias=False)


def only_head(leftover: State, width: int) -> LinearHead | None:
    """Return the checkpoint's classifier if the leftover weights are exactly one linear layer.

    The layer must take the backbone's `width` features. With two heads or a hidden layer,
    `head(features(x))` would not equal `model(x)`, so the result is None.
    """
    weights = [key for key in leftover if key.endswith("weight")]
    if len(weights) != 1 or set(leftover) - {weights[0], bias := weights[0][:-6] + "bias"}:
        return None
    weight = leftover[weights[0]]
    if weight.ndim < 2 or weight.shape[1] != width or weight[0].numel() != width:
        return None
    return linear_head(weight.flatten(1), leftover.get(bias), width)
