import numpy as np
import pytest
from builders import NAN, read_site, records

import secondsite
from secondsite.datasets.simulated_stays import HOSPITALS, VARIABLES, Noise, run_cohort

NORTH, SOUTH, EAST = HOSPITALS
NOISE = Noise.draw(3000, np.random.default_rng(0))
COLUMN = {name: index for index, name in enumerate(VARIABLES)}


@pytest.mark.parametrize(("treatment", "effect", "on_map"), [(0, -0.15, 0.9), (1, -0.08, 4.48)])
def test_a_dose_has_its_known_effect(treatment, effect, on_map):
    plan = np.zeros(NOISE.treating.shape)
    without = run_cohort(NORTH, NOISE, plan)
    plan[:, 10, treatment] = 1
    given = run_cohort(NORTH, NOISE, plan)
    expected = np.r_[np.zeros(11), effect * 0.92 ** np.arange(61)]
    np.testing.assert_allclose((given.severity - without.severity)[0], expected, atol=1e-12)
    assert (given.values - without.values)[:, 11, COLUMN["MAP"]] == pytest.approx(on_map)


def test_treatment_is_confounded_by_severity():
    usual = run_cohort(NORTH, NOISE, np.full(NOISE.treating.shape, NAN))
    treated = usual.treatments[:, :-1, 0] == 1
    assert usual.severity[:, 1:][treated].mean() > usual.severity[:, 1:][~treated].mean() + 0.2
    always = run_cohort(NORTH, NOISE, np.ones(NOISE.treating.shape))
    assert np.isfinite(always.onset).mean() < np.isfinite(usual.onset).mean() / 2


def test_labs_are_rare_and_commoner_in_the_sick():
    cohort = run_cohort(NORTH, NOISE)
    lactate = cohort.measured[..., COLUMN["Lactate"]]
    assert lactate.mean() < 0.15
    assert lactate[cohort.severity > 1].mean() > 2 * lactate[cohort.severity < 0].mean()


def test_sites_differ_in_devices_and_case_mix():
    south, east = run_cohort(SOUTH, NOISE), run_cohort(EAST, NOISE)
    assert np.isfinite(south.onset).mean() > 1.3 * np.isfinite(east.onset).mean()
    reading = [c.values[..., COLUMN["MAP"]] + 6 * c.severity for c in (south, east)]
    assert (reading[1] - reading[0])[:, 0].mean() == pytest.approx(-4)


def test_the_files_are_labelled_as_simulated_and_repeat_with_the_seed(hospitals, tmp_path):
    site = read_site(hospitals[0])
    assert (site.simulated, site.data.treatments) == (True, {"antibiotic", "fluids"})
    assert records(secondsite.simulate(tmp_path, stays=400).sites[0]).equals(records(hospitals[0]))
    with pytest.raises(secondsite.InputError, match="`force=True`"):
        secondsite.simulate(tmp_path, stays=400, seed=1)
