"""The settings of linked tables that say when a value counts, and which values do."""

import tomllib

import numpy as np
import polars as pl
import pytest
from builders import read_site, write
from linked import FILES, hospital, measured, one_table
from xlsxwriter import Workbook

import secondsite
from secondsite import InputError
from secondsite.notices import keep_notices, kept_exclusions, kept_notices
from secondsite.sites.records.linked import tables
from secondsite.tables import chunks


def export(folder, rows, table=(), stays="id,end\na,10", of_stays=(), **more):
    """Read a long table whose times are hours, and return the stays, notices and exclusions."""
    write(folder / "units.csv", f"{stays}\n")
    write(folder / "rows.csv", f"{rows}\n")
    long = {"file": "rows", "key": "id", "time": "time", "item": "item", "value": "value"}
    more |= {"stays": {"file": "units", **dict(of_stays)}, "measurements": [long | dict(table)]}
    with keep_notices(quietly=True):
        found = read_site(secondsite.describe_site(folder, **more)).data
        return found, " ".join(kept_notices()), {e.reason: e.count for e in kept_exclusions()}


def test_a_value_counts_from_when_it_was_known(tmp_path):
    rows = "id,time,ready,item,value\na,-3,1.5,x,1\na,-7,1,y,2\na,4,3,x,3\na,5,,x,4\na,9,11,x,5"
    stays, notices, lost = export(tmp_path, rows, {"known": "ready", "lookback": 6})
    assert measured(stays, "x") == {("a", 2): 1, ("a", 4): 3, ("a", 5): 4}
    assert "y" not in stays.variables
    assert "1 row(s) have no ready" in notices
    assert lost["a value known only after the stay or its length"] == 1
    with pytest.raises(InputError, match="line 3: ready is 'soon'"):
        export(tmp_path, rows.replace("-7,1", "2,soon"), {"known": "ready"})
    with pytest.raises(InputError, match="one of ready and time has dates"):
        export(tmp_path, "id,time,ready,item,value\na,1,2024-01-01 10:00,x,1", {"known": "ready"})


@pytest.mark.parametrize("end", ["30", "2024-01-02 06:00"])
def test_a_death_ends_the_stay_on_any_clock(tmp_path, end):
    deaths = {"a": "2024-01-01 23:30", "b": "2024-01-02 01:00", "c": "", "d": "2024-03-01 08:00"}
    lines = (f"{n},2024-01-01 00:00,{end},{at},{int(bool(at))}" for n, at in deaths.items())
    stays = "\n".join(["id,start,end,death,label", *lines])
    rows = "id,time,item,value\nb,24,x,1\nb,26,x,2\nd,26,x,3"
    found = export(tmp_path, rows, (), stays, {"until": "death"}, at=24)[0]
    np.testing.assert_array_equal(found.unit_labels()[:, 0], [np.nan, 1, 0, 1])
    assert found.lengths.tolist() == [25, 26, 31, 31]
    assert measured(found, "x") == {("b", 24): 1, ("d", 26): 3}


def test_the_lookback_reaches_every_stay_within_it(tmp_path):
    starts = {"a": 8, "b": 10, "c": 12, "d": 14}
    stays = (f"{n},p,2024-10-27 {at:02}:00,2024-10-27 {at:02}:50" for n, at in starts.items())
    rows = ",p,,2024-10-27 07:00,x,1\n,p,,2024-10-27 08:30,y,2"
    found = one_table(tmp_path, rows, "\n".join(stays), {"key": "patient", "lookback": 5})
    assert set(measured(found, "x")) == {("a", 0), ("b", 0), ("c", 0)}
    assert set(measured(found, "y")) == {("a", 1), ("b", 0), ("c", 0)}


def test_a_specimens_kind_may_be_in_any_chunk(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "WHOLE_CELLS", 0)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1200)
    rng = np.random.default_rng(0)
    kinds = rng.choice(["art", "ART", "ven", "both", "none"], 60, p=[0.4, 0.2, 0.2, 0.1, 0.1])
    rows = [f"a,{at},s{at},{item},{at + 100}" for at in range(60) for item in ("po2", "na")]
    for at, kind in enumerate(kinds):
        said = {"both": ["art", "ven"], "none": []}.get(kind, [kind])
        rows += [f"a,{at},s{at},type,{word}" for word in said]
    text = "\n".join(["id,time,tube,item,value", *rng.permutation(rows)])
    for key in (None, "tube"):
        specimen = {"item": "type", "keep": "Art", "variables": "po2", "key": key}
        table = {"variables": ["po2", "na"], "specimen": specimen}
        stays, _, lost = export(tmp_path, text, table, "id,end\na,60")
        arterial = np.flatnonzero(np.isin(kinds, ["art", "ART"]))
        assert measured(stays, "po2") == {("a", at): at + 100 for at in arterial}
        assert len(measured(stays, "na")) == 60
        assert lost["a specimen of unknown kind"] == (kinds == "none").sum()
        assert lost["a specimen of another kind"] == np.isin(kinds, ["ven", "both"]).sum()
    specimen["keep"] = "arterial"
    assert "most values of po2 are left out" in export(tmp_path, text, table, "id,end\na,60")[1]


