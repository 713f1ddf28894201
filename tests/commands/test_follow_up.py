"""Learning from patients who are lost to follow-up, on a simulated truth and on real cohorts."""

import json

import lost
import numpy as np
import pandas as pd
import polars as pl
import pytest
import shortcuts
from builders import write
from equation import columns_by_hand, table
from lifelines import CoxPHFitter, KaplanMeierFitter

import secondsite
from secondsite import InputError, describe_site

pytestmark = pytest.mark.usefixtures("undrawn", "rough_fisher", "large_batches", "few_paths")
QUICK = {"resamples": 0}
EXPORT, TRUE_RISK = lost.patients(3000, competing=True)
EVERYONE = EXPORT.select("age", "smoker")


def risks(run, rows=EVERYONE, **options):
    return secondsite.predict(run.model, rows, **options).predictions["risk"].to_numpy()


@pytest.fixture(scope="module")
def run(shared):
    def train(folder):
        east = lost.site(lost.patients(1500, 1, competing=True)[0].drop("site"), name="east")
        options = {"external": east, "by": "smoker", "resamples": 100}
        with shortcuts.undrawn():
            return secondsite.train_regression(lost.site(EXPORT), folder, **options)

    return shared("hazards", train)


@pytest.mark.parametrize("truth", [{}, {"competing": True, "sicker_leave": True}], ids=str)
@pytest.mark.parametrize("learner", ["regression", "trees", "twin"])
def test_every_learner_gives_the_true_mean_risk(learner, truth):
    rows, risk = lost.patients(6000, 2, sites=2, **truth)
    options = QUICK | ({"epochs": 3} if learner == "twin" else {})
    found = risks(
        getattr(secondsite, f"train_{learner}")(lost.site(rows), **options),
        rows.select("age", "smoker"),
    )
    assert 0.9 < risk().mean() / found.mean() < 1.1
    assert np.corrcoef(found, risk())[0, 1] > 0.9


def test_a_twin_gives_the_true_risk_at_each_visit():
    rng, count = np.random.default_rng(0), 3000
    marker = rng.normal(size=count).round(2)
    rate = 0.25 * np.exp(0.7 * marker)
    event, leaves = rng.exponential(1 / rate), rng.exponential(1.6, count)
    rows = pl.DataFrame(
        {
            "id": np.arange(count),
            "marker": marker,
            "truth": -np.expm1(-rate),
            "follow_up": np.minimum(event, leaves),
            "label": (event < leaves).astype(int),
        }
    ).join(pl.DataFrame({"time": [0.0, 0.4, 1.1, 1.5]}), how="cross")
    rows = rows.filter(pl.col("time") < pl.col("follow_up")).sort("id", "time")
    site = describe_site(rows.drop("truth"), step="visit", time_unit="years", horizon=1)
    twin = secondsite.train_twin(site, epochs=3, **QUICK)
    found = secondsite.predict(twin.model, site).predictions
    found = found.with_columns(pl.col("id").cast(int)).sort("id", "time")
    for visit in (rows["time"] == 0, rows["time"] > 0):
        assert 0.9 < rows["truth"].filter(visit).mean() / found["risk"].filter(visit).mean() < 1.1


@pytest.mark.parametrize("sites", [3, 60])
def test_the_relay_equals_the_pooled_fit(sites):
    site = lost.site(lost.patients(600, 3, sites, competing=True)[0])
    relay = secondsite.train_regression(site, **QUICK)
    pooled = secondsite.train_regression(site, pooled=True, **QUICK)
    np.testing.assert_allclose(risks(relay), risks(pooled), atol=1e-7)


def test_the_hazard_ratios_and_their_errors_are_a_cox_models(tmp_path, undrawn):
    run = secondsite.train_regression(lost.site(rows := EXPORT), tmp_path, penalty=0, resamples=0)
    x = columns_by_hand(run.folder, rows)[0][:, 1:]
    terms = [entry["term"] for entry in run.metrics["coefficients"][1:]]
    for cause, found in enumerate(run.metrics["hazards"], 1):
        ends = {"t": rows["follow_up"].to_numpy(), "e": rows["label"].to_numpy() == cause}
        frame = pd.DataFrame(x, columns=terms).assign(**ends)
        cox, at = CoxPHFitter().fit(frame, "t", "e"), terms.index("smoker")
        assert found["coefficients"][at + 1] == pytest.approx(cox.params_["smoker"], abs=0.01)
        assert found["standard_errors"][at + 1] == pytest.approx(
            cox.standard_errors_["smoker"], rel=0.02
        )
        assert np.corrcoef(x @ found["coefficients"][1:], x @ cox.params_)[0, 1] > 0.99


