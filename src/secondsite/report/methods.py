"""The Methods of a report. They describe only what was computed for it."""

from collections.abc import Sequence

from secondsite.metrics.small_samples import FEWEST_EVENTS
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.report.across import across_methods
from secondsite.report.calibration import calibration_methods
from secondsite.report.follow_up import follow_up_methods
from secondsite.report.page import Section
from secondsite.report.subgroups import subgroup_methods
from secondsite.report.words import joined


def methods_section(validation: Validation, development: Sequence[str]) -> Section:
    """`development` has the paragraphs on how the model was developed, if it is one of ours."""
    text = [*development, _measures(validation), _intervals(validation), _skipped(validation)]
    text.append(_imputations(validation))
    if validation.overall and validation.resamples:
        text.append(
            "The results for several sites together treat their patients as one sample, so those "
            "intervals do not allow for differences between sites."
        )
    text += across_methods(validation)
    text += [*calibration_methods(validation), *subgroup_methods(validation)]
    return Section("Methods", list(filter(None, text)))


def _results(validation: Validation) -> list[EvaluatedSite]:
    return [*validation.sites, *validation.totals]


def _given(
    sites: Sequence[EvaluatedSite], validation: Validation, measure: str, *, interval: bool = False
) -> bool:
    """Return whether any of these sites shows a measure of any outcome, or its interval."""
    keys = {validation.key(measure, k) for k in range(len(validation.outcome.names))}
    found = (site.evidence.measures.get(key) for site in sites for key in keys)
    return any(one and (one.lower if interval else one.value) is not None for one in found)


def _measures(validation: Validation) -> str:
    sites = _results(validation)
    text = ["The measures follow Van Calster et al. (arXiv 2412.10288)."]
    if validation.horizon is not None:
        text = [follow_up_methods(validation)]
    if _given(sites, validation, "auroc"):
        both = " and in C" * _given(sites, validation, "harrell_c")
        text.append(
            f"Tied {'scores' if validation.is_score else 'risks'} count as one half in the "
            f"AUROC{both}, and the AUPRC is the step-wise average precision."
        )
    if validation.horizon is None and _given(sites, validation, "intercept"):
        text.append(
            "The calibration intercept comes from an unpenalised logistic regression of the "
            "outcome with the logit of the risk as an offset."
        )
        if _given(sites, validation, "slope"):
            text.append("The calibration slope comes from one with that logit as its predictor.")
    if _given(sites, validation, "ece"):
        text.append("The ECE uses 15 bins of equal width.")
    plots = (c.calibration for site in validation.shown for c in site.evidence.curves.values())
    if any(plot and plot.smooth for plot in plots):
        band = ", and its confidence band allows for clustering by patient"
        text.append(
            "The smooth calibration curve is a logistic regression on a restricted cubic spline "
            f"of the logit{band * (validation.horizon is None)}."
        )
    return " ".join(text)


def _intervals(validation: Validation) -> str:
    sites, outcomes = _results(validation), range(len(validation.outcome.names))
    if not any(one.lower is not None for s in sites for one in s.evidence.measures.values()):
        return "No confidence intervals were computed for the measures."
    large = [s for s in sites if any(s.evidence.counts.has_enough(k) for k in outcomes)]
    small = [s for s in sites if not all(s.evidence.counts.has_enough(k) for k in outcomes)]
    text = []
    if large:
        text.append(
            "Confidence intervals are 95% percentile intervals from "
            f"{validation.resamples:,} bootstrap resamples of the patients within each site."
        )
        if any(site.evidence.counts.rows > site.evidence.counts.patients for site in large):
            text.append("All rows of a patient are resampled together.")
        if validation.horizon is None and _given(large, validation, "slope", interval=True):
            text.append(
                "In each resample, the calibration intercept and slope are approximated by one "
                "Newton step from their estimates on the full data, and the slope's are widened "
                "to Wald's variance if theirs is smaller."
            )
        if _given(large, validation, "ece", interval=True):
            text.append(
                "The ECE is biased upward, and so is its interval, which often misses the true "
                "value."
            )
    if small:
        rules = {
            "auroc": "the AUROC has Newcombe's score interval",
            "observed_expected": "observed/expected has an exact Poisson interval",
            "specificity": "proportions have Wilson's interval",
        }
        used = [
            rule for key, rule in rules.items() if _given(small, validation, key, interval=True)
        ]
        text.append(
            f"With under {FEWEST_EVENTS} patients with the event or without it, the bootstrap is "
            f"not used{f': {joined(used)}' if used else ''}."
        )
    if any(_has_wilson_interval(validation, site) for site in large):
        text.append(
            f"A proportion with under {FEWEST_EVENTS} patients on one side has Wilson's interval."
        )
    return " ".join(text)


def _imputations(validation: Validation) -> str:
    each = [site.evidence.imputations for site in validation.exact or validation.sites]
    if not any(each):
        return ""
    fewest = max(FEWEST_EVENTS, validation.limit)
    single = ["the ROC, precision-recall and calibration curves"]
    single += ["the risk groups"] * (validation.horizon is not None)
    single += ["the comparisons with other models"] * bool(validation.compared[1:])
    single += ["the subgroups' differences within sites"] * any(
        len(pooled.sites) > 1 for pooled in validation.pooled_subgroups
    )
    single += ["the measures of alarms"] * (
        validation.threshold is None and _given(validation.sites, validation, "sensitivity")
    )
    return (
        f"The missing predictors of the patients who were scored were imputed {max(each)} times, "
        "by chained equations with predictive mean matching and with the outcome. Each site or "
        "fold was imputed from its own patients alone. The measures and the decision curve were "
        "computed in each imputation, with the bootstrap's variance, and pooled by Rubin's rules, "
        "on the logit scale for concordance and the log scale for observed/expected. "
        "They estimate how the model performs when its predictors are measured, "
        "and their intervals include the variance between imputations. A predictor that was "
        f"known in under {fewest} of those patients with the event, or without it, was "
        "instead imputed once by the model, from the patient's other predictors. That single "
        "imputation does not use the outcome. It was used for every missing value behind "
        f"{joined([*single, 'the risks in predictions.csv'])}."
    )


def _has_wilson_interval(validation: Validation, site: EvaluatedSite) -> bool:
    draws, keys = site.evidence.draws, ("sensitivity", "specificity", "ppv", "npv")
    shown = (key for key in keys if _given([site], validation, key, interval=True))
    return any(key in draws and draws[key].limits for key in shown)


def _skipped(validation: Validation) -> str:
    skipped = []
    for site in validation.shown:
        defined = [m for m in site.evidence.measures.values() if m.lower is not None]
        if site.evidence.counts.has_enough() and (
            most := max((m.skipped for m in defined), default=0)
        ):
            skipped.append(f"{most:,} at {site.name}")
    if not skipped:
        return ""
    return (
        "A resample is left out of a measure's interval if the measure is undefined in it. "
        f"The largest number left out for any measure was {', '.join(skipped)}."
    )
