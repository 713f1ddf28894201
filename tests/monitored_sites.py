"""Simulated patients who come one after another, and the equation that is right until a change."""

from datetime import date

import numpy as np
import polars as pl
from scipy.special import expit

EQUATION = """
simulated = true
intercept = -5.45
[terms]
age = 0.04
"log(creatinine)" = 1.5
male = 0.5
"""


def patients(count, seed, *, per_day=5, since=0, odds=1, slope=1, unit=1, odds_in_men=1):
    """A tenth have the event. The other settings hold from the patient `since` on."""
    rng, later = np.random.default_rng(seed), np.arange(count) >= since
    age, male = rng.normal(65, 15, count).round().clip(18, 105), rng.integers(0, 2, count)
    creatinine = np.exp(rng.normal(0, 0.5, count)).round(2)
    score = 0.04 * (age - 65) + 1.5 * np.log(creatinine) + 0.5 * (male - 0.5)
    change = np.log(odds) + male * np.log(odds_in_men) + (slope - 1) * (score - 0.35)
    days = pl.Series(np.arange(count) // per_day + (date(2020, 1, 1) - date(1970, 1, 1)).days)
    return pl.DataFrame(
        {
            "id": [f"p{number}" for number in range(count)],
            "start": days.cast(pl.Int32).cast(pl.Date),
            "age": age,
            "male": male,
            "creatinine": creatinine * np.where(later, unit, 1),
            "label": (rng.random(count) < expit(-2.6 + score + later * change)).astype(int),
        }
    )
