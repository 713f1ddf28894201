import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import secondsite
from secondsite.cli import main
from secondsite.report import figures
from secondsite.report.page import Figure

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
torch.set_num_threads(1)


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


@pytest.fixture
def undrawn(monkeypatch):
    """Skip the drawing of figures, which is most of a small run's time."""
    monkeypatch.setattr(figures, "draw", lambda name, caption, *_, **__: Figure(name, caption, b""))


@pytest.fixture
def cli(capsys):
    """Run a command, and give its exit status, stdout and stderr."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run
