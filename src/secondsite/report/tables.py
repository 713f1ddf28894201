"""The tables of a validation. Sites are rows, so that there may be any number of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from secondsite.disclosure import WITHHELD
from secondsite.metrics.decisions import THRESHOLDS
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.measures import MAIN, MEASURES, NOT_A_RISK
from secondsite.metrics.validation import MOST_APART, EvaluatedSite, Validation, by_size
from secondsite.report.page import MOST_SITE_ROWS, Cell, ReportTable, Row
from secondsite.report.words import cell, count_text, percent

PANEL = 6
_FIRST = ("auroc", "observed_expected", "intercept", "slope")
_BY_OUTCOME = ("auroc", "auprc", "observed_expected", "slope", "sensitivity", "specificity")


def listed_sites(validation: Validation) -> list[EvaluatedSite]:
    """Return the totals and then the sites. Of many, those that tell most come first."""
    sites = validation.sites
    if len(sites) > MOST_APART:
        sites = sorted(by_size(sites), key=lambda s: (not _tells(validation, s), s.internal))
    return validation.totals + sites


def _tells(validation: Validation, site: EvaluatedSite) -> bool:
    return site.evidence.counts.has_enough() or site in validation.shown


def _counts(validation: Validation, name: str, outcome: int | None = None) -> list[str]:
    """Return one count for each row of a table."""
    each = (site.evidence.counts.shown(name, outcome) for site in listed_sites(validation))
    return ["–" if count is None else count_text(count) for count in each]


def _by_site(
    validation: Validation, name: str, caption: str, columns: Mapping[str, Iterable], note: str
) -> ReportTable:
    """Make a table from columns that have a cell for each of `listed_sites`."""
    headings = [site.heading for site in listed_sites(validation)]
    rows: list[Row] = [list(row) for row in zip(headings, *columns.values(), strict=True)]
    telling = len(validation.totals) + sum(_tells(validation, site) for site in validation.sites)
    most = min(telling, MOST_SITE_ROWS) if len(rows) > MOST_SITE_ROWS else None
    return ReportTable(name, caption, ["Site", *columns], rows, note, PANEL, most)


def count_table(validation: Validation) -> ReportTable:
    """Tabulate the patients, rows and events at each site."""
    each = [site.evidence.counts for site in listed_sites(validation)]
    columns = {"Patients": _counts(validation, "patients")}
    by_visit = any("auroc_year_alone" in site.evidence.measures for site in validation.sites)
    unit, rows = ("Records", "Visits") if by_visit else ("Stays", "Rows")
    if any(counts.stays is not None for counts in each):
        columns[unit] = _counts(validation, "stays")
    several_rows = any(counts.rows > counts.patients for counts in each)
    if several_rows:
        columns[f"{rows} scored"] = _counts(validation, "rows")
    for k, name in enumerate(validation.outcome.names):
        what = "the event" if validation.outcome.task == "binary" else name
        columns[f"Patients with {what}"] = _counts(validation, "patients_with_event", k)
        if several_rows:
            columns[f"{rows} with {what}"] = [
                f"{c.rows_with_event[k]:,} ({percent(c.rows_with_event[k] / max(c.rows, 1))})"
                if not c.hides("rows_with_event", k)
                else WITHHELD
                for c in each
            ]
    faults = {
        "Rows with no label": "missing_label",
        "Rows with no risk": "missing_risk",
        "Risks of 0 or 1": "clipped",
    }
    columns |= {
        heading: _counts(validation, name)
        for heading, name in faults.items()
        if any(counts.shown(name) for counts in each)
    }
    note = ""
    if "Risks of 0 or 1" in columns:
        note = (
            "Risks within a millionth of 0 or 1 are scored, but are moved to that distance before "
            "logits and log loss are computed."
        )
    return _by_site(validation, "cohort", "What was scored at each site", columns, note)


def measure_columns(
    sites: Sequence[EvaluatedSite], keys: Iterable[str], names: Mapping[str, str] | None = None
) -> dict[str, list[Cell]]:
    """Return the cells of each measure that any of the sites has. `names` is for bands of time."""
    columns = {}
    for key in keys:
        each = [site.evidence.measures.get(key) for site in sites]
        if any(found and found.reason != NOT_A_RISK for found in each):
            name, form = (names[key], "auroc") if names else (MEASURES[key].name, key)
            columns[name] = [cell(found, form) if found else Cell("–") for found in each]
    return columns


def site_table(
    validation: Validation,
    name: str,
    caption: str,
    keys: Iterable[str],
    note: str = "",
    names: Mapping[str, str] | None = None,
) -> ReportTable:
    """Tabulate the measures in `keys` at each site."""
    columns = measure_columns(listed_sites(validation), keys, names)
    return _by_site(validation, name, caption, columns, note)


def main_table(validation: Validation, caption: str, note: str) -> ReportTable:
    """Tabulate each site's size and its main measures."""
    columns: dict[str, Iterable] = {"Patients": _counts(validation, "patients")}
    if validation.outcome.task == "binary":
        columns["With the event"] = _counts(validation, "patients_with_event", 0)
    columns |= measure_columns(listed_sites(validation), dict.fromkeys((*_FIRST, *MAIN)))
    return _by_site(validation, "measures", caption, columns, note)


