"""Kill a training run at 20 seeded points, give the same command again, and compare the results.

The points are among the run's changes to its folder, so they fall inside its checkpoints and its
final writing too. Each run is killed at one point after another until it ends, to save time.
"""

import random
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import secondsite

FAULTS = Path(__file__).parents[1] / "tests" / "faults.py"
KILLS = 20

folder = Path(tempfile.mkdtemp())
north, south, _ = secondsite.simulate(folder, stays=250).sites


def run(out, fatal):
    words = ["train", "twin", north, south, "--epochs", 3, "--resamples", 0, "--out", folder / out]
    return subprocess.run([sys.executable, *map(str, [FAULTS, fatal, *words])], capture_output=True)


def results(out):
    files = (path for path in (folder / out).rglob("*") if path.is_file())
    return {path.relative_to(folder / out): path.read_bytes() for path in files}


changes, rng, kills, runs = int(run("whole", 0).stdout.split()[-1]), random.Random(0), 0, 0
while kills < KILLS:
    out, runs = str(runs), runs + 1
    while (done := run(out, rng.randint(1, changes // 2) if kills < KILLS else 0)).returncode < 0:
        assert done.returncode == -signal.SIGKILL
        kills += 1
    ours, whole = results(out), results("whole")
    differing = [str(name) for name in whole if ours.get(name) != whole[name]]
    left = [str(name) for name in ours.keys() - whole.keys()]
    print(f"run {runs}: status {done.returncode}; differing: {differing}; left over: {left}")
print(f"{kills} kills in {runs} runs, each of {changes} changes when unbroken")
