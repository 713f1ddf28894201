"""The parts of `prune` that change an image model's backbone."""

import copy
from collections.abc import Sequence
from pathlib import Path

from secondsite.data.photos.photos import Photos
from secondsite.errors import InputError
from secondsite.models.base import remember
from secondsite.models.images.cost import costs
from secondsite.models.images.model import Classifier
from secondsite.models.images.network import ImageNetwork
from secondsite.models.images.savings_report import savings_section, savings_summary
from secondsite.models.images.weight_pruning import prune_and_fine_tune, require_method_applies
from secondsite.report.pruning import BACKBONE_METHODS
from secondsite.runs.cohort import Split
from secondsite.runs.evaluate import Extras, Scored
from secondsite.runs.results import Run
from secondsite.workflows.pooled_rows import PooledRows
from secondsite.workflows.pruning_variants import HeadVariant

EPOCHS = 5


def remove_channels(model: Classifier, photos: Photos, extras: Extras) -> None:
    """After its head was pruned. The report says what that saves, even if it is nothing."""
    before = copy.deepcopy(model.network)
    if model.remove_masked_channels():
        extras.opening.append("The dropped channels are removed from the last convolution.")
        _add_savings(before, model.network, photos, extras)
    else:
        extras.opening.append("The backbone is unchanged, so no time is saved.")


def prune_backbone(
    model: Classifier,
    splits: Sequence[Split[Photos]],
    scored: Scored,
    out: Path,
    *,
    method: str,
    keep: float | None,
    epochs: int | None,
    refit: bool,
    resamples: int,
    force: bool,
) -> Run:
    require_method_applies(model, method)
    name, usual = BACKBONE_METHODS[method]
    keep, epochs = usual if keep is None else keep, EPOCHS if epochs is None else epochs
    train, tune = (
        Photos.pool([getattr(s, p).trainable() for s in splits]) for p in ("train", "tune")
    )
    if not (len(train) and len(tune)):
        raise InputError("The sites have no labelled training or tune images. Give them more.")
    before, unpruned = scored.predictions(model), copy.deepcopy(model.network)
    prune_and_fine_tune(model, method, keep, epochs, train, tune)
    rows, final = (
        PooledRows.of(model, [tune], "tune"),
        HeadVariant(model.head, model.mask, model.card),
    )
    model.card = (final.refitted(rows) if refit else final).with_threshold(rows).card
    model.card.changes += (f"{method} pruning to {keep:g}",)
    remember(model.card, [split.site for split in splits])

    after = scored.predictions(model)
    validation = scored.judge(after, resamples, before, ("Pruned", "Unpruned"))
    extras = Extras(
        "Pruning report",
        [f"{name.format(keep=f'{100 * keep:g}%')}, with up to {epochs} epoch(s) of training."],
        settings={"method": method, "keep": keep, "pruning_epochs": epochs, "refit": refit},
    )
    _add_savings(unpruned, model.network, train, extras)
    return scored.write_run(out, model, after, validation, extras, force)


def _add_savings(before: ImageNetwork, after: ImageNetwork, photos: Photos, extras: Extras) -> None:
    pair = costs(before, after, photos)
    extras.opening[-1] += f" {savings_summary(*pair)}"
    extras.sections.append(savings_section(*pair))
    extras.metrics["savings"] = dict(zip(("unpruned", "pruned"), pair, strict=True))
