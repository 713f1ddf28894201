"""Treatment effects at simulated hospitals, against the simulator's truth.

effects.py [SEED...]   trains on north and south, and asks of east. With a hunch of 1, doctors treat
by the hidden severity, which breaks the assumption of no hidden confounding.
"""

import logging
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import common  # noqa: F401
import numpy as np
import polars as pl
import truth

import secondsite
from secondsite.data.simulator import EFFECTS, MEASURES, ONSET_SEVERITY, WARNING_HOURS

STAYS, AT, STEPS = 5000, 8, 6
logging.disable(logging.WARNING)


def effect(model, hospital, noise, cohort, treatment):
    """Of six doses against none: the truth, the twin's estimate, and the naive one."""
    plans = truth.plan(STEPS, **{treatment: 1}), truth.plan(STEPS)
    found = secondsite.forecast(
        model, truth.site(cohort), steps=STEPS, at=AT, plan=plans[0], against=plans[1]
    ).forecast.filter(step=STEPS)
    end, stay = AT - 1 + STEPS, truth.stay_numbers(found.filter(variable="risk")["id"])
    well = cohort.onset[stay] >= AT  # the event has not happened at the origin

    def outcomes(c):
        vitals = {name: c.values[stay, end, list(MEASURES).index(name)] for name in ("HR", "MAP")}
        return vitals | {"risk": (end >= c.onset[stay] - WARNING_HOURS) * 1.0}

    given, withheld = (outcomes(truth.replay(hospital, noise, AT, plan)) for plan in plans)
    doses = cohort.treatments[stay, AT - 1 : end, list(EFFECTS).index(treatment)].sum(1)
    for name, usual in outcomes(cohort).items():
        twin = found.filter(variable=name)["difference"].to_numpy()[well].mean()
        naive = STEPS * np.polyfit(doses[well], usual[well], 1)[0]
        yield f"{treatment} on {name}", (given[name] - withheld[name])[well].mean(), twin, naive


def counterfactual(model, hospital, noise, cohort):
    """The RMSE of HR against the same luck: of the counterfactual, and of the what-if."""
    plan = truth.plan(STEPS, antibiotic=1)
    other, errors = truth.replay(hospital, noise, AT, plan), []
    for replayed in (True, False):
        options = {"steps": STEPS, "at": AT, "plan": plan, "counterfactual": replayed}
        found = secondsite.forecast(model, truth.site(cohort), **options).forecast
        heart = truth.beside(found, other).filter(variable="HR")
        errors.append(((heart["mean"] - heart["truth"]) ** 2).mean() ** 0.5)
    return "HR's RMSE: -, counterfactual, what-if", 0.0, *errors


def planner(model, hospital, noise, cohort, out):
    """The budget is usual care's mean use, rounded down. Only stays yet to have the event count."""
    cohort_of = np.flatnonzero(cohort.onset >= AT)
    window = np.s_[cohort_of, AT - 1 : AT - 1 + STEPS]
    budget = int(cohort.treatments[window].sum((1, 2)).mean())
    plan = secondsite.plan(model, truth.site(cohort), out, at=AT, steps=STEPS, budget=budget).plan
    runs = [cohort, *(truth.replay(hospital, noise, AT, p) for p in (plan, truth.plan(STEPS)))]
    events = [(c.severity[cohort_of, AT : AT + 12].max(1) > ONSET_SEVERITY).mean() for c in runs]
    yield "events in 12 h: usual, planned, none", *events
    yield "doses: usual, planned, none", *(c.treatments[window].sum((1, 2)).mean() for c in runs)


def run(hunch, seed, folder):
    *inside, east = (replace(h, hunch=hunch) for h in (truth.NORTH, truth.SOUTH, truth.EAST))
    sites = [truth.site(truth.cohort(h, STAYS, [seed, n])[1], h.name) for n, h in enumerate(inside)]
    model = secondsite.train_twin(sites, folder / "run", seed=seed, resamples=0).model
    asked = model, east, *truth.cohort(east, 3000, [seed, 2])
    for treatment in EFFECTS:
        yield from effect(*asked, treatment)
    yield counterfactual(*asked)
    yield from planner(*asked, folder / "plans")


for seed in map(int, sys.argv[1:] or "0"):
    for hunch in (0, 1):
        with tempfile.TemporaryDirectory() as folder:
            rows = list(run(hunch, seed, Path(folder)))
        with pl.Config(float_precision=3, fmt_str_lengths=50):
            table = pl.DataFrame(rows, ["simulated", "truth", "twin", "naive"], orient="row")
            print(f"seed {seed}, hunch {hunch}", table, flush=True)
