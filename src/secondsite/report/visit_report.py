"""The report's section on the forecasts of a twin of visits."""

import math
from collections.abc import Mapping

from secondsite.forecasting.visit_errors import YEAR_BANDS, Band, Paired, VisitErrors
from secondsite.metrics.estimate import Estimate
from secondsite.report.page import MOST_SITE_ROWS, Cell, ReportTable, Row, Section
from secondsite.report.words import number, significant

TITLE = "Forecasts of later visits"
_HEADER = ("The twin", "The last value", "Difference", "Coverage")


def visit_section(sites: Mapping[str, VisitErrors]) -> Section:
    """Return the section's text and tables, from each site's results by its heading."""
    text = (
        "Each forecast starts at a visit, sees nothing after it, and assumes usual care. It is "
        "made for the time at which the later visit really took place, and is compared with "
        "carrying the last value forward. A negative difference favours the twin. Coverage is the "
        "share of the values that fell within their 90% intervals."
    )
    rows: list[Row] = [
        [name, site, *_cells(errors)]
        for site, own in sites.items()
        for name, errors in own.next_visit.items()
    ]
    caption = "The root mean squared error at the next visit, in each measurement's own units"
    header = ["Measurement", "Site", *_HEADER]
    tables = [ReportTable("next_visit", caption, header, rows, most_rows=MOST_SITE_ROWS)]
    tables += [_states(sites), _by_time_ahead(sites)]
    return Section(TITLE, [text], tables=[table for table in tables if table.rows])


def _cells(own: Paired) -> list[Cell]:
    if own.carried.value is None:
        return [significant(own.carried), *[Cell("–")] * 3]
    decimals = max(0, 2 - math.floor(math.log10(own.carried.value or 1)))
    errors = (_shown(one, 1, decimals, "") for one in (own.twin, own.carried, own.difference))
    return [*errors, _shown(own.coverage, 100, 0, "%")]


def _shown(own: Estimate, factor: float, decimals: int, sign: str) -> Cell:
    ends = (own.value, own.lower, own.upper)
    value, lower, upper = (number(factor * (end or 0), decimals) + sign for end in ends)
    return Cell(value, "" if own.lower is None else f"({lower} to {upper})")


def _states(sites: Mapping[str, VisitErrors]) -> ReportTable:
    rows: list[Row] = []
    for site, own in sites.items():
        if own.image_state:
            rows.append(["Image state", site, *_cells(own.image_state)])
        rows.append(["Latent state", site, *map(significant, own.latent_mse), "–", "–"])
    note = (
        "The latent state is the twin's internal summary of a visit. Its scale differs between "
        "models, so compare its error only with that of the last value beside it."
    )
    if any(own.image_state for own in sites.values()):
        note += (
            " The image state is the few numbers by which the twin describes a photograph. Each "
            "had a variance of 1 in training."
        )
    caption = "The mean squared error of the twin's states at the next visit"
    header = ["State", "Site", *_HEADER]
    return ReportTable("next_state", caption, header, rows, note, most_rows=MOST_SITE_ROWS)


def _by_time_ahead(sites: Mapping[str, VisitErrors]) -> ReportTable:
    def cells(band: Band) -> Row:
        error = "–" if band.relative_mse is None else f"{band.relative_mse:.2f}"
        return [f"{band.forecasts:,}", error, f"{band.coverage:.0%}"]

    rows: list[Row] = [
        [_band_name(*band.years), site, *cells(band)]
        for site, own in sites.items()
        for band in own.by_time_ahead
    ]
    header = ["Time ahead", "Site", "Forecasts", "Relative error", "Coverage"]
    note = (
        "The relative error is the twin's mean squared error divided by that of the last value. It "
        "and the coverage are means over the measurements."
    )
    caption = "Forecasts of any later visit, by how far ahead it was"
    return ReportTable("forecast_error", caption, header, rows, note, most_rows=MOST_SITE_ROWS)


def _band_name(start: float, end: float) -> str:
    if end <= 1:
        return f"{12 * start:g} to {12 * end:g} months"
    return f"Over {start:g} years" if end == YEAR_BANDS[-1] else f"{start:g} to {end:g} years"
