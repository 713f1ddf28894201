"""The calibration curve that is pooled over sites, and the small plot of each site."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit

from secondsite import validate
from secondsite.metrics.counts import counts_of
from secondsite.metrics.pooling import curve_of_samples, with_added
from secondsite.metrics.sample import Outcome, Sample
from secondsite.metrics.site import SiteEvidence, coarse_curves, small_plot
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.report import canvas
from secondsite.report.calibration import _grid

RISKS = np.array([0.1, 0.2, 0.4])
SHIFT, SPREAD = -0.3, 0.5  # the mean and the SD of the sites' true intercepts


def sites(count, size, censored=False):
    rng, found = np.random.default_rng(0), []
    shifts = rng.normal(size=count)
    for shift in SHIFT + SPREAD * (shifts - shifts.mean()) / shifts.std():
        z, chance = rng.normal(-1.3, 1.1, size), rng.random(size)
        event = np.log1p(-chance) / np.log1p(-expit(z + shift))  # in horizons
        end = rng.exponential(rng.uniform(1, 4), size) if censored else np.inf
        label = (event < np.minimum(end, 1))[:, None] * 1.0
        sample = Sample(Outcome(), label, expit(z)[:, None], np.arange(size))
        follow_up = np.c_[np.minimum(event, end), event < end]
        found.append(replace(sample, follow_up=follow_up, horizon=1.0) if censored else sample)
    return found


def assert_true(curve, tolerance):
    """Compare the average site and the ends of the band for a new one with the truth, in logits."""
    lines = {0: curve.observed, -1.96: curve.prediction_lower, 1.96: curve.prediction_upper}
    for z, line in lines.items():
        error = logit(np.interp(RISKS, curve.risk, line)) - logit(RISKS) - SHIFT - z * SPREAD
        assert np.abs(error).max() < tolerance * (2.5 if z else 1)


@pytest.mark.parametrize(
    ("count", "size", "censored"), [(1000, 15, False), (40, 800, False), (40, 800, True)]
)
def test_the_curve_and_its_band_find_the_truth_however_small_the_sites(count, size, censored):
    curve = curve_of_samples(sites(count, size, censored), 0, 11)
    assert curve.sites == count
    assert_true(curve, 0.08)


def test_a_consortium_gets_the_curve_from_the_bands_that_it_is_sent():
    sent = (
        SiteEvidence(counts_of(s, s), {}, {}, coarse_curves(s, 0, 11), {}) for s in sites(40, 800)
    )
    each = [EvaluatedSite(str(at), "external", True, one) for at, one in enumerate(sent)]
    assert_true(with_added(Validation(Outcome(), each, None, 0)).pooled_curves["event"], 0.08)


def test_repeating_each_patients_row_does_not_narrow_the_bands():
    once = sites(4, 300)
    arrays = ("labels", "risks", "patient")
    often = [replace(s, **{name: vars(s)[name].repeat(6, 0) for name in arrays}) for s in once]
    first, second = (curve_of_samples(each, 0, 11) for each in (once, often))
    for name in ("lower", "prediction_upper"):
        ends = (np.interp(RISKS, curve.risk, getattr(curve, name)) for curve in (first, second))
        assert next(ends) == pytest.approx(next(ends), abs=0.005)


def test_there_is_no_curve_of_equal_risks_or_of_a_small_count():
    each = sites(3, 100)
    assert curve_of_samples([replace(s, risks=s.risks * 0 + 0.2) for s in each], 0, 11) is None
    events = int(sum(s.labels.sum() for s in each))
    assert curve_of_samples(each, 0, events) is not None
    assert curve_of_samples(each, 0, events + 1) is None


def test_each_point_of_a_small_plot_has_enough_patients_of_both_kinds():
    risks = np.arange(1, 201)[:, None] / 201
    labels = (np.arange(200) % 4 == 0)[:, None] * 1.0  # five events in each tenth
    plot = small_plot(Sample(Outcome(), labels, risks, np.arange(200)), 0, 11)
    assert plot.groups[0] * 201 == pytest.approx([30.5, 90.5, 160.5])
    assert plot.groups[1] == pytest.approx(0.25)


def test_the_report_plots_the_largest_sites_and_pools_no_internal_test(tmp_path, monkeypatch):
    drawn = canvas._svg  # only the small plots are looked at
    monkeypatch.setattr(
        canvas,
        "_svg",
        lambda p, *more: drawn(p, *more) if getattr(p, "func", None) is _grid else b"",
    )
    rows = pl.concat(
        pl.DataFrame({"site": f"h{at}", "label": s.labels[:, 0], "risk": s.risks[:, 0]})[: 300 + at]
        for at, s in enumerate(sites(40, 340))
    )
    run = validate(rows, tmp_path, internal="h39", resamples=0)
    assert run.metrics["pooled_calibration"]["event"]["sites"] == 39
    page = (tmp_path / "report.html").read_text()
    assert "pooled over 39 sites that are not internal tests" in page
    assert "at 36 of the 40 sites, from the largest down" in page
    figure = (tmp_path / "figures" / "site_calibration_1.svg").read_text()
    assert [at for at in range(40) if f">h{at}<" not in figure] == [0, 1, 2, 39]
