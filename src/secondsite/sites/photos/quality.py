"""Measure whether a framed photograph is bright and sharp enough to be judged."""

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_laplace

SIDE = 224  # pictures are measured at this size
FINE, COARSE = 2.0, 4.0  # the sigmas of two Laplacians of Gaussians, in pixels at that size


def brightness(pixels: np.ndarray) -> float:
    """Return the 90th percentile of each pixel's brightest channel, from 0 to 255."""
    return float(np.percentile(pixels[::4, ::4].max(2), 90))


def sharpness(pixels: np.ndarray) -> float:
    """Return how strong the fine detail is against the coarser, in the middle of the green channel.

    As a ratio, it does not depend on the exposure. The middle leaves out the retina's rim, which is
    sharp however blurred the retina is.
    """
    green = np.asarray(Image.fromarray(pixels[..., 1]).convert("F").resize((SIDE, SIDE)))
    middle = slice(SIDE // 4, -SIDE // 4)
    fine, coarse = (
        sigma**2 * gaussian_laplace(green - green.mean(), sigma, truncate=5)[middle, middle]
        for sigma in (FINE, COARSE)
    )
    return float(np.linalg.norm(fine) / (np.linalg.norm(coarse) + 1e-6))
