import numpy as np
import polars as pl
import pytest
from builders import cohort, first_stays, records, write
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from secondsite import (
    InputError,
    Regression,
    crossvalidate,
    predict,
    prune,
    recalibrate,
    train,
    validate,
)
from secondsite.experiments import cross_validation
from secondsite.experiments.cross_validation import folds_of
from secondsite.experiments.jobs import run_jobs
from secondsite.storage.checkpoints import JobStore

pytestmark = pytest.mark.usefixtures("undrawn", "rough_fisher", "large_batches", "few_paths")
QUICK = {"resamples": 0, "cores": 1}
ROWS = cohort(1200, 4).with_row_index("id")


def by_name(rows):
    return {
        name: part.drop("site")
        for (name,), part in rows.sort("site", "id").group_by("site", maintain_order=True)
    }


def at(run, site):
    return run.predictions.filter(site=site)


@given(st.lists(st.integers(1, 3000), min_size=2, max_size=120), st.integers(2, 50))
def test_each_site_is_in_one_of_at_least_two_folds(sizes, most):
    folds = folds_of(sizes, most)
    assert sorted(site for fold in folds for site in fold) == list(range(len(sizes)))
    assert 2 <= len(folds) <= most
    assert all(folds)


def test_only_small_sites_share_a_fold():
    assert folds_of([5000, 20, 3000, 30, 100], 40) == [[0], [2], [4], [3, 1]]


@pytest.mark.parametrize(
    ("learner", "options"),
    [("regression", {}), ("trees", {}), ("trees", {"pooled": True}), ("twin", {"epochs": 2})],
)
@pytest.mark.usefixtures("rough_fisher", "large_batches")
def test_a_sites_model_has_seen_nothing_of_it(learner, options):
    """Give the first site other labels and further, extreme patients. No risk of its own patients
    may move, though those at other sites do."""
    first = ROWS.filter(site="h000")
    wild = first.head(60).with_columns(pl.col("id") + 5000, pl.col("age") * 3, stage=pl.lit("iv"))
    changed = pl.concat(
        [ROWS.filter(pl.col("site") != "h000"), first.with_columns(label=1 - pl.col("label")), wild]
    )
    before, after = (
        crossvalidate(learner, by_name(rows), **QUICK, **options) for rows in (ROWS, changed)
    )
    both = at(before, "h000").join(at(after, "h000"), on="id")
    assert len(both) == len(first)
    np.testing.assert_allclose(both["risk"], both["risk_right"], atol=1e-6)
    assert both["alarm"].equals(both["alarm_right"], check_names=False)
    assert not np.allclose(at(before, "h001")["risk"], at(after, "h001")["risk"], atol=1e-3)


def test_the_risks_and_the_model_are_those_of_training_by_hand(tmp_path):
    run = crossvalidate("regression", ROWS, tmp_path / "run", resamples=100, cores=1)
    last = ROWS.filter(site="h003")

    def by_hand(sites):
        return (
            Regression()
            .fit(ROWS.filter(pl.col("site").is_in(list(sites))))
            .predict_risks(last)
            .sort("id")["risk"]
        )

    np.testing.assert_allclose(
        at(run, "h003")["risk"], by_hand(["h000", "h001", "h002"]), atol=1e-6
    )
    final = predict(run.model, last).predictions["risk"]
    np.testing.assert_allclose(final, by_hand(ROWS["site"].unique()), atol=1e-6)
    assert len(run.predictions) == run.metrics["development"]["patients"] == len(ROWS)
    assert "At a new site like these" in run.summary[0]
    again = validate(run.folder, resamples=100)
    assert again.metrics["across_sites"]["auroc"] == run.metrics["across_sites"]["auroc"]

    updated = recalibrate(run.model, last, resamples=0)
    assert updated.metrics["spread"][0]["sites"] == 4
    assert set(updated.metrics["roles"].values()) == {"apparent"}


@pytest.mark.slow
def test_against_gives_paired_differences_on_any_number_of_cores(tmp_path, monkeypatch):
    run_jobs("Starting", [list, list], 2, JobStore(None), 2)  # so that they began in another folder
    monkeypatch.chdir(tmp_path)
    one, two = (
        crossvalidate("trees", ROWS, str(n), against="regression", resamples=50, cores=n)
        for n in (1, 2)
    )
    assert one.predictions.equals(two.predictions)
    assert one.model.read_bytes() == two.model.read_bytes()
    other = pl.read_csv(one.folder / "against.csv").filter(site="h001")
    areas = [roc_auc_score(rows["label"], rows["risk"]) for rows in (at(one, "h001"), other)]
    found = one.metrics["comparisons"]["h001"]["difference"]["auroc"]["value"]
    assert found == pytest.approx(areas[0] - areas[1])
    assert one.metrics["differences_across_sites"]["auroc"]["sites"] == 4
    crossvalidate("regression", ROWS, one.folder, force=True, **QUICK)
    assert not (one.folder / "against.csv").exists()


