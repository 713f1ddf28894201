"""Try to read small counts back from the meta-analysis, and from what a hospital sends for it."""

import numpy as np
import polars as pl
import pytest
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


def test_two_small_counts_stay_out_and_the_report_says_so():
    runs = [validated(site("a", 90, n), site("b", 91, 13 - n)) for n in (4, 9)]
    assert runs[0].metrics["across_sites"] == runs[1].metrics["across_sites"]
    text = " ".join(runs[0].summary)
    assert "leaves out a, b, where the events are hidden" in text
    assert "clearly too high at a, b." in text  # with no value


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