@pytest.mark.parametrize(("horizon", "day"), [(30, 30), ("90d", 90), (None, 365), ("2y", 730.5)])
def test_a_regression_gives_the_risk_by_any_time(run, horizon, day):
    assert risks(run, horizon=horizon).mean() == pytest.approx(TRUE_RISK(day).mean(), rel=0.15)


def test_the_reports_equation_gives_the_risks_by_hand(run):
    x, beta = columns_by_hand(run.folder, EVERYONE[:50])
    other = [float(list(row.values())[1]) for row in table(run.folder, "risk_equation_others")]
    periods = [list(row.values())[1:] for row in table(run.folder, "risk_equation_periods")]
    (starts, event), (_, rival) = np.array(periods, float).reshape(2, -1, 2).transpose(0, 2, 1)
    free, risk = 1, 0
    for start, end, first, second in zip(starts, [*starts[1:], np.inf], event, rival, strict=True):
        if (part := (min(end, 200) - start) / 365) > 0:
            h = np.exp(x @ beta + first) * part
            both = h + np.exp(x @ other + second) * part
            risk, free = risk + free * (1 - np.exp(-both)) * h / both, free * np.exp(-both)
    np.testing.assert_allclose(risks(run, EVERYONE[:50], horizon=200), risk, atol=1e-6)


def test_a_horizon_that_a_model_cannot_give_is_refused(run, trained, hospitals):
    trees = secondsite.train_trees(lost.site(EXPORT[:600]), **QUICK)
    for model, horizon, message in [
        (run, "30y", "past all the follow-up"),
        (run, "6m", "6 minutes or 6 months"),
        (run, -3, "is not a time"),
        (trees, 90, "train it again or train a regression"),
        (trained, 90, "needs a model that has learned from follow_up"),
    ]:
        with pytest.raises(InputError, match=message):
            risks(model, horizon=horizon)


def test_validate_reproduces_a_run_from_its_predictions(run):
    again = secondsite.validate(run.folder / "predictions.csv", by="smoker", resamples=100).metrics
    assert again["horizon"] == run.metrics["horizon"] == 365
    for key in ("auroc", "brier", "observed_expected", "slope", "net_benefit", "uno_c"):
        for name, site in run.metrics["sites"].items():
            assert again["sites"][name][key] == pytest.approx(site[key], abs=1e-6)
    assert again["counts"] == run.metrics["counts"]


def test_table_one_sets_those_who_were_lost_apart(run, tmp_path):
    def lost_in(rows):
        return f"{rows.filter(pl.col('follow_up') < 365, label=0).height:,}"

    east = lost.patients(1500, 1, competing=True)[0]
    first = table(run.folder, "table_1")[0]
    assert first["Censored"] == lost_in(pl.concat([EXPORT, east]))
    secondsite.validate(run.folder / "predictions.csv", out=tmp_path, **QUICK)
    scored = pl.read_csv(run.folder / "predictions.csv")
    assert table(tmp_path, "table_1")[0]["Censored"] == lost_in(scored)


