"""Run a frozen ViT's matrix products in bfloat16, on a processor that has instructions for it.

Autocast would move risks by more than 0.01, for two reasons that are avoided here. Rounded weights
shift every picture alike, so a new model's are rounded once, for every machine. And attention's
keys are large numbers with small differences, so their mean is kept apart in float32.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from secondsite.learners.images.network import ImageNetwork
from secondsite.learners.images.token_pruning import is_plain_vit
from secondsite.training.devices import device_of, has_bfloat16


def _linear_weights(vit: Any) -> list[Tensor]:
    layers = (layer for layer in vit.blocks.modules() if isinstance(layer, nn.Linear))
    return [weight.detach() for layer in layers for weight in layer.parameters()]


def round_weights(vit: Any) -> None:
    """Round the weights of the blocks' linear layers to what bfloat16 holds, in place."""
    for weight in _linear_weights(vit):
        weight.copy_(weight.bfloat16())


def suits_bfloat16(network: ImageNetwork) -> bool:
    """Return whether to use it here. Weights that were trained since they were rounded rule it
    out, as do those of a file from before weights were rounded."""
    vit, quicker = network.backbone, has_bfloat16(device_of(network))
    if not (quicker and network.settings.taps and is_plain_vit(vit)):
        return False
    unchanged = not (network.reducer or network.architecture.custom)
    return unchanged and all(w.equal(w.bfloat16().float()) for w in _linear_weights(vit))


def in_bfloat16(network: ImageNetwork) -> ImageNetwork:
    """Return a copy for inference. The sums that pass from block to block stay in float32."""
    network = copy.deepcopy(network)
    for block in network.backbone.blocks:
        block.attn, block.mlp = _Attention(block.attn), _Mlp(block.mlp)
    return network


class _Mlp(nn.Module):
    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp.bfloat16()

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(x.bfloat16())


class _Centred(nn.Module):
    """A linear layer that rounds only how each of (B, N, C) tokens differs from their mean."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.layer, self.weight = layer, layer.weight.detach().bfloat16()

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(1, keepdim=True)
        differences = nn.functional.linear((x - mean).bfloat16(), self.weight)
        return differences.float().add_(self.layer(mean))


class _Attention(nn.Module):
    """One head at a time, whose scores then fit the processor's cache. That takes half the time of
    torch's fused attention."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.layer = attention
        self.qkv, self.proj = _Centred(attention.qkv), _Centred(attention.proj)

    def forward(self, x: Tensor, **_: object) -> Tensor:
        layer = self.layer
        q, k, v = self.qkv(x).unflatten(-1, (3, layer.num_heads, -1)).permute(2, 3, 0, 1, 4)
        q, k = layer.q_norm(q) * layer.scale, layer.k_norm(k)
        k = k - k.mean(2, keepdim=True)  # which the softmax does not notice
        heads = zip(q.bfloat16(), k.bfloat16(), v.bfloat16(), strict=True)
        attended = torch.cat([(q @ k.mT).softmax(-1) @ v for q, k, v in heads], -1)
        return self.proj(layer.norm(attended.float()))
