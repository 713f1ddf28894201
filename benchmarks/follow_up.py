"""Risks by a horizon, where some patients are censored.

follow_up.py [truth] [entry] [coarse] [stroke] [pbcseq]

`truth` gives each learner's observed/expected on simulated patients, with and without follow-up.
`entry` does so with delayed entry, and gives the coverage of the measures' intervals there.
`coarse` compares the mean risk with the observed one, where times are rounded to whole units.
`stroke` runs `crossvalidate regression` over the International Stroke Trial's countries.
`pbcseq` compares the learners with a landmark Cox model, for death within two years of each visit.
Transplant competes. The Cox model has seven chosen terms, and the learners get every column as it
is. Patients are held out in five folds, over three seeds.
"""

import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from common import no_figures, real_data
from equation import columns_by_hand
from lifelines import CoxPHFitter
from lost import HORIZON, entrants, patients
from lost import site as simulated_site
from stroke import BASELINE
from visit_sites import folds

import secondsite
from secondsite.metrics.censoring import FollowUp, labels_by
from secondsite.metrics.measures import measure
from secondsite.metrics.sample import Outcome, Sample
from secondsite.metrics.site import estimates
from secondsite.progress import hide_progress

LEARNERS = ("regression", "trees", "twin")
SEEDS, TWO_YEARS = 5, 730.5


def trained(learner, site, **options):
    train = getattr(secondsite, f"train_{learner}")
    return train(site, FOLDER / "run", resamples=0, force=True, **options)


def shown(estimate, digits=3):
    value, lower, upper = (f"{estimate[key]:.{digits}f}" for key in ("value", "lower", "upper"))
    return f"{value} ({lower} to {upper})"


def truth():
    cases = {"at random": {}, "sicker leave, competing": {"competing": True, "sicker_leave": True}}
    for (name, case), learner in product(cases.items(), (*LEARNERS, "plain labels")):
        ratios = []
        for seed in range(SEEDS):
            rows, risk = patients(6000, seed, **case)
            if learner in LEARNERS:
                run = trained(learner, simulated_site(rows), seed=seed)
            else:
                seen = (pl.col("label") == 1) & (pl.col("follow_up") <= HORIZON)
                run = trained("regression", rows.with_columns(label=seen).drop("follow_up"))
            found = secondsite.predict(run.model, rows.select("age", "smoker")).predictions
            ratios.append(risk().mean() / found["risk"].mean())
        print(f"{name}, {learner}: {np.mean(ratios):.2f}, {min(ratios):.2f} to {max(ratios):.2f}")


def entry():
    for declared, learner in [*product(["entry"], LEARNERS), (None, "regression")]:
        ratios = []
        for seed in range(SEEDS):
            rows = entrants(6000, seed, smokers_later=True)[0]
            seen = rows.drop("risk", *([] if declared else ["entry"]))
            run = trained(learner, simulated_site(seen, columns={"entry": declared}), seed=seed)
            found = secondsite.predict(run.model, rows.select("age", "smoker")).predictions
            ratios.append(rows["risk"].mean() / found["risk"].mean())
        print(declared, learner, f"{np.mean(ratios):.2f}, {min(ratios):.2f} to {max(ratios):.2f}")

    def measured(count, seed, resamples):
        rows = entrants(count, seed)[0]
        follow_up, risks = rows["follow_up", "label", "entry"].to_numpy(), rows[["risk"]].to_numpy()
        labels, each = labels_by(follow_up, HORIZON)[:, None], np.arange(len(rows))
        sample = Sample(Outcome(), labels, risks, each, follow_up=follow_up, horizon=HORIZON)
        return estimates(measure(sample, resamples, full=False))

    right = {key: one.value for key, one in measured(1_000_000, 0, 0).items()}
    trials = [measured(1500, 2 * seed, 400) for seed in range(1, 301)]
    for key in ("observed_risk", "observed_expected", "intercept", "slope", "auroc", "uno_c"):
        covered = np.mean([one[key].lower <= right[key] <= one[key].upper for one in trials])
        print(f"{key}: {right[key]:.3f}, covered in {covered:.0%}")


def coarse():
    def risks(learner, rows, unit, horizon, times):
        """Return the mean risk in the training rows, and the observed one, by each time."""
        site = simulated_site(rows, time_unit=unit, horizon=horizon)
        model, pairs = learner().fit(site), rows["follow_up", "label"].to_numpy().astype(float)
        each = (secondsite.predict(model, site, horizon=time).predictions for time in times)
        observed = FollowUp.of(pairs, max(times)).observed_by(np.array(times))
        return np.array([[found["risk"].mean() for found in each], observed])

    days = pl.col("follow_up")
    cases = {
        "exact": (days, "days", [7, 30, 365]),
        "days": (days.ceil(), "days", [1, 7, 30, 365]),
        "weeks": ((days / 7).ceil(), "weeks", [1, 2, 4, 52]),
        "months": ((days / 30.4375).ceil(), "months", [1, 2, 3, 12]),
        "years": ((days / 365.25).ceil(), "years", [3, 2, 1]),
        "years, rounded down": ((days / 365.25).floor(), "years", [3, 2, 1]),
    }
    for name, (time, unit, times) in cases.items():
        for learner in (secondsite.Regression, secondsite.Trees):
            asked, each = times if learner is secondsite.Regression else times[-1:], []
            for seed in range(SEEDS if len(asked) > 1 else 2):
                rows = patients(6000, seed, competing=True)[0].drop("site").with_columns(time)
                each.append(np.divide(*risks(learner, rows, unit, times[-1], asked)))
            print(name, learner.__name__, asked, np.mean(each, 0).round(2), flush=True)
    path = real_data("cohorts") / "ist.csv.gz"
    rows = pl.read_csv(path, encoding="utf8-lossy", infer_schema_length=None)
    rows = rows.select(*BASELINE, follow_up="TD", label="DIED").drop_nulls(["follow_up", "label"])
    for time, unit, times in (
        (*cases["days"][:2], [1, 7, 30, 180]),
        (*cases["months"][:2], [1, 2, 3, 6]),
    ):
        found = risks(secondsite.Regression, rows.with_columns(time), unit, times[-1], times)
        print("stroke", unit, times, (100 * found).round(1).tolist())


