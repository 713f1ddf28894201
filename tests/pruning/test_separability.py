import numpy as np
import pytest
from sklearn.metrics import calinski_harabasz_score, silhouette_score

from secondsite.metrics.estimate import Undefined
from secondsite.pruning.separability import separability

rng = np.random.default_rng(0)
CLASSES = rng.integers(3, size=300)
FEATURES = rng.normal(size=(300, 20)) + 2 * np.eye(20)[CLASSES]
LABELS, MASK = np.eye(3, dtype=bool)[CLASSES], np.arange(20) < 3


def test_equals_scikit_learn():
    kept, x = separability(FEATURES, LABELS, "classes", MASK)["kept"], FEATURES[:, MASK]
    centres = np.array([x[k == CLASSES].mean(0) for k in range(3)])
    assert kept.within_variance == pytest.approx(((x - centres[CLASSES]) ** 2).sum(1).mean())
    assert kept.fisher_ratio == pytest.approx(calinski_harabasz_score(x, CLASSES) * 2 / 297)
    assert kept.silhouette == pytest.approx(silhouette_score(x, CLASSES))


def test_a_random_mask_lowers_the_variance_too_but_separates_no_better():
    result = separability(FEATURES, LABELS, "labels", MASK)
    assert result["random"].within_variance < result["all"].within_variance / 4
    assert result["kept"].fisher_ratio > 2 * result["random"].fisher_ratio


def test_features_that_do_not_vary_are_undefined():
    with pytest.raises(Undefined):
        separability(FEATURES * ~MASK, LABELS, "classes", MASK)
