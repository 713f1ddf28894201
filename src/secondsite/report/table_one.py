"""A manuscript's Table 1: the characteristics of all patients, by outcome and by role."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from secondsite.disclosure import WITHHELD, Count, Sum, is_small, shown, withhold_further
from secondsite.metrics.validation import Role, Validation
from secondsite.report.page import ReportTable, Row
from secondsite.report.words import count_text
from secondsite.sites.records.units import quantiles

MOST_CLASSES = 10  # that each get a column
MOST_ROWS, PANEL = 120, 5
RARE, MISSING = "rarer categories", "missing"

Partition = dict[str, np.ndarray]  # masks of the units, by their column's heading


@dataclass(frozen=True)
class Characteristics:
    """What is known of each stay, image or patient that has an outcome."""

    unit: str
    values: pl.DataFrame  # numbers, or text for categories; it may have no column
    labels: np.ndarray  # (units, K)
    role: np.ndarray  # (units,) the place of each one's role in `roles`
    roles: dict[Role | None, str]  # the heading of each
    site: np.ndarray  # (units,) the place of each one's site in `sites`
    sites: list[str]
    censored: np.ndarray  # (units,) those whose follow-up ended before any outcome was known
    split: bool = False  # whether the development sites were scored on their test parts only

    def all_scored(self, role: Role | None) -> bool:
        """Tell whether the sites of a role were scored whole, and not on their test parts."""
        return role == "external" or not self.split


@dataclass(frozen=True)
class Variable:
    """One characteristic. A number has one category, of the units that have a value."""

    name: str
    categories: list[str]  # the last is MISSING
    category: np.ndarray  # (units,) the place of each one's category
    values: np.ndarray | None = None  # (units,) of a number
    yes_or_no: bool = False

    @classmethod
    def of(cls, column: pl.Series, limit: int) -> Self:
        """Rare categories are merged, since the name of one might identify a patient."""
        missing, numeric = column.is_null().to_numpy(), column.dtype.is_numeric()
        if numeric and not ((column == 0) | (column == 1)).all():
            values = column.cast(pl.Float64).to_numpy()
            return cls(column.name, ["known", MISSING], missing.astype(np.uint8), values)
        text = (column.cast(pl.Int8) if numeric else column).cast(pl.String)
        sizes = dict(text.drop_nulls().alias("level").value_counts().rows())
        names = sorted(name for name, size in sizes.items() if numeric or size >= limit)
        places = dict.fromkeys(sizes, len(names)) | {name: at for at, name in enumerate(names)}
        names += [RARE, MISSING] if len(names) < len(sizes) else [MISSING]
        category = text.replace_strict(places, default=len(names) - 1, return_dtype=pl.UInt32)
        return cls(column.name, names, category.to_numpy(), yes_or_no=numeric)

    @property
    def unlisted(self) -> int | None:
        """A number's count and the noes of a yes or no have no row, so they are withheld first."""
        has_none = self.values is not None or (self.yes_or_no and len(self.categories) > 2)
        return 0 if has_none else None

    def counts(self, masks: Sequence[np.ndarray]) -> np.ndarray:
        """Count the units as (categories, columns)."""
        size = len(self.categories)
        return np.column_stack([np.bincount(self.category[mask], minlength=size) for mask in masks])

    def rows(
        self, masks: Sequence[np.ndarray], published: Sequence[Sequence[Count]], limit: int
    ) -> list[Row]:
        """Describe it, and how often it is missing, by no more than the `published` counts."""
        counts, (*cells, missing) = self.counts(masks), published
        everyone, rows = counts.sum(0).clip(1), list[Row]()
        if self.values is not None:
            each = (self.values[mask & (self.category == 0)] for mask in masks)
            rows.append([self.name, *(_quartiles(values, limit) for values in each)])
        else:
            of = [
                max(all_ - n, 1) if isinstance(n, int) else all_
                for all_, n in zip(everyone, missing, strict=True)
            ]
            for name, line in zip(self.categories[:-1], cells, strict=True):
                pairs = zip(line, of, strict=True)
                texts = (
                    n if isinstance(n, str) else f"{n:,} ({n / size:.1%})" for n, size in pairs
                )
                rows.append([f"{self.name}: {name}", *texts])
            rows = rows[-1:] if self.yes_or_no else rows  # of yes and no, one says it all
        if counts[-1].any():
            pairs = zip(missing, everyone, strict=True)
            texts = (n if isinstance(n, str) else f"{n / size:.1%}" for n, size in pairs)
            rows.append([f"{self.name}: {MISSING}", *texts])
        return rows


