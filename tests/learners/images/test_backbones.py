import argparse
import json
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
import torchvision
from huggingface_hub import errors
from pictures import new_network, random_pixels, unsettle
from safetensors.torch import save_file

from secondsite import InputError
from secondsite.learners.card import Card
from secondsite.learners.images import sources
from secondsite.learners.images.backbones import IMAGENET, Architecture, build
from secondsite.learners.images.build import new_network as build_network
from secondsite.learners.images.model import ImageModel
from secondsite.learners.images.settings import preset_for, with_frozen
from secondsite.learners.images.sources import read_checkpoint
from secondsite.learners.options import ImageOptions
from secondsite.metrics.sample import Outcome
from secondsite.sites.photos.decoding import Framing

PIXELS, CPU = random_pixels(), torch.device("cpu")


def scaled(mean, std):
    return ((PIXELS / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)


@pytest.mark.parametrize("kind", ["ViT", "Dinov2"])
@torch.no_grad()
def test_a_transformers_model_gives_its_own_features(tmp_path, kind):
    import transformers

    shape = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 8}
    shape |= {"image_size": 32, "intermediate_size": 50} if kind == "ViT" else {"image_size": 56}
    theirs = getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**shape))
    unsettle(theirs).save_pretrained(tmp_path)
    normal = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(normal))
    expected = theirs(scaled(*normal.values())).last_hidden_state[:, 0]
    torch.testing.assert_close(new_network(tmp_path, None).pooled(PIXELS), expected)


@pytest.mark.parametrize(
    ("name", "width", "rate"),
    [
        ("efficientnetv2_rw_m", 2152, 1e-4),
        ("vit_base_patch16_224", 768, 1e-5),
        ("coatnet_2_rw_224", 1024, 1e-5),
    ],
)
def test_the_papers_backbones_and_recipe(name, width, rate):
    network = new_network(name, size=64, preset="paper")
    recipe = network.settings.recipe
    assert (len(network.mask), network.settings.batch_size) == (width, 8)
    assert (recipe.epochs, recipe.learning_rate, recipe.weight_decay > 0) == (50, rate, rate < 1e-4)
    network.train()(random_pixels(size=64)).sum().backward()
    assert next(network.backbone.parameters()).grad.isfinite().all()


def kept(backbone, weights=None, outcome=("a", "b", "c"), classes=("a", "b", "c"), positive=None):
    shape = ImageOptions(
        backbone=backbone, weights=weights, size=32, crop="none", epochs=0, classes=classes
    )
    card = Card(
        0, Outcome("classes", outcome) if positive is None else Outcome(), positive=positive
    )
    options = shape.checked()
    network, head = build_network(card, options)
    ImageModel(network, card).set_head(head)
    return network.eval()


