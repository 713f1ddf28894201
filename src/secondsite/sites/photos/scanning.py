"""Open every image of a site once, to hash it, fingerprint it and learn whether it can be used."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter

from secondsite.parallel import ahead
from secondsite.progress import progress
from secondsite.sites.photos.decoding import Unusable, decode, quiet_decoders
from secondsite.sites.photos.duplicates import FINGERPRINT_BYTES, FINGERPRINT_SIDE
from secondsite.sites.photos.framing import SURVEY_SIDE, retina_box

IMAGES_PER_TASK = 16
MIN_DETAIL = 0.25  # in grey levels; the signs of fainter detail are noise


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
