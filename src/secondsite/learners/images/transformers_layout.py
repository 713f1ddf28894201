"""Convert a ViT or DINOv2 of the transformers library to timm's module.

One implementation then serves token pruning, Grad-CAM and ONNX, and a model file does not depend on
the names inside transformers. The tests check that both libraries give the same outputs.
"""

import re
from typing import Any

import torch

from secondsite.errors import InputError
from secondsite.learners.images.architecture import VitShape
from secondsite.learners.images.checkpoints import State, without_prefix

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
