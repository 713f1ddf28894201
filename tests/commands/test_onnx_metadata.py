"""An exported file says what it predicts, by when, and from what."""

import json

import numpy as np
import polars as pl
import pytest
from builders import cohort, write
from onnxruntime import InferenceSession

import secondsite
from secondsite.learners.card import Card
from secondsite.sites.records.dictionary import Entry
from secondsite.sites.records.outcomes import event_within
from secondsite.sites.records.stays import Target


@pytest.mark.parametrize("learner", [secondsite.Regression, secondsite.Trees])
def test_the_metadata_has_the_outcome_and_each_input_s_unit_and_range(learner, tmp_path):
    rows = cohort(400).drop("site").rename({"label": "died"})
    rows = rows.with_columns(days=np.random.default_rng(0).integers(1, 60, len(rows)))
    rows[0, "pressure"] = 777
    write(tmp_path / "site" / "data.csv", rows)
    settings = (
        'data = "data.csv"\nhorizon = "30d"\ntime_unit = "days"\n[units]\npressure = "mmHg"\n'
    )
    write(tmp_path / "site" / "site.toml", f'{settings}[columns]\nlabel="died"\nfollow_up="days"')
    path = secondsite.export(learner().fit(tmp_path / "site"), tmp_path / "model.onnx").path
    about = InferenceSession(path).get_modelmeta().custom_metadata_map
    assert json.loads(about["outcome"])["event"] == "died"
    assert json.loads(about["horizon"]) == "30 days"
    inputs = json.loads(about["inputs"])
    assert list(inputs) == json.loads(about["variables"])
    assert (inputs["pressure"]["unit"], inputs["age"]["unit"]) == ("mmHg", None)
    assert inputs["stage=iii"] == {"unit": None, "range": [0, 1]}
    for name in ("pressure", "age"):
        assert rows.select(pl.col(name).is_between(*inputs[name]["range"]).mean()).item() > 0.9
    assert inputs["pressure"]["range"][1] < 250


def test_the_event_has_the_word_that_the_site_gives_it():
    rows = cohort(200, 1).with_columns(pl.col("label").replace_strict({0: "Alive", 1: "Expired"}))
    site = secondsite.describe_site(
        rows.rename({"label": "status"}), positive="Expired", columns={"label": "status"}
    )
    assert secondsite.Regression().fit(site).model_.card.event == "status = Expired"


@pytest.mark.parametrize(
    ("words", "horizon"),
    [
        (event_within(6, "hours"), "6 hours"),
        (f"{event_within(48, 'days')}, judged at hour 24", "2 days"),
        (event_within(5, ""), "5"),
        (Target().words, None),
    ],
)
def test_the_horizon_is_the_one_in_the_outcome_s_words(words, horizon):
    assert Card(0, target=Target(words=words)).horizon == horizon


@pytest.mark.parametrize(
    ("column", "positive", "event"),
    [("status", "Expired", "status = Expired"), ("label", "dead", "dead"), ("label", None, "")],
)
def test_the_event_is_called_what_the_data_calls_it(column, positive, event):
    assert Card(0, positive=positive, dictionary=(Entry(column, "", "label", ""),)).event == event
