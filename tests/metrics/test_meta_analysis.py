import numpy as np
import pytest
from pymare import Dataset
from pymare.estimators import VarianceBasedLikelihoodEstimator
from scipy import stats

from secondsite.metrics.estimate import Estimate
from secondsite.metrics.meta_analysis import LOG, LOGIT, meta_analysis

Z = stats.norm.ppf(0.975)


def estimates(y, v, back=float):
    return [
        Estimate(*(back(m + s * Z * w**0.5) for s in (0, -1, 1))) for m, w in zip(y, v, strict=True)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_it_agrees_with_pymare_and_the_literal_formulas(seed):
    rng = np.random.default_rng(seed)
    k = int(rng.integers(3, 40))
    v = rng.uniform(0.01, 0.3, k)
    y = rng.normal(0.5, np.sqrt(v + rng.choice([0, 0.2, 1])))
    fit = VarianceBasedLikelihoodEstimator("reml").fit_dataset(Dataset(y, v)).summary()
    found = meta_analysis(estimates(y, v))
    assert found.tau**2 == pytest.approx(fit.tau2.item(), abs=2e-3, rel=2e-3)
    assert found.value == pytest.approx(fit.fe_params.item(), abs=1e-3)
    w = 1 / (v + found.tau**2)
    hartung_knapp = stats.t.ppf(0.975, k - 1) * np.sqrt(
        w @ (y - found.value) ** 2 / (k - 1) / w.sum()
    )
    assert found.upper - found.value == pytest.approx(max(hartung_knapp, Z / w.sum() ** 0.5))
    reach = stats.t.ppf(0.975, k - 2) * np.sqrt(found.tau**2 + 1 / w.sum())
    assert found.value - found.prediction_lower == pytest.approx(reach)
    assert found.sites == k


def test_sites_that_agree_exactly_give_no_interval_of_no_width():
    found = meta_analysis(estimates([1.0] * 4, [0.04] * 4))
    assert (found.tau, found.i2) == (0, 0)
    assert found.upper == pytest.approx(1 + Z * 0.1)


def test_three_wild_sites_stay_in_the_range_of_the_measure():
    auroc = meta_analysis(estimates([-1, 1, 4], [0.1] * 3, lambda x: 1 / (1 + np.exp(-x))), LOGIT)
    ratio = meta_analysis(estimates([-3, 0, 3], [0.1] * 3, np.exp), LOG)
    assert 0 <= auroc.prediction_lower < auroc.lower < auroc.upper < auroc.prediction_upper <= 1
    assert 0 <= ratio.prediction_lower < ratio.value == pytest.approx(1)


def test_a_site_without_an_interval_does_not_count():
    found = meta_analysis([*estimates([0, 1], [0.1, 0.1]), Estimate(0.5), Estimate(None)])
    assert (found.value, found.sites) == (None, 2)
    assert "3 sites" in found.reason
