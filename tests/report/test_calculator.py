"""The calculator in a real browser, against `predict` and against literal formulas."""

import math

import numpy as np
import polars as pl
import pytest
from builders import cohort, write
from scipy.special import expit, logit

import secondsite
from secondsite.errors import InputError
from secondsite.learners.regression import expressions

# Fills in the form for each patient as a user would, and returns what the result then holds.
ENTER = """patients => patients.map(patient => {
  for (const [name, value] of Object.entries(patient)) {
    const input = document.getElementsByName(name)[0];
    if (!input) continue;
    const unknown = input.parentElement.querySelector("[type=checkbox]");
    if (unknown) unknown.checked = value === null;
    const is = ({text}) => text === String(value ?? "Not known") || text.endsWith(`(${value})`);
    input.value = input.options ? [...input.options].find(is).value : value ?? "";
    input.dispatchEvent(new Event("input", {bubbles: true}));
  }
  const {risk, lower, upper} = document.getElementById("result").dataset;
  return [risk, lower, upper].map(Number);
})"""
Z = 1.959963984540054
EVERY_OPERATION = """
intercept = -2
[terms]
"spline(age, 50, 50, 65, 80) - clip(age, 55, 70) / 3" = 0.05
"log(marker) * (stage in ('ii', 'iii')) + sqrt(marker) + log2(age) - log10(age)" = 0.2
"exp(-abs(pressure - 130) / 50) + min(age, 60) ^ 2 / max(pressure, 120) / 30" = 0.3
"marker > 1.1 or not (age <= 60 and pressure >= 130)" = 0.4
"(marker == 1.1) + 2 * (marker < 1.1) + (age != 65)" = -0.3
"missing(marker) - (smoker == 'yes')" = 0.5
[predictors.marker]
missing = 1.1
"""
PLAIN = """
covariance = [[0.09], [-0.001, 0.00002], [0.001, 0, 0.01]]
[terms]
age = 0.03
"log(marker)" = 0.4
"""
LOGISTIC, COX = f"intercept = -3\n{PLAIN}", f'baseline_survival = 0.98\nhorizon = "5y"\n{PLAIN}'


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page(viewport={"width": 320, "height": 640})


@pytest.fixture
def opened(tab, tmp_path):
    """Opens a model's calculator, which must raise no error and request nothing but itself."""
    events, path = [], tmp_path / "calculator.html"

    def note(event):
        events.append(getattr(event, "url", event))

    def open_calculator(model):
        if isinstance(model, str):
            model = write(tmp_path / "equation.toml", model)
        tab.goto(secondsite.export(model, path, force=True).path.as_uri())
        return tab

    for kind in (kinds := ("request", "console", "pageerror", "dialog")):
        tab.on(kind, note)
    yield open_calculator
    for kind in kinds:
        tab.remove_listener(kind, note)
    assert set(events) == {path.as_uri()}


def assert_as_predict(page, model, patients):
    expected = secondsite.predict(model, patients).predictions["risk"].to_numpy()
    found = np.array(page.evaluate(ENTER, patients.to_dicts()), float)
    assert expected.std() > 0.02
    np.testing.assert_allclose(found[:, 0], expected, rtol=0, atol=1e-6, equal_nan=False)
    return found


def with_blanks(table):
    rng, names = np.random.default_rng(1), ("age", "pressure", "stage", "smoker")
    return table.with_columns(
        pl.when(pl.Series(rng.random(len(table)) > 0.2)).then(name) for name in names
    )


def test_every_operation_gives_the_risks_of_predict(opened, tmp_path):
    page, trees = opened(EVERY_OPERATION), EVERY_OPERATION.split('"')[1::2]
    used = {one.op for text in trees for one in expressions.parse(text).walk()}
    assert used >= {*expressions.FUNCTIONS, *expressions.COMPARISONS, *expressions._OPERATORS}
    patients = cohort(60, 1).drop("site", "label").with_columns(pl.col("marker").round(1) + 0.1)
    patients = patients.with_columns(pl.col("marker").round(1))
    assert {1.1, None} < set(patients["marker"])
    entered = patients.with_columns(pl.col("stage").replace("i", "Other"))
    assert np.isnan(assert_as_predict(page, tmp_path / "equation.toml", entered)[:, 1:]).all()
    assert "no confidence interval" in page.inner_text("#result")
    page.evaluate(ENTER, [{"stage": "ii"}])
    assert "stage: ii, against Other" in page.inner_text("#moves")
    assert "has not been validated" in page.inner_text("main")


