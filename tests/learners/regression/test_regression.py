import re

import numpy as np
import polars as pl
import pytest
import shortcuts
import statsmodels.api as sm
from builders import cohort
from equation import columns_by_hand, ridge_by_hand, table
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import secondsite
from secondsite import InputError, Regression, describe_site, train_regression
from secondsite.storage.model_file import read_model_file

EXPORT = cohort(2400, sites=4)


def fit(sites, folder=None, **options):
    return train_regression(sites, folder, resamples=0, force=True, **options)


def hospital(name, rows=EXPORT):
    return describe_site(rows.filter(site=name).drop("site"), name=name)


def risks(run, frame=EXPORT):
    return secondsite.predict(run, frame.drop("site")).predictions["risk"].to_numpy()


def assert_equals_an_independent_fit(run, rows, labels):
    """scikit-learn gives the coefficients, and statsmodels the information matrix."""
    (x, beta), ridge = columns_by_hand(run.folder, rows), ridge_by_hand(run.folder)
    peer = LogisticRegression(fit_intercept=False, solver="newton-cholesky", tol=1e-12)
    theirs = peer.fit(x / np.sqrt(ridge), labels).coef_[0] / np.sqrt(ridge)
    errors = np.sqrt(np.linalg.inv(np.diag(ridge) - sm.Logit(labels, x).hessian(theirs)).diagonal())
    np.testing.assert_allclose((beta - theirs) / errors, 0, atol=1e-4)
    found = [entry["standard_error"] for entry in run.metrics["coefficients"]]
    np.testing.assert_allclose(found, errors, rtol=1e-5)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    with shortcuts.undrawn():
        return fit(EXPORT, tmp_path_factory.mktemp("regression"), penalty=1)


def test_it_equals_an_independent_fit_to_the_pooled_rows(run):
    assert_equals_an_independent_fit(run, EXPORT, EXPORT["label"].to_numpy())


@pytest.mark.usefixtures("undrawn")
def test_the_report_s_equation_gives_the_risks_by_hand(run, tmp_path):
    odd = {"age": [None, 500.0, -3.0], "stage": ["new", None, "III"], "smoker": [1, None, 0]}
    rows = pl.concat([EXPORT[:200], EXPORT[:3].with_columns(pl.DataFrame(odd))])
    x, beta = columns_by_hand(run.folder, rows)
    np.testing.assert_allclose(risks(run, rows), expit(x @ beta), atol=1e-7)
    moved = secondsite.recalibrate(
        run.model, cohort(900, seed=5).drop("site"), tmp_path, resamples=0
    )
    a, b = map(float, re.search(r"exp\(−\((\S+) \+ (\S+) × L", moved.report.read_text()).groups())
    np.testing.assert_allclose(risks(moved, rows), expit(a + b * x @ beta), atol=1e-7)


def test_it_finds_the_true_effects():
    large = fit(cohort(20_000, seed=3))
    grid = EXPORT[[0] * 3].with_columns(pressure=pl.Series([100.0, 130.0, 160.0]))
    logits = np.log((found := risks(large, grid)) / (1 - found))
    assert logits[[0, 2]] - logits[1] == pytest.approx([1, 1], abs=0.3)
    terms = {entry["term"]: entry for entry in large.metrics["coefficients"]}
    for term, truth in {"stage=iii": 0.8, "stage=ii": 0, "smoker": 0.5}.items():
        assert terms[term]["lower"] < truth < terms[term]["upper"]


def test_tiny_and_one_sided_sites_in_any_order_give_the_pooled_risks():
    rows = cohort(500, sites=40)
    first = (
        pl.when(pl.int_range(500) < 2).then(pl.lit("a")).when(label=1, stage="ii").then(pl.lit("b"))
    )
    rows = rows.with_columns(id=pl.int_range(500), site=first.otherwise("site"))
    sites = [hospital(name, rows) for name in rows["site"].unique().sort()]
    relay, pooled = Regression().fit(sites), Regression(pooled=True).fit(sites)
    np.testing.assert_allclose(risks(relay), risks(pooled), atol=1e-8)
    np.testing.assert_allclose(risks(relay), risks(Regression().fit(sites[::-1])), atol=1e-8)
    (age,) = (one for one in relay.model_.design.inputs if one.feature.name == "age")
    assert age.knots == pytest.approx(np.quantile(rows["age"], [0.05, 0.35, 0.65, 0.95]), abs=3)


