"""A twin of visits on GRAPE and pbcseq with patients held out, and on simulated eyes.

python benchmarks/visits.py grape|ablation|pbcseq|simulated [--seeds N]

Real patients are held out in five folds for each seed, and the intervals resample patients.
`grape` forecasts the mean sensitivity of the next visual field, without the blind spot.
`ablation` trains the paper's preset on GRAPE's three cameras in turn, with and without penalties.
`pbcseq` compares with a linear mixed model, fitted to the values and to their logarithms.
`simulated` trains at two of the demo's clinics and scores the third. There a disease bleeds, which
only the photograph shows, and that drives the risk of losing sight within two years.
"""

import argparse
import functools
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from common import no_figures
from sklearn.linear_model import LinearRegression
from sklearn.metrics import roc_auc_score
from statsmodels.formula.api import mixedlm
from visit_sites import folds, grape_site, grape_table, next_visits, pbc_site, pbc_table, trained

import secondsite
from secondsite.commands.demo import PATIENTS, draw_clinics, train_screener
from secondsite.datasets.drawn_fundi import CAMERAS, true_effect
from secondsite.forecasting.scoring import visit_errors
from secondsite.learners.images import state
from secondsite.progress import hide_progress

GRAPE_CAMERAS = "TRC-NW8", "CR-2 PLUS AF", "CR-2 AF"  # in the order of their use
KEYS = ["seed", "patient", "id", "visit"]


def resampled(rows, measure):
    """A measure of the rows, with its 95% interval from 1,000 resamples of the patients."""
    each = rows.with_row_index().group_by("patient").agg("index").sort("patient")["index"].to_list()
    draws = np.random.default_rng(0).integers(len(each), size=(1000, len(each)))
    values = [measure(rows[np.concatenate([each[at] for at in draw])]) for draw in draws]
    return "{:.3f} ({:.3f} to {:.3f})".format(measure(rows), *np.quantile(values, [0.025, 0.975]))


def rmse(rows, name):
    return ((rows[name] - rows["truth"]) ** 2).mean() ** 0.5


def compare(title, rows, others):
    print(f"{title}: {len(rows) // rows['seed'].n_unique():,} forecasts")
    covered = resampled(rows, lambda r: r["truth"].is_between(r["lower"], r["upper"]).mean())
    print(f"  twin {rmse(rows, 'twin'):.3f}, coverage {covered}")
    for name in others:
        gap = resampled(rows, lambda r, name=name: rmse(r, "twin") - rmse(r, name))
        print(f"  {name} {rmse(rows, name):.3f}; twin less that {gap}", flush=True)


def numbered(table):
    return table.sort("id", "time").with_columns(
        pl.col("id", "patient").cast(str), visit=pl.int_range(pl.len()).over("id")
    )


def regression(table):
    """The next field, from the last one, the mean so far and the gap."""
    rows = numbered(table).with_columns(
        last=pl.col("field").shift().over("id"),
        mean=(pl.col("field").cum_sum() / (pl.col("visit") + 1)).shift().over("id"),
        gap=pl.col("time").diff().over("id"),
    )
    train, test = (rows.filter(pl.col("visit") > 0, split=part) for part in ("train", "test"))
    fit = LinearRegression().fit(train["last", "mean", "gap"].to_numpy(), train["field"])
    found = fit.predict(test["last", "mean", "gap"].to_numpy())
    return test.select(KEYS[1:]).with_columns(regression=found)


def grape(seeds):
    found, states = [], []
    for seed in seeds:
        for table in folds(grape_table(), seed):
            each = []
            for photographs in (False, True):
                twin, (test,), _ = trained(grape_site(table, photographs), seed=seed)
                each.append(next_visits(twin, test.data, "field"))
            error = visit_errors(twin, test.data, 0).image_state
            states.append((error.twin.value, error.carried.value))
            rows = each[0].join(each[1].select(*KEYS[1:], photographs="twin"), KEYS[1:])
            found.append(rows.join(regression(table), KEYS[1:]).with_columns(seed=seed))
    compare("GRAPE, without photographs", pl.concat(found), ["last", "regression", "photographs"])
    print("  image state's MSE {:.3f}, carried forward {:.3f}".format(*np.mean(states, 0)))


