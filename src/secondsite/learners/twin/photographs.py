"""Turn a site's visits into what a twin reads, with each photograph as a few more variables.

Those variables are the image state. The network treats them as it does measurements: it carries
them forward over visits with no photograph, and predicts them at the next visit.
"""

from dataclasses import replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import numpy as np

from secondsite.learners.few_patients import has_enough_patients
from secondsite.notices import notice
from secondsite.sites.records.stays import Stays
from secondsite.sites.records.visits import GAP_VARIABLE, PHOTOGRAPH, Visits

if TYPE_CHECKING:
    from secondsite.learners.images.state import ImageState

_PREFIX = f"{PHOTOGRAPH}: "
FEWEST_PHOTOGRAPHS = 20  # in a site's training part, to choose the image state there


def image_state_class() -> type["ImageState"]:
    """Import the class that reads photographs, which needs the extra for images."""
    return resolve_name("secondsite.learners.images.state:ImageState")


def is_image_state(name: str) -> bool:
    return name.startswith(_PREFIX)


def state_names(images: "ImageState") -> list[str]:
    return [_PREFIX + name for name in images.names]


def photograph_count(stays: Stays) -> int:
    return int(stays.photographed.sum()) if isinstance(stays, Visits) else 0


def has_enough_photographs(stays: Stays) -> bool:
    """Tell whether the image state can be chosen from these stays' photographs."""
    return (
        isinstance(stays, Visits)
        and photograph_count(stays) >= FEWEST_PHOTOGRAPHS
        and has_enough_patients(stays.photographs())
    )


def table_of(stays: Stays) -> Stays:
    """Return the stays without the gap between visits as a variable, since the twin reads that
    from their times, and without any image state."""
    kept = [name != GAP_VARIABLE and not is_image_state(name) for name in stays.variables]
    if all(kept):
        return stays
    names = tuple(name for name, keep in zip(stays.variables, kept, strict=True) if keep)
    return replace(stays, values=stays.values[:, kept], variables=names)


def with_image_state(stays: Stays, images: "ImageState | None") -> Stays:
    """Return the stays as a twin reads them. Stays that are like that already are left alone."""
    if GAP_VARIABLE not in stays.variables:
        return stays
    table = table_of(stays)
    if not (images and images.names and isinstance(stays, Visits) and stays.photographed.any()):
        return table
    state = np.full((len(stays.time), len(images.names)), np.nan, np.float32)
    state[stays.photographed] = images.encode(stays.photographs())
    values, names = np.hstack([table.values, state]), (*table.variables, *state_names(images))
    return replace(table, values=values, variables=names)


def note_photographs(stays: Stays, site: str, images: "ImageState | None") -> None:
    """Give a notice if only one of the site and the twin has photographs."""
    reads, has = bool(images and images.names), photograph_count(stays) > 0
    if reads and not has:
        notice(
            f"The twin learned from photographs, but {site} has none, so its risks may be off. "
            "Name their folder as images in site.toml.",
            site,
        )
    elif has and not reads:
        notice(f"The twin learned from no photographs, and ignores those of {site}.", site)
