"""Remove pruned features from a backbone in which each is a channel of the last convolution."""

from typing import Any

import torch
from timm.models import EfficientNet, MobileNetV3
from torch import Tensor, nn


def last_layers(backbone: Any) -> list[nn.Module]:
    """Return the last convolution, and its batch norm if it has one.

    The list is empty if channels cannot be removed there, because later layers mix them or a
    residual connection adds to them.
    """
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
    """Shrink the last layers, in place, to the channels whose indices are `kept`."""
    for layer in last_layers(backbone):
        keep_rows(layer, kept, "weight", "bias", "running_mean", "running_var")
        setattr(
            layer, "out_channels" if isinstance(layer, nn.Conv2d) else "num_features", len(kept)
        )


def keep_rows(module: nn.Module, kept: Tensor, *names: str) -> None:
    """Keep only the rows `kept` of each named parameter or buffer that the module has."""
    for name in names:
        if (old := getattr(module, name, None)) is not None:
            new = old.detach()[kept.to(old.device)]
            is_parameter = isinstance(old, nn.Parameter)
            setattr(module, name, nn.Parameter(new, old.requires_grad) if is_parameter else new)
