import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import ks_2samp

import secondsite
from secondsite.sites.records.profile import Profile, shifts

HEAVY = {"scipy", "PIL", "matplotlib", "numba", "sklearn", "jinja2", "torch", "pandas"}


def test_inspecting_stays_imports_no_heavy_library(tmp_path):
    """The simulated sites have enough events for the leak check, and make a table of shifts."""
    described = Path(__file__).parents[1] / "release" / "version1" / "site.toml"
    sites = [described, *secondsite.simulate(tmp_path, stays=100).sites[:2]]
    command = [sys.executable, "-X", "importtime", "-m", "secondsite", "inspect", *sites]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "polars" in imported
    assert not imported & HEAVY


@pytest.mark.parametrize("seed", range(20))
def test_the_shift_agrees_with_the_library_that_it_does_without(seed):
    rng = np.random.default_rng(seed)
    one, other = (np.sort(rng.normal(m, 1, rng.integers(10, 500)).round(1)) for m in (0, 0.3))
    sites = {name: {"x": Profile("x", x, 1, 1, 1)} for name, x in (("a", one), ("b", other))}
    assert shifts(sites, 1)[0].size == ks_2samp(one, other, method="asymp").statistic
