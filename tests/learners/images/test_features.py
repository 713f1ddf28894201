import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from pictures import new_network, random_pixels, read_photos, unsettle, write_images
from scipy.ndimage import gaussian_filter

from secondsite.learners.images.backbone_pruning import costs
from secondsite.learners.images.features import pooled_features
from secondsite.learners.images.maps import grad_cam
from secondsite.learners.images.network import ImageNetwork, Preprocessing
from secondsite.report.saliency import centre_blob, share_on
from secondsite.sites.photos.decoding import Framing


@pytest.fixture
def runs(monkeypatch, tmp_path):
    """How many images the backbone has seen, with an empty cache."""
    monkeypatch.setenv("SECONDSITE_CACHE", str(tmp_path / "cache"))
    seen, pooled = [], ImageNetwork.pooled
    monkeypatch.setattr(ImageNetwork, "pooled", lambda self, x: seen.extend(x) or pooled(self, x))
    return seen


def test_the_cache_follows_weights_preprocessing_and_content(tmp_path, runs):
    network, folder = new_network("test_resnet"), write_images(tmp_path / "a", "1.png", "2.png")

    def new_runs():
        runs.clear()
        return pooled_features(network, read_photos(folder).data), len(runs)

    first, count = new_runs()
    assert count == 2
    (folder / "1.png").rename(folder / "3.png")
    network.head.weight.data += 1
    again, count = new_runs()
    assert count == 0
    assert (again == first[::-1]).all()
    shutil.copy(write_images(tmp_path / "b", "2.png") / "2.png", folder)
    assert new_runs()[1] == 1
    network.settings = replace(network.settings, framing=Framing(32, "none"))
    assert new_runs()[1] == 2
    network.backbone.bn1.running_mean += 1
    assert new_runs()[1] == 2


@pytest.mark.parametrize("fault", ["garbage", "one value", "no folder"])
def test_a_faulty_cache_changes_no_result(tmp_path, runs, fault):
    network = new_network("test_resnet")
    photos = read_photos(write_images(tmp_path / "a", "1.png", "2.png")).data
    first = pooled_features(network, photos)
    (file,) = (tmp_path / "cache").iterdir()
    if fault == "no folder":
        shutil.rmtree(file.parent)
        file.parent.touch()
    else:
        changed = file.read_bytes().replace(first[0].tobytes(), (first[0] + 1).tobytes())
        file.write_bytes(changed if fault == "one value" else b"garbage" * 999)
    np.testing.assert_allclose(pooled_features(network, photos), first, atol=1e-5)
    assert len(runs) > 3


def test_local_contrast_is_the_picture_less_its_blur():
    settings = new_network("test_resnet", size=120).settings
    intake = Preprocessing(
        replace(settings, local_contrast=True, mean=(0,) * 3, std=(1,) * 3)
    ).eval()
    pixels = random_pixels(1, 120) // 8 + 100
    x = pixels[0].numpy() / 255
    expected = 0.5 + 4 * (x - gaussian_filter(x, (2, 2, 0)))
    found = intake(pixels)[0][0].permute(1, 2, 0).numpy()
    np.testing.assert_allclose(found[15:-15, 15:-15], expected[15:-15, 15:-15], atol=1e-3)


def test_grad_cam_of_a_pooled_convolution_is_its_class_activation_map():
    network, pixels = new_network("test_resnet", size=96), random_pixels(1, 96)
    unsettle(network.backbone)
    maps = network.backbone.forward_features(network.intake(pixels)[0]).detach()
    row = np.abs(network.head.weight.detach().numpy()[0]) - 0.3
    cam = torch.einsum("c,bchw->bhw", torch.tensor(row), maps).relu() / maps[0, 0].numel()
    expected = torch.nn.functional.interpolate(cam[None], 96, mode="bilinear")[0, 0]
    assert expected.max() > 0
    np.testing.assert_allclose(grad_cam(network, pixels[0].numpy(), [row])[0], expected, 1e-3, 1e-6)


@pytest.mark.parametrize("taps", [(), (1, 2)])
def test_grad_cam_of_a_vit_finds_the_patch_that_makes_the_difference(taps):
    network = new_network("test_vit", size=64)
    network.settings = replace(network.settings, taps=taps)
    for block in network.backbone.blocks[:-1]:  # the class token then learns of it in the last
        torch.nn.init.zeros_(block.attn.proj.weight)
    plain = torch.full((1, 64, 64, 3), 128, dtype=torch.uint8)
    marked, lesion = plain.clone(), np.zeros((64, 64))
    marked[0, 16:32, 48:], lesion[16:32, 48:] = random_pixels(1, 16)[0], 1
    row = (network.pooled(marked) - network.pooled(plain)).detach()[0].numpy()
    network.add_head(len(row), 1)
    (found,) = grad_cam(network, marked[0].numpy(), [row])
    assert lesion.flat[found.argmax()] == 1
    assert share_on(lesion, found) > 2 * share_on(lesion, centre_blob(64))


def test_flops_are_those_of_the_formula(tmp_path):
    network = new_network("test_vit", size=64)
    cost, _ = costs(network, network, read_photos(write_images(tmp_path, "1.png")).data)
    n, d, hidden = 17, 64, 192
    blocks = 6 * (4 * n * d * d + 2 * n * n * d + 2 * n * d * hidden)
    assert cost.flops == 2 * (blocks + 16 * 768 * d + d)
