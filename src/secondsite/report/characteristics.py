"""A manuscript's Table 1: the characteristics of those studied, by outcome and by role."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from secondsite.evidence.outcome import Outcome
from secondsite.evidence.subgroups import SMALL, SMALLEST_COUNT, WITHHELD, one_more_to_withhold
from secondsite.report.page import ReportTable, Row

MOST_CLASSES = 10  # that each get a column
MOST_ROWS, PANEL = 120, 5
RARE = "rarer categories"

Partition = dict[str, np.ndarray]  # masks of the units, by their column's heading


@dataclass(frozen=True)
class Characteristics:
    """What is known of each stay, image or patient that has an outcome."""

    unit: str
    values: pl.DataFrame  # numbers, or text for categories; it may have no column
    labels: np.ndarray  # (units, K)
    roles: Partition
    lost: np.ndarray  # (units,) those whose follow-up ended before any outcome was known


def table_one(found: Characteristics, outcome: Outcome) -> ReportTable:
    """Tabulate medians or counts for all units, for those with each outcome, and for each role."""
    partitions = [{"All": np.ones(len(found.labels), bool)}, _by_outcome(found, outcome)]
    partitions += [found.roles] if len(found.roles) > 1 else []
    masks = [mask for partition in partitions for mask in partition.values()]
    sizes = [len(partition) for partition in partitions]
    totals = np.array([[mask.sum() for mask in masks]])
    rows: list[Row] = [[f"{found.unit.capitalize()}s", *_publishable(totals, sizes)[0]]]
    small = [not cell[0].isdigit() for cell in map(str, rows[0][1:])]
    for column in found.values:
        if column.count():
            rows += [_blanked(row, small) for row in _rows(column, masks, sizes)]
    note = "A number is given as its median (quartiles), and a category as its count "
    note += "(percentage of those with a value)."
    if not found.values.width:
        note = "Name columns with --by to have them described here."
    elif (unit := found.unit) in ("stay", "record"):
        note += f" Each is the first value of the {unit}, and is missing if the {unit} has none."
    header = ["Characteristic", *(name for partition in partitions for name in partition)]
    caption = f"Table 1. Characteristics of the {found.unit}s that have an outcome"
    return ReportTable("table_1", caption, header, rows, note, PANEL, MOST_ROWS)


def _by_outcome(found: Characteristics, outcome: Outcome) -> Partition:
    labels, lost = found.labels, found.lost
    if outcome.task == "classes":
        named = dict(zip(outcome.names, (labels == 1).T, strict=True))
        return {f"Class {n}": own for n, own in named.items()} if len(named) <= MOST_CLASSES else {}
    event, what = (labels == 1).any(1), "the event" if outcome.task == "binary" else "any label"
    if not lost.any():
        return {f"Without {what}": ~event, f"With {what}": event}
    return {f"Without {what}": ~event & ~lost, f"With {what}": event, "Lost to follow-up": lost}


def _blanked(row: Row, small: Sequence[bool]) -> Row:
    """Describe nothing in a column whose own size is hidden."""
    return [row[0], *("–" if hidden else cell for cell, hidden in zip(row[1:], small, strict=True))]


def _rows(column: pl.Series, masks: Sequence[np.ndarray], sizes: Sequence[int]) -> list[Row]:
    """Describe one characteristic, and how often it is missing."""
    known, rows = column.is_not_null().to_numpy(), list[Row]()
    if column.dtype.is_numeric() and not ((column == 0) | (column == 1)).all():
        values = column.cast(pl.Float64).to_numpy()
        rows.append([column.name, *(_quartiles(values[mask & known]) for mask in masks)])
    else:
        levels = _levels(column)
        counts = np.array([[(own & mask).sum() for mask in masks] for own in levels.values()])
        shares = counts / counts.sum(0).clip(1)
        for level, texts, own in zip(levels, _publishable(counts, sizes), shares, strict=True):
            pairs = zip(texts, own, strict=True)
            cells = (
                f"{text} ({share:.1%})" if text[0].isdigit() else text for text, share in pairs
            )
            rows.append([f"{column.name}: {level}", *cells])
        rows = rows[-1:] if column.dtype.is_numeric() else rows  # of yes and no, one says it all
    if not known.all():
        missing = ((~known[mask]).sum() / max(mask.sum(), 1) for mask in masks)
        rows.append([f"{column.name}: missing", *(f"{share:.1%}" for share in missing)])
    return rows


def _quartiles(values: np.ndarray) -> str:
    if len(values) < SMALLEST_COUNT:
        return "–"
    ends = np.quantile(values, [0.5, 0.25, 0.75])
    return "{} ({} to {})".format(*(f"{float(f'{end:.4g}'):g}" for end in ends))


def _levels(column: pl.Series) -> Partition:
    """Return the units in each category. The name of a rare one might identify a patient."""
    numeric = column.dtype.is_numeric()
    text = (column.cast(pl.Int8) if numeric else column).cast(pl.String)
    levels, rare = {}, np.zeros(len(text), bool)
    for level in text.drop_nulls().unique().sort():
        own = text.eq_missing(level).to_numpy()
        if numeric or own.sum() >= SMALLEST_COUNT:
            levels[level] = own
        else:
            rare |= own
    return levels | ({RARE: rare} if rare.any() else {})


def _publishable(counts: np.ndarray, sizes: Sequence[int]) -> list[list[str]]:
    """Return (categories, columns) counts as text, with the small ones hidden.

    Each column adds up to a known total, and so does each row within a partition, whose numbers of
    columns are `sizes`. Further counts are withheld until no sum has just one hidden term.
    """
    cells = counts.astype(object)
    cells[(counts > 0) & (counts < SMALLEST_COUNT)] = SMALL
    lines = [*cells.T, *(line for row in cells for line in np.split(row, np.cumsum(sizes)[:-1]))]
    while found := [
        (own, at) for own in lines if (at := one_more_to_withhold(list(own))) is not None
    ]:
        line, at = found[0]
        line[at] = WITHHELD
    return [[cell if isinstance(cell, str) else f"{cell:,}" for cell in row] for row in cells]
