"""Stored work is used again for the very same job, and for no other."""

import subprocess
import sys

import pytest
from builders import cohort, write
from sklearn.ensemble import RandomForestClassifier
from sklearn.neighbors import KNeighborsClassifier

import secondsite
from secondsite import InputError
from secondsite.learners.fingerprint import settings_hash
from secondsite.learners.options import options_of
from secondsite.learners.scikit_learn import ScikitLearnModel

pytestmark = pytest.mark.usefixtures("undrawn")
CODE = """
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

POWER = 2
def power(x):
    return x ** POWER
def change(x, shift=1):
    return np.log(power(x) + shift) if "a" in {"a", "b", "c"} else x
class Mine(LogisticRegression):
    def fit(self, X, y):
        return super().fit(X[:100], y[:100])
classifier = make_pipeline(FunctionTransformer(change), Mine(C=0.5))
"""


def hash_of(code):
    exec(code, names := {"__name__": "notebook"})
    return settings_hash(options_of(names["classifier"]))


@pytest.mark.parametrize(
    "edit",
    [
        ("C=0.5", "C=0.6"),
        ("POWER = 2", "POWER = 3"),
        ("x ** POWER", "x * POWER"),
        ("shift=1", "shift=2"),
        ("np.log", "np.sqrt"),
        (":100", ":200"),
    ],
)
def test_any_change_to_a_user_s_code_changes_the_hash(edit):
    assert hash_of(CODE.replace(*edit)) != hash_of(CODE) == hash_of(f"unused = 1\n{CODE}")


@pytest.mark.slow
def test_another_process_gets_the_same_hash():
    script = f"""
from secondsite.learners.fingerprint import settings_hash
from secondsite.learners.options import options_of
exec({CODE!r}, names := {{"__name__": "notebook"}})
print(settings_hash(options_of(names["classifier"])))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.strip() == hash_of(CODE)


def test_a_module_is_known_by_its_weights():
    import torch

    def backbone(seed):
        torch.manual_seed(seed)
        return settings_hash(options_of("images", backbone=torch.nn.Linear(2, 2)))

    assert backbone(0) == backbone(0) != backbone(1)


@pytest.mark.parametrize(
    ("classifier", "changed", "repeated"),
    [
        (RandomForestClassifier(3), RandomForestClassifier(4), []),
        (KNeighborsClassifier(), KNeighborsClassifier(9), ["h000"]),
    ],
    ids=["stored", "not stored"],
)
def test_a_classifier_s_run_resumes_unless_it_has_changed(
    classifier, changed, repeated, tmp_path, monkeypatch
):
    site, out = write(tmp_path / "all.csv", cohort()), tmp_path / "run"
    whole = secondsite.train(classifier, site, resamples=0)
    learn, visited = ScikitLearnModel.learn, []

    def interrupted(model, member, train):
        visited.append(member.name)
        if len(visited) == 2:
            raise KeyboardInterrupt
        return learn(model, member, train)

    monkeypatch.setattr(ScikitLearnModel, "learn", interrupted)
    with pytest.raises(KeyboardInterrupt):
        secondsite.train(classifier, site, out, resamples=0)
    with pytest.raises(InputError, match="unfinished run with other settings"):
        secondsite.train(changed, site, out, resamples=0)
    run = secondsite.train(classifier, site, out, resamples=0)
    cross_fitted = [name for name in ("h000", "h001", "h002") for _ in range(5)]
    assert visited == ["h000", "h001", *repeated, "h001", "h002", *cross_fitted]
    assert run.predictions.equals(whole.predictions)


@pytest.mark.parametrize(
    "learner",
    ["regression", "trees", secondsite.Twin(epochs=1), RandomForestClassifier(3)],
    ids=str,
)
@pytest.mark.usefixtures("rough_fisher", "large_batches", "few_paths")
def test_nothing_is_written_and_no_model_that_is_given_changes(learner, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = ({f"site {n}": cohort(400, 1, n).drop("site")} for n in (1, 2))
    run = secondsite.train(learner, first, resamples=0)
    models, before = (run, run.learner), run.model_file().to_bytes()
    risks = models[1].predict_risks(second)
    onward = [secondsite.train(learner, second, from_model=m, resamples=0) for m in models]
    assert onward[0].model_file().to_bytes() == onward[1].model_file().to_bytes() != before
    assert all(model.model_file().to_bytes() == before for model in models)
    assert models[1].predict_risks(second).equals(risks)
    assert not list(tmp_path.iterdir())


def test_an_open_file_that_the_code_writes_to_is_left_alone(tmp_path):
    with (tmp_path / "log").open("w") as log:
        log.write("first")
        settings_hash(options_of("twin", encoder=lambda *sizes: print(sizes, file=log)))
        log.write(" second")
    assert (tmp_path / "log").read_text() == "first second"
