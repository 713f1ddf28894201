import numpy as np
import pandas as pd
import pytest
from builders import NAN, make_stays

from secondsite.learners.tabular import summaries
from secondsite.learners.tabular.summaries import SUMMARIES, Feature, feature_rows

EVERY = [Feature("HR", summary) for summary in SUMMARIES]


def by_pandas(values):
    x, step = pd.Series(values, dtype=float), pd.Series(range(len(values)))
    last = x.ffill()
    found = [last, (x - last.shift()).ffill(), step - step.where(x.notna()).ffill()]
    found += [x.notna().cumsum(), last - x.expanding().mean()]
    for window in (6, 24):
        rolling = x.rolling(window, min_periods=1)
        found += [rolling.min(), rolling.max(), rolling.mean(), rolling.std()]
    return np.column_stack(found)


def test_by_hand():
    found = feature_rows(make_stays([1, NAN, 4, 2], [NAN, 7]), EVERY)
    expected = [[1, 1, 4, 2, NAN, 7], [NAN, NAN, 3, -2, NAN, NAN], [0, 1, 0, 0, NAN, 0]]
    np.testing.assert_array_equal(found[:, :3].T, expected)
    assert found[3, 3:9] == pytest.approx([3, 2 - 7 / 3, 1, 4, 7 / 3, np.std([1, 4, 2], ddof=1)])


@pytest.mark.parametrize("seed", range(4))
def test_any_rows_in_any_chunks_equal_pandas(seed, monkeypatch):
    monkeypatch.setattr(summaries, "CHUNK_CELLS", 400)
    rng = np.random.default_rng(seed)
    stays = [
        np.where(rng.random(n) < rng.random(), rng.integers(60, 120, n), NAN)
        for n in rng.integers(1, 70, 12)
    ]
    expected = np.concatenate([by_pandas(stay) for stay in stays])
    chosen = rng.random(len(expected)) < 0.5
    found = feature_rows(make_stays(*stays), EVERY, chosen)
    np.testing.assert_allclose(found, expected[chosen], atol=1e-4)


def test_a_missing_dose_is_zero_and_an_absent_variable_is_missing():
    features = [Feature("HR", "mean6", treatment=True), Feature("other"), Feature("other", "count")]
    found = feature_rows(make_stays([NAN, 4, NAN, 2]), features)
    np.testing.assert_allclose(found.T, [[0, 2, 4 / 3, 1.5], [NAN] * 4, [0] * 4])
