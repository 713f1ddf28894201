"""Explain an image model with Grad-CAM, and measure its maps on lesion masks."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from secondsite.data.photos.decoding import quiet_decoders
from secondsite.data.photos.framing import DARK
from secondsite.data.photos.lesions import find_masks, lesion_share
from secondsite.data.photos.photos import Photos
from secondsite.data.photos.recognise import description_of
from secondsite.errors import InputError, suggestion
from secondsite.evidence.estimate import Estimate
from secondsite.evidence.saliency import centre_blob, mean_shares, share_on
from secondsite.models.registry import load_as
from secondsite.notices import kept_notices, notice
from secondsite.progress import progress
from secondsite.pruning.heads import LinearHead
from secondsite.report import pictures, saliency
from secondsite.report.page import Figure, Page, Section
from secondsite.runs.evaluate import METRICS_FORMAT_VERSION
from secondsite.runs.results import Report
from secondsite.runs.sources import Place, Sources, first_source, only_site, read_each
from secondsite.storage import run_folder
from secondsite.storage.spreadsheet import csv_bytes

if TYPE_CHECKING:
    from secondsite.models.images.model import Classifier

GALLERY, SHARES = "gallery.html", "saliency.csv"


@dataclass(frozen=True)
class Explanation(Report):
    """The result of `explain` for photographs.

    Attributes:
        shares: For each image that has lesion masks, the share of each map that lies on them.
    """

    shares: pl.DataFrame = field(repr=False)

    @property
    def gallery(self) -> Path:
        """The page that shows the photographs with their maps."""
        return self.folder / GALLERY

    @property
    def pages(self) -> dict[str, Path]:
        """The pages beside the report that show single patients, by name."""
        return {"Gallery": self.gallery}


def explain_photos(
    model: Place,
    site: Sources,
    out: Place,
    against: Place | None,
    outcome: str | None,
    shown: int,
    resamples: int,
    device: str,
) -> tuple[Explanation, dict[str, bytes]]:
    """Return the explanation of an image model at a site, and the files that it consists of."""
    from secondsite.models.images.model import Classifier  # it needs the extra

    loaded = load_as(Classifier, Path(model), device)
    stages = _stages(loaded, load_as(Classifier, Path(against), device) if against else None)
    names = loaded.card.outcome.names
    if outcome is not None and outcome not in names:
        raise InputError(f"The model has no --outcome {outcome}. {suggestion(outcome, names)}")
    read = only_site(
        read_each(replace(loaded.reader(()), labels_needed=False), site), "A model is explained"
    )
    if loaded.card.has_seen(read.digest):
        notice(f"The model has learned from {read.name}, so its maps there may flatter it.")
    photos = read.data
    masks = find_masks(description_of(first_source(site)), [Path(path) for path in photos.paths])
    risks = loaded.card.risks(loaded.logits(photos))
    output = risks.argmax(1) if outcome is None else np.full(len(photos), names.index(outcome))
    ranked = np.argsort(-risks[np.arange(len(photos)), output], kind="stable")
    drawn = ranked[np.unique(np.linspace(0, len(ranked) - 1, shown).round().astype(int))].tolist()
    shares, strips = _shares_and_strips(stages, photos, masks, output, drawn)
    figures = [
        Figure("", _caption(loaded, photos, index, risks[index], output[index]), strips[index])
        for index in drawn
    ]

    measures = _measures(shares, list(stages), resamples)
    table = saliency.lesion_table(measures, len(shares))
    summary = [saliency.lesion_summary(measures), saliency.CAUTION]
    sections = [Section("Summary", summary, kept_notices(), [table] if measures else [])]
    simulated = read.simulated or loaded.card.simulated
    gallery = Page(
        "Grad-CAM", [*sections, saliency.gallery_section(figures, len(photos))], simulated
    )
    metrics = {
        "format_version": METRICS_FORMAT_VERSION,
        "sites": {read.name: {f"saliency_{key}": e.as_json() for key, e in measures.items()}},
        "images_with_masks": len(shares),
        "summary": summary,
        "simulated": simulated,
        "notices": kept_notices(),
    }
    files = {
        GALLERY: gallery.html(),
        SHARES: csv_bytes(shares),
        run_folder.REPORT: Page("Grad-CAM", sections, simulated).html(),
        run_folder.METRICS: (json.dumps(metrics, indent=2) + "\n").encode(),
    }
    return Explanation(Path(out), simulated, summary, table, [], metrics, shares), files


Stages = dict[str, tuple["Classifier", LinearHead]]  # by name, each with its masked head


def _stages(model: "Classifier", against: "Classifier | None") -> Stages:
    """Return the model before and after pruning, or the model alone if only that is known."""

    def masked(one: "Classifier") -> tuple["Classifier", LinearHead]:
        return one, LinearHead(one.head.weight * one.mask, one.head.bias)

    if against:
        settings = against.network.settings, model.network.settings
        if against.card.outcome != model.card.outcome or settings[0].framing != settings[1].framing:
            raise InputError("--against has another outcome or framing. Name the unpruned model.")
        return {"before": masked(against), "after": masked(model)}
    if model.unpruned:
        return {"before": (model, model.unpruned), "after": masked(model)}
    if any("pruning" in change for change in model.card.changes):
        notice("Pruning changed the backbone. To see before and after, give --against UNPRUNED.")
    return {"model": masked(model)}


def _shares_and_strips(
    stages: Stages,
    photos: Photos,
    masks: dict[Path, list[Path]],
    output: np.ndarray,
    shown: Sequence[int],
) -> tuple[pl.DataFrame, dict[int, bytes]]:
    """Return each map's share on lesions for the images that have masks, and a strip of pictures
    for each image that is shown."""
    framing = next(iter(stages.values()))[0].network.settings.framing
    paths = [Path(path) for path in photos.paths]
    wanted = sorted({*shown, *(index for index, path in enumerate(paths) if path in masks)})
    rows: list[dict[str, Any]] = []
    strips = {}
    with quiet_decoders(), progress("Grad-CAM", len(wanted)) as advance:
        for index in wanted:
            photo, box = framing.open(paths[index])
            pixels = np.asarray(framing.place(photo, box))
            maps = _maps(stages, pixels, output[index])
            lesions = lesion_share(masks.get(paths[index], []), photo, framing, box)
            if lesions.any():
                retina = pixels.max(2) > DARK
                plain = {"centre_blob": centre_blob(framing.size) * retina, "even": retina}
                found = {key: share_on(lesions, one) for key, one in (maps | plain).items()}
                rows.append({"patient": photos.patients[index], "id": photos.ids[index], **found})
            if index in shown:
                tiles = [(pictures.outlined(pixels, lesions), "Photograph")]
                tiles += [
                    (pictures.with_heat_map(pixels, m), saliency.MAPS[k]) for k, m in maps.items()
                ]
                strips[index] = pictures.sheet(tiles, len(tiles), pictures.PANEL_SIDE)
            advance(1)
    return pl.DataFrame(rows or {"patient": [], "id": []}), strips


def _maps(stages: Stages, pixels: np.ndarray, output: int) -> dict[str, np.ndarray]:
    """Return each stage's Grad-CAM map. Stages that share a backbone share its pass."""
    from secondsite.models.images.grad_cam import grad_cam  # it needs the extra

    rows: dict[Any, dict[str, np.ndarray]] = defaultdict(dict)
    for name, (model, head) in stages.items():
        # A softmax sees only how a class's logit differs from the others.
        common = head.weight.mean(0) if model.card.outcome.task == "classes" else 0
        rows[model.network][name] = head.weight[output] - common
    return {
        name: found
        for network, named in rows.items()
        for name, found in zip(named, grad_cam(network, pixels, list(named.values())), strict=True)
    }


def _measures(shares: pl.DataFrame, stages: list[str], resamples: int) -> dict[str, Estimate]:
    """Return the mean shares on lesions and their differences, with intervals."""
    if shares.is_empty():
        return {}
    patient = shares["patient"].rank("dense").to_numpy() - 1
    columns = {column.name: column.to_numpy() for column in shares.drop("patient", "id")}
    draws = mean_shares(columns, patient, resamples)
    draws |= {f"{stage}_less_blob": draws[stage] - draws["centre_blob"] for stage in stages}
    if len(stages) > 1:
        draws["after_less_before"] = draws["after"] - draws["before"]
    return {key: one.estimate() for key, one in draws.items()}


def _caption(
    model: "Classifier", photos: Photos, index: int, risks: np.ndarray, output: int
) -> str:
    truth = {0: "no", 1: "yes"}.get(photos.labels[index, output], "unknown")
    name = "the event" if model.card.outcome.task == "binary" else model.card.outcome.names[output]
    return f"{photos.ids[index]}. Risk of {name}: {risks[output]:.2f}. Labelled: {truth}."
