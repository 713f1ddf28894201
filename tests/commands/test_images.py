import json
import shutil
import socket
import subprocess
import sys

import numpy as np
import onnxruntime
import polars as pl
import pytest
import shortcuts
import timm
import torch
from builders import trained_part, write
from pictures import encoded, read_photos, unsettle, write_images
from PIL import Image
from sklearn.linear_model import LogisticRegression

import secondsite
from secondsite import InputError, describe_site
from secondsite.learners.images import export as onnx_export
from secondsite.learners.images.network import ImageNetwork
from secondsite.learners.registry import load
from secondsite.sites.photos.decoding import Framing
from secondsite.training import fit

pytestmark = pytest.mark.usefixtures("undrawn", "rough_fisher")
TINY = {"backbone": "test_efficientnet", "weights": "random", "size": 32, "resamples": 0}


def train(sites, out=None, **options):
    return secondsite.train_images(sites, out, **TINY | options)


def same_risks(run, site):
    """A stored model gives the risks of its run."""
    stored = secondsite.predict(run, site).predictions
    both = run.predictions.join(stored, on=["site", "id"])
    assert len(both)
    np.testing.assert_allclose(both["risk"], both["risk_right"], atol=1e-5)


@pytest.fixture(scope="module")
def demo(shared):
    def refuse(*_):
        raise AssertionError("the demo is to run offline")

    with pytest.MonkeyPatch.context() as patch, shortcuts.undrawn(), shortcuts.rough_fisher():
        patch.setattr(socket.socket, "connect", refuse)
        return shared("image-demo", lambda folder: secondsite.demo(folder, images=True))


@pytest.mark.slow
def test_the_demo_learns_prunes_and_explains(demo):
    assert demo.metrics["simulated"]
    assert demo.metrics["sites"]["east"]["auroc"]["value"] > 0.85
    same_risks(demo, demo.folder / "simulated-fundi" / "east")
    explained = demo.folder / "explained"
    saliency = json.loads((explained / "metrics.json").read_text())["sites"]["east"]
    shares = pl.read_csv(explained / "saliency.csv")
    assert saliency["saliency_after"]["value"] == pytest.approx(shares["after"].mean())
    assert shares["before"].mean() > shares["even"].mean()
    assert (explained / "gallery.html").read_text().count("data:image/jpeg") == 12
    assert all("image/jpeg" not in path.read_text() for path in demo.folder.rglob("report.html"))


@pytest.mark.slow
def test_onnx_gives_the_runs_risks_from_its_stated_input(demo):
    session = onnxruntime.InferenceSession(demo.folder / "model.onnx")
    stated = session.get_modelmeta().custom_metadata_map
    assert "(N, 128, 128, 3)" in stated["input"]
    rows = demo.predictions.filter(site="east").head(7)
    images = demo.folder / "simulated-fundi" / "east" / "images"
    pixels = np.stack([Framing(128).pixels(images / name) for name in rows["id"]])
    np.testing.assert_allclose(
        session.run(["risk"], {"image": pixels})[0][:, 0], rows["risk"], atol=1e-4
    )
    assert b"site-packages" not in (demo.folder / "model.onnx").read_bytes()


@pytest.mark.slow
def test_the_check_of_an_export_can_fail(demo):
    model = load(demo.model, "cpu")
    model.network.head.bias.data += 0.1
    content = (demo.folder / "model.onnx").read_bytes()
    pixels = onnx_export._check_pixels(model.network)
    with pytest.raises(InputError, match="risks differ"):
        onnx_export._largest_gap(content, model.network, model.card, pixels)


def test_pruned_channels_go_and_a_second_prune_reads_no_photograph(clinics, tmp_path, monkeypatch):
    north, south, east = clinics
    run = train(north, epochs=1)
    options = {"external": east, "method": "l1", "resamples": 0}
    first = secondsite.prune(run, north, **options)
    kept = first.metrics["pruning"]["methods"]["l1"]["kept"]
    before, after = first.metrics["savings"].values()
    shape = first.model_file().tensors["weights.backbone.conv_head.weight"].shape
    assert shape[0] == kept < 256
    assert before["weights"] - after["weights"] == (256 - kept) * (shape[1] + 2 + 1)
    same_risks(first, east)
    onward = secondsite.train_images(south, from_model=first, resamples=0)
    assert f"with {kept} features" in onward.metrics["settings"]["model"]

    pooled, seen = ImageNetwork.pooled, []
    monkeypatch.setattr(ImageNetwork, "pooled", lambda self, x: seen.extend(x) or pooled(self, x))
    second = secondsite.prune(run, north, **options)
    assert second.model_file().to_bytes() == first.model_file().to_bytes()
    assert not any(pixels.any() for pixels in seen)  # loading tries a blank picture


