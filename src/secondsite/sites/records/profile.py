"""Describe each variable's distribution at a site, and how far it has shifted between sites."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from secondsite.disclosure import is_small, rough_share
from secondsite.sites.records.levels import Level, variable_of
from secondsite.sites.records.units import Conversion, centre_and_spread, likely_conversion

FEWEST_COMPARED = 10  # with fewer values, any distance may be chance
MOST_COMPARED = 100_000  # of more values than this, evenly spaced quantiles are kept


@dataclass(frozen=True)
class Profile:
    """The distribution of one variable at one site."""

    name: str
    ordered: np.ndarray  # its values in ascending order, or evenly spaced quantiles of them
    stays: int  # the number of stays that measure it
    share_of_stays: float
    share_of_steps: float
    # Of those stays, the ones with a value other than the median, and the ones with the median.
    unusual: int = 0
    usual: int = 0

    @property
    def site_stays(self) -> int:
        return round(self.stays / self.share_of_stays)

    @property
    def is_binary(self) -> bool:
        return bool(np.isin(self.ordered, (0, 1)).all())

    def has_small_count(self, limit: int) -> bool:
        """Tell whether few stays measure it, lack it, or differ in it from all the others."""
        counts = [self.stays, self.site_stays - self.stays, self.unusual]
        return any(is_small(n, limit) for n in counts + [self.usual] * self.is_binary)

    def quantiles(self, *shares: float) -> list[float]:
        return np.quantile(self.ordered, shares).tolist()


@dataclass(frozen=True)
class Shift:
    """How much one variable differs between the sites."""

    name: str
    size: float  # from 0 to 1
    profiles: dict[str, Profile | None]  # by site; None where it is never measured
    mismatches: dict[str, Conversion]  # by site: what would bring it to the first site's unit
    rough: bool = False  # whether its exact shares could reveal a small count, at any of the sites

    @property
    def shown_size(self) -> float | None:
        """The size, or None if it is 0 only because shares are rounded or withheld."""
        return None if self.rough and not self.size else self.size


def shifts(sites: Mapping[str, dict[str, Profile]], limit: int) -> list[Shift]:
    """Compare each variable with the first site that measures it, and put the most shifted first.

    The shift is the larger of two numbers: the Kolmogorov–Smirnov distance between the values, and
    the difference in the share of stays that measure the variable.

    Table 1 less the other sites would give a site's small count away. So if any site has one in a
    variable, or in any of its categories, its shares are rounded at every site.
    """
    every = [(key, profile) for variables in sites.values() for key, profile in variables.items()]
    rough = {variable_of(key) for key, profile in every if profile.has_small_count(limit)}
    found = []
    for key in dict.fromkeys(key for variables in sites.values() for key in variables):
        by_site = {site: variables.get(key) for site, variables in sites.items()}
        measured = {site: profile for site, profile in by_site.items() if profile}
        if isinstance(key, Level) and sum(map(_stays_with_one, measured.values())) < limit:
            continue  # the name of so rare a category might identify a patient
        first, is_rough = next(iter(measured.values())), variable_of(key) in rough
        if is_rough:
            size = _rough_size(list(by_site.values()), limit)
        else:
            shares = [profile.share_of_stays if profile else 0 for profile in by_site.values()]
            size = max(float(np.ptp(shares)), *(_distance(first, p) for p in measured.values()))
        reference = centre_and_spread(first.ordered)
        guesses = {
            site: likely_conversion(key, one.ordered, reference, min(one.stays, first.stays))
            for site, one in measured.items()
        }
        mismatches = {s: c for s, c in guesses.items() if c and measured[s].stays >= limit}
        found.append(Shift(first.name, size, by_site, mismatches, is_rough))
    return sorted(found, key=lambda shift: (-shift.size, shift.name))


def _stays_with_one(profile: Profile) -> int:
    return profile.usual if profile.ordered[len(profile.ordered) // 2] else profile.unusual


def _rough_size(profiles: list[Profile | None], limit: int) -> float:
    """Return the shift, to two decimals, from no more than the report may show of each site."""
    measured = [profile for profile in profiles if profile and profile.stays >= limit]

    def share_measured(profile: Profile | None) -> float | None:
        if profile is None or profile.stays < limit <= profile.site_stays / 2:
            return 0.0
        if profile.share_of_stays == 1:
            return 1.0
        return rough_share(profile.share_of_stays, profile.site_stays, limit)

    shares = [share for share in map(share_measured, profiles) if share is not None]
    sizes = [max(shares, default=0) - min(shares, default=0)]
    if measured and all(profile.is_binary for profile in measured):
        ones = [rough_share(float(p.ordered.mean()), p.stays, limit) for p in measured]
        known = [share for share in ones if share is not None]
        sizes += [abs(share - known[0]) for share in known]
    else:
        compared = [profile for profile in measured if not is_small(profile.unusual, limit)]
        sizes += [_distance(compared[0], profile) for profile in compared]
    return round(float(max(sizes)), 2)


def _distance(first: Profile, second: Profile) -> float:
    """Return the Kolmogorov–Smirnov distance, without SciPy, which is slow to import."""
    if first is second or min(len(first.ordered), len(second.ordered)) < FEWEST_COMPARED:
        return 0.0
    points = np.concatenate([first.ordered, second.ordered])
    points = points.compress(np.r_[True, points[1:] != points[:-1]])  # most values repeat
    one, other = (
        np.searchsorted(profile.ordered, points, "right") / len(profile.ordered)
        for profile in (first, second)
    )
    return float(np.abs(one - other).max())
