"""Run the demonstration on drawn fundus photographs, for `demo --images`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from secondsite.commands.explain import explain
from secondsite.commands.export import export
from secondsite.commands.prune import prune
from secondsite.commands.train import train_images
from secondsite.datasets.drawn_fundi import CAMERAS, drawn_site
from secondsite.errors import InputError
from secondsite.extras import ONNX_MODULES, require_extra
from secondsite.notices import notice
from secondsite.report.results import Run
from secondsite.storage.atomic import write_files

PATIENTS, EPOCHS, SIZE = 120, 8, 128
BACKBONE = "test_efficientnet"  # timm's smallest, which can learn the drawings from random weights


def image_demo(folder: Path, data: Path, force: bool) -> Run:
    """Draw three sites of photographs into `data`, then train, prune, explain and export."""
    require_extra("images", "timm")
    force |= data.is_dir()  # an earlier demo was interrupted
    north, south, east = sites = [data / camera.name for camera in CAMERAS]
    for index, (camera, site) in enumerate(zip(CAMERAS, sites, strict=True)):
        files = drawn_site(camera, PATIENTS, np.random.default_rng(index))
        write_files({site / name: content for name, content in files.items()})
    trained = train_images(
        [north, south],
        folder / "unpruned",
        external=east,
        backbone=BACKBONE,
        weights="random",
        size=SIZE,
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
