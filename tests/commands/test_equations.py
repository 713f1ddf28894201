"""An equation as a model: its risks at a site, its validation and its update."""

import math
import tomllib

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from lifelines import CoxPHFitter, KaplanMeierFitter
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

import secondsite
from secondsite import InputError, Regression, describe_site
from secondsite.cli import main

TERMS = """
[terms]
"age - 60" = 0.05
"log(creat)" = 0.6
"Killip == 'II'" = 0.8
"smoker == 'yes'" = 0.4
[predictors.creat]
unit = "mg/dL"
range = [0.2, 8]
"""
LOGISTIC = "intercept = -1" + TERMS
COX = 'horizon = "2y"\nbaseline_survival = { 1y = 0.9, 2y = 0.8 }' + TERMS
FOLLOWED = {"columns": {"follow_up": "days", "label": "status"}, "ignore": ["label"]}


def patients(size=400, seed=0):
    """The true hazard and logit are 0.7 times the equation's, and are higher at the site b."""
    rng = np.random.default_rng(seed)
    frame = pl.DataFrame(
        {
            "age": rng.integers(40, 90, size),
            "creat": rng.lognormal(0, 0.4, size).round(2),
            "Killip": rng.choice(["I", "II"], size),
            "smoker": rng.choice(["yes", "no"], size),
        }
    )
    true = 0.7 * score(frame) + 0.6 * (np.arange(size) % 2)
    event, lost = rng.exponential(5 * 365 * np.exp(-true)), rng.uniform(100, 2500, size)
    return frame.with_columns(
        hospital=np.where(np.arange(size) % 2, "b", "a"),
        label=(rng.random(size) < expit(true - 1.5)).astype(int),
        days=np.minimum(event, lost),
        status=(event < lost).astype(int),
    )


def score(frame):
    age, creatinine, killip, smoker = (frame[:, at].to_numpy() for at in range(4))
    return (
        0.05 * (age - 60)
        + 0.6 * np.log(creatinine)
        + 0.8 * (killip == "II")
        + 0.4 * (smoker == "yes")
    )


FRAME = patients()


@pytest.fixture
def file(tmp_path):
    def write(text, name="equation.toml"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return write


def risks(model, site, **options):
    return secondsite.predict(model, site, **options).predictions["risk"].to_numpy()


def test_predict_load_and_explain(file):
    path, wanted = file(LOGISTIC), expit(score(FRAME) - 1)
    other = FRAME.with_columns(
        time="days",
        end=pl.lit("home"),
        ward_id=pl.int_range(400) % 7,
        sodium=pl.Series(["1,5x"] + ["140"] * 399),
    )
    np.testing.assert_allclose(risks(path, other), wanted, atol=1e-7)
    np.testing.assert_allclose(
        secondsite.load(path).predict_risks(FRAME[:1])["risk"], wanted[:1], atol=1e-7
    )
    parts = secondsite.explain(path, FRAME, patient=1).contributions["contribution"]
    assert parts.sum() == pytest.approx(logit(wanted[0]), abs=1e-6)


def test_a_column_that_looks_like_an_identifier_is_read(file):
    path = file("intercept = 0\n[terms]\nscore_id = 0.01")
    frame = pl.DataFrame({"score_id": np.arange(100)})
    np.testing.assert_allclose(risks(path, frame), expit(np.arange(100) / 100))


def test_rows_without_a_value_get_no_risk_and_are_counted(file, caplog):
    frame = FRAME[:30].clone()
    frame[0, "age"], frame[1, "creat"], frame[2, "Killip"] = None, 0.0, "III"
    listed = "[predictors.Killip]\nlevels = ['I', 'II']\n"
    found = secondsite.predict(file(LOGISTIC + listed), frame).predictions
    assert found["risk"].is_null().to_list() == [True] * 3 + [False] * 27
    assert found["input_flag"][:3].to_list() == ["blank", None, "unknown level"]
    assert (
        "3 row(s) get no risk: 1 lack age; 1 have an unlisted level of Killip; 1 have no value of "
        "log(creat)" in caplog.text
    )
    assert "1 value(s) of creat lie outside 0.2 to 8 mg/dL" in caplog.text
    filled = risks(file(LOGISTIC + "[predictors.age]\nmissing = 70"), frame)[0]
    assert filled == pytest.approx(expit(score(frame[:1].fill_null(70)) - 1)[0])


def recoded(name, *new):
    return FRAME.with_columns(pl.col(name).replace_strict(sorted(set(FRAME[name])), new))


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (FRAME.rename({"creat": "creatinine"}), "lacks creat.*Did you mean 'creatinine'"),
        (FRAME.select("days"), "none of the equation's variables"),
        (describe_site(FRAME, ignore=["age"]), "lists it under ignore"),
        (describe_site(FRAME, categorical=["age"]), "age is read as a category"),
        (recoded("Killip", 1, 2)[:2], "Killip has the values"),
        (recoded("Killip", "one", "two"), "one, two, and the equation has ii"),
        (recoded("smoker", "never", "current"), "smoker holds words"),
        (recoded("smoker", 1, 2), "1, 2, and the equation has 0, 1"),
        (FRAME.with_columns(pl.col("creat") * 88.4), "umol/L to mg/dL"),
        (describe_site(FRAME, units={"creat": "umol/L"}), "umol/L to mg/dL"),
        (FRAME.with_columns(age=None), "gives no patient a risk: 400 lack age"),
    ],
)
def test_a_site_that_would_be_misread_is_refused(file, site, message):
    with pytest.raises(InputError, match=message):
        secondsite.predict(file(LOGISTIC), site)


