"""What a model predicts: an event, one of several classes, or several labels at once."""

from dataclasses import dataclass
from typing import Literal

Task = Literal["binary", "classes", "labels"]


@dataclass(frozen=True)
class Outcome:
    """The kind of outcome and its names.

    Labels and risks are (N, K) arrays with a column for each name, and a binary outcome has one
    name.
    """

    task: Task = "binary"
    names: tuple[str, ...] = ("event",)
