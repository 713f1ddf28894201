import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit
from sklearn.metrics import brier_score_loss

from secondsite.evidence import calibration as cal
from secondsite.evidence.estimate import Undefined


def test_the_last_bin_of_ece_is_closed():
    assert cal.ece(np.array([1, 0]), np.array([0.95, 1.0]), bins=10) == pytest.approx(0.475)


@pytest.mark.parametrize("risks", [[0.1, 0.8], [[0.1], [0.8]], [[0.9, 0.1], [0.2, 0.8]]])
def test_ece_in_any_shape(risks):
    assert cal.ece(np.array([0, 1]), np.array(risks), bins=2) == pytest.approx(0.15)


def test_two_groups_worked_by_hand():
    risks = np.repeat([0.2, 0.6], 10)
    labels = np.array([1] * 2 + [0] * 8 + [1] * 4 + [0] * 6)
    logits = cal.logits_of(risks)
    assert cal.calibration_intercept(labels, logits) == pytest.approx(-0.5222, abs=1e-4)
    assert cal.Calibration.fit(labels, logits).slope == pytest.approx(0.5474, abs=1e-4)
    assert cal.observed_expected(labels, risks) == pytest.approx(0.75)


@pytest.mark.parametrize(("shift", "stretch"), [(0, 1), (-3, 0.2), (4, 6), (0, -1)])
def test_equals_the_reference_libraries(shift, stretch):
    rng = np.random.default_rng(0)
    truth = rng.normal(-2, 1.5, 2000)
    labels, logits = (rng.random(2000) < expit(truth)) * 1.0, shift + stretch * truth
    both = sm.Logit(labels, sm.add_constant(logits)).fit(disp=0).params
    fitted = cal.Calibration.fit(labels, logits)
    assert [fitted.intercept, fitted.slope] == pytest.approx(both, abs=1e-6)
    alone = sm.GLM(labels, np.ones(2000), sm.families.Binomial(), offset=logits).fit(tol=1e-12)
    assert cal.calibration_intercept(labels, logits) == pytest.approx(alone.params[0], abs=1e-6)
    assert cal.brier(labels, expit(logits)) == pytest.approx(
        brier_score_loss(labels, expit(logits))
    )


@pytest.mark.parametrize(
    ("logits", "reason"),
    [([-2, -1, 1, 2], "separate"), ([-2, 0, 0, 2], "separate"), ([1, 1, 1, 1], "equal")],
)
def test_a_slope_that_does_not_exist_is_undefined(logits, reason):
    with pytest.raises(Undefined, match=reason):
        cal.Calibration.fit(np.array([0, 0, 1, 1]), np.array(logits, float))
