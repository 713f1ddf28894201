"""What the default image model costs: its backbone in each runtime, training's time, and memory.

    python benchmarks/fundus_cost.py RUN [runtimes] [training] [memory]

RUN is a run of the default model. Install OpenVINO first. The 10,000 pictures of `memory` are
simulated, and the backbone skips its blocks for them, which leaves their features as large.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
import torch
from common import children_cpu, command, peak_memory, real_data
from PIL import Image

from secondsite.learners.images import runtime
from secondsite.learners.images.patches import Patches
from secondsite.learners.registry import load

PICTURES = 24
scratch = tempfile.TemporaryDirectory()
folder, idrid = Path(scratch.name), real_data("fundus/idrid")


def runtimes():
    """Each runs on one thread, and they take turns, so that other load slows them alike."""
    import openvino
    from onnxruntime import InferenceSession, SessionOptions, quantization

    torch.set_num_threads(1)
    model = load(Path(sys.argv[1]), "cpu")
    network, start = model.network, time.process_time()
    (exact := folder / "exact.onnx").write_bytes(runtime.as_onnx(network))
    print(f"conversion to ONNX: {time.process_time() - start:.1f} s")
    small, options = folder / "int8.onnx", SessionOptions()
    quantization.quantize_dynamic(exact, small, ["MatMul"], per_channel=True, reduce_range=True)
    options.intra_op_num_threads = 1
    session = InferenceSession(small, options)
    compiled = openvino.compile_model(exact, "CPU", {"INFERENCE_NUM_THREADS": 1})
    backbones = {
        "PyTorch": runtime.in_torch(network),
        "ONNX Runtime": runtime.in_onnx_runtime(network),
        "ONNX Runtime, 8 bits": lambda pixels: session.run(None, {"image": pixels}),
        "OpenVINO": lambda pixels: compiled(pixels).to_tuple(),
    }
    times, risks, pool = {n: [] for n in backbones}, {n: [] for n in backbones}, network.pooling()
    for path in sorted(idrid.glob("images/test*"))[::4][:PICTURES]:
        pixels = network.settings.framing.pixels(path)[None].copy()
        for name, backbone in backbones.items():
            start = time.process_time()
            found = backbone(pixels)
            times[name].append(time.process_time() - start)
            features = network.features(pool(Patches(*map(torch.tensor, found[:3]))))
            risks[name].append(model.card.risks(model.head(features.numpy())))
    for name, own in times.items():
        gap = np.abs(np.subtract(risks[name], risks["PyTorch"])).max()
        ratio = np.median(np.divide(own, times["PyTorch"]))
        print(f"{name}: {1000 * np.median(own):.0f} ms, {ratio:.2f}×; risks within {gap:.1g}")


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


for part in sys.argv[2:] or ("runtimes", "training", "memory"):
    globals()[part]()
