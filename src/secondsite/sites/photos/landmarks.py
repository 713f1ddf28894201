"""Find the retina and the optic disc, and tell a crop of the disc from a whole photograph.

The disc is the circle across which the picture brightens inwards most consistently, once the
vessels are closed over, as in Daugman's operator for the iris. Each gradient counts by its
direction far more than by its size, or the bright cup and any glare would outscore a faint rim.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import fft, ndimage

from secondsite.parallel import MAX_THREADS

UNLIT, UNLIT_SHARE = 10, 0.1  # a pixel is lit if it is over both; the share is of the bright ones
LIT_SHARE = 0.02  # of a row or a column that is part of the retina
SURVEY_SIDE = 256  # the retina is looked for in a copy that is about this large
PLAIN = 6  # the grey levels by which a plain surround may vary
MARGIN = 1.25  # a framed disc's square reaches this many radii from its centre
CROP_RADII = 0.165, 0.44  # in a disc crop; a wider circle is the shading of a whole retina
LEAST_EVIDENCE, MOST_FROM_VESSELS = 0.6, 0.15  # for a disc crop: the rim's score, and its vessels
SMALLEST_CROP = 48  # pixels; enlarged noise can look like a disc
WARM = 1.1  # the least ratio of red to blue in a fundus
BY_CHANCE = 5.0  # thick vessels speak for a crop: a small circle must win by this times `vessels`


Box = tuple[float, float, float, float]  # left, top, right and bottom, as shares of the picture


class Search(NamedTuple):
    """Where a disc may lie in a square. Lengths are shares of its side."""

    grid: int  # the pixels to which that side is reduced
    radii: tuple[float, float]


IN_CROP, IN_WHOLE = Search(64, (0.15, 0.47)), Search(128, (0.05, 0.115))


class Disc(NamedTuple):
    """A circle in a picture's pixels."""

    x: float
    y: float
    radius: float
    score: float  # the mean inward gradient around it, from 0 to 1
    fills: bool  # whether the picture is a crop of this disc
    vessels: float  # how much darker thin lines make the middle of the picture


class Look(NamedTuple):
    """What a picture's outline and colour say of it."""

    disc_crop: bool
    faint_crop: bool  # whether a faint disc that fills it fits better than any small one
    round_field: bool  # whether it has the empty corners that a fundus camera leaves
    warm: bool  # whether it is redder than it is blue, as every fundus in colour is


def look_of(image: Image.Image) -> Look:
    """A disc crop has no empty corners, and a clear circle in its middle that vessels cross."""
    content, _ = _content(image)
    red, _, blue = np.asarray(content.resize((1, 1), Image.Resampling.BOX))[0, 0]
    round_field, warm = _has_dark_corners(content), bool(red > WARM * blue)
    if round_field or min(content.size) < SMALLEST_CROP:
        return Look(False, False, round_field, warm)
    disc, search = _find(content.tobytes(), content.size)
    return Look(disc.fills, search is IN_CROP and not disc.fills, round_field, warm)


@lru_cache(maxsize=MAX_THREADS)
def _find(pixels: bytes, size: tuple[int, int]) -> tuple[Disc, Search]:
    """Return the disc in the result of `_content`, and the search that found it.

    The result is kept, since a thread asks for a picture's `disc_box` and then for its `look_of`.
    """
    content = Image.frombytes("RGB", size, pixels)
    if _has_dark_corners(content):
        return _best(content, IN_WHOLE), IN_WHOLE
    if not (large := _best(content, IN_CROP)).fills:  # a whole photograph may have lost its corners
        small = _best(content, IN_WHOLE)
        if small.score > large.score + BY_CHANCE * large.vessels:
            return small, IN_WHOLE
    return large, IN_CROP


def disc_box(image: Image.Image) -> Box:
    """Return the square around the disc of a disc crop or a whole photograph. It is shrunk and
    moved until it lies inside any margins."""
    content, (left, top, right, bottom) = _content(image)
    disc, _ = _find(content.tobytes(), content.size)
    size = np.array(content.size)
    half = min(MARGIN * disc.radius, size.min() / 2)
    centre = np.clip(disc[:2], half, size - half)
    corners = np.array([centre - half, centre + half]) / size * (right - left, bottom - top)
    left, top, right, bottom = (corners + np.array([left, top])).ravel().tolist()
    return left, top, right, bottom


def retina_box(image: Image.Image) -> Box:
    """Return the box around the lit part of a picture.

    A picture that has no dark border, or in which nothing is lit, is kept whole.
    """
    lit = _lit(np.asarray(_small(image)))
    columns, rows = (np.flatnonzero(lit.mean(axis) > LIT_SHARE) for axis in (0, 1))
    if not (len(rows) and len(columns)):
        return 0, 0, 1, 1
    height, width = lit.shape
    return columns[0] / width, rows[0] / height, (columns[-1] + 1) / width, (rows[-1] + 1) / height


