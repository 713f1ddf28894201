"""What a regression for follow-up adds to its risk equation: the periods and the other hazards."""

from typing import Any

import numpy as np

from secondsite.learners.regression.hazards import Hazards
from secondsite.learners.regression.model import RegressionModel
from secondsite.metrics.censoring import EVENT
from secondsite.report.page import ReportTable, Row

RULES = (
    "Each hazard is constant within a period. There it is exp(L + b), where L is the sum over the "
    "terms of that hazard's coefficient times the formula, and b is the period's baseline. Times "
    "are in the unit of follow-up, and the hazards are per horizon.",
    "Let h be the event's hazard and H the sum of both causes' hazards in a period, each "
    "multiplied by the part of the period before the time wanted, in horizons. The risk R by that "
    "time is the sum over the periods of S × (1 − exp(−H)) × h / H, where S is exp(−ΣH) over the "
    "earlier ones.",
)


def hazard_metrics(model: RegressionModel, hazards: Hazards) -> list[dict[str, Any]]:
    """Return each hazard's periods and coefficients. The last period has no end."""
    assert model.card.target is not None
    parameters, unit = model.parameters, hazards.horizon / model.card.target.unit
    errors = np.sqrt(model.parameter_covariance.diagonal().clip(0))
    return [
        {
            "cause": "event" if block.cause == EVENT else "competing event",
            "period_starts": (block.cuts[:-1] * unit).tolist(),
            "baseline": block.baseline(parameters).tolist(),
            "coefficients": parameters[block.columns].tolist(),
            "standard_errors": [error or None for error in errors[block.columns].tolist()],
        }
        for block in hazards.blocks
    ]


def hazard_tables(model: RegressionModel, hazards: Hazards) -> list[ReportTable]:
    """Tabulate the baselines, and the coefficients of any hazard but the first."""
    each = hazard_metrics(model, hazards)
    names = [
        own["cause"].capitalize() + (", beyond the horizon" if own["period_starts"][0] else "")
        for own in each
    ]
    periods: list[Row] = [
        [name, f"{start:.6g}", f"{baseline:z.12g}"]
        for name, own in zip(names, each, strict=True)
        for start, baseline in zip(own["period_starts"], own["baseline"], strict=True)
    ]
    header = ["Hazard", "The period starts at", "Baseline"]
    tables = [ReportTable("risk_equation_periods", "The periods", header, periods)]
    terms: list[Row] = [
        [term, *(f"{own['coefficients'][at]:z.12g}" for own in each[1:])]
        for at, term in enumerate(model.design.terms)
    ]
    caption = "The coefficients of the other hazards"
    others = ReportTable("risk_equation_others", caption, ["Term", *names[1:]], terms)
    return [*tables, others] if names[1:] else tables
