"""Make trees keep the privacy rule, by boosting again along the splits that LightGBM chose.

LightGBM's least size of a leaf counts rows, of which one patient may have hundreds, and each of its
thresholds lies midway between two patients' values. So each threshold is rounded, and a split is
dropped if either side then has too few patients. The leaves are fitted afresh, so later trees make
up for what an earlier one lost.
"""

import math
from dataclasses import replace
from functools import cache

import numpy as np

from secondsite.learners.few_patients import rounded_among
from secondsite.learners.trees.forest import LARGEST, LEAF, MAX_NODES, Forest
from secondsite.learners.trees.lightgbm_process import Growing
from secondsite.parallel import kernel


def refitted(forest: Forest, job: Growing, patient: np.ndarray, limit: int) -> Forest:
    """Rebuild the trees that a job grew, with at least `limit` patients in each leaf.

    `patient` (N,) numbers the patient of each of its rows. As in LightGBM, the first tree also
    holds the log odds of all.
    """
    (rows, labels), order = job.train, np.argsort(patient, kind="stable")
    weights = np.ones(len(order)) if job.weights is None else job.weights
    labels, weights, patient = labels[order].astype(float), weights[order], patient[order]
    columns = rows.T.take(order, axis=1)

    @cache
    def rounded(feature: int, threshold: float) -> float:
        if feature == LEAF or abs(threshold) == LARGEST:  # which parts missing values from others
            return threshold
        # A value that equals the threshold goes left, so the cut lies just above it.
        return rounded_among(math.nextafter(threshold, math.inf), columns[feature], patient, limit)

    threshold = np.array([*map(rounded, forest.feature.tolist(), forest.threshold.tolist())], "f4")
    missing_left, value = forest.missing_left.copy(), np.zeros(len(threshold))
    sizes = np.zeros((len(threshold), 3), np.int64)
    rate = float(np.average(labels, weights=weights))
    start = math.log(rate / (1 - rate))
    logits = np.full(len(labels), start)
    learning_rate, ridge = job.settings["learning_rate"], job.settings["lambda_l2"]
    for tree in map(slice, forest.starts[:-1], forest.starts[1:]):
        risks = 1 / (1 + np.exp(-logits))
        derivatives = weights * (labels - risks), weights * risks * (1 - risks)
        splits = forest.feature[tree], threshold[tree], missing_left[tree], forest.right[tree]
        found = value[tree], sizes[tree], logits
        _refit_tree(*found, *splits, columns, patient, limit, *derivatives, learning_rate, ridge)

    share, kept = np.zeros_like(forest.share), sizes[:, 0] > 0
    for node in np.flatnonzero(kept & (forest.feature != LEAF)).tolist():
        reaching, left, patients = sizes[node].tolist()
        share[node] = rounded_share(left / reaching, patients, limit)
    changed = {"threshold": threshold, "missing_left": missing_left, "share": share, "value": value}
    return _only(replace(forest, **changed), kept).shifted(start)


@kernel
def _refit_tree(
    value: np.ndarray,
    sizes: np.ndarray,
    logits: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    missing_left: np.ndarray,
    right: np.ndarray,
    columns: np.ndarray,
    patient: np.ndarray,
    limit: int,
    gradient: np.ndarray,
    hessian: np.ndarray,
    learning_rate: float,
    ridge: float,
) -> None:
    """Send the rows down one tree, set its `missing_left` and `value`, and update their `logits`.

    Each node that is kept gets its `sizes`: its rows, those that go left, and its patients. The
    rows that reach a node are a span of `index`, and stay in the order of their patients.
    """
    index = np.arange(len(logits)).astype(np.uint32)
    lefts, rights, blanks = np.empty_like(index), np.empty_like(index), np.empty_like(index)
    spans = np.zeros((MAX_NODES, 3), np.int64)  # of each node: the two ends, and its patients
    spans[0, 1], spans[0, 2] = len(index), _patients(index, patient)
    for node in range(len(feature)):
        first, last, patients = spans[node]
        here = index[first:last]
        if first == last:
            continue
        if feature[node] == LEAF:
            slope, curvature = 0.0, 0.0
            for row in here:
                slope += gradient[row]
                curvature += hessian[row]
            value[node] = step = learning_rate * slope / (curvature + ridge)
            for row in here:
                logits[row] += step
            sizes[node, 0] = len(here)
            continue
        column, cut, missing, below = columns[feature[node]], threshold[node], 0, 0
        for row in here:
            blanks[missing] = row
            missing += np.isnan(column[row])
            below += column[row] <= cut
        if _patients(blanks[:missing], patient) < limit:  # their side would tell their outcomes
            missing_left[node] = 2 * below >= len(here) - missing
        left, others, blanks_left = 0, 0, missing_left[node]
        for row in here:
            goes_left = (column[row] <= cut) | (np.isnan(column[row]) & blanks_left)
            lefts[left], rights[others] = row, row
            left += goes_left
            others += not goes_left
        counts = _patients(lefts[:left], patient), _patients(rights[:others], patient)
        if min(counts) < limit:
            spans[node + (right[node] if counts[1] > counts[0] else 1)] = first, last, patients
            continue
        for at in range(len(here)):
            here[at] = lefts[at] if at < left else rights[at - left]
        spans[node + 1] = first, first + left, counts[0]
        spans[node + right[node]] = first + left, last, counts[1]
        sizes[node] = len(here), left, patients


@kernel
def _patients(rows: np.ndarray, patient: np.ndarray) -> int:
    """Count the patients of these rows, which are in the order of their patients."""
    count, before = 0, -1
    for row in rows:
        count += patient[row] != before
        before = patient[row]
    return count


def _only(forest: Forest, kept: np.ndarray) -> Forest:
    """Keep the marked nodes. A split that goes gives its place to the one side that stays."""
    place = np.r_[0, kept.cumsum()].astype(np.int32)
    right = place[np.arange(len(kept)) + forest.right] - place[:-1]
    by_node = vars(forest) | {"right": right}
    starts = place[by_node.pop("starts")]
    return Forest(starts, **{name: array[kept] for name, array in by_node.items()})


def rounded_share(share: float, patients: float, limit: int) -> float:
    """Round the share that goes left at a split of so many patients to steps of `limit` of them."""
    steps = max(2, int(patients // limit))
    return min(max(round(share * steps), 1), steps - 1) / steps
