from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from builders import read_site, write
from hypothesis import given, settings
from hypothesis import strategies as st
from linked import measured, one_table

from secondsite import InputError, describe_site
from secondsite.tables.reading import frame_table
from secondsite.tables.times import TimeReader


def hours(cells, **settings):
    times, wrong = TimeReader(**settings).read(frame_table(pl.DataFrame({"t": cells}), "t"), "t")
    return times.hours, wrong.tolist()


def since_1970(*stamps):
    return [stamp.replace(tzinfo=UTC).timestamp() / 3600 for stamp in stamps]


FORMS = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M",
    "%Y-%m-%dT%H:%M:%S.000Z",
    "%Y/%m/%d %H:%M",
    "%d/%m/%Y %H:%M",
    "%m/%d/%Y %I:%M %p",
    "%m/%d/%y %H:%M",
    "%d-%m-%y %H:%M",
    "%d.%m.%Y %H:%M:%S",
    "%d-%b-%Y %H:%M",
    "%d%b%Y:%H:%M:%S",
    "%B %d, %Y %H:%M",
]


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=10)
@given(st.lists(st.datetimes(datetime(1975, 1, 1), datetime(2060, 1, 1)), min_size=15, max_size=30))
def test_each_way_of_writing_a_timestamp(form, stamps):
    stamps = [datetime(2024, 3, 25, 0, 5), *(s.replace(second=0, microsecond=0) for s in stamps)]
    found, wrong = hours([stamp.strftime(form) for stamp in stamps])
    np.testing.assert_allclose(found, since_1970(*stamps), rtol=0, atol=1e-9)
    assert not wrong


@pytest.mark.parametrize("kind", [int, float, str])
@pytest.mark.parametrize("unit", [1, 24])
@pytest.mark.parametrize("form", ["%Y%m%d", "%Y%m%d%H%M", "%Y%m%d%H%M%S"])
def test_a_timestamp_may_be_run_together(form, unit, kind):
    texts = [
        (datetime(1999, 12, 20) + timedelta(hours=97.31 * n)).strftime(form) for n in range(20)
    ]
    found, wrong = hours([*map(kind, texts), kind(texts[0][:4] + "13" + texts[0][6:])], unit=unit)
    expected = since_1970(*(datetime.strptime(text, form) for text in texts))
    np.testing.assert_allclose(found[:-1], expected, rtol=0, atol=1e-9)
    assert wrong == [20]


def test_other_numbers_of_that_size_stay_numbers():
    np.testing.assert_array_equal(hours(numbers := np.arange(20_150_101, 20_150_201))[0], numbers)
    assert hours([20_150_101], unit=1 / 3600)[0] == pytest.approx(20_150_101 / 3600)


def test_the_order_of_day_and_month_is_never_guessed():
    cells = ["01/02/2024 08:00", "02/02/2024 08:00"]
    with pytest.raises(
        InputError, match=r"'01/02/2024 08:00', where the day or the month.*day_first"
    ):
        hours(cells)
    assert [np.diff(hours(cells, day_first=first)[0])[0] for first in (True, False)] == [
        24,
        31 * 24,
    ]
    with pytest.raises(InputError, match="others with the month first"):
        hours(["13/02/2024", "02/13/2024"])


def test_zones_and_summer_time():
    expected = since_1970(datetime(2024, 3, 31, 0, 30), datetime(2024, 3, 31, 1, 30))
    assert hours(["2024-03-31T01:30+01:00", "2024-03-30 20:00:00-0530"])[0].tolist() == expected
    assert (
        hours(["2024-03-31 01:30", "2024-03-31 03:30"], zone="Europe/Paris")[0].tolist() == expected
    )
    with pytest.raises(InputError, match="name a zone and others do not"):
        hours(["2024-03-31 01:30", "2024-03-31 03:30Z"])


def test_durations_units_and_what_is_no_time():
    assert hours(["47:30", "-00:15", "1 days 02:00:00"])[0].tolist() == [47.5, -0.25, 26]
    assert hours([timedelta(minutes=90)])[0] == hours([90], unit=1 / 60)[0] == 1.5
    assert hours(["2024-02-28", "2024-02-30", "soon", "NA", "2024-03-01 25:00", "2024-03-02"])[
        1
    ] == [1, 2, 4]