def test_the_command_compares_models_in_subgroups_and_across_sites(cli, tmp_path):
    words = pl.col("label").replace_strict({0: "alive", 1: "died", 2: "transplant"})
    rows = EXPORT.with_columns(label=words, risk=TRUE_RISK()).rename({"follow_up": "time"})
    rows = rows.with_columns(flat=pl.col("smoker") * 0.1 + 0.2)
    file = write(tmp_path / "risks.csv", rows)
    status, out, _ = cli(
        *("validate", file, "--follow-up", "time", "--horizon", 365, "--positive", "died"),
        *("--competing", "transplant", "--against-risk", "flat", "--by", "smoker"),
        *("--threshold", 0.2, "--resamples", 200, "--out", tmp_path / "report"),
    )
    assert (status, "horizon is 365 (in the unit of follow-up)" in " ".join(out.split())) == (
        0,
        True,
    )
    metrics = json.loads((tmp_path / "report" / "metrics.json").read_text())
    across = metrics["across_sites"]
    assert across["observed_expected"]["lower"] < 1 < across["observed_expected"]["upper"]
    assert across["harrell_c"]["value"] > 0.6
    for name in metrics["sites"]:
        assert metrics["comparisons"][name]["difference"]["uno_c"]["lower"] > 0
        for group in metrics["subgroups"][name]["smoker"]:
            assert group["measures"]["observed_expected"]["value"] == pytest.approx(1, abs=0.25)
    first = table(tmp_path / "report", "follow_up")[0]  # all the sites together
    ends = EXPORT.filter(label=0)["follow_up"]
    assert first["Censored before the horizon"] == f"{(ends < 365).sum():,}"
    assert list((tmp_path / "report" / "figures").glob("risk_over_time_*"))


def test_a_site_whose_follow_up_is_too_short_counts_only_in_observed_expected():
    rows = EXPORT.with_columns(risk=TRUE_RISK())
    early = rows.filter(pl.col("follow_up") < 120).with_columns(site=pl.lit("new"))
    options = {"follow_up": "follow_up", "horizon": 365, "competing": 2, "resamples": 50}
    found = secondsite.validate(pl.concat([rows, early]), **options).metrics
    assert found["sites"]["new"]["observed_expected"]["value"] is None
    assert [found["across_sites"][key]["sites"] for key in ("observed_expected", "auroc")] == [4, 3]


def test_crossvalidate_judges_each_site_at_the_horizon():
    found = secondsite.crossvalidate("regression", lost.site(EXPORT), resamples=100, cores=1)
    assert found.metrics["across_sites"]["observed_expected"]["value"] == pytest.approx(1, abs=0.1)
    assert found.predictions["follow_up"].sum() == pytest.approx(EXPORT["follow_up"].sum())


def test_recalibration_is_not_misled_by_those_who_are_lost(run, tmp_path):
    rows, risk = lost.patients(8000, 4)  # with no competing event, the risks are higher
    moved = secondsite.recalibrate(run.model, lost.site(rows.drop("site")), tmp_path, **QUICK)
    assert risks(moved, rows.select("age", "smoker")).mean() == pytest.approx(
        risk().mean(), rel=0.06
    )
    given = secondsite.predict(run.model, lost.site(rows.drop("site")), tmp_path / "own.csv")
    again = secondsite.recalibrate(given.path, out=tmp_path / "table", **QUICK).predictions
    assert again["risk"].mean() == pytest.approx(risk().mean(), rel=0.06)


def test_recalibration_refuses_plain_labels_beside_follow_up(run):
    rows = lost.patients(200, 6)[0].drop("site")
    sites = {"followed": lost.site(rows[:100]), "plain": rows[100:].drop("follow_up")}
    with pytest.raises(InputError, match="have follow-up, but not plain"):
        secondsite.recalibrate(run.model, sites, **QUICK)


def test_it_is_explained_and_exported(run, tmp_path):
    assert secondsite.export(run.model, tmp_path / "model.onnx").largest_gap < 1e-6
    importance = secondsite.explain(run.model, EVERYONE, tmp_path / "why").importance
    assert importance["variable"][0] == "age"


def test_the_stroke_trial_has_kaplan_and_meiers_risk(real_data):
    rows = pl.read_csv(
        real_data / "cohorts" / "ist.csv.gz", encoding="utf8-lossy", infer_schema=False
    )
    rows = rows.select(pl.col("TD", "DIED", "EXPD6").cast(float)).drop_nulls()
    options = {"label": "DIED", "risk": "EXPD6", "follow_up": "TD", "horizon": 180}
    (found,) = secondsite.validate(rows, **options, **QUICK).metrics["sites"].values()
    alive = KaplanMeierFitter().fit(rows["TD"].to_numpy(), rows["DIED"].to_numpy()).predict(180)
    assert found["observed_risk"]["value"] == pytest.approx(1 - alive)
