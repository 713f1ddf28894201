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
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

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
    pruner = clone(kind(FrozenEstimator(head), **ONE_SETTING[kind]))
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
    pruner = kind(LogisticRegression(), **ONE_SETTING[kind])
    order = np.argsort(y)  # plain folds get one class
    found, expected = (
        cross_val_score(pruner, Z[order], y[order], cv=cv, scoring=scoring, error_score="raise")
        for cv in (3, StratifiedKFold(3))
    )
    np.testing.assert_array_equal(found, expected)


def test_cross_validation_finds_nothing_in_noise(kind):
    rng = np.random.default_rng(0)
    noise, labels = rng.normal(size=(300, 400)), rng.integers(2, size=300)
    fitted = LogisticRegression().fit(noise, labels)

    def auroc(head):
        pruner = kind(head, **ONE_SETTING[kind])
        return cross_val_score(pruner, noise, labels, cv=3, scoring="roc_auc").mean()

    assert auroc(LogisticRegression()) == auroc(fitted) == pytest.approx(0.5, abs=0.08)
    with pytest.warns(UserWarning, match="far too high"):
        leaked = auroc((fitted.coef_, fitted.intercept_))
    assert leaked > 0.9 or kind is L1Pruner  # which uses none of the head's weights


@pytest.mark.parametrize("task", ["binary", "classes", "labels"])
def test_an_unfitted_head_is_fitted_to_the_training_rows(kind, task):
    Z, y, _ = classifier(task, 200, 12)
    fits = [LogisticRegression().fit(Z, column) for column in y.reshape(200, -1).T]
    trained = np.vstack([fit.coef_ for fit in fits]), np.hstack([fit.intercept_ for fit in fits])
    unfitted = LogisticRegression()
    found, expected = (kind(head, **ONE_SETTING[kind]).fit(Z, y) for head in (unfitted, trained))
    np.testing.assert_allclose(found.predict_proba(Z), expected.predict_proba(Z))
    assert not hasattr(unfitted, "coef_")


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
        ({"head": DecisionTreeClassifier()}, "Give a linear classifier"),
        ({"head": DecisionTreeClassifier().fit(Z, y)}, "pass a function"),
        ({"head": LinearRegression()}, "no classifier"),
        ({"head": LogisticRegression(), "y": y * 0}, "cannot be fitted"),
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
