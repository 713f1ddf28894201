"""Try to read patients back from the scores that a node sends."""

import json

import lost
import numpy as np
import polars as pl
import pytest
from builders import cohort, first_stays, records, write

import secondsite
from secondsite.federation.coordinator import Job, coordinate
from secondsite.federation.node import Node
from secondsite.federation.protocol import Request, packed
from secondsite.learners.options import RegressionOptions


def patients(count, seed=1):
    return cohort(count, 1, seed).drop("site")


def with_events(count, events):
    return patients(count).with_columns(label=(pl.int_range(count) < events).cast(int))


def hospital(folder, rows, settings=""):
    write(folder / "rows.csv", rows)
    return Node(write(folder / "site.toml", f'data = "rows.csv"\n{settings}').parent, folder)


def sent(node, model, step="validate", kind="regression"):
    """What the node sends as its scores, with lists in the place of arrays."""
    asked = packed(Request(step, "there", kind, {}, resamples=40), model.model_file().to_bytes())
    reply = json.loads(node.answer(asked).text, object_hook=lambda one: one.get("[array]", one))
    assert reply["failure"] is None
    return reply["findings"]


@pytest.fixture(scope="module")
def model():
    return secondsite.train_regression(patients(600, 0), resamples=0)


def defined(evidence):
    return [key for key, found in evidence["measures"].items() if found["value"] is not None]


@pytest.mark.parametrize(
    ("events", "settings"),
    [(3, ""), (3, "min_cell_count = 1"), (14, "min_patients = 20"), (14, "min_cell_count = 15")],
)
def test_a_node_hides_few_events_by_its_own_limit(events, settings, model, tmp_path):
    def reply(name, count):
        return sent(hospital(tmp_path / name, with_events(200, count), settings), model)["evidence"]

    evidence = reply("one", events)
    assert evidence["counts"] == reply("other", events - 1)["counts"]
    assert defined(evidence) == ["auroc"]
    assert not evidence["curves"]


@pytest.mark.parametrize("in_test", [0, 5])
def test_a_hospital_of_25_answers_and_tells_nothing_of_its_test_part(in_test, model, tmp_path):
    split = ["test"] * in_test + ["train"] * (25 - in_test)
    node = hospital(tmp_path, with_events(25, 5).with_columns(split=pl.Series(split)))
    evidence = sent(node, model, "test")["evidence"]
    assert not defined(evidence)
    assert not evidence["draws"]
    assert "every row has the event" not in str(evidence)
    assert evidence["counts"]["patients"] <= 1


@pytest.mark.parametrize("followed", [False, True])
def test_no_step_of_a_curve_is_a_few_patients(followed, model, tmp_path):
    rows, settings = patients(500), ""
    if followed:
        rows, settings = (
            lost.patients(900, 0, 1)[0].drop("site"),
            'time_unit = "days"\nhorizon = 365',
        )
    node = hospital(tmp_path / "site", rows, settings)
    if followed:
        other = lost.site(lost.patients(500, 1, 1)[0].drop("site"))
        model = secondsite.train_regression(other, resamples=0)
    evidence = sent(node, model)["evidence"]
    (curves,), counts = evidence["curves"].values(), evidence["counts"]
    sizes = counts["patients_without_event"], counts["patients_with_event"]
    steps = np.diff(curves["roc"]) * np.array(sizes)
    assert steps.shape[1] > 5
    assert steps.min() > (8 if followed else 10.99)  # with follow-up, the rows have weights
    assert not curves["risk_groups"]
    assert not evidence["draws"]


def test_one_missed_event_does_not_follow_from_the_sensitivity(model, tmp_path):
    rows = patients(400)
    alarm = secondsite.predict(model, rows).predictions["alarm"].to_numpy() == 1
    label = alarm & (np.arange(400) % 2 == 0)
    label[np.flatnonzero(~alarm)[0]] = True
    found = defined(sent(hospital(tmp_path, rows.with_columns(label=label * 1)), model)["evidence"])
    assert "observed_expected" in found
    assert not {"sensitivity", "npv", "ppv", "net_benefit"} & set(found)


def test_a_twin_sends_no_error_of_a_vital_that_one_patient_has(trained, hospitals, tmp_path):
    rows = first_stays(records(hospitals[2]), 30)
    rows = rows.with_columns(HR=pl.when(pl.col("id") == rows["id"][0]).then("HR"))
    errors = sent(hospital(tmp_path, rows), trained, kind="twin")["forecast_errors"]
    vitals = errors["next_step"]["vital_rmse"]
    assert [name for name, pair in vitals.items() if pair[1]["value"] is None] == ["HR"]
    assert errors["by_time_ahead"][0]["free_running"]["variables"].keys() == vitals.keys() - {"HR"}


def test_the_coordinator_takes_the_strictest_limit_and_adds_up_no_hidden_count(tmp_path, undrawn):
    nodes = {
        "large": hospital(tmp_path / "large", patients(900, 2)),
        "strict": hospital(tmp_path / "strict", patients(500, 3), "min_cell_count = 20"),
        "few": hospital(tmp_path / "few", with_events(100, 15)),
        "tiny": hospital(tmp_path / "tiny", with_events(5, 5)),
    }
    job = Job(("large",), tuple(nodes)[1:], tmp_path / "run", RegressionOptions(), resamples=40)
    report = coordinate(job, lambda asked: {n: nodes[n].answer(asked[n]) for n in asked}, None)
    counts = report.metrics["counts"]
    assert report.metrics["settings"]["min_cell_count"] == 20
    assert counts["few"]["patients_with_event"] == ["<20"]
    assert counts["tiny"]["patients"] == "<11"
    total = (report.folder / "tables" / "cohort.csv").read_text("utf-8-sig").splitlines()[1]
    events = sum(counts[name]["patients_with_event"][0] for name in ("large", "strict"))
    assert total.endswith(f",{events}")
