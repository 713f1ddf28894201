import errno
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from builders import first_stays, records, write

import secondsite
from secondsite import InputError
from secondsite.storage import checkpoints
from secondsite.storage.folder_lock import LOCK, FileLock
from secondsite.training.fit import SiteFit

OPTIONS = {"epochs": 2, "resamples": 0, "device": "cpu"}


@pytest.fixture(scope="module")
def sites(hospitals, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sites")
    return [write(folder / f"{s.name}.csv", first_stays(records(s), 40)) for s in hospitals[:2]]


@pytest.fixture(scope="module")
def unbroken(sites, tmp_path_factory):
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
def test_it_survives_being_killed(sites, tmp_path_factory, tmp_path):
    unbroken = secondsite.train_twin(sites, tmp_path_factory.mktemp("whole"), **OPTIONS)
    words = [*"train twin --epochs 2 --resamples 0 --device cpu --out".split(), tmp_path, *sites]  # noqa: SIM905
    for fatal in (6, 7):  # in an epoch's checkpoint, and then between the two files of a visit's
        script = [sys.executable, Path(__file__).parents[1] / "faults.py", str(fatal), *words]
        assert subprocess.run(script, capture_output=True).returncode == -signal.SIGKILL
    run = secondsite.train_twin(sites, tmp_path, **OPTIONS)
    assert run.model.read_bytes() == unbroken.model.read_bytes()
    assert not list(tmp_path.rglob(".*"))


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
