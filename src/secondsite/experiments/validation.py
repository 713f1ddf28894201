"""Validate a table of predictions: at each site, for sites together, and against other models."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import polars as pl

from secondsite.errors import InputError, suggestion
from secondsite.experiments.comparison import ComparedModels
from secondsite.metrics.comparison import Comparison
from secondsite.metrics.counts import total_counts
from secondsite.metrics.pooling import with_pooled
from secondsite.metrics.publishing import published
from secondsite.metrics.sample import Sample
from secondsite.metrics.site import SiteEvidence, evaluate_site
from secondsite.metrics.validation import (
    INTERNAL,
    MOST_APART,
    OVERALL,
    EvaluatedSite,
    Role,
    Validation,
)
from secondsite.notices import exclude, notice
from secondsite.progress import hide_progress, progress
from secondsite.sites.predictions.table import REJECTED, Predictions
from secondsite.sites.site import SIMULATED_ID

ROUGH_RESAMPLES = 200


def validate_table(
    first: Predictions,
    others: Sequence[Predictions],
    compared: tuple[str, ...],
    internal: Sequence[str],
    run: Mapping[str, Any],
    resamples: int,
    limit: int,
) -> Validation:
    """Validate predictions that were read from a table.

    `run` holds the metrics of the run that made them, if one did. It gives the sites' roles, and
    the threshold behind the table's alarms.
    """
    first, source = _with_threshold(first, run)
    sites = first.keys["site"].unique(maintain_order=True).to_list()
    roles, simulated = _roles(sites, internal, run.get("roles")), simulated_sites(first)
    found = validate_predictions(first, roles, simulated, resamples, limit, others, compared)
    return replace(found, threshold_source=source)


def _with_threshold(first: Predictions, run: Mapping[str, Any]) -> tuple[Predictions, str]:
    """Return the predictions with any threshold of the run, and where their alarms came from."""
    if first.threshold is not None:
        return first, "The threshold was given by the user."
    if first.alarms is None:
        return first, ""
    threshold, source = run.get("threshold"), run.get("threshold_source")
    recorded = source if isinstance(source, str) else ""
    if isinstance(threshold, float) and ((first.risks >= threshold) == first.alarms).all():
        return replace(first, threshold=threshold), recorded or (
            "The threshold is that of the run that made the predictions, which does not record "
            "how it was chosen."
        )
    if recorded and "folds" in run:  # each fold's model has raised its own alarms
        return replace(
            first, threshold=threshold if isinstance(threshold, float) else None
        ), recorded
    return first, "The alarms came with the table, and how they were raised is not known."


def _roles(sites: list[str], internal: Sequence[str], known: object) -> dict[str, Role]:
    """Return each site's role, as far as it is known.

    The roles come from `internal`, or else from those that a run has recorded, or else from a site
    whose name is "internal" or "internal test".
    """
    spelled = {site.casefold(): site for site in sites}
    internal = [spelled.get(name.casefold(), name) for name in internal]
    for name in internal:
        if name not in sites:
            raise InputError(
                f"`internal='{name}'` is not a site of the predictions. {suggestion(name, sites)}"
            )
    if not internal and isinstance(known, dict):
        return {name: known[name] for name in sites if known.get(name) in get_args(Role)}
    internal = internal or [
        name for name in sites if name.casefold() in ("internal", "internal test")
    ]
    return {name: "internal test" if name in internal else "external" for name in sites if internal}


def simulated_sites(predictions: Predictions) -> list[str]:
    """Return the sites whose ids show that our simulator made them."""
    simulated = predictions.keys.filter(pl.col("id").str.starts_with(SIMULATED_ID))
    return simulated["site"].unique().to_list()


def validate_predictions(
    predictions: Predictions,
    roles: Mapping[str, Role],
    simulated: Collection[str],
    resamples: int,
    limit: int,
    against: Sequence[Predictions] = (),
    compared: tuple[str, ...] = (),
) -> Validation:
    """Measure the predictions, with intervals from resamples of patients.

    The result is as it may be published, with no count under the `limit`.
    `simulated` names the sites that are. `against` holds other models' risks for the same rows,
    and `compared` the name of the first model and then theirs.
    """
    if 0 < resamples < ROUGH_RESAMPLES:
        notice(
            f"Intervals from under {ROUGH_RESAMPLES} resamples are rough; under 20 there are none."
        )
    named = [*roles, *predictions.keys["site"].unique(maintain_order=True)]
    # A photograph with no label is counted under that reason.
    out = predictions.rejected & ~np.isnan(predictions.labels).all(1)
    rejected = predictions.keys.filter(out).select("site", "id").rows()
    for site, count in Counter(site for site, _ in rejected).items():
        exclude(site, REJECTED, count, "image")
    if rejected:
        predictions, *against = (each.select(~out) for each in (predictions, *against))
    patient = predictions.patients(*against)
    samples = predictions.samples(named, patient)
    others = {
        name: other.samples(named, patient)
        for name, other in zip(compared[1:], against, strict=True)
    }
    models = ComparedModels(samples, others)
    by_kind = [
        [name for name in samples if (roles.get(name) in INTERNAL) == internal]
        for internal in (True, False)
    ]
    groups = [names for names in by_kind if len(names) > MOST_APART]
    grouped = {name for names in groups for name in names}

    def compared_at(names: Sequence[str], evidence: SiteEvidence) -> dict[str, Comparison]:
        """The other models get as many resamples as the first did, which few events may lower."""
        return models.at(names, len(evidence.draws["auroc"].values) - 1, evidence.draws)

    def alone(name: str) -> EvaluatedSite:
        # The subgroups of the only site of its kind come from `with_pooled`.
        sample = replace(samples[name], groups={}) if [name] in by_kind else samples[name]
        evidence = evaluate_site(sample, resamples, curves=name not in grouped, limit=limit)
        comparisons = compared_at([name], evidence)
        return EvaluatedSite(name, roles.get(name), name in simulated, evidence, comparisons)

    def joint(names: Sequence[str], name: str, *, shown: bool) -> EvaluatedSite:
        """Only the sites that are `shown` together need curves."""
        names = sorted(names)  # so that the order of the sites changes no interval
        sample = Sample.joined([samples[site] for site in names])
        evidence = evaluate_site(replace(sample, groups={}), resamples, curves=shown, limit=limit)
        comparisons = compared_at(names, evidence)
        role = roles.get(names[0]) if len({roles.get(site) for site in names}) == 1 else None
        unreal = any(site in simulated for site in names)
        return EvaluatedSite(name, role, unreal, evidence, comparisons)

    sites = {name: alone(name) for name in samples if name not in grouped}
    with progress("Scoring the sites", len(grouped)) as advance, hide_progress():
        for name in grouped:
            sites[name] = alone(name)
            advance(1)
    overall, together = None, []
    if len(samples) > 1:
        overall = joint(list(samples), OVERALL, shown=groups == [list(samples)])
        together = [
            overall
            if len(group) == len(samples)
            else joint(group, f"{len(group):,} sites together", shown=True)
            for group in groups
        ]
    listed = [sites[name] for name in samples]
    _note_unscored(listed, samples)
    exact = Validation(
        predictions.outcome,
        listed,
        predictions.threshold,
        resamples,
        overall,
        together,
        compared,
        predictions.is_score,
        limit=limit,
    )
    found = models.published(published(with_pooled(exact, samples, others)))
    return replace(found, rejected=tuple(rejected))


def _note_unscored(sites: Sequence[EvaluatedSite], samples: Mapping[str, Sample]) -> None:
    """Give one notice for all the rows that lack a label or a risk."""
    affected = [
        s for s in sites if s.evidence.counts.missing_label + s.evidence.counts.missing_risk
    ]
    if not affected:
        return
    counts = total_counts([site.evidence.counts for site in affected])
    where = affected[0].name if len(affected) == 1 else f"{len(affected):,} sites"
    timed = all(samples[site.name].stay is not None for site in affected)
    if timed and all(s.evidence.counts.stays is None for s in affected) and not counts.missing_risk:
        unit = "stay" if samples[affected[0].name].year is None else "record"
        notice(
            f"{where}: each {unit} is scored at its one labelled row. The other "
            f"{counts.missing_label:,} rows have no label."
        )
    else:
        notice(
            f"{where}: {counts.missing_label:,} row(s) have a missing label and "
            f"{counts.missing_risk:,} a missing risk. They are counted, and not scored."
        )
