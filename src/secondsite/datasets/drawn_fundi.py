"""Draw fundus photographs for the demos and the tests. They only resemble real ones.

A clinic has eyes that worsen over irregular visits, with a photograph at most of them. The disease
thickens the retina and costs letters of acuity, which are measured. It also bleeds, and only the
photograph shows that. Bleeding speeds the thickening, and drives the risk of losing sight.
Injections, which the thicker eyes are likelier to get, slow both.
"""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from PIL import Image, ImageDraw, ImageFilter
from scipy.special import expit

from secondsite.sites.site import SIMULATED_ID

SIDE = 128
RADIUS = 60
_DISTANCE = np.hypot(*(np.indices((SIDE, SIDE)) - SIDE / 2)) / RADIUS
_LIGHT = ((1 - 0.35 * _DISTANCE**2) * (_DISTANCE < 1))[..., None].repeat(3, axis=2)

HORIZON_YEARS = 2  # the label of a visit is whether sight is lost within this time
TREATED_PACE = 0.35  # injections leave this share of the pace of thickening and of bleeding
USUAL_GAP_YEARS = {"north": 0.6, "south": 0.8, "east": 0.7}
PHOTOGRAPHED = 0.7  # the share of the visits after the first
MOST_HAEMORRHAGES = 16
SITE_TOML = """\
# Simulated by secondsite. These are not real eyes.
simulated = true
data = "visits.csv"
step = "visit"
time_unit = "years"
treatments = ["injections"]
units = { thickness = "µm" }
"""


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
    blurred = np.asarray(picture.filter(ImageFilter.GaussianBlur(camera.blur)))
    pixels = (blurred + shot.normal(0, 2, blurred.shape)) * _LIGHT
    return [Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), mask]


def _shade(colour: np.ndarray) -> tuple[int, ...]:
    return tuple(colour.clip(0, 255).astype(int).tolist())


def drawn_site(camera: Camera, patients: int, rng: np.random.Generator) -> dict[str, bytes]:
    """Return the files of a site with two eyes for each patient. About 5% of labels are wrong."""
    files, rows = {}, []
    for patient in (f"{SIMULATED_ID}{camera.name}-{n:04}" for n in range(patients)):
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


@dataclass(frozen=True)
class EyeVisit:
    """The true state of an eye at a visit, and whether it is treated until the next."""

    years: float
    thickness: float  # in micrometres
    measured: float
    haemorrhages: float
    treated: bool


def _course(
    camera: Camera, years: float, rng: np.random.Generator, always: bool | None = None
) -> tuple[list[EyeVisit], float]:
    """Return an eye's visits up to the first after `years`, and the time at which it loses its
    sight, which may be infinite. It is treated as usual, or else `always` or never."""
    time, thickness, lost, visits = 0.0, rng.normal(270, 25), np.inf, list[EyeVisit]()
    bleeding = rng.uniform(3, 11) if rng.random() < camera.prevalence else rng.uniform(0, 1.5)
    while not visits or visits[-1].years < years:
        measured = thickness + rng.normal(0, 8)
        usual = bool(rng.random() < expit((measured - 310) / 40))
        treated = usual if always is None else always
        visits.append(EyeVisit(time, thickness, measured, bleeding, treated))
        gap = USUAL_GAP_YEARS[camera.name] * float(np.exp(rng.normal(0, 0.5)))
        hazard = 0.015 * np.exp(0.3 * bleeding + (thickness - 280) / 120)
        if (until := rng.exponential(1 / hazard)) < gap:
            lost = min(lost, time + until)
        pace = gap * (TREATED_PACE if treated else 1)
        thickness += (10 + 2.5 * bleeding) * pace + rng.normal(0, 6 * gap**0.5)
        bleeding = min(bleeding + (0.1 + 0.2 * bleeding) * pace, MOST_HAEMORRHAGES)
        time += gap
    return visits, lost


