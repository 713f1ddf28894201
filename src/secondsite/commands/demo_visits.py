"""Run the demonstration on simulated eyes over years of visits, for `demo --visits`."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from joblib.externals.loky import ProcessPoolExecutor

from secondsite.commands.demo_photos import BACKBONE
from secondsite.commands.forecast import forecast
from secondsite.commands.train import train_images, train_twin
from secondsite.datasets.drawn_eyes import drawn_clinic, screening_site
from secondsite.datasets.drawn_fundi import CAMERAS
from secondsite.extras import require_extra
from secondsite.progress import hide_progress
from secondsite.report.results import Run
from secondsite.storage.atomic import write_files

PATIENTS, SCREENED_EYES, EPOCHS, SIZE = 150, 200, 8, 64
AHEAD = ("6mo", "1y", "18mo", "2y")
SHOWN_ORIGIN = 2.0  # in years; the page's forecast starts at the last visit by then


def draw_clinics(data: Path, patients: int, seed: int = 0) -> tuple[list[Path], list[Path]]:
    """Write three clinics' visits, and the photographs that two of them took for screening."""
    clinics = [data / camera.name for camera in CAMERAS]
    screened = [data / f"{camera.name}-screening" for camera in CAMERAS[:2]]
    for index, camera in enumerate(CAMERAS):
        rng = np.random.default_rng([seed, index])
        drawn = {clinics[index]: drawn_clinic(camera, patients, rng)}
        if index < len(screened):
            drawn[screened[index]] = screening_site(camera, SCREENED_EYES, rng)
        write_files({at / name: own for at, files in drawn.items() for name, own in files.items()})
    return clinics, screened


def train_screener(sites: list[Path], out: Path, force: bool, seed: int = 0) -> Path:
    """Train a small image model from random weights, since the demo downloads none."""
    return train_images(
        sites,
        out,
        backbone=BACKBONE,
        weights="random",
        size=SIZE,
        epochs=EPOCHS,
        pooled=True,
        seed=seed,
        resamples=0,
        force=force,
    ).model


def visit_demo(folder: Path, data: Path, force: bool) -> Run:
    """Train a twin with photographs and one without, and chart one eye at the unseen clinic."""
    require_extra("images", "timm")
    force |= data.is_dir()  # an earlier demo was interrupted
    (north, south, east), screened = draw_clinics(data, PATIENTS)
    screener = train_screener(screened, folder / "image-model", force)
    with ProcessPoolExecutor(1) as beside:  # a twin trains on one core, so two can train at once
        plain = beside.submit(_without_photographs, [north, south, east], folder, force)
        run = train_twin([north, south], folder, external=east, image_model=screener, force=force)

    treated, untreated = (
        pl.DataFrame({"step": range(1, len(AHEAD) + 1), "injections": dose}) for dose in (1, 0)
    )
    what_if = forecast(
        run.model,
        east,
        folder / "forecast.csv",
        ahead=AHEAD,
        at=SHOWN_ORIGIN,
        plan=untreated,
        against=treated,
        chart=_eye_to_show(run),
        force=force,
    )
    gain = what_if.forecast.filter(variable="thickness", step=len(AHEAD))["difference"].to_numpy()
    found, without = run.metrics["sites"][east.name], plain.result()
    more = (
        f"At {east.name}, the AUROC is {found['auroc']['value']:.3f} with photographs and "
        f"{without:.3f} without them. The 90% intervals for the next visit's "
        f"thickness cover {found['coverage_thickness']['value']:.0%}. Withholding injections for "
        f"two years changes it by {gain.mean():+.0f} micrometres on average, says the twin."
    )
    return replace(run, summary=[*run.summary, more, f"One eye over the years: {what_if.chart}"])


def _without_photographs(clinics: list[Path], folder: Path, force: bool) -> float:
    """Train a twin on the measurements alone, and return its AUROC at the last clinic."""
    *inside, outside = (clinic / "no-photographs.toml" for clinic in clinics)
    logging.disable()  # this process has no terminal of its own, and the report keeps its notices
    with hide_progress():
        run = train_twin(
            inside, folder / "no-photographs", external=outside, resamples=0, force=force
        )
    return float(run.metrics["sites"][clinics[-1].name]["auroc"]["value"])


def _eye_to_show(run: Run) -> str:
    """Choose the external eye with the highest mean risk among those with many visits."""
    eyes = run.predictions.filter(site=CAMERAS[-1].name).group_by("id")
    each = eyes.agg(pl.len(), pl.mean("risk")).filter(pl.col("len") >= pl.quantile("len", 0.75))
    return each.sort("risk", "id")["id"][-1]
