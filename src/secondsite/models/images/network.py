"""Framed pixels, a backbone, standardised and masked features, and a linear head."""

from typing import Any

import torch
from torch import Tensor, nn

from secondsite.models.images.architecture import Architecture
from secondsite.models.images.preprocessing import Preprocessing
from secondsite.models.images.settings import ImageSettings
from secondsite.models.images.token_pruning import REDUCERS, Reducer, Tokens, embed


class ImageNetwork(nn.Module):
    centre: Tensor  # (L,) these two standardise a frozen backbone's features
    spread: Tensor
    mask: Tensor

    def __init__(self, architecture: Architecture, settings: ImageSettings, backbone: Any) -> None:
        super().__init__()
        self.architecture, self.settings = architecture, settings
        self.intake = Preprocessing(settings)
        self.backbone = backbone
        self.reducer: Reducer | None = None
        self.add_reducer()

    def add_reducer(self) -> None:
        if kind := self.settings.tokens:
            reducer = REDUCERS[kind](self.backbone, self.settings.token_share)
            self.reducer = reducer.to(self.intake.mean.device)

    def add_head(self, width: int, outputs: int) -> None:
        self.head = nn.Linear(width, outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.register_buffer("mask", torch.ones(width, dtype=torch.bool))

    @torch.no_grad()
    def width(self) -> int:
        """How many features the backbone gives, found by running it."""
        size, device = self.settings.framing.size, self.intake.mean.device
        return self.pooled(torch.zeros(1, size, size, 3, dtype=torch.uint8, device=device)).shape[1]

    def forward(self, pixels: Tensor) -> Tensor:
        """(B, K) logits before calibration, from uint8 (B, S, S, 3)."""
        return self.head(self.features(self.pooled(pixels)))

    def features(self, pooled: Tensor) -> Tensor:
        return (pooled - self.centre) / self.spread * self.mask

    def pooled(self, pixels: Tensor) -> Tensor:
        """(B, L) what the backbone gives."""
        if self.settings.taps or self.reducer:
            return self.by_tokens(pixels)[0]
        maps = self.backbone.forward_features(self.intake(pixels)[0])
        return self.backbone.forward_head(maps, pre_logits=True).flatten(1)

    def by_tokens(self, pixels: Tensor) -> tuple[Tensor, Tokens]:
        """The same for a ViT, block by block, with the tokens that are left at the end."""
        vit, means = self.backbone, []
        tokens, prefix = embed(vit, *self.intake(pixels)), vit.num_prefix_tokens
        for index, block in enumerate(vit.blocks):
            if self.reducer:
                tokens = self.reducer(index, block, tokens)
            else:
                tokens = tokens._replace(x=block(tokens.x))
            if index + 1 in self.settings.taps:
                means.append(tokens.mean(vit.norm(tokens.x), tokens.lit, prefix))
        if means:
            return torch.cat(means, 1), tokens
        x = vit.norm(tokens.x)
        x = x[:, 0] if vit.global_pool == "token" else tokens.mean(x, tokens.size, prefix)
        return vit.fc_norm(x), tokens
