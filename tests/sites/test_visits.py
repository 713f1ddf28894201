"""Sites whose rows are visits: their steps, their labels, their eyes and their photographs."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from builders import NAN, write
from hypothesis import given
from hypothesis import strategies as st
from manual import ROOT, blocks
from PIL import Image

import secondsite
from secondsite import InputError, describe_site, inspect
from secondsite.sites.records.reader import StayReader
from secondsite.sites.records.visits import GAP_VARIABLE, Visits
from secondsite.tables.durations import duration_words, hours_of

YEAR = 8766


def read(data, **settings):
    found = inspect(describe_site(data, **settings))
    ((name, visits),) = found.sites.items()
    return visits, " ".join(found.notices[name])


def column(visits, name):
    return visits.column(visits.variables.index(name))


def clinic(**more):
    rows = {"id": list("aaabbc"), "time": [0, 0.5, 3, 1, 2.25, 0], "iop": [20, 21, 25, 15, 14, 18]}
    return pl.DataFrame(rows, strict=False).with_columns(**more)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 20_000)), min_size=1, unique=True))
def test_each_row_is_a_step_in_the_order_of_time(rows):
    table = pl.DataFrame(rows, ["id", "time"], orient="row").with_columns(x=pl.col("time") + 0.5)
    visits, _ = read(table, step="visit", time_unit="days")
    expected = table.sort("id", "time")
    assert visits.keys()["time"].to_list() == expected["time"].to_list()
    np.testing.assert_array_equal(column(visits, "x"), expected["x"])
    gaps = expected.select(pl.col("time").diff().over("id") / 365.25).to_series()
    np.testing.assert_allclose(column(visits, GAP_VARIABLE), gaps, rtol=1e-6)


@pytest.mark.parametrize(
    ("unit", "hours"), [("weeks", 168), ("months", YEAR / 12), ("years", YEAR)]
)
def test_sparse_rows_are_visits_with_a_notice(unit, hours):
    visits, notices = read(clinic(), time_unit=unit)
    assert "each is read as a visit" in notices
    np.testing.assert_allclose(visits.time, clinic()["time"] * hours)


def test_dates_months_apart_are_visits_and_a_step_still_gives_a_grid():
    days = [date(2010, 1, 1) + timedelta(days=round(365 * t)) for t in clinic()["time"]]
    visits, notices = read(table := clinic(time=pl.Series(days)))
    assert visits.keys()["time"].dt.date().to_list() == days
    assert "midnight" not in notices
    assert "midnight" in read(table, step="365d")[1]
    assert read(table, length="2y")[0].lengths.tolist() == [2, 2, 1]
    run_together = table.with_columns(pl.col("time").dt.strftime("%Y%m%d").cast(int))
    assert read(run_together, time_unit="days")[0].digest() == visits.digest()
    assert read(table, step="365d")[0].lengths.tolist() == [4, 3, 1]


def test_the_rows_of_one_day_are_one_visit_and_an_end_date_covers_it():
    start = datetime(2010, 1, 1, 9)
    times = [start + timedelta(days=d, minutes=m) for d in (0, 90, 200, 400) for m in (0, 10, 25)]
    table = pl.DataFrame({"id": "a", "time": times, "x": range(12), "end": times[8].date()})
    visits, notices = read(table)
    assert column(visits, "x").tolist() == [2, 5, 8]
    assert visits.keys()["time"].to_list() == times[2:9:3]
    assert "3 row(s) lie before the start or after the end" in notices
    at_first, _ = read(table.with_columns(label=1), at=0)
    np.testing.assert_array_equal(at_first.labels, [1, NAN, NAN])


def test_times_in_no_unit_and_a_mistyped_year_get_a_notice():
    assert "read as hours" in read(clinic(), step="visit")[1]
    typo = clinic(time=pl.Series([2010.0, 2010.5, 2011, 2011, 1912, 2010]))
    assert (
        "1 gap(s) between visits are over 10 years"
        in read(typo, step="visit", time_unit="years")[1]
    )


def test_hours_stay_a_grid_and_its_model_refuses_visits():
    assert not isinstance(read(clinic())[0], Visits)
    with pytest.raises(InputError, match=r'usually 1\.2 years apart.* step = "visit"'):
        StayReader(step=1.0)(describe_site(clinic(), time_unit="years"))
    with pytest.raises(InputError, match="asks for steps of visits, but the model's are 1 hours"):
        StayReader(step=1.0)(describe_site(clinic(), step="Visit"))


def test_a_long_table_gives_the_same_visits():
    wide = clinic(va=pl.Series([1.0, None, 0.8, 0.9, 0.7, None]))
    long = wide.unpivot(index=["id", "time"]).drop_nulls().sample(fraction=1, shuffle=True, seed=0)
    one, other = (read(table, step="visit", time_unit="years")[0] for table in (wide, long))
    assert one.digest() == other.digest()


def test_an_event_labels_the_visits_within_the_horizon():
    table = clinic(event_time=pl.Series([2.5, 2.5, 2.5, None, None, 0]))
    visits, _ = read(table, step="visit", time_unit="years", horizon="2y")
    np.testing.assert_array_equal(visits.labels, [0, 1, NAN, 0, 0, NAN])
    assert visits.target.words == "an event within 2 years"
    with pytest.raises(InputError, match=r"horizon is 0\.1 hours, but visits are usually"):
        read(table, step="visit", time_unit="years", horizon="6m")


def test_an_outcome_is_judged_at_the_last_visit_by_a_time_that_the_record_reaches():
    table = clinic(label=pl.Series([1, 1, 1, 0, 0, 1]))
    visits, notices = read(table, step="visit", time_unit="years", at="2y")
    np.testing.assert_array_equal(visits.labels, [NAN, 1, NAN, 0, NAN, NAN])
    assert "1 record(s) do not reach 2 years" in notices


def test_two_eyes_are_two_records_of_one_patient():
    table = pl.DataFrame(
        {"who": [1, 1, 1, 2], "eye": ["OD", "os", "OD", "OS"], "time": [0, 0, 1, 0], "iop": 15}
    )
    settings = {"step": "visit", "static": pl.DataFrame({"who": [2, 1], "age": [70, 50]})}
    visits, _ = read(table, columns={"id": "who", "eye": "eye"}, **settings)
    assert visits.ids.to_list() == ["1 OD", "1 OS", "2 OS"]
    assert visits.patients.to_list() == ["1", "1", "2"]
    assert set(visits.variables) == {"iop", "age", GAP_VARIABLE}
    assert column(visits, "age").tolist() == [50, 50, 50, 70]
    partly = settings | {"static": settings["static"][:1]}
    assert read(table, columns={"id": "who", "eye": "eye"}, **partly)[0].patients.equals(
        visits.patients
    )
    mixed = table.with_columns(eye=pl.Series(["R", "left", "od", "L"]))
    assert (
        read(mixed, columns={"id": "who", "eye": "eye"}, **settings)[0].digest() == visits.digest()
    )
    assert "name eye as eye under [columns]" in read(table, columns={"id": "who"}, step="visit")[1]

    named = table.select("time", "iop", id=pl.format("{}_{}", "who", "eye"))
    assert read(named, step="visit")[0].patients.to_list() == ["1", "1", "2"]


@pytest.fixture
def photographed(tmp_path):
    rng = np.random.default_rng(0)
    (tmp_path / "images").mkdir()
    for name in "pqr":
        pixels = rng.integers(30, 255, (64, 64, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / "images" / f"{name}.png")
    names = pl.Series(["p.png", None, "Q", "/", "r.png", ""])
    write(tmp_path / "visits.csv", clinic(image=names, label=pl.Series([0, 0, 1, 0, 0, 1])))
    write(tmp_path / "site.toml", 'images = "images"\ntime_unit = "years"')
    return tmp_path


def test_photographs_follow_their_visits(photographed):
    (visits,) = inspect(photographed).sites.values()
    assert "image" not in " ".join(visits.variables)
    names = visits.photos["path"].str.extract(r"(\w)\.png$").to_list()
    assert names == ["p", None, "q", None, "r", None]
    part = visits.select(np.array([False, True, True]))
    assert Visits.pool([part, visits]).photographed.tolist() == [0, 1, 0, 1, 0, 1, 0, 1, 0]
    assert visits.shared_with(part).tolist() == [[1, 0]]


def test_the_photograph_of_a_patient_who_was_lost_has_no_label(photographed):
    ends = {"follow_up": pl.Series([3.5] * 3 + [2.5] * 2 + [1]), "label": pl.lit(0)}
    table = pl.read_csv(photographed / "visits.csv").with_columns(**ends)
    visits, _ = read(table, images=photographed / "images", time_unit="years", horizon=2)
    np.testing.assert_array_equal(visits.photographs().labels[:, 0], [0, NAN, NAN])


def test_missing_and_damaged_photographs_are_named_before_training(photographed):
    (photographed / "images" / "p.png").unlink()
    write(cut := photographed / "images" / "r.png", cut.read_bytes()[:2000])
    with pytest.raises(InputError, match=r"2 of 3 image.* Missing: p\.png\..*r\.png"):
        secondsite.train_twin(photographed, photographed / "run")
    assert not (photographed / "run" / "model.safetensors").exists()
    write(toml := photographed / "site.toml", toml.read_text() + "\nskip_unusable = true")
    (visits,) = inspect(photographed).sites.values()
    assert visits.photographed.tolist() == [0, 0, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"time": 0, "image": pl.Series(list("pqrpqr"))}, {}, "already has another photograph"),
        ({}, {}, "has no column 'image'"),
        ({"image": pl.lit("p")}, {"step": "30d"}, 'set step = "visit"'),
    ],
)
def test_photographs_that_fit_no_visit_are_refused(photographed, change, settings, message):
    with pytest.raises(InputError, match=message):
        read(clinic(**change), images=photographed / "images", **settings)


@pytest.mark.parametrize(
    "text", ["2 years", "18 months", "1 month", "6 weeks", "90 days", "5 hours"]
)
def test_a_duration_is_written_as_it_is_read(text):
    assert duration_words(hours_of(text)) == text


def test_grape_is_read_as_published(real_data, tmp_path):
    folder = real_data / "visits" / "grape"
    (example,) = (
        text for kind, _, text in blocks(ROOT / "docs/guides/visits.md") if kind == "toml"
    )
    for file in folder.iterdir():
        (tmp_path / file.name).symlink_to(file)
    (visits,) = inspect(write(tmp_path / "site.toml", example)).sites.values()
    counts = len(visits.time), len(visits), visits.patients.n_unique(), visits.photographed.sum()
    assert counts == (1115, 263, 144, 631)
