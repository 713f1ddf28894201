"""Greedy feature pruning and its two baselines, as scikit-learn selectors and classifiers."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone, is_classifier
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.feature_selection import SelectorMixin
from sklearn.linear_model import LogisticRegression
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from secondsite.calibration.calibrator import calibrated, refit_after_pruning, risks_of
from secondsite.errors import InputError, require_choice, require_range
from secondsite.metrics.calibration import Calibration
from secondsite.notices import notice
from secondsite.progress import progress
from secondsite.pruning.criterion import Criterion
from secondsite.pruning.heads import (
    Head,
    LabelledFeatures,
    LinearHead,
    as_array,
    feature_array,
    label_matrix,
    masked_logits,
    outcome_of,
    read_head,
    with_one_output,
)
from secondsite.pruning.search import best_setting, fewest_groups, prefix_curves, tune_scores

GROUP_SIZES = [2**power for power in range(9)]
MIN_KEEPS = [tenth / 10 for tenth in range(10)]
SATURATED = 0.99  # above this training score, all candidate sets of features score nearly alike
MAX_ROWS = 5_000  # evenly spaced; enough for a correlation
MAX_FEATURES = 8_192  # the memory for the correlations grows with the square of this
SHARES = [twentieth / 20 for twentieth in range(1, 21)]
L1_GRID = [0.003, 0.01, 0.03, 0.1, 0.3, 0.6]
L1_ROWS, L1_CELLS = 50_000, 20_000_000  # a larger training set is sampled for the refit
ABSENT_LOGIT = 20.0  # for an output that has one outcome only


class Pruner(ClassifierMixin, SelectorMixin, BaseEstimator):
    """A feature selector for a head, and a classifier that predicts with the pruned head.

    Shapes are given for N rows, L features and C outputs of the head.

    Attributes:
        support_: After `fit`, an (L,) mask of the kept features.
        scores_: After `fit`, the (L,) scores by which the features were ordered.
        calibration_: After `fit`, an intercept and a slope for each output.
    """

    head: Any
    refit: bool
    support_: np.ndarray
    scores_: np.ndarray

    def fit(
        self, X: Any, y: Any, validation: Sequence[Any] | None = None, sites: Any = None
    ) -> Self:
        """Choose the features to keep, after fitting a copy of the head if that is unfitted.

        Args:
            X: The training features, (N, L), as an array, a frame or a tensor.
            y: The class of each row, (N,), or for several labels an (N, C) array of zeros and ones.
            validation: The tune data as `(X_tune, y_tune)`, which choose among the settings and
                refit the calibration. With `sites`, give the tune rows' sites as a third entry.
            sites: The site of each training row, (N,). If it is given, the score of the worst site
                decides in place of the score over all rows.

        Returns:
            The fitted pruner.
        """
        self.__dict__.pop("support_", None)
        features, labels = self._features(X, "training", reset=True), as_array(y)
        head = _fitted(self.head, features, labels) if _is_unfitted(self.head) else self.head
        self.head_: Head = read_head(head, features.shape[1])
        outputs = self.head_(features[:2].astype(np.float64)).shape[1]
        self.classes_ = np.asarray(getattr(head, "classes_", np.arange(max(outputs, 2))))
        names = getattr(y, "columns", ()) if labels.shape[1:] == (outputs,) else ()
        self.outcome_ = outcome_of(
            labels.shape[1:] > (1,), outputs, [str(n) for n in list(names) or self.classes_]
        )
        if self.outcome_.task == "binary" and self.classes_.dtype.kind in "OU":
            notice(f"AUPRC is that of the head's second class, {self.outcome_.names[0]!r}.")
        if self.outcome_.task == "binary" and outputs == 2:
            self.head_ = with_one_output(self.head_)

        train, tune = self._labelled("training", features, labels, sites), None
        if validation is not None:
            entries = 2 if sites is None else 3
            if not isinstance(validation, tuple | list) or len(validation) != entries:
                wanted = "(X_tune, y_tune)" if sites is None else "(X_tune, y_tune, sites_tune)"
                raise InputError(f"validation must be {wanted}.")
            tune = self._labelled("tune", self._features(validation[0], "tune"), *validation[1:])
        self.support_ = self._select(train, tune)
        self.calibration_ = (Calibration(),) * len(self.outcome_.names)
        if self.refit and tune is not None:
            logits = masked_logits(self.head_, tune.features, self.support_)
            fitted = refit_after_pruning(self.outcome_.task, tune.labels, logits)
            self.calibration_ = fitted or self.calibration_
        return self

    @abstractmethod
    def _select(self, train: LabelledFeatures, tune: LabelledFeatures | None) -> np.ndarray:
        """Set `scores_` and the chosen settings, and return the mask."""

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the logits of the pruned and recalibrated head.

        Args:
            X: The features, (N, L). Give all L of them, including those that were pruned.

        Returns:
            The logits, (N,) for a binary outcome and otherwise (N, C).
        """
        logits = self._logits(X)
        return logits[:, 0] if self.outcome_.task == "binary" else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        """Compute the probabilities of the pruned and recalibrated head.

        Args:
            X: The features, (N, L). Give all L of them, including those that were pruned.

        Returns:
            The probability of each class or label, (N, C). A binary outcome has two columns.
        """
        logits = self._logits(X)
        risks = risks_of(self.outcome_.task, logits)
        return np.hstack([1 - risks, risks]) if self.outcome_.task == "binary" else risks

    def predict(self, X: Any) -> np.ndarray:
        """Predict each row's class or labels.

        Args:
            X: The features, (N, L). Give all L of them, including those that were pruned.

        Returns:
            The most likely class, (N,). For several labels it is an (N, C) array that holds 1 where
            the probability is at least 0.5.
        """
        risks = self.predict_proba(X)
        if self.outcome_.task == "labels":
            return (risks >= 0.5).astype(np.int64)
        return self.classes_[risks.argmax(1)]

    def score(self, X: Any, y: Any) -> float:
        """Score the pruned head, before any recalibration.

        Args:
            X: The features, (N, L). Give all L of them, including those that were pruned.
            y: The true classes or labels, in the same form as for `fit`.

        Returns:
            The mean of AUROC and AUPRC, averaged over the classes or labels.
        """
        check_is_fitted(self)
        part = self._labelled("scored", self._features(X, "scored"), y)
        logits = masked_logits(self.head_, part.features, self.support_)
        return Criterion(part, self.outcome_).of_logits(logits)

    def _logits(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        logits = masked_logits(self.head_, self._features(X, "given"), self.support_)
        return calibrated(logits, self.calibration_)

    def _features(self, X: Any, name: str, *, reset: bool = False) -> np.ndarray:
        """Check the features against those seen in training, or with `reset` record their shape."""
        features = feature_array(X, name)
        try:
            validate_data(self, X, reset=reset, skip_check_array=True)
        except ValueError as error:
            cause = " ".join(str(error).split())[:200]
            raise InputError(
                f"The {name} features differ from the training ones: {cause}"
            ) from None
        expected = getattr(self.head, "feature_names_in_", None)
        if expected is not None and list(getattr(X, "columns", expected)) != list(expected):
            raise InputError(
                f"The {name} features' columns are not the head's, in the head's order."
            )
        return features

    def _labelled(
        self, name: str, features: np.ndarray, y: Any, sites: Any = None
    ) -> LabelledFeatures:
        """Check the labels and sites, and join them with their features."""
        labels = label_matrix(as_array(y), len(features), self.outcome_, self.classes_, name)
        if not (labels.any(0) & ~labels.all(0)).any():
            raise InputError(
                f"The {name} labels hold one class only, so discrimination cannot be measured. "
                "Give rows with and without the outcome."
            )
        if sites is not None and (sites := as_array(sites)).shape != (len(features),):
            raise InputError(f"The {name} sites have shape {sites.shape}. Give one for each row.")
        return LabelledFeatures(name, features, labels, sites)

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return self.support_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "support_")

    def __sklearn_clone__(self) -> Self:
        """Cross-validation clones the pruner for each fold. That un-fits a scikit-learn head, so
        it is fitted within the fold. Any other head stays as it was trained."""
        if not isinstance(self.head, BaseEstimator):
            warnings.warn(
                "This head is already trained, and cannot be fitted again within each fold. If it "
                "has learned from these rows, cross-validated scores will be far too high. Give an "
                "unfitted head, such as LogisticRegression().",
                stacklevel=2,
            )
        return super().__sklearn_clone__()


