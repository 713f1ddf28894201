"""Know an identifier by its values, whatever its column is called.

An identifier gives the label away in a file that is sorted by outcome, and one that repeats shows
which rows belong to one patient.
"""

import numpy as np
import polars as pl

from secondsite.tables.times import looks_dated

FEWEST = 20  # with fewer different values, a measurement could look like an identifier by chance
MOST_ROWS_EACH = 20  # with more rows for each value, it is a code for something else
SMALL = 300  # ages, pressures and scores lie under this
MANY_SMALL = 150  # and no measurement fills so many of those values evenly
YEARS = 1850, 2100
OLDEST = 120
LONG, VERY_LONG = 10**4, 10**6  # few measurements have five digits, and hardly any has seven
SURPRISE = 9.0  # minus the logarithm of the chance that a measurement passes one of the tests
FLAT = 2.15  # a kurtosis between that of evenly spread values, 1.8, and that of a bell, 3
FEWEST_FLAT = 100  # fewer values of a bell may be as flat by chance
_NEIGHBOURS = 10  # the values over which the density is measured


def is_row_number(values: np.ndarray, last_line: int) -> bool:
    """Tell whether these could number the rows, in any order and with some filtered out."""
    return bool(
        len(values) >= FEWEST
        and values.min() >= 0
        and values.max() <= 2 * max(len(values), last_line)
        and (values == values.round()).all()
        and len(np.unique(values)) == len(values)
    )


def are_id_numbers(values: np.ndarray) -> bool:
    """Tell whether these numbers, in the order of their rows, were handed out and not measured.

    Measurements pile up in the middle of their range, and meet each other as often as chance has
    it. Identifiers are spread evenly, and are either all different or repeat by design.
    """
    values = values[~np.isnan(values)]
    if len(values) < FEWEST or values.min() < 0:
        return False
    if _counts_up(values):
        return True
    if values.max() < MANY_SMALL:
        return False
    if (values != values.round()).any() or _are_years(values):
        return False
    distinct, counts = np.unique(values, return_counts=True)
    fewest = MANY_SMALL if distinct[-1] <= SMALL else FEWEST
    if len(distinct) < max(fewest, len(values) / MOST_ROWS_EACH) or counts.max() > len(values) / 5:
        return False
    gaps = np.diff(distinct)
    if np.gcd.reduce(np.minimum(gaps, 2**53).astype(np.int64)) > 1:  # it was rounded
        return False
    usual = np.median(counts)
    if (counts == usual).mean() >= 0.9:  # as for two eyes, which share their patient's values too
        counts = np.maximum(1, counts // usual)
    ties, expected = float(counts @ (counts - 1) / 2), _expected_ties(distinct, counts)
    if _too_few(ties, expected):
        return True
    flat = np.mean(((values - values.mean()) / values.std()) ** 4) <= FLAT
    span = distinct[-1] - distinct[0] + 1
    if flat and _too_few(span - len(distinct), span * np.exp(-counts.sum() / span)):  # few unused
        return True
    if 0 < ties <= 4 * expected + 2 and (ties > 2 or expected > 0.2):  # as chance would have it
        return False
    low, many = np.quantile(distinct, 0.05), len(distinct) >= FEWEST_FLAT
    in_order = (np.diff(values) >= 0).mean() >= 0.95
    if not flat:
        return bool(low >= VERY_LONG and many and in_order)
    first = 10 ** np.floor(np.log10(max(1, distinct[0])))  # of the numbers with so many digits
    any_digits = low >= LONG and distinct[0] < 1.2 * first and 9 * first < distinct[-1] < 10 * first
    scattered = many and (low >= VERY_LONG or any_digits or (ties and low >= LONG))
    narrow = distinct[0] >= LONG / 10 and distinct[-1] < 10 * distinct[0]
    return bool(scattered or (in_order and (low >= LONG or (narrow and many))))


def _counts_up(values: np.ndarray) -> bool:
    """Tell whether the rows count up in equal steps, with equally many rows for each number."""
    if not (values[-1] > values[0] and (np.diff(values) >= 0).all()):
        return False
    distinct, counts = np.unique(values, return_counts=True)
    regular = np.ptp(np.diff(distinct)) == np.ptp(counts) == 0 and not (distinct % 1).any()
    unlike_ages = distinct[0] <= 1 or (distinct[-1] > OLDEST and not _are_years(distinct))
    return bool(regular and unlike_ages and len(distinct) >= max(FEWEST, 2 * counts[0]))


def _are_years(values: np.ndarray) -> bool:
    return bool(YEARS[0] <= values.min() <= values.max() <= YEARS[1])


def _expected_ties(distinct: np.ndarray, counts: np.ndarray) -> float:
    """Return how many pairs of rows would be equal by chance, at the density around each value."""
    starts = np.arange(0, len(distinct) - _NEIGHBOURS, _NEIGHBOURS)
    rows = np.add.reduceat(counts[: starts[-1] + _NEIGHBOURS], starts)
    return float(
        np.sum(rows * (rows - 1) / 2 / (distinct[starts + _NEIGHBOURS] - distinct[starts]))
    )


def _too_few(count: float, expected: float) -> bool:
    """Tell whether a count is far below chance, by Chernoff's bound on a Poisson tail."""
    if not expected or count > expected / 4:
        return False
    return bool(expected - count + (count * np.log(count / expected) if count else 0) >= SURPRISE)


def are_id_words(text: pl.Series) -> bool:
    """Tell whether this text follows one pattern, as P-0417 does, with few rows for each value."""
    text = text.drop_nulls()
    distinct, counts = text.rename("text").value_counts().get_columns()
    each = len(text) / max(1, len(distinct))
    if len(distinct) <= 1.5 * FEWEST or each > MOST_ROWS_EACH:
        return False
    if counts.to_numpy().max() > max(10, 5 * each):  # a diagnosis is common or rare
        return False
    sample = distinct.sort().gather_every(len(distinct) // 1000 + 1)
    if sample.str.contains(r"^[0-9a-fA-F-]{16,}$").all():  # a hash
        return True
    patterns = sample.str.replace_all(r"\d+", "0")
    one_prefix = patterns.n_unique() <= max(1, len(sample) // FEWEST)
    digits = r"\d+" if each <= 5 else r"\d{3}"  # C18 is a code, if many rows have it
    named = sample.str.contains(
        rf"^[\w-]*((\p{{L}}[ _.#-]?){digits}|\d-\d{{3}}|\d{{4}})[\w-]*$"
    ).sum()
    return bool(one_prefix and named >= 0.9 * len(sample) and not looks_dated(sample))
