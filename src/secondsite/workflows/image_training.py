"""`train images`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast

from secondsite.data.images.framing import Crop
from secondsite.data.images.photos import Photos, pool
from secondsite.data.images.sites import ImageReader
from secondsite.errors import InputError, listed, require_choice, require_range
from secondsite.notices import keep_notices
from secondsite.report.training import forgetting_section
from secondsite.storage import run_folder
from secondsite.storage.card import Card
from secondsite.training.devices import choose_device
from secondsite.workflows.itinerary import Itinerary, recipe_changes, require_same_preset
from secondsite.workflows.models import load_classifier, remember
from secondsite.workflows.reporting import MAX_RESAMPLES, RESAMPLES, Extras, Scored
from secondsite.workflows.results import Run
from secondsite.workflows.sites import Place, Sources, Split, read_sites, subgroup_columns


@keep_notices()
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
    from secondsite.vision.creation import Wish, draft
    from secondsite.vision.settings import LARGEST_SIZE, PRESETS, SMALLEST_SIZE, with_frozen
    from secondsite.vision.train import choose_at, train_on

    as_it_is = epochs == 0 and not from_model
    changed = recipe_changes(fisher, cmp, cmp_form, None if as_it_is else epochs, seed)
    require_range("--fragments", fragments, 1, 1000)
    require_range("--rounds", rounds, 1, 1000)
    require_range("--resamples", resamples, 0, MAX_RESAMPLES)
    require_range("--size", size, SMALLEST_SIZE, LARGEST_SIZE)
    require_choice("--preset", preset, PRESETS)
    require_choice("--crop", crop, ("retina", "none"))
    if classes and not as_it_is:
        raise InputError("--classes names a checkpoint's outputs, for --epochs 0. Leave it out.")
    run_folder.require_free(Path(out), force)
    where = choose_device(device)
    if from_model:
        fixed = {"--backbone": backbone, "--weights": weights, "--size": size, "--crop": crop}
        model = load_classifier(Path(from_model), device)
        own = model.network.settings
        same = {"--backbone": model.network.architecture.name, "--size": own.framing.size}
        same["--crop"] = own.framing.crop
        if given := [k for k, v in fixed.items() if v is not None and v != same.get(k)]:
            raise InputError(f"The --from model brings its own. Leave out {listed(given)}.")
        require_same_preset(preset, own.preset)
        model.network.settings = with_frozen(own, frozen, model.network.backbone)
        card = model.card
    else:
        name, file = (None if given is None else str(given) for given in (backbone, weights))
        shape = size, cast(Crop | None, crop), as_it_is, seed or 0
        new, card = draft(Wish(preset or "default", name, file, frozen, *shape)), Card(seed or 0)

    card.positive = card.positive if positive is None else str(positive)
    read = ImageReader(card.positive, subgroup_columns(by), card.outcome if from_model else None)
    development, outside = read_sites(read, sites, external, card.sites)
    card.outcome, card.positive = read.outcome or card.outcome, read.positive
    if not from_model:
        named = classes.split(",") if isinstance(classes, str) and classes else classes
        model = new.finished(card, named, where)
    network = model.network
    network.settings = replace(network.settings, recipe=changed(network.settings.recipe))

    parts = [Split.of(site, card.split_seed) for site in development]
    joined = pool if pooled or as_it_is else None
    plan = Itinerary.of(parts, card.split_seed, fragments, joined, Photos.labelled, "image")
    extras = Extras("Image classifier validation report", settings={"device": str(where)})
    if as_it_is:
        choose_at(model, plan.fragments[0].tune, plan.fragments[0].name, recalibrate=False)
        card.changes += ("taken from a checkpoint that was trained elsewhere",)
    else:
        train_on(model, plan.fragments, rounds, partial(plan.record, model, rounds))
        extras.sections.append(forgetting_section(plan.history))
        extras.metrics["history"] = plan.history
        extras.settings |= {"fragments": fragments, "rounds": rounds, "pooled": pooled}
    remember(card, development)

    scored = Scored.of([part.test for part in parts], outside)
    predictions = scored.predictions(model)
    validation = scored.judge(predictions, resamples)
    return scored.write_run(Path(out), model, predictions, validation, extras, force)
