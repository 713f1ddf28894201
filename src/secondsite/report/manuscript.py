"""Write a report as a manuscript for Word: summary, Methods, results and supplement.

It has only what the report's page has, so it hides the same counts. Lengths are in points.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from io import BytesIO
from itertools import accumulate
from string import ascii_uppercase

import docx
import numpy as np
from docx.document import Document
from docx.enum.style import WD_STYLE_TYPE
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.opc.constants import RELATIONSHIP_TYPE
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls, qn
from docx.oxml.xmlchemy import BaseOxmlElement
from docx.shared import Pt, RGBColor
from docx.text.paragraph import Paragraph
from PIL import Image

from secondsite.report.canvas import PRINT_DPI
from secondsite.report.page import SIMULATED, Cell, Figure, Page, ReportTable, Row, Section
from secondsite.storage.run_folder import sealed
from secondsite.version import __version__

A4, MARGIN = (595.3, 841.9), 56.65
WIDTH, TALLEST = 482, 580  # of the text, and of a figure that leaves room for its caption
PADDING = 3  # on each side of a cell
MOST_ROWS, MOST_SITES = 30, 12  # of a table among the results
MOST_PANELS = 6  # of a figure
TABLE_TEXT = {"Table Text": 9, "Table Text Small": 7.5}  # each style, with its size
# Each style's size, whether it is bold, and the space before and after it.
STYLES = {
    "Normal": (11, False, 0, 0),
    "Body Text": (11, False, 0, 8),
    "List Bullet": (11, False, 0, 8),
    "Title": (18, True, 0, 14),
    "Heading 1": (14, True, 18, 6),
    "Heading 2": (12, True, 14, 4),
    "Caption": (10, False, 10, 6),
    "Header": (9, True, 0, 0),
    "Footer": (9, False, 0, 0),
    "Figure": (11, False, 12, 0),
    "Table Note": (8.5, False, 4, 10),
    **{name: (size, False, 1.5, 1.5) for name, size in TABLE_TEXT.items()},
}

METHODS = ("Methods", "Cross-validation", "Sample size")
FIRST_RESULTS = ("Cohort", "Coefficients", "Effects of the predictors", "Performance")
SUPPLEMENTARY = (
    "How the sites differ",
    "Risk equation",
    "The committee",
    "Losses in training",
    "Performance after each site",
    "Data dictionary",
    "Notices",
)
# Texts refer to "Table 1", so no table may come before that one.
MAIN_TABLES = ("table_1", "effects")  # however long they are
SUPPLEMENTARY_TABLES = ("flow", "cohort", "table_1_by_site", "sample_size", "folds")


def manuscript(page: Page) -> bytes:
    """Return the content of report.docx."""
    summary, *sections = page.sections
    methods = page.titled(*METHODS)
    later = [one for one in sections if one.folded or one.title in SUPPLEMENTARY]
    results = page.titled(*FIRST_RESULTS)
    results += [one for one in sections if one not in [*methods, *later, *results]]
    made_by = f"secondsite {__version__}, which is research software and not a medical device"
    writer = _Writer(_blank(page, f"Made by {made_by}."))
    writer.paragraph(page.title, "Title")
    if page.simulated:
        writer.paragraph("").add_run(" ".join(SIMULATED), "Strong")
    writer.section(replace(summary, tables=[], figures=[]), "Heading 1")
    for one in methods:
        writer.section(one, "Heading 1" if one is methods[0] else "Heading 2")
    writer.section(Section("Software", [f"The analysis was done with {made_by}."]))
    writer.paragraph("Results", "Heading 1")
    for one in results:
        if one.title == "Performance":  # an abstract has no table or figure
            shown = {figure.name for other in sections for figure in other.figures}
            figures = [figure for figure in summary.figures if figure.name not in shown]
            one = replace(one, tables=summary.tables + one.tables, figures=figures + one.figures)
        writer.section(one)
    writer.supplement(later)
    writer.document.save(content := BytesIO())
    return sealed(content.getvalue())


def _blank(page: Page, footer: str) -> Document:
    """Return a document with the styles, the size of the page, its header and its footer."""
    document = docx.Document()
    for name, (size, bold, before, after) in STYLES.items():
        if name not in document.styles:
            added = document.styles.add_style(name, WD_STYLE_TYPE.PARAGRAPH)
            added.base_style = document.styles["Normal"]
        style = document.styles[name]
        for decoration in style.element.xpath("w:rPr | w:pPr/w:pBdr"):
            decoration.getparent().remove(decoration)
        font, spacing = style.font, style.paragraph_format
        font.name, font.size, font.color.rgb = "Times New Roman", Pt(size), RGBColor(0, 0, 0)
        font.bold = bold or None
        spacing.space_before, spacing.space_after = Pt(before), Pt(after)
        spacing.line_spacing = 1.5 if name in ("Body Text", "List Bullet") else 1
    picture = document.styles["Figure"].paragraph_format
    picture.alignment, picture.keep_with_next = WD_ALIGN_PARAGRAPH.CENTER, True
    document.styles["Caption"].paragraph_format.keep_together = True
    rule = 'w:val="single" w:color="000000" w:sz'
    document.styles.element.append(
        _xml(
            '<w:style w:type="table" w:customStyle="1" w:styleId="JournalTable">'
            '<w:name w:val="Journal Table"/><w:basedOn w:val="TableNormal"/><w:tblPr>'
            f'<w:tblBorders><w:top {rule}="8"/><w:bottom {rule}="8"/></w:tblBorders><w:tblCellMar>'
            f'<w:left w:w="{20 * PADDING}" w:type="dxa"/><w:right w:w="{20 * PADDING}" '
            'w:type="dxa"/></w:tblCellMar></w:tblPr><w:tblStylePr w:type="firstRow">'
            f'<w:rPr><w:b/></w:rPr><w:tcPr><w:tcBorders><w:bottom {rule}="4"/></w:tcBorders>'
            '<w:vAlign w:val="bottom"/></w:tcPr></w:tblStylePr></w:style>'
        )
    )
    for mode in document.settings.element.xpath(".//*[@w:name='compatibilityMode']"):
        mode.set(qn("w:val"), "15")  # or Word opens it as a document of an old version
    sheet = document.sections[0]
    sheet.page_width, sheet.page_height = map(Pt, A4)
    sheet.left_margin = sheet.right_margin = Pt(MARGIN)
    if page.simulated:
        sheet.header.paragraphs[0].text = " ".join(SIMULATED)
    sheet.footer.paragraphs[0].text = f"{footer} Page "
    _add_field(sheet.footer.paragraphs[0], "PAGE", "1")
    about, relations = document.core_properties, document.part.package.rels
    about.title, about.author, about.comments = _plain(page.title)[:255], "", footer
    about.created = about.modified = datetime.now(UTC)
    for key in [k for k, one in relations.items() if one.reltype == RELATIONSHIP_TYPE.THUMBNAIL]:
        del relations[key]  # it shows the library's template
    return document


@dataclass(frozen=True)
class _Label:
    """The number of a table or a figure. The supplement's are in the series "S"."""

    kind: str
    series: str
    number: int
    id: int

    def __str__(self) -> str:
        return f"{self.kind} {self.series}{self.number}"

    @property
    def bookmark(self) -> str:
        return f"_Ref{self.id:09}"


