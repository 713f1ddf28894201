import gc
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import shortcuts
import torch
import truth
from builders import read_site, write
from filelock import FileLock
from hypothesis import settings
from playwright.sync_api import sync_playwright

import secondsite
from secondsite.cli import main
from secondsite.datasets.drawn_fundi import CAMERAS, drawn_site
from secondsite.federation.flower.processes import QUIET
from secondsite.learners.base import PlannedVisit
from secondsite.learners.card import Card
from secondsite.learners.fit import calibrate
from secondsite.learners.options import TwinOptions
from secondsite.learners.trees import lightgbm_process
from secondsite.learners.twin.model import TwinModel
from secondsite.sites.site import SiteFragment

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ |= QUIET  # before any test imports Flower
# Each worker, with the commands that it starts, has one core, on which more threads only spin.
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
lightgbm_process.IDLE_SECONDS = 3600  # or its processes start again for most tests of trees


SLOW_FIXTURES = {"browser", "real_data", "skilled"}


def pytest_configure():
    gc.set_threshold(100_000)  # imports and ONNX exports make millions of objects that stay alive


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all of torch and transformers again


def pytest_collection_modifyitems(items):
    """An idle worker takes tests from the end of the other's list. If it took some of these, it
    would only wait for their slow fixture."""
    items.sort(key=lambda item: item.path.parts[-2:] != ("commands", "test_visits.py"))


def pytest_itemcollected(item):
    if SLOW_FIXTURES & set(item.fixturenames):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program and not os.environ.get("CI"):
        pytest.skip("Chromium is not on the PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=quiet)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SECONDSITE_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("SECONDSITE_FLOAT32", "1")  # so that results do not depend on the processor
        yield


@pytest.fixture
def undrawn():
    with shortcuts.undrawn():
        yield


@pytest.fixture
def rough_fisher():
    with shortcuts.rough_fisher():
        yield


@pytest.fixture
def few_paths():
    with shortcuts.few_paths():
        yield


@pytest.fixture
def large_batches():
    with shortcuts.large_batches():
        yield


@pytest.fixture(scope="session")
def shared(tmp_path_factory, worker_id):
    """Make something once for all workers: `shared(name, make)` gives what `make(folder)` gave."""
    base = tmp_path_factory.getbasetemp()
    root = base if worker_id == "master" else base.parent

    def once(name, make):
        with FileLock(root / f"{name}.lock"):
            if not (result := root / f"{name}.result").exists():
                result.write_bytes(pickle.dumps(make(root / name)))
            return pickle.loads(result.read_bytes())

    return once


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SECONDSITE_DATA"):
        pytest.skip("SECONDSITE_DATA does not name the folder of real data")
    return Path(os.environ["SECONDSITE_DATA"])


@pytest.fixture(scope="session")
def clinics(shared):
    """Drawn fundi of north, south and east."""

    def draw(folder):
        for index, camera in enumerate(CAMERAS):
            for name, content in drawn_site(camera, 40, np.random.default_rng(index)).items():
                write(folder / camera.name / name, content)
        return [folder / camera.name for camera in CAMERAS]

    return shared("clinics", draw)


@pytest.fixture(scope="module")
def tiny_default(shared):
    """Put a tiny DINOv2 of random weights, for 96 pixels, in the default backbone's place."""
    from timm.layers import PatchEmbed

    def save(folder):
        from transformers import Dinov2Config, Dinov2Model

        torch.manual_seed(0)
        shape = {"hidden_size": 32, "num_attention_heads": 1, "mlp_ratio": 1, "image_size": 96}
        Dinov2Model(Dinov2Config(patch_size=8, **shape)).save_pretrained(folder)
        return folder

    def with_yellow_spots(layer, x, forward=PatchEmbed.forward):
        """Random weights see no lesions, so one value of the 32 is made to."""
        if layer.patch_size != (8, 8):
            return forward(layer, x)
        yellow = (x[:, 1:2] - x[:, :1] / 2 - x[:, 2:] / 2).relu()
        spots = torch.nn.functional.max_pool2d(yellow, 8).flatten(1)[..., None]
        return forward(layer, x) + torch.nn.functional.pad(spots, (0, 31))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "secondsite.learners.images.settings.DEFAULT_BACKBONE", str(shared("dino", save))
        )
        patch.setattr(PatchEmbed, "forward", with_yellow_spots)
        yield


@pytest.fixture(scope="session")
def hospitals(shared):
    """Simulated north, south and east."""
    return shared("hospitals", lambda folder: secondsite.simulate(folder, stays=400).sites)


@pytest.fixture(scope="session")
def trained(hospitals, shared):
    """A short run on north and south, scored at east, with its whole report."""
    north, south, east = hospitals

    def train(folder):
        with shortcuts.rough_fisher():
            return secondsite.train_twin([north, south], folder, external=east, epochs=4)

    return shared("trained", train)


@pytest.fixture(scope="session")
def skilled(shared):
    """The file of a twin that has learned the simulated hospital north well."""

    def train(folder):
        site = read_site(truth.site(truth.cohort(truth.NORTH, 3000, 0)[1]))
        fragment = SiteFragment("north", "north", *site.parts(0)[:2])
        twin = TwinModel.create(fragment, Card(0), TwinOptions(), "cpu")
        twin.fit_site(PlannedVisit(fragment, fisher_needed=False), None)
        calibrate(twin, [fragment], [fragment])
        return write(folder / "twin.safetensors", twin.to_file().to_bytes())

    return shared("skilled", train)


@pytest.fixture
def cli(capsys):
    """Run a command, and give its exit status, stdout and stderr."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run
