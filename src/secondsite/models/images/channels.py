"""Really remove pruned features, where each is one channel of a backbone's last convolution."""

from typing import Any

import torch
from timm.models import EfficientNet, MobileNetV3
from torch import Tensor, nn


def last_layers(backbone: Any) -> list[nn.Module]:
    """The last convolution and its batch norm; nothing if channels mix or are added to after it."""
    if not isinstance(backbone, EfficientNet | MobileNetV3):
        return []
    norm = backbone.bn2 if isinstance(backbone, EfficientNet) else backbone.norm_head
    if not isinstance(backbone.conv_head, nn.Conv2d):
        return []
    if isinstance(norm, nn.Identity):
        return [backbone.conv_head]
    return [backbone.conv_head, norm] if isinstance(norm, nn.BatchNorm2d) else []


@torch.no_grad()
def keep_channels(backbone: Any, kept: Tensor) -> None:
    for layer in last_layers(backbone):
        keep_rows(layer, kept, "weight", "bias", "running_mean", "running_var")
        setattr(
            layer, "out_channels" if isinstance(layer, nn.Conv2d) else "num_features", len(kept)
        )


def keep_rows(module: nn.Module, kept: Tensor, *names: str) -> None:
    """Shorten those of these parameters and buffers that the module has."""
    for name in names:
        if (old := getattr(module, name, None)) is not None:
            new = old.detach()[kept.to(old.device)]
            is_parameter = isinstance(old, nn.Parameter)
            setattr(module, name, nn.Parameter(new, old.requires_grad) if is_parameter else new)
