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

EXCERPTS = ("Comparison", "Ranking", "Calibration")  # the sections that a notebook shows


def validation_page(
    validation: Validation,
    title: str,
    opening: Sequence[str],
    further: Sequence[Section],
    closing: Sequence[Section],
    simulated: bool,
) -> Page:
    """`opening` starts the summary, `further` follows the evidence and `closing` the methods."""
    optional = _stays(validation), _comparison(validation), _subgroups(validation)
    sections = [
        Section("Summary", [*opening, *summary(validation)]),
        Section("Cohort", tables=[tables.cohort_table(validation)]),
        _performance(validation),
        Section(
            "Ranking", _curve_notes(validation), figures=figures.discrimination_figures(validation)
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
    note = (
        "Well calibrated risks have observed/expected 1, intercept 0 and slope 1. With a rare "
        "outcome even a constant risk has an ECE near 0, so ECE alone proves nothing."
    )
    if validation.outcome.task != "binary":
        note = "All but accuracy, and the log loss of classes, are means over the outcomes."
    caption = "Ranking and calibration" + ", with 95% intervals" * bool(validation.resamples)
    return tables.site_table(validation, "measures", caption, [*MAIN, *more], note)


def _performance(validation: Validation) -> Section:
    shown = [main_table(validation)]
    plots: list[tuple[str, float | None, str]] = [
        ("auroc", None, "Ranking by site: 0.5 is chance, and 1 is perfect.")
    ]
    if validation.outcome.task == "binary":
        plots.append(
            ("observed_expected", 1.0, "Mean calibration by site: under 1, risks run high.")
        )
    else:
        plots.append(("auprc", None, "Average precision by site."))
        shown += [tables.outcome_table(validation, s, n) for n, s in enumerate(validation.sites, 1)]
    return Section(
        "Performance", tables=shown, figures=[figures.forest(validation, *p) for p in plots]
    )


def _curve_notes(validation: Validation) -> list[str]:
    drawn, wanted = (
        len(figures.single_curves(validation)),
        len(validation.sites) * len(validation.outcome.names),
    )
    notes = ["No curve is drawn where all rows have the same outcome."] * (drawn < wanted)
    if drawn > figures.MOST_FIGURES:
        notes.append(
            f"At most {figures.MOST_FIGURES} figures of a kind are drawn; the tables are complete."
        )
    return notes


def _calibration(validation: Validation) -> Section:
    text = (
        "Risks on the diagonal can be taken at their word; where the curve lies under it, they run "
        "high. The band is a pointwise 95% interval. Under each plot is the spread of the risks "
        "by outcome, on a square-root scale."
    )
    return Section("Calibration", [text], figures=figures.calibration_figures(validation))


def _decisions(validation: Validation) -> Section:
    text = [
        "A threshold of t says that one caught event is worth (1 − t) / t false alarms. The model "
        "is worth using at the thresholds where its net benefit lies above both other lines."
    ]
    measures = [site.evidence.measures["sensitivity"] for site in validation.sites]
    if all(measure.reason == NO_THRESHOLD for measure in measures):
        text.append("No threshold was given, so there is no sensitivity or specificity.")
        return Section("Decisions", text, figures=figures.decision_figures(validation))
    if validation.threshold is not None:
        caption = f"At the threshold fixed beforehand: a risk of {validation.threshold:.4g} or more"
    elif validation.outcome.task == "classes":
        caption = "Choosing the most likely class"
    else:
        caption = "For the alarms given with the predictions"
    table = tables.site_table(validation, "threshold", caption, AT_THRESHOLD)
    return Section("Decisions", text, tables=[table], figures=figures.decision_figures(validation))


def _stays(validation: Validation) -> Section | None:
    sites = [site for site in validation.sites if "auroc_hour_alone" in site.evidence.measures]
    if len(sites) < len(validation.sites):
        return None
    note = (
        "An alarm is an unbroken run of rows at or over the threshold. An event is caught if a row "
        "labelled positive has an alarm; its lead is from that alarm's start to the first positive "
        "label. In PhysioNet 2019 the label turns six hours before onset, and utility is that "
        "challenge's score: 0 for no alarms, and 1 for the best possible."
    )
    alarms = tables.site_table(
        validation, "alarms", "Alarms and warning time", ALARM_MEASURES, note
    )
    names = {key: f"Hours {figures.band_name(*bounds)}" for key, bounds in hour_bands().items()}
    names["auroc_hour_alone"] = "The hour alone, as a risk"
    rows: list[Row] = [
        [name, *(cell(site.evidence.measures[key], "auroc") for site in sites)]
        for key, name in names.items()
        if any(site.evidence.measures[key].reason != NO_ROWS_IN_BAND for site in sites)
    ]
    note = (
        "Events often come late in long stays, so the hour alone can rank rows. Within a band it "
        "helps far less."
    )
    header = ["Rows", *(site.heading for site in sites)]
    hours = ReportTable(
        "auroc_by_hour", "AUROC by the hour of the stay", header, rows, note, wide=True
    )
    with_alarms = any(site.evidence.measures["caught"].reason != NO_THRESHOLD for site in sites)
    return Section(
        "Over the stay",
        tables=[alarms] * with_alarms + [hours],
        figures=[figures.hour_figure(validation)],
    )


def _comparison(validation: Validation) -> Section | None:
    if not validation.comparisons:
        return None
    text = (
        "Both are scored on the same rows and in the same resamples of patients. The difference is "
        "{} minus {}.".format(*validation.compared)
    )
    if validation.threshold is not None:
        text += " Each has its own alarms; net benefit values both by the first's threshold."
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
    intervals = "No intervals were computed."
    if validation.resamples:
        intervals = (
            f"Intervals are 95% percentile intervals from {validation.resamples:,} resamples of "
            "patients within each site; a patient's rows stay together. In a resample, intercept "
            "and slope are one Newton step from their estimates. ECE is biased upward, and so is "
            "its interval, which often misses the true value."
        )
    skipped = []
    for site in validation.sites:
        defined = [m for m in site.evidence.measures.values() if m.value is not None]
        if most := max((measure.skipped for measure in defined), default=0):
            skipped.append(f"{most:,} at {site.name}")
    text = [
        "Measures follow Van Calster et al. (arXiv 2412.10288). Tied risks count half in AUROC, "
        "and AUPRC is step-wise average precision. Intercept and slope are unpenalised logistic "
        "fits on the logit of the risk, the intercept with the slope held at 1. ECE has 15 bins of "
        "equal width. The calibration curve is a logistic fit on a restricted cubic spline of the "
        "logit, with a band that is robust to clustering by patient.",
        intervals,
    ]
    if skipped:
        text.append(
            f"Resamples in which a measure is undefined are skipped: up to {', '.join(skipped)}."
        )
    return Section("Methods", text)
