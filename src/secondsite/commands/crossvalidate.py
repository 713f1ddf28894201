"""The command `crossvalidate`: score each site by a model that has seen nothing of it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from joblib import cpu_count

from secondsite.arguments import RESAMPLES, HoldsModel, Place, Sources, checked, one_or_several
from secondsite.calibration.calibrator import spreads_in
from secondsite.errors import InputError, require_range
from secondsite.experiments.comparison import distinct_names
from secondsite.experiments.cross_validation import (
    cross_validate,
    fixed_predictions,
    folds_of,
    labelled_patients,
)
from secondsite.learners.base import Model, Trainable
from secondsite.learners.fingerprint import fingerprint, settings_hash
from secondsite.learners.fit import read_for
from secondsite.learners.options import LEARNERS, TrainOptions, options_of, with_settings_of
from secondsite.learners.registry import device_for, load
from secondsite.notices import given_notices, keep_notices, status
from secondsite.report.folds import sites_opening, sites_section
from secondsite.report.models import training_settings
from secondsite.report.results import Run
from secondsite.report.validation import Extras
from secondsite.report.words import counted
from secondsite.report.writer import (
    ScoredSites,
    add_sites,
    evaluate,
    require_folder_for_docx,
    write_run,
)
from secondsite.sites.predictions.table import REJECTED, Predictions
from secondsite.sites.site import MAX_SITES, Site
from secondsite.sites.sources import in_sheet, subgroup_columns
from secondsite.storage import run_folder
from secondsite.storage.checkpoints import claimed, unfinished_run
from secondsite.storage.writing import csv_chunks

LONGEST_SETTINGS = 48  # characters in a learner's name


@checked
@keep_notices()
@with_settings_of(*LEARNERS.values())
def crossvalidate(
    learner: Any,
    sites: Sources,
    out: Place | None = None,
    *,
    against: Any | Sequence[Any] = None,
    folds: int = 40,
    by: str | Sequence[str] = (),
    resamples: int = RESAMPLES,
    cores: int | None = None,
    force: bool = False,
    docx: bool = False,
    sheet: str | None = None,
    **settings: Any,
) -> Run:
    """Say how a model will do at the next hospital.

    Each site is left out in turn, and scored by a model of the others. This is internal–external
    cross-validation. The run has those risks, their meta-analysis, and the model of all the sites.
    An interrupted run resumes when it is run again with the same arguments.

    Args:
        learner: "regression", "trees", "twin" or "images". In Python it may also be one of our
            learners or any scikit-learn classifier, which is not changed.
        sites: Two sites or more.
            Each is a table of patients or stays; a PhysioNet, YAIB or MEDS folder; a folder of
            images; or a site.toml that describes the data. In Python it may also be a data frame
            or the result of `describe_site`, and a dict gives the sites names.
        out: The run folder to write. In Python it may be left out, and then nothing is written.
        against: One or more other learners, which are trained in the same folds, or fixed models,
            which only score the sites. A model is a model's file, a run or an equation's TOML file.
            Of the first learner's settings, the others take only the seed, the positive label, the
            threshold and the device. In Python a dict gives them names.
        folds: The most folds. With more sites than that, several are left out together.
        by: One or more columns that form subgroups, such as sex.
        resamples: The number of resamples of patients, from which the intervals come.
        cores: How many models are trained at once. By default there is one on each core.
        force: Whether to overwrite earlier results.
        docx: Whether to write report.docx too, which is the report as a manuscript for Word.
        sheet: The sheet to read in each Excel workbook, if there are several.
        **settings: Those of the learner.

    Returns:
        The run. Its predictions are the held-out risks, and its model is that of all the sites.
    """
    require_folder_for_docx(out, docx, force)
    (sites,) = in_sheet(sheet, sites)
    require_range("folds", folds, 2, MAX_SITES)
    learners = [options := options_of(learner, **settings)]
    if not options.trains:
        raise InputError("`epochs=0` trains nothing, so there is nothing to cross-validate.")
    given = one_or_several("against", against)
    fixed = {}  # by their places among all that are compared
    for at, (_, other) in enumerate(given, 1):
        if _is_model(other):
            fixed[at] = load(other, settings.get("device", "auto"))
        else:
            learners.append(_other_learner(other, learners, settings))
    candidates = _names(learners)
    for at, one in fixed.items():
        candidates.insert(at, _model_names(given[at - 1][1], one))
    compared = distinct_names(candidates, [None, *(name for name, _ in given)]) if given else ()
    with claimed(folder := None if out is None else Path(out), force):
        read = read_for(options, sites, (), subgroup_columns(by), beside=learners[1:])
        read.card.reset_calibration()
        if len(each := read.development) < 2:
            raise InputError(
                f"{each[0].source} is one site, and crossvalidate needs two or more. Give several, "
                "or name the column of sites as site under [columns] in a site.toml."
            )
        left_out = folds_of([labelled_patients(site) for site in each], folds)
        scored = list(read.held_out.values())  # without the few patients that sites share
        theirs = {
            at: fixed_predictions(one, compared[at], sites, read) for at, one in fixed.items()
        }
        others = [settings_hash(other) for other in learners[1:]]
        identity = fingerprint(options, each, others, left_out) if folder else {}
        with unfinished_run(folder, identity, force) as store:
            status(f"Leaving out {counted(len(each), 'site')} in {len(left_out):,} folds.")
            model, risks = cross_validate(learners, read, left_out, store, cores or cpu_count())
            for at, predictions in theirs.items():
                risks.insert(at, predictions)
            names = [[each[at].name for at in fold] for fold in left_out]
            return _write(
                folder, options, compared, model, risks, each, scored, names, resamples, docx
            )


def _is_model(against: Any) -> bool:
    """Tell a fixed model from a learner. A learner's name means it, and so does a fitted one."""
    if isinstance(against, str):
        return against not in LEARNERS and (Path(against).exists() or not against.isalpha())
    return isinstance(against, PathLike | HoldsModel) and not isinstance(against, TrainOptions)


