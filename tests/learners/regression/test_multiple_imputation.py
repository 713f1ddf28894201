"""Chained equations, against the values that were blanked."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import secondsite
from secondsite.learners.regression.multiple_imputation import completed_copies, validation_logits
from secondsite.metrics.rubin import pooled
from secondsite.sites.records.levels import Level
from secondsite.sites.records.stays import Stays, Target

LEVELS = tuple(Level("grade", level) for level in "abc")


def cohort_of(labels, values, variables=None, **more):
    ids, size = pl.Series(np.arange(len(labels)).astype(str)), len(labels)
    variables = variables or tuple(f"x{at}" for at in range(values.shape[1]))
    arrays = np.arange(size + 1), np.zeros(size), labels.astype(float), values.astype(np.float32)
    return Stays(ids, ids, *arrays, variables, **{"target": Target("patient")} | more)


def patients(rng, size):
    """Return labels, and two correlated numbers, a binary and a category that all bear on them."""
    x = rng.normal(size=(size, 2)) @ [[1, 0.6], [0, 0.8]]
    grade = np.eye(3)[np.digitize(x[:, 0] + rng.logistic(size=size), [0, 1.5])]
    values = np.column_stack([x, x[:, 0] + rng.logistic(size=size) > 1, grade])
    return rng.random(size) < expit(values @ [0.5, 1, 1, 0, -1, 1] - 1), values


def test_the_copies_keep_what_relates_each_variable_to_the_others_and_to_the_outcome():
    rng = np.random.default_rng(0)
    labels, values = patients(rng, 6000)
    blank = rng.random((6000, 4)) < expit(values[:, :1] + labels[:, None] - 1) * [0, 1, 1, 1]
    given = np.where(blank[:, [0, 1, 2, 3, 3, 3]], np.nan, values)
    cohort = cohort_of(labels, given, ("x0", "x1", "x2", *LEVELS))
    copies = np.array([copy.values for copy in completed_copies([cohort], 5, 0)])
    truth = np.cov(values.T, labels)
    assert np.abs(np.nanmean(given, 0) - values.mean(0)).max() > 0.2
    assert copies.mean((0, 1)) == pytest.approx(values.mean(0), abs=0.025)
    assert np.mean([np.cov(c.T, labels) for c in copies], 0) == pytest.approx(truth, abs=0.04)
    assert np.mean([np.cov(c.T, labels)[-1] for c in copies], 0) == pytest.approx(
        truth[-1], abs=0.015
    )
    assert (copies[:, :, 3:].sum(2) == 1).all()
    assert np.isin(copies[:, :, 1], cohort.values[:, 1]).all()
    assert (copies == cohort.values)[:, ~np.isnan(given)].all()


@pytest.mark.parametrize("discrete", [False, True])
def test_the_variance_by_rubins_rules_is_that_of_the_estimate(discrete):
    rng, found = np.random.default_rng(1), []
    for seed in range(120):
        labels = rng.random(150) < 0.4
        values = rng.normal(size=(150, 2)) @ [[1, 0], [0.5, not discrete]] + labels[:, None] * [
            1,
            0,
        ]
        values[rng.random(150) < 0.6, 0] = np.nan
        each = np.array(
            [c.values[:, 0] for c in completed_copies([cohort_of(labels, values)], 5, seed)]
        )
        mean, covariance, *_ = pooled(each.mean(1)[:, None], each.var(1)[:, None, None] / 150)
        found.append((mean[0] - 0.4, covariance[0, 0]))
    errors, variances = np.transpose(found)
    assert 0.75 < variances.mean() / np.mean(errors**2) < 1.35


def test_a_site_keeps_its_own_level_and_one_without_the_variable_is_in_doubt():
    rng = np.random.default_rng(2)
    shifts, sites = np.linspace(-1, 1, 6), []
    for shift in shifts:
        values = rng.normal(size=(400, 2)) + np.array([0, shift])
        values[:200, 1] = np.nan
        sites.append(cohort_of(rng.random(400) < 0.3, values))
    sites.append(cohort_of(rng.random(400) < 0.3, rng.normal(size=(400, 1))))
    copies = [copy.values[:, 1].reshape(7, 400) for copy in completed_copies(sites, 20, 0)]
    means = np.array(copies)[:, :, :200].mean(2)
    assert means[:, :6].mean(0) == pytest.approx(shifts, abs=0.25)
    assert means[:, 6].std() > 2 * means[:, :6].std(0).mean()


def test_follow_up_tells_more_than_the_label_at_the_horizon():
    rng = np.random.default_rng(3)
    x = rng.normal(size=20000)
    times = rng.exponential(np.exp([-x, x, 0 * x]))  # of the event, a competing one and a loss
    follow_up = np.column_stack([times.min(0), (times.argmin(0) + 1) % 3])
    labels = (follow_up[:, 0] < 0.05) & (follow_up[:, 1] == 1)
    given = np.where(np.arange(20000) < 8000, np.nan, x)[:, None]
    cohort = cohort_of(labels, given, target=Target("patient", horizon=0.05), follow_up=follow_up)
    imputed = np.mean([copy.values[:8000, 0] for copy in completed_copies([cohort], 5, 0)], 0)
    for ending in (1, 2):
        rows = follow_up[:8000, 1] == ending
        assert imputed[rows].mean() == pytest.approx(x[:8000][rows].mean(), abs=0.05)


@pytest.mark.parametrize("size", [2, 3, 8, 60])
def test_awkward_columns_are_completed_and_a_seed_repeats_them(size):
    rng = np.random.default_rng(size)
    labels, values = patients(rng, size)
    values = np.column_stack([values[:, 3:], values[:, :1] * [1, 1, 0, 1e30, 1, 1, 1]])
    values[1:][(rng.random((size - 1, 8)) < 0.3)[:, [0, 0, *range(8)]]] = np.nan
    values[2:, -3], values[1:, -2], values[:, -1] = np.nan, np.nan, np.nan
    cohort = cohort_of(labels, values, (*LEVELS, *"defghij"))
    cohort = replace(cohort, labels=np.where(np.arange(size) % 3, labels, np.nan))
    first, again, other = (
        np.array([copy.values for copy in completed_copies([cohort], 9, seed)])
        for seed in (0, 0, 1)
    )
    assert np.isfinite(first[..., :-1]).all()
    assert np.isnan(first[..., -1]).all()
    np.testing.assert_array_equal(first, again)
    assert size == 2 or (first != other)[..., :-1].any()


def test_a_validation_imputes_only_what_the_scored_patients_can_tell():
    rng = np.random.default_rng(4)
    values, labels = rng.normal(size=(3000, 4)), np.arange(3000) % 3 == 0
    values[:, 0] += labels
    values[1500:, [0, 3]], values[30:, 1], values[:, 2] = np.nan, np.nan, np.nan
    cohort = cohort_of(labels, values)
    given = validation_logits(lambda copy: copy.values, ["X0", "x1", "x2"], cohort, 5)
    np.testing.assert_array_equal(given[:, 0, 1:], cohort.values[:, 1:])
    known, imputed = (
        given[rows & labels, :, 0].mean() - given[rows & ~labels, :, 0].mean()
        for rows in (np.arange(3000) < 1500, np.arange(3000) >= 1500)
    )
    assert imputed == pytest.approx(known, abs=0.1)
    assert validation_logits(lambda copy: copy.values, ["x1", "x2"], cohort, 5) is None


@pytest.mark.usefixtures("undrawn")
def test_a_run_measures_complete_predictors_and_writes_risks_that_ignore_the_outcome(tmp_path):
    rng = np.random.default_rng(5)
    x = rng.normal(size=(4600, 2))
    labels = (rng.random(4600) < expit(x @ [2, 0.5] - 1)).astype(int)
    given = np.where(rng.random(4600) < 0.5, np.nan, x[:, 0])
    table = pl.DataFrame({"a": given, "b": x[:, 1], "label": labels}, nan_to_null=True)
    learner, away = secondsite.Regression(imputations=5), table[600:]
    run = secondsite.train(learner, table[:600], tmp_path, external={"away": away}, resamples=50)
    risks = run.predictions.filter(site="away")["risk"].to_numpy()
    complete = roc_auc_score(labels[600:], x[600:] @ [2, 0.5])
    assert run.metrics["sites"]["away"]["auroc"]["value"] == pytest.approx(complete, abs=0.015)
    assert roc_auc_score(labels[600:], risks) < complete - 0.05
    blind = secondsite.predict(run, away.drop("label")).predictions["risk"].to_numpy()
    assert risks == pytest.approx(blind)
    assert "scored were imputed 5 times" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.usefixtures("undrawn")
def test_a_site_that_is_left_out_is_imputed_and_its_excess_of_events_is_reported(tmp_path):
    rng = np.random.default_rng(6)
    x, site = rng.normal(size=1600), np.arange(1600) % 4
    labels = (rng.random(1600) < expit(2 * x - 1 + 1.5 * (site == 0))).astype(int)
    given = np.where(rng.random(1600) < 0.5, np.nan, x)
    table = pl.DataFrame({"site": site, "a": given, "label": labels}, nan_to_null=True)
    run = secondsite.crossvalidate(secondsite.Regression(imputations=5), table, tmp_path)
    complete = np.mean([roc_auc_score(labels[site == at], x[site == at]) for at in range(4)])
    assert run.metrics["across_sites"]["auroc"]["value"] == pytest.approx(complete, abs=0.03)
    assert "too low" in " ".join(run.metrics["summary"])
