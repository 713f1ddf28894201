"""Explain an image model with maps of its photographs, and measure them on lesion masks."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secondsite.arguments import ModelSource, Place, Sources
from secondsite.commands.photo_maps import Stage, maps_of
from secondsite.errors import InputError, suggestion
from secondsite.learners.images.model import ImageModel
from secondsite.learners.images.patch_scores import PatchScores
from secondsite.learners.predictions import predictions_of
from secondsite.learners.registry import load_as
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.saliency import centre_blob, mean_shares, share_on
from secondsite.notices import kept_notices, notice
from secondsite.progress import progress
from secondsite.pruning.heads import LinearHead
from secondsite.report import pictures, saliency
from secondsite.report.page import Figure, Page, Section
from secondsite.report.results import Report
from secondsite.report.writer import METRICS_FORMAT_VERSION
from secondsite.sites.photos.decoding import quiet_decoders
from secondsite.sites.photos.framing import DARK
from secondsite.sites.photos.lesions import find_masks, lesion_share
from secondsite.sites.photos.photos import Photos
from secondsite.sites.photos.recognise import description_of
from secondsite.sites.sources import first_source, only_site, read_each
from secondsite.storage import run_folder
from secondsite.storage.spreadsheet import csv_bytes

GALLERY, SHARES, SCORES = "gallery.html", "saliency.csv", "patch-scores.csv"


@dataclass(frozen=True)
class Explanation(Report):
    """The result of `explain` for photographs.

    Attributes:
        shares: For each image that has lesion masks, the share of each map that lies on them.
    """

    shares: pl.DataFrame = field(repr=False)

    @property
    def gallery(self) -> Path | None:
        """The page that shows the photographs with their maps."""
        return self.folder and self.folder / GALLERY

    @property
    def pages(self) -> dict[str, Path]:
        """The pages beside the report that show single patients, by name."""
        return {"Gallery": self.gallery} if self.gallery else {}


def explain_photos(
    model: ModelSource,
    site: Sources,
    out: Place,
    against: ModelSource | None,
    outcome: str | None,
    shown: int,
    resamples: int,
    device: str,
) -> tuple[Explanation, dict[str, bytes]]:
    """Return the explanation of an image model at a site, and the files that it consists of."""
    loaded = load_as(ImageModel, model, device)
    stages = _stages(loaded, load_as(ImageModel, against, device) if against else None)
    names = loaded.card.outcome.names
    if outcome is not None and outcome not in names:
        raise InputError(f"The model has no `outcome={outcome}`. {suggestion(outcome, names)}")
    read = only_site(
        read_each(replace(loaded.reader(()), labels_needed=False), site), "A model is explained"
    )
    if loaded.card.has_seen(read.public_digest):
        notice(f"The model has learned from {read.name}, so its maps there may flatter it.")
    photos = read.data
    masks = find_masks(description_of(first_source(site)), [Path(path) for path in photos.paths])
    risks = predictions_of(loaded, read).risks
    output = risks.argmax(1) if outcome is None else np.full(len(photos), names.index(outcome))
    ranked = np.argsort(-risks[np.arange(len(photos)), output], kind="stable")
    drawn = ranked[np.unique(np.linspace(0, len(ranked) - 1, shown).round().astype(int))].tolist()
    method = saliency.PATCH_SCORES if loaded.network.settings.top_patches else saliency.GRAD_CAM
    if method is saliency.PATCH_SCORES and not loaded.network.detector_count:
        method = replace(method, map_name=method.maps["whole"])
    shares, strips, scores = _mapped(stages, method, photos, masks, output, drawn)
    figures = [
        Figure("", _caption(loaded, photos, i, risks[i], output[i], scores.get(i)), strips[i])
        for i in drawn
    ]

    measures = _measures(shares, resamples)
    table = saliency.lesion_table(method, measures, len(shares))
    summary = [saliency.lesion_summary(method, measures), method.caution]
    sections = [Section("Summary", summary, kept_notices(), [table] if measures else [])]
    simulated = read.simulated or loaded.card.simulated
    gallery = Page(
        method.name, [*sections, saliency.gallery_section(method, figures, len(photos))], simulated
    )
    metrics = {
        "format_version": METRICS_FORMAT_VERSION,
        "sites": {read.name: {f"saliency_{key}": e.as_json() for key, e in measures.items()}},
        "images_with_masks": len(shares),
        "summary": summary,
        "simulated": simulated,
        "notices": kept_notices(),
        "attachments": [SCORES] if scores else [],
    }
    files = {
        GALLERY: gallery.html(),
        SHARES: csv_bytes(shares),
        run_folder.REPORT: Page(method.name, sections, simulated).html(),
        run_folder.METRICS: (json.dumps(metrics, indent=2) + "\n").encode(),
    }
    if scores:
        files[SCORES] = csv_bytes(
            _score_rows(loaded, photos, output, {i: scores[i] for i in drawn})
        )
    return Explanation(Path(out), simulated, summary, table, [], metrics, shares), files


def _stages(model: ImageModel, against: ImageModel | None) -> dict[str, Stage]:
    """Return the model before and after pruning, or the model alone if only that is known."""

    def masked(one: ImageModel) -> Stage:
        return Stage(one, LinearHead(one.head.weight * one.mask, one.head.bias))

    if against:
        settings = against.network.settings, model.network.settings
        before, after = ((own.framing, own.top_patches) for own in settings)
        if against.card.outcome != model.card.outcome or before != after:
            raise InputError(
                "`against` has another outcome, framing or pooling. Name the unpruned model."
            )
        return {"before": masked(against), "after": masked(model)}
    if model.unpruned:
        return {"before": Stage(model, model.unpruned), "after": masked(model)}
    if any("pruning" in change for change in model.card.changes):
        notice("Pruning changed the backbone. To see before and after, give `against` UNPRUNED.")
    return {"model": masked(model)}


def _mapped(
    stages: dict[str, Stage],
    method: saliency.MapMethod,
    photos: Photos,
    masks: dict[Path, dict[Path, str]],
    output: np.ndarray,
    shown: Sequence[int],
) -> tuple[pl.DataFrame, dict[int, bytes], dict[int, PatchScores]]:
    """Return each map's share on lesions for the images that have masks. For each image that is
    shown, return a strip of pictures and any patch scores."""
    framing = next(iter(stages.values())).model.network.settings.framing
    paths = [Path(path) for path in photos.paths]
    wanted = sorted({*shown, *(index for index, path in enumerate(paths) if path in masks)})
    rows: list[dict[str, Any]] = []
    strips, scores = {}, {}
    with quiet_decoders(), progress(method.name, len(wanted)) as advance:
        for index in wanted:
            photo, box = framing.open(paths[index])
            pixels = np.asarray(framing.place(photo, box))
            maps = maps_of(stages, pixels, output[index])
            lesions = lesion_share(masks.get(paths[index], ()), photo, framing, box)
            if lesions.any():
                retina = pixels.max(2) > DARK
                plain = {"centre_blob": centre_blob(framing.size) * retina, "even": retina}
                found = {key: share_on(lesions, one) for key, one in (maps.heat | plain).items()}
                rows.append({"patient": photos.patients[index], "id": photos.ids[index], **found})
            if index in shown:
                tiles = [(pictures.outlined(pixels, lesions), "Photograph")]
                tiles += [
                    (pictures.with_heat_map(pixels, heat), method.maps[key])
                    for key, heat in maps.heat.items()
                    if key != "both"
                ]
                strips[index] = pictures.sheet(tiles, len(tiles), pictures.PANEL_SIDE)
                if maps.scores:
                    scores[index] = maps.scores
            advance(1)
    return pl.DataFrame(rows or {"patient": [], "id": []}), strips, scores


def _score_rows(
    model: ImageModel, photos: Photos, output: np.ndarray, scores: dict[int, PatchScores]
) -> pl.DataFrame:
    """Return a row for each term of each image's logit."""
    rows: list[tuple[object, ...]] = []
    for index, own in scores.items():
        image = photos.ids[index], model.card.outcome.names[output[index]]
        rows.append((*image, "baseline", None, None, own.baseline))
        for term, grid in (("chosen", own.chosen), ("whole", own.whole)):
            rows += [(*image, term, r, c, float(grid[r, c])) for r, c in np.argwhere(grid).tolist()]
    return pl.DataFrame(rows, ["id", "outcome", "term", "row", "column", "score"], orient="row")


