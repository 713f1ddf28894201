import numpy as np
import polars as pl
import pytest

from secondsite import InputError, validate
from secondsite.sites.predictions.table import grouping


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(40, 11), (30, 0)], [(40, 11, True), (30, 0, True)]),
        (
            [(40, 20), (30, 10), (60, 30)],
            [(40, "withheld", True), (30, "<11", False), (60, 30, True)],
        ),
        ([(40, 20), (10, 0)], [("withheld", "withheld", True), ("withheld", "withheld", False)]),
        (
            [(40, 35), (30, 3), (60, 30)],
            [(40, "withheld", False), (30, "<11", False), (60, 30, True)],
        ),
    ],
)
def test_no_small_count_is_shown_or_can_be_worked_out(sizes, expected, tmp_path):
    labels = np.concatenate([np.arange(patients) < events for patients, events in sizes])
    of_patient = np.repeat(np.arange(len(sizes)), [patients for patients, _ in sizes])
    rows = np.repeat(np.arange(len(labels)), 3)  # counts are of patients, not of rows
    table = pl.DataFrame({"patient": rows, "label": labels[rows], "ward": of_patient[rows]})
    report = validate(table.with_columns(risk=0.3), tmp_path, by="ward", threshold=0.2, resamples=0)
    found = report.metrics["subgroups"]["all"]["ward"]
    assert not any(
        "sensitivity" in g["measures"] for g in found if isinstance(g["with_event"], str)
    )
    assert [(g["patients"], g["with_event"], bool(g["measures"])) for g in found] == expected


def test_numbers_are_cut_into_round_bands():
    ages = pl.Series("age", [*range(18, 96), None])
    bands = grouping(ages, np.arange(79))
    assert bands.names == ("under 40", "40 to under 60", "60 to under 80", "80 and over", "missing")
    assert np.bincount(bands.of_row).tolist() == [22, 20, 20, 16, 1]


def test_few_numbers_are_categories_and_many_words_are_refused():
    sexes = grouping(pl.Series([1.0, 0.0, None, 1.0]), np.arange(4))
    assert [sexes.names[index] for index in sexes.of_row] == ["1", "0", "missing", "1"]
    with pytest.raises(InputError, match="limit is 50"):
        grouping(pl.Series("name", [f"n{i}" for i in range(51)]), np.arange(51))
