"""Sites and tables of predictions that say how long each patient was followed."""

import tomllib
from datetime import date, timedelta

import lost
import numpy as np
import polars as pl
import pytest
from builders import NAN, read_site, write

import secondsite
from secondsite import InputError, describe_site
from secondsite.sites.records import shards
from secondsite.sites.records.reader import StayReader

COHORT = pl.DataFrame(
    {
        "id": list("abcdef"),
        "age": [50, 60, 70, 80, 55, 65],
        "follow_up": [10, 10, 180, 180, 200, 30],
        "label": [0, 1, 0, 1, 1, 2],
    }
)
VISITS = pl.DataFrame(
    {
        "id": list("aaabbcc"),
        "time": [0, 100, 300, 0, 200, 0, 50],
        "weight": [70, 71, 72, 60, 61, 80, 81],
        "follow_up": [400, 400, 400, 250, 250, 50, 50],
        "label": [1, 1, 1, 0, 0, 1, 1],
    }
)
DAYS = {"time_unit": "days", "horizon": 180}


def read(table, **settings):
    return read_site(describe_site(table, **settings)).data


def assert_is_the_cohort(data):
    pairs, horizon = data.followed()
    assert (pairs.tolist(), horizon) == (COHORT["follow_up", "label"].to_numpy().tolist(), 180)
    assert (data.labels.tolist(), data.variables) == ([0, 1, 0, 1, 0, 0], ("age",))


@pytest.mark.parametrize("settings", [{"horizon": 180}, DAYS, DAYS | {"horizon": "180d"}])
def test_a_cohort_gives_a_duration(settings):
    assert_is_the_cohort(read(COHORT, competing=2, **settings))


def test_a_cohort_gives_dates_and_words():
    start = pl.Series([date(2020, 1, 1) + timedelta(40 * n) for n in range(6)])
    words = pl.col("label").replace_strict({0: "Alive", 1: "Dead", 2: "Transplant"})
    table = COHORT.select(
        "id", "age", entry=start, seen=start + pl.duration(days="follow_up"), status=words
    )
    columns = {"start": "entry", "follow_up": "seen", "label": "status"}
    for dated in (table, table.with_columns(pl.col(pl.Date).dt.strftime("%Y-%m-%d"))):
        settings = {"positive": "dead", "competing": "transplant", "columns": columns}
        assert_is_the_cohort(read(dated, horizon="180d", **settings))


def test_the_follow_up_may_be_called_time():
    table = COHORT.rename({"follow_up": "time"})
    assert_is_the_cohort(read(table, competing=2, columns={"follow_up": "time"}, **DAYS))


def test_without_a_horizon_a_column_of_that_name_is_a_predictor_with_a_notice(caplog):
    assert "follow_up" in read(COHORT[:5]).variables
    assert "follow_up is used as a predictor" in caplog.text


def test_each_visit_has_the_follow_up_that_is_left():
    data = read(VISITS, step="visit", **DAYS)
    left = [[400, 1], [300, 1], [100, 1], [250, 0], [50, 0], [50, 1], [NAN, NAN]]
    np.testing.assert_equal(data.followed()[0], left)
    np.testing.assert_equal(data.labels, [0, 0, 1, 0, 0, 1, NAN])
    assert not {"follow_up", "label"} & set(data.variables)


def test_a_prediction_time_is_a_landmark():
    data = read(VISITS, step="10d", at="100d", **DAYS)
    pairs = data.followed()[0]
    assert pairs[~np.isnan(data.labels)].tolist() == [[300, 1], [150, 0]]


def test_visits_are_scored_at_a_landmark_with_no_later_visit(caplog):
    data = read(VISITS, step="visit", at="220d", **DAYS)
    scored = ~np.isnan(data.labels)
    assert data.keys()["time"].filter(scored).to_list() == [100, 200]
    assert data.followed()[0][scored].tolist() == [[180, 1], [30, 0]]
    assert data.labels[scored].tolist() == [1, 0]
    assert "1 record(s) have no visit by 220 days or are no longer followed" in caplog.text


