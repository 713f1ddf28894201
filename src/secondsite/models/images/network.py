"""The network that turns framed photographs into logits."""

from typing import Any

import torch
from torch import Tensor, nn

from secondsite.models.images.architecture import Architecture
from secondsite.models.images.preprocessing import Preprocessing
from secondsite.models.images.settings import ImageSettings
from secondsite.models.images.token_pruning import REDUCERS, Reducer, Tokens, embed


class ImageNetwork(nn.Module):
    """Preprocessing, a backbone, standardised and masked features, and a linear head.

    In shapes, B is the batch, S the side of a picture, L the features and K the outputs.
    """

    centre: Tensor  # (L,) these two standardise a frozen backbone's features
    spread: Tensor
    mask: Tensor  # (L,) False for a feature that was pruned

    def __init__(self, architecture: Architecture, settings: ImageSettings, backbone: Any) -> None:
        super().__init__()
        self.architecture, self.settings = architecture, settings
        self.intake = Preprocessing(settings)
        self.backbone = backbone
        self.reducer: Reducer | None = None
        self.add_reducer()

    def add_reducer(self) -> None:
        """Add the token-pruning module that the settings name, if they name one."""
        if kind := self.settings.tokens:
            reducer = REDUCERS[kind](self.backbone, self.settings.token_share)
            self.reducer = reducer.to(self.intake.mean.device)

    def add_head(self, width: int, outputs: int) -> None:
        """Add a head of zeros, with no standardisation and every feature kept."""
        self.head = nn.Linear(width, outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.register_buffer("mask", torch.ones(width, dtype=torch.bool))

    @torch.no_grad()
    def width(self) -> int:
        """Return the number of features, found by running the backbone on a black picture."""
        size, device = self.settings.framing.size, self.intake.mean.device
        return self.pooled(torch.zeros(1, size, size, 3, dtype=torch.uint8, device=device)).shape[1]

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the (B, K) logits before calibration, from uint8 pixels (B, S, S, 3)."""
        return self.head(self.features(self.pooled(pixels)))

    def features(self, pooled: Tensor) -> Tensor:
        return (pooled - self.centre) / self.spread * self.mask

    def pooled(self, pixels: Tensor) -> Tensor:
        """Return the backbone's (B, L) features, before they are standardised and masked."""
        if self.settings.taps or self.reducer:
            return self.by_tokens(pixels)[0]
        maps = self.backbone.forward_features(self.intake(pixels)[0])
        return self.backbone.forward_head(maps, pre_logits=True).flatten(1)

    def by_tokens(self, pixels: Tensor) -> tuple[Tensor, Tokens]:
        """Run a ViT block by block, and return `pooled` and the tokens that are left.

        If `settings.taps` names blocks, the features are the means of those blocks' patch tokens
        over the retina, joined end to end.
        """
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
