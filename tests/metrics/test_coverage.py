"""Intervals against a known truth, in seeded simulations whose rows cluster by patient."""

import numpy as np
import pytest
from builders import make_sample
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score
from statsmodels.api import GLM, families

from secondsite.metrics.calibration import smooth_curve
from secondsite.metrics.measures import measure

INTERCEPT, SLOPE = -0.4, 0.8


def cohort(rng, patients):
    """A patient's rows share most of their risk, and the random draw that decides their labels."""
    patient = np.repeat(np.arange(patients), rng.integers(1, 8, patients))
    z = rng.normal(-0.5, 1.2, patients)[patient] + rng.normal(size=len(patient)) / 2
    return 1.0 * (rng.random(patients)[patient] < expit(INTERCEPT + SLOPE * z)), expit(z), patient


@pytest.fixture(scope="module")
def truth():
    y, p, _ = cohort(np.random.default_rng(1), 400_000)
    return {
        "auroc": roc_auc_score(y, p),
        "brier": np.mean((y - p) ** 2),
        "observed_expected": y.sum() / p.sum(),
        "intercept": GLM(y, np.ones(len(y)), families.Binomial(), offset=logit(p)).fit().params[0],
        "slope": SLOPE,
    }


def coverage(truth, runs, by_patient):
    rng, covered = np.random.default_rng(0), []
    for _ in range(runs):
        y, p, patient = cohort(rng, 500)
        draws = measure(make_sample(y, p, patient if by_patient else None), 500)
        covered.append([not draws[key].estimate().excludes(value) for key, value in truth.items()])
    return dict(zip(truth, np.mean(covered, axis=0), strict=True))


@pytest.mark.slow
def test_intervals_cover_the_truth_93_to_97_times_in_100(truth):
    found = coverage(truth, 1000, by_patient=True)
    print(found)
    assert all(0.93 <= share <= 0.97 for share in found.values()), found


def test_resampling_rows_would_not(truth):
    found = coverage(truth, 100, by_patient=False)
    print(found)
    assert max(found.values()) < 0.85


def test_the_calibration_band_covers_the_true_curve():
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        curve = smooth_curve(*cohort(rng, 800))
        true = expit(INTERCEPT + SLOPE * logit(curve.risk))
        covered.append((curve.lower <= true) & (true <= curve.upper))
    assert 0.92 < np.mean(covered) < 0.97


def test_the_calibration_curve_bends():
    rng = np.random.default_rng(0)
    p = rng.uniform(0.02, 0.98, 40_000)
    curve = smooth_curve(1.0 * (rng.random(len(p)) < 0.5 * p**2 + 0.1), p, np.arange(len(p)))
    np.testing.assert_allclose(curve.observed, 0.5 * curve.risk**2 + 0.1, atol=0.03)