@pytest.mark.parametrize(
    ("table", "settings"), [(COHORT, {"competing": 2}), (VISITS, {"step": "visit"})]
)
def test_another_horizon_is_the_same_site_but_another_run(table, settings):
    one, other = (read(table, time_unit="days", horizon=days, **settings) for days in (20, 300))
    assert one.digest() == other.digest()
    assert one.beyond_digest() != other.beyond_digest()


def test_a_large_site_keeps_its_follow_up(tmp_path, monkeypatch):
    write(tmp_path / "ward" / "visits.csv", VISITS)
    write(tmp_path / "ward" / "site.toml", 'step = "visit"\ntime_unit = "days"\nhorizon = 180\n')
    whole = read_site(tmp_path / "ward").data
    monkeypatch.setattr(shards, "LARGE_CELLS", 10)
    for _ in ("made", "cached"):
        large = read_site(tmp_path / "ward").data
        np.testing.assert_equal(large.followed(), whole.followed())
        assert large.target == whole.target


def test_an_event_time_counts_the_records_that_end_early_and_names_the_setting(caplog):
    table = VISITS.select("id", "time", "weight", event_time=pl.when(label=1).then("follow_up"))
    data = read(table, step="visit", time_unit="days", horizon="180d")
    assert (data.follow_up, data.labels[3:5].tolist()) == (None, [0, 0])
    assert "1 record(s) without the event end before the horizon" in caplog.text
    assert "as follow_up under [columns]" in caplog.text


def test_a_code_for_a_missing_follow_up_is_no_time():
    table = COHORT.with_columns(pl.col("follow_up").replace(30, 9999), label=pl.col("label") % 2)
    assert np.isnan(read(table, missing=9999, **DAYS).labels).tolist() == [False] * 5 + [True]


def test_a_date_ends_an_hourly_stays_follow_up_at_the_end_of_that_day():
    times = ["2020-01-01 08:00", "2020-01-01 09:00"]
    table = pl.DataFrame(
        {"id": "a", "time": times, "HR": 80, "follow_up": "2020-01-01", "label": 1}
    )
    pairs, horizon = read(table, horizon="20h").followed()
    assert (pairs.tolist(), horizon) == ([[16, 1], [15, 1]], 20)


def test_rows_long_after_the_end_of_follow_up_are_counted(caplog):
    read(VISITS.with_columns(pl.col("follow_up") / 30), step="visit", **DAYS)
    assert "3 record(s) go on for over a day after their follow-up ends" in caplog.text


def later_site(table, first=DAYS, **settings):
    """Read a site after one in which 2 is the event and 1 competes with it."""
    reader = StayReader()
    reader(describe_site(COHORT, positive=2, competing=1, **first))
    return reader(describe_site(table, **settings))[0].data


def test_a_later_site_borrows_the_coding_only_if_it_has_three_labels():
    assert later_site(COHORT).followed()[0][:, 1].tolist() == [0, 2, 0, 2, 2, 1]
    assert later_site(COHORT[:5]).followed()[0][:, 1].tolist() == [0, 1, 0, 1, 1]
    as_r_codes_it = COHORT[:5].with_columns(pl.col("label") + 1)
    assert later_site(as_r_codes_it, positive=2).followed()[0][:, 1].tolist() == [0, 1, 0, 1, 1]
    with pytest.raises(InputError, match="Say which is the event"):
        later_site(as_r_codes_it)


def test_a_later_site_is_read_in_its_own_unit_or_refused():
    weeks = COHORT.with_columns(pl.col("follow_up") / 7)
    assert later_site(weeks, time_unit="weeks").followed()[0][:, 0] == pytest.approx(
        COHORT["follow_up"]
    )
    with pytest.raises(InputError, match=r"another horizon than .* and no time_unit"):
        later_site(weeks, horizon=26)
    with pytest.raises(InputError, match="Give time_unit at every site, or at none"):
        later_site(COHORT, {"horizon": 180}, **DAYS)


