"""Two CPU processes under torchrun, against one. This file is also the script that they run."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import secondsite
from secondsite.storage.model_file import read_model_file

COMMON = {"epochs": 2, "resamples": 0, "device": "cpu"}
TINY = {"backbone": "test_vit", "weights": "random", "size": 32}


def train_all(folder, out):
    """None of these draws random numbers in a step, so the processes' work can add up exactly."""
    stays = [folder / "north.csv", folder / "south.csv"]
    secondsite.train_twin(stays, out / "twin", preset="paper", **COMMON)
    photographs = [folder / "north", folder / "south"]
    secondsite.train_images(photographs, out / "frozen", frozen=True, **TINY, **COMMON)


@pytest.fixture(scope="module")
def runs(hospitals, clinics, tmp_path_factory):
    from builders import first_stays, records, write

    folder = tmp_path_factory.mktemp("ranks")
    for hospital, clinic, stays in zip(hospitals, clinics, (19, 13), strict=False):
        write(folder / f"{hospital.name}.csv", first_stays(records(hospital), stays))
        (folder / clinic.name).symlink_to(clinic)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run([*torchrun, *loopback, __file__, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    train_all(folder, folder / "one")
    return folder


@pytest.mark.parametrize("name", ["twin", "frozen"])
def test_two_processes_give_the_weights_and_the_fisher_of_one(runs, name):
    one, two = (read_model_file(runs / out / name / "model.safetensors") for out in ("one", "two"))
    assert one.details["visits"] == two.details["visits"]
    assert max(tensor.max() for tensor in one.group("fisher").values()) > 0.1
    for key, tensor in one.tensors.items():
        scale = np.abs(tensor.astype(float)).max(initial=0)
        np.testing.assert_allclose(two.tensors[key], tensor, atol=2e-3 * scale, err_msg=key)


@pytest.mark.parametrize("name", ["default", "tuned"])
def test_with_dropout_or_batch_statistics_they_still_make_one_run(runs, name):
    files = {path.name for path in (runs / "two" / name).iterdir() if path.is_file()}
    assert files == {"model.safetensors", "predictions.csv", "metrics.json", "report.html"}
    assert '"processes": 2' in (runs / "two" / name / "metrics.json").read_text()


if __name__ == "__main__":
    given = Path(sys.argv[1])
    train_all(given, given / "two")
    secondsite.train_twin(given / "north.csv", given / "two" / "default", **COMMON)
    resnet = TINY | {"backbone": "test_resnet", "size": 64}
    secondsite.train_images(given / "north", given / "two" / "tuned", **resnet, **COMMON)
