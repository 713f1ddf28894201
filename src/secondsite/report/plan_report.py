"""The report on a search for plans. It holds only means over stays, and no patient's rows."""

from collections.abc import Mapping

import polars as pl

from secondsite.disclosure import WITHHELD, shown
from secondsite.forecasting.inputs.limits import TargetRange
from secondsite.report.page import Page, ReportTable, Row, Section
from secondsite.report.training import settings_section
from secondsite.report.words import count_text

NONE, USUAL_CARE = "no treatment", "usual care"


def planning_page(
    ranking: pl.DataFrame,
    target: TargetRange | None,
    assumptions: str,
    settings: Mapping[str, object],
    notices: list[str],
    simulated: bool,
    unit: str,
    limit: int,
) -> Page:
    """Return the page that compares the chosen plans with no treatment and with usual care.

    `ranking` has the columns of ranking.csv. Under `limit` stays have no means.
    """
    kinds = {
        "The chosen plan": ranking.filter(chosen=1),
        NONE.capitalize(): ranking.filter(plan=NONE),
        USUAL_CARE.capitalize(): ranking.filter(plan=USUAL_CARE),
    }
    rows: list[Row] = []
    chosen = kinds["The chosen plan"]
    for name, plans in kinds.items():
        score, gap, cost, rare = plans.select("score", "difference", "cost", "rare").mean().row(0)
        share = shown(round(rare * len(plans)), limit, len(plans))
        cells = [
            f"{score:.3g}",
            f"{gap:+z.3g}",
            f"{cost:.3g}",
            WITHHELD if isinstance(share, str) else f"{rare:.0%}",
        ]
        rows.append([name, *(cells if len(chosen) >= limit else [WITHHELD] * len(cells))])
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
    better = shown(int((chosen["difference"] < 0).sum()), limit, len(chosen))
    some = "a withheld number" if better == WITHHELD else count_text(better)
    text = [
        f"Plans were searched for {count_text(shown(len(chosen), limit))} {unit}(s). "
        f"The score is the mean {aim} over the steps, and lower is better. The twin expects its "
        f"chosen plan to do better than usual care in {some} of them. "
        "These are a model's estimates, not "
        "advice, and the twin knows of no harm that its variables do not show.",
        assumptions,
    ]
    sections = [Section("Summary", text, tables=[table])]
    if notices:
        sections.append(Section("Notices", items=notices))
    return Page("Treatment plans", [*sections, settings_section(settings, {})], simulated)
