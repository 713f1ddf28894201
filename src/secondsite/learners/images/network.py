"""The network that turns framed photographs into logits."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.learners.images.architecture import Architecture
from secondsite.learners.images.patches import Patches, retina_mean
from secondsite.learners.images.preprocessing import Preprocessing
from secondsite.learners.images.settings import ImageSettings
from secondsite.learners.images.token_pruning import REDUCERS, Reducer, Tokens, embed


class ImageNetwork(nn.Module):
    """Preprocessing, a backbone, standardised and masked features, and a linear head.

    In shapes, B is the batch, S the side of a picture, L the features and K the outputs. A
    network that chooses patches has M detectors, and its features are 1 + M runs of D each.
    """

    centre: Tensor  # (L,) these two standardise a frozen backbone's features
    spread: Tensor
    mask: Tensor  # (L,) False for a feature that was pruned
    loadings: Tensor  # (K, M) how each output's weights enter each detector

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

    def add_head(self, width: int, outputs: int, detectors: int = 0) -> None:
        """Add a head of zeros, with no standardisation and every feature kept."""
        self.head = nn.Linear(width, outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.register_buffer("mask", torch.ones(width, dtype=torch.bool))
        if self.settings.top_patches:
            self.register_buffer("loadings", torch.zeros(outputs, detectors))

    @property
    def detector_count(self) -> int:
        return self.loadings.shape[1] if self.settings.top_patches else 0

    @property
    def term_width(self) -> int:
        """D, the number of the features of the whole picture, and of those of each detector."""
        return len(self.mask) // (1 + self.detector_count)

    def detectors(self, weight: Tensor) -> Tensor:
        """Return the (M, D) detectors that choose the patches for a (K, L) masked head.

        They are read off the head, so that whatever changes it changes the choice in step. With one
        outcome, the chosen patches are those that raise its logit most.
        """
        runs = (weight / self.spread).unflatten(1, (1 + self.detector_count, -1))
        return (self.loadings[..., None] * runs[:, 1:]).sum(0)

    @torch.no_grad()
    def pooling(self, weight: np.ndarray | None = None) -> Callable[[Patches], Tensor]:
        """Return what turns cached patches into features, for the own head or this masked one."""
        if not self.settings.top_patches:
            return attrgetter("whole")
        own = self.head.weight * self.mask
        detectors = self.detectors(own if weight is None else torch.tensor(weight).float().to(own))
        return partial(Patches.pooled, detectors=detectors.cpu(), count=self.settings.top_patches)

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
        over the retina, joined end to end. The means of the patches that any detectors choose
        follow them.
        """
        vit, count = self.backbone, self.settings.top_patches
        if count:
            patches, tokens = self.patches(*self.intake(pixels))
            if not hasattr(self, "head"):
                return patches.whole, tokens
            return patches.pooled(self.detectors(self.head.weight * self.mask), count), tokens
        means, tokens, prefix = [], embed(vit, *self.intake(pixels)), vit.num_prefix_tokens
        for index in range(len(vit.blocks)):
            tokens = self._block(index, tokens)
            if index + 1 in self.settings.taps:
                means.append(tokens.mean(vit.norm(tokens.x), tokens.lit, prefix))
        if means:
            return torch.cat(means, 1), tokens
        x = vit.norm(tokens.x)
        x = x[:, 0] if vit.global_pool == "token" else tokens.mean(x, tokens.size, prefix)
        return vit.fc_norm(x), tokens

    def patches(self, x: Tensor, lit: Tensor) -> tuple[Patches, Tokens]:
        """Return the patches, and the tokens that are left, from what `intake` gives."""
        vit, settings, tokens = self.backbone, self.settings, embed(self.backbone, x, lit)
        for index in range(len(vit.blocks)):
            tokens = self._block(index, tokens)
            if index + 1 in (*settings.taps, *settings.patch_taps):
                tokens = tokens._replace(tapped=(*tokens.tapped, vit.norm(tokens.x)))
        lit = tokens.lit[:, vit.num_prefix_tokens :]
        values = self.tapped(tokens, settings.patch_taps) * (lit[..., None] > 0)
        return Patches(values, lit, retina_mean(self.tapped(tokens, settings.taps), lit)), tokens

    def tapped(self, tokens: Tokens, blocks: tuple[int, ...]) -> Tensor:
        """Return each patch's tokens after these blocks, joined end to end, as (B, P, D)."""
        kept = sorted({*self.settings.taps, *self.settings.patch_taps})
        joined = torch.cat([tokens.tapped[kept.index(block)] for block in blocks], 2)
        return joined[:, self.backbone.num_prefix_tokens :]

    def _block(self, index: int, tokens: Tokens) -> Tokens:
        block = self.backbone.blocks[index]
        if self.reducer:
            return self.reducer(index, block, tokens)
        return tokens._replace(x=block(tokens.x))
