"""Files as people really save them, each of which could be misread without a word."""

import re
import tomllib
import unicodedata
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
from builders import NAN, cohort, prediction_table, read_site, records, write
from linked import measured

import secondsite
from secondsite import InputError, Regression, Trees, Twin, describe_site, inspect, validate
from secondsite.learners.regression.model import RegressionModel
from secondsite.notices import keep_notices, kept_notices
from secondsite.sites.records.units import impossible_values, likely_conversion
from secondsite.tables.reading import read_table


def read(data, **settings):
    """The one site's stays, and all its notices as one text."""
    found = inspect(describe_site(data, **settings))
    ((name, stays),) = found.sites.items()
    return stays, " ".join(found.notices[name])


def column(stays, name):
    return stays.column(stays.variables.index(name))


def ward(stays=20, **more):
    rng, count = np.random.default_rng(0), 3 * stays
    keys = {"id": np.repeat([f"s{n:02}" for n in range(stays)], 3), "time": [1, 2, 3] * stays}
    return pl.DataFrame(keys | {"HR": rng.integers(60, 120, count)}).with_columns(**more)


def apart(text):
    return unicodedata.normalize("NFD", text)


@pytest.mark.parametrize(
    ("name", "odd", "said"),
    [
        ("Lactate (mmol/L)", -1, "missing = [-1]"),
        ("age", 300, "age = [0, 125] under [ranges]"),
        ("heart_rate", 999, "missing = [999]"),
        ("marker_7", -99, "missing = [-99]"),
        ("age_at_admission", 300, "= [0, 125]"),
        ("marker_7", 9999, "missing = [9999]"),
    ],
)
def test_an_impossible_value_is_counted_and_kept(name, odd, said):
    values = np.where(np.arange(60) < 7, odd, np.arange(60) + 20.5)
    stays, notices = read(ward(**{name: values}))
    assert f"7 value(s) of {name}" in notices
    assert said in notices
    assert (column(stays, name) == odd).sum() == 7
    assert "value(s)" not in read(ward(**{name: values}), missing=[odd])[1]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("BaseExcess", range(-9, 9)),
        ("age_change", range(-1, 9)[1:]),
        ("trend", [-1, 0, 1]),
        ("glucose", [0, 1]),
        ("pH (urine)", [4.5, 5, 6]),
        ("marker", range(1, 100)),
    ],
)
def test_ordinary_values_get_no_notice(name, values):
    assert impossible_values(name, np.array(values, float)) is None


@pytest.mark.parametrize("learner", [Regression(), Trees(), Twin(epochs=1)])
def test_a_model_tells_of_values_that_it_never_saw_the_like_of(
    learner, hospitals, rough_fisher, few_paths, caplog
):
    rows = records(hospitals[0]).select("id", "time", "label", "HR", "Lactate", marker="MAP")
    rows = rows.filter(pl.col("id").rank("dense") <= 150)
    learner.fit(rows).predict_risks(rows)
    assert "far outside" not in caplog.text
    learner.predict_risks(
        rows.with_columns(marker=pl.when(pl.int_range(pl.len()) < 5).then(700).otherwise("marker")),
    )
    assert "5 value(s) of marker far outside" in caplog.text


def test_a_live_patients_odd_values_are_told_of_once(trained, caplog):
    patient = secondsite.follow(trained.model)
    for lactate in (1.5, -1, -1):
        patient.update({"HR": 80, "Lactate": lactate})
    assert caplog.text.count("value(s) of") == caplog.text.count("1 value(s) of Lactate") == 1


def test_hospital_bs_calcium_is_two_quantities(real_data):
    (notices,) = inspect(real_data / "physionet2019/B-even.zip").notices.values()
    assert any("Calcium look like ionised" in notice for notice in notices)


@pytest.mark.parametrize("word", ["#NULL!", "n.d.", "***", "nicht gemessen"])
@pytest.mark.parametrize("numbers", [1, 10, 50])
@pytest.mark.parametrize("long", [False, True])
def test_numbers_beside_a_placeholder_stay_numbers(word, numbers, long):
    values = [f"{1.1 + at / 10:.1f}" if at < numbers else word for at in range(60)]
    rows = ward(lactate=pl.Series(values))
    stays, _ = read(rows.cast({"HR": str}).unpivot(index=["id", "time"]) if long else rows)
    np.testing.assert_allclose(
        column(stays, "lactate"), [float(v) if v != word else NAN for v in values], rtol=1e-6
    )


