"""A photograph that is no fundus gets no risk. Every result is as if it had not been there."""

import json
import shutil

import numpy as np
import polars as pl
import pytest
from builders import write
from consortium import Consortium
from pictures import encoded
from PIL import Image

import secondsite
from secondsite import InputError
from secondsite.federation.coordinator import Job, coordinate
from secondsite.federation.node import Node
from secondsite.learners.development import Split
from secondsite.learners.options import ImageOptions
from secondsite.learners.predictions import sample_at
from secondsite.sites.predictions.table import REJECTED

pytestmark = pytest.mark.usefixtures("tiny_default", "undrawn")
QUICK, NOISE = {"resamples": 0}, 18


@pytest.fixture(scope="module")
def sites(clinics, tmp_path_factory):
    """East as it is, with pictures of noise added, and with only those. They all have the event,
    and half of them are of patients who have sound pictures too."""
    folder, rng = tmp_path_factory.mktemp("unfamiliar"), np.random.default_rng(0)
    table = pl.read_csv(clinics[2] / "labels.csv").select("image", "label", "patient")
    parts = np.array(["train", "tune", "test"])
    table = table.with_columns(split=parts[table["patient"].rank("dense").to_numpy() % 3])
    added = table.unique("patient", maintain_order=True).head(NOISE).with_row_index()
    added = added.with_columns(
        image=pl.format("noise{}.png", "index"),
        label=pl.lit(1, pl.Int64),
        patient=pl.col("patient")
        + pl.when(pl.col("index") % 2 == 0).then(pl.lit("x")).otherwise(pl.lit("")),
    ).drop("index")
    found = {}
    for kind, rows in {"clean": table, "mixed": pl.concat([table, added]), "noise": added}.items():
        site = found[kind] = folder / kind / "east"
        shutil.copytree(clinics[2] / "images", site / "images")
        write(site / "labels.csv", rows)
        for name in added["image"]:
            noise = Image.fromarray(rng.integers(0, 256, (96, 96, 3), np.uint8))
            write(site / "images" / name, encoded(noise))
    return found


@pytest.fixture(scope="module")
def north(clinics, tiny_default):
    return secondsite.ImageClassifier(size=96, threshold=0.3).fit(clinics[0])


def left_out(run):
    return {s["data"]: s["count"] for s in run.metrics["flow"] if REJECTED in s["what"]}


def assert_same_results(mixed, clean):
    for key in ("sites", "counts", "threshold"):
        assert mixed.metrics[key] == clean.metrics[key]
    assert not any("no risk" in step["what"] for step in mixed.metrics["flow"])


def test_a_validation_leaves_them_out_and_counts_them(north, sites, tmp_path):
    mixed, clean = (
        secondsite.validate(north, sites[kind], tmp_path / kind, resamples=20)
        for kind in ("mixed", "clean")
    )
    rows = pl.read_csv(mixed.folder / "predictions.csv")
    noise = rows["id"].str.starts_with("noise")
    assert noise.sum() == NOISE
    for column in (
        rows["risk"].is_null(),
        rows["alarm"].is_null(),
        rows["image_flag"].eq_missing("unfamiliar"),
    ):
        assert (column == noise).all()
    assert north.predict_risks(sites["mixed"])["risk"].null_count() == NOISE
    again = secondsite.validate(mixed.folder, out=tmp_path / "again", resamples=20)
    for run in (mixed, again):
        assert_same_results(run, clean)
        assert left_out(run) == {"External sites": NOISE}
        assert f"no risk to {NOISE} photograph(s) of east" in " ".join(run.summary)
        assert f"east: {NOISE} photograph(s) are no fundus" in json.dumps(run.metrics["notices"])
    assert mixed.metrics["flow"][0]["count"] == len(rows)
    one, other = ((run.folder / "tables/table_1.csv").read_text() for run in (mixed, clean))
    assert one == other  # or the difference would be the outcomes of a few
    updated = secondsite.recalibrate(mixed.folder / "predictions.csv", **QUICK)
    assert updated.predictions["risk"].null_count() == sum(left_out(updated).values()) == NOISE


def test_two_models_are_compared_where_both_give_a_risk(north, clinics, sites, tmp_path):
    options = {"backbone": "test_resnet", "weights": "random", "frozen": True, "size": 32}
    flagless = secondsite.ImageClassifier(**options).fit(clinics[0])
    for first, second in ((north, flagless), (flagless, north)):
        mixed, clean = (
            secondsite.validate(first, sites[kind], tmp_path, against=second, force=True, **QUICK)
            for kind in ("mixed", "clean")
        )
        one, other = (run.metrics["comparisons"]["east"] for run in (mixed, clean))
        for model in ("first", "second"):
            assert one[model]["auroc"]["value"] == pytest.approx(other[model]["auroc"]["value"])


