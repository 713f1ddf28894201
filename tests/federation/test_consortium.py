"""The coordinator and its nodes, with a function call in place of the network."""

import json
from dataclasses import replace

import lost
import numpy as np
import polars as pl
import pytest
import torch
from builders import assert_same_scores, cohort, first_stays, records, write
from safetensors.numpy import load
from sklearn.linear_model import LogisticRegression

import secondsite
from secondsite import InputError
from secondsite.federation.coordinator import Job, coordinate
from secondsite.federation.flower.superlink import fedavg
from secondsite.federation.node import SENT, Node
from secondsite.federation.protocol import Payload, Request, packed
from secondsite.learners.options import ImageOptions, TwinOptions, options_of
from secondsite.storage.model_file import read_model_file

pytestmark = pytest.mark.usefixtures("undrawn", "rough_fisher", "large_batches", "few_paths")
MARKED_ID, MARKED_WORD, MARKED_VALUE = "qzxjvkwy-id-7351", "qzxjvkwyword", 98765.43


class Network:
    def __init__(self, sites, folder):
        self.nodes, self.said, self.spoil = {}, [], lambda name, payload: payload
        for site in sites:
            (folder / site.stem).mkdir()
            self.nodes[site.stem] = Node(site, folder / site.stem, site.stem == "east", "cpu")

    def __call__(self, payloads):
        back = {n: self.spoil(n, self.nodes[n].answer(payload)) for n, payload in payloads.items()}
        self.said += [(n, json.loads(payloads[n].text)["step"], back[n]) for n in payloads]
        return back

    def run(self, out, options=None, external=("east",), **more):
        options = options or TwinOptions(epochs=1, seed=2)
        return coordinate(
            Job(("north", "south"), external, out, options, resamples=40, **more), self, fedavg
        )


