"""A new classifier: on a backbone, or from a checkpoint that is already one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from secondsite.data.photos.framing import Crop, Framing
from secondsite.data.photos.targets import is_cut
from secondsite.data.tables.labels import PLAIN, canonical
from secondsite.errors import InputError, listed
from secondsite.evidence.calibration import Calibration
from secondsite.evidence.outcome import Outcome
from secondsite.models.card import Card
from secondsite.models.images import settings as presets
from secondsite.models.images.architecture import build
from secondsite.models.images.checkpoints import State, load_into, only_head
from secondsite.models.images.model import Classifier
from secondsite.models.images.network import ImageNetwork
from secondsite.models.images.sources import BackboneSource, find_source, unavailable
from secondsite.notices import notice
from secondsite.pruning.heads import LinearHead, with_one_output
from secondsite.training.devices import seeded


@dataclass(frozen=True)
class Wish:
    """The options that shape a new model. None leaves the choice to the preset."""

    preset: str
    seed: int
    as_it_is: bool = False  # keep the checkpoint's own head, and train nothing
    backbone: str | None = None
    weights: str | None = None
    frozen: bool | None = None
    size: int | None = None
    crop: Crop | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Draft:
    """A network that waits for its head, since the outcome is known only from the sites."""

    network: ImageNetwork
    width: int
    head: LinearHead | None  # the checkpoint's own, if it is to be kept
    classes: tuple[str, ...]

    def finished(self, card: Card, classes: Sequence[str], device: torch.device) -> Classifier:
        with torch.random.fork_rng([]):
            self.network.add_head(self.width, len(card.outcome.names))
        card.calibration = (Calibration(),) * len(card.outcome.names)
        card.threshold = card.threshold if card.outcome.task == "binary" else None
        model = Classifier(self.network.to(device).eval(), card)
        if self.head:
            model.set_head(_in_our_order(self.head, classes or self.classes, card))
        return model


def draft(wish: Wish) -> Draft:
    usual = presets.PAPER_BACKBONE if wish.preset == "paper" else presets.DEFAULT_BACKBONE
    name = wish.backbone or usual
    frozen = presets.is_frozen(wish.preset, wish.backbone, wish.frozen)
    travels = frozen and name == presets.DEFAULT_BACKBONE and not wish.as_it_is
    source = find_source(name, wish.weights)
    size = wish.size or (presets.CROSS_CAMERA_SIZE if travels else source.size)
    framing = Framing(size, wish.crop or ("none" if wish.as_it_is else "retina"))
    with seeded(np.random.default_rng(wish.seed), torch.device("cpu")):
        backbone, left = _backbone(source, size)
    settings = presets.preset_for(wish.preset, framing, frozen, presets.has_attention(backbone))
    settings = replace(
        settings, mean=wish.mean or tuple(source.mean), std=wish.std or tuple(source.std)
    )
    architecture = source.architecture
    if travels and architecture.vit:
        settings = presets.with_cross_camera_defaults(settings)
        backbone.blocks = backbone.blocks[: max(settings.taps)]
        architecture = replace(
            architecture, vit=replace(architecture.vit, depth=max(settings.taps))
        )
    network = ImageNetwork(architecture, settings, backbone).eval()
    try:
        width = network.width()
    except (RuntimeError, AssertionError, ValueError):
        raise _wrong_size(source, size) from None
    if not wish.as_it_is:
        return Draft(network, width, None, ())
    if not source.checkpoint or not (head := only_head(left, width)):
        raise InputError(
            "--epochs 0 keeps a checkpoint's classifier as it is, which must be one linear layer "
            f"on the backbone's {width:,} features. Beside the backbone, there is "
            f"{listed(left) or 'nothing'}. Use --frozen to fit a new one."
        )
    notice(
        f"The checkpoint is taken to expect this. {framing.words} Scale to 0–1, subtract "
        f"{listed(settings.mean)} and divide by {listed(settings.std)}. If it does not, give "
        "--size, --crop, --mean and --std."
    )
    notice(
        "The checkpoint may have been trained on any of these images, so only a site that it never "
        "saw can validate it."
    )
    return Draft(network, width, head, source.checkpoint.classes)


def _backbone(source: BackboneSource, size: int) -> tuple[Any, State]:
    name = source.architecture.name
    try:
        backbone = build(source.architecture, size, source.pretrained)
    except (AssertionError, ZeroDivisionError):
        raise _wrong_size(source, size) from None
    except Exception:  # the errors of timm and its download client share no base class
        if source.pretrained:
            raise unavailable(name) from None
        raise
    return backbone, load_into(backbone, name, source.checkpoint) if source.checkpoint else {}


def _wrong_size(source: BackboneSource, size: int) -> InputError:
    return InputError(
        f"{source.architecture.name} cannot take pictures of {size} pixels. "
        f"Leave --size out, or give {source.size}."
    )


def _in_our_order(head: LinearHead, classes: Sequence[str], card: Card) -> LinearHead:
    """A checkpoint's outputs mean `classes`. Unless those are numbers, nothing is assumed."""
    outcome, outputs = card.outcome, len(head.bias)
    binary = outcome.task == "binary"
    if outputs not in ((1, 2) if binary else (len(outcome.names),)):
        raise InputError(
            f"The checkpoint has {outputs} output(s), but the labels give {_words(outcome)}. "
            "Use the labels that it was trained on, or --frozen to fit a new head."
        )
    if binary and outputs == 1:  # the logit of the second of two classes
        if not classes and (is_cut(card.positive) or canonical(card.positive or "1") in PLAIN):
            return head
        head, outputs = LinearHead(np.r_[0 * head.weight, head.weight], np.r_[0, head.bias]), 2
    wanted = [canonical(name) for name in outcome.names]
    if binary:
        wanted = ["1" if is_cut(card.positive) else canonical(card.positive or "1")]
    given = [canonical(name) for name in classes] or [str(index) for index in range(outputs)]
    if binary and wanted[0] in PLAIN and set(given) <= set(PLAIN):
        wanted, given = [str(PLAIN[wanted[0]])], [str(PLAIN[name]) for name in given]
    if len(set(given)) != outputs or not set(wanted) <= set(given):
        raise InputError(
            f"Say what the checkpoint's outputs mean: give --classes with its {outputs} labels "
            f"in its order, separated by commas. They must include {listed(wanted, 12)}."
        )
    order = [given.index(name) for name in wanted]
    order = [1 - order[0], order[0]] if binary else order
    ordered = LinearHead(head.weight[order], head.bias[order])
    return with_one_output(ordered) if binary else ordered


def _words(outcome: Outcome) -> str:
    if outcome.task == "binary":
        return "one event"
    return f"{len(outcome.names)} {outcome.task} ({listed(outcome.names)})"
