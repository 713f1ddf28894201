"""The command `plan`, and its report, which holds only means over stays and no patient's rows."""

from dataclasses import dataclass

import polars as pl

from secondsite.arguments import PATHS, Amounts, ModelSource, Place, Sources, Time, checked
from secondsite.disclosure import WITHHELD, shown
from secondsite.errors import InputError
from secondsite.forecasting.forecast import ASSUMPTIONS
from secondsite.forecasting.inputs import forecast_options
from secondsite.forecasting.planning import (
    NO_TREATMENT,
    USUAL_CARE,
    DoseLimits,
    FoundPlans,
    search_plans,
)
from secondsite.learners.twin.model import load_forecaster
from secondsite.notices import keep_notices
from secondsite.report.page import Page, ReportTable, Row, Section, closing_sections
from secondsite.report.results import Report
from secondsite.report.words import count_text
from secondsite.report.writer import write_folder
from secondsite.sites.sources import in_sheet
from secondsite.storage import run_folder

PLAN, RANKING = "plan.csv", "ranking.csv"
_NAMES = {"chosen": "The chosen plan", NO_TREATMENT: "No treatment", USUAL_CARE: "Usual care"}
_FORMATS = {"score": ".3g", "difference": "+z.3g", "cost": ".3g", "rare": ".0%"}


@dataclass(frozen=True)
class Plans(Report):
    """The result of `plan`.

    Attributes:
        plan: The content of plan.csv, which has the best doses for each stay.
        ranking: The content of ranking.csv, which compares them with other plans.
    """

    plan: pl.DataFrame
    ranking: pl.DataFrame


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
    sheet: str | None = None,
) -> Plans:
    """Search treatment plans, and rank them beside usual care.

    The search is for each stay's doses that give the lowest risk, or that keep a measurement within
    a range.

    Args:
        model: A twin's file or its run folder. In Python it may be a fitted learner or a run.
        site: The site whose stays to plan for.
        out: The folder for the plans and their report.
        steps: How many time steps to plan. For a twin of visits, a step is its usual gap.
        at: The time at which the plans start: a time into the stay such as "13h", or a date. By
            default it is each stay's last step.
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
        sheet: The sheet to read in the site's Excel workbook, if there are several.

    Returns:
        The best plans, their comparison with other plans, and the report.
    """
    (site,) = in_sheet(sheet, site)
    options = forecast_options(steps, at=at, paths=paths, seed=seed)
    folder = run_folder.free_folder(out, force, also=(PLAN, RANKING))
    taken = folder and (folder / run_folder.METRICS).exists()
    if folder and taken and "plans" not in run_folder.read_metrics(folder):  # even with `force`
        raise InputError(f"{folder} holds a run, whose report would be lost. Choose another `out`.")
    twin = load_forecaster(model, device)
    limits = DoseLimits.of(twin.treatments, max_dose, max_total, cost, budget)
    found = search_plans(twin, site, options, limits, target, allow_rare)
    page, files = _planning_page(found), {PLAN: found.best, RANKING: found.ranking}
    metrics, table = {"plans": _plan_means(found)}, page.sections[0].tables[0]
    fields = write_folder(folder, page, metrics, files, force, table=table)
    return Plans(**fields, plan=found.best, ranking=found.ranking)


def _plan_means(found: FoundPlans) -> dict[str, dict[str, float | str]]:
    """Return the means over stays for the chosen plans, no treatment and usual care.

    Too few stays have no means, and a share of rare plans must not give a small count away.
    """
    limit, means = found.min_cell_count, {}
    for kind in _NAMES:
        plans = found.ranking.filter(
            pl.col("chosen") == 1 if kind == "chosen" else pl.col("plan") == kind
        )
        means[kind] = plans.select(*_FORMATS).mean().row(0, named=True)
        if len(plans) < limit:
            means[kind] = dict.fromkeys(_FORMATS, WITHHELD)
        elif isinstance(shown(int(plans["rare"].sum()), limit, len(plans)), str):
            means[kind]["rare"] = WITHHELD
    return means


def _planning_page(found: FoundPlans) -> Page:
    """Return the page that compares the chosen plans with no treatment and with usual care."""
    target, unit, limit = found.target, found.unit, found.min_cell_count
    chosen = found.ranking.filter(chosen=1)
    rows: list[Row] = [
        [
            _NAMES[kind],
            *(m if isinstance(m, str) else format(m, _FORMATS[k]) for k, m in means.items()),
        ]
        for kind, means in _plan_means(found).items()
    ]
    aim = "risk"
    if target:
        aim = f"distance of {target.name} from the range {target.low:g} to {target.high:g}"
    table = ReportTable(
        "plans",
        f"Means over the {unit}s",
        ["Plan", "Score", "Against usual care", "Cost", "Rare"],
        rows,
        "A plan is rare if patients like this one seldom received one of its choices. "
        "Usual care is not held to the limits.",
    )
    better = shown(int((chosen["difference_upper"] < 0).sum()), limit, len(chosen))
    some = "a withheld number" if better == WITHHELD else count_text(better)
    text = [
        f"Plans were searched for {count_text(shown(len(chosen), limit))} {unit}(s). "
        f"The score is the mean {aim} over the steps, and lower is better. The twin expects its "
        f"chosen plan to do better than usual care, by more than its own error, in {some} of them. "
        "These are a model's estimates, not advice, and the twin knows of no harm that its "
        "variables do not show.",
        ASSUMPTIONS,
    ]
    sections = [Section("Summary", text, tables=[table]), *closing_sections(found.settings)]
    return Page("Treatment plans", sections, found.simulated)
