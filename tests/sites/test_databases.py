"""The shipped descriptions of MIMIC-III, MIMIC-IV and eICU."""

import gzip
import tomllib
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from builders import read_site, write
from linked import measured

import secondsite
from secondsite import InputError
from secondsite.notices import keep_notices, kept_exclusions
from secondsite.sites.records.description import DATABASES, Description
from secondsite.sites.records.levels import Level
from secondsite.sites.records.linked.settings import Measurements
from secondsite.sites.records.reader import StayReader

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
PRESSURES = {"Systolic": "SBP", "Diastolic": "DBP", "Mean": "MAP"}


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
    found = one.aligned(["Age", "Lactate", "Temp", Level("Sex", "female")], np.array([0, 2, 25]))
    np.testing.assert_allclose(
        found, [[63, 2.5, np.nan, 1], [63, np.nan, 38, 1], [89, np.nan, np.nan, 0]]
    )
    assert one.labels[one.time == 24].tolist() == [1, 0]
    assert (
        "b has no table vitalaperiodic, respiratorycharting, infusiondrug, which would give SBP"
        in caplog.text
    )


def test_one_infusion_is_read_alike_from_each_kind_of_table(tmp_path):
    """It runs at 0.1 mcg/kg/min from 30 minutes to 3.5 hours, in a patient of 80 kg."""
    times = "2153-01-01 08:30:00", "2153-01-01 11:30:00"
    pump = "starttime,endtime,itemid,rate,rateuom,patientweight,statusdescription\n"
    pump += f"3,{times[0]},{times[1]},221906,8,mcg/min,80,Stopped\n"
    mimic3 = {name: text.replace("STAY_ID", "ICUSTAY_ID") for name, text in MIMIC4.items()}
    mimic3["hosp/patients.csv"] = "subject_id,gender,dob\n1,F,2100-01-01\n4,M,2100-01-01\n"
    del mimic3["icu/chartevents.csv"]
    rewritten = f"3,{times[0]},{times[1]},221906,2,mcg/kg/min,80,Rewritten\n"
    carevue = "icustay_id,charttime,itemid,rate,rateuom,stopped\n"
    carevue += f"3,{times[0]},30047,8,mcgmin,\n3,{times[1]},30047,,,D/C'd\n"
    eicu = "patientunitstayid,infusionoffset,drugname,drugrate,patientweight\n"
    eicu += "3,30,Norepinephrine (ml/hr),15,80\n3,210,Levophed (mcg/min),0,\n"
    each = [
        MIMIC4 | {"icu/inputevents.csv": f"stay_id,{pump}"},
        mimic3 | {"INPUTEVENTS_MV.csv": f"icustay_id,{pump}{rewritten}"},
        mimic3 | {"INPUTEVENTS_CV.csv": carevue},
        EICU | {"infusionDrug.csv": eicu},
    ]
    for number, files in enumerate(each):
        stays = read_site(packed(tmp_path / str(number), files)).data
        found = stays.aligned(["Norepinephrine"], np.arange(6))[:, 0]
        np.testing.assert_allclose(found, [np.nan, 0.1, 0.1, 0.1, 0, 0])


def test_a_model_that_knows_peep_as_a_measurement_keeps_reading_it_so(tmp_path):
    charting = "patientunitstayid,respchartoffset,respchartvaluelabel,respchartvalue\n3,0,PEEP,5\n"
    folder = packed(tmp_path, EICU | {"respiratoryCharting.csv": charting})
    for known, second in (((), 5), (["PEEP"], np.nan)):
        stays = StayReader(known=known)(folder)[0].data
        np.testing.assert_array_equal(stays.aligned(["PEEP"], np.arange(2))[:, 0], [5, second])