@pytest.mark.parametrize("equation", [LOGISTIC, COX], ids=["logistic", "Cox"])
def test_the_interval_and_what_moves_the_risk_follow_the_formulas(opened, tmp_path, equation):
    def risk(age, marker, errors=0):
        x = np.array([1, age, math.log(marker)])
        covariance = np.array([[0.09, -0.001, 0.001], [-0.001, 0.00002, 0], [0.001, 0, 0.01]])
        linear = x[1:] @ [0.03, 0.4] + errors * math.sqrt(x @ covariance @ x)
        return expit(linear - 3) if equation == LOGISTIC else 1 - 0.98 ** math.exp(linear)

    page = opened(f"{equation}[predictors.age]\nrange = [20, 100]")
    patients = pl.DataFrame({"age": [30, 90], "marker": [0.5, 4.0]})
    found = assert_as_predict(page, tmp_path / "equation.toml", patients)
    expected = [[risk(*row, errors) for errors in (0, -Z, Z)] for row in patients.rows()]
    np.testing.assert_allclose(found, expected, atol=1e-8)
    assert "{:.1%} to {:.1%}".format(*expected[1][1:]) in page.inner_text("#result")
    assert ("within 5 years" in page.inner_text("#result")) == (equation == COX)
    assert page.locator("#moves li").all_text_contents() == [
        f"age: 90, against 60 +{100 * (risk(90, 4) - risk(60, 4)):.1f}",
        f"marker: 4, against 3 +{100 * (risk(90, 4) - risk(90, 3)):.1f}",
    ]


def test_a_number_with_a_cut_off_is_compared_with_the_other_side_of_it(opened):
    page = opened('intercept = 0\n[terms]\n"sysbp < 100" = 1')
    for value, line in ((80, "against 100 +23.1"), (140, "against 99 −23.1")):
        page.evaluate(ENTER, [{"sysbp": value}])
        assert page.text_content("#moves") == f"sysbp: {value}, {line}"


def test_an_impossible_value_is_refused_and_leaves_no_risk(opened):
    page, good = opened(LOGISTIC), {"age": "70", "marker": "1.5"}
    assert "fill in age and 1 more" in page.inner_text("#result")
    wrong = [{"age": text} for text in ("-1", "126", "", "7O", "70 years", "0x46", "7 0", "10²")]
    wrong += [{"marker": text} for text in ("0", "-2", "1,500", "1,5,0", "1.500,5", "1e39", "NaN")]
    risks = np.array(page.evaluate(ENTER, [x for one in wrong for x in (good, one)]), float)
    assert np.isfinite(risks[::2]).all()
    assert np.isnan(risks[1::2]).all()
    same = [good | {"marker": text} for text in ("1,5", " 1.500 ", "+15e-1", "1,5000")]
    assert page.evaluate(ENTER, same) == [risks[0].tolist()] * 4
    page.get_by_label("marker").fill("0")
    assert "log(marker) has no value" in page.inner_text("form")
    assert page.locator("[aria-invalid=true]").get_attribute("name") == "marker"
    assert "%" not in page.inner_text(".answer")
    page.get_by_label("marker").fill("2")
    page.get_by_label("marker").press("Enter")
    assert "%" in page.inner_text("#risk")
    page.get_by_role("button").click()
    assert "%" not in page.inner_text(".answer")


def test_text_stays_text_and_fits_a_phone(opened):
    text, long = "</script><img src=x onerror=alert(1)><!--北京", "W" * 200
    page = opened(
        f"""title = "{text}"\noutcome = "{text}"\nsource = "{text}"\nsimulated = true
        intercept = 0\n[terms]\n"`{text}` == '{text}'" = 1\n{long} = 1
        [predictors.{long}]\nunit = "{text}"\nmissing = 0
        [predictors."{text}"]\nlevels = ["{long}", "{text}"]"""
    )
    assert page.evaluate(ENTER, [{text: text, long: 1}])[0][0] == pytest.approx(expit(2))
    assert page.title() == page.inner_text("h1") == text
    assert f"{text}: {text}, against {long}" in page.inner_text("#moves")
    assert not page.locator("img").count()
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.evaluate("[...document.querySelectorAll('input, select')].every(e => e.labels[0])")
    assert page.evaluate("localStorage.length + sessionStorage.length") == 0
    policy = page.get_attribute("[http-equiv=Content-Security-Policy]", "content")
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy
    assert "Simulated data." in page.inner_text("header")
    assert "not a medical device" in page.inner_text("header")


