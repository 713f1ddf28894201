"""Find the patient in a file name that marks an eye, such as `17_left.jpg` or `17_r2.jpg`."""

import re
from collections.abc import Sequence

# These mean an eye wherever they stand as a word.
_CLEAR_MARKS = (
    "left|right|od|os",  # English and Latin
    "oi|izquierd[oa]|derech[oa]",  # Spanish
    "oe|esquerd[oa]|direit[oa]",  # Portuguese
    "og|gauche|droite?",  # French
    "links|linkes|rechts|rechtes",  # German and Dutch
    "sinistro|destro",  # Italian
    "左|右|좌안|우안",  # Chinese, Japanese and Korean
)
# These have other meanings too, as the r of a run or a rotation does.
_SHORT_PAIRS = (
    ("l", "r"),
    ("le", "re"),
    ("lt", "rt"),
    ("la", "ra"),
    ("li", "re"),
    ("izq", "der"),
    ("esq", "dir"),
    ("sx", "dx"),
)
_LETTER = r"[a-z\u00c0-\u024f]"
# A word also begins or ends where the letter case changes, as in "eyeLeft" and "ODmacula".
_NEW_CASE = r"(?-i:(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[a-z]))"


def _word(marks: str) -> str:
    return rf"(?:(?<!{_LETTER})|{_NEW_CASE})(?:{marks})(?:(?!{_LETTER})|{_NEW_CASE})"


def patients_in_names(names: Sequence[str]) -> list[str | None]:
    """Return what stands before the mark for an eye in each file name, or None if it has no mark.

    The patient's part must hold a digit, and anything may follow the mark. A mark that is short, or
    is joined to other letters, counts only if the names hold that of the other eye too.
    """
    found = _before(_word("|".join(_CLEAR_MARKS)), names)
    doubtful = [(_word(left), _word(right)) for left, right in _SHORT_PAIRS]
    joined = rf"left|(?-i:OS)(?!{_LETTER})", rf"right|(?-i:OD)(?!{_LETTER})"
    for pair in [*doubtful, joined]:
        if all(found):
            break
        if all(any(_before(mark, names)) for mark in pair):
            either = _before("|".join(pair), names)
            found = [first or second for first, second in zip(found, either, strict=True)]
    return found


def _before(mark: str, names: Sequence[str]) -> list[str | None]:
    """Return the part of each name before the first match of `mark` that follows a digit."""
    pattern = re.compile(rf"(\D*\d.*?)[ _.(\[-]*(?:{mark})", re.IGNORECASE)
    return [match[1].lower() if match else None for match in map(pattern.match, names)]
