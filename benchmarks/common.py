"""What the benchmarks share: the real data, a clock, and a command's time and memory."""

import functools
import json
import logging
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import polars as pl

from secondsite.sites.records.reader import StayReader

sys.path.append(str(Path(__file__).parents[1] / "tests"))  # for the literal references


def physionet(name):
    return real_data("physionet2019") / name


def real_data(name):
    if not os.environ.get("SECONDSITE_DATA"):
        sys.exit("Set SECONDSITE_DATA to the folder of real data; see docs/evidence/README.md.")
    return Path(os.environ["SECONDSITE_DATA"]) / name


def read_site(path):
    return StayReader()(path)[0]


def no_figures():
    """Keep runs quiet, and skip their figures, for a script that reads only their metrics."""
    from secondsite.report import canvas

    logging.disable()
    canvas._svg = lambda *_: b""


def scan_once():
    """Decode each site's photographs only the first time that this process reads the site."""
    from secondsite.sites.photos import reader

    scan = functools.cache(reader.scan_images)
    reader.scan_images = lambda paths: scan(tuple(paths))


def seconds(work, repeats=1):
    """The median wall time."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return sorted(times)[repeats // 2]


def command(*arguments):
    return peak_memory(sys.executable, "-m", "secondsite", *arguments)


def children_cpu():
    """The CPU seconds of the programs that have ended so far, which other load changes little."""
    return sum(os.times()[2:4])


def peak_memory(*arguments):
    """Run a program, and return its wall time and its peak memory in GB."""
    start, words = time.perf_counter(), list(map(str, arguments))
    process = subprocess.Popen(words, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(words)} failed")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 1e9


def resident(process):
    """The bytes in memory of a process and its descendants, on Linux."""
    with suppress(OSError):
        folder = Path(f"/proc/{process}")
        children = " ".join(path.read_text() for path in folder.glob("task/*/children")).split()
        return int((folder / "statm").read_text().split()[1]) * 4096 + sum(map(resident, children))
    return 0


def rahim_site(rahim, folder):
    """A site.toml for Rahim's eyes, with the event of grade 2 and above. `rahim` is its clone."""
    data = Path(rahim).resolve() / "DR and maculopathy 10 classes"
    grades = [0, 1, 1, 2, 2, 3, 3, 4, 4, 4]  # advanced disease counts as proliferative
    rename = [f'"{path.name}" = {grades[int(path.name.split()[0]) - 1]}' for path in data.iterdir()]
    path = Path(folder) / "rahim.toml"
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = [f"data = {json.dumps(str(data))}", 'positive = ">=2"', "[rename]", *sorted(rename)]
    path.write_text("\n".join(lines))
    return path


def rim_one_site(rim_one):
    """The 311 disc crops of RIM-ONE DL's training hospital. `rim_one` is a folder above them."""
    import secondsite

    (data,) = Path(rim_one).glob("**/partitioned_by_hospital/training_set")
    return secondsite.describe_site(data, positive="glaucoma")


def odir_site(odir, folder, name, chosen):
    """A site.toml for the ODIR patients whose id passes `chosen`. `odir` holds full_df.csv."""
    ids = sorted(filter(chosen, set(pl.read_csv(Path(odir) / "full_df.csv")["ID"])))
    path = Path(folder) / f"{name}.toml"
    path.parent.mkdir(parents=True, exist_ok=True)
    data = json.dumps(str(Path(odir).resolve()))
    path.write_text(f'published = "odir-retinopathy"\ndata = {data}\nfilter = {{ ID = {ids} }}\n')
    return path
