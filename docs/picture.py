"""Draw the README's picture, docs/report.png, from the run folder of `secondsite demo`.

picture.py [DEMO]   needs `chromium` on the PATH.
"""

import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

# The summary, with the external site's calibration beside it.
EXCERPT = """() => {
  const named = title => [...document.querySelectorAll("section")]
      .find(section => section.querySelector("h2").textContent.endsWith(title));
  const left = document.createElement("div"), right = document.createElement("div");
  left.append(document.querySelector("header"), named("Summary"));
  right.append(named("Calibration").querySelector("figure"));
  document.body.replaceChildren(left, right);
  document.body.style.cssText = "display: grid; grid-template-columns: 8fr 4fr; gap: 2rem;" +
      "align-items: center; max-width: none; padding: 1rem 2rem; border: 1px solid #dde2e8";
}"""

report = Path(sys.argv[1] if len(sys.argv) > 1 else "demo", "report.html").resolve()
with sync_playwright() as playwright:
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
    page = browser.new_page(viewport={"width": 1400, "height": 600})
    page.goto(report.as_uri())
    page.evaluate(EXCERPT)
    page.locator("body").screenshot(path=Path(__file__).with_name("report.png"))
