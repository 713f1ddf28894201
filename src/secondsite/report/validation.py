"""The report of a validation, section by section."""

from collections.abc import Sequence

from secondsite.evidence.decisions import AT_THRESHOLD, NO_THRESHOLD
from secondsite.evidence.measures import MAIN
from secondsite.evidence.stays import ALARM_MEASURES, NO_ROWS_IN_BAND, hour_bands
from secondsite.evidence.validation import Validation
from secondsite.report import figures, tables
from secondsite.report.page import Page, ReportTable, Row, Section
from secondsite.report.summary import summary
from secondsite.report.tripod import tripod_section
from secondsite.report.words import cell

EXCERPTS = ("Comparison", "Discrimination", "Calibration")  # the sections shown in a notebook


def validation_page(
    validation: Validation,
    title: str,
    opening: Sequence[str],
    further: Sequence[Section],
    closing: Sequence[Section],
    simulated: bool,
) -> Page:
    """Assemble the report of a validation.

    The paragraphs of `opening` start the summary. The sections of `further` come before the
    methods, and those of `closing` after them.
    """
    optional = _stays(validation), _comparison(validation), _subgroups(validation)
    sections = [
        Section("Summary", [*opening, *summary(validation)]),
        Section("Cohort", tables=[tables.cohort_table(validation)]),
        _performance(validation),
        Section(
            "Discrimination",
            _discrimination_text(validation),
            figures=figures.discrimination_figures(validation),
        ),
        _calibration(validation),
        _decisions(validation),
        *filter(None, optional),
        *further,
        _methods(validation),
        *closing,
    ]
    data = [tables.decision_table(validation)]
    return Page(title, [*sections, tripod_section(sections)], simulated, data)


def main_table(validation: Validation, more: Sequence[str] = ()) -> ReportTable:
    """Tabulate the main measures at each site, followed by those named in `more`."""
    note = (
        "Perfectly calibrated risks have an observed/expected ratio of 1, an intercept of 0 and a "
        "slope of 1. ECE is the expected calibration error. For a rare outcome even a constant "
        "risk has an ECE near 0, so a low ECE alone is not evidence of a good model."
    )
    if validation.outcome.task != "binary":
        note = (
            "The measures are means over the outcomes, except that accuracy and log loss are "
            "computed over all classes together when the outcomes are classes."
        )
    caption = "Discrimination and calibration"
    if validation.resamples:
        caption += ", with 95% confidence intervals"
    return tables.site_table(validation, "measures", caption, [*MAIN, *more], note)


def _performance(validation: Validation) -> Section:
    shown = [main_table(validation)]
    plots: list[tuple[str, float | None, str]] = [
        ("auroc", None, "Discrimination by site. An AUROC of 0.5 is chance, and 1 is perfect.")
    ]
    if validation.outcome.task == "binary":
        plots.append(
            (
                "observed_expected",
                1.0,
                "Mean calibration by site. A ratio under 1 means that the risks are too high.",
            )
        )
    else:
        plots.append(("auprc", None, "AUPRC (average precision) by site."))
        shown += [tables.outcome_table(validation, s, n) for n, s in enumerate(validation.sites, 1)]
    return Section(
        "Performance", tables=shown, figures=[figures.forest(validation, *p) for p in plots]
    )


def _discrimination_text(validation: Validation) -> list[str]:
    drawn, wanted = (
        len(figures.single_curves(validation)),
        len(validation.sites) * len(validation.outcome.names),
    )
    notes = [
        "Discrimination is how well the predicted risks separate rows with the event from rows "
        "without it. The areas under the ROC and precision–recall curves are the AUROC and the "
        "AUPRC. PPV is the positive predictive value."
    ]
    if drawn < wanted:
        notes.append("No curve is drawn where all rows have the same outcome.")
    if drawn > figures.MOST_FIGURES:
        notes.append(
            f"At most {figures.MOST_FIGURES} figures of a kind are drawn; the tables are complete."
        )
    return notes


