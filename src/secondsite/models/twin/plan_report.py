"""The report on a search for plans. It holds only means over stays, and no patient's rows."""

from collections.abc import Mapping

import polars as pl

from secondsite.models.twin.inputs.limits import TargetRange
from secondsite.report.page import Page, ReportTable, Row, Section
from secondsite.report.training import settings_section

NONE, USUAL_CARE = "no treatment", "usual care"


def planning_page(
    ranking: pl.DataFrame,
    target: TargetRange | None,
    assumptions: str,
    settings: Mapping[str, object],
    notices: list[str],
    simulated: bool,
    unit: str,
) -> Page:
    """Return the page that compares the chosen plans with no treatment and with usual care.

    `ranking` has the columns of ranking.csv.
    """
    kinds = {
        "The chosen plan": ranking.filter(chosen=1),
        NONE.capitalize(): ranking.filter(plan=NONE),
        USUAL_CARE.capitalize(): ranking.filter(plan=USUAL_CARE),
    }
    rows: list[Row] = []
    for name, plans in kinds.items():
        score, gap, cost, rare = plans.select("score", "difference", "cost", "rare").mean().row(0)
        rows.append([name, f"{score:.3g}", f"{gap:+z.3g}", f"{cost:.3g}", f"{rare:.0%}"])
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
    chosen = kinds["The chosen plan"]
    text = [
        f"Plans were searched for {len(chosen):,} {unit}(s). The score is the mean {aim} over the "
        "steps, and lower is better. The twin expects its chosen plan to do better than usual "
        f"care in {(chosen['difference'] < 0).sum():,} of them. These are a model's estimates, not "
        "advice, and the twin knows of no harm that its variables do not show.",
        assumptions,
    ]
    sections = [Section("Summary", text, tables=[table])]
    if notices:
        sections.append(Section("Notices", items=notices))
    return Page("Treatment plans", [*sections, settings_section(settings, {})], simulated)
