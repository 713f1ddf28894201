import numpy as np
import pytest
from scipy.stats import norm

from secondsite.pruning import no_loss


def shown(y, unpruned, pruned, dropped=0.5, patient=None, limit=11):
    patient = np.arange(len(y)) if patient is None else patient
    each, shares = [z[:, None] for z in pruned], np.full(len(pruned), dropped)
    return no_loss.shown_gains(y[:, None], patient, unpruned[:, None], each, shares, limit)


def patients(count, seed=0, separation=2.0):
    rng, y = np.random.default_rng(seed), np.arange(count) % 2
    return y, separation * y + rng.normal(size=count), rng


def test_the_luckiest_of_many_harmful_candidates_seldom_passes():
    """Noise with a variance of 0.09 costs each of them 0.009 of AUROC."""
    lucky, passed = 0, 0
    for seed in range(40):
        y, z, rng = patients(60, seed)
        pruned = z + 0.3 * rng.normal(size=(12, 60))
        pairs = [(each[y == 1, None] > each[y == 0]).sum() for each in (z, *pruned)]
        lucky += max(pairs[1:]) >= pairs[0]
        passed += shown(y, z, pruned).max() >= 0
    assert lucky > 30
    assert passed <= 2


def test_logits_that_only_shrink_and_shift_pass_and_reversed_or_constant_ones_do_not():
    y, z, _ = patients(40)
    assert shown(y, z, [z / 9 - 3, -z, 0 * z]).tolist() == [0, -np.inf, -np.inf]


def test_a_tune_part_that_every_candidate_separates_shows_nothing_by_that():
    y, z, rng = patients(60, separation=12)
    noise = rng.normal(size=60)
    assert shown(y, z, [z + noise, z + noise / 20]).tolist() == [-np.inf, 0]


def test_a_real_gain_is_shown_by_a_bound_under_it():
    y, z, rng = patients(2000)
    assert (
        0.1
        < shown(y, z + 2 * rng.normal(size=2000), [z])[0]
        < norm.cdf(2**0.5) - norm.cdf(0.4**0.5)
    )


def test_a_small_saving_earns_only_a_small_movement():
    y, z, rng = patients(60, separation=12)
    moved = [z + 0.12 * rng.normal(size=60)]
    assert (shown(y, z, moved, 0.9)[0], shown(y, z, moved, 0.1)[0]) == (0, -np.inf)


def test_the_movement_is_the_unexplained_variance_over_that_within_the_labels():
    y, z, rng = patients(50)
    after = z + rng.normal(size=50)
    residuals = [z - np.polyval(np.polyfit(x, z, 1), x) for x in (after, y)]
    found = no_loss._movement(y, z, after, np.arange(50)).compute(np.ones((50, 1)))["movement"]
    assert found[0] == pytest.approx(residuals[0].var() / residuals[1].var())


@pytest.mark.parametrize("cases", [0, 3])
def test_an_outcome_that_the_tune_part_hardly_has_must_not_move(cases):
    y, z, rng = patients(100)
    labels, before = np.c_[y, np.arange(100) < cases], np.c_[z, rng.normal(size=100)]
    pruned = [before / 2, np.c_[z, rng.normal(size=100)]]
    gains = no_loss.shown_gains(labels, np.arange(100), before, pruned, np.full(2, 0.5), 11)
    assert gains.tolist() == [0, -np.inf]


def test_patients_count_and_not_their_rows():
    y, z, _ = patients(200)
    assert shown(y, z, [z], patient=np.arange(200) % 20) is None
    assert shown(y, z, [z], patient=np.arange(200) % 20, limit=1) is not None


def test_candidates_are_nested_and_leave_out_what_was_dropped_before():
    masks = no_loss.candidates(
        np.array([4, 0, 3, 1, 2]), np.array([1, 1, 1, 0, 1], bool), np.ones((1, 5))
    )
    assert [np.flatnonzero(mask).tolist() for mask in masks] == [[4], [0, 4], [0, 1, 4]]
    assert not no_loss.candidates(np.array([0]), np.array([True]), np.ones((1, 1)))


def test_every_output_keeps_its_share_of_the_features():
    masks = no_loss.candidates(np.arange(6), np.ones(6, bool), -np.eye(2)[:, [0, 0, 0, 0, 1, 1]])
    assert np.flatnonzero(masks[2]).tolist() == [0, 1, 4]