@pytest.mark.parametrize("words", [[".a", ".b", ".c", ".d"], ["Err:502"], ["pending", "QNS"]])
def test_so_they_do_beside_several(words):
    cells = pl.Series(["1.5", "2.5", *(words * 58)[:58]])
    np.testing.assert_array_equal(
        column(read(ward(lactate=cells))[0], "lactate")[:3], [1.5, 2.5, NAN]
    )


def test_small_whole_numbers_beside_a_word_are_categories_with_a_notice():
    stays, notices = read(ward(place=pl.Series(["ICU", "ICU", "ICU", "4", "5"] * 12)))
    assert stays.variables == ("HR", "place=4", "place=5", "place=icu")
    assert "both words and numbers" in notices


def test_categories_with_some_numbers_stay_categories():
    stays, _ = read(ward(stage=pl.Series(["1", "2a", "2b", "3a", "x"] * 12)))
    assert "stage=2a" in stays.variables


def test_a_column_of_units_converts_only_what_is_declared():
    units = ["µmol/L", "mg/dl", "mg/dL", None, "drops"]
    rows = pl.DataFrame(
        {
            "id": list("abcde"),
            "time": 1,
            "variable": "Creatinine",
            "value": [88.42, 2, 3, 4, 5],
            "valueuom": units,
        }
    )
    stays, notices = read(rows)
    assert all(
        words in notices for words in ("Creatinine is given in several units", "µmol/L", "mg/dL")
    )
    assert column(stays, "Creatinine")[0] == pytest.approx(88.42)
    wide = rows.select("id", "time", Creatinine="value", creatinine_unit="valueuom")
    for table in (rows, wide):
        stays, notices = read(table, units={"Creatinine": "mg/dL"})
        np.testing.assert_allclose(column(stays, "Creatinine"), [1, 2, 3, 4, 5], rtol=1e-6)
        assert "1 value(s) of Creatinine are in a unit that cannot" in notices


def test_amounts_are_added_up_if_declared():
    rows = pl.DataFrame(
        {"id": "a", "time": [1.2, 1.5, 1.5, 3], "variable": "saline", "value": [500, 250, 250, 40]}
    )
    stays, notices = read(rows, treatments=["saline"])
    assert "2 value(s) of saline are dropped" in notices
    np.testing.assert_array_equal(column(stays, "saline"), [250, 40])
    stays, notices = read(rows, treatments=["saline"], amounts=["saline"])
    np.testing.assert_array_equal(column(stays, "saline"), [1000, 40])
    assert "dropped" not in notices
    wide = rows.select("id", "time", saline="value")  # whose exact copy of a row counts once
    np.testing.assert_array_equal(column(read(wide, amounts="saline")[0], "saline"), [750, 40])


@pytest.mark.parametrize(
    ("unit", "times"),
    [
        ("days", (45400 + np.arange(7, 19) / 24).round(5)),
        ("days", (45400 + np.arange(7, 19) / 24).round(4)),
        ("days", (np.arange(12) / 24).round(5)),
        ("seconds", 1_700_000_123 + 3600 * np.arange(12)),
        ("milliseconds", 1_700_000_000_000 + 3_600_000 * np.arange(12)),
        ("milliseconds", 3_600_000 * np.arange(12)),
    ],
)
def test_twelve_hourly_rows_are_twelve_steps_from_hour_0(unit, times):
    stays, _ = read(
        pl.DataFrame({"id": "a", "time": times, "HR": 80 + np.arange(12)}), time_unit=unit
    )
    np.testing.assert_allclose(stays.time, np.arange(12))
    np.testing.assert_array_equal(column(stays, "HR"), 80 + np.arange(12))
    np.testing.assert_allclose(stays.keys()["time"], times, atol=1e-4)


def test_serial_dates_go_with_real_ones_and_other_large_times_keep_their_hour_0():
    rows = pl.DataFrame(
        {"id": "a", "time": (45352 + np.arange(10, 16) / 24).round(5), "HR": np.arange(80, 86)}
    )
    by_stay = pl.DataFrame(
        {
            "id": ["a"],
            "label": 1,
            "start": "2024-03-01 06:00",
            "prediction_time": "2024-03-01 11:00",
        }
    )
    stays, _ = read(rows, outcomes=by_stay, time_unit="days")
    assert (stays.time[stays.labels == 1], column(stays, "HR")[stays.labels == 1]) == (5, 81)
    later, _ = read(rows.with_columns(time=pl.int_range(900, 906)), time_unit="days", step="1d")
    assert later.time[0] == 900 * 24


