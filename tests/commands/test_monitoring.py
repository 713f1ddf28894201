"""`monitor`, on simulated patients whose true risks are known."""

import json
import shutil
from datetime import date, timedelta

import lost
import numpy as np
import polars as pl
import pytest
from builders import write
from monitored_sites import EQUATION, patients
from pictures import write_images
from polars.testing import assert_frame_equal
from scipy.special import expit, logit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import secondsite
from secondsite import InputError, monitor
from secondsite.calibration.calibrator import Spread
from secondsite.calibration.calibrator import log_loss as our_loss
from secondsite.calibration.dynamic import Posterior

pytestmark = pytest.mark.usefixtures("undrawn")
FIRST = date(2020, 1, 1)


@pytest.fixture
def equation(tmp_path):
    return write(tmp_path / "equation.toml", EQUATION)


@pytest.fixture(scope="module")
def regression():
    return secondsite.train_regression(patients(4000, 99).drop("start"), resamples=0)


def by_id(run):
    return run.predictions.sort("id", "time").drop("site")


def as_table(equation, rows):
    risks = secondsite.predict(equation, rows).predictions.select("id", "risk")
    return rows.join(risks, "id").select("id", "start", "label", "risk", "male")


def ratio(rows, risk="risk"):
    return rows["label"].sum() / rows[risk].sum()


