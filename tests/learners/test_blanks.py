"""Rows with what a model has not learned from, and sites that lack what it rests on."""

import numpy as np
import onnxruntime
import polars as pl
import pytest
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

import secondsite
from secondsite import InputError

pytestmark = pytest.mark.usefixtures("rough_fisher", "large_batches")
LEARNERS = {
    "regression": secondsite.Regression,
    "trees": secondsite.Trees,
    "twin": lambda: secondsite.Twin(epochs=15, width=8, state=4, memory=4),
    "classifier": lambda: secondsite.ScikitLearn(classifier=LogisticRegression()),
}
NOISE = [f"noise{at}" for at in range(9)]


def patients(count, seed):
    """`marker` decides most of the risk. Only `lab` is ever blank."""
    rng = np.random.default_rng(seed)
    marker, grade = rng.normal(size=count), rng.choice(3, count, p=[0.5, 0.3, 0.2])
    columns = {name: rng.normal(size=count).round(2) for name in NOISE}
    columns |= {"marker": marker.round(2), "grade": np.array(["i", "ii", "iii"])[grade]}
    columns["lab"] = pl.Series(rng.normal(size=count).round(2)).scatter(range(0, count, 3), None)
    columns["label"] = (3 * marker + grade - 1 > rng.logistic(size=count)).astype(int)
    return pl.DataFrame(columns)


TRAIN, NEW = patients(800, 0), patients(30, 1)


@pytest.fixture(scope="module", params=LEARNERS)
def model(request):
    return LEARNERS[request.param]().fit(TRAIN)


def test_each_row_with_a_new_blank_or_level_is_flagged_and_counted(model, caplog):
    assert "input_flag" not in model.predict_risks(NEW).columns
    grade = NEW["grade"].scatter([0, 1], None).scatter([2], "iv")
    odd = NEW.with_columns(grade, NEW["marker"].scatter([3], None))
    flags = secondsite.predict(model, odd).predictions["input_flag"]
    assert flags.to_list() == ["blank", "blank", "unknown level", "blank", *[None] * 26]
    counts = "2 row(s) with a blank in grade, 1 row(s) with an unknown category in grade, 1 row"
    assert counts in caplog.text
    with pytest.warns(UserWarning, match=r"2 row\(s\) with a blank in grade"):
        model.predict_proba(odd.drop("label"))


def test_a_site_is_refused_for_what_it_lacks_and_not_for_how_much(model):
    assert len(model.predict_risks(NEW.drop(NOISE))) == len(NEW)
    with pytest.raises(InputError, match=r"lacks marker.*of the model"):
        model.predict_risks(NEW.drop("marker"))


def test_a_blank_category_counts_as_its_training_shares_also_in_onnx(tmp_path):
    model = secondsite.Regression().fit(TRAIN.select("marker", "grade"), TRAIN["label"])
    rows = pl.DataFrame({"marker": [0.0] * 4, "grade": ["i", "ii", "iii", None]})
    *levels, blank = logit(model.predict_risks(rows)["risk"].to_numpy())
    shares = [(TRAIN["grade"] == level).mean() for level in ("i", "ii", "iii")]
    assert blank == pytest.approx(np.dot(levels, shares), abs=0.03)
    assert blank > levels[0] + 0.3
    secondsite.export(model, path := tmp_path / "model.onnx")
    values = np.array([[np.nan] * 3 + [0]], np.float32)
    _, exported = onnxruntime.InferenceSession(path).run(None, {"values": values})
    assert exported.item() == pytest.approx(blank, abs=1e-5)
