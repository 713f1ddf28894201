"""Leave out the rows of a table that are no patient: a second header, a note, totals and means.

They are known by their values, so they may be called anything, in any language, or nothing.
"""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from secondsite.errors import listed
from secondsite.notices import exclude, notice
from secondsite.tables.headings import MOST_COLUMNS, is_comment, likeness, shape
from secondsite.tables.numbers import NO_NUMBER, parse_numbers
from secondsite.tables.table import Table

FEWEST_ROWS = 5  # in a smaller table, a row may be the sum of the others by chance
MOST_AT_END = 8  # rows of words or of summaries at either end of a table
_SAMPLE = 1000  # the rows at each end that decide whether a longer table is searched
_MARKS_TRIED = 3
_MOST_MISSES = 3  # rows that have a mark and sum up nothing, before the search skips to the end
_STATISTIC = re.compile(
    r"(grand |overall )?(totals?|totale|totaal|sum|summe|somme|suma|gesamt|mean|average|avg|moyenne"
    r"|mittel(wert)?|media|median[ae]?|min(imum)?|max(imum)?|sd|std|stdev|count|q[13]"
    r"|итого|всего|среднее|合计|合計|总计|平均值?)[.:]?( \(.*\))?",
    re.I,
)


def without_second_header(table: Table) -> Table:
    """Leave out any comments, and rows of units or labels, just under the header."""
    table = _without(table, _comments(table), "a comment")
    return _without(table, _rows_of_words(table, 1), "a second header")


def patients_only(table: Table, known: Sequence[int] = ()) -> Table:
    """Leave out a second header, notes under the table, and rows that sum up the others.

    `known` are the lines of such rows that their formulas have shown.
    """
    table = without_second_header(table)
    table = _without(table, np.flatnonzero(np.isin(table.lines, known)), "a total or a mean")
    table = _without(table, _rows_of_words(table, -1), "a note or an empty total")
    rows = _summaries(table)
    rest = np.delete(np.arange(len(table)), rows) if len(rows) else None
    for direction in (-1, 1):
        named = _named_statistics(table if rest is None else table.take(rest), direction)
        rows = np.union1d(rows, named if rest is None else rest[named])
    return _without(table, rows, "a total or a mean")


def _without(table: Table, rows: np.ndarray, what: str) -> Table:
    if not 0 < len(rows) < len(table):
        return table
    notice(
        f"{table.name}: {len(rows):,} row(s) are {what} and no patient, and are left out "
        f"({table.unit} {listed(table.lines[rows])})."
    )
    exclude(table.name, what, len(rows), "row")
    return table.take(np.isin(np.arange(len(table)), rows, invert=True))


def _comments(table: Table) -> np.ndarray:
    """Return the first rows, if they alone start as comments do and none could be a patient."""
    cells = table.cells[:100, :MOST_COLUMNS]
    if not (len(cells) and isinstance(cells[0, 0], str) and is_comment([cells[0, 0]])):
        return np.empty(0, int)
    rows = [["" if cell is None else str(cell) for cell in row] for row in cells.rows()]
    others = [row for row in rows if not is_comment(row)]
    count = len(rows) - len(others)
    if len(others) < FEWEST_ROWS or rows[count:] != others:
        return np.empty(0, int)
    columns = [{cell for cell in column if shape(cell)} for column in zip(*others, strict=True)]

    def is_foreign(row: list[str]) -> bool:
        pairs = [
            (c, column) for c, column in zip(row[1:], columns[1:], strict=True) if c and column
        ]
        if any(shape(cell) != "9" for cell, _ in pairs):
            return _only_words(row[1:]) and not likeness(["", *row[1:]], others)[0]
        if any(not re.search(r"\d", "".join(column)) for _, column in pairs):
            return True  # a number where all others have a word
        same = len(pairs) > 1 and {cell for cell, _ in pairs} == {row[0].lstrip("#/%!* ")}
        return same and any(len(column) > 10 and cell not in column for cell, column in pairs)

    return np.arange(next((n for n in range(count) if not is_foreign(rows[n])), count))


def _rows_of_words(table: Table, direction: int) -> np.ndarray:
    """Return the rows at the top, or with -1 at the bottom, that hold no value like the others'."""
    cells = table.cells[:, :MOST_COLUMNS]
    cells = cells.head(100) if direction > 0 else cells.tail(100).reverse()
    if len(cells) <= FEWEST_ROWS or cells.width < 2 or not _only_words(cells.row(0)):
        return np.empty(0, int)
    rows = [["" if cell is None else str(cell) for cell in row] for row in cells.rows()]
    found = next((n for n, row in enumerate(cells.rows()) if not _only_words(row)), len(rows))
    others = rows[min(found, MOST_AT_END, len(rows) - FEWEST_ROWS) :]

    def is_foreign(row: list[str]) -> bool:
        usual, unusual = likeness(row, others)
        return bool(unusual and not usual) or not "".join(row).strip("-–—")

    if not any(
        all("9" in shape(row[at]) for row in others[-FEWEST_ROWS:]) for at in range(cells.width)
    ):
        return np.empty(0, int)  # a row of words is nothing unusual here

    candidates = rows[: len(rows) - len(others)]
    count = next((n for n, row in enumerate(candidates) if not is_foreign(row)), len(candidates))
    return np.arange(len(table))[::direction][:count][::direction]


