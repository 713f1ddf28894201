"""The error for anything that a user can put right, and helpers for its messages."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from importlib.util import find_spec
from math import inf

ONNX_MODULES = ("onnx", "onnxscript", "onnxruntime")  # those of the extra `onnx`


class InputError(ValueError):
    """A mistake in the data or the options, which the user can put right.

    Every public function raises this for input that it cannot use, such as a missing file, an
    unknown column, a damaged model or an option out of range. The message says where the mistake
    is, what it is and how to fix it. The command line prints the message with no traceback. It is a
    `ValueError`, so code that catches those catches it too.

    The message names an argument in backticks, as `out` or `force=True`. The command line shows the
    matching flag in its place.

    The message may quote a patient's id or a cell of the data, so read it before you share it.
    """


class TooFewPatients(InputError):
    """A site is too small for a model's file to leave it without giving its rows away."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether torch has run out of memory, for which only CUDA has a class."""
    text = str(error).lower()
    signs = "out of memory", "can't allocate memory", "alloc_failed"
    return isinstance(error, RuntimeError) and any(sign in text for sign in signs)


def listed(names: Iterable[object], most: int = 6, longest: int = 60) -> str:
    """Join names for a message, cutting a long list and any long name short."""
    texts = [str(name) for name in names]
    shown = ", ".join(t if len(t) <= longest else f"{t[: longest - 3]}..." for t in texts[:most])
    return shown if len(texts) <= most else f"{shown} and {len(texts) - most:,} more"


def with_article(kind: type) -> str:
    """Return a type's name with its article, as in "a DataFrame" or "an int"."""
    return f"{'an' if kind.__name__[0] in 'aeioAEIO' else 'a'} {kind.__name__}"


def suggestion(wanted: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest known name, or else lists the known names."""
    names = {name.casefold(): name for name in known if name.isprintable()}
    if nearest := get_close_matches(wanted.casefold(), names, n=1):
        return f"Did you mean {names[nearest[0]]!r}?"
    return f"Found: {listed(names.values(), most=10)}."


def require_range(argument: str, value: float | None, least: float, most: float = inf) -> None:
    """Refuse a numeric argument outside its range. None stands for the default."""
    if value is not None and not (least <= value <= most and value < inf):
        wanted = f"between {least:,} and {most:,}" if most < inf else f"a number from {least:,} up"
        raise InputError(f"`{argument}` must be {wanted}, not {value}.")


def require_choice(argument: str, value: str | None, choices: Collection[str]) -> None:
    """Refuse an argument that is none of its choices. None stands for the default."""
    if value is not None and value not in choices:
        raise InputError(f"`{argument}` must be {' or '.join(choices)}, not {value!r}.")


def require_extra(extra: str, *modules: str) -> None:
    """Raise an error that says how to install `extra`, if any of `modules` is missing."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise InputError(
            f"This needs {listed(missing)}, from the extra {extra!r}. In the clone of secondsite, "
            f"run: pip install '.[{extra}]'. For a wheel, put its path in place of the dot."
        )
