"""The command `crossvalidate`: score each site by a model that has seen nothing of it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from secondsite.calibration.shrinkage import spreads_in
from secondsite.errors import InputError, listed, require_range
from secondsite.experiments.folds import MOST_FOLDS, crossing_patients, folds_of, require_apart
from secondsite.experiments.held_out import Contender
from secondsite.experiments.validation import MAX_RESAMPLES, RESAMPLES, validate_predictions
from secondsite.experiments.workers import in_workers
from secondsite.learners.base import Trainable
from secondsite.learners.card import Card
from secondsite.learners.development import read_cohort
from secondsite.learners.options import BackboneOptions, TrainOptions
from secondsite.learners.registry import device_for, trainable_class
from secondsite.metrics.validation import Role, Validation
from secondsite.notices import keep_notices, kept_notices, status
from secondsite.parallel import core_count
from secondsite.report.page import MOST_SITE_ROWS, ReportTable, Row, Section
from secondsite.report.participants import participants_at
from secondsite.report.results import Run
from secondsite.report.words import counted
from secondsite.report.writer import Evaluation, Extras, ScoredSites, add_shift, write_run
from secondsite.sites.site import MAX_SITES, Site
from secondsite.sites.sources import Place, Sources, subgroup_columns
from secondsite.storage import run_folder
from secondsite.storage.checkpoints import Checkpoints
from secondsite.storage.folder_lock import locked
from secondsite.storage.spreadsheet import csv_chunks
from secondsite.version import __version__


@keep_notices()
def crossvalidate(
    learner: str,
    sites: Sources,
    out: Place,
    *,
    against: str | None = None,
    folds: int = MOST_FOLDS,
    fragments: int = 1,
    rounds: int = 1,
    pooled: bool = False,
    preset: str | None = None,
    fisher: float | None = None,
    cmp: float | None = None,
    cmp_form: str | None = None,
    epochs: int | None = None,
    backbone: Place | None = None,
    weights: Place | None = None,
    frozen: bool | None = None,
    size: int | None = None,
    crop: str | None = None,
    mean: str | Sequence[float] | None = None,
    std: str | Sequence[float] | None = None,
    positive: str | None = None,
    by: str | Sequence[str] = (),
    seed: int | None = None,
    resamples: int = RESAMPLES,
    cores: int | None = None,
    device: str = "auto",
    force: bool = False,
    image_model: Place | None = None,
) -> Run:
    """Leave out each site in turn, say how a model will do at a new one, and fit it to them all.

    This is internal–external cross-validation. An interrupted run resumes when it is called again
    with the same arguments.

    Args:
        learner: `"regression"`, `"trees"`, `"twin"` or `"images"`.
        sites: Two sites or more. Each is a path, a data frame or the result of `describe_site`.
            Give several as a list, or as a dict by name.
        out: The run folder to write.
        against: A second learner, which is trained with its default options in the same folds.
        folds: The most folds. With more sites than that, several are left out together.
        fragments: The number of fragments, by patient, into which each site's training part is cut.
        rounds: How many times a twin or an image model visits every fragment.
        pooled: Whether to train on the sites' data at once, as a baseline.
        preset: `"default"`, or `"paper"` for the published method.
        fisher: The weight of the Fisher anchor.
        cmp: The weight of the confidence penalty.
        cmp_form: The form of that penalty, `"ratio"` or `"excess"`.
        epochs: The most epochs at one visit.
        backbone: For images, the name of a timm model or of a repository, or a checkpoint.
        weights: A file of weights, or `"random"`, in place of the pretrained ones.
        frozen: Whether the backbone is left as it is.
        size: The side of the backbone's input, in pixels.
        crop: `"retina"` crops to the retina, `"centre"` crops to the centre as RETFound does, and
            `"none"` stretches the whole picture.
        mean: What is subtracted from pixels that run from 0 to 1.
        std: What they are then divided by.
        positive: The label that stands for the event, if the labels are not 0 and 1.
        by: A column that forms subgroups, or a list of them.
        seed: The seed of the training, and of each site's tune part.
        resamples: The number of resamples of patients, from which the intervals come.
        cores: How many models are trained at once. By default there is one on each core.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"mps"`.
        force: Whether to overwrite earlier results.
        image_model: For a twin, the image model through which it reads the photographs of visits.

    Returns:
        The run. Its predictions are the held-out risks, and its model is that of all the sites.
    """
    require_range("--folds", folds, 2, MAX_SITES)
    require_range("--cores", cores, 1, 1024)
    require_range("--resamples", resamples, 0, MAX_RESAMPLES)
    shape = BackboneOptions.of(
        backbone=backbone, weights=weights, frozen=frozen, size=size, crop=crop, mean=mean, std=std
    )
    plain = TrainOptions(positive=positive, by=tuple(subgroup_columns(by)), seed=seed)
    options = TrainOptions(
        fragments,
        rounds,
        pooled,
        preset,
        fisher,
        cmp,
        cmp_form,
        positive,
        plain.by,
        epochs,
        seed,
        backbone=shape,
        image_model=None if image_model is None else str(image_model),
    )
    learners = {"first": (trainable_class(learner), options)}
    if against is not None:
        learners["second"] = trainable_class(against), plain
    _check(list(learners.values()), device)
    with locked(folder := Path(out)):
        run_folder.require_free(folder, force or run_folder.is_unfinished(folder))
        contenders = _prepare(learners, sites, folds, device)
        identity = {
            "data or settings": [own.identity() for own in contenders],
            "version": __version__,
        }
        files = Checkpoints(folder, identity)
        files.resume_or_start(force)
        try:
            _train(contenders, files, cores or core_count())
            run = _write(contenders, files, resamples)
        finally:
            files.remove_if_empty()
        files.remove()
    return run


def _check(learners: list[tuple[type[Trainable], TrainOptions]], device: str) -> None:
    """Refuse learners or options that cannot work, before any data is read."""
    (kind, options), (other, _) = learners[0], learners[-1]
    if kind.kind != "images" and options.backbone != BackboneOptions():
        raise InputError(f"{kind.description.capitalize()} has no backbone. Leave its options out.")
    if kind.kind != "twin" and options.image_model:
        raise InputError("--image-model is for a twin of visits. Leave it out.")
    if other.data_type is not kind.data_type:
        raise InputError(
            f"{kind.description.capitalize()} and {other.description} read different kinds of "
            "data. Give --against another learner."
        )
    if learners[1:] == learners[:1]:
        raise InputError(
            f"--against {kind.kind} would train the same models again. Name another learner, or "
            "give this one an option that differs from its default."
        )
    for own, its_options in learners:
        own.check_options(its_options)
        device_for(own, device)


def _prepare(
    learners: dict[str, tuple[type[Trainable], TrainOptions]],
    sites: Sources,
    most: int,
    device: str,
) -> list[Contender]:
    """Read the sites, and put them into folds."""
    kind, options = learners["first"]
    card = Card(
        options.seed or 0, positive=None if options.positive is None else str(options.positive)
    )
    cohort = read_cohort(kind.new_reader(card, options.by), sites, (), card)
    cohort.card.reset_calibration()
    if len(read := cohort.development) < 2:
        raise InputError(
            f"{read[0].source} is one site, and crossvalidate needs two or more. Give several, or "
            "name the column of sites as site under [columns] in a site.toml."
        )
    folds = folds_of([_labelled_patients(site) for site in read], most)
    require_apart([[read[at] for at in fold] for fold in folds])
    return [
        Contender(name, own, its_options, device_for(own, device), cohort, folds)
        for name, (own, its_options) in learners.items()
    ]


def _labelled_patients(site: Site) -> int:
    return site.data.patients.filter(~np.isnan(site.data.unit_labels()).all(1)).n_unique()


def _train(contenders: list[Contender], files: Checkpoints, cores: int) -> None:
    first = contenders[0]
    sites = counted(len(first.cohort.development), "site")
    status(f"Leaving out {sites} in {len(first.folds):,} folds.")
    each = [own.jobs(files, cores, keep=own is first) for own in contenders]
    jobs = [job for own, _ in each for job in own]
    in_workers("Cross-validating", jobs, sum(count for _, count in each), cores)


def _write(contenders: list[Contender], files: Checkpoints, resamples: int) -> Run:
    """Validate the held-out risks, and write them with the model of all the sites."""
    first, sites = contenders[0], contenders[0].cohort.development
    model = first.final_model(files)
    ours, *others = (
        replace(c.predictions(files), threshold=model.card.threshold) for c in contenders
    )
    if np.isnan(ours.risks).all():
        raise InputError(f"No site could be scored by a model of the others. {kept_notices()[-1]}")
    names = first.kind.kind, contenders[-1].kind.kind
    if names[0] == names[1]:
        names = names[0], f"default {names[1]}"
    roles: dict[str, Role] = {site.name: "left out" for site in sites}
    simulated = [site.name for site in sites if site.simulated]
    scored = ScoredSites(sites, roles)
    validation = validate_predictions(
        ours, roles, simulated, resamples, scored.limit, next(iter(others), None), names
    )
    validation = replace(validation, own_thresholds=True)
    model.card.add_sites(sites, whole=True)
    model.card.spread = spreads_in(validation)

    left_out = [[sites[at].name for at in fold] for fold in first.folds]
    shown = ("fragments", "rounds", "pooled") if model.forgets else ("fragments", "pooled")
    extras = Extras(
        f"Cross-validation of {model.description}",
        [_opening(validation, sites)],
        [_section(left_out, tuned=model.needs_tune_part(model.card))],
        participants_at(sites, [], None, validation),
        settings={"folds": len(left_out)} | {key: getattr(first.options, key) for key in shown},
        metrics={"folds": left_out},
        files={run_folder.AGAINST: csv_chunks(others[0].frame())} if others else {},
    )
    if model.uses_torch:
        extras.settings["device"] = first.device
    add_shift(extras, sites, [], scored.limit)
    evaluation = Evaluation(model, scored, ours, validation)
    return write_run(files.out, evaluation, extras, force=True)


def _opening(validation: Validation, sites: list[Site]) -> str:
    """Say how the sites were scored, and what falls short of that."""
    text = "A site's risks come from a model that was trained without it."
    if unscored := [site.name for site in validation.sites if not site.evidence.counts.patients]:
        text += f" These sites could not be scored, as a notice explains: {listed(unscored)}."
    if crossing := crossing_patients(sites):
        text += (
            f" {crossing:,} patient id(s) occur at several sites of one export. If they are the "
            "same people, the models have learned from them, and the results are too good."
        )
    return text


def _section(folds: list[list[str]], *, tuned: bool) -> Section:
    use = "all the patients of the other sites."
    if tuned:
        use = "the other sites, of whose patients a tenth were kept for tuning and calibration."
    text = [
        f"This is internal–external cross-validation in {len(folds):,} folds. Each fold leaves out "
        "one site, or several small ones, which are grouped by their sizes alone. A model with its "
        f"own scales, calibration and alarm threshold is then trained on {use}",
        "The performance in this report is that of those models. The model that is saved, and that "
        "the other sections describe, was trained in the same way at all the sites.",
    ]
    rows: list[Row] = [[str(at), ", ".join(own)] for at, own in enumerate(folds, 1) if len(own) > 1]
    table = ReportTable(
        "folds",
        "The sites that were left out together",
        ["Fold", "Sites"],
        rows,
        most_rows=MOST_SITE_ROWS,
    )
    return Section("Cross-validation", text, tables=[table] if rows else [])