def _only_words(row: Sequence[object]) -> bool:
    return all(cell is None or (isinstance(cell, str) and shape(cell) != "9") for cell in row)


@dataclass(frozen=True)
class _Cells:
    """What the search needs of a table's cells. Each array is (rows, columns)."""

    numbers: np.ndarray  # NaN for anything else
    codes: np.ndarray  # equal for equal text that is usual in its column, and otherwise 0
    words: np.ndarray  # text that is unlike the rest of its column
    gaps: np.ndarray  # a blank in a column that is mostly filled, or a fraction among 0 and 1
    large: np.ndarray

    @property
    def marks(self) -> np.ndarray:
        """(rows, marks) The ways in which a row may stand out."""
        return np.hstack([self.words, self.gaps, self.large])

    def reversed(self) -> "_Cells":
        return _Cells(*(array[::-1] for array in vars(self).values()))


def _summaries(table: Table) -> np.ndarray:
    """Return the rows that sum up others. The first or the last row must be one of them."""
    if len(table) <= FEWEST_ROWS:
        return np.empty(0, int)
    filled = [at for at, cell in enumerate(table.cells.row(-1)) if cell is not None]
    cells = table.cells[:, sorted({*range(min(table.cells.width, 20)), *filled[:40]})]
    cells = cells.select(~pl.selectors.by_dtype(pl.Binary, pl.Object))
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # of columns with no number
        if len(table) > 2 * _SAMPLE:
            marks = _described(pl.concat([cells.head(_SAMPLE), cells.tail(_SAMPLE)]), table).marks
            rare = marks.mean(0) <= max(0.001, _SAMPLE / len(table))
            if (marks[[0, -1]] & rare).sum(1).max() < 2:
                return np.empty(0, int)
        described = _described(cells, table)
        found = _search(described) or [len(table) - 1 - r for r in _search(described.reversed())]
    return np.sort(np.array(found, int))


def _named_statistics(table: Table, direction: int) -> np.ndarray:
    """Return the rows at the top, or with -1 at the bottom, that a word marks and that hold nothing
    but statistics of the others, such as their least values or their rounded means.

    A patient can have such numbers, so the word must name a statistic or stand among ids.
    """
    cells = table.cells[:, :MOST_COLUMNS].select(~pl.selectors.by_dtype(pl.Binary, pl.Object))
    if len(cells) <= MOST_AT_END + FEWEST_ROWS or cells.width < 2:
        return np.empty(0, int)
    places = np.array([n if direction > 0 else len(cells) - 1 - n for n in range(MOST_AT_END + 1)])
    *rows, inner = ([str(cell or "") for cell in row] for row in cells[places].rows())
    keyed = "9" in shape(inner[0])  # the first column may be one of ids

    def is_marked(row: list[str]) -> bool:
        worded = keyed and shape(row[0]) and "9" not in shape(row[0])
        return bool(worded or any(map(_STATISTIC.fullmatch, row)))

    if not (count := next((n for n, row in enumerate(rows) if not is_marked(row)), len(rows))):
        return np.empty(0, int)
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # of columns with no number
        described = _described(cells, table)
        places = places[:count]
        places = places[: np.r_[described.codes[places].any(1), True].argmax()]
        others = np.ones(len(cells), bool)
        others[places] = False
        numbers, kept = described.numbers[others], cells.filter(others)
        has_ids = keyed and kept.to_series().n_unique() == len(kept)
        found = []
        for place, row in zip(places, rows, strict=False):
            named = [at for at, cell in enumerate(row) if _STATISTIC.fullmatch(cell)]
            among_ids = has_ids and described.words[place, 0]
            counted = any(  # such as the number of "yes"
                cell.isdigit() and int(cell) > 1 and int(cell) in column.unique_counts()
                for cell, column, word in zip(row, kept, described.words[place], strict=True)
                if word
            )
            each, alone = _explained(described.numbers[place], numbers)
            in_key = keyed and 0 in named and described.words[place, 0]
            in_key &= has_ids or not re.match("min|max", row[0], re.I)  # which a dose may be
            if (alone and (named or among_ids)) or (each and (in_key or (among_ids and counted))):
                found.append(place)
    return np.array(found, int)


