"""What a fitted `Twin` gives its user: states, losses and settings."""

import numpy as np
import polars as pl
import pytest
import torch
from builders import cohort, first_stays, read_site, records
from manual import ROOT
from user_modules import Transformer, mlp

import secondsite
from secondsite import ImageClassifier, InputError, Twin, describe_site, load
from secondsite.learners.torch_io import rounded_visits
from secondsite.report.models import loss_supplement
from secondsite.training import Visit

pytestmark = pytest.mark.usefixtures("rough_fisher", "large_batches", "few_paths")
SIZES = {"width": 9, "state": 6, "memory": 10, "decoding": 7}


@pytest.fixture(scope="module")
def tables(hospitals):
    return {site.name: first_stays(records(site), 60) for site in hospitals}


def as_visits(table):
    irregular = table.filter(pl.col("time").is_in([1, 2, 5, 7, 12]))
    return describe_site(irregular, step="visit", time_unit="days")


def test_states_are_the_encoder_s_outputs_in_the_order_of_the_risks(trained, tables):
    twin = load(trained.model, device="cpu")
    sites = {"b": tables["east"].reverse(), "a": first_stays(tables["south"], 3)}
    states, risks, network = twin.states(sites), twin.predict_risks(sites), twin.model_.network
    assert states.shape == (len(risks), 32)
    for name, table in sites.items():
        stay = table.filter(id=table["id"].max()).sort("time")
        values = stay.select(pl.col(v.name).cast(pl.Float32) for v in network.variables).to_torch()
        literal = network.encoder(network.inputs(values[:, None]).stacked())[:, 0].detach()
        rows = ((risks["site"] == name) & (risks["id"] == stay["id"][0])).to_numpy()
        np.testing.assert_allclose(states[rows], literal, atol=1e-5)
    with pytest.raises(InputError, match="not fitted"):
        Twin().states(sites)
    assert not hasattr(Twin(), "history_")


@pytest.mark.parametrize("kind", ["stays", "visits", "cohort"])
def test_the_sizes_and_the_learning_rate_take_effect_and_come_back(kind, tables, tmp_path):
    north = tables["north"]
    site = {"stays": north, "visits": as_visits(north), "cohort": cohort(200, 1).drop("site")}[kind]
    slow, fast = (
        Twin(epochs=1, rounds=2, seed=4, learning_rate=rate, **SIZES).fit(site)
        for rate in (1e-7, 1e-2)
    )
    weights = fast.model_file().group("weights")
    assert weights["encoder.2.weight"].shape == (6, 9)
    assert (weights["gru.weight_hh_l0"].shape, weights["decoder.0.bias"].shape) == ((30, 10), (7,))
    # The risk head starts at 0, and a step of Adam moves it by about the learning rate.
    assert np.abs(slow.model_file().tensors["weights.head.weight"]).max() < 1e-4
    assert np.abs(weights["head.weight"]).max() > 1e-3
    fast.save(tmp_path / "twin.safetensors")
    loaded = load(tmp_path / "twin.safetensors")
    given = {name: value for name, value in fast.get_params().items() if value is not None}
    assert given.items() <= loaded.get_params().items()
    assert loaded.history_.equals(fast.history_)
    loaded.fit(site)
    assert loaded.model_file().to_bytes() == fast.model_file().to_bytes()


def test_a_twin_of_visits_forecasts_with_a_user_s_modules(tables):
    site = as_visits(tables["north"])
    twin = Twin(epochs=2, encoder=mlp, transition=Transformer).fit(site)
    stay, patient = (
        first_stays(tables["east"], 1).filter(pl.col("time") < 8),
        secondsite.follow(twin),
    )
    stay = stay.filter(pl.col("time").is_in([1, 2, 5, 7])).select(
        "id", "time", "HR", "MAP", "Resp", "Temp", "O2Sat"
    )
    risks = [patient.update(row) for row in stay.drop("id").iter_rows(named=True)]
    np.testing.assert_allclose(risks, twin.predict_risks(as_visits(stay))["risk"], rtol=1e-4)
    whole = secondsite.forecast(twin, as_visits(stay), ahead="9d").forecast
    np.testing.assert_allclose(patient.forecast(ahead="9d")["mean"], whole["mean"], rtol=1e-4)


