"""Finding the optic disc, and the model that reads it, on drawn discs whose truth is known."""

import numpy as np
import onnxruntime
import polars as pl
import pytest
import torch
from builders import write
from pictures import disc_crop, encoded, picture
from PIL import Image
from scipy.ndimage import gaussian_filter
from scipy.special import expit

import secondsite
from secondsite.datasets.drawn_fundi import CAMERAS, draw_fundus
from secondsite.learners.images.features import Described, TrainingSites, flag_of
from secondsite.learners.images.network import Patches, ring_weights
from secondsite.learners.registry import load
from secondsite.sites.photos.decoding import Framing
from secondsite.sites.photos.landmarks import Look, disc_box, look_of
from secondsite.sites.predictions.table import UNFAMILIAR, UNUSUAL

pytestmark = pytest.mark.usefixtures("tiny_default", "undrawn")


def is_disc_crop(image):
    return look_of(image).disc_crop


def found_circle(image):
    left, top, right, bottom = np.array(disc_box(image)) * (image.size * 2)
    assert right - left == pytest.approx(bottom - top)
    return np.array([(left + right) / 2, (top + bottom) / 2, (right - left) / 2.5])


@pytest.mark.parametrize("seed", range(8))
def test_the_rim_is_found_whatever_the_cup_the_scale_and_the_margins(seed):
    rng = np.random.default_rng(seed)
    radius, centre = rng.uniform(0.2, 0.34), rng.uniform(0.45, 0.55, 2)
    image = disc_crop(rng, radius, rng.uniform(0.2, 0.7), centre=centre, side=200)
    assert is_disc_crop(image)
    np.testing.assert_allclose(found_circle(image), np.r_[centre, radius] * 200, atol=6)
    for margin in ({"mode": "edge"}, {"constant_values": 0}, {"constant_values": 255}):
        wide = Image.fromarray(np.pad(image, [(0, 0), (30, 30), (0, 0)], **margin))
        assert is_disc_crop(wide)
        np.testing.assert_allclose(
            found_circle(wide), found_circle(image) + np.r_[30, 0, 0], atol=4
        )


@pytest.mark.parametrize("surround", [0, 40, 255, None])
def test_the_disc_is_found_in_a_whole_photograph(surround):
    image = disc_crop(np.random.default_rng(0), 0.08, centre=(0.72, 0.45), side=400)
    if surround is not None:
        inside = np.hypot(*(np.indices((400, 400)) - 200))[..., None] < 198
        pixels = np.where(inside, image, np.uint8(surround))[20:380]
        image = Image.fromarray(
            np.pad(pixels, [(0, 0), (60, 60), (0, 0)], constant_values=surround)
        )
    assert not is_disc_crop(image)
    expected = np.array([288, 180, 32]) + (surround is not None) * np.array([60, -20, 0])
    np.testing.assert_allclose(found_circle(image), expected, atol=5)


def test_nothing_else_is_a_disc_crop_and_every_picture_gets_a_box():
    rng = np.random.default_rng(0)
    others = [draw_fundus(camera, 3, rng)[0] for camera in CAMERAS]
    others += [picture(seed, size) for seed, size in enumerate([(2, 2), (900, 3), (64, 64)] * 5)]
    for image in [*others, *(Image.new("RGB", (50, 70), colour) for colour in ("black", "red"))]:
        assert not is_disc_crop(image)
        framing = Framing(32, "disc")
        assert framing.place(image, framing.box(image)).size == (32, 32)


@pytest.mark.parametrize(("distance", "flag"), [(1.2, 0), (2.0, UNFAMILIAR)])
def test_a_faint_crop_is_refused_only_if_it_is_unlike_the_training_pictures(distance, flag):
    assert flag_at(distance, Look(False, True, False, True), whole_photographs=True) == flag
    assert flag_at(distance, Look(False, True, False, True), whole_photographs=False) == 0


def test_a_far_fundus_keeps_its_risk_unless_its_disc_had_to_be_found():
    fundus, grey = Look(False, False, True, True), Look(False, False, True, False)
    assert flag_at(3.5, fundus, whole_photographs=True) == UNUSUAL
    assert flag_at(3.5, grey, whole_photographs=True) == UNFAMILIAR
    assert flag_at(3.5, fundus, whole_photographs=False, disc=True) == UNFAMILIAR


def flag_at(distance, look, disc=False, **model):
    patches = Patches(None, None, torch.tensor([[distance]]))
    sites = TrainingSites(np.zeros((1, 1)), np.ones(1))
    return flag_of(Described(patches, None, np.array([100, 1]), look), sites, disc=disc, **model)


