"""What a release stored opens in every later one. The files of version1/ are never made anew.

They are of simulated patients and drawn fundi. Beside each model are the risks that it gave.
"""

from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import secondsite
from secondsite.models.registry import load
from secondsite.storage.model_file import read_model_file

STORED = Path(__file__).parent / "version1"
SITES = {"twin": "site.toml", "images": "photos", "head": "features.npz"}
MODELS = ["twin", "pruned-twin", "images", "pruned-images", "pruned-head"]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_its_stored_risks(name):
    site = STORED / SITES[name.removeprefix("pruned-")]
    found = secondsite.predict(STORED / f"{name}.safetensors", site).predictions
    stored = pl.read_csv(STORED / f"{name}.csv", schema_overrides=found.schema)
    assert_frame_equal(found[stored.columns], stored, abs_tol=1e-5, rel_tol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_opens_whole(name):
    stored = read_model_file(path := STORED / f"{name}.safetensors")
    again = load(path, "cpu").to_file()
    for key, tensor in stored.tensors.items():
        assert (again.tensors[key] == tensor).all()


def test_a_stored_twin_travels_on(hospitals, tmp_path):
    options = {"from_model": STORED / "twin.safetensors", "epochs": 1, "resamples": 0}
    run = secondsite.train_twin(hospitals[2], tmp_path, **options)
    visits = read_model_file(run.model).details["visits"]
    assert [visit["name"] for visit in visits] == ["north", "south", "east"]
    assert len(secondsite.forecast(options["from_model"], STORED / "site.toml", steps=2).forecast)


def test_a_study_file_keeps_its_meaning(tmp_path):
    settings = secondsite.study(STORED / "study.toml", tmp_path, cores=1).metrics["settings"][""]
    assert (settings["sites"], settings["external"]) == (["north", "south"], ["ward"])
    assert settings["seeds"] == [3]
    assert all(part in settings["variant light"] for part in ("fisher 0.5", "calibration none"))
