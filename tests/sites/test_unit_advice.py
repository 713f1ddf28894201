"""Advice to convert a unit needs firm evidence."""

import numpy as np
import pytest

from secondsite.sites.records.units import centre_and_spread, likely_conversion


def advised(name, median, other, sigma, patients):
    """The share of trials with advice, for lognormal values with these medians at two sites."""
    rng = np.random.default_rng(0)
    draws = (rng.lognormal(np.log([[median], [other]]), sigma, (2, patients)) for _ in range(100))
    return np.mean([bool(likely_conversion(name, a, centre_and_spread(b))) for a, b in draws])


@pytest.mark.parametrize("patients", [10, 50, 500])
@pytest.mark.parametrize("name", ["bilirubin", "marker"])
def test_a_sicker_site_gets_no_advice(name, patients):
    assert advised(name, 0.9, 5.4, 0.9, patients) <= 0.02


@pytest.mark.parametrize(
    ("name", "factor", "sigma", "patients"),
    [("bilirubin", 17.1, 0.9, 300), ("creatinine", 88.42, 0.5, 20), ("marker", 10, 0.15, 50)],
)
def test_another_unit_does(name, factor, sigma, patients):
    assert advised(name, 1, factor, sigma, patients) >= 0.95
