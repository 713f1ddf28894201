"""The settings of a site of photographs, and how to tell such a site from one of stays.

docs/guides/images.md explains each setting.
"""

import re
import tomllib
from fnmatch import fnmatch
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from secondsite.errors import InputError, suggestion
from secondsite.sites.photos.files import is_image, on_disk, walk
from secondsite.sites.records.description import Description
from secondsite.sites.selection import description_file, require_site, split_site_path
from secondsite.sites.settings import (
    Bounds,
    SiteSettings,
    StrictSettings,
    Word,
    Words,
    read_toml,
    validated,
)
from secondsite.tables.delimited import first_line
from secondsite.tables.labels import canonical
from secondsite.tables.reading import is_frame

IMAGE_SETTINGS = {"images", "published", "parts", "patient_pattern", "skip_unusable", "keywords"}
_TIME_SETTINGS = {"step", "time_unit", "at", "horizon", "treatments", "rates", "static", "outcomes"}
_PUBLISHED = Path(__file__).with_name("published")
_Folder = Annotated[Path, AfterValidator(on_disk)]

SAMPLED_FILES = 200  # the first entries of a folder, which decide whether it holds photographs


class _BuiltOnFirstUse(StrictSettings):
    """Commands on stays import these classes too, and need not wait for their validators."""

    model_config = ConfigDict(defer_build=True)


class ImageColumns(_BuiltOnFirstUse):
    """The site's own name for each column that has a role."""

    image: str | None = None
    label: Words | None = None  # one column for each label; empty for a site without labels
    patient: str | None = None
    split: str | None = None
    site: str | None = None
    gradable: str | None = None
    start: str | None = None


class LabelFile(_BuiltOnFirstUse):
    """One label file of a site. Its paths are relative to the site's folder, and may hold `*`."""

    data: Any
    images: Words = ()
    sheet: str | None = None
    split: str | None = None
    file: str | None = None
    columns: ImageColumns = Field(default_factory=ImageColumns)


class ImageDescription(_BuiltOnFirstUse, SiteSettings):
    """Where a site's photographs and labels are, and how to read them."""

    data: Any = None  # a folder, a label file or a data frame
    images: _Folder | None = None
    parts: tuple[LabelFile, ...] = ()
    published: str | None = None
    name: str | None = None
    simulated: bool = False

    columns: ImageColumns = Field(default_factory=ImageColumns)
    encoding: str | None = None
    sheet: str | None = None
    header: Words = ()
    skip_rows: Annotated[int, Field(ge=0, le=100)] = 0
    file: str = "{}"
    patient_pattern: str | None = None
    skip_unusable: bool = False
    filter: dict[str, Bounds | Words] = Field(default_factory=dict)

    positive: Word | tuple[Word, ...] | None = None
    classes: Words = ()
    ungradable: Words = ()
    rename: dict[str, Word] = Field(default_factory=dict)
    keywords: dict[str, Words] = Field(default_factory=dict)

    masks: _Folder | None = None
    lesions: Words = ()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for names in (self.classes, self.header):
            if len(set(map(canonical, names))) < len(names):
                raise ValueError(f"a name is repeated in {list(names)}")
        return self


def describes_images(settings: dict[str, Any]) -> bool:
    """Return whether the settings hold a key that only a site of photographs can have."""
    if re.match("(?i)mimic|eicu", str(settings.get("published"))):
        return False
    columns = settings.get("columns")
    return bool(IMAGE_SETTINGS & set(settings)) or (
        isinstance(columns, dict) and "image" in columns
    )


def describes_times(settings: dict[str, Any]) -> bool:
    """Return whether the settings hold a key that only stays or visits can have."""
    columns = settings.get("columns")
    roles = set(columns) if isinstance(columns, dict) else set()
    return bool(_TIME_SETTINGS & set(settings) or roles & {"time", "eye", "id"})


def published_names() -> list[str]:
    """Return the names of the public data sets whose descriptions ship with the package."""
    return sorted(file.name.removesuffix(".toml") for file in _PUBLISHED.iterdir())


def read_image_description(path: Path) -> ImageDescription:
    """Read a `site.toml`.

    Its paths are relative to its own folder, which is also where the data is by default.
    """
    settings = {"data": path.parent} | read_toml(path, ("data", "images", "masks"))
    return image_description(str(path), settings)


def image_description(source: str, settings: dict[str, Any]) -> ImageDescription:
    """Check the user's settings, and fill in those of a published data set if they name one.

    The user's settings take precedence. Errors name `source` as the place of the mistake.
    """
    given = validated(source, settings, ImageDescription, ImageColumns, "guides/images.md")
    if given.published is None:
        return given
    if (name := given.published.casefold()) not in published_names():
        hint = suggestion(name, published_names())
        raise InputError(f"{source}: no published data set is called {name!r}. {hint}")
    shipped = tomllib.loads((_PUBLISHED / f"{name}.toml").read_text("utf-8"))
    merged = shipped | settings
    merged["columns"] = shipped.get("columns", {}) | given.columns.model_dump(exclude_none=True)
    is_folder = isinstance(given.data, str | PathLike) and Path(given.data).is_dir()
    if not is_folder and "parts" in shipped:  # the user gave one label file, maybe renamed
        file = Path(given.data).name if isinstance(given.data, str | PathLike) else ""
        parts = shipped["parts"]
        named = [part for part in parts if fnmatch(file.casefold(), part["data"].casefold())]
        if not named and len({part.get("file") for part in parts}) > 1:
            raise InputError(f"{source}: data must be the folder of {name}'s label files.")
        alike = [part for part in parts if part["data"] == parts[0]["data"]]
        chosen = named or [{k: v for k, v in part.items() if k != "images"} for part in alike]
        merged["parts"] = [part | {"data": given.data} for part in chosen]
    return validated(source, merged, ImageDescription, ImageColumns, "guides/images.md")


def description_of(source: Any) -> ImageDescription:
    """Return the description of a site that is given as a path, a frame or a description."""
    require_site(source)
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
        columns = set(source.columns if is_frame(source) else ())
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
        start = file.read(2**16).replace(b"\0", b"").decode("utf-8-sig", "ignore")
    return first_line(start)[:4096].encode()
