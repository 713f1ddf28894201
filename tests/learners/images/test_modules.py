"""A user's torch module as the backbone."""

import copy
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from pictures import read_photos, unsettle
from PIL import Image
from sklearn.base import clone
from torch import nn

import secondsite
from secondsite import ImageClassifier, InputError
from secondsite.learners.images.model import ImageModel
from secondsite.learners.images.state import ImageState
from secondsite.sites.photos.decoding import Framing

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def plain(activation=nn.ReLU, width=8):
    layers = nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4), activation(), nn.Conv2d(4, width, 2, 2)
    return nn.Sequential(*layers)


def scaled(photos, module, size=32):
    saved = getattr(module, "pretrained_cfg", IMAGENET)
    x = torch.tensor(np.stack([Framing(size).pixels(Path(p)) for p in photos.paths])) / 255
    return ((x - torch.tensor(saved["mean"])) / torch.tensor(saved["std"])).permute(0, 3, 1, 2)


def unscaled_features(model, photos):
    spread, centre = model.network.spread.cpu().numpy(), model.network.centre.cpu().numpy()
    return model.features(photos) * spread + centre


def risks(model, site):
    return secondsite.predict(model, site).predictions["risk"].to_numpy()


@pytest.fixture(scope="module")
def saved(clinics, tmp_path_factory):
    """A fine-tuned learner on a plain module, and its file."""
    torch.manual_seed(0)
    learner = ImageClassifier(backbone=plain(), size=32, epochs=1).fit(clinics[0])
    learner.save(path := tmp_path_factory.mktemp("plain") / "model.safetensors")
    return learner, path


@pytest.mark.parametrize(
    ("name", "options", "needs_module"),
    [
        ("test_resnet", {}, False),
        ("test_efficientnet", {"num_classes": 0}, False),
        ("test_vit", {"img_size": 32, "global_pool": "avg"}, False),
        ("test_resnet", {"global_pool": "max"}, True),
        ("test_resnet", {"act_layer": "silu"}, True),
        ("test_vit", {"img_size": 32, "depth": 1}, True),
    ],
)
def test_a_timm_module_gives_its_features(clinics, tmp_path, name, options, needs_module):
    module = unsettle(timm.create_model(name, **options))
    size = None if "img_size" in options else 32
    own = {"preset": "paper"}  # or a ViT would get the default's recipe
    learner = ImageClassifier(backbone=module, frozen=True, size=size, **own).fit(clinics[0])
    learner.save(path := tmp_path / "model.safetensors")
    if needs_module:
        with pytest.raises(InputError, match=r"load\(path, backbone=module\)"):
            secondsite.load(path)
    else:
        secondsite.load(path)
    model = secondsite.load(path, backbone=timm.create_model(name, **options)).model_
    photos = read_photos(clinics[0]).data
    with torch.no_grad():
        maps = module.forward_features(scaled(photos, module))
        expected = module.forward_head(maps, pre_logits=True)
    np.testing.assert_allclose(unscaled_features(model, photos), expected, rtol=1e-3, atol=1e-3)


def test_fine_tuning_trains_a_copy_and_keeps_to_the_layers_that_the_user_froze(clinics):
    module = plain()
    module[0].requires_grad_(False)
    before = copy.deepcopy(module.state_dict())
    learner = ImageClassifier(backbone=module, size=32, epochs=2).fit(clinics[0])
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert module.training
    trained = learner.model_.network.backbone.module.cpu()
    assert trained[0].weight.equal(module[0].weight)
    assert not trained[3].weight.equal(module[3].weight)
    torch.testing.assert_close(secondsite.load(learner).backbone.state_dict(), before)


def test_the_cache_tells_apart_weights_and_code(clinics):
    photos, module = read_photos(clinics[0]).data, plain().eval()
    changes = (
        lambda: None,
        lambda: module[0].bias.data.add_(1),
        lambda: module[2].register_forward_hook(lambda layer, x, y: y.square()),
    )
    for change in changes:
        change()
        model = ImageClassifier(backbone=module, frozen=True, size=32).fit(clinics[0]).model_
        expected = module(scaled(photos, module)).mean((2, 3)).detach()
        np.testing.assert_allclose(unscaled_features(model, photos), expected, atol=1e-4)


def test_no_epochs_keep_a_timm_modules_classifier(clinics):
    module = unsettle(timm.create_model("test_resnet", num_classes=2))
    learner = ImageClassifier(backbone=module, epochs=0, size=32).fit(clinics[0])
    transform = timm.data.create_transform(
        **timm.data.resolve_data_config({"img_size": 32}, model=module)
    )
    x = torch.stack([transform(Image.open(path)) for path in read_photos(clinics[0]).data.paths])
    expected = module(x).softmax(1)[:, 1].detach()
    np.testing.assert_allclose(risks(learner, clinics[0]), expected, atol=1e-5)
    module.fc = nn.Sequential(module.fc, nn.Sigmoid())
    with pytest.raises(InputError, match="one linear layer"):
        learner.fit(clinics[0])