def _measures(shares: pl.DataFrame, resamples: int) -> dict[str, Estimate]:
    """Return the mean shares on lesions and their differences, with intervals."""
    if shares.is_empty():
        return {}
    patient = shares["patient"].rank("dense").to_numpy() - 1
    columns = {column.name: column.to_numpy() for column in shares.drop("patient", "id")}
    draws = mean_shares(columns, patient, resamples)
    maps = [key for key in columns if key not in ("centre_blob", "even")]
    draws |= {f"{key}_less_blob": draws[key] - draws["centre_blob"] for key in maps}
    if "after" in maps:
        draws["after_less_before"] = draws["after"] - draws["before"]
    return {key: one.estimate() for key, one in draws.items()}


def _caption(
    model: ImageModel,
    photos: Photos,
    index: int,
    risks: np.ndarray,
    output: int,
    scores: PatchScores | None,
) -> str:
    truth = {0: "no", 1: "yes"}.get(photos.labels[index, output], "unknown")
    name = "the event" if model.card.outcome.task == "binary" else model.card.outcome.names[output]
    text = f"{photos.ids[index]}. Risk of {name}: {risks[output]:.2f}. Labelled: {truth}."
    if scores:
        text += (
            f" Its logit of {scores.logit:z.1f} is the baseline of {scores.baseline:z.1f}, with "
            f"{scores.chosen.sum():+z.1f} from the chosen patches and {scores.whole.sum():+z.1f} "
            "from the whole picture."
        )
    return text
