"""A formula's fit, against statsmodels with the same terms."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit
from statsmodels.duration.hazard_regression import PHReg

import secondsite
from secondsite import InputError, Regression
from secondsite.learners.regression.formula import parse_formula
from secondsite.report.regression import regression_supplement

pytestmark = pytest.mark.usefixtures("undrawn")


def patients(count=1500, seed=0):
    rng = np.random.default_rng(seed)
    rows = pl.DataFrame(
        {
            "age": rng.normal(65, 11, count).round(),
            "creat": np.exp(rng.normal(0, 0.4, count)).round(2),
            "platelets": rng.normal(250_000, 60_000, count).round(-3),
            "sex": rng.choice(["F", "M"], count, p=[0.4, 0.6]),
            "Killip": rng.choice(["I", "II", "III"], count, p=[0.3, 0.5, 0.2]),
            "smoker": rng.binomial(1, 0.7, count),
        }
    )
    logit = ((rows["age"] - 60) / 15) ** 2 / 2 + rows["creat"].log() + (rows["Killip"] == "III") - 2
    return rows.with_columns(label=(rng.random(count) < expit(logit.to_numpy())).astype(int))


ROWS = patients()


def fitted(formula, rows=ROWS, **settings):
    """The fit to every row, and what its report would add to metrics.json."""
    learner = Regression(formula=formula, **{"penalty": 0} | settings)
    learner.fit(rows.drop("label"), rows["label"])
    return learner, regression_supplement(learner.model_).metrics


def rcs(x, knots):
    """Harrell's restricted cubic spline, as rms writes it."""
    *inner, b, c = knots
    cube = lambda t: np.maximum(x - t, 0) ** 3  # noqa: E731
    bends = (cube(t) - cube(b) * (c - t) / (c - b) + cube(c) * (b - t) / (c - b) for t in inner)
    return np.column_stack([x, *(bend / (c - knots[0]) ** 2 for bend in bends)])


def peer(formula, rows=ROWS):
    frame = pd.DataFrame(rows.to_dict(as_series=False))
    return smf.logit(f"label ~ {formula}", frame).fit(disp=0, tol=1e-12)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("label ~ age + platelets + smoker + Killip", "age + platelets + smoker + Killip"),
        (
            "rcs(age, [50, 60, 70, 80]) + log(creat) + sex * C(Killip, ref='II')",
            "rcs(age, [50, 60, 70, 80]) + np.log(creat) + sex * C(Killip, Treatment('II'))",
        ),
        ("AGE + I(age^2) + (creat > 1.1)", "age + I(age**2) + I(creat > 1.1)"),
        ("rcs(age, c(50, 65, 80)) * sex", "rcs(age, [50, 65, 80]) * sex"),
        ("rcs(log(creat), knots=[-0.5, 0, 0.5])", "rcs(np.log(creat), [-0.5, 0, 0.5])"),
        ("(age + creat + smoker)^2 - age:creat", "(age + creat + smoker)**2 - age:creat"),
        ("sex + age:sex", "sex + age:sex"),
        ("smoker + I(Killip in ('II', 'III'))", "smoker + I(Killip != 'I')"),
    ],
)
def test_with_no_penalty_it_equals_statsmodels(ours, theirs):
    (learner, metrics), other = fitted(ours), peer(theirs)
    found = sorted((term["value"], term["standard_error"]) for term in metrics["coefficients"])
    np.testing.assert_allclose(found, sorted(zip(other.params, other.bse, strict=True)), rtol=2e-5)
    risks = learner.predict_proba(ROWS.drop("label"))[:, 1]
    np.testing.assert_allclose(risks, other.predict(), atol=1e-6)


