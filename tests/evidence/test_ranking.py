import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score

from secondsite.evidence.estimate import Undefined
from secondsite.evidence.ranking import Ranking


@given(st.integers(0, 2**32), st.integers(2, 300), st.integers(1, 1000))
def test_equals_scikit_learn_with_ties(seed, rows, levels):
    rng = np.random.default_rng(seed)
    labels = np.r_[0, 1, rng.random(rows) < rng.random()]
    scores = rng.integers(levels, size=len(labels)) + labels * rng.integers(levels)
    ranking = Ranking.of(labels, scores)
    assert ranking.auroc() == pytest.approx(roc_auc_score(labels, scores), abs=1e-12)
    assert ranking.auprc() == pytest.approx(average_precision_score(labels, scores), abs=1e-12)


def test_large_logits_keep_their_order():
    assert Ranking.of(np.array([0, 0, 1, 1]), np.float32([18, 19, 20, 21])).auroc() == 1.0


@pytest.mark.parametrize(("label", "reason"), [(0, "no row has"), (1, "every row has")])
def test_one_outcome_is_undefined(label, reason):
    with pytest.raises(Undefined, match=reason):
        Ranking.of(np.full(3, label), np.array([0.1, 0.2, 0.3]))
