"""The classifier of photographs as a kind of model: how it predicts, learns and is stored."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from pydantic import TypeAdapter

from secondsite.disclosure import MIN_PATIENTS, rounded_down
from secondsite.errors import InputError, listed
from secondsite.learners.abilities import Averageable, Exportable, OnnxFile, Prunable
from secondsite.learners.base import PlannedVisit
from secondsite.learners.calibration import TuneRows, folded, set_threshold
from secondsite.learners.card import Card, StoredCard
from secondsite.learners.few_patients import has_enough_patients
from secondsite.learners.images import backbones
from secondsite.learners.images.backbones import Architecture
from secondsite.learners.images.build import headless_network, new_network
from secondsite.learners.images.committee import (
    Member,
    fit_member,
    key_of,
    merge,
    share_of,
    weights_of,
)
from secondsite.learners.images.export import classifier_as_onnx
from secondsite.learners.images.features import (
    Described,
    Memory,
    TrainingSites,
    each_pooled,
    flag_of,
    pooled_features,
)
from secondsite.learners.images.fit import initialise, train_network
from secondsite.learners.images.labels import learnable, usable, without_rare_labels
from secondsite.learners.images.network import ImageNetwork
from secondsite.learners.images.settings import (
    ImageSettings,
    Training,
    base_recipe,
    is_default,
    with_frozen,
)
from secondsite.learners.options import (
    LARGEST_SIZE,
    LEAST_CROP_PCT,
    MOST_CROP_PCT,
    ImageOptions,
    Penalties,
)
from secondsite.learners.registry import NeedsModules
from secondsite.learners.torch_io import (
    load_if_alike,
    load_into,
    merged_visits,
    rounded_visits,
    stored_tensors,
    training_settings,
)
from secondsite.metrics.calibration import Calibration
from secondsite.notices import notice
from secondsite.pruning.heads import LinearHead, linear_head
from secondsite.sites.photos.photos import Photos
from secondsite.sites.photos.reader import PhotoReader
from secondsite.sites.photos.scanning import disc_crop_share
from secondsite.sites.site import Site, SiteFragment, digests_in
from secondsite.storage.checkpoints import EpochFile
from secondsite.storage.model_file import ModelFile
from secondsite.training import Anchor, Journey, Recipe, Visit

_RECIPE_OPTIONS = ("epochs", "fisher", "cmp", "cmp_form", "learning_rate")
FEW_CROPS, MOST_CROPS = 0.15, 0.5  # shares of disc crops, which tell the kind of a site's pictures
_PROBE = "probe"  # the tensor by which a file knows the user's module again


@dataclass
class ImageModel(Averageable, Prunable, Exportable):
    """A backbone with a linear head, for one event, several classes or several labels."""

    kind = "images"
    description = "a model for photographs"
    title = "Image classifier validation report"
    data_type = Photos
    uses_torch = True

    network: ImageNetwork
    card: Card
    journey: Journey = field(default_factory=Journey)
    unpruned: LinearHead | None = None  # the head before pruning, while the backbone is the same
    members: tuple[Member, ...] = ()  # of the committee, if the head is one
    training_sites: TrainingSites = field(default_factory=TrainingSites)
    module: torch.nn.Module | None = None  # the backbone as the user gave it, if it was a module
    whole_photographs: bool = False  # whether it is known to have learned from those alone
    _crop_was_chosen: bool = False  # by the first site's photographs, and not by the user
    _memory: Memory | None = None
    _flags: dict[bytes, int] = field(default_factory=dict)  # those found so far, by an image's hash

    @property
    def head(self) -> LinearHead:
        return self.network.linear_head()

    @property
    def mask(self) -> np.ndarray:
        return self.network.mask.cpu().numpy().copy()

    @property
    def has_learned(self) -> bool:
        """Whether it has been trained, here or elsewhere."""
        return bool(self.journey.visits or self.network.head.weight.any())

    def replace_head(self, head: LinearHead, mask: np.ndarray) -> None:
        self.unpruned = self.unpruned or self.head
        self.set_head(head)
        self.network.mask.copy_(torch.from_numpy(mask))

    @torch.no_grad()
    def set_head(self, head: LinearHead) -> None:
        self.network.head.weight.copy_(torch.from_numpy(head.weight).float())
        self.network.head.bias.copy_(torch.from_numpy(head.bias).float())

    def remove_masked_channels(self) -> bool:
        """Remove the masked channels from the last convolution, and return whether the backbone
        allowed it. The risks stay the same."""
        network = self.network
        kept, layers = network.mask.nonzero()[:, 0], backbones.last_layers(network.backbone)
        if network.architecture.custom or not layers or not 0 < len(kept) < len(network.mask):
            return False
        rows = {id(parameter) for layer in layers for parameter in layer.parameters()}
        total = dict(self.journey.anchor.total)
        for name, parameter in network.named_parameters():
            if name in total and (id(parameter) in rows or name == "head.weight"):
                total[name] = total[name].index_select(int(name == "head.weight"), kept)
        self.journey = replace(self.journey, anchor=Anchor(total))
        backbones.keep_channels(network.backbone, kept)
        backbones.keep_rows(network, kept, "centre", "spread", "mask")
        network.head.weight = torch.nn.Parameter(network.head.weight.detach()[:, kept])
        network.head.in_features = len(kept)
        network.architecture = replace(network.architecture, channels=len(kept))
        self.unpruned = None
        return True

    @classmethod
    def new_reader(cls, card: Card, by: Sequence[str]) -> PhotoReader:
        return PhotoReader(card.positive, by)

    def reader(self, by: Sequence[str]) -> PhotoReader:
        return PhotoReader(self.card.positive, by, self.card.outcome)

    def _note_flag(self, name: bytes, photo: Described) -> None:
        whole, disc = self.whole_photographs, bool(self.network.settings.rings)
        self._flags[name] = flag_of(photo, self.training_sites, whole_photographs=whole, disc=disc)

    def features(self, data: Photos, weight: np.ndarray | None = None) -> np.ndarray:
        pooled = pooled_features(self.network, data, weight, self._memory, self._note_flag)
        return self.network.standardised(pooled)

    def features_under(self, data: Photos, head: LinearHead, mask: np.ndarray) -> np.ndarray | None:
        return self.features(data, head.weight * mask) if self.network.detector_count else None

    @contextmanager
    def keeping_features(self) -> Iterator[None]:
        self._memory = Memory()
        try:
            yield
        finally:
            self._memory = None

    def logits(self, data: Photos) -> np.ndarray:
        """With detectors, the features can be many, so one photograph's are made at a time."""
        head, each = self.head, each_pooled(self.network, data, None, self._memory, self._note_flag)
        logits = [head(self.network.standardised(features))[0] for features in each]
        return np.reshape(logits, (len(data), len(head.bias)))

    def flags(self, data: Photos) -> np.ndarray | None:
        """A network that reads no patches flags only disc crops, and has no column without one."""
        judges, names = self.network.settings.reads_patches, data.contents.tolist()
        if not (judges or self.whole_photographs):
            return None
        if (unknown := np.array([name not in self._flags for name in names], bool)).any():
            self.logits(data.select(unknown))
        flags = np.array([self._flags[name] for name in names], np.uint8)
        return flags if judges or flags.any() else None

    def set_training_sites(self, sites: TrainingSites) -> None:
        """Take on where the training pictures lie. A backbone that changes leaves that unknown."""
        self.training_sites, self._flags = sites, {}

    @property
    def fits_calibration(self) -> bool:
        """A committee's members are calibrated by cross-fitting, on far more than a tune part."""
        return not self.network.settings.committee

    def settings(self) -> dict[str, object]:
        settings = self.network.settings
        shown = {k: v for k, v in asdict(settings).items() if k not in ("recipe", "framing")}
        training = training_settings(settings.recipe, self.journey)
        if settings.committee:
            training = {"members": len(self.members)}
            del shown["batch_size"]
        return {
            "model": f"{self.network.architecture.name}, with {len(self.mask):,} features",
            **({"event": self.card.positive} if self.card.positive else {}),
            "framing": settings.framing.words,
            **shown,
            **training,
        }

    def learner_settings(self) -> dict[str, Any]:
        """The file does not record which weights the backbone started from."""
        settings, recipe = self.network.settings, self.recipe
        name = self.network.architecture.name
        usual = settings.taps and is_default(name)
        found = {
            "backbone": (None if usual else name) if self.module is None else self.module,
            "preset": settings.preset,
            "frozen": settings.frozen,
            "size": settings.framing.size,
            "crop": settings.framing.crop,
            "crop_pct": settings.framing.crop_pct,
            "mean": settings.mean,
            "std": settings.std,
        }
        if settings.training is not Training.COMMITTEE:
            found |= {name: getattr(recipe, name) for name in _RECIPE_OPTIONS}
        return found

    def to_file(self) -> ModelFile:
        network = self.network
        tensors = stored_tensors(network, self.journey)
        if self.unpruned:
            tensors |= {f"unpruned.{name}": array for name, array in vars(self.unpruned).items()}
        if len(self.training_sites.radii):
            tensors |= {f"sites.{name}": a for name, a in vars(self.training_sites).items()}
        if network.architecture.custom:
            size = network.settings.framing.size
            tensors[_PROBE] = backbones.probe(network.backbone, size).numpy()
        details = _ClassifierDetails(
            network.architecture,
            network.settings,
            self.journey.visits,
            self.card,
            self.members,
            self.whole_photographs,
        )
        modules = {} if self.module is None else {"backbone": self.module}
        return ModelFile(self.kind, tensors, asdict(details), modules)

    @classmethod
    def from_file(cls, file: ModelFile, device: str) -> Self:
        details = TypeAdapter(_ClassifierDetails).validate_python(file.details)
        if not 0 < (size := details.settings.framing.size) <= LARGEST_SIZE:
            raise ValueError(f"its pictures are {size} pixels wide")
        if not LEAST_CROP_PCT <= (kept := details.settings.framing.crop_pct or 1) <= MOST_CROP_PCT:
            raise ValueError(f"its crop_pct is {kept}")
        with torch.random.fork_rng([]):
            backbone = _stored_backbone(file, details.architecture, size)
            network = ImageNetwork(details.architecture, details.settings, backbone)
            width, outputs = len(file.tensors["weights.mask"]), len(details.card.outcome.names)
            detectors = (
                file.tensors["weights.loadings"].shape[1] if details.settings.top_patches else 0
            )
            network.add_head(width, outputs, detectors)
        journey = load_into(network.to(device), file, details.visits)
        if network.eval().width() != len(network.mask):
            raise ValueError("its head does not fit its backbone")
        before = file.group("unpruned")
        unpruned = linear_head(before["weight"], before["bias"]) if before else None
        sites = TrainingSites(**file.group("sites"))
        if len(sites.radii) and sites.centres.shape != (*sites.radii.shape, network.term_width):
            raise ValueError("its training sites do not fit its backbone")
        if any(len(member.weights) != outputs for member in details.members):
            raise ValueError("its members do not fit its outcomes")
        module = file.modules.get("backbone")
        card, members, whole = details.card, details.members, details.whole_photographs
        return cls(network, card, journey, unpruned, members, sites, module, whole)

    def keep_the_rule(self) -> None:
        """The features' centres are the first site's, and cannot be taken out of the head."""
        visits, step = self.journey.visits, MIN_PATIENTS / 2  # the weight of 5 with and 5 without
        if visits and visits[0].samples < MIN_PATIENTS:
            raise InputError(
                f"This model began at a site with under {MIN_PATIENTS} training images, which its "
                "file would give away. Train it again."
            )
        self.journey = replace(self.journey, visits=rounded_visits(visits, MIN_PATIENTS))
        self.members = tuple(
            replace(m, weights=tuple(step * max(1, round(weight / step)) for weight in m.weights))
            for m in self.members
        )
        self.set_training_sites(self.training_sites.rounded())
        notice(
            "The image model is from a file of format version 1. Its counts are rounded and the "
            "mean features of its small sites are left out, which changes no risk. That file does "
            f"not count patients. If a site had under {MIN_PATIENTS} with an outcome, train the "
            "model again before you share it."
        )

    @classmethod
    def check_options(cls, options: ImageOptions) -> None:
        """Build the backbone on trial, which is quicker than reading every photograph."""
        headless_network(options)

    @classmethod
    def preset_penalties(cls, options: ImageOptions) -> Penalties:
        frozen = Training.of(options).frozen
        recipe = base_recipe(frozen)
        return Penalties(recipe.fisher, recipe.cmp, recipe.cmp_form, optional=frozen)

    @classmethod
    def create(
        cls, first: SiteFragment[Photos], card: Card, options: ImageOptions, device: str
    ) -> Self:
        """A checkpoint that keeps its own head is not trained, so it gets its threshold here."""
        crops = disc_crop_share(first.train)
        network, head = new_network(card, options, disc_crops=crops > MOST_CROPS)
        module = copy.deepcopy(options.modules.get("backbone"))
        model = cls(network.to(device).eval(), card, module=module)
        model.whole_photographs = crops < FEW_CROPS and network.settings.framing.crop != "disc"
        named = options.crop or options.crop_pct
        model._crop_was_chosen = bool(network.settings.taps) and not named
        model._note_unused(options)
        if network.settings.framing.crop == "disc" and model._crop_was_chosen:
            notice(
                f"The photographs of {first.name} are crops of the optic disc, so the model finds "
                "the disc in every picture and reads that alone. `crop='retina'` would read it all."
            )
        if head:
            model.set_head(head)
            rows = TuneRows.of(first.tune, model.logits(first.tune))
            set_threshold(card, rows, first.name)
            card.changes += ("taken from a checkpoint that was trained elsewhere",)
        return model

    @property
    def recipe(self) -> Recipe:
        return self.network.settings.recipe

    def configure(self, options: ImageOptions) -> None:
        """Of the backbone's options, only whether it is frozen can change."""
        network, before = self.network, self.network.settings
        options.require_unchanged(
            preset=before.preset,
            backbone=options.modules.get("backbone", network.architecture.name),  # load checked it
            weights=None,
            size=before.framing.size,
            crop=before.framing.crop,
            crop_pct=before.framing.crop_pct,
            mean=before.mean,
            std=before.std,
        )
        settings = with_frozen(before, options.frozen, network.backbone)
        network.settings = replace(settings, recipe=options.applied_to(settings.recipe))
        self._note_unused(options)

    def drop_anchor(self) -> None:
        recipe = replace(self.recipe, fisher=0.0, anchored=())
        self.network.settings = replace(self.network.settings, recipe=recipe, committee=False)

    def _note_unused(self, options: ImageOptions) -> None:
        unused = [f"`{name}`" for name in _RECIPE_OPTIONS if getattr(options, name) is not None]
        unused += ["`rounds`"] if options.rounds > 1 else []
        if unused and self.network.settings.committee:
            notice(
                f"The head is a committee, whose members are each fitted once and to the end, so "
                f"it makes no use of {listed(unused)}."
            )

    def check_enough(self, training: Sequence[SiteFragment]) -> None:
        each = (without_rare_labels(f.train, self.card.outcome.task) for f in training)
        if not (self.has_learned or any(learnable(train).any() for train in each)):
            limit = min((f.train.limits.min_patients for f in training), default=MIN_PATIENTS)
            raise InputError(
                f"No site or fragment has {limit} training patients with an outcome and as many "
                "without it, and a model's file would give fewer away. Add patients, or use "
                "`pooled=True`."
            )

    def tune_rows(self, site: SiteFragment[Photos]) -> TuneRows | None:
        if not self.has_learned:
            self.check_enough([site])
        return super().tune_rows(site)

    def check_sites(self, training: Sequence[SiteFragment], external: Sequence[Site]) -> None:
        """Every fragment that is large enough to learn from must have different labels, and the
        order of the fragments must not decide the crop."""
        if self._crop_was_chosen and len(training) > 1:
            kinds = {
                disc_crop_share(f.train) > MOST_CROPS: f.name for f in training if len(f.train)
            }
            if len(kinds) > 1:
                raise InputError(
                    f"{kinds[True]} has crops of the optic disc, and {kinds[False]} has whole "
                    "photographs. Give `crop='disc'` to read the disc in both, as glaucoma needs, "
                    "or `crop='retina'` to read each picture as it is."
                )
        for fragment in training:
            labels = fragment.train.labels
            differ = ((labels == 1).any(0) & (labels == 0).any(0)).any()
            if has_enough_patients(fragment.train) and not differ:
                raise InputError(
                    f"The {len(labels):,} training image(s) of {fragment.name} all have the same "
                    "label, so there is nothing to learn. Check the labels and `positive`, or "
                    "leave the site out."
                )

    def adopt_inputs(self, fragment: SiteFragment[Photos]) -> None:
        if kept := usable(self.card.outcome, fragment):
            self._prepare_for(kept.train)

    def fit_site(self, visit: PlannedVisit, checkpoint: EpochFile | None) -> None:
        if not (fragment := usable(self.card.outcome, visit.fragment)):
            return
        training, task = self.network.settings.training, self.card.outcome.task
        self._note_disc_crops(fragment)
        if training is Training.COMMITTEE:
            self._add_member(fragment)
            return
        self._prepare_for(fragment.train)
        if training is Training.FINE_TUNING:
            self.set_training_sites(TrainingSites())
        visit = replace(visit, fragment=fragment)
        self.journey = train_network(self.network, task, visit, self.journey, checkpoint)

    def _note_disc_crops(self, fragment: SiteFragment[Photos]) -> None:
        if self.whole_photographs and disc_crop_share(fragment.train) >= FEW_CROPS:
            self.whole_photographs, self._flags = False, {}
            notice(
                f"{fragment.name} has crops of the optic disc, and the model began with whole "
                "photographs. Train it afresh with `crop='disc'`, which makes them alike.",
                fragment.name,
            )

    def _prepare_for(self, train: Photos) -> None:
        """Initialise a new model at its first fragment, and drop the records of pruning that
        further training would make untrue."""
        network, card = self.network, self.card
        if not (self.has_learned or network.head.bias.any() or network.centre.any()):
            initialise(network, card.outcome.task, train)
        self.unpruned = None
        zeroed = [change for change in card.changes if change.startswith("backbone-")]
        if zeroed and not network.settings.frozen:
            notice(
                "Training lets the backbone's zeroed weights grow back. `frozen=True` would keep "
                "them."
            )
            card.changes = tuple(change for change in card.changes if change not in zeroed)

    def _add_member(self, fragment: SiteFragment[Photos]) -> None:
        """Fit a head to this fragment alone, and merge it into the model's, unless it is in it."""
        card, task, train = self.card, self.card.outcome.task, fragment.train
        limit = train.limits.min_patients
        member = Member(fragment.name, key_of(train), weights_of(task, train.labels, limit))
        if any(earlier.key == member.key for earlier in self.members):
            return
        seen = {site.digest for site in card.sites if site.trained} & digests_in(fragment.key)
        if seen or any(earlier.name == member.name for earlier in self.members):
            notice(
                f"The model already has a member from {member.name}, with other photographs, "
                "labels, masks or fragments. That one stays, so the site counts twice. To replace "
                "it, train the model afresh.",
                member.name,
            )
        fit, sites = fit_member(self.network, task, train), self.training_sites
        # The present risks are averaged, with any calibration after pruning or at a new site.
        self.set_head(folded(self.head, card.calibration))
        card.calibration = (Calibration(),) * len(card.calibration)
        merge(self.network, fit, share_of(task, (*self.members, member)), first=not self.members)
        if self.network.settings.reads_patches and len(sites.radii) == len(self.members):
            self.set_training_sites(sites.plus(fit.wholes))
        self.members, self.unpruned = (*self.members, member), None
        visit = Visit(fragment.name, fragment.key, rounded_down(len(train), limit), 0, 0)
        self.journey = replace(self.journey, visits=(*self.journey.visits, visit))

    def add_visits(self, copies: Sequence[Self]) -> None:
        visits = merged_visits(self.journey.visits, (model.journey.visits for model in copies))
        self.journey = replace(self.journey, visits=visits)
        self.whole_photographs = all(model.whole_photographs for model in copies)

    def to_onnx(self) -> OnnxFile:
        return classifier_as_onnx(self.network, self.card)


