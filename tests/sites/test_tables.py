import gzip
import io
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from builders import NAN, write

from secondsite import InputError
from secondsite.tables import files
from secondsite.tables.reading import read_table

CLEAN = "id,Temp °C,n\n007,36.5,1\n008,,2\nNA,-0.25,3\n"


def workbook(*sheets):
    content = io.BytesIO()
    with xlsxwriter.Workbook(content) as book:
        for rows in sheets:
            sheet = book.add_worksheet()
            for index, row in enumerate(rows):
                sheet.write_row(index, 0, row)
                if "=1/0" in row:
                    sheet.write_formula(index, row.index("=1/0"), "=1/0", None, "#DIV/0!")
    return content.getvalue()


def parquet(**extra):
    content = io.BytesIO()
    columns = {"id": ["007", "008", "NA"], "Temp °C": [36.5, None, -0.25], "n": [1, 2, 3]}
    pl.DataFrame(columns | extra).write_parquet(content)
    return content.getvalue()


ROWS = [["id", "Temp °C", "n"], ["007", 36.5, 1], ["008", None, 2], ["NA", -0.25, 3]]
FORMS = {
    "clean": CLEAN,
    "no last newline": CLEAN.rstrip(),
    "crlf and bom": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "windows-1252": CLEAN.encode("cp1252"),
    "utf-16 tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": 'id,Temp °C,n\n007,"36,5",1\n008,,2\nNA,"-0,25",3\n',
    "pipes": CLEAN.replace(",", "|"),
    "padded": CLEAN.replace(",", " , "),
    "title": "Export of the second ward\n\n" + CLEAN,
    "padded title": "Ward 2,,\n,,\n" + CLEAN,
    "sep line": "sep=,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n008", "\n\n,,\n008") + "\n\n",
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "missing words": CLEAN.replace(",,", ",N/A,"),
    "row numbers": ",id,Temp °C,n\n0,007,36.5,1\n1,008,,2\n2,NA,-0.25,3\n",
    "r": '"id" "Temp °C" "n"\n"1" "007" 36.5 1\n"2" "008" NA 2\n"3" "NA" -0.25 3\n',
    "gzip": gzip.compress(CLEAN.encode()),
    "parquet": parquet(),
    "excel": workbook(ROWS),
    "excel with a title": workbook([[], ["Ward 2"], [], *ROWS], []),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_as_the_clean_one(form, tmp_path):
    table = read_table(write(tmp_path / "table", FORMS[form]))
    assert table.cells.columns == ["id", "Temp °C", "n"]
    assert table.text("id").to_list() == ["007", "008", "NA"]
    np.testing.assert_array_equal(table.numbers("Temp °C"), [36.5, NAN, -0.25])
    assert table.text("n").to_list() == ["1", "2", "3"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (" \n\n", "is empty"),
        (",,\n,,\n", "no header"),
        ("a,b\n", "no rows"),
        ("a,b\n,\n", "no rows"),
        ("a,b,B\n1,2,3\n", "'b' is repeated"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8", "line 4: 2 fields under a header of 3"),
        ("a,b,c\n1,2,3\n4,5,6,7\n8,9\n1,2,3\n", "line 3: 4 fields"),
        ('a,b\n1,2\n3,"4', "quotes"),
        ("a,b\n1,2\n\n3,high\n", "line 4: b is 'high', which is not a number"),
        ("a,b\n1,inf\n", "line 2: b is 'inf', which is infinite"),
        ("a,b\n1,1e39\n", "too large"),
        ("a;b\n1;1,234\n", "decimals or thousands"),
        ("a;b\n36,5;1.250\n", "point may mark decimals or thousands"),
        ("a,b\n1,2\n3,", "line 3 is cut short"),
        (workbook([["a", "b"], [1, 2], [3, "=1/0"]]), "cell B3: the formula gives #DIV/0!"),
        (parquet(b=[timedelta(1)] * 3), "row 1: b is 'P1D', which is not a number"),
        ("a;b\n1;1,5\n2;2.5\n3;1,250\n", "line 4: b is '1,250'"),
        ("a,c\n1,2\n", "no column 'b'"),
        (bytes(range(256)) * 9, "not a text table"),
        (gzip.compress(CLEAN.encode())[:-9], "cut short"),
        (parquet()[:-20], "damaged Parquet"),
        (workbook(ROWS)[:-40], "not a whole zip"),
        (workbook(ROWS, ROWS), "2 sheets"),
        (workbook([["a", "b"], [1, 2], [3, "high"]]), "row 3: b is 'high'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "bytes",
)
def test_a_bad_table_is_named_with_its_cause(content, message, tmp_path):
    def read_b():
        table = read_table(write(tmp_path / "bad.csv", content))
        return table.numbers(table.require("b"))

    with pytest.raises(InputError, match=message) as error:
        read_b()
    assert "bad.csv" in str(error.value)


def test_another_column_settles_what_a_comma_means(tmp_path):
    table = read_table(write(tmp_path / "t.csv", "a;b\n0,5;1,234\n"))
    assert table.numbers("b") == [1.234]


def test_gzip_is_held_to_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="limit"):
        read_table(write(tmp_path / "t.gz", gzip.compress(b"a,b\n" + b"1,2\n" * 1000)))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "1,250", "2"], [1234.5, 1250, 2]),
        (["1.234,5", "1.250", "2"], [1234.5, 1250, 2]),
        (["1 234,5", "1'000", "1,234,567"], [1234.5, 1000, 1234567]),
        (["7.352", "7.401", "−1e-3"], [7.352, 7.401, -0.001]),
        (["<0.01", "> 500", "≤5", "97 %"], [0.01, 500, 5, 97]),
        (["<0,01", "3,5"], [0.01, 3.5]),
        (["Yes", "FALSE", "unknown", "-", "NULL"], [1, 0, NAN, NAN, NAN]),
    ],
)
def test_numbers_as_people_type_them(cells, expected, tmp_path):
    table = read_table(write(tmp_path / "t.csv", "a;b\n" + "".join(f"1;{c}\n" for c in cells)))
    found = table.parsed("b", measured=True)
    np.testing.assert_array_equal(found.values, expected)
    assert not len(found.wrong)
