"""Read the sites of a run, and make sure that the external ones really are external."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic

import numpy as np
import polars as pl

from secondsite.arguments import Sources
from secondsite.errors import InputError, listed
from secondsite.learners.card import Card, SeenSite
from secondsite.metrics.censoring import joined_follow_up
from secondsite.notices import exclude, notice
from secondsite.sites.overlap import Overlap, new_at_external, new_when_left_out, note_overlap
from secondsite.sites.photos.files import UnusableImages
from secondsite.sites.predictions.table import require_few_groups
from secondsite.sites.records.leaks import check_leaks
from secondsite.sites.selection import PART_MARK
from secondsite.sites.site import D, Reader, Site, SiteFragment, TrainingReader, with_distinct_names
from secondsite.sites.sources import read_each
from secondsite.sites.splits import TEST, TUNE
from secondsite.tables.labels import require_early_entry, require_followed

FEWEST_TO_JUDGE_HORIZON = 50  # patients or stays; of fewer, none may reach a sound one by chance


@dataclass(frozen=True)
class RunSites(Generic[D]):
    """The sites of a training run, and a card that says what their data has decided."""

    development: list[Site[D]]
    external: list[Site[D]]
    card: Card
    overlap: Overlap[D] | None = None  # among the development sites

    @cached_property
    def held_out(self) -> dict[str, Site[D]]:
        """The development sites by name, as each is scored by a model of the others."""
        return {site.name: site for site in new_when_left_out(self.development, self.overlap)}

    @property
    def scored(self) -> dict[int, Site[D]]:
        """The same, by their places among the development sites."""
        each = enumerate(site.name for site in self.development)
        return {at: self.held_out[name] for at, name in each if name in self.held_out}


@dataclass(frozen=True)
class Split(Generic[D]):
    """A development site, cut into its train part, its tune part and its internal test.

    A site that is fitted whole is all three, so scores of its `test` are only apparent.
    """

    site: Site[D]
    train: D
    tune: D
    test: Site[D]

    @classmethod
    def of(cls, site: Site[D], seed: int) -> "Split[D]":
        if site.fitted_whole:
            return cls(site, site.data, site.data, site)
        train, tune, test = site.parts(seed)
        site.note_split_copies(seed)
        if not len(test):
            notice(
                f"{site.name} has no patient in its test part, so it has no internal test.",
                site.name,
            )
        return cls(site, train, tune, site.as_test(test))

    @classmethod
    def without_test(cls, site: Site[D], seed: int, *, tuned: bool) -> "Split[D]":
        """Train on the test part too, if the site's parts are `drawn`. If the model is not `tuned`,
        train on the tune part as well, and let it choose its threshold on all of them."""
        data, used = site.data, site.drawn | (site.part_of_units(seed) != TEST)
        train = tune = data if tuned or used.all() else data.select(used)
        if tuned:
            in_tune = replace(site, drawn=True).part_of_units(seed) == TUNE
            train, tune = data.select(used & ~in_tune), data.select(in_tune)
        test = data.select(~used)
        return cls(site, train, tune, site.as_test(test))

    def whole(self) -> SiteFragment[D]:
        """Return the train and tune parts as one fragment, with the rows that can be trained on."""
        site = self.site
        return SiteFragment(site.name, site.digest, self.train.trainable(), self.tune.trainable())


def read_run_sites(
    reader: TrainingReader[D],
    development: Sources,
    external: Sources,
    card: Card,
    *,
    among_others: bool = False,
    used: Collection[str] | None = None,
) -> RunSites[D]:
    """Read and check the sites that a model will be trained and scored on.

    `train`, `study` and a consortium's node all prepare their data here. The card that is given is
    left as it is, and the cohort has a copy that the data has completed. `used` are the variables
    that the model will read, in lower case, if it does not read them all.
    """
    inside, outside, overlap = _read_sites(
        reader, development, external, card.sites, lambda site: None, among_others
    )
    for site in inside:
        site.require_no_codes(used)
    card = replace(card, validations=(), **reader.card_fields(inside))
    card.adopt_limits(inside)
    check_leaks(inside, refuse=True, used=used)
    return RunSites(inside, outside, card, overlap)


def read_sites(
    read: Reader[D],
    development: Sources,
    external: Sources,
    seen: Sequence[SeenSite],
    check: Callable[[Site[D]], None] = lambda site: None,
    *,
    among_others: bool = False,
) -> tuple[list[Site[D]], list[Site[D]]]:
    """Return the development and the external sites, all labelled and with distinct names.

    `seen` are the sites that the model has learned from, and `check` may refuse each site. Where
    one export is cut into sites, those that are named as external are not development sites. An
    external site is returned without the few patients that a development site has too.
    A consortium's node reads its site `among_others` that are not here.
    """
    return _read_sites(read, development, external, seen, check, among_others)[:2]


def _read_sites(
    read: Reader[D],
    development: Sources,
    external: Sources,
    seen: Sequence[SeenSite],
    check: Callable[[Site[D]], None],
    among_others: bool,
) -> tuple[list[Site[D]], list[Site[D]], Overlap[D]]:
    faults = []

    def read_on(source: Any) -> list[Site[D]]:  # so that one run names every site's bad images
        try:
            return read(source)
        except UnusableImages as fault:
            faults.append(str(fault))
            return []

    inside, outside = read_each(read_on, development), read_each(read_on, external)
    if faults:
        raise InputError(" ".join(faults))
    held_out = {_place(site) for site in outside if PART_MARK in site.source}
    inside = _without_unlabelled([site for site in inside if _place(site) not in held_out])
    outside = _without_unlabelled(outside)
    if not (count := len(inside)):
        raise InputError("No development site was given. Name at least one that is not external.")
    sites = with_distinct_names(inside + outside)
    for site in sites:
        check(site)
        if site.unstated_time:
            raise InputError(site.unstated_time)
        if np.isnan(site.data.label_matrix).all():
            raise InputError(
                f"{site.source} has no labels. Give it a column or file of labels "
                f"({site.data.guide}), or get "
                "its risks with `secondsite predict`."
            )
    for columns in zip(*(site.data.groups for site in sites), strict=True):
        each = (column.to_frame(columns[0].name) for column in columns)
        require_few_groups(pl.concat(each, how="vertical_relaxed").to_series())
    inside, outside = sites[:count], sites[count:]
    for group in (inside, outside):
        followed = [follow_up for site in group if (follow_up := site.data.followed())]
        excused = among_others and sum(len(site.data) for site in group) < FEWEST_TO_JUDGE_HORIZON
        if followed and not excused:
            require_followed(joined_follow_up([pairs for pairs, _ in followed]), followed[0][1])
    for site in inside:
        if len(site.data) >= FEWEST_TO_JUDGE_HORIZON and (follow_up := site.data.followed()):
            require_early_entry(*follow_up, site.source)
    undrawn = {site.digest for site in seen if not site.drawn}
    if undrawn:
        inside = [replace(site, drawn=site.public_digest not in undrawn) for site in inside]
    new = new_at_external(inside, outside)
    _require_unseen(inside, outside, seen)
    overlap = note_overlap(inside)
    inside[0].data.warn_of_overlap(inside, new)
    return inside, new, overlap


def _place(site: Site) -> tuple[Path, str]:
    """Return a site's file and its name in that, however the user has spelled the path."""
    whole, _, part = site.source.rpartition(PART_MARK)
    return Path(whole).resolve(), part


