"""The Methods of a validation's report."""

from secondsite.metrics.small_samples import FEWEST_EVENTS
from secondsite.metrics.validation import Validation
from secondsite.report.follow_up import METHODS
from secondsite.report.page import Section


def methods_section(validation: Validation, undersampling: str) -> Section:
    intervals = "No confidence intervals were computed."
    newton = (
        "In each resample, the calibration intercept and slope are approximated by one Newton step "
        "from their estimates on the full data, and the slope's are widened to Wald's variance if "
        "theirs is smaller. "
    )
    newton = newton if validation.horizon is None else ""
    if validation.resamples:
        intervals = (
            "Confidence intervals are 95% percentile intervals from "
            f"{validation.resamples:,} bootstrap resamples of the patients within each site. All "
            f"rows of a patient are resampled together. {newton}"
            "The ECE is biased upward, and so is its interval, which often misses the true value. "
            f"With under {FEWEST_EVENTS} patients with the event or without it, the bootstrap is "
            "not used: the AUROC has Newcombe's score interval, observed/expected an exact Poisson "
            "interval if each patient has one row, proportions Wilson's interval, and other "
            "measures none."
        )
    skipped = []
    for site in validation.shown:
        defined = [m for m in site.evidence.measures.values() if m.lower is not None]
        if site.evidence.counts.has_enough() and (
            most := max((m.skipped for m in defined), default=0)
        ):
            skipped.append(f"{most:,} at {site.name}")
    text = [
        "The measures follow Van Calster et al. (arXiv 2412.10288). Tied risks count as one half "
        "in the AUROC, and the AUPRC is the step-wise average precision. The calibration intercept "
        "and slope come from unpenalised logistic regressions of the outcome on the logit of the "
        "risk; for the intercept, the slope is fixed at 1. The ECE uses 15 bins of equal width. "
        "The calibration curve is a logistic regression on a restricted cubic spline of the logit, "
        "and its confidence band allows for clustering by patient.",
        intervals,
    ]
    if validation.horizon is not None:
        ties = (
            "Tied risks count as one half in the AUROC and in C, the AUPRC is the step-wise "
            "average precision, and the ECE uses 15 bins of equal width. The smooth calibration "
            "curve is a logistic regression on a restricted cubic spline of the logit."
        )
        text[0] = f"{METHODS} {ties}"
    if skipped:
        text.append(
            "A resample is left out of a measure's interval if the measure is undefined in it. "
            f"The largest number left out for any measure was {', '.join(skipped)}."
        )
    if validation.overall:
        text.append(
            "The results for several sites together treat their patients as one sample, so those "
            "intervals do not allow for differences between sites."
        )
    if any(pooled.value is not None for pooled in validation.across.values()):
        text.append(
            "The meta-analysis follows Debray et al. (BMJ 2017;356:i6460). It pools the logit of "
            "the AUROC, the logarithm of observed/expected, and other measures as they are. Each "
            "site's variance comes from the width of its interval, and τ² is estimated by REML. "
            "The interval of the average is Hartung and Knapp's, but never narrower than the "
            "normal one. The prediction interval uses Student's t with two degrees of freedom "
            "fewer than there are sites. A site is called clearly off only after a Bonferroni "
            "correction."
        )
    return Section("Methods", [*text, undersampling] if undersampling else text)
