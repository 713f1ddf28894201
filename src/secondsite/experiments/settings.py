"""Read STUDY.toml, which says what is compared, and its sites. See docs/guides/studies.md."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, create_model

from secondsite.arguments import MAX_SEED
from secondsite.datasets.simulated_stays import EFFECTS, HOSPITALS, Noise, run_cohort
from secondsite.errors import InputError, listed, suggestion
from secondsite.learners.card import Card
from secondsite.learners.development import RunSites, read_run_sites
from secondsite.learners.options import (
    LEARNERS,
    NetworkOptions,
    TrainOptions,
    TwinOptions,
    options_of,
)
from secondsite.sites.records.stays import Stays
from secondsite.sites.settings import StrictSettings, read_toml, validated
from secondsite.sites.sources import describe_site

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
_PATHS = ("data", "static", "outcomes", "images", "masks")


class _GruOptions(TwinOptions):
    kind, model_path = "gru", "secondsite.learners.twin.model:PlainGru"


class _LogisticOptions(TrainOptions):
    kind, model_path = "logistic", "secondsite.experiments.baselines:PooledLogistic"


class _LightgbmOptions(TrainOptions):
    kind, model_path = "lightgbm", "secondsite.experiments.baselines:PooledTrees"


# The variants that are learners of their own, whatever the scenario's model is.
OTHER_LEARNERS = {
    "logistic": _LogisticOptions(pooled=True),
    "lightgbm": _LightgbmOptions(pooled=True),
    **{kind: LEARNERS[kind]() for kind in ("regression", "trees")},
}
BUILT_IN = ("preset", *PENALTIES, "pooled", "alone", "gru", *OTHER_LEARNERS)
_WHOLE_SCENARIO = ("fragments", "positive", "threshold")  # the settings that every variant shares
# A study sets these three itself. Any other setting of a learner is a setting of a study too.
_SETTINGS = {name for kind in LEARNERS.values() for name in kind().settings} - {
    "seed",
    "pooled",
    "device",
}
MAX_SEEDS = 100
UNUSED_WEIGHT = 1.0  # of a penalty that a variant turns on, and the preset has off


def _seeds(given: object) -> object:
    """Turn a count into that many seeds from 0. A list is left as it is."""
    if not isinstance(given, Integral):
        return given
    if not 1 <= int(given) <= MAX_SEEDS:
        raise ValueError(f"give a count from 1 to {MAX_SEEDS}, or a list such as [{given}]")
    return tuple(range(given))


if TYPE_CHECKING:
    _LearnerSettings = StrictSettings
else:
    _LearnerSettings = create_model(
        "_LearnerSettings",
        __base__=StrictSettings,
        **dict.fromkeys(sorted(_SETTINGS - {*_WHOLE_SCENARIO}), (Any, None)),
    )


class VariantSettings(_LearnerSettings):
    """The settings that a variant may change. The learner checks those that are its own."""

    calibration: CalibrationKind = "preset"

    @property
    def learner_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in sorted(self.model_fields_set & _SETTINGS)}


class Custom(VariantSettings):
    """A user's own variant, which is like a built-in one or a learner but for these settings."""

    like: Any = "preset"


def _custom(given: Any) -> Any:
    """A learner stands for the variant that is like it."""
    return given if isinstance(given, Mapping | Custom) else {"like": given}


class Scenario(VariantSettings):
    """One comparison of variants on one set of sites."""

    model: Any = "twin"
    sites: Sites = ()
    external: Sites = ()
    positive: Any = None
    fragments: Any = None
    threshold: Any = None
    orders: Literal["given", "reversed", "all"] | tuple[tuple[str, ...], ...] = "given"
    leave_one_out: bool = False
    seeds: Annotated[tuple[Seed, ...], BeforeValidator(_seeds)] = (0, 1, 2, 3, 4)
    variants: tuple[str, ...] = ("no-penalty", "fisher", "cmp", "both")
    custom: dict[str, Annotated[Custom, BeforeValidator(_custom)]] = Field(default_factory=dict)
    resamples: Annotated[int, Field(ge=20, le=20_000, strict=True)] = 500

    @property
    def options(self) -> TrainOptions:
        """The scenario's model, with the settings that all its variants share."""
        given = self.learner_settings
        return options_of(self.model, **{k: given[k] for k in _WHOLE_SCENARIO if k in given})


