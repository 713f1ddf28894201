"""The base class of the pruners, with scikit-learn's interface and the checks of their input."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from secondsite.calibration.recalibration import calibrated, refit_after_pruning, risks_of
from secondsite.errors import InputError, require_range
from secondsite.metrics.calibration import Calibration
from secondsite.notices import notice
from secondsite.pruning.criterion import Criterion
from secondsite.pruning.heads import Head, as_array, read_head, with_one_output
from secondsite.pruning.inputs import (
    LabelledFeatures,
    feature_array,
    label_matrix,
    masked_logits,
    outcome_of,
)


class Pruner(ClassifierMixin, SelectorMixin, BaseEstimator):
    """A feature selector for a trained head, and a classifier that predicts with the pruned head.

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
        """Choose the features to keep.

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
        self.head_: Head = read_head(self.head, features.shape[1])
        outputs = self.head_(features[:2].astype(np.float64)).shape[1]
        self.classes_ = np.asarray(getattr(self.head, "classes_", np.arange(max(outputs, 2))))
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
        """Copy the settings but share the head, whose training scikit-learn's own `clone` would
        discard.
        """
        settings = self.get_params(deep=False)
        clone = type(self)(
            **{k: v if k == "head" else copy.deepcopy(v) for k, v in settings.items()}
        )
        for config in ("_sklearn_output_config", "_metadata_request"):
            if config in vars(self):
                setattr(clone, config, copy.deepcopy(getattr(self, config)))
        return clone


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
