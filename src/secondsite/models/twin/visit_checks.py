"""Check that a site's visits are like those that a twin has learned from."""

import numpy as np

from secondsite.data.site import Site
from secondsite.data.stays.stays import Stays
from secondsite.data.stays.visits import Visits
from secondsite.data.tables.durations import duration_words
from secondsite.errors import InputError
from secondsite.models.abilities import PhotoEncoder
from secondsite.models.twin.photographs import photograph_count
from secondsite.notices import notice

FEWEST_GAPS, MOST_GAP_FACTOR = 10, 20  # to tell that a site's times are in another unit


def check_gaps(stays: Stays, site: str, usual: float) -> None:
    """Refuse visits whose gaps are so unlike the `usual` hours that their unit must be wrong."""
    if not isinstance(stays, Visits) or np.count_nonzero(~np.isnan(stays.gaps)) < FEWEST_GAPS:
        return
    own = float(np.nanmedian(stays.gaps))
    if not 1 / MOST_GAP_FACTOR < own / usual < MOST_GAP_FACTOR:
        raise InputError(
            f"The visits of {site} are usually {duration_words(own, rough=True)} apart, but "
            f"the twin learned from gaps of {duration_words(usual, rough=True)}. Check "
            "time_unit in site.toml."
        )


def note_photographs(site: Site[Stays], images: PhotoEncoder | None) -> None:
    """Give a notice if only one of the site and the twin has photographs."""
    reads, has = bool(images and images.names), photograph_count(site.data) > 0
    if reads and not has:
        notice(
            f"The twin learned from photographs, but {site.name} has none, so its risks may be "
            "off. Name their folder as images in site.toml.",
            site.name,
        )
    elif has and not reads:
        notice(
            f"The twin learned from no photographs, and ignores those of {site.name}.", site.name
        )