def test_the_file_opens_with_a_module_of_the_same_code(saved, clinics):
    learner, path = saved
    loaded = secondsite.load(path, backbone=plain())
    np.testing.assert_array_equal(risks(loaded, clinics[0]), risks(learner, clinics[0]))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (None, "but not its code"),
        (plain(width=9), "differ in module.3.bias"),
        (plain(nn.Tanh), "gives other features"),
        ("resnet18", "must be a torch module"),
    ],
)
def test_another_module_is_refused_and_the_file_is_not_called_damaged(saved, module, message):
    with pytest.raises(InputError, match=message) as error:
        secondsite.load(saved[1], backbone=module)
    assert str(error.value).startswith(str(saved[1]))
    assert "damaged" not in str(error.value)


@pytest.mark.slow
@pytest.mark.usefixtures("undrawn")
def test_every_step_takes_a_model_on_a_module(saved, clinics, tmp_path):
    (learner, path), (north, south, east) = saved, clinics
    onward = secondsite.train_images(south, from_model=path, backbone=plain(), resamples=0)
    pruned = secondsite.prune(onward, north, method="backbone-l1", epochs=1, resamples=0)
    pruned = secondsite.prune(pruned, north, resamples=0)
    run = secondsite.recalibrate(pruned, east, tmp_path / "run", intercept_only=True, resamples=0)
    maps = secondsite.explain(run, east, against=learner, shown=1, resamples=0)
    assert maps.shares.columns[2:4] == ["before", "after"]
    assert secondsite.export(run, tmp_path / "a.onnx").largest_gap < 1e-4
    with pytest.raises(InputError, match="a twin's file could not rebuild"):
        ImageState.create(learner, "cpu")


def test_cross_validation_trains_each_fold_on_the_module(saved, clinics):
    run = secondsite.crossvalidate(saved[0], clinics[:2], cores=1, resamples=0)
    assert set(run.predictions["site"]) == {"north", "south"}
    assert run.model_file().tensors["weights.backbone.module.3.weight"].shape == (8, 4, 2, 2)


def test_a_study_compares_modules(clinics):
    variants = {"narrow": {"backbone": plain(width=2)}, "wide": {"backbone": plain()}}
    settings = {"model": "images", "frozen": True, "size": 32, "seeds": 1, "resamples": 20}
    settings |= {"sites": clinics[0], "external": clinics[2]}
    settings |= {"variants": list(variants), "custom": variants}
    findings = secondsite.study(settings, cores=1).findings
    narrow, wide = (findings.filter(variant=name)["value"].drop_nulls() for name in variants)
    assert not narrow.equals(wide)


@pytest.mark.usefixtures("undrawn")
def test_training_resumes_with_the_module(clinics, tmp_path, monkeypatch):
    options = {"backbone": plain(), "size": 32, "epochs": 1, "resamples": 0}
    whole, fit_site, visited = (
        secondsite.train_images(clinics[:2], **options),
        ImageModel.fit_site,
        [],
    )

    def interrupted(self, visit, checkpoint):
        visited.append(visit.fragment.name)
        if len(visited) == 2:
            raise KeyboardInterrupt
        fit_site(self, visit, checkpoint)

    monkeypatch.setattr(ImageModel, "fit_site", interrupted)
    with pytest.raises(KeyboardInterrupt):
        secondsite.train_images(clinics[:2], tmp_path, **options)
    resumed = secondsite.train_images(clinics[:2], tmp_path, **options)
    assert visited == ["north", "south", "south"]
    assert resumed.predictions.equals(whole.predictions)


def hooked():
    module = timm.create_model("test_resnet")
    module.register_forward_pre_hook(lambda _, inputs: inputs[0] * 9)
    return unsettle(module)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": plain}, "must be a torch module"),
        ({"backbone": plain(), "weights": "random"}, "Leave `weights` out"),
        ({"backbone": nn.Conv2d(1, 2, 3)}, r"run on pictures of shape \(3, 32, 32\)"),
        ({"backbone": nn.Flatten(2)}, "must give one tensor"),
        ({"backbone": timm.create_model("test_resnet", features_only=True)}, "gives list"),
        ({"backbone": hooked()}, "does more than its forward_features"),
    ],
)
def test_a_module_that_cannot_serve_is_refused_before_any_site_is_read(options, message):
    with pytest.raises(InputError, match=message):
        ImageClassifier(size=32, **options).fit("nowhere")


@pytest.mark.parametrize(
    "options",
    [
        {"size": 96},
        {"size": 96, "fisher": 3.0, "epochs": 2, "learning_rate": 0.01},
        {"backbone": plain(), "size": 32, "crop": "none", "mean": 0.2, "epochs": 1, "cmp": 0.5},
    ],
)
@pytest.mark.usefixtures("tiny_default")
def test_a_loaded_learner_has_the_settings_that_make_its_model(clinics, options):
    learner = ImageClassifier(**options).fit(clinics[0])
    again = clone(secondsite.load(learner)).fit(clinics[0])
    assert again.model_file().checksum() == learner.model_file().checksum()
