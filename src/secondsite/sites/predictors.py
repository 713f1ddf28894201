"""Read scikit-learn's X and y as a cohort. Every column is a predictor, and every row a patient.

Nothing is guessed from a column's name, and no row is dropped or moved.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import numpy as np
import polars as pl

from secondsite.disclosure import MIN_PATIENTS
from secondsite.errors import InputError, listed, with_article
from secondsite.sites.records.cohorts import COHORT_TARGET, CohortTable
from secondsite.sites.records.grid import require_size
from secondsite.sites.records.levels import Level, told_apart, variable_of
from secondsite.sites.site import MAX_SITES, Site
from secondsite.tables.names import normalised
from secondsite.tables.numbers import MISSING, parse_numbers

Column = np.ndarray | pl.Series  # numbers with NaN, or text with nulls


class NotAValue(InputError, TypeError):
    """A cell of X is neither a number nor text."""


def columns_of(X: Any, categorical: Collection[str] = ()) -> dict[str, Column]:
    """Return the columns of a frame, an array or a list of rows, by their variables' names.

    Those that are `categorical`, in lower case, are text even if they hold numbers.
    """
    if isinstance(X, pl.DataFrame) or (hasattr(X, "iloc") and X.ndim == 2):
        each = X.get_columns() if isinstance(X, pl.DataFrame) else [c for _, c in X.items()]
        names, shape = list(X.columns), X.shape
    else:
        X = X.toarray() if hasattr(X, "toarray") else X
        X = np.where(X.mask, np.nan, X.data) if isinstance(X, np.ma.MaskedArray) else X
        array = np.asarray(X, None if hasattr(X, "__array__") else object)
        if array.ndim != 2:
            raise InputError(
                f"`X` must have a row for each patient and a column for each predictor, but its "
                f"shape is {array.shape}. Reshape your data. For sites, use `fit(sites)` with no "
                "`y`, and `predict_risks`."
            )
        each, names, shape = list(array.T), [], array.shape
    if 0 in shape:
        lacking = "feature(s)" if shape[0] else "sample(s)"
        raise InputError(f"`X` has 0 {lacking} (shape={shape}) while a minimum of 1 is required.")
    if not names or not all(isinstance(name, str) for name in names):
        names = [f"x{at}" for at in range(len(each))]
    columns: dict[str, Column] = {}
    taken = set()
    for name, cells in zip(names, each, strict=True):
        variable = normalised(name).strip() or "_"
        while variable.casefold() in taken:  # a model knows a variable in any letter case
            variable += "_"
        taken.add(variable.casefold())
        column = columns[variable] = _column(name, cells)
        if variable.casefold() in categorical:
            columns[variable] = _as_text(column)
    return columns


def _column(name: str, cells: Any) -> Column:
    """Return a categorical column as text, and any other as numbers unless it has words."""
    declared = str(cells.dtype).lower().startswith(("categor", "enum"))
    if isinstance(cells, pl.Series):
        cells = cells.cast(pl.Float64) if cells.dtype.is_numeric() else cells
    elif hasattr(cells, "iloc") and not isinstance(cells.dtype, np.dtype):
        cells = cells.astype(object).where(cells.notna(), None)
    array = np.asarray(cells)
    if array.dtype.kind in "biuf":
        return array.astype(np.float64)
    if array.dtype.kind == "c":
        raise InputError(
            f"Complex data not supported: the column {name!r} of `X` has such numbers."
        )
    if array.dtype.kind in "mM":
        raise InputError(f"The column {name!r} of `X` has dates or durations. Make them numbers.")
    values = [None if _is_missing(value) else value for value in array.tolist()]
    if declared:
        return _text(values)
    if odd := [
        value
        for value in values
        if not isinstance(value, str | None) and not hasattr(value, "__float__")
    ]:
        raise NotAValue(
            f"The column {name!r} of `X` holds {with_article(type(odd[0]))}, but each cell of that "
            "argument must be a string or a number."
        )
    try:
        return np.array([np.nan if value is None else float(value) for value in values])
    except ValueError:
        if any(isinstance(value, Real) for value in values):
            raise InputError(
                f"The column {name!r} of `X` mixes numbers and words. Make it all numbers, with "
                "NaN for a missing one, or all text."
            ) from None
        return _text(values)


def _is_missing(value: object) -> bool:
    if isinstance(value, str):
        return value.strip().lower() in MISSING
    is_nan = isinstance(value, Real) and value != value
    return value is None or is_nan or type(value).__name__ in ("NAType", "NaTType")


def _text(values: list[Any]) -> pl.Series:
    """Spell categories as the readers of tables do, so that a stored model knows them there."""
    spelled = {v: normalised(str(v)).strip().casefold() for v in set(values) - {None}}
    text = pl.Series([spelled.get(value) for value in values], dtype=pl.String)
    return text.str.replace(r"^(-?\d+)\.0$", "$1")


def _as_text(column: Column) -> pl.Series:
    if isinstance(column, pl.Series):
        return column
    return _text(pl.Series(column).fill_nan(None).to_list())


def variables_in(columns: Mapping[str, Column]) -> list[str]:
    """Return a variable for each column of numbers, and one for each category that is not rare."""
    variables = []
    for name, column in columns.items():
        if isinstance(column, np.ndarray):
            variables.append(name)
            continue
        levels, counts = column.drop_nulls().value_counts().get_columns()
        common = levels.filter(counts >= MIN_PATIENTS).sort()
        variables += [Level(name, level) for level in common]
    return list(told_apart(variables))


def cohort_of(
    columns: Mapping[str, Column], variables: Collection[str], labels: np.ndarray | None = None
) -> CohortTable:
    """Return the rows as patients with these variables. A category that is not among them is 0 in
    each of those that are."""
    named, count = {k.casefold(): v for k, v in columns.items()}, len(next(iter(columns.values())))
    stems = dict.fromkeys(variable_of(variable) for variable in variables)
    if lacking := [stem for stem in stems if stem.casefold() not in named]:
        raise InputError(f"`X` lacks the column(s) {listed(lacking)}, which the model reads.")
    require_size("`X`", count, len(variables))
    values = np.empty((count, len(variables)), np.float32)
    for at, variable in enumerate(variables):
        stem = variable_of(variable)
        column = named[stem.casefold()]
        if isinstance(variable, Level):
            column = named[stem.casefold()] = _as_text(column)
            values[:, at] = (column == variable.level).cast(pl.Float32).to_numpy()
            continue
        numbers = column if isinstance(column, np.ndarray) else _as_numbers(stem, column)
        if (np.abs(numbers) > np.finfo(np.float32).max).any():
            raise InputError(f"The column {stem!r} of `X` has infinity, or a number too large.")
        values[:, at] = numbers
    ids = pl.Series(np.arange(1, count + 1)).cast(pl.String)
    labels = np.full(count, np.nan) if labels is None else labels
    rows = np.arange(count + 1), np.zeros(count), labels.astype(np.float32), values
    return CohortTable(ids, ids, *rows, tuple(variables), target=COHORT_TARGET)


def _as_numbers(name: str, text: pl.Series) -> np.ndarray:
    """Read text as a site's table is read, in which yes and no are 1 and 0."""
    parsed = parse_numbers(text, Counter, measured=True)
    if len(parsed.wrong) or len(parsed.unsure):
        raise InputError(
            f"The column {name!r} of `X` has words, but the model learned it as numbers."
        )
    return parsed.values


def sites_of(cohort: CohortTable, site: Any) -> list[Site[CohortTable]]:
    """Cut the cohort into sites, given the name of each row's. With none, it is a single site."""
    if site is None:
        return [Site("X", "X", cohort)]
    if (given := np.asarray(site, object)).shape != (len(cohort),):
        raise InputError(
            f"`site` must name the site of each of the {len(cohort):,} rows of `X`, but its shape "
            f"is {given.shape}."
        )
    unnamed = (not n.strip() if isinstance(n, str) else _is_missing(n) for n in given)
    if missing := sum(unnamed):
        raise InputError(f"`site` is missing in {missing:,} row(s). Name the site of each.")
    names, place = np.unique(given.astype(str), return_inverse=True)
    if len(names) > MAX_SITES:
        raise InputError(f"`site` has {len(names):,} values; the limit is {MAX_SITES:,} sites.")
    return [Site(name, name, cohort.select(place == at)) for at, name in enumerate(names.tolist())]
