"""The sections that any set of predictions gets: who was scored, and how well."""

from collections.abc import Mapping

from matplotlib.axes import Axes

from secondsite.evidence.site import SiteEvidence
from secondsite.report.canvas import GUIDE, draw, label, line_style, point_style
from secondsite.report.page import Section, Table
from secondsite.report.words import MEASURES, cell

COUNTS = {
    "stays": "Stays",
    "stays_with_event": "Stays with the event",
    "rows": "Time steps",
    "events": "Steps labelled positive",
    "unlabelled": "Steps with no label, not scored",
}


def measure_table(sites: Mapping[str, SiteEvidence]) -> Table:
    return Table(
        "measures",
        "Ranking, calibration and utility",
        ["Measure", *sites],
        [
            [name, *(cell(site.measures[key], decimals) for site in sites.values())]
            for key, (name, decimals) in MEASURES.items()
        ],
        "Well calibrated risks have observed/expected 1, intercept 0 and slope 1. With a rare "
        "outcome a constant risk has an ECE near 0, so ECE alone proves nothing. Utility is the "
        "PhysioNet 2019 score: 0 for no alarms and 1 for the best possible ones.",
    )


def performance_sections(sites: Mapping[str, SiteEvidence], threshold: float) -> list[Section]:
    """`sites` is keyed by the heading that each site is shown under."""

    def roc(axes: Axes) -> None:
        axes.plot([0, 1], [0, 1], **GUIDE)
        for index, (name, site) in enumerate(sites.items()):
            if site.roc:
                axes.plot(*site.roc, label=label(name), **line_style(index))
        axes.set(xlabel="1 − specificity", ylabel="Sensitivity", xlim=(0, 1), ylim=(0, 1))

    def calibration(axes: Axes) -> None:
        for index, (name, site) in enumerate(sites.items()):
            if site.calibration:
                axes.plot(*site.calibration, label=label(name), **point_style(index))
        top = max(axes.get_xlim()[1], axes.get_ylim()[1])
        axes.plot([0, top], [0, top], **GUIDE)
        axes.set(xlabel="Predicted risk", ylabel="Observed share", xlim=(0, top), ylim=(0, top))

    counts = Table(
        "cohort",
        "The stays that were scored",
        ["Count", *sites],
        [[name, *(f"{s.counts[key]:,}" for s in sites.values())] for key, name in COUNTS.items()],
    )
    return [
        Section("Cohort", tables=[counts]),
        Section(
            "Performance",
            [f"An alarm is a risk of {threshold:.4g} or more, a threshold chosen on tune data."],
            tables=[measure_table(sites)],
            figures=[
                draw("roc", "ROC curves. The diagonal is chance.", roc),
                draw(
                    "calibration",
                    "Calibration by tenth of risk. The diagonal is ideal.",
                    calibration,
                ),
            ],
        ),
    ]
