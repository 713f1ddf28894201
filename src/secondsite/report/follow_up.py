"""The section on follow-up: how complete it was, and the observed risk over time by risk group."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from secondsite.disclosure import WITHHELD
from secondsite.metrics.censored_measures import COUNTED_TIMES, DRAWN_TIMES, RiskGroup
from secondsite.metrics.counts import Counts, total_counts
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.report.canvas import as_percent, line_style
from secondsite.report.figures import figure_for_each
from secondsite.report.page import MOST_SITE_ROWS, ReportTable, Row, Section
from secondsite.report.tables import listed_sites
from secondsite.report.words import cell, count_text, percent

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _assessed_counts(validation: Validation) -> Counts:
    roles = {site.role for site in validation.assessed}
    return total_counts([validation.by_role[role].counts for role in roles])


def _occurs(validation: Validation, ending: str) -> bool | None:
    """Tell whether any row's follow-up ended in this way, or None if only hidden counts could."""
    each = [total.counts.shown(ending) for total in validation.by_role.values()]
    if any(isinstance(count, int) and count for count in each):
        return True
    return None if any(isinstance(count, str) for count in each) else False


def follow_up_methods(validation: Validation) -> str:
    """Describe how this validation allowed for the follow-up that its rows had."""
    censored, competing = (_occurs(validation, ending) for ending in ("censored", "competing"))
    delayed = any(site.evidence.delayed_entry for site in validation.sites)
    weighted, risks = censored is not False or delayed, not validation.is_score
    opening = {
        True: "Follow-up ended before the horizon in some rows, so the",
        None: "To allow for any follow-up that ended before the horizon, the",
        False: "Nobody was censored before the horizon. The",
    }[censored]
    text = [
        f"{opening} measures are those for times to an event (McLernon et al., Ann Intern Med "
        "2023;176:105; van Geloven et al., BMJ 2022;377:e069249)."
    ]
    estimate = {
        True: "the Aalen–Johansen estimate",
        None: "the Aalen–Johansen estimate, which is Kaplan–Meier's if no event competes",
        False: "the Kaplan–Meier estimate",
    }[competing]
    share = "the share of the rows that had the event by then"
    text.append(f"The observed risk is {estimate if weighted else share}.")
    if weighted:
        if risks and not delayed:
            text.append("Net benefit and the calibration plot's groups use it in their own rows.")
        others = "The AUROC, the AUPRC, the Brier score, the log loss, the ECE, the smooth "
        others = f"{others}calibration curve" if risks else "The AUROC, the AUPRC"
        again = ", which is estimated again in each resample" if validation.resamples else ""
        text.append(
            f"{others} and any measures at a threshold weigh each row with a known outcome by the "
            f"inverse of its probability of being followed for so long{again}."
        )
    if competing is not False:
        text.append(f"{'A' if competing else 'Any'} competing event counts as no event.")
    if delayed:
        text.append(
            "Some rows entered late. Each is at risk only after its entry, and the weights also "
            "make up for those whose event came before they could enter."
            + " Net benefit and the mean predicted risk use these weights."
            * risks
        )
    if risks:
        text.append(_calibration_methods(competing, delayed, weighted))
    if validation.resamples:
        text.append(
            f"In a resample, {'the intercept, the slope, and ' * risks}Harrell's and Uno's C are "
            "approximated by their influence functions."
        )
    if censored is not False:
        text.append("All this assumes that the censored would have fared like those who remained.")
    return " ".join(text)


def _calibration_methods(competing: bool | None, delayed: bool, weighted: bool) -> str:
    fitted = "pseudo-observations" if weighted else "the outcomes"
    fitted += " (or, at a site with delayed entry, of the weighted outcomes)" * delayed
    slope = "The slope is that of a Cox model on the same scale, with follow-up cut at the horizon"
    if competing is not False:
        slope += ", except at a site with a competing event, where it comes from such a regression"
    return (
        f"The calibration intercept comes from a regression of {fitted} on the complementary "
        f"log-log of the risk, with that link. {slope}."
    )


def follow_up_sentence(validation: Validation) -> list[str]:
    """Say at which horizon the risks were judged, and how many rows were censored before it."""
    if validation.horizon is None:
        return []
    counts = _assessed_counts(validation)
    rows = "patients" if counts.rows == counts.patients and not counts.hides("rows") else "rows"
    if counts.hides("censored") or counts.hides("rows"):
        censored = "the measures allow for any follow-up that ended sooner"
    elif counts.censored:
        share = counts.censored / counts.rows
        text = "under 1%" if share < 0.01 else f"{share:.0%}"
        censored = f"{text} of the {rows} were censored before it, which the measures allow for"
    else:
        censored = "nobody was censored before it"
    return [f"The horizon is {_horizon(validation)}, and {censored}."]


def _horizon(validation: Validation) -> str:
    horizon, unit = validation.horizon or 0, validation.time_unit
    horizon = round(horizon, 2) if horizon > 1 else horizon
    if not unit:
        return f"{horizon:g} (in the unit of follow-up)"
    return f"{horizon:g} {unit.removesuffix('s') if horizon == 1 else unit}"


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
        "Censored before the horizon",
        "Followed to the horizon",
    ]
    header += ["Time observed", "Observed risk"]
    note = (
        "The counts are of rows. The time observed is the completeness of follow-up: a share of "
        "the time up to the horizon or to an event (Clark et al., Lancet 2002;359:1309). Elsewhere "
        "in this report, counts of those without the event include the censored."
    )
    caption = f"How follow-up stood at the horizon, which is {_horizon(validation)}"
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
    unit = f", in {validation.time_unit}" if validation.time_unit else ", in the unit of follow-up"
    below.set(xlabel=f"Time since the prediction{unit}", ylim=(-0.6, len(groups) - 0.4))
    below.set_xticks(
        counted, [f"{time:.0f}" if horizon >= 100 else f"{time:.3g}" for time in counted]
    )
    below.tick_params(left=False)
    below.spines["left"].set_visible(False)
