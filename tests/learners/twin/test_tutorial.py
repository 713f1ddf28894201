"""docs/tutorials/own-modules.md, as a reader would run it."""

import manual
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

PAGE = manual.ROOT / "docs" / "tutorials" / "own-modules.md"


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn", "rough_fisher", "large_batches", "few_paths")
def test_a_transformer_is_compared_with_the_gru_in_under_40_lines(tmp_path, monkeypatch):
    assert sum(text.count("\n") for *_, text in manual.blocks(PAGE)) < 40
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # other processes would take no shortcut
    names, _ = manual.follow(PAGE)
    run, other = names["run"], pl.read_csv(tmp_path / "comparison" / "against.csv")
    ours, theirs = (roc_auc_score(t["label"], t["risk"]) for t in (run.predictions, other))
    difference = run.metrics["overall_comparison"]["difference"]["auroc"]["value"]
    assert difference == pytest.approx(ours - theirs)
    assert ours != theirs
    assert "Transformer" in run.metrics["settings"]["transition"]
    assert names["forecast"]["mean"].is_finite().all()
