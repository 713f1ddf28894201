"""What a report says of several sites, and what that predicts for a new one.

The summary's sentences come first, and then the section with the meta-analysis.
"""

from collections import defaultdict

import numpy as np

from secondsite.errors import listed
from secondsite.metrics import special
from secondsite.metrics.bootstrap import FEWEST_RESAMPLES, LEVEL
from secondsite.metrics.censoring import FEW_BEGIN, FEW_REMAIN
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import MEASURES
from secondsite.metrics.meta_analysis import (
    AS_IT_IS,
    BY_EVENT_RATE,
    FEWEST_SITES,
    NEW_SITE_FREEDOM,
    PRIOR_FREEDOM,
    SCALES,
    TRUSTED_SITES,
    Pooled,
    on_scale,
)
from secondsite.metrics.small_samples import FEWEST_EVENTS
from secondsite.metrics.validation import FROM_TALLIES, TOO_FEW_SITES, EvaluatedSite, Validation
from secondsite.report.forest import forest
from secondsite.report.page import MOST_SITE_ROWS, Cell, ReportTable, Row, Section
from secondsite.report.words import cell, count_text, counted, inline, joined, span

NEAR_ENOUGH = 0.8, 1.25  # the ratios of observed to expected events that need no warning
MOST_NAMED = 4
# By measure, what the risks are where it lies below 1 and where it lies above 1.
FAULTS = {"observed_expected": ("too high", "too low"), "slope": ("too extreme", "too moderate")}

POOLED_HEADER = ["Average site (95% CI)", "New site (95% prediction interval)", "τ", "I²", "Sites"]
_IN_SENTENCES = {
    "auroc": "the AUROC",
    "harrell_c": "Harrell's C",
    "uno_c": "Uno's C",
    "observed_expected": "observed/expected",
    "intercept": "the calibration intercept",
    "slope": "the calibration slope",
    "net_benefit": "net benefit",
}


def predicted(validation: Validation) -> dict[str, Pooled]:
    """Return the meta-analyses that have a result, if that of the AUROC is among them."""
    return found if "auroc" in (found := _results(validation)) else {}


def _results(validation: Validation) -> dict[str, Pooled]:
    return {key: pooled for key, pooled in validation.across.items() if pooled.value is not None}


def _headline(validation: Validation) -> dict[str, Pooled]:
    found = _results(validation)
    return {key: found[key] for key in ("auroc", "slope", "observed_expected") if key in found}


def _of_the_sites(used: int, validation: Validation) -> str:
    total = sum(site.evidence.counts.patients > 0 for site in validation.assessed)
    which = "sites" if total == len(validation.assessed) else "scored sites"
    return f"all {total:,} {which}" if used == total else f"{used:,} of the {total:,} {which}"


def answer(validation: Validation) -> list[str]:
    """Say what the prediction intervals mean. Without a meta-analysis there is nothing to say."""
    if not (found := _headline(validation)):
        return []
    auroc = "an AUROC" if validation.outcome.task == "binary" else "a mean AUROC"
    phrases = {
        "auroc": f"{auroc} of {{}}",
        "slope": "a calibration slope of {}",
        "observed_expected": "{} observed events for each one predicted",
    }
    ranges = [phrases[key].format(span(one.prediction, key)) for key, one in found.items()]
    adapted = all(site.role == "recalibrated here" for site in validation.assessed)
    where = "At a new site like these" + (", recalibrated in the same way" if adapted else "")
    names = defaultdict(list)
    for key, pooled in found.items():
        names[pooled.sites].append(_IN_SENTENCES[key].replace("calibration ", ""))
    most, *fewer = sorted(names, reverse=True)
    basis = _of_the_sites(most, validation)
    if fewer:
        basis += f" ({'; '.join(f'{count:,} for {joined(names[count])}' for count in fewer)})"
    kind = "These are 95% prediction intervals"
    if len(ranges) == 1:
        kind = "This is a 95% prediction interval"
    return [f"{where}, expect {joined(ranges)}.", f"{kind}, from {basis}."]


