"""Time `federate trial --model regression` with 8 nodes, here and in an earlier release.

python benchmarks/eight_nodes.py RELEASE, where RELEASE is the folder that holds that release's src/
"""

import os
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


def trial(tree, sites, out):
    command = [sys.executable, "-m", "secondsite", "federate", "trial", *sites, "--out", out]
    done = subprocess.run(
        [*command, "--model", "regression"],
        env=os.environ | {"PYTHONPATH": str(tree / "src")},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(f"The trial of {tree} failed:\n{done.stderr[-2000:]}")


if len(sys.argv) != 2 or not Path(sys.argv[1], "src", "secondsite").is_dir():
    sys.exit(__doc__)
trees = {"this checkout": Path(__file__).parents[1], "the earlier release": Path(sys.argv[1])}
with tempfile.TemporaryDirectory() as name:
    sites, times = write_sites(Path(name)), []
    for label, tree in trees.items():
        times.append(seconds(partial(trial, tree.resolve(), sites, Path(name, label))))
        print(f"{NODES} nodes, {PATIENTS:,} patients, {label}: {times[-1]:.0f} s", flush=True)
print(f"This checkout is {times[1] / times[0]:.1f} times as fast.")
