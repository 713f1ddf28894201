"""Large tables of measurements are read once, and then come from the cache."""

import os
from pathlib import Path

import pytest
from builders import read_site, write
from linked import hospital, measured, one_table

import secondsite
from secondsite import InputError
from secondsite.notices import keep_notices, kept_exclusions, kept_notices
from secondsite.sites.records.levels import Level
from secondsite.sites.records.linked import caching
from secondsite.sites.records.linked.measurements import MeasurementReader
from secondsite.sites.records.reader import StayReader


@pytest.fixture
def reads(tmp_path, monkeypatch):
    """Make every file large, and return the list of the tables that are read."""
    monkeypatch.setattr(caching, "LARGE_BYTES", 0)
    monkeypatch.setenv("SECONDSITE_CACHE", str(tmp_path / "cache"))
    names, read = [], MeasurementReader.read
    monkeypatch.setattr(MeasurementReader, "read", lambda r: names.append(r.name) or read(r))
    return names


def result(source, **reader):
    with keep_notices(quietly=True):
        (site,) = StayReader(**reader)(source)
        return site.digest, site.dictionary, kept_notices(), kept_exclusions()


def test_a_second_command_reads_no_table_and_says_the_same(tmp_path, reads):
    folder = hospital(tmp_path / "a", ("site.toml", '"yes"', '"ja"'))
    first = result(folder)
    assert result(folder) == first
    site = read_site(folder)
    result(folder, by=["Sex"], positive="1", known=site.data.variables, dictionary=site.dictionary)
    assert reads == ["monitor.csv", "labs.csv"]


CHANGES = [
    ("labs.csv", "1,120", "1,121"),
    ("codes.csv", "mmol/L", "mg/dL"),
    ("ICU.CSV", "08:00", "09:00"),
    ("ICU.CSV", "a,10,p", "a,10,q"),
    ("site.toml", "[20, 250]", "[20, 85]"),
    ("site.toml", '"2h"', '"1h"'),
    ("site.toml", "at = 3", 'at = 3\nstep = "30min"'),
]


def test_a_change_gives_what_no_cache_gives(tmp_path, reads, monkeypatch):
    before = result(folder := hospital(tmp_path / "a"))
    stamps = {file: file.stat().st_mtime_ns for file in folder.iterdir()}
    for change in CHANGES:
        file = hospital(folder, change) / change[0]
        os.utime(file, ns=(stamps[file],) * 2)
        after = result(folder)
        with monkeypatch.context() as patch:
            patch.setattr(caching, "LARGE_BYTES", 2**20)
            assert after == result(folder), change
        assert before[0] != after[0], change


def test_a_model_decides_the_types_of_cached_values(tmp_path, reads):
    site = secondsite.describe_site(
        tmp_path,
        stays={"file": "units"},
        measurements=[{"file": "rows", "key": "id", "time": "time"}],
    )
    write(tmp_path / "units.csv", "id,end\na,5\n")
    write(tmp_path / "rows.csv", "id,time,grade\na,1,yes\na,2,no\n")
    assert measured(read_site(site).data, "grade") == {("a", 1): 1, ("a", 2): 0}
    known = [Level("grade", level) for level in ("no", "unsure", "yes")]
    assert StayReader(known=known)(site)[0].data.variables == ("grade=no", "grade=yes")
    assert reads == ["rows.csv"]


def test_a_damaged_or_unwritable_cache_changes_no_result(tmp_path, reads, monkeypatch):
    first = result(folder := hospital(tmp_path / "a"))
    for file in (tmp_path / "cache").glob("*/0.arrow"):
        file.write_bytes(b"damaged")
    assert result(folder) == first
    monkeypatch.setenv("SECONDSITE_CACHE", str(folder / "labs.csv" / "cache"))
    assert result(folder) == first
    assert len(reads) == 6


def test_a_faulty_table_is_read_once_before_it_is_refused(tmp_path, reads):
    with pytest.raises(InputError, match="'soon'"):
        one_table(tmp_path, "a,p,,soon,x,1")
    assert reads == ["rows.csv"]


def test_a_small_folder_leaves_nothing_in_the_cache(tmp_path):
    before = set(Path(os.environ["SECONDSITE_CACHE"]).iterdir())
    read_site(hospital(tmp_path))
    assert set(Path(os.environ["SECONDSITE_CACHE"]).iterdir()) == before