@pytest.fixture(scope="module")
def sites(hospitals, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    return [write(folder / f"{s.name}.csv", first_stays(records(s), 60)) for s in hospitals]


@pytest.fixture
def network(sites, tmp_path):
    return Network(sites, tmp_path)


def assert_same(report, run):
    assert (report.folder / "model.safetensors").read_bytes() == run.file.to_bytes()
    for key in (
        "roles",
        "forecasts",
        "data_hashes",
        "across_sites",
    ):
        assert report.metrics.get(key) == run.metrics.get(key)
    assert report.metrics["counts"]["east"] == run.metrics["counts"]["east"]
    assert report.metrics["development"]["events"] == run.metrics["development"]["events"]
    assert_same_scores(report, run)
    assert not (report.folder / "predictions.csv").exists()


def test_the_relay_equals_the_local_run(sites, network, tmp_path):
    options = {"epochs": 1, "seed": 2, "rounds": 2}
    report = network.run(tmp_path / "relay", TwinOptions(**options), by=("Age",))
    options["by"] = "Age"
    local = {"external": sites[2], "resamples": 40, "device": "cpu"}
    assert_same(report, secondsite.train_twin(sites[:2], **local, **options))
    assert len(report.metrics["subgroups"]["east"]["Age"]) == 4
    assert [step for name, step, _ in network.said if name == "east"] == ["validate"]
    log = [json.loads(line) for line in (tmp_path / "north" / SENT).read_text().splitlines()]
    assert [entry["bytes"] for entry in log] == [len(p) for n, _, p in network.said if n == "north"]


def test_a_consortium_gets_the_meta_analysis_of_a_local_run(tmp_path):
    rows, names = cohort(2000, 5), ("north", "south", "east", "west", "isle")
    rows = rows.with_columns(split=pl.Series(["train", "train", "train", "test"] * 500))
    sites = [
        write(tmp_path / f"{n}.csv", rows.filter(site=f"h00{at}").drop("site"))
        for at, n in enumerate(names)
    ]
    report = Network(sites, tmp_path).run(tmp_path / "relay", options_of("regression"), names[2:])
    local = secondsite.train_regression(sites[:2], external=sites[2:], resamples=40)
    assert "At a new site" in report.summary[0]
    for key, found in local.metrics["across_sites"].items():
        assert report.metrics["across_sites"][key] == pytest.approx(found, abs=1e-6)
    for key in ("observed_expected", "brier", "sensitivity", "net_benefit"):
        assert report.metrics["overall"][key]["value"] == pytest.approx(
            local.metrics["overall"][key]["value"]
        )
    assert report.metrics["overall"]["auroc"]["value"] is None


@pytest.mark.parametrize("kind", ["regression", "trees"])
def test_so_it_does_with_follow_up(kind, tmp_path):
    sites = []
    for seed, name in enumerate(("north", "south", "east")):
        write(
            tmp_path / "data" / name / "rows.csv", lost.patients(500, seed, 1, True)[0].drop("site")
        )
        settings = 'data = "rows.csv"\ntime_unit = "days"\nhorizon = 365\ncompeting = 2'
        sites.append(write(tmp_path / "data" / name / "site.toml", settings).parent)
    report = Network(sites, tmp_path).run(tmp_path / "relay", options_of(kind))
    train = getattr(secondsite, f"train_{kind}")
    local = train(sites[:2], external=sites[2], resamples=40)
    for key in ("auroc", "uno_c", "observed_expected", "slope"):
        found = report.metrics["sites"]["east"][key]
        assert found == pytest.approx(local.metrics["sites"]["east"][key], abs=1e-6)
        assert found["lower"] < found["upper"]


@pytest.mark.parametrize(
    "tiny", [{"size": 96}, {"backbone": "test_resnet", "weights": "random", "size": 32}]
)
@pytest.mark.slow
def test_so_it_does_for_photographs(clinics, tiny, tiny_default, tmp_path):
    report = Network(clinics, tmp_path).run(
        tmp_path / "relay", ImageOptions(epochs=1, seed=2, **tiny)
    )
    local = {"external": clinics[2], "resamples": 40, "device": "cpu", "epochs": 1, "seed": 2}
    assert_same(report, secondsite.train_images(clinics[:2], **local, **tiny))


@pytest.mark.parametrize("from_committee", [False, True])
@pytest.mark.slow
def test_fedavg_trains_a_frozen_head_on(clinics, tiny_default, from_committee, tmp_path):
    more, shape = {"strategy": "fedavg"}, 96
    if from_committee:
        first = secondsite.train_images(clinics[0], tmp_path / "first", size=96, resamples=0)
        more["from_model"], shape = first.model, None
    options = ImageOptions(epochs=20, size=shape)
    report = Network(clinics, tmp_path).run(tmp_path / "run", options, **more)
    assert report.metrics["settings"]["committee"] == from_committee
    assert report.metrics["sites"]["east"]["auroc"]["value"] > 0.6


def test_fedavg_is_the_mean_by_patients(network, tmp_path):
    report = network.run(tmp_path / "run", TwinOptions(epochs=1, rounds=2), strategy="fedavg")
    steps = (
        ["prepare"] * 2 + ["visit"] * 4 + ["finish", "close", "close", "test", "test", "validate"]
    )
    assert [step for _, step, _ in network.said if step not in ("agree", "sum")] == steps
    last = [payload for _, _, payload in network.said[4:6]]
    each = [load(payload.model)["weights.gru.weight_hh_l0"] for payload in last]
    mean = np.average(each, 0, [json.loads(payload.text)["patients"] for payload in last])
    found = read_model_file(report.folder / "model.safetensors").tensors
    assert report.metrics["settings"]["visits"] == "north (epoch 1 of 1); south (epoch 1 of 1)"
    assert np.abs(each[0] - each[1]).max() > 1e-3
    np.testing.assert_allclose(found["weights.gru.weight_hh_l0"], mean, atol=1e-6)


def test_no_marker_leaves_a_node(sites, tmp_path, caplog):
    rows = pl.read_csv(sites[0], infer_schema_length=None).with_row_index()
    first, one = pl.col("id") == rows["id"][0], pl.col("index") == 3
    rows = rows.with_columns(
        id=pl.when(first).then(pl.lit(MARKED_ID)).otherwise("id"),
        HR=pl.when(one).then(MARKED_VALUE).otherwise("HR"),
        Rare=pl.when(one).then(MARKED_VALUE),
        ward=pl.when(first).then(pl.lit(MARKED_WORD)).otherwise(pl.lit("usual")),
        split=pl.when(first | (pl.col("Age") % 4 > 0))
        .then(pl.lit("train"))
        .otherwise(pl.lit("test")),
    ).drop("index")
    broken = rows.with_columns(
        label=pl.when(id=MARKED_ID).then(pl.lit(MARKED_WORD)).otherwise("label")
    )
    network = Network([north := write(tmp_path / "north.csv", broken), *sites[1:]], tmp_path)
    with pytest.raises(InputError, match="north could not use its data") as error:
        network.run(tmp_path / "run")
    assert MARKED_WORD in caplog.text  # the hospital itself is told
    write(north, rows)
    network.run(tmp_path / "run")
    model = (tmp_path / "run" / "model.safetensors").read_bytes()
    network.nodes["east"] = replace(
        network.nodes["east"], site=write(tmp_path / "east.csv", rows[:-1])
    )
    asked = packed(Request("validate", "east", "twin", {}, by=("ward",)), model)
    assert "a small group" in network({"east": asked})["east"].text
    files = [path.read_bytes() for path in (tmp_path / "run").rglob("*.*")]
    sent = [payload.text.encode() + payload.model for _, _, payload in network.said]
    everything = b"".join([str(error.value).encode(), *files, *sent])
    assert b"Lactate" in everything
    for marker in (b"qzxjvkwy", b"98765.4", np.float32(MARKED_VALUE).tobytes()):
        assert marker not in everything


def not_finite(payload, folder):
    file = read_model_file(write(folder / "model", payload.model))
    file.tensors["weights.head.bias"][:] = np.nan
    return replace(payload, model=file.to_bytes())


@pytest.mark.slow
def test_a_bad_reply_is_named_and_the_run_carries_on(network, sites, tmp_path):
    faults = {
        "a damaged model": lambda payload, _: replace(payload, model=payload.model[:-4] + b"1234"),
        "a model that is not finite": not_finite,
        "a damaged reply": lambda payload, _: Payload('{"digest": [', payload.model),
    }
    for what, spoil in faults.items():
        network.spoil = lambda name, p, spoil=spoil: spoil(p, tmp_path) if name == "south" else p
        with pytest.raises(InputError, match=f"south returned {what}"):
            network.run(tmp_path / "run")
    network.spoil = lambda name, payload: payload
    with pytest.raises(InputError, match="unfinished run with other settings"):
        network.run(tmp_path / "run", TwinOptions(epochs=2))
    with pytest.raises(InputError, match="unfinished run with other data"):
        secondsite.train_twin(sites[:2], tmp_path / "run")
    renamed = write(tmp_path / "new.csv", sites[0].read_text().replace("north", "other"))
    network.nodes["north"], north = (
        replace(network.nodes["north"], site=renamed),
        network.nodes["north"],
    )
    with pytest.raises(InputError, match="data of north has changed"):
        network.run(tmp_path / "run", external=())
    network.nodes["north"] = north
    report = network.run(tmp_path / "run")
    assert [name for name, step, _ in network.said if step == "visit"] == ["north", *["south"] * 4]
    local = {"external": sites[2], "resamples": 40, "device": "cpu", "epochs": 1, "seed": 2}
    assert_same(report, secondsite.train_twin(sites[:2], **local))


def test_a_validation_only_node_refuses_to_train(network, tmp_path):
    with pytest.raises(InputError, match="east has joined for validation only"):
        coordinate(Job(("east",), (), tmp_path / "run", TwinOptions()), network, fedavg)
    assert not (tmp_path / "run").exists()


def test_a_bad_by_stops_the_first_hospital_before_it_trains(network, tmp_path):
    with pytest.raises(InputError, match="north"):
        network.run(tmp_path / "run", by=("nowhere",))
    assert [(name, step) for name, step, _ in network.said] == [("north", "visit")]


@pytest.mark.parametrize(
    ("learner", "named"),
    [
        (LogisticRegression(), "a scikit-learn classifier"),
        (options_of(LogisticRegression()), "a scikit-learn classifier"),
        (ImageOptions(backbone=torch.nn.Identity()), "your own `backbone`"),
        (secondsite.Twin(transition=torch.nn.GRU), "your own `transition`"),
    ],
)
def test_a_job_refuses_the_user_s_code(learner, named, tmp_path):
    with pytest.raises(InputError, match=f"cannot train {named}, because code never travels"):
        Job(("north",), (), tmp_path, learner)
