import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from builders import NAN, read_site, write, write_zip

from secondsite import InputError
from secondsite.tables import files

HEADER = "HR|Temp|ICULOS|SepsisLabel\n"
FIRST = HEADER + "80|NaN|3|0\nNaN|37.5|4|1\n"
SECOND = HEADER + "90|36.5|1|0\n91|NaN|2|0\n"


def site_with(second, tmp_path):
    return write_zip(tmp_path / "A.zip", {"set/p000007.psv": second, "set/p000002.psv": FIRST})


@pytest.mark.parametrize(
    "second",
    [
        SECOND,
        SECOND.rstrip(),
        SECOND + "\n\n",
        "\ufeff" + SECOND.replace("\n", "\r\n"),
        SECOND.replace("NaN", ""),
        SECOND.replace("NaN", "NA").replace(".", ","),
        SECOND.replace("|", " | ").lower(),
        SECOND.encode("utf-16"),
        "ICULOS|SepsisLabel|Temp|HR\n2|0|NaN|91\n1|0|36.5|90\n",
    ],
)
def test_each_form_reads_as_the_clean_one(second, tmp_path):
    site = read_site(site_with(second, tmp_path))
    stays = site.data
    assert (site.name, stays.ids.to_list()) == ("A", ["p000002", "p000007"])
    assert stays.variables == ("HR", "Temp", "ICULOS")
    assert (stays.time.tolist(), stays.labels.tolist()) == ([3, 4, 1, 2], [0, 1, 0, 0])
    expected = [[80, NAN, 3], [NAN, 37.5, 4], [90, 36.5, 1], [91, NAN, 2]]
    np.testing.assert_array_equal(stays.values, expected)


def test_a_folder_reads_as_its_zip_and_clutter_is_ignored(tmp_path):
    content = {"p1.psv": FIRST, "x/p2.psv": SECOND, "__MACOSX/._p1.psv": "\0", "index.html": "<p>"}
    for name, text in content.items():
        write(tmp_path / "site" / name, text)
    folder, packed = read_site(tmp_path / "site"), read_site(write_zip(tmp_path / "s.zip", content))
    assert folder.data.ids.to_list() == ["p1", "p2"]
    assert folder.digest == packed.digest


def test_a_skipped_hour_becomes_an_empty_step(tmp_path, caplog):
    stays = read_site(write(tmp_path / "p1.psv", HEADER + "80|37|1|0\n82|38|3|1\n")).data
    np.testing.assert_array_equal(stays.values, [[80, 37, 1], [NAN, NAN, 2], [82, 38, 3]])
    np.testing.assert_array_equal(stays.labels, [0, NAN, 1])
    assert "1 time steps have no row" in caplog.text


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        (SECOND[:-6], "line 3: 2 fields"),
        (SECOND[:-2], "line 3 is cut short"),
        (HEADER + "90|1|0\n91|36|2|0|0\n90|36|3|0\n", "line 2: 3 fields"),
        (SECOND.replace("91", "fast"), "line 3: HR is 'fast'"),
        (SECOND.replace("91", "inf"), "line 3: HR is 'inf'"),
        (SECOND.replace("|2|", "|1|"), "row 2 under the header: ICULOS 1 is repeated"),
        (SECOND.replace("|2|", "|NaN|"), "ICULOS is missing"),
        (SECOND.replace("|2|", "|1.5|"), "whole number"),
        (SECOND.replace("|2|", "|9999999|"), "limit is 20,000 steps"),
        (SECOND.replace("|2|0", "|2|2"), "SepsisLabel is 2"),
        (SECOND.replace("Temp", "HR"), "'HR' is repeated"),
        ("HR|ICULOS|SepsisLabel\n90|1|0\n", "no column 'Temp'"),
        ("HR|Temp|SepsisLabel\n90|36|0\n", "no column 'ICULOS'"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(second, message, tmp_path):
    with pytest.raises(InputError, match=message) as error:
        read_site(site_with(second, tmp_path))
    assert "p000007.psv" in str(error.value)


def test_bad_zips(tmp_path):
    whole = site_with(SECOND, tmp_path).read_bytes()
    flipped = whole[:50] + bytes([whole[50] ^ 255]) + whole[51:]
    for content, message in [
        (b"", "not a whole"),
        (whole[:-30], "not a whole"),
        (flipped, "p000007"),
    ]:
        with pytest.raises(InputError, match=message):
            read_site(write(tmp_path / "bad.zip", content))
    with pytest.raises(InputError, match=r"no \.psv"):
        read_site(write_zip(tmp_path / "none.zip", {"notes.txt": ""}))
    with pytest.raises(InputError, match="same stay"):
        read_site(write_zip(tmp_path / "twice.zip", {"a/p1.psv": FIRST, "b/p1.psv": SECOND}))


@pytest.mark.parametrize(("limit", "value"), [("MAX_MEMBERS", 1), ("MAX_BYTES", 60)])
def test_limits(limit, value, tmp_path, monkeypatch):
    monkeypatch.setattr(files, limit, value)
    with pytest.raises(InputError, match="limit"):
        read_site(site_with(SECOND, tmp_path))


def test_hospital_a_has_its_published_counts_and_pandas_values(real_data):
    path = real_data / "physionet2019" / "A.zip"
    stays = read_site(path).data
    assert (len(stays), len(stays.time), stays.patients_with_event) == (20_336, 790_215, 1_790)
    with zipfile.ZipFile(path) as archive:
        for index in range(0, len(stays), 500):
            content = archive.read(f"training_setA/{stays.ids[index]}.psv")
            expected = pd.read_csv(io.BytesIO(content), sep="|").to_numpy(np.float32)
            rows = slice(*stays.offsets[index : index + 2])
            np.testing.assert_array_equal(stays.values[rows], expected[:, :-1])
            np.testing.assert_array_equal(stays.labels[rows], expected[:, -1])
