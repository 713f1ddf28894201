"""Read numbers as people type them, with decimal commas, grouped thousands or words for missing."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from secondsite.tables.names import places_in

MISSING = (
    "",
    "na",
    "n/a",
    "n.a.",
    "nan",
    "nat",
    "null",
    "#n/a",
    "#null!",
    "<na>",
    "\\n",
    ".",
    "--",
    "?",
    "missing",
)
NO_NUMBER = (*MISSING, "none", "-", "–", "—", "unknown")  # among words these may be categories
# The usual codes for a missing value.
USUAL_CODES = (-1, -9, -88, -98, -99, -888, -999, -9999, -99999, 9, 99, 888, 999, 9999, 99999)
_FEWEST_MEASURED = 6  # different values; a column with fewer may itself be one of codes
TRUTH = {"true": "1", "false": "0", "yes": "1", "no": "0"}
BOUND = r"^([<>]=?|[≤≥])|\+$"  # in a cell that gives a number, such as <0.01 or 90+
_MOST_BESIDE_BANDS, _FEWEST_IN_BANDS = 5, 10
_MIN_DECIMAL_COMMAS = 5  # with fewer in a table, they may be typing errors
_SAMPLE = 20_000  # cells of a column that are searched for its decimal mark

_EITHER = r"^[+-]?[1-9]\d{0,2}%s\d{3}$"  # 1,234 or 1.234: decimals, or thousands
_DECIMAL = r"^[+-]?(\d*|\d{1,3}(%s\d{3})+)%s\d+([eE][+-]?\d+)?$|^[+-]?\d{1,3}(%s\d{3}){2,}$"
_UNSURE = {",": _EITHER % ",", ".": _EITHER % r"\."}
_WITH_DECIMAL = {",": _DECIMAL % (r"\.", ",", r"\."), ".": _DECIMAL % (",", r"\.", ",")}
_SPACED = r"^[+-]?\d{1,3}([ '’\x{a0}\x{202f}]\d{3})+([.,]\d+)?$"


@dataclass(frozen=True)
class ParsedNumbers:
    """A column read as numbers, with the rows that could not be read."""

    values: np.ndarray  # float64, NaN where missing or wrong
    wrong: np.ndarray  # the rows that hold something else
    unsure: np.ndarray  # the rows whose mark may be for decimals or for thousands
    words: int = 0  # cells such as yes and no, which were read as 1 and 0
    bounds: int = 0  # cells such as <0.01, which were read as their bound
    # The rows that hold a word of any kind or a bound, and so not a plain number.
    odd: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))


def likely_codes(values: np.ndarray, *, points: bool = False) -> dict[float, int]:
    """Count each usual code for a missing value that lies apart from all the other values.

    Among few different values, −1 and 9 count only if those are the `points` of a score.
    """
    known = values[~np.isnan(values)]
    if not len(known) or (known.min() not in USUAL_CODES and known.max() not in USUAL_CODES):
        return {}
    coded = np.isin(known, USUAL_CODES) & ((known != 9) | (known.max() == 9))
    others = known[~coded]
    if not len(others):
        return {}
    codes, counts = np.unique(known[coded], return_counts=True)
    apart = ((codes < 0) & (others.min() >= 0)) | (abs(codes) > 2 * np.abs(others).max())
    if not points and len(np.unique(others[:_SAMPLE])) < _FEWEST_MEASURED:
        apart &= ~np.isin(codes, (-1, 9))
    return dict(zip(codes[apart].tolist(), counts[apart].tolist(), strict=True))


def are_bands(numbers: Collection[float], bounds: Mapping[str, float], bounded: int) -> bool:
    """Tell whether cells such as <60 are groups, and not the limits of a measurement.

    `numbers` are the column's different plain numbers, `bounds` its different cells of that kind
    with the number in each, and `bounded` counts those cells.
    """
    whole = all(number % 1 == 0 for number in (*numbers, *bounds.values()))
    if not bounds or not numbers:
        return bool(bounds) and (whole or len({cell[0] in "<≤" for cell in bounds}) > 1)
    merged = len({*numbers, *bounds.values()}) < len(numbers) + len(bounds)
    return whole and merged and len(numbers) <= _MOST_BESIDE_BANDS and bounded >= _FEWEST_IN_BANDS


def decimal_marks(text: pl.Series) -> Counter[str]:
    """Count, for the comma and the point, the different cells where it can only mark decimals."""
    sample = text.drop_nulls().head(_SAMPLE).unique()
    return +Counter({mark: int(_certain(sample, mark).sum()) for mark in ",."})


def _certain(text: pl.Series, mark: str) -> pl.Series:
    """Return a mask of the cells that show that `mark` is the decimal mark."""
    return text.str.contains(_WITH_DECIMAL[mark]) & ~text.str.contains(_UNSURE[mark])


def parse_numbers(
    text: pl.Series, table_marks: Callable[[], Counter[str]], measured: bool
) -> ParsedNumbers:
    """Read a column of text as numbers.

    The column's own cells decide whether a comma or a point marks decimals. Only where they leave
    that open is `table_marks` called, to count the marks in the whole table. A `measured` value may
    also be a bound, as in <0.01 or 90+, or end in a percent sign.
    """
    plain = text.cast(pl.Float64, strict=False)
    values = plain.to_numpy(writable=True)
    rows = (plain.is_null() & text.is_not_null()).arg_true().to_numpy()
    if not len(rows) and len(text) <= _SAMPLE and not text.str.contains(_UNSURE["."]).any():
        return ParsedNumbers(values, rows, rows)  # the steps below would slow a wide table down
    odd = text.gather(rows)
    spellings = odd.unique()  # the slow work is done once for each
    rest = spellings.str.to_lowercase().str.replace("−", "-", literal=True)
    missing, word = rest.is_in(NO_NUMBER), rest.is_in(list(TRUTH))
    bound = rest.str.contains(r"^([<>]=?|[≤≥])\s*[-+.,]?\d") & measured
    worded = (missing & ~rest.is_in(MISSING)) | word | (rest.str.contains(BOUND) & measured)
    if measured:
        rest = rest.str.replace(r"^([<>]=?|[≤≥])\s*", "").str.replace(r"(\d)\s*[%+]$", "$1")
    rest = rest.str.replace_all(r"[^\d.,+-]", "").zip_with(
        rest.str.contains(_SPACED), rest.replace(TRUTH)
    )

    # Decide which marks the column uses for decimals. If it is both, 1,234 is ambiguous.
    marks = set(decimal_marks(text)) | {mark for mark in ",." if _certain(rest, mark).any()}
    with_comma = rest.str.contains(_UNSURE[","])
    pointed = np.empty(0, np.int64)
    if "." not in marks:
        pointed = text.str.contains(_UNSURE["."]).arg_true().to_numpy()
    if not marks and (len(pointed) or with_comma.any()):
        marks = set(table_marks())
        if not (values == values.round()).any() and ({","} if len(pointed) else {"."}) & marks:
            marks = {",", "."}  # a column of nothing but thousands may be one of decimals
    grouped = (_certain(rest, ",") & rest.str.contains(".", literal=True)).any()
    if marks == {","} and len(pointed) and not grouped and table_marks()[","] < _MIN_DECIMAL_COMMAS:
        marks = {",", "."}
    unsure = [pointed] if marks == {",", "."} else []
    if marks == {","}:
        values[pointed] = (values[pointed] * 1000).round()
    comma = _certain(rest, ",") | (with_comma & (marks == {","}))
    ungrouped = rest.str.replace_all(",", "", literal=True)
    rest = ungrouped.zip_with(_certain(rest, ".") | with_comma, rest).zip_with(
        ~comma, rest.str.replace_all(".", "", literal=True).str.replace(",", ".", literal=True)
    )
    read = rest.cast(pl.Float64, strict=False)

    at = places_in(spellings, odd)
    values[rows] = read.to_numpy()[at]
    if len(marks) != 1:
        unsure.append(rows[with_comma.to_numpy()[at]])
    return ParsedNumbers(
        values,
        rows[(read.is_null() & ~missing).to_numpy()[at]],
        np.sort(np.concatenate([np.empty(0, np.int64), *unsure])),
        int(word.to_numpy()[at].sum()),
        int((bound & read.is_not_null()).to_numpy()[at].sum()),
        rows[(worded | (read.is_null() & ~missing)).to_numpy()[at]],
    )
