"""Score a finished twin at its internal tests and external sites, and write the run folder."""

import platform
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import polars as pl

from secondsite.data.site import Site
from secondsite.errors import InputError, listed
from secondsite.evidence.estimate import Estimate
from secondsite.evidence.site import judge_site
from secondsite.notices import notice
from secondsite.report.page import Page, Section
from secondsite.report.performance import measure_table, performance_sections
from secondsite.report.training import (
    Checkpoint,
    forgetting_section,
    next_step_section,
    settings_section,
)
from secondsite.storage import run_folder
from secondsite.storage.spreadsheet import csv_bytes
from secondsite.twin.model import Twin, meet_site
from secondsite.twin.next_step import NextStep, next_step_errors
from secondsite.workflows.results import (
    METRICS_FORMAT_VERSION,
    Run,
    metrics_bytes,
    prediction_frame,
)


def require_unseen(twin: Twin, development: list[Site], external: list[Site]) -> None:
    seen = {site.digest: site.name for site in twin.sites}
    at_hand = {site.digest for site in development}
    if external and (away := [name for digest, name in seen.items() if digest not in at_hand]):
        notice(
            f"The model also learned from {listed(away)}. That data is not here, "
            "so it could not be checked for stays that an external site shares."
        )
    for site in external:
        if site.digest in seen:
            raise InputError(
                f"{site.path} is not external: the model has learned from it, as "
                f"{seen[site.digest]!r}. Leave it out of --external."
            )


def finish_run(
    out: Path,
    twin: Twin,
    internal: list[Site],
    external: list[Site],
    history: list[Checkpoint],
    options: dict[str, object],
    notices: list[str],
    force: bool,
) -> Run:
    """`internal` holds the development sites, each cut down to its internal test."""
    for site in external:
        meet_site(twin, site.stays, site.name)
    roles = {s.name: "internal test" for s in internal} | {s.name: "external" for s in external}
    threshold, frames, evidence, errors = twin.alarm.threshold, [], {}, {}
    for site in internal + external:
        stays, risks = site.stays, twin.risks(site.stays)
        frames.append(prediction_frame(site.name, stays, risks, threshold))
        evidence[site.name] = judge_site(
            stays.labels, risks, stays.stay_of_row, stays.time, threshold
        )
        errors[site.name] = next_step_errors(twin, stays)

    simulated = {site.name for site in internal + external if site.simulated}
    heading = {n: f"{n} ({'simulated, ' * (n in simulated)}{role})" for n, role in roles.items()}
    digests = {s.digest: s.name for s in twin.sites} | {s.digest: s.name for s in external}
    settings = _settings(twin) | options
    metrics = {
        "format_version": METRICS_FORMAT_VERSION,
        "sites": {n: _json(evidence[n].measures | _flat(errors[n])) for n in roles},
        "roles": roles,
        "counts": {name: site.counts for name, site in evidence.items()},
        "threshold": threshold,
        "simulated": bool(simulated) or any(site.simulated for site in twin.sites),
        "history": [
            {"after": point.after, "sites": {n: _json(m) for n, m in point.sites.items()}}
            for point in history
        ],
        "settings": settings,
        "data_hashes": digests,
        "notices": notices,
    }
    shown = {heading[name]: site for name, site in evidence.items()}
    sections = [
        *performance_sections(shown, threshold),
        next_step_section(
            {heading[name]: site.latent_mse for name, site in errors.items()},
            {heading[name]: site.vital_rmse for name, site in errors.items()},
        ),
        forgetting_section(history),
        *([Section("Notices", items=notices)] if notices else []),
        settings_section(settings, digests),
    ]
    predictions = pl.concat(frames)
    files = {
        run_folder.MODEL: twin.to_file().to_bytes(),
        run_folder.PREDICTIONS: csv_bytes(predictions),
        run_folder.REPORT: Page("CalTwin validation", sections, bool(metrics["simulated"])).html(),
        run_folder.METRICS: metrics_bytes(metrics),
    }
    run_folder.write_run(out, files, force)
    return Run(out, metrics, predictions, measure_table(shown))


def _json(measures: dict[str, Estimate]) -> dict[str, Any]:
    return {key: estimate.as_json() for key, estimate in measures.items()}


def _flat(errors: NextStep) -> dict[str, Estimate]:
    flat = dict(zip(("latent_mse", "latent_persistence_mse"), errors.latent_mse, strict=True))
    for name, (twin, carried) in errors.vital_rmse.items():
        flat |= {f"next_rmse_{name}": twin, f"carried_rmse_{name}": carried}
    return flat


def _settings(twin: Twin) -> dict[str, object]:
    settings = asdict(twin.network.settings)
    recipe = settings.pop("recipe")
    recipe["anchored"] = ", ".join(recipe["anchored"]) or "all"
    packages = ("secondsite", "torch", "numpy", "polars")
    versions = [f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in packages)]
    visits = [f"{v.name} (epoch {v.kept_epoch} of {v.epochs})" for v in twin.journey.visits]
    return {
        **settings,
        **recipe,
        "split_seed": twin.split_seed,
        "visits": "; ".join(visits),
        "versions": ", ".join(versions),
    }
