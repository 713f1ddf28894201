"""Run many fits at once, each on one core, and keep each result as soon as it is there."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from joblib import Parallel, delayed, parallel_config
from threadpoolctl import threadpool_limits

from secondsite.learners.options import TrainOptions
from secondsite.notices import keep_notices, show_notices
from secondsite.parallel import single_threaded, start_worker
from secondsite.progress import hide_progress, progress
from secondsite.storage.checkpoints import JobStore
from secondsite.storage.model_file import ModelFile

Results = dict[str, ModelFile]  # by their names in the store
Job = Callable[[], Iterator[Results]]  # it yields the results of one fit after another


def run_jobs(label: str, jobs: Sequence[Job], fits: int, store: JobStore, cores: int) -> Results:
    """Do each job in a worker process, and return the results of all their `fits`."""
    results: Results = {}
    show_notices()
    if not jobs:
        return results
    # No memory-mapping, which would leave patients' data in temporary files.
    with parallel_config(
        "loky",
        inner_max_num_threads=1,
        max_nbytes=None,
        initializer=start_worker,
        initargs=(os.getpid(),),
    ):
        count = max(1, min(cores, len(jobs)))
        workers = Parallel(count, return_as="generator_unordered", batch_size=1)
        with progress(label, fits) as advance:
            for done in workers(delayed(_run)(job, store, Path.cwd()) for job in jobs):
                results |= {name: result for fit in done for name, result in fit.items()}
                advance(len(done))
    return results


def _run(job: Job, store: JobStore, folder: Path) -> list[Results]:
    os.chdir(folder)  # a worker outlives one command, and the next may start from another folder
    done = []
    for results in job():
        for name, result in results.items():
            store.put(name, result)
        done.append(results)
    return done


@contextmanager
def on_one_core(options: TrainOptions) -> Iterator[None]:
    """Use one thread and print nothing, so that no result depends on the number of cores."""
    with ExitStack() as stack:
        if options.model_class().uses_torch:
            from secondsite.training.devices import one_thread  # it imports torch

            stack.enter_context(one_thread())
        with keep_notices(quietly=True), hide_progress(), single_threaded(), threadpool_limits(1):
            yield
