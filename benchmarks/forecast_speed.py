"""The CPU time of forecasting 10,000 stays of hospital A, for 12 steps and 100 paths, beside
another checkout's.

forecast_speed.py CHECKOUT MODEL   for a twin of PhysioNet 2019's variables that both can read.
"""

import sys
import tempfile
import zipfile
from pathlib import Path

import polars as pl
from common import HERE, cpu_of, physionet

STAYS, STEPS, PATHS = 10_000, 12, 100

times, frames = [], []
with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(physionet("A.zip")) as whole:
    whole.extractall(folder, [name for name in whole.namelist() if name.endswith(".psv")][:STAYS])
    site = next(Path(folder).rglob("*.psv")).parent
    for name, checkout in (("other", sys.argv[1]), ("this", HERE)):
        out = Path(folder, name, "forecast.csv")
        options = "--steps", STEPS, "--paths", PATHS, "--device", "cpu", "--out", out
        times.append(cpu_of(checkout, "forecast", sys.argv[2], site, *options))
        frames.append(pl.read_csv(out).select("mean", "lower", "upper").to_numpy())

theirs, ours = frames
differs = abs(ours - theirs) > (theirs[:, 2:] - theirs[:, 1:2]) / 1000
print(f"{times[1]:.0f} CPU-seconds against {times[0]:.0f}, or {times[1] / times[0]:.2f}× the time")
print(f"{differs.mean():.4%} of the numbers differ by over a thousandth of their interval's width")
