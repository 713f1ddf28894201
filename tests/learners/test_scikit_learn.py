"""Any scikit-learn classifier is a learner."""

import io
import json
from dataclasses import replace
from zipfile import ZipFile

import numpy as np
import pandas as pd
import polars as pl
import pytest
import skops.io
from builders import cohort, first_stays, records, write
from scipy.special import expit
from sklearn import ensemble, linear_model
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import SelectKBest
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC
from sklearn.tree import DecisionTreeClassifier

import secondsite
from secondsite import InputError, load
from secondsite.learners import scikit_learn, skops_file
from secondsite.learners.scikit_learn import ScikitLearn
from secondsite.sites.splits import TEST, TRAIN, TUNE, split
from secondsite.storage.model_file import read_model_file

pytestmark = pytest.mark.usefixtures("undrawn")
TABLE, NEW = cohort(1500), cohort(400, 1, seed=1).drop("site")
FOREST = RandomForestClassifier(8, min_samples_leaf=5)
LOGISTIC = make_pipeline(StandardScaler(), LogisticRegression())
BY_NAME = make_pipeline(
    make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["age", "marker"]),
        (OneHotEncoder(), ["stage"]),
    ),
    LogisticRegression(),
)


def risks(model, table=NEW):
    found = secondsite.predict(model, table).predictions
    return found.sort(pl.col("id").cast(int))["risk"].to_numpy()


def part_of(table):
    return split(pl.Series(np.arange(1, len(table) + 1)).cast(str), 0)


