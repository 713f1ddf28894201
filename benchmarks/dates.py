"""Our parser of dates against polars' and pandas' own inference, and against dateutil.

The first table has the CPU time for a million timestamps in each format that the tests cover, and
the rows that came out wrong or missing. A parser that would take minutes reads only every 200th
row, and its time is scaled up. The second table shows what each parser makes of columns that have
no single right reading.
"""

import time
import warnings
from datetime import datetime

import common  # noqa: F401  (it puts the tests on the path)
import numpy as np
import pandas as pd
import polars as pl
from dateutil.parser import parse
from sites.test_times import FORMS

from secondsite.tables.durations import HOUR_MS
from secondsite.tables.reading import frame_table
from secondsite.tables.times import TimeReader

ROWS, SAMPLE_STEP = 1_000_000, 200
AMBIGUOUS = {
    "day or month first": ["01/02/2024 08:00", "02/03/2024 08:00"],
    "both orders": ["13/02/2024 08:00", "02/13/2024 08:00"],
    "a zone on one row": ["2024-03-31 01:30", "2024-03-31 03:30Z"],
}


def hours(stamps):
    return stamps.dt.epoch("ms").to_numpy() / HOUR_MS


def ours(text):
    return TimeReader().read(frame_table(text.to_frame("t"), "t"), "t")[0].hours


def with_polars(text):
    return hours(text.str.to_datetime(strict=False))


def with_pandas(text):
    stamps = pd.to_datetime(text.to_numpy(), errors="coerce", utc=True)
    return hours(pl.Series(stamps.to_numpy("datetime64[ms]")))


def with_dateutil(text):
    return hours(pl.Series([parse(cell).replace(tzinfo=None) for cell in text]))


PARSERS = {"ours": ours, "polars": with_polars, "pandas": with_pandas, "dateutil": with_dateutil}


def score(parser, text, truth):
    """Describe a parser's speed and faults. pandas may fall back on dateutil, row by row."""
    for step in (SAMPLE_STEP, 1):
        cells, start = text.gather_every(step), time.process_time()
        try:
            found = parser(cells)
        except Exception:  # each library refuses in its own way
            return "refuses"
        seconds = (time.process_time() - start) * step
        if parser is not ours and seconds > 30:
            break
    wrong, missing = np.mean(np.abs(found - truth[::step]) > 1e-6), np.isnan(found).mean()
    faults = [f", {s:.0%} {word}" for s, word in ((wrong, "wrong"), (missing, "missing")) if s]
    return f"{seconds:.1f} s{''.join(faults)}"


def reading(parser, cells):
    try:
        found = parser(pl.Series(cells))
    except Exception:
        return "refuses"
    return " ".join(
        "missing" if np.isnan(h) else time.strftime("%b-%d", time.gmtime(h * 3600)) for h in found
    )


def show(title, cells):
    print(f"{title:24}", *(f"{cell:24}" for cell in cells), flush=True)


warnings.simplefilter("ignore")
# The minutes of one year in order, as a hospital would export them, so the first is in January.
minutes = np.sort(np.random.default_rng(0).integers(365 * 24 * 60, size=ROWS))
stamps = pl.Series(np.datetime64(datetime(2023, 1, 1), "ms") + minutes * 60_000)
show("", PARSERS)
for form in FORMS:
    text = stamps.dt.to_string(form)
    show(form, [score(parser, text, hours(stamps)) for parser in PARSERS.values()])
print()
for name, cells in AMBIGUOUS.items():
    show(name, [reading(parser, cells) for parser in PARSERS.values()])
