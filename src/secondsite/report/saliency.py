"""Build the table, the summary and the gallery that `explain` writes."""

from collections.abc import Mapping
from dataclasses import dataclass

from secondsite.metrics.estimate import Estimate
from secondsite.report.page import Cell, Figure, ReportTable, Row, Section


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
    "no approximation of it. Each patch scores as a part of the whole picture, and the most "
    "suspicious score again as chosen patches. The backbone lets a patch see the rest of the "
    "picture, and a plausible map does not show that a model is right.",
    "Only scores that raise the risk over the baseline are drawn, the highest in yellow. Each map "
    "has its own scale, so the captions give their sums.",
)


def _percent(estimate: Estimate) -> Cell:
    value, lower, upper = (
        "" if v is None else f"{100 * v:z.2f}"
        for v in (estimate.value, estimate.lower, estimate.upper)
    )
    return Cell(value, f"({lower} to {upper})" if lower else "")


def lesion_table(method: MapMethod, measures: Mapping[str, Estimate], images: int) -> ReportTable:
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


def lesion_summary(method: MapMethod, measures: Mapping[str, Estimate]) -> str:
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


def gallery_section(method: MapMethod, figures: list[Figure], total: int) -> Section:
    text = (
        f"The gallery shows {len(figures):,} of {total:,} images, spread from the highest risk to "
        f"the lowest. {method.reading} Lesions are outlined."
    )
    return Section("Gallery", ["This page shows patients' photographs.", text], figures=figures)
