"""Tell the user about the images of a site that cannot be used."""

from collections import defaultdict
from collections.abc import Sequence

from secondsite.errors import InputError
from secondsite.notices import exclude, notice, status

MANY_MISSING = 16  # if more images than this are listed and none is found, the folder is wrong


class UnusableImages(InputError):
    """Some images of a site cannot be used. The message names all of them."""


def report_faults(
    source: str, name: str, names: Sequence[str], faults: dict[int, str], skip: bool
) -> None:
    """Refuse a site that has unusable images or, with `skip`, say which are left out.

    Args:
        source: The site's path, which an error names.
        name: The site's name, which a notice gives.
        names: The id of each image.
        faults: The reason why each unusable image cannot be used, by its index in `names`.
        skip: Whether to go on without those images, provided that some others remain.
    """
    by_cause = defaultdict(list)
    for index, cause in faults.items():
        by_cause[cause].append(names[index])
    named = " ".join(f"{c[0].upper()}{c[1:]}: {', '.join(some)}." for c, some in by_cause.items())
    if len(faults) == len(names) > MANY_MISSING and list(by_cause) == ["missing"]:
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
        for cause, some in by_cause.items():
            exclude(name, cause, len(some), "image")
        status(named if len(named) < 2000 else f"{named[:2000]}...")
