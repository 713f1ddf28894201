"""Find and check the photograph of each visit, before any model is trained."""

from os import PathLike
from pathlib import Path

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.notices import notice
from secondsite.sites.photos.checking import report_faults
from secondsite.sites.photos.eye_names import patients_in_names
from secondsite.sites.records.description import Description
from secondsite.sites.records.grid import Grid
from secondsite.sites.records.raw import RawStays

# A cell with only such marks names no photograph. GRAPE writes a slash.
NO_PHOTOGRAPH = r"(?i)^([\W_]*|none|no)$"


def photos_on(grid: Grid, description: Description, source: str) -> pl.DataFrame | None:
    """Return the path and the hash of each visit's photograph, or None if the site has none."""
    raw = grid.raw
    if description.images is None:
        return None
    if raw.images is None:
        raise InputError(
            f"{source} has a folder of images, but its table of visits has no column 'image'. Name "
            "that column as image under [columns]."
        )
    if not description.images.is_dir():
        raise InputError(f"{source}: images must be a folder, and {description.images} is not.")
    # These load Pillow and SciPy, which a site without photographs should not wait for.
    from secondsite.sites.photos.folders import Finder
    from secondsite.sites.photos.scanning import scan_images

    rows = pl.DataFrame({"visit": grid.cells(raw.timeline), "name": raw.images}).with_row_index()
    rows = rows.filter(pl.col("visit") >= 0, ~pl.col("name").str.contains(NO_PHOTOGRAPH))
    rows = rows.unique(["visit", "name"], keep="first", maintain_order=True)
    if len(twice := rows.filter(~pl.col("visit").is_first_distinct())):
        raise InputError(
            f"{raw.timeline.where(twice['index'][0])}: this visit already has another photograph. "
            "If they are of two eyes, name the column of the eye as eye under [columns] in "
            "site.toml. Otherwise keep one."
        )
    finder, data = Finder([description.images]), description.data
    beside = Path(data).parent if isinstance(data, str | PathLike) else description.images
    found = (
        finder.find(name, beside, raw.timeline.where(row))
        for row, name in rows.select("index", "name").rows()
    )
    paths = [str(path) if path else None for path in found]
    contents, _, faults = scan_images(paths)
    report_faults(source, raw.name, rows["name"].to_list(), faults, description.skip_unusable)
    usable = rows.with_columns(
        path=pl.Series(paths, dtype=pl.String),
        content=pl.Series(contents.astype(str), dtype=pl.String),
    ).filter(contents != b"")
    visits = pl.DataFrame({"visit": np.arange(grid.offsets[-1])})
    return visits.join(usable, "visit", "left", maintain_order="left").select("path", "content")


def patients_of_eyes(raw: RawStays) -> pl.Series:
    """Return the patient of each record at a site that names none, so that a person's two eyes
    stay in one part. That is the start of an id such as `17_left`, or else the id itself."""
    eyes = pl.Series(raw.ids.name, patients_in_names(raw.ids.to_list()), pl.String)
    if 2 * eyes.count() <= len(eyes):
        return raw.ids
    notice(
        f"{raw.name}: the patient is taken from the id, before the mark for the eye. That gives "
        f"{eyes.drop_nulls().n_unique():,} patient(s). If it is wrong, name a column as patient."
    )
    return eyes.fill_null(raw.ids)
