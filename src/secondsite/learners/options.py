"""The settings of each learner, with their defaults, their meaning and their checks.

A setting is written only here. The learner's constructor, `train_twin` and its siblings, the flags
of the command line and the keys of a study are all derived from these classes. This module imports
no heavy library, so that the command line can show its help quickly.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral
from os import PathLike
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal, Self, TypeVar, get_args

from secondsite.arguments import (
    MAX_SEED,
    Label,
    ModelSource,
    Place,
    documented_arguments,
    require_type,
)
from secondsite.errors import InputError, listed, require_choice, require_range, suggestion

Preset = Literal["paper", "default"]
CmpForm = Literal["ratio", "excess"]  # as in `training`, which cannot be imported without torch
F = TypeVar("F", bound=Callable[..., Any])
R = TypeVar("R")

SMALLEST_SIZE, LARGEST_SIZE = 32, 1024  # the side of a backbone's input, in pixels
LEAST_CROP_PCT, MOST_CROP_PCT = 0.25, 1.5  # a few of timm's models have over 1
SMALLEST_STD = 0.001
LARGEST_LAYER = 4096
MOST_PENALTY, MOST_IMPUTATIONS = 10**12, 200
TWIN_SIZES = ("width", "state", "memory", "decoding")
RECIPE_SETTINGS = ("fisher", "cmp", "cmp_form", "epochs", "learning_rate", "seed")


@dataclass(frozen=True)
class Penalties:
    """The weights of the Fisher anchor and of the confidence penalty, and the latter's form."""

    fisher: float = 0.0
    cmp: float = 0.0
    cmp_form: CmpForm = "excess"
    optional: bool = False  # whether a model that is given none is trained in a way that needs none


