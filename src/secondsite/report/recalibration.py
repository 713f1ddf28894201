"""What a report says of a recalibration: what was fitted, how it was shrunk, and its formula."""

from collections.abc import Sequence
from dataclasses import replace

from secondsite.calibration.calibrator import Calibrations, Spread
from secondsite.errors import listed
from secondsite.learners.recalibration import FOLDS, Update
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.sample import Outcome
from secondsite.metrics.validation import Validation
from secondsite.notices import notice
from secondsite.report.page import MOST_SITE_ROWS, ReportTable, Row, Section
from secondsite.report.writer import Extras


def model_extras(outcome: Outcome, update: Update) -> Extras:
    """Return what the report on a recalibrated model has beside its validation."""
    how = (
        "It was fitted on patients outside the test part. An alarm threshold is chosen on them "
        "too, unless they have too few events."
    )
    (fitted,) = update.fitted.values()
    return _extras(outcome, update, how, {"recalibration": _by_outcome(outcome, fitted)})


def table_extras(update: Update, validation: Validation) -> Extras:
    """Return the same for a table. An update that rests on few patients is not published."""
    how = (
        "It was fitted to all the labelled rows, and predictions.csv has the risks that it gives. "
        f"To judge it fairly, this report uses {FOLDS}-fold cross-validation by patient. That "
        "mixes several formulas, so the AUROC may seem to fall, although one formula cannot change "
        "it."
    )
    outcome, limit = validation.outcome, validation.limit
    if few := [site.name for site in validation.sites if site.evidence.counts.patients < limit]:
        notice(
            f"The update at {listed(few)} rests on under {limit} patients, so only "
            "predictions.csv has it."
        )
    shown = {site: fitted for site, fitted in update.fitted.items() if site not in few}
    metrics: dict[str, object] = {
        "recalibration_by_site": {site: _by_outcome(outcome, shown[site]) for site in shown},
        "formulas": {site: _formula(outcome, shown[site]) for site in shown},
    }
    opening = "The sites were updated one by one, as tables/recalibration.csv gives."
    if len(shown) == len(update.fitted) == 1:
        metrics["recalibration"] = _by_outcome(outcome, *shown.values())
        opening = f"The formula is: {_formula(outcome, *shown.values())}."
    extras = _extras(outcome, replace(update, fitted=shown), how, metrics)
    extras.opening.append(opening)
    return extras


def _extras(outcome: Outcome, update: Update, how: str, metrics: dict[str, object]) -> Extras:
    text = [f"New logit = intercept + slope × old logit. {how}", _shrinkage(update.spreads)]
    if len(update.fitted) == 1:
        text.append(f"As a formula: {_formula(outcome, *update.fitted.values())}.")
    rows: list[Row] = [
        [site, name, f"{line.intercept:z.4f}", f"{line.slope:.4f}"]
        for site, fitted in update.fitted.items()
        for name, line in _by_outcome(outcome, fitted).items()
    ]
    header = ["Fitted at", "Outcome", "Intercept", "Slope"]
    table = ReportTable("recalibration", "What was fitted", header, rows, most_rows=MOST_SITE_ROWS)
    return Extras(
        "Recalibration report",
        sections=[Section("Recalibration", text, tables=[table])],
        metrics=metrics | {"spread": update.spreads},
        settings={"shrink": bool(update.spreads), "intercept_only": not update.slope},
    )


def _by_outcome(outcome: Outcome, fitted: Calibrations) -> dict[str, Calibration]:
    return dict(zip(outcome.names, fitted, strict=True))


def _formula(outcome: Outcome, fitted: Calibrations) -> str:
    """Return the updated risks as a formula of the original ones."""
    lines = {
        "risk" if outcome.task == "binary" else f"risk_{name}": (
            f"{line.intercept:z.6g} + {line.slope:.6g}"
        )
        for name, line in _by_outcome(outcome, fitted).items()
    }
    if outcome.task == "classes":
        terms = (f"exp({line} * ln({risk}))" for risk, line in lines.items())
        return f"updated risks = {', '.join(terms)}, each divided by their sum"
    return "; ".join(
        f"updated {risk} = 1 / (1 + exp(-({line} * ln({risk} / (1 - {risk})))))"
        for risk, line in lines.items()
    )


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
    (prior,) = spreads
    return f"{text}: {prior.intercept:.2f} in the intercept, and {prior.slope:.2f} in the slope."
