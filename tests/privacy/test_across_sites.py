"""Try to read small counts back from the meta-analysis, and from what a hospital sends for it."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logit
from scipy.stats import norm
from site_samples import simulated_site

import secondsite
from secondsite.disclosure import Limits
from secondsite.federation.scoring import _safe_to_send

pytestmark = pytest.mark.usefixtures("undrawn")


def site(name, patients, events):
    label = np.random.default_rng(patients).permutation(patients) < events
    return pl.DataFrame({"site": name, "label": label, "risk": np.linspace(0.1, 0.5, patients)})


def validated(*small):
    large = [site(f"h{n}", 200 + n, 60) for n in range(3)]
    return secondsite.validate(pl.concat([*large, *small]), threshold=0.3, resamples=40)


def test_two_small_counts_enter_only_as_being_small():
    runs = [validated(site("a", 90, n), site("b", 91, 13 - n)) for n in (4, 9)]
    assert runs[0].metrics["across_sites"] == runs[1].metrics["across_sites"]
    text = " ".join(runs[0].summary)
    assert runs[0].metrics["across_sites"]["observed_expected"]["sites"] == 5
    assert "clearly too high at a, b." in text  # with no value


def test_a_site_whose_small_count_may_be_either_stays_out_and_the_report_says_so():
    text = " ".join(validated(site("a", 18, 4)).summary)
    assert "leaves out a, where the events are hidden" in text


def test_three_small_counts_enter_and_the_results_are_rounded():
    run = validated(*(site(name, 90, n) for name, n in zip("abc", (3, 5, 8), strict=True)))
    for key in ("observed_expected", "intercept", "net_benefit"):
        found = run.metrics["across_sites"][key]
        assert found["sites"] == 6
        assert all(value == round(value, 4) for value in found.values())


def test_a_tiny_site_is_not_named_for_what_befell_its_patients():
    tiny = pl.DataFrame({"site": "tiny", "label": [True] * 8, "risk": 0.01})
    assert "too low" not in " ".join(validated(tiny).summary)


def test_a_hospital_sends_no_tally_of_a_small_count_and_no_times_of_events():
    rng = np.random.default_rng(0)
    few, many = (
        _safe_to_send(simulated_site(rng, n, 0, ends=(3,)), 20, Limits()) for n in (25, 900)
    )
    assert few.tallies == [None]
    assert (many.tallies[0].events, many.tallies[0].course) == (
        many.counts.rows_with_event[0],
        None,
    )


def ranked_site(name, patients, events, skill):
    rows = site(name, patients, events)
    noise = np.random.default_rng(events).normal(size=(2, patients))
    risk, other = expit(noise - 1 + skill * rows["label"].to_numpy())
    return rows.with_columns(risk=risk, other=other)


def test_a_withheld_sites_auroc_cannot_be_solved_from_the_pooled_one():
    """An exact AUROC is a multiple of one over the pairs, which tells the site's events. The small
    site's would then follow from the total."""
    sites = ("a", 300, 80, 0.3), ("b", 310, 90, 1), ("c", 320, 70, 2), ("withheld", 150, 29, 1)
    rows = pl.concat([ranked_site(*one) for one in (*sites, ("small", 40, 6, 1))])
    found = secondsite.validate(rows, against_risk="other", threshold=0.3, resamples=40).metrics
    assert found["counts"]["withheld"]["patients_with_event"] == ["withheld"]
    pooled, shown = found["across_sites"]["auroc"], [found["sites"][n]["auroc"] for n in "abc"]
    value, lower, upper = logit([[e[end] for e in shown] for end in ("value", "lower", "upper")])
    known, tau2 = (2 * norm.ppf(0.975) / (upper - lower)) ** 2, pooled["tau"] ** 2
    # I² gives the fourth site's precision, and the mean then gives its value.
    typical, total = tau2 / pooled["i2"] - tau2, known.sum()
    fourth = (3 * total - typical * (total**2 - known @ known)) / (2 * typical * total - 3)
    weights = 1 / (1 / np.r_[known, fourth] + tau2)
    auroc = expit((logit(pooled["value"]) * weights.sum() - weights[:3] @ value) / weights[3])
    wins = auroc * 29 * (150 - 29)
    assert abs(wins - round(wins)) > 1e-6
    for each in (found["across_sites"], found["differences_across_sites"]):
        figures = [n for one in each.values() for n in one.values() if isinstance(n, float)]
        assert figures
        assert all(n == round(n, 4) for n in figures)


def test_pooled_differences_are_rounded_where_a_sites_own_are():
    rows = pl.concat([ranked_site(f"h{n}", 300 + n, 80 + n, n) for n in range(3)])
    rows = rows.with_columns(other=pl.when(pl.int_range(pl.len()) >= 4).then("other"))
    found = secondsite.validate(rows, against_risk="other", resamples=40).metrics
    pooled = found["differences_across_sites"]["auroc"]
    assert pooled["value"] == round(pooled["value"], 3)
