"""Train into a run folder, with checkpoints between visits from which the same run resumes."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from secondsite.learners.base import Predictor, Trainable
from secondsite.learners.fit import Training, calibrate, train_across
from secondsite.learners.predictions import sample_at
from secondsite.learners.registry import device_for, from_file
from secondsite.learners.schedule import Schedule
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import measure
from secondsite.metrics.validation import MOST_APART
from secondsite.notices import keep_notices, kept_notices, notice
from secondsite.progress import hide_progress
from secondsite.ranks import on_first_rank, rank, rank_count, under_torchrun
from secondsite.report.participants import participants_at
from secondsite.report.results import Run
from secondsite.report.training import VisitScores, forgetting_section
from secondsite.report.writer import Extras, ScoredSites, add_shift, evaluate, write_run
from secondsite.sites.site import Site
from secondsite.storage import run_folder
from secondsite.storage.checkpoints import Checkpoints, VisitCheckpoint
from secondsite.storage.folder_lock import locked

CHECKPOINTS_IN_A_ROUND = 5


@dataclass
class ResumableRun:
    """A run that holds the lock on its folder, for this process and any others of `torchrun`."""

    out: Path
    device: str
    force: bool
    _history: list[VisitScores] = field(default_factory=list, init=False)
    _checkpoints: Checkpoints | None = field(default=None, init=False)

    def train(self, training: Training) -> Trainable:
        """Make the visits that an interrupted run has not made, and return the trained model."""
        model, planned = training.model, training.schedule
        checkpoints, done = Checkpoints(self.out, training.identity()), 0
        if stored := on_first_rank(lambda: checkpoints.resume_or_start(self.force)):
            model = from_file(type(model), stored.model, checkpoints.folder, self.device)
            history, done = stored.record["history"], stored.visits
            self._history = TypeAdapter(list[VisitScores]).validate_python(history)
            for message in stored.record["notices"]:
                notice(message)
        self._checkpoints = checkpoints

        def save(visit: int) -> None:
            if model.forgets and len(planned.splits) <= MOST_APART:
                self._history.append(_scores_after(visit, model, planned))
            record = {"history": self._history, "notices": kept_notices()}
            checkpoints.save_visit(VisitCheckpoint(visit + 1, model.to_file(), record))

        # A model that forgets nothing has quick visits, and a file that grows with each site.
        stride = 1 if model.forgets else math.ceil(len(planned.fragments) / CHECKPOINTS_IN_A_ROUND)
        visits = planned.visits()
        for visit in train_across(model, visits, done=done, checkpoints=checkpoints.epoch_file):
            if (visit + 1) % stride == 0:
                on_first_rank(partial(save, visit))
        on_first_rank(lambda: calibrate(model, planned.sites))
        return model

    def finish(self, model: Trainable, training: Training, resamples: int) -> Run:
        """Score the model at the internal tests and the external sites, and write the run."""
        cohort = training.cohort
        model.card.add_sites(cohort.development)
        for site in cohort.external:
            model.check_site(site)
        scored = ScoredSites.of([part.test for part in training.schedule.splits], cohort.external)
        evaluation = evaluate(model, scored, resamples)
        extras = Extras(model.title, settings=self._settings(training))
        extras.participants = participants_at(
            cohort.development, cohort.external, model.card.split_seed, evaluation.validation
        )
        evidence = {
            site.name: model.evaluate(site.data.with_limit(scored.limit), resamples)
            for site in scored.sites
        }
        extras.add(model.supplement(evidence, evaluation.headings))
        add_shift(extras, cohort.development, cohort.external, scored.limit)
        if history := [
            VisitScores(v.after, evaluation.publishable(v.sites)) for v in self._history
        ]:
            extras.sections.append(forgetting_section(history))
            extras.metrics["history"] = history
        run = write_run(self.out, evaluation, extras, self.force or self._checkpoints is not None)
        if self._checkpoints:
            self._checkpoints.remove()
        return run

    def remove_empty_checkpoints(self) -> None:
        """Leave nothing behind if the run has failed before its first checkpoint."""
        if self._checkpoints:
            self._checkpoints.remove_if_empty()

    def _settings(self, training: Training) -> dict[str, object]:
        shown = ("fragments", "rounds", "pooled") if training.options.trains else ()
        settings = {name: getattr(training.options, name) for name in shown}
        if not training.model.forgets:
            settings.pop("rounds")
        if training.model.uses_torch:
            settings["device"] = self.device
        if rank_count() > 1:
            settings["processes"] = rank_count()
        return settings


@contextmanager
def resumable_run(
    kind: type[Trainable], out: Path, device: str, force: bool
) -> Iterator[ResumableRun]:
    """Lock the folder `out` for a run. Of several processes, only the first prints and writes."""
    run = ResumableRun(out, _own_device(kind, device), force)
    with ExitStack() as stack:

        def lock() -> None:
            stack.enter_context(locked(out))
            run_folder.require_free(out, force or run_folder.is_unfinished(out))
            stack.callback(run.remove_empty_checkpoints)

        stack.enter_context(keep_notices(quietly=rank() > 0))
        if rank():
            stack.enter_context(hide_progress())
        on_first_rank(lock)
        yield run


def _own_device(kind: type[Trainable], asked: str) -> str:
    """Return this process's device, after joining any others that `torchrun` has started."""
    device = device_for(kind, asked)
    if not under_torchrun() and rank_count() == 1:
        return device
    from secondsite.training.ranks import join_ranks  # it imports torch

    return join_ranks(device)


def _scores_after(visit: int, model: Predictor, planned: Schedule) -> VisitScores:
    """Score the internal tests of the sites that the model has visited up to this visit."""
    earlier_rounds, place = divmod(visit, len(planned.fragments))
    visited = {test.name: test for tests in planned.tests[: visit + 1] for test in tests}
    after = planned.fragments[place].name
    if planned.rounds > 1:
        after += f", round {earlier_rounds + 1}"
    return VisitScores(after, {name: _main_scores(model, test) for name, test in visited.items()})


def _main_scores(model: Predictor, test: Site) -> dict[str, Estimate]:
    draws = measure(sample_at(test, model.card, model.logits(test.data)), resamples=0)
    return {key: draws[key].estimate() for key in ("auroc", "observed_expected") if key in draws}
