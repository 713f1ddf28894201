import copy

import numpy as np
import polars as pl
import pytest
import shortcuts
import statsmodels.api as sm
import torch
from builders import read_site
from polars.testing import assert_frame_equal
from scipy.special import expit

import secondsite
from secondsite.learners.twin.effects import EffectSums, _by_band
from secondsite.learners.twin.live import LiveStep
from secondsite.learners.twin.routes import routes_to
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.sums import totals_of

EFFECTS = 60, 90  # of staying on the drug, on the count after one step and after two


def trial(patients, seed):
    """The sicker are treated more often, and get a useless tonic more often. The drug raises the
    count, and lowers the log odds of the event by 1."""
    rng = np.random.default_rng(seed)
    sick = rng.normal(size=patients)
    drug, tonic = rng.random((2, patients)) < expit(sick)
    counts = 350 - 80 * sick + np.outer([0, *EFFECTS], drug)
    counts[1:] += 50 * rng.normal(size=(2, patients))
    fixed = {"id": np.arange(patients), "drug": 1 * drug, "tonic": 1 * tonic}
    fixed["label"] = 1 * (rng.random(patients) < expit(0.7 * sick - drug))
    rows = [pl.DataFrame({"time": at, "count": each, **fixed}) for at, each in enumerate(counts)]
    return pl.concat(rows).sort("id", "time")


def site(rows, name="trial"):
    treatments = [column for column in ("drug", "tonic") if column in rows]
    return secondsite.describe_site(rows, treatments=treatments, name=name)


def barely_trained(*sites):
    """A twin that has learned next to nothing of the drug."""
    with shortcuts.rough_fisher(), shortcuts.few_paths(), shortcuts.large_batches():
        return secondsite.Twin(epochs=2).fit(list(sites))


def plans(name, given=1, withheld=0):
    one, other = (pl.DataFrame({"step": [1, 2], name: dose}) for dose in (given, withheld))
    return {"plan": one, "against": other}


def what_if(twin, rows, name="drug", *doses, **options):
    return secondsite.forecast(
        twin, rows, steps=2, at=0, paths=20, **plans(name, *doses), **options
    )


def equations(twin, stays):
    return EffectSums(twin.model_, stays, "site").equations(
        Calibration(), twin.model_.correction.estimate
    )


ROWS = pl.concat([trial(1500, 0), trial(1500, 1).with_columns(pl.col("id") + 1500)])
FEW = ROWS.head(300)


@pytest.fixture(scope="module")
def twin():
    return barely_trained(site(ROWS.head(4500), "one"), site(ROWS.tail(4500), "two"))


def uncorrected(twin):
    twin = copy.deepcopy(twin)
    twin.model_.correction = None
    return twin


def test_a_shrunk_effect_is_mended_and_has_the_error_of_a_regression(twin):
    found, plain = (
        what_if(t, FEW).average.filter(variable="count") for t in (twin, uncorrected(twin))
    )
    first = ROWS.filter(time=0)
    design = sm.add_constant(first.select("drug", "tonic", "count").to_numpy())
    for step, effect in enumerate(EFFECTS):
        fit = sm.OLS(ROWS.filter(time=step + 1)["count"].to_numpy(), design).fit()
        assert abs(plain["difference"][step]) < effect / 4
        assert found["difference"][step] == pytest.approx(fit.params[1], abs=1.5 * fit.bse[1])
        assert found["difference_lower"][step] < effect < found["difference_upper"][step]
        margin = found["difference_upper"][step] - found["difference"][step]
        assert 1.96 < margin / fit.bse[1] < 4


def test_the_risk_carries_it(twin):
    sick = np.random.default_rng(0).normal(size=100_000)
    effect = (expit(0.7 * sick - 1) - expit(0.7 * sick)).mean()
    found = what_if(twin, FEW).average.filter(variable="risk")
    assert (found["difference_lower"] < effect).all()
    assert found["difference_upper"].is_between(effect, effect / 2).all()


