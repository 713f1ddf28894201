"""A hospital's several tables, read from one description."""

import gzip
import tomllib
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
from builders import read_site, write
from linked import FILES, hospital, measured, one_table

import secondsite
from secondsite import InputError
from secondsite.notices import keep_notices, kept_exclusions, kept_notices
from secondsite.sites.records.linked import collecting, tables
from secondsite.tables import chunks


def test_each_table_is_read_on_its_own_clock_and_by_its_own_key(tmp_path):
    with keep_notices():
        stays = read_site(hospital(tmp_path)).data
        lost = {(left.source, left.reason): left.count for left in kept_exclusions()}
        notices = " ".join(kept_notices())
    assert set(stays.variables) == {"HR", "Temp", "Glucose", "Age", "Sex=f", "Sex=m"}
    assert measured(stays, "HR") == {("a", 1): 90, ("b", 1): 60}
    assert measured(stays, "Temp") == pytest.approx({("a", 1): 37, ("a", 2): 40})
    glucose = {("a", 0): 5 * 18.016, ("a", 4): 120, ("b", 0): 120}
    assert measured(stays, "Glucose") == pytest.approx(glucose)
    assert measured(stays, "Age")["a", 0] == pytest.approx(70, abs=0.01)
    assert stays.patients.to_list() == ["p", "p", "q"]
    # The second stay ends within the step of hour 3, and the third has no measurement.
    np.testing.assert_array_equal(stays.unit_labels()[:, 0], [0, np.nan, 1])
    assert stays.keys()["time"][1] == datetime(2024, 3, 1, 9)
    outside = "a time outside the stay, or after its length"
    assert lost == {
        ("monitor.csv", "the filter on artefact"): 1,
        ("monitor.csv", "no such stay"): 1,
        ("monitor.csv", outside): 1,
        ("labs.csv", "an item that is no variable"): 1,
        ("labs.csv", outside): 1,
    }
    assert "1 value(s) of Glucose are not numbers" in notices
    assert "1 stay(s) end before hour 3" in notices


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (("admissions.csv", "30,0", "10,1"), "admissions.csv, line 4: .* would repeat a stay"),
        (("ICU.CSV", "b,10", "a,10"), "line 3: this stay is repeated"),
        (("sub/people.csv", "p,1954-03-01,F\nq", "0p,1954-03-01,F\n0q"), "matches no stay"),
        (("site.toml", 'key = "stay"', 'key = "pulse"\non = "stay"'), "matches no stay"),
        (("site.toml", 'on = "person"\n', ""), "joined by mrn, but the stays have no such"),
        (("site.toml", '"labs"', '"lbas"'), "no table lbas. Did you mean 'labs'"),
        (("site.toml", '"pulse"', '"puls"'), "no column 'puls'"),
        (
            ("site.toml", "lookback", "lookbak"),
            r"\[\[measurements\]\] number 2. Did you mean 'lookback'",
        ),
        (("site.toml", 'time = "minute"\n', ""), "number 1 needs the setting time"),
        (("site.toml", 'value = "result"\n', ""), "both item and value"),
        (("site.toml", 'start = "entered"\n', ""), "start must be a column of dates"),
        (("site.toml", 'end = "left"\n', ""), "Name each stay's start and end"),
        (("site.toml", 'key = "stay"', 'key = "stay"\non = "nothing"'), "no such column"),
        (
            ("site.toml", '{ C = "celsius" }', '{ C = "celsius", K = "pulse" }'),
            "cannot be converted",
        ),
        (("site.toml", "Temp = 7", "Temp = 2"), "listed twice"),
        (("codes.csv", "9,K", "7,K"), "line 5: the item 7 is repeated"),
        (("labs.csv", "2024-03-01 06:30", "soon"), "labs.csv, line 3: taken is 'soon'"),
    ],
)
def test_a_fault_is_refused_with_its_cause(tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        read_site(hospital(tmp_path, change))


def test_a_join_loses_no_stay_and_a_filter_counts_those_it_drops(tmp_path):
    copied = "admissions.csv", "1e+05,1,2", "10.0,0,9"
    filtered = "site.toml", 'file = "icu"', 'file = "icu"\nexclude = { stay = "b" }'
    with keep_notices():
        stays = read_site(hospital(tmp_path, copied, filtered)).data
        notices, first = " ".join(kept_notices()), kept_exclusions()[0]
    np.testing.assert_array_equal(stays.unit_labels()[:, 0], [0, np.nan])
    assert "admissions.csv has no row for 1 of the 2 stays" in notices
    assert (first.reason, first.count, first.unit) == ("the filter on stay", 1, "stay")


def test_a_few_words_do_not_make_dense_numbers_categories(tmp_path):
    rows = [f"a,p,,0.{n + 10},x,{n if n > 2 else 'error'}" for n in range(15)]
    assert measured(one_table(tmp_path, "\n".join(rows)), "x") == {("a", 1): 14}


@pytest.mark.parametrize("date", ["2024-10-27", "2024-10-27 11:30"])
def test_a_time_of_day_is_on_the_clock_of_its_date(tmp_path, date):
    """The clocks went back that night."""
    rows, zone = f"a,p,{date},11:30,x,1", "Europe/Paris"
    assert measured(one_table(tmp_path, rows, table={"date": "date"}, zone=zone), "x") == {
        ("a", 4): 1
    }
    plain = pl.DataFrame(
        {"id": "a", "date": date, "time": "11:30", "x": 1, "start": "2024-10-27 08:00"}
    )
    assert measured(read_site(secondsite.describe_site(plain, zone=zone)).data, "x") == {
        ("a", 4): 1
    }


def test_a_row_goes_to_the_stay_that_holds_it_and_to_no_other(tmp_path):
    stays = "a,p,2024-10-27 08:00,2024-10-27 14:00\nb,p,2024-10-27 10:00,2024-10-27 11:00"
    rows, table = ",p,,2024-10-27 10:30,x,1\n,p,,2024-10-27 13:00,x,2", {"key": "patient"}
    assert measured(one_table(tmp_path, rows, stays, table=table), "x") == {
        ("b", 1): 1,
        ("a", 5): 2,
    }
    only_a = {"stays": {"file": "units", "filter": {"id": "a"}}, "ignore": ["end"]}
    with pytest.raises(InputError, match="start and end"):
        read_site(
            secondsite.describe_site(
                tmp_path,
                measurements=[{"file": "rows", "key": "patient", "time": "time"}],
                **only_a,
            )
        )


def test_of_merged_values_before_the_stay_the_latest_counts(tmp_path):
    rows = "a,p,,2024-10-27 03:00,x,7\na,p,,2024-10-27 07:00,y,4"
    stays = one_table(tmp_path, rows, table={"lookback": 6}, rename={"y": "x"})
    assert measured(stays, "x") == {("a", 0): 4}


def test_a_later_chunk_is_read_in_the_form_of_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "WHOLE_CELLS", 0)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)
    early = [f'a,p,,2024-10-27 09:00,x,"{n},5"' for n in range(150)]
    other = ["a,p,,2024-10-27 09:00,unwanted,1"] * 100
    rows = [*early, *other, 'a,p,,2024-10-27 12:00,x,"1,250"', *other * 2, "a,p,,2,x,9"]
    stays = one_table(tmp_path, "\n".join(rows), table={"variables": "x"})
    assert measured(stays, "x") == {("a", 1): 149.5, ("a", 4): 1.25}


