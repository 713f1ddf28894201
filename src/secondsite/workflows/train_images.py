"""`train images`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch

from secondsite.data.photos.photos import Photos
from secondsite.data.photos.reader import PhotoReader
from secondsite.errors import InputError, listed, require_choice, require_range
from secondsite.models.base import load_classifier
from secondsite.models.card import Card
from secondsite.models.options import BackboneOptions, TrainOptions
from secondsite.runs.cohort import Split, read_sites
from secondsite.runs.evaluate import RESAMPLES, Extras
from secondsite.runs.results import Run
from secondsite.runs.schedule import Itinerary
from secondsite.runs.sources import Place, Sources, subgroup_columns
from secondsite.runs.train import Course, training

if TYPE_CHECKING:
    from secondsite.models.images.model import Classifier

TITLE = "Image classifier validation report"


def train_images(
    sites: Sources,
    out: Place,
    *,
    external: Sources = (),
    backbone: Place | None = None,
    weights: Place | None = None,
    frozen: bool | None = None,
    size: int | None = None,
    crop: str | None = None,
    mean: str | Sequence[float] | None = None,
    std: str | Sequence[float] | None = None,
    classes: str | Sequence[str] = (),
    from_model: Place | None = None,
    fragments: int = 1,
    rounds: int = 1,
    pooled: bool = False,
    preset: str | None = None,
    fisher: float | None = None,
    cmp: float | None = None,
    cmp_form: str | None = None,
    positive: str | None = None,
    by: str | Sequence[str] = (),
    epochs: int | None = None,
    seed: int | None = None,
    resamples: int = RESAMPLES,
    device: str = "auto",
    force: bool = False,
) -> Run:
    """Train a classifier of photographs at each site in turn, score it, and write the folder `out`.

    The arguments are the command's options; `from_model` is `--from`. One left at None comes from
    the incoming model if there is one, and otherwise from the preset.
    """
    # Imported here, so that `from secondsite import *` needs no extra.
    from secondsite.models.images.fit import choose_at

    as_it_is, groups = epochs == 0 and not from_model, tuple(subgroup_columns(by))
    if classes and not as_it_is:
        raise InputError("--classes names a checkpoint's outputs, for --epochs 0. Leave it out.")
    pooled, epochs = (True, None) if as_it_is else (pooled, epochs)
    options = TrainOptions(
        fragments, rounds, pooled, preset, fisher, cmp, cmp_form, positive, groups, epochs, seed
    )
    shape = BackboneOptions.of(
        backbone=backbone, weights=weights, frozen=frozen, size=size, crop=crop, mean=mean, std=std
    )
    outputs = classes.split(",") if isinstance(classes, str) and classes else classes
    with training(Path(out), device, resamples, force) as run:
        kept = outputs if as_it_is else None
        course = image_course(sites, external, from_model, options, run.device, shape, kept)
        if as_it_is:
            model, whole = cast("Classifier", course.model), course.plan.fragments[0]
            choose_at(model, whole.tune, whole.name, recalibrate=False)
            model.card.changes += ("taken from a checkpoint that was trained elsewhere",)
        else:
            run.travel(course)
        return run.conclude(course)


def image_course(
    sites: Sources,
    external: Sources,
    start: Place | None,
    options: TrainOptions,
    device: torch.device,
    shape: BackboneOptions,
    outputs: Sequence[str] | None = None,
) -> Course[Photos]:
    """With `outputs`, even none, a checkpoint keeps its own head and is not to be trained."""
    from secondsite.models.images import fit as train
    from secondsite.models.images.build import Wish, draft
    from secondsite.models.images.settings import LARGEST_SIZE, SMALLEST_SIZE

    require_range("--size", shape.size, SMALLEST_SIZE, LARGEST_SIZE)
    require_choice("--crop", shape.crop, ("retina", "none"))
    if start:
        model = _incoming(Path(start), options, shape, device)
        card = model.card
    else:
        seed = options.seed or 0
        new = draft(Wish(options.preset or "default", seed, outputs is not None, **vars(shape)))
        card = Card(seed)
    card.positive = card.positive if options.positive is None else str(options.positive)
    read = PhotoReader(card.positive, options.by, card.outcome if start else None)
    development, outside = read_sites(read, sites, external, card.sites)
    card.outcome, card.positive = read.outcome or card.outcome, read.positive
    if not start:
        model = new.finished(card, outputs or (), device)
    settings = model.network.settings
    model.network.settings = replace(settings, recipe=options.changed(settings.recipe))
    parts = [Split.of(site, card.split_seed) for site in development]
    plan = Itinerary.of(parts, card.split_seed, options.fragments, options.pooled)
    for fragment in plan.fragments * (outputs is None):
        train.require_contrast(fragment)
    return Course(model, train, options, parts, outside, plan, Extras(TITLE))


def _incoming(
    path: Path, options: TrainOptions, shape: BackboneOptions, device: torch.device
) -> "Classifier":
    from secondsite.models.images.settings import with_frozen

    model = load_classifier(path, str(device))
    network, own = model.network, model.network.settings
    same = {
        "backbone": network.architecture.name,
        "weights": None,
        "size": own.framing.size,
        "crop": own.framing.crop,
        "mean": own.mean,
        "std": own.std,
    }
    if given := [f"--{k}" for k, value in same.items() if getattr(shape, k) not in (None, value)]:
        raise InputError(f"The --from model brings its own. Leave out {listed(given)}.")
    options.require_preset(own.preset)
    network.settings = with_frozen(own, shape.frozen, network.backbone)
    return model
