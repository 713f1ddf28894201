import math

import numpy as np
import polars as pl
import pytest
from builders import classifier, read_site, records, unhidden, write
from scipy.special import expit, logit, softmax
from statsmodels.api import Logit, add_constant

from secondsite import InputError, predict, prune, recalibrate, train_regression
from secondsite.calibration.calibrator import Spread, calibrated, refit


@pytest.fixture(scope="module")
def trained(hospitals):
    return train_regression(hospitals[:2], external=hospitals[2], resamples=0)


@pytest.mark.parametrize("intercept_only", [False, True])
def test_it_fits_on_train_and_tune_and_is_judged_on_the_others(
    intercept_only, trained, hospitals, tmp_path, undrawn
):
    east = unhidden(write(tmp_path / "east.csv", records(hospitals[2])), tmp_path)
    run = recalibrate(
        trained,
        east,
        tmp_path / "run",
        intercept_only=intercept_only,
        by="age",
        shrink=False,
        resamples=20,
    )
    after = predict(run, east).predictions
    held_out = pl.col("id").is_in(read_site(east).parts(0)[2].ids.to_list())
    assert run.predictions["id"].equals(after.filter(held_out)["id"])
    fitted = after.filter(~held_out)
    assert fitted["risk"].sum() == pytest.approx(fitted["label"].sum())

    before = trained.predictions.filter(site="east")
    slope, intercept = np.polyfit(
        logit(before["risk"].to_numpy()), logit(after["risk"].to_numpy()), 1
    )
    assert run.metrics["recalibration"]["event"] == pytest.approx(
        {"intercept": intercept, "slope": slope}
    )
    assert (slope == pytest.approx(1)) == intercept_only
    old = before.filter(held_out)
    comparison = run.metrics["comparisons"]["east"]
    assert comparison["second"]["observed_expected"]["value"] == pytest.approx(
        old["label"].sum() / old["risk"].sum()
    )
    assert "does not count as external" in run.report.read_text()
    with pytest.raises(InputError, match="not external"):
        train_regression(hospitals[0], from_model=run, external=east)


def test_by_default_the_risks_move_part_of_the_way(trained, hospitals):
    shrunk, whole = (
        recalibrate(
            trained,
            hospitals[2],
            intercept_only=True,
            shrink=shrink,
            resamples=0,
        ).metrics["recalibration"]["event"]["intercept"]
        for shrink in (True, False)
    )
    assert 0.2 < shrunk / whole < 0.99


def test_the_alarms_of_a_model_that_was_far_off_stay_sensible(tmp_path, undrawn):
    Z, y, (weight, bias) = classifier("binary", 2000, 8)
    np.savez(site := tmp_path / "all.npz", features=Z, labels=y, weight=weight, bias=bias - 12)
    off = prune(site, out=tmp_path / "off", refit=False, resamples=0)
    assert off.metrics["threshold"] < 0.001
    run = recalibrate(off, site, resamples=0)
    measures = run.metrics["sites"]["all"]
    assert sum(measures[key]["value"] for key in ("sensitivity", "specificity")) > 1.2

    Z, y = Z[:600], y[:600]
    rare = (y == 0) | (y.cumsum() <= 15)
    np.savez(site := tmp_path / "rare.npz", features=Z[rare], labels=y[rare])
    again = recalibrate(run, site, intercept_only=True, resamples=0)
    before, after = (predict(one, site).predictions for one in (run, again))
    assert after["risk"].mean() < before["risk"].mean() / 2
    assert after["alarm"].equals(before["alarm"])
    assert again.predictions["alarm"].equals(
        before.filter(pl.col("id").is_in(again.predictions["id"].to_list()))["alarm"]
    )


def test_a_site_with_no_event_is_refused(trained, hospitals, tmp_path):
    site = write(tmp_path / "well.csv", records(hospitals[2]).with_columns(label=0))
    with pytest.raises(InputError, match="no row has the event"):
        recalibrate(trained, site)


