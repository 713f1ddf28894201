import numpy as np
import pandas as pd
import polars as pl
import pytest
from builders import NAN, read_site, write
from hypothesis import given
from hypothesis import strategies as st

from secondsite import InputError, describe_site
from secondsite.sites.records.grid import _keep_last
from secondsite.sites.records.levels import Level


def events(times, values, variable="HR", stay="a"):
    return pl.DataFrame({"time": times, "value": values}).with_columns(
        id=pl.lit(stay), variable=pl.lit(variable)
    )


def stays_of(data, **settings):
    return read_site(describe_site(data, **settings)).data


@given(st.integers(0, 2**32), st.sampled_from([15, 60, 240]))
def test_the_grid_equals_a_pandas_resample(seed, minutes):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "id": rng.choice(["007", "7", "x"], 60),
            "time": rng.choice(np.arange(-300, 1500, 5), 60, replace=False),
            "variable": rng.choice(["HR", "Na"], 60),
            "value": rng.integers(200, size=60) * 1.0,
        }
    )
    stays = stays_of(table, time_unit="minutes", step=f"{minutes}min")
    table["at"] = pd.to_datetime(table.time, unit="m")
    for index, stay in enumerate(stays.ids):
        wide = table[table.id == stay].pivot(index="at", columns="variable", values="value")
        expected = wide.resample(f"{minutes}min", closed="right", label="right").last()
        rows = slice(*stays.offsets[index : index + 2])
        np.testing.assert_array_equal(stays.values[rows], expected.reindex(columns=stays.variables))
        minutes_on_clock = (expected.index - pd.Timestamp(0)).total_seconds() / 60
        assert stays.keys()["time"][rows].to_list() == minutes_on_clock.tolist()


@pytest.mark.parametrize("values", [[90, 70, 80], [90, 80, 70]])
def test_of_two_values_at_the_last_time_the_larger_stands(values):
    assert stays_of(events([0.2, 0.7, 0.7], values)).values[:, 0].tolist() == [80]


def test_events_outside_a_declared_stay_are_reported(caplog):
    stays = stays_of(events([-2.0, 0.5, 1.2, 8761], [1, 2, 3, 4]), length=48)
    assert stays.time.tolist() == list(range(49))
    np.testing.assert_array_equal(stays.values[:, 0], [NAN, 2, 3] + [NAN] * 46)
    assert "2 row(s) lie before the start or after the end" in caplog.text


def test_timestamps_count_from_the_start_and_are_written_back():
    table = events(["2024-03-01 08:20", "2024-03-01 09:00", "2024-03-01 09:21"], [1, 2, 3])
    assert stays_of(table).values[:, 0].tolist() == [1, 2, 3]
    admitted = stays_of(table, static=pl.DataFrame({"id": ["a"], "start": ["2024-03-01 07:00"]}))
    np.testing.assert_array_equal(admitted.values[:, 0], [NAN, NAN, 2, 3])
    assert admitted.keys()["time"].dt.hour().to_list() == [7, 8, 9, 10]


@pytest.mark.parametrize("year", [2999, 1900])
def test_one_wrong_year_never_makes_a_huge_grid(year, tmp_path, caplog):
    def table(rows):
        times = [f"2024-03-01 {row // 60:02}:{row % 60:02}" for row in range(rows)]
        return write(tmp_path / "t.csv", events([*times, f"{year}-03-01 00:00"], range(rows + 1)))

    assert len(read_site(table(300)).data.time) == 6
    assert "far from the others of their stay, and are skipped (line 302)" in caplog.text
    with pytest.raises(InputError, match=r"line 12.*20,000 steps"):
        read_site(table(10))
    ends = pl.DataFrame({"id": ["a"], "end": ["2999-01-01"]})
    with pytest.raises(InputError, match="the stay a would have"):
        stays_of(table(300), static=ends)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("a,soon,HR,1", "no readable time"),
        (",5,HR,1", "no id"),
        ("a,5,,1", "no variable"),
        ("a,5,HR,8O", "no number in value"),
        ("a,5", "wrong number of fields"),
        ("id,time,variable,value", "no readable time"),
    ],
)
def test_a_few_bad_rows_are_skipped_and_shown_but_many_are_an_error(row, cause, tmp_path, caplog):
    def read(bad):
        good = [f"a,{hour},HR,{60 + hour % 40}" for hour in range(400)]
        lines = ["id,time,variable,value", *good[:250], *[row] * bad, *good[250:], ""]
        return read_site(write(tmp_path / "t.csv", "\n".join(lines)))

    assert read(2).digest == read(0).digest
    assert cause in caplog.text
    assert "(line 252, 253)" in caplog.text
    with pytest.raises(InputError, match="line 252"):
        read(20)


