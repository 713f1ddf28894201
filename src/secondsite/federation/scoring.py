"""The end of a consortium's run: each hospital scores the model, and their scores make a report."""

from dataclasses import replace
from functools import partial
from typing import cast

from secondsite.errors import InputError
from secondsite.evidence.site import SiteEvidence
from secondsite.evidence.subgroups import SMALL
from secondsite.evidence.totals import added_up
from secondsite.evidence.validation import OVERALL, EvaluatedSite, Validation
from secondsite.federation.exchange import Exchange
from secondsite.federation.job import Job
from secondsite.federation.protocol import Reply, Request, SiteReport
from secondsite.models.base import Trainable
from secondsite.models.calibration import MIN_TUNE_PATIENTS
from secondsite.models.registry import from_file, trainable_class
from secondsite.notices import kept_notices, notice
from secondsite.runs.cohort import Split, read_sites
from secondsite.runs.evaluate import Extras, ScoredSites, add_model, evaluate, write_report
from secondsite.runs.results import Report
from secondsite.runs.sources import Sources, only_site
from secondsite.storage.model_file import ModelFile


def score(request: Request, model: Trainable, sites: Sources) -> Reply:
    """Score the model at the hospital's internal test, or at all its data if it is external."""
    read, _ = read_sites(model.reader(request.options.by), sites, (), ())
    site = part = only_site(read, "A node works")
    if request.step == "test":
        part = Split.of(site, model.card.split_seed).test
    else:
        model.check_site(site)
    (scored,) = evaluate(model, ScoredSites.of([part], []), request.resamples).validation.sites
    own = model.evaluate(part.data, request.resamples)
    found = SiteReport(site.simulated, _safe_to_send(scored.evidence), own)
    return Reply(None, site.public_digest, part.public_digest, 0, len(kept_notices()), found)


def _safe_to_send(evidence: SiteEvidence) -> SiteEvidence:
    """Remove from the evidence what could reveal a patient.

    The resamples of a sum could be solved for its terms, a tiny site's curves show its rows, and a
    tiny subgroup's name is its patients' own value.
    """
    curves = evidence.curves if evidence.counts.patients >= MIN_TUNE_PATIENTS else {}
    subgroups = {
        column: [replace(g, name="a small group") if g.patients == SMALL else g for g in groups]
        for column, groups in evidence.subgroups.items()
    }
    return replace(
        evidence, draws={"auroc": evidence.draws["auroc"]}, curves=curves, subgroups=subgroups
    )


def write_scores(job: Job, exchange: Exchange, file: ModelFile) -> Report:
    """Have every hospital score the finished model, and write what they send as one report."""
    model = from_file(trainable_class(job.kind), file, job.out, "cpu")
    card, log = model.card, exchange.log
    asked = partial(Request, kind=job.kind, options=job.options, resamples=job.resamples)
    requests = [asked("test", s) for s in job.sites] + [asked("validate", s) for s in job.external]
    replies = exchange.ask(requests, file)
    found = {
        r.site: cast(SiteReport, one.findings)
        for r, (one, _) in zip(requests, replies, strict=True)
    }
    outside = dict(zip(job.external, (r.digest for r, _ in replies[len(job.sites) :]), strict=True))
    for name, digest in outside.items():
        if card.has_seen(digest):
            raise InputError(
                f"{name} is not external: the model has learned from the same data. "
                "Leave it out of --external."
            )
    sites = [
        EvaluatedSite(
            name, "external" if name in job.external else "internal test", f.simulated, f.evidence
        )
        for name, f in found.items()
    ]
    notice(
        "The hospitals' data was never in one place, "
        "so it could not be checked for patients that they "
        "share. For the same reason there is no Table 1, and the flow of participants lacks what "
        "each hospital left out in reading its files."
    )
    for name, count in log.notices.items():
        if count:
            notice(f"{name} has {count} notice(s) on its data. They stay in its own log.")
    extras = Extras(model.title)
    traffic = {"messages": log.messages, "bytes_sent": log.sent_bytes}
    rounds = {"rounds": job.options.rounds} if model.forgets else {}
    extras.settings = {"strategy": job.strategy, **rounds, **traffic}
    if job.strategy == "fedavg":
        extras.settings |= {"fisher": 0.0, "anchored": "none"}
    own = {name: site.own for name, site in found.items()}
    extras.add(model.supplement(own, {site.name: site.heading for site in sites}))
    add_model(extras, model, {digest: name for name, digest in outside.items()})
    overall = None
    if len(sites) > 1:
        role = None if job.external else sites[0].role
        total = added_up([site.evidence for site in sites])
        overall = EvaluatedSite(OVERALL, role, any(site.simulated for site in sites), total)
    validation = Validation(card.outcome, sites, card.threshold, job.resamples, overall)
    return write_report(job.out, validation, extras, force=True)
