"""The section on calibration, with its plots."""

from typing import TYPE_CHECKING

import numpy as np

from secondsite.metrics.calibration import GROUPS, CalibrationPlot
from secondsite.metrics.validation import Validation
from secondsite.report.canvas import (
    GUIDE,
    ROUND_TICKS,
    as_percent,
)
from secondsite.report.figures import BLUE, RED, figure_for_each
from secondsite.report.page import Figure, Section

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def calibration_section(validation: Validation) -> Section:
    if validation.is_score:
        why = (
            "Calibration is the agreement between predicted risks and observed outcomes. A score "
            "has points and no risks, so it has no calibration, Brier score or net benefit."
        )
        return Section("Calibration", [why])
    text = (
        "Calibration is the agreement between predicted risks and observed outcomes. The curve of "
        "a well calibrated model follows the diagonal. Where the curve lies below the diagonal, "
        "the predicted risks are too high. The shaded band is a pointwise 95% confidence interval. "
        "The histogram under each plot shows the predicted risks of rows with and without the "
        "event, on a square-root scale. With few events there is no smooth curve."
    )
    if validation.horizon is not None:
        text += (
            " The outcomes are those at the horizon, allowing for those who were lost before it."
        )
    return Section("Calibration", [text], figures=calibration_figures(validation))


def calibration_figures(validation: Validation) -> list[Figure]:
    """Draw a calibration plot, above a histogram of the risks, for each outcome at each site."""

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

    caption = "Calibration plot"
    return figure_for_each(validation, "calibration", caption, "calibration", plot, 4.2, (4, 1))
