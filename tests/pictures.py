"""Small photographs and networks for the tests."""

import io
import zlib

import numpy as np
import torch
from builders import write
from PIL import Image, ImageDraw, ImageFilter

from secondsite.learners.card import Card
from secondsite.learners.images import build
from secondsite.learners.options import ImageOptions
from secondsite.metrics.sample import Outcome
from secondsite.sites.photos.reader import PhotoReader


def picture(seed=0, size=(12, 8)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def disc_crop(rng, radius=0.3, cup=0.4, colour=(170, 80, 40), centre=(0.5, 0.5), side=96):
    """A drawn optic disc with its cup and vessels. `cup` is a share of the disc's radius, and the
    other lengths are shares of the side."""
    colour, centre, radius = np.array(colour), np.array(centre) * side, radius * side
    image = Image.new("RGB", (side, side), tuple(colour))
    pen = ImageDraw.Draw(image)
    pen.circle(tuple(centre), radius, tuple(colour + np.array([50, 40, 15])))
    pen.circle(tuple(centre), cup * radius, tuple(colour + np.array([55, 90, 60])))
    for angle in rng.uniform(0, 2 * np.pi, 6):
        end = centre + side * np.array([np.cos(angle), np.sin(angle)])
        pen.line([*centre, *end], tuple(colour * (9, 6, 6) // 10), max(1, round(radius / 12)))
    noisy = np.asarray(image.filter(ImageFilter.GaussianBlur(1))) + rng.normal(
        0, 2, (side, side, 3)
    )
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def encoded(image, kind="PNG", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


def write_images(folder, *names):
    """Each has pixels of its own."""
    for name in names:
        write(folder / name, encoded(picture(zlib.crc32(str(folder / name).encode()))))
    return folder


def read_photos(source, positive=None, **options):
    (site,) = PhotoReader(positive, **options)(source)
    return site


def new_network(backbone, weights="random", size=32, outputs=1, preset="default"):
    shape = {"backbone": str(backbone), "weights": weights, "frozen": False, "size": size}
    card = Card(0, Outcome(names=tuple(map(str, range(outputs)))))
    network, _ = build.new_network(card, ImageOptions(preset=preset, **shape))
    torch.nn.init.normal_(network.head.weight, generator=torch.Generator().manual_seed(0))
    return network.eval()


def random_pixels(count=2, size=32):
    generator = torch.Generator().manual_seed(0)
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8, generator=generator)


def unsettle(module, spread=0.1):
    """Move every weight and batch-norm mean off its first value, so that each one matters."""
    generator = torch.Generator().manual_seed(1)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and "running_var" not in name:
            tensor += spread * torch.randn(tensor.shape, generator=generator)
    return module.eval()
