"""The command `train`, and its shorthands for each of our learners."""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from joblib import cpu_count
from pydantic import TypeAdapter

from secondsite.arguments import (
    RESAMPLES,
    ModelSource,
    Place,
    Sources,
    checked,
    documented_arguments,
)
from secondsite.errors import listed
from secondsite.experiments.internal_validation import HeldOut, held_out
from secondsite.learners.base import Predictor, Trainable
from secondsite.learners.development import RunSites
from secondsite.learners.fingerprint import fingerprint
from secondsite.learners.fit import Schedule, fit, read_for, with_tests
from secondsite.learners.options import (
    LEARNERS,
    ImageOptions,
    NetworkOptions,
    RegressionOptions,
    TrainOptions,
    TreesOptions,
    TwinOptions,
    options_of,
    setting_docs,
    with_settings_of,
)
from secondsite.learners.predictions import predictions_of, sample_at
from secondsite.learners.registry import NeedsModules, device_for, from_file, load_as
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import measure
from secondsite.metrics.validation import MOST_APART
from secondsite.notices import given_notices, keep_notices, notice, repeat_notices
from secondsite.progress import hide_progress
from secondsite.ranks import on_first_rank, rank, rank_count, under_torchrun
from secondsite.report.folds import folds_supplement
from secondsite.report.models import (
    VisitScores,
    forecast_evidence,
    forecast_supplement,
    forgetting_section,
    training_settings,
)
from secondsite.report.results import Run
from secondsite.report.validation import Extras
from secondsite.report.writer import (
    Evaluation,
    ScoredSites,
    add_sites,
    evaluate,
    require_folder_for_docx,
    write_run,
)
from secondsite.sites.predictions.table import Predictions
from secondsite.sites.site import Site
from secondsite.sites.sources import in_sheet, subgroup_columns
from secondsite.storage.checkpoints import JobStore, claimed, unfinished_run

if TYPE_CHECKING:
    from secondsite.learners.regression.model import RegressionModel

CHECKPOINTS_IN_A_ROUND = 5


@checked
@with_settings_of(*LEARNERS.values())
def train(
    learner: Any,
    sites: Sources,
    out: Place | None = None,
    *,
    external: Sources = (),
    from_model: ModelSource | None = None,
    by: str | Sequence[str] = (),
    resamples: int = RESAMPLES,
    force: bool = False,
    docx: bool = False,
    sheet: str | None = None,
    **settings: Any,
) -> Run:
    """Train a learner site by site, score it, and write a run folder.

    A regression of a cohort fits every patient, and is judged by repeating its fit in folds. An
    interrupted run resumes when it is called again with the same arguments.

    Args:
        learner: One of our learners, its name, or any scikit-learn classifier. It is not changed.
            A setting that is given to this function takes the place of the learner's.
        sites: The development sites, in the order of training.
            Each is a table of patients or stays; a PhysioNet, YAIB or MEDS folder; a folder of
            images; or a site.toml that describes the data. In Python it may also be a data frame
            or the result of `describe_site`, and a dict gives the sites names.
        out: The run folder to write. In Python it may be left out, and then nothing is written.
        external: Sites that are only scored, and never trained on. FILE#PATTERN names some of the
            sites in one export.
        from_model: A model to train further, in place of a new one. In a regression or trees, a
            site that it has learned from replaces its earlier part.
        by: One or more columns that form subgroups, such as sex.
        resamples: The number of resamples of patients, from which the intervals come.
        force: Whether to overwrite earlier results.
        docx: Whether to write report.docx too, which is the report as a manuscript for Word.
        sheet: The sheet to read in each Excel workbook, if there are several.
        **settings: Those of the learner.

    Returns:
        The run, with its model, its predictions, its metrics and its report.
    """
    require_folder_for_docx(out, docx, force)
    sites, external = in_sheet(sheet, sites, external)
    options = _on_this_rank(options_of(learner, **settings))
    folder, kind = None if out is None else Path(out), options.model_class()
    with _first_rank_claims(folder, force) as stack:
        incoming = None
        if from_model is not None:
            incoming = load_as(kind, from_model, options.device, options.modules)
        read = read_for(options, sites, external, subgroup_columns(by), incoming)
        schedule = with_tests(options, read.development, read.card.split_seed).require_training()
        earlier = incoming.to_file().checksum() if incoming and folder else None
        identity = fingerprint(options, read.development, earlier) if folder else {}
        store = on_first_rank(lambda: stack.enter_context(unfinished_run(folder, identity, force)))
        model, history = _fit_with_checkpoints(options, schedule, read, incoming, store)
        file = None

        def write() -> Run:
            nonlocal file
            held = None
            if all(site.fitted_whole for site in read.development):
                held = held_out(cast("RegressionModel", model), options, read, store, cpu_count())
            run = _write(folder, options, model, schedule, read, held, history, resamples, docx)
            file = run.file
            return replace(run, file=None)  # the user's modules cannot be sent to the other ranks

        return replace(on_first_rank(write), file=file or model.to_file())


