"""Train on hospital A in three fragments and score hospital B."""

import json
import sys
import tempfile
from pathlib import Path

from common import command, physionet

out = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp())
a, b = physionet("A.zip"), physionet("B-even.zip")
time, memory = command("train", "twin", a, "--fragments", 3, "--external", b, "--out", out)
print(f"{time:.0f} s, {memory:.2f} GB; the run is in {out}")
sites = json.loads((out / "metrics.json").read_text())["sites"]
for measure in sites["A"]:
    print(f"{measure:28}", *(f"{site[measure]['value']:10.4f}" for site in sites.values()))
