"""Read STUDY.toml, which says what is compared and on which sites. See docs/studies.md."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from secondsite.errors import InputError, suggestion
from secondsite.learners.base import Learner
from secondsite.learners.options import (
    LARGEST_SIZE,
    MAX_SEED,
    SMALLEST_SIZE,
    SMALLEST_STD,
    BackboneOptions,
    CmpForm,
    Colours,
    Preset,
    TrainOptions,
    colours,
)
from secondsite.learners.registry import trainable_class
from secondsite.sites.photos.framing import Crop
from secondsite.sites.photos.photos import Photos
from secondsite.sites.records.settings import StrictSettings
from secondsite.sites.records.stays import Stays
from secondsite.sites.settings_file import read_toml, validated

Weight = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]
Count = Annotated[int, Field(ge=1, le=1000, strict=True)]
Seed = Annotated[int, Field(ge=0, le=MAX_SEED)]
Sites = Annotated[
    tuple[Any, ...],  # paths, tables of settings or data frames
    BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
]
CalibrationKind = Literal["preset", "none", "temperature"]

PENALTIES = {  # those that each of these variants turns on
    "no-penalty": (),
    "temperature": (),
    "fisher": ("fisher",),
    "cmp": ("cmp",),
    "both": ("fisher", "cmp"),
}
POOLED_BASELINES = {
    "logistic": "secondsite.experiments.baselines:PooledLogistic",
    "lightgbm": "secondsite.experiments.baselines:PooledTrees",
}
BASELINES = {"gru": "secondsite.learners.twin.plain_gru:PlainGru", **POOLED_BASELINES}
OTHER_KINDS = ("regression", "trees")  # each is a variant too, to set beside the scenario's model
BUILT_IN = ("preset", *PENALTIES, "pooled", "alone", *BASELINES, *OTHER_KINDS)
BACKBONE_SETTINGS = {field.name for field in fields(BackboneOptions)}
MAX_SEEDS = 100
UNUSED_WEIGHT = 1.0  # of a penalty that a variant turns on, and the preset has off


def _seeds(given: object) -> object:
    """Turn a count into that many seeds from 0. A list is left as it is."""
    if not isinstance(given, Integral):
        return given
    if not 1 <= int(given) <= MAX_SEEDS:
        raise ValueError(f"give a count from 1 to {MAX_SEEDS}, or a list such as [{given}]")
    return tuple(range(given))


class VariantSettings(StrictSettings):
    """The settings that a variant may change."""

    preset: Preset = "default"
    fisher: Weight | None = None
    cmp: Weight | None = None
    cmp_form: CmpForm | None = None
    rounds: Count = 1
    epochs: Count | None = None
    calibration: CalibrationKind = "preset"


class Custom(VariantSettings):
    """A user's own variant, which is like a built-in one but for these settings."""

    like: str = "preset"


class Scenario(VariantSettings):
    """One comparison of variants on one set of sites."""

    model: Annotated[str, AfterValidator(lambda kind: trainable_class(kind).kind)] = "twin"
    sites: Sites = ()
    external: Sites = ()
    positive: str | None = None
    fragments: Count = 1
    orders: Literal["given", "reversed", "all"] | tuple[tuple[str, ...], ...] = "given"
    leave_one_out: bool = False
    seeds: Annotated[tuple[Seed, ...], BeforeValidator(_seeds)] = (0, 1, 2, 3, 4)
    variants: tuple[str, ...] = ("no-penalty", "fisher", "cmp", "both")
    custom: dict[str, Custom] = Field(default_factory=dict)
    resamples: Annotated[int, Field(ge=20, le=20_000, strict=True)] = 500
    backbone: str | None = None
    weights: str | None = None
    frozen: bool | None = None
    size: Annotated[int, Field(ge=SMALLEST_SIZE, le=LARGEST_SIZE, strict=True)] | None = None
    crop: Crop | None = None
    mean: Annotated[Colours, BeforeValidator(partial(colours, "the mean", 0.0))] = None
    std: Annotated[Colours, BeforeValidator(partial(colours, "the std", SMALLEST_STD))] = None

    @property
    def backbone_options(self) -> BackboneOptions:
        return BackboneOptions(**self.model_dump(include=BACKBONE_SETTINGS))


@dataclass(frozen=True)
class Method:
    """How a model is trained. Variants with the same method share their training."""

    kind: str  # the scenario's model, or one of BASELINES
    pooled: bool = True
    preset: str = "default"
    fisher: float | None = 0.0  # None, in both, for a model that is trained without any penalties
    cmp: float | None = 0.0
    cmp_form: CmpForm | None = None
    rounds: int = 1
    epochs: int | None = None


@dataclass(frozen=True)
class Variant:
    """One row of a study's table."""

    name: str
    method: Method
    alone: bool  # whether each fragment gets a model of its own
    calibration: CalibrationKind


