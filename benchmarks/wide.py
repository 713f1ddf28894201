"""Train on 800 rows of many variables, and measure the time, the memory and the longest silence.

wide.py [LEARNER...]

The memory is the peak of all a command's processes together, on Linux. A silence is a time in which
the command prints nothing, with its output going to a log.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from common import resident

ROWS = 800
# Each has its learner, the steps in a stay and the variables.
CASES = [
    ("twin", 10, 500),
    ("twin", 10, 2000),
    ("twin", 1, 2000),
    ("trees", 10, 2000),
    ("regression", 1, 660),
]


def table(steps, variables):
    """Independent normal values, of which the first moves the risk. One step makes a cohort."""
    rng, row = np.random.default_rng(0), np.arange(ROWS)
    values = rng.normal(size=(ROWS, variables)).round(2)
    label = (values[:, 0] + rng.normal(size=ROWS) > 1).astype(int)
    roles = {"id": row // steps, "label": label} | ({"time": row % steps} if steps > 1 else {})
    return pl.DataFrame(values, [f"v{at}" for at in range(variables)]).with_columns(**roles)


def measured(words, log):
    before, start = os.times(), time.perf_counter()
    spoke, size, silence, peak = start, 0, 0.0, 0
    with log.open("wb") as file, subprocess.Popen(words, stdout=file, stderr=file) as running:
        while running.poll() is None:
            now, peak = time.perf_counter(), max(peak, resident(running.pid))
            silence = max(silence, now - spoke)
            if size < (size := log.stat().st_size):
                spoke = now
            time.sleep(0.02)
    if running.returncode:
        sys.exit(log.read_text())
    cpu = sum(os.times()[2:4]) - sum(before[2:4])
    return (
        f"{time.perf_counter() - start:.0f} s, {cpu:.0f} s of CPU, {peak / 1e9:.2f} GB, "
        f"silent for at most {silence:.0f} s"
    )


for learner, steps, variables in CASES:
    if learner in (sys.argv[1:] or [learner]):
        with tempfile.TemporaryDirectory() as name:
            table(steps, variables).write_csv(site := Path(name) / "wide.csv")
            words = ["-m", "secondsite", "train", learner, site, "--out", Path(name) / "run"]
            found = measured([sys.executable, *words], Path(name) / "log")
        print(f"{learner}, {steps} step(s), {variables:,} variables: {found}", flush=True)
