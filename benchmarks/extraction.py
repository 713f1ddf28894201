"""Feature extraction against a plain torchvision loop and the bare forward pass, and its memory.

The large JPEGs are IDRiD's photographs, enlarged to 12 megapixels, with noise added.
"""

import logging
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import command, real_data, seconds
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from secondsite.learners.card import Card
from secondsite.learners.images.build import new_network
from secondsite.learners.images.features import pooled_features
from secondsite.learners.options import ImageOptions
from secondsite.sites.photos.reader import PhotoReader

logging.disable()
LARGE, SMALL = 32, 160
scratch = tempfile.TemporaryDirectory()
folder, photos = Path(scratch.name), sorted(real_data("fundus/idrid/images").iterdir())
options = ImageOptions(backbone="resnet18.a1_in1k", frozen=True, size=224)
network = new_network(Card(0), options)[0].eval()


def cold():
    os.environ["SECONDSITE_CACHE"] = tempfile.mkdtemp(dir=folder)


def ours(path):
    """The seconds for the check of every file, and for the features."""
    read = PhotoReader()(path)[0].data
    check = seconds(lambda: PhotoReader()(path), 3)
    return check, seconds(lambda: (cold(), pooled_features(network, read)), 3)


@torch.inference_mode()
def plain(path, workers):
    steps = transforms.Resize((224, 224)), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)
    images = datasets.ImageFolder(path, transforms.Compose(steps))
    return [network.backbone(x) for x, _ in DataLoader(images, 8, num_workers=workers)]


@torch.inference_mode()
def bare(batch):
    x = torch.randn(batch, 3, 224, 224)
    return seconds(lambda: [network.backbone(x) for _ in range(SMALL // batch)], 3)


for name in ("large", "small"):
    (folder / name / "0").mkdir(parents=True)
noise = np.random.default_rng(0).integers(0, 8, (2848, 4288, 1), np.uint8)
for path in photos[:LARGE]:
    pixels = np.asarray(Image.open(path).resize((4288, 2848))).clip(0, 247) + noise
    Image.fromarray(pixels).save(folder / "large" / "0" / path.name, quality=90)
for path in photos[:SMALL]:
    (folder / "small" / "0" / path.name).symlink_to(path)

megabytes = np.mean([path.stat().st_size for path in (folder / "large" / "0").iterdir()]) / 1e6
check, features = ours(folder / "large")
for workers in (0, 2):
    peer = seconds(lambda workers=workers: plain(folder / "large", workers))
    print(
        f"{megabytes:.1f} MB JPEGs: {1000 * features / LARGE:.0f} ms each; ImageFolder with "
        f"{workers} workers takes {peer / features:.1f}× as long, or "
        f"{peer / (check + features):.1f}× with our check of the files"
    )
check, features = ours(folder / "small")
peer = min(bare(4), bare(16))
print(
    f"small JPEGs: {1000 * features / SMALL:.1f} ms each, {features / peer:.2f}× the bare forward "
    f"pass, or {(check + features) / peer:.2f}× with the check"
)

rng = np.random.default_rng(0)
for count in (300, 3000):
    for index in range(count):
        path = folder / str(count) / str(index % 2) / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(path)
    tiny = "--backbone", "test_resnet", "--weights", "random", "--size", 160, "--epochs", 1
    _, memory = command(
        "train", "images", folder / str(count), *tiny, "--out", folder / f"r{count}"
    )
    print(
        f"fine-tuning on {count:,} images, {count * 3 * 160**2 / 1e9:.2f} GB "
        f"framed: {memory:.2f} GB"
    )
