"""Table 1 by site is right, and no hidden count follows from it and the rest of the report."""

import csv

import numpy as np
import polars as pl
import pytest
from builders import cohort
from scipy.optimize import linprog

import secondsite
from secondsite.experiments.validation import validate_predictions
from secondsite.report.participants import cohort_section, participants_in
from secondsite.sites.predictions.columns import Columns
from secondsite.sites.predictions.reading import read_predictions
from secondsite.tables.reading import table_of

pytestmark = pytest.mark.usefixtures("undrawn")


def table(run, name="table_1_by_site"):
    text = (run.folder / "tables" / f"{name}.csv").read_text("utf-8-sig")
    header, *rows = csv.reader(text.splitlines())
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def number(cell):
    text = str(cell).replace(",", "").partition(" ")[0]
    return int(text) if text.isdigit() else None


def site(name, patients, events, **wards):
    rng = np.random.default_rng(patients)
    ward = np.repeat(list(wards) or ["x"], list(wards.values()) or [patients])
    label = (rng.permutation(patients) < events).astype(int)
    return pl.DataFrame({"site": name, "label": label, "risk": rng.random(patients), "ward": ward})


def test_each_column_describes_all_the_patients_of_its_site(tmp_path):
    rows = cohort(2400, 3)
    inside, outside = rows.filter(pl.col("site") != "h002"), rows.filter(site="h002")
    found = table(secondsite.train_regression(inside, tmp_path, external=outside, resamples=0))
    assert list(found["Among the"].values()) == [*["development sites"] * 2, "external sites"]
    for column, name in zip(found["Patients"], ("h000", "h001", "h002"), strict=True):
        own = rows.filter(site=name)
        assert number(found["Patients"][column]) == len(own)
        events = own["label"].sum()
        assert found["With the event"][column] == f"{events} ({events / len(own):.1%})"
        assert number(found["smoker: 1"][column]) == own["smoker"].sum()
        assert float(found["age"][column].split()[0]) == pytest.approx(own["age"].median(), 1e-3)


def test_the_rest_of_many_sites_share_a_column(tmp_path):
    rows = pl.concat([site(f"h{n}", 60 + n, 25) for n in range(15)] + [site("tiny", 4, 1)])
    found = table(secondsite.validate(rows, tmp_path, resamples=0))
    assert list(found["Patients"]) == [*(f"h{n}" for n in range(14, 5, -1)), "7 other sites"]
    assert sum(map(number, found["Patients"].values())) == len(rows)
    assert sum(map(number, found["With the event"].values())) == rows["label"].sum()


def test_what_the_counts_and_subgroups_hide_stays_hidden(tmp_path):
    sites = [
        site("tiny", 4, 2),
        site("next", 100, 40, x=50, y=50),
        site("few", 200, 7, x=3, y=97, z=100),
        site("fourth", 300, 90, x=100, y=100, z=100),
        site("large", 900, 400, x=300, y=300, z=300),
    ]
    run = secondsite.validate(pl.concat(sites), tmp_path, by="ward", resamples=0)
    found = table(run)
    assert found["Patients"] == {
        "few": "200",
        "fourth": "300",
        "large": "900",
        "2 other sites": "104",
    }
    assert found["With the event"]["few"] == found["ward: x"]["few"] == "<11"
    assert number(found["With the event"]["2 other sites"]) is None
    for name in ("few", "fourth", "large"):
        (events,) = run.metrics["counts"][name]["patients_with_event"]
        assert number(found["With the event"][name]) == number(events)
        for group in run.metrics["subgroups"][name]["ward"]:
            assert number(found[f"ward: {group['name']}"][name]) == number(group["patients"])


def test_a_site_less_its_test_part_is_no_small_count(tmp_path):
    rows = cohort(1800, 3).with_columns(at=pl.int_range(pl.len()).over("site"))
    split = pl.col("at").mod(4).replace_strict({0: "test", 1: "tune", 2: "train", 3: "train"})
    first = ((pl.col("at") % 8 == 0) | (pl.col("at") < 4)).cast(int)  # three are not in the test
    label = pl.when(site="h000").then(first).otherwise("label")
    rows = rows.with_columns(split=split, label=label).drop("at")
    run = secondsite.train_regression(rows, tmp_path, resamples=0)
    assert number(run.metrics["counts"]["h000"]["patients_with_event"][0])
    events = table(run)["With the event"]
    assert events["h000"] == "withheld"
    assert [number(cell) for cell in events.values()].count(None) == 2


def both_tables(counts, roles):
    """Return both tables for (wards, sites) counts of a variable that forms no subgroups."""
    wards = [f"w{n}" for n in range(len(counts))]
    rows = pl.concat(
        site(name, int(own.sum()), own.sum() // 2, **dict(zip(wards, own, strict=True)))
        for name, own in zip(roles, counts.T, strict=True)
    )
    plain, with_ward = (
        read_predictions(table_of(rows, "rows"), Columns(by=by), None) for by in ([], ["ward"])
    )
    validation = validate_predictions(plain, roles, (), 0, 11)
    tables = cohort_section(validation, participants_in(with_ward, validation)).tables[1:3]
    return [{r[0]: dict(zip(t.header[1:], r[1:], strict=True)) for r in t.rows} for t in tables]


@pytest.mark.parametrize("seed", range(12))
def test_linear_programming_finds_no_hidden_count(seed):
    """A reader who solves both tables together is left with several values for each hidden cell."""
    rng, names = np.random.default_rng(seed), list("abcde")
    counts = rng.choice([0, 1, 4, 10, 12, 30, 60, 80], (4, 5))
    counts[0] += 50
    external = np.arange(5) >= (3 if seed % 2 else 0)
    roles = {n: "external" if e else "internal test" for n, e in zip(names, external, strict=True)}
    whole, by_site = both_tables(counts, roles)
    listed = [f"ward: w{n}" if f"ward: w{n}" in whole else None for n in range(4)]
    cells = np.array([list(by_site[row].values()) if row else ["withheld"] * 5 for row in listed])
    bounds = [{"<11": (1, 10), "withheld": (0, None)}.get(c, (number(c),) * 2) for c in cells.flat]
    sums = [np.outer(np.ones(4), np.arange(5) == at) for at in range(5)]
    totals = {"All": np.ones(5), "External sites": external, "Internal tests": ~external}
    for at, row in enumerate(listed):
        shown = [mask for name, mask in totals.items() if row and number(whole[row].get(name))]
        sums += [np.outer(np.arange(4) == at, mask) for mask in shown]
    equations = np.reshape(sums, (len(sums), -1)).astype(float)
    known = {"A_eq": equations, "b_eq": equations @ counts.ravel(), "bounds": bounds}
    assert all(number(c) in (None, n) for c, n in zip(cells.flat, counts.flat, strict=True))
    for at in np.flatnonzero((counts > 0) & (counts < 11)):
        assert number(cells.flat[at]) is None
        least, most = (sign * linprog(sign * np.eye(20)[at], **known).fun for sign in (1, -1))
        assert most - least > 0.99


def test_several_rows_of_a_patient_are_not_called_patients(tmp_path):
    rows = cohort(600, 2).with_columns(patient=pl.int_range(pl.len()).over("site") // 2)
    run = secondsite.train_regression(rows.with_row_index("id"), tmp_path, resamples=0)
    assert table(run, "table_1")["Rows"]["All"] == "600"
    units = {step["what"]: step["unit"] for step in run.metrics["flow"]}
    assert (units["Read"], units["Scored"]) == ("row", "patient")
