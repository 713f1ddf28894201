"""The sections that only our own runs get: next-step errors, forgetting, and the settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from secondsite.evidence.estimate import Estimate
from secondsite.report.page import Cell, ReportTable, Row, Section
from secondsite.report.words import cell, significant

Pair = tuple[Estimate, Estimate]  # the twin's error, and that of repeating the last step


@dataclass(frozen=True)
class VisitScores:
    """The internal test scores of the sites visited so far, on leaving one fragment."""

    after: str
    sites: dict[str, dict[str, Estimate]]


def next_step_section(latent: Mapping[str, Pair], vitals: Mapping[str, dict[str, Pair]]) -> Section:
    """Both are keyed by site; `vitals` then by variable."""

    def versus(pair: Pair, baseline: str) -> Cell:
        twin, plain = map(significant, pair)
        return twin if pair[0].value is None else Cell(twin.text, f"{baseline} {plain.text}")

    rows: list[Row] = [
        ["Latent state (MSE)", *(versus(pair, "persistence") for pair in latent.values())]
    ]
    for name in next(iter(vitals.values())):
        rows.append(
            [f"{name} (RMSE)", *(versus(v[name], "carried forward") for v in vitals.values())]
        )
    note = (
        "Vitals are in their own units. Each model has a latent space of its own, so latent MSE "
        "can be compared with its persistence error, and never with another model's."
    )
    caption = "The twin's error, beside that of repeating the last step"
    table = ReportTable("next_step", caption, ["Predicted", *latent], rows, note, wide=True)
    return Section("Forecast of the next step", tables=[table])


def forgetting_section(history: Sequence[VisitScores]) -> Section:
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
        ["After", *names],
        [[point.after, *(scores(point.sites.get(name)) for name in names)] for point in history],
        "A fall down a column is forgetting. These scores influence nothing in the training.",
        wide=True,
    )
    return Section("Site by site", tables=[table])


def settings_section(settings: Mapping[str, object], digests: Mapping[str, str]) -> Section:
    """`digests` maps each hash to the name of what it is of."""
    rows: list[Row] = [[key.replace("_", " "), str(value)] for key, value in settings.items()]
    shown = [ReportTable("settings", "Settings and versions", ["Setting", "Value"], rows)]
    if digests:
        rows = [[name, digest] for digest, name in digests.items()]
        shown.append(
            ReportTable("data_hashes", "The data, as it was read", ["Data", "SHA-256"], rows)
        )
    return Section("Settings and data", tables=shown)
