"""What-ifs against two randomised trials: care of the gums in OPT, and prednisone in cirrhosis.

trials.py [SAMPLES [TRIAL...]]   trains a default twin on each sample of a trial, 20 by default, and
asks for the effect of being treated throughout, from each patient's first visit. A sample is

    randomised   the whole trial, with another seed
    confounded   the sicker patients kept mostly if treated, and the others mostly if not
    made-up      the whole trial with a further drug that does nothing, given mostly to the sicker

The truth is the whole trial's effect, adjusted by least squares for the values at the first visit.
"""

import logging
import sys
from dataclasses import dataclass, replace

import common
import numpy as np
import polars as pl
import shortcuts
import statsmodels.api as sm
from scipy.special import expit

import secondsite

logging.disable(logging.WARNING)
SELECTION = 1.5  # the log odds of being treated, for each standard deviation of sickness


@dataclass
class Trial:
    rows: pl.DataFrame  # with id, time, visit (0 at first), treated, and the measurements
    settings: dict
    outcome: str
    sicker: int  # the sign of the outcome in sicker patients
    adjusted_for: list
    asked: dict  # how to ask for the later visits

    @property
    def visits(self):
        return range(1, 1 + (self.asked.get("steps") or len(self.asked["ahead"])))


def opt():
    table = pl.read_csv(
        common.real_data("trials/opt.csv"), null_values="NA", infer_schema_length=None
    )
    gums = {"depth": "PD.avg", "bleeding": ".BOP", "attachment": "CAL.avg", "gingivitis": "GE"}
    preterm = pl.col("Preg.ended...37.wk").str.strip_chars()
    visits = [
        table.select(
            id="PID",
            time=at,
            visit=at,
            treated=(pl.col("Group") == "T").cast(int),
            label=preterm.replace_strict({"Yes": 1, "No": 0}, default=None),
            age="Age",
            clinic="Clinic",
            **{name: f"{visit}.{column}" for name, column in gums.items()},
        )
        for at, visit in enumerate(["BL", "V3", "V5"])
    ]
    rows = pl.concat(visits).drop_nulls("label").sort("id", "time")
    return Trial(rows, {}, "depth", 1, ["age", *gums], {"steps": 2})


def liver():
    rows = pl.read_csv(common.real_data("trials/liver.csv")).sort("id", "time")
    rows = rows.select(
        "id",
        "time",
        "prothrombin",
        visit=pl.int_range(pl.len()).over("id"),
        treated="treatment",
        label="cens",
    )
    settings = {"step": "visit", "time_unit": "years"}
    return Trial(
        rows, settings, "prothrombin", -1, ["prothrombin"], {"ahead": ["3mo", "6mo", "1y"]}
    )


def sample(trial, kind, rng):
    """Return the trial as this kind of sample, and the name of the drug to ask about."""
    first = trial.rows.filter(visit=0)
    value = first[trial.outcome].to_numpy()
    chance = expit(SELECTION * trial.sicker * (value - value.mean()) / value.std())
    drawn = rng.random(len(first)) < chance
    if kind == "confounded":
        kept = first.filter(pl.col("treated") == drawn.astype(int))
        return replace(trial, rows=trial.rows.join(kept, on="id", how="semi")), "treated"
    if kind == "made-up":
        given = first.select("id", drug=drawn.astype(int))
        return replace(trial, rows=trial.rows.join(given, on="id")), "drug"
    return trial, "treated"


def regression(trial, drug, visit, adjusted_for):
    """Return the drug's coefficient and its robust standard error."""
    later = trial.rows.filter(visit=visit).select("id", later=trial.outcome).drop_nulls()
    rows = trial.rows.filter(visit=0).join(later, on="id")
    design = sm.add_constant(rows.select(drug, *adjusted_for).to_numpy().astype(float))
    fit = sm.OLS(rows["later"].to_numpy(), design).fit(cov_type="HC1")
    return fit.params[1], fit.bse[1]


def what_ifs(trial, drug, seed):
    """Return the forecast of the drug against none: with the correction, and without it."""
    treatments = sorted({"treated", drug})
    site = secondsite.describe_site(
        trial.rows.drop("visit"), treatments=treatments, **trial.settings
    )
    with shortcuts.rough_fisher(), shortcuts.few_paths():  # neither bears on a difference
        twin = secondsite.Twin(seed=seed).fit(site)
    plan, against = (pl.DataFrame({"step": trial.visits, drug: dose}) for dose in (1, 0))
    asked = {"at": 0, "plan": plan, "against": against, **trial.asked}
    corrected = secondsite.forecast(twin, site, **asked)
    twin.model_.correction = None
    return corrected, secondsite.forecast(twin, site, **asked, paths=20)


def results(whole, kind, seed):
    trial, drug = sample(whole, kind, np.random.default_rng(seed))
    corrected, plain = what_ifs(trial, drug, seed)
    for visit in trial.visits:
        chosen = {"step": visit, "variable": trial.outcome}
        mean, each = corrected.average.filter(**chosen), corrected.forecast.filter(**chosen)
        truth, error = regression(whole, "treated", visit, whole.adjusted_for)
        truth *= kind != "made-up"
        excludes = each["difference_lower"] * each["difference_upper"] > 0
        yield {
            "visit": visit,
            "truth": truth,
            "its SE": error,
            "naive": regression(trial, drug, visit, [])[0],
            "regression": regression(trial, drug, visit, trial.adjusted_for)[0],
            "uncorrected": plain.average.filter(**chosen)["difference"].item(),
            "twin": mean["difference"].item(),
            "half width": (mean["difference_upper"] - mean["difference"]).item(),
            "within 1 SE": abs(mean["difference"].item() - truth) < error,
            "covers": mean["difference_lower"].item() <= truth <= mean["difference_upper"].item(),
            "patients clear of 0": excludes.mean(),
            "E-value": mean["e_value"].item(),
        }


if __name__ == "__main__":
    samples, trials = int([*sys.argv, 20][1]), {"opt": opt, "liver": liver}
    for name in sys.argv[2:] or trials:
        for kind in ("randomised", "confounded", "made-up"):
            whole = trials[name]()
            found = pl.DataFrame(
                [row for seed in range(samples) for row in results(whole, kind, seed)]
            )
            means = found.group_by("visit", maintain_order=True).agg(
                pl.all().mean(), pl.col("twin").std().alias("its SD")
            )
            for row in means.iter_rows(named=True):
                print(name, kind, ", ".join(f"{k} {v:.3g}" for k, v in row.items()), flush=True)
