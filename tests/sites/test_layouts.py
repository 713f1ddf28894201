from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from builders import NAN, read_site, write, write_zip

from secondsite import InputError, describe_site
from secondsite.sites.records.layouts import meds
from secondsite.sites.records.reader import StayReader

HEADER = "Time,Parameter,Value\n"
RECORDS = {
    "set-a/11.txt": HEADER
    + "00:00,RecordID,11\n00:00,Height,-1\n00:00,ICUType,4\n"
    + "00:07,HR,73\n00:37,HR,77\n48:00,HR,60\n",
    "set-a/12.txt": HEADER + "00:00,RecordID,12\n00:00,Height,170\n00:00,ICUType,2\n",
    "set-a/13.txt": HEADER,
}
OUTCOMES = "RecordID,SOFA,Survival,In-hospital_death\n11,9,3,1\n12,1,-1,0\n13,2,-1,0\n"


def column(stays, name):
    return stays.values[:, stays.columns([name])[0]]


@pytest.mark.parametrize("zipped", [False, True])
def test_physionet_2012_runs_to_48_hours_with_its_outcomes_from_beside_it(zipped, tmp_path):
    for name, text in RECORDS.items():
        write(tmp_path / name, text)
    path = write_zip(tmp_path / "set-a.zip", RECORDS) if zipped else tmp_path / "set-a"
    assert np.isnan(read_site(path).data.labels).all()
    write(tmp_path / "Outcomes-a.txt", OUTCOMES)
    write(tmp_path / "Outcomes-other.txt", OUTCOMES.replace("\n1", "\n9"))
    stays = read_site(path, by=["icutype"]).data
    assert stays.lengths.tolist() == [49] * 3
    assert set(stays.variables) == {"HR", "Height", "ICUType=2", "ICUType=4"}
    np.testing.assert_array_equal(column(stays, "HR")[[0, 1, 2, 48]], [NAN, 77, NAN, 60])
    np.testing.assert_array_equal(column(stays, "Height")[::49], [NAN, 170, NAN])
    assert (stays.labels[48::49].tolist(), np.isfinite(stays.labels).sum()) == ([1, 0, 0], 3)
    assert stays.groups["ICUType"].to_list() == [4, 2, None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "does not start"),
        (HEADER + "00:07,HR,7\n00:09,H", "line 3 has no value"),
        (HEADER + "x,HR,7", "line 2: time"),
    ],
)
def test_a_bad_2012_record_is_named(text, message, tmp_path):
    with pytest.raises(InputError, match=rf"14\.txt,? {message}"):
        read_site(write_zip(tmp_path / "set-a.zip", RECORDS | {"set-a/14.txt": text}))


NOON = datetime(2150, 1, 10, 12)


@pytest.fixture(params=["subject_id", "patient_id"])
def meds_folder(request, tmp_path):
    rows = [
        (1, None, "GENDER//F", None),
        (1, datetime(2100, 1, 10), "MEDS_BIRTH", None),
        (1, NOON - timedelta(hours=49), "HR", 50.0),
        (1, NOON - timedelta(minutes=90), "HR", 60.0),
        (1, NOON, "DRUG", None),
        (1, NOON + timedelta(seconds=1), "HR", 70.0),
        (2, NOON - timedelta(days=30), "HR", 80.0),
    ]
    (tmp_path / "data" / "train").mkdir(parents=True)
    schema = [request.param, "time", "code", "numeric_value"]
    pl.DataFrame(rows, schema, orient="row").write_parquet(
        tmp_path / "data" / "train" / "0.parquet"
    )
    ends = [NOON, NOON + timedelta(hours=2), NOON, NOON]
    labels = {
        request.param: [1, 1, 2, 3],
        "prediction_time": ends,
        "boolean_value": [False, True, False, True],
    }
    pl.DataFrame(labels).write_parquet(tmp_path / "labels.parquet")
    return tmp_path


def test_each_meds_label_is_a_stay_that_sees_nothing_after_its_time(meds_folder, caplog):
    stays = read_site(meds_folder).data
    assert stays.ids[0] == "1@2150-01-10T12:00:00"
    assert (stays.patients.to_list(), stays.labels[48::49].tolist()) == (["1", "1", "2"], [0, 1, 0])
    rates = column(stays, "HR").reshape(3, 49)
    assert [(stay, step, rates[stay, step]) for stay, step in np.argwhere(~np.isnan(rates))] == [
        (0, 47, 60),
        (1, 45, 60),
        (1, 47, 70),
    ]
    assert column(stays, "Age")[0] == pytest.approx(50, abs=0.01)
    assert (column(stays, "GENDER//F (seen)")[0], column(stays, "DRUG (seen)")[48]) == (1, 1)
    assert "1 label(s) are for subjects with no events" in caplog.text


def test_meds_keeps_the_commonest_codes_and_those_that_the_model_knows(meds_folder, monkeypatch):
    monkeypatch.setattr(meds, "MOST_CODES", 1)
    (site,) = StayReader(known=["hr"])(meds_folder)
    assert set(site.data.variables) == {"Age", "HR"}


