"""Open every image of a site before any work on it, and name all that cannot be used."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from secondsite.data.photos.decoding import Unusable, decode, quiet_decoders
from secondsite.data.photos.duplicates import FINGERPRINT_BYTES, fingerprint
from secondsite.data.photos.framing import SURVEY_SIDE
from secondsite.errors import InputError
from secondsite.notices import notice, status
from secondsite.parallel import ahead
from secondsite.progress import progress

CHUNK = 16


class UnusableImages(InputError):
    """It names every such image of a site."""


def check(paths: Sequence[str | None]) -> tuple[np.ndarray, np.ndarray, dict[int, str]]:
    """Each file's hash and fingerprint, and by index the cause for those that cannot be used."""
    contents = np.zeros(len(paths), "S64")
    fingerprints = np.zeros((len(paths), FINGERPRINT_BYTES), np.uint8)
    faults = {}

    def look(start: int) -> int:
        for index, name in enumerate(paths[start : start + CHUNK], start):
            try:
                if name is None:
                    raise Unusable("missing")
                # Only decoding shows that a file is whole: Pillow's verify() passes half a JPEG.
                fingerprints[index] = fingerprint(decode(Path(name), SURVEY_SIDE))
                with Path(name).open("rb") as file:
                    contents[index] = hashlib.file_digest(file, "sha256").hexdigest()
            except Unusable as cause:
                faults[index] = str(cause)
        return min(CHUNK, len(paths) - start)

    with quiet_decoders(), progress("Checking images", len(paths)) as advance:
        for done in ahead(look, range(0, len(paths), CHUNK)):
            advance(done)
    return contents, fingerprints, dict(sorted(faults.items()))


def report_faults(
    source: str, name: str, names: Sequence[str], faults: dict[int, str], skip: bool
) -> None:
    """Refuse the site, or with `skip` only say what is left out."""
    by_cause = defaultdict(list)
    for index, cause in faults.items():
        by_cause[cause].append(names[index])
    named = " ".join(f"{c[0].upper()}{c[1:]}: {', '.join(some)}." for c, some in by_cause.items())
    if len(faults) == len(names) > CHUNK and list(by_cause) == ["missing"]:
        raise UnusableImages(
            f"{source}: all {len(names):,} images are missing, such as {names[0]}. "
            "Name their folder as images in a site.toml."
        )
    if faults and (not skip or len(faults) == len(names)):
        raise UnusableImages(
            f"{source}: {len(faults):,} of {len(names):,} image(s) cannot be used. {named} "
            "Replace or remove them, or set skip_unusable = true in a site.toml."
        )
    if faults:
        counts = "; ".join(f"{len(some):,} {cause}" for cause, some in by_cause.items())
        notice(f"{name}: {len(faults):,} image(s) are left out ({counts}).")
        status(named if len(named) < 2000 else f"{named[:2000]}...")
