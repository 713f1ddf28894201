import numpy as np
import pytest
from scipy.special import expit, softmax

from secondsite.calibration.calibrator import refit, refit_after_pruning
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.estimate import Undefined

rng = np.random.default_rng(0)
LOGITS = 2 * rng.normal(size=(30_000, 3))


def test_classes_recover_a_known_temperature_and_priors():
    truth = softmax(0.5 * LOGITS + [1, 0, -1], axis=1)
    labels = np.eye(3)[(rng.random((len(truth), 1)) > truth.cumsum(1)).sum(1)]
    fitted = refit("classes", labels, LOGITS)
    assert [c.slope for c in fitted] == pytest.approx([0.5] * 3, abs=0.02)
    assert [c.intercept for c in fitted] == pytest.approx([1, 0, -1], abs=0.04)
    assert {c.slope for c in refit("classes", labels, LOGITS, slope=False)} == {1}


def test_each_label_is_fitted_alone_and_one_without_events_is_left():
    labels = 1.0 * (rng.random(LOGITS.shape) < expit([0.5, 2, 0] * LOGITS + [1, -1, -99]))
    first, second, third = refit("labels", labels, LOGITS)
    found = [first.intercept, first.slope, second.intercept, second.slope]
    assert found == pytest.approx([1, 0.5, -1, 2], abs=0.06)
    assert third == Calibration(0, 1)


def test_a_refit_never_reverses_the_order_of_the_risks():
    labels = 1.0 * (rng.random(LOGITS.shape) < expit(-LOGITS))
    with pytest.raises(Undefined, match="reverse their order"):
        refit("binary", labels[:, :1], LOGITS[:, :1])


def test_separable_rows_still_give_an_intercept_after_pruning(caplog):
    labels, logits = np.array([[0.0], [1]]), np.array([[4.0], [6]])
    (fitted,) = refit_after_pruning("binary", labels, logits)
    assert (fitted.intercept, fitted.slope) == pytest.approx((-5, 1))
    assert "slope was not refitted" in caplog.text
