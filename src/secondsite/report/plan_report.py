"""The report on a search for plans. It holds only means over stays, and no patient's rows."""

import polars as pl

from secondsite.disclosure import WITHHELD, shown
from secondsite.forecasting.forecast import ASSUMPTIONS
from secondsite.forecasting.planning import NO_TREATMENT, USUAL_CARE, FoundPlans
from secondsite.notices import kept_notices
from secondsite.report.page import Page, ReportTable, Row, Section
from secondsite.report.training import settings_section
from secondsite.report.words import count_text

_NAMES = {"chosen": "The chosen plan", NO_TREATMENT: "No treatment", USUAL_CARE: "Usual care"}
_FORMATS = {"score": ".3g", "difference": "+z.3g", "cost": ".3g", "rare": ".0%"}


def plan_means(found: FoundPlans) -> dict[str, dict[str, float | str]]:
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


def planning_page(found: FoundPlans) -> Page:
    """Return the page that compares the chosen plans with no treatment and with usual care."""
    target, unit, limit = found.target, found.unit, found.min_cell_count
    chosen = found.ranking.filter(chosen=1)
    rows: list[Row] = [
        [
            _NAMES[kind],
            *(m if isinstance(m, str) else format(m, _FORMATS[k]) for k, m in means.items()),
        ]
        for kind, means in plan_means(found).items()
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
    better = shown(int((chosen["difference"] < 0).sum()), limit, len(chosen))
    some = "a withheld number" if better == WITHHELD else count_text(better)
    text = [
        f"Plans were searched for {count_text(shown(len(chosen), limit))} {unit}(s). "
        f"The score is the mean {aim} over the steps, and lower is better. The twin expects its "
        f"chosen plan to do better than usual care in {some} of them. "
        "These are a model's estimates, not advice, and the twin knows of no harm that its "
        "variables do not show.",
        ASSUMPTIONS,
    ]
    sections = [Section("Summary", text, tables=[table])]
    if notices := kept_notices():
        sections.append(Section("Notices", items=notices))
    return Page(
        "Treatment plans", [*sections, settings_section(found.settings, {})], found.simulated
    )
