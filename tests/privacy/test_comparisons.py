"""Try to read the outcomes of the few patients for whom only some of the models have a risk."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

import secondsite
from secondsite.experiments.validation import validate_predictions
from secondsite.sites.predictions.columns import Columns
from secondsite.sites.predictions.reading import read_predictions
from secondsite.tables.reading import table_of

pytestmark = pytest.mark.usefixtures("undrawn")
RANDOM = np.random.default_rng(0)
ROWS = pl.DataFrame(
    {
        "site": np.repeat(["a", "b"], 300),
        "id": range(600),
        "label": np.arange(600) % 2,
        **{name: RANDOM.uniform(0.1, 0.9, 600) for name in ("risk", "x", "y")},
    }
)
ID = pl.col("id")


def compared(rows, **lacking):
    rows = rows.with_columns(
        pl.when(~mask).then(name).alias(name) for name, mask in lacking.items()
    )
    return secondsite.validate(rows, against_risk=["x", "y"], threshold=0.5, resamples=20)


def exact(comparison):
    """The measures that are given to more than three decimals, and so may be exact fractions."""
    values = ((key, m["value"]) for part in comparison.values() for key, m in part.items())
    return {key for key, value in values if value is not None and value != round(value, 3)}


def drawn(report):
    (section,) = (s for s in report.excerpts if s.title == "Comparison")
    return "There are no curves of" not in section.text[0], len(section.figures)


def test_a_few_rows_without_a_risk_follow_from_no_measure():
    report = compared(ROWS, x=ID < 3)
    x, y = report.metrics["against"].values()
    assert not exact(x["comparisons"]["a"]) | exact(x["overall_comparison"])
    assert not exact(x["assessed_comparison"])
    assert x["comparisons"]["a"]["difference"]["auroc"]["lower"] is not None
    assert "sensitivity" in exact(x["comparisons"]["b"]) & exact(y["overall_comparison"])


def test_the_curves_beside_a_few_rows_without_a_risk_tell_no_count():
    rows = table_of(ROWS.with_columns(x=pl.when(ID >= 3).then("x")), "rows")
    names = "risk", "x", "y"
    first, *others = (read_predictions(rows, Columns(risk=name), None) for name in names)
    found = validate_predictions(first, {}, (), 0, 11, others, names).side_by_side
    curves = {name: each["event"] for name, each in found.curves.items()}
    for name, each in curves.items():
        false, true = each.roc
        np.testing.assert_allclose(each.roc, np.round(each.roc, 2), atol=1e-12)
        area = roc_auc_score(*ROWS[3:]["label", name])
        assert np.trapezoid(true, false) == pytest.approx(area, abs=0.005)
        assert not np.size(each.calibration.groups)
    assert curves["x"].decision is None
    assert curves["y"].decision.everyone[-50] == pytest.approx(0)  # half of all 600 have the event


def test_many_rows_without_a_risk_hide_nothing():
    report = compared(ROWS, x=ID < 70)
    assert "sensitivity" in exact(report.metrics["overall_comparison"])
    assert drawn(report) == (True, 3)


def test_two_models_that_lack_nearly_the_same_rows_cannot_be_subtracted():
    for each in compared(ROWS, x=ID < 70, y=ID < 72).metrics["against"].values():
        assert not exact(each["comparisons"]["a"]) | exact(each["overall_comparison"])


def test_a_model_with_risks_for_few_patients_has_no_measures():
    report = compared(ROWS, x=ID >= 8)
    found = report.metrics["overall_comparison"]
    assert all(m["value"] is None for part in found.values() for m in part.values())
    assert "and x on the rows that both predict is withheld" in " ".join(report.summary)
    assert drawn(report) == (False, 3)


def test_a_site_that_one_model_lacks_does_not_give_anothers_few_events():
    few = ROWS.with_columns(label=pl.when(site="a").then((ID < 5).cast(int)).otherwise("label"))
    assert not exact(compared(few, x=pl.col("site") == "b").metrics["overall_comparison"])


def test_external_sites_with_few_events_together_have_no_curves():
    rows = ROWS.with_columns(
        site=pl.when(ID >= 450).then(pl.lit("c")).otherwise("site"),
        label=pl.when(ID >= 300).then((ID % 50 == 0).cast(int)).otherwise("label"),
    )
    report = secondsite.validate(rows, against_risk="x", internal="a", threshold=0.5, resamples=20)
    assert not exact(report.metrics["assessed_comparison"])
    assert drawn(report) == (False, 0)