@pytest.mark.parametrize(
    "name", ["test_efficientnet", "test_convnext", "test_vit", "mobilenetv3_small_050"]
)
@torch.no_grad()
def test_a_kept_classifier_gives_its_own_logits(tmp_path, name):
    theirs = unsettle(
        timm.create_model(name, num_classes=3, **{"img_size": 32} if "vit" in name else {})
    )
    state = {f"module.{key}": tensor for key, tensor in theirs.state_dict().items()}
    saved = {"state_dict": state, "args": argparse.Namespace(lr=1), "best": np.float64(0.9)}
    torch.save(saved, tmp_path / "best.pth")
    expected = theirs(scaled(theirs.pretrained_cfg["mean"], theirs.pretrained_cfg["std"]))
    ours = kept(name, tmp_path / "best.pth", classes=("c", "a", "b"))(PIXELS)
    torch.testing.assert_close(ours, expected[:, [1, 2, 0]], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_torchvision_resnet_needs_no_name_but_its_classes(tmp_path):
    theirs, path = torchvision.models.resnet18(num_classes=2).eval(), tmp_path / "a.safetensors"
    save_file(theirs.state_dict(), path)
    logits = theirs(scaled(*IMAGENET))
    ours = kept(path, classes=("glaucoma", "normal"), positive="glaucoma")(PIXELS)
    torch.testing.assert_close(ours[:, 0], logits[:, 0] - logits[:, 1])
    with pytest.raises(InputError, match="`classes`"):
        kept(path, classes=(), positive="glaucoma")
    with pytest.raises(InputError, match="does not fit resnet10t"):
        kept("resnet10t", path)


TINY_VIT = "vit_tiny_patch16_224"  # timm scales its pixels by 0.5, and reads its class token


def save_as_retfound(path, tuned):
    """Write a checkpoint in RETFound's layout, and return the features that it gives."""
    theirs = unsettle(timm.create_model(TINY_VIT, img_size=32, num_classes=0, global_pool="avg"))
    state = theirs.state_dict()
    if not tuned:
        state = {key.removeprefix("fc_"): tensor for key, tensor in state.items()}
        state |= {"decoder_embed.weight": torch.ones(4, 128), "mask_token": torch.ones(1, 1, 4)}
    torch.save({"model": state, "args": argparse.Namespace(), "epoch": 800}, path)
    return theirs(scaled(*IMAGENET))


@pytest.mark.parametrize("tuned", [False, True])
@torch.no_grad()
def test_retfounds_layout_gives_its_own_features_with_or_without_a_name(tmp_path, tuned):
    expected = save_as_retfound(path := tmp_path / "a.pth", tuned)
    for backbone, weights in [(path, None), (TINY_VIT, str(path))]:
        ours = new_network(backbone, weights, size=None).pooled(PIXELS)
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_other_weights_take_their_architectures_scaling_with_a_notice(tmp_path, caplog):
    torch.save(timm.create_model("test_vit").state_dict(), tmp_path / "a.pth")
    assert new_network("test_vit", str(tmp_path / "a.pth")).settings.mean == (0.5, 0.5, 0.5)
    assert "give `mean` and `std`" in caplog.text


@torch.no_grad()
def test_a_repositorys_checkpoint_may_have_its_name(tmp_path, monkeypatch):
    def download(repository, name, **_):
        if (repository, name) != ("someone/Eyes", "Eyes.pth"):
            raise errors.LocalEntryNotFoundError(name)
        return tmp_path / name

    expected = save_as_retfound(tmp_path / "Eyes.pth", tuned=False)
    monkeypatch.setattr(sources, "hf_hub_download", download)
    ours = new_network("someone/Eyes", None).pooled(PIXELS)
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backbone", ["someone/Eyes", "test_resnet"])
def test_a_gated_repository_asks_for_its_terms_and_a_login(monkeypatch, backbone):
    def refuse(*_, **__):
        raise errors.GatedRepoError("401", response=Mock(headers={}))

    monkeypatch.setattr(sources, "hf_hub_download", refuse)
    monkeypatch.setattr(timm, "create_model", refuse)
    with pytest.raises(InputError, match=r"Accept its terms .* log in"):
        new_network(backbone, None)


def test_a_model_with_two_heads_is_not_kept(tmp_path):
    name = "deit_tiny_distilled_patch16_224"
    torch.save(timm.create_model(name, num_classes=3).state_dict(), tmp_path / "a.pt")
    with pytest.raises(InputError, match="one linear layer"):
        kept(name, tmp_path / "a.pt")


def test_a_pickled_object_is_never_built(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "whole.pt")
    with pytest.raises(InputError, match=r"Linear, which cannot be loaded safely"):
        read_checkpoint(tmp_path / "whole.pt")


@pytest.mark.parametrize("name", ["hf-hub:someone/thing", "local-dir:here", "nothing"])
def test_a_model_file_can_name_only_an_architecture(name):
    with pytest.raises(ValueError, match="no architecture"):
        build(Architecture(name), 32)


@pytest.mark.parametrize(
    "name", ["test_efficientnet", "mobilenetv3_small_050", "mobilenetv4_conv_small_050"]
)
@torch.no_grad()
def test_removed_channels_leave_the_outputs_equal(name):
    network = new_network(name, outputs=2)
    unsettle(network.backbone)
    network.mask[::3] = False
    before, width = network(PIXELS), int(network.mask.sum())
    assert ImageModel(network, Card(0)).remove_masked_channels()
    assert len(network.backbone.conv_head.weight) == network.head.weight.shape[1] == width
    torch.testing.assert_close(network(PIXELS), before, atol=1e-4, rtol=1e-4)


def test_a_residual_backbone_keeps_its_channels():
    network = new_network("test_resnet")
    network.mask[::3] = False
    assert not ImageModel(network, Card(0)).remove_masked_channels()


@torch.no_grad()
def test_a_single_output_is_the_logit_of_the_second_class(tmp_path):
    theirs, path = timm.create_model("test_resnet", num_classes=1).eval(), tmp_path / "a.pt"
    torch.save(theirs.state_dict(), path)
    logits = theirs(scaled(theirs.pretrained_cfg["mean"], theirs.pretrained_cfg["std"]))
    for classes, positive, sign in [((), ">=2", 1), ("a,b", "b", 1), ("a,b", "a", -1)]:
        ours = kept("test_resnet", path, classes=classes, positive=positive)
        torch.testing.assert_close(ours(PIXELS), sign * logits)
    with pytest.raises(InputError, match="`classes`"):
        kept("test_resnet", path, classes=(), positive="a")


@pytest.mark.parametrize(
    ("frozen", "given", "after"), [(True, 100, 1), (False, 1, 100), (True, 7, 7)]
)
def test_the_anchors_default_follows_freezing_and_a_chosen_weight_stays(frozen, given, after):
    settings = preset_for("default", Framing(32), frozen, attention=False)
    assert settings.recipe.fisher == (100 if frozen else 1)
    settings = replace(settings, recipe=replace(settings.recipe, fisher=given))
    assert with_frozen(settings, not frozen, torch.nn.Identity()).recipe.fisher == after
