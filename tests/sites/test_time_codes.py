"""A code for an unknown time is told from the end of a study, and a declared code is missing."""

from datetime import date

import numpy as np
import polars as pl
import pyreadstat
import pytest
from builders import read_site

from secondsite import InputError, describe_site

RNG = np.random.default_rng(0)
CLEAN = pl.DataFrame(
    {
        "age": RNG.integers(30, 90, 600),
        "follow_up": RNG.uniform(10, 2000, 600).round(),
        "label": RNG.integers(0, 2, 600),
    }
)
ROW, TIME, DIED = pl.int_range(pl.len()), pl.col("follow_up"), pl.col("label") == 1
START = date(2010, 1, 1) + pl.duration(days=ROW)


def read(table, **settings):
    return read_site(describe_site(table, time_unit="days", horizon=30, **settings)).data


@pytest.mark.parametrize("code", [9997, 7777, 2777, 9999.9, 32767, 1234567, "2050-01-01"])
def test_a_far_heap_is_refused_until_it_is_declared(code):
    if isinstance(code, str):
        last = (START + pl.duration(days=TIME.cast(int))).cast(str)
        table = CLEAN.with_columns(start=START, follow_up=last)
    else:
        table = CLEAN
    table = table.with_columns(pl.when(ROW >= 90).then(TIME).otherwise(pl.lit(code)))
    with pytest.raises(InputError, match=f'follow_up is "?{code}"? for 90 of 600'):
        read(table)
    assert np.isnan(read(table, missing=code).labels).sum() == 90


@pytest.mark.parametrize(("end", "scale"), [(999, 1), (99, 15)])
def test_the_end_of_a_study_is_no_code(end, scale):
    time = (TIME / scale).ceil()
    table = CLEAN.with_columns(time.clip(upper_bound=end))
    with pytest.raises(InputError, match=f"follow_up is {end} for"):
        read(table)  # since half of the heap has the event
    table = CLEAN.with_columns(time.clip(upper_bound=end), label=DIED & (time <= end))
    assert not np.isnan(read(table).labels).any()


@pytest.mark.parametrize(("nines", "blanks"), [(2, 0), (60, 60)])
def test_a_code_of_one_digit_is_a_time_unless_it_forms_a_heap(nines, blanks):
    table = CLEAN.with_columns(pl.when(nines <= ROW).then(TIME).otherwise(9))
    assert np.isnan(read(table, missing=9).labels).sum() == blanks


def test_a_study_may_end_long_after_its_last_event():
    table = CLEAN.with_columns(follow_up=pl.when(DIED).then(1 + TIME % 100).otherwise(365))
    assert not np.isnan(read(table).labels).any()


def test_a_year_of_birth_is_no_code():
    born = date(1940, 1, 1) + pl.duration(days=ROW * 23)
    coded = pl.when(ROW % 75 == 1).then(date(1960, 1, 1))
    table = CLEAN.drop("age").with_columns(start=START)
    with pytest.raises(InputError, match="1960-01-01"):
        read(table.with_columns(birth=coded.otherwise(born)), columns={"birth": "birth"})
    births = coded.when(ROW % 5 == 0).then(born.dt.truncate("1y")).otherwise(born)
    assert len(read(table.with_columns(birth=births), columns={"birth": "birth"})) == 600


def test_a_last_contact_must_not_hide_the_time_of_death():
    table = CLEAN.with_columns(
        death=pl.when(DIED).then(TIME), seen=pl.when(DIED).then(TIME // 2).otherwise(TIME)
    )
    with pytest.raises(InputError, match="list death before seen"):
        read(table.drop("follow_up"), columns={"follow_up": ["seen", "death"]})
    table = table.with_columns(
        relapse=pl.when(DIED & (ROW % 2 == 0)).then(TIME), death=pl.col("death") + 9 * (1 - ROW % 2)
    )
    data = read(table.drop("follow_up"), columns={"follow_up": ["relapse", "death", "seen"]})
    assert data.digest() == read(CLEAN).digest()


@pytest.mark.parametrize("name", ["pfscens", "oscens", "alive1y", "Alive5y", "surv30d", "CENS2"])
def test_a_name_with_no_gaps_may_mean_censored(name):
    with pytest.raises(InputError, match="Say which label is the event"):
        read(CLEAN.rename({"label": name}), columns={"label": name})


@pytest.mark.parametrize("suffix", ["sav", "dta"])
def test_a_declared_code_is_missing_whatever_its_label(tmp_path, suffix):
    table = CLEAN.with_columns(
        smoke=(ROW % 3).replace({0: 9}), label=pl.when(ROW % 20 > 0).then("label").otherwise(9)
    )
    words = {"smoke": {1: "y", 2: "n", 9: "not asked"}, "label": {0: "alive", 1: "dead", 9: "lost"}}
    digests = []
    for cells in (table, table.with_columns(pl.col("smoke", "label").replace(9, None))):
        write = getattr(pyreadstat, f"write_{suffix}")
        write(cells, path := tmp_path / f"{len(digests)}.{suffix}", variable_value_labels=words)
        data = read(path, missing=[0, 9], positive="dead")
        assert np.isnan(data.labels).sum() == 30
        digests.append(data.digest())
    assert digests[0] == digests[1]
