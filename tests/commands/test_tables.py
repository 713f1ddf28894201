"""What every learner of tables does with a cohort, and what the regression and the trees share."""

import json
import re
import subprocess
import sys

import numpy as np
import polars as pl
import pytest
from builders import assert_same_scores, cohort, read_site, records, write
from onnxruntime import InferenceSession
from scipy.special import logit

import secondsite
from secondsite import InputError
from secondsite.commands.train import train
from secondsite.federation.coordinator import Job, coordinate
from secondsite.federation.node import Node
from secondsite.learners.card import stored_card
from secondsite.learners.options import options_of
from secondsite.sites.records import shards
from secondsite.storage.model_file import read_model_file

pytestmark = pytest.mark.usefixtures("undrawn", "rough_fisher", "large_batches", "few_paths")
NEW_KINDS = ["regression", "trees"]
KINDS = [*NEW_KINDS, "twin"]
ROWS = cohort(1500).with_columns(noise=np.random.default_rng(1).normal(size=1500).round(2))


def fit(kind, sites, folder=None, external=(), **options):
    epochs = 6 if kind == "twin" else None
    return train(kind, sites, folder, external=external, resamples=0, epochs=epochs, **options)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    return write(tmp_path_factory.mktemp("cohort") / "all.csv", ROWS)


@pytest.fixture(scope="module")
def runs(export, hospitals, shared):
    def made(kind, timed):
        sites, external = (hospitals[:2], hospitals[2]) if timed else (export, f"{export}#*2")
        return shared(f"{kind}-{timed}", lambda folder: fit(kind, sites, folder, external))

    return made


@pytest.mark.parametrize("kind", KINDS)
def test_a_cohort_s_report_has_nothing_about_time(kind, runs, export):
    run = runs(kind, False)
    assert run.metrics["sites"]["h002"]["auroc"]["value"] > 0.7
    text = re.sub(r"(?s)<style.*?</style>|<[^>]*>", " ", run.report.read_text())
    assert re.findall(r"(?i)\b(?:hours?|forecasts?|(?<!s )stays?(?! the same))\b", text) == []
    assert run.predictions["time"].null_count() == len(run.predictions)
    again = secondsite.validate(run.folder / "predictions.csv", resamples=0)
    for key in ("auroc", "slope", "sensitivity"):
        assert again.metrics["sites"]["h002"][key] == run.metrics["sites"]["h002"][key]
    found = secondsite.predict(run.model, f"{export}#h002").predictions
    assert found.equals(run.predictions.filter(site="h002"))


@pytest.mark.parametrize("kind", KINDS)
def test_a_command_that_a_model_cannot_serve_names_one_that_can(kind, runs, export, tmp_path):
    model = runs(kind, False).model
    for command in (
        lambda: secondsite.forecast(model, export, steps=1),
        lambda: secondsite.plan(model, export, tmp_path),
        lambda: secondsite.follow(model),
    ):
        with pytest.raises(InputError, match=r"train twin|Train a twin on stays"):
            command()
    if kind != "twin":
        with pytest.raises(InputError, match="A twin, an image model or a bare head can"):
            secondsite.prune(model, export, tmp_path)


ODD = {
    "separation": lambda rows: rows.with_columns(
        given="label", exact=pl.col("label") * 9 + pl.col("noise")
    ),
    "constant": lambda rows: rows.with_columns(same=7.1, word=pl.lit("x"), empty=None),
    "nothing but a constant": lambda rows: rows.select("site", "label", same=1.0),
    "huge": lambda rows: rows.with_columns(
        age=pl.when(pl.int_range(len(rows)) % 50 > 0).then("age").otherwise(1e37)
    ),
    "minute": lambda rows: rows.with_columns(pl.col("age") * 1e-30),
    "one outcome at a site": lambda rows: rows.filter(
        (pl.col("site") != "h000") | (pl.col("label") == 0)
    ),
    "one outcome": lambda rows: rows.with_columns(label=0),
    "one patient at a site": lambda rows: pl.concat(
        [rows[:1].with_columns(site=pl.lit("a")), rows[1:]]
    ),
    "no label at a site": lambda rows: rows.with_columns(
        label=pl.when(pl.col("site") != "h000").then("label")
    ),
    "a new category": lambda rows: rows.with_columns(
        stage=pl.when(pl.col("site") > "h000", stage="i").then("site").otherwise("stage")
    ),
}
REFUSED = {("one outcome", "trees"): "a smaller one grows no trees"}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("case", ODD)
def test_odd_data_gives_risks_or_a_clear_error(case, kind, tmp_path):
    path = write(tmp_path / "all.csv", rows := ODD[case](ROWS[:500]))
    if case == "separation":  # a copy of the label is refused unless it is listed
        listed = json.dumps(rows.drop("site", "label").columns)
        path = write(tmp_path / "site.toml", f'data = "all.csv"\npredictors = {listed}')
    if (case, kind) in REFUSED:
        with pytest.raises(InputError, match=REFUSED[case, kind]):
            fit(kind, path, tmp_path / "run", f"{path}#h002")
        return
    run = fit(kind, path, tmp_path / "run", f"{path}#h002")
    assert run.predictions["risk"].is_between(0, 1).all()
    assert not re.search(r"\b(nan|inf)\b", re.sub(r"<[^>]*>", " ", run.report.read_text()))
    assert not any("still moving" in said for said in run.metrics["notices"])
    if case == "a new category":
        assert any("an unknown category in stage" in said for said in run.metrics["notices"])