def test_it_is_the_calibrated_weighted_mean_of_each_site_s_fit():
    table, columns = TABLE.select("site", "age", "pressure", "label"), ["age", "pressure"]
    x, y, part = table[columns].to_numpy(), table["label"].to_numpy(), part_of(table)
    logits, weights = [], []
    for name in ("h000", "h001", "h002"):
        rows = (table["site"] == name).to_numpy() & (part == TRAIN)
        logits.append(clone(LOGISTIC).fit(x[rows], y[rows]).decision_function(x))
        weights.append(min(y[rows].sum(), (1 - y[rows]).sum()) // 5 * 5)
    mean = np.average(logits, 0, weights)[:, None]
    line = LogisticRegression(C=np.inf, tol=1e-10).fit(mean[part == TUNE], y[part == TUNE])
    run = secondsite.train(LOGISTIC, table, resamples=0)
    found = run.predictions.sort(pl.col("id").cast(int))["risk"]
    np.testing.assert_allclose(found, line.predict_proba(mean[part == TEST])[:, 1], atol=1e-4)
    assert not hasattr(LOGISTIC[-1], "coef_")


def test_pooled_it_ranks_as_the_user_s_own_fit_with_the_seed():
    table, columns = TABLE.select("age", "pressure", "label"), ["age", "pressure"]
    train = table.filter(part_of(table) == TRAIN)
    (fitted,) = ScikitLearn(FOREST, pooled=True).fit(TABLE).model_.grown.values()
    assert fitted[1].classifier.random_state == 0
    ours = ScikitLearn(LOGISTIC).fit(table).predict_proba(NEW[columns])[:, 1]
    theirs = clone(LOGISTIC).fit(train[columns], train["label"]).predict_proba(NEW[columns])[:, 1]
    np.testing.assert_array_equal(pl.Series(ours).rank(), pl.Series(theirs).rank())
    for given, expected in ((None, 7), (3, 3)):
        model = ScikitLearn(clone(FOREST).set_params(random_state=given), seed=7).fit(table).model_
        assert [fit.classifier.random_state for _, fit in model.grown.values()] == [expected]


STORED = [
    LOGISTIC,
    BY_NAME,
    RandomForestClassifier(20, min_samples_leaf=5, oob_score=True),
    DecisionTreeClassifier(),
    ensemble.ExtraTreesClassifier(4, max_depth=5),
    ensemble.GradientBoostingClassifier(n_estimators=5),
    ensemble.HistGradientBoostingClassifier(max_iter=5, early_stopping=True),
    ensemble.AdaBoostClassifier(n_estimators=5),
    ensemble.BaggingClassifier(n_estimators=3),
    ensemble.VotingClassifier([("a", GaussianNB()), ("b", LOGISTIC)]),
    ensemble.StackingClassifier([("a", GaussianNB())], cv=2),
    make_pipeline(StandardScaler(), SelectKBest(k=4), LinearSVC()),
    make_pipeline(StandardScaler(), linear_model.SGDClassifier("log_loss", alpha=0.1)),
    make_pipeline(StandardScaler(), MLPClassifier((4,), learning_rate_init=0.05, max_iter=20)),
    make_pipeline(
        make_column_transformer(
            (OneHotEncoder(), make_column_selector("stage")), remainder="passthrough"
        ),
        LinearDiscriminantAnalysis(),
    ),
    CalibratedClassifierCV(linear_model.RidgeClassifier(), cv=2),
    GridSearchCV(LOGISTIC, {"logisticregression__C": [0.1, 1]}, cv=2, scoring="roc_auc"),
]


@pytest.mark.parametrize("classifier", STORED, ids=lambda c: ScikitLearn(c).name)
def test_its_file_gives_the_same_risks_and_has_no_value_for_each_patient(classifier, tmp_path):
    table = TABLE.drop("site")
    learner = ScikitLearn(classifier).fit(table)
    learner.save(path := tmp_path / "model.safetensors")
    loaded = load(path)
    np.testing.assert_array_equal(found := risks(loaded), risks(learner))
    assert roc_auc_score(NEW["label"], found) > 0.55
    assert repr(loaded.classifier) == repr(classifier) or "0x" in repr(classifier)
    archive = ZipFile(io.BytesIO(read_model_file(path).tensors["0"].tobytes()))
    arrays = [np.load(io.BytesIO(archive.read(name))) for name in archive.namelist()[1:]]
    assert not any((part_of(table) == TRAIN).sum() in array.shape for array in arrays)


def test_the_same_fit_has_the_same_file():
    files = [ScikitLearn(FOREST).fit(TABLE).model_file().to_bytes() for _ in range(2)]
    assert files[0] == files[1]


class Mine(ClassifierMixin, BaseEstimator):
    """It has no weights, no probabilities and no scores."""

    def fit(self, X, y):
        self.tree_ = DecisionTreeClassifier(max_depth=3, random_state=0).fit(X, y)
        return self

    def predict(self, X):
        return self.tree_.predict(X)


@pytest.mark.parametrize(
    ("classifier", "reason"),
    [
        (KNeighborsClassifier(), "KNeighborsClassifier keeps the rows"),
        (make_pipeline(StandardScaler(), SVC()), "SVC keeps the rows"),
        (make_pipeline(KNNImputer(), GaussianNB()), "KNNImputer keeps the rows"),
        (make_pipeline(FunctionTransformer(lambda x: x), GaussianNB()), "<lambda> is not among"),
        (Mine(), "Mine is not among"),
    ],
)
def test_one_that_cannot_be_stored_says_why_and_still_predicts(classifier, reason, tmp_path):
    write(tmp_path / "model.safetensors", "of an earlier run")
    run = secondsite.train(classifier, TABLE, tmp_path, resamples=0, force=True)
    assert any(reason in notice for notice in run.metrics["notices"])
    assert not list(tmp_path.rglob("*.safetensors"))
    assert roc_auc_score(NEW["label"], risks(run)) > 0.6
    with pytest.raises(InputError, match=reason):
        run.model.save(tmp_path / "model.safetensors")


def test_the_report_names_it_and_the_commands_take_it_or_refuse_it_by_name(tmp_path):
    run = secondsite.train(FOREST, TABLE, tmp_path / "run", external=NEW, resamples=0)
    assert "RandomForestClassifier(min_samples_leaf=5, n_estimators=8)" in run.report.read_text()
    assert any("does not keep the privacy rule" in notice for notice in run.metrics["notices"])
    again = secondsite.recalibrate(run.model, NEW, tmp_path / "again", resamples=0)
    assert roc_auc_score(NEW["label"], risks(again.model)) == roc_auc_score(
        NEW["label"], risks(run)
    )
    for command in (secondsite.explain, secondsite.prune):
        with pytest.raises(InputError, match="is the classifier RandomForestClassifier, which"):
            command(run.model, NEW, out=tmp_path / "other")
    with pytest.raises(InputError, match="is the classifier RandomForestClassifier, which"):
        secondsite.export(run.model, tmp_path / "model.onnx")
    more = secondsite.train(FOREST, NEW, from_model=run.model, resamples=0)
    assert (run.metrics["settings"]["members"], more.metrics["settings"]["members"]) == (3, 4)


def spoiled_forest(field, value):
    forest = clone(FOREST).fit(np.arange(40.0)[:, None], np.arange(40) > 19)
    state = forest[0].tree_.__getstate__()
    state["nodes"][field][0] = value
    forest[0].tree_.__setstate__(state)
    return forest


def spoiled_boosting(change, kind=ensemble.HistGradientBoostingClassifier):
    boosting = kind().set_params(**{"max_iter" if "Hist" in kind.__name__ else "n_estimators": 2})
    change(boosting.fit(np.arange(80.0)[:, None], np.arange(80) > 39))
    return boosting


@pytest.mark.parametrize(
    "make",
    [
        lambda: spoiled_forest("left_child", 10**6),
        lambda: spoiled_forest("right_child", 0),
        lambda: spoiled_forest("feature", 1),
        lambda: spoiled_forest("feature", -3),
        lambda: make_pipeline(spoiled_forest("threshold", 0)[0].tree_),
        lambda: spoiled_boosting(lambda b: b._predictors[0][0].nodes["left"].fill(99)),
        lambda: spoiled_boosting(lambda b: b._predictors[1][0].nodes["is_categorical"].fill(1)),
        lambda: spoiled_boosting(lambda b: delattr(b, "n_features_in_")),
        lambda: spoiled_boosting(
            lambda b: setattr(b, "n_features_in_", 0), ensemble.GradientBoostingClassifier
        ),
        lambda: spoiled_boosting(lambda b: setattr(b, "predict_proba", np.log)),
        lambda: FunctionTransformer(print),
        lambda: FunctionTransformer(expit),
        lambda: FunctionTransformer(np.ndarray),
        lambda: make_pipeline(GaussianNB(), memory="cache"),
        lambda: SVC(),
    ],
)
def test_a_file_with_other_types_or_unsound_trees_is_refused(make):
    with pytest.raises(
        ValueError, match=r"not sound|not among|keeps the|outside a|replaced|names a"
    ):
        skops_file.from_bytes(skops.io.dumps(make()))


def test_such_a_file_is_called_damaged(tmp_path):
    file = ScikitLearn(FOREST).fit(NEW).model_file()
    for content in (skops.io.dumps(spoiled_forest("feature", 99)), json.dumps({}).encode()):
        tensors = file.tensors | {"0": np.frombuffer(content, np.uint8)}
        with pytest.raises(InputError, match="is damaged"):
            load(write(tmp_path / "model.safetensors", replace(file, tensors=tensors).to_bytes()))


@pytest.mark.parametrize("has_pandas", [True, False])
def test_a_pipeline_selects_by_name_even_at_sites_that_differ(has_pandas, monkeypatch):
    monkeypatch.setattr(scikit_learn, "find_spec", lambda name: has_pandas)
    sites = {name: table.drop("site") for (name,), table in TABLE.group_by("site")}
    sites["h001"] = sites["h001"].drop("marker")
    sites["h002"] = sites["h002"].filter(pl.col("stage") != "iii")
    sites["no events"] = NEW.with_columns(label=0)
    learner = ScikitLearn(BY_NAME).fit(sites)
    found = {m.name: fit.classifier[0] for m, fit in learner.model_.grown.values()}
    assert found["h000"].transformers_[1][1].categories_[0].tolist() == ["i", "ii", "iii"]
    assert found.keys() == {"h000", "h001", "h002"}
    assert any("no events has under 10" in notice for notice in learner.notices_)
    odd = NEW.with_columns(pl.col("stage").replace({"i": None, "ii": "iv"}))
    assert roc_auc_score(NEW["label"], risks(learner, odd)) > 0.65


def test_selecting_by_position_gets_a_notice():
    first = make_pipeline(make_column_transformer(("passthrough", [0])), GaussianNB())
    assert any("by position" in notice for notice in ScikitLearn(first).fit(NEW).notices_)


def test_missing_values_are_filled_and_flagged_only_for_one_that_refuses_them():
    rng = np.random.default_rng(0)
    y = rng.random(600) < 0.4
    x = np.c_[np.where(y ^ (rng.random(600) < 0.1), np.nan, rng.normal(size=600)), rng.random(600)]
    for classifier, filled in ((LogisticRegression(), True), (FOREST, False)):
        learner = ScikitLearn(classifier).fit(x, y)
        assert any("takes no missing values" in text for text in learner.notices_) == filled
        assert learner.score(x, y) > 0.85
        with pytest.warns(UserWarning, match="a blank in x1"):
            assert np.isfinite(learner.decision_function([[0, np.nan]])).all()


@pytest.mark.parametrize("classifier", [LOGISTIC, LinearDiscriminantAnalysis()], ids=str)
def test_follow_up_is_weighed_or_resampled(classifier):
    """The risk by time 1 is known. Calibration is left out, since it would hide a bias."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=5000)
    event, loss = rng.exponential(np.exp(0.7 - x / 2)), rng.exponential(1, 5000)
    table = pl.DataFrame({"x": x, "days": np.minimum(event, loss), "label": (event < loss) * 1})
    site = secondsite.describe_site(table, columns={"follow_up": "days"}, horizon=1)
    model = ScikitLearn(classifier).fit(site).model_
    found = expit(model.feature_logits(x[:, None].astype(np.float32))).mean()
    assert found == pytest.approx(-np.expm1(-np.exp(x / 2 - 0.7)).mean(), abs=0.025)


def test_it_reads_the_summaries_of_stays(hospitals):
    north, south = (first_stays(records(site), 200) for site in hospitals[:2])
    learner = ScikitLearn(LOGISTIC).fit(north)
    ((_, fitted),) = learner.model_.grown.values()
    assert any("mean in 6 steps" in name for name in fitted.classifier.feature_names_in_)
    found = learner.predict_risks(south).drop_nulls("label")
    assert roc_auc_score(found["label"], found["risk"]) > 0.65
    with pytest.raises(InputError, match="did not learn from a cohort"):
        learner.predict([[0]])


@pytest.mark.parametrize("pooled", [False, True])
def test_crossvalidate_scores_a_site_by_a_model_of_the_others(pooled, tmp_path):
    table, neighbours = TABLE.with_row_index("id"), KNeighborsClassifier(25)
    run = secondsite.crossvalidate(
        neighbours, table, tmp_path, against=FOREST, pooled=pooled, resamples=0, cores=1
    )
    assert "RandomForestClassifier" in run.report.read_text()
    flipped = table.with_columns(label=pl.col("label") ^ (pl.col("site") == "h000").cast(int))
    other = secondsite.crossvalidate(neighbours, flipped, pooled=pooled, resamples=0, cores=1)
    same = run.predictions["risk"] == other.predictions["risk"]
    assert same.to_list() == (run.predictions["site"] == "h000").to_list()


def test_a_study_takes_classifiers_in_every_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = clone(FOREST).set_params(max_depth=1)
    settings = {"model": LOGISTIC, "sites": TABLE, "external": NEW, "seeds": 1, "resamples": 20}
    settings["variants"] = ["preset", "pooled", "bayes", FOREST, small, secondsite.Regression()]
    found = secondsite.study(settings | {"custom": {"bayes": GaussianNB()}}, cores=1)
    described = found.metrics["settings"][""]
    assert "max_depth=1" in described["variant RandomForestClassifier 2"]
    assert "max_depth=1" not in described["variant RandomForestClassifier 1"]
    assert {"bayes", "Regression", "pooled"} < set(found.findings["variant"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("classifier", "message"),
    [
        (linear_model.Ridge(), "Ridge is not a classifier"),
        (LogisticRegression, "not the class LogisticRegression"),
        (ScikitLearn(), "`classifier` must be one such as"),
        (LogisticRegression(C=-1), "LogisticRegression could not be fitted at h000.*'C' parameter"),
    ],
)
def test_a_classifier_s_error_names_it(classifier, message):
    with pytest.raises(InputError, match=message):
        secondsite.crossvalidate(classifier, TABLE)


@pytest.mark.parametrize(
    "encoding",
    [
        (OneHotEncoder(categories=[["I", "II", "III"]], handle_unknown="ignore"), ["stage"]),
        (OneHotEncoder(), make_column_selector(dtype_include="category")),
    ],
)
def test_a_pipeline_finds_its_categories_as_the_user_s_frame_has_them(encoding):
    X = pd.DataFrame({"stage": pd.Categorical(TABLE["stage"].str.to_uppercase().to_list())})
    y = (X["stage"] == "III") ^ (np.arange(len(X)) % 5 == 0)
    pipeline = make_pipeline(make_column_transformer(encoding), LogisticRegression())
    ours, plain = (c.fit(X, y).predict_proba(X)[:, 1] for c in (ScikitLearn(pipeline), pipeline))
    np.testing.assert_allclose(ours, plain, atol=0.1)


def test_a_column_that_no_rule_selects_gets_a_notice():
    selected = make_column_transformer(("passthrough", make_column_selector("^age|pressure")))
    learner = ScikitLearn(make_pipeline(selected, LogisticRegression())).fit(TABLE)
    assert "selects marker, smoker, stage, so" in " ".join(learner.notices_)


@pytest.mark.parametrize("labels", [(0, 1), (1, 0), (1, 2), ("well", "ill")])
@pytest.mark.parametrize("at_sites", [False, True])
def test_a_class_s_weight_goes_to_the_label_that_the_user_named(labels, at_sites):
    table = TABLE.select("age", label=np.array(labels)[TABLE["label"].to_numpy()])
    classifier = LogisticRegression(class_weight={labels[0]: 1, labels[1]: 7})
    data = [table] if at_sites else [table.drop("label"), table["label"]]
    (fitted,) = ScikitLearn(classifier, positive=labels[1]).fit(*data).model_.fits
    assert fitted.classifier.class_weight == {0: 1, 1: 7}
