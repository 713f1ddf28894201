"""What the default image model costs: training's time, and memory.

    python benchmarks/fundus_cost.py [training] [memory]

The 10,000 pictures of `memory` are simulated, and the backbone skips its blocks for them, which
leaves their features as large.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from common import children_cpu, command, peak_memory, real_data
from PIL import Image

scratch = tempfile.TemporaryDirectory()
folder, idrid = Path(scratch.name), real_data("fundus/idrid")


def training():
    """The whole command on a third of IDRiD with an empty cache, beside the anchored head."""
    pl.read_csv(idrid / "labels.csv")[::3].write_csv(folder / "third.csv")
    site = folder / "third.toml"
    site.write_text(f'data = "third.csv"\nimages = {json.dumps(str(idrid))}\n')
    for name, options in (("default", ()), ("anchored", ("--fisher", 100))):
        os.environ["SECONDSITE_CACHE"] = str(cache := folder / f"cache-{name}")
        words = "train", "images", site, "--positive", ">=2", *options, "--out", folder / name
        start = children_cpu()
        cost, size = command(*words), sum(file.stat().st_size for file in cache.iterdir())
        print(
            name,
            f"{children_cpu() - start:.0f} s of CPU,",
            "{:.0f} s, {:.2f} GB".format(*cost),
            f"and a cache of {size / 1e6:.0f} MB",
        )


def memory():
    rng = np.random.default_rng(0)
    for index in range(10_000):
        path = folder / "many" / str(index % 2) / f"simulated-{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(30, 256, (16, 16, 3), np.uint8)).save(path)
    os.environ["SECONDSITE_CACHE"] = str(cache := folder / "cache-many")
    code = (
        "import sys, secondsite; from secondsite.learners.images.network import ImageNetwork;"
        "ImageNetwork._block = lambda self, index, tokens: tokens;"
        "secondsite.train_images(*sys.argv[1:])"
    )
    cost = peak_memory(sys.executable, "-c", code, folder / "many", folder / "many-run")
    size = sum(file.stat().st_size for file in cache.iterdir())
    print("10,000 images: {:.0f} s, {:.2f} GB".format(*cost), f"and a cache of {size / 1e9:.1f} GB")


for part in sys.argv[1:] or ("training", "memory"):
    globals()[part]()
