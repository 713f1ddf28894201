"""Describe a backbone, so that it can be rebuilt offline. Every backbone is a timm module."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import timm
import torch
from pydantic import Field
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from secondsite.learners.images.channels import keep_channels

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class VitShape:
    """The dimensions of a plain vision transformer (ViT) for which timm has no name."""

    patch: Annotated[int, Field(ge=2, le=64)]
    width: Annotated[int, Field(ge=1, le=2048)]
    depth: Annotated[int, Field(ge=1, le=64)]
    heads: Annotated[int, Field(ge=1, le=64)]
    hidden: Annotated[int, Field(ge=1, le=8192)]  # the width of a block's MLP
    layer_scale: bool
    epsilon: float


@dataclass(frozen=True)
class Architecture:
    """Everything but the weights that is needed to rebuild a backbone."""

    name: str  # timm's name or, if `vit` is set, the file or repository that it came from
    vit: VitShape | None = None
    mean_of_patches: bool = False  # whether a ViT gives this mean in place of its class token
    channels: int | None = None  # how many channels pruning has left in the last convolution


def build(architecture: Architecture, size: int, pretrained: bool = False) -> Any:
    """Build the backbone, without a classifier, for square pictures of this size."""
    options: dict[str, Any] = {"global_pool": "avg"} if architecture.mean_of_patches else {}
    if vit := architecture.vit:
        backbone: Any = VisionTransformer(
            size,
            vit.patch,
            num_classes=0,
            embed_dim=vit.width,
            depth=vit.depth,
            num_heads=vit.heads,
            mlp_ratio=(vit.hidden + 0.5) / vit.width,  # timm rounds the product down
            init_values=1.0 if vit.layer_scale else None,
            norm_layer=partial(nn.LayerNorm, eps=vit.epsilon),
            **options,
        )
    else:
        if timm_settings(architecture.name).get("fixed_input_size"):
            options["img_size"] = size
        backbone = timm.create_model(architecture.name, pretrained, num_classes=0, **options)
    if architecture.channels:
        keep_channels(backbone, torch.arange(architecture.channels))
    return backbone


def timm_settings(name: str) -> dict[str, Any]:
    """Return timm's settings for an architecture, such as its input size, mean and std.

    Only a name in timm's own list is accepted, and never a path or a repository, so that opening a
    model file cannot cause a download.
    """
    if ":" in name or not timm.is_model(name):
        raise ValueError(f"timm {timm.__version__} has no architecture {name!r}")
    try:
        settings = timm.get_pretrained_cfg(name)
    except RuntimeError:
        raise ValueError(f"timm {timm.__version__} has no weights tagged as {name!r}") from None
    return (settings or timm.models.PretrainedCfg()).to_dict()
