"""The summary's sentences on two models, or on one model before and after an update."""

from secondsite.metrics.estimate import Estimate
from secondsite.metrics.meta_analysis import FEWEST_SITES
from secondsite.metrics.publishing import HIDDEN
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.report.words import MOST_DESCRIBED, at_site, chance_note, inline, span


def comparison_sentences(validation: Validation, sites: list[EvaluatedSite]) -> list[str]:
    """Give the differences in AUROC and Brier score between two models."""
    first, second = validation.compared
    across = validation.differences_across
    differences = {at_site(validation, s): s.comparison.difference for s in sites if s.comparison}
    few = {at_site(validation, site) for site in sites if not site.evidence.counts.has_enough()}
    pooled = across.get("auroc")
    if pooled and pooled.value is not None:
        # Sites with a small difference in Brier score also have a small variance, and would take
        # most of the weight in an average. All the patients together give a fairer figure.
        brier = [own["brier"] for own in differences.values()] if len(sites) == 1 else []
        differences = {
            "at the average site": {
                "auroc": pooled.mean,
                "brier": next(iter(brier), Estimate(None)),
            }
        }
    sentences = []
    for place, own in list(differences.items())[:MOST_DESCRIBED]:
        gap, squares = own["auroc"], own["brier"]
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
    if not (own := site.comparison):
        return []
    if (ratio := own.second.get("observed_expected")) and ratio.value is not None:
        before = inline(ratio, "observed_expected")
        sentences.append(
            f"Before the update, observed/expected {at_site(validation, site)} is {before}."
        )
    for key, name in (("log_loss", "log loss"), ("brier", "Brier score")):
        if (change := own.difference[key]) == HIDDEN:
            return sentences
        sentences.append(
            f"The update changes the {name} by {inline(change, key)}{chance_note(change)}."
        )
    sentences.append("A fall is a gain.")
    if not site.evidence.counts.has_enough():
        sentences.append("There are too few events to say whether it helps.")
    return sentences
