import numpy as np
import pytest
from pymare import Dataset
from pymare.estimators import VarianceBasedLikelihoodEstimator
from scipy import integrate, stats

from secondsite.metrics.estimate import Estimate
from secondsite.metrics.meta_analysis import (
    AS_IT_IS,
    LOG,
    LOGIT,
    SCALES,
    Binomials,
    binomial_meta_analysis,
    meta_analysis,
)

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
    assert found.sites == k


def test_sites_that_agree_exactly_give_no_interval_of_no_width():
    found = meta_analysis(estimates([1.0] * 4, [0.04] * 4))
    assert (found.tau, found.i2) == (0, 0)
    assert found.upper == pytest.approx(1 + Z * 0.1)


def test_three_wild_sites_stay_in_the_range_of_the_measure():
    auroc = meta_analysis(estimates([-1, 1, 4], [0.1] * 3, lambda x: 1 / (1 + np.exp(-x))), LOGIT)
    ratio = meta_analysis(estimates([-3, 0, 3], [0.1] * 3, np.exp), LOG)
    assert 0 <= auroc.prediction_lower <= auroc.lower < auroc.upper <= auroc.prediction_upper <= 1
    assert 0 <= ratio.prediction_lower < ratio.value == pytest.approx(1)


def test_a_site_without_an_interval_does_not_count():
    found = meta_analysis([*estimates([0, 1], [0.1, 0.1]), Estimate(0.5), Estimate(None)])
    assert (found.value, found.sites) == (None, 2)
    assert "3 sites" in found.reason


@pytest.mark.parametrize(("sites", "tau"), [(3, 0.0), (4, 0.1), (12, 0.05), (400, 0.3)])
def test_the_prediction_interval_is_the_integral_over_tau(sites, tau):
    rng = np.random.default_rng(sites)
    v = rng.uniform(0.06, 0.25, sites) ** 2
    y = rng.normal(0, np.sqrt(v + tau**2))
    found, taus = meta_analysis(estimates(y, v)), np.linspace(0, 12, 6001)
    w = 1 / (v + taus[:, None] ** 2)
    mean = w @ y / w.sum(1)
    logs = stats.norm.logpdf(y, mean[:, None], w**-0.5).sum(1) - np.log(w.sum(1)) / 2
    density = np.exp(logs - logs.max()) * stats.t.pdf(taus, 3, scale=0.5)
    for end, share in ((found.prediction_lower, 0.025), (found.prediction_upper, 0.975)):
        below = stats.t.cdf(end, 30, mean, np.sqrt(taus**2 + 1 / w.sum(1)))
        both = integrate.trapezoid([below * density, density])
        assert both[0] / both[1] == pytest.approx(share, abs=5e-4)


@pytest.mark.parametrize(("sites", "tau"), [(30, 0.05), (10, 0.1), (3, 0.3)])
def test_it_covers_where_sites_differ_little_or_are_few(sites, tau):
    rng, covered = np.random.default_rng(0), []
    for _ in range(150):
        v = rng.uniform(0.06, 0.25, sites) ** 2
        found = meta_analysis(estimates(rng.normal(0, np.sqrt(v + tau**2)), v))
        covered.append(
            np.diff(stats.norm.cdf([found.prediction_lower, found.prediction_upper], 0, tau))
        )
    assert np.mean(covered) > 0.93


def test_three_sites_that_differ_give_a_range_that_can_be_used():
    found = meta_analysis(
        estimates([-0.4, 0, 0.4], [0.005] * 3, np.exp), SCALES["observed_expected"]
    )
    assert 0.2 < found.prediction_lower < 0.5 < 2 < found.prediction_upper < 5


def test_the_binomial_model_is_the_normal_one_where_events_are_many():
    rng = np.random.default_rng(0)
    rows = rng.integers(2000, 9000, 8)
    events = rng.binomial(rows, 0.3 * np.exp(rng.normal(0, 0.1, 8)))
    sites = Binomials(events, rows - events, np.log(np.full(8, 0.3)), np.ones(8), 50)
    usual = estimates(np.log(events / rows / 0.3), 1 / events - 1 / rows, np.exp)
    wanted = meta_analysis(usual, LOG).as_json()
    assert binomial_meta_analysis(sites, LOG).as_json() == pytest.approx(wanted, abs=2e-3)


def test_the_binomial_model_has_the_highest_likelihood_where_events_are_few():
    rng = np.random.default_rng(1)
    rows = rng.integers(1, 30, 60)
    events = rng.binomial(rows, stats.logistic.cdf(rng.normal(-2, 0.8, 60)))
    assert (events == 0).sum() > 10
    sites = Binomials(events, rows - events, np.zeros(60), np.ones(60), 1)
    found = binomial_meta_analysis(sites, AS_IT_IS)
    theta, means, taus = np.linspace(-9, 5, 400), np.arange(-3, -1, 0.01), np.arange(0.3, 1.5, 0.01)
    each = stats.binom.pmf(events, rows, stats.logistic.cdf(theta)[:, None])
    joint = np.array([np.log(stats.norm.pdf(theta, means[:, None], t) @ each).sum(1) for t in taus])
    best = np.exp(joint - joint.max()).sum(1).argmax()
    assert found.tau == pytest.approx(taus[best], abs=0.015)
    assert found.value == pytest.approx(means[joint[best].argmax()], abs=0.015)


def test_sites_with_all_events_or_none_give_no_absurd_average():
    events, others = np.array([[40.0, 0, 0, 40], [0, 40, 40, 0]])
    found = binomial_meta_analysis(Binomials(events, others, np.zeros(4), np.ones(4), 1), AS_IT_IS)
    assert (found.value, found.sites) == (None, 4)
    assert "differ too much" in found.reason


def test_a_hidden_count_has_the_likelihood_of_all_the_counts_that_it_may_be():
    sites = Binomials(np.r_[5.5, 30], np.r_[194.5, 70], np.zeros(2), np.ones(2), 1, np.r_[11, 0])
    theta = np.linspace(-5, -1, 9)[:, None].repeat(2, 1)
    literal = stats.binom.pmf(np.arange(1, 11), 200, 1 / (1 + np.exp(-theta[:, :1]))).sum(1)
    np.testing.assert_allclose(np.exp(sites.log_likelihood(theta)[:, 0]), literal)