@dataclass(frozen=True)
class _ClassifierDetails:
    """The JSON of an image model's file."""

    architecture: Architecture
    settings: ImageSettings
    visits: tuple[Visit, ...]
    card: StoredCard
    members: tuple[Member, ...] = ()
    whole_photographs: bool = False


def _stored_backbone(file: ModelFile, architecture: Architecture, size: int) -> Any:
    """Build a file's backbone by its name, or else from the module that the user gives again."""
    module, name = file.modules.get("backbone"), architecture.name
    if not architecture.custom:
        if module is not None and backbones.module_name(module) != name.partition(".")[0]:
            raise NeedsModules(f"is built on {name}, and needs no module. Leave `backbone` out.")
        return backbones.build(architecture, size)
    if module is None:
        raise NeedsModules(
            f"holds the weights of a torch module ({name}), but not its code. In Python, make the "
            "module as you did for training, open the model with "
            "secondsite.load(path, backbone=module), and use the result in place of the path."
        )
    try:
        backbone, _ = backbones.from_module(module, size)
    except InputError as error:
        raise NeedsModules(f"cannot be opened. {error}") from None
    backbones.keep_blocks(backbone, architecture.blocks)
    if other := load_if_alike(backbone, file.group("weights.backbone")):
        fault = f"they differ in {listed(other, 3)}"
    elif backbones.agree(backbones.probe(backbone, size), torch.from_numpy(file.tensors[_PROBE])):
        return backbone
    else:
        fault = "with the same weights, it gives other features"
    raise NeedsModules(
        f"was trained with another module ({name}) than the one in `backbone`: {fault}. Make the "
        "module as you did for training."
    )
