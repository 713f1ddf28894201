"""Comments, a second header, totals and means are no patients, and no patient is taken for one."""

import numpy as np
import pandas as pd
import pytest
import xlsxwriter
from builders import read_site, write

from secondsite.notices import keep_notices, kept_exclusions
from secondsite.tables import chunks
from secondsite.tables.reading import read_table, table_of

NUMBERS = ["age", "creat", "label"]


def cohort(rows=60, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": [f"P{number:03}" for number in range(rows)],
            "site": np.repeat(["north", "south", "east"], rows // 3),
            "age": rng.integers(30, 90, rows),
            "creat": rng.lognormal(4.4, 0.4, rows).round(1),
            "grade": rng.choice(["I", "II", "III"], rows),
            "label": rng.integers(0, 2, rows),
        }
    ).astype(object)


def summary(rows, how, **words):
    return pd.DataFrame([words | rows[NUMBERS].astype(float).agg(how).round(2).to_dict()])


def subtotals(rows, how, **words):
    groups = rows.groupby("site", sort=False)
    return [part for site, g in groups for part in (g, summary(g, how, site=site, **words))]


LAYOUTS = {
    "total": lambda t: [t, summary(t, "sum", id="Total")],
    "in Chinese, among the categories": lambda t: [t, summary(t, "sum", grade="合计")],
    "with no word": lambda t: [t, summary(t, "sum")],
    "mean": lambda t: [t, summary(t, "mean", id="Moyenne")],
    "mean with no word": lambda t: [t, summary(t, "mean")],
    "events alone": lambda t: [t, summary(t, "sum", id="Σ").assign(age=None, creat=None)],
    "mixed": lambda t: [t, summary(t, "mean", id=len(t)).assign(label=t.label.sum())],
    "word alone": lambda t: [t, pd.DataFrame({"id": ["Итого"]})],
    "several": lambda t: [t, *(summary(t, how, id=how) for how in ("min", "mean", "std", "max"))],
    "least and greatest": lambda t: [
        t,
        summary(t, "min", id="Min"),
        summary(t, "max", id="Höchst"),
    ],
    "rounded mean": lambda t: [t, pd.DataFrame({"id": ["Total"], "age": round(t.age.mean())})],
    "count of a category": lambda t: [
        t,
        pd.DataFrame({"id": ["Yhteensä"], "grade": (t.grade == "I").sum()}),
    ],
    "comments": lambda t: [
        pd.DataFrame([["#STRING", *"ABCDE"], ["#1", *"11111"]], columns=[*t]),
        t,
    ],
    "on top": lambda t: [summary(t, "sum", id="All"), t],
    "subtotals": lambda t: subtotals(t, "sum"),
    "means of sites": lambda t: subtotals(t, "mean", id="Mittel"),
    "subtotals and total": lambda t: [*subtotals(t, "sum", id="Sub"), summary(t, "sum", id="All")],
    "units": lambda t: [pd.DataFrame({"age": ["years"], "creat": "µmol/L", "label": "0/1"}), t],
    "no units": lambda t: [pd.DataFrame({"age": ["-"], "creat": "-"}), t],
    "Qualtrics": lambda t: [
        pd.DataFrame([{c: f"What is your {c}?" for c in t}, {c: f'{{"Id":"{c}"}}' for c in t}]),
        t,
    ],
}


