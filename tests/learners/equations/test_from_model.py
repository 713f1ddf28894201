"""A regression's equation gives the regression's own risks, from the text of its file."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import secondsite
from secondsite import InputError, Regression, describe_site
from secondsite.learners.equations.file import equation_as_toml
from secondsite.learners.equations.from_model import equation_of
from secondsite.learners.registry import load
from secondsite.metrics.calibration import Calibration

STORED = Path(__file__).parents[2] / "release"
FORMULA = "rcs(age, 4) + log(`creat (mg)`) + smoker * C(Killip, ref='II')"


def cohort(seed, followed, levels=("I", "II", "III")):
    rng, size = np.random.default_rng(seed), 600
    age, creatinine, smoker = (
        rng.normal(65, 10, size),
        rng.lognormal(0, 0.3, size),
        rng.random(size) < 0.4,
    )
    killip = rng.choice(levels, size)
    event = rng.exponential(np.exp(-(age - 65) / 15 - (killip == "III") - smoker / 2))
    other, lost = rng.exponential(3, size), rng.uniform(0.2, 4, size)
    time = np.min([event, other, lost], axis=0)
    frame = pl.DataFrame(
        {
            "years": age,
            "creat (mg)": creatinine,
            "smoker": np.where(smoker, "yes", "no"),
            "Killip": killip,
        }
    )
    frame = frame.select(column.set(pl.Series(rng.random(size) < 0.1), None) for column in frame)
    settings = {"name": f"site {seed}", "rename": {"years": "age"}} if not seed else {}
    if not followed:
        return describe_site(frame.with_columns(label=(event < 0.5).astype(int)), **settings)
    label = np.select([time == event, time == other], [1, 2])
    settings |= {"columns": {"follow_up": "t"}, "time_unit": "years", "horizon": "1y"}
    return describe_site(frame.with_columns(t=time, label=label), competing=2, **settings)


def assert_same_risks(model, site, folder, **options):
    (path := folder / "model.toml").write_text(
        equation_as_toml(equation_of(load(model, "cpu"))), "utf-8"
    )
    ours, theirs = (secondsite.predict(m, site, **options).predictions for m in (path, model))
    assert theirs["risk"].std() > 0.01
    np.testing.assert_allclose(ours["risk"], theirs["risk"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("followed", [False, True])
@pytest.mark.parametrize("formula", [None, FORMULA])
def test_the_same_risks_with_blanks_unknown_levels_and_a_calibration(tmp_path, formula, followed):
    learner = Regression(formula=formula).fit(cohort(0, followed))
    new = cohort(1, followed, ("I", "II", "III", "IV"))
    assert_same_risks(learner, new, tmp_path)
    learner.model_.card = replace(learner.model_.card, calibration=(Calibration(-0.3, 0.8),))
    assert_same_risks(learner, new, tmp_path)
    if followed:
        assert_same_risks(learner, new, tmp_path, horizon="18mo")
    equation = equation_of(learner.model_)
    assert set(equation.predictor("killip").levels) == {"I", "II", "III"}
    assert len(equation.covariance) == len(learner.model_.parameters)


@pytest.mark.parametrize(
    ("model", "site"),
    [
        ("version1-tables/cohort-regression.safetensors", "version1-tables/cohort.toml"),
        ("version2/censored-regression.safetensors", "version1-follow-up/cohort.toml"),
    ],
)
def test_an_old_file_has_an_equation(tmp_path, model, site):
    assert_same_risks(STORED / model, STORED / site, tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [("regression", "stay's past"), ("trees", "no equation")]
)
def test_other_models_have_none(name, message):
    with pytest.raises(InputError, match=message):
        equation_of(load(STORED / f"version1-tables/{name}.safetensors", "cpu"))
