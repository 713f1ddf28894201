"""Read a simulated, gzipped `chartevents` of MIMIC-IV, beside only scanning and filtering it.

    python benchmarks/raw_tables.py FOLDER [MILLIONS...]

It writes 10 and 100 million rows by default, into FOLDER, and keeps them for the next run. As in
the demos, about one row in seven has a wanted item, and a quarter of those lie in the first day.
Install DuckDB first.
"""

import os
import sys
import tempfile
import tomllib
from datetime import datetime
from pathlib import Path

import numpy as np
import polars as pl
from common import children_cpu, peak_memory
from isal import igzip

from secondsite.sites.records.linked.databases import shipped_text
from secondsite.sites.records.linked.settings import Measurements

ROWS_IN_A_STAY, STAYS_IN_A_BLOCK = 5000, 200
settings = Measurements(**tomllib.loads(shipped_text("mimic4"))["measurements"][0])
ITEMS = [int(item) for item, *_ in settings.listed_items()]
FIRST_DAY = datetime(2150, 1, 1)
READ = "from secondsite.sites.records.reader import StayReader; StayReader()(folder)"
PROGRAMS = {
    "secondsite": READ,
    "secondsite, from its cache": READ,
    "polars": (
        "import polars as pl; pl.scan_csv(file).filter(pl.col('itemid').is_in(items))"
        ".select('stay_id', 'charttime', 'itemid', 'valuenum').collect(engine='streaming')"
    ),
    "DuckDB": (
        "import duckdb; duckdb.execute(f'CREATE TABLE kept AS SELECT stay_id, charttime, itemid, "
        "valuenum FROM read_csv(?) WHERE itemid IN {tuple(items)}', [file])"
    ),
}


def block(rng):
    """The rows of 200 stays, without their ids."""
    count = ROWS_IN_A_STAY * STAYS_IN_A_BLOCK
    item = np.where(
        rng.random(count) < 1 / 7, rng.choice(ITEMS, count), rng.integers(226000, 228000, count)
    )
    usual = pl.col("itemid").replace_strict({223761: 95, 223762: 35, 220339: 5}, default=70)
    time = pl.lit(FIRST_DAY) + pl.duration(minutes="minute")
    rows = pl.DataFrame(
        {
            "itemid": item,
            "minute": rng.integers(0, 96 * 60, count),
            "noise": rng.integers(0, 6, count),
        }
    ).with_columns(time=time.dt.to_string("%Y-%m-%d %H:%M:%S"), number=usual + pl.col("noise"))
    worded = pl.col("itemid") >= 227000
    return rows.select(
        caregiver_id=pl.col("minute") * 7,
        charttime="time",
        storetime="time",
        itemid="itemid",
        value=pl.when(worded)
        .then(pl.lit("Clear, no distress"))
        .otherwise(pl.col("number").cast(str)),
        valuenum=pl.when(~worded).then("number"),
        valueuom=pl.when(~worded).then(pl.lit("mmHg")),
        warning=0,
    )


def write(folder, millions):
    folder.mkdir(parents=True)
    ids = np.arange(millions * STAYS_IN_A_BLOCK) + 30_000_000
    stays = pl.DataFrame(
        {"subject_id": ids - 20_000_000, "hadm_id": ids - 10_000_000, "stay_id": ids}
    )
    stays.with_columns(intime=FIRST_DAY, outtime=datetime(2150, 1, 5)).write_csv(
        folder / "icustays.csv"
    )
    stays.select("hadm_id", hospital_expire_flag=pl.col("stay_id") % 2).write_csv(
        folder / "admissions.csv"
    )
    patients = stays.select("subject_id", gender=pl.lit("F"), anchor_age=60, anchor_year=2150)
    pl.concat([patients[:-1], patients[-1:].with_columns(gender=pl.lit("M"))]).write_csv(
        folder / "patients.csv"
    )
    rows = block(np.random.default_rng(0))
    with igzip.open(folder / "chartevents.csv.gz", "wb", 1) as file:
        for index, part in enumerate(stays.iter_slices(STAYS_IN_A_BLOCK)):
            keys = part[np.arange(len(rows)) // ROWS_IN_A_STAY]
            file.write(keys.hstack(rows).write_csv(include_header=not index).encode())
    (folder / "site.toml").write_text('published = "mimic4"\nsimulated = true\n')


for millions in map(int, sys.argv[2:] or (10, 100)):
    if not (folder := Path(sys.argv[1]) / str(millions)).exists():
        write(folder, millions)
    file = str(folder / "chartevents.csv.gz")
    print(f"{millions} million rows, {Path(file).stat().st_size / 1e9:.2f} GB gzipped")
    with tempfile.TemporaryDirectory() as os.environ["SECONDSITE_CACHE"]:
        for name, program in PROGRAMS.items():
            start = children_cpu()
            code = f"folder, file, items = {(str(folder), file, ITEMS)!r}; {program}"
            seconds, memory = peak_memory(sys.executable, "-c", code)
            busy = children_cpu() - start
            print(f"  {name}: {seconds:.1f} s, {busy:.1f} s of CPU, {memory:.2f} GB", flush=True)
