"""Grow trees with LightGBM in processes of their own, and there make them keep the privacy rule.

LightGBM and torch each bring an OpenMP runtime, and the two crash in one process on macOS. The
user's process may import torch at any time, so it never imports LightGBM.
"""

import math
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from joblib.externals.loky import ProcessPoolExecutor

from secondsite.disclosure import MIN_PATIENTS
from secondsite.errors import InputError
from secondsite.learners.few_patients import rounded_among
from secondsite.learners.trees.forest import LARGEST, LEAF, Forest, Node
from secondsite.parallel import ahead_in, end_with_parent, thread_count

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
    patient: np.ndarray | None = None  # of each training row, if the trees will be shared
    min_patients: int = MIN_PATIENTS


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
    end_with_parent(parent)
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
    forest = forest_of(booster.dump_model())
    if job.patient is None:
        return forest
    weights = np.ones(len(job.patient)) if job.weights is None else job.weights
    rate, ridge = job.settings["learning_rate"], job.settings["lambda_l2"]
    return Refit(*job.train, weights, job.patient, job.min_patients, rate, ridge).of(forest)


def forest_of(dumped: dict[str, Any]) -> Forest:
    """Convert LightGBM's own description of its trees."""

    def nodes_from(node: dict[str, Any]) -> list[Node]:
        if "leaf_value" in node:
            return [Node(value=node["leaf_value"])]
        left = node["left_child"]
        limit = np.clip(node["threshold"], -LARGEST, LARGEST)
        # The largest float32 that is not above the threshold sends the same float32 values left.
        below = np.float32(limit)
        below = np.nextafter(below, np.float32(-np.inf)) if below > limit else below
        # Where training had no missing value, LightGBM would read one as 0. The larger side is a
        # better guess.
        share = left.get("internal_count", left.get("leaf_count")) / node["internal_count"]
        missing_left = node["default_left"] if node["missing_type"] == "NaN" else share >= 0.5
        first, second = nodes_from(left), nodes_from(node["right_child"])
        split = Node(node["split_feature"], float(below), missing_left, 1 + len(first), share)
        return [split, *first, *second]

    return Forest.of([nodes_from(tree["tree_structure"]) for tree in dumped["tree_info"]])


@dataclass
class Refit:
    """Boost again along the splits that LightGBM chose, on the N rows that it was given.

    LightGBM's least size of a leaf counts rows, of which one patient may have hundreds, and each of
    its thresholds lies midway between two patients' values. So each threshold is rounded, and a
    split is dropped if either side then has under `limit` patients. The leaves are fitted afresh,
    so later trees make up for what an earlier one lost.
    """

    rows: np.ndarray  # (N, L)
    labels: np.ndarray
    weights: np.ndarray
    patient: np.ndarray  # (N,) a number for each row's patient
    limit: int
    learning_rate: float
    lambda_l2: float
    _thresholds: dict[tuple[int, float], np.float32] = field(default_factory=dict)

    def of(self, forest: Forest) -> Forest:
        """Return the trees rebuilt. As in LightGBM, the first also holds the log odds of all."""
        rate = float(np.average(self.labels, weights=self.weights))
        start = math.log(rate / (1 - rate))
        logits = np.full(len(self.labels), start)
        trees: list[list[Node]] = []
        by_patient, columns = np.argsort(self.patient, kind="stable"), self.rows.T.copy()
        for root in forest.starts[:-1].tolist():
            risks = 1 / (1 + np.exp(-logits))
            gradient = self.weights * (self.labels - risks)
            hessian = self.weights * risks * (1 - risks)
            nodes: list[Node] = []
            leaves = self._add(forest, root, columns, by_patient, nodes)
            for at, index in leaves.items():
                curvature = hessian[index].sum() + self.lambda_l2
                step = self.learning_rate * gradient[index].sum() / curvature
                logits[index] += step
                nodes[at] = Node(value=step if trees else start + step)
            trees.append(nodes)
        return Forest.of(trees)

    def _add(
        self, forest: Forest, node: int, columns: np.ndarray, index: np.ndarray, nodes: list[Node]
    ) -> dict[int, np.ndarray]:
        """Append what is kept of the subtree at `node`, which the rows `index` reach. Return the
        rows of each of its leaves, by the leaf's place in `nodes`."""
        at, feature = len(nodes), int(forest.feature[node])
        if feature == LEAF:
            nodes.append(Node())
            return {at: index}
        threshold = self._rounded(feature, float(forest.threshold[node]), columns[feature])
        values, missing_left = columns[feature][index], bool(forest.missing_left[node])
        missing, left = np.isnan(values), values <= threshold
        if self._patients(index[missing]) < self.limit:  # the side would tell their outcomes
            missing_left = bool(2 * np.count_nonzero(left) >= np.count_nonzero(~missing))
        if missing_left:
            left |= missing
        sides, children = (index[left], index[~left]), (node + 1, node + int(forest.right[node]))
        counts = [self._patients(side) for side in sides]
        if min(counts) < self.limit:
            return self._add(forest, children[counts[1] > counts[0]], columns, index, nodes)
        nodes.append(Node())
        leaves = self._add(forest, children[0], columns, sides[0], nodes)
        share = rounded_share(len(sides[0]) / len(index), self._patients(index), self.limit)
        nodes[at] = Node(feature, float(threshold), missing_left, len(nodes) - at, share)
        return leaves | self._add(forest, children[1], columns, sides[1], nodes)

    def _patients(self, index: np.ndarray) -> int:
        """Count the patients of these rows, which are in the order of their patients."""
        patient = self.patient[index]
        return int(np.count_nonzero(patient[1:] != patient[:-1])) + bool(len(index))

    def _rounded(self, feature: int, threshold: float, column: np.ndarray) -> np.float32:
        if (feature, threshold) not in self._thresholds:
            rounded = threshold  # the largest one parts the missing values from all the others
            if abs(threshold) < LARGEST:
                # A value that equals the threshold goes left, so the cut lies just above it.
                cut = math.nextafter(threshold, math.inf)
                rounded = rounded_among(cut, column, self.patient, self.limit)
            self._thresholds[feature, threshold] = np.float32(rounded)
        return self._thresholds[feature, threshold]


def rounded_share(share: float, patients: float, limit: int) -> float:
    """Round the share that goes left at a split of so many patients to steps of `limit` of them."""
    steps = max(2, int(patients // limit))
    return min(max(round(share * steps), 1), steps - 1) / steps
