"""The default's recipe on any frozen ViT, and in bfloat16."""

import numpy as np
import pytest
import timm
import torch
from pictures import read_photos

import secondsite
from secondsite.learners.images import bfloat16
from secondsite.learners.images.build import headless_network
from secondsite.learners.images.committee import fit_member
from secondsite.learners.images.features import Described, backbone_key
from secondsite.learners.options import ImageOptions
from secondsite.learners.registry import load
from secondsite.training.devices import has_bfloat16

pytestmark = pytest.mark.usefixtures("undrawn")
MODULES = {
    "registers": ("test_vit", {"depth": 12, "reg_tokens": 4}),
    "mean of patches, as RETFound": ("test_vit", {"depth": 24, "global_pool": "avg"}),
    "rotary, as DINOv3": ("vit_small_patch16_dinov3", {"embed_dim": 48, "num_heads": 2}),
}


@pytest.mark.parametrize("kind", MODULES)
def test_any_vit_is_read_at_the_same_shares_of_its_depth(kind):
    name, shape = MODULES[kind]
    module = timm.create_model(name, img_size=64, **shape).eval()
    network = headless_network(ImageOptions(backbone=module, frozen=True)).network
    twelfth, seen = len(module.blocks) // 12, []
    for block in module.blocks:
        block.register_forward_hook(lambda *call: seen.append(call[-1][:, -16:]))
    pixels = torch.randint(30, 256, (1, 64, 64, 3), dtype=torch.uint8)
    with torch.no_grad():
        x, lit = network.intake(pixels)
        module(x)
        patches = network.patches(x, lit)[0]
    five, seven, nine = (
        torch.nn.functional.layer_norm(seen[at * twelfth - 1], seen[0].shape[2:], eps=1e-6)
        for at in (5, 7, 9)
    )
    inside = patches.lit > 0
    np.testing.assert_allclose(
        patches.values[inside], torch.cat([five, seven], 2)[inside], 0.02, 0.02
    )
    expected = np.average(torch.cat([seven, nine], 2)[0], 0, patches.lit[0])
    np.testing.assert_allclose(patches.whole[0], expected, 0.02, 0.02)
    assert len(network.backbone.blocks) == 9 * twelfth


@pytest.mark.parametrize("named", [True, False])
def test_another_frozen_vit_gets_detectors_and_opens_again(clinics, tmp_path, named):
    module = timm.create_model("test_vit", img_size=64, depth=4)
    given = {"backbone": "test_vit", "weights": "random", "size": 64}
    options = given if named else {"backbone": module}
    learner = secondsite.ImageClassifier(frozen=True, **options).fit(clinics[0])
    assert learner.model_.network.settings.top_patches
    learner.save(tmp_path / "a.safetensors")
    again = secondsite.load(tmp_path / "a.safetensors", **({} if named else options))
    assert again.predict_risks(clinics[2]).equals(learner.predict_risks(clinics[2]))
    assert named == (again.backbone == "test_vit")


def test_a_vit_of_any_size_has_the_grid_of_the_size_that_is_asked_for():
    module = timm.create_model("vit_small_patch16_dinov3", embed_dim=48, num_heads=2, depth=2)
    for crop, chosen in (("retina", 1), ("disc", 0)):
        options = ImageOptions(backbone=module, frozen=True, size=64, crop=crop)
        network = headless_network(options).network
        assert (network.patches_across, network.settings.top_patches) == (4, chosen)


def test_the_size_follows_the_patches_and_the_papers_preset_keeps_its_own_features():
    options = {"backbone": "test_vit", "weights": "random", "frozen": True}
    ours, disc, papers = (
        headless_network(ImageOptions(**options, **more)).network.settings
        for more in ({}, {"crop": "disc"}, {"preset": "paper"})
    )
    assert [settings.framing.size for settings in (ours, disc, papers)] == [336, 160, 160]
    assert not papers.taps


@pytest.fixture(scope="module")
def default(clinics, tiny_default):
    return secondsite.train_images(clinics[0], size=96, resamples=0)


def test_bfloat16_gives_nearly_the_same_risks_from_a_cache_of_its_own(
    default, clinics, monkeypatch
):
    model, photos = load(default, "cpu"), read_photos(clinics[2]).data
    exact, key = model.card.risks(model.logits(photos)), backbone_key(model.network)
    monkeypatch.setattr(bfloat16, "has_bfloat16", lambda device: True)
    assert backbone_key(model.network) != key
    assert 0 < np.abs(model.card.risks(model.logits(photos)) - exact).max() < 0.01
    model.network.backbone.blocks[3].mlp.fc1.weight.data *= 1.0001  # as after any training
    assert not bfloat16.suits_bfloat16(model.network)


def test_bfloat16_is_used_only_where_the_processor_has_it_and_the_user_allows_it(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    for has, refused in ((True, ""), (False, ""), (True, "1")):
        monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda has=has: has)
        monkeypatch.setenv("SECONDSITE_FLOAT32", refused)
        assert has_bfloat16(torch.device("cpu")) == (has and not refused)
        assert not has_bfloat16(torch.device("cuda"))


def test_a_members_fit_and_prune_decode_each_cached_entry_once(default, clinics, monkeypatch):
    decoded, decode = [], Described.of
    monkeypatch.setattr(Described, "of", lambda entry: decoded.append(1) or decode(entry))
    site = read_photos(clinics[0])
    secondsite.prune(default, clinics[0], resamples=0)
    assert len(decoded) == len(site.data)
    decoded.clear()
    fit_member(load(default, "cpu").network, "binary", site.data)
    assert len(decoded) == len(site.data)
