"""Compare a model with several others, in `validate` and in `crossvalidate`."""

import csv
import json

import numpy as np
import polars as pl
import pytest
from builders import cohort, write
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import brier_score_loss, roc_auc_score, roc_curve

import secondsite
from secondsite import InputError
from secondsite.experiments import comparison, cross_validation
from secondsite.experiments.validation import validate_predictions
from secondsite.metrics import comparison as pairs
from secondsite.sites.predictions.columns import Columns
from secondsite.sites.predictions.reading import read_predictions
from secondsite.tables.reading import table_of

QUICK = {"resamples": 0, "cores": 1}


def simulated(sites=("a", "b", "c"), patients=300):
    """The true risks, a noisy copy of them, and risks in the same order that are far too high."""
    rng, size = np.random.default_rng(0), len(sites) * patients
    logit = rng.normal(-0.7, 1.4, size)
    logits = {"risk": logit, "noisy": logit + rng.normal(0, 2, size), "high": logit + 2}
    risks = {name: 1 / (1 + np.exp(-x)) for name, x in logits.items()}
    label = (rng.random(size) < risks["risk"]).astype(int)
    return pl.DataFrame(
        {"site": np.repeat(sites, patients), "id": range(size), "label": label, **risks}
    )


ROWS = simulated()


def risks_of(column, rows=ROWS):
    return rows.select("site", "id", risk=column).reverse()


def said(report):
    return " ".join(report.summary)


def test_each_of_several_comparisons_is_that_of_a_run_with_two_models(undrawn):
    options = {"resamples": 40, "threshold": 0.3}
    found = secondsite.validate(ROWS, against_risk=["noisy", "high"], **options).metrics
    assert found["models"] == ["risk", "noisy", "high"]
    for other, each in found["against"].items():
        alone = secondsite.validate(ROWS, against_risk=other, **options).metrics
        assert "against" not in alone
        assert each == {key: alone[key] for key in each}
        gap = each["overall_comparison"]["difference"]
        for key, reference in (("auroc", roc_auc_score), ("brier", brier_score_loss)):
            ours, theirs = (reference(ROWS["label"], ROWS[c]) for c in ("risk", other))
            assert gap[key]["value"] == pytest.approx(ours - theirs)
    assert found["comparisons"] == found["against"]["noisy"]["comparisons"]


def test_the_first_models_resamples_are_made_once_and_change_nothing(monkeypatch, undrawn):
    made, measure = [], pairs.measure
    for module in (pairs, comparison):
        monkeypatch.setattr(module, "measure", lambda *a, **k: made.append(a) or measure(*a, **k))
    one = ROWS.filter(site="a")
    found = secondsite.validate(one, against_risk=["noisy", "high"], resamples=40).metrics
    assert len(made) == 2
    first, second = (read(one, column).samples()["a"] for column in ("risk", "noisy"))
    afresh = pairs.compare(first, second, 40).difference["auroc"]
    assert found["comparisons"]["a"]["difference"]["auroc"] == afresh.as_json()


def read(rows, column):
    return read_predictions(table_of(rows, "rows"), Columns(risk=column), None)


def test_the_curves_are_of_the_same_rows_and_of_no_internal_test():
    rows = ROWS.with_columns(noisy=pl.when(pl.col("id") % 3 > 0).then("noisy"))
    first, *others = (read(rows, column) for column in ("risk", "noisy", "high"))
    roles = {"a": "internal test", "b": "external", "c": "external"}
    names = "risk", "noisy", "high"
    found = validate_predictions(first, roles, (), 0, 11, others, names).side_by_side
    external = rows.filter(pl.col("site") != "a")
    shared = external.drop_nulls()
    assert not found.on_all_rows
    for name in names:
        false, true, _ = roc_curve(shared["label"], shared[name])
        curves = found.curves[name]["event"]
        assert np.trapezoid(*curves.roc[::-1]) == pytest.approx(np.trapezoid(true, false), abs=2e-3)
        alarms = shared.filter(pl.col(name) >= 0.5)["label"]  # where a false alarm weighs 1
        assert curves.decision.model[-50] == pytest.approx((2 * alarms - 1).sum() / len(shared))
    for name, used in (("noisy", shared), ("high", external)):
        expected = roc_auc_score(used["label"], used[name])
        assert found.comparisons[name].second["auroc"].value == pytest.approx(expected)