def test_the_tests_and_the_ratio_between_quartiles_equal_statsmodels():
    _, metrics = fitted("rcs(age, 4) * sex + Killip + creat + I(creat^2)")
    (age,) = (one for one in metrics["predictors"] if one["feature"] == "age")
    assert age["knots"] == pytest.approx(np.quantile(ROWS["age"], [0.05, 0.35, 0.65, 0.95]), abs=1)
    assert age["quartiles"] == pytest.approx(np.quantile(ROWS["age"], [0.25, 0.75]), abs=1)
    other = peer(f"rcs(age, {age['knots']}) * sex + Killip + creat + I(creat**2)")
    has = {
        ("age", "overall"): lambda name: "age" in name,
        ("age", "non-linearity"): lambda name: "[1]" in name or "[2]" in name,
        ("sex", "overall"): lambda name: "sex" in name,
        ("age:sex", "interaction"): lambda name: ":" in name,
        ("Killip", "overall"): lambda name: "Killip" in name,
        ("creat", "overall"): lambda name: "creat" in name,
        ("creat", "non-linearity"): lambda name: "**" in name,
    }
    tests = {(test.predictor, test.of): test for test in metrics["tests"]}
    assert tests.keys() == has.keys()
    for key, test in tests.items():
        rows = np.eye(len(other.params))[[*map(has[key], other.params.index)]]
        wald = other.wald_test(rows, scalar=True)
        expected = wald.statistic, len(rows), wald.pvalue
        assert (test.chi_squared, test.degrees, test.p) == pytest.approx(expected, rel=1e-4)
    change = np.zeros(len(other.params))
    line = [name.startswith("rcs") and ":" not in name for name in other.params.index]
    change[line] = np.diff(rcs(np.array(age["quartiles"]), age["knots"]), axis=0)[0]
    contrast = other.t_test(change)
    (effect,) = (one for one in metrics["effects"] if one["predictor"] == "age")
    expected = np.exp([*contrast.effect, *contrast.conf_int()[0]])
    assert [effect["value"], effect["lower"], effect["upper"]] == pytest.approx(expected, rel=1e-5)


def test_shrinkage_leaves_the_tests_their_size_and_their_power():
    """Platelets, sex and smoking have no effect."""
    each = [fitted(None, patients(300, seed), penalty="auto")[1]["tests"] for seed in range(40)]
    null = [t.p for tests in each for t in tests if t.predictor in ("platelets", "sex", "smoker")]
    assert np.histogram(null, [0, 0.1, 0.5, 1])[0] / len(null) == pytest.approx(
        [0.1, 0.4, 0.5], abs=0.08
    )
    free = [fitted(None, patients(300, seed))[1]["tests"] for seed in range(8)]
    shrunk, unshrunk = (
        [t.chi_squared for tests in fits[:8] for t in tests if t.predictor == "age"]
        for fits in (each, free)
    )
    assert np.mean(shrunk) == pytest.approx(np.mean(unshrunk), rel=0.15)


def test_the_dot_is_every_other_predictor_in_its_default_form():
    terms = [term["term"] for term in fitted("age + . - platelets")[1]["coefficients"]]
    assert terms == [
        *("Intercept", "age", "creat", "creat'", "creat''"),
        *("Killip=i", "Killip=iii", "sex=f", "smoker"),
    ]


def test_a_run_spells_the_levels_and_its_file_keeps_the_formula(tmp_path):
    formula = "log(creat) + sex * C(Killip, ref='II')"
    run = secondsite.train_regression(ROWS, tmp_path, formula=formula, resamples=0)
    assert [term["term"] for term in run.metrics["coefficients"]] == [
        *("Intercept", "log(creat)", "sex=M", "Killip=I", "Killip=III"),
        *("sex=M:Killip=I", "sex=M:Killip=III"),
    ]
    assert secondsite.load(run.model).formula == formula
    zero = ROWS[:20].with_columns(creat=0)
    with pytest.raises(InputError, match=r"log\(creat\) has no value for some patients"):
        secondsite.predict(run.model, zero)
    with pytest.raises(InputError, match=r"log\(creat\) has no value for some patients"):
        run.learner.predict_proba(zero)
    with pytest.raises(InputError, match="brings its own `formula`"):
        secondsite.train_regression(patients(seed=1), from_model=run, formula="age")


