"""Infusions and ventilator settings in the demos: the hours that count as none, and their forecast.

rates.py   reads whole stays. An hour is a running one if it has a value above 0, or lies between
such a value and the next within a day. It then trains a default twin on the first day of the eICU
demo, and compares the rates that it forecasts under usual care with those that followed.
"""

import logging
import tomllib
from itertools import pairwise

import common
import numpy as np

import secondsite

logging.disable(logging.WARNING)
NAMES, DAY = ["Norepinephrine", "PEEP"], 24


def whole_stays(database, *, as_rates):
    settings = tomllib.loads(secondsite.describe(common.real_data(f"raw/{database}")))
    for key in ("at", "length", "oldest", "rename"):
        settings.pop(key, None)
    for key in ("units", "ranges", "rates"):
        settings[key] = {name: settings[key][name] for name in NAMES if as_rates or key != "rates"}
    tables = [t for t in settings["measurements"] if t["variables"].keys() & set(NAMES)]
    settings |= {"measurements": tables, "predictors": NAMES}
    return common.read_site(secondsite.describe_site(**settings)).data


def values(stays, name):
    return stays.column(stays.columns([name])[0])


def hours_as_none(database):
    charted, held = (whole_stays(database, as_rates=as_rates) for as_rates in (False, True))
    stay = charted.stay_of_row
    for name in NAMES:
        before, after = values(charted, name), values(held, name)
        rows, running = np.flatnonzero(~np.isnan(before)), before > 0
        for row, following in pairwise(rows):
            if before[row] > 0 and stay[row] == stay[following] and following - row <= DAY:
                running[row:following] = True
        if hours := running.sum():
            blank, rate = (1 - np.mean(each[running] > 0) for each in (before, after))
            print(
                f"{database}, {name}: of {hours:,} running hours, {blank:.1%} count as none if a "
                f"blank does, and {rate:.1%} as a rate, which runs for "
                f"{np.sum((after > 0) & ~running) / hours:.1%} more after its last charting."
            )


def forecast_rates():
    site = common.real_data("raw/eicu")
    stays, twin = common.read_site(site).data, secondsite.Twin().fit(site)
    ahead = twin.forecast(site, steps=6, at=["4h", "10h", "16h"], paths=40)
    ahead = ahead.join(stays.keys().with_row_index("row"), on=["id", "time"])
    for name in NAMES:
        rates = np.nan_to_num(values(stays, name))
        for step in (2, 6):
            rows, means = ahead.filter(variable=name, step=step).select("row", "mean").to_numpy().T
            rows = rows.astype(int)
            running = (rates[rows] > 0) & (stays.steps_after(rows) >= step - 1)
            now, later = rates[rows[running]].sum(), rates[rows[running] + step - 1].sum()
            print(
                f"{name} at step {step}, from {running.sum()} origins where it runs: forecast "
                f"{means[running].sum() / now:.2f} of the present rate, recorded {later / now:.2f}."
            )


if __name__ == "__main__":
    for database in ("eicu", "mimic3", "mimic4"):
        hours_as_none(database)
    forecast_rates()
