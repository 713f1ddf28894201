import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
import torchvision
from builders import read_site
from manual import ROOT, follow
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import secondsite

pytestmark = pytest.mark.slow
TUTORIALS = ROOT / "docs" / "tutorials"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def quick(cli, undrawn, rough_fisher, large_batches, few_paths):
    """Run a command as it is written, but with few resamples and every shortcut."""

    def run(command, *arguments):
        scores = command in ("train", "crossvalidate", "validate", "prune", "recalibrate")
        return cli(command, *arguments, *("--resamples", 20) * scores)

    return run


def test_spreadsheets(cli, quick):
    _, (*starts, compared, _) = follow(TUTORIALS / "spreadsheets.md", quick)
    for start, name in zip(starts, ("st-mary.toml", "klinikum.toml"), strict=True):
        assert tomllib.loads(start)["columns"] == tomllib.loads(Path(name).read_text())["columns"]
    assert "another unit" not in compared
    assert "[rename]" not in compared
    for name, clean in (("st-mary.toml", "simulated/north"), ("klinikum.toml", "simulated/east")):
        ours, truth = read_site(name).data, read_site(clean).data
        values = ours.values[:, ours.columns(truth.variables)]
        np.testing.assert_allclose(values, truth.values, atol=0.01)
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["simulated"]
    assert metrics["sites"]["Klinikum"]["auroc"]["value"] > 0.8
    assert Path("run/tables/cohort.csv").exists()
    assert Path("run/tables/measures.csv").exists()

    Path("klinikum.toml").write_text(Path("klinikum.toml").read_text().rpartition("Lactate =")[0])
    assert 'Lactate = "mg/dL to mmol/L"' in cli("inspect", "st-mary.toml", "klinikum.toml")[1]


def test_checkpoint(quick, clinics):
    for name, ill, _ in pl.read_csv(clinics[0] / "labels.csv").rows():
        (folder := Path("photos", "glaucoma" if ill else "normal")).mkdir(0o777, True, True)
        shutil.copy(clinics[0] / "images" / name, folder)
    scaled = torchvision.transforms.Compose(
        [
            lambda image: image.resize((128, 128), Image.BICUBIC),
            torchvision.transforms.ToTensor(),
            torchvision.transforms.Normalize(0.5, 0.5),
        ]
    )
    photos = torchvision.datasets.ImageFolder("photos", scaled)
    torch.manual_seed(0)
    network = torchvision.models.resnet18(num_classes=2).eval()
    head, network.fc = network.fc, torch.nn.Identity()
    with torch.no_grad():
        features = network(torch.stack([pixels for pixels, _ in photos]))
        fit = LogisticRegression(max_iter=1000).fit(features, photos.targets)
        head.weight.copy_(torch.tensor(np.r_[0 * fit.coef_, fit.coef_]))
        head.bias.copy_(torch.tensor(np.r_[0, fit.intercept_]))
        theirs = head(features).softmax(1)[:, 0].numpy()
    network.fc = torch.nn.Sequential(torch.nn.Dropout(), head)
    state = {f"module.{name}": tensor for name, tensor in network.state_dict().items()}
    torch.save({"epoch": 3, "model_state_dict": state}, "best.pth")

    names, _ = follow(TUTORIALS / "checkpoint.md", quick)
    original = secondsite.predict("original", "photos").predictions.sort("id")
    np.testing.assert_allclose(original["risk"], theirs, atol=1e-4)
    final = secondsite.predict("recalibrated", names["path"]).predictions
    assert names["risk"].item() == pytest.approx(final["risk"].item(), abs=1e-4)


def test_cohort(quick):
    follow(TUTORIALS / "cohort.md", quick)
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["simulated"]
    assert [n for n, role in metrics["roles"].items() if role == "external"] == [
        f"west-{n}" for n in range(4)
    ]
    assert metrics["internal_tests"]["auroc"]["value"] > 0.72
    assert not any("Discharged" in row["term"] for row in metrics["coefficients"])
    bends = {t["predictor"]: t["p"] for t in metrics["tests"] if t["of"] == "non-linearity"}
    assert bends["SBP"] < 0.001 < bends["Age"]
    assert Path("run/report.docx").exists()
    assert "west-0" in Path("calculator.html").read_text()


def test_predictions(cli):
    names, _ = follow(TUTORIALS / "predictions.md", cli)
    north = names["both"].filter(Hospital="North")
    theirs, ours = (roc_auc_score(north["Outcome"] == "Died", north[c]) for c in ("prob", "score"))
    assert names["gap"]["value"] == pytest.approx(theirs - ours)
    from_the_shell = json.loads(Path("comparison/metrics.json").read_text())
    assert from_the_shell["comparisons"]["North"]["difference"]["auroc"] == names["gap"]
    shown = names["report"]._repr_html_()
    assert all(part in shown for part in ("Simulated data", "prob minus score", "<table>", "<img"))


def test_monitoring(quick, real_data):
    shutil.copy(real_data / "cohorts/picai.csv", ".")
    follow(TUTORIALS / "monitoring.md", quick)
    before, zgt, pcnn = (
        json.loads(Path(n, "metrics.json").read_text()) for n in ("before", "ZGT", "PCNN")
    )
    effects = {one["name"]: one["effect"] for one in before["case_mix"]["shifts"]}
    assert min(effects["patient_age"], effects["prostate_volume"]) > 0.02
    assert (before["performance"], zgt["alarms"], pcnn["alarms"]) == ({}, [], [])
    found = zgt["performance"]["event"]
    assert found["original_observed_expected"]["value"] < 0.65 < found["observed_expected"]["value"]
    assert pcnn["update"]["event"]["slope"] < 0.5


def test_databases(quick, real_data):
    Path("raw").symlink_to(real_data / "raw")
    _, (*_, printed) = follow(TUTORIALS / "databases.md", quick)
    assert tomllib.loads(printed)["stays"]["file"] == "icustays"
    run, regions = (json.loads(Path(out, "metrics.json").read_text()) for out in ("run", "regions"))
    assert run["sites"]["mimic3"]["auroc"]["value"] > 0.6
    stays = pl.read_csv("raw/eicu/patient.csv.gz")
    early = stays["unitdischargeoffset", "hospitaldischargeoffset"].min_horizontal() < 24 * 60
    unknown = ~early & ~stays["hospitaldischargestatus"].is_in(["Alive", "Expired"]).fill_null(
        False
    )
    flow = {s["what"]: s["count"] for s in run["flow"] if s["data"] == "Development sites"}
    assert flow.pop("Left out: it does not reach hour 24") == early.sum()
    assert flow.pop("Left out: no outcome") == unknown.sum()
    assert flow.pop("Read") == len(stays) == sum(flow.values()) + early.sum() + unknown.sum()
    assert {"Midwest", "South", "West"} < set(regions["sites"])
