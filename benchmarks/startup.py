"""The CPU time of small commands, as a ratio to importing the libraries that they cannot avoid.

Give `inspect`, `predict` or `validate` as arguments to time only those.
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

REPEATS = 5
FILES = Path(__file__).parents[1] / "tests" / "release" / "version1"
TABLES, TORCH = "import numpy, polars", "import numpy, polars, torch"
REPORTS = "import numpy, polars, matplotlib.figure"  # a report has figures


def cpu_seconds(*arguments):
    """Run Python with these arguments, and return the CPU time of all its threads."""
    words = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(words)} failed")
    return usage.ru_utime + usage.ru_stime


def compare(name, peer, *arguments):
    """Run the command and its peer in turn. The first run fills the caches, and does not count."""
    runs = [
        (cpu_seconds("-m", "secondsite", *arguments), cpu_seconds("-c", peer))
        for _ in range(1 + REPEATS)
    ]
    ours, theirs = map(median, zip(*runs[1:], strict=True))
    print(f"{name}: {ours:.2f} s, {ours / theirs:.1f}× `{peer}` ({theirs:.2f} s)", flush=True)


os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
wanted = sys.argv[1:] or ["inspect", "predict", "validate"]
compare("--help", TABLES, "--help")
with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    if "inspect" in wanted:
        compare("inspect, the release's site", TABLES, "inspect", FILES / "site.toml")
        for stays in (100, 1500):
            cpu_seconds("-m", "secondsite", "simulate", folder, "--stays", stays, "--force")
            north, south = folder / "north", folder / "south"
            compare(f"inspect, {stays:,} stays", TABLES, "inspect", north)
            compare(f"inspect, two sites of {stays:,} stays", TABLES, "inspect", north, south)
    if "predict" in wanted:
        out = "--out", folder / "risks.csv", "--force"
        head = FILES / "pruned-head.safetensors", FILES / "features.npz"
        twin = FILES / "twin.safetensors", FILES / "site.toml"
        compare("predict, a bare head", TABLES, "predict", *head, *out)
        compare("predict, a twin", TORCH, "predict", *twin, *out)
    if "validate" in wanted:
        out = "--out", folder / "report", "--force"
        draw = random.Random(0).random
        risks = [draw() for _ in range(500)]
        rows = "".join(f"{int(draw() < risk)},{risk}\n" for risk in risks)
        (folder / "table.csv").write_text(f"label,risk\n{rows}")
        compare("validate, 500 rows", REPORTS, "validate", folder / "table.csv", *out)