EXPORT = pl.DataFrame(
    {
        "id": list("abcd"),
        "patient": list("ppqr"),
        "time": [f"{year}-06-01 08:00" for year in (2019, 2020, 2021, 2021)],
        "ward": ["north", "south", "south", None],
        "age": [17, 40, 60, 80],
    }
)


def cut(**settings):
    return {s.name: s.data.ids.to_list() for s in StayReader()(describe_site(EXPORT, **settings))}


def test_one_export_is_cut_into_sites_and_filtered(caplog):
    assert cut(columns={"site": "ward"}) == {"north": ["a"], "south": ["b", "c"], "unknown": ["d"]}
    assert "1 patient(s) are at more than one" in caplog.text
    assert cut(periods=[date(2021, 1, 1)]) == {
        "before 2021-01-01": ["a", "b"],
        "from 2021-01-01": ["c", "d"],
    }
    assert cut(filter={"age": {"min": 18}, "ward": ["North", "south"]}) == {"site": ["b", "c"]}
    assert cut(since=date(2020, 1, 1), before=date(2021, 1, 1)) == {"site": ["b"]}


def test_tables_whose_ids_differ_in_their_zeros_are_not_joined():
    with pytest.raises(InputError, match="zeros included"):
        read_site(
            describe_site(
                EXPORT.with_columns(id=pl.Series(["01", "02", "03", "04"])),
                static=pl.DataFrame({"id": [1], "x": [1]}),
            )
        )


def test_the_real_layouts_have_their_published_counts(real_data):
    stays = read_site(real_data / "physionet2012" / "set-a.zip").data
    assert (len(stays), stays.patients_with_event, set(stays.lengths)) == (4000, 554, {49})
    assert not {"SOFA", "SAPS-I", "Survival", "Length_of_stay", "RecordID"} & set(stays.variables)

    folder = real_data / "yaib" / "aki" / "mimic_demo"
    stays = read_site(folder).data
    joined = pl.read_parquet(folder / "dyn.parquet").join(
        pl.read_parquet(folder / "outc.parquet"), on=["stay_id", "time"]
    )
    joined = joined.sort(pl.col("stay_id").cast(str), "time")
    np.testing.assert_array_equal(column(stays, "crea"), joined["crea"].cast(pl.Float32))
    np.testing.assert_array_equal(stays.labels, joined["label"])
    assert read_site(real_data / "yaib" / "mortality24" / "eicu_demo").data.target.words.endswith(
        "hour 24"
    )
    assert len(read_site(real_data / "meds").data) == 20


def table(text):
    return pl.read_csv(text.replace(" / ", "\n").encode(), infer_schema=False)


def test_an_id_that_two_sites_use_is_two_stays():
    rows = table("id,site,time,label,HR / 1,North,1,0,70 / 1,north,2,0,71 / 1,south,3,1,50")
    north, south = (site.data for site in StayReader()(rows))
    assert (north.values.tolist(), south.values.tolist(), south.ids[0]) == (
        [[70], [71]],
        [[50]],
        "1",
    )


def test_a_time_of_day_joins_its_date():
    rows = table(
        "id,date,time,HR / a,2024-03-01,23:00,1 / a,2024-03-02,00:00,2 / a,2024-03-02,01:00,3"
    )
    assert read_site(rows).data.values[:, 0].tolist() == [1, 2, 3]


def test_no_label_or_row_key_becomes_an_input_and_a_step_keeps_its_event():
    rows = table(
        "id,stay_id,time,label,SepsisLabel,K / 1,a,0.2,1,1,4 / 2,a,0.8,0,0,Lysed / 3,a,2,None,0,5"
    )
    stays = read_site(describe_site(rows, missing="lysed")).data
    assert (stays.ids.to_list(), stays.variables, stays.values.tolist()) == (
        ["a"],
        ("K",),
        [[4], [5]],
    )
    np.testing.assert_array_equal(stays.labels, [1, NAN])


TWO = table("id,time,HR / a,1,80 / a,2,80 / b,1,80 / b,2,80")


def test_an_event_time_beside_a_label_of_0_is_censoring():
    outcomes = table("id,time,label / a,3,1 / b,3,0")
    site = describe_site(TWO, outcomes=outcomes, horizon=6, columns={"event_time": "time"})
    assert read_site(site).data.labels.tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (TWO, {"outcomes": table("id,time,label / a,30,1 / b,200,0")}, "not the time of a step"),
        (TWO, {"outcomes": table("id,event_time,label / a,None,1"), "horizon": 6}, "no event_time"),
        (TWO, {"outcomes": table("id,event_time / a,9000000"), "horizon": 6}, "steps away"),
        (table("id,time,HR / a,1,80 / a,2,80 / b,1e20,80"), {}, "stay b has an impossible time"),
        (table("id,time,HR / a,45352.3333,80 / a,45352.375,81"), {}, "serial dates"),
        (table('id,time,T,Crea / a,1,"36,6",1.125 / a,2,37,1'), {}, "decimals or thousands"),
    ],
)
def test_what_could_be_misread_is_refused(rows, settings, message):
    with pytest.raises(InputError, match=message):
        read_site(describe_site(rows, **settings))
