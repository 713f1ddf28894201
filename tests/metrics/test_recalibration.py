import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, stats
from scipy.special import expit, softmax

from secondsite.calibration.calibrator import Spread, refit, refit_after_pruning
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.estimate import Undefined
from secondsite.metrics.newton import newton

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


@pytest.mark.parametrize("shift", [0, 40, -800])
@pytest.mark.parametrize("scale", [1, 30])
def test_a_fit_equals_statsmodels_however_far_off_the_logits_are(shift, scale):
    z = LOGITS[:500, :1]
    y = 1.0 * (np.random.default_rng(1).random(z.shape) < expit(z / 2 - 1))
    intercept, slope = sm.Logit(y, sm.add_constant(z)).fit(disp=0).params
    z = scale * z + shift
    for found in (*refit("binary", y, z), Calibration.fit(y[:, 0], z[:, 0])):
        assert found.slope * scale == pytest.approx(slope)
        assert found.intercept + found.slope * shift == pytest.approx(intercept)
    for found in (*refit("binary", y, z, slope=False), Calibration.fit_intercept(y[:, 0], z[:, 0])):
        assert found(z).sum() == pytest.approx(y.sum())


@pytest.mark.parametrize(("rows", "shift"), [(20, 0), (200, 1), (2000, -6)])
def test_a_shrunk_fit_is_the_mode_of_the_documented_posterior(rows, shift):
    z = LOGITS[:rows, :1] + shift
    y = 1.0 * (np.random.default_rng(2).random(z.shape) < expit((z - shift) / 2 - 1))
    centre = np.average(z, weights=expit(z) * expit(-z))

    def updated(theta):
        return expit(centre + theta[0] + np.exp(theta[1]) * (z - centre))

    def loss(theta):
        prior = stats.t.logpdf(theta, 4, scale=np.array([0.4, 0.15]) / np.sqrt(2))
        return -stats.bernoulli.logpmf(y, updated(theta)).sum() - prior.sum()

    (found,) = refit("binary", y, z, spreads=[Spread()])
    np.testing.assert_allclose(found(z), updated(optimize.minimize(loss, [0, 0]).x), atol=1e-5)


def test_of_two_modes_a_shrunk_fit_takes_the_higher():
    y, z = 1.0 * (np.arange(12) < 4)[:, None], np.full((12, 1), -13.0)
    shifts = np.linspace(-1, 15, 16_001)
    posterior = stats.bernoulli.logpmf(y, expit(z + shifts)).sum(0)
    posterior += stats.t.logpdf(shifts, 4, scale=0.4 / np.sqrt(2))
    (found,) = refit("binary", y, z, spreads=[Spread()], slope=False)
    assert found.intercept == pytest.approx(shifts[posterior.argmax()], abs=0.001)


def test_newton_halves_a_step_that_overshoots_or_overflows():
    def derivatives(x):  # of the root of 1 + x², from which whole steps run away
        if abs(x[0]) > 100:
            raise OverflowError
        return np.sqrt(1 + x @ x), -x * (1 + x @ x)

    point, converged = newton(derivatives, np.array([9.0]))
    assert converged
    assert abs(point[0]) < 1e-6
    with pytest.raises(OverflowError):
        newton(derivatives, np.array([101.0]))


@pytest.mark.parametrize(("loss", "step"), [(np.nan, 0.0), (1.0, np.nan), (1.0, 1.0)])
def test_newton_admits_that_it_has_not_converged(loss, step):
    assert not newton(lambda _: (loss, np.array([step])), np.zeros(1))[1]
