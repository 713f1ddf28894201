"""Read a third party's file of weights without running its code, and load it into a backbone.

A ViT or DINOv2 of the transformers library is converted to timm's module. One implementation then
serves token pruning, Grad-CAM and ONNX, and a model file does not depend on the names inside
transformers. The tests check that both libraries give the same outputs.
"""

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
from secondsite.learners.images.backbones import VitShape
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

MODEL_TYPES = ("vit", "dinov2")
_NAMES = {
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.": "",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"^layernorm\.": "norm.",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)": r"attn.\1",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}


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
    needed = {
        key: t for key, t in backbone.state_dict().items() if not _PRETRAINING_ONLY.search(key)
    }
    state = without_prefix(checkpoint.state, next(iter(needed)))
    if "pos_embed" in state and "pos_embed" in needed:
        state["pos_embed"] = _resized(state["pos_embed"].float(), needed["pos_embed"])
    leftover = {
        key: t
        for key, t in state.items()
        if key not in needed and not _PRETRAINING_ONLY.search(key)
    }
    body = {key.partition(".")[0] for key in needed} - {"head"}
    faults = {
        "it lacks": [key for key in needed if key not in state],
        "it has another shape for": [
            k for k in needed if state.get(k, needed[k]).shape != needed[k].shape
        ],
        "it also has": [k for k in leftover if k.partition(".")[0] in body or "token" in k],
    }
    for fault, keys in faults.items():
        if keys:
            raise InputError(
                f"{checkpoint.source} does not fit {name}: {fault} {listed(keys, 3)}. "
                "Give its timm architecture as `backbone`, and the file as `weights`."
            )
    if not all(state[key].isfinite().all() for key in needed):
        raise InputError(f"{checkpoint.source} holds NaN or infinity. Use an earlier checkpoint.")
    backbone.load_state_dict({key: state[key] for key in needed}, strict=False)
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


def vit_shape(source: str, config: dict[str, Any]) -> VitShape:
    """Read a ViT's dimensions from the `config.json` of a transformers model."""
    kind = config.get("model_type")
    plain = config.get("hidden_act", "gelu") == "gelu" and not config.get("use_swiglu_ffn")
    if kind not in MODEL_TYPES or not plain:
        activation = "" if plain else " with no GELU"
        raise InputError(
            f"{source} is a transformers model of the kind {kind!r}{activation}. Only its plain "
            "ViT and DINOv2 are supported. Use timm's name for this model."
        )
    width = config.get("hidden_size", 768)
    return VitShape(
        config.get("patch_size", 16 if kind == "vit" else 14),
        width,
        config.get("num_hidden_layers", 12),
        config.get("num_attention_heads", 12),
        config.get("intermediate_size", 3072)
        if kind == "vit"
        else int(width * config.get("mlp_ratio", 4)),
        kind == "dinov2",
        config.get("layer_norm_eps", 1e-12 if kind == "vit" else 1e-6),
    )


def in_timm_names(state: State) -> State:
    """Rename the weights as timm does, and join each block's query, key and value weights."""
    renamed = {}
    for name, tensor in without_prefix(state, "embeddings.cls_token").items():
        for old, new in _NAMES.items():
            name = re.sub(old, new, name)
        renamed[name] = tensor
    for query in [name for name in renamed if ".attn.q." in name]:
        three = [query.replace(".q.", f".{letter}.") for letter in "qkv"]
        if all(name in renamed for name in three):
            renamed[query.replace(".q.", ".qkv.")] = torch.cat([renamed.pop(n) for n in three])
    return renamed
