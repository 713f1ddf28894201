"""The options of `train`, for either kind of model, checked before any work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from secondsite.errors import InputError, require_choice, require_range
from secondsite.models.twin.settings import PRESETS
from secondsite.training import Recipe

Colours = tuple[float, ...] | None


@dataclass(frozen=True)
class TrainOptions:
    """One left at None comes from the incoming model if there is one, and else from the preset."""

    fragments: int = 1
    rounds: int = 1
    pooled: bool = False
    preset: str | None = None
    fisher: float | None = None
    cmp: float | None = None
    cmp_form: str | None = None
    positive: str | None = None
    by: tuple[str, ...] = ()
    epochs: int | None = None
    seed: int | None = None
    anchored: bool = True  # if not, no Fisher is estimated or used

    def __post_init__(self) -> None:
        require_range("--fragments", self.fragments, 1, 1000)
        require_range("--rounds", self.rounds, 1, 1000)
        require_choice("--preset", self.preset, PRESETS)
        require_range("--fisher", self.fisher, 0)
        require_range("--cmp", self.cmp, 0)
        require_choice("--cmp-form", self.cmp_form, ("ratio", "excess"))
        require_range("--epochs", self.epochs, 1, 10_000)
        require_range("--seed", self.seed, 0, 2**32 - 1)

    def changed(self, recipe: Recipe) -> Recipe:
        keys = ("fisher", "cmp", "cmp_form", "epochs", "seed")
        given: dict[str, Any] = {key: getattr(self, key) for key in keys}
        recipe = replace(recipe, **{key: own for key, own in given.items() if own is not None})
        return recipe if self.anchored else replace(recipe, fisher=0.0, anchored=())

    def require_preset(self, own: str) -> None:
        if self.preset not in (None, own):
            raise InputError(
                f"The --from model has the preset {own!r}, which cannot change on the way. "
                "Leave --preset out."
            )


@dataclass(frozen=True)
class BackboneOptions:
    """The options that only a classifier of photographs has."""

    backbone: str | None = None
    weights: str | None = None
    frozen: bool | None = None
    size: int | None = None
    crop: str | None = None
    mean: Colours = None
    std: Colours = None

    @classmethod
    def of(cls, **given: Any) -> "BackboneOptions":
        """From options as a user gives them."""
        paths = {key: str(given[key]) for key in ("backbone", "weights") if given.get(key)}
        given |= paths
        given |= {key: colours(f"--{key}", given.get(key)) for key in ("mean", "std")}
        return cls(**given)


def colours(option: str, given: str | Sequence[float] | None) -> Colours:
    """The three numbers of a `mean` or a `std`, from one for all colours or one for each."""
    if given is None:
        return None
    least = 0.001 if option.endswith("std") else 0.0
    try:
        values = np.array(given.split(",") if isinstance(given, str) else given, float).ravel()
    except (ValueError, TypeError, OverflowError):
        values = np.empty(0)
    if len(values) not in (1, 3) or not ((values >= least) & (values <= 1)).all():
        raise InputError(
            f"{option} must be one number or three, such as 0.5,0.5,0.5, each from {least:g} to 1; "
            f"not {given}. Divide values for pixels of 0 to 255 by 255."
        )
    return tuple(np.broadcast_to(values, 3).tolist())
