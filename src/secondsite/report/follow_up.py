"""The section on follow-up: how complete it was, and the observed risk over time by risk group."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from secondsite.disclosure import WITHHELD
from secondsite.metrics.censored_measures import COUNTED_TIMES, DRAWN_TIMES, RiskGroup
from secondsite.metrics.counts import total_counts
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.report.canvas import as_percent, line_style
from secondsite.report.figures import figure_for_each
from secondsite.report.page import MOST_SITE_ROWS, ReportTable, Row, Section
from secondsite.report.tables import listed_sites
from secondsite.report.words import cell, count_text, percent

if TYPE_CHECKING:
    from matplotlib.axes import Axes

METHODS = (
    "Some follow-up may end before the horizon, so the measures have their forms for censored data "
    "(McLernon et al., Ann Intern Med 2023;176:105; van Geloven et al., BMJ 2022;377:e069249). The "
    "observed risk is the Kaplan–Meier estimate or, with a competing event, the Aalen–Johansen "
    "estimate. Net benefit and the deciles of the calibration plot use it within their own rows. "
    "The AUROC, the AUPRC, the Brier score, the log loss, the ECE, the measures at the threshold "
    "and the smooth calibration curve weigh each row with a known outcome by the inverse of its "
    "probability of being followed for so long, which is estimated again in each resample. A "
    "competing event counts as no event. The slope is that of a Cox model on the complementary "
    "log-log of the risk, with follow-up cut at the horizon. The intercept, and with a competing "
    "event the slope too, come from a regression on pseudo-observations with that link. In a "
    "resample, these two and Harrell's and Uno's C are approximated by their influence functions. "
    "All this assumes that those who were lost would have fared like those who remained. With "
    "delayed entry, a row is at risk only after its entry, and the weights also make up for those "
    "whose event came first. Net benefit and the mean predicted risk then use the weights, and the "
    "regressions use the weighted labels in place of pseudo-observations."
)


def follow_up_sentence(validation: Validation) -> list[str]:
    """Say at which horizon the risks were judged, and how much follow-up was lost before it."""
    if validation.horizon is None:
        return []
    counts = total_counts(
        [validation.by_role[role].counts for role in {s.role for s in validation.assessed}]
    )
    known = not (counts.hides("censored") or counts.hides("rows"))
    share = f"{(counts.censored or 0) / max(counts.rows, 1):.0%}" if known else "some"
    return [
        f"The risks are judged at a horizon of {_horizon(validation)}. Follow-up was lost before "
        f"that in {share} of the rows, which the measures allow for."
    ]


def _horizon(validation: Validation) -> str:
    return f"{validation.horizon:g} {validation.time_unit}".strip()


def follow_up_section(validation: Validation) -> Section | None:
    """Return the section, if the predictions have follow-up."""
    if validation.horizon is None:
        return None
    text = (
        "Each figure divides the rows into groups of equal size by their predictions, and shows "
        "each group's observed risk up to the horizon. Under it are the numbers still at risk."
    )
    if not validation.is_score:
        text += " A marker at the horizon shows the group's mean predicted risk."
    caption, plot = "Observed risk over time, by risk group", partial(_plot, validation)
    figures = figure_for_each(
        validation, "risk_over_time", caption, "risk_groups", plot, 4.4, (3, 1)
    )
    return Section("Follow-up", [text], tables=[_completeness(validation)], figures=figures)


def _completeness(validation: Validation) -> ReportTable:
    def row(site: EvaluatedSite) -> Row:
        counts = site.evidence.counts
        events = counts.shown("patients_with_event", 0)
        if isinstance(events, int) or counts.rows > counts.patients:
            events = counts.shown("rows_with_event", 0)
        each = [events, *map(counts.shown, ("competing", "censored", "followed"))]
        complete = (counts.time_followed or 0) / (counts.time_possible or 1)
        return [
            site.heading,
            *map(count_text, each),
            WITHHELD if counts.hides("time_followed") else percent(complete),
            cell(site.evidence.measures["observed_risk"], "observed_risk"),
        ]

    header = [
        "Site",
        "Event",
        "Competing event",
        "Lost before the horizon",
        "Followed to the horizon",
    ]
    header += ["Time observed", "Observed risk"]
    note = (
        "The counts are of rows. The time observed is the completeness of follow-up: a share of "
        "the time up to the horizon or to an event (Clark et al., Lancet 2002;359:1309). Elsewhere "
        "in this report, counts of those without the event include those who were lost."
    )
    caption = f"How follow-up stood at the horizon of {_horizon(validation)}"
    rows = list(map(row, listed_sites(validation)))
    return ReportTable("follow_up", caption, header, rows, note, most_rows=MOST_SITE_ROWS)


def _plot(validation: Validation, groups: list[RiskGroup], axes: "Axes", below: "Axes") -> None:
    horizon = validation.horizon or 0
    drawn, counted = (np.linspace(0, horizon, n) for n in (DRAWN_TIMES, COUNTED_TIMES))
    for at, group in enumerate(groups):
        style = line_style(at)
        mean = f"{group.mean_risk:.3g}" if validation.is_score else percent(group.mean_risk)
        axes.plot(drawn, group.observed, label=f"Group {at + 1}, mean {mean}", **style)
        if not validation.is_score:
            axes.plot(horizon, group.mean_risk, "<", color=style["color"])
        for time, count in zip(counted, group.at_risk, strict=True):
            below.text(time, at, count_text(count), ha="center", va="center", fontsize=8)
    axes.set(ylabel="Observed risk", ylim=(0, None), xlim=(-0.1 * horizon, 1.1 * horizon))
    as_percent(axes.yaxis)
    below.set_yticks(
        range(len(groups)), [f"Group {at + 1}" for at in range(len(groups))], fontsize=8
    )
    unit = f", in {validation.time_unit}" if validation.time_unit else ""
    below.set(xlabel=f"Time since the prediction{unit}", ylim=(-0.6, len(groups) - 0.4))
    below.set_xticks(
        counted, [f"{time:.0f}" if horizon >= 100 else f"{time:.3g}" for time in counted]
    )
    below.tick_params(left=False)
    below.spines["left"].set_visible(False)
