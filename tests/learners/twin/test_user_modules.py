from dataclasses import replace
from functools import partial
from operator import itemgetter

import numpy as np
import polars as pl
import pytest
import shortcuts
import torch
import truth
from builders import cohort, first_stays, read_site
from torch import nn
from user_modules import Transformer, lstm, mlp

import secondsite
from secondsite import InputError, Twin, describe_site, load
from secondsite.learners.registry import NeedsModules
from secondsite.learners.twin import modules
from secondsite.learners.twin.batches import StaySamples
from secondsite.learners.twin.network import TwinNetwork
from secondsite.learners.twin.settings import PRESETS
from secondsite.learners.variables import updated_variables
from secondsite.storage import checkpoints
from secondsite.training import Journey
from secondsite.training.fit import SiteFit

pytestmark = pytest.mark.usefixtures("rough_fisher", "large_batches", "few_paths")
CODE = {"encoder": mlp, "transition": Transformer}
SMALL = {"state": 8, "memory": 8, "epochs": 2, "device": "cpu"}


def rows(seed, stays=40):
    """Short simulated stays, whose label is a fever, so that a few of them can teach it."""
    table = truth.cohort(truth.NORTH, stays, seed)[1].records(str(seed)).filter(pl.col("time") < 16)
    return table.with_columns(label=(pl.col("Temp") > pl.col("Temp").median()).fill_null(False))


def site(table, name):
    return describe_site(table, treatments=[t for t in truth.EFFECTS if t in table], name=name)


NORTH, SOUTH = site(rows(0).drop("HR", "fluids"), "north"), site(rows(1), "south")
EAST = rows(2, 4)


@pytest.fixture(scope="module")
def twin():
    """Its second site brings a new variable and a new treatment."""
    with shortcuts.rough_fisher(), shortcuts.large_batches(), shortcuts.few_paths():
        return Twin(cmp=0.1, **SMALL, **CODE).fit([NORTH, SOUTH])


def network_with(stays, **factories):
    torch.manual_seed(0)
    variables = updated_variables([], stays, "site")
    return TwinNetwork(variables, replace(PRESETS["default"], memory=8), factories).eval()


@pytest.fixture(scope="module")
def stays():
    return read_site(site(rows(3, 12), "west")).data


@pytest.mark.parametrize("transition", [Transformer, lstm, partial(nn.GRU, batch_first=True)])
def test_steps_from_any_origin_equal_the_whole_stay_in_value_and_gradient(
    transition, stays, monkeypatch
):
    monkeypatch.setattr(modules, "CPU_STEPS", 20)
    network = network_with(stays, encoder=mlp, transition=transition)
    values = StaySamples(stays, network).load(np.arange(3), torch.device("cpu")).values
    whole, scaling = network.read(values), network.scaling
    at, stay = torch.tensor([[5, 0, 2, 5], [0, 1, 2, 0]])
    state = whole.map(itemgetter((at, stay)))
    for _ in range(3):
        doses, at = scaling.scale_doses(values[at, stay][:, scaling.given]), at + 1
        state = network.advance(state, doses, *scaling.scale(values[at, stay]))
        torch.testing.assert_close(state.memory, whole.memory[at, stay])
    weights = [*network.encoder.module.parameters(), *network.transition_module.module.parameters()]
    ours, theirs = (
        torch.autograd.grad(memory.square().sum(), weights, retain_graph=True)
        for memory in (state.memory, whole.memory[at, stay])
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-3)


def test_a_torch_gru_with_the_built_in_one_s_weights_gives_its_forecasts(trained):
    builtin, swapped = (load(trained.model, device="cpu") for _ in "ab")
    old = builtin.model_.network
    new = TwinNetwork(
        old.variables, old.settings, {"transition": partial(nn.GRU, batch_first=True)}
    )
    weights = {
        k.replace("gru.", "transition_module.module."): t for k, t in old.state_dict().items()
    }
    new.load_state_dict(weights, strict=False)
    swapped.model_.network, swapped.model_.journey = new, Journey()
    options = {"steps": 4, "plan": truth.plan(4, fluids=1), "at": 3, "paths": 20}
    one, other = (secondsite.forecast(t, EAST, **options).forecast for t in (builtin, swapped))
    np.testing.assert_allclose(one["mean"], other["mean"], rtol=1e-4, atol=1e-5)


