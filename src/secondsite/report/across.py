"""The section on how performance varies across sites, and what that predicts for a new one."""

from collections.abc import Mapping

from secondsite.metrics.measures import MEASURES
from secondsite.metrics.meta_analysis import AS_IT_IS, SCALES, Pooled
from secondsite.metrics.small_samples import FEWEST_EVENTS
from secondsite.metrics.validation import TOO_FEW_SITES, Validation
from secondsite.report.answer import SOME_LEFT_OUT
from secondsite.report.forests import forest
from secondsite.report.page import MOST_SITE_ROWS, Cell, ReportTable, Row, Section
from secondsite.report.words import cell, span

_HEADER = ["Average site (95% CI)", "New site (95% prediction interval)", "τ", "I²", "Sites"]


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
            *_cells(validation.across[key], measure, SCALES[measure].name),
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
    header = ["Measure", *(["All patients together (95% CI)"] if together else []), *_HEADER]
    caption = "Performance across sites"
    table = ReportTable("across_sites", caption, header, rows, note, most_rows=MOST_SITE_ROWS)
    further = [k for k in ("intercept", "net_benefit") if (k, k) in found.values()]
    figures = [forest(validation, "forest_further", further)] if further else []
    return Section("Across sites", [text], tables=[table], figures=figures)


def difference_table(differences: Mapping[str, Pooled]) -> ReportTable | None:
    """Tabulate the meta-analysis of the differences between two models, if there is one."""
    rows: list[Row] = [
        [MEASURES[key].name, *_cells(own, key, AS_IT_IS.name)]
        for key, own in differences.items()
        if own.value is not None
    ]
    caption, header = "Meta-analysis of the differences", ["Difference in", *_HEADER]
    return ReportTable("comparison_across_sites", caption, header, rows) if rows else None


def _cells(pooled: Pooled, measure: str, scale: str) -> Row:
    decimals = max(3, MEASURES[measure].decimals)
    tau = Cell(f"{pooled.tau:.{decimals}f}", "" if scale == AS_IT_IS.name else f"{scale} scale")
    ends = cell(pooled.mean, measure), span(pooled.prediction, measure)
    return [*ends, tau, f"{pooled.i2:.0%}", str(pooled.sites)]