def stacked(
    validation: Validation,
    name: str,
    caption: str,
    header: list[str],
    rows_of: Callable[[EvaluatedSite], Iterable[Row]],
) -> ReportTable:
    """Make one table of several rows for each site. A page shows those of the main sites only."""
    main = list(dict.fromkeys([*validation.totals, *validation.shown]))
    rest = [site for site in listed_sites(validation) if site not in main]
    first, later = (
        [[s.heading, *row] for s in sites for row in rows_of(s)] for sites in (main, rest)
    )
    return ReportTable(name, caption, ["Site", *header], first + later, most_rows=len(first))


def defined_keys(keys: Sequence[str], measures: Sequence[Mapping[str, Estimate]]) -> list[str]:
    """Return the first key, and each other key that has a value in any of `measures`."""
    return [
        k for k in keys if k == keys[0] or any(k in m and m[k].value is not None for m in measures)
    ]


def outcome_table(validation: Validation) -> ReportTable:
    """Tabulate the measures for each class or label against the rest."""

    def measures(site: EvaluatedSite) -> dict[str, dict[str, Estimate]]:
        found, names = site.evidence.measures, validation.outcome.names
        return {name: {key: found[f"{key}_{name}"] for key in _BY_OUTCOME} for name in names}

    def rows(site: EvaluatedSite) -> list[Row]:
        return [
            [name, *(cell(found[k], k) for k in keys)] for name, found in measures(site).items()
        ]

    keys = defined_keys(_BY_OUTCOME, [m for s in validation.shown for m in measures(s).values()])
    header = ["Outcome", *(MEASURES[key].name for key in keys)]
    caption = "Performance for each outcome against all others"
    return stacked(validation, "outcomes", caption, header, rows)


def decision_table(validation: Validation) -> ReportTable:
    """Tabulate the points of the decision curves, for a CSV file."""
    rows: list[Row] = []
    for name in validation.outcome.names:
        for site in validation.shown:
            curves = site.evidence.curves.get(name)
            if not (curves and (curve := curves.decision)):
                continue
            for at, threshold in enumerate(THRESHOLDS):
                band = ["", ""] if curve.band is None else map(str, curve.band[:, at])
                values = str(threshold), str(curve.model[at]), *band, str(curve.everyone[at])
                rows.append([site.name, name, *values])
    header = ["site", "outcome", "threshold", "net_benefit", "lower", "upper", "alarm_for_all"]
    return ReportTable("decision_curves", "", header, rows)
