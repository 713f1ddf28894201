"""Describe those whom a run has studied, for the flow of participants and for Table 1."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from secondsite.disclosure import WITHHELD, Count, is_small, shown
from secondsite.metrics.validation import Role, Validation
from secondsite.notices import kept_exclusions
from secondsite.report.characteristics import Characteristics
from secondsite.report.cohort import ROLE_NAMES, Participants, Step
from secondsite.sites.places import NOT_NAMED, PART_MARK
from secondsite.sites.predictions.table import KEYS, Predictions
from secondsite.sites.records.stays import EARLY_EVENT
from secondsite.sites.site import Site

DEVELOPMENT, EXTERNAL = "Development sites", ROLE_NAMES["external"]
_PARTS = "In the training part", "In the tune part", "In the test part"


def participants_at(
    inside: Sequence[Site],
    outside: Sequence[Site],
    seed: int | None,
    validation: Validation,
    heading: str = DEVELOPMENT,
) -> Participants:
    """Describe the sites that were read, as far as their published `validation` allows.

    Those `inside` have this heading, and were split by `seed` unless that is None.
    """
    sites, limit = [*inside, *outside], validation.limit
    unit, flow = sites[0].data.unit, list[Step]()
    labels = [site.data.unit_labels() for site in sites]
    labelled = ~np.isnan(np.concatenate(labels)).all(1)
    count = sum(len(site.data) for site in inside)
    role = next((role for role in validation.by_role if role != "external"), None)
    hidden = {r for r, total in validation.by_role.items() if total.counts.hides("patients")}
    if inside:
        flow += _judged(
            inside, labels[: len(inside)], heading, limit, seed is None and role in hidden
        )
    if seed is not None:
        part = np.concatenate([site.part_of_units(seed) for site in inside])
        sizes = np.bincount(part[labelled[:count]], minlength=len(_PARTS)).tolist()
        each: list[Count] = [shown(size, limit) for size in sizes]
        if role in hidden:
            each = [size if isinstance(size, str) else WITHHELD for size in each]
        elif any(isinstance(size, str) for size in each[:2]):
            each[:2] = [size if isinstance(size, str) else WITHHELD for size in each[:2]]
        flow += [Step(heading, what, size, unit) for what, size in zip(_PARTS, each, strict=True)]
    if outside:
        flow += _judged(outside, labels[len(inside) :], EXTERNAL, limit, "external" in hidden)
    reading = _reading_flow(sites)
    if any(step.what == "Read" and isinstance(step.count, str) for step in flow):
        reading = [replace(s, count=WITHHELD) if s.what == "Found" else s for s in reading]
    values = sites[0].data.characteristics([site.data for site in sites])
    values = values.filter(labelled) if values.width else values
    roles: dict[Role | None, str] = {role: heading} if inside else {}
    roles |= {"external": EXTERNAL} if outside else {}
    place = np.where(np.arange(len(labelled)) < count, 0, len(roles) - 1)[labelled]
    lost = np.concatenate([site.data.lost_units() for site in sites])[labelled]
    known = np.concatenate(labels)[labelled]
    return Participants(
        [*reading, *flow],
        Characteristics(unit, values, known, place, roles, lost, split=seed is not None),
        parts_hidden=seed is not None and role in hidden,
        counts_unlabelled=True,
    )


def _judged(
    sites: Sequence[Site], labels: Sequence[np.ndarray], heading: str, limit: int, hidden: bool
) -> list[Step]:
    """Return how many units these sites have, and how many of them have no label, by reason.

    The first is withheld if the number that remain is `hidden`, or that of an early event is small.
    """
    lost, unit = Counter[str](), sites[0].data.unit
    for site, found in zip(sites, labels, strict=True):
        unlabelled = np.isnan(found).all(1)
        for reason, mask in {**site.data.unjudged(), "no outcome": unlabelled.copy()}.items():
            lost[reason] += int((unlabelled & mask).sum())
            unlabelled &= ~mask
    counts = {
        why: shown(n, limit) if why.startswith(EARLY_EVENT) else n for why, n in (+lost).items()
    }
    read = sum(len(site.data) for site in sites)
    hidden |= is_small(read - lost.total(), limit) or any(
        isinstance(n, str) for n in counts.values()
    )
    steps = [Step(heading, f"Left out: {why}", count, unit) for why, count in counts.items()]
    return [Step(heading, "Read", WITHHELD if hidden else read, unit), *steps]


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
    found = sum(len(site.data) for site in sites) + sum(
        n for (*_, of), n in totals.items() if of == unit
    )
    rows = [step for step in steps if step.unit != unit]
    return [*rows, Step("All the data", "Found", found, unit), *whole]


def participants_in(predictions: Predictions, validation: Validation) -> Participants:
    """Describe the rows of a table of predictions, by its columns for subgroups."""
    keys, labels, lost = predictions.units()
    roles = {role: ROLE_NAMES[role] for role in validation.by_role}
    places = {site.name: list(roles).index(site.role) for site in validation.sites}
    place = keys["site"].replace_strict(places, return_dtype=pl.Int64).to_numpy()
    unit = "patient"
    if not keys["time"].has_nulls():
        unit = "stay" if predictions.years is None else "record"
    elif keys.select("site", "patient").drop_nulls().is_duplicated().any():
        unit = "row"
    return Participants([], Characteristics(unit, keys.drop(KEYS), labels, place, roles, lost))
