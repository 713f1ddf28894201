"""Where `train`, `prune`, `recalibrate` and `validate` all end: evidence, metrics and a report."""

import json
import platform
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from secondsite.data.predictions.table import Predictions
from secondsite.data.site import Site
from secondsite.data.stays.profile import shifts
from secondsite.evidence.estimate import Estimate
from secondsite.evidence.site import compare, evaluate_site
from secondsite.evidence.validation import EvaluatedSite, Role, Validation
from secondsite.models.base import Model, predictions_at
from secondsite.notices import kept_notices, notice
from secondsite.report.page import Section
from secondsite.report.sites import shift_section
from secondsite.report.training import settings_section
from secondsite.report.validation import EXCERPTS, main_table, validation_page
from secondsite.runs.results import Report, Run
from secondsite.storage import run_folder
from secondsite.storage.spreadsheet import csv_pieces

METRICS_FORMAT_VERSION = 1
RESAMPLES, ROUGH_RESAMPLES, MAX_RESAMPLES = 1000, 200, 20_000


@dataclass
class Extras:
    """What a workflow adds to the evidence."""

    title: str
    opening: list[str] = field(default_factory=list)  # of the summary
    sections: list[Section] = field(default_factory=list)
    measures: dict[str, dict[str, Estimate]] = field(default_factory=dict)  # by site
    metrics: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, object] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    files: dict[str, bytes | Iterable[bytes]] = field(default_factory=dict)
    simulated: bool = False  # the model has learned from simulated data


def judge(
    predictions: Predictions,
    roles: Mapping[str, Role],
    simulated: Collection[str],
    resamples: int,
    against: Predictions | None = None,
    compared: tuple[str, str] = ("", ""),
) -> Validation:
    """`against` holds another model's risks for the same rows."""
    if 0 < resamples < ROUGH_RESAMPLES:
        notice(
            f"Intervals from under {ROUGH_RESAMPLES} resamples are rough; under 20 there are none."
        )
    samples, sites = predictions.samples(roles), []
    for name, sample in samples.items():
        evidence = evaluate_site(sample, resamples)
        sites.append(EvaluatedSite(name, roles.get(name), name in simulated, evidence))
        counts = evidence.counts
        if sample.stay is not None and counts.stays is None and not counts.missing_risk:
            notice(
                f"{name}: each stay is judged at its one labelled row. The other "
                f"{counts.missing_label:,} rows have no label."
            )
        elif counts.missing_label or counts.missing_risk:
            notice(
                f"{name}: {counts.missing_label:,} row(s) have a missing label and "
                f"{counts.missing_risk:,} a missing risk. They are counted, and not scored."
            )
    others = against.samples(roles) if against else {}
    for name, other in others.items():
        if unmatched := int((samples[name].usable & ~other.usable).any(1).sum()):
            notice(
                f"{name}: {unmatched:,} row(s) have no risk from {compared[1]}, "
                "and are not compared."
            )
    comparisons = {name: compare(samples[name], other, resamples) for name, other in others.items()}
    return Validation(
        predictions.outcome, sites, predictions.threshold, resamples, comparisons, compared
    )


def add_model(extras: Extras, model: Model, external: Mapping[str, str]) -> None:
    """Its file, its settings and its data. `external` has those sites' names by their hashes."""
    card = model.card
    since = {"since_training": "; ".join(card.changes)} if card.changes else {}
    extras.settings = model.settings() | {"split_seed": card.split_seed} | since | extras.settings
    extras.digests = {site.digest: site.name for site in card.sites} | dict(external)
    if card.target and card.target.kind != "step":
        extras.opening.insert(0, f"The risk is that of {card.target.words}.")
    extras.simulated = card.simulated
    extras.files[run_folder.MODEL] = model.to_file().to_bytes()


def add_shift(extras: Extras, sites: Sequence[Site]) -> None:
    """Put the shift table into a run's report, if it has several sites of stays."""
    by_site = {site.name: site.data.profiles() for site in sites}
    if len(by_site) > 1 and (moved := shifts(by_site)):
        extras.sections.insert(0, shift_section(moved))
        extras.metrics["shift"] = {shift.name: shift.size for shift in moved}


def write_report(out: Path, validation: Validation, extras: Extras, force: bool) -> Report:
    packages = ("secondsite", "numpy", "polars", *["torch"] * ("device" in extras.settings))
    versions = [f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in packages)]
    settings = extras.settings | {
        "resamples": validation.resamples,
        "versions": ", ".join(versions),
    }
    notices, sites = kept_notices(), validation.sites
    simulated = extras.simulated or any(site.simulated for site in sites)
    closing = [Section("Notices", items=notices)] * bool(notices)
    closing.append(settings_section(settings, extras.digests))
    page = validation_page(
        validation, extras.title, extras.opening, extras.sections, closing, simulated
    )
    attachments = page.attachments()
    metrics = {
        "format_version": METRICS_FORMAT_VERSION,
        "sites": {s.name: s.evidence.measures | extras.measures.get(s.name, {}) for s in sites},
        "summary": page.sections[0].text,
        "outcome": validation.outcome,
        "roles": {site.name: site.role for site in sites},
        "counts": {site.name: site.evidence.counts for site in sites},
        "threshold": validation.threshold,
        "simulated": simulated,
        "subgroups": {site.name: site.evidence.subgroups for site in sites},
        "comparisons": validation.comparisons,
        **extras.metrics,
        "settings": settings,
        "data_hashes": extras.digests,
        "notices": notices,
        "attachments": list(attachments),
    }
    text = json_bytes(metrics)
    files = {run_folder.REPORT: page.html(), run_folder.METRICS: text}
    run_folder.write_run(out, attachments | extras.files | files, force)
    with_utility = ["utility"] * all("caught" in site.evidence.measures for site in sites)
    summary, table = page.sections[0].text, main_table(validation, with_utility)
    return Report(out, simulated, summary, table, page.titled(*EXCERPTS), json.loads(text))


def json_bytes(metrics: Mapping[str, Any]) -> bytes:
    return (json.dumps(metrics, indent=2, allow_nan=False, default=_plain) + "\n").encode()


def _plain(value: Any) -> Any:
    return value.as_json() if isinstance(value, Estimate) else vars(value)


@dataclass(frozen=True)
class Scored:
    """The sites at which one of our own models is judged."""

    sites: list[Site]
    roles: dict[str, Role]

    @classmethod
    def of(
        cls, inside: Sequence[Site], outside: Sequence[Site], role: Role = "internal test"
    ) -> "Scored":
        roles: dict[str, Role] = {site.name: role for site in inside}
        return cls([*inside, *outside], roles | {site.name: "external" for site in outside})

    def predictions(self, model: Model) -> Predictions:
        parts = [predictions_at(site, model.card, model.logits(site.data)) for site in self.sites]
        return Predictions.joined(parts)

    def judge(
        self,
        predictions: Predictions,
        resamples: int,
        against: Predictions | None = None,
        compared: tuple[str, str] = ("", ""),
    ) -> Validation:
        simulated = [site.name for site in self.sites if site.simulated]
        return judge(predictions, self.roles, simulated, resamples, against, compared)

    def write_run(
        self,
        out: Path,
        model: Model,
        predictions: Predictions,
        validation: Validation,
        extras: Extras,
        force: bool,
    ) -> Run:
        frame = predictions.frame()
        add_model(
            extras,
            model,
            {s.digest: s.name for s in self.sites if self.roles[s.name] == "external"},
        )
        extras.files[run_folder.PREDICTIONS] = csv_pieces(frame)
        return Run(**vars(write_report(out, validation, extras, force)), predictions=frame)
