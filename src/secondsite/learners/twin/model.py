"""The twin as a kind of model: how it is made, trained, explained and stored."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import torch
from pydantic import TypeAdapter

from secondsite.arguments import ModelSource
from secondsite.disclosure import MIN_PATIENTS
from secondsite.errors import InputError, listed
from secondsite.learners.abilities import (
    Averageable,
    Contributions,
    Explainable,
    Exportable,
    Forecaster,
    OnnxFile,
    Prunable,
)
from secondsite.learners.base import PlannedVisit
from secondsite.learners.calibration import TuneRows
from secondsite.learners.card import Card, SeenSite, StoredCard
from secondsite.learners.few_patients import has_enough_patients
from secondsite.learners.options import RECIPE_SETTINGS, TWIN_SIZES, Penalties, TwinOptions
from secondsite.learners.registry import NeedsModules, load_as, name_of
from secondsite.learners.site_checks import check_stays, require_shared, row_flags, shares_enough
from secondsite.learners.torch_io import (
    load_into,
    merged_visits,
    rounded_visits,
    stored_tensors,
    training_settings,
)
from secondsite.learners.twin.effects import Correction, EffectSums
from secondsite.learners.twin.encoding import CHANNELS
from secondsite.learners.twin.fit import (
    adopt_variables,
    choose_blend_weight,
    fit_twin,
    new_network,
    photo_encoder,
    readable,
)
from secondsite.learners.twin.intervals import calibrate_intervals, calibrate_measuring
from secondsite.learners.twin.layers import GAP_FEATURES
from secondsite.learners.twin.live import twin_as_onnx
from secondsite.learners.twin.modules import Factories, require_functions
from secondsite.learners.twin.network import USER_LAYERS, TwinNetwork
from secondsite.learners.twin.predictor import (
    FEWEST_PHOTOGRAPHS,
    TwinPredictor,
    has_enough_photographs,
    image_state_class,
    is_image_state,
    note_photographs,
    photograph_count,
    state_names,
    table_of,
    with_image_state,
)
from secondsite.learners.twin.settings import (
    COHORT_SETTINGS,
    PRESETS,
    TwinSettings,
    check_gaps,
    preset_for,
    preset_for_visits,
    with_usual_gap,
)
from secondsite.learners.variables import (
    Variable,
    by_variable,
    from_version_1,
    two_digits,
    updated_variables,
)
from secondsite.metrics.sums import Totals
from secondsite.notices import notice
from secondsite.progress import hide_progress, progress
from secondsite.pruning.heads import LinearHead, linear_head
from secondsite.sites.records.levels import with_parts
from secondsite.sites.records.reader import StayReader
from secondsite.sites.records.stays import VISIT, Stays, step_setting
from secondsite.sites.records.visits import PHOTOGRAPH, Visits
from secondsite.sites.site import Site, SiteFragment
from secondsite.storage.checkpoints import EpochFile
from secondsite.storage.model_file import ModelFile
from secondsite.tables.durations import duration_words
from secondsite.training import Anchor, Journey, Visit
from secondsite.training.devices import device_of, one_thread

if TYPE_CHECKING:
    from secondsite.learners.images.state import ImageState

Schedule = dict[Literal["fragments", "pooled"], bool | int]
# What a model's file calls the static ensemble and the blend weights.
STORED_NAMES = {"ensemble": "panel", "ensemble_visits": "panel_visits", "blend": "say"}


@dataclass(frozen=True)
class TwinDetails:
    """The JSON of a twin's model file."""

    settings: TwinSettings
    variables: tuple[Variable, ...]
    visits: tuple[Visit, ...]
    ensemble_visits: tuple[Visit, ...]
    knows_outcome: bool
    card: StoredCard
    schedule: Schedule = field(default_factory=dict)
    # What each of the user's modules gives for a fixed input, to know it again by.
    module_outputs: dict[str, list[float]] = field(default_factory=dict)


