import errno
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import shortcuts
from builders import cohort, first_stays, records, write
from filelock import FileLock

import secondsite
from secondsite import InputError
from secondsite.storage import checkpoints
from secondsite.storage.run_folder import LOCK
from secondsite.training.fit import SiteFit

pytestmark = pytest.mark.usefixtures("undrawn", "rough_fisher", "large_batches", "few_paths")
OPTIONS = {"epochs": 2, "resamples": 0, "device": "cpu"}


@pytest.fixture(scope="module")
def sites(hospitals, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    return [write(folder / f"{s.name}.csv", first_stays(records(s), 40)) for s in hospitals[:2]]


@pytest.fixture(scope="module")
def unbroken(sites, tmp_path_factory):
    with (
        shortcuts.undrawn(),
        shortcuts.rough_fisher(),
        shortcuts.large_batches(),
        shortcuts.few_paths(),
    ):
        return secondsite.train_twin(sites, tmp_path_factory.mktemp("unbroken"), **OPTIONS)


@pytest.fixture
def interrupted(monkeypatch):
    """Press Ctrl-C as a run starts its Nth epoch. Returns the list of all epochs started."""
    monkeypatch.setattr(checkpoints, "LEAST_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "MOST_SHARE", float("inf"))
    epoch, started, fatal = SiteFit.epoch, [], []

    def counted(fit, *arguments):
        if [len(started) + 1] == fatal:
            fatal.clear()
            raise KeyboardInterrupt
        started.append(fit.name)
        epoch(fit, *arguments)

    def run(at, train, *arguments, **options):
        fatal.append(at)
        with pytest.raises(KeyboardInterrupt):
            train(*arguments, **options)
        return started

    monkeypatch.setattr(SiteFit, "epoch", counted)
    return run


def test_it_carries_on_from_each_epoch_and_repeats_none(sites, unbroken, interrupted, tmp_path):
    for at in (2, 3, 4):
        started = interrupted(at, secondsite.train_twin, sites, tmp_path, **OPTIONS)
    run = secondsite.train_twin(sites, tmp_path, **OPTIONS)
    assert started == ["north", "north", "south", "south"]
    assert run.model.read_bytes() == unbroken.model.read_bytes()
    for key in ("sites", "history", "notices", "settings"):
        assert run.metrics[key] == unbroken.metrics[key]
    assert not (tmp_path / "unfinished").exists()


@pytest.mark.slow
def test_so_does_a_backbone_with_batch_statistics(clinics, interrupted, tmp_path):
    tiny = {"backbone": "test_resnet", "weights": "random", "size": 32} | OPTIONS
    interrupted(4, secondsite.train_images, clinics[:2], tmp_path / "broken", **tiny)
    runs = [secondsite.train_images(clinics[:2], tmp_path / n, **tiny) for n in ("broken", "whole")]
    assert runs[0].model.read_bytes() == runs[1].model.read_bytes()


def test_other_data_or_settings_are_noticed(sites, interrupted, tmp_path):
    out = tmp_path / "run"
    interrupted(2, secondsite.train_twin, sites, out, **OPTIONS)
    with pytest.raises(InputError, match="unfinished run with other settings"):
        secondsite.train_twin(sites, out, fisher=3, **OPTIONS)
    with pytest.raises(InputError, match="holds an unfinished training run"):
        secondsite.validate(tmp_path / "any.csv", out)
    fewer = write(tmp_path / "south.csv", sites[1].read_text().rsplit("\n", 2)[0] + "\n")
    with pytest.raises(InputError, match="unfinished run with other data"):
        secondsite.train_twin([sites[0], fewer], out, **OPTIONS)
    started = interrupted(3, secondsite.train_twin, sites, out, fisher=3, force=True, **OPTIONS)
    assert started == ["north", "north"]  # afresh: it would have reached south otherwise


@pytest.mark.parametrize("name", ["state.json", "visit-1.safetensors", "epoch.safetensors"])
@pytest.mark.slow
def test_a_damaged_checkpoint_costs_only_time(name, sites, unbroken, interrupted, tmp_path):
    interrupted(4, secondsite.train_twin, sites, tmp_path, **OPTIONS)
    path = tmp_path / "unfinished" / name
    path.write_bytes(path.read_bytes()[:-9] + b"\xff" * 9)
    run = secondsite.train_twin(sites, tmp_path, **OPTIONS)
    assert run.model.read_bytes() == unbroken.model.read_bytes()


@pytest.mark.slow
def test_it_survives_being_killed(sites, unbroken, tmp_path):
    words = [*"train twin --epochs 2 --resamples 0 --device cpu --out".split(), tmp_path, *sites]  # noqa: SIM905
    for fatal in (6, 7):  # in an epoch's checkpoint, and then between the two files of a visit's
        script = [sys.executable, Path(__file__).parents[1] / "faults.py", str(fatal), *words]
        assert subprocess.run(script, capture_output=True).returncode == -signal.SIGKILL
    run = secondsite.train_twin(sites, tmp_path, **OPTIONS)
    assert run.model.read_bytes() == unbroken.model.read_bytes()
    assert not list(tmp_path.rglob(".*"))


WORKING = """
import multiprocessing, os, sys, threading, time
import secondsite

def tell():
    while len(workers := multiprocessing.active_children()) < min(2, len(os.sched_getaffinity(0))):
        time.sleep(0.05)
    print(*(worker.pid for worker in workers), flush=True)

from secondsite.experiments import cross_validation
cross_validation.LEAST_FOR_WORKERS = 0
threading.Thread(target=tell, daemon=True).start()
command, learner, site = sys.argv[1:]
getattr(secondsite, command)(learner, site, **({"cores": 2} if command != "train" else {}))
time.sleep(600)
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it looks for the workers in /proc")
@pytest.mark.parametrize("words", [("crossvalidate", "regression"), ("train", "trees")], ids=str)
def test_a_killed_command_leaves_no_worker(words, tmp_path):
    """An idle worker would end by itself, but after 20 seconds or more of being orphaned."""
    script = [sys.executable, "-c", WORKING, *words, write(tmp_path / "all.csv", cohort(900))]
    with subprocess.Popen(script, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as command:
        try:
            workers = command.stdout.readline().decode().split()
            assert workers
            assert all(map(is_running, workers))
        finally:
            command.kill()
    for _ in range(150):
        if not any(map(is_running, workers)):
            return
        time.sleep(0.1)
    pytest.fail(f"The workers {workers} outlived their command.")


def test_a_second_run_in_the_folder_is_refused(sites, tmp_path):
    with FileLock(tmp_path / LOCK), pytest.raises(InputError, match="Another run is writing"):
        secondsite.train_twin(sites, tmp_path, force=True, **OPTIONS)


def test_a_read_only_folder_is_refused_before_training(sites, tmp_path, monkeypatch):
    earlier, opening = write(tmp_path / "model.safetensors", "earlier"), os.open

    def read_only(path, flags, *rest, **named):  # permissions would not bind the superuser
        if Path(path).is_relative_to(tmp_path) and flags & (os.O_WRONLY | os.O_RDWR):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), path)
        return opening(path, flags, *rest, **named)

    monkeypatch.setattr(os, "open", read_only)
    monkeypatch.delattr(SiteFit, "epoch")
    with pytest.raises(InputError, match="cannot be written: Read-only file system"):
        secondsite.train_twin(sites, tmp_path, force=True, **OPTIONS)
    assert [*tmp_path.iterdir(), earlier.read_text()] == [earlier, "earlier"]


def test_a_full_disk_leaves_the_earlier_run_whole(sites, tmp_path, monkeypatch):
    earlier = {"metrics.json": json.dumps({"format_version": 1}), "model.safetensors": "earlier"}
    for name, text in earlier.items():
        write(tmp_path / name, text)
    sync = os.fsync

    def nearly_full(file):
        if os.fstat(file).st_size > 10_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(file)

    monkeypatch.setattr(os, "fsync", nearly_full)
    with pytest.raises(InputError, match="cannot be written: No space left"):
        secondsite.train_twin(sites, tmp_path, force=True, **OPTIONS)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == earlier
