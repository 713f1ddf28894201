"""report.docx, read back with python-docx and compared with the report's page."""

import html
import re
from io import BytesIO

import docx
import matplotlib
import polars as pl
import pytest
from builders import cohort
from docx.table import Table
from PIL import Image

import secondsite
from secondsite.errors import InputError
from secondsite.report import canvas
from secondsite.report.manuscript import manuscript
from secondsite.report.page import Cell, Figure, Page, ReportTable, Section
from secondsite.storage.run_folder import write_run

NAMES = ["</w:t><w:fldSimple w:instr='DDE'/>", "a\x01b\x0bc", "北京 & Zürich", "W" * 300]


def opened(*sections, simulated=False):
    page = Page("Title", [Section("Summary", ["All is well."]), *sections], simulated)
    return docx.Document(BytesIO(manuscript(page)))


def cells(table):
    return [[" ".join(cell.text.split()) for cell in row.cells] for row in table.rows]


def styled(document, style):
    return [one.text for one in document.paragraphs if one.style.name == style]


def line(title="", **size):
    return canvas.draw("line", "A line.", lambda axes: axes.set_xlabel(title), **size)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A regression with a site that is too small to be shown. Its figures are left blank."""
    Image.new("RGB", (60, 40)).save(blank := BytesIO(), "PNG")
    table = cohort(600, 3).with_columns(
        site=pl.when(pl.int_range(pl.len()) < 7).then(pl.lit("tiny")).otherwise("site")
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(canvas, "_svg", lambda *_: b"")
        patch.setattr(canvas, "_png", lambda *_: blank.getvalue())
        folder = tmp_path_factory.mktemp("manuscript")
        secondsite.crossvalidate("regression", table, folder, resamples=20, docx=True)
    return docx.Document(folder / "report.docx"), (folder / "report.html").read_text()


def test_it_has_the_tables_and_the_text_of_the_page_and_no_other_count(run):
    document, page = run

    def texts(pattern, part):
        found = (re.sub("<[^>]+>", "", one) for one in re.findall(pattern, part, re.DOTALL))
        return [" ".join(html.unescape(one).split()) for one in found]

    def pairs(rows):
        bare = [[re.sub(r"[()]|\b\d+\. ", "", text) for text in row] for row in rows]
        return {(row[0], *pair) for row in bare for pair in zip(bare[0], row, strict=True)}

    shown = set()
    for table in re.findall("<table>.*?</table>", page, re.DOTALL):
        shown |= pairs(texts(r"<t[hd] .*?</t[hd]>", row) for row in table.split("</tr>")[:-1])
    assert set().union(*(pairs(cells(table)) for table in document.tables)) == shown
    assert ("tiny", "Patients", "<11") in {(row.split()[0], *rest) for row, *rest in shown if row}
    written = " ".join(" ".join(one.text for one in document.paragraphs).split())
    assert all(
        text in written for text in texts(r"<(?:p|li|figcaption)\b.*?</(?:p|li|fi)\w*>", page)
    )


def test_it_is_in_a_manuscripts_order_and_cites_every_numbered_table_and_figure(run):
    document, _ = run
    assert styled(document, "Heading 1") == ["Summary", "Methods", "Results", "Supplement"]
    captions = [text for text in styled(document, "Caption") if ", continued" not in text]
    assert captions[0].startswith("Table 1. Characteristics")
    labels, text = [one.split(".")[0] for one in captions], " ".join(styled(document, "Body Text"))
    for series in ("Table ", "Figure ", "Table S"):
        numbers = [
            int(found[1]) for one in labels if (found := re.fullmatch(rf"{series}(\d+)", one))
        ]
        assert numbers == list(range(1, len(numbers) + 1)) != []
    assert all(re.search(rf"{label}\b", text) for label in labels if " S" not in label)
    body = document.element.body
    cited = {code.split()[1] for code in body.xpath(".//w:instrText/text()") if "REF" in code}
    assert set() < cited <= set(body.xpath(".//w:bookmarkStart/@w:name"))
    assert "not a medical device" in document.sections[0].footer.paragraphs[0].text


def test_a_table_has_horizontal_rules_a_repeated_header_and_intervals_beside_estimates():
    rows = [["AUROC", Cell("0.79", "(0.77 to 0.81)")]]
    short = ReportTable("short", "Short", ["Measure", "Value"], rows, "A note.")
    long = ReportTable("long", "Long", ["Measure", "Value"], rows * 31)
    document = opened(Section("Results", tables=[long, short]))
    order = [
        len(one.rows) if isinstance(one, Table) else one.text
        for one in document.iter_inner_content()
    ]
    assert order[-7:] == [
        *("See Table 1 and Table S1.", "Table 1. Short", 2, "A note."),
        *("Supplement", "Table S1. Long", 32),
    ]
    table = document.tables[0]
    assert table.cell(1, 1).text == "0.79 (0.77 to 0.81)"
    assert [bool(row._tr.xpath(".//w:tblHeader")) for row in table.rows] == [True, False]
    rules = table.style.element.xpath(".//w:tblBorders/* | .//w:tcBorders/*")
    assert {rule.tag.rpartition("}")[2] for rule in rules} == {"top", "bottom"}


def test_users_text_stays_text_and_a_wide_table_is_continued():
    header = ["Site", *(f"{name}{n}" for name in NAMES for n in range(3))]
    rows = [[name, *[Cell("-0.1234", "(-0.2345 to -0.0123)")] * 12] for name in NAMES]
    table = ReportTable("wide", NAMES[0], header, rows, NAMES[1])
    document = opened(Section(NAMES[1], NAMES, tables=[table]), simulated=True)
    plain = [NAMES[0], "a b c", *NAMES[2:]]
    assert all([row[0] for row in cells(part)[1:]] == plain for part in document.tables)
    assert sum(len(part.columns) - 1 for part in document.tables) == 12 > len(document.tables) > 1
    sheet = document.sections[0]
    room = sheet.page_width - sheet.left_margin - sheet.right_margin
    assert all(sum(c.width for c in part.columns) <= 1.002 * room for part in document.tables)
    assert not document.element.xpath("//w:fldSimple")
    for banner in (document.paragraphs[1], sheet.header.paragraphs[0]):
        assert banner.text.startswith("Simulated data.")


def test_the_summarys_figure_is_shown_once_and_a_minus_stays_with_its_number():
    Image.new("RGB", (60, 40)).save(blank := BytesIO(), "PNG")
    figures, text = [Figure("curve", "", b"", printed=lambda _: blank.getvalue())], "It is -0.4."
    summary, later = (Section(title, [text], figures=figures) for title in ("Summary", "Later"))
    page = Page("Title", [summary, Section("Performance"), later])
    document = docx.Document(BytesIO(manuscript(page)))
    assert len(document.inline_shapes) == 1
    assert document.paragraphs[2].text == text
    assert document.paragraphs[2]._p.xpath(".//w:noBreakHyphen")


def test_figures_fit_the_page_at_print_resolution():
    document = opened(Section("Results", figures=[line(), line(), line(wide=True, height=14)]))
    assert styled(document, "Caption") == ["Figure 1. (A) A line. (B) A line.", "Figure 2. A line."]
    assert len(document.inline_shapes) == 2
    for shape in document.inline_shapes:
        part = document.part.related_parts[shape._inline.xpath(".//a:blip/@r:embed")[0]]
        picture = Image.open(BytesIO(part.blob))
        assert picture.width / shape.width.inches >= 300
        assert picture.convert("L").getextrema() == (0, 255)
        assert shape.width.cm <= 17.01
        assert shape.height.cm < 22


def test_a_figure_takes_an_installed_font_for_other_scripts_or_says_that_there_is_none(
    monkeypatch, caplog
):
    fonts = [f"{matplotlib.get_data_path()}/fonts/ttf/STIXGeneral.ttf"]
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", lambda: fonts)
    line("\N{CIRCLED LATIN CAPITAL LETTER A}", height=1).printed("")
    assert not caplog.text
    line("\N{TANGUT COMPONENT-001}", height=1).printed("")
    assert "No font on this machine" in caplog.text


@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize("edited", [False, True])
def test_force_leaves_no_stale_manuscript_and_loses_no_edit(tmp_path, caplog, edited, again):
    path = tmp_path / "report.docx"
    first, second = (manuscript(Page(title, [Section("Summary")])) for title in "12")
    write_run(tmp_path, {path.name: first}, False)
    if edited:
        document = docx.Document(path)
        document.add_paragraph("Discussion")
        document.save(path)
    before = path.read_bytes()
    with pytest.raises(InputError, match=r"report\.docx exists"):
        write_run(tmp_path, {path.name: second}, False)
    write_run(tmp_path, {}, False)
    assert path.read_bytes() == before
    caplog.clear()
    write_run(tmp_path, {path.name: second} if again else {}, True)
    expected = {path.name: second} if again else {}
    if edited:
        expected["report-edited-1.docx" if again else path.name] = before
    assert {one.name: one.read_bytes() for one in tmp_path.iterdir()} == expected
    assert ("report.docx" in caplog.text) == edited