def _calibration(validation: Validation) -> Section:
    text = (
        "Calibration is the agreement between predicted risks and observed outcomes. The curve of "
        "a well calibrated model follows the diagonal. Where the curve lies below the diagonal, "
        "the predicted risks are too high. The shaded band is a pointwise 95% confidence interval. "
        "The histogram under each plot shows the predicted risks of rows with and without the "
        "event, on a square-root scale."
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
    measures = [site.evidence.measures["sensitivity"] for site in validation.sites]
    if all(measure.reason == NO_THRESHOLD for measure in measures):
        text.append("No threshold was given, so sensitivity and specificity are not reported.")
        return Section("Clinical utility", text, figures=figures.decision_figures(validation))
    if validation.threshold is not None:
        caption = f"Performance at the prespecified risk threshold of {validation.threshold:.4g}"
    elif validation.outcome.task == "classes":
        caption = "Performance when the most likely class is chosen"
    else:
        caption = "Performance of the alarms supplied with the predictions"
    table = tables.site_table(validation, "threshold", caption, AT_THRESHOLD)
    return Section(
        "Clinical utility", text, tables=[table], figures=figures.decision_figures(validation)
    )


def _stays(validation: Validation) -> Section | None:
    """Return the section on alarms and AUROC over time, if every site has stays with times."""
    sites = [site for site in validation.sites if "auroc_hour_alone" in site.evidence.measures]
    if len(sites) < len(validation.sites):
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
    names = {key: f"Hours {figures.band_name(*bounds)}" for key, bounds in hour_bands().items()}
    names["auroc_hour_alone"] = "All hours, with the hour as the only predictor"
    rows: list[Row] = [
        [name, *(cell(site.evidence.measures[key], "auroc") for site in sites)]
        for key, name in names.items()
        if any(site.evidence.measures[key].reason != NO_ROWS_IN_BAND for site in sites)
    ]
    note = (
        "Events often occur late in long stays, so the hour of the stay discriminates by itself. "
        "The AUROC within a band of hours is much less affected by this."
    )
    header = ["Rows", *(site.heading for site in sites)]
    hours = ReportTable(
        "auroc_by_hour", "AUROC by the hour of the stay", header, rows, note, wide=True
    )
    with_alarms = any(site.evidence.measures["caught"].reason != NO_THRESHOLD for site in sites)
    return Section(
        "Performance over the stay",
        tables=[alarms, hours] if with_alarms else [hours],
        figures=[figures.hour_figure(validation)],
    )


def _comparison(validation: Validation) -> Section | None:
    if not validation.comparisons:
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
    shown = [tables.comparison_table(validation, s, n) for n, s in enumerate(validation.sites, 1)]
    return Section("Comparison", [text], tables=shown)


def _subgroups(validation: Validation) -> Section | None:
    columns = list(validation.sites[0].evidence.subgroups)
    shown = [
        tables.subgroup_table(site, column, f"subgroups_{c}_{s}")
        for c, column in enumerate(columns, 1)
        for s, site in enumerate(validation.sites, 1)
    ]
    return Section("Subgroups", [tables.subgroup_text(validation)], tables=shown) if shown else None


def _methods(validation: Validation) -> Section:
    intervals = "No confidence intervals were computed."
    if validation.resamples:
        intervals = (
            "Confidence intervals are 95% percentile intervals from "
            f"{validation.resamples:,} bootstrap resamples of the patients within each site. All "
            "rows of a patient are resampled together. In each resample, the calibration intercept "
            "and slope are approximated by one Newton step from their estimates on the full data. "
            "The ECE is biased upward, and so is its interval, which often misses the true value."
        )
    skipped = []
    for site in validation.sites:
        defined = [m for m in site.evidence.measures.values() if m.value is not None]
        if most := max((measure.skipped for measure in defined), default=0):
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
    if skipped:
        text.append(
            "A resample is left out of a measure's interval if the measure is undefined in it. "
            f"The largest number left out for any measure was {', '.join(skipped)}."
        )
    return Section("Methods", text)