def test_what_a_formula_says_of_a_column_beats_every_guess():
    grade = pl.col("Killip").replace_strict({"I": 1, "II": 2, "III": 10})
    rows = ROWS.with_columns(grade=grade, bed_id=pl.col("smoker"), leak=pl.col("label"))
    formula, expected = "C(grade) + bed_id", peer("Killip + smoker").params
    run = secondsite.train_regression(rows, formula=formula, penalty=0, resamples=0)
    for metrics in (run.metrics, fitted(formula, rows)[1]):
        found = {term["term"]: term["value"] for term in metrics["coefficients"]}
        assert list(found) == ["Intercept", "grade=2", "grade=10", "bed_id"]
        np.testing.assert_allclose([*found.values()], expected, rtol=1e-5)
    np.testing.assert_allclose(
        secondsite.predict(run, rows).predictions["risk"], peer("Killip + smoker").predict(), 1e-5
    )
    with pytest.raises(InputError, match="leak"):
        secondsite.crossvalidate(
            Regression(formula=formula), [rows[:700], rows[700:]], against="regression"
        )


def effects_of(metrics):
    return {
        (e["predictor"], e["contrast"]): [e["value"], e["lower"], e["upper"]]
        for e in metrics["effects"]
    }


def test_an_effect_in_an_interaction_is_the_same_however_that_is_written():
    nested, crossed = (effects_of(fitted(f)[1]) for f in ("sex + sex:age", "sex * age"))
    assert nested.keys() == crossed.keys()
    for key, ends in crossed.items():
        assert nested[key] == pytest.approx(ends, rel=1e-5)
    assert effects_of(fitted("smoker + I(age > 85)")[1]).keys() == {("smoker", "1 vs 0")}


def test_a_blank_counts_as_a_share_of_a_code():
    rows = ROWS.with_columns(smoker=pl.when(pl.int_range(pl.len()) % 4 > 0).then("smoker"))
    line, *codes = (
        fitted(f"age + {term}", rows)[0].predict_proba(rows.drop("label"))
        for term in ("smoker", "I(smoker == 'yes')", "I(smoker != 1)")
    )
    np.testing.assert_allclose(codes, [line, line], atol=1e-7)


def test_intervals_stay_near_the_exact_ones_if_the_file_cannot_have_the_sums(monkeypatch):
    formula = "age + platelets + I(platelets / age) + sex * creat"
    exact = effects_of(fitted(formula)[1])
    monkeypatch.setattr("secondsite.learners.regression.fit.fewest_patients", lambda _: 10**6)
    learner, metrics = fitted(formula)
    assert learner.model_.inference.approximate
    for key, ends in effects_of(metrics).items():
        assert ends == pytest.approx(exact[key], rel=0.03)


@pytest.mark.parametrize("formula", ["age + Killip", "Killip:age", "age + sex:Killip"])
def test_a_rare_level_is_not_named_wherever_it_stands(formula):
    rare = pl.when(pl.int_range(pl.len()) < 9).then(pl.lit("aardvark")).otherwise("Killip")
    assert "aardvark" not in str(fitted(formula, ROWS.with_columns(Killip=rare), penalty=1)[1])


def test_an_interaction_with_a_year_leaves_each_variable_its_own_importance():
    rows = ROWS.with_columns(year=2010 + pl.int_range(pl.len()) % 10)
    learner = fitted("year * sex + creat", rows)[0]
    explained = secondsite.explain(learner, rows)
    assert explained.importance["variable"][0] == "creat"


