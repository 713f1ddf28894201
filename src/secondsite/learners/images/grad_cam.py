"""Grad-CAM (Selvaraju et al., 2017), for convolutional networks and transformers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from secondsite.errors import InputError
from secondsite.learners.images.network import ImageNetwork
from secondsite.training.devices import device_of


def grad_cam(
    network: ImageNetwork, pixels: np.ndarray, rows: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Return an (S, S) saliency map of one picture for each of `rows`.

    Each row holds (L,) weights on the unmasked features, and so defines a logit. Its map is
    ReLU(Σ_c α_c A_c), where A_c is channel c of the activations and α_c is the mean gradient of the
    logit over that channel.
    """
    network.eval().requires_grad_(False)
    if network.reducer:
        network.reducer.compact = False
    batch = torch.tensor(pixels[None], device=device_of(network))
    pooled, layers = _activations(network, batch)
    features = (pooled[0] - network.centre) / network.spread
    values = [_as_grid(network, layer.detach()) for layer in layers]
    if sum(map(len, values)) == len(features) and not _reads_class_token(network):
        # The head reads these channels after subtracting their training mean, so do the same.
        centres = network.centre.split([len(value) for value in values])
        values = [value - c[:, None, None] for value, c in zip(values, centres, strict=True)]
    maps = []
    for row in rows:
        logit = features @ torch.from_numpy(row).float().to(features.device)
        heat = torch.zeros(values[0].shape[1:], device=features.device)
        gradients = torch.autograd.grad(logit, layers, retain_graph=True)
        for value, gradient in zip(values, gradients, strict=True):
            grid = _as_grid(network, gradient)
            # Dropped tokens, and those outside the retina, have no gradient and get no heat.
            contributes = grid.abs().sum(0) > 0
            heat += (grid.mean((1, 2), keepdim=True) * value).sum(0) * contributes
        size = pixels.shape[:2]
        large = nn.functional.interpolate(heat.relu()[None, None], size, mode="bilinear")
        maps.append(large[0, 0].cpu().numpy())
    return maps


def _reads_class_token(network: ImageNetwork) -> bool:
    backbone = network.backbone
    is_vit = isinstance(backbone, VisionTransformer) or hasattr(backbone, "cls_token")
    return is_vit and not network.settings.taps


def _activations(network: ImageNetwork, batch: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Run the network, and return its pooled features and the activations to draw maps from."""
    backbone, layers = network.backbone, []

    def keep(module: Any, inputs: Any, output: Tensor) -> Tensor:
        layers.append(output.detach().requires_grad_())
        return layers[-1]

    if network.settings.taps:
        watched = backbone.norm
    elif _reads_class_token(network):  # after the last attention, patches no longer matter
        watched = getattr(getattr(backbone, "blocks", [None])[-1], "norm1", None)
        if watched is None:
            raise _unsupported(network)
    else:
        maps = keep(None, None, backbone.forward_features(network.intake(batch)[0]))
        return backbone.forward_head(maps, pre_logits=True).flatten(1), layers
    with watched.register_forward_hook(keep):
        return network.pooled(batch), layers


def _as_grid(network: ImageNetwork, layer: Tensor) -> Tensor:
    """Return one picture's activations as (C, H, W), from any of timm's layouts."""
    if layer.ndim == 4:
        last = getattr(network.backbone, "output_fmt", "") == "NHWC"
        return layer[0].permute(2, 0, 1) if last else layer[0]
    if layer.ndim != 3:
        raise _unsupported(network)
    side = math.isqrt(layer.shape[1])
    return layer[0, -(side**2) :].T.unflatten(1, (side, side))


def _unsupported(network: ImageNetwork) -> InputError:
    return InputError(f"{network.architecture.name} has no map of features for Grad-CAM to use.")
