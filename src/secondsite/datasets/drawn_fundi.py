"""Draw fundus photographs for the demo and the tests. They only resemble real ones."""

import io
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import polars as pl
from PIL import Image, ImageDraw, ImageFilter

from secondsite.sites.photos.reader import SIMULATED_PREFIX

SIDE = 128
RADIUS = 60


@dataclass(frozen=True)
class Camera:
    """How one simulated site's photographs look, and the share of its patients who are ill."""

    name: str
    colour: tuple[int, int, int]
    blur: float
    prevalence: float


CAMERAS = (
    Camera("north", (190, 95, 45), 0.4, 0.45),
    Camera("south", (165, 95, 60), 0.6, 0.35),
    Camera("east", (175, 80, 55), 0.8, 0.30),
)


def draw_fundus(
    camera: Camera,
    lesions: int,
    rng: np.random.Generator,
    haemorrhages: Iterable[np.ndarray] = (),
    shot: np.random.Generator | None = None,
) -> list[Image.Image]:
    """Draw a picture with an optic disc, vessels and bright exudates, and the exudates' mask.

    Each of the dark `haemorrhages` is a place and a radius. If `shot` is given, it draws the
    exposure and the noise, so that `rng` can draw the same eye again.
    """
    shot = shot or rng
    colour = np.array(camera.colour) * shot.uniform(0.8, 1.1)
    picture = Image.new("RGB", (SIDE, SIDE), _shade(colour))
    mask = Image.new("L", picture.size)
    pen, marker = ImageDraw.Draw(picture), ImageDraw.Draw(mask)
    disc = SIDE / 2 + np.array([rng.choice([-30, 30]), 0]) + rng.normal(0, 4, 2)
    pen.circle(tuple(disc), 8, _shade(colour * 1.3 + 25))
    for _ in range(12):
        turns = rng.uniform(0, 2 * np.pi) + np.cumsum(rng.normal(0, 0.25, 16))
        path = disc + np.cumsum(6 * np.column_stack([np.cos(turns), np.sin(turns)]), axis=0)
        pen.line([*disc, *path.ravel()], _shade(colour * (0.8, 0.6, 0.6)), int(rng.integers(1, 3)))
    for _ in range(lesions):
        spot, radius = tuple(SIDE / 2 + rng.uniform(-36, 36, 2)), rng.uniform(1.5, 4)
        pen.circle(spot, radius, _shade(colour + rng.uniform(0.5, 1) * np.array([60, 130, 20])))
        marker.circle(spot, radius, 255)
    for *place, size in haemorrhages:
        pen.circle(place, size, _shade(colour * (0.6, 0.3, 0.3)))
    distance = np.hypot(*(np.indices(picture.size) - SIDE / 2)) / RADIUS
    light = ((1 - 0.35 * distance**2) * (distance < 1))[..., None]
    blurred = np.asarray(picture.filter(ImageFilter.GaussianBlur(camera.blur)))
    pixels = (blurred + shot.normal(0, 2, blurred.shape)) * light
    return [Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), mask]


def _shade(colour: np.ndarray) -> tuple[int, ...]:
    return tuple(colour.clip(0, 255).astype(int).tolist())


def drawn_site(camera: Camera, patients: int, rng: np.random.Generator) -> dict[str, bytes]:
    """Return the files of a site with two eyes for each patient. About 5% of labels are wrong."""
    files, rows = {}, []
    for patient in (f"{SIMULATED_PREFIX}{camera.name}-{n:04}" for n in range(patients)):
        ill = rng.random() < camera.prevalence
        for name in (f"{patient}-left", f"{patient}-right"):
            lesions = int(rng.integers(2, 9))
            picture, mask = draw_fundus(camera, lesions if ill else 0, rng)
            files[f"images/{name}.png"] = _png(picture)
            if ill:
                files[f"masks/{name}_EX.png"] = _png(mask)
            rows.append((f"{name}.png", int(ill != (rng.random() < 0.05)), patient))
    labels = pl.DataFrame(rows, ["image", "label", "patient"], orient="row")
    note = "# Drawn by secondsite. These are not real eyes.\nsimulated = true\n"
    return files | {"labels.csv": labels.write_csv().encode(), "site.toml": note.encode()}


def _png(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.save(content, "PNG", compress_level=1)
    return content.getvalue()
