"""With few events, an interval is exact or by score, or there is none."""

import numpy as np
import pytest
from builders import make_sample
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.proportion import proportion_confint

from secondsite.metrics.measures import MEASURES
from secondsite.metrics.sample_size import development_size, validation_size
from secondsite.metrics.site import evaluate_site
from secondsite.metrics.small_samples import newcombe_interval


def test_no_event_where_few_were_expected_says_nothing():
    ratio = evaluate_site(make_sample([0] * 8, [0.0225] * 8), 200).measures["observed_expected"]
    assert (ratio.value, ratio.lower) == (0, 0)
    assert ratio.upper == pytest.approx(stats.chi2.ppf(0.975, 2) / 2 / 0.18)


def test_a_proportion_of_few_has_wilsons_interval():
    sample = make_sample([1] * 3 + [0] * 40, np.linspace(0.9, 0.1, 43), threshold=0.5)
    found = evaluate_site(sample, 200).measures
    ends = found["sensitivity"].lower, found["sensitivity"].upper
    assert ends == pytest.approx(proportion_confint(3, 3, method="wilson"))
    assert found["auroc"].value == 1
    assert found["auroc"].lower < 0.75
    assert found["brier"].lower is None


@pytest.mark.parametrize("events", [1, 3, 8])
def test_the_interval_of_an_auroc_covers_the_truth(events):
    rng, truth = np.random.default_rng(0), stats.norm.cdf(1.2 / 2**0.5)
    pairs = rng.normal(1.2, size=(1000, events, 1)) > rng.normal(size=(1000, 1, 30))
    ends = np.array([newcombe_interval(area, events, 30) for area in pairs.mean((1, 2))])
    assert np.mean((ends[:, 0] <= truth) & (truth <= ends[:, 1])) > 0.92


@given(st.integers(2, 60), st.floats(0, 1), st.floats(0, 5), st.integers(0, 1000))
def test_no_interval_leaves_its_range_or_has_no_width(size, share, signal, seed):
    rng = np.random.default_rng(seed)
    labels = rng.random(size) < share
    risks = 1 / (1 + np.exp(1 - signal * labels - rng.normal(size=size)))
    for key, found in evaluate_site(make_sample(labels, risks, threshold=0.4), 50).measures.items():
        if found.lower is not None:
            low, high = MEASURES[key].range
            assert low <= found.lower < found.upper <= high, key


def test_sample_sizes_agree_with_the_published_examples():
    assert validation_size(0.018, 0.8, {"auroc": 0.1})["auroc"] == pytest.approx(4252, rel=0.002)
    found = validation_size(0.43, 0.77, {"auroc": 0.1, "observed_expected": 0.22})
    assert found == pytest.approx({"auroc": 347, "observed_expected": 423}, abs=1)
    most = 1 - (0.174**0.174 * 0.826**0.826) ** 2
    assert development_size(24, 0.174, 0.288 / most) == pytest.approx(662, abs=1)


def test_the_size_for_a_slope_gives_the_width_wanted():
    rng, gap = np.random.default_rng(0), 2**0.5 * stats.norm.ppf(0.8)
    labels = rng.random(validation_size(0.2, 0.8, {"slope": 0.15})["slope"]) < 0.2
    logits = np.log(0.25) + gap * (rng.normal(gap * labels) - gap / 2)
    slope = evaluate_site(make_sample(labels, 1 / (1 + np.exp(-logits))), 1000).measures["slope"]
    assert slope.upper - slope.lower == pytest.approx(0.15, rel=0.1)
