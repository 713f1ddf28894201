"""The command on 10,000 stays of hospital A, for 12 steps and 100 paths, beside its paths' bare
matrix products.

forecast_speed.py MODEL   for a twin of PhysioNet 2019's variables.
"""

import sys
import tempfile
import zipfile
from pathlib import Path

import torch
from common import command, physionet, seconds

from secondsite.learners.registry import load

STAYS, STEPS, PATHS = 10_000, 12, 100

with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(physionet("A.zip")) as whole:
    whole.extractall(folder, [name for name in whole.namelist() if name.endswith(".psv")][:STAYS])
    site, out = next(Path(folder).rglob("*.psv")).parent, Path(folder, "out", "forecast.csv")
    options = "--steps", STEPS, "--paths", PATHS, "--device", "cpu", "--out", out
    time, memory = command("forecast", sys.argv[1], site, *options)

network = load(Path(sys.argv[1]), "cpu").network
size = sum(weight.numel() for name, weight in network.named_parameters() if "weight" in name)
rows, weights = torch.randn(20_000, 256), torch.randn(256, size // 256)
bare = seconds(lambda: rows @ weights, 9) * STAYS * STEPS * PATHS / len(rows)
print(f"{time:.0f} s and {memory:.2f} GB; {time / bare:.1f}× one product of all the weights a step")