@dataclass(frozen=True)
class Variant:
    """One row of a study's table."""

    name: str
    options: TrainOptions  # without a seed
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
    if not isinstance(each, dict) or not all(isinstance(table, dict) for table in each.values()):
        raise InputError(f"{source}: give each scenario a heading, as in [scenarios.NAME].")
    scenarios = {}
    for name, changes in each.items():
        place, merged = f"{source}, scenario {name}" if name else source, settings | changes
        scenario = validated(
            place, _with_named_variants(merged), Scenario, Custom, "guides/studies.md"
        )
        try:
            if not isinstance(scenario.options, NetworkOptions) and "variants" not in merged:
                scenario = scenario.model_copy(update={"variants": ("preset", "pooled")})
            _require_sound(scenario)
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
        scenarios[name] = scenario
    return title, folder, scenarios


def _with_named_variants(settings: dict[str, Any]) -> dict[str, Any]:
    """Make each learner among the variants a custom variant, under the name of its class.

    Several of one class are numbered.
    """
    variants, custom = settings.get("variants"), settings.get("custom", {})
    if not (isinstance(variants, list | tuple) and isinstance(custom, Mapping)):
        return settings
    classes = {
        at: type(v).__name__ if isinstance(v, TrainOptions) else options_of(v).name
        for at, v in enumerate(variants)
        if hasattr(v, "get_params")
    }
    names, learners = list(variants), {}
    for at, name in classes.items():
        alike = [other for other in classes if classes[other] == name]
        names[at] = f"{name} {alike.index(at) + 1}" if len(alike) > 1 or name in custom else name
        learners[names[at]] = variants[at]
    return settings | {"variants": names, "custom": {**custom, **learners}}


def _require_sound(scenario: Scenario) -> None:
    """Refuse settings that are valid one by one, but make no study together."""
    for key, listing in (("seeds", scenario.seeds), ("variants", scenario.variants)):
        if not listing or len(set(listing)) < len(listing):
            raise InputError(f"{key} must list at least one, and none twice.")
    if not scenario.sites:
        raise InputError('it names no site. Add sites = ["north", "south"].')
    if clash := [name for name in scenario.custom if name in BUILT_IN]:
        raise InputError(f"{clash[0]} is a built-in variant. Give yours another name.")
    data_type, kinds = scenario.options.model_class().data_type, set()
    for name in scenario.variants:
        custom = scenario.custom.get(name)
        like, known = (custom.like, BUILT_IN) if custom else (name, (*BUILT_IN, *scenario.custom))
        if isinstance(like, str) and like not in BUILT_IN:
            raise InputError(f"there is no variant {like!r}. {suggestion(like, known)}")
        if like in ("gru", *OTHER_LEARNERS) and data_type is not Stays:
            raise InputError(f"the variant {like} is for stays. Leave it out.")
        options = variant_of(scenario, name).options
        if getattr(options.model_class(), "data_type", Stays) is not data_type:
            raise InputError(f"the variant {name} reads another kind of data than the model does.")
        if not options.trains:
            raise InputError("epochs = 0 trains nothing, so there is nothing to compare.")
        kinds.add(options.kind)
    if "gru" not in kinds:  # it takes a twin's settings, whatever the model is
        options_of(scenario.model, **scenario.learner_settings)


