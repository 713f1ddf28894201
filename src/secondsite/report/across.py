"""What a report says of several sites, and what that predicts for a new one.

The summary's sentences come first, and then the section with the meta-analysis.
"""

from collections import defaultdict
from statistics import NormalDist
from typing import TYPE_CHECKING

import numpy as np

from secondsite.errors import listed
from secondsite.metrics.bootstrap import LEVEL
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import MEASURES
from secondsite.metrics.meta_analysis import (
    AS_IT_IS,
    FEWEST_SITES,
    SCALES,
    TRUSTED_SITES,
    Pooled,
    on_scale,
)
from secondsite.metrics.small_samples import FEWEST_EVENTS
from secondsite.metrics.validation import (
    TOO_FEW_SITES,
    EvaluatedSite,
    Validation,
)
from secondsite.report.forest import forest
from secondsite.report.page import MOST_SITE_ROWS, Cell, ReportTable, Row, Section
from secondsite.report.words import cell, counted, inline, joined, span

if TYPE_CHECKING:
    pass

NEAR_ENOUGH = 0.8, 1.25  # the ratios of observed to expected events that need no warning
# Small sites are more often eligible if they have many events, which raises observed/expected. With
# these shares of the patients at the other sites, it gets a warning, or is not predicted at all.
SOME_LEFT_OUT, MOST_LEFT_OUT = 0.1, 0.5

MOST_NAMED = 4
# By measure, what the risks are where it lies below 1 and where it lies above 1.
FAULTS = {"observed_expected": ("too high", "too low"), "slope": ("too extreme", "too moderate")}

POOLED_HEADER = ["Average site (95% CI)", "New site (95% prediction interval)", "τ", "I²", "Sites"]


def predicted(validation: Validation) -> dict[str, Pooled]:
    """Return the meta-analyses whose prediction intervals may be given as the answer."""
    found = {key: pooled for key, pooled in validation.across.items() if pooled.value is not None}
    if validation.share_not_eligible > MOST_LEFT_OUT:
        found.pop("observed_expected", None)
    return found if "auroc" in found else {}


def answer(validation: Validation) -> list[str]:
    """Say what the prediction intervals mean. Without a meta-analysis there is nothing to say."""
    if not (found := predicted(validation)):
        return []
    auroc = "an AUROC" if validation.outcome.task == "binary" else "a mean AUROC"
    phrases = {
        "auroc": f"{auroc} of {{}}",
        "slope": "a calibration slope of {}",
        "observed_expected": "{} observed events for each one predicted",
    }
    ranges = [w.format(span(found[k].prediction, k)) for k, w in phrases.items() if k in found]
    adapted = all(site.role == "recalibrated here" for site in validation.assessed)
    where = "At a new site like these" + (", recalibrated in the same way" if adapted else "")
    sentences, used = [f"{where}, expect {joined(ranges)}."], found["auroc"].sites
    if used < TRUSTED_SITES:
        sentences.append(
            f"There are too few sites to trust that: with under {TRUSTED_SITES}, the spread "
            "between sites is poorly known."
        )
    share, ratio = validation.share_not_eligible, validation.across.get("observed_expected")
    biased = share > SOME_LEFT_OUT and ratio and ratio.value is not None
    if ratio and ratio.prediction_lower and ratio.prediction_upper and not (biased or adapted):
        beyond = ratio.prediction_lower < NEAR_ENOUGH[0], ratio.prediction_upper > NEAR_ENOUGH[1]
        if ways := [w for w, far in zip(FAULTS["observed_expected"], beyond, strict=True) if far]:
            sentences.append(
                f"The risks may be much {' or '.join(ways)}, so check them there before use."
            )
    total = len(validation.assessed)
    basis = f"all {total:,} sites" if used == total else f"{used:,} of the {total:,} sites"
    kind = "The ranges are 95% prediction intervals"
    if len(ranges) == 1:
        kind = "The range is a 95% prediction interval"
    sentences.append(f"{kind}, from a meta-analysis of {basis}.")
    if biased:
        effect = "is biased" if "observed_expected" in found else "cannot be predicted"
        sentences.append(
            f"Sites with too few events, or non-events, are not in it. They hold {share:.0%} of "
            f"the patients, so observed/expected {effect}."
        )
    return sentences


def no_answer(validation: Validation) -> list[str]:
    """Say why several sites give no prediction for a new one."""
    if len(validation.sites) < 2 or predicted(validation) or validation.assessed[0].internal:
        return []  # of internal tests, the summary says that no external site was scored
    if len(validation.eligible()) >= FEWEST_SITES:
        return ["The sites' AUROCs have no intervals, so there is no prediction for a new site."]
    if sum(site.evidence.counts.has_enough() for site in validation.assessed) >= FEWEST_SITES:
        return ["The sites have different outcomes, so their mean AUROCs cannot be pooled."]
    large = " with enough events" if len(validation.assessed) >= FEWEST_SITES else ""
    return [
        f"There are too few sites{large} to say how the model will do at a new one. That needs "
        f"{FEWEST_SITES} that it has not learned from, each with {FEWEST_EVENTS} patients with the "
        "event and as many without it."
    ]


