"""The section that maps a report to the TRIPOD+AI checklist (BMJ 2024;385:e078378)."""

from secondsite.report.page import ReportTable, Row, Section

# For each topic: the titles of the sections that cover it, and what the author must add.
_TOPICS = {
    "Participants": (["Cohort"], "Eligibility, the flow of participants and their characteristics"),
    "Sample size": (["Summary", "Cohort"], "How the sample size was determined"),
    "Missing data": (
        ["Cohort", "How the sites differ", "Notices"],
        "Missing predictors, and why values are missing",
    ),
    "Predictors": (["Settings and data"], "How and when each was measured"),
    "Analytical methods": (["Methods", "Settings and data"], "Why the model was built this way"),
    "Model output": (["Clinical utility"], "Why the threshold suits the intended use"),
    "Training versus evaluation": (
        ["Cohort", "How the sites differ"],
        "How the sites' settings differ",
    ),
    "Model specification": (
        ["Coefficients", "Risk equation", "The committee", "Settings and data"],
        "Where others can get the model",
    ),
    "Model performance": (
        [
            "Performance",
            "Discrimination",
            "Calibration",
            "Clinical utility",
            "Performance over the stay",
            "Comparison",
        ],
        "",
    ),
    "Heterogeneity across sites": (["Performance", "Performance after each visit"], ""),
    "Fairness": (["Subgroups"], "Which groups matter, and how differences were addressed"),
    "Model updating": (["Recalibration", "Pruning"], "Any other updating"),
}
_AUTHOR_ONLY = [
    "Title, abstract, background and objectives, with the intended use and users",
    "Sources and dates of the data, the setting, and how the data was prepared",
    "The definition of the outcome, and who assessed it",
    "Any handling of class imbalance",
    "Ethical approval, funding, conflicts of interest, protocol and registration",
    "Sharing of data and code, and the involvement of patients and the public",
    "Interpretation, limitations, and usability in current care",
]


def tripod_section(sections: list[Section]) -> Section:
    """List which of these sections cover each topic, and what the author must add."""
    numbered = {section.title: f"{n}. {section.title}" for n, section in enumerate(sections, 1)}
    rows: list[Row] = [
        [
            topic,
            ", ".join(numbered[t] for t in titles if t in numbered) or "Not in this report",
            left or "–",
        ]
        for topic, (titles, left) in _TOPICS.items()
    ]
    return Section(
        "TRIPOD+AI",
        [
            "This report covers only part of the TRIPOD+AI checklist for reporting prediction "
            "models. The author must supply the following items."
        ],
        _AUTHOR_ONLY,
        [
            ReportTable(
                "tripod_ai",
                "Where this report covers the other topics",
                ["Topic", "Sections", "What the author must add"],
                rows,
            )
        ],
    )
