import json
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import onnxruntime
import pandas as pd
import polars as pl
import pytest
import truth
from builders import first_stays
from polars.testing import assert_frame_equal

import secondsite
from secondsite import InputError
from secondsite.forecasting.live import RowReader
from secondsite.sites.records.levels import Level

ROWS = truth.cohort(truth.NORTH, 30, 3)[1].records("north")
STAY = ROWS.filter(id=ROWS.sort("time")["id"][-1])


def test_row_by_row_is_the_batch_result(skilled):
    patient, plan = secondsite.follow(skilled), truth.plan(4, fluids=1)
    risks = [patient.update(row) for row in STAY.iter_rows(named=True)]
    np.testing.assert_allclose(risks, secondsite.predict(skilled, STAY).predictions["risk"], 1e-4)
    for options in ({}, {"plan": plan}):
        batch = secondsite.forecast(skilled, STAY, steps=4, **options).forecast.drop("id", "time")
        assert_frame_equal(patient.forecast(4, **options), batch, abs_tol=2e-3)


def test_steps_with_no_row_pass_by_the_time(skilled):
    gappy, patient = (
        STAY.filter(pl.col("time") % 5 < 3, pl.col("time") > 1),
        secondsite.follow(skilled),
    )
    gappy = gappy.with_columns(time=datetime(2024, 1, 1) + pl.duration(hours="time"))
    risks = [patient.update(row) for _, row in pd.DataFrame(gappy.to_dicts()).iterrows()]
    batch = gappy.join(
        secondsite.predict(skilled, gappy).predictions.cast({"time": pl.Datetime("us")}),
        on="time",
        maintain_order="left",
    )
    np.testing.assert_allclose(risks, batch["risk"], 1e-4)


def test_a_refused_row_changes_nothing(skilled, caplog):
    patient, other = secondsite.follow(skilled), secondsite.follow(skilled)
    with pytest.raises(InputError, match="update"):
        patient.forecast(1)
    first = {"id": "a", "time": 1, "HR": 80}
    assert patient.update(first) == other.update(first | {"Puls": 3})
    assert "ignores Puls" in caplog.text
    for row, message in (
        ({"HR": "fast"}, "HR is 'fast'"),
        ({"HR": float("inf")}, "not a finite number"),
        ({"HR": 1, "hr": 2}, "twice"),
        ({"id": "b"}, "once for each stay"),
        ({"time": 1}, "does not follow"),
        ({"time": 2.5}, "whole steps"),
        ({"time": "soon"}, "not a time"),
        ({"stay_id": "b"}, "once for each stay"),
        ({"HR": "1,000"}, "not a finite number"),
        ([80], "as a dict does"),
    ):
        with pytest.raises(InputError, match=message):
            patient.update(row)
    assert patient.update({"time": 2, "hr": "90", "MAP": None}) == other.update({"HR": 90})


def test_a_row_is_read_as_in_a_table():
    read, berlin = RowReader(["vent", "pH"], 1.0), ZoneInfo("Europe/Berlin")
    for start in (datetime(2024, 3, 30, 23, tzinfo=UTC), datetime(2024, 10, 26, 23, tzinfo=UTC)):
        read({"time": np.nan})
        times = [(start + timedelta(hours=hour)).astimezone(berlin) for hour in range(4)]
        assert [len(read({"time": time})[0]) for time in times] == [1] * 4
    later = read({"time": np.datetime64("2024-10-27T04:00"), "vent": "no", "pH": "<6,8"})[0]
    np.testing.assert_allclose(later, [[np.nan, np.nan], [0, 6.8]])


def test_a_category_sets_its_levels():
    read = RowReader(["HR", Level("unit", "CCU"), Level("unit", "MICU")], 1.0)
    rows = [
        read(row)[0][0] for row in ({"Unit": "micu"}, {"unit": "other"}, {"unit": None, "HR": 5})
    ]
    np.testing.assert_array_equal(rows, [[np.nan, 0, 1], [np.nan, 0, 0], [5, np.nan, np.nan]])


def test_the_exported_step_gives_the_batch_risks_and_forecasts(skilled, tmp_path):
    table = first_stays(ROWS, 5).filter(pl.col("time") <= 4)
    path = secondsite.export(skilled, tmp_path / "twin.onnx").path
    session = onnxruntime.InferenceSession(path)
    about = session.get_modelmeta().custom_metadata_map
    assert "no hidden confounding" in about["what_if_assumes"]
    carried, risks = np.zeros((5, session.get_inputs()[1].shape[1]), np.float32), []
    for hour in range(1, 5):
        values = table.filter(time=hour).select(json.loads(about["variables"])).cast(pl.Float32)
        risk, carried, *ends = session.run(None, {"values": values.to_numpy(), "carried": carried})
        risks.append(risk)
    batch = secondsite.predict(skilled, table).predictions["risk"]
    np.testing.assert_allclose(np.hstack(risks).ravel(), batch, 1e-4)
    forecast = secondsite.forecast(skilled, table, steps=1).forecast
    for at, name in enumerate(json.loads(about["forecast"])):
        expected = forecast.filter(variable=name).select("mean", "lower", "upper")
        np.testing.assert_allclose(np.array(ends)[..., at].T, expected, atol=2e-3)
    assert b"secondsite/twin" not in path.read_bytes()
