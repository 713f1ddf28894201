import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from secondsite.learners.trees.forest import LEAF, Forest, shapley_values
from secondsite.learners.trees.lightgbm_process import Growing, grown
from secondsite.learners.trees.refit import refitted

SETTINGS = {"num_leaves": 12, "min_data_in_leaf": 5, "seed": 1}
# LightGBM is the reference, and must not share this process with torch.
REFERENCE = f"""
import sys, lightgbm, numpy as np
x, y, new = np.load(sys.argv[1]).values()
settings = {SETTINGS} | dict(objective="binary", force_col_wise=True, num_threads=1, verbose=-1)
trees = lightgbm.train(settings, lightgbm.Dataset(x, y), 30)
np.savez(sys.argv[1], trees.predict(new, raw_score=True), trees.predict(new, pred_contrib=True))
"""


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(900, 5)).astype(np.float32)
    x[:, 1] = x[:, 1].round()
    x[:, :3][rng.random((900, 3)) < 0.2] = np.nan
    logit = np.nan_to_num(x[:, 0] * x[:, 1], nan=1) + x[:, 3] ** 2 - 1
    return x, (logit > rng.logistic(size=900)).astype(np.float32)


@pytest.fixture(scope="module")
def forest(rows):
    (found,) = grown([Growing(rows, SETTINGS, 30)])
    return found


def test_logits_and_shapley_values_are_lightgbm_s(rows, forest, tmp_path):
    """The new rows include each threshold and the next number above it."""
    size = abs(forest.threshold)  # LightGBM reads a number under 1e-35 as 0
    splits = np.flatnonzero((forest.feature != LEAF) & (size > 1e-30) & (size < 1e9))
    edges = np.tile(rows[0][: len(splits)], (2, 1, 1))
    for side, limits in zip(
        edges, (forest.threshold, np.nextafter(forest.threshold, 9)), strict=True
    ):
        side[np.arange(len(splits)), forest.feature[splits]] = limits[splits]
    new = np.concatenate([rows[0], *edges])
    np.savez(path := tmp_path / "rows.npz", *rows, new)
    subprocess.run([sys.executable, "-c", REFERENCE, path], check=True)
    with np.load(path) as results:
        logits, parts = results.values()
    forest.check(5)
    np.testing.assert_allclose(forest.logits(new), logits, atol=1e-12)
    base, values = shapley_values(forest, new)
    np.testing.assert_allclose(values, parts[:, :-1], atol=1e-5)
    np.testing.assert_allclose(base + values.sum(1), logits, atol=1e-10)
    assert "lightgbm" not in sys.modules


def test_a_weighted_sum_of_forests(rows, forest):
    turned = np.array([4, 3, 2, 1, 0])
    both = Forest.weighted_sum([forest, forest], [0.25, 0.75], [np.arange(5), turned])
    expected = 0.25 * forest.logits(rows[0]) + 0.75 * forest.logits(rows[0][:, turned])
    np.testing.assert_allclose(both.logits(rows[0]), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "at", "value"),
    [
        *[("right", 0, step) for step in (0, 1, -1, 10**6, 2**31 - 1)],
        ("feature", 0, 5),
        ("feature", 0, -2),
        ("feature", 0, LEAF),
        ("feature", -1, 0),
        ("starts", 0, 1),
        ("starts", 1, 0),
        ("starts", 1, 2),
        ("starts", -1, 10**6),
        ("share", 0, 0),
        ("value", -1, 1e300),
    ],
)
def test_arrays_that_are_not_whole_trees_are_refused(forest, name, at, value):
    spoiled = getattr(forest, name).copy()
    spoiled[at] = value
    with pytest.raises(ValueError, match=r"tree|split|leaf"):
        replace(forest, **{name: spoiled}).check(5)


def test_arrays_of_another_type_or_length_are_refused(forest):
    for spoiled in (forest.right.astype(float), forest.right[:-1], forest.right[None]):
        with pytest.raises(ValueError, match="do not match"):
            replace(forest, right=spoiled).check(5)


@pytest.mark.parametrize("limit", [5, 40])
def test_refitted_trees_have_enough_patients_and_a_newton_step_in_each_leaf(rows, forest, limit):
    (x, y), rng = rows, np.random.default_rng(0)
    patient, weights = rng.integers(len(y) // 3, size=len(y)), rng.uniform(0.5, 2, len(y))
    job = Growing(rows, {"learning_rate": 0.1, "lambda_l2": 2.0}, 30, weights=weights)
    found = refitted(forest, job, patient, limit)
    found.check(x.shape[1])

    def leaf_of(row, node):
        while (feature := found.feature[node]) >= 0:
            blank = np.isnan(row[feature])
            left = found.missing_left[node] if blank else row[feature] <= found.threshold[node]
            node += 1 if left else found.right[node]
        return node

    logits = np.full(len(y), np.log(weights @ y / (weights @ (1 - y))))
    for root in found.starts[:-1]:
        leaves, risks = np.array([leaf_of(row, root) for row in x]), 1 / (1 + np.exp(-logits))
        for inside in leaves == np.unique(leaves)[:, None]:
            assert len(set(patient[inside])) >= limit
            curvature = (weights * risks * (1 - risks))[inside].sum() + 2
            logits[inside] += 0.1 * (weights * (y - risks))[inside].sum() / curvature
    assert 3 * len(found.starts) < len(found.value) <= len(forest.value)
    np.testing.assert_allclose(found.logits(x), logits, atol=1e-12)
