"""A checkpoint that is kept as it is sees the pixels that its own library would give it."""

import argparse
import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.models._hub import save_for_hf

from secondsite import ImageClassifier, InputError, load
from secondsite.learners.images.build import headless_network
from secondsite.learners.options import ImageOptions
from secondsite.sites.photos.decoding import Framing
from secondsite.sites.photos.lesions import lesion_share


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    """Noise shows a shift of one pixel. The last could be decoded at a reduced size."""
    folder, rng = tmp_path_factory.mktemp("pictures"), np.random.default_rng(0)
    for index, shape in enumerate([(50, 71), (83, 47), (40, 43), (25, 30), (601, 903)]):
        Image.fromarray(rng.integers(0, 256, (*shape, 3), np.uint8)).save(folder / f"{index}.jpg")
    return sorted(folder.iterdir())


def imported(**options):
    return headless_network(ImageOptions(**{"epochs": 0} | options).checked()).network.settings


def assert_same_input(settings, transform, pictures):
    for path in pictures:
        theirs = np.moveaxis(np.asarray(transform(Image.open(path))), 0, 2)
        theirs = 255 * (theirs * settings.std + settings.mean)
        np.testing.assert_allclose(settings.framing.pixels(path), theirs, atol=0.01)


def timms(model, **given):
    return timm.data.create_transform(**timm.data.resolve_data_config(given, model=model))


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(
    ("share", "method"), [(0.875, "bilinear"), (1, "bicubic"), (1.15, "lanczos")]
)
def test_timms_folder_and_module_are_followed(tmp_path, pictures, mode, share, method):
    saved = {"crop_mode": mode, "crop_pct": share, "interpolation": method}
    saved |= {"input_size": (3, 48, 48), "mean": (0.2, 0.3, 0.4)}
    model = timm.create_model("test_resnet", num_classes=2, pretrained_cfg_overlay=saved)
    save_for_hf(model, tmp_path, safe_serialization=True)
    assert_same_input(settings := imported(backbone=tmp_path), timms(model), pictures)
    assert imported(backbone=model).framing == settings.framing


def test_a_timm_folder_may_have_another_size_but_no_other_pooling(tmp_path):
    save_for_hf(timm.create_model("test_vit", num_classes=2, img_size=48), tmp_path / "sized")
    assert imported(backbone=tmp_path / "sized").framing.size == 48
    save_for_hf(timm.create_model("test_resnet", global_pool="max"), tmp_path / "pooled")
    with pytest.raises(InputError, match="changes global_pool"):
        imported(backbone=tmp_path / "pooled")


def test_a_name_gives_its_crop_unless_the_user_or_the_training_script_did(tmp_path, pictures):
    model, path = timm.create_model("test_resnet", num_classes=2), tmp_path / "best.pth"
    torch.save(model.state_dict(), path)
    named = {"backbone": "test_resnet", "weights": path}
    assert_same_input(imported(**named), timms(model), pictures)
    assert_same_input(imported(**named, crop="centre"), timms(model), pictures)
    ours = imported(**named, crop_pct=0.7, size=40)
    assert_same_input(ours, timms(model, crop_pct=0.7, img_size=40), pictures)
    assert imported(**named, epochs=1).framing == Framing(160, "retina")
    given = {"img_size": 40, "crop_pct": 0.8, "interpolation": "", "mean": [0.3], "std": None}
    arguments = argparse.Namespace(model="test_resnet", **given)
    torch.save({"state_dict": model.state_dict(), "args": arguments}, path)
    assert_same_input(imported(**named), timms(model, **given), pictures)


@pytest.mark.parametrize(
    ("kind", "saved"),
    [
        ("ViT", {"size": 32}),
        ("ViT", {"size": 40, "do_normalize": False}),
        ("DeiT", {"size": 39, "crop_size": 32}),
        ("Bit", {"size": {"shortest_edge": 39}, "crop_size": 32}),
    ],
)
def test_a_transformers_processor_is_followed(tmp_path, pictures, kind, saved):
    import transformers

    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 8}
    config = transformers.ViTConfig(image_size=32, intermediate_size=8, **shape)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="does not say how its pictures were cropped"):
        imported(backbone=tmp_path)
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**saved)
    processor.save_pretrained(tmp_path)
    settings = imported(backbone=tmp_path)
    assert_same_input(settings, lambda image: processor(image)["pixel_values"][0], pictures)
    file = tmp_path / "preprocessor_config.json"  # older files give each size as one number
    file.write_text(json.dumps(json.loads(file.read_text()) | saved))
    assert imported(backbone=tmp_path).framing == settings.framing


def test_a_bare_checkpoint_is_asked_for_its_crop(tmp_path, pictures):
    model = timm.create_model("test_vit", num_classes=2, img_size=32)
    torch.save({"model": model.state_dict(), "args": {"crop_pct": None}}, path := tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"`crop_pct=0.875`.*`crop='none'`"):
        imported(backbone=path)
    for ours, theirs in [
        ({"crop_pct": 0.8}, {"crop_pct": 0.8}),
        ({"crop": "centre"}, {"crop_pct": 0.875}),
        ({"crop": "none"}, {"crop_pct": 1, "crop_mode": "squash"}),
    ]:
        settings = imported(backbone=path, mean=0.5, std=0.5, **ours)
        assert_same_input(settings, timms(model, img_size=32, **theirs), pictures)
    for wrong in ({"crop_pct": 87.5}, {"crop_pct": 0.9, "crop": "retina"}):
        with pytest.raises(InputError, match="`crop_pct`"):
            imported(backbone=path, **wrong)


@pytest.mark.parametrize("crop", ["centre", "none", "border"])
def test_a_mask_lies_where_its_photograph_does(tmp_path, crop):
    pixels = np.zeros((60, 100, 3), np.uint8)
    pixels[10:30, 40:75] = 255
    Image.fromarray(pixels).save(path := tmp_path / "a.png")
    framing = Framing(32, crop, 0.8, "box", fill=(0, 99, 0))
    photo, box = framing.open(path)
    share = lesion_share([path], photo, framing, box)
    np.testing.assert_allclose(share, framing.pixels(path)[..., 0] / 255, atol=0.01)


def test_a_trained_model_keeps_its_crop_pct(clinics, tmp_path):
    options = {"backbone": "test_resnet", "weights": "random", "frozen": True, "size": 32}
    ImageClassifier(**options, crop_pct=0.8).fit(clinics[0]).save(tmp_path / "a.safetensors")
    learner = load(tmp_path / "a.safetensors")
    assert (learner.crop, learner.crop_pct) == ("centre", 0.8)
    assert "shorter side of the upright RGB picture to 40 " in learner.model_.settings()["framing"]
    with pytest.raises(InputError, match="its own `crop_pct`"):
        learner.model_.configure(ImageOptions(crop_pct=0.9))
