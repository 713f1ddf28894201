"""A model's course through its sites, with a checkpoint at each hand-over."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol

import torch
from pydantic import TypeAdapter

from secondsite.data.site import D, Site, SiteFragment
from secondsite.errors import require_range
from secondsite.models.base import Model, remember, stored_model
from secondsite.models.options import TrainOptions
from secondsite.notices import keep_notices, kept_notices, notice
from secondsite.progress import hide_progress
from secondsite.report.training import VisitScores, forgetting_section
from secondsite.runs.cohort import Split
from secondsite.runs.evaluate import MAX_RESAMPLES, Extras, Scored
from secondsite.runs.results import Run
from secondsite.runs.schedule import Itinerary
from secondsite.storage import run_folder
from secondsite.storage.checkpoints import Checkpoints, EpochFile, VisitCheckpoint
from secondsite.storage.folder_lock import locked
from secondsite.training.devices import choose_device
from secondsite.training.ranks import join_ranks, on_first_rank, rank, rank_count
from secondsite.version import __version__


class Trainer(Protocol):
    """`twin.train` or `vision.train`."""

    def arrive(self, model: Any, fragment: SiteFragment, /) -> None:
        """Take on a fragment's variables and scales, with no training."""

    def visit(
        self, model: Any, fragment: SiteFragment, /, *, last: bool, epochs: EpochFile | None
    ) -> None:
        """Arrive, train and settle. `last` says that no later visit has this tune part."""

    def settle(self, model: Any, fragment: SiteFragment, /) -> None:
        """Choose what is chosen on tune data, with no training."""


@dataclass
class Course(Generic[D]):
    """A model that is ready to train, and its sites."""

    model: Model
    trainer: Trainer
    options: TrainOptions
    parts: list[Split[D]]
    outside: list[Site[D]]
    plan: Itinerary[D]
    extras: Extras

    @property
    def development(self) -> list[Site[D]]:
        return [part.site for part in self.parts]

    def identity(self) -> dict[str, object]:
        """The first model holds the settings, and whatever came with `--from`."""
        data, options = hashlib.sha256(), self.options
        for fragment in self.plan.fragments:
            data.update(f"{fragment.name}{fragment.key}".encode())
            for part in (fragment.train, fragment.tune):
                data.update("\0".join(part.ids).encode() + part.label_matrix.tobytes())
        start = self.model.to_file().checksum(), options.rounds, options.fragments, options.pooled
        return {"data": data.hexdigest(), "settings": start, "version": __version__}


# What a kind of model adds to its report.
Addition = Callable[[Course, Scored, dict[str, str], int], None]


@dataclass
class Training:
    """A claim on the folder `out`, for this process and any others of `torchrun`."""

    out: Path
    device: torch.device
    resamples: int
    force: bool
    _unfinished: Checkpoints | None = field(default=None, init=False)

    def travel(self, course: Course) -> None:
        """Make the visits that an interrupted run has not made."""
        plan, rounds = course.plan, course.options.rounds
        unfinished = Checkpoints(self.out, course.identity())
        if done := on_first_rank(lambda: unfinished.begin(self.force)):
            course.model = stored_model(unfinished.folder, done.model, self.device)
            plan.history = TypeAdapter(list[VisitScores]).validate_python(done.record["history"])
            for message in done.record["notices"]:
                notice(message)
        self._unfinished, visits = unfinished, plan.fragments * rounds

        def hand_over() -> None:
            plan.record(course.model, rounds)
            record = {"history": plan.history, "notices": kept_notices()}
            unfinished.hand_over(VisitCheckpoint(len(plan.history), course.model.to_file(), record))

        for at, fragment in list(enumerate(visits))[len(plan.history) :]:
            last = all(fragment.tune is not later.tune for later in visits[at + 1 :])
            course.trainer.visit(course.model, fragment, last=last, epochs=unfinished.epochs(at))
            on_first_rank(hand_over)
        shown = ("fragments", "rounds", "pooled")
        course.extras.settings |= {name: getattr(course.options, name) for name in shown}

    def conclude(self, course: Course, add: Addition | None = None) -> Run:
        """Score the model, and write the run."""
        return on_first_rank(lambda: self._conclude(course, add))

    def _conclude(self, course: Course, add: Addition | None) -> Run:
        model, extras, history = course.model, course.extras, course.plan.history
        remember(model.card, course.development)
        for site in course.outside:
            model.meet(site)
        scored = Scored.of([part.test for part in course.parts], course.outside)
        predictions = scored.predictions(model)
        validation = scored.judge(predictions, self.resamples)
        extras.settings["device"] = str(self.device)
        if rank_count() > 1:
            extras.settings["processes"] = rank_count()
        if add:
            add(course, scored, {s.name: s.heading for s in validation.sites}, self.resamples)
        if history:
            extras.sections.append(forgetting_section(history))
            extras.metrics["history"] = history
        replaces = self.force or self._unfinished is not None
        run = scored.write_run(self.out, model, predictions, validation, extras, replaces)
        if self._unfinished:
            self._unfinished.end()
        return run

    def _tidy(self) -> None:
        if self._unfinished:
            self._unfinished.end_if_empty()


@contextmanager
def training(out: Path, device: str, resamples: int, force: bool) -> Iterator[Training]:
    """Of several processes, only the first speaks and writes."""
    require_range("--resamples", resamples, 0, MAX_RESAMPLES)
    run = Training(out, join_ranks(choose_device(device)), resamples, force)
    with ExitStack() as stack:

        def claim() -> None:
            stack.enter_context(locked(out))
            run_folder.require_free(out, force or run_folder.is_unfinished(out))
            stack.callback(run._tidy)

        stack.enter_context(keep_notices(quietly=rank() > 0))
        if rank():
            stack.enter_context(hide_progress())
        on_first_rank(claim)
        yield run