def test_an_equation_and_a_site_are_told_apart(file):
    equation, site = file(LOGISTIC), file('data = "cohort.csv"', "site.toml")
    with pytest.raises(InputError, match="describes a site"):
        secondsite.predict(site, equation)
    with pytest.raises(InputError, match="is an equation"):
        secondsite.predict(equation, equation)


def test_cox_risks_and_horizons(file):
    path, site = file(COX), describe_site(FRAME, time_unit="days", **FOLLOWED)
    found = secondsite.predict(path, site).predictions
    np.testing.assert_allclose(found["risk"], 1 - 0.8 ** np.exp(score(FRAME)), atol=1e-7)
    np.testing.assert_allclose(found["follow_up"], FRAME["days"] / 365.25, atol=1e-6)
    np.testing.assert_allclose(
        risks(path, site, horizon="12mo"), 1 - 0.9 ** np.exp(score(FRAME)), atol=1e-7
    )
    with pytest.raises(InputError, match="only by 1 year, 2 years"):
        risks(path, site, horizon="3y")
    with pytest.raises(InputError, match="follow_up has no unit"):
        risks(path, describe_site(FRAME, **FOLLOWED))
    with pytest.raises(InputError, match="has time beside its label"):
        risks(path, FRAME.rename({"days": "time"}))
    bare = file("horizon = 730\nbaseline_survival = 0.8" + TERMS)
    with pytest.raises(InputError, match="horizon of 730 has no unit"):
        risks(bare, site)
    same = describe_site(FRAME, time_unit="days", horizon="730d", **FOLLOWED)
    assert secondsite.predict(bare, same).predictions.row(0)[-2:] == pytest.approx(
        (FRAME["days"][0], 730)
    )


def test_validate_a_model_at_a_site(file, tmp_path, undrawn):
    path, other = file(LOGISTIC), file("intercept = -4\n[terms]\nage = 0.05", "age.toml")
    FRAME.rename({"label": "died"}).write_csv(table := tmp_path / "east.csv")
    words = (
        f"validate {path} {table} --label died --against {other} --resamples 0 --out {tmp_path}/a"
    )
    with pytest.raises(SystemExit, match="0"):
        main(words.split())
    (validated,) = tomllib.loads((tmp_path / "a/equation.toml").read_text())["validations"]
    wanted = roc_auc_score(FRAME["label"], score(FRAME))
    assert validated["auroc"]["value"] == round(wanted, 3)
    learner = Regression().fit(patients(seed=1).select("age", "label"))
    run = secondsite.validate(learner, FRAME, out=tmp_path / "b", against=path, resamples=0)
    assert run.metrics["roles"] == {"site": "external"}
    assert run.metrics["comparisons"]["site"]["second"]["auroc"]["value"] == pytest.approx(wanted)
    again = secondsite.validate(run, tmp_path / "c", resamples=0)  # its predictions, and a folder
    assert again.metrics["sites"]["site"]["auroc"] == run.metrics["sites"]["site"]["auroc"]
    with pytest.raises(InputError, match="holds no data"):
        secondsite.validate(path, out=tmp_path / "d")