def _like_train(kind: type[TrainOptions]) -> Callable[[Callable[..., Run]], Callable[..., Run]]:
    """Give a shorthand the arguments of `train` and the settings of one learner, in its signature
    and in its docstring."""
    signature, entries = inspect.signature(train), documented_arguments(train)
    unwanted = {"learner", *setting_docs(*LEARNERS.values())} - kind().settings.keys()
    kept = {name: one for name, one in signature.parameters.items() if name not in unwanted}

    def spelled_out(function: Callable[..., Run]) -> Callable[..., Run]:
        described = "\n".join(entries.get(name, "") for name in kept)
        returns = str(train.__doc__).rpartition("\n\n")[2]
        function.__doc__ = f"{inspect.getdoc(function)}\n\nArgs:\n{described}\n\n{returns}"
        vars(function)["__signature__"] = signature.replace(parameters=list(kept.values()))
        return checked(function)

    return spelled_out


@_like_train(RegressionOptions)
def train_regression(sites: Sources, out: Place | None = None, **arguments: Any) -> Run:
    """Fit a logistic regression that equals the pooled fit.

    It suits a table with a row for each patient, or many small sites. It learns from sums over the
    sites. On a cohort it fits every patient, and is judged in folds that leave out sites or
    patients. The report has the coefficients, a plot of each effect and the risk equation.
    """
    return train("regression", sites, out, **arguments)


@_like_train(TreesOptions)
def train_trees(sites: Sources, out: Place | None = None, **arguments: Any) -> Run:
    """Grow boosted trees at each site, and average them.

    This suits time series at a few large sites, if you need a risk and no forecasts. The order of
    the sites does not matter.
    """
    return train("trees", sites, out, **arguments)


@_like_train(TwinOptions)
def train_twin(sites: Sources, out: Place | None = None, **arguments: Any) -> Run:
    """Train a digital twin on stays or visits, site by site.

    The model (CalTwin) predicts the risk of an event, and forecasts a patient's measurements. A
    setting that is left out comes from the model that is trained further, or from the preset.
    """
    return train("twin", sites, out, **arguments)


@_like_train(ImageOptions)
def train_images(sites: Sources, out: Place | None = None, **arguments: Any) -> Run:
    """Train a classifier on photographs, one site after another.

    A setting that is left out comes from the model that is trained further, or from the preset.
    """
    return train("images", sites, out, **arguments)


def _on_this_rank(options: TrainOptions) -> TrainOptions:
    """Give the options this process's device, after joining any others that `torchrun` started."""
    device = device_for(options.model_class(), options.device)
    if under_torchrun() or rank_count() > 1:
        from secondsite.training.devices import join_ranks  # it imports torch

        device = join_ranks(device)
    return replace(options, device=device) if isinstance(options, NetworkOptions) else options


@contextmanager
def _first_rank_claims(out: Path | None, force: bool) -> Iterator[ExitStack]:
    """Lock the run folder. Of several processes, only the first prints and writes."""
    with ExitStack() as stack:
        stack.enter_context(keep_notices(quietly=rank() > 0))
        if rank():
            stack.enter_context(hide_progress())
        on_first_rank(lambda: stack.enter_context(claimed(out, force)))
        yield stack


