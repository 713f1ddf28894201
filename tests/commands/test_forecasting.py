from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
import truth
from builders import first_stays, read_site, records, write
from polars.testing import assert_frame_equal
from scipy.special import expit

import secondsite
from secondsite import InputError
from secondsite.estimators import Twin, load
from secondsite.forecasting.forecast import forecast_frame, single_paths
from secondsite.learners.twin.intervals import calibrate_measuring

NOISE, COHORT = truth.cohort(truth.NORTH, 400, 1)
SITE, ROWS = truth.site(COHORT), COHORT.records("north")
FEW = first_stays(ROWS, 12)
AT, STEPS = 8, 6
VITAL_NAMES = ["HR", "MAP", "Resp", "Temp"]
VITALS = pl.col("variable").is_in(VITAL_NAMES)
COLUMNS = ["id", "time", "step", "variable", "mean", "lower", "upper"]


def forecast(model, site=FEW, **options):
    return secondsite.forecast(model, site, **{"steps": STEPS, "at": AT} | options).forecast


def rmse(rows):
    return rows.select(((pl.col("mean") - pl.col("truth")) ** 2).mean().sqrt()).item()


def test_the_file_has_every_variable_and_the_risk_from_each_last_step(skilled, cli, tmp_path):
    site, out = write(tmp_path / "site.csv", FEW), tmp_path / "forecast.csv"
    assert cli("forecast", skilled, site, "--steps", 3, "--out", out)[0] == 0
    found = pl.read_csv(out)
    assert found.columns == COLUMNS
    assert set(found["variable"]) == set(FEW.columns) - {"id", "time", "label"} | {"risk"}
    last = FEW.group_by("id", maintain_order=True).last()
    age = found.filter(variable="Age", step=3).select("id", "time", Age="upper")
    assert_frame_equal(age, last.select("id", "time", "Age"))
    assert len(found) == 12 * 3 * 12
    assert found["mean"].is_between(found["lower"], found["upper"]).all()
    assert found.filter(variable="O2Sat")["upper"].max() <= 100


def test_intervals_cover_and_forecasts_beat_the_last_value(skilled):
    found = truth.beside(forecast(skilled, SITE, at=[4, 10, 20], steps=12, paths=24), COHORT)
    found = found.filter("measured", VITALS)
    covered = pl.col("truth").is_between("lower", "upper").mean()
    for step in (1, 6, 12):
        assert found.filter(step=step).select(covered).item() == pytest.approx(0.9, abs=0.03)
    last = ROWS.select("id", "time", mean=pl.col("HR").forward_fill().over("id"))
    heart = found.filter(variable="HR")
    assert rmse(heart) < 0.92 * rmse(heart.drop("mean").join(last, on=["id", "time"]))


def test_a_forecast_depends_on_no_later_row_other_stay_or_horizon(skilled):
    one = FEW.filter(pl.col("id") == FEW["id"][-1])
    alone = forecast(skilled, one.filter(pl.col("time") <= AT), at=None, steps=2)
    among = forecast(skilled).filter(pl.col("step") <= 2, id=one["id"][0])
    assert_frame_equal(alone, among, abs_tol=2e-3)
    assert not forecast(skilled, seed=1).equals(forecast(skilled))
    assert len(forecast(skilled, one, at="all", steps=1)) == 12 * len(one)


def test_a_what_if_finds_the_effect_that_a_naive_comparison_reverses(skilled):
    treated, none = truth.plan(STEPS, antibiotic=1), truth.plan(STEPS)
    found = forecast(skilled, SITE, plan=treated, against=none, paths=20)
    last = found.filter(step=STEPS, variable="HR")
    assert last["difference"].mean() == pytest.approx(-0.15 * 9 * (1 - 0.92**6) / 0.08, rel=0.2)
    later = ROWS.with_columns(pl.col("HR").shift(-1).over("id"))
    assert later.filter(antibiotic=1)["HR"].mean() > later.filter(antibiotic=0)["HR"].mean()
    assert found.filter(step=STEPS, variable="risk")["difference"].mean() < -0.02

    # Shared draws: the difference is far surer than either forecast, and is that of two runs.
    widths = last["difference_upper"] - last["difference_lower"], last["upper"] - last["lower"]
    assert widths[0].mean() < 0.2 * widths[1].mean()
    other = forecast(skilled, SITE, plan=none, paths=20)["mean"]
    np.testing.assert_allclose(found["difference"], found["mean"] - other, atol=3e-3)


