"""The CPU time of `train regression` with its report, against an earlier checkout's.

regression_speed.py EARLIER [ROWS...]

The cohorts have 600 simulated numbers, of which ten move the risk. The last case is hospital A of
PhysioNet 2019, on which the trees are timed too. Each time is the lesser of two runs.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from common import real_data

COLUMNS, SITES = 600, 50
FOLLOW_UP = 'data = "sites.csv"\nhorizon = "1y"\ntime_unit = "days"\n[columns]\nfollow_up = "days"'


def cohorts(folder, rows):
    rng = np.random.default_rng(rows)
    values = rng.normal(size=(rows, COLUMNS)).round(2)
    table = pl.DataFrame(values, [f"v{at}" for at in range(COLUMNS)])
    effect = values[:, 0] + 0.3 * values[:, 1:10].sum(1)
    table.with_columns(label=1 * (effect + rng.normal(size=rows) > 1)).write_csv(folder / "one.csv")
    yield f"{rows:,} rows", folder / "one.csv"
    event, lost = 1000 * rng.exponential(np.exp(-effect / 2)), rng.uniform(100, 2000, rows)
    ends = {"label": 1 * (event < lost), "days": np.ceil(np.minimum(event, lost))}
    table.with_columns(**ends, site=rng.integers(SITES, size=rows)).write_csv(folder / "sites.csv")
    (folder / "site.toml").write_text(FOLLOW_UP)
    yield f"{rows:,} rows at {SITES} sites, with follow-up", folder / "site.toml"


def cpu_seconds(checkout, learner, site, out):
    words = [sys.executable, "-m", "secondsite", "train", learner, site, "--out", out, "--force"]
    environment, each = os.environ | {"PYTHONPATH": str(Path(checkout) / "src")}, []
    for _ in range(2):
        before = sum(os.times()[2:4])
        subprocess.run(words, env=environment, check=True, capture_output=True)
        each.append(sum(os.times()[2:4]) - before)
    return min(each)


def compare(name, site, out):
    then, now = (cpu_seconds(code, "regression", site, out) for code in (sys.argv[1], HERE))
    print(f"{name}: {now:.1f} s against {then:.1f} s, {then / now:.1f}× as fast", flush=True)


HERE = Path(__file__).parents[1]
with tempfile.TemporaryDirectory() as name:
    run = Path(name) / "run"
    for rows in map(int, sys.argv[2:] or (1000, 5000)):
        for case in cohorts(Path(name), rows):
            compare(*case, run)
    compare("hospital A", hospital := real_data("physionet2019") / "A.zip", run)
    print(f"the trees there: {cpu_seconds(HERE, 'trees', hospital, run):.1f} s")
