"""The sections on decisions: the decision curves, the threshold, and alarms over time."""

from secondsite.metrics.decisions import AT_THRESHOLD, NO_THRESHOLD
from secondsite.metrics.stays import ALARM_MEASURES, NO_ROWS_IN_BAND, Unit, time_bands
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.report import figures, tables
from secondsite.report.page import ReportTable, Section


def decision_section(validation: Validation) -> Section:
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
        why = validation.threshold_source or "No threshold was given."
        text.append(f"{why} Sensitivity and specificity are therefore not reported.")
        return Section("Clinical utility", text, figures=figures.decision_figures(validation))
    text += filter(None, [validation.threshold_source])
    if validation.thresholds_by_site and validation.threshold is not None:
        caption = "Performance at the threshold that each model chose without these patients"
        text.append(
            f"Net benefit weighs false alarms by one threshold, {validation.threshold:.4g}, at "
            "every site."
        )
    elif validation.threshold is not None:
        kind = "score" if validation.is_score else "risk"
        caption = f"Performance at the {kind} threshold of {validation.threshold:.4g}"
    elif validation.outcome.task == "classes":
        caption = "Performance when the most likely class is chosen"
    else:
        caption = "Performance of the alarms supplied with the predictions"
    table = tables.site_table(validation, "threshold", caption, AT_THRESHOLD)
    return Section(
        "Clinical utility", text, tables=[table], figures=figures.decision_figures(validation)
    )


def stay_section(validation: Validation) -> Section | None:
    """Return the section on alarms and AUROC over time, if there are stays with times."""
    sites = [site for site in validation.shown if "auroc_hour_alone" in site.evidence.measures]
    if not sites:
        return None
    note = (
        "An alarm is an unbroken run of rows at or over the threshold. An event counts as "
        "detected if there is an alarm at a row with a positive label. The lead time runs from the "
        "start of that alarm to the first positive label."
    )
    keys = [key for key in ALARM_MEASURES if key != "utility"]
    if any(site.evidence.measures["utility"].value is not None for site in sites):
        keys.append("utility")
        note += (
            " Utility is the score of the PhysioNet 2019 sepsis challenge, and assumes that the "
            "label becomes positive six hours before onset. It is 0 for no alarms and 1 for the "
            "best possible alarms."
        )
    alarms = tables.site_table(validation, "alarms", "Alarms and warning time", keys, note)
    note = (
        "If events occur late in long stays, the hour of the stay discriminates by itself. "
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


def visit_section(validation: Validation) -> Section | None:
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