def stroke():
    path = real_data("cohorts") / "ist.csv.gz"
    rows = pl.read_csv(path, encoding="utf8-lossy", infer_schema_length=None)
    rows = rows.select(*BASELINE, site="COUNTRY", follow_up="TD", label="DIED")
    site = secondsite.describe_site(rows, time_unit="days", horizon=180, min_cell_count=1)
    run = secondsite.crossvalidate("regression", site, FOLDER / "countries")
    counts = run.metrics["counts"]
    print({key: sum(count[key] for count in counts.values()) for key in ("rows", "censored")})
    keys = ("observed_risk", "auroc", "uno_c", "observed_expected", "slope")
    for name in sorted(counts, key=lambda name: -counts[name]["rows"])[:10]:
        found = run.metrics["sites"][name]
        print(
            name, counts[name]["rows"], counts[name]["censored"], *(shown(found[k]) for k in keys)
        )
    for key in keys[1:]:
        print(key, run.metrics["across_sites"][key])
    against_cox(rows, site)


def against_cox(rows, site):
    """Fit a Cox model to the regression's own columns, and compare their coefficients."""
    run = trained("regression", site, penalty=1)
    rows = rows.drop_nulls(["follow_up", "label"])
    x, beta = columns_by_hand(run.folder, rows)
    ends = {"t": rows["follow_up"].to_numpy(), "e": rows["label"].to_numpy()}
    cox = CoxPHFitter(penalizer=1e-5).fit(pd.DataFrame(x[:, 1:]).assign(**ends), "t", "e")
    gaps = np.abs(beta[1:] - cox.params_) / cox.standard_errors_
    print(f"{len(gaps)} gaps in Cox's errors: {gaps.median():.2f}, at most {gaps.max():.2f}")
    print(f"the scores' correlation: {np.corrcoef(x @ beta, x[:, 1:] @ cox.params_)[0, 1]:.5f}")


def landmark_cox(table):
    """Fit each cause to the stacked visits, cut at the horizon, and give the test visits' risks."""
    left = pl.col("futime") - pl.col("time")
    rows = table.select(
        "age", "time", "albumin", "edema",
        pl.col("ascites").forward_fill().over("id").fill_null(0),
        pl.col("bili", "protime").log(),
    )  # fmt: skip
    rows = pd.DataFrame(rows.to_dict(as_series=False))
    time = table.select(left.clip(upper_bound=TWO_YEARS)).to_numpy()[:, 0]
    ended = table.select(pl.when(left <= TWO_YEARS).then("status").otherwise(0)).to_numpy()[:, 0]
    test, days, hazards = (table["split"] == "test").to_numpy(), np.arange(TWO_YEARS), []
    for cause in (2, 1):
        known = rows.assign(t=time, e=ended == cause)[~test & (time > 0)]
        cox = CoxPHFitter(penalizer=0.001).fit(known, "t", "e")
        hazards.append(cox.predict_cumulative_hazard(rows[test], days).to_numpy())
    risk = (np.exp(-sum(hazards))[:-1] * np.diff(hazards[0], axis=0)).sum(0)
    return table.filter(test).select("id", "time", cox=pl.Series(risk.clip(0, 0.999)))


def pbcseq():
    table = pl.read_csv(real_data("visits") / "pbcseq.csv").rename({"day": "time"})
    settings = {"step": "visit", "time_unit": "days", "horizon": "2y", "positive": 2}
    settings |= {"competing": 1, "columns": {"follow_up": "futime", "label": "status"}}
    for learner in LEARNERS:
        parts = []
        for seed in range(3):
            for fold in folds(table.with_columns(patient="id"), seed):
                run = trained(learner, secondsite.describe_site(fold, **settings), seed=seed)
                cox = landmark_cox(fold).sort("id", "time")["cox"]
                risks = run.predictions.sort(pl.col("id").cast(int), "time")
                risks = risks.select("patient", "label", "risk", "follow_up", "horizon")
                parts.append(risks.with_columns(cox))
        # A patient's risks from all the seeds are resampled together.
        found = secondsite.validate(pl.concat(parts), against_risk="cox").metrics
        (both,) = found["comparisons"].values()
        for key in ("auroc", "brier", "observed_expected", "slope"):
            ours, cox, gap = (shown(both[part][key]) for part in ("first", "second", "difference"))
            print(f"{learner}, {key}: {ours}; Cox {cox}; difference {gap}")


if __name__ == "__main__":
    no_figures()
    with tempfile.TemporaryDirectory() as folder, hide_progress():
        FOLDER = Path(folder)
        for part in sys.argv[1:] or ("truth", "entry", "coarse", "stroke", "pbcseq"):
            globals()[part]()