def test_stays_are_chosen_and_grouped_by_their_variables_names(tmp_path):
    older = "site.toml", "[units]", "[filter]\nage = { min = 65 }\n[units]"
    renamed = "site.toml", '{ Sex = "sex" }', '{ Gender = "sex" }'
    stays = read_site(hospital(tmp_path, older, renamed), by=["Gender"]).data
    assert stays.groups.to_dict(as_series=False) == {"Gender": ["F", "F"]}


def test_a_dictionary_alone_names_the_variables_and_frames_serve_as_tables(tmp_path):
    settings = tomllib.loads(FILES["site.toml"])
    labs = settings["measurements"][1]
    del labs["variables"]
    names = {
        "code": [1, 2, 9],
        "name": ["Glucose", "glucose", "K"],
        "unit": ["mg/dL", "mmol/L", ""],
    }
    labs["dictionary"]["file"] = pl.DataFrame(names)
    labs["file"] = pd.read_csv(hospital(tmp_path) / "labs.csv")
    stays = read_site(secondsite.describe_site(tmp_path, **settings)).data
    assert measured(stays, "Glucose")["a", 0] == pytest.approx(5 * 18.016)
    assert measured(stays, "K") == {("b", 2): 4}


def random_export(folder, seed):
    """Write random stays and events, and return the events with the stays."""
    rng, day = np.random.default_rng(seed), datetime(2024, 1, 1)
    starts = [day + timedelta(minutes=int(600 * n + rng.integers(60))) for n in range(12)]
    stays = pl.DataFrame({"stay_id": range(12), "patient_id": np.arange(12) % 3, "start": starts})
    stays = stays.with_columns(
        end=pl.col("start") + timedelta(hours=8), label=pl.col("stay_id") % 2
    )
    events = pl.DataFrame(
        {
            "patient_id": rng.integers(4, size=3000),
            "note": rng.choice(["", 'a "b", c', "two\nlines", "é"], 3000),
            "charttime": [day + timedelta(minutes=int(m)) for m in rng.integers(7200, size=3000)],
            "item": rng.choice(["HR", "hr", "dose", "rhythm", "other, unwanted"], 3000),
            "value": rng.integers(1, 300, 3000).astype(str),
        }
    )
    rhythm = pl.Series(rng.choice(["sinus", "af"], 3000))
    events = events.with_columns(value=pl.when(item="rhythm").then(rhythm).otherwise("value"))
    write(folder / "stays_table.csv", stays)
    text = events.write_csv(line_terminator="\r\n" if seed % 2 else "\n")
    write(folder / "chart.csv.gz", gzip.compress(text.encode()))
    return events, stays