def calibration_error(rows):
    bins = rows.group_by((pl.col("risk") * 15).floor()).agg(
        gap=(pl.col("label") - pl.col("risk")).sum()
    )
    return bins["gap"].abs().sum() / len(rows)


def ablation(seeds):
    """The paper's preset. The cameras followed each other, so a patient belongs to the one that
    took their last photograph, and keeps only its photographs."""
    last = pl.col("camera").sort_by("time", "id").drop_nulls().last().over("patient")
    whole = grape_table().with_columns(site=last, image=pl.when(camera=last).then("image"))
    print(whole.group_by("site").agg(pl.n_unique("patient"), pl.count("image")).sort("site"))
    variants = {
        "neither": (0.0, 0.0),
        "Fisher": (None, 0.0),
        "CMP": (0.0, None),
        "both": (None, None),
    }
    fit_state, fitted = state.fit_state, {}  # the four share a fold's image state
    state.fit_state = lambda model, site: fitted.setdefault(
        site.photos.digest(), fitted.get(site.photos.digest()) or fit_state(model, site)
    )
    found = {name: [] for name in variants}
    for seed in seeds:
        for table in folds(whole, seed):
            sites = {
                name: grape_site(table.filter(site=name).drop("site"), True)
                for name in GRAPE_CAMERAS
            }
            for name, (fisher, cmp) in variants.items():
                twin, tests, _ = trained(sites, preset="paper", fisher=fisher, cmp=cmp, seed=seed)
                found[name] += [
                    _scored(twin, t.data).with_columns(seed=seed) for t in tests if len(t.data)
                ]
    measures = {
        "latent MSE": lambda r: r["latent"].mean(),
        "latent MSE / persistence": lambda r: r["latent"].mean() / r["persistence"].mean(),
        "field RMSE": functools.partial(rmse, name="twin"),
        "ECE": calibration_error,
        "AUROC": lambda r: roc_auc_score(r["label"], r["risk"]),
    }
    base = pl.concat(found["neither"])
    for title, measure in measures.items():
        print(f"{title}: neither {measure(base):.4g}")
        for name in list(variants)[1:]:
            variant = pl.concat(found[name])

            def gap(rows, variant=variant, measure=measure):
                return measure(variant[rows["row"]]) - measure(base[rows["row"]])

            change = resampled(base.select("patient").with_row_index("row"), gap)
            print(f"  {name} {measure(variant):.4g}; less neither {change}", flush=True)


def _scored(twin, visits):
    """Each visit's risk, and the errors of its forecast of the next visit's state and field."""
    latent = np.full((2, len(visits.time)), np.nan)
    for batch, now in twin.passes(visits):
        doses = now.inputs.doses
        following = twin.network.next_state(now, doses, batch.hours).mean.detach()
        for row, guess in zip(latent, (following, now.state), strict=True):
            row[batch.rows] = (guess - now.state.roll(-1, 0)).square().mean(-1)[batch.real].numpy()
    rows = visits.keys().select("patient", "id", visit=visits.step_of_row + 1)
    rows = rows.with_columns(
        label=visits.labels, risk=twin.risks(visits), latent=latent[0], persistence=latent[1]
    )
    return rows.join(next_visits(twin, visits, "field"), KEYS[1:], maintain_order="left")


