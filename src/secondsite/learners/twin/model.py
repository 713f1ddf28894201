"""The twin as a kind of model: what it predicts, how it is stored, and where it is trained.

The modules that train, evaluate and export a twin build on this class, and predicting needs none of
them. So the methods that call them import them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Self

import numpy as np
import torch
from pydantic import TypeAdapter
from torch import Tensor

from secondsite.arguments import ModelSource
from secondsite.disclosure import MIN_PATIENTS
from secondsite.errors import InputError
from secondsite.learners.abilities import (
    Averageable,
    Contributions,
    Explainable,
    Exportable,
    Forecaster,
    OnnxFile,
    PhotoEncoder,
    Prunable,
)
from secondsite.learners.base import PlannedVisit
from secondsite.learners.calibration import TuneRows
from secondsite.learners.card import Card, SeenSite
from secondsite.learners.few_patients import has_enough_patients
from secondsite.learners.options import TWIN_SIZES, Penalties, TwinOptions
from secondsite.learners.registry import load_as, name_of, photo_encoder_class
from secondsite.learners.site_checks import check_stays, require_shared, shares_enough
from secondsite.learners.torch_io import (
    load_into,
    merged_visits,
    rounded_visits,
    stored_tensors,
    training_settings,
)
from secondsite.learners.twin.batches import Batch, fitting, load_batch, pack
from secondsite.learners.twin.network import TwinNetwork, TwinState
from secondsite.learners.twin.photographs import (
    FEWEST_PHOTOGRAPHS,
    from_table,
    has_enough_photographs,
    photograph_count,
    table_of,
    with_image_state,
)
from secondsite.learners.twin.settings import (
    COHORT_SETTINGS,
    PRESETS,
    TwinSettings,
    preset_for,
    preset_for_visits,
    with_usual_gap,
)
from secondsite.learners.twin.stored import TwinDetails, require_shapes
from secondsite.learners.twin.visit_checks import check_gaps, note_photographs
from secondsite.learners.variables import (
    Variable,
    by_variable,
    from_version_1,
    two_digits,
    updated_variables,
)
from secondsite.notices import notice
from secondsite.progress import progress
from secondsite.pruning.heads import LinearHead, linear_head
from secondsite.sites.records.reader import StayReader
from secondsite.sites.records.stays import Stays, step_setting
from secondsite.sites.records.visits import Visits
from secondsite.sites.site import Site, SiteFragment
from secondsite.storage.checkpoints import EpochFile
from secondsite.storage.model_file import ModelFile
from secondsite.tables.durations import duration_words
from secondsite.training import Anchor, Journey, Recipe, Visit
from secondsite.training.devices import device_of, one_thread

PREDICTION_STEPS = 8192  # in one batch


@dataclass
class TwinModel(Averageable, Prunable, Forecaster, Explainable, Exportable):
    """CalTwin: a world model of a patient's stay, which gives risks and forecasts."""

    kind = "twin"
    description = "a twin"
    title = "CalTwin validation report"
    data_type = Stays
    uses_torch = True
    prefers_mps = False  # no run has shown that it is right there, or faster

    network: TwinNetwork
    card: Card
    journey: Journey = field(default_factory=Journey)
    knows_outcome: bool = False  # whether it has trained on stays with and without the event
    panel_visits: tuple[Visit, ...] = ()  # the static ensemble's visits, under their stored name
    images: PhotoEncoder | None = None  # what reads the photographs of visits

    @property
    def timed(self) -> bool:
        """Whether it learned from stays over time. From a cohort table it learns only a risk."""
        return self.card.target is None or self.card.target.timed

    @property
    def forecasts(self) -> bool:
        return self.timed and self.network.settings.world_model

    @property
    def variables_in_use(self) -> list[str]:
        """The names of the variables that training has seen measured."""
        return [variable.name for variable in self.network.variables if variable.stays]

    @property
    def table_variables(self) -> list[Variable]:
        return from_table(self.network.variables)

    def readable(self, stays: Stays) -> Stays:
        """Return the stays with the variables that the network reads, and any image state."""
        return with_image_state(stays, self.images)

    @property
    def treatments(self) -> dict[str, float]:
        """The usual dose of each treatment, which is 0 for one that was never given."""
        return {v.name: v.spread for v in self.network.variables if v.treatment}

    @property
    def uncalibrated(self) -> list[str]:
        """The forecast variables whose intervals are still the network's own."""
        measured = [variable for variable in self.network.variables if not variable.treatment]
        done = self.network.bounds.any(0).any(0).tolist()
        return [v.name for v, has in zip(measured, done, strict=True) if v.dynamic and not has]

    def calibrated(self, logits: Tensor) -> Tensor:
        """Return the logits after calibration."""
        (calibration,) = self.card.calibration
        return calibration.intercept + calibration.slope * logits

    def batches(self, stays: Stays, steps: int = PREDICTION_STEPS) -> Iterator[Batch]:
        """Yield the stays in batches of similar lengths, with about `steps` steps in each."""
        network, stays, lengths = self.network, self.readable(stays), stays.lengths
        names = [variable.name for variable in network.variables]
        for indices in pack(np.argsort(lengths, kind="stable"), lengths, steps):
            yield load_batch(stays, indices, names, device_of(network))

    @torch.no_grad()
    def passes(self, stays: Stays) -> Iterator[tuple[Batch, TwinState]]:
        """Run over stays, and yield each batch with the twin's state at each of its steps."""
        network = self.network.eval()
        with one_thread(), progress("Predicting", len(stays.time)) as advance:
            for batch in self.batches(stays, fitting(PREDICTION_STEPS, network)):
                yield batch, network.read(batch.values, batch.hours)
                advance(len(batch.rows))

    @property
    def head(self) -> LinearHead:
        return linear_head(*self.network.risk_layer())

    @property
    def mask(self) -> np.ndarray:
        return self.network.mask.cpu().numpy().copy()

    @torch.no_grad()
    def replace_head(self, head: LinearHead, mask: np.ndarray) -> None:
        """Only the risks change, since forecasts keep the whole state."""
        network, own = self.network, self.network.head.in_features
        network.head.weight.copy_(torch.from_numpy(head.weight[:, :own]))
        network.head.bias.copy_(torch.from_numpy(head.bias))
        network.say.copy_(torch.tensor([1.0, head.weight[0, own:].sum()]))
        network.mask.copy_(torch.from_numpy(mask))

    @classmethod
    def new_reader(cls, card: Card, by: Sequence[str]) -> StayReader:
        return StayReader(card.positive, by, card.step, target=card.target)

    def reader(self, by: Sequence[str]) -> StayReader:
        return replace(self.new_reader(self.card, by), known=self.variables_in_use)

    def check_site(self, site: Site[Stays]) -> None:
        check_stays(self.table_variables, self.card, replace(site, data=table_of(site.data)))
        check_gaps(site.data, site.name, self.network.settings)
        note_photographs(site.data, site.name, self.images)

    def features(self, data: Stays) -> np.ndarray:
        return self._by_row(data, self.network.features, len(self.mask))

    def logits(self, data: Stays) -> np.ndarray:
        logit = self.network.logit
        return self._by_row(data, lambda state: logit(state)[..., None], 1).astype(np.float64)

    def component_logits(self, stays: Stays) -> np.ndarray:
        """Return the (R, 2) logits of the GRU's head and of the static ensemble, unblended."""

        def both(state: TwinState) -> Tensor:
            features = self.network.features(state)
            return torch.cat([self.network.head(features[..., :-1]), features[..., -1:]], dim=-1)

        return self._by_row(stays, both, 2).astype(np.float64)

    def contributions(self, data: Stays, chosen: np.ndarray) -> Contributions:
        from secondsite.learners.twin.hiding import hidden_in_turn

        return hidden_in_turn(self, data, chosen)

    def risks(self, stays: Stays) -> np.ndarray:
        """Return the (R,) calibrated risk at each step."""
        return self.card.risks(self.logits(stays))[:, 0]

    @torch.no_grad()
    def _by_row(self, stays: Stays, read: Callable[[TwinState], Tensor], width: int) -> np.ndarray:
        rows = np.empty((len(stays.time), width), np.float32)
        for batch, state in self.passes(stays):
            rows[batch.rows] = read(state)[batch.real].cpu().numpy()
        return rows

    def settings(self) -> dict[str, object]:
        settings = asdict(self.network.settings)
        del settings["recipe"], settings["time_unit"], settings["longest_record"]
        if gap := settings.pop("usual_gap"):
            settings["usual_gap"] = duration_words(gap, rough=True)
        if self.images:
            settings["photographs"] = self.images.words()
        if not self.timed:
            settings = {name: settings[name] for name in COHORT_SETTINGS}
        return {
            "model": "CalTwin",
            "inputs": ", ".join(by_variable(self.variables_in_use)[0]),
            **step_setting(self.card.step),
            **settings,
            **training_settings(self.network.settings.recipe, self.journey),
        }

    def to_file(self) -> ModelFile:
        network, visits = self.network, self.journey.visits
        details = TwinDetails(
            network.settings,
            network.variables,
            visits,
            self.panel_visits,
            self.knows_outcome,
            self.card,
        )
        tensors, stored = stored_tensors(network, self.journey), asdict(details)
        if self.images:
            inner = self.images.to_file()
            tensors |= {f"images.{name}": tensor for name, tensor in inner.tensors.items()}
            stored["images"] = inner.details
        return ModelFile(self.kind, tensors, stored)

    @classmethod
    def from_file(cls, file: ModelFile, device: str) -> Self:
        details = TypeAdapter(TwinDetails).validate_python(file.details)
        require_shapes(details, file)
        with torch.random.fork_rng([]):
            network = TwinNetwork(details.variables, details.settings).to(device)
        journey = load_into(network, file, details.visits)
        twin = cls(network, details.card, journey, details.knows_outcome, details.panel_visits)
        if "images" in file.details:
            inner = ModelFile("images", file.group("images"), file.details["images"])
            twin.images = photo_encoder_class().from_file(inner, device)
        return twin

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
        self.panel_visits = rounded_visits(self.panel_visits, MIN_PATIENTS)
        if self.images:
            self.images.keep_the_rule()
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
        from secondsite.learners.twin.fit import new_network, photo_encoder

        settings, images = cls.new_settings(first, options), _given_encoder(options, card, device)
        if has_enough_patients(first.train):
            images = photo_encoder(images, first, device)
        first = replace(first, train=with_image_state(first.train, images))
        return cls(new_network(first, settings).to(device), card, images=images)

    @classmethod
    def check_options(cls, options: TwinOptions) -> None:
        """Open any image model on trial, which is quicker than reading every photograph."""
        _given_encoder(options, Card(0), "cpu")

    @property
    def recipe(self) -> Recipe:
        return self.network.settings.recipe

    def configure(self, options: TwinOptions) -> None:
        settings = self.network.settings
        options.require_unchanged(
            **{name: getattr(settings, name) for name in ("preset", *TWIN_SIZES)}
        )
        self.network.settings = replace(settings, recipe=options.applied_to(settings.recipe))
        if options.image_model and self.images:
            raise InputError(
                "The `from_model` model reads photographs already. Leave `image_model` out."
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
        variables = tuple(self.table_variables)
        for fragment in training:
            variables = updated_variables(variables, table_of(fragment.train), fragment.name)
        for site in external:
            require_shared(variables, site.data, site.name)

    def adopt_inputs(self, fragment: SiteFragment[Stays]) -> None:
        from secondsite.learners.twin.fit import adopt_variables, readable

        if read := readable(self, fragment):
            adopt_variables(self, read)

    def fit_site(self, visit: PlannedVisit, checkpoint: EpochFile | None) -> None:
        from secondsite.learners.twin.fit import fit_twin

        fit_twin(self, visit, checkpoint)

    @property
    def fits_calibration(self) -> bool:
        return self.network.settings.recalibrate

    def tune_rows(self, site: SiteFragment[Stays]) -> TuneRows | None:
        if not self.variables_in_use:
            self.check_enough([site])
        usable = not len(site.tune) or shares_enough(self.table_variables, site.tune)
        return super().tune_rows(site) if usable else None

    @one_thread()
    def finish_averaging(self, tune: Stays) -> None:
        from secondsite.learners.twin.static_ensemble_fit import choose_blend_weight

        choose_blend_weight(self, tune)
        self.calibrate_intervals(tune)

    @one_thread()
    def calibrate_intervals(self, data: Stays, trained: Stays | None = None) -> None:
        from secondsite.learners.twin.intervals import calibrate_intervals

        if data.target.timed:
            calibrate_intervals(self, self.readable(data), trained)

    def add_visits(self, copies: Sequence[Self]) -> None:
        visits = merged_visits(self.journey.visits, (twin.journey.visits for twin in copies))
        self.journey = replace(self.journey, visits=visits)
        self.panel_visits = merged_visits(self.panel_visits, (c.panel_visits for c in copies))

    def to_onnx(self) -> OnnxFile:
        from secondsite.learners.twin.export import twin_as_onnx

        return twin_as_onnx(self)


def _given_encoder(options: TwinOptions, card: Card, device: str) -> PhotoEncoder | None:
    """Open any image model that the options name, and add the sites that it has seen to `card`."""
    if options.image_model is None:
        return None
    images = photo_encoder_class().create(options.image_model, device)
    card.sites += tuple(SeenSite(own.name, own.digest, own.simulated) for own in images.sites)
    return images


def load_forecaster(model: ModelSource, device: str) -> TwinModel:
    """Load a twin for a command that looks ahead in time."""
    if not (twin := load_as(TwinModel, model, device)).timed:
        raise InputError(
            f"{name_of(model)} holds a twin of a cohort table, which has no time and so no "
            "forecasts. Train a twin on stays with a time column."
        )
    return twin
