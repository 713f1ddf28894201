"""The sections that map a report to the checklists TRIPOD+AI and TRIPOD-Cluster.

The topics are in our own words. Each item has the titles of the sections that bear on it, and what
the author must add.
"""

from collections.abc import Mapping, Sequence

from secondsite.report.page import ReportTable, Row, Section

Item = tuple[str, str, Sequence[str], str]

_ALL = "All of it"
_COHORT, _ACROSS, _METHODS = ["Cohort"], ["Across sites"], ["Methods"]
_SETTINGS, _SHIFT, _FOLDS = ["Settings and data"], ["How the sites differ"], ["Cross-validation"]
# Parts of a section that only some reports have.
_OUTCOME, _DEVELOPMENT, _POOLING = ["outcome"], ["development"], ["pooling"]
_PREDICTORS = ["Data dictionary", *_COHORT]
_MODEL = ["Coefficients", "Risk equation", "The committee", *_DEVELOPMENT, *_SETTINGS]
_PERFORMANCE = ["Performance", "Discrimination", "Calibration", "Clinical utility"]
_UPDATING = ["Recalibration", "Pruning"]
IMBALANCE = "13"

TRIPOD_AI: list[Item] = [
    ("1", "Title", [], _ALL),
    ("2", "Abstract", ["Summary"], "The abstract itself"),
    ("3a", "Clinical context, and existing models", [], _ALL),
    ("3b", "Target population, intended use and users", [], _ALL),
    ("3c", "Known inequalities in health between groups", [], _ALL),
    ("4", "Objectives", [], _ALL),
    ("5a", "Sources of the data", _SETTINGS, "Where each came from, and why it is representative"),
    ("5b", "Dates of the data", [], _ALL),
    ("6a", "Setting, and number of centres", _COHORT, "The kind and place of each centre"),
    ("6b", "Eligibility", _COHORT, "Criteria that were applied before the export"),
    ("6c", "Treatments received, and how they were handled", [], _ALL),
    (
        "7",
        "Preparation and checks of the data",
        ["Data dictionary", "Notices"],
        "What was done before the export, and whether that was alike across sociodemographic "
        "groups",
    ),
    (
        "8a",
        "Definition and horizon of the outcome",
        _OUTCOME,
        "How and when it was assessed, why it was chosen, and whether it was assessed alike "
        "across sociodemographic groups",
    ),
    ("8b", "Who assessed the outcome", [], _ALL),
    ("8c", "Blinding of the outcome's assessment", [], _ALL),
    ("9a", "Choice of the predictors", _SETTINGS, "Why these were chosen"),
    (
        "9b",
        "Definition of the predictors",
        _PREDICTORS,
        "How and when each was measured, and any blinding",
    ),
    ("9c", "Who assessed the predictors", [], _ALL),
    ("10", "Sample size", ["Sample size"], "How the size was arrived at"),
    ("11", "Missing data", [*_COHORT, "Notices"], "Why values are missing"),
    ("12a", "How the data was used and divided", _COHORT + _FOLDS, ""),
    ("12b", "Handling of the predictors", _MODEL, ""),
    (
        "12c",
        "Type of model, its tuning and internal validation",
        _FOLDS + _DEVELOPMENT + _SETTINGS,
        "Why this type",
    ),
    (
        "12d",
        "Heterogeneity of parameters and performance between clusters",
        _ACROSS + _POOLING,
        "Whether the model's parameters differ between clusters, and how that was handled",
    ),
    (
        "12e",
        "Measures and plots of performance",
        _METHODS,
        "The rationale for the measures, and for the plots",
    ),
    ("12f", "Methods of updating", _UPDATING, "Any other updating"),
    ("12g", "How the predictions were calculated", _MODEL, ""),
    (
        IMBALANCE,
        "Class imbalance",
        [],
        "Any resampling or weighting, and the recalibration after it",
    ),
    ("14", "Fairness", ["Subgroups"], "Which groups matter, and how differences were addressed"),
    (
        "15",
        "Output of the model, and thresholds",
        ["Clinical utility"],
        "Why the threshold suits the use",
    ),
    ("16", "Differences between development and evaluation", _SHIFT, "How the settings differ"),
    ("17", "Ethical approval and consent", [], _ALL),
    ("18a", "Funding", [], _ALL),
    ("18b", "Conflicts of interest", [], _ALL),
    ("18c", "Protocol", [], _ALL),
    ("18d", "Registration", [], _ALL),
    ("18e", "Sharing of the data", [], _ALL),
    ("18f", "Sharing of the code", _SETTINGS, "Where others can get it"),
    ("19", "Involvement of patients and the public", [], _ALL),
    ("20a", "Flow of participants", _COHORT, "Exclusions before the export, and the follow-up"),
    (
        "20b",
        "Characteristics of the participants",
        _COHORT,
        "Dates, and what the data does not hold",
    ),
    ("20c", "Comparison with the development data", _SHIFT, ""),
    ("21", "Participants and events in each analysis", [*_COHORT, "Sample size", *_FOLDS], ""),
    ("22", "Specification of the model", _MODEL, "Where others can get the model"),
    (
        "23a",
        "Performance, with intervals and by subgroup",
        [*_PERFORMANCE, "Comparison", "Subgroups"],
        "",
    ),
    ("23b", "Heterogeneity of performance between clusters", _ACROSS, ""),
    ("24", "Results of updating", _UPDATING, ""),
    ("25", "Interpretation", [], _ALL),
    ("26", "Limitations", ["Summary"], "Those that the data cannot show, such as who was missed"),
    ("27a", "Poor or missing inputs when the model is used", [], _ALL),
    ("27b", "What users must do, and know", [], _ALL),
    ("27c", "Next steps for research", [], _ALL),
]
TRIPOD_CLUSTER: list[Item] = [
    ("1", "Title", [], _ALL),
    ("2", "Abstract", ["Summary"], "The abstract itself"),
    ("3a", "Background", [], _ALL),
    ("3b", "Objectives", [], _ALL),
    (
        "4a",
        "Eligibility of participants and clusters",
        _COHORT,
        "Criteria applied before the export",
    ),
    ("4b", "Origin of the data", _SETTINGS, "How the clusters were found, and their data obtained"),
    ("5", "Sample size", ["Sample size"], "How the size was arrived at"),
    ("6a", "Outcome", _OUTCOME, "How and when each cluster assessed it"),
    ("6b", "Predictors", _PREDICTORS, "How and when each cluster measured them"),
    ("7a", "Preparation of the data", ["Notices"], "What was done before the export"),
    ("7b", "How each cluster's risk of bias was judged", [], _ALL),
    (
        "7c",
        "Differences from the development data",
        _SHIFT,
        "Differences in setting and definitions",
    ),
    ("7d", "Missing data", _COHORT + _SHIFT, "Why values are missing"),
    ("8a", "Handling of the predictors", _MODEL, ""),
    ("8b", "Type of model, and its validation", _FOLDS + _DEVELOPMENT + _SETTINGS, "Why this type"),
    ("8c", "Heterogeneity of the model's parameters", [], _ALL),
    ("8d", "How the predictions were calculated", _MODEL, ""),
    ("8e", "Measures of performance", _METHODS, ""),
    ("8f", "How heterogeneity of performance was measured", _POOLING, ""),
    ("8g", "Methods of updating", _UPDATING, "Any other updating"),
    ("9", "Planned subgroup and sensitivity analyses", ["Subgroups"], "Which were planned"),
    ("10a", "Flow of clusters and participants", _COHORT, "Exclusions before the export"),
    ("10b", "Characteristics, overall and by cluster", _COHORT + _SHIFT, "Dates and settings"),
    ("10c", "Comparison with the development data", _SHIFT, ""),
    ("11", "Each cluster's risk of bias", [], _ALL),
    ("12a", "What was done about heterogeneity in development", [], _ALL),
    ("12b", "The final model", _MODEL, "Where others can get the model"),
    ("13a", "Performance, with intervals", _PERFORMANCE, ""),
    ("13b", "Heterogeneity of performance", _ACROSS, ""),
    ("14", "Results of updating", _UPDATING, ""),
    ("15", "Results of subgroup and sensitivity analyses", ["Subgroups"], ""),
    ("16a", "Interpretation", [], _ALL),
    ("16b", "Comparison with earlier validations", [], _ALL),
    ("16c", "Strengths and limitations", [], _ALL),
    ("17", "Implications", [], _ALL),
    ("18", "Supplementary resources", [], _ALL),
    ("19", "Funding", [], _ALL),
]


