"""Simulated patients, many of whom are lost to follow-up, with each one's true risk."""

import numpy as np
import polars as pl

from secondsite import describe_site

HORIZON = 365.0
HAZARD_RATIOS = {"age": np.exp(0.05), "smoker": np.exp(0.6)}


def patients(count, seed=0, sites=3, competing=False, sicker_leave=False):
    """Return a cohort and its true risk by any day. About 40% are lost before the horizon.

    Both hazards are Weibull's, of one shape, so that the cumulative incidence has a formula.
    """
    rng = np.random.default_rng(seed)
    age, smoker = rng.normal(65, 10, count).round(), rng.random(count) < 0.3
    score = 0.05 * (age - 65) + 0.6 * smoker
    event, other = 0.25 * np.exp(score), competing * 0.2 * np.exp(0.03 * (age - 65))
    ends = HORIZON * (rng.exponential(size=count) / (event + other)) ** (1 / 0.8)
    cause = np.where(rng.random(count) < event / (event + other), 1, 2)
    rate = 0.62 * np.exp(0.8 * score * sicker_leave) * (1 + 0.25 * competing)
    leaves = HORIZON * rng.exponential(size=count) / rate
    table = pl.DataFrame(
        {
            "site": [f"h{at:02}" for at in rng.integers(sites, size=count)],
            "age": age,
            "smoker": smoker.astype(int),
            "follow_up": np.minimum(ends, leaves),
            "label": np.where(ends <= leaves, cause, 0),
        }
    )

    def risk(day=HORIZON):
        return event / (event + other) * -np.expm1(-(event + other) * (day / HORIZON) ** 0.8)

    return table, risk


def entrants(count, seed=0, smokers_later=False, **options):
    """Return those who enter before any event, with their true risks, and everybody's mean."""
    table, risk = patients(count, seed, **options)
    rng = np.random.default_rng(seed + 1)
    share = rng.random(count) ** np.where(table["smoker"] * smokers_later, 0.5, 1)
    table = table.with_columns(entry=(375 * share - 75).clip(min=0), risk=risk())
    return table.filter(pl.col("entry") < pl.col("follow_up")).drop("site"), risk().mean()


def site(table, **settings):
    competing = {"competing": 2} if (table["label"] == 2).any() else {}
    return describe_site(table, **{"horizon": HORIZON, "time_unit": "days"} | competing | settings)