@pytest.mark.slow
def test_a_study_s_variants_take_sizes_rates_and_modules_on_two_cores():
    def linear(inputs, memory):  # it cannot be imported, so it must be sent to the workers
        return torch.nn.Linear(inputs, memory)

    custom = {name: {name: size} for name, size in SIZES.items() if name != "decoding"}
    custom |= {"rate": {"learning_rate": 0.03}, "linear": Twin(epochs=2, transition=linear)}
    study = {"sites": cohort(1500, 1), "seeds": 1, "epochs": 2, "resamples": 20, "custom": custom}
    found = secondsite.study(study | {"variants": ["preset", *custom]}, cores=2).findings
    briers = found.filter(pl.col("variant").is_in(["preset", *custom]), measure="brier")
    briers = briers.filter(scored=briers["scored"][0]).unique("variant", maintain_order=True)
    assert briers["variant"].n_unique() == briers["value"].n_unique() == 6


def test_the_history_has_each_epoch_and_travels_with_the_model(tables):
    north, south = ({name: tables[name]} for name in ("north", "south"))
    twin = Twin(epochs=2, rounds=2, fragments=2, preset="paper").fit(north)
    assert twin.history_.select("site", "round", "epoch", "kept").rows() == [
        (f"north {part}/2", round_, epoch, epoch == 2)
        for round_ in (1, 2)
        for part in (1, 2)
        for epoch in (1, 2)
    ]
    run = secondsite.train_twin(south, from_model=twin, resamples=0)
    history = run.learner.history_
    assert history.head(8).equals(twin.history_)
    assert history["site"][8:].to_list() == ["south"] * 2
    assert run.metrics["training"]["history"] == history.to_dicts()
    for loss in (*history["train_loss"], *history["tune_loss"].drop_nulls()):
        assert loss == float(f"{loss:.4g}")


def test_the_report_draws_the_losses_and_says_that_training_was_cut_short(trained):
    assert b"Epoch that was kept" in (trained.folder / "figures" / "losses.svg").read_bytes()
    best = trained.learner.history_.filter(
        pl.col("tune_loss") == pl.col("tune_loss").min().over("site")
    )
    assert trained.metrics["training"]["still_improving"] == best.filter(epoch=4)["site"].to_list()
    assert "north" in trained.metrics["training"]["still_improving"]
    words = "ended at its limit of epochs while the tune loss was still improving"
    assert any(words in notice for notice in trained.metrics["notices"])


def test_a_run_that_stopped_by_itself_is_not_said_to_be_cut_short(caplog):
    visit = Visit("$a$ <b>", "a", 10, 2, 1, ((2.0, 1.0), (1.5, 1.1)))
    supplement = loss_supplement([visit] * 9)
    assert (supplement.metrics["training"]["still_improving"], caplog.text) == ([], "")
    (figure,) = supplement.sections[0].figures
    assert "4 of the 9" in figure.caption
    assert b"$a$ &lt;b&gt;, round 9" in figure.content


def test_a_tune_loss_of_too_few_patients_is_in_no_file(tables):
    small = first_stays(tables["north"], 30)
    assert 0 < len(read_site(small).parts(0)[1]) < 5
    twin = Twin(epochs=2).fit(small)
    assert twin.history_.select("train_loss", "tune_loss").null_count().row(0) == (0, 2)
    (visit,) = twin.model_file().details["visits"]
    assert [tune for _, tune in visit["losses"]] == [None, None]
    visits = (Visit("a", "a", 10, 1, 1, ((1.0, 2.0),), True),)
    assert not rounded_visits(visits, 8, tune_patients=7)[0].still_improving


@pytest.mark.parametrize("name", ["version1/twin", "version2/twin"])
def test_an_old_file_has_an_empty_history(name, trained):
    history = load(ROOT / "tests" / "release" / f"{name}.safetensors").history_
    assert (len(history), history.schema) == (0, trained.learner.history_.schema)


def test_an_image_model_that_is_trained_by_epochs_has_a_history(clinics):
    tiny = {"backbone": "test_resnet", "weights": "random", "size": 32, "epochs": 2}
    run = secondsite.train(ImageClassifier(**tiny), clinics[0], resamples=0)
    assert run.learner.history_["epoch"].to_list() == [1, 2]
    assert run.metrics["training"]["history"] == run.learner.history_.to_dicts()
