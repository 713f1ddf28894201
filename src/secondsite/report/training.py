"""The sections on a model trained here: its forgetting and its settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from secondsite.learners.options import TrainOptions
from secondsite.learners.registry import device_for
from secondsite.metrics.estimate import Estimate
from secondsite.report.page import Cell, ReportTable, Row, Section
from secondsite.report.words import cell

MOST_HASHES = 12  # that a page shows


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
        "Each column scores the model as it left one site, before the calibration that ends "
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


def settings_section(settings: Mapping[str, object], digests: Mapping[str, str]) -> Section:
    """Tabulate the settings and the data's checksums.

    `digests` maps each checksum to the name of its site.
    """
    rows: list[Row] = [[key.replace("_", " "), str(value)] for key, value in settings.items()]
    shown = [ReportTable("settings", "Settings and versions", ["Setting", "Value"], rows)]
    if digests:
        rows = [[name, digest] for digest, name in digests.items()]
        shown.append(
            ReportTable(
                "data_hashes",
                "Checksums of the data as they were read",
                ["Data", "SHA-256"],
                rows,
                most_rows=MOST_HASHES,
            )
        )
    return Section("Settings and data", tables=shown)
