"""Run the demonstrations on simulated data: of stays, of photographs and of visits."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
from joblib.externals.loky import ProcessPoolExecutor

from secondsite.arguments import Place, checked
from secondsite.commands.datasets import simulate
from secondsite.commands.explain import explain
from secondsite.commands.export import export
from secondsite.commands.forecast import forecast
from secondsite.commands.prune import prune
from secondsite.commands.train import train_images, train_twin
from secondsite.datasets.drawn_fundi import CAMERAS, drawn_clinic, drawn_site, screening_site
from secondsite.errors import ONNX_MODULES, InputError, require_extra
from secondsite.notices import notice
from secondsite.progress import hide_progress
from secondsite.report.results import Run
from secondsite.storage import run_folder
from secondsite.storage.writing import write_files

EPOCHS = 8
_DATA, _FUNDI, _EYES = "simulated", "simulated-fundi", "simulated-eyes"

PHOTOGRAPHED_PATIENTS, PHOTO_SIZE = 120, 128
BACKBONE = "test_efficientnet"  # timm's smallest, which can learn the drawings from random weights

PATIENTS, SCREENED_EYES, SCREENED_SIZE = 150, 200, 64
AHEAD = ("6mo", "1y", "18mo", "2y")
SHOWN_ORIGIN = 2.0  # in years; the page's forecast starts at the last visit by then


@checked
def demo(out: Place = "demo", *, images: bool = False, visits: bool = False) -> Run:
    """Train and validate a model on simulated hospitals.

    It learns at two hospitals and is scored at a third. The data is generated on this machine, and
    nothing is downloaded.

    Args:
        out: The folder for the simulated data, the model and the report. An earlier demo there is
            replaced, but any other run is refused.
        images: Train a classifier on drawn fundus photographs instead of a twin on
            stays. The classifier is then also pruned, explained with Grad-CAM and, if the extra
            "onnx" is installed, exported. This needs the extra "images".
        visits: Train a twin on eyes that worsen over irregular visits, with and without
            their drawn photographs, and chart one eye. This needs the extra "images" too.

    Returns:
        The finished run, with its metrics and the paths of its model and report. With `images`, it
        is the run of the pruned model.
    """
    folder = Path(out)
    if images and visits:
        raise InputError("`images` and `visits` are two demos. Give one.")
    has_demo_data = any((folder / name).is_dir() for name in (_DATA, _FUNDI, _EYES))
    is_rerun = has_demo_data and run_folder.read_metrics(folder).get("simulated") is True
    run_folder.require_free(folder, force=is_rerun, fix="Choose another `out`.")
    if images or visits:
        require_extra("images", "timm")
        run_demo, data = (_image_demo, folder / _FUNDI) if images else (_visit_demo, folder / _EYES)
        return run_demo(folder, data, is_rerun or data.is_dir())  # one may have been interrupted
    north, south, east = simulate(folder / _DATA, force=is_rerun).sites
    return train_twin(
        [north, south], folder, external=east, by="Age", epochs=EPOCHS, force=is_rerun
    )


def _image_demo(folder: Path, data: Path, force: bool) -> Run:
    """Draw three sites of photographs into `data`, then train, prune, explain and export."""
    north, south, east = sites = [data / camera.name for camera in CAMERAS]
    for index, (camera, site) in enumerate(zip(CAMERAS, sites, strict=True)):
        files = drawn_site(camera, PHOTOGRAPHED_PATIENTS, np.random.default_rng(index))
        write_files({site / name: content for name, content in files.items()})
    trained = train_images(
        [north, south],
        folder / "unpruned",
        external=east,
        backbone=BACKBONE,
        weights="random",
        size=PHOTO_SIZE,
        epochs=EPOCHS,
        force=force,
    )
    pruned = prune(trained.model, [north, south], out=folder, external=east, force=force)
    maps = explain(pruned.model, east, folder / "explained", against=trained.model, force=force)
    more = [f"{maps.summary[0]} Gallery: {maps.pages['Gallery']}"]
    try:
        require_extra("onnx", *ONNX_MODULES)
    except InputError as missing:
        notice(f"Nothing is exported. {missing}")
    else:
        more.append(f"ONNX: {export(pruned.model, folder / 'model.onnx', force=force).path}")
    return replace(pruned, summary=[*pruned.summary, *more])


def draw_clinics(data: Path, patients: int, seed: int = 0) -> tuple[list[Path], list[Path]]:
    """Write three clinics' visits, and the photographs that two of them took for screening."""
    clinics = [data / camera.name for camera in CAMERAS]
    screened = [data / f"{camera.name}-screening" for camera in CAMERAS[:2]]
    for index, camera in enumerate(CAMERAS):
        rng = np.random.default_rng([seed, index])
        drawn = {clinics[index]: drawn_clinic(camera, patients, rng)}
        if index < len(screened):
            drawn[screened[index]] = screening_site(camera, SCREENED_EYES, rng)
        write_files(
            {at / name: content for at, files in drawn.items() for name, content in files.items()}
        )
    return clinics, screened


def train_screener(sites: list[Path], out: Path, force: bool, seed: int = 0) -> Path:
    """Train a small image model from random weights, since the demo downloads none."""
    return train_images(
        sites,
        out,
        backbone=BACKBONE,
        weights="random",
        size=SCREENED_SIZE,
        epochs=EPOCHS,
        pooled=True,
        seed=seed,
        resamples=0,
        force=force,
    ).model


def _visit_demo(folder: Path, data: Path, force: bool) -> Run:
    """Train a twin with photographs and one without, and chart one eye at the unseen clinic."""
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