def no_answer(validation: Validation) -> list[str]:
    """Say why several sites give no prediction of the AUROC at a new one."""
    if len(validation.sites) < 2 or predicted(validation) or validation.assessed[0].internal:
        return []  # of internal tests, the summary says that no external site was scored
    assessed, early = validation.assessed, validation.ending_early
    enough = [s for s in assessed if s.evidence.counts.has_enough() and s not in early]
    what = (
        "how well the model will rank patients" if _results(validation) else "how the model will do"
    )
    if len(assessed) < FEWEST_SITES <= len(validation.sites):
        return [
            f"There are too few external sites to say {what} at a new one. That needs "
            f"{FEWEST_SITES}, or the command crossvalidate."
        ]
    if len(assessed) < FEWEST_SITES:
        return [
            f"There are too few sites to say {what} at a new one. That needs {FEWEST_SITES} that "
            "it has not learned from."
        ]
    if len(enough) < FEWEST_SITES <= len(enough) + len(early):
        return [
            f"Too few sites followed enough patients until the horizon to say {what} at a new one."
        ]
    if len(enough) < FEWEST_SITES:
        return [
            f"There are too few sites with enough events to say {what} at a new one. That needs "
            f"{FEWEST_SITES}, each with {FEWEST_EVENTS} patients with the event and as many "
            "without it."
        ]
    if len(validation.eligible()) < FEWEST_SITES:
        return ["The sites have different outcomes, so their mean AUROCs cannot be pooled."]
    return ["Too few sites' AUROCs have an interval, so there is no prediction for a new site."]


def across_limitations(validation: Validation) -> list[str]:
    """Say what weakens the prediction for a new site."""
    if not (found := _headline(validation)):
        return []
    sentences = []
    if (used := min(pooled.sites for pooled in found.values())) < TRUSTED_SITES:
        sentences.append(
            f"With only {used} sites, the spread between them is poorly known, so the ranges for a "
            "new site rest partly on how much sites usually differ."
        )
    if "observed_expected" in found and (missing := _uncounted(validation)):
        sentences.append(" ".join([*missing, "That may bias its average and its range."]))
    return sentences


