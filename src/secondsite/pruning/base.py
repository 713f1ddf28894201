"""What every pruner shares: scikit-learn's interface, the checks, and the refit of calibration."""

import copy
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from secondsite.errors import InputError, require_range
from secondsite.evidence.calibration import Calibration
from secondsite.evidence.recalibration import calibrated, refit_after_pruning, risks_of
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


class Pruner(SelectorMixin, BaseEstimator):
    """A selector of features for a trained head, which also predicts with the pruned head.

    After `fit`: `support_` (L,) marks the kept features, `scores_` (L,) is what they were ranked
    by, and `calibration_` holds an intercept and a slope for each output.
    """

    head: Any
    refit: bool
    support_: np.ndarray
    scores_: np.ndarray

    def fit(
        self, X: Any, y: Any, validation: Sequence[Any] | None = None, sites: Any = None
    ) -> Self:
        """Choose the features.

        `X` is (N, L). `y` is (N,) classes, or (N, C) zeros and ones for several labels.
        `validation` is `(X_tune, y_tune)`, which chooses among settings and refits calibration.
        With `sites` (N,), and the tune rows' sites as a third entry of `validation`, the worst
        site's score decides in place of the pooled one.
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

        train, tune = self._part("training", features, labels, sites), None
        if validation is not None:
            if not isinstance(validation, tuple | list) or len(validation) != 2 + (
                sites is not None
            ):
                wanted = "(X_tune, y_tune)" if sites is None else "(X_tune, y_tune, sites_tune)"
                raise InputError(f"validation must be {wanted}.")
            tune = self._part("tune", self._features(validation[0], "tune"), *validation[1:])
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
        """The pruned, recalibrated logits for all L features: (N,) if binary, else (N, C)."""
        logits = self._logits(X)
        return logits[:, 0] if self.outcome_.task == "binary" else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        """(N, C), with two columns if binary."""
        logits = self._logits(X)
        risks = risks_of(self.outcome_.task, logits)
        return np.hstack([1 - risks, risks]) if self.outcome_.task == "binary" else risks

    def predict(self, X: Any) -> np.ndarray:
        risks = self.predict_proba(X)
        if self.outcome_.task == "labels":
            return (risks >= 0.5).astype(np.int64)
        return self.classes_[risks.argmax(1)]

    def score(self, X: Any, y: Any) -> float:
        """M = (AUROC + AUPRC) / 2 of the pruned head, before any recalibration."""
        check_is_fitted(self)
        part = self._part("scored", self._features(X, "scored"), y)
        logits = masked_logits(self.head_, part.features, self.support_)
        return Criterion(part, self.outcome_).of_logits(logits)

    def _logits(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        logits = masked_logits(self.head_, self._features(X, "given"), self.support_)
        return calibrated(logits, self.calibration_)

    def _features(self, X: Any, name: str, *, reset: bool = False) -> np.ndarray:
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

    def _part(self, name: str, features: np.ndarray, y: Any, sites: Any = None) -> LabelledFeatures:
        labels = label_matrix(as_array(y), len(features), self.outcome_, self.classes_, name)
        if not (labels.any(0) & ~labels.all(0)).any():
            raise InputError(
                f"The {name} labels hold one class only, so nothing can be ranked. "
                "Give rows with and without the outcome."
            )
        if sites is not None and (sites := as_array(sites)).shape != (len(features),):
            raise InputError(f"The {name} sites have shape {sites.shape}. Give one for each row.")
        return LabelledFeatures(name, features, labels, sites)

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return self.support_

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "support_")

    def __sklearn_clone__(self) -> Self:
        """The head is a trained model, which scikit-learn's own `clone` would wipe."""
        settings = self.get_params(deep=False)
        clone = type(self)(
            **{k: v if k == "head" else copy.deepcopy(v) for k, v in settings.items()}
        )
        for config in ("_sklearn_output_config", "_metadata_request"):
            if config in vars(self):
                setattr(clone, config, copy.deepcopy(getattr(self, config)))
        return clone


def grid(name: str, given: Any, default: Sequence[float], least: float, most: float) -> list[float]:
    """The values to try for one setting, in ascending order: `given` is None, one, or several."""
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
    if settings > 1 and tune is None:
        raise InputError(
            f"A grid of {settings} settings needs tune data to choose among them. "
            f"Pass validation=(X_tune, y_tune), or give one value for {names}."
        )