def _explained(row: np.ndarray, others: np.ndarray) -> tuple[bool, bool]:
    """Return whether each of a row's numbers is some statistic of its column, and whether one
    statistic gives them all, of which two are rare in their columns."""
    if not (known := ~np.isnan(row)).any():
        return True, False
    value, others = row[known], others[:, known]
    mean, spread = np.nanmean(others, axis=0), np.nanstd(others, axis=0, ddof=1)
    rounded = np.vstack([mean, spread, np.nanquantile(others, [0.25, 0.5, 0.75], axis=0)])
    counts = (~np.isnan(others)).sum(0)
    exact = np.vstack([np.nanmin(others, 0), np.nanmax(others, 0), np.nansum(others, 0), counts])
    step = np.where(np.isin(value, (0, 1)), 0, _last_digit(value))
    near = np.abs(rounded - value) <= step / 2 + 1e-9
    fits = np.vstack([near, np.isclose(exact, value, rtol=1e-6)])
    rare = (others == value).sum(0) < counts / 5
    usual = fits[[0, -4, -3]]  # the mean, the least and the greatest
    return bool(fits.any(0).all()), bool(usual.all(1).any() and rare.sum() >= 2)


def _described(cells: pl.DataFrame, table: Table) -> _Cells:
    numbers = np.full(cells.shape, np.nan)
    codes, words = np.zeros(cells.shape, np.int32), np.zeros(cells.shape, bool)
    for at, column in enumerate(cells):
        if column.dtype.is_numeric() or column.dtype == pl.Boolean:
            numbers[:, at] = column.cast(pl.Float64).to_numpy()
        elif column.dtype == pl.Duration:
            numbers[:, at] = column.dt.total_seconds().to_numpy()
        elif column.dtype != pl.String:  # dates and times of day
            codes[:, at] = column.to_physical().rank("dense").fill_null(0).to_numpy()
        elif (plain := column.cast(pl.Float64, strict=False)).count() == column.count():
            numbers[:, at] = plain.to_numpy()
        else:
            numbers[:, at], codes[:, at], words[:, at] = _of_text(column, table)
    numbers[np.isinf(numbers)] = np.nan
    known, size = ~np.isnan(numbers), np.abs(numbers)
    blank = ~(known | words | (codes > 0))
    binary = (numbers == 0) | (numbers == 1)
    fraction = (numbers > 0) & (numbers < 1) & (2 * binary.sum(0) > known.sum(0))
    usual = np.nanmedian(np.where(size > 0, size, np.nan), axis=0)
    gaps = blank & (2 * blank.sum(0) <= len(blank))
    return _Cells(numbers, codes, words, gaps | fraction, size > 2.5 * usual)


def _of_text(column: pl.Series, table: Table) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a column's numbers, codes and words, as `_Cells` has them."""
    text = column.set(column.str.to_lowercase().is_in(NO_NUMBER).fill_null(False), None)
    filled, none = text.is_not_null().to_numpy(), np.zeros(len(text), np.int32)
    numeric = text.str.contains(r"^[-+−<>]?[\d.,' ]+%?$").fill_null(False).to_numpy()
    if 2 * numeric.sum() >= filled.sum():
        numbers = parse_numbers(text, lambda: table.decimal_marks, measured=True).values
        return numbers, none, filled & np.isnan(numbers)
    digits = text.str.contains(r"\d").fill_null(False).to_numpy()
    if 2 * digits.sum() > filled.sum():  # ids or dates
        words = (filled & ~digits) | (numeric & (numeric.sum() == 1))
    else:
        once = filled & text.is_unique().to_numpy()
        words = once & (2 * once.sum() <= filled.sum())
    codes = np.where(words, 0, text.rank("dense").fill_null(0).to_numpy())
    if not words.any() and 2 * text.n_unique() > filled.sum() and 2 * digits.sum() <= filled.sum():
        codes = none  # names or free text, among which any word is as likely as another
    return np.full(len(text), np.nan), codes, words


def _search(cells: _Cells) -> list[int]:
    """Return the last row and those like it, if they sum up the rows above them.

    The rows of summaries in one table share a mark, such as a word where the others have an id.
    """
    marks = cells.marks
    shares = marks.mean(0)
    at_end = np.flatnonzero(marks[-2:].any(0) & (shares <= 0.5))
    found: list[int] = []
    for mark in at_end[np.argsort(shares[at_end], kind="stable")][:_MARKS_TRIED]:
        candidates = np.union1d(np.flatnonzero(marks[:, mark]), [len(marks) - 1])
        found = max(found, _among(cells, candidates.tolist()), key=len)
    return found