def test_step_one_of_a_plan_acts_on_step_one(skilled):
    once = truth.plan(2).with_columns(fluids=pl.Series([1, 0]))
    found = forecast(skilled, steps=2, plan=once, against=truth.plan(2)).filter(variable="MAP")
    effects = [found.filter(step=step)["difference"].mean() for step in (1, 2)]
    assert effects == pytest.approx([4.48, 0.44], abs=0.9)


def test_usual_care_treats_the_sick_more(skilled):
    found = forecast(skilled, SITE, steps=2).filter(variable="antibiotic")
    stay = truth.stay_numbers(found.filter(step=1)["id"])
    first, second = (found.filter(step=step)["mean"].to_numpy() for step in (1, 2))
    np.testing.assert_array_equal(first, COHORT.treatments[stay, AT - 1, 0])
    assert second.mean() == pytest.approx(COHORT.treatments[:, 4:12, 0].mean(), abs=0.04)
    assert np.corrcoef(second, COHORT.severity[stay, AT - 1])[0, 1] > 0.7


def test_a_counterfactual_is_closer_to_the_truth_than_a_what_if(skilled):
    plan = truth.plan(STEPS, antibiotic=1)
    other = truth.replay(truth.NORTH, NOISE, AT, plan)
    found = [forecast(skilled, SITE, plan=plan, counterfactual=c, paths=20) for c in (True, False)]
    replayed, what_if = (truth.beside(f, other).filter(variable="HR") for f in found)
    assert rmse(replayed) < 0.5 * rmse(what_if)
    # And closer than the record itself, where there is one.
    seen = truth.beside(found[0], COHORT).filter(variable="HR")
    record = replayed.with_columns(mean=seen["truth"])
    assert rmse(replayed.filter(seen["measured"])) < 0.4 * rmse(record.filter(seen["measured"]))


def test_a_counterfactual_that_changes_nothing_is_the_record(skilled):
    found = forecast(skilled, counterfactual=True).with_columns(
        time=pl.col("time") + pl.col("step")
    )
    values = FEW.unpivot(["HR", "Temp", "Lactate"], index=["id", "time"]).drop_nulls()
    risks = secondsite.predict(skilled, FEW).predictions
    risks = risks.select("id", "time", variable=pl.lit("risk"), value="risk")
    both = found.join(pl.concat([values, risks]), on=["id", "time", "variable"])
    assert len(both) > 150
    for column in ("mean", "lower", "upper"):
        np.testing.assert_allclose(both[column], both["value"], atol=2e-3)


@pytest.mark.parametrize("plan", [None, truth.plan(STEPS, antibiotic=1)])
def test_single_paths_are_those_that_the_forecast_summarises(skilled, plan):
    twin, asked = load(skilled).model_, {"steps": STEPS, "at": [4, AT], "plan": plan, "seed": 3}
    summary, paths = forecast_frame(twin, FEW, **asked), single_paths(twin, FEW, **asked)
    assert_frame_equal(summary, forecast(skilled, **asked))
    more = [] if plan is None else ["rare", "assumes"]
    assert paths.columns == ["id", "time", "path", "step", "variable", "value", *more]
    assert paths["path"].unique().to_list() == list(range(1, 101))

    ordered, keys = pl.col("value").sort(), [*COLUMNS[:4], *more]
    found = paths.group_by(keys, maintain_order=True).agg(
        mean=ordered.mean(), lower=ordered.get(5), upper=ordered.get(94), sd=ordered.std()
    )
    assert_frame_equal(found[keys], summary[keys])
    risk, doses = summary["variable"] == "risk", summary["variable"].is_in(["antibiotic", "fluids"])
    for column in ("mean", "lower", "upper")[: 3 if plan is None else 1]:
        np.testing.assert_allclose(
            found[column].filter(risk), summary[column].filter(risk), 0, 1e-6
        )
    if plan is not None:  # the model's own error widens a what-if's interval
        assert (summary["upper"] - found["upper"]).filter(risk).quantile(0.1) > 0
    gap, heart = (found["mean"] - summary["mean"]).abs(), summary["variable"] == "HR"
    assert gap.filter(doses).max() < 1e-4
    assert gap.filter(heart & (summary["step"] == 1)).max() < 1e-3
    error = found["sd"] / np.sqrt(100)  # of the mean of 100 independent paths
    assert (gap / error).filter(summary["variable"].is_in(VITAL_NAMES)).max() < 1


