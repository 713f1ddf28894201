"""Treatment effects at simulated hospitals, against the simulator's truth.

effects.py [SEED...]   trains on north and south, recalibrates at east, and asks of other patients
there. With a confounding of 1, doctors treat by the hidden severity, which is hidden confounding.
"""

import logging
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import common  # noqa: F401
import numpy as np
import truth

import secondsite
from secondsite.datasets.simulated_stays import (
    EFFECTS,
    ONSET_SEVERITY,
    VARIABLES,
    WARNING_HOURS,
)

STAYS, PLANNED, AT, STEPS = 5000, 2000, 8, 6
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
        vitals = {name: c.values[stay, end, list(VARIABLES).index(name)] for name in ("HR", "MAP")}
        return vitals | {"risk": (end >= c.onset[stay] - WARNING_HOURS) * 1.0}

    given, withheld = (outcomes(truth.replay(hospital, noise, AT, plan)) for plan in plans)
    doses = cohort.treatments[stay, AT - 1 : end, list(EFFECTS).index(treatment)].sum(1)
    for name, usual in outcomes(cohort).items():
        twin = found.filter(variable=name)["difference"].to_numpy()[well].mean()
        naive = STEPS * np.polyfit(doses[well], usual[well], 1)[0]
        true = (given[name] - withheld[name])[well].mean()
        print(f"  {treatment} on {name}: true {true:.3f}, twin {twin:.3f}, naive {naive:.3f}")


def counterfactual(model, hospital, noise, cohort):
    """The RMSE of HR of the counterfactual and of the what-if, against the simulator's replay."""
    plan = truth.plan(STEPS, antibiotic=1)
    other, errors = truth.replay(hospital, noise, AT, plan), []
    for replayed in (True, False):
        options = {"steps": STEPS, "at": AT, "plan": plan, "counterfactual": replayed}
        found = secondsite.forecast(model, truth.site(cohort), **options).forecast
        heart = truth.beside(found, other).filter(variable="HR")
        errors.append(((heart["mean"] - heart["truth"]) ** 2).mean() ** 0.5)
    print("  RMSE of HR: counterfactual {:.2f}, what-if {:.2f}".format(*errors))


def planner(model, hospital, noise, cohort, out):
    """Among stays yet to have the event: its rate within 12 hours, and the doses of the 6."""
    well = np.flatnonzero(cohort.onset >= AT)
    outcomes = {"usual care": cohort, "none": truth.replay(hospital, noise, AT, truth.plan(STEPS))}
    for budget in (2, 4):
        options = {"at": AT, "steps": STEPS, "budget": budget, "force": True}
        plan = secondsite.plan(model, truth.site(cohort), out, **options).plan
        outcomes[f"budget {budget}"] = truth.replay(hospital, noise, AT, plan)
    for name, outcome in outcomes.items():
        events = (outcome.severity[well, AT : AT + 12].max(1) > ONSET_SEVERITY).mean()
        doses = outcome.treatments[well, AT - 1 : AT - 1 + STEPS].sum((1, 2)).mean()
        print(f"  {name}: {events:.2%} have the event, with {doses:.2f} doses")


def run(confounding, seed, folder):
    hospitals = [
        replace(h, confounding=confounding) for h in (truth.NORTH, truth.SOUTH, truth.EAST)
    ]
    north, south, east = (
        truth.site(truth.cohort(h, STAYS, [seed, n])[1], h.name) for n, h in enumerate(hospitals)
    )
    model = secondsite.train_twin([north, south], folder / "run", seed=seed, resamples=0).model
    model = secondsite.recalibrate(model, east, folder / "east", resamples=0).model
    asked = model, hospitals[2], *truth.cohort(hospitals[2], STAYS, [seed, 3])
    print(f"Simulated, seed {seed}, confounding {confounding}")
    for treatment in EFFECTS:
        effect(*asked, treatment)
    if not confounding:
        counterfactual(*asked)
        planner(
            model, hospitals[2], *truth.cohort(hospitals[2], PLANNED, [seed, 4]), folder / "plans"
        )


for confounding in (0, 1):
    for seed in map(int, sys.argv[1:] or "0"):
        with tempfile.TemporaryDirectory() as folder:
            run(confounding, seed, Path(folder))