def test_counterfactuals_a_live_patient_and_a_stored_twin_carry_it(twin, tmp_path):
    found = what_if(twin, FEW, counterfactual=True).forecast.filter(variable="count", step=1)
    assert found["difference"].mean() == pytest.approx(EFFECTS[0], rel=0.1)
    treated = found["id"].cast(int).is_in(FEW.filter(drug=1)["id"].implode())
    width = found["upper"] - found["lower"]
    assert width.filter(treated).max() < 0.01 < 1 < width.filter(~treated).min()

    twin.save(tmp_path / "twin.safetensors")
    patient = secondsite.follow(tmp_path / "twin.safetensors")
    patient.update(FEW.drop("label").row(0, named=True))
    live, whole = (
        patient.forecast(2, paths=20, **plans("drug")),
        what_if(twin, FEW.head(3)).forecast,
    )
    assert_frame_equal(live, whole.drop("id", "time"), abs_tol=0.01)


def test_recalibration_corrects_a_twin_and_keeps_the_lags_that_a_site_lacks(twin, caplog):
    plain = uncorrected(twin)
    assert (what_if(plain, FEW).average["difference_lower"] < 0).all()
    assert "effect of drug has not been checked" in caplog.text
    with shortcuts.undrawn(), shortcuts.few_paths():
        again = secondsite.recalibrate(plain, site(trial(1000, 2)), resamples=0)
    found = what_if(again, FEW).average.filter(variable="count")
    np.testing.assert_allclose(found["difference"], EFFECTS, rtol=0.15)
    model, short = secondsite.load(again).model_, read_site(site(ROWS.filter(pl.col("time") < 2)))
    before = model.correction.estimate[:, 0]
    model.correct_effects(totals_of([EffectSums(model, short.data, "short")]))
    assert (model.correction.estimate[:, 0] == before).all()


def test_a_useless_treatment_has_no_clear_effect_and_is_never_recommended(twin):
    found = what_if(twin, FEW, "tonic").forecast.filter(pl.col("variable").is_in(["count", "risk"]))
    assert (found["difference_lower"] * found["difference_upper"] > 0).mean() <= 0.1
    options = {"steps": 1, "at": 0, "paths": 20, "allow_rare": True}
    for target, drug in (("count=900:", 1), ("count=:0", 0)):
        best = secondsite.plan(twin, FEW, target=target, **options).plan
        doses = best.select(pl.col("drug", "tonic").cast(float, strict=False)).drop_nulls()
        assert set(doses.rows()) == {(drug, 0)}
        # The others have that dose already, so they have nothing to gain.
        assert len(doses) == (FEW.filter(time=0)["drug"] != drug).sum()


def test_the_e_values_follow_their_formula_and_the_command_shows_them(twin, cli, tmp_path):
    twin.save(model := tmp_path / "twin.safetensors")
    asked = [tmp_path / "site.csv"]
    FEW.write_csv(asked[0])
    for name, table in plans("drug").items():
        table.write_csv(tmp_path / f"{name}.csv")
        asked += [f"--{name}", tmp_path / f"{name}.csv"]
    _, said, _ = cli(
        "forecast", model, *asked, "--steps", 2, "--at", 0, "--out", tmp_path / "f.csv"
    )
    each, average = (pl.read_csv(tmp_path / name) for name in ("f.csv", "f-average.csv"))
    risk, count = (average.filter(step=2, variable=v).row(0, named=True) for v in ("risk", "count"))
    risks = each.filter(step=2, variable="risk")
    assert risk["difference"] == pytest.approx(risks["difference"].mean(), rel=1e-4)
    spread = twin.model_.network.measurements[0].spread
    for found, ratio in (
        (risk["e_value"], (risks["mean"] - risks["difference"]).mean() / risks["mean"].mean()),
        (count["e_value_limit"], np.exp(0.91 * count["difference_lower"] / spread)),
    ):
        assert found == pytest.approx(ratio + np.sqrt(ratio * (ratio - 1)), rel=1e-3)
        assert f"{found:.2f}" in said


def test_arms_that_are_words_are_contrasts():
    rows = ROWS.with_columns(pl.col("drug").replace_strict({0: "placebo", 1: "active"}))
    twin = barely_trained(site(rows.drop("tonic")))
    found = what_if(twin, rows.head(300), "drug", "active", "placebo").average
    count = found.filter(variable="count")
    np.testing.assert_allclose(count["difference"], EFFECTS, rtol=0.1)
    assert (count["difference_upper"] - count["difference"]).max() < 10


