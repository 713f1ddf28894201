import hashlib

import numpy as np
import polars as pl
import pytest
from builders import read_site, write

from secondsite.sites import splits

PATIENTS = pl.Series([f"p{index}" for index in range(20_000)])


def test_shares_are_70_10_20_and_fragments_are_even_within_train():
    part = splits.split(PATIENTS, 0)
    assert np.bincount(part) / len(part) == pytest.approx([0.7, 0.1, 0.2], abs=0.01)
    piece = splits.fragment(PATIENTS.filter(part == splits.TRAIN), 0, 3)
    assert np.bincount(piece) / len(piece) == pytest.approx([1 / 3] * 3, abs=0.015)


def test_a_part_depends_on_the_patient_and_the_seed_alone():
    part = splits.split(PATIENTS, 0)
    np.testing.assert_array_equal(splits.split(PATIENTS[::-7], 0), part[::-7])
    assert (splits.split(PATIENTS, 1) != part).mean() == pytest.approx(0.46, abs=0.02)


def test_the_hash_is_the_documented_one():
    digest = hashlib.blake2b(b"split:5:p0", digest_size=8).digest()
    expected = int.from_bytes(digest, "big") / 2**64
    assert splits.uniform_hash(PATIENTS[:1], 5, "split")[0] == pytest.approx(expected, abs=1e-15)


def test_a_patients_stays_go_together(tmp_path):
    rows = "".join(f"{stay},{stay // 3},1,80\n" for stay in range(300))
    parts = read_site(write(tmp_path / "t.csv", "id,patient,time,HR\n" + rows)).parts(0)
    assert sum(part.patients.n_unique() for part in parts) == 100