def _is_unfitted(head: Any) -> bool:
    if not isinstance(head, BaseEstimator) or hasattr(head, "coef_"):
        return False
    try:
        check_is_fitted(head)
    except NotFittedError:
        return True
    return False


def _fitted(head: Any, features: np.ndarray, labels: np.ndarray) -> Any:
    """Fit a copy of a linear classifier, or with several labels a copy for each."""
    name = type(head).__name__
    if not is_classifier(head):
        raise InputError(f"The head is a {name}, which is no classifier. Try LogisticRegression().")
    several = labels.shape[1:] > (1,)
    try:
        fits = [clone(head).fit(features, y) for y in (labels.T if several else [labels.ravel()])]
    except (ValueError, TypeError) as error:
        raise InputError(f"The head cannot be fitted: {' '.join(str(error).split())}") from error
    if not hasattr(fits[0], "coef_"):
        raise InputError(
            f"The head is a {name}, which has no coef_. Give a linear classifier, and put any "
            "scaler before the pruner in a pipeline."
        )
    if several:
        return np.vstack([fit.coef_ for fit in fits]), np.hstack([fit.intercept_ for fit in fits])
    return fits[0]


def grid(name: str, given: Any, default: Sequence[float], least: float, most: float) -> list[float]:
    """Return the values to try for one setting, in ascending order.

    `given` is one value, several, or None for the default. All must lie from `least` to `most`.
    """
    try:
        values = np.unique(np.asarray(default if given is None else given, np.float64)).tolist()
    except (TypeError, ValueError):
        values = []
    if not values:
        raise InputError(f"{name} must be a number or a list of numbers, not {given!r}.")
    for value in values:
        require_range(name, value, least, most)
    return values


