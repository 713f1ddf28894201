"""The settings of `site.toml` for a site of photographs, which docs/guides/images.md explains."""

import re
import tomllib
from fnmatch import fnmatch
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from secondsite.errors import InputError, suggestion
from secondsite.sites.photos.spelling import on_disk
from secondsite.sites.records.settings import Bounds, SiteSettings, StrictSettings, Word, Words
from secondsite.sites.settings_file import read_toml, validated
from secondsite.tables.labels import canonical

IMAGE_SETTINGS = {"images", "published", "parts", "patient_pattern", "skip_unusable", "keywords"}
_TIME_SETTINGS = {"step", "time_unit", "at", "horizon", "treatments", "static", "outcomes"}
_PUBLISHED = Path(__file__).with_name("published")
_Folder = Annotated[Path, AfterValidator(on_disk)]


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


class LabelFile(_BuiltOnFirstUse):
    """One label file of a site. Its paths are relative to the site's folder, and may hold `*`."""

    data: Any
    images: Words = ()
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
    own = validated(source, settings, ImageDescription, ImageColumns, "guides/images.md")
    if own.published is None:
        return own
    if (name := own.published.casefold()) not in published_names():
        hint = suggestion(name, published_names())
        raise InputError(f"{source}: no published data set is called {name!r}. {hint}")
    shipped = tomllib.loads((_PUBLISHED / f"{name}.toml").read_text("utf-8"))
    merged = shipped | settings
    merged["columns"] = shipped.get("columns", {}) | own.columns.model_dump(exclude_none=True)
    is_folder = isinstance(own.data, str | PathLike) and Path(own.data).is_dir()
    if not is_folder and "parts" in shipped:  # the user gave one label file, maybe renamed
        given = Path(own.data).name if isinstance(own.data, str | PathLike) else ""
        parts = shipped["parts"]
        named = [part for part in parts if fnmatch(given.casefold(), part["data"].casefold())]
        if not named and len({part.get("file") for part in parts}) > 1:
            raise InputError(f"{source}: data must be the folder of {name}'s label files.")
        alike = [part for part in parts if part["data"] == parts[0]["data"]]
        chosen = named or [{k: v for k, v in part.items() if k != "images"} for part in alike]
        merged["parts"] = [part | {"data": own.data} for part in chosen]
    return validated(source, merged, ImageDescription, ImageColumns, "guides/images.md")
