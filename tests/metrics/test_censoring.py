"""The measures for censored data, against lifelines, scikit-survival and a simulated truth."""

import lost
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from builders import make_sample
from dcurves import dca
from hypothesis import example, given, settings
from hypothesis import strategies as st
from lifelines import AalenJohansenFitter, CoxPHFitter, KaplanMeierFitter
from lifelines.utils import concordance_index
from sksurv import metrics
from sksurv.nonparametric import cumulative_incidence_competing_risks
from sksurv.util import Surv

from secondsite.metrics.bootstrap import patient_counts
from secondsite.metrics.censored_measures import pseudo_observations
from secondsite.metrics.censoring import FollowUp, labels_by, repeated_rows
from secondsite.metrics.decisions import THRESHOLDS
from secondsite.metrics.measures import measure
from secondsite.metrics.site import evaluate_site

HORIZON = lost.HORIZON


def sample(time, ending, risks, horizon=HORIZON, **more):
    pairs = np.column_stack([time, ending]).astype(float)
    return make_sample(labels_by(pairs, horizon), risks, follow_up=pairs, horizon=horizon, **more)


def simulated(count, seed=0, **more):
    table, risk = lost.patients(count, seed, **more)
    return table["follow_up"].to_numpy(), table["label"].to_numpy(), risk().round(7)


def values(*given, **more):
    return {key: draws.values[0] for key, draws in measure(sample(*given, **more), 0).items()}


def cloglog(risks):
    return np.log(-np.log1p(-risks))


def cox_slope(time, ending, risks):
    rows = {"t": time.clip(max=HORIZON), "e": (ending == 1) & (time <= HORIZON)}
    return CoxPHFitter().fit(pd.DataFrame(rows | {"x": cloglog(risks)}), "t", "e")


@pytest.mark.parametrize("lane", [0, 1, 40])
def test_a_resample_equals_scikit_survival_on_repeated_rows(lane):
    time, ending, risks = simulated(400)
    patient = np.arange(400) // 2
    draws = measure(sample(time, ending, risks, patient=patient), 40)
    rows = np.repeat(np.arange(400), patient_counts(200, lane, 1, 0)[patient, 0])
    y, risks = Surv.from_arrays(ending[rows] == 1, time[rows]), risks[rows]
    observed = 1 - KaplanMeierFitter().fit(y["time"], y["event"]).predict(HORIZON)
    expected = {
        "auroc": metrics.cumulative_dynamic_auc(y, y, risks, HORIZON)[1],
        "brier": metrics.brier_score(y, y, 1 - risks, HORIZON)[1][0],
        "observed_risk": observed,
        "observed_expected": observed / risks.mean(),
    }
    assert {key: draws[key].values[lane] for key in expected} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("days", [1e-9, 30])
def test_harrells_c_and_the_slope_equal_lifelines_with_and_without_ties(days):
    time, ending, risks = simulated(500)
    time = np.ceil(time / days) * days
    found, seen = values(time, ending, risks), (ending == 1) & (time <= HORIZON)
    assert found["harrell_c"] == pytest.approx(
        concordance_index(time.clip(max=HORIZON), -risks, seen)
    )
    assert found["slope"] == pytest.approx(cox_slope(time, ending, risks).params_["x"], abs=1e-4)


def test_unos_c_equals_scikit_survival():
    time, ending, risks = simulated(500)
    y = Surv.from_arrays(ending == 1, time)
    expected = metrics.concordance_index_ipcw(y, y, risks, HORIZON)[0]
    assert values(time, ending, risks)["uno_c"] == pytest.approx(expected)


def test_with_a_competing_event_the_observed_risk_is_aalen_and_johansens():
    time, ending, risks = simulated(800, competing=True)
    fitted = AalenJohansenFitter(calculate_variance=False).fit(time, ending, 1)
    observed = values(time, ending, risks)["observed_risk"]
    assert observed == pytest.approx(fitted.predict(HORIZON))
    assert observed < 1 - KaplanMeierFitter().fit(time, ending == 1).predict(HORIZON) - 0.02


