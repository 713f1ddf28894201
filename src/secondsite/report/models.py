"""What a report says of each kind of model, beside the validation that every report has.

A kind's sections are imported only for that kind, since some need torch.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from secondsite.learners.abilities import Forecaster
from secondsite.learners.base import Model
from secondsite.learners.trees.growing import UNDERSAMPLING
from secondsite.notices import notice
from secondsite.report.page import MOST_SITE_ROWS, ReportTable, Row, Section, Supplement
from secondsite.report.words import percent


def model_supplement(model: Any) -> Supplement:
    """Return what every report says of the model itself, such as its coefficients."""
    if model.kind == "regression":
        from secondsite.report.regression import regression_supplement

        return regression_supplement(model)
    if model.kind == "twin":
        from secondsite.learners.twin import fit

        supplement = _losses(model)
        supplement.undersampling = fit.UNDERSAMPLING if model.ensemble_visits else ""
        return supplement
    if model.kind == "trees":
        return replace(
            _tabular_committee(model, "grew its own boosted trees"), undersampling=UNDERSAMPLING
        )
    if model.kind == "scikit-learn" and len(model.members) > 1:
        return _tabular_committee(model, "fitted its own copy of the classifier")
    if model.kind == "images":
        committee = model.network.settings.committee
        return _image_committee_supplement(model) if committee else _losses(model)
    return Supplement()


def _losses(model: Any) -> Supplement:
    from secondsite.report.losses import loss_supplement

    return loss_supplement(model.journey.visits)


def _tabular_committee(model: Any, each_did: str) -> Supplement:
    total = sum(member.weight for member in model.members)
    ordered = sorted(model.members, key=lambda member: (-member.weight, member.name))
    rows: list[Row] = [[m.name, f"{m.weight:,}", percent(m.weight / total)] for m in ordered]
    text = (
        f"Each site or fragment below {each_did}. The model's logit is the weighted mean of "
        "theirs, which is then calibrated."
    )
    header = ["Member", "Training patients with the rarer outcome, rounded down", "Weight"]
    return _committee(text, header, rows, {m.name: m.weight / total for m in ordered})


def _image_committee_supplement(model: Any) -> Supplement:
    weights = np.array([m.weights for m in model.members]).reshape(len(model.members), -1)
    each = zip(model.members, (weights / weights.sum(0)).mean(1).tolist(), strict=True)
    shares = {member.name: share for member, share in each}
    text = (
        "Each site or fragment below fitted a head of its own on the frozen backbone, and "
        "calibrated it by cross-fitting. The model's logit is the weighted mean of theirs."
    )
    weight = "Weight, as the mean over labels" if model.card.outcome.task == "labels" else "Weight"
    rows: list[Row] = [[name, percent(share)] for name, share in shares.items()]
    return _committee(text, ["Member", weight], rows, shares)


def _committee(
    text: str, header: list[str], rows: list[Row], shares: dict[str, float]
) -> Supplement:
    caption = "The members and their weights"
    table = ReportTable("committee", caption, header, rows, most_rows=MOST_SITE_ROWS)
    section = Section("The committee", [text], tables=[table])
    return Supplement(sections=[section], metrics={"committee": shares})


def forecast_evidence(model: Any, data: Any, resamples: int) -> Any:
    """Return the errors of a model's forecasts at one site, or None if it makes none.

    A consortium sends them to the coordinator as JSON, so they hold no patient's row.
    """
    if not (isinstance(model, Forecaster) and model.forecasts):
        return None
    from secondsite.forecasting.scoring import forecast_errors

    return forecast_errors(model, data, resamples)  # type: ignore[arg-type]


def evidence_type(kind: type[Model]) -> Any:
    """Return the type of `forecast_evidence` for this kind, against which a reply is checked."""
    if not issubclass(kind, Forecaster):
        return None
    from secondsite.forecasting.scoring import Evidence

    return Evidence | None


def forecast_supplement(
    model: Any, evidence: Mapping[str, Any], headings: Mapping[str, str]
) -> Supplement:
    """Turn the results of `forecast_evidence` into parts of a report. Both mappings are by site."""
    if model.kind == "twin" and not model.knows_outcome:
        notice("No site so far has had enough events to learn from, so each risk is a placeholder.")
    if not (isinstance(model, Forecaster) and model.forecasts):
        return Supplement()
    from secondsite.report import twin

    return twin.forecast_supplement(evidence, headings)
