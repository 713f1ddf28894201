"""The section on calibration, with its plots."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from secondsite.metrics.calibration import GROUPS, CalibrationPlot, SmallPlot, SmoothCurve
from secondsite.metrics.meta_analysis import FEWEST_SITES, TRUSTED_SITES
from secondsite.metrics.pooled_curve import PRIOR_SCALES, PooledCurve
from secondsite.metrics.pooling import MOST_PLOTS
from secondsite.metrics.validation import Validation
from secondsite.report.canvas import GUIDE, ROUND_TICKS, as_percent, draw, label
from secondsite.report.figures import BLUE, MOST_FIGURES, RED
from secondsite.report.page import Figure, Section
from secondsite.report.words import counted

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GAP = 0.27, 0.3  # between small plots, across and down, as a share of their side


def calibration_section(validation: Validation) -> Section:
    if validation.is_score:
        why = (
            "Calibration is the agreement between predicted risks and observed outcomes. A score "
            "has points and no risks, so it has no calibration, Brier score or net benefit."
        )
        return Section("Calibration", [why])
    single = _single_figures(validation)
    figures = [*_pooled_figures(validation), *single, *_small_figures(validation)]
    text = ["Calibration is the agreement between predicted risks and observed outcomes."]
    if figures:
        text.append(
            "The curve of a well calibrated model follows the diagonal. Where the curve lies below "
            "the diagonal, the predicted risks are too high."
        )
        if validation.horizon is not None:
            text.append(
                "The outcomes are those at the horizon, allowing for any censoring before it."
            )
    else:
        text.append(
            "There is no plot, since a count is hidden or the data do not show both outcomes."
        )
    if single:
        text.append(
            "A histogram under a plot shows the predicted risks of rows with and without the "
            "event, on a square-root scale. With enough events, that plot has a smooth curve, "
            "whose shaded band is a pointwise 95% confidence interval."
        )
    names = validation.outcome.names
    if figures and any(name not in s.evidence.curves for s in validation.shown for name in names):
        text.append(
            "A site has no plot of its own if a count is hidden there, or if it does not show both "
            "outcomes."
        )
    return Section("Calibration", [" ".join(text)], figures=figures)


def frame(axes: "Axes", curves: Sequence[SmoothCurve | PooledCurve]) -> None:
    """Draw the diagonal and the axes of a calibration plot that holds these curves."""
    side = min(1, 1.05 * max(max(curve.risk.max(), curve.observed.max()) for curve in curves))
    axes.plot([0, 1], [0, 1], **GUIDE)
    axes.set(xlabel="Predicted risk", ylabel="Observed proportion", xlim=(0, side), ylim=(0, side))
    axes.locator_params(**ROUND_TICKS)
    as_percent(axes.xaxis)
    as_percent(axes.yaxis)


def _pooled(validation: Validation) -> dict[str, PooledCurve]:
    """Risks that were recalibrated on each site's own patients say nothing of a new site."""
    return {} if validation.cross_fitted else validation.pooled_curves


def _of_outcome(validation: Validation, name: str) -> str:
    return "" if validation.outcome.task == "binary" else f" for {name}"


def _pooled_figures(validation: Validation) -> list[Figure]:
    def plot(curve: PooledCurve, axes: "Axes") -> None:
        axes.plot(curve.risk, curve.observed, color=BLUE, label="Average site")
        style: dict[str, Any] = {"color": BLUE, "linewidth": 0}
        axes.fill_between(
            curve.risk, curve.lower, curve.upper, alpha=0.35, label="Its 95% CI", **style
        )
        ends = curve.prediction_lower, curve.prediction_upper
        axes.fill_between(curve.risk, *ends, alpha=0.12, label="New site (95% band)", **style)
        axes.plot(curve.risk, np.transpose(ends), color=BLUE, linewidth=0.7, linestyle="--")
        frame(axes, [curve])

    figures, sites = list[Figure](), validation.assessed
    adapted = all(site.role == "recalibrated here" for site in sites)
    others = f" that are not {validation.internal_kind}s"
    for name, curve in list(_pooled(validation).items())[:MOST_FIGURES]:
        used = f"{curve.sites:,} of the " if curve.sites < len(sites) else ""
        caption = (
            f"Calibration{_of_outcome(validation, name)} pooled over {used}"
            f"{counted(len(sites), 'site')}"
            f"{others * (len(sites) < len(validation.sites))}"
            f"{' (simulated)' * any(site.simulated for site in sites)}. At each risk, the outer "
            "band is the 95% prediction interval for the true curve of a new site like these"
            f"{', recalibrated in the same way' * adapted}."
        )
        if used and _is_consortium(validation):
            caption += " The others had too few events to send a curve, which tends to raise it."
        elif used:
            reach = ", or too little follow-up" * (validation.horizon is not None)
            caption += f" The others have no scored row{reach}."
        if curve.sites < TRUSTED_SITES:
            caption += f" With under {TRUSTED_SITES} sites, its width rests partly on a prior."
        number = len(figures) + 1
        figures.append(draw(f"pooled_calibration_{number}", caption, partial(plot, curve), 4.2))
    return figures