def test_a_single_path_moves_from_hour_to_hour_as_a_real_patient_does(skilled):
    paths = single_paths(load(skilled).model_, FEW, steps=STEPS, at=AT).filter(variable="MAP")
    simulated = paths["value"].to_numpy().reshape(-1, STEPS)
    real = COHORT.values[:, AT : AT + STEPS, list(truth.VARIABLES).index("MAP")]
    assert np.diff(simulated).std() == pytest.approx(np.diff(real).std(), rel=0.15)
    assert np.corrcoef(simulated[:, -2:].T)[0, 1] > 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 48, "paths": 10_000}, "would have 69,120,000 rows.*fewer paths"),
        ({"steps": 2, "paths": "many"}, "`paths` must be a whole number"),
        ({}, "Say how far to look"),
    ],
)
def test_too_many_paths_and_unclear_ones_are_refused(skilled, options, message):
    with pytest.raises(InputError, match=message):
        single_paths(load(skilled).model_, FEW, **options)


def test_every_output_states_the_assumptions_and_a_rare_plan_is_flagged(
    skilled, cli, tmp_path, undrawn
):
    named = FEW.with_columns(pl.col("id").replace(FEW["id"][0], "=<b>one</b>"))
    site, out = write(tmp_path / "site.csv", named), tmp_path / "what.csv"
    plan = truth.plan(3).with_columns(antibiotic=pl.Series([0, 7, 0]))
    options = "--steps", 3, "--at", 2, "--out", out, "--chart", "=<b>one</b>"
    status, said, noticed = cli(
        "forecast", skilled, site, "--plan", write(tmp_path / "plan.csv", plan), *options
    )
    page, found = (tmp_path / "what-chart.html").read_text(), pl.read_csv(out)
    assert status == 0
    for text in (said, page, *found["assumes"].unique()):
        assert "o hidden confounding" in text
    assert "For 12 of 12 stay(s)" in noticed
    assert (found["rare"] == (found["step"] >= 2)).all()
    assert found["id"][0] == "'=<b>one</b>"
    assert "<b>" not in page
    assert page.count("<figure") >= 6


def test_a_dose_for_the_very_well_is_rare_and_one_for_the_sick_is_not(skilled):
    def patient(name, severity):
        vitals = {"HR": 82 + 9 * severity, "MAP": 82 - 6 * severity, "Resp": 18 + 2.5 * severity}
        vitals |= {"Temp": 37 + 0.4 * severity, "O2Sat": 95 - 1.2 * severity, "Age": 60}
        return pl.DataFrame({"id": name, "time": range(1, 9), **vitals}).cast({"HR": float})

    site = pl.concat([patient("sick", 1.5), patient("well", -3.5)])
    found = forecast(skilled, site, steps=1, plan=truth.plan(1, antibiotic=1))
    assert found.filter(variable="risk")["rare"].to_list() == [0, 1]