@given(st.integers(0, 2**32), st.integers(3, 40))
@settings(max_examples=25)
def test_tied_times_give_the_cumulative_incidence_and_its_jackknife(seed, count):
    rng = np.random.default_rng(seed)
    time = np.r_[rng.integers(1, 9, count), 1, 2, 9].astype(float)
    pairs = np.column_stack([time, np.r_[rng.integers(3, size=count), 1, 2, 0]])
    follow_up = FollowUp.of(pairs, 6)
    times, incidence = cumulative_incidence_competing_risks(pairs[:, 1].astype(int), time)
    early = times <= 6
    assert follow_up.observed_by(times[early]) == pytest.approx(incidence[1, early])
    # One more copy of a row, among a great many of each, shows that row's influence.
    risk, copies = incidence[1, early][-1], 2000
    many = pairs.repeat(copies, axis=0)
    for row in rng.integers(len(time), size=2):
        moved = FollowUp.of(np.r_[many, pairs[[row]]], 6).observed_by(np.array([6.0]))[0]
        expected = risk + (moved - risk) * len(many)
        assert pseudo_observations(follow_up)[row] == pytest.approx(expected, abs=0.01)


def test_both_c_count_their_pairs_as_wolbers_does():
    time, ending, risks = simulated(150, competing=True)
    found, cut = values(time, ending, risks), time.clip(max=HORIZON)
    followed = KaplanMeierFitter().fit(time, ending == 0).predict(cut - 1e-9).to_numpy()
    first = ((ending == 1) & (time <= HORIZON))[:, None]
    later = time[:, None] < time
    rival = ~later & (ending == 2)
    agrees = np.sign(risks[:, None] - risks) / 2 + 0.5
    uno = first * (later / followed[:, None] ** 2 + rival / np.outer(followed, followed))
    assert found["harrell_c"] == pytest.approx(np.average(agrees, weights=first & (later | rival)))
    assert found["uno_c"] == pytest.approx(np.average(agrees, weights=uno))


@pytest.mark.filterwarnings("ignore")
def test_the_intercept_and_a_competing_slope_are_regressions_of_pseudo_observations():
    time, ending, risks = simulated(1500, competing=True)
    risks = risks**1.3
    y = pseudo_observations(FollowUp.of(np.column_stack([time, ending]), HORIZON))
    x, found = cloglog(risks), values(time, ending, risks)
    family = sm.families.Gaussian(sm.families.links.CLogLog(), check_link=False)
    intercept = sm.GLM(y, np.ones(len(y)), family, offset=x).fit([0.0], tol=1e-12)
    slope = sm.GLM(y, sm.add_constant(x), family).fit([0.0, 1.0], tol=1e-12)
    assert found["intercept"] == pytest.approx(intercept.params[0], abs=1e-5)
    assert found["slope"] == pytest.approx(slope.params[1], abs=1e-5)


def test_net_benefit_equals_dcurves():
    time, ending, risks = simulated(600)
    rows, at = pd.DataFrame({"t": time, "e": ending, "risk": risks}), [9, 19, 29]
    expected = dca(rows, "e", ["risk"], THRESHOLDS[at], time=HORIZON, time_to_outcome_col="t")
    expected = expected[expected["model"] == "risk"]["net_benefit"].to_numpy()
    found = evaluate_site(sample(time, ending, risks, threshold=THRESHOLDS[19]), 0)
    assert found.measures["net_benefit"].value == pytest.approx(expected[1])
    assert next(iter(found.curves.values())).decision.model[at] == pytest.approx(expected)


