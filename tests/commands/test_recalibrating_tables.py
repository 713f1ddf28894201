import math

import numpy as np
import polars as pl
import pytest
from builders import write
from scipy.special import expit, logit, softmax
from statsmodels.api import Logit, add_constant

from secondsite import InputError, recalibrate
from secondsite.calibration.calibrator import Spread, calibrated, refit


def predictions(patients, shift=0.8, stretch=1.0, seed=0, site="new"):
    rng = np.random.default_rng(seed)
    z = rng.normal(-1.5, 1.2, patients)
    label = 1 * (rng.random(patients) < expit(shift + stretch * z))
    return pl.DataFrame({"site": site, "label": label, "risk": expit(z)})


def test_fifty_patients_do_no_harm_on_average_if_the_update_is_shrunk():
    rng, gains = np.random.default_rng(0), []
    new = rng.normal(-1.5, 1.2, (2000, 1))
    for _ in range(300):
        shift, z = rng.normal(0, 0.3), rng.normal(-1.5, 1.2, (50, 1))
        y, truth = 1.0 * (rng.random(z.shape) < expit(z + shift)), expit(new + shift)
        fits = (
            refit("binary", y, z, np.arange(50), [Spread()]),
            refit("binary", y, z, slope=False),
        )
        losses = [
            np.mean(np.logaddexp(0, own) - truth * own)
            for own in (new, *(calibrated(new, f) for f in fits))
        ]
        gains.append(losses[0] - np.array(losses[1:]))
    shrunk, unshrunk = np.mean(gains, 0)
    assert shrunk > 0 > unshrunk


def test_many_patients_overrule_the_prior_and_no_shrink_is_maximum_likelihood(tmp_path):
    rows = predictions(20_000, 2.0, 0.5)
    wanted = Logit(rows["label"].to_numpy(), add_constant(logit(rows["risk"].to_numpy()))).fit(
        disp=0
    )
    for shrink, within in ((False, 1e-6), (True, 0.02)):
        run = recalibrate(rows, out=tmp_path / str(shrink), shrink=shrink, resamples=0)
        found = run.metrics["recalibration"]["event"]
        assert [found["intercept"], found["slope"]] == pytest.approx(wanted.params, abs=within)


def test_the_formula_gives_the_updated_risks_of_unlabelled_rows_too(tmp_path, cli):
    rows = predictions(300).with_columns(label=pl.when(pl.int_range(300) < 100).then("label"))
    path = write(tmp_path / "theirs.csv", rows.rename({"risk": "p"}))
    code, printed, _ = cli(
        "recalibrate", path, "--risk", "p", "--out", tmp_path / "run", "--resamples", 0
    )
    assert code == 0
    formula = " ".join(printed.split()).partition("updated risk = ")[2].partition(". ")[0]
    found = pl.read_csv(tmp_path / "run/predictions.csv")
    by_formula = [eval(formula, {"exp": math.exp, "ln": math.log, "risk": p}) for p in rows["risk"]]
    np.testing.assert_allclose(found["risk"], by_formula, atol=1e-5)
    np.testing.assert_allclose(found["original_risk"], rows["risk"])
    assert found["risk"].mean() > rows["risk"].mean()

    labelled, others = rows.head(100), rows.tail(200).drop("label")
    apart = recalibrate(others, labelled, tmp_path / "apart", resamples=0)
    np.testing.assert_allclose(apart.predictions["risk"], found["risk"].tail(200), atol=1e-7)


def test_the_report_does_not_judge_an_update_on_its_own_rows(tmp_path):
    run = recalibrate(predictions(80), out=tmp_path, shrink=False, resamples=0)
    assert run.predictions["risk"].sum() == pytest.approx(run.predictions["label"].sum())
    assert abs(run.metrics["sites"]["new"]["slope"]["value"] - 1) > 0.02


def test_updated_sites_give_the_gain_and_no_prediction_for_a_new_one(tmp_path):
    rows = pl.concat(predictions(200, (-1) ** n, seed=n, site=f"h{n}") for n in range(6))
    run = recalibrate(rows, out=tmp_path / "run", resamples=100)
    assert run.metrics["across_sites"]["observed_expected"]["value"] is None
    assert run.metrics["overall_comparison"]["difference"]["log_loss"]["upper"] < -0.02
    assert "changes the log loss by -0.0" in run.summary[-1]
    with pytest.raises(InputError, match="several sites and no labels"):
        recalibrate(rows.drop("label"), rows.filter(site="h0"), tmp_path / "other")


def test_sites_that_differ_more_allow_a_larger_update(tmp_path):
    shifts = []
    for spread in (0.0, 1.0):
        others = [predictions(800, spread * (-1) ** n, seed=n + 1, site=f"h{n}") for n in range(10)]
        rows = pl.concat([predictions(50), *others])
        run = recalibrate(rows, "new", tmp_path / str(spread), intercept_only=True, resamples=0)
        assert set(run.predictions["site"]) == {"new"}
        shifts.append(run.metrics["recalibration"]["event"]["intercept"])
    assert 0 < 2 * shifts[0] < shifts[1]
    with pytest.raises(InputError, match="Did you mean 'new'"):
        recalibrate(rows, "neww", tmp_path / "wrong")


def test_classes_are_updated_together(tmp_path):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(3000, 3))
    label = (z + np.array([1, 0, 0]) + rng.gumbel(size=z.shape)).argmax(1)
    rows = pl.DataFrame(softmax(z, 1), ["risk_0", "risk_1", "risk_2"]).with_columns(label=label)
    risks = recalibrate(rows, out=tmp_path, resamples=0).predictions.select("^risk_.*$").to_numpy()
    np.testing.assert_allclose(risks, softmax(z + np.array([1, 0, 0]), 1), atol=0.05)
