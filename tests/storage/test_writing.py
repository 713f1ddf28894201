import errno
import os

import polars as pl
import pytest
from builders import write

from secondsite import InputError
from secondsite.storage.writing import csv_bytes, require_writable, write_files


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left"), InputError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_failed_write_changes_nothing(fault, raised, tmp_path, monkeypatch):
    old, calls = write(tmp_path / "a", "old"), []

    def fail_second(_):
        calls.append(1)
        if len(calls) == 2:
            raise fault

    monkeypatch.setattr(os, "fsync", fail_second)
    with pytest.raises(raised):
        write_files({old: b"new", tmp_path / "deep" / "er" / "b": b"new"})
    assert list(tmp_path.iterdir()) == [old]
    assert old.read_text() == "old"


def test_a_file_in_the_way_is_named(tmp_path):
    with pytest.raises(InputError, match="a is a file"):
        require_writable(write(tmp_path / "a", "") / "run")


def test_formulas_stay_text_and_numbers_stay_numbers():
    frame = pl.DataFrame({"=a": ["=1+1", "@x", "-5", "-x", "'+y", "b", None], "n": [-1.5] * 7})
    lines = [line.rpartition(",") for line in csv_bytes(frame).decode().splitlines()]
    assert [text for text, _, _ in lines] == ["'=a", "'=1+1", "'@x", "-5", "'-x", "''+y", "b", ""]
    assert lines[1][2] == "-1.5"