def test_with_no_censoring_every_resample_equals_that_of_plain_labels():
    rng = np.random.default_rng(0)
    risks, patient = rng.random(300), np.arange(300) // 3
    y = rng.random(300) < risks
    time = np.where(y, rng.integers(0, 366, 300), rng.choice([HORIZON, 400], 300))
    plain = measure(make_sample(y, risks, patient, 0.4), 100)
    followed = measure(sample(time, y, risks, patient=patient, threshold=0.4), 100)
    for key in plain.keys() - {"intercept", "slope"}:
        assert followed[key].values == pytest.approx(plain[key].values, abs=1e-6), key


@pytest.mark.parametrize("competing", [False, True])
def test_true_risks_are_found_calibrated_though_two_fifths_are_lost(competing):
    time, ending, risks = simulated(60_000, competing=competing)
    assert np.mean((ending == 0) & (time < HORIZON)) == pytest.approx(0.4, abs=0.02)
    found = values(time, ending, risks)
    y = np.random.default_rng(1).random((20, len(risks))) < risks
    complete = measure(make_sample(y.ravel(), np.tile(risks, 20)), 0)
    assert found["observed_expected"] == pytest.approx(1, abs=0.025)
    assert (found["intercept"], found["slope"]) == pytest.approx((0, 1), abs=0.05)
    assert found["auroc"] == pytest.approx(complete["auroc"].values[0], abs=0.01)
    assert found["brier"] == pytest.approx(complete["brier"].values[0], abs=0.003)
    assert np.mean((ending == 1) & (time <= HORIZON)) / risks.mean() < 0.8  # if losses are ignored


@pytest.mark.parametrize("competing", [False, True])
def test_the_spread_of_the_resamples_is_that_of_new_samples(competing):
    keys = ["auroc", "brier", "observed_expected", "intercept", "slope", "harrell_c", "uno_c"]
    each = [measure(sample(*simulated(800, s, competing=competing)), 63) for s in range(120)]
    for key in keys:
        draws = np.array([found[key].values for found in each])
        assert draws[:, 1:].std(1).mean() == pytest.approx(draws[:, 0].std(), rel=0.2), key


@pytest.mark.parametrize("last", [(200, 0), (200, 1), (400, 0)])
def test_only_harrells_c_is_given_where_nearly_nobody_reaches_the_horizon(last):
    time, ending = np.r_[np.c_[1:100, np.arange(1, 100) % 8 == 0], [last]].T
    found = evaluate_site(sample(time, ending, 1 / (1 + time), threshold=0.1), 100).measures
    for key in found.keys() - {"harrell_c"}:
        assert (found[key].value, found[key].lower) == (None, None), key
    assert found["brier"].reason == "too few were followed until the horizon"
    assert found["harrell_c"].value == 1


def test_rows_are_repeated_as_often_as_they_weigh():
    rng = np.random.default_rng(0)
    labels, weights = rng.choice([0, 1, np.nan], 500), rng.choice([0, 1.3, 2.6], 500)
    times = np.bincount(repeated_rows(labels, weights), minlength=500)
    assert np.abs(times - weights * ~np.isnan(labels)).max() <= 1
    assert times[labels == 1].sum() == pytest.approx(weights[labels == 1].sum(), abs=0.5)


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 0.5, 1, 2]), st.integers(0, 2), st.sampled_from([0, 0.3, 1])),
        max_size=4,
    )
)
@example([])
@example([(0, 0, 0), (0.5, 1, 0), (1, 0, 0.3)])
@example([(0, 0, 0.3), (1, 0, 0)])
def test_the_smallest_sites_get_an_observed_risk_or_a_reason(rows):
    time, ending, risks = np.array(rows, float).reshape(-1, 3).T
    found = evaluate_site(sample(time, ending, risks, horizon=1, threshold=0.3), 5).measures
    assert all((estimate.value is None) == bool(estimate.reason) for estimate in found.values())
    if rows and (ending > 0).all():
        assert found["observed_risk"].value == pytest.approx(np.mean((ending == 1) & (time <= 1)))
