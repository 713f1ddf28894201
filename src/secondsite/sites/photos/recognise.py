"""Tell a site of photographs from one of stays, and find its description."""

import re
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

from secondsite.sites.photos.description import (
    ImageDescription,
    describes_images,
    describes_times,
    image_description,
    read_image_description,
)
from secondsite.sites.photos.file_types import is_image
from secondsite.sites.photos.folders import walk
from secondsite.sites.places import description_file, split_site_path
from secondsite.sites.records.description import Description
from secondsite.sites.settings_file import read_toml

SAMPLED_FILES = 200  # the first entries of a folder, which decide whether it holds photographs


def description_of(source: Any) -> ImageDescription:
    """Return the description of a site that is given as a path, a frame or a description."""
    if isinstance(source, Description):  # describe_site could not tell that it holds photographs
        given = {key: getattr(source, key) for key in source.model_fields_set - {"columns"}}
        columns = source.columns.model_dump(exclude_none=True)
        return image_description("describe_site", given | {"columns": columns})
    if isinstance(source, str | PathLike) and (
        file := description_file(split_site_path(source)[0])
    ):
        return read_image_description(file)
    return source if isinstance(source, ImageDescription) else ImageDescription(data=source)


def holds_images(source: Any) -> bool:
    """Return whether a site is one of photographs, from its settings, file names or header."""
    if isinstance(source, ImageDescription | Description):
        if isinstance(source, ImageDescription):
            return True
        return not (source.images or source.step or source.columns.time) and holds_images(
            source.data
        )
    if not isinstance(source, str | PathLike):
        columns = set(getattr(source, "columns", ()))
        return "image" in columns and not columns >= {"id", "time"}
    path = split_site_path(source)[0]
    if file := description_file(path):
        settings = read_toml(file, ("data",))
        data = settings.get("data", file.parent)
        if describes_visits(data, settings):
            return False
        return describes_images(settings) or (data != file and _shows_images(data))
    return _shows_images(path)


def describes_visits(data: Any, settings: dict[str, Any]) -> bool:
    """Return whether a site follows patients over time, so that any photographs are of visits."""
    if describes_times(settings):
        return True
    if not isinstance(data, str | PathLike):
        columns = {str(name).casefold() for name in getattr(data, "columns", ())}
    else:
        table = Path(data) / "visits.csv" if Path(data).is_dir() else Path(data)
        header = _header(table).decode(errors="ignore").casefold() if table.is_file() else ""
        columns = set(re.findall(r"\w+", header))
    return "images" in settings and columns >= {"id", "time"} and "parts" not in settings


def _shows_images(path: Path) -> bool:
    """Return whether a path is an image, a folder of mostly images, or a table of images.

    A table counts if its header names a column of images and none of times.
    """
    if path.is_dir():  # a stray figure beside tables of stays is no site of photographs
        files = [file for file in islice(walk(path), SAMPLED_FILES) if not file.is_dir()]
        return 2 * sum(map(is_image, files)) > len(files) or _shows_images(path / "labels.csv")
    if not path.is_file():
        return False
    header = _header(path)
    named = re.search(rb"(?i)(^|\W)(image|filename\W)", header)
    return is_image(path) or bool(named and not re.search(rb"(?i)time|iculos", header))


def _header(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.readline(4096).replace(b"\0", b"")
