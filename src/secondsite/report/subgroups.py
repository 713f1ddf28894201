"""The section on subgroups."""

from secondsite.metrics.measures import MEASURES
from secondsite.metrics.validation import EvaluatedSite, Validation
from secondsite.report.page import ReportTable, Row, Section
from secondsite.report.tables import defined_keys, stacked
from secondsite.report.words import cell, count_text, suppression

_BY_GROUP = ("auroc", "observed_expected", "sensitivity", "specificity")


def subgroup_section(validation: Validation) -> Section | None:
    if not any(site.evidence.subgroups for site in validation.sites):
        return None
    text = (
        "No measures are given for a subgroup with a small count. A numeric "
        "variable is divided into bands near its quartiles."
    )
    text = " ".join([*suppression(validation.limit), text])
    if validation.outcome.task != "binary":
        text += " The count of patients with the event refers to the rarest outcome."
    return Section("Subgroups", [text], tables=[subgroup_table(validation)])


def subgroup_table(validation: Validation) -> ReportTable:
    """Tabulate the measures for each subgroup."""

    def rows(site: EvaluatedSite) -> list[Row]:
        return [
            [
                f"{column}: {group.name}",
                count_text(group.patients),
                count_text(group.with_event),
                *(cell(group.measures[k], k) if k in group.measures else "–" for k in keys),
            ]
            for column, groups in site.evidence.subgroups.items()
            for group in groups
        ]

    every = (groups for site in validation.shown for groups in site.evidence.subgroups.values())
    keys = defined_keys(_BY_GROUP, [group.measures for groups in every for group in groups])
    header = ["Subgroup", "Patients", "With the event", *(MEASURES[key].name for key in keys)]
    return stacked(validation, "subgroups", "Performance by subgroup", header, rows)