def test_validate_reads_serial_dates_as_dates(tmp_path, undrawn):
    rows = prediction_table(60).with_columns(pl.col("time") - 1)
    hours, serial = (
        validate(table, tmp_path / str(at), threshold=0.2, resamples=0).metrics["sites"]
        for at, table in enumerate(
            [rows, rows.with_columns((45400.25 + pl.col("time") / 24).round(5))]
        )
    )
    for key in ("alarms_per_100_days", "lead_hours", "utility"):
        assert serial["north"][key]["value"] == pytest.approx(hours["north"][key]["value"])


@pytest.mark.parametrize(
    "ids",
    [
        "1.23E+09",
        "3100420000000000000",
        "3.10042E+14",
        "3,10042E+14",
        "3e+15",
        3.1004200000000012e17,
    ],
)
def test_rounded_ids_are_refused_by_every_reader(ids):
    stays, risks = ward(), prediction_table(10)
    for attempt in (
        lambda: read(stays.with_columns(id=pl.lit(ids))),
        lambda: read(stays.with_columns(patient=pl.lit(ids))),
        lambda: read(stays, static=pl.DataFrame({"id": [ids], "age": [70]})),
        lambda: read(cohort(30, 1).with_columns(id=pl.lit(ids))),
        lambda: validate(risks.with_columns(patient=pl.lit(ids))),
    ):
        with pytest.raises(InputError, match="ids were rounded"):
            attempt()
    assert read(stays.head(3).with_columns(id=pl.lit("1e+05")))[0].ids[0] == "1e+05"


@pytest.mark.parametrize("rows", [2, 150])
@pytest.mark.parametrize("long", [False, True])
def test_a_row_with_no_time_holds_the_stays_own_values(rows, long):
    by_stay = pl.DataFrame({"id": ["a", "b", "c"], "age": [57, 64, 15], "died": [1, 0, 1]})
    timed = pl.DataFrame(
        {"id": np.repeat(["a", "b", "c"], rows), "time": [*range(rows)] * 3, "HR": 80}
    )
    export = pl.concat([by_stay, timed], how="diagonal")
    if long:
        export = export.unpivot(index=["id", "time"]).drop_nulls("value")
    stays, _ = read(export, columns={"label": "died"}, filter={"age": {"min": 18}})
    assert stays.target.kind == "stay"
    np.testing.assert_array_equal(stays.unit_labels()[:, 0], [1, 0])
    np.testing.assert_array_equal(column(stays, "age"), np.repeat([57, 64], rows))


def test_such_a_row_may_hold_the_site_a_unit_or_na_for_its_time(tmp_path):
    text = "id,site,time,age,HR\n1,A,NA,61,NA\n1,NA,1,NA,80\n2,B,NA,45,NA\n2,NA,1,NA,90\n"
    sites = inspect(write(tmp_path / "t.csv", text)).sites
    assert {name: column(stays, "age")[0] for name, stays in sites.items()} == {"A": 61, "B": 45}
    text = "id,time,variable,value,unit\n1,,weight,70,kg\n1,1,HR,80,\n"
    text += "2,,weight,220.462,lb\n2,1,HR,90,\n"
    stays, _ = read(write(tmp_path / "u.csv", text), units={"weight": "kg"})
    assert stays.variables == ("HR", "weight")
    np.testing.assert_allclose(column(stays, "weight"), [70, 100], rtol=1e-5)


def test_only_times_that_lack_a_time_of_day_get_the_notice_on_midnight():
    assert (
        "midnight"
        not in read(pl.DataFrame({"id": "a", "time": ["4/15/24 8:00", "4/15/24 9:00"], "HR": 80}))[
            1
        ]
    )
    days = [datetime(2024, 4, day) for day in (1, 2, 3)]
    times = days + [day + timedelta(hours=9) for day in days]
    rows = pl.DataFrame(
        {"id": "a", "time": times, "variable": ["CRP"] * 3 + ["HR"] * 3, "value": 80}
    )
    for zone in (None, "Europe/Paris"):
        assert "values of CRP are at midnight" in read(rows, zone=zone)[1]


def test_a_bare_duration_that_could_be_hours_or_days_is_refused():
    rows = pl.DataFrame({"id": ["a", "b"], "time": 0, "age": 70, "label": [1, 0], "event_time": 30})
    with pytest.raises(InputError, match=r'could mean 90 hours or 90 days. Write "90h" or "90d"'):
        read(rows, time_unit="days", step="1d", horizon=90)
    stays, _ = read(rows, time_unit="days", step="1d", horizon="90d")
    assert stays.labels.tolist() == [1, 0]


