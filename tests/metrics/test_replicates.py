import numpy as np
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression

from secondsite.calibration.calibrator import temperature
from secondsite.experiments.findings import compare_over_seeds, over_seeds
from secondsite.metrics.bootstrap import Draws, patient_counts


def test_with_no_variance_between_resamples_it_is_student_s_interval():
    values = [0.78, 0.80, 0.79, 0.83]
    found = over_seeds([Draws(np.full(50, value)) for value in values])
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert (found.value, found.lower, found.upper) == pytest.approx((0.8, *expected))


@pytest.mark.parametrize("seed_sd", [0.0, 0.1, 1.0])
def test_the_interval_covers_the_truth_whether_seeds_or_patients_vary_more(seed_sd):
    rng, counts, covered = np.random.default_rng(0), patient_counts(100, 0, 201, 0), []
    for _ in range(600):
        scores = rng.normal(size=100) + seed_sd * rng.normal(size=(5, 1))
        covered.append(not over_seeds([Draws(s @ counts / 100) for s in scores]).excludes(0))
    assert np.mean(covered) == pytest.approx(0.95, abs=0.025)


def test_pairing_removes_what_two_variants_share():
    rng = np.random.default_rng(0)
    reference = [Draws(np.exp(rng.normal(size=50))) for _ in range(3)]
    nearly = [Draws(d.values * rng.normal(0.9, 1e-5, 50)) for d in reference]
    value, _, change = compare_over_seeds(nearly, reference, relative=True)
    assert value.upper - value.lower > 1
    assert (change.value, change.lower, change.upper) == pytest.approx((-0.1,) * 3, abs=1e-4)
    undefined = over_seeds([*reference, Draws(np.full(50, np.nan), "no event")])
    assert (undefined.value, undefined.reason) == (None, "no event")


def test_an_interval_over_seeds_stays_in_the_measures_range():
    rng = np.random.default_rng(0)
    seeds = [Draws(rng.uniform(low, low + 0.1, 50)) for low in (0.9, 0.6)]
    assert over_seeds(seeds).upper > 1 == over_seeds(seeds, (0, 1)).upper


def test_a_temperature_is_a_logistic_fit_through_zero():
    rng = np.random.default_rng(0)
    logits = 3 * rng.normal(size=(500, 1))
    labels = (logits / 2 - 1 + rng.logistic(size=(500, 1)) > 0) * 1.0
    slope = LogisticRegression(C=np.inf, fit_intercept=False).fit(logits, labels[:, 0]).coef_[0, 0]
    both = np.hstack([1 - labels, labels]), np.hstack([0 * logits, logits])
    for fitted in (temperature("binary", labels, logits), temperature("classes", *both)):
        assert (fitted.intercept, fitted.slope) == pytest.approx((0, slope), abs=1e-3)
