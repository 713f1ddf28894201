"""Split the logit of a network that chooses patches among the patches, exactly."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from secondsite.learners.images.network import ImageNetwork
from secondsite.learners.images.patches import Patches, retina_weights
from secondsite.pruning.heads import LinearHead
from secondsite.training.devices import device_of


@dataclass(frozen=True)
class PatchScores:
    """What each patch of one picture adds to one logit. With `baseline`, they add up to it."""

    chosen: np.ndarray  # (G, G) as one of the patches that a detector chose; 0 for any other
    whole: np.ndarray  # (G, G) as a part of the mean of the whole picture
    baseline: float  # the logit at the mean features of the training pictures

    @property
    def logit(self) -> float:
        return float(self.baseline + self.chosen.sum() + self.whole.sum())


@torch.no_grad()
def patch_scores(
    network: ImageNetwork, pixels: np.ndarray, heads: Sequence[tuple[np.ndarray, LinearHead]]
) -> list[PatchScores]:
    """Return one picture's scores for each of `heads`, from one pass of the backbone.

    Each is the (K, L) masked weight that chooses the patches, and the head of the logit to split.
    """
    if reducer := network.eval().reducer:
        reducer.compact = False
    device, grid = device_of(network), network.backbone.patch_embed.grid_size
    found, tokens = network.patches(*network.intake(torch.tensor(pixels[None], device=device)))
    patches = Patches(found.values.half().float(), found.lit, found.whole)  # as the cache has them
    values, deep, weights = (
        own[0].cpu().double().numpy()
        for own in (
            patches.values,
            network.tapped(tokens, network.settings.taps),
            retina_weights(found.lit),
        )
    )
    centre, spread = (
        own.cpu().double().numpy().reshape(-1, values.shape[1])
        for own in (network.centre, network.spread)
    )
    scores = []
    for weight, logit in heads:
        raw = logit.weight.reshape(spread.shape) / spread
        detectors = network.detectors(torch.tensor(weight).float().to(device))
        highest = patches.highest(detectors, network.settings.top_patches)
        shares = np.r_[weights[None], patches.shares(highest)[0].cpu().numpy()]
        at_centre = (raw * centre).sum(1)
        terms = shares * (np.r_[raw[:1] @ deep.T, raw[1:] @ values.T] - at_centre[:, None])
        whole, chosen = terms[0], terms[1:].sum(0)
        # Each row of shares adds up to 1, unless the picture is black and has no patches at all.
        baseline = logit.bias[0] - (1 - shares.sum(1)) @ at_centre
        scores.append(PatchScores(chosen.reshape(grid), whole.reshape(grid), float(baseline)))
    return scores
