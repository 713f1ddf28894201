"""Times that state their unit, files that are what their names say, and words on censoring."""

from datetime import timedelta

import lost
import polars as pl
import pytest
import truth
from builders import first_stays
from polars.testing import assert_frame_equal

import secondsite
from secondsite import InputError
from secondsite.tables.durations import hours_of

pytestmark = pytest.mark.usefixtures("undrawn")
FEW = first_stays(truth.cohort(truth.NORTH, 20, 1)[1].records("north"), 4)
IN_MINUTES = secondsite.describe_site(FEW.with_columns(pl.col("time") * 60), time_unit="minutes")
DATED = FEW.with_columns(time=pl.datetime(2024, 1, 1) + pl.duration(hours="time"))


@pytest.mark.parametrize(
    ("text", "hours"),
    [("13h", 13), ("13 hrs", 13), ("90 mins", 1.5), (".5d", 12), ("2 wks", 336), ("6mos", 4383)],
)
def test_units_are_read_as_people_write_them(text, hours):
    assert hours_of(text) == hours


def test_a_time_with_a_unit_is_the_same_on_every_clock(skilled):
    def forecast(site, at):
        return secondsite.forecast(skilled, site, steps=1, at=at, paths=4)

    hourly = forecast(FEW, 8)
    for site, at in ((FEW, "8h"), (IN_MINUTES, "8h"), (IN_MINUTES, "480min"), (IN_MINUTES, 480)):
        assert_frame_equal(forecast(site, at).forecast.drop("time"), hourly.forecast.drop("time"))
    assert forecast(IN_MINUTES, "8h").units == (
        "The column time is in minutes, and each step is 1 hour."
    )
    assert_frame_equal(forecast(DATED, "0.25d").forecast, forecast(DATED, 6).forecast)
    with pytest.raises(InputError, match=r'could mean 8 minutes or 8 hours\. Write "8min" or "8h"'):
        forecast(IN_MINUTES, 8)
    with pytest.raises(InputError, match="could mean 8 minutes or 8 months"):
        forecast(FEW, "8m")
    with pytest.raises(InputError, match="could mean 8 minutes or 8 hours"):
        secondsite.plan(skilled, IN_MINUTES, at=8)


def test_a_live_patient_takes_times_with_units(skilled):
    risks = []
    for times in ((1, 3), ("60min", timedelta(hours=3))):
        patient = secondsite.follow(skilled)
        risks.append([patient.update({"time": time, "HR": 120}) for time in times])
    assert risks[0] == risks[1]


@pytest.mark.parametrize(
    ("command", "name", "fix"),
    [
        ("export", "m.pdf", "m.onnx"),
        ("predict", "risks.parquet", "risks.csv"),
        ("predict", "risks.csv.gz", "risks.csv"),
        ("forecast", "ahead.XLSX", "ahead.csv"),
        ("plan", "plans.csv", "plans"),
        ("explain", "why.html", "why"),
    ],
)
def test_a_name_that_promises_another_format_is_refused_first(command, name, fix, tmp_path):
    absent = ["no-model"] if command == "export" else ["no-model", "no-site"]
    options = {"steps": 1} if command == "forecast" else {}
    with pytest.raises(InputError, match=rf"names a .* a name such as {fix}\.$"):
        getattr(secondsite, command)(*absent, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def report(folder, rows, **options):
    options = {"follow_up": "follow_up", "horizon": 365, "resamples": 0} | options
    secondsite.validate(rows, folder, **options)
    return (folder / "report.html").read_text()


def test_a_report_describes_only_the_follow_up_that_it_had(tmp_path):
    rows, risk = lost.patients(600, 1, competing=True)
    rows, ended = rows.drop("site").with_columns(risk=risk()), pl.col("label") > 0
    plain = rows.with_columns(label=pl.col("label") == 1)
    complete = plain.with_columns(follow_up=pl.when(ended).then("follow_up").otherwise(400))
    share = plain.select((~ended & (pl.col("follow_up") < 365)).mean()).item()
    pages = {
        "complete": report(tmp_path / "a", complete),
        "censored": report(tmp_path / "b", plain),
        "competing": report(tmp_path / "c", rows, competing=2),
        "delayed": report(tmp_path / "d", lost.entrants(900)[0], entry="entry"),
    }
    for words, where in {
        "nobody was censored": ["complete"],
        "inverse of its probability": ["censored", "competing", "delayed"],
        "Kaplan": ["censored", "delayed"],
        "competing event counts": ["competing"],
        "entered late": ["delayed"],
        f"{share:.0%} of the patients were censored": ["censored"],
        "again in each resample": [],
    }.items():
        assert [name for name, page in pages.items() if words in page] == where, words


def test_validate_takes_a_horizon_in_the_unit_that_a_run_states(tmp_path):
    rows = lost.patients(600)[0].drop("site").with_columns((pl.col("follow_up") / 30.4).ceil())
    site = lost.site(rows, time_unit="months", horizon="1y")
    given = secondsite.predict(secondsite.Regression().fit(site), site).predictions
    assert given["time_unit"].unique().to_list() == ["months"]

    def observed(table, **options):
        found = secondsite.validate(table, tmp_path, resamples=0, force=True, **options)
        return next(iter(found.metrics["sites"].values()))["observed_risk"]["value"]

    plain, earlier = given.drop("time_unit", "horizon"), observed(given, horizon=11)
    assert observed(given, horizon="365d") == pytest.approx(observed(given))
    assert observed(plain, follow_up="follow_up", horizon="1y", time_unit="months") > earlier
    assert "The horizon is 12 months" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match="time_unit='days'"):
        observed(plain, follow_up="follow_up", horizon="1y")


def test_a_model_is_saved_only_under_a_name_for_its_format(tmp_path):
    model = secondsite.Regression().fit(lost.site(lost.patients(200)[0].drop("site")))
    with pytest.raises(InputError, match=r"a name such as m\.safetensors"):
        model.save(tmp_path / "m.onnx")
