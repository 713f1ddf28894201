from dataclasses import replace

import numpy as np
import polars as pl
import pytest
import torch
from builders import NAN, read_site, records
from hypothesis import given
from hypothesis import strategies as st

from secondsite.forecasting.scoring import next_step_errors
from secondsite.learners.registry import load
from secondsite.sites.records.stays import offsets_of


@pytest.fixture(scope="module")
def twin(trained):
    return load(trained.model, "cpu")


@pytest.fixture(scope="module")
def east(hospitals):
    return read_site(hospitals[2]).data


@given(st.integers(0, 2**32), st.sampled_from(["cut", "change", "drop"]))
def test_no_peeking(twin, east, seed, how):
    rng = np.random.default_rng(seed)
    stays = east.select(rng.random(len(east)) < 0.1)
    ends = rng.integers(1, stays.lengths + 1)
    earlier = stays.step_of_row < ends[stays.stay_of_row]
    if how == "cut":
        columns = {name: getattr(stays, name)[earlier] for name in ("time", "labels", "values")}
        after = twin.risks(replace(stays, offsets=offsets_of(ends), **columns))
    elif how == "change":
        other = rng.choice([NAN, -1e6, 1, 500], stays.values.shape).astype(np.float32)
        values = np.where(earlier[:, None], stays.values, other)
        after = twin.risks(replace(stays, values=values, labels=1 - stays.labels))[earlier]
    else:
        kept = rng.random(len(stays)) < 0.3
        after, earlier = twin.risks(stays.select(kept)), kept[stays.stay_of_row]
    np.testing.assert_allclose(after, twin.risks(stays)[earlier], rtol=2e-5)


def test_the_file_comes_back_byte_for_byte_and_holds_no_id(twin, trained):
    assert twin.to_file().to_bytes() == trained.model.read_bytes()
    assert b"simulated-north" not in trained.model.read_bytes()


def test_carrying_forward_is_scored_as_a_table_would(twin, east, hospitals):
    errors = next_step_errors(twin, east).vital_rmse
    assert set(errors) == {"HR", "MAP", "Resp", "Temp", "O2Sat"}
    for name, (ours, carried) in errors.items():
        change = pl.col(name) - pl.col(name).forward_fill().shift().over("id")
        expected = records(hospitals[2]).select((change**2).mean().sqrt()).item()
        assert carried.value == pytest.approx(expected, rel=1e-4)
        assert ours.value < carried.value


def test_latent_errors_are_means_over_real_transitions(twin, east):
    stays, sums = east.select(np.arange(len(east)) < 12), []
    for index in range(12):
        ((batch, twin_state),) = twin.passes(stays.select(np.arange(12) == index))
        doses = twin.network.scaling.scale_doses(batch.values[..., twin.network.scaling.given])
        state, guess = twin_state.state, twin.network.next_state(twin_state, doses).mean.detach()
        sums.append(torch.stack([guess[:-1] - state[1:], state[:-1] - state[1:]]) ** 2)
    expected = torch.cat(sums, dim=1).mean((1, 2, 3)).tolist()
    ours = [estimate.value for estimate in next_step_errors(twin, stays).latent_mse]
    assert ours == pytest.approx(expected, rel=1e-4)
