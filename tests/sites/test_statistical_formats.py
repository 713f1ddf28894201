"""Dates, elapsed times, value labels, encodings and cut files of Stata, SPSS, SAS and Excel."""

import gzip
from datetime import date, datetime, timedelta

import pandas as pd
import polars as pl
import pyreadstat
import pytest
import xlsxwriter

from secondsite import InputError
from secondsite.tables.reading import read_table, table_of
from secondsite.tables.times import TimeReader

WRITERS = {
    "dta": pyreadstat.write_dta,
    "sav": pyreadstat.write_sav,
    "por": pyreadstat.write_por,
    "xpt": pyreadstat.write_xport,
}
NOON, HOURS = datetime(2021, 7, 1, 12, 30), [-1.5, 0, 5, 24, 50.25, 1700]
SPSS, SAS = NOON - datetime(1582, 10, 14), NOON - datetime(1960, 1, 1)


def saved(folder, suffix, columns, **about):
    WRITERS[suffix](pd.DataFrame(columns), path := folder / f"t.{suffix}", **about)
    return path


def each(suffix, formats, number, meant):
    return [(suffix, form, number, meant) for form in formats.split()]


@pytest.mark.parametrize(
    ("suffix", "form", "number", "meant"),
    [
        *each("sav", "DATE11 ADATE10 EDATE8 QYR8 MOYR8 WKYR10", SPSS.days * 86400, NOON.date()),
        *each("sav", "DATETIME20 YMDHMS19 SDATE10 TIME8", SPSS.total_seconds(), NOON),
        *each("por", "DATETIME20", SPSS.total_seconds(), NOON),
        *each("xpt", "DATE9. MONYY7. YYQ6. WORDDATE18. JULIAN7. E8601DA10.", SAS.days, NOON.date()),
        *each("xpt", "DATETIME20. DTDATE9. E8601DN10. NLDATM30. TOD8.", SAS.total_seconds(), NOON),
        *each("dta", "%td %-td %tdDD/NN/CCYY %dCY-N-D", SAS.days, NOON.date()),
        *each("dta", "%tc %tcCCYY-NN-DD_HH:MM %tcHH:MM", SAS.total_seconds() * 1000, NOON),
        *each("dta", "%tC", (SAS.total_seconds() + 27) * 1000, NOON),
        *each("dta", "%tw", 61 * 52 + 2, date(2021, 1, 15)),
        *each("dta", "%tm %tmMon_CCYY", 61 * 12 + 6, NOON.date()),
        *each("dta", "%tq", -2, date(1959, 7, 1)),
        *each("dta", "%th", 61 * 2 + 1, NOON.date()),
        *each("dta", "%ty", 2021, date(2021, 1, 1)),
        *each("sav", "WKDAY3 MONTH3 F8.2", 3, 3),
        *each("dta", "%9.0g %tg", 3, 3),
    ],
)
def test_dates_in_any_display_format(tmp_path, suffix, form, number, meant):
    path = saved(tmp_path, suffix, {"A": 1.0, "T": [number, None]}, variable_format={"T": form})
    assert read_table(path).cells["T"].to_list() == [meant, None]


def hours_in(source):
    times, unread = TimeReader(unit=24).read(table_of(source, "t"), "T")
    assert (times.dated, len(unread)) == (False, 0)
    return times.hours.tolist()


@pytest.mark.parametrize(
    ("suffix", "form", "hour", "_"),
    [
        *each("sav", "TIME8 DTIME11 MTIME8 TIME11.2", 3600, None),
        *each("xpt", "TIME8. HHMM5. HOUR4. MMSS8. E8601TM8.", 3600, None),
        *each("dta", "%tcHH:MM:SS %tchh:MM_am %tc", 3_600_000, None),
    ],
)
def test_elapsed_times_may_be_negative_or_over_a_day(tmp_path, suffix, form, hour, _):
    columns = {"T": [hour * hours for hours in HOURS]}
    assert hours_in(saved(tmp_path, suffix, columns, variable_format={"T": form})) == HOURS


@pytest.mark.parametrize("units", [False, True])
@pytest.mark.parametrize("form", ["[h]:mm:ss", "h:mm", "dd hh:mm"])
def test_elapsed_times_in_a_workbook(tmp_path, form, units):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["HR", *["bpm"] * units, *range(60, 66)])
        sheet.write_column(0, 1, ["T", "h:mm"])
        days = [hours / 24 for hours in HOURS]
        sheet.write_column(1 + units, 1, days, book.add_format({"num_format": form}))
    assert hours_in(tmp_path / "t.xlsx") == HOURS


