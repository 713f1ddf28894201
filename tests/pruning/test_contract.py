"""What every pruner promises."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from builders import classifier
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline

from secondsite import GreedyFeaturePruner, InputError, L1Pruner, MagnitudePruner

ONE_SETTING = {
    GreedyFeaturePruner: {"group_size": 2, "min_keep": 0.2},
    MagnitudePruner: {"keep": 0.5},
    L1Pruner: {"penalty": 0.2},
}
pytestmark = pytest.mark.parametrize("kind", ONE_SETTING)
Z, y, HEAD = classifier("binary", 300, 12)
NAMES = [f"f{index}" for index in range(12)]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_it_is_a_selector_for_pipelines_and_frames(kind, frame):
    table, words = frame(dict(zip(NAMES, Z.T, strict=True))), np.array(["ill", "well"])[y]
    head = LogisticRegression().fit(table[:40], words[:40])  # on all rows it would need no pruning
    pruner = clone(kind(head, **ONE_SETTING[kind]))
    with pytest.raises(NotFittedError):
        pruner.predict(table)
    pipeline = make_pipeline(pruner, LogisticRegression()).fit(table, words)
    assert 0 < pruner.support_.sum() < 12
    assert pruner.scores_.shape == (12,)
    assert (
        pipeline[:-1].get_feature_names_out().tolist() == np.array(NAMES)[pruner.support_].tolist()
    )
    np.testing.assert_array_equal(pruner.transform(table), Z[:, pruner.get_support()])
    logits = pruner.head_(Z * pruner.support_)[:, 0]
    np.testing.assert_array_equal(pruner.predict(table), np.where(logits > 0, "well", "ill"))
    with pytest.raises(InputError, match="same order"):
        pruner.predict(table[NAMES[::-1]])


@pytest.mark.parametrize("task", ["binary", "two classes", "classes", "labels"])
def test_predictions_use_the_kept_features_and_the_refit_calibrates_them(kind, task):
    Z, y, head = classifier(task, 3000, 12)
    fitted, plain = (
        kind(head, refit=refit).fit(Z[:1500], y[:1500], validation=(Z[1500:], y[1500:]))
        for refit in (True, False)
    )
    risks = fitted.predict_proba(Z[1500:])
    np.testing.assert_allclose(fitted.predict_proba(np.where(fitted.support_, Z, 9)[1500:]), risks)
    observed = y[1500:] if task == "labels" else np.eye(risks.shape[1])[y[1500:]]
    np.testing.assert_allclose(risks.mean(0), observed.mean(0), atol=1e-5)
    before = plain.predict_proba(Z[1500:])
    assert log_loss(observed.ravel(), risks.ravel()) < log_loss(observed.ravel(), before.ravel())


@pytest.mark.parametrize("scoring", [None, "roc_auc", "neg_log_loss"])
def test_cross_validation_stratifies_its_folds(kind, scoring):
    pruner, order = kind(HEAD, **ONE_SETTING[kind]), np.argsort(y)  # plain folds get one class
    found, expected = (
        cross_val_score(pruner, Z[order], y[order], cv=cv, scoring=scoring, error_score="raise")
        for cv in (3, StratifiedKFold(3))
    )
    np.testing.assert_array_equal(found, expected)


def changed(array, value):
    array = array.astype(type(value))
    array[(7, 3)[: array.ndim]] = value
    return array


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"Z": changed(Z, np.nan)}, "nan at row 7, column 3"),
        ({"Z": changed(Z, np.inf)}, "inf at row 7"),
        ({"Z": Z[:, 0]}, "shape"),
        ({"Z": changed(Z, "x")}, "table of numbers"),
        ({"Z": Z[:, :11]}, "takes 12 features, but the data has 11"),
        ({"head": (HEAD[0].T, HEAD[1])}, "transposed"),
        ({"head": (HEAD[0], [0, 0])}, "2 biases"),
        ({"head": (HEAD[0] * np.nan, HEAD[1])}, "NaN"),
        ({"head": LogisticRegression()}, "Fit it first"),
        ({"head": HEAD[0]}, r"Give \(weight, bias\)"),
        ({"y": changed(y, 2)}, "hold 2, outside the head's classes"),
        ({"y": changed(y, np.nan)}, "hold nan"),
        ({"y": changed(y, "x")}, "outside the head's classes"),
        ({"y": pd.Series([None, *y[1:]], dtype="boolean")}, "outside the head's classes"),
        ({"y": y[1:]}, "shape"),
        ({"y": y * 0}, "training labels hold one class only"),
        ({"validation": (Z, y * 0)}, "tune labels hold one class only"),
        ({"validation": (Z[:, :5], y)}, "tune features differ"),
        ({"validation": Z}, "validation must be"),
        ({"validation": None}, "needs tune data"),
    ],
)
def test_bad_input_gets_a_clear_error(kind, fault, message):
    given = {"Z": Z, "y": y, "head": HEAD, "validation": (Z, y)} | fault
    with pytest.raises(InputError, match=message):
        kind(given["head"]).fit(given["Z"], given["y"], given["validation"])


def test_it_imports_no_torch(kind):
    script = (
        "import sys, secondsite\n"
        f"pruner = secondsite.{kind.__name__}(([[1.0]], [0]), **{ONE_SETTING[kind]})\n"
        "pruner.fit([[0], [2], [1], [3]], [0, 0, 1, 1]); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