def _quartiles(values: np.ndarray, limit: int) -> str:
    if len(values) < limit:
        return "–"
    ends = quantiles(values, 0.5, 0.25, 0.75)
    return "{} ({} to {})".format(*(f"{float(f'{end:.4g}'):g}" for end in ends))


@dataclass(frozen=True)
class Totals:
    """The counts that Table 1 gives of each category of a variable."""

    variable: Variable
    everyone: list[Count] | None  # None if there is no such column
    by_role: dict[Role | None, list[Count]]


@dataclass(frozen=True)
class TableOne:
    """The table, and what it has published, which no other table may undo."""

    table: ReportTable
    roles: dict[Role | None, np.ndarray]  # the masks of the roles that it includes
    totals: list[Totals]


def table_one(found: Characteristics, validation: Validation) -> TableOne:
    """Tabulate medians or counts for all units, for those with each outcome, and for each role.

    The table has no column whose size is hidden here or elsewhere in the report. It leaves out the
    units of a role whose size is, since they would be the difference of two columns.
    """
    limit, kept = validation.limit, np.zeros(len(found.labels), bool)
    roles: dict[Role | None, np.ndarray] = {}
    for at, role in enumerate(found.roles):
        mask = found.role == at
        hidden = found.all_scored(role) and validation.by_role[role].counts.hides("patients")
        if not (hidden or is_small(int(mask.sum()), limit)):
            roles[role], kept = mask, kept | mask
    scored = {role: mask for role, mask in roles.items() if found.all_scored(role)}
    complete = len(roles) == len(found.roles)
    by_outcome = _by_outcome(found, validation) if complete else {}
    by_role = {found.roles[role]: mask for role, mask in roles.items() if len(found.roles) > 1}
    partitions = [{"All": kept}, by_outcome, by_role]
    masks = [mask for partition in partitions for mask in partition.values()]
    sizes = [len(partition) for partition in partitions]
    units = [count_text(int(mask.sum())) for mask in masks] if roles else [WITHHELD]
    rows: list[Row] = [[f"{found.unit.capitalize()}s", *units]]
    totals = []
    for column in found.values:
        if column.filter(kept).count():
            variable = Variable.of(column.set(pl.Series(~kept), None), limit)
            allowed = _in_subgroups(column.name, validation, scored, masks, sizes)
            cells = _publishable(variable, masks, sizes, allowed, limit)
            rows += variable.rows(masks, cells, limit)
            columns = [list(counts) for counts in zip(*cells, strict=True)]
            each = columns[-len(roles) :] if by_role else columns[:1]
            totals.append(Totals(variable, columns[0], dict(zip(roles, each, strict=True))))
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
    table = ReportTable("table_1", caption, header, rows, note, PANEL, MOST_ROWS)
    return TableOne(table, roles, totals)


def _by_outcome(found: Characteristics, validation: Validation) -> Partition:
    """Return the columns by outcome, unless their sizes would give a hidden count away."""
    labels, censored = found.labels, found.censored
    outcome, limit = validation.outcome, validation.limit
    totals = [total.counts for total in validation.by_role.values()]
    event, what = (labels == 1).any(1), "the event" if outcome.task == "binary" else "any label"
    columns = {f"Without {what}": ~event, f"With {what}": event}
    if outcome.task == "classes":
        named = zip(outcome.names, (labels == 1).T, strict=True)
        columns = {f"Class {name}": mask for name, mask in named}
    elif censored.any():
        three = {
            f"Without {what}": ~event & ~censored,
            f"With {what}": event,
            "Censored": censored,
        }
        hidden = any(counts.hides("time_followed") for counts in totals)
        columns = {f"Without {what}, or censored": ~event, f"With {what}": event}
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


def _publishable(
    variable: Variable,
    masks: Sequence[np.ndarray],
    sizes: Sequence[int],
    allowed: Sequence[set[str] | None],
    limit: int,
) -> list[list[Count]]:
    """Return (categories, columns) counts as they may be published.

    Each column adds up to its size. Each row adds up to its first column within a partition, whose
    numbers of columns are `sizes`.
    """
    counts, names = variable.counts(masks), variable.categories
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
        spare = None if variable.unlisted is None else (variable.unlisted, at)
        sums.append(Sum((-1, at), [(row, at) for row in rows], spare))
    for partition in np.split(np.array(columns), np.cumsum(sizes)[:-1])[1:]:
        if len(partition):
            sums += [Sum((row, 0), [(row, int(at)) for at in partition]) for row in rows]
    withhold_further(cells, exact, sums, limit)
    return [[cells[row, at] for at in columns] for row in rows]
