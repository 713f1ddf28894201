"""Each measure against a reference library, on the data and in resamples made by repeating rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from builders import NAN, make_sample
from dcurves import dca
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit, softmax
from sklearn import metrics
from sklearn.metrics import average_precision_score, roc_auc_score

from secondsite.metrics.bootstrap import Draws, patient_counts, resample
from secondsite.metrics.calibration import error_statistic
from secondsite.metrics.comparison import compare
from secondsite.metrics.decisions import ADVANTAGE, CURVE, SCORE, THRESHOLDS, DecisionCurve
from secondsite.metrics.discrimination import auroc_and_auprc
from secondsite.metrics.measures import measure
from secondsite.metrics.sample import Outcome, Sample
from secondsite.metrics.site import evaluate_site


def values(labels, risks, **more):
    return {
        k: e.value for k, e in evaluate_site(make_sample(labels, risks, **more), 0).measures.items()
    }


@given(
    st.integers(0, 2**32), st.integers(2, 60), st.sampled_from([2, 10, 10**6]), st.integers(0, 70)
)
def test_a_resample_equals_scikit_learn_on_repeated_rows(seed, patients, levels, lane):
    rng = np.random.default_rng(seed)
    patient = np.r_[np.arange(patients), rng.integers(patients, size=100)]
    p = rng.integers(1, levels + 1, len(patient)) / (levels + 1)
    y = rng.random(len(p)) < p
    draws = measure(make_sample(y, p, patient, threshold=0.5), 70)
    rows = np.repeat(np.arange(len(p)), patient_counts(patients, lane, 1, 0)[patient, 0])
    y, p = y[rows], p[rows]
    edges = np.minimum(np.floor(p * 15 + 1e-9), 14)
    expected = {
        "auroc": metrics.roc_auc_score(y, p),
        "auprc": metrics.average_precision_score(y, p),
        "brier": metrics.brier_score_loss(y, p),
        "log_loss": metrics.log_loss(y, p),
        "ece": sum(abs((y - p)[edges == edge].sum()) for edge in range(15)) / len(y),
        "observed_expected": y.sum() / p.sum(),
        "sensitivity": metrics.recall_score(y, p >= 0.5),
        "specificity": metrics.recall_score(~y, p < 0.5),
        "ppv": metrics.precision_score(y, p >= 0.5),
        "npv": metrics.precision_score(~y, p < 0.5),
    }
    assert {key: draws[key].values[lane] for key in expected} == pytest.approx(expected, abs=1e-12)


def test_an_interval_runs_from_the_2_5th_to_the_97_5th_percentile():
    found = Draws(np.array([400.0, *range(1001)])).estimate()
    assert (found.value, found.lower, found.upper) == pytest.approx((400, 25, 975))


def test_resamples_draw_each_patient_equally_often_and_independently():
    counts = patient_counts(500, 1, 2000, 0).astype(float)
    assert (counts.sum(0) == 500).all()
    assert counts.mean(1) == pytest.approx(np.ones(500), abs=0.1)
    assert np.mean(counts == 0) == pytest.approx(np.exp(-1), abs=0.002)
    assert np.abs(np.corrcoef(counts.T[:200]) - np.eye(200)).max() < 0.22


@pytest.mark.parametrize(("shift", "stretch"), [(0, 1), (-3, 0.2), (2, 2), (0, -1)])
def test_intercept_and_slope_equal_statsmodels_with_its_clustered_errors(shift, stretch):
    rng = np.random.default_rng(0)
    patient = np.repeat(np.arange(800), 5)
    truth = rng.normal(-2, 1, 800)[patient] + rng.normal(size=4000) / 2
    y = (rng.random(800)[patient] < expit(truth)) * 1.0
    z, clustered = shift + stretch * truth, {"cov_type": "cluster", "cov_kwds": {"groups": patient}}
    draws = measure(make_sample(y, expit(z), patient), 2000)
    both = sm.GLM(y, sm.add_constant(z), sm.families.Binomial()).fit(tol=1e-12, **clustered)
    alone = sm.GLM(y, np.ones(4000), sm.families.Binomial(), offset=z).fit(tol=1e-12, **clustered)
    for key, fit in [("slope", both), ("intercept", alone)]:
        assert draws[key].values[0] == pytest.approx(fit.params[-1], abs=1e-6)
        assert draws[key].values[1:].std() == pytest.approx(fit.bse[-1], rel=0.05)


def test_net_benefit_equals_dcurves():
    rng = np.random.default_rng(0)
    p = rng.integers(1, 100, 500) / 100  # on the thresholds themselves
    y = (rng.random(500) < p**2).astype(int)
    evidence = evaluate_site(make_sample(y, p, threshold=0.3), 0)
    table = dca(pd.DataFrame({"y": y, "p": p}), "y", ["p"], thresholds=THRESHOLDS.tolist())
    model, everyone = (
        table[table.model == name].net_benefit.to_numpy(float) for name in ("p", "all")
    )
    curve = evidence.curves["event"].decision
    np.testing.assert_allclose([curve.model, curve.everyone], [model, everyone], atol=1e-12)
    assert evidence.measures["net_benefit"].value == pytest.approx(model[THRESHOLDS == 0.3][0])
    useful = (curve.useful[0] <= THRESHOLDS) & (curve.useful[1] >= THRESHOLDS)
    assert useful.sum() > 20
    assert (model > np.maximum(everyone, 0) - 1e-12)[useful].all()


@pytest.mark.parametrize(
    ("labels", "risks", "bins", "expected"),
    [([1, 0], [0.95, 1.0], 10, 0.475), ([0, 1], [0.1, 0.8], 2, 0.15)],
)
def test_ece_by_hand(labels, risks, bins, expected):
    statistic = error_statistic(np.array(labels, float), np.array(risks), np.arange(2), bins)
    assert resample([statistic], 2, 0)["ece"].values[0] == pytest.approx(expected)


def test_two_groups_worked_by_hand():
    found = values([1] * 2 + [0] * 8 + [1] * 4 + [0] * 6, np.repeat([0.2, 0.6], 10))
    measures = [found[key] for key in ("intercept", "slope", "observed_expected")]
    assert measures == pytest.approx([-0.5222, 0.5474, 0.75], abs=1e-4)


def test_large_logits_keep_their_order():
    assert values([0, 0, 1, 1], expit(np.array([18.0, 19, 20, 21])))["auroc"] == 1


def test_one_outcome_is_undefined_with_its_reason_and_skipped_resamples_are_counted():
    measures = evaluate_site(make_sample([0, 0, 0], [0.1, 0.2, 0.3]), 200).measures
    for key in ("auroc", "auprc", "intercept", "slope"):
        assert (measures[key].value, measures[key].reason) == (None, "no row has the event")
    assert measures["brier"].value == pytest.approx(0.14 / 3)
    auroc = evaluate_site(make_sample([1] + [0] * 49, np.linspace(0.9, 0.1, 50)), 1000).measures[
        "auroc"
    ]
    assert auroc.skipped == (patient_counts(50, 1, 1000, 0)[0] == 0).sum() > 300


@pytest.mark.parametrize(
    ("risks", "reason"),
    [([0.1, 0.2, 0.8, 0.9], "separate"), ([0.1, 0.5, 0.5, 0.9], "separate"), ([0.3] * 4, "equal")],
)
def test_a_slope_that_does_not_exist_gets_a_message(risks, reason):
    slope = evaluate_site(make_sample([0, 0, 1, 1], risks), 50).measures["slope"]
    assert slope.value is None
    assert reason in slope.reason


def test_risks_of_0_and_1_keep_their_rows_and_missing_ones_are_counted():
    evidence = evaluate_site(make_sample([1, 0, 1, 0, NAN, 1], [0, 1, 1, 0.5, 0.2, NAN]), 0)
    counts = evidence.counts
    assert (counts.rows, counts.clipped, counts.missing_label, counts.missing_risk) == (4, 3, 1, 1)
    assert evidence.measures["brier"].value == 2.25 / 4
    assert evidence.measures["log_loss"].value == pytest.approx((2 * np.log(1e6) + np.log(2)) / 4)
    intercept = evidence.measures["intercept"].value
    assert expit(intercept + logit([1e-6, 1 - 1e-6, 1 - 1e-6, 0.5])).sum() == pytest.approx(2)


def test_classes_and_labels_equal_scikit_learn():
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=400)
    onehot = np.eye(4)[truth]  # the last class never occurs
    p = softmax(rng.normal(size=(400, 4)) + onehot, axis=1)
    for task in ("classes", "labels"):
        found = evaluate_site(
            Sample(Outcome(task, tuple("abcd")), onehot, p, np.arange(400)), 100
        ).measures
        assert found["auroc"].value == pytest.approx(metrics.roc_auc_score(onehot[:, :3], p[:, :3]))
        assert found["auprc_b"].value == pytest.approx(
            metrics.average_precision_score(truth == 1, p[:, 1])
        )
        assert found["auroc"].lower < found["auroc"].value < found["auroc"].upper
        assert found["auroc_d"].value is None
        loss = (
            metrics.log_loss(truth, p, labels=range(4))
            if task == "classes"
            else metrics.log_loss(onehot.ravel(), p.ravel())
        )
        assert found["log_loss"].value == pytest.approx(loss)


def test_a_comparison_is_paired_and_uses_the_rows_that_both_predict():
    rng = np.random.default_rng(0)
    z = rng.normal(size=600)
    y, first, second = rng.random(600) < expit(z), expit(z), expit(z + rng.normal(size=600) / 10)
    second[:50] = NAN
    found = compare(make_sample(y, first), make_sample(y, second), 500)
    gap, alone = found.difference["auroc"], found.first["auroc"]
    each = [metrics.roc_auc_score(y[50:], risks[50:]) for risks in (first, second)]
    assert gap.value == pytest.approx(each[0] - each[1])
    assert gap.upper - gap.lower < (alone.upper - alone.lower) / 5


def test_the_clearly_useful_thresholds_lie_among_the_useful_ones():
    lead = np.full((len(THRESHOLDS), 41), -1.0)
    lead[:10], lead[50:100, 0] = 1, 1  # a short run that is sure, and a long one that is not
    curve = DecisionCurve.of(dict.fromkeys((CURVE, ADVANTAGE, SCORE), Draws(3 * lead)), 0.1)
    assert curve.useful == curve.clearly_useful == (0.001, 0.01)


@given(st.integers(0, 2**32), st.integers(0, 3000), st.sampled_from([1, 2, 7, 100, 10**9]))
def test_the_areas_of_sorted_scores_equal_scikit_learn(seed, rows, levels):
    rng = np.random.default_rng(seed)
    labels = np.r_[False, True, rng.random(rows) < rng.random() ** 2]
    scores = 1.0 * rng.integers(levels, size=len(labels)) + labels * rng.integers(-levels, levels)
    expected = roc_auc_score(labels, scores), average_precision_score(labels, scores)
    ours = auroc_and_auprc(np.sort(scores[labels]), np.sort(scores[~labels]))
    assert ours == pytest.approx(expected, abs=1e-12)