def true_effect(camera: Camera, years: float, eyes: int = 2000) -> float:
    """Return the mean change in thickness that these years of injections make, against none."""

    def thickness(eye: int, always: bool) -> float:
        visits, _ = _course(camera, years, np.random.default_rng(eye), always)
        return float(np.interp(years, *np.array([(v.years, v.thickness) for v in visits]).T))

    return float(np.mean([thickness(eye, True) - thickness(eye, False) for eye in range(eyes)]))


def drawn_clinic(camera: Camera, patients: int, rng: np.random.Generator) -> dict[str, bytes]:
    """Return the files of a clinic: its visits, its photographs, and two ways to read them.

    `site.toml` reads the photographs, and `no-photographs.toml` leaves them out.
    """
    files, rows = {}, []
    for patient in (f"{SIMULATED_ID}{camera.name}-{n:04}" for n in range(patients)):
        age, followed = round(rng.normal(62, 9)), rng.uniform(2, 5)
        for eye in (f"{patient}-left", f"{patient}-right"):
            visits, lost = _course(camera, followed + HORIZON_YEARS, rng)
            visits = [visit for visit in visits if visit.years < min(followed, lost)]
            pictures = _pictures(camera, visits, rng)
            for number, (visit, picture) in enumerate(zip(visits, pictures, strict=True), 1):
                if picture:
                    files[f"images/{eye}-{number}.jpg"] = picture
                rows.append(
                    {
                        "patient": patient,
                        "id": eye,
                        "time": round(visit.years, 3),
                        "age": age,
                        "thickness": round(visit.measured, 1),
                        "acuity": round(80 - (visit.thickness - 270) / 8 + rng.normal(0, 3)),
                        "injections": int(visit.treated),
                        "image": f"{eye}-{number}.jpg" if picture else None,
                        "label": int(lost - visit.years <= HORIZON_YEARS),
                    }
                )
    name = f'name = "{camera.name}"\n'
    return files | {
        "visits.csv": pl.DataFrame(rows).write_csv().encode(),
        "site.toml": f'{SITE_TOML}images = "images"\n'.encode(),
        "no-photographs.toml": f'{SITE_TOML}{name}ignore = ["image"]\n'.encode(),
    }


def _pictures(
    camera: Camera, visits: list[EyeVisit], rng: np.random.Generator
) -> Iterator[bytes | None]:
    """Yield each visit's photograph, or None. The vessels and the old lesions keep their places."""
    anatomy, spots = int(rng.integers(2**32)), haemorrhage_spots(MOST_HAEMORRHAGES, rng)
    for visit in visits:
        if visit.years and rng.random() > PHOTOGRAPHED:
            yield None
            continue
        shown = spots[: round(visit.haemorrhages)]
        yield _jpeg(camera, np.random.default_rng(anatomy), shown, rng)


def haemorrhage_spots(count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the (count, 3) places and radii of haemorrhages, in pixels."""
    return np.column_stack(
        [SIDE / 2 + rng.uniform(-36, 36, (count, 2)), rng.uniform(2, 3.5, count)]
    )


def _jpeg(
    camera: Camera, anatomy: np.random.Generator, spots: np.ndarray, shot: np.random.Generator
) -> bytes:
    content = io.BytesIO()
    draw_fundus(camera, 0, anatomy, spots, shot)[0].save(content, "JPEG", quality=92)
    return content.getvalue()


def screening_site(camera: Camera, eyes: int, rng: np.random.Generator) -> dict[str, bytes]:
    """Return the files of a site of single photographs, labelled by whether they show bleeding."""
    files, rows = {}, []
    for name in (f"{SIMULATED_ID}{camera.name}-screened-{n:04}" for n in range(eyes)):
        count = int(rng.integers(3, 13) if rng.random() < 0.5 else rng.integers(2))
        files[f"images/{name}.jpg"] = _jpeg(camera, rng, haemorrhage_spots(count, rng), rng)
        rows.append((f"{name}.jpg", int(count >= 3), name))
    labels = pl.DataFrame(rows, ["image", "label", "patient"], orient="row")
    return files | {"labels.csv": labels.write_csv().encode()}
