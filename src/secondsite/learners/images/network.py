"""The network that turns framed photographs into logits: preprocessing, patches and the head.

Preprocessing is a part of the network, so that an export holds it. A detector is a linear score for
one patch. In shapes, B is the batch, P the patches of a picture, D the values of a patch and M the
detectors.
"""

import math
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from secondsite.learners.images.backbones import Architecture, features_of
from secondsite.learners.images.settings import ImageSettings
from secondsite.learners.images.token_pruning import REDUCERS, Reducer, Tokens, embed
from secondsite.pruning.heads import LinearHead, linear_head

BLACK = 10.5 / 255  # a pixel that is no brighter lies outside the retina
CONTRAST_GAIN = 4.0
CONTRAST_BLUR, RIM_BLUR = 1 / 60, 1 / 112  # each Gaussian's sigma, as a share of the side
GREEN_BLUR, GREEN_SPREAD = 1 / 4, 0.2  # what is left after that blur gets this standard deviation
ON_RETINA = 0.5  # a patch can be chosen if the retina covers more of it than this
LAST_RESORT = 1e4  # taken off the score of any other patch


class Preprocessing(nn.Module):
    """Augments pictures in training, evens out their lighting if asked, and normalises them."""

    mean: Tensor
    std: Tensor
    wide: Tensor
    narrow: Tensor

    def __init__(self, settings: ImageSettings) -> None:
        super().__init__()
        self.local_contrast, self.green_contrast = settings.local_contrast, settings.green_contrast
        size = settings.framing.size
        constants = {
            "mean": torch.tensor(settings.mean)[:, None, None],
            "std": torch.tensor(settings.std)[:, None, None],
            "wide": _blur(size, (GREEN_BLUR if self.green_contrast else CONTRAST_BLUR) * size),
            "narrow": _blur(size, RIM_BLUR * size),
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the input (B, 3, S, S) and the retina's mask (B, 1, S, S).

        The pixels are uint8 (B, S, S, 3). Without `local_contrast`, the mask is all ones.
        """
        x = pixels.permute(0, 3, 1, 2).float() / 255
        if self.training:  # convolutions are quicker with the channels last, as the pixels came
            x = _augmented(x).contiguous(memory_format=torch.channels_last)
        lit = torch.ones_like(x[:, :1])
        if self.green_contrast:
            # The cup and the vessels show best in green, and colour tells more of the camera.
            with torch.autocast(x.device.type, enabled=False):
                green = x[:, 1:2]
                detail = green - self.wide @ green @ self.wide / (self.wide @ lit @ self.wide)
            spread = detail.square().mean((2, 3), keepdim=True).sqrt()
            return GREEN_SPREAD * detail / (spread + 1e-3) / self.std, lit
        if self.local_contrast:
            # Subtract a blurred copy, which evens out the lighting. The blur covers only the
            # retina, so that the black border does not darken its rim.
            with torch.autocast(x.device.type, enabled=False):
                lit = (x.amax(1, keepdim=True) > BLACK).float()
                lit = ((self.narrow @ lit @ self.narrow - 0.96) / 0.02).clamp(0, 1)
                blur = self.wide @ (x * lit) @ self.wide / (self.wide @ lit @ self.wide + 1e-6)
            x = (0.5 + CONTRAST_GAIN * (x - blur) * lit).clamp(0, 1)
        return (x - self.mean) / self.std, lit


def _blur(size: int, sigma: float) -> Tensor:
    """Return the matrix that applies a Gaussian blur along one axis.

    The far tails are set to zero, since subnormal numbers are slow to multiply.
    """
    distance = (torch.arange(size)[:, None] - torch.arange(size)) / sigma
    weights = torch.exp(-(distance**2) / 2) * (distance.abs() < 5)
    return weights / weights[size // 2].sum()


def _augmented(x: Tensor) -> Tensor:
    """Randomly mirror and rotate each picture, and vary its brightness and colour a little."""
    count = len(x)
    angle, mirror = torch.rand(count) * 2 * math.pi, torch.randint(2, (count,)) * 2 - 1
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros(count)
    turn = torch.stack([mirror * cos, -sin, zero, mirror * sin, cos, zero], 1).view(count, 2, 3)
    gain = (0.8 + 0.4 * torch.rand(count, 1, 1, 1)) * (0.9 + 0.2 * torch.rand(count, 3, 1, 1))
    with torch.autocast(x.device.type, enabled=False):
        grid = nn.functional.affine_grid(turn.to(x), list(x.shape), align_corners=False)
        return (nn.functional.grid_sample(x, grid, align_corners=False) * gain.to(x)).clamp(0, 1)


def retina_weights(lit: Tensor) -> Tensor:
    """Return the (B, P) weights of the patches in a mean over the retina."""
    return lit / lit.sum(1, keepdim=True).clamp(min=1e-6)


def retina_mean(values: Tensor, lit: Tensor) -> Tensor:
    return (retina_weights(lit)[:, None] @ values)[:, 0]


def ring_weights(side: int, rings: tuple[float, ...]) -> Tensor:
    """Return the (R, side²) weights of a grid's patches in the mean over each ring."""
    offset = (torch.arange(side) + 0.5) / side - 0.5
    ring = torch.bucketize(offset.hypot(offset[:, None]).flatten(), torch.tensor(rings))
    return retina_weights((ring == torch.arange(len(rings))[:, None]).float())


class Patches(NamedTuple):
    """What the backbone makes of each patch of a batch of pictures."""

    values: Tensor  # (B, P, D), zero outside the retina
    lit: Tensor  # (B, P) the share of each that the retina covers
    whole: Tensor  # (B, D) the features of the whole picture, which may come from deeper blocks

    def highest(self, detectors: Tensor, count: int) -> Tensor:
        """Return the (B, M, count) indices of the patches that each of (M, D) detectors scores
        highest."""
        scores = nn.functional.normalize(detectors, dim=1) @ self.values.transpose(1, 2)
        scores = scores - LAST_RESORT * (self.lit[:, None] <= ON_RETINA)
        return scores.topk(min(count, self.lit.shape[1])).indices

    def shares(self, chosen: Tensor) -> Tensor:
        """Return the (B, M, P) weights of the patches in the means of those at the indices
        `chosen`. If the retina has too few patches, those outside it still do not count."""
        shape = *chosen.shape[:2], self.lit.shape[1]
        picked = self.values.new_zeros(shape).scatter(2, chosen, 1.0)
        picked = picked * (self.lit[:, None] > ON_RETINA)
        return picked / picked.sum(2, keepdim=True).clamp(min=1)

    def mean_of(self, chosen: Tensor) -> Tensor:
        """Return the (B, M, D) means of the patches at the (B, M, count) indices `chosen`."""
        return self.shares(chosen) @ self.values

    def pooled(self, detectors: Tensor, count: int) -> Tensor:
        """Return (B, (1 + M) · D) features: the whole picture's, and then each detector's."""
        if not len(detectors):
            return self.whole
        return torch.cat([self.whole, self.mean_of(self.highest(detectors, count)).flatten(1)], 1)


class ImageNetwork(nn.Module):
    """Preprocessing, a backbone, standardised and masked features, and a linear head.

    In shapes, B is the batch, S the side of a picture, L the features and K the outputs. A
    network that chooses patches has M detectors, and its features are 1 + M runs of D each.
    """

    centre: Tensor  # (L,) these two standardise a frozen backbone's features
    spread: Tensor
    mask: Tensor  # (L,) False for a feature that was pruned
    loadings: Tensor  # (K, M) how each output's weights enter each detector
    rings: Tensor  # (R, P)

    def __init__(self, architecture: Architecture, settings: ImageSettings, backbone: Any) -> None:
        super().__init__()
        self.architecture, self.settings = architecture, settings
        self.intake = Preprocessing(settings)
        self.backbone = backbone
        if settings.rings:
            weights = ring_weights(self.patches_across, settings.rings)
            self.register_buffer("rings", weights, persistent=False)
        self.reducer: Reducer | None = None
        self.add_reducer()

    @property
    def patches_across(self) -> int:
        return self.settings.framing.size // self.backbone.patch_embed.patch_size[0]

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

    def linear_head(self) -> LinearHead:
        return linear_head(self.head.weight, self.head.bias)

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
        """Return what turns cached patches into features, for its head or this masked one."""
        if not self.settings.top_patches:
            return attrgetter("whole")
        masked = self.head.weight * self.mask
        detectors = self.detectors(masked if weight is None else masked.new_tensor(weight))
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

    def standardised(self, pooled: np.ndarray) -> np.ndarray:
        """Do what `features` does to an array, in place."""
        pooled -= self.centre.cpu().numpy()
        pooled *= self.mask.cpu().numpy() / self.spread.cpu().numpy()
        return pooled

    def pooled(self, pixels: Tensor) -> Tensor:
        """Return the backbone's (B, L) features, before they are standardised and masked.

        If `settings.taps` names blocks, the features are the means of those blocks' patch tokens
        over each region, joined end to end. The means of the patches that any detectors choose
        follow them.
        """
        if self.reducer:
            return self.by_tokens(pixels)[0]
        if self.settings.taps:
            return self._of_patches(self.patches(*self.intake(pixels))[0])
        return features_of(self.backbone, self.intake(pixels)[0])

    def _of_patches(self, patches: Patches) -> Tensor:
        if not (self.settings.top_patches and hasattr(self, "head")):
            return patches.whole
        detectors = self.detectors(self.head.weight * self.mask)
        return patches.pooled(detectors, self.settings.top_patches)

    @property
    def token_norm(self) -> nn.Module:
        """A ViT that averages its patches, as RETFound does, has its last norm after that."""
        vit = self.backbone
        return vit.fc_norm if isinstance(vit.norm, nn.Identity) else vit.norm

    @property
    def _tapped_blocks(self) -> list[int]:
        return sorted({*self.settings.taps, *self.settings.patch_taps})

    def regions(self, lit: Tensor) -> Tensor:
        """Return the (B, R, P) weights of the patches in the mean over the retina or each ring."""
        if self.settings.rings:
            return self.rings.expand(lit.shape[0], -1, -1)
        return retina_weights(lit)[:, None]

    def patches(self, x: Tensor, lit: Tensor) -> tuple[Patches, Tensor]:
        """From what `intake` gives, return the patches, and their (B, P, D) tokens after `taps`."""
        if self.reducer:
            return self._patches_left(self._reduced(x, lit)[0])
        vit, indices = self.backbone, [block - 1 for block in self._tapped_blocks]
        found = vit.forward_intermediates(
            x, indices, stop_early=True, output_fmt="NLC", intermediates_only=True
        )
        lit = nn.functional.avg_pool2d(lit, vit.patch_embed.patch_size).flatten(1)
        return self._patches([self.token_norm(tokens) for tokens in found], lit)

    def _patches(self, tapped: list[Tensor], lit: Tensor) -> tuple[Patches, Tensor]:
        after, settings = dict(zip(self._tapped_blocks, tapped, strict=True)), self.settings
        deep = torch.cat([after[block] for block in settings.taps], 2)
        values = torch.cat([deep[..., :0], *(after[block] for block in settings.patch_taps)], 2)
        whole = (self.regions(lit) @ deep).flatten(1)
        return Patches(values * (lit[..., None] > 0), lit, whole), deep

    def _patches_left(self, tokens: Tokens) -> tuple[Patches, Tensor]:
        first = self.backbone.num_prefix_tokens
        return self._patches([x[:, first:] for x in tokens.tapped], tokens.lit[:, first:])

    def by_tokens(self, pixels: Tensor) -> tuple[Tensor, Tokens]:
        """Return `pooled` for a ViT whose tokens are pruned, and the tokens that are left."""
        vit, (tokens, means) = self.backbone, self._reduced(*self.intake(pixels))
        if self.settings.top_patches:
            return self._of_patches(self._patches_left(tokens)[0]), tokens
        if self.settings.taps:
            return torch.cat([means[block] for block in self.settings.taps], 1), tokens
        x, prefix = vit.norm(tokens.x), vit.num_prefix_tokens
        x = x[:, 0] if vit.global_pool == "token" else tokens.mean(x, tokens.size, prefix)
        return vit.fc_norm(x), tokens

    def _reduced(self, x: Tensor, lit: Tensor) -> tuple[Tokens, dict[int, Tensor]]:
        """Run the reducer block by block. Return the tokens that are left, and the mean over the
        retina of those that each tapped block still had."""
        assert self.reducer is not None
        vit, tokens, means = self.backbone, embed(self.backbone, x, lit), {}
        for index, block in enumerate(vit.blocks):
            tokens = self.reducer(index, block, tokens)
            if index + 1 in self._tapped_blocks:
                tokens = tokens._replace(tapped=(*tokens.tapped, self.token_norm(tokens.x)))
                means[index + 1] = tokens.mean(tokens.tapped[-1], tokens.lit, vit.num_prefix_tokens)
        return tokens, means
