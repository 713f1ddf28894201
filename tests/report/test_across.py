"""What a report says of several sites, against simulated truths."""

import numpy as np
import polars as pl
import pytest
from scipy import stats
from site_samples import simulated_site, true_ratio, validation_of

from secondsite import validate
from secondsite.metrics.tallies import completed, tallies_of
from secondsite.report.across import across_methods, answer, no_answer, outliers

EARLY = {"ends": (0.3, 1.2, 3)}


def table_of(**samples):
    frames = []
    for name, sample in samples.items():
        columns = {"site": name, "label": sample.labels[:, 0], "risk": sample.risks[:, 0]}
        if sample.follow_up is not None:
            columns |= {"label": sample.follow_up[:, 1], "time": sample.follow_up[:, 0]}
        frames.append(pl.DataFrame(columns).with_columns(pl.col("label").cast(int)))
    return pl.concat(frames)


@pytest.mark.parametrize("options", [{}, {"base": 1.5}, {"most_rows": 8}, EARLY])
def test_the_average_of_many_small_sites_is_the_true_one(options):
    rng = np.random.default_rng(0)
    shifts = stats.norm.ppf(np.arange(0.5, 300) / 300, 0, 0.4)
    sizes = np.exp(rng.uniform(np.log(2), np.log(300), 300)).astype(int)
    run = validation_of(
        simulated_site(rng, size, shift, **options)
        for size, shift in zip(sizes, shifts, strict=True)
    )
    truths = [true_ratio(shift, **options) for shift in shifts]
    ratio, intercept = run.across["observed_expected"], run.across["intercept"]
    assert (ratio.value, ratio.sites) == (pytest.approx(stats.gmean(truths), abs=0.03), 300)
    assert ratio.tau == pytest.approx(np.log(truths).std(), rel=0.3)
    assert (intercept.value, intercept.tau) == pytest.approx((0, 0.4), abs=0.1)
    assert f"all 300 sites ({len(run.eligible())} for the AUROC and the slope)" in answer(run)[1]


@pytest.mark.parametrize("options", [{}, {"competing": True}, {"delayed": True}])
def test_a_site_that_ends_early_gets_the_ratio_that_it_would_have_had(options):
    rng = np.random.default_rng(0)
    sites = {
        name: tallies_of(simulated_site(rng, 30_000, shift, ends=(end,), **options))[0]
        for name, (shift, end) in {"long": (0, 3), "right": (0, 0.4), "wrong": (0.7, 0.4)}.items()
    }
    found = completed(sites)
    assert [one.projected for one in found.values()] == [False, True, True]
    wanted = [1, 1, true_ratio(0.7, **EARLY)]
    assert [one.ratio for one in found.values()] == pytest.approx(wanted, rel=0.08)


def test_copies_of_a_patients_row_add_no_certainty():
    sample = simulated_site(np.random.default_rng(0), 500, 0)
    copied = type(sample)(
        sample.outcome, *(a.repeat(5, 0) for a in (sample.labels, sample.risks, sample.patient))
    )
    assert tallies_of(copied)[0].effective == pytest.approx(
        tallies_of(sample)[0].effective, rel=0.01
    )


@pytest.mark.parametrize("options", [{"base": -3}, {"most_rows": 8}, EARLY])
def test_a_calibrated_site_is_seldom_named(options):
    rng = np.random.default_rng(0)
    runs = (
        validation_of(simulated_site(rng, n, 0, **options) for n in (20, 60, 150, 400))
        for _ in range(40)
    )
    assert sum(bool(outliers(run)) for run in runs) <= 4


@pytest.mark.usefixtures("undrawn")
def test_sites_that_end_early_count_and_are_named_for_the_right_reason(tmp_path):
    rng = np.random.default_rng(0)
    sites = {f"c{at}": simulated_site(rng, 300, 0, ends=(3,)) for at in range(4)}
    sites |= {name: simulated_site(rng, 300, 1.4, ends=(0.6,)) for name in ("short", "brief")}
    run = validate(table_of(**sites), tmp_path, follow_up="time", horizon=1, resamples=40)
    assert run.metrics["across_sites"]["observed_expected"]["sites"] == 6
    named = next(text for text in run.summary if "clearly too low at" in text)
    assert [name for name in sites if f"{name} (" in named] == ["short", "brief"]
    page = (tmp_path / "report.html").read_text()
    assert "At brief, short, few patients" in page or "At short, brief, few patients" in page
    assert "expected in the time that it observed" in page
    assert "too few events" not in " ".join(run.summary)


def test_the_reason_for_no_answer_is_the_true_one():
    rng = np.random.default_rng(0)
    short = validation_of(simulated_site(rng, 400, 0, ends=(end,)) for end in (3, 3, 0.5))
    assert "followed enough patients until the horizon" in no_answer(short)[0]
    assert "observed events for each one predicted" in answer(short)[0]
    small = validation_of(simulated_site(rng, 20, 0) for _ in range(12))
    assert (
        "too few sites with enough events to say how well the model will rank"
        in no_answer(small)[0]
    )
    assert "binomial likelihood" in across_methods(small)[0]
    assert "AUROC" not in across_methods(small)[0]
    assert not across_methods(validation_of(simulated_site(rng, 400, 0) for _ in range(2)))


def test_net_benefit_is_not_raised_by_leaving_small_sites_out():
    rng = np.random.default_rng(0)
    rows = table_of(**{f"h{at}": simulated_site(rng, 35, 0) for at in range(80)})
    found = validate(rows, threshold=0.2, resamples=40).metrics
    pooled, together = found["across_sites"]["net_benefit"], found["overall"]["net_benefit"]
    assert (pooled["value"], pooled["sites"]) == (pytest.approx(together["value"], abs=1e-4), 80)


def test_a_forest_plot_gives_each_sites_counts_and_estimates(tmp_path):
    rng = np.random.default_rng(0)
    rows = table_of(**{name: simulated_site(rng, 200, 0) for name in "abc"})
    found = validate(rows, tmp_path, resamples=40).metrics
    drawn = (tmp_path / "figures" / "forest.svg").read_text()
    for name in "abc":
        assert f">{rows.filter(site=name)['label'].sum()} / 200<" in drawn
        assert (
            ">{value:.2f} [{lower:.2f}, {upper:.2f}]<".format(**found["sites"][name]["slope"])
            in drawn
        )