@pytest.mark.parametrize("options", [{"frozen": True}, {"epochs": 1, "cmp": 0.5}])
def test_passing_the_model_on_equals_one_run(clinics, tmp_path, options):
    north, south, _ = clinics
    options = options | {"device": "cpu"}  # a GPU adds gradients in any order
    whole = train([north, south], tmp_path / "whole", **options)
    first = train(north, tmp_path / "first", **options)
    second = secondsite.train_images(
        south, tmp_path / "second", from_model=first.model, resamples=0, device="cpu"
    )
    assert trained_part(second.model) == trained_part(whole.model)


def test_the_anchor_holds_and_a_frozen_backbone_stays(clinics, tmp_path):
    north, south, _ = clinics
    first = train(north, frozen=True, fisher=100, epochs=50)
    start, moved = first.model_file().tensors, []
    for fisher in (0, 1e4):
        run = secondsite.train_images(south, from_model=first, fisher=fisher, resamples=0)
        end = run.model_file().tensors
        assert all((end[key] == start[key]).all() for key in start if "backbone" in key)
        moved.append(np.abs(end["weights.head.weight"] - start["weights.head.weight"]).sum())
    assert moved[1] < moved[0] / 10


@pytest.mark.parametrize("fisher", [None, 100])
def test_a_frozen_head_is_the_penalised_logistic_fit(clinics, tmp_path, fisher):
    model = load(train(clinics[0], frozen=True, fisher=fisher), "cpu")
    part = read_photos(clinics[0]).parts(0)[0]
    Z = model.features(part)
    reference = LogisticRegression(C=100 / Z.shape[1], tol=1e-8, max_iter=2000).fit(
        Z, part.labels[:, 0]
    )
    assert np.corrcoef(model.logits(part)[:, 0], reference.decision_function(Z))[0, 1] > 0.99


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_mixed_precision_as_far_as_a_cpu_shows_it(clinics, tmp_path, monkeypatch, half):
    monkeypatch.setattr(fit, "half_precision", lambda device: half)
    kinds, pooled = set(), ImageNetwork.pooled

    def watched(self, pixels):
        kinds.add(torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"))
        return pooled(self, pixels)

    monkeypatch.setattr(ImageNetwork, "pooled", watched)
    run = train(clinics[0], backbone="test_vit", epochs=1, device="cpu")
    assert kinds == {half, False}  # the Fisher and the risks keep full precision
    assert run.model_file().tensors["weights.head.weight"].any()


@pytest.fixture(scope="module")
def vit(clinics):
    return train(clinics[0], backbone="test_vit", size=64, epochs=1)


@pytest.mark.parametrize(
    ("method", "cost", "most"),
    [
        ("backbone-magnitude", "nonzero_weights", 0.65),
        ("backbone-l1", "nonzero_weights", 0.65),
        ("tram", "flops", 0.6),
        ("ltmp", "flops", 0.9),
    ],
)
@pytest.mark.slow
def test_a_baseline_on_the_backbone(vit, clinics, tmp_path, method, cost, most):
    north, _, east = clinics
    options = {"method": method, "keep": 0.5, "epochs": 1, "resamples": 0}
    run = secondsite.prune(vit, north, **options)
    before, after = run.metrics["savings"].values()
    assert after[cost] < most * before[cost]
    same_risks(run, north)
    if method == "tram":
        assert secondsite.export(run, tmp_path / "a.onnx").largest_gap < 1e-4
        maps = secondsite.explain(run, east, against=vit, shown=1)
        assert maps.shares.columns[2:4] == ["before", "after"]


def test_a_mask_alone_keeps_its_earlier_self_for_explain(vit, clinics, tmp_path):
    north, _, east = clinics
    run = secondsite.prune(vit, north, method="l1", resamples=0)
    unpruned = secondsite.explain(vit, east, shown=1, resamples=0).shares
    pruned = secondsite.explain(run, east, shown=1, resamples=0).shares
    np.testing.assert_allclose(pruned["before"], unpruned["model"], atol=1e-6)
    assert (pruned["after"] != pruned["before"]).any()


@pytest.mark.parametrize("task", ["classes", "labels"])
def test_grades_and_several_labels_go_through_every_step(clinics, tmp_path, task):
    table = pl.read_csv(clinics[0] / "labels.csv")
    left = pl.col("image").str.contains("left")
    if task == "classes":
        table = table.with_columns(label=pl.col("label") * (1 + left))
    else:
        table = table.rename({"label": "ill"}).with_columns(
            left=pl.when(pl.int_range(80) > 5).then(left)
        )
    site = describe_site(table, images=clinics[0] / "images")
    run = train(site, epochs=1, cmp=0.1)
    pruned = secondsite.prune(run, site, resamples=0)
    names = ["risk_0", "risk_1", "risk_2"] if task == "classes" else ["risk_ill", "risk_left"]
    assert pruned.predictions.columns[-len(names) :] == names
    assert secondsite.explain(pruned, site, tmp_path / "maps", shown=2).gallery.exists()


def test_copies_are_not_scored_and_many_shared_files_are_refused(clinics, tmp_path, caplog):
    north, east = (shutil.copytree(site, tmp_path / site.name) for site in clinics[::2])
    train_part, _, test_part = read_photos(north).parts(0)
    other = sorted((east / "images").iterdir())[0]
    with Image.open(train_part.paths[0]) as original:
        for size, path in ((200, other), (160, north / "images" / test_part.ids[0])):
            write(path, encoded(original.resize((size, size)), "JPEG"))
    run = train(north, tmp_path / "run", external=east, frozen=True)
    notices = " ".join(run.metrics["notices"])
    assert "2 image(s) are not scored, since a development site has the same content" in notices
    assert "2 image(s) move to the earlier part" in notices  # with the patient's other eye
    outside = read_photos(east).data
    for name, photos, copy in (
        ("north", test_part, test_part.ids[0]),
        ("east", outside, other.name),
    ):
        others = photos.ids.filter(photos.patients != photos.patients.filter(photos.ids == copy)[0])
        assert set(run.predictions.filter(site=name)["id"]) == set(others)
    assert train_part.ids[0] in caplog.text
    assert train_part.ids[0] not in run.report.read_text()
    for original, copy in zip(train_part.paths, sorted(other.parent.iterdir())[:20], strict=False):
        shutil.copy(original, copy)
    with pytest.raises(InputError, match="same content"):
        train(north, tmp_path / "again", external=east)


def test_all_sites_bad_images_are_named_before_training(clinics, tmp_path, cli):
    sites = [shutil.copytree(site, tmp_path / site.name) for site in clinics[:2]]
    bad = [write(sorted((site / "images").iterdir())[3], b"") for site in sites]
    tiny = "--backbone", "test_vit", "--weights", "random"
    status, _, error = cli(
        "train", "images", sites[0], "--external", sites[1], *tiny, "--out", tmp_path / "run"
    )
    assert status == 2
    assert all(path.name in error for path in bad)
    assert not (tmp_path / "run").exists()


def test_inspect_counts_the_labels_and_draws_a_sheet(clinics, tmp_path, cli):
    graded = write_images(tmp_path / "graded", "0/a.png", "1/b.png", "2/c.png")
    status, shown, _ = cli("inspect", clinics[0], graded, "--out", tmp_path)
    events = pl.read_csv(clinics[0] / "labels.csv")["label"].sum()
    assert status == 0
    assert "80 images of 40 patients" in shown
    assert f"event {events} " in " ".join(shown.split())
    assert len(list(tmp_path.glob("contact-sheet-*.jpg"))) == 2


def test_the_default_finds_real_lesions_from_image_labels(real_data, tmp_path):
    """This downloads DINOv2. The three photographs with masks are not among those trained on."""
    folder, lesions = (real_data / "fundus" / name for name in ("idrid", "idrid_lesions"))
    table, masked = (pl.read_csv(place / "labels.csv") for place in (folder, lesions))
    table = table.filter(~pl.col("image").is_in(masked["same_as_idrid"].implode()))[::7]
    site = describe_site(table, images=folder, name="idrid")
    run = secondsite.train_images(site, positive=">=2", size=196, resamples=0)
    assert run.metrics["settings"]["model"] == "facebook/dinov2-small, with 2,304 features"
    few = describe_site(lesions, filter={"image": masked["image"][:3].to_list()})
    shares = secondsite.explain(run, few).shares
    assert shares["model"].mean() > 2 * shares["even"].mean()
    marked = [
        np.asarray(Image.open(p).convert("L")) > 127 for p in lesions.glob("masks/IDRiD_01_[!O]*")
    ]
    retina = np.asarray(Image.open(lesions / "images" / "IDRiD_01.jpg")).max(2) > 20
    assert shares["even"][0] == pytest.approx(np.any(marked, 0).sum() / retina.sum(), rel=0.15)


def test_freezing_on_the_way_keeps_the_backbones_fisher(vit, clinics, tmp_path):
    options = {"from_model": vit, "frozen": True, "epochs": 1, "resamples": 0}
    run = secondsite.train_images(clinics[1], **options)
    before, after = (one.model_file().tensors for one in (vit, run))
    assert (after["fisher.backbone.cls_token"] == before["fisher.backbone.cls_token"]).all()
    assert (after["fisher.head.bias"] > before["fisher.head.bias"]).all()


def test_a_users_checkpoint_is_kept_pruned_and_recalibrated(clinics, tmp_path, cli):
    north, _, east = clinics
    theirs = unsettle(timm.create_model("test_resnet", num_classes=2))
    torch.save(theirs.state_dict(), tmp_path / "best.pth")
    options = "--backbone", "test_resnet", "--weights", tmp_path / "best.pth", "--size", 128
    assert (
        cli("train", "images", north, *options, "--epochs", 0, "--out", tmp_path / "mine")[0] == 0
    )
    row = pl.read_csv(tmp_path / "mine" / "predictions.csv").row(0, named=True)
    settings = timm.data.resolve_data_config({"img_size": 128}, model=theirs)
    x = timm.data.create_transform(**settings)(Image.open(north / "images" / row["id"]))
    assert row["risk"] == pytest.approx(theirs(x[None]).softmax(1)[0, 1].item(), abs=1e-4)
    pruned = secondsite.prune(tmp_path / "mine", north, resamples=0)
    run = secondsite.recalibrate(pruned, east, tmp_path / "east", intercept_only=True, resamples=0)
    same_risks(run, east)


def test_a_missing_extra_gives_the_install_command(tmp_path):
    code = (
        "import sys; sys.modules['timm'] = None; from secondsite import *; "
        "from secondsite.cli import main; main(['train', 'images', 'x', '--out', 'y'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "pip install '.[images]'" in done.stderr


def test_a_backbone_that_cannot_serve_is_refused_before_any_site_is_read(tmp_path):
    with pytest.raises(InputError, match="`epochs=0` keeps a checkpoint's classifier"):
        train(tmp_path / "nowhere", tmp_path / "run", epochs=0)


def test_the_shares_of_a_few_patients_are_not_published(vit, clinics, tmp_path):
    shares = secondsite.explain(vit, clinics[2], shown=1, resamples=0).shares
    for count, hidden in ((10, True), (11, False)):
        patients = shares["patient"].unique(maintain_order=True)[:count].to_list()
        site = describe_site(clinics[2], filter={"patient": patients})
        maps = secondsite.explain(vit, site, tmp_path / str(count), shown=1, resamples=0)
        mean = maps.shares["even"].mean()
        assert (f"{100 * mean:.2f}" not in maps.report.read_text()) == hidden
        published = maps.metrics["sites"]["east"]["saliency_even"]["value"]
        assert published == (None if hidden else pytest.approx(mean))
        assert maps.metrics["images_with_masks"] == ("withheld" if hidden else len(maps.shares))
