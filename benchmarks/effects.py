"""Treatment effects at simulated hospitals, against the simulator's truth.

effects.py [SEEDS [CONFOUNDING]]   for each of 20 seeds, trains on north and south, recalibrates at
east, and asks of other patients there. With a confounding of 1, doctors treat by the hidden
severity. The first seed's twin also gives counterfactuals and plans.
"""

import logging
import sys
from dataclasses import replace

import common
import numpy as np
import polars as pl
import shortcuts
import truth

import secondsite
from secondsite.datasets.simulated_stays import (
    EFFECTS,
    ONSET_SEVERITY,
    VARIABLES,
    WARNING_HOURS,
)

STAYS, ASKED, POPULATION, AT, STEPS = 5000, 1000, 60_000, 8, 6
END = AT - 1 + STEPS
common.no_figures()
logging.disable(logging.WARNING)


def outcomes(cohort):
    """The outcomes after six hours, of the stays that are yet to have the event at the origin."""
    vitals = {name: cohort.values[:, END, list(VARIABLES).index(name)] for name in ("HR", "MAP")}
    return vitals | {"risk": (cohort.onset - WARNING_HOURS <= END) * 1.0}


def references(hospital):
    """Of six doses against none in a large population: the truth, the naive slope on the number of
    doses, and that slope adjusted for the vital signs at the origin."""
    noise, cohort = truth.cohort(hospital, POPULATION, 0)
    well, none = cohort.onset >= AT, outcomes(truth.replay(hospital, noise, AT, truth.plan(STEPS)))
    for at, treatment in enumerate(EFFECTS):
        given = outcomes(truth.replay(hospital, noise, AT, truth.plan(STEPS, **{treatment: 1})))
        doses = cohort.treatments[:, AT - 1 : END, at].sum(1)
        design = np.column_stack([doses, np.ones(POPULATION), cohort.values[:, AT - 1, :5]])[well]
        for name, usual in outcomes(cohort).items():
            yield {
                "treatment": treatment,
                "variable": name,
                "truth": (given[name] - none[name])[well].mean(),
                "naive": STEPS * np.linalg.lstsq(design[:, :2], usual[well])[0][0],
                "regression": STEPS * np.linalg.lstsq(design, usual[well])[0][0],
            }


def trained(hospitals, seed):
    north, south, east = (
        truth.site(truth.cohort(h, STAYS, [seed, n])[1], h.name) for n, h in enumerate(hospitals)
    )
    with shortcuts.few_paths():  # which bears only on the intervals of levels
        twin = secondsite.Twin(seed=seed).fit([north, south])
        return secondsite.load(secondsite.recalibrate(twin, east, resamples=0))


def averages(twin, cohort, seed):
    """The twin's average effects of six doses against none."""
    site = truth.site(replace(cohort, lengths=cohort.lengths * (cohort.onset >= AT)))
    for treatment in EFFECTS:
        plans = {"plan": truth.plan(STEPS, **{treatment: 1}), "against": truth.plan(STEPS)}
        found = secondsite.forecast(twin, site, steps=STEPS, at=AT, seed=seed, **plans)
        yield found.average.filter(step=STEPS).with_columns(treatment=pl.lit(treatment))


def counterfactual(twin, hospital, noise, cohort):
    """The error of HR in a counterfactual and a what-if, against the simulator's replay."""
    plan = truth.plan(STEPS, antibiotic=1)
    other = truth.replay(hospital, noise, AT, plan)
    # The record rounds HR, and a counterfactual keeps that error along with the rest of the noise.
    other = replace(other, values=other.values + cohort.values.round() - cohort.values)
    for replayed, name in ((True, "counterfactual"), (False, "what-if")):
        options = {"steps": STEPS, "at": AT, "plan": plan, "counterfactual": replayed}
        found = secondsite.forecast(twin, truth.site(cohort), **options).forecast
        heart = truth.beside(found, other).filter(variable="HR")
        error = ((heart["mean"] - heart["truth"]) ** 2).mean() ** 0.5
        covers = heart["truth"].is_between(heart["lower"] - 1e-3, heart["upper"] + 1e-3).mean()
        print(f"{name}: RMSE of HR {error:.2f}, and the 90% interval covers {covers:.0%}")


def planner(twin, hospital, noise, cohort):
    """Among stays yet to have the event: its rate within 12 hours, and the doses of the 6."""
    well = np.flatnonzero(cohort.onset >= AT)
    results = {"usual care": cohort, "none": truth.replay(hospital, noise, AT, truth.plan(STEPS))}
    for budget in (2, 4):
        found = secondsite.plan(twin, truth.site(cohort), at=AT, steps=STEPS, budget=budget)
        left = (found.ranking.filter(chosen=1)["plan"] == "usual care").mean()
        name = f"budget {budget}, with {left:.0%} left to usual care"
        results[name] = truth.replay(hospital, noise, AT, found.plan)
    for name, result in results.items():
        events = (result.severity[well, AT : AT + 12].max(1) > ONSET_SEVERITY).mean()
        doses = result.treatments[well, AT - 1 : END].sum((1, 2)).mean()
        print(f"{name}: {events:.2%} have the event, with {doses:.2f} doses", flush=True)


def main(seeds=20, confounding=0):
    hospitals = [replace(h, confounding=confounding) for h in truth.HOSPITALS]
    east, found = hospitals[-1], []
    for seed in range(seeds):
        twin, asked = trained(hospitals, seed), truth.cohort(east, ASKED, [seed, 3])
        found += averages(twin, asked[1], seed)
        if not seed and not confounding:
            counterfactual(twin, east, *asked)
            planner(twin, east, *truth.cohort(east, 2 * ASKED, [seed, 4]))
    rows = pl.DataFrame(references(east)).join(pl.concat(found), on=["treatment", "variable"])
    off = (pl.col("difference") / pl.col("truth") - 1).abs()
    summary = rows.group_by("treatment", "variable").agg(
        pl.col("truth", "naive", "regression", "difference", "e_value").mean(),
        half_width=(pl.col("difference_upper") - pl.col("difference")).mean(),
        sd=pl.col("difference").std(),
        off=off.mean(),
        covers=pl.col("truth").is_between("difference_lower", "difference_upper").mean(),
    )
    print(summary.sort("treatment", "variable").write_csv(float_precision=4))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
