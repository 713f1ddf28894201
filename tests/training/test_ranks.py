"""Two CPU processes under torchrun, against one. This file is also the script that they run."""

import copy
import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import polars as pl
import pytest
import shortcuts
import torch
from safetensors.torch import load_file

import secondsite
from secondsite.storage.model_file import read_model_file
from secondsite.training.fit import SiteFit

pytestmark = pytest.mark.slow
COMMON = {"epochs": 2, "resamples": 0, "device": "cpu"}
TINY = {"backbone": "test_vit", "weights": "random", "size": 32}
# The site of each run in which the processes compute different things: a twin with dropout, and a
# ResNet with batch statistics.
RANDOM_RUNS = {"default": "north.csv", "tuned": "north"}


def train_all(folder, out):
    """None of these draws random numbers in a step, so the processes' work can add up exactly."""
    stays = [folder / "north.csv", folder / "south.csv"]
    secondsite.train_twin(stays, out / "twin", preset="paper", **COMMON)
    photographs = [folder / "north", folder / "south"]
    secondsite.train_images(photographs, out / "frozen", frozen=True, fisher=100, **TINY, **COMMON)


@pytest.fixture(scope="module")
def runs(hospitals, clinics, tmp_path_factory):
    from builders import first_stays, records, write

    folder = tmp_path_factory.mktemp("ranks")
    for hospital, clinic, stays in zip(hospitals, clinics, (59, 53), strict=False):
        write(folder / f"{hospital.name}.csv", first_stays(records(hospital), stays))
        (folder / clinic.name).symlink_to(clinic)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command, log = [*torchrun, *loopback, __file__, folder], folder / "torchrun.log"
    paths = [str(Path(shortcuts.__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    with (
        log.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, env=environment) as two,
        shortcuts.every_shortcut(),
    ):
        train_all(folder, folder / "one")
    assert two.returncode == 0, log.read_text()[-3000:]
    return folder


@pytest.mark.parametrize("name", ["twin", "frozen"])
def test_two_processes_give_the_weights_and_the_fisher_of_one(runs, name):
    one, two = (read_model_file(runs / out / name / "model.safetensors") for out in ("one", "two"))
    for alone, shared in zip(one.details["visits"], two.details["visits"], strict=True):
        losses = (np.array(visit.pop("losses"), float) for visit in (alone, shared))
        np.testing.assert_allclose(*losses, rtol=5e-3)
        assert alone == shared
    assert max(tensor.max() for tensor in one.group("fisher").values()) > 0.1
    for key, tensor in one.tensors.items():
        scale = np.abs(tensor.astype(float)).max(initial=0)
        np.testing.assert_allclose(two.tensors[key], tensor, atol=2e-3 * scale, err_msg=key)


@pytest.mark.parametrize("name", RANDOM_RUNS)
def test_with_dropout_or_batch_statistics_they_still_make_one_run(runs, name):
    files = {path.name for path in (runs / "two" / name).iterdir() if path.is_file()}
    assert files == {"model.safetensors", "predictions.csv", "metrics.json", "report.html"}
    assert '"processes": 2' in (runs / "two" / name / "metrics.json").read_text()
    first, second = (recorded(runs, name, rank)["after"] for rank in (0, 1))
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    stored = load_file(runs / "two" / name / "model.safetensors")
    for key in recorded(runs, name, 1)["learned"]:
        assert torch.equal(stored[f"weights.{key}"], second[key]), key


@pytest.mark.parametrize("name", RANDOM_RUNS)
def test_with_dropout_or_batch_statistics_the_model_is_trained(runs, name):
    record = recorded(runs, name, 1)
    before, after = record["before"], record["after"]
    # Weight decay alone could neither move a weight off 0 nor change one by 1%.
    assert not before["head.weight"].any()
    assert after["head.weight"].any()
    moved = [k for k in record["learned"] if not after[k].allclose(before[k], rtol=0.01, atol=0)]
    assert len(moved) > len(record["learned"]) / 2
    assert any("running_mean" in key for key in moved) == (name == "tuned")


@pytest.mark.parametrize("name", RANDOM_RUNS)
def test_one_process_reproduces_the_predictions_of_two_from_the_model_file(runs, name):
    again = runs / f"{name}-again.csv"
    secondsite.predict(runs / "two" / name, runs / RANDOM_RUNS[name], again, device="cpu")
    written = pl.read_csv(runs / "two" / name / "predictions.csv")
    both = written.join(pl.read_csv(again), on=["id", "time"], nulls_equal=True)
    assert len(both) == len(written)
    assert both["risk"].n_unique() > 1
    np.testing.assert_allclose(both["risk_right"], both["risk"], rtol=1e-5)


def recorded(folder, name, rank):
    return torch.load(folder / f"{name}-{rank}.pt")


def train_and_record(train, folder, name, **options):
    """Train, and save the weights that this process held before and after its epochs."""
    run, record = SiteFit.run, {"before": {}, "after": {}, "learned": []}

    def watched(fit, *arguments, **keywords):
        record["before"] = copy.deepcopy(fit.module.state_dict()) | record["before"]
        result = run(fit, *arguments, **keywords)
        record["after"] |= copy.deepcopy(fit.module.state_dict())
        record["learned"] += [key for key, p in fit.module.named_parameters() if p.requires_grad]
        record["learned"] += [key for key in fit.module.state_dict() if ".running_" in key]
        return result

    with patch.object(SiteFit, "run", watched):
        train(folder / RANDOM_RUNS[name], folder / "two" / name, **options, **COMMON)
    torch.save(record, folder / f"{name}-{os.environ['RANK']}.pt")


if __name__ == "__main__":
    given = Path(sys.argv[1])
    resnet = TINY | {"backbone": "test_resnet", "size": 64}
    with shortcuts.every_shortcut():
        train_all(given, given / "two")
        train_and_record(secondsite.train_twin, given, "default")
        train_and_record(secondsite.train_images, given, "tuned", **resnet)
