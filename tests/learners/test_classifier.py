"""On a cohort, a learner is a scikit-learn classifier."""

import logging
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from builders import cohort, write
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import secondsite
from secondsite import ImageClassifier, InputError, Regression, Trees, Twin, load
from secondsite.learners.scikit_learn import ScikitLearn

pytestmark = pytest.mark.usefixtures("rough_fisher", "large_batches", "few_paths")
LEARNERS = [
    Regression(),
    Trees(),
    Twin(epochs=2, learning_rate=0.01),
    ScikitLearn(LogisticRegression(max_iter=999)),
]
TABLE = cohort(900)
X, Y, SITE = TABLE.drop("site", "label"), TABLE["label"].to_numpy(), TABLE["site"].to_numpy()
NUMBERS = X.select("age", "pressure", "marker").to_numpy()


def name(learner):
    return type(learner).__name__


@pytest.fixture(scope="module", params=LEARNERS, ids=name)
def fitted(request):
    return clone(request.param).fit(X, Y, site=SITE)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "learner",
    [*LEARNERS[:2], pytest.param(LEARNERS[2], marks=pytest.mark.slow), LEARNERS[3]],
    ids=name,
)
def test_scikit_learn_s_own_checks(learner):
    """A committee refuses those checks that give it under 10 rows of a class."""
    results = check_estimator(learner, on_fail=None)
    failed = [result["exception"] for result in results if result["status"] == "failed"]
    assert len(failed) == (16 if isinstance(learner, Trees | ScikitLearn) else 0)
    assert all("No site has 10 training" in f"{error} {error.__cause__}" for error in failed)
    assert len(results) > 50


def test_a_row_s_risk_depends_on_no_other_row(fitted):
    risks = fitted.predict_proba(X)[:, 1]
    assert roc_auc_score(Y, risks) > 0.65
    rows = [7, 3, 3, 899, 0]
    np.testing.assert_allclose(fitted.predict_proba(X[rows])[:, 1], risks[rows], atol=1e-6)
    np.testing.assert_allclose(fitted.predict_proba(X[5])[:, 1], risks[[5]], atol=1e-6)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(X)[:, 1], risks)


def test_its_file_gives_the_same_risks_for_a_table(fitted, tmp_path):
    fitted.save(path := tmp_path / "model.safetensors")
    risks, table = fitted.predict_proba(X)[:, 1], write(tmp_path / "new.csv", X)
    found = secondsite.predict(path, table).predictions.sort(pl.col("id").cast(int))
    np.testing.assert_allclose(found["risk"], risks, atol=1e-6)
    np.testing.assert_allclose(load(path).predict_proba(X[:, ::-1])[:, 1], risks, atol=1e-6)
    with pytest.raises(InputError, match=r"lacks the column\(s\) age"):
        load(path).predict(X.drop("age"))


@pytest.mark.parametrize("learner", LEARNERS[:3], ids=name)
def test_fit_at_sites_gives_the_model_of_train(learner):
    run = secondsite.train(learner, TABLE, resamples=0)
    assert not hasattr(learner, "model_")
    trained = run.learner
    trained.model_.card.validations = ()  # which `fit` does not measure
    assert clone(learner).fit(TABLE).model_file().to_bytes() == trained.model_file().to_bytes()


def test_every_row_develops_the_model_as_in_crossvalidate():
    whole = secondsite.crossvalidate("regression", TABLE, resamples=0, cores=1).learner
    ours = Regression().fit(X, Y, site=SITE)
    np.testing.assert_allclose(ours.predict_proba(X), whole.predict_proba(X), atol=1e-8)
    assert ours.model_.patients == len(X)


def test_no_name_has_a_role_and_every_container_is_read_alike():
    columns = X.with_columns(
        pl.col("smoker").cast(pl.Boolean), pl.col("stage").str.to_uppercase(), n=np.arange(len(X))
    )
    expected = Regression().fit(columns, Y).predict_proba(columns)
    frame = pd.DataFrame(columns.to_dict(as_series=False))
    others = [
        columns.rename(dict(zip(columns.columns, names, strict=True)))
        for names in (["time", "id", "site", "label", "split", "patient"], [*"aAb", "b=1", "", "B"])
    ]
    others += [frame, frame.convert_dtypes(), frame.astype({"stage": "category"})]
    others += [columns.rows(), frame.to_numpy(), columns.cast({"stage": pl.Categorical})]
    for other in others:
        found = Regression().fit(other, Y).predict_proba(other)
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_codes_are_a_category_only_if_declared_so():
    codes = np.arange(600) % 3
    frame, y = pd.DataFrame({"ward": pd.Categorical(codes)}), (codes == 1) ^ (np.arange(600) < 60)
    model = Regression().fit(frame, y)
    with pytest.warns(UserWarning, match=r"1 row\(s\) with an unknown category in ward"):
        risks = model.predict_proba(pd.DataFrame({"ward": [0, 1, 2.0, 9]}))[:, 1]
    np.testing.assert_allclose(risks[:3], [0.1, 0.9, 0.1], atol=0.03)
    assert np.isfinite(risks[3])