def test_a_foreign_head_is_split_by_the_seed_as_in_prune(tmp_path, undrawn):
    Z, y, (weight, bias) = classifier("binary", 600, 8)
    np.savez(site := tmp_path / "all.npz", features=Z, labels=y, weight=weight, bias=bias)
    pruned = prune(site, out=tmp_path / "pruned", seed=3, resamples=0)
    usual, seeded = (recalibrate(site, site, seed=seed, resamples=0) for seed in (None, 3))
    assert seeded.predictions["id"].equals(pruned.predictions["id"])
    assert not seeded.predictions["id"].equals(usual.predictions["id"])
    with pytest.raises(InputError, match="Leave `seed` out"):
        recalibrate(pruned, site, seed=4)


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
            np.mean(np.logaddexp(0, z) - truth * z)
            for z in (new, *(calibrated(new, f) for f in fits))
        ]
        gains.append(losses[0] - np.array(losses[1:]))
    shrunk, unshrunk = np.mean(gains, 0)
    assert shrunk > 0 > unshrunk


def test_many_patients_overrule_the_prior_and_no_shrink_is_maximum_likelihood():
    rows = predictions(20_000, 2.0, 0.5)
    wanted = Logit(rows["label"].to_numpy(), add_constant(logit(rows["risk"].to_numpy()))).fit(
        disp=0
    )
    for shrink, within in ((False, 1e-6), (True, 0.02)):
        run = recalibrate(rows, shrink=shrink, resamples=0)
        found = run.metrics["recalibration"]["event"]
        assert [found["intercept"], found["slope"]] == pytest.approx(wanted.params, abs=within)


def test_the_formula_gives_the_updated_risks_of_unlabelled_rows_too(tmp_path, cli, undrawn):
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
    apart = recalibrate(others, labelled, resamples=0)
    np.testing.assert_allclose(apart.predictions["risk"], found["risk"].tail(200), atol=1e-7)


def test_the_report_does_not_judge_an_update_on_its_own_rows():
    run = recalibrate(predictions(80), shrink=False, resamples=0)
    assert run.predictions["risk"].sum() == pytest.approx(run.predictions["label"].sum())
    assert abs(run.metrics["sites"]["new"]["slope"]["value"] - 1) > 0.02


def test_updated_sites_give_the_gain_and_no_prediction_for_a_new_one():
    rows = pl.concat(predictions(200, (-1) ** n, seed=n, site=f"h{n}") for n in range(6))
    run = recalibrate(rows, resamples=100)
    assert run.metrics["across_sites"]["observed_expected"]["value"] is None
    assert run.metrics["overall_comparison"]["difference"]["log_loss"]["upper"] < -0.02
    assert "changes the log loss by -0.0" in run.summary[-1]
    with pytest.raises(InputError, match="several sites and no labels"):
        recalibrate(rows.drop("label"), rows.filter(site="h0"))


def test_sites_that_differ_more_allow_a_larger_update():
    shifts = []
    for spread in (0.0, 1.0):
        others = [predictions(800, spread * (-1) ** n, seed=n + 1, site=f"h{n}") for n in range(10)]
        rows = pl.concat([predictions(50), *others])
        run = recalibrate(rows, "new", intercept_only=True, resamples=0)
        assert set(run.predictions["site"]) == {"new"}
        shifts.append(run.metrics["recalibration"]["event"]["intercept"])
    assert 0 < 2 * shifts[0] < shifts[1]
    with pytest.raises(InputError, match="Did you mean 'new'"):
        recalibrate(rows, "neww")


def test_classes_are_updated_together():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(3000, 3))
    label = (z + np.array([1, 0, 0]) + rng.gumbel(size=z.shape)).argmax(1)
    rows = pl.DataFrame(softmax(z, 1), ["risk_0", "risk_1", "risk_2"]).with_columns(label=label)
    risks = recalibrate(rows, resamples=0).predictions.select("^risk_.*$").to_numpy()
    np.testing.assert_allclose(risks, softmax(z + np.array([1, 0, 0]), 1), atol=0.05)


@pytest.mark.parametrize(
    ("given", "message"),
    [({"shrink": "no"}, "`shrink` must be"), ({"risk": "p"}, "for a table"), ({}, "name the site")],
)
def test_bad_arguments_are_refused(given, message, trained):
    with pytest.raises(InputError, match=message):
        recalibrate(trained, **given)