def _uncounted(validation: Validation) -> list[str]:
    """Say which scored sites are not in the meta-analysis of observed/expected, and why."""
    places, early = defaultdict[str, dict[str, None]](dict), set(validation.ending_early)
    for k in range(len(validation.outcome.names)):
        entering = validation.pooled_sites("observed_expected", k)
        for site in validation.assessed:
            counts, measures = site.evidence.counts, site.evidence.measures
            if site.name in entering or not counts.patients:
                continue
            why = "no event was expected"
            if site.name not in validation.tallies[k] and site in early:
                why = FEW_REMAIN
            elif measures["auroc"].reason == FEW_BEGIN:
                why = FEW_BEGIN
            elif counts.hides("patients_with_event", k):
                why = "the events are hidden to protect patients"
            places[why][_name(site)] = None
    what = "observed/expected" + " for some outcomes" * (validation.outcome.task != "binary")
    return [
        f"The meta-analysis of {what} leaves out {listed(names, MOST_NAMED)}, where {why}."
        for why, names in places.items()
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
    sources["At the average site"] = {key: one.mean for key, one in _results(validation).items()}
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
    low, high = NEAR_ENOUGH
    for k, name in enumerate(validation.outcome.names):
        for measure in FAULTS:
            each = [validation.across[key := validation.key(measure, k)].mean]
            if together and together.evidence.counts.has_enough(k):
                each.append(together.evidence.measures[key])
            found = {fault(measure, estimate) for estimate in each if estimate.value is not None}
            if len(found) == 1 and (words := found.pop()):
                slight = all(low <= e.value <= high for e in each if e.value is not None)
                outcomes[f"slightly {words}" if slight else words].append(name)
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
    """Name the sites whose calibration is off by more than chance.

    Bonferroni's correction covers every site, outcome and measure, so a model that is calibrated
    everywhere should have a site named in at most one report in twenty.
    """
    if validation.resamples < FEWEST_RESAMPLES:
        return []
    every = [(s, k) for k in range(len(validation.outcome.names)) for s in validation.assessed]
    sentences = []
    for measure, find in (("observed_expected", _ratios_off), ("slope", _slopes_off)):
        places = defaultdict(list)
        for site, k, words, value in find(validation, every, len(every) * len(FAULTS)):
            name = _name(site)
            if validation.outcome.task != "binary":
                name += f" for {listed([validation.outcome.names[k]], longest=20)}"
            places[words].append(name if value is None else f"{name} ({value:z.2f})")
        if clauses := [f"clearly {w} at {listed(n, MOST_NAMED)}" for w, n in places.items()]:
            sentences.append(
                f"By {_IN_SENTENCES[measure]}, the risks are {'; and '.join(clauses)}."
            )
    return sentences


# A site, an outcome, what is wrong with its risks, and the measure's value if that may be shown.
_Off = tuple[EvaluatedSite, int, str, float | None]


def _ratios_off(
    validation: Validation, cases: list[tuple[EvaluatedSite, int]], tests: int
) -> list[_Off]:
    """Find where observed/expected is off, by a test that holds for any number of events.

    The worst come first, and those with a hidden value last. At a tiny site with a hidden count,
    the verdict would tell how most of its patients fared, so it gets none.
    """
    found = []
    for site, k in cases:
        tiny = site.evidence.counts.patients < 2 * validation.limit - 1
        tally = validation.tallies[k].get(site.name)
        if tiny and site.name in validation.small[k]:
            continue
        if tally and (words := fault("observed_expected", tally.estimate(tests))):
            found.append((site, k, words, validation.ratio_at(site, k).value))
    return sorted(found, key=lambda off: 0 if off[3] is None else -abs(np.log(off[3] + 1e-9)))


def _slopes_off(
    validation: Validation, cases: list[tuple[EvaluatedSite, int]], tests: int
) -> list[_Off]:
    """Find where the calibration slope is off, among the sites with enough events.

    Its variance rests on the site's events and on the resamples, so the test is Student's.
    """
    cases = [(site, k) for site, k in cases if site.evidence.counts.has_enough(k)]
    each = [site.evidence.measures[validation.key("slope", k)] for site, k in cases]
    values, variances = on_scale(each, AS_IT_IS)
    events = np.array([site.evidence.counts.rarer(k) for site, k in cases], float)
    limits = special.stdtrit(
        1 / (1 / events + 2 / validation.resamples), 1 - (1 - LEVEL) / 2 / tests
    )
    gaps, found = abs(values - 1), list[_Off]()
    for at in np.argsort(-gaps, kind="stable"):
        if gaps[at] > limits[at] * variances[at] ** 0.5 and (words := fault("slope", each[at])):
            found.append((cases[at][0], cases[at][1], words, each[at].value))
    return found


def _name(site: EvaluatedSite) -> str:
    return listed([f"site {site.name}" if site.name.isdigit() else site.name], longest=24)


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
        "Each measure is pooled in a random-effects meta-analysis. The confidence interval is for "
        "the average site. The prediction interval is for the true value at one new site that is "
        "like these, and is the one to plan with."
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
    tables = [table, *_early_table(validation)]
    paragraphs = [text, " ".join(_who_entered(validation))]
    return Section("Across sites", paragraphs, tables=tables, figures=figures)


def _pooled_measures(validation: Validation) -> tuple[list[str], list[str]]:
    """Return the measures with a result: those from sites of any size, and the others."""
    outcomes, results = range(len(validation.outcome.names)), _results(validation)
    any_size, others = list[str](), list[str]()
    for measure in SCALES:
        if pooled := [k for k in outcomes if validation.key(measure, k) in results]:
            every = any(validation.of_any_size(measure, k) for k in pooled)
            (any_size if every else others).append(measure)
    return any_size, others


def _named(measures: list[str]) -> str:
    return joined([_IN_SENTENCES[measure] for measure in measures])


def _who_entered(validation: Validation) -> list[str]:
    """Say which sites each meta-analysis rests on."""
    (any_size, others), sentences = _pooled_measures(validation), []
    if any_size:
        sentences.append(f"A site counts towards {_named(any_size)} however few its events.")
        sentences += _uncounted(validation)
    if others:
        without = "without it"
        if validation.horizon is not None:
            without = "who are known not to have had it by the horizon"
        sentences.append(
            f"For {_named(others)}, a site needs {FEWEST_EVENTS} patients with the event and as "
            f"many {without}."
        )
    if early := validation.ending_early:
        names = listed(map(_name, early), MOST_NAMED)
        sentences.append(f"At {names}, few patients were followed until the horizon.")
    if len(validation.assessed) < len(validation.sites):
        sentences.append(f"{validation.internal_kind.capitalize()}s are left out.")
    return sentences


def _early_table(validation: Validation) -> list[ReportTable]:
    """Tabulate observed/expected at the sites whose follow-up ends early, if any has one."""
    rows: list[Row] = [
        [
            site.name,
            count_text(site.evidence.counts.shown("patients")),
            count_text(site.evidence.counts.shown("patients_with_event", 0)),
            cell(validation.ratio_at(site, 0), "observed_expected"),
        ]
        for site in validation.ending_early
        if site.name in validation.tallies[0] and site.name not in validation.small[0]
    ]
    header = ["Site", "Patients", "With the event", "Observed / expected (95% CI)"]
    note = (
        "Where too few remain to observe the risk by the horizon, the events are compared with "
        "those expected in the time that the site did observe."
    )
    caption = "Sites whose follow-up ends early"
    table = ReportTable("early_ending_sites", caption, header, rows, note, most_rows=MOST_SITE_ROWS)
    return [table] if rows else []


def pooled_cells(pooled: Pooled, measure: str, scale: str) -> Row:
    decimals = max(3, MEASURES[measure].decimals)
    tau = Cell(f"{pooled.tau:.{decimals}f}", "" if scale == AS_IT_IS.name else f"{scale} scale")
    ends = cell(pooled.mean, measure), span(pooled.prediction, measure)
    return [*ends, tau, f"{pooled.i2:.0%}", str(pooled.sites)]


def across_methods(validation: Validation) -> list[str]:
    """Return the paragraph of the Methods on the meta-analysis, if anything was pooled."""
    any_size, others = _pooled_measures(validation)
    if not (pooled := [measure for measure in SCALES if measure in any_size + others]):
        return []
    text = ["The random-effects meta-analysis follows Debray et al. (BMJ 2017;356:i6460)."]
    if others:
        text.append(
            f"For {_named(others)}, each site's estimate is taken to be normal, with the variance "
            "that the width of its interval implies."
        )
    if logits := [measure for measure in others if SCALES[measure].name == "logit"]:
        text.append(f"The logit is taken of {_named(logits)}.")
    if binomial := [measure for measure in any_size if measure in FROM_TALLIES]:
        text.append(
            f"For {_named(binomial)}, each site's events have a binomial likelihood in a "
            "generalised linear mixed model (Stijnen et al., Stat Med 2010;29:3046), with a log "
            "link for the first and a logit link for the second. Its variance is scaled to the "
            "sandwich variance over patients."
        )
        if any(tally.projected for tally in validation.counted(0).values()):
            text.append(
                "Where a site has few events or few patients at the horizon, its events are "
                "compared with those expected in the time that it observed. Their timing is "
                "estimated from all the sites, whose hazards are taken to be proportional."
            )
        outcomes = range(len(validation.outcome.names))
        if any(tally.under for k in outcomes for tally in validation.counted(k).values()):
            text.append(
                f"A count of events that is hidden enters as the likelihood of 1 to "
                f"{validation.limit - 1} events, with the expected number rounded."
            )
    if "net_benefit" in any_size:
        text.append(
            "For net benefit, a site's variance is one common variance over its number of patients."
        )
    elif "net_benefit" in others:
        text.append(
            "If one site's variance of net benefit for each patient is under a fifth of the mean, "
            "all take the mean."
        )
    priors = [
        f"{SCALES[measure].prior:g}{' times the event rate' * (measure in BY_EVENT_RATE)} for "
        + _IN_SENTENCES[measure]
        for measure in pooled
    ]
    text.append(
        "The SD between sites, τ, is estimated by REML. The interval of the average is Hartung and "
        "Knapp's, but never narrower than the normal one. The prediction interval integrates over "
        f"τ, under a half-t prior with {PRIOR_FREEDOM} degrees of freedom and a scale of "
        f"{joined(priors)}. Given τ, a new site's value has Student's distribution with "
        f"{NEW_SITE_FREEDOM} degrees of freedom. That interval is never narrower than the "
        "average's."
    )
    if not validation.is_score:
        text.append("A site is called clearly off only after a Bonferroni correction.")
    return [" ".join(text)]
