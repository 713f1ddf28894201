"""The command `plan`."""

from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from secondsite.arguments import PATHS, Amounts, ModelSource, Place, Sources, Time, checked
from secondsite.errors import InputError
from secondsite.forecasting.inputs import forecast_options
from secondsite.forecasting.planning import DoseLimits, search_plans
from secondsite.learners.twin.model import load_forecaster
from secondsite.notices import keep_notices
from secondsite.report.plan_report import plan_means, planning_page
from secondsite.report.results import Report
from secondsite.report.writer import write_folder
from secondsite.storage import run_folder

PLAN, RANKING = "plan.csv", "ranking.csv"


@dataclass(frozen=True)
class Plans(Report):
    """The result of `plan`.

    Attributes:
        plan: The content of plan.csv, which has the best doses for each stay.
        ranking: The content of ranking.csv, which compares them with other plans.
    """

    plan: pl.DataFrame = field(repr=False)
    ranking: pl.DataFrame = field(repr=False)


@checked
@keep_notices()
def plan(
    model: ModelSource,
    site: Sources,
    out: Place | None = None,
    *,
    steps: int = 6,
    at: Time | None = None,
    target: str | None = None,
    max_dose: Amounts = (),
    max_total: Amounts = (),
    cost: Amounts = (),
    budget: float | None = None,
    allow_rare: bool = False,
    paths: int = PATHS,
    seed: int = 0,
    device: str = "auto",
    force: bool = False,
) -> Plans:
    """Search treatment plans, and rank them beside usual care.

    The search is for each stay's doses that give the lowest risk, or that keep a measurement within
    a range.

    Args:
        model: A twin's file or its run folder. In Python it may be a fitted learner or a run.
        site: The site whose stays to plan for.
        out: The folder for the plans and their report.
        steps: How many time steps to plan. For a twin of visits, a step is its usual gap.
        at: The time at which the plans start, on the data's clock. By default it is each stay's
            last step.
        target: A range to keep a variable in, such as "MAP=65:90". By default the aim is a low
            risk.
        max_dose: The largest dose of a treatment at one step, such as "fluids=500". Give one for
            each treatment to limit.
        max_total: The largest total of a treatment over all steps, such as "fluids=2000".
        cost: The price of one unit of a treatment, such as "fluids=0.01". By default a usual dose
            costs 1.
        budget: The most that a plan may cost.
        allow_rare: Also consider doses that similar patients rarely received.
        paths: The number of simulated paths from each origin.
        seed: The seed of the paths' random draws.
        device: Where to compute: "cpu", "cuda", "mps", or "auto" for a GPU if there is one.
        force: Overwrite earlier results.

    Returns:
        The best plans, their comparison with other plans, and the report.
    """
    options = forecast_options(steps, at=at, paths=paths, seed=seed)
    folder = None if out is None else _free_folder(Path(out), force)
    twin = load_forecaster(model, device)
    limits = DoseLimits.of(twin.treatments, max_dose, max_total, cost, budget)
    found = search_plans(twin, site, options, limits, target, allow_rare)
    page, files = planning_page(found), {PLAN: found.best, RANKING: found.ranking}
    metrics, table = {"plans": plan_means(found)}, page.sections[0].tables[0]
    fields = write_folder(folder, page, metrics, files, force, table=table)
    return Plans(**fields, plan=found.best, ranking=found.ranking)


def _free_folder(folder: Path, force: bool) -> Path:
    """Return the folder if it is free. `force` replaces earlier plans, but never a run's report."""
    run_folder.require_free(folder, force, also=(PLAN, RANKING))
    if (folder / run_folder.METRICS).exists() and "plans" not in run_folder.read_metrics(folder):
        raise InputError(f"{folder} holds a run, whose report would be lost. Choose another `out`.")
    return folder