def variant_of(scenario: Scenario, name: str) -> Variant:
    """Work out how a built-in or a custom variant is trained and calibrated in this scenario."""
    custom = scenario.custom.get(name, Custom(like=name))
    like, changes = custom.like, custom.learner_settings
    calibration = "temperature" if like == "temperature" else scenario.calibration
    if "calibration" in custom.model_fields_set:
        calibration = custom.calibration
    model = scenario.options
    if not isinstance(like, str) or like in OTHER_LEARNERS:
        learner = OTHER_LEARNERS[like] if isinstance(like, str) else like
        shared = {"positive": model.positive, "fragments": model.fragments}
        shared |= {"threshold": model.threshold} if model.threshold else {}
        return Variant(name, options_of(learner, **shared | changes), False, calibration)
    settings = scenario.learner_settings | changes | ({"pooled": True} if like == "pooled" else {})
    if like == "gru":
        model = _GruOptions(**model.settings) if isinstance(model, TwinOptions) else _GruOptions()
        model = replace(model, threshold=scenario.options.threshold)
    options = options_of(model, **settings)
    if isinstance(options, NetworkOptions):
        options = _with_penalties(options, like, changes)
    elif PENALTIES.get(like):
        raise InputError(f"the variant {like} is for a twin or images. Leave it out.")
    return Variant(name, options, like == "alone", calibration)


def _with_penalties(options: NetworkOptions, like: str, changes: Mapping[str, Any]) -> TrainOptions:
    """Spell out the weights of the penalties, so that variants with the same share their fits."""
    usual = options.model_class().preset_penalties(replace(options, fisher=None, cmp=None))
    asked = like in PENALTIES or (options.fisher, options.cmp, options.cmp_form) != (None,) * 3
    if usual.optional and not asked:
        return options

    def weight(key: str) -> float:
        given, preset = getattr(options, key), getattr(usual, key)
        if like not in PENALTIES or key in changes:
            return preset if given is None else given
        if key not in PENALTIES[like]:
            return 0.0
        return (preset or UNUSED_WEIGHT) if given is None else given

    fisher, cmp = weight("fisher"), weight("cmp")
    form = (options.cmp_form or usual.cmp_form) if cmp else None
    return replace(options, fisher=fisher, cmp=cmp, cmp_form=form)


class Simulated(StrictSettings):
    """The settings of a site that the study simulates."""

    simulate: Literal["north", "south", "east"]
    stays: Annotated[int, Field(ge=1, le=100_000)] = 1500
    shift: Annotated[float, Field(ge=0, le=4)] = 1.0


def read_scenario(scenario: Scenario, folder: Path) -> RunSites:
    """Read a scenario's sites as `train` would. Its paths count from `folder`."""
    sites = [_source(site, folder) for site in scenario.sites]
    external = [_source(site, folder) for site in scenario.external]
    options = scenario.options
    card = Card(0, positive=None if options.positive is None else str(options.positive))
    return read_run_sites(options.model_class().new_reader(card, ()), sites, external, card)


def _source(given: Any, folder: Path) -> Any:
    """Turn one entry of `sites` or `external` into something that a reader takes."""
    if isinstance(given, str):
        return located(given, folder)
    if isinstance(given, int | float | list):
        raise InputError(f"The study has the site {given}. Give a path in quotes, or a table.")
    if not isinstance(given, dict):
        return given
    if "simulate" in given:
        asked = validated("A simulated site", given, Simulated, Simulated, "guides/studies.md")
        index = [hospital.name for hospital in HOSPITALS].index(asked.simulate)
        noise = Noise.draw(asked.stays, np.random.default_rng([0, index]))
        records = run_cohort(HOSPITALS[index].shifted(asked.shift), noise).records(asked.simulate)
        return describe_site(records, name=asked.simulate, treatments=list(EFFECTS))
    if "data" not in given:
        raise InputError(f"A site of the study has only {listed(given)}. Give it `data` too.")
    paths = {k: located(v, folder) for k, v in given.items() if k in _PATHS and isinstance(v, str)}
    return describe_site(**given | paths)


def located(path: str, folder: Path) -> Path:
    """Return a path as counted from `folder`, or from an environment variable given as $NAME."""
    if not (found := re.match(r"\$(\w+)[/\\]?(.*)", path)):
        return folder / path
    if not os.environ.get(found[1]):
        raise InputError(
            f"The study needs {path}, but {found[1]} is not set. Set it to the folder."
        )
    return Path(os.environ[found[1]]) / found[2]