def dates(count, per_day=5):
    return pl.Series("start", [FIRST + timedelta(at // per_day) for at in range(count)])


def test_one_batch_under_a_wide_prior_gives_the_maximum_likelihood_fit():
    rng = np.random.default_rng(0)
    z, w = rng.normal(-1, 1.5, (3000, 1)), rng.uniform(0.5, 2, 3000)
    y = (rng.random((3000, 1)) < expit(0.7 + 0.6 * z)).astype(float)
    start = Posterior.before_outcomes(z, [Spread(300, 300)], 0)
    (line,) = start.updated(y, z, w, 0, our_loss).calibrations
    fit = LogisticRegression(C=1e9, tol=1e-9).fit(z, y[:, 0], sample_weight=w)
    assert (line.intercept, line.slope) == pytest.approx(
        (fit.intercept_[0], fit.coef_[0, 0]), abs=1e-3
    )


def test_updating_mends_a_wrong_intercept_and_slope(equation):
    rows = patients(12_000, 0, odds=2, slope=0.6, per_day=20)
    run = monitor(equation, rows, delay="30d")
    later = run.predictions.join(rows.tail(8000).select("id"), "id")
    assert ratio(later, "original_risk") > 1.4
    assert ratio(later) == pytest.approx(1, abs=0.06)
    assert run.metrics["update"]["event"]["slope"] == pytest.approx(0.6, abs=0.1)
    found = run.metrics["performance"]["event"]
    judged = run.predictions.join(rows.head(found["patients"]).select("id"), "id")
    assert found["log_loss"] == pytest.approx(log_loss(judged["label"], judged["risk"]))
    assert found["original_observed_expected"]["value"] == pytest.approx(
        ratio(judged, "original_risk")
    )


def test_a_model_that_is_right_loses_next_to_nothing(equation):
    for seed in range(5):
        risks = monitor(equation, patients(2000, seed), delay="30d").predictions
        before, after = (log_loss(risks["label"], risks[n]) for n in ("original_risk", "risk"))
        assert after / before < 1.005


@pytest.mark.parametrize("delay", [0, 30])
def test_a_risk_uses_no_outcome_that_was_not_known_before_its_day(equation, delay):
    rows, day = patients(1500, 1, odds=2, per_day=25), FIRST + timedelta(45)
    unknown = pl.col("start") + timedelta(delay) >= day
    other = rows.with_columns(label=pl.when(unknown).then(1 - pl.col("label")).otherwise("label"))
    one, two = (
        monitor(equation, each, delay=f"{delay}d").predictions.join(
            rows.select("id", "start"), "id"
        )
        for each in (rows, other)
    )
    changed = one.filter(one["risk"] != two["risk"])
    assert changed["start"].min() == day + timedelta(1)


def test_the_order_of_the_rows_does_not_matter(equation):
    rows = patients(1200, 2, odds=2, since=600, unit=10)
    one, other = (
        monitor(equation, r, delay="7d")
        for r in (rows, rows.sample(fraction=1, shuffle=True, seed=0))
    )
    assert_frame_equal(by_id(one), by_id(other))
    assert_frame_equal(one.alarms, other.alarms)


@pytest.mark.parametrize("kind", ["equation", "regression", "table"])
@pytest.mark.parametrize("export", ["new rows", "all rows", "no ids"])
def test_month_by_month_is_the_same_as_one_run(kind, export, equation, regression, tmp_path):
    rows = patients(2400, 3, odds=3, since=1200)
    rows = as_table(equation, rows) if kind == "table" else rows
    rows = rows.drop("id") if export == "no ids" else rows
    model = {"equation": [equation], "regression": [regression], "table": []}[kind]
    whole = monitor(*model, rows, delay="30d", by="male")
    for begin, end in ((0, 40), (40, 1302), (1302, 2400)):
        part = rows[(0 if export == "all rows" else begin) : end]
        given = {"delay": "30d", "by": "male"} if not begin else {}
        run = monitor(*model, part, out=tmp_path / "run", force=True, **given)
        model = [tmp_path / "run"]
    assert len(whole.alarms)
    assert_frame_equal(run.alarms, whole.alarms)
    expected = (
        whole.predictions if export == "no ids" else whole.predictions.join(part.select("id"), "id")
    )
    np.testing.assert_allclose(
        run.predictions["risk"].sort(), expected[-len(part) :]["risk"].sort()
    )
    assert run.metrics["update"]["event"] == pytest.approx(whole.metrics["update"]["event"])
    found, wanted = (one.metrics["performance"]["event"] for one in (run, whole))
    assert found["log_loss"] == pytest.approx(wanted["log_loss"])
    assert found["subgroups"]["male"].keys() == {"0", "1"}
    one, other = (secondsite.predict(m, part).predictions["risk"] for m in (run.model, whole))
    np.testing.assert_allclose(one, other)


def test_the_next_run_keeps_the_options_and_the_labels(equation):
    rows = patients(2400, 3, odds=3).rename({"label": "died", "start": "admitted"})
    options = {"label": "died", "start": "admitted", "delay": "30d", "min_cell_count": 30}
    whole, first = (monitor(equation, part, **options) for part in (rows, rows.head(1300)))
    later = monitor(first, rows.tail(1100))
    assert later.metrics["update"]["event"] == pytest.approx(whole.metrics["update"]["event"])
    assert later.metrics["settings"]["min_cell_count"] == 30
    plain = patients(2400, 3, odds=3)
    unlabelled = monitor(whole := monitor(equation, plain, delay="30d"), plain.drop("label"))
    assert unlabelled.metrics["update"]["event"] == pytest.approx(whole.metrics["update"]["event"])


@pytest.mark.parametrize("ids", [True, False])
def test_rows_that_are_given_again_in_another_form_count_once(equation, ids):
    rows = as_table(equation, patients(1500, 3, odds=2)).drop(["id"] * (not ids))
    again = rows.with_columns(
        pl.col("risk").round(4), pl.col("start").cast(pl.Datetime) + timedelta(hours=9)
    )
    found = monitor(monitor(rows.head(800), delay="30d"), again).metrics["performance"]["event"]
    assert found["patients"] == 1350


def test_a_mistyped_year_makes_no_outcome_due_and_can_be_corrected(equation):
    rows = patients(2000, 3, per_day=10).with_columns(
        pl.col("label") * (pl.int_range(pl.len()) < 1000)
    )
    wrong = rows.with_columns(rows["start"].scatter(300, date(2021, 1, 31)))
    right, first = (monitor(equation, each, delay="100d") for each in (rows, wrong))
    assert first.metrics["as_of"] == right.metrics["as_of"]
    assert any("Check their years" in text for text in first.metrics["notices"])
    corrected = monitor(first, rows).metrics
    assert corrected["update"]["event"] == pytest.approx(right.metrics["update"]["event"])


def test_the_time_in_a_table_counts_from_the_start_in_its_unit(equation):
    first = as_table(equation, patients(1000, 3)).with_columns(time=0)
    each = [
        pl.concat([first, first.with_columns(time=365, label=y)], how="vertical_relaxed")
        for y in (pl.col("label"), 1 - pl.col("label"))
    ]
    one, other = (monitor(rows, delay="30d", time_unit="days").predictions for rows in each)
    assert (one["risk"] == other["risk"]).all()
    with pytest.raises(InputError, match="unit of time is not known"):
        monitor(each[0], delay="30d")


def test_no_delay_is_shorter_than_the_models_horizon(tmp_path):
    cox = write(
        tmp_path / "cox.toml", 'horizon = "365d"\nbaseline_survival = 0.99\n[terms]\nage = 0.02\n'
    )
    for options in ({}, {"delay": "1d"}):
        risks = monitor(cox, patients(1500, 0), **options).predictions
        assert (risks["risk"] == risks["original_risk"]).all()


def test_a_table_may_have_delayed_entry():
    rows, _ = lost.entrants(12_000, 3)
    options = {"follow_up": "follow_up", "entry": "entry", "horizon": 365, "time_unit": "days"}
    found = monitor(rows.with_columns(dates(len(rows))), **options).metrics["performance"]["event"]
    assert found["original_observed_expected"]["value"] == pytest.approx(1, abs=0.1)
    assert found["observed_expected"]["value"] == pytest.approx(1, abs=0.1)


def test_rows_that_cannot_continue_a_run_are_refused(equation):
    rows = as_table(equation, patients(200, 0))
    first = monitor(rows.head(100).with_columns(site=pl.lit("A")), delay="1d")
    with pytest.raises(InputError, match="monitored A, but these rows are of B"):
        monitor(first, rows.tail(100).with_columns(site=pl.lit("B")))
    with pytest.raises(InputError, match="earlier rows have no male"):
        monitor(first, rows.tail(100), by="male")


def test_codes_for_a_date_and_risks_of_zero_in_a_table(equation):
    rows = as_table(equation, patients(2000, 0)).with_columns(pl.col("risk") * pl.col("male"))
    coded = rows.with_columns(rows["start"].scatter(range(0, 2000, 4), date(9999, 12, 31)))
    with pytest.raises(InputError, match="looks like a code"):
        monitor(coded, delay="1d")
    run = monitor(coded, delay="1d", missing="9999-12-31", by="male")
    assert run.metrics["as_of"] == str(rows["start"].max())


def test_the_model_file_gives_the_risks_of_the_next_day(regression, tmp_path):
    rows = patients(1505, 4, odds=2)
    whole = monitor(regression, rows, delay="10d").predictions.join(rows.tail(5).select("id"), "id")
    run = monitor(regression, rows.head(1500), tmp_path, delay="10d")
    np.testing.assert_allclose(
        secondsite.predict(run.model, rows.tail(5)).predictions["risk"], whole["risk"]
    )
    assert not any(name in run.model.read_bytes() for name in (b"p1499", b"p100"))
    assert (
        "as outcomes arrived"
        in secondsite.validate(
            run.model, patients(300, 5), tmp_path / "v", resamples=0
        ).report.read_text()
    )


def test_a_model_file_without_its_history_goes_on(regression, tmp_path):
    rows = patients(3000, 5, odds=2)
    whole = monitor(regression, rows, delay="10d")
    monitor(regression, rows.head(2000), tmp_path / "run", delay="10d")
    alone = shutil.copy(tmp_path / "run/model.safetensors", tmp_path / "alone.safetensors")
    assert_frame_equal(by_id(monitor(alone, rows)), by_id(whole))
    later = monitor(alone, rows.tail(1000))
    assert any("without its history" in text for text in later.metrics["notices"])
    same = by_id(whole).join(rows.tail(1000).select("id"), "id").sort("id")
    np.testing.assert_allclose(by_id(later)["original_risk"], same["original_risk"])
    np.testing.assert_allclose(by_id(later)["risk"], same["risk"], rtol=0.2)


def test_another_command_ends_the_monitoring_of_its_model(regression, tmp_path):
    rows = patients(1500, 6, odds=2)
    monitor(regression, rows, tmp_path, delay="10d")
    changed = secondsite.recalibrate(tmp_path, patients(900, 7), tmp_path, force=True, resamples=0)
    new = patients(50, 8)
    run = monitor(tmp_path, new, delay="10d")
    np.testing.assert_allclose(
        run.predictions["risk"], secondsite.predict(changed, new).predictions["risk"]
    )


def test_early_events_among_labels_that_are_not_due_do_not_count(equation):
    rows = patients(3000, 9, per_day=10)
    waiting = (pl.int_range(pl.len()) >= 1000) & (pl.col("label") == 0)
    early = rows.head(2000).with_columns(label=pl.when(~waiting).then("label"))
    first = monitor(equation, early, delay="100d")
    assert monitor(first, rows.tail(1000)).metrics["update"]["event"]["intercept"] < 0.3
    again = monitor(first, rows.tail(2000)).metrics["update"]["event"]
    assert again == pytest.approx(monitor(equation, rows, delay="100d").metrics["update"]["event"])
    with pytest.raises(InputError, match="events seem to be known sooner"):
        monitor(equation, early, delay="10d")


@pytest.mark.parametrize("competing", [False, True])
def test_follow_up_with_losses_and_early_deaths_leaves_no_bias(competing):
    """The export ends everyone's follow-up, so its latest known outcomes are all deaths."""
    rows, risk = lost.patients(12_000, 1, competing=competing)
    left = (12_000 - np.arange(12_000)) // 10 + 1
    rows = rows.drop("site").with_columns(
        dates(12_000, 10),
        risk=expit(logit(risk()) - 0.7),
        label=pl.when(pl.col("follow_up") <= left).then("label").otherwise(0),
        follow_up=np.minimum(rows["follow_up"], left),
    )
    options = {"follow_up": "follow_up", "horizon": 365, "competing": [2] * competing}
    run = monitor(rows, time_unit="days", **options)
    assert run.predictions["risk"][-4000:].mean() == pytest.approx(risk()[-4000:].mean(), rel=0.06)
    first_year = run.predictions.head(3650)
    assert (first_year["risk"] == first_year["original_risk"]).all()
    observed = run.metrics["performance"]["event"]["observed"]
    assert observed["lower"] < risk()[:8300].mean() < observed["upper"]
    young = monitor(rows.tail(500), time_unit="days", **options)
    assert young.summary[0].startswith("Too few outcomes")
    with pytest.raises(InputError, match="has no unit"):
        monitor(rows, **options)


def test_a_cox_equation_stays_one_and_can_be_continued(tmp_path):
    cox = write(
        tmp_path / "cox.toml",
        'horizon = "365d"\nbaseline_survival = 0.88\nmean_linear_predictor = 3.25\n'
        "[terms]\nage = 0.05\nsmoker = 0.6\n",
    )
    rows, risk = lost.patients(6000, 2)
    rows = rows.drop("site").with_columns(dates(6000))
    options = {"follow_up": "follow_up", "time_unit": "days"}
    run = monitor(cox, rows, tmp_path / "run", **options)
    updated = secondsite.predict(tmp_path / "run/equation.toml", rows.select("age", "smoker"))
    assert "baseline_survival" in (tmp_path / "run/equation.toml").read_text()
    assert updated.predictions["risk"].mean() == pytest.approx(risk().mean(), rel=0.08)
    half = monitor(cox, rows.head(3000), **options)
    again = monitor(half, rows.tail(3000), **options)
    assert again.metrics["update"]["event"] == pytest.approx(run.metrics["update"]["event"])


@pytest.mark.parametrize("task", ["classes", "labels"])
def test_several_outcomes_are_updated(task):
    rng = np.random.default_rng(0)
    z, off = rng.normal(-1, 1, (6000, 3)), np.array([0.8, 0, -0.5])
    given, truth = (softmax(x, 1) if task == "classes" else expit(x) for x in (z, z + off))
    rows = pl.DataFrame(given, ["risk_a", "risk_b", "risk_c"]).with_columns(dates(6000))
    if task == "classes":
        drawn = (rng.random((6000, 1)) > truth.cumsum(1)).sum(1)
        rows = rows.with_columns(label=np.array([*"abc"])[drawn])
    else:
        labels = (rng.random(truth.shape) < truth).astype(int)
        rows = rows.hstack(pl.DataFrame(labels, ["label_a", "label_b", "label_c"]))
    run = monitor(monitor(rows.head(3000), delay="7d"), rows.tail(3000))
    found = run.predictions.select("risk_a", "risk_b", "risk_c").to_numpy()
    np.testing.assert_allclose(found.mean(0), truth[3000:].mean(0), atol=0.025)
    assert run.metrics["performance"].keys() == {"a", "b", "c"}


@pytest.mark.parametrize(
    ("change", "kind", "variable", "words"),
    [
        ({"odds": 2.5}, "calibration", None, "More events"),
        ({"unit": 88.4}, "input", "creatinine", "umol/L in place of mg/dL"),
        ({"unit": 88.4}, "calibration", "creatinine", "Fewer events"),
        ({"slope": -0.5}, "discrimination", None, "fell"),
        ({"odds_in_men": 8}, "calibration", "male", "More events"),
    ],
)
def test_an_alarm_has_its_date_and_its_likely_variable(equation, change, kind, variable, words):
    rows = patients(3500, 10, since=2500, **change)
    alarms = monitor(equation, rows, delay="5d").alarms
    alarm, onset = alarms.filter(kind=kind).row(0, named=True), rows["start"][2500]
    assert 0 <= (date.fromisoformat(alarm["date"]) - onset).days <= 105
    assert abs((date.fromisoformat(alarm["since"]) - onset).days) <= 50
    assert words in alarm["change"]
    assert alarm["variable"] == variable or kind == "discrimination"
    assert (alarms["date"] >= str(onset)).all()


def test_an_alarm_that_comes_before_the_inputs_own_names_the_input(equation):
    alarms = monitor(equation, patients(2600, 0, since=2500, unit=88.4), delay=0).alarms
    assert set(alarms["variable"]) == {"creatinine"}


def test_an_input_that_goes_blank_or_is_recoded_raises_an_alarm():
    rows = patients(3000, 11).with_columns(male=pl.col("male").replace_strict({0: "f", 1: "m"}))
    model = secondsite.train_regression(rows.drop("start"), resamples=0)
    late = pl.int_range(pl.len()) >= 2500
    rows = rows.drop("label").with_columns(
        age=pl.when(~late).then("age"), male=pl.when(late).then(pl.lit("f")).otherwise("male")
    )
    alarms = monitor(model, rows).alarms.sort("variable")
    assert alarms.select("variable", "change").rows() == [
        ("age", "It is blank more often."),
        ("male", "Its categories have other shares."),
    ]


def test_no_change_seldom_raises_an_alarm(equation):
    assert (
        sum(len(monitor(equation, patients(5000, s), delay=0).alarms) > 0 for s in range(25)) <= 3
    )


def test_before_any_outcome_the_inputs_are_compared(regression, tmp_path):
    rows = patients(3000, 12).drop("label", "start")
    men = np.random.default_rng(0).random(3000) < 0.8
    shifted = rows.with_columns(pl.col("age") + 10, male=men.astype(int))
    shifted = shifted.with_columns(rows["creatinine"].clone().scatter(range(40), 50.0))
    run = monitor(regression, shifted, tmp_path)
    shifts = {one["name"]: one for one in run.metrics["case_mix"]["shifts"]}
    assert [name for name, one in shifts.items() if one["differs"]] == ["age", "male"]

    def mean(frame):
        return secondsite.predict(regression, frame).predictions["risk"].mean()

    for name in ("age", "male"):
        effect = mean(shifted) - mean(shifted.with_columns(rows[name]))
        assert shifts[name]["effect"] == pytest.approx(effect, rel=0.15)
    assert 40 <= shifts["creatinine"]["outside"] <= 70
    assert "cannot show that the baseline risk has changed" in run.summary[-1]
    assert (run.predictions["risk"] == run.predictions["original_risk"]).all()
    assert not (tmp_path / "history.parquet").exists()
    lacking = monitor(regression, rows.drop("male")).metrics["case_mix"]["shifts"][0]
    assert (lacking["name"], lacking["lacking"]) == ("male", True)


def test_the_range_to_expect_and_the_outcomes_that_narrow_it(equation):
    rows = patients(20_000, 13)
    run = monitor(equation, rows.drop("label", "start"))
    expected, risks = run.metrics["expected"]["event"], run.predictions["risk"].to_numpy()
    ends = [expit(logit(risks) + z * 0.4).mean() / risks.mean() for z in (-1.96, 1.96)]
    assert expected["observed_expected"] == pytest.approx(ends, rel=1e-3)
    size = expected["needed"]["0.1"][0]
    rng = np.random.default_rng(0)
    ratios = (rng.random((2000, size)) < risks[:size]).sum(1) / risks[:size].sum()
    assert np.mean(np.abs(np.log(ratios)) < np.log(1.1)) == pytest.approx(0.95, abs=0.02)


def test_no_cell_of_the_report_has_few_patients(equation, tmp_path):
    rows = patients(1500, 14).with_columns(
        ward=pl.Series(["rare"] * 30 + ["a", "b", "c"] * 490).shuffle(0)
    )
    monitor(equation, rows, out := tmp_path / "run", delay="30d", by="ward")
    found = json.loads((out / "metrics.json").read_text())["performance"]["event"]
    groups = found["subgroups"]["ward"]
    assert len(groups) == 3
    assert "rare" not in (out / "report.html").read_text()
    assert sum(one["patients"] for one in groups.values()) == found["patients"]
    for cell in (period for one in (found, *groups.values()) for period in one["periods"]):
        events = round(cell["observed"]["value"] * cell["patients"])
        assert min(events, cell["patients"] - events) >= 11
    few = monitor(equation, rows.head(80), delay=0)
    assert few.metrics["performance"] == few.metrics["update"] == {}
    assert monitor(equation, rows.head(8), delay=0).metrics["expected"] == {}


def test_stays_are_dated_by_their_start(trained, hospitals, tmp_path):
    undated = monitor(trained, _stays(hospitals[2]).drop("label"))
    assert any(one["effect"] is not None for one in undated.metrics["case_mix"]["shifts"])
    number = pl.col("id").rank("dense")
    dated = _stays(hospitals[2]).with_columns(start=pl.lit(FIRST) + pl.duration(days=number // 2))
    run = monitor(trained, dated, tmp_path, delay="3d")
    moved = (
        run.predictions.group_by("id")
        .agg(shift=(logit_of("risk") - logit_of("original_risk")).abs().max())
        .sort("id")
    )
    assert (moved["shift"][:10] == 0).all()
    assert (moved["shift"][-100:] > 0).all()
    threshold = trained.metrics["threshold"]
    assert (run.predictions["alarm"] == (run.predictions["original_risk"] >= threshold)).all()


def logit_of(name):
    return (pl.col(name) / (1 - pl.col(name))).log()


def _stays(path):
    (stays,) = secondsite.inspect(path).sites.values()
    values = pl.DataFrame(stays.values, list(stays.variables), nan_to_null=True)
    return stays.keys().select("id", "time").hstack(values).with_columns(label=stays.labels)


def test_a_visit_has_its_own_date():
    rows = (
        patients(3000, 15, odds=3)
        .with_columns(id=pl.int_range(pl.len()) % 1000, time=pl.col("start"))
        .drop("start")
    )
    model = secondsite.train_regression(
        rows.with_columns(label=patients(3000, 15)["label"]), resamples=0
    )
    with pytest.raises(InputError, match="Give each record whole"):
        monitor(monitor(model, rows.head(2000), delay="30d"), rows.tail(1000))
    risks = monitor(model, rows, delay="30d").predictions
    early, late = (
        risks.filter(part)
        for part in (pl.col("time") < date(2020, 2, 1), pl.col("time") > date(2021, 1, 1))
    )
    assert (early["risk"] == early["original_risk"]).all()
    assert ratio(late) == pytest.approx(1, abs=0.15)
    assert ratio(late, "original_risk") > 1.7


def test_a_bare_head_reads_its_dates_from_an_array(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 4))
    np.savez(head := tmp_path / "head.npz", W=np.full((1, 4), 0.5), b=np.array([-2.0]))
    labels = (rng.random(2000) < expit(x.sum(1) / 2 - 1)).astype(int)
    np.savez(site := tmp_path / "site.npz", Z=x, y=labels, start=dates(2000).to_numpy())
    assert ratio(monitor(head, site, delay="7d").predictions) == pytest.approx(1, abs=0.12)


def test_photographs_read_their_dates_from_the_label_file(tmp_path):
    names = [f"{at}.png" for at in range(40)]
    write_images(tmp_path / "images", *names)
    labels = pl.DataFrame({"image": names, "label": [1, 1, 1, 0] * 10}).with_columns(dates(40, 2))
    labels.write_csv(tmp_path / "labels.csv")
    model = secondsite.train_images(
        tmp_path, backbone="resnet10t", weights="random", size=32, epochs=1, resamples=0
    )
    risks = monitor(model, tmp_path, delay="1d").predictions
    moved = risks.join(labels.rename({"image": "id"}), "id").filter(
        pl.col("risk") != pl.col("original_risk")
    )
    assert moved["start"].min() == FIRST + timedelta(7)  # six days fill a batch, due a day later


def test_the_command_line_names_the_columns(equation, cli, tmp_path):
    rows = patients(900, 16, odds=2)
    clean = monitor(equation, rows, delay="30d").predictions
    messy = rows.rename({"start": "Admitted", "label": "died"})
    messy.with_columns(pl.col("Admitted").dt.strftime("%d/%m/%Y")).write_csv(
        path := tmp_path / "x.csv"
    )
    options = "--start", "Admitted", "--label", "died", "--delay", "30d", "--out", tmp_path / "run"
    status, out, _ = cli("monitor", equation, path, *options)
    assert status == 0
    assert "Observed/expected was" in out
    np.testing.assert_allclose(
        pl.read_csv(tmp_path / "run/predictions.csv")["risk"], clean["risk"], rtol=1e-5
    )


def test_starts_may_be_numbers_with_a_unit(equation):
    rows = patients(900, 17, odds=2)
    numbered = rows.with_columns(start=(pl.col("start") - FIRST).dt.total_days())
    found = monitor(equation, numbered, delay="30d", time_unit="days")
    assert_frame_equal(by_id(found), by_id(monitor(equation, rows, delay="30d")))
    assert found.metrics["as_of"] == "day 179"


def test_as_of_lets_the_last_outcomes_count(equation):
    rows = patients(900, 18)
    assert monitor(equation, rows, delay="30d").metrics["performance"]["event"]["patients"] == 750
    later = monitor(equation, rows, delay="30d", as_of="2021-01-01")
    assert later.metrics["performance"]["event"]["patients"] == 900


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda rows: rows, {}, "Say how long"),
        (lambda rows: rows, {"delay": 30}, "with its unit"),
        (lambda rows: rows, {"delay": "6m"}, "minutes or 6 months"),
        (lambda rows: rows, {"delay": "1d", "as_of": "2020-01-02"}, "before the latest"),
        (lambda rows: rows, {"delay": "1d", "as_of": "soon"}, "must be a date"),
        (
            lambda rows: rows.with_columns(rows["start"].scatter(7, date(2029, 1, 2))),
            {"delay": "1d"},
            "2029-01-02 lie",
        ),
        (lambda rows: rows.drop("start"), {"delay": "1d"}, "has no dates"),
        (lambda rows: rows.with_columns(start=7), {"delay": "1d"}, "has no dates"),
        (lambda rows: rows.with_columns(site="male"), {"delay": "1d"}, "at one site"),
    ],
)
def test_bad_input_gets_a_message_and_writes_nothing(equation, tmp_path, change, options, message):
    with pytest.raises(InputError, match=message):
        monitor(equation, change(patients(100, 0)), tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_damaged_history_is_refused(equation, tmp_path):
    monitor(equation, patients(100, 0), tmp_path / "run", delay="1d")
    write(tmp_path / "run/history.parquet", b"PAR1 and no more")
    with pytest.raises(InputError, match="is damaged"):
        monitor(tmp_path / "run", patients(100, 0))


def test_a_table_of_several_sites_gives_the_spread(equation):
    odds = {"a": 0.3, "b": 1, "c": 3, "d": 0.5, "e": 2}
    each = (
        as_table(equation, patients(1500, n, odds=x)).with_columns(site=pl.lit(name))
        for n, (name, x) in enumerate(odds.items())
    )
    run = monitor(table := pl.concat(each), "b", delay="1d")
    assert set(run.predictions["site"]) == {"b"}
    assert run.metrics["expected"]["event"]["measured_at"] == 4
    assert run.metrics["expected"]["event"]["observed_expected"][1] > 2.5
    with pytest.raises(InputError, match="name one of"):
        monitor(table, delay="1d")


@pytest.mark.parametrize("kind", ["equation", "regression", "table"])
def test_recalibrate_takes_a_count_in_place_of_labels(kind, equation, regression):
    rows = patients(2000, 19).drop("label")
    table = secondsite.predict(equation, rows).predictions.select("id", "risk")
    given = {"equation": [equation, rows], "regression": [regression, rows], "table": [table]}[kind]
    exact = secondsite.recalibrate(*given, events=250, patients=1000, shrink=False)
    risks = exact.predictions
    assert risks["risk"].mean() == pytest.approx(0.25, abs=5e-4)
    assert (logit(risks["risk"]) - logit(risks["original_risk"])).std() < 1e-6
    if kind != "table":
        np.testing.assert_allclose(
            secondsite.predict(exact, rows).predictions["risk"], risks["risk"]
        )
    few = secondsite.recalibrate(*given, events=5, patients=20)
    assert risks["original_risk"].mean() < few.predictions["risk"].mean() < 0.18
    assert (few.metrics["events"], few.metrics["recalibration"]) == ("withheld", None)
    for count in ({"events": 3}, {"events": 30, "patients": 20}):
        with pytest.raises(InputError, match="Give both"):
            secondsite.recalibrate(*given, **count)
