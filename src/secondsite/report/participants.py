"""Who was studied: the flow of participants, and the section that has it and Table 1."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np
import polars as pl

from secondsite.disclosure import WITHHELD, Count, is_small, shown
from secondsite.metrics.validation import Role, Validation
from secondsite.notices import kept_exclusions
from secondsite.report.page import ReportTable, Row, Section
from secondsite.report.table_one import Characteristics, table_one
from secondsite.report.table_one_by_site import table_one_by_site
from secondsite.report.tables import count_table
from secondsite.report.words import counted, suppression
from secondsite.sites.predictions.table import KEYS, REJECTED, Predictions
from secondsite.sites.records.dictionary import spelling
from secondsite.sites.records.levels import Level, level_of
from secondsite.sites.records.stays import EARLY_EVENT
from secondsite.sites.selection import NOT_NAMED, PART_MARK
from secondsite.sites.site import Site
from secondsite.tables.names import places_in

ROLE_NAMES = {
    "internal test": "Internal tests",
    "cross-validated": "Cross-validated patients",
    "apparent": "Fitted patients",
    "external": "External sites",
    "left out": "Sites left out in turn",
    "recalibrated here": "Recalibrated sites",
    None: "All sites",
}

DEVELOPMENT, EXTERNAL = "Development sites", ROLE_NAMES["external"]
_PARTS = "In the training part", "In the tune part", "In the test part"


@dataclass(frozen=True)
class Step:
    """One line of the flow of participants."""

    data: str
    what: str
    count: Count
    unit: str


@dataclass(frozen=True)
class Participants:
    """What a command knows of its data, beyond the rows that it scores."""

    flow: Sequence[Step] = field(default_factory=list)  # from the files up to the scored parts
    characteristics: Characteristics | None = None
    parts_hidden: bool = False  # whether the size of the test part is, and so of the other two
    counts_unlabelled: bool = False  # whether `flow` has already left out those with no outcome


def whole_flow(validation: Validation, participants: Participants) -> list[Step]:
    """Return the flow with its last steps, from the patients of each role to those scored."""
    steps, rejected = list(participants.flow), Counter[str]()
    roles = {site.name: ROLE_NAMES[site.role] for site in validation.sites}
    for one in kept_exclusions():
        if one.reason == REJECTED:
            rejected[roles.get(one.source, one.source)] += one.count
    steps += [Step(data, f"Left out: {REJECTED}", n, "image") for data, n in rejected.items()]
    for role, total in validation.by_role.items():
        counts = total.counts
        lost = {
            "no outcome": 0 if participants.counts_unlabelled else counts.patients_without_label
        }
        lost["no score" if validation.is_score else "no risk"] = counts.patients_without_risk
        scored, lines = counts.shown("patients"), dict[str, Count]()
        if any(lost.values()):
            lines["To be scored"] = (
                WITHHELD if isinstance(scored, str) else scored + sum(lost.values())
            )
        lines |= {f"Left out: {reason}": count for reason, count in lost.items() if count}
        lines["Scored"] = scored
        steps += [Step(ROLE_NAMES[role], what, count, "patient") for what, count in lines.items()]
    return steps


def cohort_section(validation: Validation, participants: Participants) -> Section:
    steps = whole_flow(validation, participants)
    rows: list[Row] = [[step.what, step.data, counted(step.count, step.unit)] for step in steps]
    note = "Each exclusion is counted once, under the first reason that applies."
    if units := [s.unit for s in steps if s.what == "Read" and s.unit != "patient"]:
        note += f" Those scored are counted as patients, and one may have several {units[0]}s."
    tables = [ReportTable("flow", "Flow of participants", ["Step", "Data", "Number"], rows, note)]
    text = suppression(validation.limit)
    if participants.characteristics:
        whole = table_one(participants.characteristics, validation)
        by_site = table_one_by_site(participants.characteristics, whole, validation)
        tables += [whole.table, by_site] if by_site else [whole.table]
    return Section("Cohort", text, tables=[*tables, count_table(validation)])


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
    if inside and not any(site.drawn for site in inside):
        seed = None if all(site.fitted_whole for site in inside) else seed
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
        steps = [Step(heading, what, size, unit) for what, size in zip(_PARTS, each, strict=True)]
        flow += steps if any(site.drawn for site in inside) else steps[::2]  # it has no tune part
    if outside:
        flow += _judged(outside, labels[len(inside) :], EXTERNAL, limit, "external" in hidden)
    reading = _reading_flow(sites)
    if any(step.what == "Read" and isinstance(step.count, str) for step in flow):
        reading = [replace(s, count=WITHHELD) if s.what == "Found" else s for s in reading]
    flow = [*reading, *flow]
    if unit == "patient" and any(site.data.patients.is_duplicated().any() for site in sites):
        unit, flow = "row", [replace(s, unit="row") if s.unit == unit else s for s in flow]
    if out := set(validation.rejected):  # Table 1 less the scored would give their outcomes away
        labelled &= [(s.name, id) not in out for s in sites for id in s.data.ids]
    values = sites[0].data.characteristics([site.data for site in sites])
    values = values.filter(labelled) if values.width else values
    spelled = spelling(chain(*{id(site.dictionary): site.dictionary for site in sites}.values()))
    values = values.with_columns(
        column.replace(
            {v: level_of(spelled(Level(column.name, v))) for v in column.drop_nulls().unique()}
        )
        for column in values.select(pl.col(pl.String))
    )
    roles: dict[Role | None, str] = {role: heading} if inside else {}
    roles |= {"external": EXTERNAL} if outside else {}
    place = np.where(np.arange(len(labelled)) < count, 0, len(roles) - 1)[labelled]
    censored = np.concatenate([site.data.lost_units() for site in sites])[labelled]
    known, names = np.concatenate(labels)[labelled], [site.name for site in sites]
    site = np.repeat(np.arange(len(sites)), [len(one.data) for one in sites])[labelled]
    return Participants(
        flow,
        Characteristics(
            unit, values, known, place, roles, site, names, censored, split=seed is not None
        ),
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
    exclusions, unit = [e for e in kept_exclusions() if e.reason != REJECTED], sites[0].data.unit
    accounted = {s.source for s in sites} | {e.source for e in exclusions if e.reason != NOT_NAMED}
    unnamed = {e.source: e for e in exclusions if e.source not in accounted}
    totals = Counter[tuple[str, str, str]]()
    for lost in (*(e for e in exclusions if e.reason != NOT_NAMED), *unnamed.values()):
        source = Path(lost.source.rpartition(PART_MARK)[0] or lost.source).name
        totals[source, lost.reason, lost.unit] += lost.count
    steps = [Step(source, f"Left out: {why}", n, of) for (source, why, of), n in totals.items()]
    whole = [step for step in steps if step.unit == unit]
    found = sum(len(site.data) for site in sites) + sum(
        n for (*_, of), n in totals.items() if of == unit
    )
    rows = [step for step in steps if step.unit != unit]
    return [*rows, Step("All the data", "Found", found, unit), *whole]


def participants_in(predictions: Predictions, validation: Validation) -> Participants:
    """Describe the rows of a table of predictions, by its columns for subgroups."""
    keys, labels, censored = predictions.units()
    roles = {role: ROLE_NAMES[role] for role in validation.by_role}
    names = [site.name for site in validation.sites]
    site = places_in(names, keys["site"]).astype(np.int64)
    place = np.array([list(roles).index(one.role) for one in validation.sites])[site]
    unit = "patient"
    if not keys["time"].has_nulls():
        unit = "stay" if predictions.years is None else "record"
    elif keys.select("site", "patient").drop_nulls().is_duplicated().any():
        unit = "row"
    found = Characteristics(unit, keys.drop(KEYS), labels, place, roles, site, names, censored)
    return Participants([], found)
