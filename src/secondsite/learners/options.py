"""The options of training, for every kind of model. They are checked before any work starts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

import numpy as np

from secondsite.errors import InputError, require_choice, require_range

if TYPE_CHECKING:
    from secondsite.training import Recipe

Preset = Literal["paper", "default"]
CmpForm = Literal["ratio", "excess"]  # as in `training`, which cannot be imported without torch
Colours = tuple[float, ...] | None  # a number for each of red, green and blue

MAX_SEED = 2**32 - 1
SMALLEST_SIZE, LARGEST_SIZE = 32, 1024  # the side of a backbone's input, in pixels
SMALLEST_STD = 0.001


@dataclass(frozen=True)
class Penalties:
    """The weights of the Fisher anchor and of the confidence penalty, and the latter's form."""

    fisher: float = 0.0
    cmp: float = 0.0
    cmp_form: CmpForm = "excess"
    optional: bool = False  # whether a model that is given none is trained in a way that needs none


@dataclass(frozen=True)
class BackboneOptions:
    """The options that only a classifier of photographs has. None leaves one to the preset."""

    backbone: str | None = None
    weights: str | None = None
    frozen: bool | None = None
    size: int | None = None
    crop: str | None = None
    mean: Colours = None
    std: Colours = None

    def __post_init__(self) -> None:
        require_range("--size", self.size, SMALLEST_SIZE, LARGEST_SIZE)
        require_choice("--crop", self.crop, ("retina", "centre", "none"))

    @classmethod
    def of(cls, **given: Any) -> Self:
        """Build them from the options as a user gives them, with paths and colours as text."""
        given |= {key: str(given[key]) for key in ("backbone", "weights") if given.get(key)}
        given["mean"] = colours("--mean", 0.0, given.get("mean"))
        given["std"] = colours("--std", SMALLEST_STD, given.get("std"))
        return cls(**given)


@dataclass(frozen=True)
class TrainOptions:
    """The options of `train`. One that is None comes from the incoming model, if there is one,
    and otherwise from the preset."""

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
    backbone: BackboneOptions = field(default_factory=BackboneOptions)
    # Set by `--epochs 0`, which keeps a checkpoint's own head: the names of its outputs, if given.
    checkpoint_classes: tuple[str, ...] | None = None
    image_model: str | None = None  # the path of the model through which a twin reads photographs

    def __post_init__(self) -> None:
        require_range("--fragments", self.fragments, 1, 1000)
        require_range("--rounds", self.rounds, 1, 1000)
        require_choice("--preset", self.preset, get_args(Preset))
        require_range("--fisher", self.fisher, 0)
        require_range("--cmp", self.cmp, 0)
        require_choice("--cmp-form", self.cmp_form, get_args(CmpForm))
        require_range("--epochs", self.epochs, 1, 10_000)
        require_range("--seed", self.seed, 0, MAX_SEED)

    @property
    def trains(self) -> bool:
        """Whether the model is trained, and not taken from a checkpoint as it is."""
        return self.checkpoint_classes is None

    def applied_to(self, recipe: "Recipe") -> "Recipe":
        """Return the recipe with the settings that these options give."""
        keys = ("fisher", "cmp", "cmp_form", "epochs", "seed")
        given: dict[str, Any] = {key: getattr(self, key) for key in keys}
        recipe = replace(recipe, **{key: own for key, own in given.items() if own is not None})
        return recipe if self.anchored else replace(recipe, fisher=0.0, anchored=())

    def require_preset(self, own: str) -> None:
        """Refuse a preset other than `own`, which is the incoming model's."""
        if self.preset not in (None, own):
            raise InputError(
                f"The --from model has the preset {own!r}, which cannot change on the way. "
                "Leave --preset out."
            )


def colours(option: str, least: float, given: str | Sequence[float] | None) -> Colours:
    """Return the three numbers of a mean or a standard deviation, from one number or from three."""
    if given is None:
        return None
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
