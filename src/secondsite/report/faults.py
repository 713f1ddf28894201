"""The sentences on miscalibration among many sites: at them all, and at those that stand out."""

from collections import defaultdict

import numpy as np

from secondsite.errors import listed
from secondsite.metrics.bootstrap import LEVEL
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.meta_analysis import SCALES, on_scale
from secondsite.metrics.special import normal_quantile
from secondsite.metrics.validation import EvaluatedSite, Validation

MOST_NAMED = 4
# By measure, what the risks are where it lies below 1 and where it lies above 1.
FAULTS = {"observed_expected": ("too high", "too low"), "slope": ("too extreme", "too moderate")}


def fault(measure: str, estimate: Estimate) -> str | None:
    """Return what is wrong with the risks if the measure's interval excludes 1, or else None."""
    if estimate.value is None or not estimate.excludes(1):
        return None
    if estimate.value < 0 and estimate.excludes(0):
        return "reversed (check which label is the event)"
    return FAULTS[measure][estimate.value > 1]


def general_faults(validation: Validation) -> list[str]:
    """Say where the calibration is clearly off, for all the patients and at the average site."""
    together, outcomes = validation.assessed_together, defaultdict(list)
    for k, name in enumerate(validation.outcome.names):
        for measure in FAULTS:
            each = [validation.across[key := validation.key(measure, k)].mean]
            if together and together.evidence.counts.has_enough(k):
                each.append(together.evidence.measures[key])
            found = {fault(measure, own) for own in each if own.value is not None}
            if len(found) == 1 and (words := found.pop()):
                outcomes[words].append(name)
    binary = validation.outcome.task == "binary"
    parts = [w if binary else f"{w} for {listed(own, MOST_NAMED)}" for w, own in outcomes.items()]
    return (
        [f"On the whole, the risks are {(' and ' if binary else '; ').join(parts)}."]
        if parts
        else []
    )


def outliers(validation: Validation) -> list[str]:
    """Name the sites whose calibration is off by more than chance, allowing for their number."""
    every = [(s, k) for k in range(len(validation.outcome.names)) for s in validation.assessed]
    cases, sentences = [(s, k) for s, k in every if s.evidence.counts.has_enough(k)], []
    limit = normal_quantile(1 - (1 - LEVEL) / 2 / len(every))
    for measure, name in zip(FAULTS, ("observed/expected", "the calibration slope"), strict=True):
        each = [site.evidence.measures[validation.key(measure, k)] for site, k in cases]
        values, variances = on_scale(each, SCALES[measure])
        if measure == "observed_expected":  # a small site's resamples may understate chance
            variances = np.maximum(variances, [_chance_variance(site, k) for site, k in cases])
        gaps, places = np.abs(values - SCALES[measure].forward(np.ones(1))), defaultdict(list)
        for at in np.argsort(-gaps, kind="stable"):
            if gaps[at] > limit * np.sqrt(variances[at]) and (words := fault(measure, each[at])):
                places[words].append(_place(validation, cases[at][0], cases[at][1], measure))
        if clauses := [f"clearly {w} at {listed(own, MOST_NAMED)}" for w, own in places.items()]:
            sentences.append(f"By {name}, the risks are {'; and '.join(clauses)}.")
    for side, words in zip((-1, 1), FAULTS["observed_expected"], strict=True):
        short = [(s, k) for s, k in every if s.evidence.counts.shortfall(k, len(every)) == side]
        if short and validation.resamples:
            names = listed(
                (_place(validation, s, k, "observed_expected") for s, k in short), MOST_NAMED
            )
            sentences.append(
                f"At {names}, which no meta-analysis can include, the risks are far {words}."
            )
    return sentences


def _chance_variance(site: EvaluatedSite, outcome: int) -> float:
    """Return the binomial variance of the logarithm of observed/expected, for true risks."""
    counts = site.evidence.counts
    if counts.hides("expected_rows", outcome):
        return 0.0
    return 1 / max(counts.expected_rows[outcome], 1e-9) - 1 / counts.rows


def _place(validation: Validation, site: EvaluatedSite, outcome: int, measure: str) -> str:
    """Name a site, and the outcome if there are several, with the measure's value there."""
    name = listed([f"site {site.name}" if site.name.isdigit() else site.name], longest=24)
    if validation.outcome.task != "binary":
        name += f" for {listed([validation.outcome.names[outcome]], longest=20)}"
    return f"{name} ({site.evidence.measures[validation.key(measure, outcome)].value:z.2f})"