def test_a_term_for_being_missing_leaves_the_test_of_its_variable_alone():
    rows = ROWS.with_columns(Killip=pl.when(pl.int_range(pl.len()) % 9 > 0).then("Killip"))
    (test,) = fitted("Killip + missing(Killip)", rows)[1]["tests"]
    assert (test.predictor, test.degrees, test.p < 0.001) == ("Killip", 2, True)
    with pytest.raises(InputError, match="no value is missing"):
        fitted("age + missing(Killip)", rows, imputations=2)


def test_the_dot_keeps_the_main_effects_of_an_interaction():
    assert parse_formula(". + age:sex - creat").terms == (("age",), ("sex",), ("age", "sex"))
    assert parse_formula(". - age:sex").variables == []


def test_a_category_with_no_competing_event_needs_no_penalty():
    time = np.random.default_rng(0).exponential(2, len(ROWS))
    competes = (pl.col("smoker") == 1) & (pl.int_range(pl.len()) % 5 == 0)
    rows = ROWS.with_columns(follow_up=time, label=pl.when(competes).then(2).otherwise("label"))
    site = secondsite.describe_site(
        rows, horizon=2, competing=[2], columns={"follow_up": "follow_up"}
    )
    cox = PHReg(
        time, rows.select("age", "smoker").to_numpy(), (rows["label"] == 1).to_numpy()
    ).fit()
    found = Regression(formula="age + smoker", penalty=0).fit(site).model_.coefficients[1:]
    np.testing.assert_allclose((found - cox.params) / cox.bse, 0, atol=0.1)


def test_onnx_has_the_terms_and_the_imputation(tmp_path):
    formula = (
        "rcs(age, 3) * Killip + log2(creat) + I(smoker != 1 or not sex == 'F') + missing(age)"
        "+ clip(platelets / 1000, 150, 300)"
    )
    rows = ROWS.with_columns(age=pl.when(pl.int_range(pl.len()) % 9 > 0).then("age"))
    assert secondsite.export(fitted(formula, rows)[0], tmp_path / "m.onnx").largest_gap < 1e-6


def test_a_column_that_others_add_up_to_is_left_out_and_separation_is_refused():
    learner, metrics = fitted("age + I(2 * age) + smoker")
    assert [term["term"] for term in metrics["coefficients"]] == ["Intercept", "age", "smoker"]
    assert any("(2 * age)" in text for text in learner.notices_)
    rows = ROWS.with_columns(label=pl.col("label") * (pl.col("Killip") != "II"))
    with pytest.raises(InputError, match="Probably Killip separates"):
        fitted("age + Killip", rows)


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        ("agee", "Did you mean 'age'"),
        ("age^2", r"I\(age\^2\)"),
        ("age - 1", "intercept stays"),
        ("0 + age", "intercept always stays"),
        ("log(sex)", "sex is a category"),
        ("C(Killip, ref='IV')", "no level 'IV'"),
        ("I(Killip == 'V')", "no level 'V'"),
        ("log(age - 60)", "no value for some training patients"),
        ("rcs(smoker, 4)", "too few different values"),
        ("rcs(Killip, 4)", "Killip is a category"),
        ("rcs(age, 2)", "3 to 7 knots"),
        ("age * .", "interaction"),
        ("__import__('os')", "no function"),
        ("", "ends too early"),
        ("*".join(f"x{n}" for n in range(30)), "over 2,000 terms"),
    ],
    ids=lambda text: text[:20],
)
def test_a_formula_that_cannot_be_used_is_refused_with_its_cause(formula, cause):
    with pytest.raises(InputError, match=cause):
        fitted(formula, ROWS[:300])


@pytest.mark.parametrize("text", ["a*b*c - a:c", "(a+b+c+d)^3", "a + b:(c + d)", "(a+b)*(c+d) - b"])
def test_the_terms_are_those_of_formulaic(text):
    from formulaic import Formula

    theirs = {frozenset(map(str, term.factors)) for term in Formula(text)} - {frozenset("1")}
    assert set(map(frozenset, parse_formula(text).terms)) == theirs