WIDE = pl.DataFrame({"id": ["a"] * 5 + ["b"] * 2, "time": [1, 2, 3, 4, 5, 1, 2], "HR": [80] * 7})


def test_an_outcome_by_stay_is_scored_once_and_later_rows_are_cut(caplog):
    stays = stays_of(WIDE, outcomes=pl.DataFrame({"id": ["a", "b"], "label": [1, 0]}), at=3.5)
    np.testing.assert_array_equal(stays.labels, [NAN, NAN, 1, NAN, NAN, NAN, NAN])
    assert stays.trainable().time.tolist() == [1, 2, 3, 1, 2]
    assert "1 stay(s) do not reach hour 3.5" in caplog.text


def test_an_event_time_labels_the_steps_within_its_horizon():
    onsets = pl.DataFrame({"id": ["a", "b"], "onset": [4, None]})
    stays = stays_of(WIDE, outcomes=onsets, horizon=2, columns={"event_time": "onset"})
    np.testing.assert_array_equal(stays.labels, [0, 1, 1, NAN, NAN, 0, 0])
    assert (stays.trainable().lengths.tolist(), stays.variables) == ([3, 2], ("HR",))


def test_values_are_converted_only_by_a_declared_unit(caplog):
    table = pl.DataFrame(
        {"id": "a", "time": [1, 2, 3], "Temp": [37.0, 97.2, 99], "FiO2": [0.5, 50, 1000]}
    )
    plain = stays_of(table, units={"Temp": "°C"})
    np.testing.assert_allclose(plain.values.T, [[37, 97.2, 99], [0.5, 50, 1000]])
    assert "2 value(s) of Temp look like F, not C" in caplog.text
    assert "1 value(s) of FiO2 look like" in caplog.text
    settings = {"units": {"temp": "F to C"}, "ranges": {"Temp": [30, 43], "FiO2": [0.21, 1]}}
    expected = [[NAN, 36.2222, 37.2222], [0.5, NAN, NAN]]
    np.testing.assert_allclose(stays_of(table, **settings).values.T, expected, rtol=1e-5)
    assert "outside their ranges, and count as missing: 2 of FiO2, 1 of Temp" in caplog.text


def test_categories_keep_their_meaning_where_a_level_is_absent():
    table = WIDE.with_columns(
        gender=pl.Series(["M", "m", "", "M", "M", "F", "F"]),
        unit=pl.Series([3] * 5 + [4] * 2),
        day=pl.lit("2024-01-01"),
    )
    stays = stays_of(table, rename={"gender": "sex", "sex=f": "sex=female"}, categorical="unit")
    assert set(stays.variables) == {"HR", "sex=female", "sex=m", "unit=3", "unit=4"}
    found = stays.aligned(
        [Level("Sex", "M"), Level("sex", "other"), Level("ward", "x")], np.array([1, 2, 5])
    )
    np.testing.assert_array_equal(found, [[1, 0, NAN], [NAN, NAN, NAN], [0, 0, NAN]])


@pytest.mark.parametrize("seed", range(5))
def test_readings_of_one_variable_are_merged_by_time_and_then_by_size(seed):
    rng = np.random.default_rng(seed)
    cells, hours = rng.integers(-1, 20, 90), rng.integers(3, size=90).astype(float)
    values = np.where(rng.random(90) < 0.2, np.nan, rng.normal(size=90)).astype(np.float32)
    column, latest = np.full(20, 99, np.float32), np.full(20, -np.inf)  # a static value of 99
    for rows in np.split(np.arange(90), 3):
        _keep_last(column, latest, cells[rows], hours[rows], values[rows])
    for cell in range(20):
        inside = (cells == cell) & ~np.isnan(values)
        assert (
            column[cell] == max(zip(hours[inside], values[inside], strict=True), default=(0, 99))[1]
        )


@pytest.mark.parametrize("zeros", [(0.0, -0.0), (-0.0, 0.0)])
def test_of_two_zeros_at_one_time_the_first_is_kept(zeros):
    (value,) = stays_of(events([1, 1, 1], [-1.0, *zeros])).values.ravel()
    assert (value, np.signbit(value)) == (0, np.signbit(zeros[0]))
