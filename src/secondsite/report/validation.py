"""The report of a validation, section by section."""

from dataclasses import dataclass, field

from secondsite.errors import listed
from secondsite.metrics.decisions import AT_THRESHOLD, NO_THRESHOLD
from secondsite.metrics.small_samples import FEWEST_EVENTS
from secondsite.metrics.stays import ALARM_MEASURES, NO_ROWS_IN_BAND, Unit, time_bands
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.report import figures, tables
from secondsite.report.across import (
    across_section,
    difference_table,
    forest,
    forest_sites,
    predicted,
)
from secondsite.report.follow_up import METHODS, follow_up_section
from secondsite.report.page import Content, Figure, Page, ReportTable, Row, Section, Supplement
from secondsite.report.participants import Participants, cohort_section, sample_size_section
from secondsite.report.summary import summary
from secondsite.report.tripod import tripod_sections
from secondsite.report.words import span, suppression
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
    model: ModelFile | None = None


def validation_page(
    validation: Validation, extras: Extras, closing: list[Section], simulated: bool
) -> Page:
    """Assemble the report of a validation. The sections of `closing` follow the methods."""
    discrimination = Section(
        "Discrimination",
        _discrimination_text(validation),
        figures=figures.discrimination_figures(validation),
    )
    calibration = _calibration(validation)
    figure = _main_figure(validation) or (calibration.figures + discrimination.figures)[:1]
    every = [
        Section("Summary", summary(validation, extras.opening), figures=figure),
        across_section(validation),
        _performance(validation),
        discrimination,
        calibration,
        follow_up_section(validation),
        _decisions(validation),
        _stays(validation),
        _visits(validation),
        _comparison(validation),
        _subgroups(validation),
        *extras.sections,
        cohort_section(validation, extras.participants),
        sample_size_section(validation, extras.sample_size),
        _methods(validation, extras.undersampling),
        *closing,
    ]
    sections = [section for section in every if section]
    sections += tripod_sections(sections, extras.undersampling, len(validation.sites) > 1)
    data = [] if validation.is_score else [tables.decision_table(validation)]
    return Page(extras.title, sections, simulated, data)


def _headline_keys(validation: Validation) -> list[str]:
    risks = validation.outcome.task == "binary" and not validation.is_score
    return ["auroc", "observed_expected", "slope"] if risks else ["auroc", "auprc"]


def _main_figure(validation: Validation) -> list[Figure]:
    several = len(forest_sites(validation)) > 1
    return [forest(validation, "forest", _headline_keys(validation))] if several else []


def brief_table(validation: Validation) -> ReportTable:
    """Tabulate a few measures in a few rows, for the terminal and a notebook."""
    keys, sites = _headline_keys(validation), validation.sites
    if all("caught" in site.evidence.measures for site in sites):
        keys.append("utility")
    shown = sites if len(sites) <= MOST_BRIEF else validation.totals
    columns = tables.measure_columns(shown, keys)
    names = (listed([site.heading]) for site in shown)
    rows: list[Row] = [list(row) for row in zip(names, *columns.values(), strict=True)]
    if found := predicted(validation):
        new = (span(found[key].prediction, key) if key in found else "–" for key in keys)
        rows.append(["A new site", *new])
    return ReportTable("measures", _caption(validation), ["Site", *columns], rows)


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
    if validation.resamples and not all(s.evidence.counts.has_enough() for s in validation.sites):
        note += (
            f" Where under {FEWEST_EVENTS} patients have the event, or lack it, a measure has an "
            "exact or a score interval, or none."
        )
    main = tables.main_table(validation, _caption(validation), note)
    return Section("Performance", tables=[main, *by_outcome])


