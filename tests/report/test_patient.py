"""The page of one patient, read as a clinician would and held against the commands' own numbers."""

import html
import re
from datetime import datetime, timedelta

import numpy as np
import polars as pl
import pytest
import shortcuts
import truth
from hypothesis import given
from hypothesis import strategies as st

import secondsite
from secondsite.report import patient

STAYS, STEPS = 80, 8
DRUG = "<i>noradrenaline"


def table():
    """Dated stays with a dose, a treatment in words, and more variables than a page lists."""
    rng, rows = np.random.default_rng(0), STAYS * STEPS
    stay, step = np.divmod(np.arange(rows), STEPS)
    ill, start = stay % 2, datetime(2024, 1, 31, 9)
    columns = {
        "id": stay + 1,
        "time": [start + timedelta(hours=int(hour)) for hour in step],
        "shock": [start + timedelta(hours=9) if one else None for one in ill],
        "MAP": (85 - 20 * ill + rng.normal(0, 4, rows)).round(),
        "risk": rng.normal(5, 1, rows).round(1),
        DRUG: rng.choice([0, 4, 8], rows),
        "oxygen": rng.choice(["Air", "Mask", "Tube"], rows),
    }
    tests = {f"test {at}": rng.normal(size=rows).round(1) for at in range(15)}
    return pl.DataFrame(columns | tests)


def site(rows):
    return secondsite.describe_site(
        rows,
        treatments=[DRUG, "oxygen"],
        horizon="6h",
        columns={"event_time": "shock"},
        units={"MAP": "mmHg", DRUG: "mcg/min"},
    )


@pytest.fixture(scope="module")
def twin(shared):
    def train(folder):
        with shortcuts.few_paths(), shortcuts.rough_fisher(), shortcuts.large_batches():
            fitted = secondsite.Twin(epochs=1, threshold=0.25).fit(site(table()))
        fitted.save(path := folder / "twin.safetensors")
        return path

    return shared("patient-twin", train)


ONE = table().filter(id=2)
PLAN = pl.DataFrame({"step": [1, 2, 3], DRUG: [8, 8, 0], "oxygen": "mask"})


def read(twin, folder, rows=ONE, **options):
    """Return the text of the page of the stay 2, and the forecast."""
    options = {"steps": 3, "at": "2024-01-31 13:00", "chart": 2, "paths": 10} | options
    found = secondsite.forecast(twin, site(rows), folder / "forecast.csv", **options)
    return text_of(found), found.forecast


def text_of(found):
    page = found.chart.read_text()
    assert "<i>" not in page
    text = re.sub(r"(?s)<head.*</head>|<[^>]*>", " ", page)
    return " ".join(html.unescape(text).split())


def stated(text, pattern):
    return float(re.search(pattern, text)[1].replace("−", "-"))


def test_a_what_if_names_the_drug_dose_outcome_horizon_and_comparison(twin, tmp_path, undrawn):
    text, found = read(twin, tmp_path, plan=PLAN, against=PLAN.with_columns(pl.lit(0).alias(DRUG)))
    assert (
        f"The plan is {DRUG} at 8 mcg/min for 2 hours, then no {DRUG} for 1 hour; oxygen "
        f"“Mask” for 3 hours. It is compared with no {DRUG} for 3 hours; oxygen “Mask” for 3 hours."
    ) in text
    risk = secondsite.predict(twin, site(ONE)).predictions["risk"][4]
    now = stated(text, r"At 2024-01-31 13:00, the risk of “shock” within 6 hours is ([\d.]+)%")
    assert now == pytest.approx(100 * risk, abs=0.5)
    assert f"{'above' if risk >= 0.25 else 'below'} the alarm threshold of 25%" in text
    last = found.filter(variable="MAP", step=3).row(0, named=True)
    both = re.search(r"MAP ([\d.]+) mmHg \(90% interval [^)]*\) ([\d.]+) mmHg", text).groups()
    expected = last["mean"], last["mean"] - last["difference"]
    assert tuple(map(float, both)) == pytest.approx(expected, abs=0.5)
    assert f"MAP {ONE['MAP'][4]:g} mmHg at 2024-01-31 13:00" in text
    assert f"risk {ONE['risk'][4]:g} at 2024" in text, "a unit that is not known is not guessed"
    assert "the 15 of 17 that move the risk most" in text
    assert "o hidden confounding" in text


def test_a_driver_s_other_risk_is_the_one_without_that_variable(skilled, tmp_path, undrawn):
    rows = truth.cohort(truth.NORTH, 1, 0)[1].records("north").head(6).with_columns(HR=125.0)
    own = secondsite.describe_site(rows, units={"HR": "/min"})  # which the twin does not know
    text = text_of(
        secondsite.forecast(skilled, own, tmp_path / "f.csv", steps=1, chart=rows["id"][0])
    )
    without = secondsite.predict(skilled, rows.drop("HR")).predictions["risk"][-1]
    said = stated(
        text, r"Raised by HR \(latest: 125/min at hour 6\)\. Without it, [a-z ]*([\d.]+)%"
    )
    assert said == pytest.approx(100 * without, abs=0.05 if without < 0.099 else 0.5)
    assert "ifference" not in text


def test_what_follows_the_origin_changes_no_word_of_a_what_if(twin, tmp_path, undrawn):
    whole, _ = read(twin, tmp_path, plan=PLAN)
    assert (
        read(twin, tmp_path, ONE.head(5), plan=PLAN)[0].split("Notices")[0]
        == whole.split("Notices")[0]
    )


def test_a_counterfactual_is_compared_with_the_care_given(twin, tmp_path, undrawn):
    plan = pl.DataFrame({"step": [1, 2, 3], DRUG: [4, 900, 4]})
    times = ["2024-01-31 11:00", "2024-01-31 15:00"]
    text, _ = read(twin, tmp_path, plan=plan, counterfactual=True, at=times)
    first, second = text.split("Summary")[1:]
    assert "It is compared with the care given." in first
    assert "This care is rare after 1 hour" in first
    assert ("The record ends at 2024-01-31 16:00" in second) > ("The record ends at" in first)


@given(st.lists(st.integers(-(10**7), 10**7), min_size=3, max_size=3), st.integers(-8, 0))
def test_a_difference_is_clear_only_if_its_printed_interval_leaves_out_zero(ends, power):
    low, size, high = (end * 10.0**power for end in sorted(ends))
    row = {"difference": size, "difference_lower": low, "difference_upper": high}
    words = str(patient.difference_words(row, "mmHg"))
    if low == high == 0:
        assert words == "no difference"
        return
    printed = re.search(r"interval (\S+) to ([^ )]+)", words.replace("−", "-").replace(",", ""))
    ends = [float(end) for end in printed.groups()]
    assert ends == pytest.approx([low, high], abs=0.051 * max(-low, high))
    assert (
        words.startswith("no clear difference") == (low <= 0 <= high) == (ends[0] <= 0 <= ends[1])
    )
    assert ("mmHg higher" in words, "mmHg lower" in words) == (low > 0, high < 0)


def test_the_page_fits_a_phone_and_paper(twin, browser, tmp_path, monkeypatch):
    monkeypatch.setattr(patient, "MOST_CHARTED", 2)
    read(twin, tmp_path, plan=PLAN)
    page = browser.new_page(offline=True)
    page.goto((tmp_path / "forecast-chart.html").as_uri())
    for width, media in ((340, "screen"), (670, "print")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        drawn = page.evaluate("[...document.images].map(i => i.naturalWidth && i.clientWidth)")
        assert len(drawn) == 5
        assert min(drawn) >= 300