def _renamed(file: ModelFile, names: Mapping[str, str]) -> ModelFile:
    """Return the file with these names replaced, in its tensors, its details and its settings."""

    def keys(mapping: Mapping[str, Any]) -> dict[str, Any]:
        return {names.get(key, key): value for key, value in mapping.items()}

    tensors = {}
    for name, tensor in file.tensors.items():
        group, layer, *rest = name.split(".")
        tensors[".".join([group, names.get(layer, layer), *rest])] = tensor
    details = keys(file.details) | {"settings": keys(file.details["settings"])}
    return replace(file, tensors=tensors, details=details)


def _require_shapes(details: TwinDetails, file: ModelFile) -> None:
    """Check the sizes first, so that building the network takes no more memory than its file."""
    settings, given = details.settings, sum(variable.treatment for variable in details.variables)
    if (settings.usual_gap > 0) != (details.card.step == VISIT) or settings.time_unit <= 0:
        raise ValueError("its settings do not fit its step")
    between = given + (GAP_FEATURES if settings.usual_gap else 0)
    shapes = {
        "decoder.0.weight": (settings.decoding, settings.state + settings.memory + between),
        "correlation": (len(details.variables) - given,) * 2,
        **({"ensemble.bias": (settings.ensemble,)} if settings.ensemble else {}),
    }
    if not settings.encoder_inputs:
        shapes["encoder.2.weight"] = settings.state, settings.width
    if not settings.transition_inputs:
        shapes["gru.weight_hh_l0"] = 3 * settings.memory, settings.memory
    most = CHANNELS * (len(details.variables) - given), settings.state + between
    if not (0 <= settings.encoder_inputs <= most[0] and 0 <= settings.transition_inputs <= most[1]):
        raise ValueError("its modules do not fit its variables")
    if any(file.tensors[f"weights.{name}"].shape != shape for name, shape in shapes.items()):
        raise ValueError("its weights do not fit its settings")


