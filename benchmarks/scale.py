"""Train for one epoch on 400,000 simulated stays and predict them, against 40,000."""

import os
import tempfile
from pathlib import Path

from common import command

with tempfile.TemporaryDirectory() as name:
    os.environ["SECONDSITE_CACHE"] = str(Path(name) / "cache")
    totals = []
    for stays in (40_000, 400_000):
        folder = Path(name) / str(stays)
        command("simulate", folder, "--stays", stays)
        site, run = folder / "north", folder / "run"
        trained = command("train", "twin", site, "--epochs", 1, "--out", run)
        predicted = command("predict", run, site, "--out", folder / "risks.csv")
        totals.append(trained[0] + predicted[0])
        size = sum(path.stat().st_size for path in site.iterdir()) / 1e9
        print(f"{stays:,} stays, {size:.2f} GB of CSV", flush=True)
        for what, (seconds, memory) in {"train": trained, "predict": predicted}.items():
            print(f"  {what}: {seconds:.0f} s, {memory:.2f} GB", flush=True)
    print(f"{totals[1] / totals[0]:.1f}× the time")
