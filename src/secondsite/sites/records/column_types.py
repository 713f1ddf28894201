"""Decide whether a variable is a number, a category or neither. Every layout uses this one rule.

The rule reads a `Tally` of the cells, and not the cells themselves. The tallies of a large table's
parts add up, so its variables get the types that they would have if it were read whole.
"""

import re
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import polars as pl

from secondsite.errors import InputError, listed
from secondsite.notices import notice
from secondsite.sites.records.description import Description
from secondsite.sites.records.dictionary import (
    CATEGORY,
    DATES,
    FREE_TEXT,
    IDENTIFIER,
    NUMBER,
    UNUSED,
    YES_OR_NO,
    ColumnType,
)
from secondsite.tables.numbers import BOUND, MISSING, NO_NUMBER, TRUTH, are_bands
from secondsite.tables.table import MAX_SKIPPED_SHARE
from secondsite.tables.times import looks_dated

ID_NAME = r"(?i)(.*[_ .])?id|(record|stay|encounter|admission)id|mrn"
MAX_LEVELS = 30  # text with more different values is free text, unless the user says otherwise
FEWEST_NAMES = 10  # text that never repeats in so many rows is free text too
MOST_CODES = 10  # more different whole numbers than this are measurements
MOST_PLACEHOLDERS = 10  # the ways of writing "missing" in one column
_MOST_BESIDE_WHOLE = 3  # the same beside a few whole numbers
_FEWEST_REPEATED = 3  # a word that occurs less often may be a typing error
_FEWEST_QUOTED = 10  # a rarer word may be a patient's own value, so no notice quotes it
KNOWN_AS_NUMBER = "it is known as a number"  # the reason for one that holds mostly words
_MIXED = "it holds words and numbers"
_SERIAL_DATES = 29_221, 51_136  # the years 1980 to 2039, as a spreadsheet counts their days
_KEPT = 64  # the different cells of each kind that a tally keeps
_SAMPLE = 5_000  # the numbers that are looked at in a column that has nothing else

_NUMBER = r"\d+([.,]\d+)?"
_PLAIN = r"-?(0|[1-9]\d*)(\.\d*[1-9])?"
_OTHER = r"others?|andere|sonstiges?|autres?|otr[oa]s?|outr[oa]s?|altr[oi]|overige?"
_BAND = rf"[\[(]?{_NUMBER} ?(-|–|—|to|,) ?<?{_NUMBER}[\])]?"
_CODE = r"[^\W\d]{1,2}\d+(\.\d+)?[^\W\d]?"  # E888, V45.81 or T1a
_STAGE = r"\d{1,2}[^\W\d]\d?"  # 2b, which among many numbers is a typing error


