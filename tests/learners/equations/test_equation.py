"""An equation's file and its risks, against literal formulas."""

import math

import numpy as np
import pytest
from scipy.special import expit

from secondsite import InputError
from secondsite.learners.equations.file import equation_as_toml, equation_from_toml

LOGISTIC = """
intercept = -7.6
[terms]
age = 0.075
"log(pulse)" = 0.2
"Killip == 'II'" = 0.8
"sysbp < 100" = 1.0
"""
COX = """
title = "A \\"quoted\\" <b>title</b>\\u001b\\n"
horizon = "10y"
mean_linear_predictor = 0.4
covariance = [[0.04, 0.001, 0], [0.001, 0.0001, 0], [0, 0, 0.01]]
[baseline_survival]
5y = 0.95
10y = 0.88
[terms]
"age - 60" = 0.05
"smoker == 'yes'" = 0.6
[predictors.age]
unit = "years"
range = [30, 74]
missing = 50
[[validations]]
role = "external"
sites = 1
names = ["east"]
patients = 400
events = "<11"
auroc = { value = 0.7, lower = 0.6, upper = 0.8 }
observed_expected = { value = 1.1 }
slope = { reason = "withheld" }
"""
HAZARDS = """
horizon = 2
time_unit = "years"
[terms]
"grade == 'high'" = 0.7
[predictors.grade]
levels = ["low", "high"]
missing = { high = 0.25 }
[hazards]
intercept = -1
[hazards.competing]
intercept = -2
"""


def test_logistic_risks_are_the_formulas_and_a_row_without_a_value_has_none():
    risks = equation_from_toml(LOGISTIC).risks(
        {
            "AGE": [70, 50, None, 50, 50],
            "pulse": [80, 60, 60, 0, 60],
            "Killip": ["ii", "I", "I", "I", None],
            "sysbp": [99, 100, 100, 100, 100],
        }
    )
    wanted = expit([-7.6 + 5.25 + 0.2 * math.log(80) + 1.8, -7.6 + 3.75 + 0.2 * math.log(60)])
    np.testing.assert_allclose(risks, [*wanted, np.nan, np.nan, np.nan], rtol=1e-12)


def test_cox_risks_at_each_horizon():
    equation, patients = equation_from_toml(COX), {"age": [70, None, 70], "smoker": [1, 0, 2]}
    ratios = np.exp([0.5 + 0.6 - 0.4, -0.5 - 0.4, np.nan])
    np.testing.assert_allclose(equation.risks(patients), 1 - 0.88**ratios, rtol=1e-12)
    np.testing.assert_allclose(equation.risks(patients, 5 * 8766), 1 - 0.95**ratios, rtol=1e-12)


def test_hazards_with_a_competing_event():
    risks = equation_from_toml(HAZARDS).risks({"grade": ["low", "high", None, "other"]})
    event = np.exp(-1 + 0.7 * np.array([0, 1, 0.25, np.nan]))
    either = event + math.exp(-2)
    np.testing.assert_allclose(risks, event / either * (1 - np.exp(-either)), rtol=1e-12)


@pytest.mark.parametrize("text", [LOGISTIC, COX, HAZARDS])
def test_the_file_gives_the_same_equation_back(text):
    equation = equation_from_toml(text)
    assert equation_from_toml(equation_as_toml(equation)) == equation


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LOGISTIC.replace("intercept", "intercpt"), "Did you mean 'intercept'"),
        (LOGISTIC.replace("-7.6", "nan"), "intercept: input should be a finite"),
        (LOGISTIC.replace("0.075", "true"), "terms.age: input should be a valid number"),
        (LOGISTIC.replace("intercept = -7.6", "") + "intercept = 1", "above \\[terms\\]"),
        (LOGISTIC.replace("intercept = -7.6", ""), "give an intercept"),
        (LOGISTIC + "log(age) = 1", "goes in quotes"),
        (LOGISTIC + "sys.bp = 1", "has a dot in quotes"),
        (LOGISTIC + '"ln(age)" = 1', "no function 'ln'"),
        (LOGISTIC + '"(AGE)" = 1', "twice"),
        (LOGISTIC + "Killip = 1", "Killip is a category"),
        (LOGISTIC + "[predictors.agee]", "Did you mean 'age'"),
        (LOGISTIC + "[predictors.age]\nunits = 'y'", "Did you mean 'unit'"),
        (LOGISTIC + "[predictors.age]\nmissing = 'old'", "must be one"),
        (LOGISTIC + "[predictors.Killip]\nlevels = ['1', '2']", "'II' is not among the levels"),
        (LOGISTIC + f'"{"age + " * 400}1" = 1', "at most 2000 characters"),
        (COX.replace("0.88", "88"), "baseline_survival.10y: input should be less than 1"),
        (COX.replace("0.88", "0.99"), "never rise"),
        (COX.replace('"10y"', '"7y"'), "lacks the horizon"),
        (COX.replace('"10y"', '"6m"'), "6 minutes or 6 months"),
        (COX.replace('horizon = "10y"', ""), "needs the time"),
        (COX.replace("[0.001, 0.0001", "[0.002, 0.0001"), "not symmetric"),
        (HAZARDS.replace("= -1", "= -1\nstarts = [0, 0.5]"), "one step fewer"),
        (LOGISTIC + "a." * 1000 + "b = 1", "too many dots"),
        ('data = "cohort.csv"', "describes a site"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_a_wrong_file_is_refused_with_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        equation_from_toml(text)
