"""What a report says of a model's development must agree with its file and with metrics.json."""

import numpy as np
import polars as pl
import pytest
from builders import cohort, prediction_table
from consortium import Consortium
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression

import secondsite
from secondsite.disclosure import Limits
from secondsite.errors import InputError
from secondsite.federation.coordinator import Job, coordinate
from secondsite.learners import registry
from secondsite.learners.options import options_of
from secondsite.learners.record import Step
from secondsite.metrics.calibration import Calibration
from secondsite.report import writer
from secondsite.report.development import development_supplement

pytestmark = pytest.mark.usefixtures("undrawn")
SMALL, LARGE = cohort(300, 2), cohort(1200, 2)
NOT_CALIBRATED = "The risks are not calibrated"


@pytest.fixture
def methods(monkeypatch):
    """Gives the Methods of the latest report."""
    pages, make = [], writer.validation_page
    monkeypatch.setattr(writer, "validation_page", lambda *a: pages.append(make(*a)) or pages[-1])
    return lambda: " ".join(pages[-1].titled("Methods")[0].text)


def card_of(run):
    return run.learner.model_.card


def steps(run, what):
    return [(step["how"], step["among"]) for step in run.metrics["record"][what]]


class Memory(ClassifierMixin, BaseEstimator):
    """It is sure of each row that it was fitted to, and overconfident about any other."""

    def fit(self, X, y):
        self.classes_ = np.array([0, 1])
        self.seen_ = {row.tobytes(): label for row, label in zip(np.array(X), y, strict=True)}
        return self

    def predict_proba(self, X):
        rows = np.array(X)
        guess = 1 / (1 + np.exp(-5 * rows[:, 0]))
        risks = np.array([self.seen_.get(r.tobytes(), g) for r, g in zip(rows, guess, strict=True)])
        return np.c_[1 - risks, risks].clip(1e-9, 1 - 1e-9)


@pytest.mark.parametrize("settings", [{}, {"fragments": 2}, {"pooled": True}])
def test_cross_fitting_finds_the_calibration_of_patients_that_no_fit_has_seen(settings, methods):
    rng = np.random.default_rng(0)
    x = rng.normal(size=240) / 2
    died = rng.random(240) < 1 / (1 + np.exp(-2 * x))
    frame = pl.DataFrame({"x": x, "label": died * 1, "site": np.arange(240) % 2})
    run = secondsite.crossvalidate(Memory(), frame, resamples=0, cores=1, **settings)
    peer = LogisticRegression(C=1e12, tol=1e-10).fit(5 * x[:, None], died)
    (found,) = card_of(run).calibration
    assert [found.intercept, found.slope] == pytest.approx(
        [*peer.intercept_, *peer.coef_[0]], abs=1e-4
    )
    assert steps(run, "calibration") == [("fitted", "cross-fitted")]
    assert f"an intercept of {found.intercept:z.3f} and a slope of {found.slope:.3f}" in methods()
    assert (
        "each was calibrated on training and tune patients, with 5-fold cross-fitting" in methods()
    )


