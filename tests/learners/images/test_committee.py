"""The default model of photographs, on a tiny DINOv2 of random weights."""

import json
import shutil

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from builders import write
from pictures import encoded, picture, read_photos
from PIL import Image, ImageFilter
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import secondsite
from secondsite import describe_site
from secondsite.learners.images import feature_cache
from secondsite.learners.images.features import described
from secondsite.learners.images.labels import ridge_head
from secondsite.learners.images.network import ImageNetwork, Patches, retina_mean
from secondsite.learners.registry import load
from secondsite.sites.photos.decoding import Framing

SIZE = 96
pytestmark = pytest.mark.usefixtures("tiny_default")


def train(sites, out=None, **options):
    return secondsite.train_images(sites, out, **{"size": SIZE, "resamples": 0} | options)


def without_masks(site):
    return describe_site(pl.read_csv(site / "labels.csv"), images=site / "images", name=site.name)


def few_pictures(site):
    """Sixteen training patients, whose labels have nothing to do with their pictures."""
    table = pl.read_csv(site / "labels.csv").unique("patient", keep="first", maintain_order=True)
    parts = pl.Series(["train"] * 16 + ["tune"] * 6)
    table = table.head(22).with_columns(label=pl.int_range(22) % 2, split=parts)
    return describe_site(table, images=site)


def logits_at(run, site):
    return logit(secondsite.predict(run, site).predictions["risk"].to_numpy())


@pytest.fixture(scope="module")
def north(clinics, shared, tiny_default):
    return shared("north-images", lambda folder: train(clinics[0], external=clinics[2]))


def test_pooling_is_the_mean_of_the_highest_patches_on_the_retina():
    rng = np.random.default_rng(0)
    values, lit, detectors = (
        rng.normal(size=(3, 30, 5)),
        rng.random((3, 30)),
        rng.normal(size=(2, 5)),
    )
    both = torch.tensor(values), torch.tensor(lit)
    found = Patches(*both, retina_mean(*both)).pooled(torch.tensor(detectors), 4)
    for patches, share, row in zip(values, lit, found.numpy(), strict=True):
        inside = patches[share > 0.5]
        best = [inside[np.argsort(inside @ detector)[-4:]].mean(0) for detector in detectors]
        np.testing.assert_allclose(row, np.ravel([np.average(patches, 0, share), *best]))


@pytest.mark.parametrize("task", ["binary", "labels", "classes"])
def test_the_ridge_fit_is_scikit_learns(task):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 4))
    y = (x[:, :3] + rng.gumbel(size=(2000, 3))).argmax(1)
    labels = np.eye(3)[y][:, : 1 if task == "binary" else 3]
    known = np.arange(2000) >= (500 if task == "labels" else 0)
    labels[~known, 0] = np.nan
    target = y if task == "classes" else y == 0
    reference = LogisticRegression(C=1 / 30, tol=1e-8).fit(x[known], target[known])
    found = ridge_head(task, x, labels, 30).weight
    np.testing.assert_allclose(found[: len(reference.coef_)], reference.coef_, atol=2e-3)


def test_it_finds_small_lesions_that_the_mean_dilutes(north, clinics, tmp_path):
    site, east = without_masks(clinics[0]), clinics[2]
    labelled = train(site, external=east)
    earlier = train(site, external=east, fisher=100, epochs=100)
    with_masks, from_labels, from_means = (
        run.metrics["sites"]["east"]["auroc"]["value"] for run in (north, labelled, earlier)
    )
    assert min(with_masks, from_labels) > max(0.8, from_means)
    detectors = [load(run, "cpu").network.loadings.shape[1] for run in (labelled, north)]
    assert detectors[1] == detectors[0] + 1  # the drawn masks are of one kind
    assert (earlier.metrics["settings"]["taps"], earlier.metrics["settings"]["fisher"]) == (
        [7, 9],
        100,
    )
    assert "image_flag" not in earlier.predictions.columns