def test_many_internal_tests_are_shown_together_and_notices_stay_few():
    split = pl.Series(["test", "train", "train"] * 200)
    run = fit("regression", cohort(600, sites=150).with_columns(split=split))
    assert [row[0] for row in run.table.rows] == ["All sites together (internal test)"]
    rows = run.predictions
    expected = rows["label"].sum() / rows["risk"].sum()
    assert run.metrics["internal_tests"]["observed_expected"]["value"] == pytest.approx(expected)
    assert sum("only those are scored" in said for said in run.metrics["notices"]) == 1


def test_trees_resume_to_the_same_file(runs, export, tmp_path, monkeypatch):
    kind = "trees"
    fit_site, visited = options_of(kind).model_class().fit_site, []

    def stop_at_the_second(model, visit, checkpoint):
        visited.append(visit.fragment.name)
        if len(visited) == 2:
            raise KeyboardInterrupt
        fit_site(model, visit, checkpoint)

    expected = runs(kind, False).model.read_bytes()
    monkeypatch.setattr(options_of(kind).model_class(), "fit_site", stop_at_the_second)
    with pytest.raises(KeyboardInterrupt):
        fit(kind, export, tmp_path, f"{export}#*2")
    assert fit(kind, export, tmp_path, f"{export}#*2").model.read_bytes() == expected
    assert visited[:3] == ["h000", "h001", "h001"]


def consortium(kind, sites, folder):
    nodes = {name: Node(site, folder) for name, site in sites.items()}
    names = tuple(sites)
    job = Job(
        names[:-1],
        names[-1:],
        folder / "run",
        options_of(kind, epochs=6 if kind == "twin" else None),
        resamples=0,
    )
    return coordinate(job, lambda sent: {n: nodes[n].answer(sent[n]) for n in sent}, None)


@pytest.mark.parametrize("kind", KINDS)
def test_a_consortium_makes_the_same_file_and_report(kind, runs, export, tmp_path):
    report = consortium(kind, {f"h00{n}": f"{export}#h00{n}" for n in range(3)}, tmp_path)
    local = runs(kind, False)
    if kind == "regression":  # its sums are added in another order
        ours, theirs = (
            read_model_file(each.folder / "model.safetensors") for each in (report, local)
        )
        assert stored_card(ours.details["card"]) == stored_card(theirs.details["card"])
        np.testing.assert_allclose(*(f.tensors["parameters"] for f in (ours, theirs)), atol=1e-7)
        return
    assert (report.folder / "model.safetensors").read_bytes() == local.model.read_bytes()
    assert_same_scores(report, local)
    for key in ("coefficients", "committee"):
        assert report.metrics.get(key) == local.metrics.get(key)


def test_a_small_hospital_sends_no_term_beside_only_one_other(export, tmp_path):
    small = write(tmp_path / "small.csv", cohort(30, seed=4).drop("site"))
    sites = {"large": f"{export}#h000", "small": small, "outside": f"{export}#h002"}
    with pytest.raises(InputError, match="small is too small to hide its rows"):
        consortium("regression", sites, tmp_path)
    last = json.loads((tmp_path / "sent.jsonl").read_text().splitlines()[-1])
    assert (last["reply"]["failure"], "model" in last) == ("small", False)


@pytest.mark.parametrize("kind", NEW_KINDS)
def test_a_study_trains_the_same_model(kind, runs, export, tmp_path):
    settings = {"model": kind, "sites": str(export), "external": f"{export}#*2", "seeds": 1}
    found = secondsite.study(settings | {"resamples": 20}, cores=1).findings
    slope = dict(found.filter(measure="slope", scored="h002, external")["variant", "value"].rows())
    trained = runs(kind, False).metrics["sites"]["h002"]["slope"]["value"]
    # A study keeps its internal tests, where `train` fits a regression to every patient.
    assert (slope["preset"] == pytest.approx(trained)) == (kind != "regression")
    assert (slope["pooled"] == pytest.approx(slope["preset"])) == (kind == "regression")
    with pytest.raises(InputError, match="fisher is for a twin"):
        secondsite.study(settings | {"variants": ["fisher"]}, tmp_path / "other")