def _small(image: Image.Image) -> Image.Image:
    return image.reduce(max(1, max(image.size) // SURVEY_SIDE))


def _content(image: Image.Image) -> tuple[Image.Image, Box]:
    """Return a small copy without its margins, and where that lies. A plain white or grey surround
    is made black, like the camera's own."""
    pixels = np.array(_small(image))
    corners = pixels[[0, 0, -1, -1], [0, -1, 0, -1]].astype(int)
    grey = np.median(corners)
    if grey > UNLIT and (np.abs(corners - grey).max(1) <= PLAIN).sum() > 2:
        plain = np.abs(pixels - grey).max(2) <= PLAIN
        edge = ~ndimage.binary_erosion(np.ones_like(plain))
        pixels[ndimage.binary_dilation(ndimage.binary_propagation(edge & plain, mask=plain))] = 0
    box = retina_box(small := Image.fromarray(pixels))
    return small.crop(tuple(np.array(box) * (small.size * 2))), box


def _lit(pixels: np.ndarray) -> np.ndarray:
    """Mark what lies inside the camera's dark surround, in an (H, W, 3) uint8 array."""
    red, green, blue = pixels.T
    brightest = np.maximum(np.maximum(red, green), blue).T
    bright = np.bincount(brightest.ravel()).cumsum().searchsorted(0.9 * brightest.size)
    return brightest > max(UNLIT, UNLIT_SHARE * bright)


def _has_dark_corners(image: Image.Image) -> bool:
    """It takes three, since a disc crop from near the retina's edge may have two."""
    lit = _lit(np.asarray(image.resize((16, 16), Image.Resampling.BOX)))
    return int(lit[::15, ::15].sum()) < 2


def _best(image: Image.Image, search: Search) -> Disc:
    """Return the best circle in the middle square of a disc crop, or in a whole photograph."""
    grid, whole = search.grid, search is IN_WHOLE
    side = max(image.size) if whole else min(image.size)
    size = [max(1, round(length * grid / side)) for length in image.size]
    left, top = ((length - grid) // 2 for length in size)
    small = image.resize((size[0], size[1]), Image.Resampling.BOX)
    pixels = np.asarray(small.crop((left, top, left + grid, top + grid)))
    light = np.log(pixels[..., :2] + np.float32(10))
    closed = ndimage.grey_closing(light, (5, 5, 1))
    inside = ndimage.binary_erosion(_lit(pixels), iterations=2, border_value=1)
    vessels = (closed - light)[..., 1] * inside

    rim = closed[..., 0] + closed[..., 1] / 4  # it shows best in red
    gradient = np.stack([ndimage.gaussian_filter(rim, 1, order) for order in ((1, 0), (0, 1))])
    length = np.hypot(*gradient)
    gradient *= inside / (length + (np.median(length[inside]) if inside.any() else 0) + 1e-9)
    radii, rings = _rings(search)
    spectrum = fft.rfft2(gradient, (rings.shape[2],) * 2)
    score = fft.irfft2((rings * spectrum).sum(1))[:, :grid, :grid]

    offset = (np.arange(grid) + 0.5) / grid - 0.5
    distance = np.hypot(offset[:, None], offset)
    if whole:  # the disc is bright, and the vessels meet there
        prior = np.exp(closed).sum(2) * np.sqrt(ndimage.gaussian_filter(vessels, 5))
    else:
        prior = np.exp(-((distance / 0.2) ** 2) / 2)
    best = np.unravel_index((score * prior * radii[:, None, None] ** 0.25).argmax(), score.shape)
    radius, y, x = (
        radii[best[0]] / grid,
        (top + best[1] + 0.5) / grid,
        (left + best[2] + 0.5) / grid,
    )
    thick = float(vessels[distance < 0.25].mean())
    evidence = score[best] + min(2 * thick, MOST_FROM_VESSELS)
    fills = bool(CROP_RADII[0] < radius < CROP_RADII[1] and evidence > LEAST_EVIDENCE)
    return Disc(
        float(x * side), float(y * side), float(radius * side), float(score[best]), fills, thick
    )


@cache
def _rings(search: Search) -> tuple[np.ndarray, np.ndarray]:
    """Return the radii in pixels of the grid, and the Fourier transform of each ring of outward
    unit vectors. A convolution with one averages the inward gradient around a circle."""
    least, most = search.radii
    radii = search.grid * np.geomspace(least, most, round(np.log(most / least) / 0.046))
    side = 2 * fft.next_fast_len(round(search.grid * (1 + most) / 2))
    offsets = np.stack(np.meshgrid(*[fft.fftfreq(side, 1 / side)] * 2, indexing="ij"))
    distance = np.hypot(*offsets) + 1e-9
    rings = np.exp(-(((distance / radii[:, None, None] - 1) / 0.06) ** 2) / 2)
    rings /= rings.sum((1, 2), keepdims=True)
    return radii, fft.rfft2((rings[:, None] * offsets / distance).astype(np.float32))