def test_rows_at_one_time_are_merged_however_many():
    rows = pl.DataFrame(
        {"id": "a", "time": [1, 1, 2, 2], "HR": [80, 90, 70, None], "MAP": [None, 60, 65, 75]}
    )
    stays, notices = read(rows)
    assert stays.values.tolist() == [[90, 60], [70, 75]]
    assert "2 row(s) repeat the stay and time" in notices


def test_a_stay_that_is_too_long_is_told_the_limit():
    with pytest.raises(InputError, match="limit is 20,000 steps"):
        read(pl.DataFrame({"id": "a", "time": np.arange(50_000), "HR": 80}))


@pytest.mark.parametrize("word", ["año", "m²", "Größe", "µmol/L;°C", "Århus", "µmol/L", "O’Neil"])
@pytest.mark.parametrize("rows", [3, 30_000])
def test_one_rare_word_in_windows_1252_is_read(word, rows, tmp_path):
    path = write(
        tmp_path / "t.csv", ("a,b\n" + "1,plain\n" * rows + f"2,{word}\n").encode("cp1252")
    )
    with keep_notices():
        assert read_table(path).text("b")[-1] == word
        assert "is not UTF-8, and is read as Windows-1252" in kept_notices()[0]


@pytest.mark.parametrize(
    ("word", "encoding"), [("Gdańsk", "cp1250"), ("外科", "gbk"), ("Хирургия", "cp1251")]
)
def test_a_declared_encoding_gives_the_right_text(word, encoding, tmp_path, undrawn):
    path = write(tmp_path / "t.csv", ward(unit=pl.lit(word)).write_csv().encode(encoding))
    assert "encoding =" in read(path)[1]
    stays, notices = read(path, encoding=encoding)
    assert (f"unit={word.lower()}" in stays.variables, "guess" in notices) == (True, False)
    risks = prediction_table(20).with_columns(site=pl.lit(word)).write_csv().encode(encoding)
    run = validate(
        write(tmp_path / "p.csv", risks), tmp_path / "run", encoding=encoding, resamples=0
    )
    assert list(run.metrics["sites"]) == [word]
    for wrong, message in (("utf-8", "line 2: this is not utf-8"), ("klingon", "is unknown")):
        with pytest.raises(InputError, match=message):
            read(path, encoding=wrong)


@pytest.mark.parametrize("rows", [1, 500])
def test_a_nul_is_named_by_its_line(rows, tmp_path):
    with pytest.raises(InputError, match=f"line {rows + 2}: it has a NUL"):
        read_table(write(tmp_path / "t.csv", "a,b\n" + "1,2\n" * rows + "3,\x004\n"))


def test_two_spellings_of_a_name_are_one_name(tmp_path, undrawn):
    half = pl.int_range(pl.len()) % 2 == 0
    either = pl.when(half).then(pl.lit("Réa")).otherwise(pl.lit(apart("RÉA")))
    stays, _ = read(ward(**{apart("unité"): either}), categorical=["unité"], ignore=[apart("HR")])
    assert stays.variables == ("unité=réa",)
    spaced = pl.when(half).then(pl.lit("day\xa0ward")).otherwise(pl.lit("day ward"))
    assert read(ward(place=spaced))[0].variables == ("HR", "place=day ward")
    rows = cohort(200).select("label", risk=0.3, site=either, unité=either)
    found = validate(rows, tmp_path, by=apart("unité"), resamples=0).metrics["subgroups"]
    assert [[group["patients"] for group in site["unité"]] for site in found.values()] == [[200]]


def test_a_bad_by_is_refused_before_training_with_the_whole_count(tmp_path, monkeypatch):
    monkeypatch.delattr(RegressionModel, "fit_site")
    rows = cohort().with_columns(doctor=pl.format("dr {}", pl.int_range(600) % 150))
    with pytest.raises(InputError, match="`by='doctor'` has 150 different values"):
        secondsite.train_regression(rows, tmp_path, by="doctor")