@pytest.mark.parametrize(
    "texts",
    [
        ["-1:30", "50:15:00"],
        ["-0 01:30:00", "2 02:15:00"],
        ["-01:30:00", "2.02:15:00"],
        [str(timedelta(hours=-1.5)), str(pd.Timedelta(hours=50.25))],
        ["-PT1H30M", "P2DT2H15M"],
        ["-90 min", "2d 2H 15M 0S"],
    ],
)
def test_elapsed_times_as_text(texts):
    assert hours_in(pl.DataFrame({"T": texts})) == [-1.5, 50.25]


def test_elapsed_times_as_pandas_reads_them_from_a_workbook():
    texts = ["05:00:00", "1900-01-01 00:00:00", "1900-01-02 02:15:00"]
    assert hours_in(pl.DataFrame({"T": texts})) == [5, 24, 50.25]


@pytest.mark.parametrize(
    ("codes", "labels", "meant"),
    [
        ([1, 2, 3], {1: "A", 2: "a", 3: "B"}, ["A (1)", "a (2)", "B"]),
        ([1, 3, 3], {1: "A", 2: "A", 3: "B"}, ["A (1)", "B", "B"]),
        ([1, 8, 9], {1: "A", 8: "Missing", 9: "Missing"}, ["A", "Missing", "Missing"]),
        (["m", "", "f"], {"m": "male", "f": "female"}, ["male", None, "female"]),
        ([1, 2, 99], {1: "A", 2: "B"}, ["A", "B", None]),
        ([1, 2, 3], {1: "A", 2: "B", 3: " "}, ["A", "B", "3"]),
        ([1, 2, 3, 4], {1: "never", 4: "always"}, [1, 2, 3, 4]),
    ],
)
def test_value_labels(tmp_path, codes, labels, meant):
    path = saved(tmp_path, "sav", {"a": 1.0, "b": codes}, variable_value_labels={"b": labels})
    assert read_table(path).cells["b"].to_list() == meant


@pytest.mark.parametrize("suffix", ["sav", "xpt", "dta"])
@pytest.mark.parametrize("encoding", ["latin-1", "mac_roman", "utf_8", "cp850"])
def test_any_of_pythons_names_for_an_encoding(tmp_path, suffix, encoding):
    path, word = saved(tmp_path, suffix, {"site": ["XXXXXXXX"]}), "Nîmes".encode(encoding)
    path.write_bytes(path.read_bytes().replace(b"XXXXXXXX", word.ljust(8)))
    assert read_table(path, encoding=encoding).cells["site"].to_list() == ["Nîmes"]


@pytest.mark.parametrize(
    ("suffix", "encoding", "message"),
    [
        ("por", "latin-1", "no encoding can apply"),
        ("sav", "klingon", "'klingon' is unknown"),
        ("sav", "utf-16", "cannot be in utf-16"),
        ("sav", "ascii", "its text is not ascii"),
    ],
)
def test_an_encoding_that_cannot_apply(tmp_path, suffix, encoding, message):
    path = saved(tmp_path, suffix, {"site": ["Nimes" if suffix == "por" else "Nîmes"]})
    with pytest.raises(InputError, match=message):
        read_table(path, encoding=encoding)


@pytest.mark.parametrize("suffix", [*WRITERS, "5.xpt", "parquet", "xlsx", "csv.gz"])
def test_a_file_that_is_cut_short_is_refused(tmp_path, suffix):
    frame = pl.DataFrame({"age": [61, 70, 45] * 100, "sbp": [90, 140] * 150, "label": [0, 1] * 150})
    path = tmp_path / f"t.{suffix}"
    if suffix in WRITERS:
        saved(tmp_path, suffix, frame.to_dict(as_series=False))
    elif suffix == "5.xpt":
        pyreadstat.write_xport(frame, path, file_format_version=5)
    elif suffix == "csv.gz":
        path.write_bytes(gzip.compress(frame.write_csv().encode()))
    else:
        (frame.write_excel if suffix == "xlsx" else frame.write_parquet)(path)
    assert len(read_table(path)) == 300
    content = path.read_bytes()
    # Only version 8 of a transport file counts its rows, which shows a cut at the end of one.
    for lost in (len(content), len(content) // 2 + 1, 160, *[240] * (suffix == "xpt")):
        path.write_bytes(content[:-lost])
        with pytest.raises(InputError, match=r"cut short|damaged|empty|not a whole"):
            read_table(path)


def test_a_number_in_wide_digits():
    table = table_of(pl.DataFrame({"creat": ["\uff11\uff0e\uff13\uff11", "2"]}), "t")
    assert table.numbers("creat").tolist() == [1.31, 2]
