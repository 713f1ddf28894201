"""The parts of a report, and the page that shows them. All text is escaped in the HTML."""

import base64
import codecs
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

import polars as pl

from secondsite.metrics.estimate import Estimate
from secondsite.notices import kept_notices
from secondsite.storage.model_file import ModelFile
from secondsite.storage.writing import csv_bytes
from secondsite.version import __version__

if TYPE_CHECKING:
    from jinja2 import Environment

MOST_SITE_ROWS = 40  # that a page shows of a table by site
MOST_HASHES = 12  # and of the checksums of the data
SIMULATED = (
    "Simulated data.",
    "These results come from simulated patients and say nothing about real ones.",
)


@dataclass(frozen=True)
class Cell:
    """A cell of a table, with an optional detail beside its text."""

    text: str
    detail: str = ""  # shown in small type: an interval, or the reason why there is no value

    def __str__(self) -> str:
        return f"{self.text} {self.detail}".strip()


Row = list[str | Cell]  # the first entry is the row's heading


@dataclass(frozen=True)
class ReportTable:
    """A table of a report. Its `name` is that of its CSV file."""

    name: str
    caption: str
    header: list[str]
    rows: list[Row]
    note: str = ""
    panel: int | None = None  # a page shows at most this many columns beside the rows' headings
    most_rows: int | None = None  # a page shows at most this many rows, and the CSV file has all

    def parts(self) -> list["ReportTable"]:
        """Return what a page shows of the table, as tables that each fit across it."""
        rows, note = self.rows[: self.most_rows], self.note
        if len(rows) < len(self.rows):
            note += (
                f" This shows {len(rows)} of the {len(self.rows):,} rows in tables/{self.name}.csv."
            )
        width = self.panel or len(self.header)
        starts = range(1, max(len(self.header), 2), width)
        return [
            replace(
                self,
                caption=f"{self.caption}, continued" if start > 1 else self.caption,
                header=[self.header[0], *self.header[start : start + width]],
                rows=[[row[0], *row[start : start + width]] for row in rows],
                note=note.strip() if start == starts[-1] else "",
            )
            for start in starts
        ]

    def text(self) -> str:
        """Return the header and the rows as plain text in aligned columns."""
        lines = [self.header, *([str(cell) for cell in row] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def csv(self) -> bytes:
        """Return the table as CSV.

        Details get a column of their own, so that values stay numbers.
        """
        columns = []
        for at, heading in enumerate(self.header):
            cells = [c if isinstance(c := row[at], Cell) else Cell(c) for row in self.rows]
            columns.append([heading, *(cell.text for cell in cells)])
            if any(cell.detail for cell in cells):
                columns.append([f"{heading}: interval or note", *(cell.detail for cell in cells)])
        # The byte order mark tells Excel that the text is UTF-8.
        return codecs.BOM_UTF8 + csv_bytes(pl.DataFrame(columns, orient="col"), header=False)


@dataclass(frozen=True)
class Figure:
    """A figure of a report. Its `name` is that of its file.

    Drawing takes most of a small run's time, so it waits until a page or a file needs the figure.
    """

    name: str
    caption: str
    source: bytes | Callable[[], bytes]  # its content, or the function that draws that
    wide: bool = False  # it takes the whole width of the page
    printed: Callable[[str], bytes] | None = None  # draws it as PNG, with this panel's letter

    @cached_property
    def content(self) -> bytes:
        """SVG, or a JPEG of photographs."""
        return self.source() if callable(self.source) else self.source

    def __reduce__(self) -> tuple[Any, ...]:
        """A result that is sent to another process takes its figures along as drawn."""
        return Figure, (self.name, self.caption, self.content, self.wide)

    @property
    def is_photograph(self) -> bool:
        return self.content.startswith(b"\xff\xd8")

    @property
    def data_uri(self) -> str:
        kind = "jpeg" if self.is_photograph else "svg+xml"
        return f"data:image/{kind};base64,{base64.b64encode(self.content).decode()}"


@dataclass(frozen=True)
class Section:
    """A section of a report: paragraphs, a bulleted list, tables and figures, in that order.

    A summary's verdict comes first, with the tables under it, and its limitations follow the text.
    """

    title: str
    text: list[str] = field(default_factory=list)
    items: list[str] = field(default_factory=list)
    tables: list[ReportTable] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    verdict: str = ""
    limitations: list[str] = field(default_factory=list)
    folded: bool = False  # a page shows only its title, until the reader opens it


def closing_sections(
    settings: Mapping[str, object] | None = None, digests: Mapping[str, str] | None = None
) -> list[Section]:
    """Return the run's notices if it has any, and then its settings if they are given.

    `digests` has the name of each site by the checksum of its data.
    """
    sections = [Section("Notices", items=notices)] if (notices := kept_notices()) else []
    if settings is None:
        return sections
    rows: list[Row] = [[key.replace("_", " "), str(value)] for key, value in settings.items()]
    tables = [ReportTable("settings", "Settings and versions", ["Setting", "Value"], rows)]
    if digests:
        rows = [[name, digest] for digest, name in digests.items()]
        caption, header = "Checksums of the data as they were read", ["Data", "SHA-256"]
        tables.append(ReportTable("data_hashes", caption, header, rows, most_rows=MOST_HASHES))
    return [*sections, Section("Settings and data", tables=tables, folded=True)]


@dataclass(frozen=True)
class Page:
    """A whole report."""

    title: str
    sections: list[Section]
    simulated: bool = False
    data: list[ReportTable] = field(default_factory=list)  # too long to show; written as CSV only

    @property
    def summary(self) -> list[str]:
        """The paragraphs of the first section."""
        first = self.sections[0]
        return [text for text in (first.verdict, *first.text, *first.limitations) if text]

    def titled(self, *titles: str) -> list[Section]:
        """Return the sections that have these titles, in the order of the titles."""
        return [section for title in titles for section in self.sections if section.title == title]

    def attachments(self) -> dict[str, bytes]:
        """Return each figure as SVG and each table as CSV, by file name."""
        tables = [table for section in self.sections for table in section.tables] + self.data
        figures = [figure for section in self.sections for figure in section.figures]
        files = {f"figures/{figure.name}.svg": figure.content for figure in figures}
        return files | {f"tables/{table.name}.csv": table.csv() for table in tables}

    def html(self) -> bytes:
        """Return the report as one HTML file that needs no other file or network."""
        return rendered("page.html", page=self).encode()

    def notebook_html(self) -> str:
        """Return the sections as HTML whose styles do not affect the rest of a notebook."""
        return rendered("notebook.html", page=self)


Content = bytes | Iterable[bytes] | pl.DataFrame | Page | ModelFile  # of a file in a folder


def rendered(template: str, **values: object) -> str:
    """Fill in a template, escaping all text."""
    return _templates().get_template(template).render(values, version=__version__, banner=SIMULATED)


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, PackageLoader, StrictUndefined  # slow, and only HTML needs it

    return Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


@dataclass
class Supplement:
    """What is added to the validation that every report has."""

    opening: list[str] = field(default_factory=list)  # paragraphs that start the summary
    cautions: list[str] = field(default_factory=list)  # sentences that come before the verdict
    limitations: list[str] = field(default_factory=list)  # and others that undermine the results
    sections: list[Section] = field(default_factory=list)
    measures: dict[str, dict[str, Estimate]] = field(default_factory=dict)  # by site
    metrics: dict[str, Any] = field(default_factory=dict)  # further keys of metrics.json
    sample_size: list[str] = field(default_factory=list)  # paragraphs on the development data
    development: list[str] = field(default_factory=list)  # and on how the model was developed
    coefficients: int = 0  # of a regression, beside its intercept
    undersampling: str = ""  # how training dealt with a rare outcome, if it did anything

    def add(self, other: "Supplement") -> None:
        self.opening += other.opening
        self.cautions += other.cautions
        self.limitations += other.limitations
        self.sections += other.sections
        self.measures |= other.measures
        self.metrics |= other.metrics
        self.sample_size += other.sample_size
        self.development += other.development
        self.coefficients += other.coefficients
        self.undersampling = other.undersampling or self.undersampling