def test_a_regression_with_a_formula_and_blanks_gives_the_risks_of_predict(opened):
    table = with_blanks(cohort(900, 1)).drop("site")
    few = table.filter(label=1).head(7).vstack(table.filter(label=0).head(40))
    few = few.with_columns(pl.col("pressure") + 0.5)
    formula = "rcs(age, 3) + log(marker + 0.1) + pressure + stage * smoker"
    run = secondsite.train("regression", table, formula=formula, external=few, resamples=0)
    page = opened(run)
    found = assert_as_predict(page, run, table.head(40).drop("label"))
    assert (np.diff(found[:, [1, 0, 2]]) > 0).all()
    assert "47 (<11)" in " ".join(page.locator("tr", has_text="External").inner_text().split())
    assert np.isnan(page.evaluate(ENTER, [{"age": -1}, {"age": 60, "marker": -0.05}])).all()
    page.evaluate(ENTER, [{"marker": None, "age": 115}])
    assert "marker is not known" in page.inner_text("#cautions")
    assert "had age outside" in page.inner_text("#cautions")


def test_recalibrated_hazards_with_a_competing_event_give_the_risks_of_predict(opened, tmp_path):
    def site(seed, factor):
        table, rng = with_blanks(cohort(700, 1, seed)).drop("site"), np.random.default_rng(seed)
        event = rng.exponential(factor * (900 - 700 * table["label"].to_numpy()))
        other, end = rng.exponential(1200, 700), rng.uniform(200, 900, 700)
        times = np.array([end, event, other])
        table = table.with_columns(label=times.argmin(0), follow_up=times.min(0))
        table.write_csv(tmp_path / f"{seed}.csv")
        keys = 'time_unit = "days"\nhorizon = 365\npositive = 1\ncompeting = 2'
        return write(tmp_path / f"{seed}.toml", f'data = "{seed}.csv"\n{keys}')

    run = secondsite.recalibrate(secondsite.Regression().fit(site(0, 1)), site(1, 2), resamples=0)
    page, patients = opened(run), with_blanks(cohort(30, 1, 2)).drop("site", "label")
    found = assert_as_predict(page, run, patients)
    assert "competing event" in page.inner_text("main")

    # The same interval from the equation's own file, with a gradient by forward differences.
    path = secondsite.export(run, tmp_path / "model.toml").path
    assert_as_predict(page, path, patients)
    equation = secondsite.learners.equations.file.read_equation(path)
    row = [
        float(patients[0, n.variable] == n.level) if hasattr(n, "level") else patients[0, n]
        for n in equation.inputs
    ]
    columns = equation.columns(np.array([row], np.float32))
    moved = equation.parameters + 1e-7 * np.eye(len(equation.parameters) + 1, k=-1)[:, :-1]
    risks = np.concatenate([equation.layout.risks(columns, p, equation.hours) for p in moved])
    linear, *others = np.log(-np.log1p(-risks))
    gradient, line = (np.array(others) - linear) / 1e-7, equation.calibration
    error = math.sqrt(gradient @ run.learner.model_.parameter_covariance @ gradient)
    ends = logit(-np.expm1(-np.exp(linear + np.array([0, -Z, Z]) * error)))
    assert abs(line.intercept) > 0.1
    np.testing.assert_allclose(found[0], expit(line.intercept + line.slope * ends), atol=1e-4)


def test_export_needs_no_extra_and_overwrites_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("secondsite.commands.export.require_extra", None)
    source = write(tmp_path / "equation.toml", LOGISTIC)
    with pytest.raises(InputError, match="exists"):
        secondsite.export(source, source)
    assert secondsite.export(source, tmp_path / "copy.TOML").description["input"] == "age, marker"
