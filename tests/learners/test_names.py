"""Any name is only a name: no risk depends on what the columns and their levels are called."""

import numpy as np
import polars as pl
import pytest
from builders import cohort, write
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import secondsite

pytestmark = pytest.mark.usefixtures("rough_fisher", "large_batches", "few_paths")
PIECES = ["=", "==", "x=y", "(9=?)", " missing", " (last change)", "'", "|", ":", "#", "/", "\\"]
PIECES += ["$x$", "*", "{0}", "%s", "<b>", "[1]", "年齢", "Größe", "İş", "вес", "عمر", "🙂", "Zz"]
LEARNERS = {
    "regression": secondsite.Regression,
    "trees": secondsite.Trees,
    "twin": lambda: secondsite.Twin(epochs=1, width=8, state=4, memory=4),
    "classifier": lambda: secondsite.ScikitLearn(classifier=LinearDiscriminantAnalysis()),
}


def patients(seed, timed):
    """Two levels of `arm` are equally common, and `twin` differs from `smoker` in one patient."""
    frame = cohort(240, seed=seed).drop("site").with_row_index("id")
    frame = frame.with_columns(
        arm=pl.Series(np.resize(["a", "b", "a", "b", "c"], 240)),
        twin=pl.col("smoker") | (pl.col("id") == pl.col("smoker").arg_min()).cast(int),
        split=pl.when(pl.col("id") < 200).then(pl.lit("train")).otherwise(pl.lit("tune")),
    )

    if not timed:
        return frame
    rows = frame.join(pl.DataFrame({"time": [1, 2, 3]}), how="cross", maintain_order="left_right")
    noise = np.random.default_rng(seed).normal(0, 5, len(rows)).round()
    return rows.with_columns(
        pl.col("pressure") + noise, label=pl.col("label") * (pl.col("time") > 1)
    )


def renaming(rng):
    """Return a function that gives new names, some like those that a model makes of others."""

    def name(start):
        return "".join(rng.choice(list("qжω語"), 2)) + "".join(rng.choice(PIECES, 2)) + start

    levels = {old: name(old) for old in ["i", "ii", "iii", "a", "b", "c"]}
    new = {old: name(str(at)) for at, old in enumerate(["pressure", "stage", "arm"])}
    new["age"], new["marker"] = f"{new['stage']}={levels['i']}", "photograph: ^.*$"
    new["smoker"], new["twin"] = rng.permutation(["^.*$", f"{new['pressure']} (last change)"])
    new = {old: str(text) for old, text in new.items()}

    def renamed(frame):
        frame = frame.with_columns(pl.col("stage", "arm").replace(levels))
        columns = [frame[at].alias(new.get(at, at)) for at in rng.permutation(frame.columns)]
        return pl.DataFrame(columns)

    return renamed


def risks(kind, frames, folder):
    train, other = (write(folder / f"{at}.csv", frame) for at, frame in enumerate(frames))
    LEARNERS[kind]().fit(train).save(path := folder / "model.safetensors")
    return secondsite.predict(path, other).predictions["risk"]


@pytest.mark.parametrize(
    ("kind", "timed"),
    [(kind, timed) for kind in LEARNERS for timed in (False, True)][:-1],
)
def test_no_renaming_changes_a_risk(kind, timed, tmp_path):
    frames = [patients(0, timed), patients(1, timed).drop("split")]
    expected, rng = risks(kind, frames, tmp_path / "plain"), np.random.default_rng(timed)
    assert expected.std() > 1e-4
    for at in range(2 if kind == "regression" else 1):
        found = risks(kind, list(map(renaming(rng), frames)), tmp_path / str(at))
        np.testing.assert_allclose(found, expected, atol=1e-4 if kind == "classifier" else 1e-6)
