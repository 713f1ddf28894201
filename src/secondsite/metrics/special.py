"""`scipy.special`, loaded when one of its names is first used, as in `special.expit(logits)`.

`inspect` needs this package's types, and must start without any part of SciPy.
"""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(import_module("scipy.special"), name)
