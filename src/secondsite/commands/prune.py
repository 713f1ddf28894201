"""The command `prune`."""

import copy
from collections.abc import Sequence
from typing import Any

from secondsite.arguments import RESAMPLES, Label, ModelSource, Place, Sources, checked
from secondsite.commands.predict import is_ours, open_model
from secondsite.errors import InputError, listed, require_choice, require_range
from secondsite.experiments.pruning import prune_backbone, prune_head, require_patients
from secondsite.learners.abilities import Forecaster, Prunable
from secondsite.learners.development import Split, read_sites
from secondsite.learners.predictions import accepted_splits
from secondsite.learners.registry import name_of
from secondsite.notices import keep_notices
from secondsite.pruning.selectors import GreedyFeaturePruner
from secondsite.report import pruning as report
from secondsite.report.page import Supplement
from secondsite.report.results import Run
from secondsite.report.validation import Extras
from secondsite.report.writer import ScoredSites, add_sites, evaluate, write_run
from secondsite.sites.sources import in_sheet, sources, subgroup_columns
from secondsite.storage import run_folder

FINE_TUNING_EPOCHS = 5


@checked
@keep_notices()
def prune(
    model: ModelSource,
    sites: Sources = (),
    out: Place | None = None,
    *,
    external: Sources = (),
    method: str = "greedy",
    rule: str | None = None,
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
    sheet: str | None = None,
) -> Run:
    """Drop features of a model, and score it before and after.

    By default, features are dropped only if the tune patients show no loss. Otherwise the model
    keeps every feature and its risks.

    Args:
        model: A model's file or run folder, or a linear head from other software as .npz or
            .safetensors. In Python it may be a fitted learner or a run, which is not changed.
        sites: The development sites, on whose train and tune parts the features are chosen. They
            may be left out if the head's file holds features and labels too.
        out: The run folder to write.
        external: Sites that are only scored.
        method: "greedy", or a baseline: "magnitude" or "l1" on the head, or "backbone-magnitude",
            "backbone-l1", "tram" or "ltmp" on an image model's backbone.
        rule: "no-loss" drops features only if the tune patients show no loss, and "paper" takes the
            setting with the best tune score. The default is "paper" for a model of the paper's
            preset, or with another method, a group size, a least share, correlated groups or no
            refit.
        group_size: The number of features that the paper's rule treats as one group. By default it
            is chosen on tune data.
        min_keep: The least share of the features that the paper's rule keeps. By default it is
            chosen on tune data.
        grouping: "contiguous" groups neighbouring features, and "correlated" groups similar ones.
        worst_site: Whether to choose by the worst site, and not by all the rows together.
        refit: Whether to refit the calibration on tune data after pruning.
        keep: For a method on the backbone, the share to keep.
        epochs: For a method on the backbone, the most epochs of fine-tuning.
        positive: The label that stands for the event, if the labels are not 0 and 1.
        by: The columns that form subgroups.
        resamples: The number of resamples of patients, from which the intervals come.
        seed: The seed of the split, for a head from other software. A model has its own.
        device: Where to compute: "cpu", "cuda", "mps", or "auto" for a GPU if there is one.
        force: Whether to overwrite earlier results.
        sheet: The sheet to read in each Excel workbook, if there are several.

    Returns:
        The run, with the pruned model, its predictions, its metrics and its report.
    """
    sites, external = in_sheet(sheet, sites, external)
    require_choice("method", method, ("greedy", "magnitude", "l1", *report.BACKBONE_METHODS))
    require_range("keep", keep, 0.01, 1)
    require_range("epochs", epochs, 0, 10_000)
    on_backbone = method in report.BACKBONE_METHODS
    if not on_backbone and (keep, epochs) != (None, None):
        raise InputError(
            f"`keep` and `epochs` serve only the methods {listed(report.BACKBONE_METHODS)}."
        )
    require_choice("grouping", grouping, ("contiguous", "correlated"))
    require_range("group_size", group_size, 1)
    require_range("min_keep", min_keep, 0, 1)
    if rule is not None:
        require_choice("rule", rule, ("no-loss", "paper"))
    usual_settings = "greedy", None, None, "contiguous", True
    named = (method, group_size, min_keep, grouping, refit) != usual_settings
    if named and rule == "no-loss":
        raise InputError(
            "`rule='no-loss'` chooses the features by itself, and refits. Leave out `method`, "
            "`group_size`, `min_keep`, `grouping` and `refit`, or leave out `rule`."
        )
    folder = run_folder.free_folder(out, force)
    if not sources(sites) and is_ours(model):
        raise InputError(f"{name_of(model)} holds no data. Name its development sites after it.")
    sites = sites if sources(sites) else model
    loaded: Any = open_model(model, sites, positive, device, seed).shareable()
    _require_prunable(loaded, name_of(model), method)
    reader = loaded.reader(subgroup_columns(by))
    inside, outside = read_sites(reader, sites, external, loaded.card.sites, loaded.check_site)
    splits = [Split.of(site, loaded.card.split_seed) for site in inside]
    with loaded.keeping_features():
        splits = accepted_splits(loaded, splits, "pruning")
        for group in [[split] for split in splits] if worst_site else [splits]:
            require_patients(group, fits_weights=method == "l1" or on_backbone)
        scored = ScoredSites.of([split.test for split in splits], outside)

        extras, compared = Extras(title="Pruning report"), ("Pruned", "Unpruned")
        if on_backbone:
            words, usual = report.BACKBONE_METHODS[method]
            keep, epochs = keep or usual, FINE_TUNING_EPOCHS if epochs is None else epochs
            before, unpruned = scored.predictions(loaded), copy.deepcopy(loaded.network)
            prune_backbone(loaded, splits, method, keep, epochs, refit=refit)
            evaluation = evaluate(loaded, scored, resamples, [before], compared)
            chosen: dict[str, object] = {"keep": keep, "pruning_epochs": epochs}
            kept = words.format(keep=f"{100 * keep:g}%")
            done = f"{kept}, with up to {epochs} epoch(s) of training."
            extras.add(report.savings_supplement(done, unpruned, loaded.network, inside[0].data))
        else:
            as_published = named or loaded.learner_settings().get("preset") == "paper"
            rule = rule or ("paper" if as_published else "no-loss")
            greedy = GreedyFeaturePruner(
                loaded.head, group_size, min_keep, grouping=grouping, refit=False
            )
            result, before = prune_head(
                loaded,
                splits,
                scored.sites,
                scored.roles,
                greedy=greedy,
                method=method,
                rule=rule,
                worst_site=worst_site,
                refit=refit,
                resamples=resamples,
            )
            if isinstance(loaded, Forecaster) and not result.unchanged:
                loaded.correct_effects_at([split.whole() for split in splits])
            evaluation = evaluate(loaded, scored, resamples, [before], compared)
            setting = {"group_size": greedy.group_size_, "min_keep": greedy.min_keep_}
            chosen = {"rule": rule, **(setting if rule == "paper" else {})}
            chosen |= {"grouping": grouping, "worst_site": worst_site}
            result = result.published(evaluation.publishable)
            extras.add(report.pruning_supplement(result, evaluation.headings))
            if loaded.kind == "images" and not result.unchanged:
                extras.add(_remove_masked_channels(loaded, inside[0].data))
    extras.settings = {"method": method, **chosen, "refit": refit}
    add_sites(extras, inside, outside, loaded.card.split_seed, evaluation.validation)
    return write_run(folder, evaluation, extras, force)


def _require_prunable(model: Any, name: str, method: str) -> None:
    if method in report.BACKBONE_METHODS and model.kind == "images":
        from secondsite.learners.images.backbone_pruning import require_method_applies

        require_method_applies(model, method)
    elif not isinstance(model, Prunable):
        raise InputError(
            f"{name} is {model.description}, which has no features to drop. A twin, an image "
            "model or a bare head can be pruned."
        )
    elif method in report.BACKBONE_METHODS:
        raise InputError(f"`method={method!r}` needs an image model.")


def _remove_masked_channels(model: Any, photos: Any) -> Supplement:
    """Remove what computes only masked features, and report what that saves."""
    before = copy.deepcopy(model.network)
    if not model.remove_masked_channels():
        return Supplement(["The backbone is unchanged, so no time is saved."])
    done = "The dropped channels are removed from the last convolution."
    return report.savings_supplement(done, before, model.network, photos)
