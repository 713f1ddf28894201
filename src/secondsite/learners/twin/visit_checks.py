"""Check that a site's visits are like those that a twin has learned from."""

import numpy as np

from secondsite.errors import InputError
from secondsite.learners.abilities import PhotoEncoder
from secondsite.learners.twin.photographs import photograph_count
from secondsite.learners.twin.settings import TwinSettings
from secondsite.notices import notice
from secondsite.sites.records.stays import Stays
from secondsite.sites.records.visits import Visits
from secondsite.tables.durations import duration_words

FEWEST_GAPS, MOST_GAP_FACTOR = 10, 20  # to tell that a site's times are in another unit
DOUBTFUL_GAP_FACTOR = 4


def check_gaps(stays: Stays, site: str, settings: TwinSettings) -> None:
    """Refuse visits whose gaps are so unlike the twin's usual one that their unit must be wrong.

    Times in hours, which is the default unit, get less leeway if the twin's were in another.
    """
    if not isinstance(stays, Visits):
        return
    doubtful = stays.clock.duration_unit == 1 and settings.time_unit > 1
    if np.count_nonzero(~np.isnan(stays.gaps)) < (1 if doubtful else FEWEST_GAPS):
        return
    own, usual = float(np.nanmedian(stays.gaps)), settings.usual_gap
    if (
        not 1 / (DOUBTFUL_GAP_FACTOR if doubtful else MOST_GAP_FACTOR)
        < own / usual
        < MOST_GAP_FACTOR
    ):
        raise InputError(
            f"The visits of {site} are usually {duration_words(own, rough=True)} apart, but "
            f"the twin learned from gaps of {duration_words(usual, rough=True)}. Check "
            "time_unit in site.toml."
        )


def note_photographs(stays: Stays, site: str, images: PhotoEncoder | None) -> None:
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
