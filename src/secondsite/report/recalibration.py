"""The section on a recalibration: what was fitted, how far it was shrunk, and its formula."""

from collections.abc import Mapping, Sequence

from secondsite.calibration.recalibration import Calibrations
from secondsite.calibration.shrinkage import Spread
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.outcome import Outcome
from secondsite.report.page import MOST_SITE_ROWS, ReportTable, Row, Section


def formula(outcome: Outcome, fitted: Calibrations) -> str:
    """Return the updated risks as a formula of the original ones."""

    def line(own: Calibration, term: str) -> str:
        return f"{own.intercept:z.6g} + {own.slope:.6g} * {term}"

    pairs = zip(outcome.names, fitted, strict=True)
    if outcome.task == "classes":
        terms = (f"exp({line(own, f'ln(risk_{name})')})" for name, own in pairs)
        return f"updated risks = {', '.join(terms)}, each divided by their sum"
    columns = {"risk" if outcome.task == "binary" else f"risk_{name}": own for name, own in pairs}
    return "; ".join(
        f"updated {risk} = 1 / (1 + exp(-({line(own, f'ln({risk} / (1 - {risk}))')})))"
        for risk, own in columns.items()
    )


def recalibration_section(
    outcome: Outcome, fitted: Mapping[str, Calibrations], spreads: Sequence[Spread], how: str
) -> Section:
    """Tabulate the corrections, by where they were fitted. Without `spreads`, none was shrunk."""
    text = [f"New logit = intercept + slope × old logit. {how}", _shrinkage(spreads)]
    if len(fitted) == 1:
        text.append(f"As a formula: {formula(outcome, *fitted.values())}.")
    rows: list[Row] = [
        [site, name, f"{own.intercept:z.4f}", f"{own.slope:.4f}"]
        for site, each in fitted.items()
        for name, own in zip(outcome.names, each, strict=True)
    ]
    header = ["Fitted at", "Outcome", "Intercept", "Slope"]
    table = ReportTable("recalibration", "What was fitted", header, rows, most_rows=MOST_SITE_ROWS)
    return Section("Recalibration", text, tables=[table])


def _shrinkage(spreads: Sequence[Spread]) -> str:
    if not spreads:
        return "The update is the maximum likelihood fit, with no shrinkage."
    sites = max(spread.sites for spread in spreads)
    source = (
        f"as measured at {sites:,} sites" if sites else "which is assumed, as it was not measured"
    )
    text = (
        "The update is shrunk towards no change, the more so the fewer patients there are. It is "
        f"weighed against how far a model is off at a new site, {source}"
    )
    if len(spreads) > 1:
        return f"{text}."
    (own,) = spreads
    return f"{text}: {own.intercept:.2f} in the intercept, and {own.slope:.2f} in the slope."
