"""Run many trainings at once, each on one core. `study` and `crossvalidate` share this."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from joblib import Parallel, delayed, parallel_config
from threadpoolctl import threadpool_limits

from secondsite.learners.base import Learner, PlannedVisit
from secondsite.learners.schedule import Schedule
from secondsite.notices import keep_notices
from secondsite.parallel import single_threaded
from secondsite.progress import hide_progress, progress


def in_workers(label: str, jobs: Sequence[Callable[[], int]], total: int, cores: int) -> None:
    """Call each job in a worker process. Each returns how many of `total` trainings it made."""
    # No memory-mapping, which would leave patients' data in temporary files.
    with parallel_config("loky", inner_max_num_threads=1, max_nbytes=None):
        workers = Parallel(
            max(1, min(cores, len(jobs))), return_as="generator_unordered", batch_size=1
        )
        with progress(label, total) as advance:
            for count in workers(delayed(_run_in)(Path.cwd(), job) for job in jobs):
                advance(count)


def _run_in(folder: Path, job: Callable[[], int]) -> int:
    """A worker outlives one command, and the next may count its paths from another folder."""
    os.chdir(folder)
    return job()


@contextmanager
def on_one_core(kind: type[Learner]) -> Iterator[None]:
    """Use one thread and print nothing, so that no result depends on the number of cores."""
    with ExitStack() as stack:
        if kind.uses_torch:
            from secondsite.training.devices import one_thread  # it imports torch

            stack.enter_context(one_thread())
        with keep_notices(quietly=True), hide_progress(), single_threaded(), threadpool_limits(1):
            yield


def scoring_visits(planned: Schedule, *, anchored: bool) -> list[PlannedVisit]:
    """Return the visits of a model that is only scored, and never kept.

    Its last visit needs no Fisher, and none needs intervals for forecasts. The first visit's Fisher
    is made even if this model is not `anchored`, for another that shares that visit.
    """
    visits = planned.visits()
    return [
        replace(visit, final=False, fisher_needed=at < len(visits) - 1 and (anchored or not at))
        for at, visit in enumerate(visits)
    ]
