"""The report of `explain` on an image model: a gallery of maps, and their shares on lesions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from secondsite.arguments import Sources
from secondsite.disclosure import WITHHELD, is_small
from secondsite.errors import InputError, suggestion
from secondsite.learners.images.maps import PatchScores, Stage, maps_of, stages_of
from secondsite.learners.images.model import ImageModel
from secondsite.learners.predictions import predictions_of
from secondsite.metrics.bootstrap import Draws, Statistic, resample, weighted_sums
from secondsite.metrics.estimate import Estimate
from secondsite.metrics.publishing import HIDDEN
from secondsite.notices import kept_notices, notice
from secondsite.progress import progress
from secondsite.report import pictures
from secondsite.report.explanation import GALLERY, Explanation
from secondsite.report.page import Cell, Content, Figure, Page, ReportTable, Row, Section
from secondsite.report.words import with_interval
from secondsite.report.writer import write_folder
from secondsite.sites.photos.decoding import quiet_decoders
from secondsite.sites.photos.description import description_of
from secondsite.sites.photos.landmarks import UNLIT
from secondsite.sites.photos.lesions import find_masks, lesion_share
from secondsite.sites.photos.photos import Photos
from secondsite.sites.predictions.table import all_rejected
from secondsite.sites.sources import first_source, only_site, read_each

SHARES, SCORES = "saliency.csv", "patch-scores.csv"
BLOB_WIDTH = 0.25  # the Gaussian's sigma, as a share of the picture's side


@dataclass(frozen=True)
class MapMethod:
    """A way to map the evidence in a photograph, with the words that go with it."""

    name: str
    map_name: str
    caution: str
    reading: str  # how to read the gallery

    @property
    def maps(self) -> dict[str, str]:
        """What each map is called, by its key."""
        return {
            "before": f"{self.map_name} before pruning",
            "after": f"{self.map_name} after pruning",
            "model": self.map_name,
            "whole": "The whole picture's term",
            "both": "Both terms together",
            "centre_blob": "A blob in the centre",
            "even": "Spread evenly over the retina",
        }


GRAD_CAM = MapMethod(
    "Grad-CAM",
    "Grad-CAM",
    "Grad-CAM shows roughly where in a picture the evidence for an output lies. A plausible map "
    "does not show that a model is right.",
    "Each map has its own scale, with the strongest evidence in yellow.",
)
PATCH_SCORES = MapMethod(
    "Patch scores",
    "The chosen patches' map",
    "The model's logit is a baseline plus the scores of the patches, so the maps are the model and "
    "no approximation of it. Each patch scores as a part of the whole picture, and any that a "
    "detector chooses scores again. The backbone lets a patch see the rest of the "
    "picture, and a plausible map does not show that a model is right.",
    "Only scores that raise the risk over the baseline are drawn, the highest in yellow. Each map "
    "has its own scale, so the captions give their sums.",
)
RING_SCORES = replace(
    PATCH_SCORES,
    map_name="The map of the disc's two rings",
    caution="The model's logit is a baseline plus the scores of the patches in two rings, about "
    "the disc's cup and its rim, so the map is the model and no approximation of it. The backbone "
    "lets a patch see the rest of the picture, and a plausible map does not show that a model is "
    "right.",
)


def _percent(estimate: Estimate) -> Cell:
    return with_interval(estimate, "z.2f", 100)


def _lesion_table(method: MapMethod, measures: Mapping[str, Estimate], images: int) -> ReportTable:
    """Return the table of how much of each map's saliency lies on lesions.

    `measures` holds each map's share under its key in `method.maps`, and its gain over the blob
    under `KEY_less_blob`. `images` is the number of images that have masks.
    """
    rows: list[Row] = []
    for key, name in method.maps.items():
        if key in measures:
            gain = measures.get(f"{key}_less_blob")
            rows.append([name, _percent(measures[key]), _percent(gain) if gain else "–"])
    if change := measures.get("after_less_before"):
        rows.append(["Change by pruning", _percent(change), "–"])
    header = ["Map", "On lesions, %", "More than the blob, points"]
    caption = f"The share of saliency on lesions: the mean of {images:,} images with masks"
    note = "Brackets hold 95% intervals over patients. An empty map has a share of 0."
    return ReportTable("saliency", caption, header, rows if images else [], note)


def _lesion_summary(method: MapMethod, measures: Mapping[str, Estimate]) -> str:
    """Say in a sentence whether the map finds lesions better than a blob in the centre."""
    if not measures:
        return "The site has no lesion masks, so the maps are only shown."
    key = "after" if "after" in measures else "model"
    gain = measures[f"{key}_less_blob"]
    verdict = "not clearly more"
    if gain.excludes(0):
        verdict = "clearly more" if (gain.value or 0) > 0 else "clearly less"
    text = (
        f"{method.maps[key]} puts {_percent(measures[key]).text}% of its saliency on lesions, "
        f"{verdict} than the {_percent(measures['centre_blob']).text}% of a blob in the centre."
    )
    if both := measures.get("both"):
        text += f" With the whole picture's term added, the share is {_percent(both).text}%."
    return text


def _gallery_section(method: MapMethod, figures: list[Figure], total: int) -> Section:
    text = (
        f"The gallery shows {len(figures):,} of {total:,} images, spread from the highest risk to "
        f"the lowest. {method.reading} Lesions are outlined."
    )
    return Section("Gallery", ["This page shows patients' photographs.", text], figures=figures)


def explain_photos(
    model: ImageModel,
    unpruned: ImageModel | None,
    source: Sources,
    outcome: str | None,
    shown: int,
    resamples: int,
    out: Path | None,
    force: bool,
) -> Explanation:
    """Map a site's photographs, measure the maps on its masks, and write it all to `out`."""
    stages, names = stages_of(model, unpruned), model.card.outcome.names
    if outcome is not None and outcome not in names:
        raise InputError(f"The model has no `outcome={outcome!r}`. {suggestion(outcome, names)}")
    reader = replace(model.reader(()), labels_needed=False)
    site = only_site(read_each(reader, source), "A model is explained")
    if model.card.has_seen(site.public_digest):
        notice(f"The model has learned from {site.name}, so its maps there may flatter it.")
    masks = find_masks(description_of(first_source(source)), list(map(Path, site.data.paths)))
    predictions = predictions_of(model, site)
    if (rejected := predictions.rejected).all():
        raise InputError(all_rejected(site.name))
    photos, risks = site.data.select(~rejected), predictions.risks[~rejected]
    output = risks.argmax(1) if outcome is None else np.full(len(photos), names.index(outcome))
    ranked = np.argsort(-risks[np.arange(len(photos)), output], kind="stable")
    drawn = ranked[np.unique(np.linspace(0, len(ranked) - 1, shown).round().astype(int))].tolist()
    method = PATCH_SCORES if model.network.settings.reads_patches else GRAD_CAM
    if model.network.settings.rings:
        method = RING_SCORES
    elif method is PATCH_SCORES and not model.network.detector_count:
        method = replace(method, map_name=method.maps["whole"])
    shares, strips, scores = _mapped(stages, method, photos, masks, output, drawn)
    figures = [
        Figure("", _caption(model, photos, i, risks[i], output[i], scores.get(i)), strips[i])
        for i in drawn
    ]

    limit, measures = photos.limits.min_cell_count, _measures(shares, resamples)
    if hidden := is_small(shares["patient"].n_unique(), limit):
        measures = dict.fromkeys(measures, HIDDEN)
        verdict = (
            f"Under {limit} patients have lesion masks, so the mean shares on lesions are hidden."
        )
    else:
        verdict = _lesion_summary(method, measures)
    table = _lesion_table(method, measures, 0 if hidden else len(shares))
    tables = [table] if table.rows else []
    summary = Section("Summary", [verdict, method.caution], kept_notices(), tables)
    page = Page(method.name, [summary], site.simulated or model.card.simulated)
    gallery = _gallery_section(method, figures, len(photos))
    files: dict[str, Content] = {
        GALLERY: Page(method.name, [summary, gallery], page.simulated),
        SHARES: shares,
    }
    if scores:
        files[SCORES] = _score_rows(model, photos, output, {i: scores[i] for i in drawn})
    metrics = {
        "sites": {site.name: {f"saliency_{key}": value for key, value in measures.items()}},
        "images_with_masks": WITHHELD if hidden else len(shares),
    }
    return Explanation(**write_folder(out, page, metrics, files, force, table=table), shares=shares)


