from collections import Counter

import pytest
from builders import write
from fuzzing import GENERATORS, STAYS, STORED, outcome

from secondsite import InputError, inspect, predict
from secondsite.storage.model_file import read_model_file

SEEDS = 60


@pytest.mark.parametrize("generate", GENERATORS, ids=lambda generate: generate.__name__)
def test_valid_input_is_read_and_other_input_is_read_or_refused(generate, tmp_path):
    outcomes = Counter(outcome(generate, tmp_path, seed) for seed in range(SEEDS))
    assert outcomes["valid"] >= 3
    if generate.__name__ != "saved_table":
        assert outcomes["refused"] >= SEEDS // 4


def test_a_parquet_column_may_be_named_like_a_pattern(tmp_path):
    STAYS.rename({"MAP": "*"}).write_parquet(tmp_path / "stays.parquet")
    assert "*" in inspect(tmp_path / "stays.parquet").sites["stays"].variables


def test_a_head_that_does_not_fit_its_backbone_is_refused(tmp_path):
    file = read_model_file(STORED / "images.safetensors")
    file.details["settings"]["taps"] = [2]
    with pytest.raises(InputError, match="does not fit its backbone"):
        predict(write(tmp_path / "m.safetensors", file.to_bytes()), STORED / "photos")
