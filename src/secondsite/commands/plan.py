"""The command `plan`."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from secondsite.arguments import ModelSource, Place, Sources, checked
from secondsite.commands.forecast import ASSUMPTIONS, read_stays, require_rollout
from secondsite.disclosure import shown
from secondsite.errors import InputError
from secondsite.forecasting.inputs.ahead import hours_ahead, read_ahead
from secondsite.forecasting.inputs.limits import Amounts, Limits, TargetRange
from secondsite.forecasting.inputs.origins import Time, origin_rows
from secondsite.forecasting.inputs.plans import USUAL_CELL, require_treatments
from secondsite.forecasting.planning import PLANS_KEPT, Planner, Ranked
from secondsite.learners.twin.model import TwinModel, load_forecaster
from secondsite.learners.twin.paths import PATHS
from secondsite.learners.twin.settings import ASSUMES
from secondsite.notices import keep_notices, kept_notices, notice
from secondsite.report.plan_report import NONE, USUAL_CARE, planning_page
from secondsite.report.results import Written
from secondsite.sites.records.stays import LEVEL_MARK
from secondsite.storage import run_folder
from secondsite.storage.spreadsheet import csv_bytes
from secondsite.tables.durations import duration_words

PLAN, RANKING = "plan.csv", "ranking.csv"


@dataclass(frozen=True)
class Plans(Written):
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
    out: Place,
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
    """Search each stay's doses for the lowest risk, or to keep a measurement within a range.

    Args:
        model: A twin's file or its run folder.
        site: A path, a data frame or the result of `describe_site`.
        out: The folder to write.
        steps: How many time steps to plan. For a twin of visits, a step is its usual gap.
        at: The time at which the plans start, on the data's own clock. By default it is each stay's
            last step.
        target: A range such as `"MAP=65:90"` to aim for, in place of the lowest risk.
        max_dose: The highest dose at one step, by treatment.
        max_total: The highest sum of doses over the plan, by treatment.
        cost: What one unit of each treatment costs.
        budget: The most that a plan may cost.
        allow_rare: Whether to consider choices that similar patients rarely received.
        paths: The number of simulated paths from each origin.
        seed: The seed of the paths' random draws.
        device: `"auto"`, `"cpu"`, `"cuda"` or `"mps"`.
        force: Whether to overwrite earlier results.

    Returns:
        The best plans, their comparison with other plans, and the report.
    """
    steps, _ = read_ahead(steps, None)
    require_rollout(paths, seed)
    folder = Path(out)
    run_folder.require_free(folder, force, also=(PLAN, RANKING))
    if (folder / run_folder.METRICS).exists():
        raise InputError(f"{folder} holds a run, whose report would be lost. Choose another `out`.")
    twin = load_forecaster(model, device)
    require_treatments(twin.treatments, "plan")
    if words := [name for name in twin.treatments if LEVEL_MARK in name]:
        raise InputError(
            f"plan searches doses, and the treatment {words[0].partition(LEVEL_MARK)[0]} is one of "
            "words. Compare its choices with forecast `plan`, or train with it as a number."
        )
    hours_ahead(twin.network.settings, steps, None)  # for its notice of too long a plan
    usual = twin.treatments
    limits = Limits.of(usual, max_dose, max_total, cost, budget)
    aim = None if target is None else TargetRange.of(str(target), _forecast_variables(twin))
    read = read_stays(twin, site, causal=True)
    rows = origin_rows(read.data, at, read.name)
    keys = read.data.keys().select("id", "time")[rows]
    if keys["id"].is_duplicated().any():
        raise InputError("A plan starts from one time in each stay. Give `at` one time.")

    chunks = list(Planner(twin, steps, limits, aim, allow_rare).run(read.data, rows, paths, seed))
    ranked = Ranked(*map(np.concatenate, zip(*(vars(p).values() for p in chunks), strict=True)))
    chosen = _choose(ranked, allow_rare)
    least = read.data.limits.min_cell_count
    if left := int((chosen > PLANS_KEPT).sum()):
        count = shown(left, least, len(chosen))
        many = "Some" if isinstance(count, str) else f"{count:,}"
        notice(
            f"{many} {read.data.unit}(s) are left to usual care: "
            "every plan within the limits is rare."
        )
    ranking = _ranking(keys, ranked, chosen, limits, list(usual))
    best = _plan(keys["id"], ranked, chosen, list(usual))
    settings = {"steps": steps, "at": f"each {read.data.unit}'s last step" if at is None else at}
    if gap := twin.network.settings.usual_gap:
        settings["a step"] = duration_words(gap, rough=True)
    settings |= {"budget": limits.budget, "allow rare": allow_rare, "paths": paths, "seed": seed}
    for name, *amounts in zip(usual, limits.dose, limits.total, limits.price, strict=True):
        settings[name] = "at most {:g} a step and {:g} in all; a unit costs {:g}".format(*amounts)
    simulated = read.simulated or twin.card.simulated
    page = planning_page(
        ranking, aim, ASSUMPTIONS, settings, kept_notices(), simulated, read.data.unit, least
    )
    files = {PLAN: csv_bytes(best), RANKING: csv_bytes(ranking), run_folder.REPORT: page.html()}
    run_folder.write_run(folder, files, force)
    opening = page.sections[0]
    return Plans(folder, simulated, opening.text, opening.tables[0], [], best, ranking)


def _forecast_variables(twin: TwinModel) -> dict[str, int]:
    measured = [variable for variable in twin.network.variables if not variable.treatment]
    return {variable.name: at for at, variable in enumerate(measured) if variable.dynamic}


def _choose(ranked: Ranked, allow_rare: bool) -> np.ndarray:
    """(O,) the best of the found plans and no treatment; usual care if all of those are rare."""
    scores = np.where(ranked.rare & (not allow_rare), np.inf, ranked.score[..., 0])
    scores[:, -1] = np.finfo(scores.dtype).max
    none_as_good = scores[:, PLANS_KEPT] <= scores.min(1)
    return np.where(none_as_good, PLANS_KEPT, scores.argmin(1))


def _ranking(
    keys: pl.DataFrame, ranked: Ranked, chosen: np.ndarray, limits: Limits, treatments: list[str]
) -> pl.DataFrame:
    doses = ranked.doses
    listed = np.full(ranked.rare.shape, True)
    for at in range(
        PLANS_KEPT
    ):  # a plan that was found twice, or that is no treatment, stands once
        twice = (doses[:, :at] == doses[:, at, None]).all((2, 3)).any(1)
        listed[:, at] = (doses[:, at].any((1, 2)) & ~twice) | (chosen == at)
    stay, k = np.nonzero(listed)
    figures = np.concatenate([ranked.score, ranked.difference], axis=-1)[stay, k].T
    headings = "score", "lower", "upper", "difference", "difference_lower", "difference_upper"
    frame = keys[stay].with_columns(
        plan=pl.Series(["found"] * PLANS_KEPT + [NONE, USUAL_CARE]).gather(k),
        chosen=(chosen[stay] == k).astype(np.int8),
        **dict(zip(headings, figures, strict=True)),
        cost=limits.cost(doses[stay, k]).round(6),
        rare=ranked.rare[stay, k].astype(np.int8),
        **{
            f"doses_{name}": pl.Series([" ".join(f"{d:.4g}" for d in row) for row in given])
            for name, given in zip(treatments, doses[stay, k].transpose(2, 0, 1), strict=True)
        },
        assumes=pl.lit(ASSUMES),
    )
    frame = frame[np.lexsort([figures[0], stay])]
    return frame.insert_column(2, pl.int_range(1, pl.len() + 1).over("id").alias("rank"))


def _plan(
    ids: pl.Series, ranked: Ranked, chosen: np.ndarray, treatments: list[str]
) -> pl.DataFrame:
    """In the form that `forecast --plan` reads."""
    steps, each = ranked.doses.shape[2], np.arange(len(ids))
    stay, doses = each.repeat(steps), ranked.doses[each, chosen].reshape(-1, len(treatments))
    frame = pl.DataFrame({"id": ids.gather(stay), "step": np.tile(np.arange(steps) + 1, len(ids))})
    columns = [pl.Series(name, doses[:, at], pl.Float32) for at, name in enumerate(treatments)]
    if (left := chosen[stay] > PLANS_KEPT).any():
        columns = [column.cast(pl.String).set(pl.Series(left), USUAL_CELL) for column in columns]
    rare = ranked.rare[each, chosen][stay].astype(np.int8)
    return frame.with_columns(*columns, rare=rare, assumes=pl.lit(ASSUMES))
