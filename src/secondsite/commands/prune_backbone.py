"""The methods of `prune` that change an image model's backbone, and not only its head."""

import copy
from collections.abc import Sequence
from pathlib import Path

from secondsite.commands.pooled_rows import PooledRows
from secondsite.commands.pruning_variants import HeadVariant
from secondsite.errors import InputError
from secondsite.learners.development import Split
from secondsite.learners.images.model import ImageModel
from secondsite.learners.images.weight_pruning import prune_and_fine_tune, require_method_applies
from secondsite.report.participants import participants_at
from secondsite.report.pruning import BACKBONE_METHODS
from secondsite.report.results import Run
from secondsite.report.savings import savings_supplement
from secondsite.report.writer import Extras, ScoredSites, evaluate, write_run
from secondsite.sites.photos.photos import Photos

FINE_TUNING_EPOCHS = 5


def prune_backbone(
    model: ImageModel,
    splits: Sequence[Split[Photos]],
    scored: ScoredSites,
    out: Path,
    *,
    method: str,
    keep: float | None,
    epochs: int | None,
    refit: bool,
    resamples: int,
    force: bool,
) -> Run:
    """Prune by one of BACKBONE_METHODS, fine-tune on the pooled sites, and write the run."""
    require_method_applies(model, method)
    name, usual = BACKBONE_METHODS[method]
    keep, epochs = usual if keep is None else keep, FINE_TUNING_EPOCHS if epochs is None else epochs
    train = Photos.pool([split.train.trainable() for split in splits])
    tune = Photos.pool([split.tune.trainable() for split in splits])
    if not (len(train) and len(tune)):
        raise InputError("The sites have no labelled training or tune images. Give them more.")
    before, unpruned = scored.predictions(model), copy.deepcopy(model.network)
    prune_and_fine_tune(model, method, keep, epochs, train, tune)
    rows = PooledRows.of(model, [tune], "tune")
    model.card = HeadVariant(model.head, model.mask, model.card).calibrated(rows, refit=refit).card
    model.card.add_change(f"{method} pruning to {keep:g}", [split.site for split in splits])

    evaluation = evaluate(model, scored, resamples, before, ("Pruned", "Unpruned"))
    settings = {"method": method, "keep": keep, "pruning_epochs": epochs, "refit": refit}
    extras = Extras("Pruning report", settings=settings)
    outside = [site for site in scored.sites if scored.roles[site.name] == "external"]
    extras.participants = participants_at(
        [s.site for s in splits], outside, model.card.split_seed, evaluation.validation
    )
    done = f"{name.format(keep=f'{100 * keep:g}%')}, with up to {epochs} epoch(s) of training."
    extras.add(savings_supplement(done, unpruned, model.network, train))
    return write_run(out, evaluation, extras, force)
