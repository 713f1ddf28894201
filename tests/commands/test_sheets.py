"""`sheet` chooses a sheet of a workbook in every command, and is refused where it cannot apply."""

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from builders import read_site, write
from PIL import Image

import secondsite
from secondsite import InputError, describe_site

RNG = np.random.default_rng(0)
COHORT = pl.DataFrame(
    {
        "id": [f"P{number}" for number in range(200)],
        "age": RNG.integers(30, 90, 200),
        "creat": RNG.normal(80, 9, 200).round(1),
        "label": RNG.integers(0, 2, 200),
    }
)


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path) as book:
        notes = book.add_worksheet("Notes")
        notes.write_column(0, 0, ["Exported in May", "Ages are in years"])
        notes.write_formula(2, 0, "=1/0", None, "#DIV/0!")
        for name, frame in sheets.items():
            frame.write_excel(book, name)
    return path


@pytest.fixture
def book(tmp_path):
    return workbook(tmp_path / "export.xlsx", Patients=COHORT)


def test_the_refusal_lists_the_sheets(book):
    with pytest.raises(InputError, match=r"'Notes', 'Patients'.*sheet = .Patients"):
        read_site(book)
    with pytest.raises(InputError, match=r"no sheet 'Cases'.*'Notes', 'Patients'"):
        secondsite.inspect(book, sheet="Cases")


def test_every_way_to_name_a_site(book, tmp_path):
    plain = write(tmp_path / "plain.toml", 'data = "export.xlsx"')
    chosen = write(tmp_path / "chosen.toml", 'data = "export.xlsx"\nsheet = "patients"')
    assert read_site(chosen).digest == read_site(COHORT).digest
    for site in (book, plain, describe_site(book), {"north": book}):
        (read,) = secondsite.inspect(site, sheet="Patients").sites.values()
        assert read.ids.sort().equals(COHORT["id"].sort())
    assert 'sheet = "Patients"' in secondsite.describe(book, sheet="Patients")


def test_training_predicting_and_validating(book, tmp_path, cli, undrawn):
    run = secondsite.train("regression", book, sheet="Patients", resamples=0)
    risks = secondsite.predict(run, book, sheet="Patients").predictions
    assert risks["risk"].equals(secondsite.predict(run, COHORT).predictions["risk"])
    table = workbook(tmp_path / "risks.xlsx", Risks=risks.select("id", "label", "risk"))
    cli("validate", table, "--sheet", "Risks", "--resamples", 0, "--out", tmp_path / "report")
    assert len(secondsite.recalibrate(table, sheet="Risks", resamples=0).predictions) == 200


def test_the_tables_of_a_site_may_be_sheets_of_one_workbook(tmp_path):
    values, outcomes = COHORT.drop("label"), COHORT.select("id", "label")
    book = workbook(tmp_path / "export.xlsx", Values=values, Outcomes=outcomes)
    site = describe_site(book, outcomes=book, sheet={"data": "Values", "outcomes": "Outcomes"})
    assert read_site(site).digest == read_site(describe_site(values, outcomes=outcomes)).digest
    with pytest.raises(InputError, match=r'sheet = { data = "", outcomes = "" }'):
        read_site(describe_site(book, outcomes=book, sheet="Values"))


def test_a_sheet_of_what_is_no_workbook(tmp_path):
    COHORT.write_csv(path := tmp_path / "export.csv")
    with pytest.raises(InputError, match="applies to nothing"):
        secondsite.train("regression", path, sheet="Patients")
    for data in (path, COHORT):
        with pytest.raises(InputError, match="not an Excel workbook"):
            read_site(describe_site(data, sheet="Patients"))


def test_the_labels_of_photographs(tmp_path):
    names = [f"eye{number}.png" for number in range(8)]
    for name in names:
        Image.fromarray(RNG.integers(0, 255, (64, 64, 3), np.uint8)).save(tmp_path / name)
    labels = pl.DataFrame({"image": [*names, "Total"], "label": [*[0, 1] * 4, 4]})
    workbook(tmp_path / "labels.xlsx", Grades=labels)
    (read,) = secondsite.inspect(tmp_path, sheet="Grades", out=tmp_path / "out").sites.values()
    assert read.label_matrix.ravel().tolist() == [0, 1] * 4