def read_study(given: Any) -> tuple[str, Path, dict[str, Scenario]]:
    """Return the title, the folder that paths count from, and the scenarios of a file or a dict.

    A study that lists no scenario is itself one, with an empty name.
    """
    if isinstance(given, Mapping):
        source, folder, settings = "The study", Path(), dict(given)
    else:
        source, folder, settings = str(given), Path(given).parent, read_toml(Path(given), ())
    title, each = str(settings.pop("title", "Study")), settings.pop("scenarios", None) or {"": {}}
    if not isinstance(each, dict) or not all(isinstance(own, dict) for own in each.values()):
        raise InputError(f"{source}: give each scenario a heading, as in [scenarios.NAME].")
    scenarios = {}
    for name, own in each.items():
        place = f"{source}, scenario {name}" if name else source
        scenarios[name] = validated(place, settings | own, Scenario, Custom, "studies.md")
        if scenarios[name].model in OTHER_KINDS and "variants" not in settings | own:
            scenarios[name] = scenarios[name].model_copy(update={"variants": ("preset", "pooled")})
        _require_sound(place, scenarios[name])
    return title, folder, scenarios


def _require_sound(place: str, scenario: Scenario) -> None:
    """Refuse settings that are valid one by one, but make no study together."""
    data_type = trainable_class(scenario.model).data_type
    for key, listing in (("seeds", scenario.seeds), ("variants", scenario.variants)):
        if not listing or len(set(listing)) < len(listing):
            raise InputError(f"{place}: {key} must list at least one, and none twice.")
    if not scenario.sites:
        raise InputError(f'{place} names no site. Add sites = ["north", "south"].')
    if clash := [name for name in scenario.custom if name in BUILT_IN]:
        raise InputError(f"{place}: {clash[0]} is a built-in variant. Give yours another name.")
    for name in scenario.variants:
        custom = scenario.custom.get(name)
        like, known = (custom.like, BUILT_IN) if custom else (name, (*BUILT_IN, *scenario.custom))
        if like not in BUILT_IN:
            raise InputError(f"{place}: there is no variant {like!r}. {suggestion(like, known)}")
        if like in (*BASELINES, *OTHER_KINDS) and data_type is not Stays:
            raise InputError(f"{place}: the variant {like} is for stays. Leave it out.")
        if PENALTIES.get(like) and scenario.model in OTHER_KINDS:
            raise InputError(f"{place}: the variant {like} is for a twin or images. Leave it out.")
    of_images = scenario.model_fields_set & BACKBONE_SETTINGS
    if of_images and data_type is not Photos:
        raise InputError(f'{place}: {min(of_images)} is for photographs. Add model = "images".')


def learner_class(kind: str) -> type[Learner]:
    """Return the class of a study's baseline, or of a kind of model that can be trained."""
    return resolve_name(BASELINES[kind]) if kind in BASELINES else trainable_class(kind)


def train_options(scenario: Scenario, method: Method, seed: int) -> TrainOptions:
    """Return the options with which `train` would make the same model."""
    own = {name: value for name, value in vars(method).items() if name != "kind"}
    return TrainOptions(scenario.fragments, seed=seed, backbone=scenario.backbone_options, **own)


def variant_of(scenario: Scenario, name: str) -> Variant:
    """Work out how a built-in or a custom variant is trained and calibrated in this scenario."""
    custom = scenario.custom.get(name, Custom(like=name))
    own = scenario.model_copy(update=custom.model_dump(exclude_unset=True, exclude={"like"}))
    like = custom.like
    scaled = like == "temperature" and "calibration" not in custom.model_fields_set
    calibration = "temperature" if scaled else own.calibration
    if like in (*POOLED_BASELINES, *OTHER_KINDS):
        return Variant(name, Method(like, like in POOLED_BASELINES), False, calibration)
    kind = like if like in BASELINES else own.model
    options = TrainOptions(preset=own.preset, backbone=own.backbone_options)
    usual = learner_class(kind).preset_penalties(options)

    def weight(key: str) -> float:
        given, preset = getattr(own, key), getattr(usual, key)
        if like not in PENALTIES or key in custom.model_fields_set:
            return preset if given is None else given
        if key not in PENALTIES[like]:
            return 0.0
        return (preset or UNUSED_WEIGHT) if given is None else given

    fisher, cmp = weight("fisher"), weight("cmp")
    form = (own.cmp_form or usual.cmp_form) if cmp else None
    method = Method(kind, like == "pooled", own.preset, fisher, cmp, form, own.rounds, own.epochs)
    asked = like in PENALTIES or (own.fisher, own.cmp, own.cmp_form) != (None, None, None)
    if usual.optional and not asked:
        method = replace(method, fisher=None, cmp=None)
    return Variant(name, method, like == "alone", calibration)
