"""What the default image model costs, and what bfloat16 changes.

python benchmarks/fundus_cost.py speed | precision RAHIM [BACKBONE]
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from common import command, no_figures, peak_memory, rahim_site, real_data
from sklearn.metrics import roc_auc_score

import secondsite

scratch = tempfile.TemporaryDirectory()
folder, idrid = Path(scratch.name), real_data("fundus/idrid")

# The peers only compute: they check no file, flag nothing, and write no risks and no report.
TIMM = """
import sys, timm, torch
from torchvision import datasets, transforms as t
vit = timm.create_model("vit_small_patch14_dinov2", img_size=336, depth=9).eval()
images = datasets.ImageFolder(sys.argv[1], t.Compose([t.Resize((336, 336)), t.ToTensor()]),
                              allow_empty=True)
with torch.inference_mode():
    for x, _ in torch.utils.data.DataLoader(images, 4):
        vit.forward_features(x).mean(1)
"""
ONNX_RUNTIME = """
import sys, pathlib, numpy, onnxruntime
from PIL import Image
session = onnxruntime.InferenceSession(sys.argv[2])
for path in pathlib.Path(sys.argv[1]).glob("images/*"):
    session.run(None, {"image": numpy.asarray(Image.open(path).resize((336, 336)))[None]})
"""


def speed():
    """Whole commands on IDRiD, each with an empty cache, beside two programs that run the same
    nine blocks in float32."""

    def cold(*words):
        os.environ["SECONDSITE_CACHE"] = cache = tempfile.mkdtemp(dir=folder)
        return *command(*words), sum(file.stat().st_size for file in Path(cache).iterdir()) / 1e6

    training = "train", "images", idrid, "--positive", ">=2", "--out"
    costs = {"train images": cold(*training, folder / "run")}
    costs["predict"] = cold("predict", folder / "run", idrid, "--out", folder / "risks.csv")
    os.environ["SECONDSITE_FLOAT32"] = "1"
    costs["train images in float32"] = cold(*training, folder / "float32")
    del os.environ["SECONDSITE_FLOAT32"]
    onnx = secondsite.export(folder / "run", folder / "model.onnx").path
    for name, code in (("timm", TIMM), ("ONNX Runtime", ONNX_RUNTIME)):
        costs[name] = *peak_memory(sys.executable, "-c", code, idrid, onnx), 0
    for name, (seconds, memory, cache) in costs.items():
        ratios = (f"{seconds / costs[key][0]:.2f}× {key}" for key in ("train images", "predict"))
        print(name, f"{seconds:.0f} s, {memory:.2f} GB, cache {cache:.0f} MB", *ratios, sep=" | ")


def precision(rahim, backbone=None):
    """A model from IDRiD at Rahim: scored in both precisions, and trained in both."""
    no_figures()
    away, found = rahim_site(rahim, folder), {}
    for trained, scored in (("", ""), ("", "1"), ("1", "1")):
        os.environ["SECONDSITE_FLOAT32"] = trained
        run = secondsite.train_images(idrid, positive=">=2", backbone=backbone, frozen=True)
        os.environ["SECONDSITE_FLOAT32"] = scored
        rows = secondsite.predict(run, {"idrid": idrid, "rahim": away}).predictions
        risks, there = rows["risk"].to_numpy(), rows.filter(site="rahim")
        gaps = np.abs(risks - found.setdefault("bfloat16", risks))
        print(
            json.dumps({"trained in float32": bool(trained), "scored in float32": bool(scored)}),
            f"AUROC {roc_auc_score(there['label'], there['risk']):.4f}",
            f"largest gap in risk {gaps.max():.4f}, mean {gaps.mean():.4f}, of {len(gaps)}",
            flush=True,
        )


globals()[sys.argv[1]](*sys.argv[2:])
