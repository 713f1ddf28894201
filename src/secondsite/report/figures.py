"""The figures of a validation."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from secondsite.metrics.decisions import THRESHOLDS, DecisionCurve
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.site import Curves
from secondsite.metrics.stays import Unit, time_bands
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.report.canvas import (
    COLOURS,
    GUIDE,
    as_percent,
    draw,
    label,
    line_style,
    point_style,
)
from secondsite.report.page import Figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_FIGURES = 24  # of one kind
MOST_CURVES = 7  # in one figure
BLUE, RED = COLOURS[:2]


def whiskers(estimates: list[Estimate]) -> np.ndarray:
    """Return the values, lower limits and upper limits as (3, n), with NaN where there is none."""
    return np.array([[e.value, e.lower, e.upper] for e in estimates], float).T


def _overlays(validation: Validation) -> Iterator[tuple[str, dict[str, Curves]]]:
    """Yield the curves that share a figure, each set with the ending of its caption.

    For a binary outcome the sites share a figure. Otherwise the outcomes at one site do.
    """
    if validation.outcome.task == "binary":
        groups = {"": {s.heading: c for s in validation.shown for c in s.evidence.curves.values()}}
    else:
        groups = {f": {site.heading}": site.evidence.curves for site in validation.shown}
    for title, curves in groups.items():
        named = list(curves.items())
        for start in range(0, len(named), MOST_CURVES):
            yield title, dict(named[start : start + MOST_CURVES])


def plot_roc(curves: Mapping[str, Curves], axes: "Axes") -> None:
    axes.plot([0, 1], [0, 1], **GUIDE)
    for index, (name, each) in enumerate(curves.items()):
        axes.plot(*each.roc, label=label(name), clip_on=False, **line_style(index))
    axes.set(xlabel="1 − specificity", ylabel="Sensitivity", xlim=(0, 1), ylim=(0, 1))


def discrimination_figures(validation: Validation) -> list[Figure]:
    """Draw the ROC and precision–recall curves."""

    def precision(curves: dict[str, Curves], axes: "Axes") -> None:
        top = 0.0
        for index, (name, each) in enumerate(curves.items()):
            recall, ppv = each.precision_recall
            axes.step(recall, ppv, label=label(name), **line_style(index))
            axes.axhline(ppv[-1], **GUIDE | {"color": line_style(index)["color"], "alpha": 0.5})
            top = max(top, ppv[recall >= 0.02].max())
        axes.set(xlabel="Sensitivity", ylabel="PPV", xlim=(0, 1), ylim=(0, min(1.01, 1.5 * top)))

    figures = []
    for number, (title, curves) in enumerate(list(_overlays(validation))[: MOST_FIGURES // 2], 1):
        figures += [
            draw(
                f"roc_{number}",
                f"ROC curves{title}. The diagonal marks a model with no discrimination.",
                partial(plot_roc, curves),
            ),
            draw(
                f"precision_recall_{number}",
                f"Precision–recall curves{title}. The thin horizontal lines mark the proportion "
                "of rows with the event.",
                partial(precision, curves),
            ),
        ]
    return figures


def single_curves(validation: Validation) -> list[tuple[str, Curves]]:
    """Return the title and the curves of each outcome at each site."""
    several = validation.outcome.task != "binary"
    return [
        (f"{name} at {site.heading}" if several else site.heading, curves)
        for site in validation.shown
        for name, curves in site.evidence.curves.items()
    ]


def figure_for_each(
    validation: Validation,
    name: str,
    caption: str,
    part: str,
    plot: Callable[..., None],
    *size: Any,
) -> list[Figure]:
    """Plot one `part` of each of the `single_curves` that has it. `size` is as `draw` takes it."""
    return [
        draw(f"{name}_{n}", f"{caption}: {title}.", partial(plot, data), *size)
        for n, (title, curves) in enumerate(single_curves(validation)[:MOST_FIGURES], 1)
        if (data := getattr(curves, part))
    ]


def plot_decisions(
    curves: Mapping[str, DecisionCurve | None], threshold: float | None, axes: "Axes"
) -> None:
    """Plot the net benefit of one or more models on the same rows.

    A model with no curve still takes its style, so that the others keep theirs in every figure.
    """
    drawn = [(index, name, curve) for index, (name, curve) in enumerate(curves.items()) if curve]
    everyone, best = drawn[0][2].everyone, np.max([curve.model for *_, curve in drawn], 0)
    most = max(everyone[0], best.max(), 1e-6)
    worthwhile = THRESHOLDS[np.maximum(best, everyone) > 0.03 * most]
    right = min(1.0, 1.25 * max(worthwhile.max(initial=0.02), threshold or 0))
    for index, name, curve in drawn:
        style = line_style(index)
        if curve.band is not None:
            axes.fill_between(THRESHOLDS, *curve.band, color=style["color"], alpha=0.2, linewidth=0)
        axes.plot(THRESHOLDS, curve.model, label=label(name), **style)
    axes.plot(THRESHOLDS, everyone, color=GUIDE["color"], label="Alarm for all", zorder=1)
    axes.axhline(0, color="black", linewidth=1, label="Alarm for none")
    if threshold is not None:
        axes.axvline(
            threshold, linestyle=":", label="Threshold in use", **GUIDE | {"linewidth": 1.2}
        )
    axes.set(
        xlabel="Risk threshold",
        ylabel="Net benefit",
        xlim=(0, right),
        ylim=(-0.2 * most, 1.15 * most),
    )
    as_percent(axes.xaxis)


def decision_figures(validation: Validation) -> list[Figure]:
    """Draw a decision curve for each outcome at each site."""

    def plot(curve: DecisionCurve, axes: "Axes") -> None:
        plot_decisions({"Model": curve}, validation.threshold, axes)

    return figure_for_each(validation, "decision", "Decision curve", "decision", plot)


def band_name(start: float, end: float) -> str:
    return f"over {start}" if end == np.inf else f"{start}–{end}"


def time_figure(sites: list[EvaluatedSite], unit: Unit) -> Figure:
    """Draw each site's AUROC within bands of the hour of the stay, or of the years of visits."""
    sites, bands = sites[:MOST_CURVES], time_bands(unit)
    time = "hour of the stay" if unit == "hour" else "years since the first visit"

    def plot(axes: "Axes") -> None:
        axes.axhline(0.5, **GUIDE)
        for index, site in enumerate(sites):
            value, lower, upper = whiskers([site.evidence.measures[key] for key in bands])
            x = np.arange(len(bands)) + 0.5 * ((index + 0.5) / len(sites) - 0.5)
            axes.vlines(x, lower, upper, color=line_style(index)["color"], linewidth=1)
            axes.plot(x, value, label=label(site.heading), **point_style(index))
        axes.set_xticks(range(len(bands)), [band_name(*bounds) for bounds in bands.values()])
        axes.set(
            xlabel=time.capitalize(),
            ylabel="AUROC",
            ylim=(None, 1.01),
            xlim=(-0.5, len(bands) - 0.5),
        )

    return draw(
        f"auroc_by_{unit}",
        f"AUROC by the {time}. The line at 0.5 marks no discrimination.",
        plot,
    )
