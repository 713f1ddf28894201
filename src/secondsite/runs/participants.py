"""Describe those whom a run has studied, for the flow of participants and for Table 1."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from secondsite.data.places import NOT_NAMED, PART_MARK
from secondsite.data.predictions.table import KEYS, Predictions
from secondsite.data.site import Site
from secondsite.evidence.validation import Role
from secondsite.notices import kept_exclusions
from secondsite.report.characteristics import Characteristics
from secondsite.report.cohort import ROLE_NAMES, Participants, Step

DEVELOPMENT, EXTERNAL = "Development sites", ROLE_NAMES["external"]
_PARTS = "In the training part", "In the tune part", "In the test part"


def participants_at(
    inside: Sequence[Site], outside: Sequence[Site], seed: int | None, role: str = DEVELOPMENT
) -> Participants:
    """Describe the sites that were read. Those `inside` have this role, and were split by `seed`
    unless that is None."""
    sites = [*inside, *outside]
    unit, flow = sites[0].data.unit, _reading_flow(sites)
    labels = [site.data.unit_labels() for site in sites]
    labelled = ~np.isnan(np.concatenate(labels)).all(1)
    count = sum(len(site.data) for site in inside)
    within = np.arange(len(labelled)) < count
    if inside:
        flow += _judged(inside, labels[: len(inside)], role)
    if seed is not None:
        part = np.concatenate([site.part_of_units(seed) for site in inside])
        sizes = np.bincount(part[labelled[:count]], minlength=len(_PARTS)).tolist()
        flow += [Step(role, what, size, unit) for what, size in zip(_PARTS, sizes, strict=True)]
    if outside:
        flow += _judged(outside, labels[len(inside) :], EXTERNAL)
    values = sites[0].data.characteristics([site.data for site in sites])
    roles = {role: within[labelled]} | ({EXTERNAL: ~within[labelled]} if outside else {})
    values = values.filter(labelled) if values.width else values
    lost = np.concatenate([site.data.lost_units() for site in sites])[labelled]
    return Participants(
        flow,
        Characteristics(unit, values, np.concatenate(labels)[labelled], roles, lost),
        counts_unlabelled=True,
    )


def _judged(sites: Sequence[Site], labels: Sequence[np.ndarray], role: str) -> list[Step]:
    """Return how many units these sites have, and how many of them have no label, by reason."""
    lost, unit = Counter[str](), sites[0].data.unit
    for site, own in zip(sites, labels, strict=True):
        unlabelled = np.isnan(own).all(1)
        for reason, mask in {**site.data.unjudged(), "no outcome": unlabelled.copy()}.items():
            lost[reason] += int((unlabelled & mask).sum())
            unlabelled &= ~mask
    steps = [Step(role, f"Left out: {why}", count, unit) for why, count in (+lost).items()]
    return [Step(role, "Read", sum(len(site.data) for site in sites), unit), *steps]


def _reading_flow(sites: Sequence[Site]) -> list[Step]:
    """Return what reading has left out: rows of the files, and then whole units."""
    exclusions, unit = kept_exclusions(), sites[0].data.unit
    accounted = {s.source for s in sites} | {e.source for e in exclusions if e.reason != NOT_NAMED}
    unnamed = {e.source: e for e in exclusions if e.source not in accounted}
    totals = Counter[tuple[str, str, str]]()
    for own in (*(e for e in exclusions if e.reason != NOT_NAMED), *unnamed.values()):
        source = Path(own.source.rpartition(PART_MARK)[0] or own.source).name
        totals[source, own.reason, own.unit] += own.count
    steps = [Step(source, f"Left out: {why}", n, of) for (source, why, of), n in totals.items()]
    whole = [step for step in steps if step.unit == unit]
    found = sum(len(site.data) for site in sites) + sum(step.count for step in whole)
    rows = [step for step in steps if step.unit != unit]
    return [*rows, Step("All the data", "Found", found, unit), *whole]


def participants_in(predictions: Predictions, roles: Mapping[str, Role]) -> Participants:
    """Describe the rows of a table of predictions, by its columns for subgroups."""
    keys, labels, lost = predictions.units()
    masks = {
        ROLE_NAMES[role]: keys["site"].is_in([s for s in roles if roles[s] == role]).to_numpy()
        for role in dict.fromkeys(roles.values())
    }
    unit = "patient"
    if not keys["time"].has_nulls():
        unit = "stay" if predictions.years is None else "record"
    elif keys.select("site", "patient").drop_nulls().is_duplicated().any():
        unit = "row"
    return Participants([], Characteristics(unit, keys.drop(KEYS), labels, masks, lost))