@pytest.mark.parametrize("command", [secondsite.recalibrate, secondsite.prune])
def test_no_fit_rests_on_them(north, sites, command):
    mixed, clean = (command(north, sites[kind], **QUICK) for kind in ("mixed", "clean"))
    assert_same_results(mixed, clean)
    assert mixed.predictions.drop_nulls("risk").equals(clean.predictions)
    assert mixed.metrics.get("pruning") == clean.metrics.get("pruning")
    assert sum(left_out(mixed).values()) == NOISE
    with pytest.raises(InputError, match="no photograph gets a risk"):
        command(north, sites["noise"], **QUICK)


def test_the_threshold_of_training_leaves_them_out(north, sites):
    (mixed,), (clean,) = (north.model_.reader(())(sites[kind]) for kind in ("mixed", "clean"))
    mixed, clean = (north.model_.tune_rows(Split.of(s, 0).whole()) for s in (mixed, clean))
    for name in ("logits", "labels", "gains", "patients"):
        np.testing.assert_array_equal(getattr(mixed, name), getattr(clean, name))


def test_a_site_of_nothing_else_costs_no_model(north, clinics, sites, tmp_path):
    noise = sites["noise"]
    three = pl.read_csv(clinics[0] / "labels.csv").with_columns(
        label=pl.col("label") * (1 + pl.int_range(pl.len()) // 2 % 2)
    )
    graded = secondsite.describe_site(three, images=clinics[0])
    run = secondsite.train_images(graded, tmp_path / "run", external=noise, size=96, **QUICK)
    assert run.model.exists()
    assert left_out(run) == {"External sites": NOISE}
    assert "east: no photograph gets a risk" in json.dumps(run.metrics["notices"])
    risks = run.predictions.filter(site="east").select("^risk_.*$")
    assert risks.null_count().row(0) == (NOISE,) * 3
    rows = secondsite.predict(north, noise).predictions
    assert len(rows) == rows["risk"].null_count() == NOISE
    for refused in (
        lambda: secondsite.validate(north, noise, tmp_path / "report"),
        lambda: secondsite.validate(rows),
        lambda: secondsite.explain(north, noise),
    ):
        with pytest.raises(InputError, match="no photograph gets a risk"):
            refused()


def test_they_get_no_map(north, sites, tmp_path):
    secondsite.explain(north, sites["mixed"], tmp_path, shown=2, **QUICK)
    assert "noise" not in (tmp_path / "patch-scores.csv").read_text()


def test_cross_validation_counts_them_once(clinics, sites):
    run = secondsite.crossvalidate(
        "images", [clinics[0], sites["mixed"]], size=96, cores=1, **QUICK
    )
    assert left_out(run) == {"Sites left out in turn": NOISE}
    assert run.predictions["risk"].null_count() == NOISE


def test_a_study_leaves_them_out_and_keeps_its_pairs(north, clinics, sites, tmp_path):
    given = {"model": "images", "size": 96, "sites": [str(clinics[0])], "variants": ["preset"]}
    given |= {"external": [str(sites["mixed"]), str(sites["noise"])], "seeds": [0], "resamples": 20}
    found = secondsite.study(given, tmp_path, cores=1).findings.filter(measure="auroc")
    clean = secondsite.train_images(clinics[0], external=sites["clean"], size=96, **QUICK)
    value = found.filter(pl.col("scored").str.starts_with("mixed"))["value"].item()
    assert value == pytest.approx(clean.metrics["sites"]["east"]["auroc"]["value"])
    model = north.model_
    (site,) = model.reader(())(sites["mixed"])
    some, every = (
        sample_at(site, model.card, logits(site.data))
        for logits in (model.accepted_logits, model.logits)
    )
    assert some.patient_count == every.patient_count
    assert set(zip(some.patient, some.risks[:, 0], strict=True)) < set(
        zip(every.patient, every.risks[:, 0], strict=True)
    )


def test_a_node_leaves_them_out(north, clinics, sites, tmp_path):
    network = Consortium({"north": clinics[0]}, tmp_path)
    for name in sites:
        (folder := tmp_path / name).mkdir()
        network.nodes[name] = Node(sites[name], folder, True, "cpu")
    job = Job(("north",), tuple(sites), tmp_path / "run", ImageOptions(size=96), resamples=0)
    metrics = coordinate(job, network, None).metrics
    assert metrics["sites"]["mixed"]["auroc"] == metrics["sites"]["clean"]["auroc"]
    assert [metrics["counts"][name]["missing_risk"] for name in sites] == [0, NOISE, NOISE]