def test_cross_fitting_gives_no_confidence_from_labels_that_are_noise(clinics, tmp_path):
    table = pl.read_csv(clinics[0] / "labels.csv")
    table = table.with_columns(label=np.random.default_rng(0).integers(2, size=len(table)))
    run = train(describe_site(table, images=clinics[0] / "images"))
    assert logits_at(run, clinics[0]).std() < 0.5


def test_the_committee_is_the_weighted_mean_of_its_sites_in_any_order(north, clinics, tmp_path):
    first, second, east = clinics
    south = train(second)
    runs = [
        train([first, second]),
        train([second, first]),
        train(second, from_model=north),
        train([first, second], from_model=south, rounds=2),
    ]
    labels = [read_photos(site).parts(0)[0].labels for site in (first, second)]
    counts = [[(column == label).sum() // 5 * 5 for label in (0, 1)] for column in labels]
    weights = [well * ill / (well + ill) for well, ill in counts]
    expected = np.average([logits_at(one, east) for one in (north, south)], 0, weights)
    for run in runs:
        np.testing.assert_allclose(logits_at(run, east), expected, atol=1e-3)
    assert runs[0].metrics["committee"]["north"] == pytest.approx(weights[0] / sum(weights), 1e-3)
    assert any("no use of `rounds`" in notice for notice in runs[3].metrics["notices"])


def test_a_label_that_a_site_lacks_is_left_to_the_other_sites(clinics, tmp_path):
    sites = {}
    for site in clinics[:2]:
        table = pl.read_csv(site / "labels.csv").rename({"label": "ill"})
        table = table.with_columns(rare=pl.col("ill") * (site.name == "north"))
        sites[site.name] = describe_site(table, images=site / "images")
    alone, both = train(sites["north"]), train(sites)
    risks = [secondsite.predict(run, sites["south"]).predictions for run in (alone, both)]
    np.testing.assert_allclose(risks[0]["risk_rare"], risks[1]["risk_rare"], atol=2e-3)
    assert (risks[0]["risk_ill"] - risks[1]["risk_ill"]).abs().max() > 0.05


def test_a_class_that_a_site_lacks_is_left_to_the_other_sites(clinics):
    """The second site moves the log odds between its two classes, and leaves the third's against
    their mean as the first site had it."""
    sites = {}
    for site in clinics[:2]:
        third = pl.col("image").str.contains("left") & (site.name == "north")
        table = pl.read_csv(site / "labels.csv").with_columns(label=pl.col("label") * (1 + third))
        sites[site.name] = describe_site(table, images=site / "images", classes=["0", "1", "2"])
    runs = [sites["north"], sites["south"], sites, dict(reversed(sites.items()))]
    photos = read_photos(clinics[2]).data
    north, south, both, other_order = (load(train(run), "cpu").logits(photos) for run in runs)
    third, between = np.array([-0.5, -0.5, 1]), np.array([-1, 1, 0])
    np.testing.assert_allclose(both @ third, north @ third, atol=0.01)
    np.testing.assert_allclose(both, other_order, atol=0.01)
    parts = np.c_[north @ between, south @ between]
    shares = np.linalg.lstsq(parts, both @ between)[0]
    assert shares.sum() == pytest.approx(1, abs=0.01)
    assert shares.min() > 0.3


@pytest.fixture(scope="module")
def pruned(north, clinics, shared):
    def prune(folder):
        options = {"external": clinics[2], "method": "l1", "resamples": 0}
        return secondsite.prune(north, clinics[0], **options)

    return shared("north-pruned", prune)


def test_a_pruned_head_chooses_the_patches_that_raise_its_logit_most(north, pruned, clinics):
    model, east = load(pruned, "cpu"), read_photos(clinics[2]).data
    network, width = model.network, 64
    raw = (model.head.weight * model.mask / network.spread.numpy()).reshape(-1, width)
    assert 0 < model.mask[width:].sum() < len(model.mask) - width
    expected = []
    with described(network, east) as photos:
        for values, lit, whole in ((part[0].numpy() for part in photo.patches) for photo in photos):
            highest = np.sort(values[lit > 0.5] @ raw[1:].T, axis=0)[
                -network.settings.top_patches :
            ]
            expected.append(whole @ raw[0] + highest.mean(0).sum())
    expected = np.array(expected) - raw.ravel() @ network.centre.numpy() + model.head.bias
    risks = model.card.risks(expected[:, None])[:, 0]
    np.testing.assert_allclose(pruned.predictions.filter(site="east")["risk"], risks, atol=1e-4)
    reported = pruned.metrics["pruning"]["methods"]["l1"]["sites"]["east"]["auroc"]["value"]
    assert reported == pytest.approx(roc_auc_score(east.labels, risks), abs=2e-3)
    seen = read_photos(clinics[0]).parts(0)[0]
    before, after = (
        logit(one.card.risks(one.logits(seen)))[:, 0] for one in (load(north, "cpu"), model)
    )
    np.testing.assert_allclose(np.polyfit(after, before, 1), [1, 0], atol=1e-3)


def test_a_new_member_is_averaged_with_the_pruned_models_own_risks(pruned, clinics, tmp_path):
    few = few_pictures(clinics[1])
    both = train(few, from_model=pruned)
    found, before = (logits_at(run, clinics[2]) for run in (both, pruned))
    assert np.polyfit(before, found, 1)[0] == pytest.approx(
        both.metrics["committee"]["north"], abs=0.1
    )


def test_a_site_with_no_detectors_is_explained_and_flags_no_camera(clinics, tmp_path, monkeypatch):
    nothing = np.zeros(1, bool)
    monkeypatch.setattr("secondsite.learners.images.detectors.learnable", lambda photos: nothing)
    run = train(few_pictures(clinics[0]), external=clinics[2])
    assert "unfamiliar" not in run.predictions["image_flag"]
    maps = secondsite.explain(run, clinics[2], shown=1, resamples=0)
    assert maps.summary[0].startswith("The whole picture's term puts")


def test_a_faulty_mask_is_skipped_and_makes_another_member(north, clinics, tmp_path):
    site = shutil.copytree(clinics[0], tmp_path / "north")
    for mask in sorted((site / "masks").iterdir())[:8]:
        write(mask, b"")
    notices = " ".join(train(site, from_model=north).metrics["notices"])
    assert "masks cannot be used" in notices
    assert "counts twice" in notices


@pytest.mark.usefixtures("undrawn")
def test_the_patch_scores_add_up_to_the_logit_and_lie_on_lesions(pruned, clinics, tmp_path):
    run = secondsite.recalibrate(pruned, clinics[1], tmp_path / "run", resamples=0)
    maps = secondsite.explain(run, clinics[2], tmp_path / "maps", shown=4, resamples=0)
    scores = pl.read_csv(maps.folder / "patch-scores.csv").group_by("id").agg(pl.sum("score"))
    both = scores.join(secondsite.predict(run, clinics[2]).predictions, on="id")
    assert len(both) == 4
    np.testing.assert_allclose(expit(both["score"]), both["risk"], atol=1e-4)
    assert maps.shares["after"].mean() > 5 * maps.shares["even"].mean()
    assert "Grad-CAM" not in maps.gallery.read_text()


def test_grades_are_explained_by_the_differences_of_their_logits(clinics, tmp_path):
    table = pl.read_csv(clinics[0] / "labels.csv")
    table = table.with_columns(label=pl.col("label") * (1 + pl.col("image").str.contains("left")))
    site = describe_site(table, images=clinics[0] / "images")
    run = secondsite.prune(train(site), site, rule="paper", resamples=0)
    maps = secondsite.explain(run, site, tmp_path / "maps", outcome="2", shown=3)
    scores = pl.read_csv(maps.folder / "patch-scores.csv").group_by("id").agg(pl.sum("score"))
    rows = secondsite.predict(run, site).predictions
    assert roc_auc_score(rows["label"] == "0", rows["risk_0"]) > 0.8
    both = scores.join(rows, on="id")
    logs = np.log(both.select("^risk_.*$").to_numpy())
    np.testing.assert_allclose(both["score"], logs[:, 2] - logs.mean(1), atol=1e-3)


@pytest.mark.slow
def test_onnx_chooses_the_same_patches(pruned, clinics, tmp_path):
    session = onnxruntime.InferenceSession(secondsite.export(pruned, tmp_path / "a.onnx").path)
    rows = pruned.predictions.filter(site="east")
    pixels = np.stack([Framing(SIZE).pixels(clinics[2] / "images" / name) for name in rows["id"]])
    risks = session.run(["risk"], {"image": pixels})[0][:, 0]
    np.testing.assert_allclose(risks, rows["risk"], atol=1e-3)


@pytest.mark.parametrize("method", ["tram", "ltmp", "unfrozen"])
@pytest.mark.usefixtures("undrawn", "rough_fisher")
def test_its_backbone_can_be_trained_on(north, clinics, tmp_path, method):
    site, options = clinics[1], {"epochs": 1, "resamples": 0}
    if method == "unfrozen":
        run = train(site, from_model=north, frozen=False, **options)
    else:
        run = secondsite.prune(north, site, method=method, **options)
    again = without_masks(clinics[0])
    onward = train(again, from_model=run, frozen=True)
    assert onward.metrics["settings"]["members"] == 2
    assert any("counts twice" in notice for notice in onward.metrics["notices"])
    few = describe_site(site, filter={"image": run.predictions["id"][:2].to_list()})
    maps = secondsite.explain(run, few, tmp_path / "maps", against=north)
    scores = pl.read_csv(maps.folder / "patch-scores.csv").group_by("id").agg(pl.sum("score"))
    both = scores.join(run.predictions, on="id")
    np.testing.assert_allclose(expit(both["score"]), both["risk"], atol=1e-3)


def test_photographs_that_it_should_not_judge_are_flagged(north, clinics, tmp_path, caplog):
    sound = Image.open(sorted((clinics[1] / "images").iterdir())[0])
    pictures = {
        "sound": (sound, None),
        "black": (Image.new("RGB", (64, 64)), "dark"),
        "dim": (sound.point(lambda value: value // 12), "dark"),
        "blurred": (sound.filter(ImageFilter.GaussianBlur(3)), "blurred"),
        "noise": (picture(size=(SIZE, SIZE)), "unfamiliar"),
    }
    for name, (image, _) in pictures.items():
        write(tmp_path / "new" / f"{name}.png", encoded(image))
    secondsite.predict(north, tmp_path / "new", tmp_path / "risks.csv")
    rows = pl.read_csv(tmp_path / "risks.csv")
    found = dict(rows.select("id", "image_flag").rows())
    assert found == {f"{name}.png": flag for name, (_, flag) in pictures.items()}
    assert rows.filter(pl.col("risk").is_null())["id"].to_list() == ["noise.png"]
    assert "should not judge 3 photograph(s) (2 nearly black; 1 badly blurred" in caplog.text
    assert north.predictions["image_flag"].is_not_null().mean() < 0.05


def test_cross_validation_keeps_the_flags(clinics, tmp_path):
    south = shutil.copytree(clinics[1], tmp_path / "south")
    black = write(sorted((south / "images").iterdir())[0], encoded(Image.new("RGB", (128, 128))))
    run = secondsite.crossvalidate("images", [clinics[0], south], size=SIZE, cores=1, resamples=0)
    assert run.predictions.filter(image_flag="dark")["id"].to_list() == [black.name]
    assert "1 nearly black" in json.dumps(run.metrics["notices"])


def test_a_full_cache_keeps_its_size_and_changes_nothing(north, clinics, tmp_path, monkeypatch):
    monkeypatch.setenv("SECONDSITE_CACHE", str(cache := tmp_path / "cache"))
    monkeypatch.setattr(feature_cache, "MOST_BYTES", 200_000)
    other = write(cache / "features-other.sqlite", bytes(100_000))
    patches, seen = ImageNetwork.patches, []
    monkeypatch.setattr(ImageNetwork, "patches", lambda *a: seen.append(1) or patches(*a))
    run = train(clinics[0])
    assert len(seen) < 2 * 80  # though training makes four passes
    assert run.predictions.equals(north.predictions.filter(site="north"))
    assert not other.exists()
    assert 150_000 < sum(file.stat().st_size for file in cache.iterdir()) < 220_000
    assert any("exceed the cache" in notice for notice in run.metrics["notices"])
