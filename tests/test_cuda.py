"""What only a GPU can show. With one present, the other tests' commands run on it too."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import truth
from builders import first_stays, read_site, write
from pictures import read_photos
from polars.testing import assert_frame_equal
from references import exact_fisher, median_error, trainable
from user_modules import Transformer, lstm, mlp

import secondsite
from secondsite import Twin
from secondsite.learners.registry import load
from secondsite.learners.twin.batches import StaySamples
from secondsite.learners.twin.objective import twin_objective
from secondsite.training import Fragment, Recipe, signed_fisher, tour

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
DEVICES = ("cuda", "cpu")
ROWS = truth.cohort(truth.NORTH, 20, 1)[1].records("north")


def test_a_twin_answers_alike_on_both_devices(skilled, tmp_path):
    gpu, cpu = (secondsite.predict(skilled, ROWS, device=d).predictions for d in DEVICES)
    assert_frame_equal(gpu.drop("alarm"), cpu.drop("alarm"), rel_tol=1e-4)
    plan = truth.plan(6, fluids=1)
    for options in ({}, {"plan": plan}, {"plan": plan, "counterfactual": True}):
        gpu, cpu = (
            secondsite.forecast(skilled, ROWS, steps=6, at=4, device=d, **options).forecast
            for d in DEVICES
        )
        assert_frame_equal(gpu, cpu, abs_tol=0.02)
    gpu, cpu = (secondsite.plan(skilled, ROWS, tmp_path / d, budget=3, device=d) for d in DEVICES)
    assert_frame_equal(gpu.plan, cpu.plan)


def test_the_fisher_passes_through_the_gpu_s_gru(skilled):
    stays = read_site(truth.site(truth.cohort(truth.NORTH, 6, 1)[1])).data
    gpu, cpu = (load(skilled, d).network.eval() for d in DEVICES)
    rng, weights = np.random.default_rng(0), trainable(gpu)
    fast = signed_fisher(gpu, twin_objective, StaySamples(stays, gpu), weights, 300, rng)
    exact = exact_fisher(cpu, twin_objective, StaySamples(stays, cpu))
    assert median_error({name: total.cpu() for name, total in fast.items()}, exact) < 0.1


def test_a_twin_travels_from_a_gpu_to_a_cpu_and_back(hospitals, tmp_path):
    model, options = None, {"epochs": 6, "resamples": 0}
    for at, (site, device) in enumerate(zip(hospitals, (*DEVICES, "cuda"), strict=True)):
        out = tmp_path / str(at)
        run = secondsite.train_twin(site, out, from_model=model, device=device, **options)
        assert run.metrics["sites"][site.name]["auroc"]["value"] > 0.8
        model = run.model
    assert secondsite.forecast(model, first_stays(ROWS, 2), steps=2).forecast["upper"].count() == 48


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_images_train_in_mixed_precision_and_score_alike(clinics, tmp_path, monkeypatch, half):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda *_: half == torch.bfloat16)
    *inside, east = clinics
    tiny = {"backbone": "test_resnet", "weights": "random", "size": 64, "epochs": 3}
    run = secondsite.train_images(inside, tmp_path, external=east, device="cuda", **tiny)
    stored = secondsite.predict(run.model, east, device="cpu").predictions["risk"]
    np.testing.assert_allclose(run.predictions.filter(site="east")["risk"], stored, atol=1e-4)
    # So tiny a network gives everyone nearly one risk, but its features do differ.
    gpu, cpu = (load(run.model, d).features(read_photos(east).data) for d in DEVICES)
    np.testing.assert_allclose(gpu, cpu, atol=0.02 * cpu.std(0).max())
    assert cpu.std(0).max() > 0


@pytest.mark.parametrize("transition", [Transformer, lstm])
def test_a_user_s_modules_train_on_a_gpu_and_answer_alike_on_a_cpu(transition, tmp_path):
    sites = [truth.site(truth.cohort(truth.NORTH, 60, seed)[1], f"s{seed}") for seed in (2, 3)]
    code, state = {"encoder": mlp, "transition": transition}, torch.cuda.get_rng_state()
    twin = Twin(epochs=2, cmp=0.1, memory=16, device="cuda", **code).fit(sites)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert twin.history_["tune_loss"].is_finite().sum() == 4
    twin.save(path := tmp_path / "twin.safetensors")
    gpu, cpu = (secondsite.load(path, device=device, **code) for device in DEVICES)
    np.testing.assert_allclose(gpu.states(ROWS), cpu.states(ROWS), atol=1e-3)
    np.testing.assert_allclose(*(t.predict_risks(ROWS)["risk"] for t in (gpu, cpu)), atol=1e-3)
    gpu, cpu = (secondsite.forecast(twin, ROWS, steps=3, at=4, device=d).forecast for d in DEVICES)
    assert_frame_equal(gpu, cpu, abs_tol=0.05, rel_tol=0.01)


def test_a_data_loader_s_batches_reach_the_gpu():
    x, module = torch.randn(200, 1), torch.nn.Linear(1, 1).cuda()
    loader = torch.utils.data.DataLoader([{"x": row, "y": 2 * row} for row in x], 20, shuffle=True)
    journey = tour(
        module,
        lambda module, batch: -(module(batch["x"]) - batch["y"])[:, 0].square(),
        [Fragment("north", loader, loader)],
        Recipe(learning_rate=0.1),
    )
    assert module.weight.item() == pytest.approx(2, abs=0.1)
    assert journey.anchor.total["weight"].is_cuda


def test_a_gpu_that_is_out_of_memory_is_not_called_a_damaged_model(skilled, tmp_path):
    script = "import sys, torch, secondsite.cli as cli; torch.cuda.set_per_process_memory_fraction"
    script += "(1e-9); cli.main(sys.argv[1:])"
    site = write(tmp_path / "north.csv", ROWS)
    words = ["predict", skilled, site, "--out", tmp_path / "risks.csv", "--device", "cuda"]
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert done.returncode == 2
    assert "out of memory. Free some, or use --device cpu" in done.stderr