@pytest.mark.parametrize("form", ["plain", "decimal commas"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_patients_are_read_and_the_rest_is_counted(tmp_path, layout, form):
    clean, path = cohort(), tmp_path / "export.csv"
    whole = pd.concat(LAYOUTS[layout](clean))[clean.columns]
    text = whole.to_csv(index=False, sep="," if form == "plain" else ";")
    path.write_text(text if form == "plain" else text.replace(".", ","), "utf-8")
    with keep_notices():
        assert read_table(path).text("id").to_list() == clean.id.tolist()
        assert sum(one.count for one in kept_exclusions()) == len(whole) - len(clean)


def test_a_frame_with_a_total_gives_the_site_of_a_clean_one(caplog):
    clean = cohort(3000)[NUMBERS].astype(float)
    whole = pd.concat([clean, clean.sum().to_frame().T])
    assert read_site(whole).digest == read_site(clean).digest
    assert "1 row(s) are a total or a mean and no patient" in caplog.text


@pytest.mark.parametrize("computed", [True, False])
def test_the_formulas_of_a_workbook(tmp_path, computed):
    clean = cohort()[NUMBERS]
    with xlsxwriter.Workbook(tmp_path / "export.xlsx") as book:
        sheet = book.add_worksheet()
        for at, row in enumerate([[*NUMBERS, "so far"], *clean.to_numpy().tolist()]):
            sheet.write_row(at, 0, row)
            if at:
                sheet.write_formula(at, 3, f"=SUM(C$2:C{at + 1})", None, clean.label[:at].sum())
        for at, (letter, name) in enumerate(zip("ABC", NUMBERS, strict=True)):
            formula = f"=SUM({letter}2:{letter}61)"
            sheet.write_formula(61, at, formula, None, clean[name].sum() * computed)
    assert read_table(tmp_path / "export.xlsx").numbers("age").tolist() == clean.age.tolist()


PATIENTS = {
    "imputed": lambda t: summary(t, "mean", id="P999", site="east", grade="I").assign(label=0),
    "imputed, with no label": lambda t: summary(t, "mean", id="P999").assign(label=None),
    "codes": lambda t: pd.DataFrame([{"id": "P999", "age": 9999, "creat": 9999, "label": 1}]),
    "an id alone": lambda t: pd.DataFrame({"id": ["P999"]}),
    "placeholders": lambda t: pd.DataFrame([{"id": "P999", "age": "n.d.", "creat": "n.d."}]),
    "called Max": lambda t: summary(t, "max", id="Max", site="east", grade="I"),
    "called Min, with few values": lambda t: pd.DataFrame([{"id": "Min", "age": 33.5, "label": 0}]),
    "an id with #": lambda t: t[:1].assign(id="#1"),
    "a rare grade": lambda t: t[:1].assign(id="unlisted", grade="IV", site=None),
}


@pytest.mark.parametrize("patient", PATIENTS)
def test_an_odd_patient_at_either_end_is_kept(patient):
    clean = cohort()
    odd = PATIENTS[patient](clean)
    for parts in ([clean, odd], [odd, clean]):
        assert len(table_of(pd.concat(parts)[clean.columns], "cohort")) == len(clean) + 1
    whole = pd.concat([clean, odd])
    if patient != "placeholders":
        assert len(table_of(pd.concat([whole, summary(whole, "sum", id="Sum")]), "cohort")) == 61


BODY = [f"{number},{50 + number % 30},{'mf'[number % 2]}" for number in range(300)]
WIDE = ["#Patient,Age in years,Sex", "#STRING,NUMBER,STRING", "#1,1,1"]


@pytest.mark.parametrize("mark", ["", "#"], ids=["plain ids", "ids with #"])
@pytest.mark.parametrize("first", ["id", "#id", "#", "# of record"])
@pytest.mark.parametrize(
    "comments",
    [[], WIDE[:2], ["#a, b, c, d, e, f, g, h, i", '#one,"open', ""], ["## a; note; here"] * 400],
    ids=["none", "as wide", "wider", "many"],
)
def test_comments_are_skipped_and_a_header_or_ids_like_them_are_not(
    tmp_path, comments, first, mark
):
    lines = [*comments, f"{first},age,sex", *(mark + row for row in BODY)]
    table = read_table(write(tmp_path / "export.csv", "\n".join([*lines, ""])))
    assert table.cells.columns == [first, "age", "sex"]
    assert table.lines.tolist() == list(range(len(comments) + 2, len(lines) + 1))


def test_comments_in_chunks_and_in_a_workbook(tmp_path, monkeypatch):
    lines = [*WIDE, "id,age,sex", *BODY]
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1000)
    parts = list(chunks.chunks(write(tmp_path / "export.csv", "\n".join([*lines, ""])), None))
    assert len(parts) > 1
    assert [age for part in parts for age in part.numbers("id")] == list(range(300))
    with xlsxwriter.Workbook(tmp_path / "export.xlsx") as book:
        sheet = book.add_worksheet()
        for at, line in enumerate(lines):
            sheet.write_row(at, 0, line.split(","))
    assert read_table(tmp_path / "export.xlsx").numbers("id").tolist() == list(range(300))
