import numpy as np
import polars as pl
import pytest
from builders import cohort, read_site

import secondsite
from secondsite import InputError, train_trees
from secondsite.learners.registry import load
from secondsite.learners.trees import growing

SITES = {name: cohort(n, seed=n).drop("site") for name, n in {"a": 900, "b": 300, "c": 12}.items()}
NEW = cohort(300, seed=1).drop("site")


def fit(names, folder=None, **options):
    return train_trees({name: SITES[name] for name in names}, folder, resamples=0, **options)


def logits(run):
    return load(run, "cpu").logits(read_site(NEW).data)


@pytest.fixture(scope="module")
def run():
    return fit("abc")


def test_the_logit_is_the_mean_of_the_sites_own_by_their_events(run):
    labels = [read_site(SITES[name]).parts(0)[0].labels for name in "ab"]
    weights = [min(y.sum(), (1 - y).sum()) // 5 * 5 for y in labels]
    alone = [logits(fit(name)) for name in "ab"]
    np.testing.assert_allclose(logits(run), np.average(alone, 0, weights), atol=1e-6)
    assert any(said.startswith("c has under 10") for said in run.metrics["notices"])


def test_the_order_of_the_sites_changes_no_risk_and_no_alarm(run):
    ours, theirs = (secondsite.predict(r.model, NEW).predictions for r in (run, fit("cba")))
    assert ours.equals(theirs)


def test_a_site_that_returns_replaces_its_trees(run):
    np.testing.assert_array_equal(logits(fit("b", from_model=run.model)), logits(run))


@pytest.mark.parametrize("options", [{"fragments": 2}, {"pooled": True}])
def test_a_site_that_is_cut_otherwise_cannot_return(run, options):
    with pytest.raises(InputError, match="other `fragments` or `pooled`"):
        fit("ab", from_model=run.model, **options)


def test_sites_that_are_all_tiny_are_sent_to_the_regression(tmp_path):
    with pytest.raises(InputError, match="train regression"):
        fit("c", tmp_path)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_drawing_fewer_rows_keeps_the_event_rate(monkeypatch):
    rows = cohort(6000).drop("site")
    rows = rows.with_columns(label=pl.col("label") * (pl.int_range(6000) % 5 == 0))
    monkeypatch.setattr(growing, "FEWEST_OTHERS", 0)
    monkeypatch.setattr(growing, "MOST_CELLS", 8000)
    raw = logits(train_trees(rows, resamples=0))
    assert np.mean(1 / (1 + np.exp(-raw))) == pytest.approx(rows["label"].mean(), rel=0.25)


def test_it_learns_from_time_series(hospitals):
    found = train_trees(hospitals[:2], external=hospitals[2], resamples=0)
    assert found.metrics["sites"]["east"]["auroc"]["value"] > 0.88
