"""The sentences that say how a model will do at a new site."""

from secondsite.metrics.meta_analysis import FEWEST_SITES, TRUSTED_SITES, Pooled
from secondsite.metrics.small_samples import FEWEST_EVENTS
from secondsite.metrics.validation import Validation
from secondsite.report.faults import FAULTS
from secondsite.report.words import counted, inline, joined, span

NEAR_ENOUGH = 0.8, 1.25  # the ratios of observed to expected events that need no warning
# Small sites are more often eligible if they have many events, which raises observed/expected. With
# these shares of the patients at the other sites, it gets a warning, or is not predicted at all.
SOME_LEFT_OUT, MOST_LEFT_OUT = 0.1, 0.5


def predicted(validation: Validation) -> dict[str, Pooled]:
    """Return the meta-analyses whose prediction intervals may be given as the answer."""
    found = {key: own for key, own in validation.across.items() if own.value is not None}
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
    sources["At the average site"] = {key: own.mean for key, own in predicted(validation).items()}
    sentences = []
    for where, measures in sources.items():
        known = [key for key in names if key in measures and measures[key].value is not None]
        if parts := [f"{names[key]} is {inline(measures[key], key)}" for key in known]:
            sentences.append(f"{where}, {joined(parts)}.")
    return sentences
