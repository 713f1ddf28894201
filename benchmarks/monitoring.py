"""Updating as outcomes arrive, and the alarms of `monitor`.

monitoring.py [stroke] [right] [alarms] [speed]

`stroke` leaves out each country of the International Stroke Trial that has 300 patients or more,
and monitors the regression there in order of randomisation, with outcomes after six months. It also
recalibrates from a count of the first half's deaths, and scores the second half.
`right` gives the rise in log loss at simulated sites where the model is already right.
`alarms` gives how often, and after how many patients, a simulated change raises an alarm.
`speed` times the command on simulated patients, beside a monthly refit in scikit-learn.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from common import children_cpu, command, no_figures, peak_memory
from monitored_sites import EQUATION, patients
from sklearn.metrics import log_loss
from stroke import BASELINE, trial

import secondsite
from secondsite.calibration.dynamic import Posterior
from secondsite.progress import hide_progress

MONTHS = ["sty", "lut", "mar", "kwi", "maj", "cze", "lip", "sie", "wrz", "pa", "lis", "gru"]
RUNS, CHANGE_AT = 400, 2500


def off(rows, risk):
    return abs(np.log(rows["label"].sum() / rows[risk].sum()))


def stroke():
    month = pl.col("RDATE").str.extract(f"^({'|'.join(MONTHS)})")
    number = month.replace_strict({name: at for at, name in enumerate(MONTHS, 1)})
    start = pl.date(1900 + pl.col("RDATE").str.slice(-2).cast(int), number, 15)
    rows = trial("COUNTRY", *BASELINE, start.alias("start")).drop_nulls("label")
    found = []
    for (country,), here in rows.filter(pl.len().over("site") >= 300).group_by("site"):
        others = rows.filter(pl.col("site") != country).drop("site", "start")
        model = secondsite.train_regression(others, resamples=0)
        here = here.drop("site").sort("start")
        risks = secondsite.monitor(model, here, delay="6mo").predictions
        early, late = here[: len(here) // 2], here[len(here) // 2 :]
        count = {"events": early["label"].sum(), "patients": len(early)}
        counted = secondsite.recalibrate(model, late, **count).predictions
        both = "original_risk", "risk"
        losses = [log_loss(risks["label"], risks[name]) for name in both]
        found.append([*(off(each, name) for each in (risks, counted) for name in both), *losses])
        print(f"{country:>5} {len(here):5}", *(f"{x:.3f}" for x in found[-1]), flush=True)
    print("|log O/E| before and after monitoring, before and after a count; log loss before, after")
    print("mean ", *(f"{x:.4f}" for x in np.mean(found, 0)))
    print("worst", *(f"{x:.4f}" for x in np.max(found, 0)))
    print("The log loss fell in", sum(one[5] < one[4] for one in found), "of", len(found))


def right():
    for years in (1, 5):
        rises = []
        for seed in range(RUNS // 4):
            rows = patients(2000, seed, per_day=2000 / 365 / years)
            risks = secondsite.monitor(MODEL, rows, delay="30d").predictions
            before, after = (log_loss(risks["label"], risks[n]) for n in ("original_risk", "risk"))
            rises.append(after / before - 1)
        under = np.mean(np.less(rises, 0.005))
        print(f"over {years} year(s): mean rise {np.mean(rises):.2%}, under 0.5% in {under:.1%}")


def alarms():
    """The delay counts the patients whose outcomes were known by the alarm, from the change on."""
    Posterior.updated = lambda posterior, *_: posterior  # it is slow, and no alarm depends on it
    for name, settings in {
        "no change": {},
        "no change, odds 1.5 times too low throughout": {"odds": 1.5, "since": 0},
        "no change, odds 5 times too low and a slope of 0.5": {"odds": 5, "slope": 0.5},
    }.items():
        each = (monitored(seed, **settings) for seed in range(RUNS))
        print(
            f"{name}: an alarm in {np.mean([len(found) > 0 for _, found in each]):.1%}", flush=True
        )
    for name, settings in {
        "the odds double": {"odds": 2},
        "the odds double after 1,000": {"odds": 2, "since": 1000},
        "the odds halve": {"odds": 0.5},
        "creatinine changes its unit": {"unit": 88.4},
        "creatinine reads 20% higher": {"unit": 1.2},
        "the risks stop discriminating": {"slope": 0},
        "the odds triple in men": {"odds_in_men": 3},
    }.items():
        delays, named, since = [], [], settings.get("since", CHANGE_AT)
        for seed in range(RUNS):
            rows, found = monitored(seed, **{"since": since} | settings)
            seen = (
                rows["start"].search_sorted(found["date"].str.to_date(), "right").cast(int) - since
            )
            delays.append(min(seen.filter(seen > 0), default=np.inf))
            named += found.filter(seen > 0)["variable"].to_list()[:1]
        share, median = np.mean(np.less_equal(delays, 500)), np.median(delays)
        blamed = (
            pl.Series("variable", named, pl.String).value_counts(sort=True, normalize=True).row(0)
        )
        print(f"{name}: within 500 in {share:.1%}, median {median:.0f}; named {blamed}", flush=True)


def monitored(seed, **settings):
    rows = patients(5000, 1000 + seed, **settings)
    return rows, secondsite.monitor(MODEL, rows, delay=0).alarms


PEER = """
import sys, numpy as np, pandas as pd
from sklearn.linear_model import LogisticRegression
rows = pd.read_csv(sys.argv[1], parse_dates=["start"])
z = -2.6 + 0.04 * (rows.age - 65) + 1.5 * np.log(rows.creatinine) + 0.5 * (rows.male - 0.5)
z, rows["risk"] = z.to_numpy()[:, None], np.nan
for month, now in rows.groupby(rows.start.dt.to_period("M")).indices.items():
    known = (rows.start + pd.Timedelta("30D") < month.start_time).to_numpy()
    if rows.label[known].nunique() == 2:
        fit = LogisticRegression(C=1e6).fit(z[known], rows.label[known])
        rows.loc[now, "risk"] = fit.predict_proba(z[now])[:, 1]
rows.to_csv(sys.argv[2])
"""


def speed():
    for count in (5_000, 100_000, 1_000_000, 2_000_000):
        patients(count, 0, per_day=count / 3650).write_csv(path := FOLDER / "site.csv")
        began = children_cpu()
        options = "--delay", "30d", "--out", FOLDER / "run", "--force"
        wall, memory = command("monitor", MODEL, path, *options)
        ours = children_cpu() - began
        peak_memory(sys.executable, "-c", PEER, path, FOLDER / "peer.csv")
        peer = children_cpu() - began - ours
        print(
            f"{count:,}: {wall:.1f} s, {ours:.1f} s of CPU, {memory:.2f} GB; the peer {peer:.1f} s"
        )


if __name__ == "__main__":
    no_figures()
    with tempfile.TemporaryDirectory() as folder, hide_progress():
        FOLDER = Path(folder)
        (MODEL := FOLDER / "equation.toml").write_text(EQUATION)
        for part in sys.argv[1:] or ("stroke", "right", "speed", "alarms"):
            globals()[part]()
