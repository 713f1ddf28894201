"""What a report says of the model beside others, or beside itself before an update."""

from collections.abc import Mapping

from secondsite.metrics.comparison import Comparison
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import MAIN, MEASURES
from secondsite.metrics.meta_analysis import (
    AS_IT_IS,
    FEWEST_SITES,
    Pooled,
)
from secondsite.metrics.publishing import HIDDEN
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.report.across import POOLED_HEADER, pooled_cells
from secondsite.report.page import ReportTable, Row, Section
from secondsite.report.tables import defined_keys, stacked
from secondsite.report.words import MOST_DESCRIBED, at_site, cell, chance_note, inline, span

_COMPARED = (*MAIN, "sensitivity", "specificity", "ppv", "net_benefit", "utility")


def comparison_sentences(validation: Validation, sites: list[EvaluatedSite]) -> list[str]:
    """Give the differences in AUROC and Brier score between two models."""
    if not validation.sites[0].comparisons:
        return []
    first, second = validation.compared
    across = validation.differences_across[validation.compared[-1]]
    differences = {at_site(validation, s): s.comparisons[second].difference for s in sites}
    few = {at_site(validation, site) for site in sites if not site.evidence.counts.has_enough()}
    pooled = across.get("auroc")
    if pooled and pooled.value is not None:
        # Sites with a small difference in Brier score also have a small variance, and would take
        # most of the weight in an average. All the patients together give a fairer figure.
        brier = (
            [difference["brier"] for difference in differences.values()] if len(sites) == 1 else []
        )
        differences = {
            "at the average site": {
                "auroc": pooled.mean,
                "brier": next(iter(brier), Estimate(None)),
            }
        }
    sentences = []
    for place, difference in list(differences.items())[:MOST_DESCRIBED]:
        gap, squares = difference["auroc"], difference["brier"]
        if gap.value is None:
            continue
        sentences.append(
            f"The difference in AUROC {place} ({first} minus {second}) is "
            f"{inline(gap, 'auroc')}{chance_note(gap)}."
        )
        if pooled and pooled.value is not None:
            sentences.append(f"At a new site, expect {span(pooled.prediction, 'auroc')}.")
        if squares.value is not None:
            whose = (
                " over all patients"
                if len(validation.assessed) >= FEWEST_SITES and len(sites) == 1
                else ""
            )
            sentences.append(
                f"The difference in Brier score{whose} is "
                f"{inline(squares, 'brier')}{chance_note(squares)}."
            )
        if place in few:
            sentences.append("There are too few events to say which is better.")
    return sentences


def update_sentences(validation: Validation) -> list[str]:
    """Say how far off the original risks were, and what recalibrating them has gained."""
    site, sentences = validation.overall or validation.sites[0], []
    if not (comparison := site.comparisons.get(validation.compared[-1])):
        return []
    if (ratio := comparison.second.get("observed_expected")) and ratio.value is not None:
        before = inline(ratio, "observed_expected")
        sentences.append(
            f"Before the update, observed/expected {at_site(validation, site)} is {before}."
        )
    for key, name in (("log_loss", "log loss"), ("brier", "Brier score")):
        if (change := comparison.difference[key]) == HIDDEN:
            return sentences
        sentences.append(
            f"The update changes the {name} by {inline(change, key)}{chance_note(change)}."
        )
    sentences.append("A fall is a gain.")
    if not site.evidence.counts.has_enough():
        sentences.append("There are too few events to say whether it helps.")
    return sentences


def comparison_section(validation: Validation) -> Section | None:
    if not validation.sites[0].comparisons:
        return None
    text = (
        "Both models are scored on the same rows and in the same bootstrap resamples of patients. "
        "The difference is {} minus {}.".format(*validation.compared)
    )
    if validation.threshold is not None:
        text += (
            " Each model raises its own alarms, but the net benefit of both weighs false alarms "
            "by the threshold of the first."
        )
    shown = (
        difference_table(validation.differences_across[validation.compared[-1]]),
        comparison_table(validation),
    )
    return Section("Comparison", [text], tables=[table for table in shown if table])


def difference_table(differences: Mapping[str, Pooled]) -> ReportTable | None:
    """Tabulate the meta-analysis of the differences between two models, if there is one."""
    rows: list[Row] = [
        [MEASURES[key].name, *pooled_cells(pooled, key, AS_IT_IS.name)]
        for key, pooled in differences.items()
        if pooled.value is not None
    ]
    caption, header = "Meta-analysis of the differences", ["Difference in", *POOLED_HEADER]
    return ReportTable("comparison_across_sites", caption, header, rows) if rows else None


def comparison_table(validation: Validation) -> ReportTable:
    """Tabulate the measures of two models, and their differences."""

    def rows(site: EvaluatedSite) -> list[Row]:
        if not (both := site.comparisons.get(validation.compared[-1])):
            return []
        return [
            [
                MEASURES[key].name,
                *(cell(m[key], key) for m in (both.first, both.second, both.difference)),
            ]
            for key in defined_keys(_COMPARED, [both.difference])
        ]

    header = ["Measure", *validation.compared, "Difference"]
    return stacked(validation, "comparison", "The two models", header, rows)


def comparison_metrics(validation: Validation) -> dict[str, object]:
    """Return the keys of metrics.json that compare the model with others."""
    if not validation.compared[1:]:
        return {"comparisons": {}}
    name = validation.compared[1]
    found: dict[str, object] = {
        "comparisons": {s.name: _as_json(s.comparisons[name]) for s in validation.sites}
    }
    if validation.overall:
        found["overall_comparison"] = _as_json(validation.overall.comparisons[name])
        found["differences_across_sites"] = validation.differences_across[name]
    return found


def _as_json(comparison: Comparison) -> dict[str, object]:
    return {key: getattr(comparison, key) for key in ("first", "second", "difference")}