DAYS = ["2024-10-26", "2024-10-27", "2024-10-28"]  # in Paris, the second has 25 hours
PULSES = ["2024-10-26 09:00", "2024-10-27 00:00", "2024-10-28 20:00"]


@pytest.mark.parametrize("layout", ["long", "wide", "linked", "linked and wide"])
@pytest.mark.parametrize(("zone", "second"), [({}, 40), ({"zone": "Europe/Paris"}, 41)])
def test_a_variable_with_only_dates_counts_from_the_end_of_each_day(tmp_path, layout, zone, second):
    """The stay begins at 08:00 on the first day, and ends before the third does."""
    times = [f"{day} 00:00" for day in DAYS] + PULSES
    rows = pl.DataFrame(
        {"id": "a", "time": times, "variable": ["CRP"] * 3 + ["HR"] * 3, "value": range(11, 17)}
    )
    if layout == "linked":
        lines = "\n".join(f"a,p,,{t.removesuffix(' 00:00')},{v},{x}" for _, t, v, x in rows.rows())
        stays = one_table(tmp_path, lines, "a,p,2024-10-26 08:00,2024-10-28 20:00", **zone)
    elif layout == "linked and wide":
        write(tmp_path / "units.csv", "id,start,end\na,2024-10-26 08:00,2024-10-28 20:00\n")
        wide = rows.with_row_index().pivot("variable", values="value").drop("index")
        tables = {
            "stays": {"file": "units"},
            "measurements": [{"file": wide, "key": "id", "time": "time"}],
        }
        stays = read_site(describe_site(tmp_path, **tables, **zone)).data
    else:
        rows = rows.pivot("variable", values="value") if layout == "wide" else rows
        static = pl.DataFrame({"id": ["a"], "start": ["2024-10-26 08:00"]})
        described = describe_site(rows, static=static, columns={"start": "start"}, **zone)
        stays = read_site(described).data
    assert measured(stays, "CRP") == {("a", 16): 11, ("a", second): 12}
    assert measured(stays, "HR") == {("a", 1): 14, ("a", 16): 15, ("a", second + 20): 16}
    assert stays.time[-1] == second + 20


def test_a_result_whose_report_has_only_a_date_counts_from_the_end_of_that_day(tmp_path):
    lines = "\n".join(f"a,p,{day},{day} 09:00,CRP,{n}" for n, day in enumerate(DAYS))
    stays = one_table(tmp_path, lines, "a,p,2024-10-26 08:00,2024-10-30 08:00", {"known": "date"})
    assert measured(stays, "CRP") == {("a", 16): 0, ("a", 40): 1, ("a", 64): 2}


@pytest.mark.parametrize("more", [{}, {"label": [0, 0, 1], "start": "2024-10-25 08:00"}])
def test_a_site_that_counts_in_days_keeps_its_values_with_their_labels(more):
    rows = pl.DataFrame({"id": "a", "time": DAYS, "CRP": [11, 12, 13]} | more)
    stays = read_site(
        describe_site(rows, step="1d", columns={"start": "start"} if more else {})
    ).data
    assert stays.column(0)[-3:].tolist() == [11, 12, 13]
    assert not more or stays.labels[-3:].tolist() == [0, 0, 1]


def test_midnights_are_dates_among_odd_minutes_and_are_times_among_full_hours():
    others = {"CRP": "10:17", "HR": "12:00"}
    rows = [(f"{d} {at}", name) for d in DAYS for name in others for at in ("00:00", others[name])]
    table = pl.DataFrame(rows, ["time", "variable"], orient="row")
    stays = read_site(table.with_columns(id=pl.lit("a"), value=pl.int_range(20, 32))).data
    assert measured(stays, "CRP") == {
        ("a", 11): 21, ("a", 24): 20, ("a", 35): 25, ("a", 48): 24, ("a", 59): 29
    }  # fmt: skip
    assert [hour for _, hour in measured(stays, "HR")] == [0, 12, 24, 36, 48, 60]