def test_any_two_labels_and_either_as_the_event():
    words, risks = np.where(Y, "died", "lived"), Regression().fit(X, Y).predict_proba(X)[:, 1]
    for positive in (None, "died"):
        model = Regression(positive=positive).fit(X, words)
        assert model.classes_.tolist() == ["died", "lived"]
        np.testing.assert_allclose(model.predict_proba(X)[:, 0], risks, atol=1e-6)
        assert model.score(X, words) == np.mean((risks > 0.5) == Y)
    np.testing.assert_allclose(model.predict_risks(X)["risk"].sort(), np.sort(risks), atol=1e-6)


@pytest.mark.parametrize("routing", [False, True])
def test_a_search_and_a_pipeline_hand_on_the_sites_in_silence(routing, caplog):
    caplog.set_level(logging.INFO, "secondsite")
    pipeline = make_pipeline(StandardScaler(), Regression())
    given = {"site" if routing else "regression__site": SITE}
    groups = {"groups": SITE}
    with sklearn.config_context(enable_metadata_routing=routing):
        search = GridSearchCV(pipeline, {"regression__fragments": [1, 2]}, scoring="roc_auc", cv=2)
        search.fit(NUMBERS, Y, **given)
        grouped = {"params": given | groups} if routing else {"params": given} | groups
        scores = cross_val_score(
            pipeline, NUMBERS, Y, cv=LeaveOneGroupOut(), scoring="roc_auc", **grouped
        )
    sites = search.best_estimator_[-1].model_.card.sites
    assert [site.name for site in sites] == ["h000", "h001", "h002"]
    assert min(*scores, search.best_score_) > 0.7
    assert not caplog.records


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ImageClassifier().fit(NUMBERS, Y), "learns from sites of photographs"),
        (lambda: Regression().fit(X, Y[1:]), "900 rows, but `y` has 899"),
        (lambda: Regression().fit(X, Y, site=SITE[1:]), "site of each of the 900 rows"),
        (lambda: Regression().fit(X, Y, site=[None, *SITE[1:]]), "missing in 1 row"),
        (lambda: Regression().fit(X, [None, *Y[1:]]), "one of two labels in every row"),
        (lambda: Regression().fit(X, site=SITE), "requires y"),
        (lambda: Regression().fit("cohort.csv", Y), "a row for each patient"),
        (lambda: Regression(positive="dead").fit(X, Y), "not a label of `y`"),
        (lambda: Regression().fit([["<5"], *[[1.0]] * 899], Y), "mixes numbers and words"),
        (lambda: Regression().fit(X.with_columns(age=np.inf), Y), "'age' of `X` has infinity"),
        (lambda: Regression().fit(X.with_columns(age=pl.date(2020, 1, 1)), Y), "has dates"),
        (lambda: Regression().fit(X, Y).predict(X.with_columns(more=1)), "unseen at fit"),
        (lambda: Regression().fit(X, Y).predict(X[:, ::-1]), "same order"),
        (lambda: Regression().fit(X, Y).predict(X.with_columns(age=pl.lit("old"))), "has words"),
    ],
)
def test_a_mistake_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_too_few_events_give_a_warning_and_a_failed_fit_leaves_no_model():
    with pytest.warns(UserWarning, match="every risk is a placeholder"):
        model = Regression().fit(X, np.arange(len(X)) < 3)
    assert any("placeholder" in notice for notice in model.notices_)
    with pytest.raises(InputError, match="only one class"):
        model.fit(X, np.zeros(len(X)))
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.parametrize(
    ("labels", "positive"),
    [(["alive", "dead"], None), (["well", "ill"], "ill"), ([1, 0], 0), ([False, True], None)],
)
def test_the_labels_and_their_order_are_kept_in_the_file(labels, positive, tmp_path):
    model = Regression(positive=positive).fit(X, np.array(labels)[Y])
    model.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.classes_.tolist() == sorted(labels)
    assert loaded.predict(X).dtype == np.array(labels).dtype
    np.testing.assert_allclose(loaded.predict_proba(X), model.predict_proba(X))
    assert roc_auc_score(Y, loaded.predict_proba(X)[:, sorted(labels).index(labels[1])]) > 0.65


@pytest.mark.parametrize("at_sites", [False, True])
def test_words_for_missing_and_for_yes_are_read_as_in_a_site_s_table(at_sites):
    typed = X.with_columns(
        stage=pl.when(pl.col("age") % 3 == 0).then(pl.lit("N/A")).otherwise("stage"),
        smoker=pl.col("smoker").replace_strict({0: "No", 1: "Yes"}),
    )
    model = Regression().fit(*([typed.with_columns(label=Y)] if at_sites else [typed, Y]))
    np.testing.assert_allclose(
        model.predict_proba(typed)[:, 1], model.predict_risks(typed)["risk"], atol=1e-6
    )


def test_categories_that_are_spelled_otherwise_get_a_warning():
    model = Regression().fit(X, Y)
    with pytest.warns(UserWarning, match=r"900 row\(s\) with an unknown category in stage"):
        model.predict_proba(X.with_columns(stage="stage " + pl.col("stage")))
