import random

import pytest
from fuzzing import CASES

from secondsite import InputError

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