@pytest.mark.parametrize(("measured", "sent"), [(4, False), (100, True)])
def test_a_site_sends_no_sum_that_rests_on_a_few_patients(twin, measured, sent):
    known = (pl.col("time") == 0) | (pl.col("id") < measured)
    stays = read_site(site(FEW.with_columns(count=pl.when(known).then("count")))).data
    assert equations(twin, stays)[:, 0].any() == sent


def test_nor_one_that_rests_on_a_few_treated_or_on_one_long_stay(twin):
    few = FEW.head(90).with_columns(drug=(pl.col("id") < 4).cast(int))
    assert not equations(twin, read_site(site(few)).data)[
        list(twin.model_.treatments).index("drug")
    ].any()
    long = pl.DataFrame({"id": 0, "time": range(3, 30), "count": 300.0, "drug": np.arange(27) % 2})
    rows = pl.concat([FEW.drop("label"), long], how="diagonal_relaxed").sort("id", "time")
    sums = equations(twin, read_site(site(rows.with_columns(label=0))).data)
    assert sums[:, 0, :2, 3:5].all()
    assert not sums[:, :, 2:].any()
    assert not sums[..., 5:10].any()


def test_a_site_that_lacks_what_guides_a_treatment_adds_nothing_to_its_effect(caplog):
    rng = np.random.default_rng(0)
    rows = ROWS.with_columns(pulse=rng.normal(size=len(ROWS)), tonic=rng.integers(0, 2, len(ROWS)))
    with shortcuts.rough_fisher(), shortcuts.few_paths():
        twin = secondsite.Twin(epochs=2).fit(site(rows))
    sums = equations(twin, read_site(site(rows.drop("count"))).data)
    assert dict(zip(twin.model_.treatments, sums.any((1, 2, 3)), strict=True)) == {
        "drug": False,
        "tonic": True,
    }
    assert "lacks count, by which the use of drug was guided" in caplog.text


def test_a_plan_overrides_the_recorded_dose_and_the_exported_step_is_corrected(twin):
    alike = pl.DataFrame({"id": [0, 1], "time": 0, "count": 350.0, "drug": [0, 1], "tonic": 0})
    planned = what_if(twin, alike).forecast.filter(variable="count", step=1)["mean"]
    assert planned.to_list() == pytest.approx([planned[0]] * 2)
    plain = twin.forecast(alike, steps=1, paths=2).filter(variable="count")["mean"]
    assert plain[1] == pytest.approx(planned[1])
    assert plain[1] - plain[0] == pytest.approx(EFFECTS[0], rel=0.15)

    model = twin.model_
    step = LiveStep(model, model.correction.next_step(model.network))
    values = torch.from_numpy(alike.select(model.network.names).to_numpy()).float()
    np.testing.assert_allclose(step(values, step.start(2))[2].detach()[:, 0], plain, rtol=1e-4)


def test_a_large_effect_on_the_risk_is_not_overshot():
    rng, rows = np.random.default_rng(0), ROWS.drop("tonic")
    drug = rng.random(3000) < 0.15
    label = rng.random(3000) < expit(-2.5 + 2 * drug)
    twin = barely_trained(
        site(rows.with_columns(drug=drug.repeat(3) * 1, label=label.repeat(3) * 1))
    )
    found = what_if(twin, FEW).average.filter(variable="risk")["difference"]
    np.testing.assert_allclose(found, label[drug].mean() - label[~drug].mean(), atol=0.04)


def test_lags_are_summed_within_each_stay():
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 70, 20)
    first, values = (lengths.cumsum() - lengths).repeat(lengths), rng.normal(size=lengths.sum())
    bands = [0], [1], [2], range(3, 6), range(6, 12), range(12, 24), range(24, 48)
    literal = [
        [sum(values[row - lag] for lag in band if row - lag >= start) for band in bands]
        for row, start in enumerate(first)
    ]
    np.testing.assert_allclose(_by_band(values, first), literal, atol=1e-9)


def test_a_plan_s_route_has_the_gaps_at_which_the_effect_was_checked():
    ahead, plan = np.array([3.0, 6, 12, 36]), np.ones((4, 1, 1))
    routes = routes_to(ahead, [plan], 12, np.array([0.25, 0.25, 0.5, 1]))
    expected = [3], [3, 3], [3, 3, 6], [3, 3, 6, 12, 12]
    for route, hours in zip(routes, expected, strict=True):
        np.testing.assert_allclose(route.hours, hours)
