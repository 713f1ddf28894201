"""Small inputs for the tests."""

import zipfile

import numpy as np
import polars as pl

from secondsite.data.stays import Stays, offsets_of

NAN = float("nan")


def make_stays(*stays, variables=("HR",), labels=None, treatments=()):
    """Each stay is a list of rows, or of single values for one variable."""
    rows = [np.array(stay, np.float32).reshape(len(stay), -1) for stay in stays]
    ids = pl.Series([f"s{index}" for index in range(len(rows))])
    time = np.concatenate([np.arange(1, len(stay) + 1) for stay in rows])
    return Stays(
        ids,
        ids,
        offsets_of(np.array([len(stay) for stay in rows])),
        time,
        np.zeros(len(time), np.float32) if labels is None else np.array(labels, np.float32),
        np.concatenate(rows),
        tuple(variables),
        frozenset(treatments),
    )


def records(site):
    """The table of a simulated hospital."""
    return pl.read_csv(site / "simulated_stays.csv", infer_schema_length=None)


def first_stays(frame, count):
    return frame.filter(pl.col("id").is_in(frame["id"].unique().sort().head(count).to_list()))


def write(path, content):
    if isinstance(content, pl.DataFrame):
        content = content.write_csv()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path
