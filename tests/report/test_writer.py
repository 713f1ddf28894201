"""The one writer of folders."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import secondsite
from secondsite.errors import InputError
from secondsite.learners.registry import load
from secondsite.notices import keep_notices, notice
from secondsite.report.page import Figure, Page, ReportTable, Section
from secondsite.report.writer import write_folder

TABLE = ReportTable("main", "Caption", ["Site", "AUROC"], [["north", "0.8"]])


def page_with(figure):
    return Page(
        "Title", [Section("Summary", ["All is well."], [], [TABLE], [Figure("a", "", figure)])]
    )


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def cohort():
    rng = np.random.default_rng(0)
    x = rng.normal(size=400)
    return pl.DataFrame({"x": x, "label": (x + rng.normal(size=400) > 0).astype(int)})


def test_a_folder_has_the_page_the_files_and_the_keys_that_all_metrics_share(tmp_path):
    files = {"plan.csv": pl.DataFrame({"a": ["=1+1"]}), "patients.html": Page("Each", [])}
    with keep_notices():
        notice("Look.")
        fields = write_folder(
            tmp_path, page_with(b"<svg/>"), {"rows": 7}, files, False, table=TABLE
        )
    attachments = ["figures/a.svg", "tables/main.csv", "patients.html"]
    assert names_in(tmp_path) == {*attachments, "plan.csv", "report.html", "metrics.json"}
    assert (tmp_path / "plan.csv").read_text() == "a\n'=1+1\n"
    assert fields["metrics"] == json.loads((tmp_path / "metrics.json").read_text())
    assert fields["metrics"] == {
        "format_version": 1,
        "summary": ["All is well."],
        "simulated": False,
        "rows": 7,
        "notices": ["Look."],
        "attachments": attachments,
    }
    bare = Page("Title", [Section("Summary")])
    with pytest.raises(InputError, match="already holds a run"):
        write_folder(tmp_path, bare, {}, {}, False, table=TABLE)
    write_folder(tmp_path, bare, {}, {}, True, table=TABLE)
    assert names_in(tmp_path) == {"plan.csv", "report.html", "metrics.json"}


def test_without_a_folder_nothing_is_drawn_or_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = page_with(lambda: pytest.fail("drawn"))
    fields = write_folder(None, page, {}, {"patients.html": page}, False, table=TABLE)
    assert fields["folder"] is None
    assert fields["metrics"]["attachments"] == []
    assert not names_in(tmp_path)


def test_only_a_run_with_a_model_removes_the_earlier_model(tmp_path, cohort, monkeypatch, undrawn):
    run = secondsite.train_regression(cohort, tmp_path, resamples=0)
    stored = run.model.read_bytes()
    secondsite.validate(tmp_path, tmp_path, resamples=0, force=True)
    assert run.model.read_bytes() == stored
    assert (tmp_path / "predictions.csv").exists()

    unstored = replace(run.model_file(), why_not_stored="It holds code.")
    monkeypatch.setattr(type(load(run, "cpu")), "to_file", lambda self: unstored)
    secondsite.train_regression(cohort, tmp_path, resamples=0, force=True)
    assert names_in(tmp_path) >= {"report.html", "predictions.csv"}
    assert "model.safetensors" not in names_in(tmp_path)