def test_the_command_line_draws_one_figure_of_each_kind_and_one_table(tmp_path, cli):
    one, out = ROWS.filter(site="a"), tmp_path / "out"
    first = write(tmp_path / "ours.csv", one)
    files = [write(tmp_path / f"{c}.csv", risks_of(c, one)) for c in ("noisy", "high")]
    flags = [part for path in files for part in ("--against", path)]
    assert cli("validate", first, *flags, "--out", out, "--resamples", 0)[0] == 0
    names = ["ours.csv", "noisy.csv", "high.csv"]
    for kind in ("roc", "calibration", "decision"):
        drawn = (out / "figures" / f"models_{kind}_1.svg").read_text()
        assert all(name in drawn for name in names)
    table = list(csv.DictReader((out / "tables/models.csv").read_text("utf-8-sig").splitlines()))
    assert [row["Model"] for row in table] == names
    areas = [roc_auc_score(one["label"], one[column]) for column in ("risk", "noisy")]
    assert table[1]["Difference in AUROC"] == f"{areas[0] - areas[1]:.3f}"
    assert json.loads((out / "metrics.json").read_text())["models"] == names


def test_names_tell_the_models_apart(tmp_path, undrawn):
    def names(first, **options):
        return secondsite.validate(first, resamples=0, **options).metrics["models"]

    one = ROWS.filter(site="a")
    frames = [risks_of(column, one) for column in ("noisy", "high")]
    for folder in "xy":
        (tmp_path / folder).mkdir()
    x, y = (write(tmp_path / folder / "p.csv", one) for folder in "xy")
    assert names(one, against=frames) == ["model 1", "model 2", "model 3"]
    assert names(one, against={"Old": frames[0], "RISK": frames[1]}) == ["model 1", "Old", "RISK"]
    assert names(x, against_risk={"Old": "noisy", "New": "high"}) == ["risk", "Old", "New"]
    assert names(x, against=y) == ["x/p.csv", "y/p.csv"]
    both = names(x, against=y, against_risk=["noisy", "high"])
    assert both == ["x/p.csv", "p.csv: noisy", "p.csv: high"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"against": [ROWS] * 2, "against_risk": ["noisy"] * 3}, "2 tables, and .* 3 columns"),
        ({"against": {"x": ROWS}, "against_risk": {"y": "noisy"}}, "names y"),
        ({"against": {"x": ROWS, "X": ROWS}}, "nearly the same"),
        ({"against": {1: ROWS}}, "must be text"),
        ({"against": [ROWS, None]}, "None for model 3"),
        ({"against": {"old": ROWS[1:]}}, "old has other rows"),
        ({"against_risk": {"x": 3}}, "must be text"),
    ],
)
def test_models_that_cannot_be_paired_or_named_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        secondsite.validate(ROWS, **options)


def test_the_sentences_are_true_of_each_kind_of_other_model(undrawn):
    one = ROWS.filter(site="a")
    partly = pl.when(pl.col("id") % 3 > 0)
    others = {"noisy": "noisy", "high": "high", "copy": "risk", "part": partly.then("noisy")}
    against = {name: risks_of(column, one) for name, column in others.items()}
    report = secondsite.validate(one, against=against, resamples=100)
    gap = report.metrics["against"]["noisy"]["comparisons"]["a"]["difference"]["auroc"]
    assert gap["lower"] > 0
    interval = f"{gap['value']:.3f} ({gap['lower']:.3f} to {gap['upper']:.3f})"
    assert f"(risk minus noisy) is {interval} at a." in said(report)
    assert "and high have the same AUROC at a. The difference in Brier score is -" in said(report)
    assert "and copy give the same risks." in said(report)
    assert "minus part) on the rows that both predict is" in said(report)
    assert said(report).count("both predict") == 1
    assert "at a new site, expect" not in said(report)
    assert any("100 row(s) have no risk from part" in text for text in report.metrics["notices"])


