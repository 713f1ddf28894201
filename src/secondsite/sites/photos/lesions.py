"""Read the lesion masks that lie beside a site's photographs, as `masks/IMAGE_KIND.png`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path

import numpy as np
import polars as pl
from PIL import Image

from secondsite.errors import InputError, listed
from secondsite.notices import keep_notices, notice
from secondsite.sites.photos.decoding import Framing, Unusable, decode
from secondsite.sites.photos.description import ImageDescription
from secondsite.sites.photos.files import MASK_FOLDER, folded, images_in, told_apart
from secondsite.sites.photos.landmarks import Box

OPTIC_DISC = "od"  # masks of this kind mark normal anatomy, and are skipped by default


def masks_of(description: ImageDescription, paths: pl.Series) -> pl.Series:
    """Return each photograph's masks, as `Photos` holds them.

    Most commands need no masks, so a fault in them gives only a notice here.
    """
    photos = [Path(path or "") for path in paths]
    try:
        with keep_notices(quietly=True):
            found = find_masks(description, photos)
    except InputError:
        notice("The lesion masks cannot be matched to the images. The command explain says why.")
        found = {}
    rows = [
        [{"kind": kind, "path": str(mask)} for mask, kind in found.get(photo, {}).items()]
        for photo in photos
    ]
    return pl.Series(rows, dtype=pl.List(pl.Struct({"kind": pl.String, "path": pl.String})))


def find_masks(
    description: ImageDescription, photos: Sequence[Path]
) -> dict[Path, dict[Path, str]]:
    """Return the mask files of each photograph that has any, with the kind of each."""
    folder = description.masks
    if not folder and isinstance(description.data, str | PathLike):
        place = Path(description.data)
        folder = (place if place.is_dir() else place.parent) / MASK_FOLDER
    if not folder or not (description.masks or folder.is_dir()):
        return {}
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Check masks in the site's description.")
    by_stem, kinds = defaultdict(list), set()
    found: dict[Path, dict[Path, str]] = defaultdict(dict)
    for photo in photos:
        by_stem[folded(photo.stem)].append(photo)
    wanted = set(map(folded, description.lesions))
    for mask in images_in(folder):
        stem, kind = folded(mask.stem), ""
        if stem not in by_stem:
            stem, _, kind = stem.rpartition("_")
        if stem in by_stem and (kind in wanted if wanted else kind != OPTIC_DISC):
            if len(by_stem[stem]) > 1:
                names = told_apart(by_stem[stem])
                raise InputError(f"{mask} could belong to {names}. Rename them.")
            found[by_stem[stem][0]][mask] = kind
            kinds.add(kind.upper() or "unnamed")
    if kinds:
        notice(f"The lesion masks are of the kinds: {listed(sorted(kinds))}.")
    else:
        notice("The folder of lesion masks holds none that fit the images.")
    return dict(found)


def lesion_share(
    masks: Iterable[Path], photo: Image.Image, framing: Framing, box: Box
) -> np.ndarray:
    """Return the (S, S) share of each framed pixel that the masks mark as lesion."""
    union = np.zeros((framing.size, framing.size), np.float32)
    for path in masks:
        try:
            mask = decode(path)
        except Unusable as cause:
            raise InputError(f"The mask {path} is {cause}. Replace or remove it.") from None
        if abs(np.log(mask.width / mask.height * photo.height / photo.width)) > 0.03:
            raise InputError(f"The mask {path} has another shape than its photograph. Redraw it.")
        red, green, blue = np.moveaxis(np.asarray(mask), 2, 0)
        marked = np.maximum(np.maximum(red, green), blue)
        # JPEG compression leaves faint pixels around a lesion.
        noise = marked.max() // 2 if path.suffix.lower() in (".jpg", ".jpeg") else 0
        lesion = Image.fromarray((marked > noise).astype(np.float32))
        union = np.maximum(union, np.asarray(framing.place(lesion, box, Image.Resampling.BOX)))
    return union
