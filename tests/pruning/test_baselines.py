import numpy as np
import pytest
from scipy.special import expit

from secondsite import InputError, L1Pruner, MagnitudePruner


def test_magnitude_keeps_the_largest_columns():
    weight = np.array([[3, 0, -1, 0], [4, 1, -1, 0], [0, 0, -1, -6]])
    pruner = MagnitudePruner((weight, None), 0.5).fit(np.eye(4), [0, 1, 2, 0])
    assert pruner.scores_ == pytest.approx([5, 1, 3**0.5, 6])
    assert pruner.support_.tolist() == [True, False, False, True]
    with pytest.raises(InputError, match="linear head"):
        MagnitudePruner(lambda z: z[:, 0], 0.5).fit(np.eye(4), [0, 1, 1, 0])


def test_l1_finds_the_true_features_in_any_units():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 10))
    y = rng.random(4000) < expit(2 * x[:, 1] - 2 * x[:, 6] - 1)
    Z = x * np.logspace(-3, 3, 10) + 50
    Z[:, 9] = 7
    pruner = L1Pruner((np.ones((1, 10)), [0]), 0.1).fit(Z, y)
    assert pruner.get_support(indices=True).tolist() == [1, 6]
    # At the lasso's optimum, each kept feature's score equals the penalty.
    residual, standard = y - pruner.predict_proba(Z)[:, 1], (x - x.mean(0)) / x.std(0)
    emptying = np.abs(standard.T @ (y - y.mean())).max()
    assert np.abs(standard.T @ residual)[[1, 6]] == pytest.approx(0.1 * emptying, rel=0.05)