def test_time_series_equal_their_pooled_fit_in_chunks_too(hospitals, monkeypatch):
    pooled = fit(hospitals[:2], external=hospitals[2], pooled=True)
    monkeypatch.setattr("secondsite.learners.regression.rows.MOST_KEPT_CELLS", 0)
    relay = fit(hospitals[:2], external=hospitals[2], fragments=2)
    np.testing.assert_allclose(relay.predictions["risk"], pooled.predictions["risk"], atol=1e-7)
    errors = (
        [entry["standard_error"] for entry in r.metrics["coefficients"]] for r in (relay, pooled)
    )
    np.testing.assert_allclose(*errors, rtol=1e-4)
    assert relay.metrics["sites"]["east"]["auroc"]["value"] > 0.85


def test_a_sample_of_the_steps_gives_nearly_the_risks_of_all(hospitals, monkeypatch):
    whole = fit(hospitals[:2], external=hospitals[2])
    monkeypatch.setattr("secondsite.learners.regression.fit.MOST_KEPT_CELLS", 0)
    monkeypatch.setattr("secondsite.learners.regression.fit.FEWEST_PER_EVENT", 2)
    some, pooled = (fit(hospitals[:2], external=hospitals[2], pooled=p) for p in (False, True))
    assert some.learner.model_.every > 2
    found, expected = (run.predictions["risk"].to_numpy() for run in (some, whole))
    assert 0 < np.abs(found - expected).mean() < 0.05 * expected.mean()
    np.testing.assert_allclose(found, pooled.predictions["risk"], atol=1e-7)


@pytest.mark.usefixtures("undrawn")
def test_several_rows_of_a_patient_get_cluster_robust_errors(tmp_path):
    rows = EXPORT.drop("site").with_columns(patient=pl.int_range(2400))
    rows = pl.concat([rows, rows])
    twice, train = fit(rows, tmp_path, penalty=0), rows
    x, beta = columns_by_hand(twice.folder, train)
    peer = sm.Logit(train["label"].to_numpy(), x).fit(
        beta, disp=0, cov_type="cluster", cov_kwds={"groups": train["patient"].to_numpy()}
    )
    at = [entry["term"] for entry in twice.metrics["coefficients"]].index("smoker")
    assert twice.metrics["coefficients"][at]["standard_error"] == pytest.approx(
        peer.bse[at], rel=0.005
    )


@pytest.mark.usefixtures("undrawn")
def test_a_site_that_returns_replaces_its_term(tmp_path):
    names = ["h000", "h001", "h002"]
    chain = fit(hospital("h000"), penalty=1)
    for name in [*names[1:], *names * 3][:-1]:
        chain = fit(hospital(name), from_model=chain)
    chain = fit(hospital(names[-1]), tmp_path, from_model=chain)
    rows = EXPORT.filter(pl.col("site").is_in(names))
    assert chain.metrics["settings"]["training_patients"] == len(rows)
    assert_equals_an_independent_fit(chain, rows, rows["label"].to_numpy())
    renamed = {"another name": EXPORT.filter(site="h001").drop("site")}
    np.testing.assert_allclose(risks(fit(renamed, from_model=chain.model)), risks(chain), atol=1e-8)


def test_a_site_that_has_changed_cannot_return():
    first = fit(hospital("h000"))
    with pytest.raises(InputError, match="named h000 with other data"):
        fit(hospital("h000", EXPORT[9:]), from_model=first.model)
    with pytest.raises(InputError, match="another split, `fragments` or `pooled`"):
        fit(hospital("h000"), from_model=first.model, fragments=2)


