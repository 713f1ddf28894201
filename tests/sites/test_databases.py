"""The shipped descriptions of MIMIC-III, MIMIC-IV and eICU."""

import gzip
import tomllib

import numpy as np
import pandas as pd
import pytest
from builders import read_site, write

import secondsite
from secondsite import InputError
from secondsite.sites.records.description import DATABASES, Description
from secondsite.sites.records.linked.settings import Measurements

MIMIC4 = {
    "icu/ICUSTAYS.csv": "SUBJECT_ID,HADM_ID,STAY_ID,INTIME,OUTTIME\n"
    "1,2,3,2153-01-01 08:00:00,2153-01-04 08:00:00\n"
    "4,5,6,2160-01-01 08:00:00,2160-01-03 08:00:00\n",
    "hosp/admissions.csv": "subject_id,hadm_id,hospital_expire_flag\n1,2,1\n4,5,0\n",
    "hosp/patients.csv": "subject_id,gender,anchor_age,anchor_year\n1,F,60,2150\n4,M,91,2160\n",
    "icu/chartevents.csv": "stay_id,charttime,itemid,value,valuenum\n"
    "3,2153-01-01 09:30:00,223761,100.4,100.4\n3,2153-01-02 13:30:00,220045,70,70\n",
    "hosp/labevents.csv": "subject_id,hadm_id,itemid,charttime,value,valuenum\n"
    "1,,50813,2153-01-01 05:00:00,___,2.5\n",
}
EICU = {
    "patient.csv": "patientunitstayid,uniquepid,hospitalid,gender,age,unitdischargeoffset,"
    "hospitaldischargestatus\n3,a,1,Female,63,3000,Expired\n6,b,2,Male,> 89,3000,Alive\n",
    "vitalPeriodic.csv": "patientunitstayid,observationoffset,temperature,sao2,heartrate,"
    "respiration,systemicsystolic,systemicdiastolic,systemicmean\n3,1770,,,70,,,,\n",
    "nurseCharting.csv": "patientunitstayid,nursingchartoffset,nursingchartcelltypevalname,"
    "nursingchartvalue\n3,90,Temperature (F),100.4\n",
    "lab.csv": "patientunitstayid,labresultoffset,labname,labresult\n3,-180,lactate,2.5\n",
}


def packed(folder, files):
    for name, text in files.items():
        write(folder / f"{name}.gz", gzip.compress(text.encode()))
    return folder


def test_the_same_patients_in_two_databases_are_read_alike(tmp_path, caplog):
    one, other = (
        read_site(packed(tmp_path / name, files)).data
        for name, files in (("a", MIMIC4), ("b", EICU))
    )
    assert set(one.variables) == set(other.variables)
    assert one.digest() == other.digest()
    found = one.aligned(["Age", "Lactate", "Temp", "Sex=female"], np.array([0, 2, 25]))
    np.testing.assert_allclose(
        found, [[63, 2.5, np.nan, 1], [63, np.nan, 38, 1], [89, np.nan, np.nan, 0]]
    )
    assert one.labels[one.time == 24].tolist() == [1, 0]
    assert "b has no table vitalaperiodic, which would give SBP, DBP, MAP" in caplog.text


def test_the_users_settings_are_laid_over_the_shipped_ones(tmp_path):
    folder = packed(tmp_path / "eicu", EICU)
    described = secondsite.describe_site(
        folder, at=36, predictors=["HR", "Age"], ranges={"hr": [0, 99]}
    )
    stays = read_site(described).data
    assert stays.variables == ("HR", "Age")
    assert (stays.column(0)[30], stays.labels[36]) == (70, 1)
    write(folder / "cut.toml", 'published = "eICU"\n[columns]\nsite = "hospitalid"\n')
    assert list(secondsite.inspect(folder / "cut.toml").sites) == ["1", "2"]
    with pytest.raises(InputError, match="no database is called 'mimic5'"):
        secondsite.describe_site(folder, published="mimic5")


def test_a_printed_description_reads_as_the_shipped_one(tmp_path, cli):
    folder = packed(tmp_path / "mimic", MIMIC4)
    printed = write(tmp_path / "mine.toml", cli("describe", folder)[1])
    assert read_site(printed).digest == read_site(folder).digest


def test_all_three_give_the_same_variables():
    found = []
    for name in DATABASES:
        described = Description(data=".", **tomllib.loads(secondsite.describe(name)))
        found.append({variable for table in described.measurements for variable in table.variables})
        assert found[-1] == set(described.ranges)
    assert len(found[0]) == 34


WORDS = {
    "HR": "heart rate",
    "SBP": "systolic",
    "DBP": "diastolic",
    "MAP": "mean",
    "Resp": "resp.* rate",
    "SpO2": "spo2|pulseox",
    "Temp": "temperature",
    "FiO2": "fio2|inspired o2",
    "ALP": "alkaline",
    "BUN": "urea nitrogen",
    "WBC": "wbc|white blood",
    "Platelets": "platelet count",
}


@pytest.mark.parametrize("name", ["mimic3", "mimic4"])
def test_each_item_code_means_what_the_dictionary_says(real_data, name):
    """MIMIC-IV kept MIMIC-III's codes for these items."""
    for table in tomllib.loads(secondsite.describe(name))["measurements"]:
        path = real_data / "raw" / "mimic3" / f"{table['dictionary']['file']}.csv.gz"
        dictionary = pd.read_csv(path, index_col="itemid")
        for item, variable, unit in Measurements(**table).listed_items():
            row = dictionary.loc[[int(item)]]
            assert row["label"].str.contains(WORDS.get(variable, variable), case=False).all()
            assert variable != "Temp" or row["label"].item().split()[1][0] == unit
            assert "fluid" not in row or row["fluid"].item() == "Blood"


def test_the_mimic_demo_equals_its_raw_rows(real_data):
    folder = real_data / "raw" / "mimic3"
    stays = read_site(folder).data
    icu = pd.read_csv(folder / "icustays.csv.gz", parse_dates=["intime", "outtime"])
    for table, key, items, variable, before in (
        ("chartevents", "icustay_id", [211, 220045], "HR", 0),
        ("labevents", "subject_id", [50912], "Creatinine", 6),
    ):
        columns = [key, "itemid", "charttime", "valuenum"] + ["error"] * (before == 0)
        rows = pd.read_csv(folder / f"{table}.csv.gz", usecols=columns)
        rows = rows[rows["itemid"].isin(items) & (rows.get("error") != 1)].merge(icu, on=key)
        time = pd.to_datetime(rows["charttime"], format="ISO8601")
        rows["hour"] = (time - rows["intime"]).dt.total_seconds() / 3600
        rows = rows[rows["hour"].between(-before, 24) & (time <= rows["outtime"])]
        rows["step"] = np.ceil(rows["hour"]).clip(0)
        last = rows.sort_values(["hour", "valuenum"]).groupby(["icustay_id", "step"])["valuenum"]
        values = stays.column(stays.variables.index(variable))
        np.testing.assert_allclose(values[~np.isnan(values)], last.last().dropna(), 1e-6)
    judged = icu[icu["los"] >= 1].merge(pd.read_csv(folder / "admissions.csv.gz"), on="hadm_id")
    expected = judged.sort_values("icustay_id")["hospital_expire_flag"]
    np.testing.assert_array_equal(stays.labels[~np.isnan(stays.labels)], expected)
