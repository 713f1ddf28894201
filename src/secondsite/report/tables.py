"""The tables of a validation."""

from collections.abc import Sequence

from secondsite.evidence.decisions import THRESHOLDS
from secondsite.evidence.measures import MAIN, MEASURES
from secondsite.evidence.site import Counts
from secondsite.evidence.subgroups import SMALLEST_COUNT, WITHHELD, Count, shown
from secondsite.evidence.validation import EvaluatedSite, Validation
from secondsite.report.page import Cell, ReportTable, Row
from secondsite.report.words import cell, percent

_SUPPRESSION = (
    f"To protect patients' privacy, counts under {SMALLEST_COUNT} are not shown, and neither are "
    "counts from which they could be calculated."
)
_BY_OUTCOME = ("auroc", "auprc", "observed_expected", "slope", "sensitivity", "specificity")


def _count(count: Count) -> str:
    return count if isinstance(count, str) else f"{count:,}"


def cohort_table(validation: Validation) -> ReportTable:
    """Tabulate the patients, rows and events at each site, withholding small counts."""
    several = validation.outcome.task != "binary"

    def column(counts: Counts) -> dict[str, str]:
        cells = {"Patients": _count(shown(counts.patients))}
        if counts.stays is not None:
            cells["Stays"] = _count(shown(counts.stays))
        cells["Rows scored"] = _count(shown(counts.rows))
        for k, name in enumerate(validation.outcome.names):
            patients = shown(counts.patients_with_event[k], counts.patients)
            rows, what = counts.rows_with_event[k], name if several else "the event"
            cells[f"Patients with {what}"] = _count(patients)
            publishable = isinstance(patients, int)
            share = f"{rows:,} ({percent(rows / max(counts.rows, 1))})"
            cells[f"Rows with {what}"] = share if publishable else WITHHELD
        return cells | {
            "Rows with no label": f"{counts.missing_label:,}",
            "Rows with no risk": f"{counts.missing_risk:,}",
            "Risks of 0 or 1": f"{counts.clipped:,}",
        }

    columns = [column(site.evidence.counts) for site in validation.sites]
    names = max(columns, key=len)
    note = (
        "Rows with no label or no risk cannot be scored. Risks within a millionth of 0 or 1 are "
        "scored, but are moved to that distance before logits and log loss are computed. "
        f"{_SUPPRESSION}"
    )
    rows: list[Row] = [[name, *(cells.get(name, "–") for cells in columns)] for name in names]
    return ReportTable(
        "cohort",
        "Patients and rows that were scored",
        _header("Count", validation),
        rows,
        note,
        wide=True,
    )


def _header(first: str, validation: Validation) -> list[str]:
    return [first, *(site.heading for site in validation.sites)]


def site_table(
    validation: Validation, name: str, caption: str, keys: Sequence[str], note: str = ""
) -> ReportTable:
    """Tabulate the measures in `keys` that every site has, with a column for each site."""
    measures = [site.evidence.measures for site in validation.sites]
    rows: list[Row] = [
        [MEASURES[key].name, *(cell(site[key], key) for site in measures)]
        for key in keys
        if all(key in site for site in measures)
    ]
    return ReportTable(name, caption, _header("Measure", validation), rows, note, wide=True)


def outcome_table(validation: Validation, site: EvaluatedSite, index: int) -> ReportTable:
    """Tabulate one site's measures for each class or label against the rest."""
    measures, names = site.evidence.measures, validation.outcome.names
    keys = _defined(_BY_OUTCOME, [{k: measures[f"{k}_{n}"] for k in _BY_OUTCOME} for n in names])
    return ReportTable(
        f"outcomes_{index}",
        f"Performance for each outcome against all others: {site.heading}",
        ["Outcome", *(MEASURES[key].name for key in keys)],
        [[name, *(cell(measures[f"{key}_{name}"], key) for key in keys)] for name in names],
    )


def _defined(keys: Sequence[str], measures: list[dict]) -> list[str]:
    """Return the first key, and each other key that has a value in any of `measures`."""
    return [
        k for k in keys if k == keys[0] or any(k in m and m[k].value is not None for m in measures)
    ]


def comparison_table(validation: Validation, site: EvaluatedSite, index: int) -> ReportTable:
    """Tabulate the measures of two models at one site, and their differences."""
    comparison = validation.comparisons[site.name]
    columns = comparison.first, comparison.second, comparison.difference
    wanted = (*MAIN, "sensitivity", "specificity", "ppv", "net_benefit", "utility")
    return ReportTable(
        f"comparison_{index}",
        site.heading,
        ["Measure", *validation.compared, "Difference"],
        [
            [MEASURES[key].name, *(cell(column[key], key) for column in columns)]
            for key in _defined(wanted, [comparison.difference])
        ],
    )


def subgroup_table(site: EvaluatedSite, column: str, name: str) -> ReportTable:
    """Tabulate one site's measures for each subgroup that `column` defines."""
    groups = site.evidence.subgroups[column]
    wanted = ("auroc", "observed_expected", "sensitivity", "specificity")
    keys = _defined(wanted, [group.measures for group in groups])
    rows: list[Row] = [
        [
            group.name,
            _count(group.patients),
            _count(group.with_event),
            *(
                cell(group.measures[key], key) if key in group.measures else Cell("–")
                for key in keys
            ),
        ]
        for group in groups
    ]
    header = [column, "Patients", "With the event", *(MEASURES[key].name for key in keys)]
    return ReportTable(name, f"By {column}: {site.heading}", header, rows)


def subgroup_text(validation: Validation) -> str:
    """Return the paragraph that introduces the tables of subgroups."""
    text = (
        f"{_SUPPRESSION} No measures are given for a subgroup with a small count. A numeric "
        "variable is divided into bands near its quartiles."
    )
    if validation.outcome.task != "binary":
        text += " The count of patients with the event refers to the rarest outcome."
    return text


def decision_table(validation: Validation) -> ReportTable:
    """Tabulate the points of the decision curves, for a CSV file."""
    rows: list[Row] = []
    for site in validation.sites:
        counts = site.evidence.counts
        events = dict(zip(validation.outcome.names, counts.patients_with_event, strict=True))
        for name, curves in site.evidence.curves.items():
            if not isinstance(shown(events[name], counts.patients), int):
                continue  # the exact points would reveal the withheld count
            curve = curves.decision
            for at, threshold in enumerate(THRESHOLDS):
                band = ["", ""] if curve.band is None else map(str, curve.band[:, at])
                values = str(threshold), str(curve.model[at]), *band, str(curve.everyone[at])
                rows.append([site.name, name, *values])
    header = ["site", "outcome", "threshold", "net_benefit", "lower", "upper", "alarm_for_all"]
    return ReportTable("decision_curves", "", header, rows)