def _without_unlabelled(sites: list[Site[D]]) -> list[Site[D]]:
    """Leave out those sites of an export that have no label, unless no site has one."""
    empty = {
        site.source: site.name
        for site in sites
        if PART_MARK in site.source and np.isnan(site.data.label_matrix).all()
    }
    if not empty or len(empty) == len(sites):
        return sites
    notice(f"These sites have no labels, and are left out: {listed(empty.values())}.")
    for site in (site for site in sites if site.source in empty):
        exclude(site.source, "at a site with no labels", len(site.data), site.data.unit)
    return [site for site in sites if site.source not in empty]


def _require_unseen(
    development: list[Site], external: list[Site], seen: Sequence[SeenSite]
) -> None:
    """Refuse an external site that the model has learned from in an earlier run."""
    known = {site.digest: site.name for site in seen}
    for site in external:
        if site.public_digest in known:
            raise InputError(
                f"{site.source} is not external: the model has learned from it, as "
                f"{known[site.public_digest]!r}. Leave it out of `external`."
            )
    at_hand = {site.public_digest for site in development}
    if whole := [s.name for s in seen if s.whole and s.drawn and s.digest in at_hand]:
        notice(
            f"The model was trained on all the patients of {listed(whole)}, so it has no internal "
            "test there, and its scores there are apparent."
        )
    if external and (away := [name for digest, name in known.items() if digest not in at_hand]):
        notice(
            f"The model also learned from {listed(away)}. That data is not here, "
            "so it could not be checked for patients that an external site shares."
        )
