"""Rubin's rules, for parameters and for the measures of a validation."""

from dataclasses import replace

import numpy as np
import pytest
from builders import make_sample
from scipy import stats
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from secondsite.metrics.comparison import compare
from secondsite.metrics.measures import measure
from secondsite.metrics.rubin import pooled
from secondsite.metrics.site import evaluate_site
from secondsite.metrics.tallies import tallies_of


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


def imputed_sample(size=400, count=10, **more):
    """The imputations differ in how well they discriminate and in their mean risk."""
    rng = np.random.default_rng(0)
    logits = rng.normal(-1, 1.5, size)
    labels = rng.random(size) < expit(logits)
    noise = rng.normal(size=(size, count)) * np.linspace(0, 1.5, count) + rng.normal(0, 0.3, count)
    imputed = expit(logits[:, None] + noise)[:, :, None]
    return make_sample(labels, expit(logits / 2), threshold=0.3, imputed=imputed, **more)


@pytest.mark.parametrize("followed", [False, True])
def test_a_measure_has_the_mean_and_the_interval_of_rubins_rules(followed):
    sample = imputed_sample()
    if followed:
        times = np.random.default_rng(1).uniform(0, [2, 1], (400, 2))
        labels = sample.labels[:, 0]
        follow_up = np.column_stack([np.where(labels, times[:, 1], times[:, 0]), labels])
        sample = replace(sample, follow_up=follow_up, horizon=1.0)
    found = measure(sample, 4000)
    each = [
        measure(replace(sample, risks=risks, alarms=risks >= 0.3, imputed=None), 400)
        for risks in sample.imputed.swapaxes(0, 1)
    ]
    scales = {"auroc": logit, "observed_expected": np.log, "slope": np.array, "ppv": np.array}
    for key, scale in scales.items():
        values = scale([draws[key].values for draws in each])
        within = values[:, 1:].var(1)
        mean, total, degrees, _ = pooled(values[:, :1], within[:, None, None])
        width = 2 * stats.t.ppf(0.975, degrees[0]) * np.sqrt(total[0, 0])
        estimate = found[key].estimate()
        assert total[0, 0] > 1.5 * within.mean()
        assert scale(estimate.value) == pytest.approx(mean[0])
        assert scale(estimate.upper) - scale(estimate.lower) == pytest.approx(width, rel=0.1)


def test_the_imputations_take_the_same_resamples_as_one_set_of_risks():
    sample = imputed_sample(count=7)
    nearly = replace(sample, imputed=sample.risks[:, None] + 1e-9 * sample.imputed)
    once = measure(replace(sample, imputed=None), 100)["brier"].values
    assert measure(nearly, 100)["brier"].values == pytest.approx(once, abs=1e-7)


@pytest.mark.parametrize("resamples", [0, 5, 30])
def test_a_small_site_has_wider_score_intervals_than_in_its_imputations(resamples):
    sample = imputed_sample(size=24)
    found = evaluate_site(sample, resamples).measures["auroc"]
    areas = [roc_auc_score(sample.labels, risks) for risks in sample.imputed[:, :, 0].T]
    assert found.value == pytest.approx(np.mean(areas))
    assert (found.lower is None) == (resamples < 20)
    if found.lower is not None:
        each = [measure(copy, resamples)["auroc"].estimate() for copy in sample.copies()]
        within = np.mean([(one.value - one.lower) ** 2 for one in each])
        between = stats.t.ppf(0.975, 9) ** 2 * 1.1 * np.var(areas, ddof=1)
        assert found.value - found.lower == pytest.approx(np.sqrt(within + between))


def test_the_meta_analysis_gets_the_pooled_ratio_with_its_variance():
    sample = imputed_sample()
    (tally,), ratio = tallies_of(sample), measure(sample, 4000)["observed_expected"]
    assert tally.ratio == pytest.approx(ratio.values[0])
    events, others = tally.effective
    variance = 1 / events - 1 / (events + others)
    assert variance == pytest.approx(np.log(ratio.resampled).var(), rel=0.25)


def test_a_model_is_compared_without_the_imputations_that_the_other_lacks():
    sample = imputed_sample()
    found = compare(sample, replace(sample, imputed=None), 50, measure(sample, 50))
    assert found.difference["brier"].as_json() == {"value": 0, "lower": 0, "upper": 0}
