"""The error for anything that a user can put right, and helpers for its messages."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from math import inf


class InputError(ValueError):
    """A mistake in the data or the options, which the user can put right.

    Every public function raises this for input that it cannot use, such as a missing file, an
    unknown column, a damaged model or an option out of range. The message says where the mistake
    is, what it is and how to fix it. The command line prints the message with no traceback. It is a
    `ValueError`, so code that catches those catches it too.

    The message may quote a patient's id or a cell of the data, so read it before you share it.
    """


class TooFewPatients(InputError):
    """A site is too small for a model's file to leave it without giving its rows away."""


def listed(names: Iterable[object], most: int = 6, longest: int = 60) -> str:
    """Join names for a message, cutting a long list and any long name short."""
    texts = [str(name) for name in names]
    shown = ", ".join(t if len(t) <= longest else f"{t[: longest - 3]}..." for t in texts[:most])
    return shown if len(texts) <= most else f"{shown} and {len(texts) - most:,} more"


def suggestion(wanted: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or else lists the known names."""
    names = {name.casefold(): name for name in known}
    if nearest := get_close_matches(wanted.casefold(), names, n=1):
        return f"Did you mean {names[nearest[0]]!r}?"
    return f"Found: {listed(names.values(), most=10)}."


def require_range(option: str, value: float | None, least: float, most: float = inf) -> None:
    """Refuse a numeric option outside its range. None stands for the default."""
    if value is not None and not (least <= value <= most and value < inf):
        wanted = f"between {least:,} and {most:,}" if most < inf else f"a number from {least:,} up"
        raise InputError(f"{option} must be {wanted}, not {value}.")


def require_choice(option: str, value: str | None, choices: Collection[str]) -> None:
    """Refuse an option that is none of its choices. None stands for the default."""
    if value is not None and value not in choices:
        raise InputError(f"{option} must be {' or '.join(choices)}, not {value!r}.")