def _among(cells: _Cells, candidates: list[int]) -> list[int]:
    """Return those that sum up the rows since the last of them or, near the end, all the rows."""
    count = len(cells.numbers)
    patient, marked = np.ones(count, bool), set(candidates)
    start = last = misses = 0
    certain = False
    for row in candidates:
        near_end = row >= count - MOST_AT_END
        if misses >= _MOST_MISSES and not near_end:
            continue
        start = last if patient[max(row - 1, 0)] else start  # a mean may follow its total
        spans = {start, 0} if near_end else {start}
        groups = [first + np.flatnonzero(patient[first:row]) for first in sorted(spans)]
        # Summaries of another kind, such as quartiles, may stand just above this row.
        first = next((r for r in range(row, 0, -1) if not _is_other(cells, r - 1, marked)), 0)
        groups += [group[group < first] for group in groups if first < row]
        group = next((g for g in groups if _sums_up(cells, row, g, in_series=True)), None)
        if group is not None:
            certain = certain or _sums_up(cells, row, group, in_series=False)
            patient[group[-1] + 1 : row + 1], last = False, row + 1
        elif row == last > 0 and _is_other(cells, row, marked):
            patient[row], last = False, row + 1
        else:
            misses += 1
    enough = certain and patient.sum() >= FEWEST_ROWS
    return np.flatnonzero(~patient).tolist() if enough and not patient[-1] else []


def _is_other(cells: _Cells, row: int, marked: set[int]) -> bool:
    """Return whether a row beside a summary is one too: it has the same mark, a word, and no
    category, id or date that a patient would have."""
    return bool(row in marked and cells.words[row].any() and not cells.codes[row].any())


def _sums_up(cells: _Cells, row: int, group: np.ndarray, *, in_series: bool) -> bool:
    """Return whether a row holds the sums, means or the like of a group of rows.

    A patient whose values were imputed has means too. But a patient also has an id, a category or a
    label, which no statistic explains. Less is asked of a row `in_series` with a certain summary,
    since its group may be small.
    """
    columns = np.flatnonzero(~np.isnan(cells.numbers[row]))
    if not (len(group) and len(columns)):
        return False
    value, others = cells.numbers[row, columns], cells.numbers[np.ix_(group, columns)]
    worded = cells.words[row].any()
    marked = worded or cells.gaps[row].any()
    counts, largest = (~np.isnan(others)).sum(0), np.nanmax(np.abs(others), axis=0)
    total, spread = np.nansum(others, axis=0), np.nanstd(others, axis=0, ddof=1)
    step = _last_digit(value)
    rounding = np.where(step == 1, np.fmin(0.5, spread / 10), step / 2) * (value != 0)

    def equals(statistic: np.ndarray, tolerance: np.ndarray = rounding) -> np.ndarray:
        return np.abs(value - statistic) <= tolerance + 1e-6 * np.abs(value)

    # The others may be shown rounded, or have been edited since a named total was typed in.
    drift = np.where((others % 1 > 0).any(0), step * np.sqrt(counts), 0)
    far = np.abs(value) > 3 * largest
    is_sum = equals(total, np.where(far, np.fmax(drift, worded * np.abs(total) / 10), 0))
    is_sum |= equals(total, np.where(drift > 0, step / 2, 0))
    is_mean = equals(total / counts) | (equals(100 * total / counts, step / 2) & (largest == 1))
    is_count = (value == counts) | (value == len(group))
    is_spread = equals(spread) | equals(np.nanstd(others, axis=0))
    explained = is_sum | is_mean | is_count | is_spread

    beyond = (np.abs(value) > largest) & ((np.abs(others) > 0).sum(0) >= 3)
    telling = ((is_sum & beyond) | (is_count & far)).sum()
    # A cell that every row of the group has, such as its site, says nothing.
    varied = ~(others == value).all(0)
    like_patient = (cells.codes[row] > 0) & (cells.codes[group] != cells.codes[row]).any(0)
    if not marked or like_patient.any():
        exact = (is_mean & ~(others == value).any(0)).sum()
        return bool(explained.all() and telling and telling + exact >= 2)
    if telling and 2 * explained[varied].sum() + worded > varied.sum():
        return True
    if in_series and (is_sum.all() or is_mean.all()) and (varied.any() or cells.gaps[row].any()):
        return True
    if len(group) < 3:
        return False
    if worded and cells.gaps[row].sum() >= 2 and is_sum.all() and value.any():
        return True
    new = (~(others == value).any(0)).sum()
    if new + worded >= 2 and (is_mean.all() or is_spread.all()):
        return True
    return bool(worded and varied.sum() >= 3 and equals(np.nanmedian(others, axis=0)).all())


def _last_digit(values: np.ndarray) -> np.ndarray:
    """Return the place of each number's last digit, such as 0.01 for 2.75."""
    places = 10.0 ** -np.arange(7)[:, None]
    whole = np.abs(values / places - (values / places).round()) < 1e-4
    return np.where(whole, places, places[-1]).max(0)
