"""Run a frozen ViT's matrix products in bfloat16, on a processor that has instructions for it.

Autocast would move risks by more than 0.01. Most rounding errors average out over the patches, so
only those that shift all patches alike are avoided here:

- A new model's weights are rounded once, for every machine.
- The mean of the tokens stays in float32.
- So do the class token and any registers, to which every patch attends.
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


def for_inference(network: ImageNetwork) -> ImageNetwork:
    """Return a copy in bfloat16 that shares its weights, or itself if that does not suit it. The
    sums that pass from block to block stay in float32."""
    if not suits_bfloat16(network):
        return network
    network = copy.deepcopy(network, {id(weight): weight for weight in network.parameters()})
    first = max(1, network.backbone.num_prefix_tokens)
    for block in network.backbone.blocks:
        block.attn, block.mlp = _Attention(block.attn, first), _Mlp(block.mlp, first)
    return network


class _Mlp(nn.Module):
    """Each of these layers takes (B, N, C) tokens, and keeps the `first` of them in float32."""

    def __init__(self, mlp: nn.Module, first: int) -> None:
        super().__init__()
        self.exact, self.rounded, self.first = mlp, copy.deepcopy(mlp).bfloat16(), first

    def forward(self, x: Tensor) -> Tensor:
        y = self.rounded(x.bfloat16()).float()
        y[:, : self.first] = self.exact(x[:, : self.first])
        return y


class _Linear(nn.Module):
    """Rounds only how each token differs from their mean."""

    def __init__(self, layer: nn.Linear, first: int) -> None:
        super().__init__()
        self.exact, self.weight, self.first = layer, layer.weight.detach().bfloat16(), first

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(1, keepdim=True)
        exact = self.exact(torch.cat([x[:, : self.first], mean], 1))
        y = nn.functional.linear((x - mean).bfloat16(), self.weight).float().add_(exact[:, -1:])
        y[:, : self.first] = exact[:, :-1]
        return y


class _Attention(nn.Module):
    """One head at a time, whose scores then fit the processor's cache. That takes half the time of
    torch's fused attention."""

    def __init__(self, attention: Any, first: int) -> None:
        super().__init__()
        self.layer, self.first = attention, first
        self.qkv, self.proj = _Linear(attention.qkv, first), _Linear(attention.proj, first)

    def forward(self, x: Tensor, **_: object) -> Tensor:
        layer, first = self.layer, self.first
        q, k, v = self.qkv(x).unflatten(-1, (3, layer.num_heads, -1)).permute(2, 3, 0, 1, 4)
        q, k = layer.q_norm(q) * layer.scale, layer.k_norm(k)
        k = k - k[:, :, :1]  # the softmax does not notice, and the class token's score is exactly 0
        heads = zip(q.bfloat16(), k.bfloat16(), v.bfloat16(), strict=True)
        y = torch.cat([_attended(*head) for head in heads], -1).float()
        y[:, :first] = _attended(q[:, :, :first], k, v).permute(1, 2, 0, 3).flatten(2)
        return self.proj(layer.norm(y))


def _attended(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (q @ k.mT).softmax(-1) @ v