def mixed_model(table, variable, scale, back):
    """A random intercept and slope for each patient, updated from their visits so far."""
    rows = numbered(table).with_columns(y=scale(pl.col(variable)), years=pl.col("time") / 365.25)
    train = rows.filter(split="train").select("id", "y", "years").to_dict(as_series=False)
    with warnings.catch_warnings(action="ignore"):
        fit = mixedlm("y ~ years", pd.DataFrame(train), groups="id", re_formula="~years").fit(
            method="powell"
        )
    found = []
    for record in rows.filter(split="test").partition_by("id"):
        z = np.column_stack([np.ones(len(record)), record["years"]])
        mean = z @ fit.fe_params.to_numpy()
        covariance = z @ fit.cov_re.to_numpy() @ z.T + fit.scale * np.eye(len(record))
        for n in range(1, len(record)):
            weights = np.linalg.solve(covariance[:n, :n], covariance[:n, n])
            guess = mean[n] + weights @ (record["y"][:n].to_numpy() - mean[:n])
            found.append((record["patient"][0], record["id"][0], n, back(guess)))
    return pl.DataFrame(found, [*KEYS[1:], "mixed"], orient="row")


def pbcseq(seeds):
    found = {"bili": [], "albumin": []}
    for seed in seeds:
        for table in folds(pbc_table(), seed):
            twin, (test,), _ = trained(pbc_site(table), seed=seed)
            for name, parts in found.items():
                plain = mixed_model(table, name, lambda y: y, float)
                logs = mixed_model(table, name, pl.Expr.log, np.exp).rename(
                    {"mixed": "mixed, on logs"}
                )
                rows = next_visits(twin, test.data, name).join(plain, KEYS[1:]).join(logs, KEYS[1:])
                parts.append(rows.with_columns(seed=seed))
    others = ["last", "mixed", "mixed, on logs"]
    for name, parts in found.items():
        compare(f"pbcseq, {name}", pl.concat(parts), others)
    logs = pl.col("truth", "twin", "lower", "upper", *others).clip(0.1).log()
    compare("pbcseq, log of bili", pl.concat(found["bili"]).with_columns(logs), others)


def simulated(seeds):
    """The demo's clinics, drawn afresh for each seed."""
    plans = [pl.DataFrame({"step": [1], "injections": [dose]}) for dose in (1, 0)]
    print(f"true effect of two years of injections: {true_effect(CAMERAS[2], 2):.1f}")
    for seed in seeds:
        with tempfile.TemporaryDirectory() as name:
            clinics, screened = draw_clinics(folder := Path(name), PATIENTS, seed)
            screener = train_screener(screened, folder / "screener", False, seed)
            runs = []
            for file, model in (("site.toml", screener), ("no-photographs.toml", None)):
                *inside, east = (clinic / file for clinic in clinics)
                out = folder / file.removesuffix(".toml")
                runs.append(
                    secondsite.train_twin(inside, out, external=east, image_model=model, seed=seed)
                )
            both = secondsite.validate(
                runs[0].predictions, folder / "both", against=runs[1].predictions
            )
            gain = both.metrics["comparisons"]["east"]["difference"]["auroc"]
            what_if = secondsite.forecast(
                runs[0].model, clinics[2], ahead="2y", at=0, plan=plans[0], against=plans[1]
            ).forecast
            bands = runs[0].metrics["forecasts"]["east"]
            measures, without = (run.metrics["sites"]["east"] for run in runs)
            keys = (
                "auroc",
                "coverage_thickness",
                "coverage_acuity",
                "image_state_mse",
                "image_state_carried_mse",
            )
            print(
                f"seed {seed}:", *(f"{key} {measures[key]['value']:.3f}" for key in keys),
                f"without {without['auroc']['value']:.3f}",
                "gain {value:.3f} ({lower:.3f} to {upper:.3f})".format(**gain),
                "by time ahead", [round(band["coverage"], 3) for band in bands],
                f"effect {what_if.filter(variable='thickness')['difference'].mean():.1f}",
                flush=True,
            )  # fmt: skip


if __name__ == "__main__":
    parts = {part.__name__: part for part in (grape, ablation, pbcseq, simulated)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--seeds", type=int, default=3)
    given = parser.parse_args()
    no_figures()
    with hide_progress():
        parts[given.part](range(given.seeds))
