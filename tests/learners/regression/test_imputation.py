"""The default imputation, against simulated truths."""

import numpy as np
import polars as pl
import pytest
from scipy.special import expit
from sklearn.metrics import log_loss

import secondsite
from secondsite import InputError, Regression
from secondsite.learners.regression.imputation import Imputer

pytestmark = pytest.mark.filterwarnings("ignore:`X` has")


def patients(count, seed, blank=0.0):
    """Urea follows creatinine, and so does the stage."""
    rng = np.random.default_rng(seed)
    creat = rng.normal(size=count)
    rows = pl.DataFrame(
        {
            "creat": 100 + 20 * creat,
            "urea": 8 + 2 * (0.8 * creat + 0.6 * rng.normal(size=count)),
            "stage": np.where(creat + rng.normal(size=count) > 0.5, "late", "early"),
            "age": rng.normal(60, 10, count),
        }
    )
    rows = rows.with_columns(
        pl.when(pl.Series(rng.random(count) >= blank)).then(name) for name in rows.columns
    )
    return rows, (rng.random(count) < expit(1.5 * creat - 1)).astype(int)


@pytest.mark.parametrize("blank", [0, 0.3])
def test_it_learns_the_true_regression_of_a_predictor_on_another(blank):
    imputer = Regression().fit(*patients(4000, 0, blank)).model_.imputer
    rows = np.full((2, len(imputer.names)), np.nan)
    rows[:, imputer.names.index("urea")] = 6, 10
    filled = dict(zip(imputer.names, imputer.filled(rows).T, strict=True))
    assert filled["creat"] == pytest.approx([84, 116], abs=1.5)
    assert filled["age"] == pytest.approx([60, 60], abs=1)
    assert filled["stage=late"] + filled["stage=early"] == pytest.approx([1, 1], abs=0.03)
    assert filled["stage=late"] == pytest.approx([0.15, 0.57], abs=0.05)


@pytest.mark.parametrize("blank", [0, 0.3])
def test_it_beats_the_median_and_needs_no_other_patient(blank, monkeypatch, tmp_path):
    (x, y), (new, outcomes) = patients(1000, 0, blank), patients(3000, 1, 0.4)
    Regression().fit(x, y).save(path := tmp_path / "model.safetensors")
    risks = (loaded := secondsite.load(path)).predict_proba(new)
    alone = [loaded.predict_proba(new[[at]])[0] for at in range(20)]
    np.testing.assert_allclose(alone, risks[:20], atol=1e-12)
    monkeypatch.setattr("secondsite.learners.regression.fit.MOST_IMPUTED", 0)
    medians = Regression().fit(x, y).predict_proba(new)
    assert log_loss(outcomes, risks) < log_loss(outcomes, medians) - 0.005


def test_multiple_imputation_recovers_a_coefficient_and_widens_its_error():
    (x, y), settings = patients(1500, 0), {"formula": "creat + age", "penalty": 0}
    whole = Regression(**settings).fit(x, y).model_
    lost = pl.Series(np.random.default_rng(1).random(1500) < np.where(y, 0.2, 0.6))
    blank = x.with_columns(pl.when(~lost).then("creat"))
    pooled = Regression(**settings, imputations=10).fit(blank, y).model_
    assert pooled.coefficients == pytest.approx(whole.coefficients, rel=0.1, abs=0.005)
    assert 1.05 < pooled.errors[1] / whole.errors[1] < 1.6
    assert 0.1 < pooled.inference.missing_information[1] < 0.6
    assert pooled.total is None


def test_a_correlation_does_not_tell_the_value_of_the_one_patient_behind_it():
    def stored(value):
        (x, y), row = patients(120, 0), pl.int_range(120)
        creat = pl.when(row == 9).then(value).when(row > 9).then("creat")
        imputer = (
            Regression().fit(x.with_columns(creat=creat, dialysis=1 * (row < 10)), y).model_.imputer
        )
        return imputer.correlations[imputer.names.index("creat")][imputer.names.index("dialysis")]

    assert stored(70.0) == pytest.approx(stored(130.0), abs=0.02)


def test_what_needs_a_cohort_is_refused_for_stays(hospitals):
    for settings in ({"formula": "HR"}, {"imputations": 5}):
        with pytest.raises(InputError, match="is for a cohort"):
            Regression(**settings).fit(hospitals[0])


@pytest.mark.parametrize("matrix", [((1, 2), (2, 1)), ((1, 0.5), (0, 1)), ((1,), (1,))])
def test_a_matrix_that_is_no_correlation_is_refused(matrix):
    with pytest.raises(ValueError, match="imputation model"):
        Imputer(("a", "b"), (0, 0), (1, 1), matrix, (0, 0), (1, 1))
