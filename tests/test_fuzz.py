import random

import pytest
from builders import write
from fuzzing import CASES, STORED

from secondsite import InputError, predict
from secondsite.storage.model_file import read_model_file

SEEDS = 80


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_a_reader_gives_a_right_result_or_a_short_error(case, tmp_path):
    messages = []
    for seed in range(SEEDS):
        try:
            case(tmp_path, random.Random(seed))
        except InputError as error:
            messages.append(str(error))
    assert messages or case.__name__ == "saved_table"
    assert len(messages) < SEEDS or case.__name__ == "damaged_model"
    assert all(len(message) < 800 for message in messages)


def test_a_head_that_does_not_fit_its_backbone_is_refused(tmp_path):
    file = read_model_file(STORED / "images.safetensors")
    file.details["settings"]["taps"] = [2]
    with pytest.raises(InputError, match="does not fit its backbone"):
        predict(write(tmp_path / "m.safetensors", file.to_bytes()), STORED / "photos")