@pytest.mark.parametrize("seed", range(2))
def test_streamed_events_give_the_literal_last_value_and_sum(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(tables, "WHOLE_CELLS", 0)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(collecting, "BATCH_ROWS", 100)
    events, stays = random_export(tmp_path, seed)
    chart = {"file": "chart", "key": "patient_id", "time": "charttime", "item": "item"}
    chart |= {"value": "value", "variables": ["HR", "dose", "rhythm"]}
    settings = {"stays": {"file": "stays_table"}, "measurements": [chart], "amounts": ["dose"]}
    with keep_notices():
        site = read_site(secondsite.describe_site(tmp_path, ranges={"HR": [30, 200]}, **settings))
        lost = sum(left.count for left in kept_exclusions())
    last, sums, sinus, used = {}, {}, {}, 0
    for patient, _, time, item, value in events.sort(
        "charttime", pl.col("value").str.zfill(9)
    ).rows():
        for stay, owner, start, end, _ in stays.rows():
            if owner == patient and start <= time <= end and "other" not in item:
                cell, used = (str(stay), np.ceil((time - start) / timedelta(hours=1))), used + 1
                if item == "dose":
                    sums[cell] = sums.get(cell, 0) + int(value)
                elif item == "rhythm":
                    sinus[cell] = value == "sinus"
                elif 30 <= int(value) <= 200:
                    last[cell] = int(value)
    assert [measured(site.data, name) for name in ("HR", "dose", "rhythm=sinus")] == [
        last,
        sums,
        sinus,
    ]
    assert used + lost == len(events)

    lines = gzip.decompress((tmp_path / "chart.csv.gz").read_bytes()).split(b"\n")
    late = max(at for at, line in enumerate(lines) if line.startswith(b"1,") and b",HR," in line)
    lines[late] = lines[late].replace(b",HR,", b",HR,extra,")
    write(tmp_path / "chart.csv.gz", packed := gzip.compress(b"\n".join(lines)))
    with keep_notices():
        read_site(secondsite.describe_site(tmp_path, **settings))
        assert "1 row(s) have the wrong number of fields" in " ".join(kept_notices())
    write(tmp_path / "chart.csv.gz", packed[:-500])
    with pytest.raises(InputError, match="damaged or cut short"):
        read_site(secondsite.describe_site(tmp_path, **settings))


def test_a_chunks_rows_know_their_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 300)
    rows = (f'{line},"x,y",{line % 3},' for line in range(2, 200))
    path = write(tmp_path / "a.csv", "\n".join(["line,text,item,last", *rows, ""]))
    wanted = chunks.Wanted({"line", "item"}, "item", "1".__eq__)
    first, *others = chunks.chunks(path, None, wanted)
    assert {tuple(table.cells.columns) for table in others} == {("line", "item")}
    lines = [line for table in others for line in table.lines.tolist()]
    assert lines == [line for line in range(len(first) + 2, 200) if line % 3 == 1]
    assert lines == [int(line) for table in others for line in table.cells["line"]]
    assert len(first) + len(lines) + wanted.dropped.total() == 198


