"""Models of visits, on simulated eyes whose truth is known."""

import json
import shutil
from datetime import timedelta
from functools import partial

import numpy as np
import polars as pl
import pytest
import shortcuts
from builders import write
from manual import ROOT, follow
from polars.testing import assert_frame_equal

import secondsite
from secondsite import InputError, describe_site
from secondsite.commands.demo import draw_clinics
from secondsite.datasets.drawn_fundi import CAMERAS, true_effect
from secondsite.estimators import Twin, load
from secondsite.federation.coordinator import Job, coordinate
from secondsite.federation.flower.superlink import fedavg
from secondsite.federation.node import Node
from secondsite.forecasting.forecast import forecast_frame, single_paths
from secondsite.learners.options import TwinOptions
from secondsite.learners.twin.routes import routes_to
from secondsite.storage.model_file import read_model_file

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def demo(shared):
    """The demo at its real size, since the tests check what it claims. None reads its forecast."""
    with pytest.MonkeyPatch.context() as patch, shortcuts.undrawn(), shortcuts.rough_fisher():
        patch.setattr("secondsite.commands.demo.forecast", partial(secondsite.forecast, paths=4))
        return shared("visit-demo", lambda folder: secondsite.demo(folder, visits=True))


@pytest.fixture(scope="module")
def east(demo):
    return demo.folder / "simulated-eyes" / "east"


@pytest.fixture(scope="module")
def small(shared):
    """Three clinics of a few patients."""
    return shared("small-clinics", lambda folder: draw_clinics(folder, 12, 1)[0])


def visits_of(clinic, eyes=None):
    table = pl.read_csv(clinic / "visits.csv")
    return table.filter(pl.col("id").rank("dense") <= (eyes or len(table)))


def site(table, clinic=None, **more):
    photographs = {"images": clinic / "images"} if clinic else {"ignore": "image"}
    settings = {"step": "visit", "time_unit": "years", "treatments": "injections"}
    return describe_site(table, **settings | photographs | more)


def plan(*doses):
    return pl.DataFrame({"step": range(1, len(doses) + 1), "injections": doses})


def test_photographs_help_at_the_unseen_clinic_and_the_intervals_hold(demo):
    found = demo.metrics["sites"]["east"]
    without = json.loads((demo.folder / "no-photographs" / "metrics.json").read_text())
    assert found["auroc"]["value"] >= without["sites"]["east"]["auroc"]["value"] + 0.05
    for name in ("thickness", "acuity"):
        assert 0.87 <= found[f"coverage_{name}"]["value"] <= 0.93
        assert found[f"rmse_difference_{name}"]["upper"] < 0
    assert found["image_state_mse"]["value"] < 1.1 * found["image_state_carried_mse"]["value"]


def test_injections_have_the_true_effect_which_grows_with_time(demo, east):
    found = secondsite.forecast(
        demo.model,
        east,
        ahead=["2y", "6mo"],
        at="0y",
        plan=plan(1, 1),
        against=plan(0, 0),
        paths=20,
    ).forecast.filter(variable="thickness")
    width = pl.col("upper") - pl.col("lower")
    near, far = (
        found.group_by("ahead").agg(pl.mean("difference"), width.mean()).sort("ahead").rows()
    )
    assert (near[0], far[0]) == (0.5, 2)
    assert far[1] < near[1] < 0
    assert far[1] == pytest.approx(true_effect(CAMERAS[2], 2, eyes=300), rel=0.5)
    assert far[2] > near[2]


@pytest.mark.usefixtures("undrawn")
def test_the_report_speaks_of_visits_and_validate_repeats_it(demo):
    page = demo.report.read_text()
    assert all(part in page for part in ("Forecasts of later visits", "Years 1–2", "Image state"))
    assert not any(part in page for part in ("patient-days", "Utility", "hour of the stay"))
    again = secondsite.validate(demo.folder / "predictions.csv").metrics["sites"]["east"]
    assert "alarms_per_100_days" not in again
    for key in ("auroc", "auroc_years_1_2", "slope"):
        assert again[key] == demo.metrics["sites"]["east"][key]


def test_a_later_photograph_never_changes_an_earlier_risk(demo, east):
    table = visits_of(east, 20)
    swapped = pl.when(pl.col("time") > 1).then(pl.col("image").reverse()).otherwise("image")
    one, other = (
        secondsite.predict(demo.model, site(rows, east)).predictions
        for rows in (table, table.with_columns(image=swapped))
    )
    early = one["time"] <= 1
    np.testing.assert_allclose(one["risk"].filter(early), other["risk"].filter(early), atol=1e-6)
    assert (one["risk"] - other["risk"]).abs().max() > 0.05


