"""STUDY.toml: what is compared, on which sites. See docs/studies.md."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from secondsite.data.photos.framing import Crop
from secondsite.data.stays.description import StrictSettings, read_toml, validated
from secondsite.errors import InputError, suggestion
from secondsite.models.options import BackboneOptions, Colours, colours
from secondsite.models.twin.settings import PRESETS
from secondsite.training import Recipe
from secondsite.training.recipe import CmpForm

Weight = Annotated[float, Field(ge=0, allow_inf_nan=False, strict=True)]
Count = Annotated[int, Field(ge=1, le=1000, strict=True)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Sites = Annotated[
    tuple[Any, ...],  # paths, tables of settings or data frames
    BeforeValidator(lambda given: given if isinstance(given, list | tuple) else [given]),
]
Scaling = Literal["preset", "none", "temperature"]

PENALTIES = {"no-penalty": "", "temperature": "", "fisher": "f", "cmp": "c", "both": "fc"}
BASELINES = ("gru", "logistic", "lightgbm")
BUILT_IN = ("preset", *PENALTIES, "pooled", "alone", *BASELINES)
OF_IMAGES = {field.name for field in fields(BackboneOptions)}
MAX_SEEDS = 100
UNUSED_WEIGHT = 1.0  # of a penalty that a variant turns on, and the preset has off


def _seeds(given: object) -> object:
    if not isinstance(given, Integral):
        return given
    if not 1 <= int(given) <= MAX_SEEDS:
        raise ValueError(f"give a count from 1 to {MAX_SEEDS}, or a list such as [{given}]")
    return tuple(range(given))


class VariantSettings(StrictSettings):
    """What a variant may change."""

    preset: Literal["default", "paper"] = "default"
    fisher: Weight | None = None
    cmp: Weight | None = None
    cmp_form: CmpForm | None = None
    rounds: Count = 1
    epochs: Count | None = None
    calibration: Scaling = "preset"


class Custom(VariantSettings):
    like: str = "preset"


class Scenario(VariantSettings):
    model: Literal["twin", "images"] = "twin"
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
    size: Annotated[int, Field(ge=32, le=1024, strict=True)] | None = None
    crop: Crop | None = None
    mean: Annotated[Colours, BeforeValidator(partial(colours, "the mean"))] = None
    std: Annotated[Colours, BeforeValidator(partial(colours, "the std"))] = None


@dataclass(frozen=True)
class Method:
    """How a model is trained. Variants that come to the same are trained once."""

    kind: str  # the scenario's model, or one of BASELINES
    pooled: bool = True
    preset: str = "default"
    fisher: float = 0.0
    cmp: float = 0.0
    cmp_form: CmpForm | None = None
    rounds: int = 1
    epochs: int | None = None


@dataclass(frozen=True)
class Variant:
    name: str
    method: Method
    alone: bool
    calibration: Scaling


def read_study(given: Any) -> tuple[str, Path, dict[str, Scenario]]:
    """From a file or a dict: the title, the folder that paths count from, and the scenarios.
    A study without any is one, with no name."""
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
        _require_sound(place, scenarios[name])
    return title, folder, scenarios


def _require_sound(place: str, scenario: Scenario) -> None:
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
        if like in BASELINES and scenario.model == "images":
            raise InputError(f"{place}: the variant {like} is for stays. Leave it out.")
    of_images = scenario.model_fields_set & OF_IMAGES
    if of_images and scenario.model != "images":
        raise InputError(f'{place}: {min(of_images)} is for photographs. Add model = "images".')


def _usual_penalties(scenario: Scenario) -> Recipe:
    if scenario.model == "twin":
        return PRESETS[scenario.preset].recipe
    from secondsite.models.images.settings import is_frozen, usual_penalties  # it needs the extra

    return usual_penalties(is_frozen(scenario.preset, scenario.backbone, scenario.frozen))


def variant_of(scenario: Scenario, name: str) -> Variant:
    custom = scenario.custom.get(name, Custom(like=name))
    own = scenario.model_copy(update=custom.model_dump(exclude_unset=True, exclude={"like"}))
    like, usual = custom.like, _usual_penalties(own)
    scaled = like == "temperature" and "calibration" not in custom.model_fields_set
    calibration = "temperature" if scaled else own.calibration
    if like in ("logistic", "lightgbm"):
        return Variant(name, Method(like), False, calibration)

    def weight(key: str) -> float:
        given, preset = getattr(own, key), getattr(usual, key)
        if like not in PENALTIES or key in custom.model_fields_set:
            return preset if given is None else given
        return (preset or UNUSED_WEIGHT if given is None else given) * (key[0] in PENALTIES[like])

    cmp, kind = weight("cmp"), "gru" if like == "gru" else own.model
    form = (own.cmp_form or usual.cmp_form) if cmp else None
    method = Method(
        kind, like == "pooled", own.preset, weight("fisher"), cmp, form, own.rounds, own.epochs
    )
    return Variant(name, method, like == "alone", calibration)
