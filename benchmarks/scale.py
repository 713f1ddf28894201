"""Train for one epoch on 400,000 simulated stays and predict them, against 40,000."""

import os
import tempfile
from pathlib import Path

from common import command


def measured(what, *arguments):
    """Its CPU time, which other work on the machine changes less than the wall time."""
    before = os.times()
    seconds, memory = command(*arguments)
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    print(f"  {what}: {seconds:.0f} s, {cpu:.0f} s of CPU, {memory:.2f} GB", flush=True)
    return cpu


with tempfile.TemporaryDirectory() as name:
    os.environ["SECONDSITE_CACHE"] = str(Path(name) / "cache")
    totals = []
    for stays in (40_000, 400_000):
        folder = Path(name) / str(stays)
        command("simulate", folder, "--stays", stays)
        site, run = folder / "north", folder / "run"
        size = sum(path.stat().st_size for path in site.iterdir()) / 1e9
        print(f"{stays:,} stays, {size:.2f} GB of CSV", flush=True)
        trained = measured("train", "train", "twin", site, "--epochs", 1, "--out", run)
        totals.append(
            trained + measured("predict", "predict", run, site, "--out", folder / "p.csv")
        )
    print(f"{totals[1] / totals[0]:.1f}× the CPU time")
