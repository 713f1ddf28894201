"""The report of a validation, section by section."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from secondsite.errors import listed
from secondsite.metrics.meta_analysis import FEWEST_SITES
from secondsite.metrics.small_samples import FEWEST_EVENTS
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.report import figures, tables
from secondsite.report.across import (
    across_section,
    predicted,
)
from secondsite.report.calibration import calibration_section
from secondsite.report.comparison import comparison_section
from secondsite.report.decisions import decision_section, stay_section, visit_section
from secondsite.report.follow_up import follow_up_section
from secondsite.report.forest import forest, forest_sites
from secondsite.report.methods import methods_section
from secondsite.report.page import (
    Cell,
    Content,
    Figure,
    Page,
    ReportTable,
    Row,
    Section,
    Supplement,
)
from secondsite.report.participants import Participants, cohort_section
from secondsite.report.sample_size import sample_size_section
from secondsite.report.subgroups import subgroup_section
from secondsite.report.summary import performance_sentences, summary_section
from secondsite.report.tripod import tripod_sections
from secondsite.report.words import cell, count_text, span
from secondsite.storage.model_file import ModelFile

# The sections that a notebook shows.
EXCERPTS = ("Across sites", "Comparison", "Discrimination", "Calibration")
MOST_BRIEF = 4  # sites in the table for the terminal


@dataclass(kw_only=True)
class Extras(Supplement):
    """All that a command puts into its report and its folder beside the validation."""

    title: str
    participants: Participants = field(default_factory=Participants)
    settings: dict[str, object] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)  # the sites' names, by their hashes
    files: dict[str, Content] = field(default_factory=dict)
    simulated: bool = False  # whether the model has learned from simulated data
    time_unit: str = ""  # of the model's follow-up, if that is known
    states_outcome: bool = False  # whether `opening` gives the time within which an event counts
    model: ModelFile | None = None
    docx: bool = False  # whether report.docx is written too


def validation_page(
    validation: Validation, extras: Extras, closing: list[Section], simulated: bool
) -> Page:
    """Assemble the report of a validation. The sections of `closing` follow the methods."""
    discrimination = Section(
        "Discrimination",
        _discrimination_text(validation),
        figures=figures.discrimination_figures(validation),
    )
    calibration = calibration_section(validation)
    figure = _main_figure(validation) or (calibration.figures + discrimination.figures)[:1]
    every = [
        replace(
            summary_section(validation, extras), tables=[brief_table(validation)], figures=figure
        ),
        across_section(validation),
        _performance(validation),
        discrimination,
        calibration,
        follow_up_section(validation),
        decision_section(validation),
        stay_section(validation),
        visit_section(validation),
        comparison_section(validation),
        subgroup_section(validation),
        *extras.sections,
        cohort_section(validation, extras.participants),
        sample_size_section(validation, extras.sample_size),
        methods_section(validation, extras.development),
        *closing,
    ]
    sections = [section for section in every if section]
    sections += tripod_sections(
        sections,
        extras.undersampling,
        clustered=len(validation.sites) > 1,
        states_outcome=extras.states_outcome or validation.horizon is not None,
    )
    data = [] if validation.is_score else [tables.decision_table(validation)]
    return Page(extras.title, sections, simulated, data)


def _headline_keys(validation: Validation) -> list[str]:
    risks = validation.outcome.task == "binary" and not validation.is_score
    return ["auroc", "observed_expected", "slope"] if risks else ["auroc", "auprc"]


def _main_figure(validation: Validation) -> list[Figure]:
    several = len(forest_sites(validation)) > 1
    return [forest(validation, "forest", _headline_keys(validation))] if several else []


def brief_table(validation: Validation) -> ReportTable:
    """Tabulate a few measures in a few rows, for the first screen, the terminal and a notebook."""
    keys, shown, found = _headline_keys(validation), _brief_sites(validation), predicted(validation)
    sizes = "Patients (events)" if validation.outcome.task == "binary" else "Patients"
    columns: dict[str, Sequence[str | Cell]] = {sizes: [_size(site) for site in shown]}
    columns |= tables.measure_columns(shown, keys)
    names = (listed([site.heading]) for site in shown)
    rows: list[Row] = [list(row) for row in zip(names, *columns.values(), strict=True)]
    if found:
        mean = (cell(found[key].mean, key) if key in found else "–" for key in keys)
        new = (span(found[key].prediction, key) if key in found else "–" for key in keys)
        rows += [["The average site", "–", *mean], ["A new site", "–", *new]]
    note = "An AUROC of 0.5 is chance."
    if "slope" in keys:
        note += " Where the risks are right, observed/expected and the slope are both 1."
    if validation.outcome.task != "binary":
        note += " The measures are means over the outcomes."
    if any(_has_several_rows(site) for site in shown):
        note += " The counts are of patients, and the measures of all their scored rows."
    if found:
        note += " A new site's range is a 95% prediction interval."
    return ReportTable("summary", _caption(validation), ["Site", *columns], rows, note)


def _brief_sites(validation: Validation) -> list[EvaluatedSite]:
    """Return the results on which the summary rests. No total mixes internal tests with others."""
    sites, assessed, together = validation.sites, validation.assessed, validation.assessed_together
    if len(sites) > MOST_BRIEF:
        return [together] if together and len(assessed) == len(sites) else validation.shown
    summed = len(assessed) >= FEWEST_SITES and not predicted(validation)
    return [*sites, together] if together and summed else sites


def _has_several_rows(site: EvaluatedSite) -> bool:
    counts = site.evidence.counts
    return counts.rows > counts.patients and not counts.hides("rows")


def _size(site: EvaluatedSite) -> Cell:
    counts = site.evidence.counts
    events = [counts.shown("patients_with_event", k) for k in range(len(counts.rows_with_event))]
    detail = f"({count_text(events[0])})" if len(events) == 1 else ""
    return Cell(count_text(counts.shown("patients")), detail)


def _caption(validation: Validation) -> str:
    caption = "Discrimination" if validation.is_score else "Discrimination and calibration"
    return f"{caption}, with 95% confidence intervals" if validation.resamples else caption


def _performance(validation: Validation) -> Section:
    note = (
        "Perfectly calibrated risks have an observed/expected ratio of 1, an intercept of 0 and a "
        "slope of 1. ECE is the expected calibration error. For a rare outcome even a constant "
        "risk has an ECE near 0, so a low ECE alone is not evidence of a good model."
    )
    by_outcome = []
    if validation.is_score:
        note = "A higher score is taken to mean that the event is more likely."
    elif validation.outcome.task != "binary":
        by_outcome = [tables.outcome_table(validation)]
        note = (
            "The measures are means over the outcomes, except that accuracy and log loss are "
            "computed over all classes together when the outcomes are classes."
        )
    each = (site.evidence.counts for site in validation.sites)
    if validation.resamples and not all(c.has_enough() or c.hides_events for c in each):
        note += (
            f" Where under {FEWEST_EVENTS} patients have the event, or lack it, a measure has an "
            "exact or a score interval, or none."
        )
    main = tables.main_table(validation, _caption(validation), note)
    return Section("Performance", performance_sentences(validation), tables=[main, *by_outcome])


def _discrimination_text(validation: Validation) -> list[str]:
    drawn, wanted = (
        len(figures.single_curves(validation)),
        len(validation.shown) * len(validation.outcome.names),
    )
    what = "scores" if validation.is_score else "predicted risks"
    notes = [
        f"Discrimination is how well the {what} separate rows with the event from rows "
        "without it. The areas under the ROC and precision–recall curves are the AUROC and the "
        "AUPRC. PPV is the positive predictive value."
    ]
    if len(validation.shown) < len(validation.sites) and not validation.together:
        notes.append("Curves are drawn for the largest sites only.")
    if drawn < wanted:
        notes.append(
            "No curve is drawn where all rows have the same outcome, or a count is hidden."
        )
    if drawn > figures.MOST_FIGURES:
        notes.append(
            f"At most {figures.MOST_FIGURES} figures of a kind are drawn; the tables are complete."
        )
    return notes