def test_rings_are_the_means_of_the_patches_at_their_distances():
    weights = ring_weights(12, (0.25, 0.45)).numpy()
    distance = np.hypot(*(np.indices((12, 12)) - 5.5)).ravel() / 12
    for row, inside in zip(weights, [distance < 0.25, abs(distance - 0.35) < 0.1], strict=True):
        np.testing.assert_allclose(row, inside / inside.sum())


def disc_site(folder, seed, count, **camera):
    rng = np.random.default_rng(seed)
    for index in range(count):
        image = disc_crop(rng, cup=rng.normal(0.35 + 0.25 * (index % 2), 0.05), **camera)
        write(folder / str(index % 2) / f"{index}.png", encoded(image))
    return folder


@pytest.fixture(scope="module")
def discs(tmp_path_factory, tiny_default):
    """The second camera has other colours, and its discs are a half larger."""
    folder = tmp_path_factory.mktemp("discs")
    home = disc_site(folder / "home", 0, 60, radius=0.24)
    away = disc_site(folder / "away", 1, 30, radius=0.36, colour=(110, 95, 80))
    return home, away, secondsite.train_images(home, external=away, size=64, resamples=0)


def test_a_site_of_disc_crops_gets_a_model_that_travels(discs):
    home, _, run = discs
    assert run.metrics["sites"]["away"]["auroc"]["value"] > 0.95
    assert any("crops of the optic disc" in notice for notice in run.metrics["notices"])
    asked = secondsite.train_images(home, size=64, crop="retina", resamples=0)
    assert load(asked, "cpu").network.settings.framing.crop == "retina"
    assert not load(asked, "cpu").whole_photographs


def test_the_order_of_the_sites_does_not_choose_the_crop(discs, clinics):
    for sites in ([discs[0], clinics[0]], [clinics[0], discs[0]]):
        with pytest.raises(secondsite.InputError, match=r"home has crops .* north has whole"):
            secondsite.train_images(sites, size=64)


def test_it_reads_the_standardised_detail_of_the_green_channel(discs):
    intake, pixels = load(discs[2], "cpu").network.intake, np.asarray(picture(size=(64, 64)))
    green, blur = pixels[..., 1] / 255, {"sigma": 16, "mode": "constant", "truncate": 5}
    detail = green - gaussian_filter(green, **blur) / gaussian_filter(np.ones((64, 64)), **blur)
    found = intake(torch.tensor(pixels[None]))[0][0] * intake.std
    np.testing.assert_allclose(found, [0.2 * detail / detail.std()] * 3, atol=5e-3)


def test_its_patch_scores_add_up_to_its_logit(discs, tmp_path):
    _, away, run = discs
    maps = secondsite.explain(run, away, tmp_path / "maps", shown=3)
    scores = pl.read_csv(maps.folder / "patch-scores.csv").group_by("id").agg(pl.sum("score"))
    both = scores.join(run.predictions.filter(site="away"), on="id")
    assert len(both) == 3
    gallery = (maps.folder / "gallery.html").read_text("utf-8")
    assert gallery.count("two rings.") >= 3
    assert "whole picture" not in gallery
    np.testing.assert_allclose(expit(both["score"]), both["risk"], atol=1e-4)
    with pytest.raises(secondsite.InputError, match="reads each by its place"):
        secondsite.prune(run, discs[0], method="tram")


@pytest.mark.slow
def test_onnx_reads_the_same_rings(discs, tmp_path):
    _, away, run = discs
    session = onnxruntime.InferenceSession(secondsite.export(run, tmp_path / "a.onnx").path)
    rows = run.predictions.filter(site="away").drop_nulls("risk")
    pixels = np.stack([Framing(64, "disc").pixels(away / name) for name in rows["id"]])
    risks = session.run(["risk"], {"image": pixels})[0][:, 0]
    np.testing.assert_allclose(risks, rows["risk"], atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"backbone": "test_resnet", "weights": "random"}])
def test_a_model_of_whole_photographs_gives_disc_crops_no_risk(discs, clinics, options, tmp_path):
    options = {"size": 96, "frozen": True, "resamples": 0} | options
    run = secondsite.train_images(clinics[0], tmp_path / "run", **options)
    rows = secondsite.predict(run.model, discs[1]).predictions
    assert rows["risk"].is_null().all()
    assert set(rows["image_flag"]) == {"unfamiliar"}
    both = secondsite.train_images(discs[0], from_model=run, resamples=0)
    assert any("afresh with `crop='disc'`" in notice for notice in both.metrics["notices"])
    assert secondsite.predict(both, discs[0]).predictions["risk"].is_null().mean() < 0.1
