"""Find the units that several sites have in common, and keep them out of the scoring.

A few equal units are usual in real data: a patient who was transferred, or a row whose values were
all imputed. They are left out and counted. Many mean that one site is partly a copy of another. No
search finds every such copy, so that is refused.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Generic

import numpy as np

from secondsite.errors import InputError, listed
from secondsite.notices import exclude, notice
from secondsite.sites.site import D, Site

MOST_SHARED = 0.05  # the share of a site's units that may be at other sites too
FEWEST_REFUSED = 10  # fewer shared units matter only if they are most of a site
_MOST_PAIRS = 25  # of sites that are searched for copies pair by pair
_NONE = np.iinfo(np.int64).max

Shared = tuple[Site[D], Site[D], np.ndarray]  # two sites, and the (P, 2) indices of equal units


@dataclass(frozen=True)
class Overlap(Generic[D]):
    """What some sites have in common."""

    shared: list[Shared[D]]
    # By a site's name: the number of each unit's first match at another site, or else `_NONE`.
    matches: dict[str, np.ndarray]

    @classmethod
    def of(cls, shared: Iterator[Shared[D]]) -> "Overlap[D]":
        found, start = cls(list(shared), {}), 0
        for one, other, pairs in found.shared:
            for site, (here, there) in ((one, pairs.T), (other, pairs.T[::-1])):
                if site.name not in found.matches:
                    found.matches[site.name] = np.full(len(site.data), _NONE)
                np.minimum.at(found.matches[site.name], here, start + there)
            start += len(one.data) + len(other.data)
        return found

    def sizeable(self, *sides: Sequence[Site[D]]) -> Shared[D] | None:
        """Return the two sites that share most, if too much is shared of one site or of a side."""
        for group in (*([site] for side in sides for site in side), *sides):
            shared, total = np.sum([self._counts(site) for site in group], axis=0)
            if shared > max(1, total / 2) or FEWEST_REFUSED <= shared > MOST_SHARED * total:
                names = {site.name for site in group}
                of_group = (each for each in self.shared if names & {each[0].name, each[1].name})
                return max(of_group, key=lambda each: len(each[2]))
        return None

    def _counts(self, site: Site[D]) -> tuple[int, int]:
        """Count a site's shared units and all its units. Those that equal each other count once."""
        if (matches := self.matches.get(site.name)) is None:
            return 0, len(site.data)
        shared = len(np.unique(matches[matches != _NONE]))
        return shared, shared + int((matches == _NONE).sum())

    def left_out_of(self, sites: Sequence[Site[D]], where: str) -> list[Site[D]]:
        """Return the sites without the patients who have a shared unit, and without a site that
        has no others. `where` says in words where the matches are."""
        kept, lost = [], {}
        unit, content = sites[0].data.unit, sites[0].data.content
        for site in sites:
            if (matches := self.matches.get(site.name)) is not None:
                patients = site.data.patients
                new = ~patients.is_in(patients.filter(matches != _NONE).implode()).to_numpy()
                lost[site.name] = int((~new).sum())
                exclude(site.source, f"the same {content} as at {where}", lost[site.name], unit)
                site = replace(site, data=site.data.select(new), given_split=None, lines=None)
            kept += [site] if len(site.data) else []
        if not kept:
            raise InputError(
                f"Every patient of {listed(site.source for site in sites)} has the same {content} "
                f"as one at {where}, so nobody is left to score. Give other patients."
            )
        if lost:
            notice(
                f"{sum(lost.values()):,} {unit}(s) are not scored, since {where} has the same "
                f"{content}, and the model may have learned from them. They are at the site(s) "
                f"{listed(lost)}."
            )
        return kept


def new_at_external(development: Sequence[Site[D]], external: Sequence[Site[D]]) -> list[Site[D]]:
    """Return the external sites without what a development site has too, or refuse them."""
    overlap = Overlap.of(shared_units(development, external))
    if not overlap.shared:
        return list(external)
    if copy := overlap.sizeable(development, external):
        inside, outside, pairs = copy
        unit, (first, second) = inside.data.unit, (int(index) for index in pairs[0])
        raise InputError(
            f"{_count(pairs):,} {unit}(s) of the external site {outside.source} have the same "
            f"{inside.data.content} as {unit}s of {inside.source}: its {outside.data.ids[second]} "
            f"is a copy of {inside.data.ids[first]} there. That is too large a part of a site to "
            "leave out. Remove them from one of the two."
        )
    return overlap.left_out_of(external, "a development site")


def new_when_left_out(sites: Sequence[Site[D]], known: Overlap[D] | None = None) -> list[Site[D]]:
    """Return each site without what any of the others has too, or refuse them. That may be `known`
    from `note_overlap`."""
    overlap = known or Overlap.of(_among(sites))
    if copy := overlap.sizeable(sites):
        one, other, pairs = copy
        unit = one.data.unit
        raise InputError(
            f"{_count(pairs):,} {unit}(s) of {other.source} have the same {one.data.content} as "
            f"{unit}s of {one.source}, so neither would be new to the model that scores it. That "
            "is too large a part of a site to leave out. Remove them from one of the two."
        )
    return overlap.left_out_of(sites, "another site")


def note_overlap(sites: Sequence[Site[D]]) -> Overlap[D]:
    """Return what development sites share, with a notice if that flatters their validation."""
    if copy := (overlap := Overlap.of(_among(sites))).sizeable(sites):
        one, other, pairs = copy
        notice(
            f"{one.name} and {other.name} share {_count(pairs):,} {one.data.unit}(s), "
            "so their internal validation may flatter the model."
        )
    return overlap


def _count(pairs: np.ndarray) -> int:
    """Count the second site's units in these pairs."""
    return len(np.unique(pairs[:, 1]))


def _among(sites: Sequence[Site[D]]) -> Iterator[Shared[D]]:
    """Yield what any two of these sites share."""
    if len(sites) > 1:
        halves = sites[: len(sites) // 2], sites[len(sites) // 2 :]
        yield from shared_units(*halves)
        for half in halves:
            yield from _among(half)


def shared_units(some: Sequence[Site[D]], others: Sequence[Site[D]]) -> Iterator[Shared[D]]:
    """Yield each pair of sites that share units, with the (P, 2) indices of those units.

    Many sites are searched together, so that the time does not grow with the number of pairs.
    """
    if len(some) * len(others) <= _MOST_PAIRS:
        for one, other in product(some, others):
            if len(pairs := one.data.shared_with(other.data)):
                yield one, other, pairs
        return
    by_digest, same = {site.digest: site for site in some}, set()
    for other in others:  # a copy of a whole site may be too small a part of all to be noticed
        if (copy := by_digest.get(other.digest)) and len(
            pairs := copy.data.shared_with(other.data)
        ):
            same.add(other.name)
            yield copy, other, pairs
    left, right = (side[0].data.pool([site.data for site in side]) for side in (some, others))
    pairs = left.shared_with(right)
    starts = [np.cumsum([0, *(len(site.data) for site in side)]) for side in (some, others)]
    owners = np.column_stack([np.digitize(pairs[:, k], starts[k]) - 1 for k in (0, 1)])
    order = np.lexsort(owners.T[::-1])
    between, firsts = np.unique(owners[order], axis=0, return_index=True)
    for (i, j), found in zip(between, np.split(pairs[order], firsts)[1:], strict=True):
        if others[j].name not in same:
            yield some[i], others[j], found - (starts[0][i], starts[1][j])
