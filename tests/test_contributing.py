"""The examples of CONTRIBUTING.md, each put where that page says."""

import re

import pytest
from builders import prediction_table, read_site, write
from manual import ROOT, blocks

import secondsite
from secondsite.metrics import measures
from secondsite.sites.records.layouts import recognise

LAYOUT, MEASURE = (text for kind, _, text in blocks(ROOT / "CONTRIBUTING.md") if kind == "py")


def defined(text, module):
    exec(text, names := dict(vars(module)))
    return (names[re.search(r"def (\w+)", text)[1]],)


def test_a_new_layout(tmp_path, monkeypatch):
    monkeypatch.setattr(recognise, "LAYOUTS", recognise.LAYOUTS + defined(LAYOUT, recognise))
    site = read_site(write(tmp_path / "ward.jsonl", '{"id": "a", "time": 1, "HR": 88}\n'))
    assert (site.layout, site.data.values.tolist()) == ("JSON lines", [[88]])


def test_a_new_measure(tmp_path, monkeypatch):
    monkeypatch.setattr(measures, "STATISTICS", measures.STATISTICS + defined(MEASURE, measures))
    table = prediction_table().drop("site")
    found = secondsite.validate(table, tmp_path, resamples=50).metrics["sites"]["all"]["mean_risk"]
    assert found["value"] == pytest.approx(table["risk"].mean())
    assert found["lower"] < found["value"] < found["upper"]
