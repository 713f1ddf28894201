"""What a report says of each kind of model and of its training, beside the validation.

A kind's sections are imported only for that kind, since some need torch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from secondsite.errors import listed
from secondsite.learners.abilities import Forecaster
from secondsite.learners.base import Model
from secondsite.learners.options import TrainOptions
from secondsite.learners.registry import device_for
from secondsite.learners.tabular.model import Committee
from secondsite.metrics.estimate import Estimate
from secondsite.notices import notice
from secondsite.report.canvas import GUIDE, draw, label, point_style
from secondsite.report.page import MOST_SITE_ROWS, Cell, ReportTable, Row, Section, Supplement
from secondsite.report.words import cell, percent

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from secondsite.learners.equations.model import EquationModel
    from secondsite.learners.images.model import ImageModel
    from secondsite.learners.regression.model import RegressionModel
    from secondsite.learners.twin.model import TwinModel
    from secondsite.training import Visit

MOST_PANELS = 4  # of losses


def model_supplement(model: Model) -> Supplement:
    """Return what every report says of the model itself, such as its coefficients."""
    if isinstance(model, Committee):
        if model.kind == "trees":
            return _tabular_committee(model, "grew its own boosted trees")
        if len(model.members) > 1:
            return _tabular_committee(model, "fitted its own copy of the classifier")
    if model.kind == "regression":
        from secondsite.report.regression import regression_supplement

        return regression_supplement(cast("RegressionModel", model))
    if model.kind == "equation":
        from secondsite.report.equation import equation_supplement

        return equation_supplement(cast("EquationModel", model).equation)
    if model.kind == "twin":
        return loss_supplement(cast("TwinModel", model).journey.visits)
    if model.kind == "images":
        images = cast("ImageModel", model)
        if images.network.settings.committee:
            return _image_committee(images)
        return loss_supplement(images.journey.visits)
    return Supplement()


def _tabular_committee(model: Committee, each_did: str) -> Supplement:
    total = sum(member.weight for member in model.members)
    ordered = sorted(model.members, key=lambda member: (-member.weight, member.name))
    rows: list[Row] = [[m.name, f"{m.weight:,}", percent(m.weight / total)] for m in ordered]
    text = (
        f"Each site or fragment below {each_did}. The model's logit is the weighted mean of theirs."
    )
    if len(ordered) == 1:
        text = "The committee has one member, which gives the model's logit."
    header = ["Member", "Training patients with the rarer outcome, rounded down", "Weight"]
    return _committee(text, header, rows, {m.name: m.weight / total for m in ordered})


def _image_committee(model: "ImageModel") -> Supplement:
    weights = np.array([m.weights for m in model.members]).reshape(len(model.members), -1)
    each = zip(model.members, (weights / weights.sum(0)).mean(1).tolist(), strict=True)
    shares = {member.name: share for member, share in each}
    text = (
        "Each site or fragment below fitted a head of its own on the frozen backbone, and "
        "calibrated it by cross-fitting. The model's logit is the weighted mean of theirs."
    )
    task = model.card.outcome.task
    weight = "Weight" if task == "binary" else f"Weight, as the mean over {task}"
    rows: list[Row] = [[name, percent(share)] for name, share in shares.items()]
    return _committee(text, ["Member", weight], rows, shares)


def _committee(
    text: str, header: list[str], rows: list[Row], shares: dict[str, float]
) -> Supplement:
    caption = "The members and their weights"
    table = ReportTable("committee", caption, header, rows, most_rows=MOST_SITE_ROWS)
    section = Section("The committee", [text], tables=[table])
    return Supplement(sections=[section], metrics={"committee": shares})


def forecast_evidence(model: Model, data: Any, resamples: int) -> Any:
    """Return the errors of a model's forecasts at one site, or None if it makes none.

    A consortium sends them to the coordinator as JSON, so they hold no patient's row.
    """
    if not (isinstance(model, Forecaster) and model.forecasts):
        return None
    from secondsite.forecasting.scoring import forecast_errors

    return forecast_errors(cast("TwinModel", model), data, resamples)


def evidence_type(kind: type[Model]) -> Any:
    """Return the type of `forecast_evidence` for this kind, against which a reply is checked."""
    if not issubclass(kind, Forecaster):
        return None
    from secondsite.forecasting.scoring import Evidence

    return Evidence | None


def forecast_supplement(
    model: Model, evidence: Mapping[str, Any], headings: Mapping[str, str]
) -> Supplement:
    """Turn the results of `forecast_evidence` into parts of a report. Both mappings are by site."""
    if model.kind == "twin" and not cast("TwinModel", model).knows_outcome:
        notice("No site so far has had enough events to learn from, so each risk is a placeholder.")
    if not (isinstance(model, Forecaster) and model.forecasts):
        return Supplement()
    from secondsite.report import twin

    return twin.forecast_supplement(evidence, headings)


@dataclass(frozen=True)
class VisitScores:
    """The internal test scores of the sites visited so far, taken at the end of one visit."""

    after: str
    sites: dict[str, dict[str, Estimate]]


def forgetting_section(history: Sequence[VisitScores]) -> Section:
    """Tabulate each development site's AUROC after every visit."""
    names = list(history[-1].sites)

    def scores(measures: dict[str, Estimate] | None) -> Cell:
        if measures is None:
            return Cell("–", "not yet visited")
        auroc, ratio = cell(measures["auroc"], "auroc"), measures.get("observed_expected")
        detail = f"O/E {cell(ratio, 'observed_expected').text}" if ratio else ""
        return Cell(auroc.text, auroc.detail or detail)

    table = ReportTable(
        "forgetting",
        "AUROC and observed/expected (O/E) on each development site's internal test",
        ["Site", *(f"After {point.after}" for point in history)],
        [[name, *(scores(point.sites.get(name)) for point in history)] for name in names],
        "Each column scores the model as it left one site, before any calibration that ends "
        "training. If AUROC falls along a row, the model is forgetting that site. These scores "
        "were not used in training.",
        panel=5,
    )
    return Section("Performance after each site", tables=[table])


