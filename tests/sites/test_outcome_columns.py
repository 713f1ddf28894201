"""Outcomes and their times as registries, trials and survival packages export them."""

import tomllib
from datetime import date

import lost
import numpy as np
import polars as pl
import pytest
from builders import read_site, write

import secondsite
from secondsite import InputError, describe_site

CLEAN = lost.patients(400)[0].drop("site").with_columns(pl.col("follow_up").ceil())
DAYS = {"time_unit": "days", "horizon": 365}
ROW, TIME, DIED = pl.int_range(pl.len()), pl.col("follow_up"), pl.col("label") == 1


def read(table, **settings):
    return read_site(describe_site(table, **DAYS | settings)).data


def validate(table, **options):
    table = table if "risk" in table.columns else table.with_columns(risk=pl.col("age") / 200)
    options = {"follow_up": "follow_up", "horizon": 365} | options
    return secondsite.validate(table, resamples=0, **options).metrics["sites"]["all"]


def refused_by_both(table, message, **options):
    with pytest.raises(InputError, match=message):
        read(table, columns=options)
    with pytest.raises(InputError, match=message):
        validate(table, **options)


def test_the_first_filled_follow_up_counts(undrawn):
    table = CLEAN.with_columns(
        death=pl.when(DIED).then(TIME), seen=pl.when(~DIED).then(TIME).when(ROW % 2 == 0).then(1)
    ).drop("follow_up")
    both = ["death", "seen"]
    assert read(table, columns={"follow_up": both}).digest() == read(CLEAN).digest()
    assert validate(table, follow_up=both) == validate(CLEAN)
    refused_by_both(table, r"follow-up is blank for (\d+) of the \1 with no", follow_up="death")


@pytest.mark.parametrize(
    ("blanked", "message"),
    [
        ({"follow_up": pl.when(DIED | (ROW % 3 > 0)).then(TIME)}, "the follow-up is blank"),
        ({"follow_up": TIME * DIED}, "the follow-up is 0 for"),
        ({"label": pl.when(DIED | (TIME >= 365)).then("label")}, "with no event yet is censored"),
        ({"label": pl.when(DIED).then("label")}, "would leave only events"),
    ],
)
def test_blanks_that_depend_on_the_outcome_are_refused(blanked, message):
    refused_by_both(CLEAN.with_columns(**blanked), message)


@pytest.mark.parametrize("column", ["follow_up", "label"])
def test_blanks_at_random_are_counted(column, caplog):
    data = read(CLEAN.with_columns(pl.when(ROW % 8 > 0).then(column)))
    assert np.isnan(data.labels).sum() == 50
    assert "50 lack a time or a label" in caplog.text


def test_a_blank_risk_must_not_depend_on_the_outcome_within_a_site(undrawn):
    plain, risk = CLEAN.drop("follow_up"), pl.col("age") / 200
    with pytest.raises(InputError, match=r"risk is blank for .* with the event, and for 0 of"):
        secondsite.validate(plain.with_columns(risk=pl.when(~DIED | (ROW % 2 == 0)).then(risk)))
    site = pl.when(DIED & (ROW % 2 == 0)).then(pl.lit("hospice")).otherwise(pl.lit("ward"))
    table = plain.with_columns(site=site, risk=pl.when(site == "ward").then(risk))
    assert "ward" in secondsite.validate(table, resamples=0).metrics["sites"]


@pytest.mark.parametrize("code", [9999, 999, -1, -99])
def test_a_code_for_an_unknown_follow_up_is_refused_until_it_is_declared(code):
    table = CLEAN.with_columns(follow_up=pl.when(ROW % 20 > 0).then(TIME).otherwise(code))
    refused_by_both(table, rf"follow_up is {code} for 2. of 400.*missing ?= ?\[?{code}")
    assert np.isnan(read(table, missing=code).labels).sum() == (table["follow_up"] == code).sum()


@pytest.mark.parametrize("role", ["start", "follow_up", "birth"])
@pytest.mark.parametrize("form", [None, "%d.%m.%Y"])
def test_a_date_can_be_a_code(role, form):
    start = date(2020, 1, 1) + pl.duration(days=ROW)
    table = CLEAN.select(
        "label",
        "smoker",
        start=start,
        follow_up=start + pl.duration(days=TIME.cast(int)),
        birth=start - pl.duration(days=pl.col("age").cast(int) * 365),
    ).with_columns(pl.when(ROW % 20 > 0).then(role).otherwise(date(1900, 1, 1)))
    table = table.with_columns(pl.col(pl.Date).dt.strftime(form)) if form else table
    with pytest.raises(InputError, match=rf'{role} is "1900-01-01" for 20 .*missing'):
        read(table, columns={"birth": "birth"})
    data = read(table, columns={"birth": "birth"}, missing="1900-01-01")
    age = data.column(data.columns(["Age"])[0])
    assert np.isnan(age if role == "birth" else data.labels).sum() == 20