@dataclass
class _Writer:
    """Adds sections to a document, and numbers their tables and figures with Word's fields."""

    document: Document
    series: str = ""
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    postponed: list[tuple[_Label, ReportTable]] = field(default_factory=list)

    def paragraph(self, text: str, style: str = "Body Text") -> Paragraph:
        """Add a paragraph, in which no line ends between a minus sign and its number."""
        first, *negatives = re.split(r"(?<=[ (])-(?=\d)", _plain(text))
        paragraph = self.document.add_paragraph(first, style)
        for rest in negatives:
            paragraph.add_run(rest)._r.insert(0, _xml("<w:noBreakHyphen/>"))
        return paragraph

    def section(self, section: Section, heading: str = "Heading 2") -> None:
        self.paragraph(section.title, heading)
        last = None
        for text in filter(None, [section.verdict, *section.text]):
            last = self.paragraph(text)
        for text in [*section.items, *section.limitations]:
            self.paragraph(text, "List Bullet")
        tables = [(self.label("Table", _is_long(one)), one) for one in section.tables]
        figures = [(self.label("Figure"), group) for group in _grouped(section.figures)]
        labels = sorted((label for label, _ in [*tables, *figures]), key=lambda one: one.series)
        if labels and not self.series:
            last = last or self.paragraph("")
            for at, label in enumerate(labels):
                between = " and " if label is labels[-1] else ", "
                last.add_run(between if at else " See " if last.text else "See ")
                _add_field(last, rf"REF {label.bookmark} \h \* MERGEFORMAT", str(label))
            last.add_run(".")
        for label, table in tables:
            if label.series == self.series:
                self.table(label, table)
            else:
                self.postponed.append((label, table))
        for label, group in figures:
            self.figure(label, group)

    def supplement(self, sections: Sequence[Section]) -> None:
        self.series = "S"
        self.paragraph("Supplement", "Heading 1").paragraph_format.page_break_before = True
        for label, table in self.postponed:
            self.table(label, table)
        for section in sections:
            self.section(section)

    def label(self, kind: str, supplementary: bool = False) -> _Label:
        key = kind, "S" if supplementary else self.series
        self.counts[key] += 1
        return _Label(*key, self.counts[key], self.counts.total())

    def caption(self, label: _Label, text: str) -> Paragraph:
        caption = self.paragraph("", "Caption")
        caption._p.append(_xml(f'<w:bookmarkStart w:id="{label.id}" w:name="{label.bookmark}"/>'))
        caption.add_run(f"{label.kind} {label.series}", "Strong")
        _add_field(caption, f"SEQ {label.kind}{label.series}", str(label.number), "Strong")
        caption._p.append(_xml(f'<w:bookmarkEnd w:id="{label.id}"/>'))
        caption.add_run(".", "Strong")
        caption.add_run(f" {_plain(text)}")
        return caption

    def figure(self, label: _Label, panels: Sequence[Figure]) -> None:
        """Add one figure, or several as the lettered panels of one picture."""
        letters = ascii_uppercase[: len(panels)] if len(panels) > 1 else [""]
        each = list(zip(letters, panels, strict=True))
        caption = " ".join(f"({letter}) " * bool(letter) + one.caption for letter, one in each)
        picture = _side_by_side([one.printed(letter) for letter, one in each if one.printed])
        shape = self.paragraph("", "Figure").add_run().add_picture(picture)
        scale = min(0.8, WIDTH / shape.width.pt, TALLEST / shape.height.pt)
        shape.width, shape.height = Pt(scale * shape.width.pt), Pt(scale * shape.height.pt)
        shape._inline.docPr.set("descr", _plain(caption))
        self.caption(label, caption)

    def table(self, label: _Label, table: ReportTable) -> None:
        """Add a table, in as many parts as it needs to fit across the page."""
        table = replace(table, caption=table.caption.removeprefix("Table 1. "))
        if table.name.startswith("tripod"):  # the manuscript's sections have no numbers
            rows = [[*r[:2], re.sub(r"\b\d+\. ", "", str(r[2])), *r[3:]] for r in table.rows]
            table = replace(table, rows=rows)
        while not all(layouts := [_layout(part) for part in table.parts()]):
            table = replace(table, panel=(table.panel or len(table.header)) - 1)
        for at, (part, layout) in enumerate(zip(table.parts(), layouts, strict=True)):
            assert layout
            if at:
                caption = self.paragraph("", "Caption")
                caption.add_run(f"{label}, continued.", "Strong")
            else:
                caption = self.caption(label, part.caption)
            caption.paragraph_format.keep_with_next = True
            self.grid(part, *layout)
            if part.note:
                self.paragraph(part.note, "Table Note")

    def grid(self, table: ReportTable, style: str, widths: np.ndarray, between: str) -> None:
        """Add the cells. `between` parts an estimate from its interval."""
        grid = self.document.add_table(0, len(widths), "Journal Table")
        grid.autofit, style_id = False, self.document.styles[style].style_id
        for column, width in zip(grid.columns, widths, strict=True):
            column.width = Pt(width)
        header: Row = [*table.header]
        for at, entries in enumerate([header, *table.rows]):
            row = grid.add_row()
            if max(len(str(entry)) for entry in entries) < 300:  # a taller row might be cut off
                row._tr.get_or_add_trPr().append(_xml("<w:cantSplit/>"))
            if not at:
                row._tr.get_or_add_trPr().append(_xml("<w:tblHeader/>"))
            # A short table stays on one page, and a long one leaves no row or note alone on one.
            left = len(table.rows) - at
            held = (len(table.rows) <= 12 or at < 3 or left < 3) and bool(left or table.note)
            for cell, entry in zip(row.cells, entries, strict=True):
                paragraph = cell.paragraphs[0]
                paragraph._p.style = style_id  # looking it up by its name is slow
                paragraph.add_run(between.join(_pieces(entry)))
                if held:
                    paragraph.paragraph_format.keep_with_next = True


