"""Where a decision curve is said to beat both default strategies."""

import numpy as np
import polars as pl
import pytest
from builders import make_sample
from scipy.special import expit

from secondsite import validate
from secondsite.metrics.decisions import THRESHOLDS
from secondsite.metrics.site import evaluate_site


def curve(labels, risks, resamples=100):
    (found,) = evaluate_site(make_sample(labels, risks), resamples).curves.values()
    return found.decision


@pytest.mark.parametrize("censored", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_there_is_no_gain_where_everyone_has_an_alarm(seed, censored, undrawn):
    rng = np.random.default_rng(seed)
    risk = rng.uniform(0.2, 0.9, 900)
    time = np.ceil(rng.exponential(12 / -np.log1p(-risk)))
    end = rng.integers(1, 40, 900) if censored else 40
    rows = pl.DataFrame({"label": time <= end, "risk": risk, "follow_up": np.minimum(time, end)})
    summary = " ".join(validate(rows, follow_up="follow_up", horizon=12, resamples=50).summary)
    start = summary.partition("at thresholds from ")[2].partition("%")[0]
    assert 20 < float(start) < 45


def test_the_range_is_that_of_the_literal_formula():
    rng = np.random.default_rng(0)
    risks = expit(rng.normal(-1, 1, 3000)).clip(0.05)
    labels = rng.random(3000) < risks
    low, high = curve(labels, risks).useful

    def lead(t):
        worth = np.where(labels, 1, -t / (1 - t))
        return worth[risks >= t].sum() - max(worth.sum(), 0)

    inside = np.flatnonzero((low <= THRESHOLDS) & (high >= THRESHOLDS))
    assert all(lead(t) > 0 for t in THRESHOLDS[inside])
    assert max(lead(THRESHOLDS[inside[0] - 1]), lead(THRESHOLDS[inside[-1] + 1])) < 1e-9


def test_risks_that_are_noise_are_seldom_clearly_useful():
    """A few low risks without an event would convince every resample."""
    rng = np.random.default_rng(0)
    each = [curve(rng.random(300) < 0.2, expit(rng.normal(-1.4, 1, 300))) for _ in range(40)]
    assert sum(found.clearly_useful is not None for found in each) <= 2
