"""A manuscript's Table 1: the characteristics of those studied, by outcome and by role."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from secondsite.disclosure import WITHHELD, Count, Sum, is_small, shown, withhold_further
from secondsite.metrics.validation import Role, Validation
from secondsite.report.page import ReportTable, Row
from secondsite.report.words import count_text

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
    lost: np.ndarray  # (units,) those whose follow-up ended before any outcome was known
    split: bool = (
        False  # whether only the test parts of the sites that are not external were scored
    )


def table_one(found: Characteristics, validation: Validation) -> ReportTable:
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
        note = "Name columns with `by` to have them described here."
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
        own = text.eq_missing(level).to_numpy()
        if numeric or own.sum() >= limit:
            levels[level] = own
        else:
            rare |= own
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