def _is_long(table: ReportTable) -> bool:
    """Return whether a table belongs in the supplement."""
    parts = table.parts()
    most = MOST_SITES if table.header[0] == "Site" else MOST_ROWS
    large = len(parts) > 1 or len(parts[0].rows) > most
    return table.name in SUPPLEMENTARY_TABLES or (large and table.name not in MAIN_TABLES)


def _grouped(figures: Sequence[Figure]) -> list[list[Figure]]:
    """Return the panels of each numbered figure. A wide one stands alone."""
    narrow = [one for one in figures if not one.wide]
    groups = [narrow[at : at + MOST_PANELS] for at in range(0, len(narrow), MOST_PANELS)]
    return groups + [[one] for one in figures if one.wide]


def _side_by_side(panels: Sequence[bytes]) -> BytesIO:
    """Return one PNG of pictures of one width, in two columns."""
    pictures = [Image.open(BytesIO(panel)) for panel in panels]
    rows = [pictures[at : at + 2] for at in range(0, len(pictures), 2)]
    gap = PRINT_DPI // 8
    tops = [0, *accumulate(gap + max(one.height for one in row) for row in rows)]
    width = gap + pictures[0].width
    sheet = Image.new("RGB", (len(rows[0]) * width - gap, tops[-1] - gap), "white")
    for at, one in enumerate(pictures):
        sheet.paste(one, (at % 2 * width, tops[at // 2]))
    sheet.save(content := BytesIO(), "PNG", dpi=(PRINT_DPI, PRINT_DPI))
    return content


def _layout(table: ReportTable) -> tuple[str, np.ndarray, str] | None:
    """Return the style of a table's text, its columns' widths, and what parts an estimate from its
    interval, or None if it does not fit. No number or interval is broken over two lines."""
    for style, size in TABLE_TEXT.items():
        for between in " \n":
            columns = zip(table.header, *table.rows, strict=True)
            ems = np.array([_widths(heading, cells, between) for heading, *cells in columns])
            least, wanted = size * ems.T + 2 * PADDING + 2
            if wanted.sum() <= WIDTH:
                return style, wanted + (WIDTH - wanted.sum()) / len(wanted), between
            if least.sum() <= WIDTH:
                share = (WIDTH - least.sum()) / (wanted - least).sum()
                return style, least + share * (wanted - least), between
    return None


def _widths(heading: str | Cell, cells: Sequence[str | Cell], between: str) -> tuple[float, float]:
    """Return the least width of a column and the width at which nothing wraps, in ems."""
    lines = [line for cell in cells for line in between.join(_pieces(cell)).split("\n")]
    least = [1.08 * _ems(word) for word in str(heading).split()]  # it is bold
    for line in lines:
        is_number = re.fullmatch(r"([-−+<\d.,%() e]|to)*", line)
        least += [_ems(line)] if is_number else [min(_ems(line), 8), *map(_ems, line.split())]
    wanted = max([1.08 * _ems(str(heading)), *map(_ems, lines)])
    return min(max(least, default=0), 14), min(wanted, 36)


def _ems(text: str) -> float:
    """Return the width of a text in Times, roughly and rather too large."""
    return sum(
        1
        if c in "MW%@" or unicodedata.east_asian_width(c) in "WF"
        else 0.34
        if c in " .,:;()/-'fijlrt"
        else 0.76
        if c.isupper() or c in "mw"
        else 0.51
        for c in text
    )


def _pieces(entry: str | Cell) -> list[str]:
    """Return a cell's text and any detail. An interval has its brackets already."""
    cell = entry if isinstance(entry, Cell) else Cell(entry)
    detail = cell.detail if cell.detail[:1] in "(" else f"({cell.detail})"
    return [_plain(text) for text in (cell.text, detail) if text]


def _plain(text: str) -> str:
    """Return a text with a space for each control character, and any other that XML forbids."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", " ", text)


def _add_field(paragraph: Paragraph, code: str, shown: str, style: str | None = None) -> None:
    """Add a field that Word can update. Its `code` is never a user's text."""
    for step in ("begin", "separate", "end"):
        paragraph.add_run(style=style)._r.append(_xml(f'<w:fldChar w:fldCharType="{step}"/>'))
        if step == "begin":
            instruction = _xml(f'<w:instrText xml:space="preserve"> {code} </w:instrText>')
            paragraph.add_run(style=style)._r.append(instruction)
        elif step == "separate":
            paragraph.add_run(shown, style)


def _xml(text: str) -> BaseOxmlElement:
    return parse_xml(re.sub(r"<[\w:]+", rf"\g<0> {nsdecls('w')}", text, count=1))