@dataclass
class TwinModel(TwinPredictor, Averageable, Prunable, Forecaster, Explainable, Exportable):
    """CalTwin: a world model of a patient's stay, which gives risks and forecasts."""

    kind = "twin"
    description = "a twin"
    title = "CalTwin validation report"
    data_type = Stays
    uses_torch = True
    prefers_mps = False  # no run has shown that it is right there, or faster

    # The learner's settings that divide or pool the sites, which `load` restores.
    schedule: Schedule = field(default_factory=dict)
    correction: Correction | None = None  # of its effects; it holds only for these very weights

    @property
    def head(self) -> LinearHead:
        return linear_head(*self.network.risk_layer())

    @property
    def mask(self) -> np.ndarray:
        return self.network.mask.cpu().numpy().copy()

    @property
    def ensemble_weight(self) -> float:
        """The weight of the static ensemble's logit in the risk, which pruning may have dropped."""
        return float((self.head.weight * self.mask)[0, self.network.head.in_features :].sum())

    @torch.no_grad()
    def replace_head(self, head: LinearHead, mask: np.ndarray) -> None:
        """Only the risks change, since forecasts keep the whole state."""
        network, width = self.network, self.network.head.in_features
        network.head.weight.copy_(torch.from_numpy(head.weight[:, :width]))
        network.head.bias.copy_(torch.from_numpy(head.bias))
        network.blend.copy_(torch.tensor([1.0, head.weight[0, width:].sum()]))
        network.mask.copy_(torch.from_numpy(mask))
        if self.correction:
            of_risk = np.zeros(self.correction.heterogeneity.shape, bool)
            of_risk[:, -1] = True
            self.correction = self.correction.replaced(of_risk, Correction.unknown(network))

    @classmethod
    def new_reader(cls, card: Card, by: Sequence[str]) -> StayReader:
        return StayReader(
            card.positive, by, card.step, target=card.target, dictionary=card.dictionary
        )

    def reader(self, by: Sequence[str]) -> StayReader:
        return replace(self.new_reader(self.card, by), known=self.variables_in_use)

    def check_site(self, site: Site[Stays]) -> None:
        check_stays(self, self.variables, replace(site, data=table_of(site.data)))
        check_gaps(site.data, site.name, self.network.settings)
        note_photographs(site.data, site.name, self.images)

    def learned_from(self) -> Sequence[Variable]:
        return [variable for variable in self.variables if variable.stays]

    def flags(self, data: Stays) -> np.ndarray | None:
        return row_flags(self.variables, data)

    def contributions(self, data: Stays, chosen: np.ndarray) -> Contributions:
        """A twin is no sum of terms, so it is explained by hiding each variable."""
        used, data = self.variables_in_use, self.readable(data)
        names, owner = by_variable([PHOTOGRAPH if is_image_state(name) else name for name in used])
        logits = self.logits(data)[chosen, 0]
        values, each = data.aligned(used, np.arange(len(data.time))), []
        with progress("Hiding each variable", len(names)) as advance, hide_progress():
            for at in range(len(names)):
                hidden = np.where(owner == at, np.float32(np.nan), values)
                without = self.logits(replace(data, values=hidden, variables=tuple(used)))
                each.append(logits - without[chosen, 0])
                advance(1)
        meaning = (
            "A contribution is how far the logit falls when a variable is hidden, as if it had "
            "never been measured or given. These contributions do not add up to the logit."
        )
        return Contributions(names, np.column_stack(each), None, meaning)

    def settings(self) -> dict[str, object]:
        settings = asdict(self.network.settings)
        del settings["recipe"], settings["time_unit"], settings["longest_record"]
        if gap := settings.pop("usual_gap"):
            settings["usual_gap"] = duration_words(gap, rough=True)
        del settings["encoder_inputs"], settings["transition_inputs"]
        if self.images:
            settings["photographs"] = self.images.words()
        if not self.timed:
            settings = {name: settings[name] for name in COHORT_SETTINGS}
        return {
            "model": "CalTwin",
            "inputs": ", ".join(sorted(by_variable(self.variables_in_use)[0], key=str.casefold)),
            **step_setting(self.card.step),
            **{STORED_NAMES.get(name, name): value for name, value in settings.items()},
            **(
                {"static_ensemble_weight": round(self.ensemble_weight, 4)}
                if self.network.ensemble
                else {}
            ),
            **{name: module.words for name, module in self.network.user_modules.items()},
            **training_settings(self.network.settings.recipe, self.journey),
        }

    def to_file(self) -> ModelFile:
        network, visits = self.network, self.journey.visits
        details = TwinDetails(
            network.settings,
            network.variables,
            visits,
            self.ensemble_visits,
            self.knows_outcome,
            self.card,
            self.schedule,
            {name: module.signature() for name, module in network.user_modules.items()},
        )
        tensors, stored = stored_tensors(network, self.journey), with_parts(asdict(details))
        if self.correction:
            tensors |= {f"correction.{name}": a for name, a in asdict(self.correction).items()}
        if self.images:
            inner = self.images.to_file()
            tensors |= {f"images.{name}": tensor for name, tensor in inner.tensors.items()}
            stored["images"] = inner.details
        return _renamed(
            ModelFile(self.kind, tensors, stored, dict(network.factories)), STORED_NAMES
        )

    @classmethod
    def from_file(cls, file: ModelFile, device: str) -> Self:
        file = _renamed(file, {stored: name for name, stored in STORED_NAMES.items()})
        details = TypeAdapter(TwinDetails).validate_python(file.details)
        _require_shapes(details, file)
        images = None
        if "images" in file.details:
            inner = ModelFile("images", file.group("images"), file.details["images"])
            images = image_state_class().from_file(inner, device)
            typed = {name: name for name in state_names(images)}
            variables = (replace(v, name=typed.get(v.name, v.name)) for v in details.variables)
            details = replace(details, variables=tuple(variables))
        factories = _factories_for(details.settings, file.modules)
        try:
            with torch.random.fork_rng([]):
                network = TwinNetwork(details.variables, details.settings, factories)
            for name, module in network.user_modules.items():
                weights = file.group(f"weights.{USER_LAYERS[name]}.module")
                module.require_same(weights, details.module_outputs[name])
        except InputError as error:  # the modules that were given are to blame, and not the file
            raise NeedsModules(f"does not go with the code that was given. {error}") from error
        journey = load_into(network.to(device), file, details.visits)
        twin = cls(network, details.card, journey, details.knows_outcome, details.ensemble_visits)
        twin.schedule, twin.images = details.schedule, images
        if correction := file.group("correction"):
            twin.correction = Correction.from_tensors(correction, network)
        return twin

    def learner_settings(self) -> dict[str, Any]:
        settings, keys = self.network.settings, [visit.key for visit in self.journey.visits]
        short = any("short schedule" in (visit.applied or ()) for visit in self.journey.visits)
        return {
            "rounds": keys.count(keys[-1]) if keys else 1,  # a consortium's nodes know only theirs
            **{name: getattr(settings, name) for name in ("preset", *TWIN_SIZES)},
            **{name: getattr(settings.recipe, name) for name in RECIPE_SETTINGS},
            **({"epochs": None} if short and settings.recipe.large else {}),  # which keeps it on
            **{str(name): value for name, value in self.schedule.items()},
            **self.network.factories,
        }

    def keep_the_rule(self) -> None:
        network, visits, settings = self.network, self.journey.visits, self.network.settings
        steps = max((visit.samples for visit in visits), default=np.inf)
        rare = {
            v.name
            for v in network.variables
            if 0 < v.stays < MIN_PATIENTS
            or (v.treatment and 0 < v.frequency * steps < MIN_PATIENTS)
        }
        if not any(v.stays and not v.treatment and v.name not in rare for v in network.variables):
            raise InputError(
                f"This twin has learned from under {MIN_PATIENTS} patients, whom its file would "
                "give away. Train it again with more."
            )
        fisher = network.drop(rare, self.journey.anchor.total)
        network.grow([from_version_1(variable) for variable in network.variables])
        network.settings = replace(settings, longest_record=two_digits(settings.longest_record))
        self.journey = Journey(Anchor(fisher), rounded_visits(visits, MIN_PATIENTS))
        self.ensemble_visits = rounded_visits(self.ensemble_visits, MIN_PATIENTS)
        if self.images:
            self.images.model.shareable()
        notice(
            f"This twin is from a file of format version 1. Its {len(rare)} variable(s) from under "
            f"{MIN_PATIENTS} patients are left out, its scales and counts are rounded, and its "
            "ranges are narrowed, so risks and forecasts may change slightly. That file does not "
            "say how many patients a category has. If one may be rare, train the twin again "
            "before you share it."
        )

    @classmethod
    def preset_penalties(cls, options: TwinOptions) -> Penalties:
        recipe = PRESETS[options.preset or "default"].recipe
        return Penalties(recipe.fisher, recipe.cmp, recipe.cmp_form)

    @classmethod
    def new_settings(cls, first: SiteFragment[Stays], options: TwinOptions) -> TwinSettings:
        """Return the preset's settings for this kind of outcome, with the options applied."""
        name, train = options.preset or "default", first.train
        if isinstance(train, Visits):
            settings = preset_for_visits(name, train, first.name)
        else:
            settings = preset_for(name, train.target)
        sizes = {name: size for name in TWIN_SIZES if (size := getattr(options, name))}
        return replace(settings, recipe=options.applied_to(settings.recipe), **sizes)

    @classmethod
    def create(
        cls, first: SiteFragment[Stays], card: Card, options: TwinOptions, device: str
    ) -> Self:
        settings, images = cls.new_settings(first, options), _given_encoder(options, card, device)
        if has_enough_patients(first.train):
            images = photo_encoder(images, first, device)
        first = replace(first, train=with_image_state(first.train, images))
        network = new_network(first, settings, _factories_in(options.modules)).to(device)
        return cls(network, card, images=images, schedule=_schedule_of(options))

    @classmethod
    def check_options(cls, options: TwinOptions) -> None:
        """Open any image model on trial, which is quicker than reading every photograph."""
        require_functions(_factories_in(options.modules))
        _given_encoder(options, Card(0), "cpu")

    def configure(self, options: TwinOptions) -> None:
        settings = self.network.settings
        options.require_unchanged(
            **{name: getattr(settings, name) for name in ("preset", *TWIN_SIZES)}
        )
        self.network.settings = replace(settings, recipe=options.applied_to(settings.recipe))
        self.schedule = _schedule_of(options)
        if options.image_model and self.images:
            raise InputError(
                "The model in `from_model` reads photographs already. Leave `image_model` out."
            )
        self.images = self.images or _given_encoder(
            options, self.card, str(device_of(self.network))
        )

    def drop_anchor(self) -> None:
        recipe = replace(self.recipe, fisher=0.0, anchored=())
        self.network.settings = replace(self.network.settings, recipe=recipe)

    def check_enough(self, training: Sequence[SiteFragment]) -> None:
        if not (self.variables_in_use or any(has_enough_patients(f.train) for f in training)):
            limit = min((f.train.limits.min_patients for f in training), default=MIN_PATIENTS)
            raise InputError(
                f"No site or fragment has {limit} training patients, and a twin's file would give "
                "fewer away. Add patients, or use `pooled=True`."
            )
        photographed = any(has_enough_photographs(fragment.train) for fragment in training)
        if self.images and not self.images.names and not photographed:
            raise InputError(
                f"`image_model` needs a site with {FEWEST_PHOTOGRAPHS} photographs to train on. "
                "Give its visits a column image, and name the folder as images in site.toml."
            )

    def check_sites(self, training: Sequence[SiteFragment], external: Sequence[Site]) -> None:
        """An external site must measure enough of the variables that the twin will have learned."""
        training = [fragment for fragment in training if has_enough_patients(fragment.train)]
        settings = self.network.settings
        if not self.variables_in_use:
            if not training:
                return
            if isinstance(first := training[0].train, Visits):
                settings = with_usual_gap(settings, first, training[0].name)
        for fragment in training:
            check_gaps(fragment.train, fragment.name, settings)
            if not photograph_count(fragment.train):
                note_photographs(fragment.train, fragment.name, self.images)
        for site in external:
            check_gaps(site.data, site.name, settings)
        if not external:
            return
        variables = tuple(self.variables)
        for fragment in training:
            variables = updated_variables(variables, table_of(fragment.train), fragment.name)
        for site in external:
            require_shared(variables, site.data, site.name)

    def adopt_inputs(self, fragment: SiteFragment[Stays]) -> None:
        self.correction = None
        if read := readable(self, fragment):
            adopt_variables(self, read)

    def fit_site(self, visit: PlannedVisit, checkpoint: EpochFile | None) -> None:
        self.correction = None
        fit_twin(self, visit, checkpoint)

    @property
    def fits_calibration(self) -> bool:
        return self.network.settings.recalibrate

    def tune_rows(self, site: SiteFragment[Stays]) -> TuneRows | None:
        if not self.variables_in_use:
            self.check_enough([site])
        usable = not len(site.tune) or shares_enough(self.variables, site.tune)
        return super().tune_rows(site) if usable else None

    @one_thread()
    def finish_averaging(self, tune: Stays) -> None:
        choose_blend_weight(self, tune)
        calibrate_intervals(self, self.readable(tune))

    def calibrate_intervals(self, data: Stays) -> None:
        calibrate_measuring(self, data := self.readable(data))
        calibrate_intervals(self, data)

    @property
    def gives_effects(self) -> bool:
        return self.forecasts and any(self.treatments.values())

    def effect_sums(self, site: SiteFragment[Stays]) -> EffectSums:
        """A site that lacks most of the variables cannot be adjusted for them, so it adds none."""
        stays = site.train if site.tune is site.train else site.train.pool([site.train, site.tune])
        usable = len(stays) > 0 and shares_enough(self.variables, stays)
        return EffectSums(self, stays.select(np.full(len(stays), usable)), site.name)

    def correct_effects(self, totals: Totals) -> None:
        new = Correction.of(totals, self.network, self.card.calibration[0])
        old = self.correction_in_use
        self.correction = new.replaced(np.max(new.variance - old.variance, axis=-1) > 1e-9, old)

    @property
    def correction_in_use(self) -> Correction:
        return self.correction or Correction.unknown(self.network)

    def note_uncorrected(self, planned: np.ndarray) -> None:
        """Give notice if the effect of one of the `planned` treatments (A,) was never checked."""
        if names := self.correction_in_use.unchecked(self.network, planned):
            notice(
                f"The twin's effect of {listed(names)} has not been checked against enough "
                "records, so it may be too small, and its intervals are wide. `secondsite "
                "recalibrate` does that at a site where alike patients got different doses."
            )

    def add_visits(self, copies: Sequence[Self]) -> None:
        visits = merged_visits(self.journey.visits, (twin.journey.visits for twin in copies))
        self.journey = replace(self.journey, visits=visits)
        self.ensemble_visits = merged_visits(
            self.ensemble_visits, (c.ensemble_visits for c in copies)
        )

    def to_onnx(self) -> OnnxFile:
        correction = self.correction.next_step(self.network) if self.correction else None
        return twin_as_onnx(self, correction)