@dataclass(frozen=True)
class Tally:
    """What the cells of one variable hold. All text is in lower case."""

    counts: dict[str, int] = field(default_factory=dict)  # of numbers, bounds, words and yes or no
    numbers: tuple[float, ...] = ()  # some of the different plain numbers
    bounds: dict[str, float] = field(
        default_factory=dict
    )  # some cells such as <5, and each's number
    words: dict[str, int] = field(
        default_factory=dict
    )  # the commonest other cells, and their counts
    plain_words: tuple[str, ...] = ()  # those such as yes and unknown, which numbers may have too
    identifies: bool = False  # whether its values are those of an identifier
    named_as_id: bool = False
    merges: bool = False  # whether different codes in it are the same number
    categorical: bool = False  # whether its frame or its file stores it as a category
    temporal: bool = False  # whether its file stores it as dates or durations

    @classmethod
    def of(cls, values: np.ndarray, odd: np.ndarray, text: pl.Series) -> Self:
        """Count a column's (N,) `values`, which are NaN where a cell gives no number.

        `odd` are the rows that may hold something else than a plain number, and `text` their cells.
        """
        plain = ~np.isnan(values)
        if not len(odd):
            count = int(np.count_nonzero(plain))
            numbers = values if count == len(values) else values[plain]
            return cls({"numbers": count}, _some(numbers[:_SAMPLE]))
        cells = pl.DataFrame({"text": text.cast(pl.String), "value": values[odd]}).with_columns(
            pl.col("text").str.to_lowercase(), row=odd
        )
        spelled, unread = pl.col("text"), pl.col("value").is_nan()
        kind = (
            pl.when(spelled.is_in(MISSING)).then(pl.lit("missing"))
            .when(spelled.is_in(NO_NUMBER)).then(pl.lit("unknown"))
            .when(unread).then(pl.lit("words"))
            .when(spelled.is_in(list(TRUTH))).then(pl.lit("yes or no"))
            .when(spelled.str.contains(BOUND)).then(pl.lit("bounds"))
        )  # fmt: skip
        each = cells.group_by("text").agg(pl.len(), pl.first("value")).with_columns(kind=kind)
        each = each.drop_nulls("kind").sort("len", "text", descending=[True, False])
        plain[cells.filter(spelled.is_in(each["text"].implode()))["row"].to_numpy()] = False

        def commonest(name: str, column: str) -> dict:
            return dict(each.filter(kind=name).head(_KEPT).select("text", column).iter_rows())

        counts = dict(each.group_by("kind").agg(pl.sum("len")).iter_rows())
        return cls(
            counts | {"numbers": int(plain.sum())},
            _some(values[plain]),
            commonest("bounds", "value"),
            commonest("words", "len"),
            tuple(sorted(commonest("yes or no", "len") | commonest("unknown", "len"))),
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(
            dict(Counter(self.counts) + Counter(other.counts)),
            _some(np.array(self.numbers + other.numbers)),
            dict(list((self.bounds | other.bounds).items())[:_KEPT]),
            dict((Counter(self.words) + Counter(other.words)).most_common(_KEPT)),
            tuple(sorted({*self.plain_words, *other.plain_words})),
            self.identifies or other.identifies,
            self.named_as_id or other.named_as_id,
            self.merges or other.merges,
            self.categorical or other.categorical,
            self.temporal or other.temporal,
        )

    def count(self, *kinds: str) -> int:
        return sum(self.counts.get(kind, 0) for kind in kinds)

    @property
    def filled(self) -> int:
        return self.count("numbers", "bounds", "words", "yes or no", "unknown")

    @property
    def levels(self) -> int:
        """How many different cells it has, which is too low if they are many."""
        return sum(map(len, (self.numbers, self.bounds, self.words, self.plain_words)))

    @property
    def has_many_levels(self) -> bool:
        return self.levels > MAX_LEVELS

    @property
    def has_few_whole_numbers(self) -> bool:
        numbers = {*self.numbers, *self.bounds.values()}
        return len(numbers) <= MOST_CODES and all(number % 1 == 0 for number in numbers)

    def words_like(self, pattern: str) -> int:
        return sum(count for word, count in self.words.items() if re.fullmatch(pattern, word))

    @property
    def has_bands_or_codes(self) -> bool:
        return 2 * self.words_like(f"{_BAND}|{_CODE}|{_STAGE}") > sum(self.words.values())


def _some(numbers: np.ndarray) -> tuple[float, ...]:
    """Return some of the different numbers, with the lowest and the highest among them."""
    distinct = np.unique(numbers)
    kept = np.linspace(0, len(distinct) - 1, min(len(distinct), _KEPT)).round().astype(int)
    return tuple(distinct[kept].tolist())


def typed(table: str, name: str, tally: Tally, description: Description) -> ColumnType:
    """Return the type of a table's variable, and give a notice if that costs any of its cells."""
    if decided := description.decided(table, name):
        return decided
    kind = column_type(name, tally, description, table)
    words, bounds = tally.count("words"), tally.count("bounds")
    if kind.placeholders and words:
        quoted = (
            words >= _FEWEST_QUOTED * len(tally.words) and len(tally.words) <= MOST_PLACEHOLDERS
        )
        what = listed(sorted(tally.words), longest=12) + " in place of a number"
        notice(
            f"{table}: {words:,} value(s) of {name} are {what if quoted else 'not numbers'}, and "
            "count as missing. To read them as categories, list it under categorical in the first "
            "site's site.toml.",
            table,
        )
    elif kind.reason == _MIXED:
        notice(
            f"{table}: {name} holds both words and numbers, and is read as categories. If the "
            "words mean that a value is missing, list them under missing in site.toml.",
            table,
        )
    low, high = _SERIAL_DATES
    serial = (
        tally.has_many_levels
        and low <= min(tally.numbers, default=0) <= max(tally.numbers, default=0) <= high
    )
    if kind.type == NUMBER and serial and not description.is_variable(name):
        notice(
            f"{table}: {name} is used as a number, but may hold a spreadsheet's dates. If so, list "
            "it under ignore in site.toml.",
            table,
        )
    if kind.type != NUMBER or not bounds:
        return kind
    if bounds > tally.count("numbers"):
        notice(
            f"{table}: most values of {name} are like <0.01, and are read as their bound.", table
        )
    return replace(kind, reason=f"{kind.reason}, and one like <0.01 is read as its bound")


def column_type(name: str, tally: Tally, description: Description, source: str) -> ColumnType:
    """Decide what the variable `name` is.

    What the user declares comes first, and then what a model or an earlier site knows of it, so
    that a patient's values are read in the same way whoever else is in the file.
    """
    levels, declared = description.known_levels(name), description.declaring(name)
    measured = next((key for key in ("units", "ranges", "amounts") if key in declared), None)
    if "categorical" in declared:
        guess = _category(tally, levels, "it is declared as categorical")
    elif levels and "" not in levels and not measured:
        guess = _category(tally, levels, "it is known as a category")
    elif not (levels or declared) and (left_out := _left_out(name, tally, description)):
        return left_out
    else:
        guess = _by_content(tally)
        stored = tally.categorical and not (levels or measured or tally.has_many_levels)
        if stored and guess.type == NUMBER and tally.filled:
            guess = _category(tally, levels, "it is stored as a category")
    if tally.temporal or guess.type == DATES:
        if declared - {"rename"}:
            raise InputError(
                f"{source}: {min(declared - {'rename'})} names {name}, which holds dates or "
                "durations. Make it a number, such as the year or a count of days."
            )
        return ColumnType(DATES, "it holds dates or durations")
    has_words = "categorical" in declared and guess.from_text and measured
    if not has_words and ("categorical" in declared or guess.type in (NUMBER, YES_OR_NO)):
        return guess
    if measured:
        if has_words:
            raise InputError(
                f"{source}: {measured} names {name}, whose categories are words. Remove that."
            )
        if not (tally.count("numbers", "bounds") or description.published):
            raise InputError(
                f"{source}: {measured} names {name}, which holds no number, but words such as "
                f"{listed(tally.words, 3, 20)}. Remove that setting."
            )
        return ColumnType(NUMBER, f"site.toml gives its {measured}", placeholders=True)
    if levels == {""}:
        return ColumnType(NUMBER, KNOWN_AS_NUMBER, placeholders=True)
    if guess.type == FREE_TEXT and (needed := declared - {"rename"}):
        if tally.levels >= _KEPT and max(tally.words.values(), default=0) <= 1:
            raise InputError(
                f"{source}: {min(needed)} names {name}, which is text that never repeats, so no "
                "model can learn from it. Remove it there."
            )
        return ColumnType(CATEGORY, f"site.toml lists it under {min(needed)}", from_text=True)
    if guess.type == FREE_TEXT and levels:
        return ColumnType(CATEGORY, "it is known as a category", from_text=True)
    return guess


def _category(tally: Tally, levels: set[str], reason: str) -> ColumnType:
    """Return the type of a known category. A model may know yes as 1, and <60 as 60."""
    yes_or_no = tally.count("yes or no") and not levels & {"0", "1"}
    as_numbers = {f"{bound:g}" for bound in tally.bounds.values()}
    bands = tally.bounds and (levels & set(tally.bounds) or not levels & as_numbers)
    unknown = levels & set(tally.plain_words)
    as_typed = any(map(_is_no_plain_number, levels)) if levels else tally.merges
    words = tally.count("words") or yes_or_no or bands or unknown
    return ColumnType(CATEGORY, reason, bool(words or as_typed))


def _is_no_plain_number(level: str) -> bool:
    """Tell whether a level, such as 038 or 428.0, would be written otherwise as a number."""
    return bool(re.fullmatch(r"[+-]?[\d.,]+", level) and not re.fullmatch(_PLAIN, level))


def _left_out(name: str, tally: Tally, description: Description) -> ColumnType | None:
    """Return the type of a column that is no variable, whether it holds numbers or words."""
    if (entry := description.known_entry(name)) and entry.type == IDENTIFIER:
        return ColumnType(IDENTIFIER, "it is known as an identifier")
    if entry and entry.type in ("label", "follow_up", "event_time", "id", "patient"):
        return ColumnType(UNUSED, f"it is known as the {entry.type}")
    if tally.identifies:
        return ColumnType(IDENTIFIER, "its values are those of an identifier")
    if tally.named_as_id:
        return ColumnType(IDENTIFIER, "it is named like an identifier")
    return None


def _by_content(tally: Tally) -> ColumnType:
    words, digits = tally.count("words"), tally.count("numbers", "bounds")
    if are_bands(tally.numbers, tally.bounds, tally.count("bounds")):
        return _text(tally, "it holds bands")
    if not words:
        if tally.count("yes or no") and not digits:
            return ColumnType(YES_OR_NO, "it holds yes and no, which become 1 and 0")
        return ColumnType(NUMBER, "it holds numbers" if digits else "it is empty")
    rare = words <= min(digits, MAX_SKIPPED_SHARE * tally.filled)
    if digits and tally.has_bands_or_codes:
        repeated = max(tally.words.values()) >= _FEWEST_REPEATED or tally.words_like(_BAND)
        if (repeated and not tally.has_many_levels) or (
            not rare and tally.words_like(_CODE) >= _FEWEST_REPEATED
        ):
            return _text(tally, "it holds bands or codes")
    if digits and tally.words_like(_OTHER) and not tally.has_many_levels:  # which codes have
        return _text(tally, "it holds bands or codes")
    if rare:
        return ColumnType()
    if digits and _are_placeholders(tally):
        return ColumnType(NUMBER, "its words stand for missing numbers", placeholders=True)
    if words > digits or (tally.has_few_whole_numbers and words >= _FEWEST_REPEATED):
        return _text(tally, _MIXED if digits else "it holds words")
    return ColumnType()


def _text(tally: Tally, reason: str) -> ColumnType:
    """Text is a category, unless it is dates, has too many values or never repeats."""
    if tally.words and not tally.has_bands_or_codes and looks_dated(pl.Series(sorted(tally.words))):
        return ColumnType(DATES, "it holds dates or durations")
    if tally.has_many_levels:
        return ColumnType(FREE_TEXT, f"it has over {MAX_LEVELS} different values")
    if tally.levels == tally.filled >= FEWEST_NAMES:
        return ColumnType(FREE_TEXT, "it never repeats")
    return ColumnType(CATEGORY, reason, from_text=True)


def _are_placeholders(tally: Tally) -> bool:
    """Tell whether the words stand for missing numbers, and are not categories like `ICU`.

    Beside a few whole numbers, which may be codes, only a sign such as `n.d.` or `***` counts. So
    do a few words, if the numbers are large and seldom repeat, as in a rare laboratory test.
    """
    if len(tally.words) > MOST_PLACEHOLDERS or tally.has_bands_or_codes:
        return False
    digit, digits = tally.words_like(r".*\d.*"), tally.count("numbers", "bounds")
    if not tally.has_few_whole_numbers:
        return tally.count("words") > digits or not digit
    large = max(map(abs, (*tally.numbers, *tally.bounds.values()))) > MOST_CODES
    seldom = digits < 10 * max(_FEWEST_REPEATED, len(tally.numbers))
    signs = all(re.search(r"[^\w ]", word) for word in tally.words)
    return not digit and (signs or (large and seldom and len(tally.words) <= _MOST_BESIDE_WHOLE))
