"""Score a model at each hospital, keep back what is not safe to send, and join the scores."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
import scipy

from secondsite.arguments import Sources
from secondsite.disclosure import MIN_CELL_COUNT, Limits, is_small, small
from secondsite.errors import listed
from secondsite.experiments.internal_validation import held_out_by_sums
from secondsite.federation.protocol import Reply, Request, SiteReport
from secondsite.learners.base import Trainable
from secondsite.learners.card import Card
from secondsite.learners.development import Split, read_sites
from secondsite.learners.predictions import predictions_of
from secondsite.metrics.bootstrap import Draws, Z
from secondsite.metrics.censoring import CENSORED
from secondsite.metrics.counts import Counts, total_counts
from secondsite.metrics.decisions import AT_THRESHOLD
from secondsite.metrics.pooling import with_added
from secondsite.metrics.publishing import HIDDEN, published, without_resamples
from secondsite.metrics.sample import Outcome, Sample
from secondsite.metrics.site import SiteEvidence, added_up, coarse_curves, evaluate_site
from secondsite.metrics.small_samples import count_patients
from secondsite.metrics.stays import ALARM_MEASURES, rows_by_band
from secondsite.metrics.subgroups import Subgroup
from secondsite.metrics.tallies import Tally
from secondsite.metrics.validation import (
    INTERNAL,
    OVERALL,
    EvaluatedSite,
    Role,
    RoleTotal,
    Validation,
)
from secondsite.notices import kept_notices, notice
from secondsite.report.models import forecast_evidence
from secondsite.sites.site import Site
from secondsite.sites.sources import only_site
from secondsite.sites.splits import TUNE, split

if TYPE_CHECKING:
    from secondsite.learners.regression.model import RegressionModel

_UNSCORED = (
    "missing_label",
    "missing_risk",
    "clipped",
    "patients_without_label",
    "patients_without_risk",
)
_OF_ALARMS = (*AT_THRESHOLD, *ALARM_MEASURES, "accuracy")
_QUANTILES = 1001  # that stand for a hospital's resamples; the 26th is the end of the interval


def score(request: Request, model: Trainable, sites: Sources) -> Reply:
    """Score the model at the hospital's internal test, in folds if it was fitted to all its
    patients, or at all its data if it is external."""
    card, tested = model.card, request.step == "test"
    seen = card.sites if tested else ()
    read, _ = read_sites(model.reader(request.by), sites, (), seen, among_others=True)
    site = part = only_site(read, "A node works")
    role: Role = "internal test" if tested else "external"
    if tested:
        part = Split.of(site, card.split_seed).test
        role = "apparent" if card.fitted_whole(part) else role
    else:
        model.check_site(site)
    limits = site.data.limits
    limit = max(MIN_CELL_COUNT, limits.min_cell_count, limits.min_patients)
    if site.fitted_whole:
        held = held_out_by_sums(cast("RegressionModel", model), [site])
        risks, role = held.predictions.select(~unscored(site, card)), held.role
    else:
        risks = predictions_of(model, part)
    samples = risks.samples([part.name])
    evidence = _safe_to_send(
        samples[part.name], request.resamples, Limits(limits.min_patients, limit)
    )
    errors = forecast_evidence(model, part.data.with_limit(limit), request.resamples)
    found = SiteReport(site.simulated, evidence, errors, limit, role)
    return Reply(None, site.public_digest, part.public_digest, 0, len(kept_notices()), found)


def unscored(site: Site, card: Card) -> np.ndarray:
    """Mark the random tenth that is not scored, at a hospital that is fitted whole among others.

    The totals of the fit less the other hospitals' counts would give away any that it hides.
    """
    if not site.fitted_whole or len(card.trained_at) < 2:
        return np.zeros(len(site.data), bool)
    return split(site.data.patients, card.split_seed) == TUNE


def _safe_to_send(sample: Sample, resamples: int, limits: Limits) -> SiteEvidence:
    """Return a hospital's results as a report may show them, less what only a report may hold.

    Resamples could be solved for their terms, and the steps of an exact curve are single patients.
    """
    limit, outcome = limits.min_cell_count, sample.outcome
    exact = evaluate_site(sample, resamples, limit=limit)
    evidence, scorable = _published(exact, outcome, limit), sample.scorable()
    curves = coarse_curves(sample, resamples, limit) if evidence.curves else {}
    few = set(_resting_on_few(scorable, limits.min_patients))
    measures = {
        k: HIDDEN if k in few and e.value is not None else e for k, e in evidence.measures.items()
    }
    subgroups = {}
    for column, groups in evidence.subgroups.items():
        grouping, subgroups[column] = scorable.groups[column], list[Subgroup]()
        for group in groups:
            index = grouping.names.index(group.name) if group.measures else -1
            rows = scorable.select(grouping.of_row == index)
            hidden = few | set(_resting_on_few(rows, limits.min_patients))
            kept = {key: found for key, found in group.measures.items() if key not in hidden}
            subgroups[column].append(replace(group, measures=kept))
    counts = evidence.counts
    unscored = [name for name in _UNSCORED if is_small(getattr(counts, name), limit)]
    counts = replace(counts, hidden=counts.hidden | dict.fromkeys(unscored, small(limit)))
    return replace(
        evidence,
        counts=replace(counts, **dict.fromkeys(unscored, 0)),  # type: ignore[arg-type]
        draws={},
        measures=measures,
        curves={name: drawn for name, drawn in curves.items() if name in evidence.curves},
        subgroups=subgroups,
        tallies=_tallies_beside(exact, counts),
    )


def _tallies_beside(exact: SiteEvidence, counts: Counts) -> list[Tally | None]:
    """Return the tallies of the outcomes whose published `counts` are not hidden. When the events
    came is never sent, so there is none where follow-up ends before the horizon."""
    return [
        replace(one, course=None)
        if one and one.trials and not counts.hides("patients_with_event", k)
        else None
        for k, one in enumerate(exact.tallies)
    ]


def _published(evidence: SiteEvidence, outcome: Outcome, limit: int) -> SiteEvidence:
    """Return one hospital's results as they may be published by themselves."""
    alone = Validation(outcome, [EvaluatedSite("", None, False, evidence)], None, 0, limit=limit)
    return published(alone).sites[0].evidence