def test_new_inputs_change_nothing_until_they_are_trained_and_then_are_anchored(twin, stays):
    network = network_with(read_site(NORTH).data, **CODE)

    def memory():
        batch = StaySamples(stays, network).load(np.arange(3), torch.device("cpu"))
        return network.eval().read(batch.values).memory

    before = memory()
    network.grow(updated_variables(network.variables, stays, "west"))
    torch.testing.assert_close(memory(), before)
    tensors = twin.model_file().tensors
    for name in ("encoder.added", "transition_module.added", "transition_module.module.gate"):
        assert tensors[f"weights.{name}"].any()
        assert tensors[f"fisher.{name}"].any()


@pytest.mark.parametrize("transition", [Transformer, lstm])
def test_following_a_patient_gives_the_risks_and_forecasts_of_the_whole_stay(transition, twin):
    if transition is lstm:
        twin = Twin(**SMALL, transition=lstm).fit(SOUTH)
    stay, patient = first_stays(EAST, 1), secondsite.follow(twin)
    names = [variable.name for variable in twin.model_.network.variables]
    risks = [patient.update(row) for row in stay.select(names).iter_rows(named=True)]
    assert np.std(risks) > 0
    np.testing.assert_allclose(risks, twin.predict_risks(stay)["risk"], rtol=1e-4)
    whole = secondsite.forecast(twin, stay, steps=3, paths=20).forecast
    np.testing.assert_allclose(patient.forecast(3, paths=20)["mean"], whole["mean"], rtol=1e-4)


def test_the_file_needs_the_same_code_again(twin, trained, tmp_path):
    twin.save(path := tmp_path / "twin.safetensors")
    again = load(path, device="cpu", **CODE)
    assert again.model_file().to_bytes() == path.read_bytes()
    assert again.predict_risks(EAST).equals(twin.predict_risks(EAST))
    assert again.get_params()["transition"] is Transformer
    for code, message in [
        ({}, r"twin.safetensors holds .* secondsite.load\(path, encoder=..., transition=...\)"),
        ({"encoder": mlp}, "transition=..."),
        (CODE | {"transition": lstm}, "`transition` has other weights"),
        (CODE | {"transition": partial(Transformer, heads=4)}, "gives other outputs"),
        (CODE | {"transition": partial(Transformer, causal=False)}, "looks ahead"),
        (CODE | {"encoder": nn.Linear(2, 2)}, "must be a function"),
    ]:
        with pytest.raises(NeedsModules, match=message) as refused:
            load(path, **code)
        assert "damaged" not in str(refused.value)
    with pytest.raises(InputError, match="no use for `encodr`"):
        load(path, encodr=mlp)
    with pytest.raises(InputError, match="built-in `encoder`"):
        load(trained.model, encoder=mlp)


class Sequence(nn.Module):
    def __init__(self, inputs, memory, then):
        super().__init__()
        self.linear, self.then = nn.Linear(inputs, memory), then

    def forward(self, x):
        return self.then(self.linear(x).mT).mT


