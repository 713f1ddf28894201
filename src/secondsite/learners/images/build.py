"""Build a new classifier's network, on a backbone or from a checkpoint that is a classifier."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, cast

import numpy as np
import torch

from secondsite.errors import InputError, listed
from secondsite.learners.card import Card
from secondsite.learners.images import settings as presets
from secondsite.learners.images.backbones import (
    IMAGENET,
    architecture_of,
    build,
    from_module,
    keep_blocks,
    patch_side,
)
from secondsite.learners.images.bfloat16 import round_weights
from secondsite.learners.images.network import ImageNetwork
from secondsite.learners.images.settings import Training
from secondsite.learners.images.sources import (
    BackboneSource,
    State,
    find_source,
    load_into,
    module_source,
    only_head,
    unavailable,
)
from secondsite.learners.options import ImageOptions
from secondsite.metrics.sample import Outcome
from secondsite.notices import notice
from secondsite.pruning.heads import LinearHead, with_one_output
from secondsite.sites.photos.decoding import LANDMARKS, Crop, Framing
from secondsite.sites.photos.labels import is_cut_off
from secondsite.tables.labels import PLAIN, canonical
from secondsite.training.devices import seeded


@dataclass(frozen=True)
class HeadlessNetwork:
    """A network that has no head yet, since only the sites' labels tell what it must predict."""

    network: ImageNetwork
    width: int  # the number of its features
    head: LinearHead | None = None  # a checkpoint's own, if that is kept as it is
    classes: Sequence[str] = ()  # what that head's outputs stand for


def new_network(
    card: Card, options: ImageOptions, *, disc_crops: bool = False
) -> tuple[ImageNetwork, LinearHead | None]:
    """Build a network for the card's outcome. If the options keep a checkpoint as it is, return
    the checkpoint's head too, with its outputs in the order of the card."""
    built = headless_network(options, disc_crops=disc_crops)
    with torch.random.fork_rng([]):
        built.network.add_head(built.width, len(card.outcome.names))
    return built.network, built.head and _in_our_order(built.head, built.classes, card)


