"""What a report says of several sites, and what that predicts for a new one.

The summary's sentences come first, then the section with the meta-analysis, then the forest plots.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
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
    MOST_APART,
    TOO_FEW_SITES,
    EvaluatedSite,
    Validation,
    by_size,
)
from secondsite.report.canvas import GUIDE, ROUND_TICKS, draw, label
from secondsite.report.figures import BLUE, RED, whiskers
from secondsite.report.page import MOST_SITE_ROWS, Cell, Figure, ReportTable, Row, Section
from secondsite.report.words import cell, counted, inline, joined, span

if TYPE_CHECKING:
    from matplotlib.axes import Axes

NEAR_ENOUGH = 0.8, 1.25  # the ratios of observed to expected events that need no warning
# Small sites are more often eligible if they have many events, which raises observed/expected. With
# these shares of the patients at the other sites, it gets a warning, or is not predicted at all.
SOME_LEFT_OUT, MOST_LEFT_OUT = 0.1, 0.5

MOST_NAMED = 4
# By measure, what the risks are where it lies below 1 and where it lies above 1.
FAULTS = {"observed_expected": ("too high", "too low"), "slope": ("too extreme", "too moderate")}

_HEADER = ["Average site (95% CI)", "New site (95% prediction interval)", "τ", "I²", "Sites"]

GREY = "#505c6a"
PERFECT = {"observed_expected": 1.0, "intercept": 0.0, "slope": 1.0, "net_benefit": 0.0}
# An axis stays within these limits, unless most of the sites lie beyond them.
_USUAL = {"observed_expected": (0.1, 10.0), "intercept": (-3.0, 3.0), "slope": (-0.5, 3.0)}
_RATIO_TICKS = (0.01, 0.1, 0.25, 0.5, 1, 2, 4, 10, 100)
_FINE_RATIO_TICKS = (0.5, 0.67, 0.8, 1, 1.25, 1.5, 2)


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
        [MEASURES[key].name, *_cells(pooled, key, AS_IT_IS.name)]
        for key, pooled in differences.items()
        if pooled.value is not None
    ]
    caption, header = "Meta-analysis of the differences", ["Difference in", *_HEADER]
    return ReportTable("comparison_across_sites", caption, header, rows) if rows else None


def _cells(pooled: Pooled, measure: str, scale: str) -> Row:
    decimals = max(3, MEASURES[measure].decimals)
    tau = Cell(f"{pooled.tau:.{decimals}f}", "" if scale == AS_IT_IS.name else f"{scale} scale")
    ends = cell(pooled.mean, measure), span(pooled.prediction, measure)
    return [*ends, tau, f"{pooled.i2:.0%}", str(pooled.sites)]


def forest_sites(validation: Validation) -> list[EvaluatedSite]:
    """Return the rows of a forest plot. Of many sites, only those with enough events get one."""
    sites = validation.assessed
    if len(sites) > MOST_APART:
        return by_size([site for site in sites if site.evidence.counts.has_enough()])
    return [site for site in validation.shown if site.internal and site not in sites] + sites


def forest(validation: Validation, name: str, keys: Sequence[str]) -> Figure:
    """Draw a panel for each measure."""
    eligible, sites = set(validation.eligible()), forest_sites(validation)
    sorted_by_size = len(validation.assessed) > MOST_APART
    found = {k: p for k in keys if (p := validation.across.get(k)) and p.value is not None}
    named = len(sites) <= MOST_SITE_ROWS
    step = max(1.0, len(sites) / 18) if not named else 1.0  # of the rows below the sites
    below = [len(sites) - 1 + step * at for at in (1.5, 2.5)] if found else []

    def plot(*panels: "Axes") -> None:
        for axes, key in zip(panels, keys, strict=True):
            ordered = sites
            if not named:
                ordered = sorted(sites, key=lambda site: site.evidence.measures[key].value or 0)
            _draw_sites(axes, key, ordered, [site in eligible for site in ordered], found.get(key))
            if key in found:
                _draw_pooled(axes, found[key], *below)
            axes.set(ylim=((below or [len(sites) - 1])[-1] + 0.7 * step, -0.7 * step), yticks=[])
            axes.spines["left"].set_visible(False)
        rows: dict[float, str] = {}
        if named:
            rows = {at: _row_name(site, validation) for at, site in enumerate(sites)}
        rows |= dict(zip(below, ["Average site", "New site"], strict=False))
        panels[0].set_yticks(list(rows), list(rows.values()), fontsize=9)
        panels[0].tick_params(left=False)

    caption = "Each site's estimate, with its 95% confidence interval."
    if not validation.resamples:
        caption = "Each site's estimate."
    if sorted_by_size:
        caption += f" These are the {len(sites):,} sites with enough events"
        caption += ", from the largest down." if named else ", sorted in each panel."
    if found:
        caption += (
            " The diamond spans the confidence interval of the average, and the bar is the 95% "
            "prediction interval for a new site."
        )
        if any(site not in eligible for site in sites):
            caption += " Sites with a hollow mark are not in the meta-analysis."
    if "observed_expected" in keys:
        caption += " An observed/expected ratio under 1 means that the risks are too high."
    tall = 0.38 if len(sites) <= MOST_APART else 0.18
    height = 0.8 + tall * (len(sites) + len(below)) if named else 4.5
    return draw(name, caption, plot, height, columns=len(keys))


def _row_name(site: EvaluatedSite, validation: Validation) -> str:
    if len(validation.assessed) > MOST_APART:
        return label(site.name, 24).replace("\n", " ")
    mixed = len({other.role for other in validation.sites}) > 1
    return label(site.heading if mixed else site.name, 24)


def _draw_sites(
    axes: "Axes",
    key: str,
    sites: Sequence[EvaluatedSite],
    eligible: Sequence[bool],
    pooled: Pooled | None,
) -> None:
    """Draw each site's estimate and interval. One beyond the axis is an arrowhead at its end."""
    ends = whiskers([site.evidence.measures[key] for site in sites])
    rows, solid, ratio = np.arange(len(sites)), np.array(eligible), key == "observed_expected"
    low, high = _limits(key, ends[:, solid] if pooled else ends, pooled)
    value, lower, upper = ends.clip(low, high)
    size = 5 if len(sites) <= MOST_SITE_ROWS else 2
    lines = np.column_stack([lower, upper, np.full(len(sites), np.nan)])  # one path, with gaps
    side = np.sign(ends[0] - value)
    for chosen, colour, face in ((solid, BLUE, BLUE), (~solid, GREY, "white")):
        axes.plot(lines[chosen].ravel(), rows[chosen].repeat(3), color=colour, lw=size / 4)
        for beyond, marker in ((0, "s"), (-1, "<"), (1, ">")):
            if (mask := chosen & (side == beyond)).any():
                axes.plot(
                    value[mask], rows[mask], marker, color=colour, mfc=face, ms=size, clip_on=False
                )
    for row in rows[np.isnan(value)] if len(sites) <= MOST_SITE_ROWS else ():
        place = axes.get_yaxis_transform()
        why = cell(sites[row].evidence.measures[key], key).text
        axes.text(0.02, row, why, transform=place, va="center", size=8, color=GREY)
    if key in PERFECT:
        axes.axvline(PERFECT[key], **GUIDE)
    if ratio:
        ticks = _FINE_RATIO_TICKS if high / low < 4 else _RATIO_TICKS
        axes.set_xscale("log")
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.set_xticks([], minor=True)
    else:
        axes.locator_params("x", **ROUND_TICKS)
    axes.set(xlabel=MEASURES[key].name, xlim=(low, high))


