"""Read an image's class, and its part of a split, from the names of the folders above it."""

import re
from collections.abc import Sequence
from pathlib import Path

from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.sites.photos.spelling import composed
from secondsite.sites.splits import PART_NAMES


def read_folders(
    root: Path, paths: Sequence[Path], labelled: bool
) -> tuple[list[str | None], list[str | None]]:
    """Return each image's class and each image's part of the split, with None where unknown.

    Both `train/glaucoma/1.jpg` and `glaucoma/train/1.jpg` are understood. Unless `labelled` is set,
    no folder is taken as a class.
    """
    folders = [
        [composed(n) for n in path.relative_to(root).parts[:-1] if n.casefold() != "images"]
        for path in paths
    ]
    while all(len(f) > 1 and f[0] == folders[0][0] and not _split_part(f[0]) for f in folders):
        folders = [f[1:] for f in folders]  # one folder that wraps all the others
    split = [next(filter(None, map(_split_part, f[:2])), None) for f in folders]
    if any(split) and not all(split):
        outside = [p.relative_to(root) for p, part in zip(paths, split, strict=True) if not part]
        raise InputError(
            f"{root} is split into folders such as train and test, but these images are in none: "
            f"{listed(outside)}. Move them."
        )
    folders = [[name for name in f if not _split_part(name)] for f in folders]
    if labelled and any(len(f) > 1 for f in folders):
        notice(
            f"{root.resolve().name}: the first folder is the class, and those under it are "
            "ignored. If they are patients, list the images in a labels.csv."
        )
    classes = [f[0] if f and labelled else None for f in folders]
    return classes, split if len(set(split)) > 1 else [None] * len(paths)


def _split_part(name: str) -> str | None:
    """Return the part of a split that a name such as "Training Set" or "test_images" means."""
    named = re.fullmatch(r"(?:\w\. )?(\w+?)(?:[ _-]?(?:set|data|images))?", name.casefold())
    return named[1] if named and named[1] in PART_NAMES else None