def test_inspect_drafts_a_description_that_reads_the_folder(tmp_path, cli):
    files = {
        "episodes.csv": "episode_no,patient_no,admitted,discharged,outcome\n"
        "1,7,2024-03-01 08:00,2024-03-03 08:00,died\n2,7,2024-04-01 08:00,2024-04-03 08:00,alive\n",
        "demographics.csv": "patient_no,birth_date,gender\n7,1950-01-01,F\n8,1960-01-01,M\n",
        "results.csv": "patient_no,entry_time,sample_time,test_code,result\n"
        + "7,2024-03-09 09:00,2024-03-01 09:00,K1,4.1\n7,2024-04-09 09:00,2024-04-01 09:00,K2,3.9\n"
        * 2,
        "tests.csv": 'code,description\nK1,"Potassium ""K"""\nK2,"Potassium ""K"""\n',
    }
    for name, text in files.items():
        write(tmp_path / "export" / name, text)
    status, draft, _ = cli("inspect", tmp_path / "export")
    assert (status, draft) == (2, secondsite.describe(tmp_path / "export") + "\n")
    stays = read_site(write(tmp_path / "mine.toml", draft)).data
    assert measured(stays, 'Potassium "K"') == pytest.approx({("1", 1): 4.1, ("2", 1): 3.9})
    assert stays.unit_labels()[:, 0].tolist() == [1, 0]
    assert measured(stays, "Age")["1", 0] == pytest.approx(74.2, abs=0.1)


def test_inspect_proposes_which_variables_of_two_sites_are_the_same():
    rng = np.random.default_rng(0)

    def site(names, fahrenheit):
        values = rng.normal([85, 37, 500, 20, 20], [15, 0.7, 90, 4, 4], (400, 5))
        values[:, 1] = values[:, 1] * 1.8 + 32 if fahrenheit else values[:, 1]
        return pl.DataFrame(values[:, :4], names).with_columns(label=np.arange(400) % 2)

    sites = {"a": site(["HR", "Temp", "TV", "Resp"], False)}
    sites["b"] = site(["Pulse", "Temperature", "x17", "Urea"], True)
    said = " ".join(secondsite.inspect(sites).sections[-1].items)
    assert 'write Pulse = "HR" under [rename] at b.' in said
    assert 'Temperature = "Temp" under [rename] at b, and Temperature = "F to C"' in said
    assert "By their values alone, x17 at b may be TV" in said
    assert "Urea at b" not in said
