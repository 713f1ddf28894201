"""Rubin's rules, for parameters and for the measures of a validation."""

import numpy as np
import pytest

from secondsite.metrics.rubin import pooled


def test_the_rules_give_what_mice_gives():
    """The figures are those of its `pool.scalar`, with n = 52 and k = 2."""
    estimates = np.array([[1, 1.4, 0.7, 1.2], [0.1] * 4]).T
    covariances = np.array([0.1, 0.12, 0.09, 0.11])[:, None, None] * np.eye(2)
    mean, covariance, degrees, missing = pooled(estimates, covariances, 50)
    assert (mean[0], covariance[0, 0], degrees[0], missing[0]) == pytest.approx(
        (1.075, 0.2164583, 7.620367, 0.6062675)
    )
    large = pooled(estimates, covariances)
    assert large.degrees == pytest.approx(
        [3 * (1 + 0.105 / (covariance[0, 0] - 0.105)) ** 2, np.inf]
    )
    assert large.missing_information[1] == 0
