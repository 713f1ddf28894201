"""Flag photographs that a model should not judge. docs/evidence/photographs.md has the rates."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from secondsite.learners.images.features import Described
from secondsite.sites.predictions.flags import BLURRED, DARK, UNFAMILIAR

DARKEST, SOFTEST = 25.0, 0.48  # the least brightness and sharpness, as `quality` measures them
FURTHEST = 2.9  # times the median distance of a training site's pictures from their mean
FEWEST_PICTURES, UNLIMITED = 20, 1e30  # a smaller site does not show what is far from it


@dataclass(frozen=True)
class TrainingSites:
    """Where the whole pictures of each of S training sites lie among the backbone's features."""

    centres: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))  # (S, D)
    radii: np.ndarray = field(default_factory=lambda: np.empty(0))  # (S,)

    def plus(self, wholes: np.ndarray) -> Self:
        """Add a site, from the (N, D) features of its pictures."""
        centre = wholes.mean(0)
        radius = np.median(np.linalg.norm(wholes - centre, axis=1))
        radius = radius if len(wholes) >= FEWEST_PICTURES else UNLIMITED
        return type(self)(np.array([*self.centres, centre]), np.r_[self.radii, radius]).rounded()

    def rounded(self) -> Self:
        """Round each radius, which is one picture's distance, and clear the centres of the small
        sites, which decide no flag."""
        small = self.radii >= UNLIMITED
        radii = np.array([float(f"{radius:.3g}") for radius in self.radii])
        return type(self)(np.where(small[:, None], 0.0, self.centres), radii)

    def is_far(self, whole: np.ndarray) -> bool:
        if not len(self.radii):
            return False
        return bool((np.linalg.norm(self.centres - whole, axis=1) > FURTHEST * self.radii).all())


def flag_of(photo: Described, sites: TrainingSites) -> int:
    """Return the first reason not to judge the photograph, or 0 if there is none."""
    brightness, sharpness = photo.quality
    if brightness < DARKEST:
        return DARK
    if sharpness < SOFTEST:
        return BLURRED
    return UNFAMILIAR if sites.is_far(photo.patches.whole[0].numpy()) else 0
