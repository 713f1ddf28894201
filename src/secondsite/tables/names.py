"""Compare names across their spellings, number them, quote them, and find rounded ids."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

PATIENT_NAMES = ("patient", "patient_id", "patientid", "subject", "subject_id", "person_id", "mrn")
_FEWEST_ALIKE = 5  # ids that all end in 0, for that to be no chance


def normalised(value: Any) -> Any:
    """Return text, or all the text in lists and dicts, in Unicode's composed form (NFC).

    An accent can also be stored apart from its letter, which looks the same but compares unequal.
    So does a space that does not break, which becomes a plain one.
    """
    if isinstance(value, dict):
        return {normalised(key): normalised(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(normalised, value))
    if isinstance(value, str):
        return unicodedata.normalize("NFC", value).replace("\xa0", " ")
    return value


def in_one_case(text: pl.Series) -> pl.Series:
    """Give names that differ only in letter case one spelling, which is the first in order."""
    names = text.drop_nulls().unique().sort(descending=True)
    spelled = {normalised(name).casefold(): name for name in names}
    return (
        text
        if len(spelled) == len(names)
        else text.replace({n: spelled[normalised(n).casefold()] for n in names})
    )


def stray_spellings(counts: Mapping[str, int], known: Collection[str] = ()) -> dict[str, str]:
    """Return the word that each stray spelling stands for, given how often each word occurs.

    A stray one has a full stop, wide letters or other spaces, and is far rarer than the usual one
    or is not `known` while that is.
    """
    usual: dict[str, str] = {}
    for word in (*sorted(known), *sorted(counts, key=lambda word: (-counts[word], word))):
        usual.setdefault(bare_word(word), word)
    return {
        word: meant
        for word, count in counts.items()
        if (meant := usual[bare_word(word)]) != word
        and word not in known
        and re.search(r"[^\W\d]", word)
        and (meant in known or 4 * count <= counts[meant])
    }


def bare_word(word: str) -> str:
    """Return a word in lower case, with plain letters, single spaces and no final full stop."""
    spaced = " ".join(unicodedata.normalize("NFKC", word).casefold().split())
    return spaced.rstrip(". ") or spaced


def rounded_ids(ids: pl.Series) -> pl.Series:
    """Return those of the distinct ids whose last digits have been lost.

    R writes a round id such as 1e+05 in lower case, so that form counts from 12 digits on. Written
    out again, rounded ids keep 6 digits, or the 15 that a spreadsheet holds.
    """
    parts = ids.str.extract_groups(
        r"^[1-9](?:[.,](?<decimals>\d+)(?<mark>[eE])\+?|(?<only>[eE])\+)(?<power>\d+)$"
    )
    power, mark = pl.col("power").cast(float), pl.coalesce("mark", "only")
    short = pl.col("decimals").str.len_bytes().fill_null(0) < power
    lost = short & (power >= pl.when(mark == "E").then(6).otherwise(11))
    if (found := parts.struct.unnest().select(lost).to_series()).any():
        return ids.filter(found)
    long = ids.filter(ids.str.contains(r"^[1-9]\d{11,}$"))
    cut = len(long) >= _FEWEST_ALIKE and long.str.contains(r"^\d{15}0+$").all()
    return long if cut or long.str.contains(r"^\d{6}0+$").all() else long.clear()


def places_in(levels: pl.Series | Sequence[str], text: pl.Series) -> np.ndarray:
    """Return the position of each text among the distinct `levels`, which must include them all."""
    return text.cast(pl.Enum(levels)).to_physical().to_numpy()


def toml_key(name: str) -> str:
    """Return a name as a key of site.toml, for a draft or for advice on what to write there."""
    import tomlkit  # most runs write neither

    return tomlkit.key(name).as_string()


def toml_value(value: str | list[str]) -> str:
    import tomlkit

    return tomlkit.item(value).as_string()