def _mapped(
    stages: dict[str, Stage],
    method: MapMethod,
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
                retina = pixels.max(2) > UNLIT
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
    for index, terms in scores.items():
        image = photos.ids[index], model.card.outcome.names[output[index]]
        rows.append((*image, "baseline", None, None, terms.baseline))
        for term, grid in (("chosen", terms.chosen), ("whole", terms.whole)):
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
        chosen = f"{scores.chosen.sum():+z.1f} from the chosen patches and "
        read = "disc's two rings" if model.network.settings.rings else "whole picture"
        text += (
            f" Its logit of {scores.logit:z.1f} is the baseline of {scores.baseline:z.1f}, with "
            f"{chosen if model.network.detector_count else ''}{scores.whole.sum():+z.1f} from the "
            f"{read}."
        )
    return text


def centre_blob(size: int) -> np.ndarray:
    """Return a baseline map that ignores the image: a Gaussian at the centre of a square."""
    across = ((np.arange(size) + 0.5) / size - 0.5) / BLOB_WIDTH
    return np.exp(-(across[:, None] ** 2 + across**2) / 2)


def share_on(lesions: np.ndarray, saliency: np.ndarray) -> float:
    """Return the share of the saliency that lies on lesions, which is 0 for an empty map."""
    total = saliency.sum()
    return float((saliency * lesions).sum() / total) if total > 0 else 0.0


def mean_shares(
    shares: Mapping[str, np.ndarray], patient: np.ndarray, resamples: int
) -> dict[str, Draws]:
    """Return each kind of map's mean share over the images, in the same resamples of patients."""
    sums = weighted_sums(patient, [np.ones(len(patient)), *shares.values()])

    def means(counts: np.ndarray) -> dict[str, np.ndarray]:
        images, *totals = sums(counts)[:, 0]
        return {name: total / images for name, total in zip(shares, totals, strict=True)}

    return resample([Statistic(means)], int(patient.max()) + 1, resamples)