def test_missing_applies_to_an_event_time_and_a_label():
    stays = pl.DataFrame(
        {"id": list("aabb"), "time": [0, 1] * 2, "x": 1, "event_time": [3, 3, -1, -1]}
    )
    with pytest.raises(InputError, match="event_time is -1"):
        read(stays, time_unit="hours", horizon=2)
    assert read(stays, time_unit="hours", horizon=2, missing=-1).labels.tolist() == [0, 1, 0, 0]
    cohort = describe_site(pl.DataFrame({"x": [1, 2, 3], "label": [0, 1, 9]}), missing=[0, 9])
    np.testing.assert_equal(read_site(cohort).data.labels, [0, 1, np.nan])


@pytest.mark.parametrize(
    "name", ["CNSR", "is_censored", "OS.cens", "Alive", "survived", "zensiert"]
)
def test_a_flag_that_may_mean_censored_needs_positive(name):
    table = CLEAN.with_columns((1 - pl.col("label")).alias(name)).drop("label")
    refused_by_both(table, "Say which label is the event", label=name)
    assert read(table, columns={"label": name}, positive=0).digest() == read(CLEAN).digest()


def test_every_other_code_of_cnsr_is_a_reason_for_censoring(undrawn):
    table = CLEAN.with_columns(CNSR=(1 - pl.col("label")) * (1 + ROW % 3)).drop("label")
    assert validate(table, label="CNSR", positive=0) == validate(CLEAN)


@pytest.mark.parametrize("columns", [{}, {"start": "start"}])
def test_follow_up_counts_from_a_numeric_start(columns):
    table = CLEAN.with_columns(start=ROW % 200, follow_up=TIME + ROW % 200)
    assert read(table, columns=columns).digest() == read(CLEAN).digest()


def test_a_start_on_another_clock_is_refused_only_if_it_is_declared():
    table = CLEAN.with_columns(start=2000 + ROW % 20)
    assert read(table).digest() == read(CLEAN).digest()
    with pytest.raises(InputError, match="start is after the end of follow-up"):
        read(table, columns={"start": "start"})


VISITS = (
    CLEAN[:60]
    .with_columns(id=ROW, time=pl.int_ranges(0, TIME.cast(int), 90))
    .explode("time")
    .with_columns(weight=60 + ROW % 17)
)
_STOP = pl.min_horizontal(TIME, pl.col("time") + 90)
INTERVALS = VISITS.select(
    "age", "smoker", "weight", subject="id", von="time", bis=_STOP, label=DIED & (_STOP == TIME)
)
ROLES = {"patient": "subject", "follow_up": "bis"}


@pytest.mark.parametrize("columns", [{}, {"start": "von"}, {"id": "subject", "time": "von"}])
def test_intervals_are_a_patients_visits(columns):
    data = read(INTERVALS.sample(fraction=1, shuffle=True, seed=0), columns=ROLES | columns)
    assert data.digest() == read(VISITS, step="visit").digest()


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"von": pl.col("von").replace(180, 200)}, "begins after the last one"),
        ({"von": pl.col("von").replace(180, 170)}, "overlaps an earlier one"),
        ({"label": pl.col("von") == 90}, "ends in an event, but the same subject has later"),
    ],
)
def test_intervals_that_are_not_one_follow_up_are_refused(changed, message):
    table = INTERVALS.with_columns(**changed).filter(pl.col("von") <= pl.col("bis"))
    with pytest.raises(InputError, match=message):
        read(table, columns=ROLES)


def test_intervals_need_no_usual_name_and_are_never_whole_follow_ups():
    renamed = INTERVALS.select(pl.col("subject").alias("nr"), pl.exclude("subject")).sort("weight")
    assert (
        read(renamed, columns={"follow_up": "bis"}).digest() == read(VISITS, step="visit").digest()
    )
    apart = INTERVALS.with_columns(tstart=pl.min_horizontal(pl.col("von") + 9, "bis")).drop("von")
    with pytest.raises(InputError, match="begins after the last one"):
        read(apart, columns=ROLES)


def test_intervals_are_no_predictions_and_two_eyes_are_no_intervals():
    with pytest.raises(InputError, match="are intervals from von to bis"):
        validate(INTERVALS, **ROLES)
    eyes = CLEAN.with_columns(patient=ROW // 2, start=0)
    assert (
        read(eyes, columns={"patient": "patient", "start": "start"}).digest()
        == read(CLEAN).digest()
    )


def test_the_start_of_intervals_is_no_entry():
    with pytest.raises(InputError, match="entry has no use"):
        read(INTERVALS, columns=ROLES | {"entry": "von"})


@pytest.mark.parametrize("key", ["id", "patient"])
def test_a_model_of_intervals_reads_new_patients(key):
    def site(table):
        return describe_site(table, **DAYS, columns={key: "subject", "follow_up": "bis"})

    model = secondsite.Regression().fit(site(INTERVALS))
    known = model.predict_risks(site(INTERVALS))
    unfinished = INTERVALS.drop("bis", "label")
    for new in (site(unfinished), unfinished):
        np.testing.assert_allclose(model.predict_risks(new)["risk"], known["risk"], rtol=1e-5)
    first = INTERVALS.filter(von=0)
    risks = model.predict_risks(site(first))["risk"]
    np.testing.assert_allclose(risks, known.filter(time=0)["risk"], rtol=1e-5)
    with pytest.raises(InputError, match="a risk for each visit"):
        model.predict_risks(site(first.drop("von")))


@pytest.mark.parametrize("key", ["pid", "USUBJID", "ptnum"])
def test_intervals_are_found_by_a_key_of_another_name(key):
    table = INTERVALS.rename({"subject": key}).with_row_index("id")
    assert read(table, columns={"follow_up": "bis"}).digest() == read(VISITS, step="visit").digest()
    with pytest.raises(InputError, match=f"rows of a {key} are intervals"):
        validate(table, follow_up="bis")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (INTERVALS.drop("von"), "bis rises within each subject"),
        (INTERVALS.with_columns(bis=pl.col("bis") - pl.col("von")), "begin at von and last for"),
    ],
)
def test_pieces_of_a_follow_up_are_refused(table, message):
    table = table.sample(fraction=1, shuffle=True, seed=0)
    with pytest.raises(InputError, match=message):
        read(table, columns=ROLES)
    with pytest.raises(InputError, match=message):
        validate(table, **ROLES)


