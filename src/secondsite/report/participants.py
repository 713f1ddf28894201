"""Who was studied: the flow of participants, a manuscript's Table 1, and the sample size."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import polars as pl

from secondsite.disclosure import WITHHELD, Count, Sum, is_small, shown, withhold_further
from secondsite.metrics.validation import Role, Validation
from secondsite.notices import kept_exclusions
from secondsite.report.page import ReportTable, Row, Section
from secondsite.report.tables import count_table
from secondsite.report.words import count_text, counted, suppression
from secondsite.sites.predictions.table import KEYS, Predictions
from secondsite.sites.records.stays import EARLY_EVENT
from secondsite.sites.selection import NOT_NAMED, PART_MARK
from secondsite.sites.site import Site

ROLE_NAMES = {
    "internal test": "Internal tests",
    "external": "External sites",
    "left out": "Sites left out in turn",
    "recalibrated here": "Recalibrated sites",
    None: "All sites",
}

DEVELOPMENT, EXTERNAL = "Development sites", ROLE_NAMES["external"]
_PARTS = "In the training part", "In the tune part", "In the test part"

MOST_CLASSES = 10  # that each get a column
MOST_ROWS, PANEL = 120, 5
RARE, MISSING = "rarer categories", "missing"

Partition = dict[str, np.ndarray]  # masks of the units, by their column's heading


@dataclass(frozen=True)
class Step:
    """One line of the flow of participants."""

    data: str
    what: str
    count: Count
    unit: str


@dataclass(frozen=True)
class Characteristics:
    """What is known of each stay, image or patient that has an outcome."""

    unit: str
    values: pl.DataFrame  # numbers, or text for categories; it may have no column
    labels: np.ndarray  # (units, K)
    role: np.ndarray  # (units,) the place of each one's role in `roles`
    roles: dict[Role | None, str]  # the heading of each
    lost: np.ndarray  # (units,) those whose follow-up ended before any outcome was known
    split: bool = False  # whether the development sites were scored on their test parts only


@dataclass(frozen=True)
class Participants:
    """What a command knows of its data, beyond the rows that it scores."""

    flow: Sequence[Step] = field(default_factory=list)  # from the files up to the scored parts
    characteristics: Characteristics | None = None
    parts_hidden: bool = False  # whether the size of the test part is, and so of the other two
    counts_unlabelled: bool = False  # whether `flow` has already left out those with no outcome


def whole_flow(validation: Validation, participants: Participants) -> list[Step]:
    """Return the flow with its last steps, from the patients of each role to those scored."""
    steps = list(participants.flow)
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
    rows: list[Row] = [
        [step.what, step.data, counted(step.count, step.unit)]
        for step in whole_flow(validation, participants)
    ]
    note = "Each exclusion is counted once, under the first reason that applies."
    tables = [ReportTable("flow", "Flow of participants", ["Step", "Data", "Number"], rows, note)]
    text = suppression(validation.limit)
    if participants.characteristics:
        tables.append(_table_one(participants.characteristics, validation))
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


def _table_one(found: Characteristics, validation: Validation) -> ReportTable:
    """Tabulate medians or counts for all units, for those with each outcome, and for each role.

    The table has no column whose size is hidden here or elsewhere in the report. It leaves out the
    units of a role whose size is, since they would be the difference of two columns.
    """
    limit, roles, kept = validation.limit, {}, np.zeros(len(found.labels), bool)
    scored: dict[Role | None, np.ndarray] = {}  # the masks of the roles whose units were all scored
    for at, (role, heading) in enumerate(found.roles.items()):
        mask, whole = found.role == at, role == "external" or not found.split
        hidden = whole and validation.by_role[role].counts.hides("patients")
        if not (hidden or is_small(int(mask.sum()), limit)):
            roles[heading], kept = mask, kept | mask
            scored |= {role: mask} if whole else {}
    complete = len(roles) == len(found.roles)
    by_outcome = _by_outcome(found, validation) if complete else {}
    partitions = [{"All": kept}, by_outcome, roles if len(found.roles) > 1 else {}]
    masks = [mask for partition in partitions for mask in partition.values()]
    sizes = [len(partition) for partition in partitions]
    totals = [count_text(int(mask.sum())) for mask in masks] if roles else [WITHHELD]
    rows: list[Row] = [[f"{found.unit.capitalize()}s", *totals]]
    for column in found.values:
        if column.filter(kept).count():
            allowed = _in_subgroups(column.name, validation, scored, masks, sizes)
            rows += _rows(column.set(pl.Series(~kept), None), masks, sizes, allowed, limit)
    note = "A number is given as its median (quartiles), and a category as its count "
    note += "(percentage of those with a value, or of all if the number missing is hidden)."
    if not found.values.width:
        note = "Name columns with --by (by= in Python) to have them described here."
    elif (unit := found.unit) in ("stay", "record"):
        note += f" Each is the first value of the {unit}, and is missing if the {unit} has none."
    if not complete:
        note += " Sites whose number of patients is hidden are left out."
    elif not by_outcome and len(validation.outcome.names) <= MOST_CLASSES:
        note += " There are no columns by outcome, since they could reveal a small count."
    header = ["Characteristic", *(name for partition in partitions for name in partition)]
    caption = f"Table 1. Characteristics of the {found.unit}s that have an outcome"
    return ReportTable("table_1", caption, header, rows, note, PANEL, MOST_ROWS)


def _by_outcome(found: Characteristics, validation: Validation) -> Partition:
    """Return the columns by outcome, unless their sizes would give a hidden count away."""
    labels, lost, outcome, limit = found.labels, found.lost, validation.outcome, validation.limit
    totals = [total.counts for total in validation.by_role.values()]
    event, what = (labels == 1).any(1), "the event" if outcome.task == "binary" else "any label"
    columns = {f"Without {what}": ~event, f"With {what}": event}
    if outcome.task == "classes":
        named = zip(outcome.names, (labels == 1).T, strict=True)
        columns = {f"Class {name}": mask for name, mask in named}
    elif lost.any():
        three = {
            f"Without {what}": ~event & ~lost,
            f"With {what}": event,
            "Lost to follow-up": lost,
        }
        hidden = any(counts.hides("time_followed") for counts in totals)
        columns = {f"Without {what}, or lost": ~event, f"With {what}": event}
        if not hidden and not any(is_small(int(mask.sum()), limit) for mask in three.values()):
            columns = three
    sizes = [int(mask.sum()) for mask in columns.values()]
    for k in range(len(outcome.names)) if found.split else ():  # those who were not scored
        events = int((labels[:, k] == 1).sum()) - sum(c.patients_with_event[k] for c in totals)
        sizes += [events, len(labels) - sum(counts.patients for counts in totals) - events]
    hidden = any(c.hides_events for c in totals) or any(is_small(n, limit) for n in sizes)
    return {} if hidden or len(columns) > MOST_CLASSES else columns


def _in_subgroups(
    name: str,
    validation: Validation,
    scored: Mapping[Role | None, np.ndarray],
    masks: Sequence[np.ndarray],
    sizes: Sequence[int],
) -> list[set[str] | None]:
    """Return the categories that each column may show, or None if it may show any.

    A characteristic may form subgroups too, and a count that is hidden there must stay so.
    """
    allowed: list[set[str] | None] = [None] * len(masks)
    for role, mask in scored.items():
        subgroups = {k.casefold(): v for k, v in validation.by_role[role].subgroups.items()}
        groups = subgroups.get(name.casefold(), [])
        for at, column in enumerate(masks):
            by_outcome = 0 < at <= sizes[1]
            counts = [g.with_event if by_outcome else g.patients for g in groups]
            within = not (column & ~np.any(list(scored.values()), 0)).any()
            if within and (column & mask).any() and any(isinstance(n, str) for n in counts):
                pairs = zip(groups, counts, strict=True)
                visible = {g.name.casefold() for g, count in pairs if isinstance(count, int)}
                earlier = allowed[at]
                allowed[at] = visible if earlier is None else visible & earlier
    return allowed


def _rows(
    column: pl.Series,
    masks: Sequence[np.ndarray],
    sizes: Sequence[int],
    allowed: Sequence[set[str] | None],
    limit: int,
) -> list[Row]:
    """Describe one characteristic, and how often it is missing."""
    known, numeric = column.is_not_null().to_numpy(), column.dtype.is_numeric()
    continuous = numeric and not ((column == 0) | (column == 1)).all()
    levels = {"known": known} if continuous else _levels(column, limit)
    names = [*levels, MISSING]
    counts = np.array(
        [[(one & mask).sum() for mask in masks] for one in (*levels.values(), ~known)]
    )
    # A number's count, and the noes of a yes or no, have no row, so they are withheld first.
    unlisted = 0 if continuous or (numeric and len(levels) > 1) else None
    *cells, missing = _publishable(counts, names, sizes, allowed, unlisted, limit)
    everyone, rows = counts.sum(0).clip(1), list[Row]()
    if continuous:
        values = column.cast(pl.Float64).to_numpy()
        rows.append([column.name, *(_quartiles(values[mask & known], limit) for mask in masks)])
    else:
        of = [
            max(all_ - n, 1) if isinstance(n, int) else all_
            for all_, n in zip(everyone, missing, strict=True)
        ]
        for name, line in zip(levels, cells, strict=True):
            pairs = zip(line, of, strict=True)
            texts = (n if isinstance(n, str) else f"{n:,} ({n / total:.1%})" for n, total in pairs)
            rows.append([f"{column.name}: {name}", *texts])
        rows = rows[-1:] if numeric else rows  # of yes and no, one says it all
    if counts[-1].any():
        pairs = zip(missing, everyone, strict=True)
        texts = (n if isinstance(n, str) else f"{n / total:.1%}" for n, total in pairs)
        rows.append([f"{column.name}: {MISSING}", *texts])
    return rows


def _quartiles(values: np.ndarray, limit: int) -> str:
    if len(values) < limit:
        return "–"
    ends = np.quantile(values, [0.5, 0.25, 0.75])
    return "{} ({} to {})".format(*(f"{float(f'{end:.4g}'):g}" for end in ends))


def _levels(column: pl.Series, limit: int) -> Partition:
    """Return the units in each category. The name of a rare one might identify a patient."""
    numeric = column.dtype.is_numeric()
    text = (column.cast(pl.Int8) if numeric else column).cast(pl.String)
    levels, rare = {}, np.zeros(len(text), bool)
    for level in text.drop_nulls().unique().sort():
        mask = text.eq_missing(level).to_numpy()
        if numeric or mask.sum() >= limit:
            levels[level] = mask
        else:
            rare |= mask
    return levels | ({RARE: rare} if rare.any() else {})


def _publishable(
    counts: np.ndarray,
    names: Sequence[str],
    sizes: Sequence[int],
    allowed: Sequence[set[str] | None],
    unlisted: int | None,
    limit: int,
) -> list[list[Count]]:
    """Return (categories, columns) counts as they may be published.

    Each column adds up to its size. Each row adds up to its first column within a partition, whose
    numbers of columns are `sizes`.
    """
    rows, columns = (range(size) for size in counts.shape)
    exact = {(row, at): int(counts[row, at]) for row in rows for at in columns}
    cells = {}
    for (row, at), count in exact.items():
        cells[row, at] = shown(count, limit, int(counts[:, at].sum()))
        names_shown = allowed[at]
        if count >= limit and names_shown is not None and names[row].casefold() not in names_shown:
            cells[row, at] = WITHHELD
    sums = []
    for at in columns:
        cells[-1, at] = exact[-1, at] = int(counts[:, at].sum())
        spare = None if unlisted is None else (unlisted, at)
        sums.append(Sum((-1, at), [(row, at) for row in rows], spare))
    for partition in np.split(np.array(columns), np.cumsum(sizes)[:-1])[1:]:
        if len(partition):
            sums += [Sum((row, 0), [(row, int(at)) for at in partition]) for row in rows]
    withhold_further(cells, exact, sums, limit)
    return [[cells[row, at] for at in columns] for row in rows]
