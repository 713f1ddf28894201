"""A report must not mislead someone who reads each of its sentences, notes and checklist rows."""

import numpy as np
import polars as pl
import pytest
from builders import cohort
from scipy.special import expit

from secondsite import describe_site, train_regression, train_trees, validate
from secondsite.report import writer

pytestmark = pytest.mark.usefixtures("undrawn")


@pytest.fixture
def section(monkeypatch):
    """Gives a section of the latest report by its title."""
    pages, make = [], writer.validation_page
    monkeypatch.setattr(writer, "validation_page", lambda *a: pages.append(make(*a)) or pages[-1])
    return lambda title: pages[-1].titled(title)[0]


def predictions(sites, patients, signal=1.0, shift=0.0):
    rng, rows = np.random.default_rng(0), sites * patients
    z = rng.normal(0, 1, rows)
    return pl.DataFrame(
        {
            "site": np.repeat([f"h{at}" for at in range(sites)], patients),
            "label": rng.random(rows) < expit(signal * z - 1),
            "risk": expit(z - 1 + shift),
            "sex": rng.choice(["f", "m"], rows),
        }
    )


def test_a_useless_model_is_not_said_to_need_millions_of_patients():
    report = validate(predictions(1, 300, signal=0), resamples=100)
    assert report.metrics["sample_size"]["sites"]["h0"]["slope"] > 20_000
    (small,) = (text for text in report.summary if "too small to estimate" in text)
    assert "slope" not in small


def test_the_first_table_has_the_results_of_which_the_summary_speaks():
    report = validate(predictions(4, 20), resamples=50)
    name, _, auroc, *_ = map(str, report.table.rows[-1])
    assert name == "All sites together"
    assert f"together, the AUROC is {auroc}" in " ".join(report.summary)


def test_rows_that_are_counted_as_patients_do_not_look_lost(section):
    rows = cohort(600, 1).with_columns(patient=pl.int_range(600) // 2)
    run = train_regression(rows, resamples=0)
    assert "one may have several rows" in section("Cohort").tables[0].note
    assert "The counts are of patients" in run.table.note
    run = train_regression(cohort(600, 1), resamples=0)
    assert "patients" not in section("Cohort").tables[0].note + run.table.note


def test_subgroups_count_only_the_sites_that_were_scored(section):
    rows = predictions(4, 200).with_columns(label=pl.when(pl.col("site") != "h3").then("label"))
    validate(rows, by="sex", resamples=0)
    assert section("Subgroups").tables[0].rows[0][0] == "3 sites together"


def test_the_checklist_points_only_at_what_the_report_has(section):
    def covered(title):
        return {row[0]: row[2] for row in section(title).tables[0].rows}

    validate(predictions(2, 200), resamples=0)
    assert {covered("TRIPOD+AI")[item] for item in ("6c", "8a", "12c", "12d", "22")} == {"–"}
    assert {covered("TRIPOD-Cluster")[item] for item in ("6a", "8c", "8f")} == {"–"}
    to_add = {row[0]: row[3] for row in section("TRIPOD+AI").tables[0].rows}
    assert to_add["23a"] == "Performance by subgroup"
    validate(predictions(3, 200).with_columns(days=30), follow_up="days", horizon=30, resamples=50)
    assert "Summary" in covered("TRIPOD+AI")["8a"]
    assert "Methods" in covered("TRIPOD-Cluster")["8f"]
    train_regression(cohort(300, 1), resamples=0)
    assert "Methods" in covered("TRIPOD+AI")["12c"]


@pytest.mark.parametrize("sites", [6, 15])
def test_the_first_table_shows_an_external_site_beside_many_internal_tests(sites):
    internal = [f"h{at}" for at in range(1, sites)]
    report = validate(predictions(sites, 100), internal=internal, resamples=0)
    names = [row[0] for row in report.table.rows]
    assert names[-1] == "h0 (external)"
    assert "All sites together" not in names
    assert "too few external sites" in report.summary[0]


@pytest.mark.parametrize(("shift", "words"), [(0.2, "slightly too high"), (1, "too high")])
def test_a_small_miscalibration_is_called_small(shift, words):
    report = validate(predictions(4, 2000, shift=shift), resamples=50)
    assert f"On the whole, the risks are {words}" in " ".join(report.summary)


@pytest.mark.parametrize("pooled", [False, True])
def test_sites_that_grew_no_trees_are_not_passed_off_as_development_data(section, pooled):
    rows = pl.concat([cohort(300, 1), cohort(16, 1, seed=1).with_columns(site=pl.lit("small"))])
    run = train_trees(rows, pooled=pooled, resamples=0)
    assert list(run.metrics["committee"]) == ["all sites pooled" if pooled else "h000"]
    assert ("only 1 of its 2 development sites" in " ".join(run.summary)) != pooled
    assert ("Nothing was fitted at small," in section("Methods").text[0]) != pooled


def test_a_regression_has_one_number_of_coefficients(section):
    count = len(train_regression(cohort(300, 1), resamples=0).metrics["coefficients"]) - 1
    for title in ("Coefficients", "Methods"):
        assert f" {count} coefficients" in section(title).text[0]


def test_models_that_rank_alike_are_told_apart_by_their_calibration():
    rows = predictions(1, 500).with_columns(half=pl.col("risk") / 2)
    text = " ".join(validate(rows, against_risk="half", resamples=50).summary)
    assert "The models risk and half have the same AUROC at h0." in text
    assert (
        f"For half, observed/expected is {rows['label'].sum() / rows['half'].sum():.2f} (" in text
    )


def test_the_summary_names_the_outcome():
    rows = cohort().with_columns(fate=pl.col("label").replace_strict({0: "home", 1: "dead"}))
    site = describe_site(rows.drop("label"), columns={"label": "fate"}, positive="dead")
    summary = train_regression(site, resamples=0).summary
    assert summary[1].startswith("The outcome is in the column fate.")


def with_a_small_site(events):
    """Four sites at which the risks are right, and one where 40 events are expected."""
    small = pl.DataFrame({"site": "small", "label": np.arange(200) < events, "risk": 0.2})
    return pl.concat([predictions(4, 300).drop("sex"), small])


def test_one_hidden_count_enters_the_average_and_leaves_no_trace_in_it():
    few, more = (validate(with_a_small_site(n), resamples=50).metrics for n in (2, 9))
    for key in ("observed_expected", "intercept"):
        assert few["across_sites"][key] == more["across_sites"][key]
    exact = validate(with_a_small_site(9), resamples=50, min_cell_count=1).metrics
    ours, truth = (each["across_sites"]["observed_expected"] for each in (more, exact))
    assert ours["sites"] == 5
    assert ours["value"] == pytest.approx(truth["value"], abs=0.06)


def test_a_site_with_hardly_any_alarms_does_not_set_the_average_net_benefit():
    rows = predictions(4, 400)
    quiet = pl.when(pl.col("site") == "h0").then(pl.col("risk") * 0.4).otherwise("risk")
    metrics = validate(rows.with_columns(risk=quiet), threshold=0.3, resamples=50).metrics
    each = [site["net_benefit"]["value"] for site in metrics["sites"].values()]
    assert metrics["across_sites"]["net_benefit"]["value"] == pytest.approx(np.mean(each))
