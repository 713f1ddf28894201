"""Look at a site's pixels: hash and fingerprint every image, measure quality, and draw a sample."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter, gaussian_laplace

from secondsite.metrics.sample import Outcome
from secondsite.parallel import ahead
from secondsite.progress import progress
from secondsite.sites.photos.decoding import (
    Framing,
    Unusable,
    decode,
    quiet_decoders,
)
from secondsite.sites.photos.landmarks import SURVEY_SIDE, look_of, retina_box
from secondsite.sites.photos.photos import FINGERPRINT_BYTES, FINGERPRINT_SIDE, Photos

IMAGES_PER_TASK = 16
DISC_SAMPLE = 40  # photographs that show what kind a site has
MIN_DETAIL = 0.25  # in grey levels; the signs of fainter detail are noise

QUALITY_SIDE = 224  # pictures are measured at this size
FINE, COARSE = 2.0, 4.0  # the sigmas of two Laplacians of Gaussians, in pixels at that size


def scan_images(paths: Sequence[str | None]) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
    """Decode every image, on several threads. A path of None stands for a missing file.

    Returns:
        The (N,) SHA-256 hashes, the (N, FINGERPRINT_BYTES) fingerprints, and the reason why each
        unusable image cannot be used, by its index. The hash of an unusable image is empty.
    """
    contents = np.zeros(len(paths), "S64")
    fingerprints = np.zeros((len(paths), FINGERPRINT_BYTES), np.uint8)
    faults = {}

    def scan_from(start: int) -> int:
        for index, name in enumerate(paths[start : start + IMAGES_PER_TASK], start):
            try:
                if name is None:
                    raise Unusable("missing")
                # Only decoding shows that a file is whole: Pillow's verify() passes half a JPEG.
                fingerprints[index] = fingerprint(decode(Path(name), SURVEY_SIDE))
                with Path(name).open("rb") as file:
                    contents[index] = hashlib.file_digest(file, "sha256").hexdigest()
            except Unusable as cause:
                faults[index] = str(cause)
        return min(IMAGES_PER_TASK, len(paths) - start)

    with quiet_decoders(), progress("Checking images", len(paths)) as advance:
        for done in ahead(scan_from, range(0, len(paths), IMAGES_PER_TASK)):
            advance(done)
    return contents, fingerprints, dict(sorted(faults.items()))


def fingerprint(image: Image.Image) -> np.ndarray:
    """Return a perceptual hash of a fundus photograph, as (FINGERPRINT_BYTES,) uint8.

    All fundi look alike from afar, so the usual perceptual hashes match different eyes. This one
    is the sign of the fine detail, mostly vessels, on a grid over the middle of the retina. It is
    all zero for a picture that has too little detail.
    """
    left, top, right, bottom = np.array(retina_box(image)) * (image.size * 2)
    across, down = 0.17 * (right - left), 0.17 * (bottom - top)
    middle = left + across, top + down, right - across, bottom - down
    green = image.getchannel("G").convert("F")
    grid = (FINGERPRINT_SIDE, FINGERPRINT_SIDE)
    small = np.asarray(green.resize(grid, Image.Resampling.BILINEAR, middle))
    detail = small - gaussian_filter(small, 1.5)
    return np.packbits((detail > 0) & (np.median(np.abs(detail)) >= MIN_DETAIL))


def disc_crop_share(photos: Photos) -> float:
    """Return the share of crops of the optic disc in a sample, which the order does not change."""
    paths = photos.paths.gather(np.argsort(photos.contents)[:DISC_SAMPLE])
    with quiet_decoders():
        looks = [look_of(Framing(SURVEY_SIDE, "none").open(Path(p))[0]) for p in paths]
    return sum(look.disc_crop for look in looks) / max(1, len(looks))


def brightness(pixels: np.ndarray) -> float:
    """Return the 90th percentile of each pixel's brightest channel, from 0 to 255."""
    return float(np.percentile(pixels[::4, ::4].max(2), 90))


def sharpness(pixels: np.ndarray) -> float:
    """Return how strong the fine detail is against the coarser, in the middle of the green channel.

    As a ratio, it does not depend on the exposure. The middle leaves out the retina's rim, which is
    sharp however blurred the retina is.
    """
    green = np.asarray(
        Image.fromarray(pixels[..., 1]).convert("F").resize((QUALITY_SIDE, QUALITY_SIDE))
    )
    middle = slice(QUALITY_SIDE // 4, -QUALITY_SIDE // 4)
    fine, coarse = (
        sigma**2 * gaussian_laplace(green - green.mean(), sigma, truncate=5)[middle, middle]
        for sigma in (FINE, COARSE)
    )
    return float(np.linalg.norm(fine) / (np.linalg.norm(coarse) + 1e-6))


def sample_tiles(
    photos: Photos, outcome: Outcome, count: int, side: int
) -> list[tuple[np.ndarray, str]]:
    """Return up to `count` photographs with their captions, framed as a network would see them.

    The sample takes a photograph of each label in turn.
    """
    kind = np.unique(np.nan_to_num(photos.labels, nan=-1)[:, ::-1], axis=0, return_inverse=True)[1]
    order = np.lexsort((photos.contents, kind))
    rank_in_label = np.arange(len(order)) - np.searchsorted(kind[order], kind[order])
    tiles = []
    with quiet_decoders():
        for index in order[np.sort(np.argsort(rank_in_label, kind="stable")[:count])].tolist():
            names = [n for n, y in zip(outcome.names, photos.labels[index], strict=True) if y == 1]
            nothing = "no label" if np.isnan(photos.labels[index]).all() else "no event"
            caption = f"{', '.join(names) or nothing}\n{photos.ids[index]}"
            tiles.append((Framing(side).pixels(Path(photos.paths[index])), caption))
    return tiles


def mean_colour(pictures: Sequence[np.ndarray]) -> np.ndarray:
    """Return the mean RGB colour of framed photographs, without their black borders."""
    pixels = np.concatenate([picture.reshape(-1, 3) for picture in pictures])
    lit = pixels[pixels.any(1)]
    return lit.mean(0) if len(lit) else np.zeros(3)