def fitted(metrics):
    each = {"all": metrics["recalibration"], **metrics["recalibration_by_site"]}
    return {name: tuple(lines["event"].values()) for name, lines in each.items()}


def test_one_update_for_all_sites_and_one_for_each_equal_statsmodels(file, tmp_path, undrawn):
    sites, out = describe_site(FRAME, columns={"site": "hospital"}), tmp_path / "run"
    run = secondsite.recalibrate(file(LOGISTIC), sites, out, shrink=False, resamples=0)
    table = FRAME.select("label", site="hospital", risk=expit(score(FRAME) - 1))
    of_table = secondsite.recalibrate(table, shrink=False, resamples=0)
    for name, path in {"all": "equation.toml", "a": "sites/a.toml", "b": "sites/b.toml"}.items():
        rows = FRAME if name == "all" else FRAME.filter(hospital=name)
        wanted = sm.Logit(rows["label"].to_numpy(), sm.add_constant(score(rows) - 1)).fit(disp=0)
        assert fitted(run.metrics)[name] == pytest.approx(wanted.params, abs=1e-5)
        assert fitted(of_table.metrics)[name] == pytest.approx(wanted.params, abs=1e-5)
        np.testing.assert_allclose(risks(out / path, rows), wanted.predict(), atol=1e-5)
    again = secondsite.validate(out, sites, tmp_path / "again", resamples=0)
    assert "The results at a, b are apparent, and no validation" in again.summary[0]
    np.testing.assert_allclose(of_table.predictions["all_sites_risk"], risks(run, FRAME), atol=1e-5)


def test_each_site_gets_the_model_that_it_would_get_alone(tmp_path, undrawn):
    learner = Regression().fit(patients(seed=1).select("age", "label"))
    sites = {name: FRAME.filter(hospital=name).select("age", "label") for name in "ab"}
    run = secondsite.recalibrate(learner, sites, tmp_path, resamples=0)
    alone = secondsite.recalibrate(learner, {"b": sites["b"]}, resamples=0)
    assert fitted(run.metrics)["b"] == fitted(alone.metrics)["all"] != fitted(run.metrics)["all"]
    own = tmp_path / run.metrics["site_files"]["b"]
    np.testing.assert_allclose(risks(own, sites["b"]), risks(alone, sites["b"]))


def test_a_cox_equation_stays_one_and_agrees_with_lifelines(file, tmp_path, undrawn):
    frame = patients(4000).filter(hospital="a")
    site = describe_site(frame, time_unit="days", **FOLLOWED)
    run = secondsite.recalibrate(file(COX), site, tmp_path / "run", shrink=False, resamples=0)
    new = tomllib.loads((tmp_path / "run/equation.toml").read_text())
    slope = new["terms"]["age - 60"] / 0.05
    data = pd.DataFrame(frame.select("days", "status", score=score(frame)).to_dict(as_series=False))
    assert slope == pytest.approx(
        CoxPHFitter().fit(data, "days", "status").params_["score"], abs=0.1
    )
    literal = 1 - new["baseline_survival"]["2y"] ** np.exp(slope * score(frame))
    np.testing.assert_allclose(run.predictions["risk"], literal, atol=1e-6)
    observed = 1 - KaplanMeierFitter().fit(data["days"], data["status"]).predict(730.5)
    assert literal.mean() == pytest.approx(observed, abs=0.01)
    one, two = (math.log(x) for x in new["baseline_survival"].values())
    assert one / two == pytest.approx(math.log(0.9) / math.log(0.8))


@pytest.mark.parametrize("slope", [True, False])
def test_a_cox_update_on_complete_follow_up_equals_statsmodels(file, slope):
    run = secondsite.recalibrate(
        file(COX), FRAME, shrink=False, intercept_only=not slope, resamples=0
    )
    x, family = (
        score(FRAME) + math.log(-math.log(0.8)),
        sm.families.Binomial(sm.families.links.CLogLog()),
    )
    design, offset = (sm.add_constant(x), None) if slope else (np.ones(len(x)), x)
    wanted = sm.GLM(FRAME["label"].to_numpy(), design, family, offset).fit()
    np.testing.assert_allclose(run.predictions["risk"], wanted.predict(), atol=1e-5)