def test_a_model_that_shares_no_row_is_not_said_to_be_the_same(undrawn):
    half = pl.col("id") % 2 == 0
    rows = ROWS.with_columns(risk=pl.when(half).then("risk"), noisy=pl.when(~half).then("noisy"))
    report = secondsite.validate(rows, against_risk=["noisy", "high"], resamples=20)
    assert "between risk and noisy on the rows that both predict cannot be" in said(report)


@pytest.mark.parametrize(
    ("options", "source"),
    [
        ({"threshold": 0.3}, "The threshold was given by the user."),
        ({}, "The alarms came with the table, and how they were raised is not known."),
    ],
)
def test_the_report_says_where_the_alarms_came_from(options, source, tmp_path, undrawn):
    rows = ROWS.filter(site="a").with_columns(alarm=(pl.col("risk") > 0.4).cast(int))
    page = secondsite.validate(rows, tmp_path, resamples=0, **options).report.read_text()
    assert source in page
    assert "prespecified" not in page


def test_several_learners_are_cross_validated_and_resumed(tmp_path, monkeypatch, undrawn):
    rows = cohort(600, 3).with_row_index("id")
    against = [LogisticRegression(C=c) for c in (0.001, 1.0)]
    made, fold_result = [], cross_validation.Folds._fold_result

    def interrupted(self, fold):
        made.append(fold)
        if len(made) == 8:
            raise KeyboardInterrupt
        return fold_result(self, fold)

    with monkeypatch.context() as patch:
        patch.setattr(cross_validation.Folds, "_fold_result", interrupted)
        with pytest.raises(KeyboardInterrupt):
            secondsite.crossvalidate("regression", rows, tmp_path, against=against, **QUICK)
        with pytest.raises(InputError, match="unfinished run with other"):
            secondsite.crossvalidate("regression", rows, tmp_path, against=against[::-1], **QUICK)
        run = secondsite.crossvalidate("regression", rows, tmp_path, against=against, **QUICK)
    assert len(made) == 10
    names = ["LogisticRegression (C=0.001)", "LogisticRegression (C=1.0)"]
    assert run.metrics["models"] == ["regression", *names]
    files = [tmp_path / run.metrics["against_files"][name] for name in names]
    for name, file in zip(names, files, strict=True):
        found = run.metrics["against"][name]["overall_comparison"]["second"]["auroc"]["value"]
        assert found == pytest.approx(roc_auc_score(*pl.read_csv(file)["label", "risk"]))
    last = files[1].read_bytes()
    alone = secondsite.crossvalidate(
        "regression", rows, tmp_path, against={"weak penalty": against[1]}, force=True, **QUICK
    )
    assert alone.metrics["models"] == ["regression", "weak penalty"]
    assert (tmp_path / "against.csv").read_bytes() == last
    assert not any(file.exists() for file in files)
    with pytest.raises(InputError, match="same models again"):
        secondsite.crossvalidate("regression", rows, against=["trees", "trees"])
    with pytest.raises(InputError, match="same models again"):  # since it takes the threshold
        secondsite.crossvalidate("regression", rows, against="regression", threshold=0.3)


@pytest.mark.parametrize("events", [0, 6])
def test_models_are_compared_where_all_the_sites_together_have_few_events(events, undrawn):
    rows = ROWS.with_columns(label=(pl.col("id") % 150 == 0) & (pl.col("id") < 150 * events))
    report = secondsite.validate(rows, against_risk="noisy", resamples=40, min_cell_count=1)
    ours, theirs = (((rows[name] - rows["label"]) ** 2).mean() for name in ("risk", "noisy"))
    found = report.metrics["overall_comparison"]["difference"]["brier"]["value"]
    assert found == pytest.approx(ours - theirs)
