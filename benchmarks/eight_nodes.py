"""Time `federate trial --model regression` with 8 nodes.

python benchmarks/eight_nodes.py
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from common import seconds

NODES, PATIENTS = 8, 4000


def write_sites(folder):
    from builders import cohort  # `common` has put tests/ on the path

    for (name,), site in cohort(PATIENTS, NODES).partition_by("site", as_dict=True).items():
        site.drop("site").write_csv(folder / f"{name}.csv")
    return sorted(folder.glob("*.csv"))


def trial(sites, out):
    command = [sys.executable, "-m", "secondsite", "federate", "trial", *sites, "--out", out]
    done = subprocess.run([*command, "--model", "regression"], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"The trial failed:\n{done.stderr[-2000:]}")


with tempfile.TemporaryDirectory() as name:
    taken = seconds(partial(trial, write_sites(Path(name)), Path(name, "run")))
print(f"{NODES} nodes, {PATIENTS:,} patients: {taken:.0f} s")
