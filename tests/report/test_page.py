"""The report in a real browser."""

import csv
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
from builders import classifier, prediction_table

import secondsite

NAMES = ["<script>alert(1)</script>", r"$\frac{$", "=1+1", "_北京 & Zürich", "W" * 90]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    table = prediction_table(800).with_columns(
        site=pl.col("id").cast(int).mod(5).replace_strict(dict(enumerate(NAMES))),
        sex=pl.col("sex").replace({"F": "@SUM(A1)", "M": "<b>M"}),
    )
    other = table.with_columns(risk=pl.col("risk") ** 2)
    options = {"by": ["age", "sex"], "threshold": 0.2, "internal": NAMES[0], "resamples": 50}
    return secondsite.validate(table, tmp_path_factory.mktemp("awkward"), against=other, **options)


@pytest.fixture(scope="module")
def pruned(tmp_path_factory):
    folder, (Z, y, (weight, bias)) = (
        tmp_path_factory.mktemp("pruned"),
        classifier("classes", 900, 30),
    )
    np.savez(
        folder / "all.npz", features=Z, labels=y, weight=weight, bias=bias, classes=np.arange(4)
    )
    return secondsite.prune(folder / "all.npz", out=folder / "run", rule="paper", resamples=50)


OVERFLOWING = """() => [...document.querySelectorAll('body *')].filter(element =>
    element.getBoundingClientRect().right > window.innerWidth + 0.5
    || (element.clientWidth && element.scrollWidth > element.clientWidth + 1)
).map(element => element.outerHTML.slice(0, 80))"""


@pytest.mark.parametrize(
    ("width", "media"), [(340, "screen"), (660, "screen"), (1280, "screen"), (670, "print")]
)
@pytest.mark.parametrize("run", ["awkward", "pruned", "trained"])
def test_no_error_no_outside_request_and_no_overflow(run, width, media, browser, request):
    address, events = request.getfixturevalue(run).report.as_uri(), []
    page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda event: events.append(event))
    page.on("request", lambda r: r.url.startswith((address, "data:")) or events.append(r.url))
    page.emulate_media(media=media)
    page.goto(address)
    assert not events
    assert page.evaluate(OVERFLOWING) == []
    assert page.evaluate(
        "document.images.length > 5 && [...document.images].every(i => i.naturalWidth)"
    )
    page.close()


def test_names_stay_text_in_the_page_the_figures_and_the_tables(awkward, browser):
    page = browser.new_page(offline=True)
    page.goto(awkward.report.as_uri())
    assert all(name in page.inner_text("main") for name in [*NAMES, "<b>M"])
    assert page.locator("script, b").count() == 0

    drawn = "".join(
        ElementTree.parse(awkward.folder / "figures" / "roc_1.svg").getroot().itertext()
    )
    assert all(name in drawn for name in NAMES[:4])
    cells = set()
    for file in (awkward.folder / "tables").iterdir():
        cells.update(*csv.reader(file.read_text("utf-8-sig").splitlines()))
    assert {"'=1+1 (external)", "sex: @SUM(A1)"} <= cells
    assert not [cell for cell in cells if cell.startswith(("=", "@", "+"))]


def test_a_report_holds_no_patient(trained):
    files = [
        trained.report,
        trained.folder / "metrics.json",
        *(trained.folder / "tables").iterdir(),
    ]
    assert not any("simulated-east-" in file.read_text() for file in files)


def test_the_verdict_is_on_the_first_screen_and_the_checklists_are_folded(trained, browser):
    page = browser.new_page(viewport={"width": 1280, "height": 800}, offline=True)
    page.goto(trained.report.as_uri())
    for part in (".verdict", "#section-1 table"):
        box = page.locator(part).bounding_box()
        assert box["y"] + box["height"] < 800
    checklist = page.get_by_text("The items of TRIPOD+AI")
    assert not checklist.is_visible()
    page.emulate_media(media="print")
    assert checklist.is_visible()
