import literal_pruning as literal
import numpy as np
import pytest
import torch
from builders import classifier
from hypothesis import given, settings
from hypothesis import strategies as st

from secondsite import GreedyFeaturePruner, parallel
from secondsite.pruning import search
from secondsite.pruning.search import fewest_groups

TASKS = ["binary", "two classes", "classes", "labels"]


@settings(max_examples=120)
@given(
    st.sampled_from(TASKS),
    st.integers(4, 80),
    st.integers(1, 14),
    st.integers(1, 6),
    st.booleans(),
    st.integers(0, 2**32),
)
@pytest.mark.slow
def test_masks_equal_the_literal_algorithms(task, rows, width, size, coarse, seed):
    Z, y, head = classifier(task, rows, width, seed, coarse)
    shares = [0, 0.3, 0.7, 1]
    masks, solo = literal.prune(Z, y, head, size, shares)
    for share, mask in zip(shares, masks, strict=True):
        pruner = GreedyFeaturePruner(head, size, share).fit(Z, y)
        np.testing.assert_array_equal(pruner.support_, mask)
    np.testing.assert_allclose(pruner.scores_, solo, rtol=0, atol=2e-12)


@pytest.mark.parametrize("coarse", [False, True])
@pytest.mark.parametrize("task", TASKS)
def test_the_grid_equals_the_literal_one(task, coarse):
    Z, y, head = classifier(task, 160, 13, seed=1, coarse=coarse)
    pruner = GreedyFeaturePruner(head).fit(Z[:100], y[:100], validation=(Z[100:], y[100:]))
    expected = literal.prune_on_grid(Z[:100], y[:100], head, Z[100:], y[100:])
    np.testing.assert_array_equal(pruner.support_, expected)
    assert len(pruner.grid_["tune_score"]) == 90
    tune_score = literal.score(Z[100:], y[100:], head, expected)
    assert pruner.grid_["tune_score"].max() == pytest.approx(tune_score, abs=2e-12)
    assert pruner.score(Z[100:], y[100:]) == pytest.approx(tune_score, abs=2e-12)


@pytest.mark.parametrize(
    ("share", "width", "size", "expected"),
    [(0.7, 10, 1, 7), (0.1 * 3, 10, 1, 3), (2 / 3, 3, 1, 2), (0, 10, 4, 1), (0.9, 10, 4, 3)],
)
def test_the_fewest_groups_are_counted_exactly(share, width, size, expected):
    assert fewest_groups(share, width, size) == expected