def require_tune(tune: LabelledFeatures | None, settings: int, names: str) -> None:
    """Refuse to choose among several settings without tune data."""
    if settings > 1 and tune is None:
        raise InputError(
            f"A grid of {settings} settings needs tune data to choose among them. "
            f"Pass validation=(X_tune, y_tune), or give one value for {names}."
        )


class GreedyFeaturePruner(Pruner):
    """Drop the features that a trained head does better without (Pham et al., CVPR 2026).

    The features are divided into groups, and each group is scored on its own by the mean of AUROC
    and AUPRC. The groups are then added from best to worst, and the set with the highest training
    score is kept. The head is not trained again.

    Args:
        head: An unfitted scikit-learn linear classifier, which `fit` trains; give this in
            cross-validation. Or a trained last layer: `(weight, bias)` with a weight of shape
            (C, L), a `torch.nn.Linear`, a fitted linear model, or any function from features to
            logits. A function is much slower.
        group_size: The number of features in a group, the paper's n. Give one value, a list, or
            None for 1, 2, 4 and so on up to 256. Choosing among several needs tune data.
        min_keep: The smallest share of the features to keep, the paper's r. Give one value, a list,
            or None for 0 to 0.9 in steps of 0.1.
        grouping: "contiguous" groups neighbouring features, as published. "correlated" groups
            features that vary together.
        refit: Whether to refit the calibration intercept and slope on the tune data, if `fit` is
            given any.

    Attributes:
        support_: The (L,) mask of the kept features.
        scores_: The (L,) score of each feature's group on its own.
        group_size_: The chosen group size.
        min_keep_: The chosen smallest share.
        curve_: The training score after each group is added, for the chosen group size.
        ranked_: The (L,) features from best to worst, for the smallest group size.
        grid_: The `group_size`, `min_keep`, number `kept` and, with tune data, `tune_score` of
            every setting.
    """

    def __init__(
        self,
        head: Any,
        group_size: int | Sequence[int] | None = None,
        min_keep: float | Sequence[float] | None = None,
        *,
        grouping: str = "contiguous",
        refit: bool = True,
    ) -> None:
        self.head = head
        self.group_size = group_size
        self.min_keep = min_keep
        self.grouping = grouping
        self.refit = refit

    def _select(self, train: LabelledFeatures, tune: LabelledFeatures | None) -> np.ndarray:
        require_choice("grouping", self.grouping, ("contiguous", "correlated"))
        given = grid("group_size", self.group_size, GROUP_SIZES, 1, math.inf)
        sizes, shares = [int(n) for n in given], grid("min_keep", self.min_keep, MIN_KEEPS, 0, 1)
        if sizes != given:
            raise InputError(f"group_size must be a whole number, not {self.group_size!r}.")
        require_tune(tune, len(sizes) * len(shares), "group_size and for min_keep")

        width = train.features.shape[1]
        order = (
            correlated_order(train.features) if self.grouping == "correlated" else np.arange(width)
        )
        curves = prefix_curves(self.head_, train, self.outcome_, order, sizes)
        if (full := curves[0].scores[-1]) > SATURATED:
            notice(
                f"The unpruned head scores {full:.3f} on its training data, so the candidate sets "
                "of features can hardly be told apart. Trust only the scores on other data."
            )
        kept = np.array([[curve.best(share) for share in shares] for curve in curves])
        by_size, by_share = np.meshgrid(sizes, shares, indexing="ij")
        self.grid_ = {
            "group_size": by_size.ravel(),
            "min_keep": by_share.ravel(),
            "kept": kept.ravel(),
        }
        best = 0
        if tune is not None:
            scores = tune_scores(self.head_, tune, self.outcome_, [c.ranked for c in curves], kept)
            self.grid_["tune_score"], best = scores.ravel(), best_setting(scores, kept)
        self.curve_, self.ranked_ = curves[best // len(shares)], curves[0].ranked
        self.group_size_, self.min_keep_ = self.curve_.group_size, shares[best % len(shares)]
        self.scores_ = self.curve_.solo
        return np.isin(np.arange(width), self.curve_.ranked[: kept.flat[best]])


def correlated_order(features: np.ndarray) -> np.ndarray:
    """Return the features in the order of average-linkage clustering on 1 − |correlation|."""
    from scipy.cluster.hierarchy import leaves_list, linkage  # slow to import, and rarely needed

    width = features.shape[1]
    if width > MAX_FEATURES:
        raise InputError(
            f"Correlated groups take at most {MAX_FEATURES:,} features, not {width:,}. "
            "Use contiguous groups."
        )
    if width < 3:
        return np.arange(width)
    sample = features[:: -(-len(features) // MAX_ROWS)].astype(np.float64)
    sample -= sample.mean(0)
    sample /= np.maximum(np.linalg.norm(sample, axis=0), np.finfo(float).tiny)
    distance = 1 - np.abs(sample.T @ sample)[np.triu(np.ones((width, width), bool), 1)]
    return leaves_list(linkage(distance.clip(min=0), "average")).astype(np.int64)


class MagnitudePruner(Pruner):
    """Keep the features whose weights in the head have the largest norm.

    Args:
        head: The head, as for `GreedyFeaturePruner`, except that it cannot be a function.
        keep: The share of the features to keep. Give one value, a list, or None for 0.05 to 1 in
            steps of 0.05. Choosing among several needs tune data.
        refit: Whether to refit the calibration intercept and slope on the tune data, if `fit` is
            given any.

    Attributes:
        support_: The (L,) mask of the kept features.
        scores_: The (L,) norm of each feature's weights.
        keep_: The chosen share.
    """

    def __init__(
        self, head: Any, keep: float | Sequence[float] | None = None, *, refit: bool = True
    ) -> None:
        self.head = head
        self.keep = keep
        self.refit = refit

    def _select(self, train: LabelledFeatures, tune: LabelledFeatures | None) -> np.ndarray:
        if not isinstance(self.head_, LinearHead):
            raise InputError("Magnitude pruning needs the weights of a linear head.")
        shares = grid("keep", self.keep, SHARES, 0, 1)
        require_tune(tune, len(shares), "keep")
        self.scores_ = np.linalg.norm(self.head_.weight, axis=0)
        ranked = np.argsort(-self.scores_, kind="stable")
        kept, best = np.array([[fewest_groups(share, len(ranked), 1) for share in shares]]), 0
        if tune is not None:
            best = best_setting(tune_scores(self.head_, tune, self.outcome_, [ranked], kept), kept)
        self.keep_ = shares[best]
        return np.isin(np.arange(len(ranked)), ranked[: kept[0, best]])


class L1Pruner(Pruner):
    """Refit the head with an L1 penalty, and keep the features that still have a weight.

    Each output is fitted against the rest, on standardised features.

    Args:
        head: The head, as for `GreedyFeaturePruner`. It defines the outputs, and its weights are
            not used.
        penalty: The strength of the penalty, as a share of the smallest one that would keep no
            feature. Give one value, a list, or None for six values from 0.003 to 0.6. Choosing
            among several needs tune data.
        refit: Whether to refit the calibration intercept and slope on the tune data, if `fit` is
            given any.

    Attributes:
        support_: The (L,) mask of the kept features.
        scores_: The (L,) norm of each standardised feature's new weights.
        head_: The refitted head, which makes the predictions.
        penalty_: The chosen penalty.
    """

    def __init__(
        self, head: Any, penalty: float | Sequence[float] | None = None, *, refit: bool = True
    ) -> None:
        self.head = head
        self.penalty = penalty
        self.refit = refit

    def _select(self, train: LabelledFeatures, tune: LabelledFeatures | None) -> np.ndarray:
        penalties = grid("penalty", self.penalty, L1_GRID, 1e-6, 1)
        require_tune(tune, len(penalties), "penalty")
        rows, width = train.features.shape
        count = min(rows, L1_ROWS, math.ceil(L1_CELLS / width))
        sample = np.sort(np.random.default_rng(0).choice(rows, count, replace=False))
        x, y = train.features[sample].astype(np.float64), train.labels[sample]
        mean, sd = x.mean(0), np.where(np.ptp(x, axis=0) > 0, x.std(0), np.inf)
        x = (x - mean) / sd
        largest_penalty = max(np.abs(x.T @ (y - y.mean(0))).max(), 1e-9)

        heads = []
        with progress("Refitting with an L1 penalty", len(penalties) * y.shape[1]) as advance:
            for penalty in penalties:
                fits = []
                for labels in y.T:
                    fits.append(_lasso(x, labels, penalty * largest_penalty))
                    advance(1)
                weight = np.array([w for w, _ in fits]) / sd
                heads.append(LinearHead(weight, np.array([b for _, b in fits]) - weight @ mean))
        masks, best = np.array([head.weight.any(0) for head in heads]), 0
        if tune is not None:
            score = Criterion(tune, self.outcome_, by_site=True).of_logits
            pairs = zip(heads, masks, strict=True)
            scores = np.array([score(masked_logits(h, tune.features, mask)) for h, mask in pairs])
            best = best_setting(scores, masks.sum(1))
        self.head_, self.penalty_ = heads[best], penalties[best]
        self.scores_ = np.linalg.norm(heads[best].weight * np.where(sd < np.inf, sd, 0), axis=0)
        return masks[best]


def _lasso(x: np.ndarray, labels: np.ndarray, penalty: float) -> tuple[np.ndarray, float]:
    """Return the weights and the intercept of a logistic regression with an L1 penalty."""
    if labels.all() or not labels.any():
        return np.zeros(x.shape[1]), ABSENT_LOGIT if labels.all() else -ABSENT_LOGIT
    # This solver penalises the intercept too; scaling its column makes that negligible.
    model = LogisticRegression(
        C=1 / penalty,
        l1_ratio=1,
        solver="liblinear",
        intercept_scaling=100,
        tol=1e-3,
        random_state=0,
    )
    # A fit that stops early can still be used, since the tune data choose among the fits.
    with warnings.catch_warnings(category=ConvergenceWarning, action="ignore"):
        model.fit(x, labels)
    return model.coef_[0], float(model.intercept_[0])