def _is_consortium(validation: Validation) -> bool:
    return bool(validation.overall and validation.overall.added)


def _small_plots(validation: Validation) -> dict[str, dict[str, SmallPlot]]:
    """Return the small plots of each outcome that has enough of them to share a figure."""
    return {
        name: dict(list(plots.items())[:MOST_PLOTS])
        for name, plots in validation.small_plots.items()
        if len(plots) >= FEWEST_SITES
    }


def _small_figures(validation: Validation) -> list[Figure]:
    figures, sites = list[Figure](), {site.name: site for site in validation.sites}
    for name, plots in list(_small_plots(validation).items())[:MOST_FIGURES]:
        mixed = len({sites[site].role for site in plots}) > 1
        where = f"each of the {len(plots)} sites"
        if len(plots) < len(sites):
            where = f"{len(plots)} of the {len(sites):,} sites"
        kind = validation.internal_kind
        last = f", with {kind}s last" * any(mixed and sites[site].internal for site in plots)
        caption = (
            f"Calibration{_of_outcome(validation, name)} at {where}"
            f"{' (simulated)' * any(sites[site].simulated for site in plots)}, from the largest "
            f"down{last}. Each plot has a smooth curve with its pointwise 95% confidence interval, "
            "and a point for each group of similar risks."
        )
        if not _is_consortium(validation):
            caption += (
                f" A group has at least {counted(validation.limit, 'patient')} with the event and "
                "as many without it. The bar at the foot marks the quartiles of the risks."
            )
        if len(plots) < len(sites):
            internal = any(site.internal for site in sites.values() if site.name not in plots)
            smaller = f"are smaller{f' or {kind}s' * internal}, " * (len(plots) == MOST_PLOTS)
            caption += f" The other sites {smaller}have a hidden count, or allow no curve."
        titles = [f"{site} ({sites[site].role})" if mixed else site for site in plots]
        across = len(plots) if len(plots) <= 4 else 6 if len(plots) > 12 else 4
        down = -(-len(plots) // across)
        height = 0.6 + 8.4 * down * (1 + GAP[1]) / (across * (1 + GAP[0]))
        plot = partial(_grid, titles, list(plots.values()), across)
        figures.append(
            draw(f"site_calibration_{len(figures) + 1}", caption, plot, height, wide=True)
        )
    return figures


def _grid(titles: list[str], plots: list[SmallPlot], across: int, axes: "Axes") -> None:
    """Draw the small plots side by side in one set of axes, which is far quicker than one each."""
    side = max(max(plot.smooth.risk.max(), np.max(plot.groups)) for plot in plots)
    unit = 10.0 ** np.floor(np.log10(side))
    side = unit * next(step for step in (1, 2, 3, 4, 5, 6, 8, 10) if step * unit >= side - 1e-9)
    down, (wide, tall) = -(-len(plots) // across), (side * (1 + gap) for gap in GAP)
    for at, (title, plot) in enumerate(zip(titles, plots, strict=True)):
        x, y, curve = wide * (at % across), -tall * (at // across), plot.smooth
        axes.plot(
            x + side * np.array([0, 0, 1, 1, 0, 1]),
            y + side * np.array([0, 1, 1, 0, 0, 1]),
            **GUIDE,
        )
        band = (y + np.minimum(end, side) for end in (curve.lower, curve.upper))
        axes.fill_between(x + curve.risk, *band, color=BLUE, alpha=0.2, linewidth=0)
        inside = np.where(curve.observed <= side, curve.observed, np.nan)
        axes.plot(x + curve.risk, y + inside, color=BLUE, linewidth=1.2)
        risk, share = plot.groups
        axes.plot(x + risk, y + share, "o", color="black", markersize=2.5)
        if plot.quartiles is not None:
            axes.plot(
                x + plot.quartiles,
                np.full(3, y + 0.04 * side),
                "|-",
                color=RED,
                linewidth=1,
                markersize=4,
            )
        name = label(title, 110 // across)
        axes.text(x + side / 2, y + 1.03 * side, name, ha="center", va="bottom", fontsize=8)
    ticks = side * np.array([0, 0.5, 1])
    texts = [f"{100 * tick:g}%" for tick in ticks]
    axes.set_xticks((wide * np.arange(across)[:, None] + ticks).ravel(), texts * across, fontsize=7)
    axes.set_yticks((ticks - tall * np.arange(down)[:, None]).ravel(), texts * down, fontsize=7)
    axes.set(
        xlabel="Predicted risk",
        ylabel="Observed proportion",
        xlim=(-0.01 * side, wide * (across - 1) + 1.01 * side),
        ylim=(-tall * (down - 1) - 0.01 * side, tall),
    )
    axes.spines[:].set_visible(False)


def calibration_methods(validation: Validation) -> list[str]:
    """Return the paragraph of the Methods on the pooled curve, if there is one."""
    if not _pooled(validation):
        return []
    level, slope = PRIOR_SCALES
    text = (
        "The pooled calibration curve is a logistic regression on a restricted cubic spline of the "
        "logit of the risk, or on the logit itself if there are few different risks. Each site has "
        "a normal random intercept and slope, and the sites are taken to share any curvature. It "
        "is fitted to all the sites at once, by a Gaussian variational approximation. Both bands "
        "integrate over the two SDs between sites, which have half-t priors with 3 degrees of "
        f"freedom and scales of {level} and {slope}, and over their correlation, whose prior is "
        "uniform."
    )
    if _is_consortium(validation):
        text += " Its data are the bands of risk that the hospitals sent."
    if validation.horizon is not None:
        text += " Any censoring is allowed for within each site."
    if validation.horizon is not None or any(
        site.evidence.counts.rows > site.evidence.counts.patients for site in validation.assessed
    ):
        text += " The numbers of rows are divided by a design effect, to count independent ones."
    return [text]


def calibration_metrics(validation: Validation) -> dict[str, object]:
    """Return the key of metrics.json for the pooled curve of each outcome, if there is any."""
    curves = {name: curve.as_json() for name, curve in _pooled(validation).items()}
    return {"pooled_calibration": curves} if curves else {}


def _single_figures(validation: Validation) -> list[Figure]:
    """Draw a calibration plot, above a histogram of the risks, for each outcome at each site that
    is shown and has no small plot. One or two external sites get theirs in any case."""

    def plot(data: CalibrationPlot, axes: "Axes", below: "Axes") -> None:
        top = data.edges[-1]
        axes.plot([0, 1], [0, 1], **GUIDE)
        if curve := data.smooth:
            axes.fill_between(
                curve.risk, curve.lower, curve.upper, color=BLUE, alpha=0.2, linewidth=0
            )
            axes.plot(curve.risk, curve.observed, color=BLUE, label="Smooth curve")
        groups = "Deciles of risk" if len(data.groups[0]) == GROUPS else "Bands of risk"
        axes.plot(*data.groups, "o", color="black", markersize=3.5, label=groups, clip_on=False)
        side = min(1, max(top, 1.05 * curve.observed.max() if curve else 0))
        axes.set(ylabel="Observed proportion", xlim=(0, side), ylim=(0, side))
        others, events = np.sqrt(data.spread)
        below.stairs(events, data.edges, fill=True, color=RED)
        below.stairs(-others, data.edges, fill=True, color="#7b8794")
        reach = np.sqrt(data.spread.max())
        below.set_yticks([reach / 2, -reach / 2], ["event", "no event"], fontsize=8)
        below.set(xlabel="Predicted risk", ylim=(-reach, reach))
        below.tick_params(left=False)
        below.spines["left"].set_visible(False)
        axes.locator_params("y", **ROUND_TICKS)
        below.locator_params("x", **ROUND_TICKS)
        as_percent(axes.yaxis)
        as_percent(below.xaxis)

    small, several = _small_plots(validation), validation.outcome.task != "binary"
    main = validation.assessed if len(validation.assessed) < FEWEST_SITES else []
    plots = {
        f"{name} at {site.heading}" if several else site.heading: curves.calibration
        for site in validation.shown
        for name, curves in site.evidence.curves.items()
        if curves.calibration and (site in main or site.name not in small.get(name, ()))
    }
    return [
        draw(f"calibration_{n}", f"Calibration plot: {title}.", partial(plot, data), 4.2, (4, 1))
        for n, (title, data) in enumerate(list(plots.items())[:MOST_FIGURES], 1)
    ]