def tripod_sections(
    sections: list[Section], undersampling: str, *, clustered: bool, states_outcome: bool
) -> list[Section]:
    """Map these sections to TRIPOD+AI and, for data from several sites, to TRIPOD-Cluster.

    `undersampling` says how training dealt with a rare outcome. It is empty for somebody else's
    model, of which the settings say nothing. `states_outcome` is whether the summary gives the
    outcome or its horizon.
    """
    numbered = {section.title: f"{n}. {section.title}" for n, section in enumerate(sections, 1)}
    for section in sections:
        pooled_nothing = section.title in _ACROSS and not section.tables
        if pooled_nothing or (section.title in _SETTINGS and not undersampling):
            del numbered[section.title]
    parts = (
        (_OUTCOME, "Summary", states_outcome),
        (_DEVELOPMENT, "Methods", bool(undersampling)),
        (_POOLING, "Methods", _ACROSS[0] in numbered),
    )
    numbered |= {part: numbered[title] for (part,), title, there in parts if there}
    rows = _rows(TRIPOD_AI, numbered)
    by_number = {row[0]: row for row in rows}
    if undersampling:
        by_number[IMBALANCE][2:] = undersampling, "–"
    if "Subgroups" not in numbered:
        by_number["23a"][3] = "Performance by subgroup"
    found = [_section("TRIPOD+AI", "BMJ 2024;385:e078378", "tripod_ai", rows)]
    if clustered:
        rows = _rows(TRIPOD_CLUSTER, numbered)
        found.append(_section("TRIPOD-Cluster", "BMJ 2023;380:e071018", "tripod_cluster", rows))
    return found


def _rows(items: Sequence[Item], numbered: Mapping[str, str]) -> list[Row]:
    rows: list[Row] = []
    for number, topic, titles, left in items:
        covered = ", ".join(numbered[title] for title in titles if title in numbered)
        to_add = left or "–"
        if titles and not covered:
            every = _ALL if titles == _OUTCOME else f"{_ALL}, if it applies"
            to_add = f"{every}. {left}" if left else every
        rows.append([number, topic, covered or "–", to_add])
    return rows


def _section(title: str, source: str, name: str, rows: list[Row]) -> Section:
    text = f"This report covers only part of the {title} checklist ({source})."
    header = ["Item", "Topic", "In this report", "What the author must add"]
    table = ReportTable(name, f"The items of {title}", header, rows)
    return Section(title, [text], tables=[table], folded=True)
