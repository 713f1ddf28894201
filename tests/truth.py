"""What the simulator knows, to hold a twin's answers against."""

import numpy as np
import polars as pl

import secondsite
from secondsite.datasets.simulated_stays import (
    EFFECTS,
    HOSPITALS,
    VARIABLES,
    Noise,
    run_cohort,
)

NORTH, SOUTH, EAST = HOSPITALS


def cohort(hospital, stays, seed):
    noise = Noise.draw(stays, np.random.default_rng(seed))
    return noise, run_cohort(hospital, noise)


def site(cohort, name="north"):
    return secondsite.describe_site(cohort.records(name), treatments=list(EFFECTS), name=name)


def plan(steps, **doses):
    given = {name: np.full(steps, doses.get(name, 0)) for name in EFFECTS}
    return pl.DataFrame({"step": np.arange(steps) + 1, **given})


def stay_numbers(ids):
    return ids.str.slice(-6).cast(int).to_numpy() - 1


def replay(hospital, noise, at, table):
    """The same patients with the same random draws, under a plan's table from the hour `at` on."""
    doses = np.full(noise.treating.shape, np.nan)
    stays = stay_numbers(table["id"]) if "id" in table else slice(None)
    given = table.select(pl.col(list(EFFECTS)).cast(float, strict=False)).to_numpy()
    doses[stays, at - 2 + table["step"].to_numpy()] = given
    return run_cohort(hospital, noise, doses)


def beside(forecast, cohort):
    """A forecast's rows of measurements, with the true values and whether they were measured."""
    rows = forecast.filter(pl.col("variable").is_in(list(VARIABLES)))
    variable = rows["variable"].replace_strict(list(VARIABLES), range(len(VARIABLES))).to_numpy()
    at = stay_numbers(rows["id"]), (rows["time"] + rows["step"] - 1).to_numpy(), variable
    recorded = at[1] < cohort.lengths[at[0]]
    return rows.with_columns(truth=cohort.values[at], measured=cohort.measured[at] & recorded)