@pytest.mark.slow
@pytest.mark.parametrize("kind", NEW_KINDS)
def test_a_site_larger_than_memory_gives_the_same_risks(kind, runs, hospitals, monkeypatch):
    expected = runs(kind, True).predictions["risk"]
    monkeypatch.setattr(shards, "LARGE_CELLS", 1000)
    monkeypatch.setattr(shards, "SHARD_CELLS", 100_000)
    assert not read_site(hospitals[0]).data.values.flags.writeable
    found = fit(kind, hospitals[:2], None, hospitals[2]).predictions["risk"]
    np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.parametrize(
    ("kind", "timed"),
    [
        *((k, t) for k in NEW_KINDS for t in (False, True)),
        pytest.param("twin", False, marks=pytest.mark.slow),
    ],
)
def test_the_onnx_file_gives_the_risks_of_real_rows(kind, timed, runs, export, hospitals, tmp_path):
    run, site = runs(kind, timed), hospitals[2] if timed else f"{export}#h002"
    written = secondsite.export(run.model, tmp_path / "model.onnx")
    session, data = InferenceSession(written.path), read_site(site).data
    values = data.values[
        :, [data.variables.index(n) for n in json.loads(written.description["variables"])]
    ]
    inputs = np.split(values, data.offsets[1:-1])[:40] if timed else [values]
    found = np.concatenate([session.run(["risk"], {"values": each})[0][:, 0] for each in inputs])
    expected = secondsite.predict(run.model, site).predictions["risk"][: len(found)]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("kind", NEW_KINDS)
def test_a_patient_s_contributions_add_up_to_the_logit(
    kind, timed, runs, export, hospitals, tmp_path
):
    run, site = runs(kind, timed), hospitals[2] if timed else export
    rows = secondsite.predict(run.model, site).predictions
    names = rows["id"].unique(maintain_order=True)[[3, 8]].to_list()
    found = secondsite.explain(run.model, site, tmp_path, patient=names)
    sums = (
        pl.read_csv(tmp_path / "contributions.csv")
        .group_by("id", "time", maintain_order=True)
        .agg(pl.sum("contribution"))
    )
    expected = rows.filter(pl.col("id").is_in(names))["risk"]
    np.testing.assert_allclose(sums["contribution"], logit(expected), atol=1e-8)
    assert f"{names[0]} at" in found.pages["Patients"].read_text()
    assert f"{names[0]} at" not in found.report.read_text()
    secondsite.explain(run.model, site, tmp_path, force=True)
    assert not (tmp_path / "patients.html").exists()


@pytest.mark.parametrize("kind", KINDS)
def test_the_variables_that_matter_are_ranked_first(kind, runs, export, tmp_path):
    ranked = secondsite.explain(runs(kind, False).model, export, tmp_path).importance["variable"]
    assert set(ranked[:2]) <= {"age", "pressure", "marker"}
    assert "noise" in ranked[-3:]
    with pytest.raises(InputError, match="no patient or stay 'nobody'"):
        secondsite.explain(runs(kind, False).model, export, tmp_path / "next", patient="nobody")


def test_a_twin_s_contribution_is_the_effect_of_hiding_the_variable(trained, hospitals, tmp_path):
    rows = records(hospitals[2])
    rows = rows.filter(pl.col("id").is_in(rows["id"].unique().sort()[:3].implode()))
    name = rows["id"][0]
    found = secondsite.explain(trained.model, rows, tmp_path, patient=name).contributions
    whole, hidden = (
        logit(
            secondsite.predict(trained.model, each).predictions.filter(id=name)["risk"].to_numpy()
        )
        for each in (rows, rows.drop("HR"))
    )
    np.testing.assert_allclose(
        found.filter(variable="HR")["contribution"], whole - hidden, atol=1e-4
    )


@pytest.mark.slow
def test_neither_torch_nor_lightgbm_enters_the_user_s_process(export, tmp_path):
    script = """
import sys, secondsite
from secondsite.report import canvas
canvas._svg = lambda *_: b""
site, out = sys.argv[1:]
for train in (secondsite.train_regression, secondsite.train_trees):
    model = train(site, out + "/run", resamples=0, force=True).model
    secondsite.predict(model, site)
    secondsite.explain(model, site, out + "/explained", force=True)
    secondsite.export(model, out + "/model.onnx", force=True)
    secondsite.recalibrate(model, site, resamples=0)
settings = {"model": "trees", "sites": site, "variants": ["preset", "lightgbm"], "seeds": 1}
secondsite.study(settings | {"resamples": 20}, cores=1)
assert not {"torch", "lightgbm"} & set(sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script, export, tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