@pytest.mark.parametrize("learner", ["regression", "trees", "twin", LogisticRegression()], ids=str)
@pytest.mark.parametrize("frame", [SMALL, LARGE], ids=["small", "large"])
def test_the_sentences_agree_with_the_model(learner, frame, methods, rough_fisher):
    run = secondsite.train(
        learner, frame, resamples=0, **{"epochs": 1} if learner == "twin" else {}
    )
    model, text = run.learner.model_, methods()
    calibrated = model.card.calibration != (Calibration(),)
    assert calibrated == (learner != "regression" and (frame is LARGE or learner != "twin"))
    assert (
        ("were calibrated" in text) == calibrated == (steps(run, "calibration")[0][0] == "fitted")
    )
    assert ("cross-fitting" in text) == (calibrated and frame is SMALL)
    assert (NOT_CALIBRATED in run.summary[0]) == (learner == "twin" and frame is SMALL)
    assert "undersampl" not in text
    assert run.metrics["threshold"] == model.card.threshold
    assert run.metrics["threshold_source"] in text
    assert "Youden's index" in run.metrics["threshold_source"]
    if learner == "regression":
        assert "on the patients that the model was fitted to" in text
    elif frame is LARGE:
        (step,) = model.card.record.threshold
        parts = [site.parts(0)[1] for site in model.reader(())(frame)]
        patients, events = sum(map(len, parts)), sum(part.labels.sum() for part in parts)
        assert (step.patients, step.events) == (patients // 15 * 15, events // 15 * 15)
        assert f"at least {step.patients} tune patients (at least {step.events} with" in text
    if learner == "twin":
        assert ("its weight in the risk is 0" in text) == (model.network.blend[1] == 0)
        assert "near those of earlier training in 1 of the passes" in text
        assert "no confidence penalty" in text


def test_undersampling_is_reported_only_where_it_took_place(methods, monkeypatch):
    monkeypatch.setattr("secondsite.learners.trees.growing.FEWEST_OTHERS", 100)
    rare = LARGE.filter((pl.col("site") == "h000") | (pl.col("label") == 0) | (pl.col("age") > 78))
    secondsite.train("trees", rare, resamples=0)
    assert "undersampled at h001:" in methods()
    secondsite.train(LogisticRegression(class_weight="balanced"), LARGE, resamples=0)
    assert "weighed or resampled the outcomes, by class_weight" in methods()


def test_folds_that_are_not_calibrated_are_told_of_first(rough_fisher):
    run = secondsite.crossvalidate("twin", cohort(1000, 3), epochs=1, resamples=0, cores=1)
    assert steps(run, "calibration") == [("fitted", "tune")]
    hows = [fold["calibration"][0]["how"] for fold in run.metrics["record"]["folds"]]
    assert 0 < (count := hows.count("few events")) < 3
    assert f"{NOT_CALIBRATED} in {count} of the 3 folds" in run.summary[0]
    assert "The saved model's are." in run.summary[0]


def test_a_given_threshold_is_kept_by_all_that_follows(rough_fisher):
    run = secondsite.train_twin(SMALL, threshold=0.2, epochs=1, resamples=0)
    other = cohort(300, 1, seed=1).drop("site")
    for each in (
        run,
        secondsite.recalibrate(run, other, resamples=0),
        secondsite.prune(run, SMALL, resamples=0, group_size=32, min_keep=0.5),
        secondsite.train_twin(other, from_model=run, resamples=0),
        secondsite.crossvalidate("regression", SMALL, threshold=0.2, resamples=0, cores=1),
    ):
        assert each.metrics["threshold"] == card_of(each).threshold == each.learner.threshold == 0.2
        assert each.metrics["threshold_source"] == "The alarm threshold was given by the user."
        assert (each.predictions["alarm"] == (each.predictions["risk"] >= 0.2)).all()


@pytest.mark.parametrize("threshold", [0, 1, 20, float("nan")])
def test_a_threshold_that_is_no_risk_is_refused(threshold):
    with pytest.raises(InputError, match="`threshold` must be a risk"):
        secondsite.Regression(threshold=threshold).fit(SMALL)


def test_a_placeholder_raises_no_alarm_and_a_recalibration_moves_only_a_chosen_threshold():
    run = secondsite.train_regression(cohort(14, 1), resamples=0)
    assert run.metrics["threshold"] is None
    assert "alarm" not in run.predictions.columns
    assert [site["sensitivity"]["value"] for site in run.metrics["sites"].values()] == [None]
    assert "too few patients" in run.metrics["threshold_source"]
    large = secondsite.train_regression(LARGE, resamples=0)
    moved = secondsite.recalibrate(large, cohort(40, 1, seed=3).drop("site"), resamples=0)
    assert steps(moved, "threshold") == [("youden", "training"), ("moved", None)]
    assert "A recalibration then moved it" in moved.metrics["threshold_source"]


def test_further_training_on_few_events_outdates_a_calibration(rough_fisher):
    first = secondsite.train_twin(LARGE, epochs=1, resamples=0)
    run = secondsite.train_twin(cohort(200, 1, 2).drop("site"), from_model=first, resamples=0)
    assert card_of(run).calibration == card_of(first).calibration
    assert "its calibration was not fitted again" in run.summary[0]
    assert "not chosen again after the model changed" in run.metrics["threshold_source"]


def test_a_file_with_no_record_says_so():
    file = secondsite.train("trees", LARGE, resamples=0).file
    del file.details["card"]["record"]
    for member in file.details["members"]:
        del member["undersampled"]
    model = registry.from_file(options_of("trees").model_class(), file, "old", "cpu")
    text = " ".join(development_supplement(model, cross_validated=False).development)
    assert text.count("does not record") == 3
    assert model.card.alarm_threshold == model.card.threshold


@pytest.mark.parametrize(("kind", "threshold"), [("trees", None), ("regression", 0.3)])
def test_a_consortium_and_a_recalibration_end_as_one_run_does(kind, threshold, tmp_path):
    sites = {}
    for (name,), rows in cohort(360, 3).group_by("site", maintain_order=True):
        rows.drop("site").write_csv(sites.setdefault(name, tmp_path / f"{name}.csv"))
    options = options_of(kind, threshold=threshold)
    run, job = (
        secondsite.train(options, sites, resamples=0),
        Job(tuple(sites), (), tmp_path / "run", options, resamples=0),
    )
    report = coordinate(job, Consortium(sites, tmp_path), None)
    assert (steps(run, "calibration") == [("fitted", "cross-fitted")]) == (kind == "trees")
    run.metrics["record"].pop("folds", None)  # a consortium fits none
    for key in ("record", "threshold", "threshold_source"):
        assert report.metrics[key] == run.metrics[key]
    assert registry.load(job.out, "cpu").card.calibration == card_of(run).calibration
    (again,) = card_of(secondsite.recalibrate(run, sites, resamples=0)).calibration
    assert vars(again) == pytest.approx(vars(card_of(run).calibration[0]), abs=1e-6)


@pytest.mark.parametrize(("label", "how"), [("onset", "utility"), ("death", "youden")])
def test_the_utility_chooses_a_threshold_only_for_a_label_that_turns_on(label, how):
    rng = np.random.default_rng(0)
    stay, hour = np.divmod(np.arange(400 * 16), 16)
    ill = (rng.random(400) < 0.4)[stay]
    labels = ill & (hour >= 10) if label == "onset" else ill
    rate = 80 + 5 * labels + 10 * rng.normal(size=len(stay))
    frame = pl.DataFrame({"id": stay, "time": hour, "HR": rate, "label": labels * 1})
    assert secondsite.Regression().fit(frame).model_.card.record.threshold[0].how == how


def test_the_counts_of_a_step_tell_no_small_number():
    for events in range(15):
        assert Step.on("youden", "tune", 63, events, Limits()) == Step("youden", "tune", 60, 0, 15)
    assert Step.on("fitted", "cross-fitted", 63, 30, Limits()).patients is None


def test_the_methods_describe_only_what_was_computed(methods):
    table = prediction_table(600)
    words = ["Newton step", "ECE", "calibration curve", "Newcombe", "bootstrap resamples"]

    def described(frame, **arguments):
        secondsite.validate(frame, **{"resamples": 20} | arguments)
        return [word for word in words if word in methods()]

    assert described(table) == ["Newton step", "ECE", "calibration curve", "bootstrap resamples"]
    assert described(table, resamples=0) == ["ECE", "calibration curve"]
    assert described(table, score="risk") == ["bootstrap resamples"]
    few = pl.DataFrame({"label": [1] * 5 + [0] * 45, "risk": np.arange(50) % 7 / 10 + 0.1})
    assert described(few, min_cell_count=1) == ["ECE", "Newcombe"]