def _model_names(source: Any, model: Model) -> list[str]:
    """Name a fixed model after its file or its run's folder, or else after its kind."""
    if isinstance(source, HoldsModel):
        return [f"fixed {model.kind}"]
    path = Path(source).absolute()
    path = path.parent if path.name == run_folder.MODEL else path
    name = path.name if path.is_dir() else path.stem
    return [name, f"{name} (fixed)", f"{path.parent.name}/{path.name}"]


def _other_learner(
    against: Any, earlier: Sequence[TrainOptions], settings: dict[str, Any]
) -> TrainOptions:
    """Return a learner to compare with the first, or refuse it before any data is read."""
    first, second = earlier[0], options_of(against)
    seed = first.seed if second.seed is None else second.seed
    device = {"device": settings["device"]} if "device" in settings else {}
    threshold = first.threshold if second.threshold is None else second.threshold
    second = options_of(second, seed=seed, positive=first.positive, threshold=threshold, **device)
    kind, other = first.model_class(), second.model_class()
    if other.data_type is not kind.data_type:
        raise InputError(
            f"{kind.description.capitalize()} and {other.description} read different kinds of "
            "data. Give `against` another learner."
        )
    if settings_hash(second) in map(settings_hash, earlier):
        raise InputError(
            f"`against={second.name}` would train the same models again. Name another learner, or "
            "give this one a setting that differs from its default."
        )
    device_for(other, second.device)
    other.check_options(second)
    return second


def _names(learners: Sequence[TrainOptions]) -> list[list[str]]:
    """Name each learner by its kind, with the settings that tell it from others of that kind."""

    def settings(learner: TrainOptions) -> dict[str, Any]:
        classifier = learner.settings.get("classifier")
        each = learner.settings | ({} if classifier is None else classifier.get_params())
        return {k: v for k, v in each.items() if isinstance(v, str | int | float | None)}

    def candidates(learner: TrainOptions) -> list[str]:
        own, alike = settings(learner), [settings(o) for o in learners if o.name == learner.name]
        differing = ", ".join(
            f"{key}={'default' if value is None else value}"
            for key, value in own.items()
            if any(other.get(key, value) != value for other in alike)
        )
        telling = 0 < len(differing) <= LONGEST_SETTINGS
        return [learner.name, f"{learner.name} ({differing})"] if telling else [learner.name]

    return [candidates(learner) for learner in learners]


def _files_of(others: Sequence[str]) -> dict[str, str]:
    """Return the name of the file for each other learner's risks."""
    if len(others) == 1:
        return {others[0]: run_folder.AGAINST}
    words = ("_".join([str(n), *re.findall("[A-Za-z0-9]+", o)]) for n, o in enumerate(others, 1))
    return {o: f"against_{text[:60]}.csv" for o, text in zip(others, words, strict=True)}


def _write(
    out: Path | None,
    options: TrainOptions,
    compared: tuple[str, ...],
    model: Trainable,
    risks: Sequence[Predictions],
    learned: list[Site],
    sites: list[Site],
    folds: list[list[str]],
    resamples: int,
    docx: bool,
) -> Run:
    """Validate the held-out risks at `sites`, and write them with the model of all `learned`."""
    ours, *others = (replace(each, threshold=model.card.threshold) for each in risks)
    if ours.rejected.all():
        raise InputError(
            f"No site could be scored: to a model of the others, each photograph is {REJECTED}. "
            "Cross-validate whole fundi and crops of the optic disc separately."
        )
    if np.isnan(ours.risks).all():
        raise InputError(
            f"No site could be scored by a model of the others. {given_notices()[-1][0]}"
        )
    scored = ScoredSites.of(sites, [], "left out")
    evaluation = evaluate(model, scored, resamples, others, compared, held_out=ours)
    validation = evaluation.validation
    # The model's counts less the report's would give the outcomes of the few who are not scored.
    unscored = sum(len(site.data) for site in learned) - sum(len(site.data) for site in sites)
    unscored += len(validation.rejected)
    model.shareable().card.add_sites(learned, whole=True, rounded=bool(unscored))
    model.card.spread = spreads_in(validation)
    files = _files_of(compared[1:])
    own_tests = not all(site.drawn or site.fitted_whole for site in learned)
    extras = Extras(
        title=f"Cross-validation of {model.description}",
        docx=docx,
        opening=[sites_opening(validation, sites)],
        sections=[
            sites_section(folds, tuned=model.needs_tune_part(model.card), own_tests=own_tests)
        ],
        settings={"folds": len(folds)} | training_settings(options),
        metrics={"folds": folds} | ({"against_files": files} if files else {}),
        files={name: csv_chunks(o.frame()) for name, o in zip(files.values(), others, strict=True)},
    )
    add_sites(extras, sites, [], None, validation)
    return write_run(out, evaluation, extras, force=True)