def _discrimination_text(validation: Validation) -> list[str]:
    drawn, wanted = (
        len(figures.single_curves(validation)),
        len(validation.shown) * len(validation.outcome.names),
    )
    notes = [
        "Discrimination is how well the predicted risks separate rows with the event from rows "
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


def _calibration(validation: Validation) -> Section:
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
    return Section("Calibration", [text], figures=figures.calibration_figures(validation))


def _decisions(validation: Validation) -> Section:
    """Return the section with the decision curves and the measures at the alarm threshold."""
    text = [
        "A decision curve shows the net benefit of raising an alarm whenever the predicted risk "
        "reaches a threshold. Choosing a threshold t implies that one detected event is worth "
        "(1 − t) / t false alarms. The model is useful at the thresholds where its net benefit is "
        "higher than that of both default strategies, an alarm for all and an alarm for none."
    ]
    if validation.is_score:
        text = ["Decision curves need risks, which a score does not give."]
    measures = [site.evidence.measures["sensitivity"] for site in validation.sites]
    if all(measure.reason == NO_THRESHOLD for measure in measures):
        text.append("No threshold was given, so sensitivity and specificity are not reported.")
        return Section("Clinical utility", text, figures=figures.decision_figures(validation))
    if validation.thresholds_by_site and validation.threshold is not None:
        caption = "Performance at the threshold that each model chose without the site"
        text.append(
            f"Net benefit weighs false alarms by one threshold, {validation.threshold:.4g}, at "
            "every site."
        )
    elif validation.threshold is not None:
        kind = "score" if validation.is_score else "risk"
        caption = f"Performance at the prespecified {kind} threshold of {validation.threshold:.4g}"
    elif validation.outcome.task == "classes":
        caption = "Performance when the most likely class is chosen"
    else:
        caption = "Performance of the alarms supplied with the predictions"
    table = tables.site_table(validation, "threshold", caption, AT_THRESHOLD)
    return Section(
        "Clinical utility", text, tables=[table], figures=figures.decision_figures(validation)
    )


def _stays(validation: Validation) -> Section | None:
    """Return the section on alarms and AUROC over time, if there are stays with times."""
    sites = [site for site in validation.shown if "auroc_hour_alone" in site.evidence.measures]
    if not sites:
        return None
    note = (
        "An alarm is an unbroken run of rows at or over the threshold. An event counts as "
        "detected if there is an alarm at a row with a positive label. The lead time runs from the "
        "start of that alarm to the first positive label. Utility is the score of the PhysioNet "
        "2019 challenge, in whose data the label becomes positive six hours before onset. It is 0 "
        "for no alarms and 1 for the best possible alarms."
    )
    alarms = tables.site_table(
        validation, "alarms", "Alarms and warning time", ALARM_MEASURES, note
    )
    note = (
        "Events often occur late in long stays, so the hour of the stay discriminates by itself. "
        "The AUROC within a band of hours is much less affected by this."
    )
    hours = _by_time(validation, sites, "hour", "AUROC by the hour of the stay", note)
    with_alarms = validation.horizon is None and any(
        site.evidence.measures["caught"].reason != NO_THRESHOLD for site in sites
    )
    return Section(
        "Performance over the stay",
        tables=[alarms, hours] if with_alarms else [hours],
        figures=[figures.time_figure(sites, "hour")],
    )


def _visits(validation: Validation) -> Section | None:
    """Return the section on AUROC over the years, if the rows are visits."""
    sites = [site for site in validation.shown if "auroc_year_alone" in site.evidence.measures]
    if not sites:
        return None
    note = (
        "Each visit is a row, so a patient with many visits weighs more. The time since the first "
        "visit may discriminate by itself, and the AUROC within a band is less affected by this."
    )
    years = _by_time(validation, sites, "year", "AUROC by the years since the first visit", note)
    figure = figures.time_figure(sites, "year")
    return Section("Performance over the years", tables=[years], figures=[figure])


def _by_time(
    validation: Validation, sites: list[EvaluatedSite], unit: Unit, caption: str, note: str
) -> ReportTable:
    """Tabulate the AUROC in those bands of time that any of the sites has rows in."""
    bands = time_bands(unit).items()
    names = {key: f"{unit.capitalize()}s {figures.band_name(*bounds)}" for key, bounds in bands}
    names[f"auroc_{unit}_alone"] = f"All {unit}s, with the {unit} as the only predictor"
    keys = [
        k for k in names if any(s.evidence.measures[k].reason != NO_ROWS_IN_BAND for s in sites)
    ]
    return tables.site_table(validation, f"auroc_by_{unit}", caption, keys, note, names)


def _comparison(validation: Validation) -> Section | None:
    if not validation.sites[0].comparison:
        return None
    text = (
        "Both models are scored on the same rows and in the same bootstrap resamples of patients. "
        "The difference is {} minus {}.".format(*validation.compared)
    )
    if validation.threshold is not None:
        text += (
            " Each model raises its own alarms, but the net benefit of both weighs false alarms "
            "by the threshold of the first."
        )
    shown = difference_table(validation.differences_across), tables.comparison_table(validation)
    return Section("Comparison", [text], tables=[table for table in shown if table])


def _subgroups(validation: Validation) -> Section | None:
    if not any(site.evidence.subgroups for site in validation.sites):
        return None
    text = (
        "No measures are given for a subgroup with a small count. A numeric "
        "variable is divided into bands near its quartiles."
    )
    text = " ".join([*suppression(validation.limit), text])
    if validation.outcome.task != "binary":
        text += " The count of patients with the event refers to the rarest outcome."
    return Section("Subgroups", [text], tables=[tables.subgroup_table(validation)])


def _methods(validation: Validation, undersampling: str) -> Section:
    intervals = "No confidence intervals were computed."
    newton = (
        "In each resample, the calibration intercept and slope are approximated by one Newton step "
        "from their estimates on the full data, and the slope's are widened to Wald's variance if "
        "theirs is smaller. "
    )
    newton = newton if validation.horizon is None else ""
    if validation.resamples:
        intervals = (
            "Confidence intervals are 95% percentile intervals from "
            f"{validation.resamples:,} bootstrap resamples of the patients within each site. All "
            f"rows of a patient are resampled together. {newton}"
            "The ECE is biased upward, and so is its interval, which often misses the true value. "
            f"With under {FEWEST_EVENTS} patients with the event or without it, the bootstrap is "
            "not used: the AUROC has Newcombe's score interval, observed/expected an exact Poisson "
            "interval if each patient has one row, proportions Wilson's interval, and other "
            "measures none."
        )
    skipped = []
    for site in validation.shown:
        defined = [m for m in site.evidence.measures.values() if m.lower is not None]
        if site.evidence.counts.has_enough() and (
            most := max((m.skipped for m in defined), default=0)
        ):
            skipped.append(f"{most:,} at {site.name}")
    text = [
        "The measures follow Van Calster et al. (arXiv 2412.10288). Tied risks count as one half "
        "in the AUROC, and the AUPRC is the step-wise average precision. The calibration intercept "
        "and slope come from unpenalised logistic regressions of the outcome on the logit of the "
        "risk; for the intercept, the slope is fixed at 1. The ECE uses 15 bins of equal width. "
        "The calibration curve is a logistic regression on a restricted cubic spline of the logit, "
        "and its confidence band allows for clustering by patient.",
        intervals,
    ]
    if validation.horizon is not None:
        ties = (
            "Tied risks count as one half in the AUROC and in C, the AUPRC is the step-wise "
            "average precision, and the ECE uses 15 bins of equal width. The smooth calibration "
            "curve is a logistic regression on a restricted cubic spline of the logit."
        )
        text[0] = f"{METHODS} {ties}"
    if skipped:
        text.append(
            "A resample is left out of a measure's interval if the measure is undefined in it. "
            f"The largest number left out for any measure was {', '.join(skipped)}."
        )
    if validation.overall:
        text.append(
            "The results for several sites together treat their patients as one sample, so those "
            "intervals do not allow for differences between sites."
        )
    if any(pooled.value is not None for pooled in validation.across.values()):
        text.append(
            "The meta-analysis follows Debray et al. (BMJ 2017;356:i6460). It pools the logit of "
            "the AUROC, the logarithm of observed/expected, and other measures as they are. Each "
            "site's variance comes from the width of its interval, and τ² is estimated by REML. "
            "The interval of the average is Hartung and Knapp's, but never narrower than the "
            "normal one. The prediction interval uses Student's t with two degrees of freedom "
            "fewer than there are sites. A site is called clearly off only after a Bonferroni "
            "correction."
        )
    return Section("Methods", [*text, undersampling] if undersampling else text)