@pytest.mark.parametrize(
    ("units", "scale"), [({}, 1), ({"O2": "fraction"}, 0.01), ({"O2": 0.5}, 0.5)]
)
def test_fractions_and_percentages_become_one_unit(tmp_path, units, scale):
    rows = "id,time,item,value\na,1,O2,0.4\na,2,O2,1\na,3,O2,60\na,1,x,0.4"
    stays = export(tmp_path, rows, {"fractions": "o2"}, units=units)[0]
    assert list(measured(stays, "O2").values()) == pytest.approx(scale * np.array([40, 100, 60]))
    assert measured(stays, "x") == pytest.approx({("a", 1): 0.4})


MONITOR, LABS, STAYS = 'file = "monitor"', 'file = "labs"', 'file = "icu"'


@pytest.mark.parametrize(
    ("table", "line", "message"),
    [
        (MONITOR, 'zone = "Europe/Paris"', "minute holds no dates, so zone cannot"),
        (MONITOR, "day_first = true", "so day_first cannot"),
        (LABS, 'time_unit = "minutes"', "taken holds dates, so time_unit cannot"),
        (LABS, 'date = "taken"', "so date cannot"),
        (LABS, 'known = "ready"', "no column 'ready'"),
        (LABS, 'fractions = "FiO2"', "fractions names 'FiO2'"),
        (LABS, 'fractions = "Glucose"', "cannot be converted from percent"),
        (LABS, 'specimen = { item = 9, keep = 4, variables = "K" }', "specimen names 'K'"),
        (LABS, 'specimen = { item = 9, keep = 4, variables = "Temp", key = "tube" }', "'tube'"),
        (LABS, 'sheet = "labs"', "not an Excel workbook"),
        (STAYS, 'until = "deathtime"', "no column 'deathtime'"),
        (STAYS, "youngest = 80", "every age is under"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(tmp_path, table, line, message):
    with pytest.raises(InputError, match=message):
        read_site(hospital(tmp_path, ("site.toml", table, f"{table}\n{line}")))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (("site.toml", '"yes"', '"ja"'), "what no row has: artefact = ja"),
        (("site.toml", ", 2]", ", 22]"), "no row for these listed items: 22 of Glucose"),
        (("site.toml", LABS, f'{LABS}\nknown = "ready"\noptional_columns = "ready"'), "no column"),
        (("monitor.csv", "z,30", "B,30"), "1 row(s) are left out, whose stay differs"),
        (("site.toml", '"minutes"', '"days"'), "monitor.csv: no row is used"),
    ],
)
def test_a_setting_that_finds_nothing_is_noticed(tmp_path, change, said):
    with keep_notices(quietly=True):
        read_site(hospital(tmp_path, change))
        assert said in " ".join(kept_notices())


def test_settings_that_apply_are_not_mentioned(tmp_path):
    rows = "id,time,ready,bad,item,value\na,1,2,0,x,1\na,2,3,1,x,2\na,2,3,0,y,2\nz,1,2,0,x,1"
    table = {"known": "ready", "exclude": {"bad": 1}, "variables": "x"}
    assert not export(tmp_path, rows, table)[1]


def test_each_column_of_each_table_has_one_entry(tmp_path):
    entries = [(e.table, e.column, e.type) for e in read_site(hospital(tmp_path)).dictionary]
    for name, text in FILES.items():
        for column in text.split("\n")[0].split(",") * (name not in ("site.toml", "codes.csv")):
            found = [e for e in entries if name.endswith(e[0]) and e[1].casefold() == column]
            assert len(found) == 1, (name, column)
    assert {("admissions.csv", "days", "not used"), ("labs.csv", "taken", "time")} < set(entries)


def test_tables_may_be_the_sheets_of_one_workbook(tmp_path):
    settings, expected = tomllib.loads(FILES["site.toml"]), read_site(hospital(tmp_path)).digest
    with Workbook(tmp_path / "export.xlsx") as book:
        for table in settings["measurements"]:
            cells = pl.read_csv(tmp_path / f"{table['file']}.csv", infer_schema=False)
            cells.write_excel(book, table["file"])
            table |= {"file": "export", "sheet": table["file"]}
    assert read_site(secondsite.describe_site(tmp_path, **settings)).digest == expected


def test_a_draft_names_the_times_of_death_and_of_results(tmp_path):
    stays = "stay_id,intime,outtime,death_time,died\n"
    stays += "1,2024-03-01 08:00,2024-03-03 08:00,2024-03-02 07:00,1\n"
    stays += "2,2024-03-01 08:00,2024-03-03 08:00,,0\n"
    write(tmp_path / "export/stays.csv", stays)
    rows = "2,2024-03-01 11:30,2024-03-01 09:00,K,4.1\n" * 2
    write(tmp_path / "export/labs.csv", f"stay_id,result_time,sample_time,test,value\n{rows}")
    found = read_site(write(tmp_path / "a.toml", secondsite.describe(tmp_path / "export"))).data
    assert measured(found, "K") == pytest.approx({("2", 4): 4.1})
    np.testing.assert_array_equal(found.unit_labels()[:, 0], [np.nan, 0])


def test_a_misspelled_name_under_ignore_is_refused(tmp_path):
    rows = "id,time,item,value\na,1,x,1\na,1,lactate,2"
    assert export(tmp_path, rows, ignore=["Lactate"])[0].variables == ("x",)
    with pytest.raises(InputError, match="ignore names 'lactat'"):
        export(tmp_path, rows, ignore=["lactat"])


@pytest.mark.parametrize("stay", ["45000.25,45002.25", "2023-03-15 06:00,2023-03-17 06:00"])
def test_a_spreadsheets_dates_are_not_taken_for_hours(tmp_path, stay):
    rows, stays = "id,time,item,value\na,45000.5,x,1", f"id,start,end\na,{stay}"
    with pytest.raises(InputError, match="serial dates"):
        export(tmp_path, rows, stays=stays)
    assert measured(export(tmp_path, rows, stays=stays, time_unit="days")[0], "x") == {("a", 6): 1}


def test_a_site_without_dates_has_no_use_for_a_zone(tmp_path):
    with pytest.raises(InputError, match="has zone, but its stays have no dates"):
        export(tmp_path, "id,time,item,value\na,1,x,1", zone="Europe/Paris")


STRAY_SPELLINGS = ["{} {}.", "{}\t{}", "{}  {}", "{}\u3000{}"]


@pytest.mark.parametrize("stray", STRAY_SPELLINGS)
@pytest.mark.parametrize("in_chunks", [False, True])
def test_a_setting_finds_a_stray_spelling_of_its_word(tmp_path, monkeypatch, stray, in_chunks):
    if in_chunks:
        monkeypatch.setattr(tables, "WHOLE_CELLS", 0)
    rows = [
        "id,time,item,value,flag",
        "a,1,heart rate,60,",
        f"a,2,{stray.format('Heart', 'rate')},70,",
        "a,3,heart rate,250,lead off",
        f"a,4,heart rate,260,{stray.format('lead', 'off')}",
    ]
    table = {"variables": {"HR": "heart rate"}, "exclude": {"flag": "lead off"}}
    stays = export(tmp_path, "\n".join(rows), table)[0]
    assert measured(stays, "HR") == {("a", 1): 60, ("a", 2): 70}


def test_items_that_are_listed_apart_stay_apart(tmp_path):
    rows = "id,time,item,value\na,1,Temp,37\na,2,Temp.,99"
    stays = export(tmp_path, rows, {"variables": {"C": "Temp", "F": "Temp."}})[0]
    assert (measured(stays, "C"), measured(stays, "F")) == ({("a", 1): 37}, {("a", 2): 99})
    write(tmp_path / "codes.csv", "code,name\nTemp,Core\nTemp.,Room\n")
    dictionary = {"file": "codes", "item": "code", "variable": "name"}
    stays = export(tmp_path, rows, {"variables": {"C": "Temp"}, "dictionary": dictionary})[0]
    assert measured(stays, "C") == {("a", 1): 37}


@pytest.mark.parametrize("stray", STRAY_SPELLINGS)
def test_a_filter_and_a_label_find_a_stray_spelling(stray):
    cohort = pl.DataFrame(
        {
            "age": [50, 60, 70, 80],
            "ward": ["medical unit", stray.format("medical", "unit"), "medical unit", "surgery"],
            "label": ["died here", stray.format("died", "here"), "went home", "went home"],
        }
    )
    settings = {"filter": {"ward": "medical unit"}, "positive": ["died here", "died later"]}
    assert read_site(secondsite.describe_site(cohort, **settings)).data.labels.tolist() == [1, 1, 0]


def test_an_encoding_needs_a_table_of_text(tmp_path):
    cohort = pl.DataFrame({"id": ["a", "b"], "age": [50, 60], "risk": [0.2, 0.6], "label": [0, 1]})
    (folder := tmp_path / "export").mkdir()
    cohort.write_parquet(parquet := folder / "units.parquet")
    cohort.write_excel(workbook := tmp_path / "cohort.xlsx")
    rows = pl.DataFrame({"id": ["a"], "time": [1], "x": [2.0]})
    rows.write_parquet(folder / "rows.parquet")
    long = {"file": "rows", "key": "id", "time": "time"}
    linked = {"stays": {"file": "units"}, "measurements": [long]}
    for data, settings in ((cohort, {}), (parquet, {}), (workbook, {}), (folder, linked)):
        with pytest.raises(InputError, match="no encoding can apply"):
            read_site(secondsite.describe_site(data, encoding="cp1250", **settings))
    with pytest.raises(InputError, match="no encoding can apply"):
        secondsite.describe(workbook, encoding="cp1250")
    with pytest.raises(InputError, match="no encoding can apply"):
        secondsite.validate(parquet, tmp_path / "report", encoding="cp1250")
    static = write(tmp_path / "static.csv", "id,town\na,Gdańsk\n".encode("cp1250"))
    mixed = secondsite.describe_site(rows, static=static, encoding="cp1250")
    assert "town=gdańsk" in read_site(mixed).data.variables
