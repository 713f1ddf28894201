"""The seven vitals from a sample of the origins at hospital B: a twin against a linear regression.

forecast_accuracy.py MODEL [PATHS]   for a twin of `train twin A.zip --fragments 3`.

The regression reads the last six hours and the running mean of every vital, and is fitted for each
horizon. Each MSE is divided by that of carrying the last value forward, and then averaged.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl
from common import physionet, read_site

from secondsite.forecasting.forecast import ForecastRequest, forecast_stays
from secondsite.learners.registry import load
from secondsite.metrics.forecasts import Forecasts, accuracy

VITALS, HORIZONS = ["HR", "O2Sat", "Temp", "SBP", "MAP", "DBP", "Resp"], [1, 6, 12]
ORIGINS = 50_000


def table(stays):
    rows = np.arange(len(stays.time))
    values = pl.DataFrame(stays.aligned(VITALS, rows), VITALS, orient="row", nan_to_null=True)
    return values.with_columns(stay=stays.stay_of_row)


def history(frame, means):
    """Every vital's last six hours, carried forward, and its running mean. And a constant."""
    columns = [pl.lit(1.0)]
    for name in VITALS:
        last = pl.col(name).forward_fill()
        running = (pl.col(name).cum_sum() / pl.col(name).cum_count()).forward_fill()
        past = [last.shift(hours).fill_null(running) for hours in range(6)]
        columns += [column.over("stay").fill_null(means[name]) for column in (*past, running)]
    return frame.select(c.alias(str(at)) for at, c in enumerate(columns)).to_numpy().astype(float)


def targets(frame, name, ahead):
    """The rows where the vital was measured before and is so many hours on; and both values."""
    later, last = pl.col(name).shift(-ahead), pl.col(name).forward_fill()
    truth, carried = frame.select(truth=later.over("stay"), last=last.over("stay")).to_numpy().T
    rows = np.flatnonzero(~np.isnan(truth + carried))
    return rows, truth[rows].astype(float), carried[rows]


twin, paths = load(Path(sys.argv[1]), "auto"), int(sys.argv[2]) if sys.argv[2:] else 100
train = table(read_site(physionet("A.zip")).parts(twin.card.split_seed)[0])
stays = read_site(physionet("B-even.zip")).data
test, means = table(stays), train.mean().row(0, named=True)
origins = np.sort(np.random.default_rng(0).permutation(len(stays.time))[:ORIGINS])
known, unseen = history(train, means), history(test, means)

request = ForecastRequest(np.empty((max(HORIZONS), len(origins), 0)), None, paths, 0)
wanted = pl.col("variable").is_in(VITALS) & pl.col("step").is_in(HORIZONS)
forecast = pl.concat(p.filter(wanted) for p, _ in forecast_stays(twin, stays, origins, request))
for ahead in HORIZONS:
    print(f"{ahead} h: MSE as a share of the carried value's, twin and regression; coverage; width")
    found = []
    for name in VITALS:
        rows, truth, _ = targets(train, name, ahead)
        weights = np.linalg.lstsq(known[rows], truth)[0]
        rows, truth, carried = targets(test, name, ahead)
        _, places, drawn = np.intersect1d(origins, rows, return_indices=True)
        rows, truth, carried = rows[drawn], truth[drawn], carried[drawn]
        ends = forecast.filter(variable=name, step=ahead)[places].select("mean", "lower", "upper")
        columns = np.stack([truth, carried, *ends.to_numpy().T])[..., None]
        scored = Forecasts([name], stays.stay_of_row[rows], np.full(len(rows), ahead), *columns)
        ours = accuracy(scored.errors(), 1)[name]
        errors = np.array([ours.rmse**2, np.mean((unseen[rows] @ weights - truth) ** 2)])
        found.append([*errors / ours.carried_rmse**2, ours.coverage, ours.width])
        print(f"  {name:6}", *(f"{figure:8.3f}" for figure in found[-1]))
    print("  mean  ", *(f"{figure:8.3f}" for figure in np.mean(found, axis=0)[:3]))