def test_a_patients_admissions_are_whole_follow_ups_although_only_the_last_ends_in_death():
    table = CLEAN.with_columns(patient=ROW // 2, label=DIED & (ROW % 2 == 1))
    assert len(read(table, columns={"patient": "patient"})) == len(CLEAN)


@pytest.mark.parametrize(("name", "options"), [("start", {}), ("t0", {"start": "t0"})])
def test_validate_counts_from_a_start_as_a_site_does(name, options, undrawn):
    table = CLEAN.with_columns((ROW % 200).alias(name), follow_up=TIME + ROW % 200)
    assert validate(table, **options) == validate(CLEAN)


@pytest.mark.parametrize(
    ("time", "status"), [("time", "DEATH_EVENT"), ("time", "label"), ("futime", "label")]
)
def test_survival_data_that_would_be_misread_gets_a_draft(time, status):
    table = CLEAN.rename({"follow_up": time, "label": status}).with_row_index("id")
    with pytest.raises(InputError, match="name it as follow_up") as error:
        secondsite.inspect(table)
    columns = tomllib.loads(error.value.template)["columns"]
    assert columns == {"id": "id", "label": status, "follow_up": time}
    assert len(read_site(describe_site(table, ignore=time)).data) == len(CLEAN)


@pytest.mark.parametrize(
    ("time", "status"), [("futime", "fustat"), ("OS.time", "OS"), ("survival_months", "status")]
)
def test_survival_data_with_no_label_gets_a_notice(time, status):
    (notices,) = secondsite.inspect(
        CLEAN.rename({"follow_up": time, "label": status})
    ).notices.values()
    assert any(f"follow_up and {status} as label" in text for text in notices)


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        (
            CLEAN.rename({"follow_up": "time", "label": "DEATH_EVENT"}),
            {"label": "DEATH_EVENT", "follow_up": "time"},
        ),
        (
            CLEAN.sort("age").rename({"follow_up": "OS_days", "label": "status"}),
            {"label": "status", "follow_up": "OS_days"},
        ),
        (
            CLEAN.with_columns(
                days_to_last_contact=pl.when(~DIED).then(TIME),
                days_to_death=pl.when(DIED).then(TIME),
            ).drop("follow_up"),
            {"label": "label", "follow_up": ["days_to_death", "days_to_last_contact"]},
        ),
        (
            INTERVALS.rename({"bis": "tstop"}),
            {"id": "subject", "label": "label", "follow_up": "tstop", "start": "von"},
        ),
    ],
)
def test_the_draft_of_a_survival_table_reads_it(table, columns, tmp_path):
    draft = secondsite.describe(write(tmp_path / "export.csv", table))
    assert tomllib.loads(draft)["columns"] == columns
    data = read_site(write(tmp_path / "site.toml", draft)).data
    assert data.followed()[1] <= CLEAN["follow_up"].median() * 1.5


PLAIN = CLEAN.drop("follow_up")


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (PLAIN, {"columns": {"entry": "age"}}, "entry"),
        (PLAIN, {"time_unit": "days"}, "has time_unit, but no time"),
        (PLAIN, {"positive": "dead"}, "holds 0, 1, but not dead"),
        (PLAIN, {"positive": [2, 3]}, "holds 0, 1, but not 2, 3"),
        (PLAIN.drop("label"), {"positive": 1}, "has positive, but no label"),
        (CLEAN, DAYS | {"day_first": True}, "has day_first, but no date"),
        (CLEAN, DAYS | {"columns": {"start": "smoker", "entry": "smoker"}}, "both start and entry"),
        (VISITS.with_columns(prediction_time=0), DAYS | {"at": "90d"}, "both at and a prediction"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(table, settings, message):
    with pytest.raises(InputError, match=message):
        read_site(describe_site(table, **settings))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"entry": "age"}, "give both `follow_up=COL` and `horizon=T`"),
        ({"positive": "dead"}, "holds 0, 1, but not dead"),
        ({"time": "age"}, "needs `id` or `patient`"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        validate(PLAIN, follow_up=None, horizon=None, **options)
