"""`prune`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

from secondsite.data.photos.photos import Photos
from secondsite.errors import InputError, listed, require_choice, require_range
from secondsite.models.base import load_model, remember
from secondsite.notices import keep_notices
from secondsite.pruning.base import Pruner
from secondsite.pruning.baselines import L1Pruner, MagnitudePruner
from secondsite.pruning.greedy import GreedyFeaturePruner
from secondsite.pruning.heads import LinearHead
from secondsite.report import pruning as report
from secondsite.runs.cohort import Split, read_sites
from secondsite.runs.evaluate import MAX_RESAMPLES, RESAMPLES, Extras, Scored, add_shift
from secondsite.runs.results import Run
from secondsite.runs.sources import Place, Sources, sources, subgroup_columns
from secondsite.storage import run_folder
from secondsite.storage.model_file import is_model_file
from secondsite.workflows.pooled_rows import PooledRows
from secondsite.workflows.pruning_variants import HeadVariant, VariantScorer

if TYPE_CHECKING:
    from secondsite.models.images.model import Classifier


@keep_notices()
def prune(
    model: Place,
    sites: Sources = (),
    out: Place | None = None,
    *,
    external: Sources = (),
    method: str = "greedy",
    group_size: int | None = None,
    min_keep: float | None = None,
    grouping: str = "contiguous",
    worst_site: bool = False,
    refit: bool = True,
    keep: float | None = None,
    epochs: int | None = None,
    positive: str | None = None,
    by: str | Sequence[str] = (),
    resamples: int = RESAMPLES,
    seed: int | None = None,
    device: str = "auto",
    force: bool = False,
) -> Run:
    """Drop features of a model's head, score it before and after, and write the run folder `out`.

    `model` is a model file, or anybody's head as `.npz` or `.safetensors`; if that file holds the
    features too, `sites` may be left out. The other arguments are the command's options.
    """
    if out is None:
        raise InputError("prune writes a run folder. Name it as `out`.")
    require_choice("--method", method, ("greedy", "magnitude", "l1", *report.BACKBONE_METHODS))
    require_range("--keep", keep, 0.01, 1)
    require_range("--epochs", epochs, 0, 10_000)
    if method not in report.BACKBONE_METHODS and (keep, epochs) != (None, None):
        raise InputError(
            f"--keep and --epochs serve only the methods {listed(report.BACKBONE_METHODS)}."
        )
    require_choice("--grouping", grouping, ("contiguous", "correlated"))
    require_range("--group-size", group_size, 1)
    require_range("--min-keep", min_keep, 0, 1)
    require_range("--resamples", resamples, 0, MAX_RESAMPLES)
    run_folder.require_free(Path(out), force)
    if not sources(sites) and is_model_file(run_folder.model_path(Path(model))):
        raise InputError(f"{model} holds no data. Name its development sites after it.")
    sites = sites if sources(sites) else Path(model)
    loaded = load_model(Path(model), sites, positive, device, seed)
    inside, outside = read_sites(
        loaded.reader(subgroup_columns(by)),
        sites,
        external,
        loaded.card.sites,
        loaded.meet,
    )
    splits = [Split.of(site, loaded.card.split_seed) for site in inside]
    scored = Scored.of([split.test for split in splits], outside)
    images = cast("Classifier", loaded) if isinstance(inside[0].data, Photos) else None
    if images:
        from secondsite.workflows import (
            prune_backbone as backbone_pruning,  # it needs torch and timm
        )
    if method in report.BACKBONE_METHODS:
        if not images:
            raise InputError(f"--method {method} needs a model that `train images` has made.")
        return backbone_pruning.prune_backbone(
            images,
            splits,
            scored,
            Path(out),
            method=method,
            keep=keep,
            epochs=epochs,
            refit=refit,
            resamples=resamples,
            force=force,
        )
    train = PooledRows.of(loaded, [split.train for split in splits], "training")
    tune = PooledRows.of(loaded, [split.tune for split in splits], "tune")

    greedy = GreedyFeaturePruner(loaded.head, group_size, min_keep, grouping=grouping, refit=False)
    pruners: dict[str, Pruner] = {
        "greedy": greedy,
        "magnitude": MagnitudePruner(loaded.head, refit=False),
        "l1": L1Pruner(loaded.head, refit=False),
    }
    variants = {"none": HeadVariant(loaded.head, loaded.mask, loaded.card)}
    for name, pruner in pruners.items():
        validation_rows = (tune.features, tune.y, tune.site)[: 2 + worst_site]
        pruner.fit(train.features, train.y, validation_rows, train.site if worst_site else None)
        head = pruner.head_ if isinstance(pruner.head_, LinearHead) else loaded.head
        variants[name] = HeadVariant(head, pruner.support_ & loaded.mask, loaded.card)
    del train
    if not loaded.card.threshold_events:  # anybody's head comes with no threshold of its own
        variants["none"] = variants["none"].with_threshold(tune)
    final = (variants[method].refitted(tune) if refit else variants[method]).with_threshold(tune)

    scorer = VariantScorer(loaded, scored, resamples)
    scores = {
        name: tune.score(v.card, v.logits(tune.features), resamples) for name, v in variants.items()
    }
    methods = {
        name: report.MethodResult(
            int(v.mask.sum()), float(scores[name].values[0]), scorer.by_site(v)
        )
        for name, v in variants.items()
    }
    stages = {"before": methods["none"].sites, "after": methods[method].sites}
    result = report.PruningResult(
        method,
        methods,
        (scores[method] - scores["none"]).estimate(),
        stages | ({"refitted": scorer.by_site(final)} if refit else {}),
        report.Search(greedy.grid_, greedy.curve_, greedy.min_keep_),
        scorer.separability(final),
    )

    loaded.replace_head(final.head, final.mask)
    loaded.card = final.card
    loaded.card.changes += (f"{method} pruning to {methods[method].kept:,} features",)
    remember(loaded.card, inside)
    after = scored.predictions(loaded)
    validation = scored.judge(
        after, resamples, scorer.predictions(variants["none"]), ("Pruned", "Unpruned")
    )
    chosen = {"group_size": greedy.group_size_, "min_keep": greedy.min_keep_, "grouping": grouping}
    extras = Extras(
        "Pruning report",
        [report.pruning_summary(result)],
        [report.pruning_section(result, {site.name: site.heading for site in validation.sites})],
        metrics={"pruning": {key: value for key, value in vars(result).items() if key != "search"}},
        settings={"method": method, **chosen, "worst_site": worst_site, "refit": refit},
    )
    if images:
        backbone_pruning.remove_channels(images, inside[0].data, extras)
    add_shift(extras, [*inside, *outside])
    return scored.write_run(Path(out), loaded, after, validation, extras, force)
