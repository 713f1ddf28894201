"""Grow trees with LightGBM in processes of their own.

LightGBM and torch each bring an OpenMP runtime, and the two crash in one process on macOS. The
user's process may import torch at any time, so it never imports LightGBM.
"""

import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from joblib.externals.loky import ProcessPoolExecutor

from secondsite.errors import InputError
from secondsite.learners.trees.forest import LARGEST, Forest, Node
from secondsite.parallel import ahead_in, start_worker, thread_count

IDLE_SECONDS = 20  # after which a process ends
MOST_PROCESSES = 4
Labelled = tuple[np.ndarray, np.ndarray]  # features and labels


@dataclass(frozen=True)
class Growing:
    """One run of LightGBM. With `tune` rows, it stops early when their loss no longer falls."""

    train: Labelled
    settings: dict[str, Any]
    trees: int
    tune: Labelled | None = None
    weights: np.ndarray | None = None  # of the training rows


def grown(jobs: Iterable[Growing], processes: int = MOST_PROCESSES) -> Iterator[Forest]:
    """Yield each job's trees. Each job runs on one core, so no result depends on their number.

    At most `processes` jobs run at once.
    """
    count = min(thread_count(), processes)
    pool = _pool(count)
    try:
        yield from ahead_in(pool, count, _grow, jobs)
    except BaseException:
        _pool.cache_clear()
        pool.shutdown(kill_workers=True)
        raise


@cache
def _pool(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(
        count,
        timeout=IDLE_SECONDS,
        initializer=_start,
        initargs=(os.getpid(),),
        env={"OMP_NUM_THREADS": "1"},
    )


def _start(parent: int) -> None:
    """Prepare a process, in which LightGBM would spend a second on imports that it never needs."""
    start_worker(parent)
    for name in ("sklearn", "pandas", "pyarrow"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def _grow(job: Growing) -> Forest:
    try:
        import lightgbm
    except (ImportError, OSError) as error:
        raise InputError(
            f"LightGBM cannot be loaded: {str(error)[:200]}. Run: pip install lightgbm. On a Mac "
            "it also needs: brew install libomp"
        ) from None
    fixed = {"objective": "binary", "num_threads": 1, "force_col_wise": True, "verbose": -1}
    booster = lightgbm.train(
        job.settings | fixed,
        lightgbm.Dataset(*job.train, weight=job.weights),
        job.trees,
        [lightgbm.Dataset(*job.tune)] if job.tune else None,
        callbacks=[lightgbm.early_stopping(50, verbose=False)] if job.tune else None,
    )
    return forest_of(booster.dump_model())


def forest_of(dumped: dict[str, Any]) -> Forest:
    """Convert LightGBM's own description of its trees."""

    def nodes_from(node: dict[str, Any]) -> list[Node]:
        if "leaf_value" in node:
            return [Node(value=node["leaf_value"])]
        left = node["left_child"]
        limit = min(max(node["threshold"], -LARGEST), LARGEST)
        # The largest float32 that is not above the threshold sends the same float32 values left.
        below = np.float32(limit)
        below = np.nextafter(below, np.float32(-np.inf)) if float(below) > limit else below
        # Where training had no missing value, LightGBM would read one as 0. The larger side is a
        # better guess.
        share = left.get("internal_count", left.get("leaf_count")) / node["internal_count"]
        missing_left = node["default_left"] if node["missing_type"] == "NaN" else share >= 0.5
        first, second = nodes_from(left), nodes_from(node["right_child"])
        split = Node(node["split_feature"], float(below), missing_left, 1 + len(first), share)
        return [split, *first, *second]

    return Forest.of([nodes_from(tree["tree_structure"]) for tree in dumped["tree_info"]])