def test_the_users_settings_are_laid_over_the_shipped_ones(tmp_path):
    folder = packed(tmp_path / "eicu", EICU)
    described = secondsite.describe_site(
        folder, at="36h", predictors=["HR", "Age"], ranges={"hr": [0, 99]}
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
    assert len(found[0]) == 41


WORDS = {
    "HR": "heart rate",
    "SBP": "systolic",
    "DBP": "diastolic",
    "MAP": "mean",
    "Resp": "resp.* rate",
    "SpO2": "spo2|pulseox",
    "Temp": "temperature",
    "FiO2": "fio2|inspired o2",
    "TidalVolume": "tidal volume",
    "Norepinephrine": "norepinephrine|levophed",
    "Phenylephrine": "phenylephrine|neosynephrine",
    "ALP": "alkaline",
    "BUN": "urea nitrogen",
    "WBC": "wbc|white blood",
    "Platelets": "platelet count",
}


@pytest.mark.parametrize("name", ["mimic3", "mimic4"])
def test_each_item_code_means_what_the_dictionary_says(real_data, name):
    for table in tomllib.loads(secondsite.describe(name))["measurements"]:
        (path,) = (real_data / "raw" / name).rglob(f"{table['dictionary']['file']}.csv.gz")
        dictionary = pd.read_csv(path, index_col="itemid")
        for item, variable, unit in Measurements(**table).listed_items():
            row = dictionary.loc[[int(item)]]
            assert row["label"].str.contains(WORDS.get(variable, variable), case=False).all()
            assert variable != "Temp" or row["label"].item().split()[1][0] == unit
            assert "fluid" not in row or row["fluid"].item() == "Blood"


def test_durations_keep_their_units_beside_a_shipped_description(tmp_path):
    folder = packed(tmp_path, EICU)
    assert "36" in read_site(secondsite.describe_site(folder, at="36h")).data.target.words
    with pytest.raises(InputError, match="at = 36 could mean 36 hours or 36 minutes"):
        read_site(secondsite.describe_site(folder, at=36))


def test_mimic3_leaves_out_children_and_the_dead_and_venous_gases(tmp_path):
    day, stays = "2150-01-01", {"1": "NICU", "2": "MICU", "3": "MICU", "4": "MICU"}
    files = {
        "icustays.csv": "subject_id,hadm_id,icustay_id,first_careunit,intime,outtime\n"
        + "".join(f"{n},{n},{n},{u},{day} 08:00,2150-01-03 08:00\n" for n, u in stays.items()),
        "admissions.csv": "hadm_id,deathtime,hospital_expire_flag\n"
        "1,,0\n2,,0\n3,2150-01-02 07:00,1\n4,2150-01-02 09:00,1\n",
        "patients.csv": f"subject_id,gender,dob\n1,F,{day}\n2,F,2148-01-01\n3,M,2100-03-05\n"
        "4,F,1850-01-01\n",
        "chartevents.csv": "icustay_id,itemid,charttime,valuenum,error\n"
        f"4,223835,{day} 09:00,0.5,\n4,190,{day} 10:00,1,\n4,190,{day} 11:00,40,\n",
        "labevents.csv": "subject_id,itemid,charttime,value,valuenum\n"
        f"4,50821,{day} 09:00,95,95\n4,50800,{day} 09:00,ART,\n"
        f"4,50821,{day} 10:00,40,40\n4,50800,{day} 10:00,VEN,\n4,50813,{day} 10:00,2,2\n",
    }
    with keep_notices(quietly=True):
        found = read_site(packed(tmp_path, files)).data
        lost = {left.reason: left.count for left in kept_exclusions() if left.unit == "stay"}
    assert lost == {"the filter on first_careunit": 1, "an age under 15": 1}
    assert found.ids.to_list() == ["3", "4"]
    np.testing.assert_array_equal(found.unit_labels()[:, 0], [np.nan, 1])
    assert measured(found, "FiO2") == {("4", 1): 50, ("4", 2): 100, ("4", 3): 40}
    assert (measured(found, "pO2"), measured(found, "Lactate")) == ({("4", 1): 95}, {("4", 2): 2})


def test_eicu_reads_the_pressures_that_nurses_chart(tmp_path):
    kinds = [(way, part) for way in ("Non-Invasive", "Invasive") for part in PRESSURES]
    rows = (f"3,{60 * at},{way} BP {part},{70 + at}\n" for at, (way, part) in enumerate(kinds))
    files = EICU | {"nurseCharting.csv": EICU["nurseCharting.csv"] + "".join(rows)}
    found = read_site(packed(tmp_path, files)).data
    for at, name in enumerate(PRESSURES.values()):
        assert measured(found, name) == {("3", at): 70 + at, ("3", at + 3): 73 + at}


def assert_last_values(stays, rows, variable, low, high):
    """Compare with rows that have an id, a value, the hours `taken` and `known`, and an end."""
    rows = rows.assign(hour=rows[["taken", "known"]].max(axis=1), id=rows["id"].astype(str))
    rows = rows[(rows["hour"] <= rows["end"].clip(upper=24)) & rows["number"].between(low, high)]
    rows = rows.assign(step=np.ceil(rows["hour"].round(9)).clip(0)).sort_values(["hour", "number"])
    expected = rows.groupby(["id", "step"])["number"].last().to_dict()
    assert len(expected) > 50
    assert measured(stays, variable) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["mimic3", "mimic4"])
