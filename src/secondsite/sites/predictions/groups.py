"""Define subgroups from a column, by its categories or by bands of its numbers."""

from itertools import pairwise

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.metrics.sample import Grouping
from secondsite.tables.names import in_one_case

MAX_GROUPS = 50
MOST_UNBANDED = 10  # numbers with more distinct values than this are cut into bands
MISSING_GROUP = "missing"


def require_few_groups(column: pl.Series) -> None:
    """Refuse a column of too many categories."""
    if (
        column.dtype == pl.String
        and (count := in_one_case(column).drop_nulls().n_unique()) > MAX_GROUPS
    ):
        raise InputError(
            f"`by={column.name}` has {count:,} different values; the limit is {MAX_GROUPS}. "
            "Use a column of numbers, or of a few categories."
        )


def grouping(column: pl.Series, patient: np.ndarray) -> Grouping:
    """Sort the rows into subgroups by a column's values.

    Numbers with many distinct values are cut into bands, at round values near their quartiles over
    patients.
    """
    if column.dtype.is_numeric() and column.drop_nulls().n_unique() > MOST_UNBANDED:
        values = column.cast(pl.Float64).to_numpy()
        by_patient = pl.DataFrame({"patient": patient, "value": column}).drop_nulls().unique()
        cuts = _round_cuts(by_patient["value"].cast(pl.Float64).to_numpy())
        ends = [f"{cut:.10g}" for cut in cuts]
        middle = [f"{low} to under {high}" for low, high in pairwise(ends)]
        names = (f"under {ends[0]}", *middle, f"{ends[-1]} and over", MISSING_GROUP)
        return Grouping(
            names, np.where(np.isnan(values), len(names) - 1, np.digitize(values, cuts))
        )
    require_few_groups(column)
    column = in_one_case(column) if column.dtype == pl.String else column
    levels = column.drop_nulls().unique().sort()
    codes = column.rank("dense").cast(pl.Int64).fill_null(len(levels) + 1).to_numpy() - 1
    texts = (f"{level:.7g}" if isinstance(level, float) else str(level) for level in levels)
    return Grouping((*texts, MISSING_GROUP), codes)


def _round_cuts(values: np.ndarray) -> np.ndarray:
    """Return the quartiles, rounded to a unit of at most a third of the interquartile range."""
    quartiles = np.quantile(values, [0.25, 0.5, 0.75])
    if quartiles[0] == quartiles[2]:  # mostly one value
        quartiles = np.quantile(np.unique(values), [0.25, 0.5, 0.75])
    rough = (quartiles[2] - quartiles[0]) / 3
    power = 10.0 ** np.floor(np.log10(rough))
    unit = power * max(step for step in (1, 2, 5) if step * power <= rough * (1 + 1e-9))
    return np.unique(
        [float(f"{round(quartile / unit) * unit:.10g}") + 0.0 for quartile in quartiles]
    )
