"""Reading hospital A, against a `pandas.read_csv` loop over the same zip."""

import zipfile

import pandas as pd
from common import physionet, read_site, seconds


def pandas_loop(path):
    with zipfile.ZipFile(path) as archive:
        return [pd.read_csv(archive.open(name), sep="|") for name in archive.namelist()]


path = physionet("A.zip")
ours, peer = seconds(lambda: read_site(path), 3), seconds(lambda: pandas_loop(path))
print(f"secondsite {ours:.2f} s, pandas {peer:.1f} s: {peer / ours:.1f}×")
