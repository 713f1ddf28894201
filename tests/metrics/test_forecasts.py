import numpy as np
import pytest

from secondsite.metrics.forecasts import (
    NO_PAIR,
    Forecasts,
    accuracy,
    over_variables,
    paired,
    risk_measures,
)
from secondsite.metrics.publishing import HIDDEN

NAN = np.nan
# The truth, the carried value, the mean and the bounds. The last row looks further ahead.
HR = [
    [10, 20, NAN, 30, 50, 7],
    [12, 16, 0, 28, NAN, 9],
    [11, 18, 0, 31, 0, 7],
    [9, 15, 0, 30, 0, 0],
    [13, 19, 0, 32, 0, 50],
]
FORECASTS = Forecasts(
    ["HR", "unmeasured"],
    np.array([4, 7, 8, 7, 9, 4]),
    np.array([1, 1, 1, 1, 1, 3]),
    *np.stack([HR, np.full((5, 6), NAN)], axis=-1),
)
NEAR = FORECASTS.errors(FORECASTS.ahead == 1)


def test_accuracy_by_hand():
    found = accuracy(NEAR, 1)
    assert list(found) == ["HR"]
    assert vars(found["HR"]) == pytest.approx(
        {"values": 3, "rmse": 2**0.5, "carried_rmse": 8**0.5, "coverage": 2 / 3, "width": 10 / 3}
    )
    assert over_variables(found) == pytest.approx((0.25, 2 / 3))
    assert over_variables(accuracy(FORECASTS.errors(FORECASTS.ahead == 3), 1)) == (0, 1)
    assert over_variables({}) == (None, None)


def test_paired_errors_by_hand():
    found = paired(NEAR, 1, 0, root=True)
    values = [estimate.value for estimate in vars(found["HR"]).values()]
    assert values == pytest.approx([2**0.5, 8**0.5, 2**0.5 - 8**0.5, 2 / 3])
    assert found["unmeasured"].twin.reason == NO_PAIR
    assert paired(NEAR.together("all"), 1, 0, root=False)["all"].difference.value == -6


def test_three_values_of_two_patients_are_withheld_under_a_limit_of_three():
    assert (list(accuracy(NEAR, 2)), accuracy(NEAR, 3), accuracy(NEAR, 2, 4)) == (["HR"], {}, {})
    assert paired(NEAR, 2, 0, root=True)["HR"].twin.value
    assert set(vars(paired(NEAR, 3, 0, root=True)["HR"]).values()) == {HIDDEN}


def test_the_interval_resamples_patients_and_not_forecasts():
    errors = np.random.default_rng(0).normal(size=400)
    patient, mean = np.arange(400).repeat(9), errors.repeat(9)[:, None]
    forecasts = Forecasts(["HR"], patient, patient * 0, 0 * mean, 0 * mean, mean, mean, mean)
    mse = paired(forecasts.errors(), 1, 1000, root=False)["HR"].twin
    assert mse.upper - mse.lower == pytest.approx(2 * 1.96 * np.std(errors**2) / 20, rel=0.1)


def test_a_forecast_risk_with_no_label_is_not_scored():
    labels, risks = np.array([0, 1, 0, NAN]), np.array([0.1, 0.2, 0.2, 0.9])
    found = risk_measures(labels, risks, np.arange(4), 1, 0)
    assert found["observed_expected"].value == pytest.approx(2)
