"""The types of the public functions' arguments, and the check that a call has kept to them.

This module imports no heavy library, so that the command line can show its help quickly.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date, timedelta
from functools import wraps
from numbers import Integral, Real
from os import PathLike
from types import UnionType
from typing import Any, ParamSpec, Protocol, TypeVar, Union, get_args, get_origin, runtime_checkable

from secondsite.errors import InputError, require_range, suggestion, with_article

P = ParamSpec("P")
T = TypeVar("T")

RESAMPLES, MAX_RESAMPLES = 1000, 20_000
PATHS = 100  # that a forecast simulates from each origin
MAX_SEED = 2**32 - 1
_RANGES = {"resamples": (0, MAX_RESAMPLES), "cores": (1, 1024)}  # the same in every function


class UnknownArgument(InputError, TypeError):
    """A keyword is misspelt. Python's own error for that is a `TypeError`, so this is one too."""


@runtime_checkable
class HoldsModel(Protocol):
    """A fitted learner or a run, either of which may stand in for the path of a model."""

    def model_file(self) -> Any:
        """Return the content of the model's file, as a `ModelFile`."""


Place = str | PathLike[str]
ModelSource = Place | HoldsModel
Sources = Any  # a path, a data frame or a description; or a list of them, or a dict by name
Label = str | int | float | bool
Time = float | str | date | timedelta  # into a stay, such as "13h", or on the data's own clock
Times = Time | Sequence[Time] | None
Ahead = str | timedelta | Sequence[str | timedelta] | None
Amounts = Mapping[str, float] | Sequence[str] | str | None  # by treatment, or as text: "fluids=500"

_WORDS: dict[Any, str] = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    PathLike: "a path",
    HoldsModel: "a fitted learner or a run",
    Sequence: "a list",
    Mapping: "a dict",
    dict: "a dict",
    Callable: "a function",
}


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)


def _fits(value: object, annotation: Any) -> bool:
    """NumPy's numbers count as Python's, a whole number as a number, and an array as a list."""
    kind = get_origin(annotation) or annotation
    is_bool = type(value).__name__ == "bool"
    if kind in (Any, inspect.Parameter.empty):
        return True
    if kind is bool:
        return is_bool
    if kind in (int, float):
        return isinstance(value, Integral if kind is int else Real) and not is_bool
    if kind is Sequence:
        listlike = isinstance(value, list | tuple | range | set) or getattr(value, "ndim", 0) == 1
        items = _alternatives(*get_args(annotation))
        return listlike and all(any(_fits(v, item) for item in items) for v in value)  # type: ignore[attr-defined]
    return isinstance(value, kind)


def require_type(argument: str, value: object, annotation: Any) -> None:
    """Refuse a value that is not of the annotated type."""
    kinds = _alternatives(annotation)
    if not any(_fits(value, kind) for kind in kinds):
        keys = [get_origin(kind) or kind for kind in kinds]
        words = [_WORDS[key] for key in keys if key in _WORDS] or [with_article(keys[0])]
        if "a path" in words:
            words.remove("text")
        shown = repr(value) if len(repr(value)) <= 40 else with_article(type(value))
        raise InputError(f"`{argument}` must be {' or '.join(words)}, not {shown}.")


def one_or_several(argument: str, given: Any) -> list[tuple[str | None, Any]]:
    """Return each item of an argument that takes None, one, a list or a dict, with any name."""
    if not isinstance(given, Mapping):
        each = given if isinstance(given, list | tuple) else [] if given is None else [given]
        return [(None, item) for item in each]
    if not all(isinstance(name, str) and name.strip() for name in given):
        raise InputError(f"The keys of `{argument}` are names, and must be text that is not empty.")
    if len({name.strip().casefold() for name in given}) < len(given):
        raise InputError(f"Two names in `{argument}` are nearly the same. Give distinct ones.")
    return list(given.items())


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Make a public function refuse an argument of the wrong type, or out of range, at once."""

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        signature = inspect.signature(call)
        if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
            for name in kwargs.keys() - signature.parameters.keys():
                hint = suggestion(name, [n for n in signature.parameters if n != "self"])
                raise UnknownArgument(f"{function.__name__} has no argument `{name}`. {hint}")
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            require_type(name, value, signature.parameters[name].annotation)
            if name in _RANGES:
                require_range(name, value, *_RANGES[name])
        return function(*args, **kwargs)

    return call


def documented_arguments(documented: Any) -> dict[str, str]:
    """Return the lines of each entry under `Args:` in a docstring or its owner, by name."""
    docstring = documented if isinstance(documented, str) else documented.__doc__
    section = inspect.cleandoc(docstring or "").partition("Args:\n")[2].split("\n\n")[0]
    return {found[1]: found[0] for found in re.finditer(r" {4}(\*{0,2}\w+):.*(\n {8}.*)*", section)}
