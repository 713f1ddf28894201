import re

import pytest
from manual import ROOT, blocks, follow

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
MANUAL = [*ROOT.glob("docs/guides/*.md"), *ROOT.glob("docs/reference/*.md")]
WITH_PYTHON = [p for p in MANUAL if any(b[0] == "python" for b in blocks(p))]


@pytest.mark.parametrize("page", sorted(WITH_PYTHON), ids=lambda page: page.name)
@pytest.mark.usefixtures("undrawn", "rough_fisher", "large_batches", "few_paths")
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