def _limits(key: str, ends: np.ndarray, pooled: Pooled | None) -> tuple[float, float]:
    """Return an axis that shows the intervals, but is not stretched by a few wild ones."""
    values = ends[0][np.isfinite(ends[0])]
    usual = _USUAL.get(key, MEASURES[key].range)
    points = [
        *ends.ravel(),
        *([pooled.prediction_lower, pooled.prediction_upper] if pooled else []),
    ]
    shown = np.array(points, float).clip(*usual)
    shown = np.r_[shown, np.median(values) if len(values) else np.nan, PERFECT.get(key, np.nan)]
    if key == "observed_expected":
        shown = np.r_[shown[shown > 0], 0.8, 1.25]
        return float(shown.min() / 1.08), float(shown.max() * 1.08)
    low, high = (np.nanmin(shown), np.nanmax(shown)) if np.isfinite(shown).any() else (0.5, 1)
    margin = 0.05 * (high - low) or 0.05
    return float(low - margin), float(high + margin)


def _draw_pooled(axes: "Axes", pooled: Pooled, average: float, new: float) -> None:
    (value, lower, upper), half = whiskers([pooled.mean])[:, 0], 0.35 * (new - average)
    corners = [average, average - half, average, average + half]
    axes.fill([lower, value, upper, value], corners, color="black")
    axes.hlines(new, *whiskers([pooled.prediction])[1:, 0], color=RED, linewidth=5)