@pytest.mark.parametrize("outputs", [1, 3])
def test_saturated_probabilities_keep_their_order(outputs):
    Z, weight = np.float32([[18], [19], [20], [21]]), np.zeros((outputs, 1))
    weight[outputs // 2] = 100
    pruner = GreedyFeaturePruner((weight, np.zeros(outputs)), 1, 0).fit(Z, [0, 0, 1, 1])
    assert pruner.scores_.tolist() == [1.0]


@pytest.mark.parametrize("scale", [1, 30, 2000])
@pytest.mark.parametrize("coarse", [False, True])
def test_five_classes_score_as_literally_with_ties_and_far_apart_logits(coarse, scale):
    rng = np.random.default_rng(0)
    Z, y = rng.normal(size=(700, 5)) * scale, rng.integers(5, size=700)
    Z = np.round(Z) if coarse else Z
    head = np.eye(5), np.zeros(5)
    expected = literal.score(Z, y, head, np.ones(5, bool))
    assert GreedyFeaturePruner(head, 5, 1).fit(Z, y).score(Z, y) == pytest.approx(
        expected, abs=2e-12
    )


@pytest.mark.parametrize("task", TASKS)
def test_a_callable_head_gives_the_same_result(task):
    Z, y, (weight, bias) = classifier(task, 200, 11)
    linear, general = (
        GreedyFeaturePruner(head).fit(Z[:120], y[:120], validation=(Z[120:], y[120:]))
        for head in ((weight, bias), lambda features: features @ weight.T + bias)
    )
    np.testing.assert_array_equal(general.support_, linear.support_)
    np.testing.assert_allclose(general.predict_proba(Z), linear.predict_proba(Z), atol=1e-6)


def test_a_head_that_is_not_linear_keeps_what_it_needs():
    Z = np.random.default_rng(0).normal(size=(300, 6))
    pruner = GreedyFeaturePruner(lambda z: z[:, 2] * z[:, 3] + z[:, 5], 2, 0)
    assert pruner.fit(Z, Z[:, 2] * Z[:, 3] > 0).get_support(indices=True).tolist() == [2, 3]


def test_a_torch_module_runs_without_dropout_and_is_left_as_it_was():
    Z, y, _ = classifier("binary", 100, 8)
    linear = torch.nn.Linear(8, 1)
    module = torch.nn.Sequential(torch.nn.Dropout(), linear)
    masks = [
        GreedyFeaturePruner(head, 1, 0).fit(torch.tensor(Z), y).support_
        for head in (linear, module)
    ]
    np.testing.assert_array_equal(*masks)
    assert module.training


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8])
@pytest.mark.parametrize("threads", [1, 5])
def test_a_memory_map_in_blocks_gives_the_same_curve(dtype, threads, tmp_path, monkeypatch):
    Z, y, head = classifier("labels", 700, 45)
    np.save(tmp_path / "Z.npy", (Z * 10).astype(dtype))
    mapped = np.load(tmp_path / "Z.npy", mmap_mode="r")
    plain = GreedyFeaturePruner(head, 6, 0.2).fit(mapped.astype(np.float64), y)
    monkeypatch.setattr(search, "KEPT_BYTES", 0)
    monkeypatch.setattr(search, "BLOCK_BYTES", 700 * 8 * 5 * threads)
    for module in (search, parallel):
        monkeypatch.setattr(module, "thread_count", lambda: threads)
    blocks = GreedyFeaturePruner(head, 6, 0.2).fit(mapped, y)
    np.testing.assert_array_equal(blocks.curve_.scores, plain.curve_.scores)
    np.testing.assert_array_equal(blocks.scores_, plain.scores_)


@pytest.mark.parametrize("task", ["binary", "classes"])
def test_the_worst_site_chooses_the_prefix(task):
    Z, y, head = classifier(task, 300, 16, seed=2)
    sites = np.where(np.arange(300) % 4 == 0, "small", "large")
    Z[sites == "small", ::3] *= -1
    pruner = GreedyFeaturePruner(head, 1, 0).fit(Z, y, sites=sites)
    np.testing.assert_array_equal(pruner.support_, literal.prune(Z, y, head, 1, [0], sites)[0][0])
    assert (pruner.support_ != GreedyFeaturePruner(head, 1, 0).fit(Z, y).support_).any()


def test_correlated_groups_gather_scattered_copies():
    rng = np.random.default_rng(0)
    sources = rng.normal(size=(400, 4))
    Z = np.tile(sources, 4) * rng.choice([-1, 1], 16) + rng.normal(size=(400, 16)) / 3
    head = (np.sign(Z.T @ sources[:, 1])[None], [0])
    pruner = GreedyFeaturePruner(head, 4, 0, grouping="correlated").fit(Z, sources[:, 1] > 0)
    assert pruner.get_support(indices=True).tolist() == [1, 5, 9, 13]
    assert set(np.flatnonzero(pruner.scores_ == pruner.scores_.max())) == {1, 5, 9, 13}


def test_notices_name_a_missing_class_and_a_saturated_score(caplog):
    Z = np.eye(3)[[0, 1, 0, 1]]
    GreedyFeaturePruner((np.eye(3), np.zeros(3)), 1, 0).fit(Z, [0, 1, 0, 1])
    assert "only one outcome occurs: 2" in caplog.text
    assert "scores 1.000 on its training data" in caplog.text
