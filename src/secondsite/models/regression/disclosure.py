"""Keep a regression's file from giving away the rows of a site that it leaves."""

from decimal import ROUND_CEILING

import numpy as np

from secondsite.data.site import SiteFragment
from secondsite.data.stays.stays import Stays
from secondsite.errors import TooFewPatients
from secondsite.models.regression.hazards import CUTS, Hazards
from secondsite.models.regression.rows import labelled_patients
from secondsite.models.variables import RELIABLE_SCALE_STAYS, two_digits
from secondsite.notices import notice

PATIENTS_PER_COEFFICIENT = 3  # with fewer, a site's term could be solved for its rows


def fewest_patients(coefficients: int) -> int:
    """Return how many training patients it takes to hide their rows in the model's file."""
    return max(PATIENTS_PER_COEFFICIENT * coefficients, RELIABLE_SCALE_STAYS)


def require_hidden(site: SiteFragment[Stays], coefficients: int, before: int | None) -> None:
    """Refuse too small a site, and a model that has learned from too few patients `before` it."""
    needed = fewest_patients(coefficients)
    why = (
        f"too few to hide their rows in a regression with {coefficients:,} coefficients, which "
        f"needs {needed:,}. The rows could be worked out from the sums in the model's file."
    )
    if before is not None and before < needed:
        raise TooFewPatients(
            f"The --from model has learned from {before:,} patient(s), {why} Start at a larger "
            "site, or list fewer predictors."
        )
    if (patients := labelled_patients(site.train).n_unique()) < needed:
        raise TooFewPatients(
            f"{site.name} is too small: it has {patients:,} training patient(s), {why} List "
            "fewer predictors, join it with another site, or only score it with --external."
        )


def note_lone_follow_up(site: SiteFragment[Stays], hazards: Hazards) -> None:
    """Give a notice if the sums by period single a patient out.

    The sums of two successive periods differ by the rows whose follow-up ends in either.
    """
    train = site.train
    assert train.follow_up is not None
    time = train.follow_up[~np.isnan(train.labels), 0] / hazards.horizon
    period, patients = np.searchsorted(CUTS[1:], time), labelled_patients(train)
    ending = (patients.filter(np.isin(period, (k, k + 1))) for k in range(len(CUTS) - 1))
    if any(own.n_unique() == 1 for own in ending):
        notice(
            f"{site.name}: one patient's follow-up ends far from everyone else's, so the sums in "
            "the model's file can give that patient's row away. If it is the longest, censor all "
            "the patients at a time that several of them reach.",
            site.name,
        )


def longest_follow_up(stays: Stays) -> float:
    """Return the hours of the longest follow-up, rounded up so that they are no patient's own."""
    if stays.follow_up is None:
        return 0.0
    return two_digits(np.nanmax(stays.follow_up[:, 0], initial=0), ROUND_CEILING)