def training_settings(options: TrainOptions) -> dict[str, object]:
    """Return the settings of a run that its model does not record."""
    names = ("fragments", "rounds", "pooled") if options.trains else ()
    settings = {name: options.settings[name] for name in names if name in options.settings}
    if (kind := options.model_class()).uses_torch:
        device = options.device
        settings["device"] = device_for(kind, device) if device == "auto" else device
    return settings


def loss_supplement(visits: Sequence["Visit"]) -> Supplement:
    """Return the figure of the losses and their key in metrics.json, if any were recorded."""
    from secondsite.learners.torch_io import history_of, numbered_rounds

    if not (numbered := numbered_rounds(visits)):
        return Supplement()
    repeated = any(count > 1 for count, _ in numbered)
    named = [(v.name + f", round {count}" * repeated, v) for count, v in numbered]
    text = [
        "Each loss is a mean over the samples, and includes any penalties. The training loss is "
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

    def plot(*panels: "Axes") -> None:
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


def _plot_visit(axes: "Axes", name: str, visit: "Visit", legend: bool) -> None:
    epochs, losses = np.arange(len(visit.losses)) + 1, np.array(visit.losses, float).T
    for at, part in enumerate(("Training", "Tune")):
        style = point_style(at)
        style["markersize"] = 3 if len(epochs) < 40 else 0
        axes.plot(epochs, losses[at], label=part if legend else None, **style)
    axes.axvline(visit.kept_epoch, label="Epoch that was kept" if legend else None, **GUIDE)
    axes.locator_params("x", nbins=5, integer=True, min_n_ticks=1)
    axes.set_title(label(name, 24), fontsize=10)
    axes.set_xlabel("Epoch")
