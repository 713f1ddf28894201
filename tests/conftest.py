import os
from pathlib import Path

import numpy as np
import pytest
import torch
import truth
from builders import read_site, write
from filelock import FileLock
from hypothesis import settings

import secondsite
from secondsite.cli import main
from secondsite.data.examples.drawn_fundi import CAMERAS, drawn_site
from secondsite.data.site import SiteFragment
from secondsite.federation.flower.processes import QUIET
from secondsite.models.base import PlannedVisit
from secondsite.models.card import Card
from secondsite.models.options import TrainOptions
from secondsite.models.twin import horizon_report, origins
from secondsite.models.twin.model import Twin
from secondsite.report import figures, pruning
from secondsite.report.page import Figure
from secondsite.studies import report as study

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ |= QUIET  # before any test imports Flower


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SECONDSITE_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def clinics(tmp_path_factory):
    """Drawn fundi of north, south and east."""
    folder = tmp_path_factory.mktemp("clinics")
    for index, camera in enumerate(CAMERAS):
        for name, content in drawn_site(camera, 40, np.random.default_rng(index)).items():
            write(folder / camera.name / name, content)
    return [folder / camera.name for camera in CAMERAS]


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SECONDSITE_DATA"):
        pytest.skip("SECONDSITE_DATA does not name the folder of real data")
    return Path(os.environ["SECONDSITE_DATA"])


@pytest.fixture(scope="session")
def hospitals(tmp_path_factory):
    """Simulated north, south and east."""
    return secondsite.simulate(tmp_path_factory.mktemp("hospitals"), stays=400).sites


@pytest.fixture(scope="session")
def trained(hospitals, tmp_path_factory):
    """A short run on north and south, scored at east."""
    north, south, east = hospitals
    out = tmp_path_factory.mktemp("trained")
    return secondsite.train_twin([north, south], out, external=east, epochs=4)


@pytest.fixture(scope="session")
def skilled(tmp_path_factory, worker_id):
    """The file of a twin that has learned the simulated hospital north well. Workers share it."""
    own = tmp_path_factory.getbasetemp()
    path = (own if worker_id == "master" else own.parent) / "skilled" / "twin.safetensors"
    with FileLock(path.parent.with_suffix(".lock")):
        return path if path.exists() else write(path, _skilled_twin())


def _skilled_twin():
    site = read_site(truth.site(truth.cohort(truth.NORTH, 3000, 0)[1]))
    train, tune, _ = site.parts(0)
    fragment = SiteFragment("north", "north", train, tune)
    twin = Twin.create(fragment, Card(0), TrainOptions(), "cpu")
    twin.fit_site(PlannedVisit(fragment), None)
    return twin.to_file().to_bytes()


@pytest.fixture
def undrawn(monkeypatch):
    """Skip the drawing of figures, and run few paths. They are most of a small run's time."""
    monkeypatch.setattr(origins, "FULL_SAMPLE_STAYS", 20_000)
    for module in (figures, horizon_report, pruning, study):
        monkeypatch.setattr(
            module, "draw", lambda name, caption, *_, **__: Figure(name, caption, b"")
        )


@pytest.fixture
def cli(capsys):
    """Run a command, and give its exit status, stdout and stderr."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run