def test_plans_by_stay_as_people_save_them(skilled, tmp_path, caplog):
    one, two = FEW["id"].unique().sort()[:2]
    clean = pl.DataFrame({"id": [one, two], "step": 1, "antibiotic": [1, 0], "fluids": [0, 1]})
    messy = (
        f"\ufeffFluids; ID ;Step;ANTIBIOTIC\r\n1,0;{two};1;no\r\n0;{one};1;yes\r\n0;{one};2;\r\n"
    )
    found = forecast(skilled, steps=1, plan=write(tmp_path / "plan.csv", messy + "0;gone;1;0\r\n"))
    assert_frame_equal(found, forecast(skilled, steps=1, plan=clean))
    assert found.filter(variable="fluids").select("id", "mean").rows() == [(one, 0), (two, 1)]
    assert "10 stay(s) have no plan" in caplog.text
    assert "1 id(s) of the plan are not at" in caplog.text
    open_plan = pl.DataFrame({"step": [1, 2], "fluids": "Usual"})
    assert (forecast(skilled, steps=2, plan=open_plan)["difference"] == 0).all()


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("step,fluid\n1,1\n2,1\n", "'fluid' is not one of the model's treatments. Did you mean"),
        ("step,HR\n1,1\n2,1\n", "'HR' is not one of"),
        ("step,fluids\n1,1\n", "shorter than the horizon of 2 step.*no step 2"),
        ("id,step,fluids\na,1,1\na,2,1\nb,2,1\n", "no step 1 for b"),
        ("step,fluids\n0,1\n1,1\n2,1\n", "line 2: step is 0. Count 1, 2, 3"),
        ("step,fluids\n1,1\n1.5,1\n2,1\n", "line 3: step is 1.5"),
        ("step,fluids\n1,1\n2,1\n2,0\n", "line 4 repeats"),
        ("step,fluids\n1,1\n2,\n", "line 3: fluids is empty. Write 0"),
        ("step,fluids\n1,lots\n2,1\n", "line 2: fluids is 'lots'"),
        ("hour,fluids\n1,1\n2,1\n", "no column 'step'"),
        ("id,step\na,1\na,2\n", "names no treatment"),
        ("id,step,fluids\na,1,1\na,2,1\n", "No id of"),
    ],
)
def test_a_bad_plan_is_refused_and_nothing_is_written(skilled, tmp_path, plan, message):
    path = write(tmp_path / "plan.csv", plan)
    with pytest.raises(InputError, match=message):
        secondsite.forecast(skilled, FEW, tmp_path / "out.csv", steps=2, plan=path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 49}, "`steps` must be between 1 and 48"),
        ({"steps": 2.5}, "whole number"),
        ({"plan": 5}, "Give a path, or a data frame"),
        ({"steps": None, "ahead": "1y"}, "for a twin of visits"),
        ({"at": 500}, "outside every stay"),
        ({"at": "soon"}, "not a time"),
        ({"at": "2024-01-31 10:00"}, "is a date"),
        ({"at": None, "counterfactual": True}, "Give that time as `at`"),
        ({"against": truth.plan(STEPS)}, "Give `plan` too"),
        ({"chart": "nobody"}, "not among the stays"),
        ({"chart": FEW["id"][:200].to_list(), "at": "all"}, "the limit is 20"),
    ],
)
def test_bad_options_are_refused(skilled, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        forecast(skilled, out=tmp_path / "out.csv", **options)
    assert not list(tmp_path.iterdir())


def test_only_an_earlier_forecast_is_replaced(skilled, tmp_path):
    out = write(tmp_path / "site.csv", FEW)
    with pytest.raises(InputError, match="`force=True`"):
        forecast(skilled, out, out=out)
    for force in (True, False):
        forecast(skilled, out=out, force=force)
    assert pl.read_csv(out).columns == COLUMNS


def test_origins_are_on_the_data_s_own_clock(skilled, caplog):
    reach = FEW.filter(time=30)["id"]
    assert set(forecast(skilled, at=30)["id"]) == set(reach)
    assert f"{12 - len(reach)} stay(s) do not cover 30" in caplog.text

    plain, start = forecast(skilled), datetime(2024, 3, 1)
    minutes = secondsite.describe_site(FEW.with_columns(pl.col("time") * 60), time_unit="minutes")
    dated = FEW.with_columns(time=start + pl.duration(hours="time"))
    for site, at, time in (
        (minutes, 8.5 * 60, 8 * 60),
        (dated, "2024-03-01 08:20", start + timedelta(hours=8)),
        (dated, 7, start + timedelta(hours=8)),
    ):
        found = forecast(skilled, site, at=at)
        assert found["time"].unique().to_list() == [time]
        assert_frame_equal(found.drop("time"), plain.drop("time"))


@pytest.mark.slow
@pytest.mark.usefixtures("rough_fisher", "large_batches", "few_paths")
def test_a_model_without_treatments_forecasts_but_refuses_plans(hospitals, tmp_path):
    table = first_stays(records(hospitals[0]), 40).drop("antibiotic", "fluids")
    twin = Twin(epochs=1).fit(table)
    assert forecast(twin, table, paths=10)["mean"].is_finite().all()
    assert secondsite.export(twin, tmp_path / "twin.onnx").largest_gap < 1e-5
    with pytest.raises(InputError, match="trained without any"):
        forecast(twin, table, plan=truth.plan(STEPS))
    with pytest.raises(InputError, match="trained without any"):
        secondsite.plan(twin, table)


def test_the_report_shows_forecasts_by_horizon(trained):
    horizons = trained.metrics["forecasts"]["east"]
    assert [horizon["steps"] for horizon in horizons] == [1, 2, 3, 6, 12]
    first, last = horizons[0], horizons[-1]
    assert first["free_running"]["coverage"] == first["teacher_forced"]["coverage"]
    assert last["teacher_forced"]["relative_mse"] < last["free_running"]["relative_mse"] < 1
    for table in ("forecast_error", "forecast_coverage", "forecast_risk"):
        assert (trained.folder / "tables" / f"{table}.csv").exists()
    assert "Forecasts by horizon" in trained.report.read_text()


def test_recalibration_renews_the_intervals_at_a_noisier_site(skilled, tmp_path, undrawn):
    noise = np.random.default_rng(0).normal(0, 12, len(ROWS))
    site = ROWS.with_columns(pl.col("HR") + noise)
    run = secondsite.recalibrate(skilled, site, tmp_path, resamples=0)

    def coverage(key):
        (horizons,) = run.metrics[key].values()
        return np.mean([h["free_running"]["variables"]["HR"]["coverage"] for h in horizons])

    assert coverage("original_forecasts") < 0.75
    assert coverage("forecasts") == pytest.approx(0.9, abs=0.04)
    before, after = (forecast(model).filter(variable="HR") for model in (skilled, run.model))
    assert (after["upper"] - after["lower"] > before["upper"] - before["lower"]).all()


@pytest.mark.slow
@pytest.mark.usefixtures("rough_fisher", "large_batches", "few_paths")
def test_treatments_that_are_words_negative_always_given_or_never():
    rows = first_stays(ROWS, 60).with_columns(
        drug=pl.when(antibiotic=1).then(pl.lit("High")).otherwise(pl.lit("low")),
        removal=-pl.col("fluids") * (100 + 100 * (pl.col("time") % 9)),
        always=1,
        never=0,
    )
    rows = rows.with_columns(Weight=pl.col("HR") + pl.col("removal").shift().over("id") / 10)

    def trained(*treatments):
        site = secondsite.describe_site(rows, treatments=treatments)
        return Twin(epochs=1).fit(site)

    words, numbers = trained("drug", "never"), trained("removal", "always")
    found = forecast(
        words, rows, steps=2, plan=pl.DataFrame({"step": [1, 2], "drug": ["HIGH", "usual"]})
    )
    levels = found.filter(pl.col("variable").str.starts_with("drug=")).pivot(
        "variable", index=["id", "step"], values="mean"
    )
    assert set(levels.filter(step=1).drop("id", "step").rows()) == {(1, 0)}
    assert levels.drop("id", "step").sum_horizontal().max() <= 1.001
    for column, cell, message in (
        ("drug", "hihg", "one of high, low"),
        ("never", 5, "never given"),
    ):
        with pytest.raises(InputError, match=message):
            forecast(words, rows, steps=1, plan=pl.DataFrame({"step": [1], column: cell}))
    with pytest.raises(InputError, match="drug is recorded as words"):
        secondsite.plan(words, rows)

    assert forecast(numbers, rows, steps=1, plan=pl.DataFrame({"step": [1], "always": 0}))[
        "rare"
    ].min()
    options = {"at": AT, "steps": 2, "allow_rare": True, "max_dose": {"removal": 300}}
    found = secondsite.plan(numbers, rows, target="Weight=:0", **options).plan
    assert found["removal"].cast(float, strict=False).min() == -300


def test_after_recalibration_paths_order_tests_as_often_as_the_site_does(skilled):
    twin, stays = (
        load(skilled).model_,
        read_site(truth.site(truth.cohort(truth.EAST, 200, 0)[1])).data,
    )
    at = [variable.name for variable in twin.network.measurements].index("Lactate")

    def expected():
        logits = twin.by_row(stays, twin.network.usual_measuring, len(twin.network.measurements))
        return expit(logits[:, at]).mean()

    observed = np.isfinite(stays.aligned(["Lactate"], np.arange(len(stays.time)))).mean()
    assert expected() > 1.5 * observed
    calibrate_measuring(twin, stays)
    assert expected() == pytest.approx(observed, rel=0.05)
