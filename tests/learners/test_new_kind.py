"""The model in toy_model.py gets one line in the registry, and no other change."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from builders import assert_same_scores, read_site, records, write
from scipy.special import expit, logit
from scipy.stats import norm
from sklearn.metrics import roc_auc_score
from toy_model import BayesOptions, NaiveBayes

import secondsite
from secondsite import InputError
from secondsite.commands.train import train
from secondsite.federation.coordinator import Job, coordinate
from secondsite.federation.node import Node
from secondsite.learners.options import LEARNERS
from secondsite.learners.registry import load

pytestmark = pytest.mark.usefixtures("undrawn")
PLAIN = BayesOptions()


@pytest.fixture(scope="module", autouse=True)
def registered():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(LEARNERS, "bayes", BayesOptions)
        yield


@pytest.fixture(scope="module")
def run(hospitals, tmp_path_factory):
    return train(
        "bayes",
        hospitals[:2],
        tmp_path_factory.mktemp("bayes"),
        external=hospitals[2],
        resamples=20,
    )


def test_it_is_trained_on_the_training_parts_alone_and_stored(run, hospitals):
    ids = pl.concat(read_site(site).parts(0)[0].ids for site in hospitals[:2])
    rows = pl.concat(records(site) for site in hospitals[:2]).filter(
        pl.col("id").is_in(ids.implode())
    )
    model, east = load(run.model, "cpu"), records(hospitals[2])
    expected = np.full(len(east), logit(rows["label"].mean()))
    for name in model.variables:
        well, ill = (rows.filter(label=y)[name].drop_nulls().to_numpy() for y in (0, 1))
        sd = np.r_[well - well.mean(), ill - ill.mean()].std()
        x = east[name].to_numpy()
        expected += np.nan_to_num(norm.logpdf(x, ill.mean(), sd) - norm.logpdf(x, well.mean(), sd))
    (calibration,) = model.card.calibration
    risks = run.predictions.filter(site="east")["risk"]
    np.testing.assert_allclose(
        risks, expit(calibration.intercept + calibration.slope * expected), atol=1e-4
    )
    assert run.metrics["sites"]["east"]["auroc"]["value"] == pytest.approx(
        roc_auc_score(east["label"], risks)
    )
    assert [point["after"] for point in run.metrics["history"]] == ["north", "south"]
    assert "Naive Bayes validation report" in run.report.read_text()


def test_it_predicts(run, hospitals):
    found = secondsite.predict(run.model, hospitals[2]).predictions
    assert found.equals(run.predictions.filter(site="east"))


def test_it_is_recalibrated(run, hospitals, tmp_path):
    secondsite.recalibrate(run.model, hospitals[2], tmp_path, shrink=False, resamples=0)
    test = read_site(hospitals[2]).parts(0)[2].ids.implode()
    fitted = secondsite.predict(tmp_path, hospitals[2]).predictions.filter(
        ~pl.col("id").is_in(test)
    )
    assert fitted["risk"].mean() == pytest.approx(fitted["label"].mean(), rel=1e-4)


def test_it_is_studied_beside_a_baseline(run, hospitals, tmp_path):
    north, south, east = map(str, hospitals)
    settings = {"model": "bayes", "sites": [north, south], "external": east, "seeds": 1}
    settings |= {"variants": ["preset", "pooled", "alone", "logistic"], "resamples": 20}
    found = secondsite.study(settings, tmp_path, cores=1).findings
    auroc = dict(found.filter(measure="auroc", scored="east, external")["variant", "value"].rows())
    assert auroc["preset"] == pytest.approx(run.metrics["sites"]["east"]["auroc"]["value"])
    assert auroc["pooled"] == pytest.approx(auroc["preset"])
    assert auroc["alone"] != pytest.approx(auroc["preset"])
    assert auroc["logistic"] > 0.8


def test_it_resumes_and_trains_on(run, hospitals, tmp_path, monkeypatch):
    fit, visited = NaiveBayes.fit_site, []

    def stop_once_at_south(model, visit, checkpoint):
        visited.append(visit.fragment.name)
        if visited == ["north", "south"]:
            raise KeyboardInterrupt
        fit(model, visit, checkpoint)

    monkeypatch.setattr(NaiveBayes, "fit_site", stop_once_at_south)
    with pytest.raises(KeyboardInterrupt):
        train("bayes", hospitals[:2], tmp_path, resamples=0)
    resumed = train("bayes", hospitals[:2], tmp_path, resamples=0)
    assert visited == ["north", "south", "south"]
    assert resumed.model.read_bytes() == run.model.read_bytes()


def test_a_consortium_trains_it(run, hospitals, tmp_path):
    nodes = {site.name: Node(site, tmp_path) for site in hospitals}
    job = Job(("north", "south"), ("east",), tmp_path / "run", PLAIN, resamples=20)
    report = coordinate(job, lambda sent: {n: nodes[n].answer(sent[n]) for n in sent}, None)
    assert (report.folder / "model.safetensors").read_bytes() == run.model.read_bytes()
    assert_same_scores(report, run)


def test_what_it_cannot_do_is_refused_by_name(run, hospitals, tmp_path):
    with pytest.raises(InputError, match="naive Bayes model, which has no features"):
        secondsite.prune(run.model, hospitals[0], tmp_path)
    with pytest.raises(InputError, match=r"naive Bayes model, which cannot be exported"):
        secondsite.export(run.model, tmp_path / "model.onnx")
    with pytest.raises(InputError, match="'bayes', where a twin is needed"):
        secondsite.forecast(run.model, hospitals[0], steps=1)
    with pytest.raises(InputError, match="FedAvg cannot average a naive Bayes"):
        Job(("north",), (), tmp_path, PLAIN, strategy="fedavg")


def test_train_study_and_a_node_all_refuse_a_leak(hospitals, tmp_path, caplog):
    site = write(tmp_path / "west.csv", records(hospitals[0]).with_columns(Coded="label"))
    refusal = "Coded gives away the label"
    settings = {"model": "bayes", "sites": str(site), "seeds": 1, "variants": ["preset"]}
    with pytest.raises(InputError, match=refusal):
        train("bayes", site, tmp_path / "run", resamples=0)
    with pytest.raises(InputError, match=refusal):
        secondsite.study(settings, tmp_path / "study", cores=1)
    node, job = Node(site, tmp_path), Job(("west",), (), tmp_path / "relay", PLAIN, resamples=0)
    with pytest.raises(InputError) as error:
        coordinate(job, lambda sent: {"west": node.answer(sent["west"])}, None)
    assert refusal in caplog.text
    assert "Coded" not in str(error.value)


def test_the_engine_imports_no_torch_for_it(hospitals, tmp_path):
    script = """
import sys, secondsite
from secondsite.learners import options
from secondsite.commands.train import train
from toy_model import BayesOptions
options.LEARNERS["bayes"] = BayesOptions
site, out = sys.argv[1:]
secondsite.predict(train("bayes", site, out, resamples=0).model, site)
secondsite.study, secondsite.recalibrate
assert "torch" not in sys.modules
"""
    command = [sys.executable, "-c", script, hospitals[0], tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