def test_the_gap_changes_the_forecast_and_the_unit_of_time_does_not(demo, east):
    table = visits_of(east, 4)
    years, days, later = (
        secondsite.forecast(demo.model, site(rows, east, time_unit=unit), ahead="1y").forecast
        for rows, unit in (
            (table, "years"),
            (table.with_columns(pl.col("time") * 365.25), "days"),
            (table.with_columns(pl.col("time") * 3), "years"),
        )
    )
    np.testing.assert_allclose(years["mean"], days["mean"], atol=1e-3)
    with pytest.raises(InputError, match="Check time_unit"):
        secondsite.predict(demo.model, site(table, east, time_unit="days"))
    in_days = visits_of(east, 1).with_columns(pl.col("time") * 600)
    with pytest.raises(InputError, match="Check time_unit"):
        secondsite.predict(demo.model, site(in_days, east, time_unit="hours"))
    assert set(days["ahead"]) == {365.25}
    assert (years["mean"] - later["mean"]).abs().max() > 0.01


def test_a_time_ahead_does_not_depend_on_the_others(demo, east):
    eyes = site(visits_of(east, 3), east)
    alone = secondsite.forecast(demo.model, eyes, ahead=timedelta(days=730.5)).forecast
    among = secondsite.forecast(demo.model, eyes, ahead=["1mo", "1 yr", "2y"]).forecast
    assert_frame_equal(alone.drop("step"), among.filter(step=3).drop("step"))


def test_single_paths_reach_the_times_ahead_with_the_forecast_s_risks(demo, east):
    twin, eyes = load(demo.model).model_, site(visits_of(east, 3), east)
    asked = {"ahead": ["6mo", "2y"], "plan": plan(1, 0), "paths": 40}
    summary, paths = forecast_frame(twin, eyes, **asked), single_paths(twin, eyes, **asked)
    keys = ["id", "time", "step", "variable", "rare", "ahead"]
    found = paths.group_by(keys, maintain_order=True).agg(mean=pl.mean("value"))
    assert_frame_equal(found[keys], summary[keys])
    for variable, tolerance in (("risk", 1e-6), ("thickness", 0.5)):
        ours, theirs = (frame.filter(variable=variable)["mean"] for frame in (found, summary))
        np.testing.assert_allclose(ours, theirs, 0, tolerance)


def test_the_chart_of_an_eye_shows_its_photographs(demo, east, tmp_path):
    table = visits_of(east, 1)
    eye, out = site(table, east), tmp_path / "forecast.csv"
    page = secondsite.forecast(demo.model, eye, out, ahead="1y", chart=table["id"][0]).chart
    assert page.read_text().count("data:image/jpeg") == table["image"].count()


def test_a_route_has_a_visit_where_the_plan_changes():
    doses = np.array([1, 1, np.nan, np.nan]).reshape(4, 1, 1)
    routes = routes_to(np.array([1.0, 3, 4, 900]), [doses], 1.5)
    assert [route.hours.tolist() for route in routes[:3]] == [[1], [1.5, 1.5], [1.5, 1.5, 1]]
    assert routes[3].plan_step.tolist() == [1, 1] + [3] * 12


def test_following_an_eye_gives_the_numbers_of_the_commands(demo, east):
    table = visits_of(east).filter(pl.len().over("id") >= 5)
    table, eye = table.filter(id=table["id"][0]), secondsite.follow(demo.model)
    rows = table.with_columns(image=f"{east}/images/" + pl.col("image")).iter_rows(named=True)
    risks = [eye.update(row) for row in rows]
    whole = secondsite.predict(demo.model, site(table, east)).predictions
    np.testing.assert_allclose(risks, whole["risk"], atol=1e-5)
    asked = {"ahead": ["6mo", "2y"], "plan": plan(1, 0)}
    expected = secondsite.forecast(demo.model, site(table, east), **asked).forecast
    assert_frame_equal(eye.forecast(**asked), expected.drop("id", "time"), abs_tol=0.02)
    for row, cause in (({}, "needs a time"), ({"time": 99, "image": "x.jpg"}, "x.jpg is missing")):
        with pytest.raises(InputError, match=cause):
            eye.update(row)