@pytest.mark.parametrize("learner", ["regression", "trees"])
def test_it_resumes_with_the_folds_that_are_left(learner, tmp_path, monkeypatch):
    whole = crossvalidate(learner, ROWS, tmp_path / "whole", **QUICK)
    made, fold_result = [], cross_validation.Folds._fold_result

    def interrupted(self, fold):
        made.append(fold)
        if len(made) == 3:
            raise KeyboardInterrupt
        return fold_result(self, fold)

    monkeypatch.setattr(cross_validation.Folds, "_fold_result", interrupted)
    with pytest.raises(KeyboardInterrupt):
        crossvalidate(learner, ROWS, tmp_path / "run", **QUICK)
    with pytest.raises(InputError, match="unfinished run with other"):
        crossvalidate(learner, ROWS, tmp_path / "run", seed=1, **QUICK)
    run = crossvalidate(learner, ROWS, tmp_path / "run", **QUICK)
    assert len(made) == 5
    assert run.predictions.equals(whole.predictions)
    assert run.model.read_bytes() == whole.model.read_bytes()
    assert not (run.folder / "unfinished").exists()


def test_a_fold_that_cannot_be_trained_voids_no_other():
    rows = ROWS.filter((pl.col("site") == "h000") | (pl.col("id") < 40))
    run = crossvalidate("trees", rows, **QUICK)
    assert at(run, "h000")["risk"].is_null().all()
    assert at(run, "h001")["risk"].count() == len(rows.filter(site="h001"))
    assert any("could not be scored, as a notice explains: h000" in text for text in run.summary)
    assert any("could be trained without h000" in notice for notice in run.metrics["notices"])


def test_a_patient_at_two_sites_of_an_export_is_in_the_summary():
    run = crossvalidate("regression", ROWS.with_columns(patient=pl.col("id") // 2), **QUICK)
    assert any("occur at several sites of one export" in text for text in run.summary)


def test_stays_and_photographs_are_cross_validated(hospitals, clinics):
    stays = {site.name: first_stays(records(site), 120) for site in hospitals}
    twin = crossvalidate("twin", stays, epochs=1, **QUICK)
    assert len(at(twin, "east")) == len(stays["east"])
    assert twin.simulated
    tiny = {"backbone": "test_resnet", "weights": "random", "size": 32, "frozen": True}
    images = crossvalidate("images", clinics, epochs=1, **tiny, **QUICK)
    assert images.predictions["risk"].count() == 240
    assert len(predict(images.model, clinics[0]).predictions) == 80


@pytest.mark.parametrize(
    ("learner", "options", "message"),
    [
        ("forest", {}, "no learner 'forest'"),
        ("regression", {"against": "regression"}, "same models again"),
        ("regression", {"against": "images"}, "different kinds of data"),
        ("trees", {"epochs": 3}, "no use for `epochs`"),
        ("twin", {"size": 64}, "no use for `size`"),
        ("trees", {"folds": 1}, "`folds` must be"),
    ],
)
def test_options_that_cannot_work_are_refused(learner, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        crossvalidate(learner, ROWS, tmp_path / "run", **options)


def test_one_site_or_a_copy_of_one_is_refused(hospitals, tmp_path):
    with pytest.raises(InputError, match="needs two or more"):
        crossvalidate("regression", hospitals[0], tmp_path / "run")
    copy = write(tmp_path / "copy.csv", records(hospitals[0]))
    with pytest.raises(InputError, match="neither would be new"):
        crossvalidate("regression", [*hospitals, copy], tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_later_scores_of_the_patients_that_it_was_fitted_to_are_apparent(hospitals):
    *sites, new = hospitals
    run = crossvalidate("twin", sites, epochs=4, **QUICK)
    for later in (
        recalibrate(run, sites, resamples=0),
        recalibrate(run, sites[0], resamples=0),
        train("twin", sites, from_model=run, epochs=1, resamples=0),
        prune(run, sites, resamples=0),
    ):
        assert set(later.metrics["roles"].values()) == {"apparent"}
        assert "apparent, and no validation" in later.summary[0]
    further = train("twin", new, from_model=run, epochs=1, resamples=0)
    assert set(further.metrics["roles"].values()) == {"internal test"}


def test_a_models_own_sites_say_nothing_of_a_new_site():
    sites = by_name(cohort(3000, 6).with_row_index("id"))
    own, new = (dict(list(sites.items())[half]) for half in (slice(3), slice(3, 6)))
    model = Regression().fit(own)
    alone, outside, both = (validate(model, at, resamples=200) for at in (own, new, new | own))
    assert alone.metrics["across_sites"]["auroc"]["prediction_lower"] is None
    assert "No external site was scored" in alone.summary[0]
    roles = dict.fromkeys(own, "apparent") | dict.fromkeys(new, "external")
    assert both.metrics["roles"] == roles
    assert outside.metrics["across_sites"]["auroc"]["prediction_lower"] is not None
    assert both.metrics["across_sites"]["auroc"] == outside.metrics["across_sites"]["auroc"]
    stored = both.learner.model_.card.validations
    assert [(one.role, set(one.names)) for one in stored] == [("external", set(new))]
