"""The parts of a report, and the page that shows them. All text is escaped on the way out."""

import base64
from dataclasses import dataclass, field

from jinja2 import Environment, PackageLoader, StrictUndefined

from secondsite.version import __version__


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""  # smaller, under the text: an interval, or why there is no value


@dataclass(frozen=True)
class Table:
    name: str
    caption: str
    header: list[str]
    rows: list[list[str | Cell]]  # each starts with its heading
    note: str = ""


@dataclass(frozen=True)
class Figure:
    name: str
    caption: str
    svg: bytes

    @property
    def data_uri(self) -> str:
        return "data:image/svg+xml;base64," + base64.b64encode(self.svg).decode()


@dataclass(frozen=True)
class Section:
    title: str
    text: list[str] = field(default_factory=list)
    items: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)


@dataclass(frozen=True)
class Page:
    title: str
    sections: list[Section]
    simulated: bool = False

    def html(self) -> bytes:
        templates = Environment(
            loader=PackageLoader(__package__, "templates"),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        return templates.get_template("page.html").render(page=self, version=__version__).encode()
