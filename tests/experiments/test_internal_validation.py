"""A cohort's regression fits every patient, and no report calls a fitted patient a test."""

import numpy as np
import polars as pl
import pytest
from builders import cohort
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from secondsite import InputError, Regression, crossvalidate, recalibrate, train_regression
from secondsite.experiments.internal_validation import folds_of_patients, held_out_by_sums
from secondsite.learners.fit import fit, read_for, with_tests
from secondsite.learners.options import options_of
from secondsite.sites.records.reader import StayReader

ROWS = cohort(450, 3).select("site", "age", "smoker", "label").with_row_index("id")
ONE = ROWS.drop("site")
PLAIN = {"formula": "age + smoker", "penalty": 0, "resamples": 0}


def by_hand(train, test):
    peer = LogisticRegression(C=1e12, solver="newton-cholesky", tol=1e-10)
    peer.fit(train["age", "smoker"].to_numpy(), train["label"])
    return peer.predict_proba(test["age", "smoker"].to_numpy())[:, 1]


def held_out_by_hand(rows, fold):
    risks = np.empty(len(rows))
    for at in np.unique(fold):
        risks[fold == at] = by_hand(rows.filter(fold != at), rows.filter(fold == at))
    return risks


def risks_of(frame):
    return frame.sort(pl.col("id").cast(int))["risk"]


def folds_by_id(rows):
    sites = StayReader()(rows)
    ids = pl.concat([site.data.ids for site in sites]).cast(int)
    return folds_of_patients(sites, 0, 5)[ids.arg_sort()]


def test_one_site_is_fitted_whole_and_judged_in_folds_of_patients():
    run, fold = train_regression(ONE, **PLAIN), folds_by_id(ONE)
    np.testing.assert_allclose(
        risks_of(run.learner.predict_risks(ONE)), by_hand(ONE, ONE), atol=1e-3
    )
    expected = held_out_by_hand(ONE, fold)
    np.testing.assert_allclose(risks_of(run.predictions), expected, atol=1e-3)
    within = [roc_auc_score(ONE["label"].filter(fold == k), expected[fold == k]) for k in range(10)]
    assert run.metrics["cross_validation"] == {
        "by": "patients",
        "folds": 10,
        "auroc_within_folds": pytest.approx(np.mean(within), abs=2e-3),
    }
    assert run.metrics["development"]["patients"] == len(ONE)
    (validated,) = run.learner.model_.card.validations
    assert (validated.role, validated.patients) == ("cross-validated", len(ONE))

    again = recalibrate(run, ONE, resamples=0)
    assert set(again.metrics["roles"].values()) == {"apparent"}
    assert "no validation" in again.summary[0]
    assert not again.learner.model_.card.validations


def test_folds_are_stratified_and_keep_a_patient_together():
    rows = ROWS.with_columns(patient=pl.col("id") // 3)
    fold = folds_by_id(rows)
    assert rows.with_columns(fold=fold).n_unique(["patient", "fold"]) == len(rows) // 3
    cells = ROWS.with_columns(fold=folds_by_id(ROWS)).group_by("site", "label", "fold").len()
    assert cells.group_by("site", "label").agg(gap=pl.max("len") - pl.min("len"))["gap"].max() <= 1
    assert len(cells) == 60


def test_enough_sites_are_left_out_and_an_external_one_gets_the_final_model():
    outside = cohort(80, 1, seed=4).select("age", "smoker", "label")
    run = train_regression(ROWS, external={"far": outside}, **PLAIN)
    inside = run.predictions.filter(pl.col("site") != "far")
    expected = held_out_by_hand(ROWS, ROWS["site"].to_numpy())
    np.testing.assert_allclose(risks_of(inside), expected, atol=1e-3)
    far = run.predictions.filter(site="far")
    np.testing.assert_allclose(risks_of(far), by_hand(ROWS, outside), atol=1e-3)
    assert (far["alarm"] == (far["risk"] >= run.metrics["threshold"])).all()
    assert run.metrics["cross_validation"] == {"by": "sites", "folds": 3}


def test_an_own_test_part_is_never_fitted_and_nothing_else_is_kept_out():
    rows = ROWS.with_columns(split=pl.Series(["train", "tune", "train", "test", "train"] * 90))
    sites = {name: part.drop("site") for (name,), part in rows.group_by("site")}
    sites["h002"] = sites["h002"].drop("split")
    tested = (pl.col("split") == "test") & (pl.col("site") != "h002")
    fitted, test = rows.filter(~tested), rows.filter(tested)
    run = train_regression(sites, **PLAIN)
    np.testing.assert_allclose(risks_of(run.predictions), by_hand(fitted, test), atol=1e-3)
    assert run.metrics["roles"] == dict.fromkeys(["h000", "h001"], "internal test")
    assert run.metrics["development"]["patients"] == len(fitted)
    crossed = crossvalidate("regression", sites, cores=1, **PLAIN)
    expected = by_hand(fitted.filter(pl.col("site") != "h000"), rows.filter(site="h000"))
    np.testing.assert_allclose(
        risks_of(crossed.predictions.filter(site="h000")), expected, atol=1e-3
    )


def test_too_few_events_for_folds_still_give_a_model():
    rows = pl.concat([ONE.filter(label=0).head(60), ONE.filter(label=1).head(5)])
    run = train_regression(rows, resamples=0)
    assert set(run.metrics["roles"].values()) == {"apparent"}
    assert "could not be cross-validated" in " ".join(run.summary)


def test_a_fold_taken_out_of_the_sums_is_nearly_a_fit_without_it():
    model = Regression(formula="age + smoker", penalty=0).fit(ONE).model_
    held = held_out_by_sums(model, StayReader()(ONE))
    risks, expected = risks_of(held.predictions.frame()), held_out_by_hand(ONE, folds_by_id(ONE))
    assert abs(risks - expected).mean() < abs(by_hand(ONE, ONE) - expected).mean() / 10


def test_a_model_with_a_drawn_split_keeps_it_when_its_site_returns():
    options, sites = options_of("regression"), StayReader()(ONE)
    earlier = Regression()
    earlier.model_ = fit(options, with_tests(options, sites, 0), read_for(options, ONE).card)
    earlier.model_.card.add_sites(sites)
    run = train_regression(ONE, from_model=earlier, resamples=0)
    assert set(run.metrics["roles"].values()) == {"internal test"}
    assert len(run.predictions) == len(sites[0].parts(0)[2])


def test_a_fixed_model_is_compared_row_by_row_unless_it_has_learned_from_a_site(tmp_path):
    paper = tmp_path / "paper.toml"
    paper.write_text("intercept = -5\n[terms]\nage = 0.06\nsmoker = 0.5\n")
    run = crossvalidate("regression", ROWS, against=str(paper), cores=1, **PLAIN)
    rows = ROWS.filter(site="h001")
    risk = 1 / (1 + np.exp(5 - 0.06 * rows["age"] - 0.5 * rows["smoker"]))
    assert run.metrics["models"] == ["regression", "paper"]
    found = run.metrics["comparisons"]["h001"]["second"]["brier"]["value"]
    assert found == pytest.approx(((risk - rows["label"]) ** 2).mean(), abs=1e-6)
    Regression().fit(rows).save(seen := tmp_path / "seen.safetensors")
    with pytest.raises(InputError, match="seen has learned from h001"):
        crossvalidate("regression", ROWS, against=seen, **PLAIN)
    with pytest.raises(InputError, match="There is no learner 'tree'"):
        crossvalidate("regression", ROWS, against="tree")
