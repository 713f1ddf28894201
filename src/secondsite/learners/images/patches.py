"""Pool a picture's patches into features: the mean of them all, and of each detector's best.

A detector is a linear score for one patch. In shapes, B is the batch, P the patches of a picture, D
the values of a patch and M the detectors.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

ON_RETINA = 0.5  # a patch can be chosen if the retina covers more of it than this
LAST_RESORT = 1e4  # taken off the score of any other patch


def retina_weights(lit: Tensor) -> Tensor:
    """Return the (B, P) weights of the patches in a mean over the retina."""
    return lit / lit.sum(1, keepdim=True).clamp(min=1e-6)


def retina_mean(values: Tensor, lit: Tensor) -> Tensor:
    return (retina_weights(lit)[:, None] @ values)[:, 0]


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
