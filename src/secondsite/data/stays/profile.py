"""Describe each variable's distribution at a site, and how far it has shifted between sites."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from secondsite.data.stays.spread import centre_and_spread
from secondsite.data.stays.units import Conversion, likely_conversion

if TYPE_CHECKING:
    from secondsite.data.stays.stays import Stays

FEWEST_COMPARED = 10  # with fewer values, any distance may be chance
FEWEST_NAMED = 3  # the name of a rarer category might identify a patient
MOST_COMPARED = 100_000  # of more values than this, evenly spaced quantiles are kept


@dataclass(frozen=True)
class Profile:
    """The distribution of one variable at one site."""

    name: str
    ordered: np.ndarray  # its values in ascending order, or evenly spaced quantiles of them
    stays: int  # the number of stays that measure it
    share_of_stays: float
    share_of_steps: float

    def quantiles(self, *shares: float) -> list[float]:
        return np.quantile(self.ordered, shares).tolist()


@dataclass(frozen=True)
class Shift:
    """How much one variable differs between the sites."""

    name: str
    size: float  # from 0 to 1
    profiles: dict[str, Profile | None]  # by site; None where it is never measured
    mismatches: dict[str, Conversion]  # by site: what would bring it to the first site's unit


def profiles(stays: "Stays") -> dict[str, Profile]:
    """Return the profile of each variable that has a value, by its name in lower case."""
    found, stay = {}, stays.stay_of_row
    for index, name in enumerate(stays.variables):
        column = stays.column(index)
        if len(rows := np.flatnonzero(~np.isnan(column))):
            kept = np.linspace(0, len(rows) - 1, min(len(rows), MOST_COMPARED)).round().astype(int)
            count = int(np.count_nonzero(np.diff(stay[rows]))) + 1
            ordered = np.sort(column[rows])[kept].astype(np.float64)
            found[name.casefold()] = Profile(
                name, ordered, count, count / len(stays), len(rows) / len(stay)
            )
    return found


def shifts(sites: Mapping[str, dict[str, Profile]]) -> list[Shift]:
    """Compare each variable with the first site that measures it, and put the most shifted first.

    The shift is the larger of two numbers: the Kolmogorov–Smirnov distance between the values, and
    the difference in the share of stays that measure the variable.
    """
    found = []
    for key in dict.fromkeys(key for variables in sites.values() for key in variables):
        by_site = {site: variables.get(key) for site, variables in sites.items()}
        measured = {site: profile for site, profile in by_site.items() if profile}
        if (
            "=" in key
            and sum(profile.ordered.sum() for profile in measured.values()) < FEWEST_NAMED
        ):
            continue
        first = next(iter(measured.values()))
        shares = [profile.share_of_stays if profile else 0 for profile in by_site.values()]
        size = max(float(np.ptp(shares)), *(_distance(first, other) for other in measured.values()))
        reference = centre_and_spread(first.ordered)
        guesses = {s: likely_conversion(key, p.ordered, reference) for s, p in measured.items()}
        found.append(Shift(first.name, size, by_site, {s: c for s, c in guesses.items() if c}))
    return sorted(found, key=lambda shift: (-shift.size, shift.name))


def _distance(first: Profile, second: Profile) -> float:
    """Return the Kolmogorov–Smirnov distance, without SciPy, which is slow to import."""
    if min(len(first.ordered), len(second.ordered)) < FEWEST_COMPARED:
        return 0.0
    points = np.concatenate([first.ordered, second.ordered])
    one, other = (
        np.searchsorted(own.ordered, points, "right") / len(own.ordered) for own in (first, second)
    )
    return float(np.abs(one - other).max())
