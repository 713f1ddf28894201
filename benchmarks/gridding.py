"""From a CSV file of simulated events to the grid, against a pandas pivot and resample."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from common import peak_memory

OURS = """
import sys
from secondsite.sites.records.reader import StayReader
StayReader()(sys.argv[1])
"""
# A pivot of all the events at once needs more than 24 GB, so pandas takes 4,000 stays at a time.
PANDAS = """
import sys, pandas as pd
events = pd.read_csv(sys.argv[1], dtype={"id": str}, parse_dates=["time"])
for _, part in events.groupby(pd.factorize(events["id"])[0] // 4000):
    wide = part.pivot_table("value", ["id", "time"], "variable", aggfunc="last")
    by_stay = wide.reset_index("id").groupby("id")[list(wide.columns)]
    by_stay.resample("1h", closed="right", label="right").last()
"""


def write_events(path, count):
    """Stays of two days, with 500 events of 40 variables each, in no order within a stay."""
    rng, names = np.random.default_rng(0), pl.Series([f"variable_{n}" for n in range(40)])
    with path.open("wb") as file:
        for start in range(0, count, 1_000_000):
            stay = np.arange(start, start + 1_000_000) // 500
            minutes = 27_000_000 + 50 * stay + rng.integers(48 * 60, size=len(stay))
            columns = {
                "id": stay,
                "time": pl.Series(minutes * 60_000).cast(pl.Datetime("ms")),
                "variable": names.gather(rng.integers(40, size=len(stay))),
                "value": rng.normal(80, 15, len(stay)).round(1),
            }
            pl.DataFrame(columns).write_csv(file, include_header=not start, datetime_format="%F %T")


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "events.csv"
    for count in (2_000_000, 20_000_000):
        write_events(path, count)
        time, memory = peak_memory(sys.executable, "-c", OURS, path)
        print(
            f"{count:,} events, {path.stat().st_size / 1e6:.0f} MB: {time:.1f} s, {memory:.2f} GB",
            flush=True,
        )
    peer, memory = peak_memory(sys.executable, "-c", PANDAS, path)
    print(f"pandas: {peer:.0f} s, {memory:.1f} GB: {peer / time:.1f}×")
