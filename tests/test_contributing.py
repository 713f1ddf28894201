"""The examples of CONTRIBUTING.md, each put where that page says."""

import re
from dataclasses import replace

import numpy as np
import pytest
from builders import make_sample, prediction_table, read_site, write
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


def test_a_new_measure(monkeypatch):
    monkeypatch.setattr(measures, "STATISTICS", measures.STATISTICS + defined(MEASURE, measures))
    table = prediction_table().drop("site")
    found = secondsite.validate(table, resamples=50).metrics["sites"]["all"]["mean_risk"]
    assert found["value"] == pytest.approx(table["risk"].mean())
    assert found["lower"] < found["value"] < found["upper"]


def test_a_new_measure_is_weighted_for_those_who_were_lost(monkeypatch):
    monkeypatch.setattr(measures, "STATISTICS", measures.STATISTICS + defined(MEASURE, measures))
    times, endings = [1, 2, 3, 9], [1, 0, 1, 0]  # the second row's weight goes to the last two
    sample = make_sample(np.array([1.0, 0, 1, 0]), np.array([0.8, 0.1, 0.6, 0.2]))
    followed = replace(sample, follow_up=np.c_[times, endings].astype(float), horizon=5.0)
    found = measures.measure(followed, 0)["mean_risk"].values[0]
    assert found == pytest.approx((0.8 + 1.5 * 0.6 + 1.5 * 0.2) / 4)