def test_a_mimic_demo_equals_its_raw_rows(real_data, name):
    def table(file, columns=None):
        (path,) = (real_data / "raw" / name).rglob(f"{file}.csv.gz")
        return pd.read_csv(path, usecols=columns and columns.__contains__, low_memory=False)

    def hours(rows, column):
        later, start = (pd.to_datetime(rows[c], format="ISO8601") for c in (column, "intime"))
        return (later - start).dt.total_seconds() / 3600

    stays, third = read_site(real_data / "raw" / name).data, name == "mimic3"
    key = "icustay_id" if third else "stay_id"
    icu = table("icustays").merge(table("admissions").drop(columns="subject_id"), on="hadm_id")
    icu = icu.assign(id=icu[key], end=np.fmin(hours(icu, "outtime"), hours(icu, "deathtime")))
    expected = icu[icu["end"] >= 24].sort_values("id")["hospital_expire_flag"]
    np.testing.assert_array_equal(stays.labels[~np.isnan(stays.labels)], expected)

    chart = table("chartevents", [key, "itemid", "charttime", "valuenum", "error"])
    for variable, items, low, high in (
        ("HR", [211, 220045], 0, 300),
        ("FiO2", [190, 3420, 3422, 223835], 21, 100),
    ):
        rows = chart[chart["itemid"].isin(items) & (chart.get("error") != 1)].merge(icu, on=key)
        fraction = (rows["valuenum"] <= 1) & (variable == "FiO2")
        number = (rows["valuenum"] * np.where(fraction, 100, 1)).round(4)
        rows = rows.assign(taken=hours(rows, "charttime"), known=np.nan, number=number)
        assert_last_values(stays, rows[rows["taken"] >= 0], variable, low, high)

    lab, same = table("labevents"), ["subject_id", "charttime"] if third else ["specimen_id"]
    arterial = lab[lab["itemid"].isin([50800, 52033]) & lab["value"].isin(["ART", "ART."])][same]
    for variable, rows, low, high in (
        ("Creatinine", lab[lab["itemid"] == 50912], 0.05, 40),
        ("pO2", lab[lab["itemid"] == 50821].merge(arterial), 10, 750),
    ):
        rows = rows.merge(icu, on="subject_id")
        known = np.nan if third else hours(rows, "storetime")
        rows = rows.assign(taken=hours(rows, "charttime"), known=known, number=rows["valuenum"])
        assert_last_values(stays, rows[rows["taken"] >= -6], variable, low, high)


@pytest.mark.parametrize("name", ["eicu", "eicu-lab"])
def test_an_eicu_demo_equals_its_raw_rows(real_data, name):
    folder = real_data / "raw" / name
    stays, units = read_site(folder).data, pd.read_csv(folder / "patient.csv.gz")
    end = units[["unitdischargeoffset", "hospitaldischargeoffset"]].min(axis=1) / 60
    units = units.assign(id=units["patientunitstayid"], end=end)
    status = units[units["end"] >= 24]["hospitaldischargestatus"].dropna()
    assert Counter(stays.labels[~np.isnan(stays.labels)]) == Counter(status == "Expired")
    if name == "eicu":
        rows = pd.read_csv(folder / "respiratoryCharting.csv.gz", low_memory=False)
        rows = rows[rows["respchartvaluelabel"].isin(["FiO2", "FIO2 (%)", "O2 Percentage"])]
        number = rows["respchartvalue"].str.rstrip("%").astype(float)
        number = number.where(number > 1, 100 * number).round(4)
        rows = rows.assign(taken=rows["respchartoffset"] / 60, known=np.nan, number=number)
        assert_last_values(stays, rows[rows["taken"] >= 0].merge(units), "FiO2", 21, 100)
        return
    for variable, low, high in (("Potassium", 1, 15), ("Lactate", 0.1, 40)):
        rows = pd.read_csv(folder / "lab.csv.gz").query(f"labname == '{variable.lower()}'")
        taken, known = (rows[f"labresult{word}offset"] / 60 for word in ("", "revised"))
        number = rows["labresult"].fillna(rows["labresulttext"].str.lstrip("<>").astype(float))
        rows = rows.assign(taken=taken, known=known, number=number)
        assert_last_values(stays, rows[rows["taken"] >= -6].merge(units), variable, low, high)


@pytest.mark.parametrize(
    ("value", "comments", "expected"),
    [
        (">150,", "", 150),
        (",", "<12*.  Verified > 3 times.", 12),
        ("GREATER THAN 150.5,", "", 150.5),
        ("___,", "LESS THAN 20 SEC/ML.", 20),
        ("35,35", ">150.", 35),
        (",", "Greater than 48 hours old.", None),
        (",", "Hemolysed. Normal is <35.", None),
    ],
)
def test_a_result_beyond_the_range_of_its_test_is_read_as_the_limit(
    tmp_path, value, comments, expected
):
    files = MIMIC4 | {
        "hosp/labevents.csv": "subject_id,itemid,charttime,value,valuenum,comments\n"
        f"1,51275,2153-01-01 09:00:00,{value},{comments}\n4,51275,2160-01-01 09:00:00,30,30,\n"
    }
    for name, text in files.items():
        write(tmp_path / name, text)
    assert measured(read_site(tmp_path).data, "PTT").get(("3", 1)) == expected