def headless_network(options: ImageOptions, *, disc_crops: bool = False) -> HeadlessNetwork:
    """Build all of the network that does not depend on the labels, or refuse the options.

    `disc_crops` says whether the first site's pictures are crops of the optic disc.
    """
    usual = presets.PAPER_BACKBONE if options.preset == "paper" else presets.DEFAULT_BACKBONE
    given = usual if options.backbone in (None, "") else options.backbone
    training = Training.of(options)
    frozen, named = training.frozen, isinstance(given, str | PathLike)
    weights = str(options.weights) if options.weights else None
    if weights and not named:
        raise InputError("A module in `backbone` brings its weights with it. Leave `weights` out.")
    source = find_source(str(given), weights) if named else module_source(given)
    published = None if options.trains else source.published
    size = options.size or (published or source).size
    may_travel = frozen and options.trains and options.preset != "paper"
    patch = patch_side(source.architecture, source.size, given) if may_travel else None
    if patch and disc_crops and not (options.crop or options.crop_pct):
        options = replace(options, crop="disc")
    if patch and named and not options.size:  # a module is made for one size
        size = patch * round(presets.SIZES.get(options.crop, presets.SIZES[None]) / patch)
    mean = tuple(cast(Any, options.mean) or source.mean)
    framing = _framing(options, size, mean, published)
    with seeded(np.random.default_rng(options.seed or 0), torch.device("cpu")):
        backbone, unused = _backbone(source, size) if named else from_module(given, size)
        architecture = source.architecture
        if not named:
            architecture = architecture_of(backbone, architecture.name, size)
    attention = presets.has_attention(backbone)
    settings = presets.preset_for(options.preset or "default", framing, frozen, attention)
    settings = replace(
        settings,
        recipe=options.applied_to(settings.recipe),
        mean=mean,
        std=tuple(cast(Any, options.std) or source.std),
        committee=training is Training.COMMITTEE,
    )
    if architecture.custom:
        notice(
            "The model's file holds the weights of the module in `backbone`, but not its code. "
            "In Python, open it with secondsite.load(path, backbone=module)."
        )
    if patch:
        depth, patches = len(backbone.blocks), (size // patch) ** 2
        settings = presets.with_cross_camera_defaults(settings, depth, patches)
        architecture = replace(architecture, blocks=max(settings.taps))
        keep_blocks(backbone, architecture.blocks)
        if not architecture.custom:
            round_weights(backbone)
    network = ImageNetwork(architecture, settings, backbone).eval()
    try:
        width = network.width()
    except (RuntimeError, AssertionError, ValueError):
        raise _wrong_size(source, size) from None
    if options.trains:
        from_file = weights and source.checkpoint and not source.checkpoint.arguments
        if from_file and not options.mean and (settings.mean, settings.std) != IMAGENET:
            notice(
                f"The weights are taken to expect the scaling of {given}: subtract "
                f"{listed(settings.mean)} and divide by {listed(settings.std)}. If they do not, "
                "give `mean` and `std`."
            )
        return HeadlessNetwork(network, width)
    if not (head := only_head(unused, width)):
        raise InputError(
            "`epochs=0` keeps a checkpoint's classifier as it is, which must be one linear layer "
            f"on the backbone's {width:,} features. Beside the backbone, there is "
            f"{listed(unused) or 'no such layer'}. Use `frozen=True` to fit a new one."
        )
    if not (published or options.crop or options.crop_pct):
        raise InputError(
            "The checkpoint does not say how its pictures were cropped, in a way that can be "
            "followed here, and a wrong guess would change its risks. "
            "Copy that from its validation transform. For Resize(256) and CenterCrop(224), give "
            "`crop_pct=0.875`, which is 224 / 256. For Resize((224, 224)), which stretches the "
            "whole picture, give `crop='none'`. For a crop to the retina, give `crop='retina'`."
        )
    _note_assumptions(settings)
    saved = source.checkpoint.classes if source.checkpoint else ()
    classes = cast(tuple[str, ...], options.classes) or saved
    return HeadlessNetwork(network, width, head, classes)


def _framing(
    options: ImageOptions, size: int, mean: tuple[float, ...], published: Framing | None
) -> Framing:
    """Return the framing that the options ask for. What they leave open is as published."""
    framing = replace(published, size=size) if published else Framing(size)
    if options.crop not in (None, framing.crop) or (options.crop_pct and not published):
        framing = replace(framing, crop=cast(Crop, options.crop or "centre"), crop_pct=None)
    crop_pct = options.crop_pct or framing.crop_pct
    if framing.crop == "border" or not (options.trains or framing.crop in LANDMARKS):
        crop_pct = crop_pct or framing.usual_crop_pct
    if framing.crop == "border":
        red, green, blue = (round(255 * colour) for colour in mean)
        framing = replace(framing, fill=(red, green, blue))
    return replace(framing, crop_pct=crop_pct)


def _note_assumptions(settings: presets.ImageSettings) -> None:
    """Tell the user what cannot be known of a checkpoint that was trained elsewhere."""
    notice(
        f"The checkpoint is taken to expect this. {settings.framing.words} Scale to 0–1, subtract "
        f"{listed(settings.mean)} and divide by {listed(settings.std)}. If it does not, give "
        "`size`, `crop`, `crop_pct`, `mean` and `std`."
    )
    notice(
        "The checkpoint may have been trained on any of these images, so only a site that it never "
        "saw can validate it."
    )


def _backbone(source: BackboneSource, size: int) -> tuple[Any, State]:
    """Return the backbone with its weights, and the checkpoint's tensors that it has no use for."""
    name = source.architecture.name
    try:
        backbone = build(source.architecture, size, source.pretrained)
    except (AssertionError, ZeroDivisionError):
        raise _wrong_size(source, size) from None
    except Exception as error:  # the errors of timm and its download client share no base class
        if source.pretrained:
            raise unavailable(name, error) from None
        raise
    return backbone, load_into(backbone, name, source.checkpoint) if source.checkpoint else {}


def _wrong_size(source: BackboneSource, size: int) -> InputError:
    return InputError(
        f"{source.architecture.name} cannot take pictures of {size} pixels. "
        f"Leave `size` out, or give {source.size}."
    )


def _in_our_order(head: LinearHead, classes: Sequence[str], card: Card) -> LinearHead:
    """Return a checkpoint's head, whose outputs mean `classes`, with them in the card's order.

    Without `classes`, the outputs are taken to be the labels 0, 1, 2 and so on.
    """
    outcome, outputs = card.outcome, len(head.bias)
    binary = outcome.task == "binary"
    if outputs not in ((1, 2) if binary else (len(outcome.names),)):
        raise InputError(
            f"The checkpoint has {outputs} output(s), but the labels give {_words(outcome)}. "
            "Use the labels that it was trained on, or `frozen=True` to fit a new head."
        )
    if binary and outputs == 1:  # the logit of the second of two classes
        if not classes and (is_cut_off(card.positive) or canonical(card.positive or "1") in PLAIN):
            return head
        head, outputs = LinearHead(np.r_[0 * head.weight, head.weight], np.r_[0, head.bias]), 2
    wanted = [canonical(name) for name in outcome.names]
    if binary:
        wanted = ["1" if is_cut_off(card.positive) else canonical(card.positive or "1")]
    given = [canonical(name) for name in classes] or [str(index) for index in range(outputs)]
    if binary and wanted[0] in PLAIN and set(given) <= set(PLAIN):
        wanted, given = [str(PLAIN[wanted[0]])], [str(PLAIN[name]) for name in given]
    if len(set(given)) != outputs or not set(wanted) <= set(given):
        raise InputError(
            f"Say what the checkpoint's outputs mean: give `classes` with its {outputs} labels "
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
