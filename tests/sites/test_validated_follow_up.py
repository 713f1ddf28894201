"""`validate` checks the times of follow-up as a site's reader does."""

import numpy as np
import polars as pl
import pytest

import secondsite
from secondsite import InputError

RNG = np.random.default_rng(0)
DEATH = RNG.exponential(90, 400).round() + 1
TABLE = pl.DataFrame({"risk": RNG.random(400), "label": DEATH < 99, "months": DEATH.clip(1, 99)})


def validate(table, follow_up):
    return secondsite.validate(table, follow_up=follow_up, horizon=60, resamples=0)


def test_the_end_of_a_study_is_no_code():
    (counts,) = validate(TABLE, "months").metrics["counts"].values()
    assert counts["patients"] == 400


def test_a_last_contact_must_not_hide_a_later_death():
    table = TABLE.with_columns(
        seen=pl.when("label").then(pl.col("months") - 1).otherwise("months"),
        died=pl.when("label").then("months"),
    )
    with pytest.raises(InputError, match="first"):
        validate(table, ["seen", "died"])
    assert validate(table, ["died", "seen"]).table == validate(TABLE, "months").table
