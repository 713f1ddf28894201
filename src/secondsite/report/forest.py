"""Forest plots: each site's estimate, their average, and the range for a new site."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from secondsite.metrics.measures import MEASURES
from secondsite.metrics.meta_analysis import (
    Pooled,
)
from secondsite.metrics.validation import (
    MOST_APART,
    EvaluatedSite,
    Validation,
    by_size,
)
from secondsite.report.canvas import GUIDE, ROUND_TICKS, draw, label
from secondsite.report.figures import BLUE, RED, whiskers
from secondsite.report.page import MOST_SITE_ROWS, Figure
from secondsite.report.words import cell

if TYPE_CHECKING:
    from matplotlib.axes import Axes


GREY = "#505c6a"
PERFECT = {"observed_expected": 1.0, "intercept": 0.0, "slope": 1.0, "net_benefit": 0.0}
# An axis stays within these limits, unless most of the sites lie beyond them.
_USUAL = {"observed_expected": (0.1, 10.0), "intercept": (-3.0, 3.0), "slope": (-0.5, 3.0)}
_RATIO_TICKS = (0.01, 0.1, 0.25, 0.5, 1, 2, 4, 10, 100)
_FINE_RATIO_TICKS = (0.5, 0.67, 0.8, 1, 1.25, 1.5, 2)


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
