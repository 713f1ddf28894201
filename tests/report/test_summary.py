"""The opening sentences, on predictions whose faults are known."""

import re

import numpy as np
import polars as pl
import pytest
from scipy.special import expit

from secondsite import validate
from secondsite.report.sample_size import development_sentences

pytestmark = pytest.mark.usefixtures("undrawn")


def site(name, rows=4000, shift=0.0, stretch=1.0, noise=0.0):
    rng = np.random.default_rng(rows)
    z = rng.normal(-1, 1.5, rows)
    risk = expit(shift - 1 + stretch * (z + 1) + noise * rng.normal(size=rows))
    return pl.DataFrame({"site": name, "label": rng.random(rows) < expit(z), "risk": risk})


@pytest.mark.parametrize(
    ("away", "said", "unsaid"),
    [
        (
            {},
            [
                "which may be due to chance",
                "not clearly too high or too low",
                "has a higher net",
            ],
            ["risks are too", "They are too", "is too"],
        ),
        ({"shift": 1}, ["risks are too high at away"], ["are too low"]),
        ({"shift": -1, "stretch": 0.5}, ["risks are too low", "too moderate"], ["are too high"]),
        ({"noise": 3}, ["At away it fell", "too extreme"], ["which may be due to chance"]),
        ({"rows": 150}, ["at away is too small to estimate"], ["need no recalibrating"]),
        ({"rows": 20}, ["fewer than 11 patients with the event"], []),
        ({"stretch": -1}, ["At no threshold", "They are reversed"], []),
    ],
)
def test_the_summary_follows_the_results(away, said, unsaid):
    table = pl.concat([site("home", 5000), site("away", **away)])
    text = " ".join(validate(table, internal="home", resamples=200).summary)
    assert all(words in text for words in said), text
    assert not any(words in text for words in unsaid), text


def test_many_sites_are_summed_up():
    table = pl.concat([site(f"s{n}", 2000 + n, shift=n == 3, noise=3 * (n == 5)) for n in range(6)])
    text = " ".join(validate(table, resamples=200).summary)
    assert "from all 6 sites" in text
    assert re.search(r"clearly too high at s3 \(\S+\), s5 \(\S+\)[.;]", text)
    assert re.search(r"clearly too extreme at s5 \(\S+\)\.", text)


def test_without_intervals_there_is_no_verdict():
    text = " ".join(validate(site("away", shift=-3), resamples=0).summary)
    assert "ratio of observed to expected events" in text
    assert "clearly" not in text


def test_sites_are_resampled_independently():
    twins = pl.concat([site("home"), site("away")])
    text = " ".join(validate(twins, internal="home", resamples=400).summary)
    width = float(re.search(r"a change of 0.000 \(\S+ to (\S+)\)", text)[1])
    assert width == pytest.approx(1.96 * 2**0.5 * 0.0071, rel=0.25)  # Hanley and McNeil's error


def sites(count, rows, shift=0.0, spread=0.0, **faults):
    shifts = shift + spread * np.linspace(-1, 1, count)
    return pl.concat([site(f"s{n}", rows + n, shifts[n], **faults) for n in range(count)])


@pytest.mark.parametrize(
    ("table", "verdict"),
    [
        (sites(1, 6000), "need no recalibrating"),
        (sites(1, 200), "need checking on more patients"),
        (sites(2, 2000, shift=1), "at s0 and at s1, but its risks need recalibrating"),
        (sites(1, 2000, stretch=0.5), "need recalibrating"),
        (sites(1, 2000, stretch=0, noise=1), "Do not use the model"),
        (sites(1, 20), "too few patients with the event"),
        (sites(10, 2000), "a new site's patients better than chance, and its risks need no"),
        (sites(10, 1000, spread=0.8), "need checking there"),
        (sites(10, 1000, shift=-1), "need recalibrating"),
        (sites(4, 1000, stretch=0, noise=1), "Do not use the model"),
    ],
)
def test_the_verdict_follows_the_truth(table, verdict):
    summary = validate(table, resamples=100).summary
    assert verdict in summary[0].partition(". ")[0]
    assert len(" ".join(summary).split()) < 250  # a minute's reading


def test_internal_tests_give_no_verdict():
    summary = validate(site("home"), internal="home", resamples=50).summary
    assert summary[0].startswith("No external site was scored")


def test_the_development_sample_is_held_to_rileys_criteria():
    """With a prevalence of a half, Cox and Snell's R² is at most 0.75."""
    needed = 30 / ((0.9 - 1) * np.log(1 - 0.15 * 0.75 / 0.9))
    for patients in (2000, 2400):
        (text,), small = development_sentences(patients, [patients // 2], 30, 12)
        assert f"ask for {np.ceil(needed):,.0f} patients for its 30 coefficients" in text
        assert bool(small) == (patients < needed)
    assert "very small" in development_sentences(300, ["<11"], 0, 12)[1][0]
    assert development_sentences(300, ["withheld"], 0, 12) == ([], [])