@pytest.mark.parametrize(
    ("name", "factory", "message"),
    [
        ("encoder", nn.Linear(3, 3), "must be a function that returns a torch module"),
        ("encoder", "linear", "must be a function"),
        ("encoder", lambda i, s: np.tanh, "not a torch module"),
        ("encoder", lambda: nn.Identity(), r"was called with \(\d+, 8\), and failed"),
        ("encoder", lambda i, s: nn.Linear(i, s + 1), r"into \(16, 8\), but it gave \(16, 9\)"),
        ("encoder", lambda i, s: nn.Linear(i + 1, s), "failed on"),
        ("encoder", lambda i, s: nn.Sequential(nn.Linear(i, s), nn.Softmax(0)), "mixes"),
        ("transition", nn.GRU, "batch_first=True"),
        ("transition", lambda i, m: nn.GRU(i, m // 2, 1, True, True, 0, True), "looks ahead"),
        ("transition", partial(Transformer, causal=False), "looks ahead"),
        ("transition", partial(Transformer, causal=False, gate=0.0), "looks ahead"),
        ("transition", lambda i, m: Sequence(i, m, nn.Conv1d(m, m, 3, padding=1)), "looks ahead"),
        ("transition", lambda i, m: Sequence(i, m, nn.BatchNorm1d(m)), "looks ahead"),
        ("transition", lambda i, m: Sequence(i, m, torch.randn(m, 1).mul), "state_dict"),
        ("transition", lambda i, m: Sequence(i, m, lambda x: x + x.requires_grad), "gradients"),
    ],
)
def test_a_module_that_would_go_wrong_is_refused_before_training(
    name, factory, message, monkeypatch
):
    monkeypatch.delattr(SiteFit, "epoch")
    with pytest.raises(InputError, match=message):
        Twin(**SMALL, **{name: factory}).fit(NORTH)


def test_running_out_of_memory_is_blamed_on_neither_the_file_nor_the_module(twin, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")

    file = twin.model_file()
    monkeypatch.setattr(twin, "model_file", lambda: file)
    for owner, method in [(TwinNetwork, "to"), (Transformer, "forward")]:
        monkeypatch.setattr(owner, method, exhausted)
        with pytest.raises(torch.OutOfMemoryError):
            load(twin)


def test_the_seed_decides_a_module_s_weights_and_dropout_and_nothing_else_does():
    def fitted(seed):
        twin = Twin(seed=seed, **SMALL, **CODE).fit(cohort(150, 1).drop("site"))
        return twin.model_file().tensors["weights.encoder.module.0.weight"]

    first = fitted(1)
    state = torch.manual_seed(5).get_state()
    assert np.array_equal(fitted(1), first)
    assert not np.array_equal(fitted(2), first)
    assert torch.equal(torch.get_rng_state(), state)


def test_every_command_takes_the_fitted_learner(twin, tmp_path, undrawn):
    plan = {"plan": truth.plan(2, fluids=1), "steps": 2, "at": 4, "paths": 10}
    for options in ({}, {"counterfactual": True}):
        assert secondsite.forecast(twin, EAST, **plan, **options).forecast["mean"].is_finite().all()
    assert len(secondsite.plan(twin, first_stays(EAST, 1), steps=2, paths=10).plan)
    predicted = secondsite.predict(twin, EAST, device="cpu")
    assert predicted.predictions.equals(twin.predict_risks(EAST))
    secondsite.explain(twin, EAST, tmp_path / "explained", resamples=0)
    large = site(rows(4, 400).filter(pl.col("time") > 11), "large")
    for command in (secondsite.recalibrate, secondsite.prune):
        run = command(twin, large, tmp_path / command.__name__, resamples=0)
        np.testing.assert_allclose(run.learner.states(EAST), twin.states(EAST), atol=1e-6)
    with pytest.raises(InputError, match="`transition` cannot be exported"):
        secondsite.export(twin, tmp_path / "twin.onnx")


@pytest.mark.slow
def test_a_twin_with_only_a_user_s_encoder_is_exported(tmp_path):
    twin = Twin(**SMALL, encoder=mlp).fit([NORTH, SOUTH])
    secondsite.export(twin, tmp_path / "twin.onnx")  # which compares the file with the twin


def test_an_interrupted_run_resumes_to_the_same_model(twin, tmp_path, monkeypatch, undrawn):
    monkeypatch.setattr(checkpoints, "LEAST_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "MOST_SHARE", float("inf"))
    epoch, started = SiteFit.epoch, []

    def interrupted(fit, *arguments):
        started.extend([fit.name] * isinstance(fit.module, TwinNetwork))
        if started == ["north", "north", "south", "south"]:
            raise KeyboardInterrupt
        epoch(fit, *arguments)

    monkeypatch.setattr(SiteFit, "epoch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        secondsite.train(twin, [NORTH, SOUTH], tmp_path, resamples=0)
    run = secondsite.train(twin, [NORTH, SOUTH], tmp_path, resamples=0)
    assert len(started) == 5
    assert run.model.read_bytes() == twin.model_file().to_bytes()
    assert "the user's Transformer" in run.metrics["settings"]["transition"]


def test_a_float_mask_means_the_same_in_prediction_as_in_training():
    def fading(inputs, memory):
        module, ago = Transformer(inputs, memory), torch.arange(500)[:, None] - torch.arange(500)
        module.mask -= 0.2 * ago
        return module

    transition, x = modules.UserTransition(fading, 5, 8), torch.randn(12, 3, 5)
    trained = transition.whole_stays(x)[0]
    with torch.no_grad():
        torch.testing.assert_close(transition.whole_stays(x)[0], trained)