def test_the_draft_of_a_description_names_the_follow_up(tmp_path):
    draft = secondsite.describe(write(tmp_path / "export.csv", lost.patients(50)[0]))
    assert tomllib.loads(draft)["columns"] == {"label": "label", "follow_up": "follow_up"}


@pytest.mark.parametrize(
    "options", [{"label": "label"}, {"positive": 1}, {"follow_up": "follow_up", "horizon": 180}]
)
def test_options_that_repeat_what_our_own_predictions_say_change_nothing(options, undrawn):
    table = COHORT.with_columns(risk=pl.col("age") / 100, horizon=180.0)
    (counts,) = (
        secondsite.validate(table, resamples=0, min_cell_count=1, **options)
        .metrics["counts"]
        .values()
    )
    assert (counts["censored"], counts["competing"]) == (1, 1)


def test_predictions_with_no_horizon_in_numbers_keep_their_plain_labels_with_a_notice(caplog):
    table = COHORT[:5].with_columns(risk=pl.col("age") / 100, horizon=pl.lit("1y"))
    assert "horizon" not in secondsite.validate(table, resamples=0).metrics
    assert "follow_up is not used" in caplog.text


def test_a_coding_that_leaves_nobody_censored_gets_a_notice(caplog):
    read(COHORT[:5].with_columns(pl.col("label") + 1), competing=2, **DAYS)
    assert "nobody is censored" in caplog.text


def changed(table, column, value):
    return table.with_columns(table[column].clone().scatter(1, value))


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (changed(COHORT, "follow_up", -4), {}, "id b: the follow-up is negative"),
        (changed(COHORT, "follow_up", None), {}, "id b: there is an event but no follow-up time"),
        (COHORT, {"horizon": 500}, "past nearly all the follow-up"),
        (COHORT, {"horizon": "6mo"}, "horizon has a unit, but follow_up has none"),
        (COHORT, {"competing": []}, "Name a competing event"),
        (COHORT, {"horizon": "6m", "time_unit": "days"}, 'For months, write "6mo"'),
        (
            VISITS.with_columns(time=date(2020, 1, 1) + pl.duration(days="time")),
            {"step": "visit", "competing": []},
            "the times are dates, but follow_up is a number",
        ),
        (COHORT, {"competing": 1}, "cannot be both the event and a competing event"),
        (COHORT, {"horizon": None, "columns": {"follow_up": "follow_up"}}, "but no horizon"),
        (COHORT[:5].drop("follow_up"), {"horizon": None}, "has competing, but no follow_up"),
    ],
)
def test_a_site_that_cannot_be_right_is_refused(table, settings, message, tmp_path):
    site = describe_site(table, **{"horizon": 180, "competing": 2} | settings)
    with pytest.raises(InputError, match=message):
        secondsite.train_regression(site, tmp_path)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (changed(COHORT, "follow_up", -4), {}, "row 1: the follow-up is negative"),
        (changed(COHORT, "follow_up", None), {}, "there is an event but no follow-up time"),
        (COHORT, {"horizon": 500}, "past nearly all the follow-up"),
        (COHORT, {"horizon": -1}, "must be a positive number"),
        (COHORT, {"horizon": None}, "give both `follow_up=COL` and `horizon=T`"),
        (COHORT, {"competing": ()}, "Name a competing event"),
        (COHORT.with_columns(follow_up=date(2020, 1, 1)), {}, "must be a number"),
    ],
)
def test_predictions_that_cannot_be_right_are_refused(table, options, message):
    options = {"follow_up": "follow_up", "horizon": 180, "competing": 2} | options
    with pytest.raises(InputError, match=message):
        secondsite.validate(table.with_columns(risk=pl.col("age") / 100), **options)


def test_sites_with_and_without_follow_up_do_not_train_one_model(tmp_path):
    table = lost.patients(200)[0].drop("site")
    sites = {"a": lost.site(table), "b": lost.patients(200, 1)[0].drop("site", "follow_up")}
    with pytest.raises(InputError, match="the same kind of outcome, with follow_up"):
        secondsite.train_regression(sites, tmp_path)
