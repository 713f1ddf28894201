"""Say how the folds were made, by which a model is judged at the sites that it was fitted to."""

from collections.abc import Sequence

import numpy as np

from secondsite.errors import listed
from secondsite.experiments.cross_validation import crossing_patients
from secondsite.experiments.internal_validation import By, HeldOut
from secondsite.metrics.validation import Validation
from secondsite.report.page import MOST_SITE_ROWS, ReportTable, Row, Section, Supplement
from secondsite.sites.site import Site

_FITTED = "The model was fitted to all the patients of its sites."
_WHOLE_FIT = "its terms, its handling of missing values, its penalties and its coefficients"
_STRATIFIED = "stratified by outcome and site, with all the rows of a patient in one fold"
_POOLED = (
    "The measures are those of all the held-out risks together. That compares the risks of "
    "different folds' models, which makes the AUROC too low in a small sample with weak "
    "predictors, and the calibration slope too. Observed/expected is near 1 by design."
)
_NO_SUMS = "It could not be cross-validated, because its file holds no sums to take a fold out of."
_OPENINGS: dict[By, str] = {
    "patients": "Each patient's risk here comes from a model that was fitted without them, in "
    "{count}-fold cross-validation.",
    "sums": "Each patient's risk here comes from the model without their fold's part of its sums, "
    "which approximates cross-validation.",
    "nothing": "It could not be cross-validated, as too few have the event, or lack it.",
}
_METHODS: dict[By, str] = {
    "sites": "It was judged by internal–external cross-validation in {count} folds. The whole fit "
    f"was repeated without each fold's sites: {_WHOLE_FIT}.",
    "patients": f"It was judged by {{count}}-fold cross-validation, {_STRATIFIED}. The whole fit "
    f"was repeated without each fold: {_WHOLE_FIT}. {_POOLED}",
    "sums": f"It was judged in up to ten folds of patients, {_STRATIFIED}. Each fold's part was "
    "taken out of the model's sums, which is one step of Newton's method towards the fit without "
    "it. The terms, the handling of missing values, the penalties and the alarm threshold were "
    f"not chosen again, so the results may be slightly too good. {_POOLED}",
    "nothing": "The results at its own sites are apparent, since they are of the same patients.",
}


def folds_supplement(held: HeldOut, validation: Validation) -> Supplement:
    """Return what the summary, the Methods and the metrics of `train` say of its folds."""
    metrics: dict[str, object] = {"by": held.by, "folds": held.count}
    found = Supplement(metrics={"cross_validation": metrics})
    found.development.append(f"{_FITTED} {_METHODS[held.by].format(count=held.count)}")
    found.metrics |= {"folds": held.folds} if held.records else {}
    if held.by == "sites":
        found.sections.append(sites_section(held.folds, tuned=False))
        opening = sites_opening(validation, held.sites).replace("A site", "A development site", 1)
    else:
        opening = _OPENINGS[held.by].format(count=held.count)
        if np.isnan(held.predictions.risks).any():
            found.limitations.append(
                "The model could not be fitted again in every fold, as a notice explains, so some "
                "patients are not scored."
            )
        counts = validation.by_role[held.role].counts
        if not counts.hides_events and (auroc := held.auroc_within_folds()) is not None:
            metrics["auroc_within_folds"] = round(auroc, 3)
            whose = ", for all the sites' patients together," * (len(held.sites) > 1)
            opening += (
                f" The mean AUROC within the folds{whose} is {auroc:.3f}. That of all the folds at "
                "once tends to be too low in small samples."
            )
    found.opening.append(f"{_FITTED} {opening}")
    return found


def consortium_supplement(validation: Validation, *, several: bool, has_sums: bool) -> Supplement:
    """Return the same for a consortium, in which `several` hospitals may have trained."""
    roles, found = {site.role for site in validation.sites}, Supplement()
    if roles & {"cross-validated", "apparent"}:
        by: By = "sums" if "cross-validated" in roles else "nothing"
        fitted = (
            _FITTED
            if "internal test" not in roles
            else "A hospital with no test part of its own was fitted whole."
        )
        unscored = several * (
            " Each such hospital left a random tenth of its patients unscored, so that no hidden "
            "count follows from the totals of the fit."
        )
        opening = _OPENINGS[by] if has_sums else _NO_SUMS
        found.opening.append(f"{fitted} {opening}")
        found.development.append(f"{fitted} {_METHODS[by]}{unscored}")
    return found


def sites_opening(validation: Validation, sites: list[Site]) -> str:
    """Say how the sites were scored, and what falls short of that."""
    text = "A site's risks come from a model that was trained without it."
    if unscored := [
        s.name for s in validation.sites if s.role != "external" and not s.evidence.counts.patients
    ]:
        text += f" These sites could not be scored, as a notice explains: {listed(unscored)}."
    if crossing := crossing_patients(sites):
        text += (
            f" {crossing:,} patient id(s) occur at several sites of one export. If they are the "
            "same people, the models have learned from them, and the results are too good."
        )
    return text


def sites_section(
    folds: Sequence[Sequence[str]], *, tuned: bool, own_tests: bool = False
) -> Section:
    use = "all the patients of the other sites."
    if tuned:
        use = "the other sites, each of which keeps some of its patients aside as a tune part."
    use += " The patients of a site's own test part are scored, and never fitted." * own_tests
    left_out = "one site"
    if any(len(fold) > 1 for fold in folds):
        left_out += ", or several small ones, which are grouped by their sizes alone"
    text = [
        f"This is internal–external cross-validation in {len(folds):,} folds. Each fold leaves out "
        f"{left_out}. A model is then trained on {use} The Methods say whether and how these "
        "models were calibrated.",
        "The performance in this report is that of those models. The model that is saved, and that "
        "the other sections describe, was trained in the same way at all the sites.",
    ]
    rows: list[Row] = [
        [str(at), ", ".join(fold)] for at, fold in enumerate(folds, 1) if len(fold) > 1
    ]
    table = ReportTable(
        "folds",
        "The sites that were left out together",
        ["Fold", "Sites"],
        rows,
        most_rows=MOST_SITE_ROWS,
    )
    return Section("Cross-validation", text, tables=[table] if rows else [])