def test_meds_is_read_as_its_specification_allows(tmp_path):
    noon = datetime(2024, 3, 1, 12)
    born, days = datetime(1964, 3, 1), [noon.replace(hour=0) - timedelta(n) for n in (0, 1, 2)]
    codes = ["MEDS_BIRTH//source", "HR", "CRP", "CRP", "CRP"]
    events = pl.DataFrame(
        {"time": [born, noon, *days], "code": codes, "numeric_value": [None, 88.0, 1, 2, 3]}
    )
    labels = pl.DataFrame(
        {"subject_id": [1, 2], "prediction_time": noon, "boolean_value": [True, False]}
    )
    both = events.join(labels.select("subject_id"), how="cross")
    files = {
        "data/train/0": both,
        "data/tuning/0": both.clear(),
        "death/shard_train": labels.head(1),
        "death/shard_held_out": labels.tail(1),
        "death/shard_tuning": labels.clear(),
        "results/risks": labels.with_columns(predicted_boolean_value=True),
        "results/tokens": pl.DataFrame({"tokens": [[1, 2]]}),
    }
    for name, frame in files.items():
        frame.write_parquet(write(tmp_path / f"{name}.parquet", b""))
    write(tmp_path / "cache/broken.parquet", b"PAR1")
    stays, notices = read(tmp_path)
    assert stays.unit_labels()[:, 0].tolist() == [1, 0]
    assert np.nanmax(column(stays, "Age")) == pytest.approx(60, abs=0.01)
    assert "values of CRP are at midnight" in notices
    # The window has 48 hours, and the last day's value may be from after its end at noon.
    assert measured(stays, "CRP") == {(id, h): v for id in stays.ids for h, v in ((12, 3), (36, 2))}
    labels.write_parquet(write(tmp_path / "sepsis/shard_train.parquet", b""))
    with pytest.raises(InputError, match="several tasks: death, sepsis"):
        read(tmp_path)


def test_only_values_as_narrow_as_temperatures_are_taken_for_fahrenheit():
    values = np.random.default_rng(0).normal(size=100)
    assert likely_conversion("T", 98.6 + 1.3 * values, (37, 0.7)).old == "F"
    assert likely_conversion("FiO2", 100 + 20 * values, (40, 12)) is None


CODED = cohort(300, 1).drop("site").with_row_index("id")


@pytest.mark.parametrize(
    ("name", "usual", "code", "line"),
    [
        ("score", pl.col("id") % 40, 999, "score = [0, 39]"),
        ("score", pl.col("id") % 40, -9, "score = [0, 39]"),
        ("score", pl.col("id") % 40 + 1, -1, "score = [1, 40]"),
        ("smokes", pl.col("id") % 2, 9, "smokes = [0, 1]"),
    ],
)
def test_a_likely_code_is_refused_until_it_is_declared(name, usual, code, line):
    coded, blank = (
        CODED.with_columns(pl.when(pl.col("id") % 31 == 5).then(x).otherwise(usual).alias(name))
        for x in (code, None)
    )
    model = secondsite.Regression().fit(blank)
    for use in (secondsite.Regression().fit, model.predict_risks):
        with pytest.raises(InputError, match=re.escape(f"{line}  # it is {code} in 10 row(s)")):
            use(coded)
    declared = secondsite.describe_site(coded, ranges=tomllib.loads(line))
    assert model.predict_risks(declared).equals(model.predict_risks(blank))
    secondsite.Regression().fit(secondsite.describe_site(coded, ranges={name: [-9, 999]}))
    secondsite.Regression().fit(CODED).predict_risks(coded)  # which does not use that column


@pytest.mark.parametrize("values", [[*range(-1, 7)] * 5, [*range(30), 99], [*range(100)] * 2])
def test_a_score_or_an_outlier_is_no_code(values):
    assert not read_site(pl.DataFrame({"x": values})).likely_codes


def test_a_code_is_found_before_its_unit_is_converted():
    rows = pl.DataFrame({"warmth": [98.6, 100.4, 999.0]})
    site = read_site(secondsite.describe_site(rows, units={"warmth": "F to C"}))
    assert site.likely_codes["warmth"].startswith("warmth = [3")


def test_an_outcome_by_stay_is_scored_at_the_last_step_only_if_the_user_says_so():
    stay = np.repeat(np.arange(200), np.arange(200) % 3 + 2)
    rows = pl.DataFrame({"id": stay, "HR": np.random.default_rng(0).normal(80, 9, len(stay))})
    rows = rows.with_columns(time=pl.int_range(pl.len()).over("id"))
    outcomes = pl.DataFrame({"id": range(200), "label": np.arange(200) % 2})

    def site(**settings):
        return secondsite.describe_site(rows, outcomes=outcomes, **settings)

    early, last = (secondsite.Regression().fit(site(at=at)) for at in ("1h", "last"))
    for use in (secondsite.Regression().fit, lambda at: secondsite.validate(early, at)):
        with pytest.raises(InputError, match="no time at which to predict it"):
            use(site())
    scored = last.predict_risks(site(at="last")).drop_nulls("label")
    assert scored["time"].to_list() == (np.arange(200) % 3 + 1).tolist()
    assert len(early.predict_risks(site())) == len(rows)
    visits = secondsite.Regression().fit(site(step="visit"))  # as the first guide to visits advised
    assert any("flatters the model" in text for text in visits.notices_)