@pytest.mark.usefixtures("undrawn")
def test_a_site_too_small_to_hide_its_rows_passes_no_file_on(run, tmp_path):
    needed, tiny = 3 * len(run.metrics["coefficients"]), cohort(40, seed=9).drop("site")
    with pytest.raises(InputError, match=f"tiny is too small.* needs {needed}"):
        fit({"tiny": tiny}, tmp_path / "next", from_model=run.model)
    assert not (tmp_path / "next" / "model.safetensors").exists()
    noise = {f"x{n}": np.random.default_rng(n).normal(size=40) for n in range(12)}
    alone = fit({"tiny": tiny.with_columns(**noise)}, tmp_path / "alone")
    assert any("coefficients without them" in said for said in alone.metrics["notices"])
    assert set(read_model_file(alone.model).tensors) == {"parameters", "covariance"}
    with pytest.raises(InputError, match=r"coefficients without the sums.*too few patients"):
        fit(hospital("h000"), tmp_path / "next", from_model=alone.model)


def test_a_category_that_is_rare_at_each_site_has_its_term():
    rare = pl.int_range(pl.len()).over("site") < 2
    rows = cohort(1500, sites=30).with_columns(
        stage=pl.when(rare).then(pl.lit("iv")).otherwise("stage"),
        label=(pl.col("label") == 1) | rare,
    )
    terms = {entry["term"]: entry["lower"] for entry in fit(rows).metrics["coefficients"]}
    assert terms["stage=iv"] > 1


def test_a_wrong_code_of_a_binary_variable_is_told_and_held_to_its_limits(run, caplog):
    found = risks(run, EXPORT[[0] * 3].with_columns(smoker=pl.Series([0, 1, 9])))
    assert found[0] < found[1] == found[2]
    assert "1 value(s) of smoker lie outside 0 to 1" in caplog.text


def test_recalibrating_at_its_own_sites_leaves_the_equation(run):
    again = secondsite.recalibrate(run.model, EXPORT, resamples=0)
    np.testing.assert_array_equal(risks(again), risks(run))


def test_the_report_shows_each_effect(tmp_path):
    name = "<b>$x$"
    drawn = fit(EXPORT.rename({"smoker": name}), tmp_path)
    figures = [path.read_text() for path in sorted((tmp_path / "figures").glob("effect_*.svg"))]
    assert len(figures) == 4  # three curves, and the category with the yes-or-no predictor
    assert ">age<" in figures[0]
    assert all(f">{n}<" in figures[3] for n in ("stage: iii vs i", "&lt;b&gt;$x$: 1 vs 0"))
    assert name not in drawn.report.read_text()
    (row,) = (entry for entry in table(tmp_path, "coefficients") if entry["Term"] == "stage=iii")
    assert float(row["Odds ratio"]) == pytest.approx(np.exp(float(row["Coefficient"])), rel=1e-3)


IST = ["RDELAY", "RCONSC", "SEX", "AGE", "RSLEEP", "RATRIAL", "RCT", "RVISINF", "RHEP24", "RASP3"]
IST += ["RSBP", *(f"RDEF{n}" for n in range(1, 9)), "STYPE", "RXASP", "RXHEP"]


@pytest.mark.usefixtures("undrawn")
def test_hospitals_of_the_stroke_trial_give_the_pooled_fit(real_data, tmp_path):
    rows = pl.read_csv(
        real_data / "cohorts" / "ist.csv.gz", encoding="utf8-lossy", infer_schema_length=None
    )
    died = pl.when(pl.col("OCCODE").is_between(1, 4)).then(pl.col("OCCODE") == 1).cast(int)
    rows = rows.select(*IST, site="HOSPNUM", label=died).filter(pl.col("site") < 100)
    relay = fit(rows, tmp_path, penalty=1)
    assert rows["site"].n_unique() > 50
    train = rows.drop_nulls("label")
    assert_equals_an_independent_fit(relay, train, train["label"].to_numpy())
    assert relay.metrics["overall"]["auroc"]["value"] > 0.78