def overview(validation: Validation) -> list[str]:
    """Give the main measures of all the patients together, and of the average site."""
    binary = validation.outcome.task == "binary"
    names = {"auroc": "the AUROC" if binary else "the mean AUROC"}
    if binary:
        names |= {"observed_expected": "observed/expected", "slope": "the calibration slope"}
    sources = {}
    if together := validation.assessed_together:
        scored = sum(site.evidence.counts.patients > 0 for site in validation.assessed)
        everyone = (
            f"For the scored patients of {counted(together.added or scored, 'site')} together"
        )
        sources[everyone] = together.evidence.measures
    sources["At the average site"] = {
        key: pooled.mean for key, pooled in predicted(validation).items()
    }
    sentences = []
    for where, measures in sources.items():
        known = [key for key in names if key in measures and measures[key].value is not None]
        if parts := [f"{names[key]} is {inline(measures[key], key)}" for key in known]:
            sentences.append(f"{where}, {joined(parts)}.")
    return sentences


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
            found = {fault(measure, estimate) for estimate in each if estimate.value is not None}
            if len(found) == 1 and (words := found.pop()):
                outcomes[words].append(name)
    binary = validation.outcome.task == "binary"
    parts = [
        w if binary else f"{w} for {listed(names, MOST_NAMED)}" for w, names in outcomes.items()
    ]
    return (
        [f"On the whole, the risks are {(' and ' if binary else '; ').join(parts)}."]
        if parts
        else []
    )


def outliers(validation: Validation) -> list[str]:
    """Name the sites whose calibration is off by more than chance, allowing for their number."""
    every = [(s, k) for k in range(len(validation.outcome.names)) for s in validation.assessed]
    cases, sentences = [(s, k) for s, k in every if s.evidence.counts.has_enough(k)], []
    limit = NormalDist().inv_cdf(1 - (1 - LEVEL) / 2 / len(every))
    for measure, name in zip(FAULTS, ("observed/expected", "the calibration slope"), strict=True):
        each = [site.evidence.measures[validation.key(measure, k)] for site, k in cases]
        values, variances = on_scale(each, SCALES[measure])
        if measure == "observed_expected":  # a small site's resamples may understate chance
            variances = np.maximum(variances, [_chance_variance(site, k) for site, k in cases])
        gaps, places = np.abs(values - SCALES[measure].forward(np.ones(1))), defaultdict(list)
        for at in np.argsort(-gaps, kind="stable"):
            if gaps[at] > limit * np.sqrt(variances[at]) and (words := fault(measure, each[at])):
                places[words].append(_place(validation, cases[at][0], cases[at][1], measure))
        if clauses := [
            f"clearly {w} at {listed(names, MOST_NAMED)}" for w, names in places.items()
        ]:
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


def across_section(validation: Validation) -> Section | None:
    """Return the meta-analysis, or the reason why there is none, if there are several sites."""
    if len(validation.sites) < 2:
        return None
    found = {}
    for k, outcome in [(None, ""), *enumerate(validation.outcome.names)]:
        for measure in SCALES if k is not None else ["auroc"]:
            name, key = MEASURES[measure].name, validation.key(measure, k)
            if validation.outcome.task != "binary":
                name = f"{name}: {outcome or 'mean over the outcomes'}"
            if key in validation.across and validation.across[key].value is not None:
                found[name] = measure, key
    if not found:
        reason = validation.across["auroc"].reason or TOO_FEW_SITES
        return Section("Across sites", [f"There is no meta-analysis, because {reason}."])
    together = validation.assessed_together
    rows: list[Row] = [
        [
            name,
            *([cell(together.evidence.measures[key], measure)] if together else []),
            *pooled_cells(validation.across[key], measure, SCALES[measure].name),
        ]
        for name, (measure, key) in found.items()
    ]
    text = (
        "Each measure is pooled in a random-effects "
        "meta-analysis. The confidence interval is for the average site. The prediction interval "
        "is for the true value at one new site that is like these, and is the one to plan with. "
        f"Sites with under {FEWEST_EVENTS} patients with the event, or without it, are left out of "
        "the meta-analysis, and so are internal tests."
    )
    if validation.share_not_eligible > SOME_LEFT_OUT:
        text += (
            f" Here that leaves out {validation.share_not_eligible:.0%} of the patients. A small "
            "site is more likely to enter if it happens to have many events, which raises the "
            "average of observed/expected, so compare that "
            "with the figure for all the patients together."
        )
    note = (
        "τ is the standard deviation of the true values between sites. I² is the share of the "
        "variation between the sites' estimates that is not due to chance."
    )
    header = ["Measure", *(["All patients together (95% CI)"] if together else []), *POOLED_HEADER]
    caption = "Performance across sites"
    table = ReportTable("across_sites", caption, header, rows, note, most_rows=MOST_SITE_ROWS)
    further = [k for k in ("intercept", "net_benefit") if (k, k) in found.values()]
    figures = [forest(validation, "forest_further", further)] if further else []
    return Section("Across sites", [text], tables=[table], figures=figures)


def pooled_cells(pooled: Pooled, measure: str, scale: str) -> Row:
    decimals = max(3, MEASURES[measure].decimals)
    tau = Cell(f"{pooled.tau:.{decimals}f}", "" if scale == AS_IT_IS.name else f"{scale} scale")
    ends = cell(pooled.mean, measure), span(pooled.prediction, measure)
    return [*ends, tau, f"{pooled.i2:.0%}", str(pooled.sites)]


def across_methods(validation: Validation) -> list[str]:
    """Describe the meta-analysis, if anything was pooled."""
    if all(pooled.value is None for pooled in validation.across.values()):
        return []
    return [
        "The meta-analysis follows Debray et al. (BMJ 2017;356:i6460). The SD between sites, τ, is "
        "estimated by REML, and the prediction interval integrates over it."
    ]