def _fit_with_checkpoints(
    options: TrainOptions,
    schedule: Schedule,
    read: RunSites,
    start: Trainable | None,
    store: JobStore,
) -> tuple[Trainable, list[VisitScores]]:
    """Make the visits that an interrupted run has not made. Return the model, and its scores after
    each visit."""
    kind, history = options.model_class(), list[VisitScores]()
    done, file, record = on_first_rank(store.last_visits)
    try:
        if file:
            file = replace(
                file, modules=options.modules | (start.to_file().modules if start else {})
            )
            start = from_file(kind, file, str(store.folder), options.device)
            history = TypeAdapter(list[VisitScores]).validate_python(record["history"])
            repeat_notices(record["notices"])
    except NeedsModules:  # a classifier that no file can hold
        done = 0
    # A model that forgets nothing has quick visits, and a file that grows with each site.
    stride = 1 if kind.forgets else math.ceil(len(schedule.fragments) / CHECKPOINTS_IN_A_ROUND)

    def after_visit(model: Trainable, visit: int) -> None:
        if kind.forgets and len(schedule.splits) <= MOST_APART:
            history.append(_scores_after(visit, model, schedule))
        if store.folder and (visit + 1) % stride == 0:
            record = {"history": history, "notices": given_notices()}
            store.save_visits(visit + 1, model.to_file(), record)

    model = fit(
        options,
        schedule,
        read.card,
        start=start,
        done=done,
        external=read.external,
        epoch_files=store.epoch_file,
        after_visit=lambda model, visit: on_first_rank(lambda: after_visit(model, visit)),
    )
    return model, history


def _scores_after(visit: int, model: Predictor, schedule: Schedule) -> VisitScores:
    """Score the internal tests of the sites that the model has visited up to this visit."""
    earlier_rounds, place = divmod(visit, len(schedule.fragments))
    visited = {test.name: test for tests in schedule.tests[: visit + 1] for test in tests}
    after = schedule.fragments[place].name
    if schedule.rounds > 1:
        after += f", round {earlier_rounds + 1}"
    return VisitScores(after, {name: _main_scores(model, test) for name, test in visited.items()})


def _main_scores(model: Predictor, test: Site) -> dict[str, Estimate]:
    draws = measure(sample_at(test, model.card, model.accepted_logits(test.data)), resamples=0)
    return {key: draws[key].estimate() for key in ("auroc", "observed_expected") if key in draws}


def _write(
    out: Path | None,
    options: TrainOptions,
    model: Trainable,
    schedule: Schedule,
    read: RunSites,
    held: HeldOut | None,
    history: Sequence[VisitScores],
    resamples: int,
    docx: bool,
) -> Run:
    """Score the model at its own sites and the external ones, and write the run.

    `held` has the risks at its own sites, unless those have internal tests.
    """
    inside = held.sites if held else read.development
    # The model's counts less the report's would give the outcomes of the few who are not scored.
    unscored = sum(len(s.data) for s in read.development) - sum(len(s.data) for s in inside)
    model.shareable().card.add_sites(read.development, rounded=bool(unscored))
    for site in read.external:
        model.check_site(site)
    extras = Extras(title=model.title, settings=training_settings(options), docx=docx)
    if held:
        evaluation = _evaluate_held_out(model, held, read.external, resamples)
        extras.add(folds_supplement(held, evaluation.validation))
    else:
        if whole := [site.name for site in inside if site.fitted_whole]:
            notice(
                f"Other sites have a test part of their own, and only those are scored. Every "
                f"patient of {listed(whole)} is fitted. Without any split, all are cross-validated."
            )
        tests = [part.test for part in schedule.splits if not part.site.fitted_whole]
        evaluation = evaluate(model, ScoredSites.of(tests, read.external), resamples)
    scored = evaluation.scored
    if rank_count() > 1:
        extras.settings["processes"] = rank_count()
    evidence = {
        site.name: forecast_evidence(model, site.data.with_limit(scored.limit), resamples)
        for site in scored.sites
    }
    extras.add(forecast_supplement(model, evidence, evaluation.headings))
    add_sites(extras, inside, read.external, model.card.split_seed, evaluation.validation)
    if shown := [VisitScores(v.after, evaluation.publishable(v.sites)) for v in history]:
        extras.sections.append(forgetting_section(shown))
        extras.metrics["history"] = shown
    return write_run(out, evaluation, extras, force=True)


def _evaluate_held_out(
    model: Trainable, held: HeldOut, external: list[Site], resamples: int
) -> Evaluation:
    """Validate the folds' risks, and the model's own at the external sites.

    Beside external sites, those that were left out stay out of the meta-analysis, as internal
    tests do.
    """
    card = model.card
    card.record = replace(card.record, folds=held.records)
    parts = [held.predictions, *(predictions_of(model, site) for site in external)]
    if parts[0].alarms is not None:
        parts[1:] = [replace(p, alarms=p.risks >= (p.threshold or math.inf)) for p in parts[1:]]
    risks = replace(Predictions.joined(parts), threshold=card.alarm_threshold)
    role = "cross-validated" if external and held.by == "sites" else held.role
    return evaluate(model, ScoredSites.of(held.sites, external, role), resamples, held_out=risks)
