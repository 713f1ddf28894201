"""The section that draws a network's losses by epoch, and says if training ended too soon."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from secondsite.errors import listed
from secondsite.learners.torch_io import history_of, numbered_rounds
from secondsite.notices import notice
from secondsite.report.canvas import GUIDE, draw, label, line_style
from secondsite.report.page import Section, Supplement
from secondsite.training import Visit

MOST_PANELS = 4


def loss_supplement(visits: Sequence[Visit]) -> Supplement:
    """Return the figure of the losses and their key in metrics.json, if any were recorded."""
    if not (numbered := numbered_rounds(visits)):
        return Supplement()
    repeated = any(count > 1 for count, _ in numbered)
    named = [(v.name + f", round {count}" * repeated, v) for count, v in numbered]
    text = [
        "Each loss is a mean over the samples, and includes the penalties. The training loss is "
        "taken during the epoch, with any dropout and augmentation, so its level differs from that "
        "of the tune loss. Compare their shapes: a tune loss that rises while the training loss "
        "falls is a sign of overfitting."
    ]
    if any(tune is None for _, visit in named for _, tune in visit.losses):
        text.append("No tune loss is shown where there were too few tune patients, or none.")
    if unfinished := [name for name, visit in named if visit.still_improving]:
        text.append(
            f"Training at {listed(unfinished)} ended at its limit of epochs while the tune loss "
            "was still improving. More epochs may give a better model."
        )
        notice(text[-1])
    shown, caption = named, "The losses in each epoch, in the order of training"
    if len(named) > MOST_PANELS:
        shown = [named[round(at)] for at in np.linspace(0, len(named) - 1, MOST_PANELS)]
        caption += f", for {MOST_PANELS} of the {len(named):,} passes. metrics.json has them all"

    def plot(*panels: Any) -> None:
        for axes, (name, visit) in zip(panels, shown, strict=True):
            _plot_visit(axes, name, visit, legend=axes is panels[0])
        panels[0].set_ylabel("Loss")

    figure = draw("losses", caption, plot, height=3.0, columns=len(shown))
    return Supplement(
        sections=[Section("Losses in training", text, figures=[figure])],
        metrics={
            "training": {"history": history_of(visits).to_dicts(), "still_improving": unfinished}
        },
    )


def _plot_visit(axes: Any, name: str, visit: Visit, legend: bool) -> None:
    epochs, losses = np.arange(len(visit.losses)) + 1, np.array(visit.losses, float).T
    for at, part in enumerate(("Training", "Tune")):
        style = line_style(at) | {"marker": "os"[at], "markersize": 3 if len(epochs) < 40 else 0}
        axes.plot(epochs, losses[at], label=part if legend else None, **style)
    axes.axvline(visit.kept_epoch, label="Epoch that was kept" if legend else None, **GUIDE)
    axes.locator_params("x", nbins=5, integer=True, min_n_ticks=1)
    axes.set_title(label(name, 24), fontsize=10)
    axes.set_xlabel("Epoch")