def _resting_on_few(sample: Sample, limit: int) -> Iterator[str]:
    """Yield the measures that give a count of under `limit` patients with an outcome or without it,
    among those with an alarm, those with none, or those in a band of time."""
    known = sample.usable
    if sample.follow_up is not None:
        known = known & (sample.followed().status != CENSORED)[:, None]
    for k, name in enumerate(sample.outcome.names):
        rows = known[:, k]
        event, patient = sample.labels[rows, k] == 1, sample.patient[rows]
        parts: list[tuple[tuple[str, ...], np.ndarray]] = []
        if sample.alarms is not None:
            alarms = sample.alarms[rows, k]
            missed = event & ~np.isin(patient, patient[event & alarms])
            parts += [(_OF_ALARMS, alarms), (_OF_ALARMS, ~alarms), (_OF_ALARMS, missed)]
        if timing := sample.timing(rows):
            parts += [((key,), band) for key, band in rows_by_band(*timing).items()]
        for keys, chosen in parts:
            sides = (count_patients(patient[chosen & side]) for side in (event, ~event))
            if any(is_small(count, limit) for count in sides):
                yield from (*keys, *(f"{key}_{name}" for key in keys))


def _received(report: SiteReport, outcome: Outcome, limit: int, seed: int) -> SiteEvidence:
    """Return a hospital's results under the report's limit, with draws of its AUROC.

    These are normal on either side of the estimate, and have the interval that the hospital sent.
    """
    evidence = report.evidence
    if report.min_cell_count < limit:
        evidence = _published(evidence, outcome, limit)
        evidence = replace(evidence, tallies=_tallies_beside(report.evidence, evidence.counts))
    auroc = evidence.measures["auroc"]
    draws = without_resamples(auroc, _QUANTILES + 1)
    if draws.limits and auroc.value is not None and evidence.counts.has_enough():
        z = scipy.special.ndtri(np.linspace(0, 1, _QUANTILES).clip(1e-4, 1 - 1e-4))
        reach = np.where(z < 0, auroc.value - draws.limits[0], draws.limits[1] - auroc.value)
        values = np.random.default_rng(seed).permutation(auroc.value + reach * z / Z)
        draws = Draws(np.r_[auroc.value, values.clip(0, 1)])
    return replace(evidence, draws={"auroc": draws})


def _overall(sites: list[EvaluatedSite]) -> EvaluatedSite:
    """Add up the hospitals that hid no count of events. With under two, the total is withheld."""
    sites = [site for site in sites if site.evidence.counts.patients] or sites
    whole = [site for site in sites if not site.evidence.counts.hides_events]
    if len(whole) > 1 and (left := [site.name for site in sites if site not in whole]):
        notice(
            f"The counts of {listed(left)} are hidden, so the results of the sites together leave "
            "them out."
        )
    added = whole if len(whole) > 1 else sites
    total = added_up([site.evidence for site in added])
    if total.counts.hides_events:
        total = replace(total, measures=dict.fromkeys(total.measures, HIDDEN))
    role = added[0].role if len({site.role for site in added}) == 1 else None
    name = (
        OVERALL
        if len(added) == len(sites)
        else f"{len(added):,} of the {len(sites):,} sites together"
    )
    return EvaluatedSite(name, role, any(site.simulated for site in added), total, added=len(added))


def joint_validation(
    card: Card, found: dict[str, SiteReport], external: Collection[str], resamples: int
) -> Validation:
    """Put the hospitals' results together, under the strictest of their limits."""
    outcome, limit = card.outcome, max(report.min_cell_count for report in found.values())
    sites = []
    for at, (name, report) in enumerate(found.items()):
        its_role: Role = report.role if report.role in INTERNAL else "internal test"
        its_role = "external" if name in external else its_role
        sites.append(
            EvaluatedSite(name, its_role, report.simulated, _received(report, outcome, limit, at))
        )
    overall = _overall(sites) if len(sites) > 1 else None
    by_role = {
        role: RoleTotal(total_counts([site.evidence.counts for site in sites if site.role == role]))
        for role in dict.fromkeys(site.role for site in sites)
    }
    return with_added(
        Validation(
            outcome, sites, card.alarm_threshold, resamples, overall, limit=limit, by_role=by_role
        )
    )
