"""Names as every kind of site has them: their usual forms, and their different spellings."""

import unicodedata
from typing import Any

import polars as pl

PATIENT_NAMES = ("patient", "patient_id", "patientid", "subject", "subject_id", "person_id", "mrn")


def normalised(value: Any) -> Any:
    """Return text, or all the text in lists and dicts, in Unicode's composed form (NFC).

    An accent can also be stored apart from its letter, which looks the same but compares unequal.
    So does a space that does not break, which becomes a plain one.
    """
    if isinstance(value, dict):
        return {normalised(key): normalised(own) for key, own in value.items()}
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