def test_a_counterfactual_of_what_was_given_repeats_the_visits(demo, east):
    table = visits_of(east, 12).filter(pl.len().over("id") >= 3)
    found = secondsite.forecast(demo.model, site(table, east), steps=2, at=0, counterfactual=True)
    rows = found.forecast.filter(variable="thickness")
    real = table.filter(pl.int_range(pl.len()).over("id").is_in([1, 2]))
    np.testing.assert_allclose(rows["mean"], real["thickness"], atol=0.05)
    np.testing.assert_allclose(rows["ahead"], real["time"], atol=1e-4)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"ahead": "6m"}, "6 minutes or 6 months"),
        ({"ahead": "2"}, "clear unit"),
        ({"ahead": "0d"}, "must be over 0"),
        ({}, "either `steps` or"),
        ({"ahead": "1y", "steps": 2}, "either `steps` or"),
        ({"ahead": "1y", "at": 0, "counterfactual": True}, "Give `steps`"),
    ],
)
def test_an_unclear_time_ahead_is_refused(asked, message):
    with pytest.raises(InputError, match=message):
        secondsite.forecast("model", "site", **asked)


def test_the_file_travels_alone_and_anchors_the_image_state(
    demo, small, tmp_path, rough_fisher, large_batches
):
    shutil.copy(demo.model, model := tmp_path / "twin.safetensors")
    run = secondsite.train_twin(small[0], from_model=model, epochs=1, resamples=0)
    before, after = read_model_file(model), run.model_file()
    assert all((after.group("images")[k] == t).all() for k, t in before.group("images").items())
    names = [v["name"] for v in after.details["variables"] if not v["treatment"]]
    fisher = after.tensors["fisher.encoder.0.weight"]
    assert fisher[:, 0, names.index("photograph: image model")].any()
    assert after.tensors["fisher.widening"].any()


def test_a_site_with_no_photographs_gets_a_notice(demo, small, caplog, rough_fisher, large_batches):
    secondsite.train_twin(site(visits_of(small[0])), from_model=demo.model, epochs=1, resamples=0)
    assert "learned from photographs, but site has none" in caplog.text


@pytest.mark.parametrize("strategy", ["relay", "fedavg"])
def test_a_consortium_trains_on_the_default_backbone(
    small, tiny_default, strategy, tmp_path, monkeypatch, undrawn, rough_fisher
):
    monkeypatch.setattr("secondsite.learners.images.settings.SIZES", {None: 96})
    nodes = {
        clinic.name: Node(clinic, write(tmp_path / clinic.name / "x", "").parent)
        for clinic in small
    }
    job = Job(
        ("north", "south"),
        ("east",),
        tmp_path / "out",
        TwinOptions(epochs=1),
        None,
        strategy,
        0,
    )
    report = coordinate(job, lambda sent: {n: nodes[n].answer(p) for n, p in sent.items()}, fedavg)
    assert report.metrics["sites"]["east"]["image_state_mse"]["value"] > 0
    if strategy == "relay":
        alone = Twin(epochs=1).fit(small[:2]).model_file()
        assert alone.to_bytes() == (report.folder / "model.safetensors").read_bytes()


def test_a_twin_of_visits_is_exported_and_planned_with(demo, east, tmp_path):
    plain = demo.folder / "no-photographs"
    assert secondsite.export(plain, tmp_path / "twin.onnx").largest_gap < 1e-4
    with pytest.raises(InputError, match="reads photographs cannot be exported"):
        secondsite.export(demo.model, tmp_path / "other.onnx")
    eyes = site(visits_of(east, 4), east)
    best = secondsite.plan(demo.model, eyes, steps=2, target="thickness=:200")
    assert best.plan["injections"].mean() > 0.5


@pytest.mark.parametrize("kind", ["regression", "trees"])
def test_regression_and_trees_read_visits_and_their_gaps(kind, east):
    table = visits_of(east).with_columns(label=(pl.col("time").diff().over("id") > 0.8).cast(int))
    run = getattr(secondsite, f"train_{kind}")(site(table, min_cell_count=1), resamples=0)
    assert run.metrics["sites"]["site"]["auroc"]["value"] > 0.97
    assert run.metrics["settings"]["step"] == "visit"


def test_the_tutorial(
    demo, small, cli, tmp_path, monkeypatch, undrawn, rough_fisher, large_batches
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    (tmp_path / "demo" / "image-model").symlink_to(demo.folder / "image-model")
    (tmp_path / "demo" / "simulated-eyes").symlink_to(small[0].parent)
    _, (inspected, *_) = follow(ROOT / "docs" / "tutorials" / "visits.md", cli)
    assert "24 records of 12 patients" in inspected
    assert set(pl.read_csv("forecast.csv")["ahead"]) == {0.5, 2}
    assert "The visits and their photographs" in (tmp_path / "forecast-chart.html").read_text()
