import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from secondsite.metrics.discrimination import auroc_and_auprc


@given(st.integers(0, 2**32), st.integers(0, 3000), st.sampled_from([1, 2, 7, 100, 10**9]))
def test_equals_scikit_learn(seed, rows, levels):
    rng = np.random.default_rng(seed)
    labels = np.r_[False, True, rng.random(rows) < rng.random() ** 2]
    scores = 1.0 * rng.integers(levels, size=len(labels)) + labels * rng.integers(-levels, levels)
    expected = roc_auc_score(labels, scores), average_precision_score(labels, scores)
    ours = auroc_and_auprc(np.sort(scores[labels]), np.sort(scores[~labels]))
    assert ours == pytest.approx(expected, abs=1e-12)