def _schedule_of(options: TwinOptions) -> Schedule:
    return {"fragments": options.fragments, "pooled": options.pooled}


def _factories_in(modules: Mapping[str, Any]) -> Factories:
    return {name: modules[name] for name in USER_LAYERS if modules.get(name) is not None}


def _factories_for(settings: TwinSettings, modules: Mapping[str, Any]) -> Factories:
    """Return the user's functions that a stored twin needs, and refuse too few or too many."""
    needed = [name for name in USER_LAYERS if getattr(settings, f"{name}_inputs")]
    factories = _factories_in(modules)
    if any(name not in factories for name in needed):
        raise NeedsModules(
            f"holds the weights of your own {' and '.join(needed)}, but no code. Open it in Python "
            f"with secondsite.load(path, {', '.join(f'{name}=...' for name in needed)}), giving "
            "what you gave to Twin. The learner that it returns can stand in for the path."
        )
    if unused := [f"`{name}`" for name in factories if name not in needed]:
        raise NeedsModules(
            f"holds a twin with the built-in {listed(unused)}, which cannot be swapped after "
            "training. Leave that out."
        )
    return factories


def _given_encoder(options: TwinOptions, card: Card, device: str) -> "ImageState | None":
    """Open any image model that the options name, and add the sites that it has seen to `card`."""
    if options.image_model is None:
        return None
    images = image_state_class().create(options.image_model, device)
    card.sites += tuple(SeenSite(s.name, s.digest, s.simulated) for s in images.model.card.sites)
    return images


def load_forecaster(model: ModelSource, device: str) -> TwinModel:
    """Load a twin for a command that looks ahead in time."""
    twin = load_as(TwinModel, model, device)
    twin.require_time(name_of(model))
    return twin


class PlainGru(TwinModel):
    """A study's baseline: a twin with no world model or static ensemble, and so no forecasts."""

    @classmethod
    def new_settings(cls, first: SiteFragment[Stays], options: TwinOptions) -> TwinSettings:
        return replace(super().new_settings(first, options), world_model=False, ensemble=0)
