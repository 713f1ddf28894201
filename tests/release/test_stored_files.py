"""What a release stored opens in every later one. The stored files are never made anew.

They are of simulated patients and drawn fundi. Beside each model are the risks that it gave.
"""

from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import secondsite
from secondsite.learners.registry import load
from secondsite.storage.model_file import read_model_file

pytestmark = pytest.mark.usefixtures("undrawn", "rough_fisher", "large_batches", "few_paths")
STORED = Path(__file__).parent / "version1"
TABLES = STORED.with_name("version1-tables")
SITES = {"twin": "site.toml", "images": "photos", "head": "features.npz"}
MODELS = {
    STORED / name: STORED / SITES[name.removeprefix("pruned-")]
    for name in ["twin", "pruned-twin", "images", "pruned-images", "pruned-head"]
}
MODELS |= {TABLES / kind: STORED / "site.toml" for kind in ("regression", "trees")}
MODELS |= {TABLES / f"cohort-{k}": TABLES / "cohort.toml" for k in ("regression", "trees", "twin")}
LATER = STORED.with_name("version1-follow-up")
MODELS |= {LATER / f"censored-{k}": LATER / "cohort.toml" for k in ("regression", "trees")}
MODELS |= {
    LATER / "visit-twin": LATER / "visits.toml",
    LATER / "photograph-twin": LATER / "photographs.toml",
    LATER / "image-committee": STORED / "photos",
}
SECOND = STORED.with_name("version2")
MODELS |= {
    SECOND / name: TABLES / "cohort.toml"
    for name in (
        *("regression", "regression-without-sums", "imputed-regression"),
        *("trees", "twin", "scikit-learn"),
    )
}
MODELS[SECOND / "censored-regression"] = LATER / "cohort.toml"
MODELS[SECOND / "disc-committee"] = SECOND / "discs"
MODELS[SECOND / "centre-crop"] = STORED / "photos"
MODELS[SECOND / "corrected-twin"] = SECOND / "infusions.toml"
EQUATIONS = {
    SECOND / "equation": TABLES / "cohort.toml",
    SECOND / "censored-equation": LATER / "cohort.toml",
}


@pytest.mark.parametrize("model", MODELS | EQUATIONS, ids=lambda model: model.name)
def test_a_model_gives_its_stored_risks(model):
    path = model.with_suffix(".toml" if model in EQUATIONS else ".safetensors")
    found = secondsite.predict(path, (MODELS | EQUATIONS)[model]).predictions
    stored = pl.read_csv(f"{model}.csv", schema_overrides=found.schema)
    assert_frame_equal(found[stored.columns], stored, abs_tol=1e-5, rel_tol=1e-4)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_a_model_opens_whole(model):
    stored = read_model_file(path := model.with_suffix(".safetensors"))
    again = load(path, "cpu").to_file()
    for key, tensor in stored.tensors.items():
        assert (again.tensors[key] == tensor).all()


def test_a_stored_twin_gives_its_corrected_effects():
    model, plan = SECOND / "corrected-twin", pl.DataFrame({"step": [1, 2], "pressor": [4, 4]})
    made = secondsite.forecast(f"{model}.safetensors", MODELS[model], steps=2, at="5h", plan=plan)
    found = made.forecast.filter(variable="MAP")
    stored = pl.read_csv(f"{model}-what-if.csv", schema_overrides=found.schema)
    assert_frame_equal(found[stored.columns], stored, abs_tol=0.05, rel_tol=0)


def test_a_stored_run_of_monitor_goes_on_as_it_did():
    run = secondsite.monitor(SECOND / "monitored", SECOND / "monitored-next.csv")
    stored = pl.read_csv(
        SECOND / "monitored-next-risks.csv", schema_overrides=run.predictions.schema
    )
    assert_frame_equal(run.predictions[stored.columns], stored, abs_tol=1e-5, rel_tol=1e-4)
    assert run.metrics["performance"]["event"]["first"] == "2020-01-01"


def test_a_stored_twin_travels_on(hospitals, tmp_path):
    options = {"from_model": STORED / "twin.safetensors", "epochs": 1, "resamples": 0}
    run = secondsite.train_twin(hospitals[2], tmp_path, **options)
    visits = read_model_file(run.model).details["visits"]
    assert [visit["name"] for visit in visits] == ["north", "south", "east"]
    assert len(secondsite.forecast(options["from_model"], STORED / "site.toml", steps=2).forecast)


@pytest.mark.parametrize("kind", ["regression", "trees"])
def test_a_site_returns_to_a_stored_model_and_is_not_counted_twice(kind, tmp_path):
    model, train = TABLES / f"cohort-{kind}.safetensors", getattr(secondsite, f"train_{kind}")
    run = train(TABLES / "cohort.toml", tmp_path, from_model=model, resamples=0)
    assert (
        run.metrics["settings"].items()
        >= {
            key: value for key, value in load(model, "cpu").settings().items() if key != "visits"
        }.items()
    )


def test_stored_predictions_with_follow_up_give_their_stored_measures():
    found = secondsite.validate(LATER / "predictions.csv", resamples=0).metrics["overall"]
    (stored,) = pl.read_csv(LATER / "measures.csv").to_dicts()
    assert {key: found[key]["value"] for key in stored} == pytest.approx(stored, rel=1e-5)


def test_a_description_of_raw_tables_keeps_its_meaning():
    (stays,) = secondsite.inspect(LATER / "export").sites.values()
    stored = pl.read_csv(LATER / "export.csv")
    values = stored.select(pl.col(name).cast(float) for name in stays.variables).to_numpy()
    np.testing.assert_allclose(stays.values, values, rtol=1e-6)
    np.testing.assert_equal(stays.labels, stored["label"].to_numpy())


def test_a_study_file_keeps_its_meaning(tmp_path):
    settings = secondsite.study(STORED / "study.toml", tmp_path, cores=1).metrics["settings"][""]
    assert (settings["sites"], settings["external"]) == (["north", "south"], ["ward"])
    assert settings["seeds"] == [3]
    assert all(part in settings["variant light"] for part in ("fisher 0.5", "calibration none"))