# These classes leave `==` and `repr` alone, since scikit-learn's estimators inherit from them.
@dataclass(kw_only=True, eq=False, repr=False)
class TrainOptions:
    """The settings that every learner has.

    Args:
        fragments: The number of fragments, by patient, into which each site's training part is cut.
        pooled: Whether to train on all sites' data at once, as a baseline.
        positive: The label that stands for the event, if the labels are not 0 and 1. For
            photographs it may be a cut of grades, such as ">=2".
        threshold: The risk at or above which an alarm is raised, such as 0.2. The model keeps it.
            By default one is chosen on the development data.
        seed: The seed of the training and, for a new model, of the split.
    """

    kind: ClassVar[str]  # the learner's name in a command, in a study and in its model's file
    model_path: ClassVar[str]  # of its model's class, which is imported only when it is needed
    module_names: ClassVar[tuple[str, ...]] = ()  # the user's code that `load` may need again
    rounds, device = 1, "cpu"  # only a neural network has these as settings

    fragments: int = 1
    pooled: bool = False
    positive: Label | None = None
    threshold: float | None = None
    seed: int | None = None

    @classmethod
    def model_class(cls) -> Any:
        """Import and return the class of the model that this learner trains."""
        return resolve_name(cls.model_path)

    @property
    def name(self) -> str:
        """What a report calls the learner."""
        return self.kind

    @property
    def settings(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def modules(self) -> dict[str, Any]:
        """The settings that are the user's own code, which no file can hold."""
        return {name: value for name, value in self.settings.items() if callable(value)}

    @property
    def trains(self) -> bool:
        """Whether the model is trained, and not taken from a checkpoint as it is."""
        return True

    def checked(self) -> Self:
        """Return a copy whose values are in their plain form, or refuse a setting."""
        plain: dict[str, Any] = {}
        for field in fields(self):
            require_type(field.name, value := getattr(self, field.name), field.type)
            value = str(value) if isinstance(value, PathLike) else value
            plain[field.name] = value.tolist() if hasattr(value, "tolist") else value
        copy = replace(self, **plain)
        copy._check()
        return copy

    def _check(self) -> None:
        require_range("fragments", self.fragments, 1, 1000)
        require_range("seed", self.seed, 0, MAX_SEED)
        if self.threshold is not None and not 0 < self.threshold < 1:
            raise InputError(
                f"`threshold` must be a risk above 0 and under 1, such as 0.2 for 20%; not "
                f"{self.threshold}."
            )
        self.positive = None if self.positive is None else str(self.positive)


@dataclass(kw_only=True, eq=False, repr=False)
class RegressionOptions(TrainOptions):
    """The settings of a regression.

    Args:
        formula: The terms of a cohort's regression, such as `"rcs(age, 4) + log(creat) + sex"`.
            A plain name is a straight line or a category, and "." stands for every other
            predictor. By default, each predictor enters, and a number does as a spline.
        penalty: The weight of the ridge penalty. With "auto", the data choose it. With 0, the fit
            is that of maximum likelihood.
        imputations: How many times a cohort's missing values are imputed, for Rubin's rules. By
            default each is imputed once, from the patient's other predictors.
    """

    kind = "regression"
    model_path = "secondsite.learners.regression.model:RegressionModel"

    formula: str | None = None
    penalty: float | str = "auto"
    imputations: int | None = None

    def _check(self) -> None:
        super()._check()
        if self.penalty != "auto":
            try:
                self.penalty = float(self.penalty)
            except (ValueError, OverflowError):
                raise InputError(
                    f'`penalty` must be a number or "auto", not {str(self.penalty)[:40]!r}.'
                ) from None
            require_range("penalty", self.penalty, 0, MOST_PENALTY)
        require_range("imputations", self.imputations, 2, MOST_IMPUTATIONS)


@dataclass(kw_only=True, eq=False, repr=False)
class TreesOptions(TrainOptions):
    """The settings of a committee of trees."""

    kind = "trees"
    model_path = "secondsite.learners.trees.model:TreesModel"


@dataclass(kw_only=True, eq=False, repr=False)
class ScikitLearnOptions(TrainOptions):
    """The settings of a user's own classifier.

    Args:
        classifier: Any scikit-learn classifier or pipeline. Copies of it are fitted.
    """

    kind = "scikit-learn"
    model_path = "secondsite.learners.scikit_learn:ScikitLearnModel"

    classifier: Any = None

    @property
    def name(self) -> str:
        *_, (_, last) = getattr(self.classifier, "steps", [("", self.classifier)])
        return type(last).__name__


@dataclass(kw_only=True, eq=False, repr=False)
class NetworkOptions(TrainOptions):
    """The settings of a neural network. One that is None comes from the model that is trained
    further, if there is one, and otherwise from the preset.

    Args:
        rounds: How many times the model is trained at every site or fragment in turn.
        preset: "default" for the recommended settings, or "paper" for the published method's.
        fisher: The weight of the Fisher anchor, which limits forgetting. 0 turns it off.
        cmp: The weight of the penalty on confident mistakes (CMP). 0 turns it off.
        cmp_form: The form of that penalty, "ratio" or "excess".
        epochs: The most passes over a site's data each time that it is trained on. Giving it
            turns off the default twin's short schedule for large sites.
        learning_rate: The learning rate of AdamW.
        device: Where to compute: "cpu", "cuda", "mps", or "auto" for a GPU if there is one.
    """

    fewest_epochs: ClassVar[int] = 1

    rounds: int = 1
    preset: str | None = None
    fisher: float | None = None
    cmp: float | None = None
    cmp_form: str | None = None
    epochs: int | None = None
    learning_rate: float | None = None
    device: str = "auto"

    def _check(self) -> None:
        super()._check()
        require_range("rounds", self.rounds, 1, 1000)
        require_choice("preset", self.preset, get_args(Preset))
        require_range("fisher", self.fisher, 0)
        require_range("cmp", self.cmp, 0)
        require_choice("cmp_form", self.cmp_form, get_args(CmpForm))
        require_range("epochs", self.epochs, self.fewest_epochs, 10_000)
        require_range("learning_rate", self.learning_rate, 1e-9, 1)

    def applied_to(self, recipe: R) -> R:
        """Return a `Recipe` with the settings that are given here."""
        given = {k: value for k in RECIPE_SETTINGS if (value := getattr(self, k)) is not None}
        if not self.trains:
            del given["epochs"]
        if "epochs" in given:
            given["large"] = 0  # which would choose the epochs of a large site
        return replace(recipe, **given)  # type: ignore[type-var]

    def require_unchanged(self, **fixed: object) -> None:
        """Refuse settings that differ from those of the model that is trained further."""
        if other := [
            f"`{k}`" for k, value in fixed.items() if getattr(self, k) not in (None, value)
        ]:
            raise InputError(
                f"The model in `from_model` brings its own {listed(other)}, which cannot change "
                "on the way. Leave that out."
            )


@dataclass(kw_only=True, eq=False, repr=False)
class TwinOptions(NetworkOptions):
    """The settings of a twin.

    Args:
        width: The width of the encoder's hidden layer. In Python, `encoder` replaces that layer.
        state: The size of the state, which is the encoder's output.
        memory: The size of the transition's output, which is the GRU's hidden state.
        decoding: The width of the decoder's hidden layer.
        image_model: The image model through which the twin reads the photographs of visits. By
            default it reads them with a frozen DINOv2.
        encoder: In Python, a function of `(inputs, state)` that returns a torch module to take the
            encoder's place. It turns rows of shape (N, inputs) into (N, state).
        transition: In Python, a function of `(inputs, memory)` that returns a torch module to take
            the GRU's place. It turns (stays, steps, inputs) into (stays, steps, memory), and no
            step may read a later one.
    """

    kind = "twin"
    model_path = "secondsite.learners.twin.model:TwinModel"
    module_names = ("encoder", "transition")

    width: int | None = None
    state: int | None = None
    memory: int | None = None
    decoding: int | None = None
    image_model: ModelSource | None = None
    encoder: Callable[..., Any] | None = None
    transition: Callable[..., Any] | None = None

    def _check(self) -> None:
        super()._check()
        for name in TWIN_SIZES:
            require_range(name, getattr(self, name), 1, LARGEST_LAYER)


@dataclass(kw_only=True, eq=False, repr=False)
class ImageOptions(NetworkOptions):
    """The settings of a classifier of photographs.

    Args:
        backbone: The network that extracts features: a timm name, a Hugging Face repository, or a
            checkpoint's file or folder. In Python it may be a timm module.
        weights: A file of weights, or "random", in place of the pretrained ones.
        frozen: Whether the backbone is left as it is, so that only the last layer is trained. By
            default it is, unless a backbone or the paper's preset is named.
        size: The side of the network's input, in pixels.
        crop: "retina" crops each picture to the retina, "disc" to the optic disc for glaucoma,
            and "centre" to its centre as RETFound does. "none" stretches it to a square, and
            "border" pads it to one. The default is "retina", but "disc" for a frozen ViT whose
            first site has crops of the disc, and with 0 epochs what the checkpoint publishes.
        crop_pct: The share of the resized picture's side that is kept, as in timm: 0.875 resizes to
            256 pixels and keeps the middle 224. It makes "centre" the default crop.
        mean: What is subtracted from pixels that run from 0 to 1: one number, or one for each
            colour. The default is the backbone's.
        std: What they are then divided by, in the same form.
        classes: With 0 epochs, a checkpoint keeps its own classifier and is not trained. These are
            then the labels that its outputs stand for, in its order.
    """

    kind = "images"
    model_path = "secondsite.learners.images.model:ImageModel"
    module_names = ("backbone",)
    fewest_epochs = 0

    backbone: Place | Callable[..., Any] | None = None
    weights: Place | None = None
    frozen: bool | None = None
    size: int | None = None
    crop: str | None = None
    crop_pct: float | None = None
    mean: str | float | Sequence[float] | None = None
    std: str | float | Sequence[float] | None = None
    classes: str | Sequence[Label] | None = ()

    @property
    def trains(self) -> bool:
        return self.epochs != 0

    def _check(self) -> None:
        super()._check()
        require_range("size", self.size, SMALLEST_SIZE, LARGEST_SIZE)
        require_choice("crop", self.crop, ("retina", "disc", "centre", "none", "border"))
        require_range("crop_pct", self.crop_pct, LEAST_CROP_PCT, MOST_CROP_PCT)
        if self.crop_pct and self.crop in ("retina", "disc"):
            raise InputError(
                f"`crop_pct` keeps the middle of a picture, and `crop={self.crop!r}` keeps the "
                f"whole {self.crop} wherever it lies. Leave one of them out."
            )
        self.mean = _colours("mean", self.mean, 0.0)
        self.std = _colours("std", self.std, SMALLEST_STD)
        if self.classes and self.trains:
            raise InputError(
                "`classes` names a checkpoint's outputs, for `epochs=0`. Leave it out."
            )
        named = self.classes.split(",") if isinstance(self.classes, str) else self.classes
        self.classes = tuple(map(str, named or ())) if self.classes else ()
        self.pooled |= not self.trains  # its threshold is chosen at all the sites at once


def _colours(name: str, given: Any, least: float) -> tuple[float, ...] | None:
    """Return the three numbers of a mean or a standard deviation, from one number or from three."""
    if given is None:
        return None
    each = given.split(",") if isinstance(given, str) else given
    try:
        values = tuple(map(float, [each] if isinstance(each, float | Integral) else each))
    except (ValueError, OverflowError):
        values = ()
    if len(values) not in (1, 3) or not all(least <= value <= 1 for value in values):
        raise InputError(
            f"`{name}` must be one number or three, such as 0.5,0.5,0.5, each from {least:g} to 1; "
            f"not {given}. Divide values for pixels of 0 to 255 by 255."
        )
    return values * (3 // len(values))


# The learners that have a name. A model's file names its kind in the same way.
LEARNERS: dict[str, type[TrainOptions]] = {
    options.kind: options
    for options in (RegressionOptions, TreesOptions, TwinOptions, ImageOptions)
}


def options_of(learner: Any, **settings: Any) -> TrainOptions:
    """Return the checked settings of a learner, with `settings` in place of its own.

    The learner is a name, one of our learners, or any scikit-learn classifier. It is not changed.
    """
    if isinstance(learner, str):
        if learner not in LEARNERS:
            raise InputError(f"There is no learner {learner!r}. {suggestion(learner, LEARNERS)}")
        options = LEARNERS[learner]()
    elif isinstance(learner, TrainOptions):  # a fitted learner leaves its model behind
        plain = next(base for base in type(learner).__mro__ if "kind" in vars(base))
        options = plain(**learner.settings)
    elif hasattr(learner, "get_params") and not inspect.isclass(learner):
        options = ScikitLearnOptions(classifier=learner)
    else:
        shown = f"the class {learner.__name__}" if inspect.isclass(learner) else repr(learner)[:40]
        raise InputError(
            "A learner is one such as Twin(), a scikit-learn classifier such as "
            f"LogisticRegression(), or one of the names {listed(LEARNERS)}; not {shown}."
        )
    usual = {
        name: default for kind in LEARNERS.values() for name, default in kind().settings.items()
    }
    if unknown := settings.keys() - usual.keys() - options.settings.keys():
        name = min(unknown)
        raise InputError(f"`{name}` is not a setting. {suggestion(name, options.settings)}")
    if unused := [
        f"`{name}`"
        for name, value in settings.items()
        if name not in (*options.settings, "device") and not _asks_nothing(value, usual[name])
    ]:
        raise InputError(
            f"The learner {options.kind} has no use for {listed(unused)}. Leave it out."
        )
    given = {name: value for name, value in settings.items() if name in options.settings}
    return replace(options, **given).checked()


def _asks_nothing(value: object, default: object) -> bool:
    """Return whether another learner's setting is at its default, or turns a penalty off."""
    return isinstance(value, str | int | float | tuple | None) and value in (default, 0, "default")


def setting_docs(*kinds: type[TrainOptions]) -> dict[str, str]:
    """Return the docstring's entry for each setting of these learners."""
    bases = (base for kind in kinds for base in reversed(kind.__mro__))
    return {name: entry for base in bases for name, entry in documented_arguments(base).items()}


def with_settings_of(*kinds: type[TrainOptions]) -> Callable[[F], F]:
    """Spell out a function's `**settings`, in its signature and its docstring."""

    def spelled_out(function: F) -> F:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        settings = {
            field.name: inspect.Parameter(
                field.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=field.default,
                annotation=field.type,
            )
            for kind in kinds
            for field in fields(kind)
            if field.name not in signature.parameters
        }
        vars(function)["__signature__"] = signature.replace(parameters=[*named, *settings.values()])
        if placeholder := documented_arguments(function).get("**settings"):  # not with python -OO
            entries = "\n".join(setting_docs(*kinds)[name] for name in settings)
            function.__doc__ = inspect.cleandoc(str(function.__doc__)).replace(placeholder, entries)
        return function

    return spelled_out
