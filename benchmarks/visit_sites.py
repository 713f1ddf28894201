"""The real sets of visits as sites, and a twin's forecasts of held-out patients' next visits."""

import numpy as np
import polars as pl
from common import real_data

import secondsite
from secondsite.learners.fit import fit, read_for, with_tests
from secondsite.learners.options import options_of
from secondsite.learners.twin.routes import forecast_pairs

FOLDS = 5


def grape_table():
    """A row for each visit. `field` is the mean sensitivity, less the blind spot, with −1 as 0."""
    folder = real_data("visits") / "grape"
    points = [pl.col(f"vf{n}").clip(0) for n in range(61) if n not in (21, 32)]
    first = pl.read_csv(folder / "baseline.csv", null_values="/").select(
        "subject", "eye", "age", "sex", "cct", "rnfl_mean", label="plr2"
    )
    return (
        pl.read_csv(folder / "visits.csv", null_values="/")
        .join(first, ["subject", "eye"], maintain_order="left")
        .select(
            "age", "sex", "cct", "rnfl_mean", "iop", "image", "label",
            id=pl.format("{} {}", "subject", "eye"),
            patient="subject",
            time="years",
            field=pl.mean_horizontal(points),
            camera=pl.col("device").str.extract(r"^(.*?) (?:Fundus|Digital)"),
        )
    )  # fmt: skip


def grape_site(table, photographs, **more):
    """Every visit has the label of its eye, which is whether the field progressed."""
    images = {"images": real_data("visits") / "grape" / "images"} if photographs else {}
    ignored = ["camera", *([] if photographs else ["image"])]
    return secondsite.describe_site(
        table, step="visit", time_unit="years", ignore=ignored, **images, **more
    )


def pbc_table():
    """A row for each visit. The label is death within two years of it."""
    soon = (pl.col("futime") - pl.col("time")) <= 730.5
    label = pl.when(~soon).then(0).when(pl.col("status") == 2).then(1)
    table = pl.read_csv(real_data("visits") / "pbcseq.csv").rename({"day": "time"})
    return table.with_columns(label=label, patient="id").drop("futime", "status")


def pbc_site(table):
    return secondsite.describe_site(table, time_unit="days")


def folds(table, seed):
    """Yield the table with each fifth of its patients in turn as the test part."""
    patients = np.random.default_rng(seed).permutation(table["patient"].unique().sort())
    for held_out in np.array_split(patients, FOLDS):
        part = pl.when(pl.col("patient").is_in(held_out)).then(pl.lit("test"))
        yield table.with_columns(split=part.otherwise(pl.lit("train")))


def trained(sites, external=(), **options):
    """Train a twin as `train twin` does, with no report. Return it with its sites."""
    read = read_for(options := options_of("twin", **options), sites, external)
    schedule = with_tests(options, read.development, read.card.split_seed)
    return fit(options, schedule, read.card), [part.test for part in schedule.splits], read.external


def next_visits(twin, visits, variable):
    """Forecast each visit from the one before, as `forecast --ahead` does."""
    visits = twin.readable(visits)
    rows = np.flatnonzero(visits.steps_after(np.arange(len(visits.time))))
    found = forecast_pairs(twin.network, visits, rows, rows + 1, "")
    at = [v.name for v in twin.network.variables if not v.treatment].index(variable)
    mean, lower, upper = found.forecast[..., at]
    keys = visits.keys()[rows].select("patient", "id", visit=visits.step_of_row[rows] + 1)
    return keys.with_columns(
        truth=found.truth[:, at], last=found.carried[:, at], twin=mean, lower=lower, upper=upper
    ).drop_nans()
