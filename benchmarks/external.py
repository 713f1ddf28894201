"""Train on hospital A in three fragments and score hospital B, with each learner in turn.

external.py [FOLDER [LEARNER...]]

The memory is the peak of all a command's processes together, since the trees grow in workers.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import physionet, resident

folder = Path(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp())
sites = [physionet("A.zip"), "--fragments", "3", "--external", physionet("B-even.zip")]
times = {}
for learner in sys.argv[2:] or ["twin", "trees", "regression"]:
    words = [
        sys.executable,
        "-m",
        "secondsite",
        "train",
        learner,
        *sites,
        "--out",
        folder / learner,
    ]
    start, peak = time.perf_counter(), 0
    with subprocess.Popen(words, stdout=subprocess.DEVNULL) as running:
        while running.poll() is None:
            peak = max(peak, resident(running.pid))
            time.sleep(0.1)
    if running.returncode:
        sys.exit(f"train {learner} failed")
    times[learner] = time.perf_counter() - start
    first = next(iter(times))
    ratio = f"{times[learner] / times[first]:.2f}× the {first}"
    print(f"{learner}: {times[learner]:.0f} s, {ratio}, {peak / 1e9:.2f} GB")
    for name, site in json.loads((folder / learner / "metrics.json").read_text())["sites"].items():
        print(f"  {name}:", *(f"{k} {site[k]['value']:.3f}" for k in ("auroc", "utility", "slope")))
print(f"The runs are in {folder}")
