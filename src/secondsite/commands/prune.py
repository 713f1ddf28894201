"""The command `prune`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from secondsite.arguments import (
    MAX_RESAMPLES,
    RESAMPLES,
    Label,
    ModelSource,
    Place,
    Sources,
    checked,
)
from secondsite.commands.loading import is_ours, open_model
from secondsite.commands.pooled_rows import PooledRows
from secondsite.commands.pruning_variants import HeadVariant, VariantScorer
from secondsite.disclosure import Limits, is_small
from secondsite.errors import InputError, listed, require_choice, require_range
from secondsite.learners.abilities import Prunable
from secondsite.learners.base import Fittable
from secondsite.learners.development import Split, read_sites
from secondsite.notices import keep_notices
from secondsite.pruning.base import Pruner
from secondsite.pruning.baselines import L1Pruner, MagnitudePruner
from secondsite.pruning.greedy import GreedyFeaturePruner
from secondsite.pruning.heads import LinearHead
from secondsite.report import pruning as report
from secondsite.report.participants import participants_at
from secondsite.report.results import Run
from secondsite.report.writer import Extras, ScoredSites, add_shift, evaluate, write_run
from secondsite.sites.sources import sources, subgroup_columns
from secondsite.storage import run_folder

if TYPE_CHECKING:
    from secondsite.learners.images.model import ImageModel


@checked
@keep_notices()
def prune(
    model: ModelSource,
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
    positive: Label | None = None,
    by: str | Sequence[str] = (),
    resamples: int = RESAMPLES,
    seed: int | None = None,
    device: str = "auto",
    force: bool = False,
) -> Run:
    """Drop features of a model's head, score it before and after, and write a run folder.

    Args:
        model: A model's file or run folder, or somebody else's linear head as `.npz` or
            `.safetensors`.
        sites: The development sites, on whose train and tune parts the features are chosen. They
            may be left out if the head's file holds features and labels too.
        out: The run folder to write.
        external: Sites that are only scored, in the same forms as `sites`.
        method: `"greedy"`, or a baseline: `"magnitude"` or `"l1"` on the head, or
            `"backbone-magnitude"`, `"backbone-l1"`, `"tram"` or `"ltmp"` on an image model's
            backbone.
        group_size: The number of features that greedy pruning treats as one group. By default it is
            chosen on tune data.
        min_keep: The least share of the features to keep. By default it is chosen on tune data.
        grouping: `"contiguous"` groups neighbouring features, and `"correlated"` groups similar
            ones.
        worst_site: Whether to choose by the score at the worst site, and not by that of all rows.
        refit: Whether to refit the calibration on tune data after pruning.
        keep: For a method on the backbone, the share to keep.
        epochs: For a method on the backbone, the most epochs of fine-tuning.
        positive: The label that stands for the event, if the labels are not 0 and 1.
        by: A column that forms subgroups, or a list of them.
        resamples: The number of resamples of patients, from which the intervals come.
        seed: The seed of the split, for somebody else's head. A model file has its own.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"mps"`.
        force: Whether to overwrite earlier results.

    Returns:
        The run, with its model's path, its predictions, its metrics and its report.
    """
    if out is None:
        raise InputError("prune writes a run folder. Name it as `out`.")
    require_choice("method", method, ("greedy", "magnitude", "l1", *report.BACKBONE_METHODS))
    require_range("keep", keep, 0.01, 1)
    require_range("epochs", epochs, 0, 10_000)
    if method not in report.BACKBONE_METHODS and (keep, epochs) != (None, None):
        raise InputError(
            f"`keep` and `epochs` serve only the methods {listed(report.BACKBONE_METHODS)}."
        )
    require_choice("grouping", grouping, ("contiguous", "correlated"))
    require_range("group_size", group_size, 1)
    require_range("min_keep", min_keep, 0, 1)
    require_range("resamples", resamples, 0, MAX_RESAMPLES)
    run_folder.require_free(Path(out), force)
    if not sources(sites) and is_ours(model):
        raise InputError(f"{model} holds no data. Name its development sites after it.")
    sites = sites if sources(sites) else model
    loaded = open_model(model, sites, positive, device, seed).shareable()
    if not isinstance(loaded, Prunable):
        raise InputError(
            f"{model} is {loaded.description}, which has no features to drop. A twin, an image "
            "model or a bare head can be pruned."
        )
    if method in report.BACKBONE_METHODS and loaded.kind != "images":
        raise InputError(f"`method={method}` needs a model that `train images` has made.")
    reader = loaded.reader(subgroup_columns(by))
    inside, outside = read_sites(reader, sites, external, loaded.card.sites, loaded.check_site)
    splits = [Split.of(site, loaded.card.split_seed) for site in inside]
    fits_weights = method == "l1" or method in report.BACKBONE_METHODS
    for group in [[split] for split in splits] if worst_site else [splits]:
        _require_patients(group, fits_weights)
    scored = ScoredSites.of([split.test for split in splits], outside)
    if method in report.BACKBONE_METHODS:
        from secondsite.commands.prune_backbone import prune_backbone  # it needs torch and timm

        return prune_backbone(
            cast("ImageModel", loaded),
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
        if worst_site:
            pruner.fit(train.features, train.y, (tune.features, tune.y, tune.site), train.site)
        else:
            pruner.fit(train.features, train.y, (tune.features, tune.y))
        head = pruner.head_ if isinstance(pruner.head_, LinearHead) else loaded.head
        variants[name] = HeadVariant(head, pruner.support_ & loaded.mask, loaded.card)
    # A calibration that was cross-fitted is better than the tune part could fit, so it is kept.
    like = train if isinstance(loaded, Fittable) and not loaded.fits_calibration else None
    del train
    if not loaded.card.threshold_events:  # an imported head comes with no threshold of its own
        variants["none"] = variants["none"].calibrated(tune, refit=False)
    final = variants[method].calibrated(tune, refit=refit, like=like)

    scorer = VariantScorer(loaded, scored, resamples)
    scores = {
        name: tune.score(v.card, tune.logits(v.head, v.mask), resamples)
        for name, v in variants.items()
    }
    kept, before = int(final.mask.sum()), scorer.predictions(variants["none"])
    by_method = {name: scorer.by_site(variant) for name, variant in variants.items()}
    stages = {"before": by_method["none"], "after": by_method[method]}
    stages |= {"refitted": scorer.by_site(final)} if refit else {}
    separable = scorer.separability(final)

    loaded.replace_head(final.head, final.mask)
    loaded.card = final.card
    loaded.card.add_change(f"{method} pruning to {kept:,} features", inside)
    evaluation = evaluate(loaded, scored, resamples, before, ("Pruned", "Unpruned"))
    methods = {
        name: report.MethodResult(
            int(v.mask.sum()),
            float(scores[name].values[0]),
            evaluation.publishable(by_method[name]),
        )
        for name, v in variants.items()
    }
    result = report.PruningResult(
        method,
        methods,
        (scores[method] - scores["none"]).estimate(),
        {name: evaluation.publishable(sites) for name, sites in stages.items()},
        report.Search(greedy.grid_, greedy.curve_, greedy.min_keep_),
        separable,
    )
    chosen = {"group_size": greedy.group_size_, "min_keep": greedy.min_keep_, "grouping": grouping}
    extras = Extras(
        "Pruning report",
        [report.pruning_summary(result)],
        [report.pruning_section(result, evaluation.headings)],
        metrics={"pruning": {key: value for key, value in vars(result).items() if key != "search"}},
        settings={"method": method, **chosen, "worst_site": worst_site, "refit": refit},
    )
    if loaded.kind == "images":
        from secondsite.report.savings import remove_unused  # it needs the extra

        extras.add(remove_unused(loaded, inside[0].data))  # type: ignore[arg-type]
    extras.participants = participants_at(
        inside, outside, loaded.card.split_seed, evaluation.validation
    )
    add_shift(extras, inside, outside, scored.limit)
    return write_run(Path(out), evaluation, extras, force)


def _require_patients(splits: Sequence[Split], fits_weights: bool) -> None:
    """Refuse sites whose patients, all together, are so few that the pruned model would give them
    away. A method that `fits_weights` also needs enough training patients with each outcome."""
    limit = Limits.strictest(split.site.data.limits for split in splits).min_patients
    names = listed(split.site.name for split in splits)
    parts = {"training": [s.train for s in splits], "tune": [s.tune for s in splits]}
    for name, each in parts.items():
        labelled = (part.patients.filter(~np.isnan(part.unit_labels()).all(1)) for part in each)
        if is_small(sum(patients.n_unique() for patients in labelled), limit):
            raise InputError(
                f"Under {limit} labelled patients of {names} are in the {name} part, and the "
                "pruned model would give them away. Add patients or sites."
            )
    for label in (0, 1) if fits_weights else ():
        counts = [
            [part.patients.filter(column == label).n_unique() for column in part.unit_labels().T]
            for part in parts["training"]
        ]
        if any(is_small(count, limit) for count in np.sum(counts, 0)):
            raise InputError(
                f"Under {limit} training patients of {names} have an outcome or lack it, and "
                "weights that are fitted to them would give them away. Use `method='greedy'`."
            )
