import pickle

import numpy as np
import pytest
from builders import write
from safetensors.numpy import load_file, save

from secondsite import InputError
from secondsite.storage import model_file
from secondsite.storage.model_file import ModelFile, read_model_file

MODEL = ModelFile("twin", {"w": np.arange(6.0).reshape(2, 3).T}, {"name": "Zürich", "x": [0.1]})


def test_it_is_plain_safetensors_and_comes_back_whole(tmp_path):
    path = write(tmp_path / "m", MODEL.to_bytes())
    np.testing.assert_array_equal(load_file(path)["w"], MODEL.tensors["w"])
    assert read_model_file(path).details == MODEL.details
    assert read_model_file(path).to_bytes() == path.read_bytes()


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    whole, refused = MODEL.to_bytes(), 0
    for at in range(len(whole)):
        with pytest.raises(InputError):
            read_model_file(write(tmp_path / "m", whole[:at]))
        try:
            flipped = whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]
            assert read_model_file(write(tmp_path / "m", flipped)).to_bytes() == whole
        except InputError:
            refused += 1
    assert refused > 0.9 * len(whole)


def test_a_newer_format_says_to_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(model_file, "FORMAT_VERSION", 99)
        path = write(tmp_path / "m", MODEL.to_bytes())
    with pytest.raises(InputError, match=r"version 99.*Upgrade"):
        read_model_file(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(pickle.dumps({"w": 1}), "not a model file"), (save({"w": np.ones(2)}), "not written by")],
    ids=["pickle", "foreign"],
)
def test_other_files_are_refused(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_model_file(write(tmp_path / "m", content))


@pytest.mark.parametrize(("old", "new"), [(b"F64", b"I64"), (b"[3,2]", b"[2,3]")])
def test_the_checksum_covers_a_tensors_type_and_shape(old, new, tmp_path):
    with pytest.raises(InputError, match="checksum"):
        read_model_file(write(tmp_path / "m", MODEL.to_bytes().replace(old, new)))
