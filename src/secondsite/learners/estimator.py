"""What every learner can do: fit and predict in memory, and save its model.

On a cohort, a learner is a scikit-learn classifier too.
"""

import warnings
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import numpy as np
import polars as pl
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import column_or_1d, validate_data

from secondsite.arguments import Label, Place, Sources, checked
from secondsite.calibration.calibrator import calibrated
from secondsite.disclosure import MIN_PATIENTS
from secondsite.errors import InputError, listed
from secondsite.learners.base import Model
from secondsite.learners.card import Card, label_name
from secondsite.learners.fit import fit, read_for, with_tests, without_tests
from secondsite.learners.options import TrainOptions, options_of, setting_docs
from secondsite.learners.predictions import checked_sites, predictions_for, table_order
from secondsite.learners.site_checks import counts_in_words, unlearned
from secondsite.notices import keep_notices, kept_notices
from secondsite.progress import hide_progress
from secondsite.sites.predictors import (
    cohort_of,
    columns_of,
    sites_of,
    variables_in,
)
from secondsite.sites.records.cohorts import COHORT_TARGET
from secondsite.sites.records.reader import StayReader
from secondsite.sites.records.stays import Stays
from secondsite.storage.model_file import ModelFile, is_model_file
from secondsite.storage.writing import SAFETENSORS, require_named, require_replaceable, write_files


class NotFitted(InputError, NotFittedError):
    """A learner was asked for what only `fit` can give it."""


@dataclass(frozen=True)
class _Table:
    """How `X` and `y` became a cohort, so that other rows are read in the same way."""

    columns: list[str]  # none for a model of sites or from a file, which finds them by name
    variables: list[str]


class FittedModel:
    """A model in memory, which gives risks and can be saved."""

    model_: Model

    @property
    def _model(self) -> Model:
        if not hasattr(self, "model_"):
            raise NotFitted(f"This {type(self).__name__} is not fitted. Call its `fit` first.")
        return self.model_

    @checked
    @keep_notices()
    def predict_risks(self, sites: Sources, *, by: str | Sequence[str] = ()) -> pl.DataFrame:
        """Return the risks at some sites, in a frame with the columns of predictions.csv.

        The patients, stays or photographs keep the order of their table.

        Args:
            sites: A path, a data frame or the result of `describe_site`; or a list or a dict of
                them. They need not have labels.
            by: A column to copy into the predictions, or a list of them.
        """
        read = list(checked_sites(self._model, sites, by))
        return predictions_for(self._model, read).frame()[table_order(read)]

    @checked
    @keep_notices()
    def save(self, path: Place, *, force: bool = False) -> None:
        """Write the model's file, which `load` and every command can open.

        Args:
            path: The file to write, whose name ends in .safetensors. An earlier model file there
                is replaced.
            force: Whether to overwrite any other file.
        """
        require_named(Path(path), SAFETENSORS, "path")
        # Sharing changes a model of format version 1, which has no limits.
        model = self._model if self._model.card.limits else deepcopy(self._model)
        file, path = model.shareable().to_file(), Path(path)
        if file.why_not_stored:
            raise InputError(f"The model cannot be stored. {file.why_not_stored}")
        replace = force or (path.is_file() and is_model_file(path))
        require_replaceable(path, None, replace, "path")
        write_files({path: file.to_bytes()})

    def model_file(self) -> ModelFile:
        """Return the content of the model's file. It lets a learner stand in for a model's path."""
        return self._model.to_file()


class Learner(FittedModel, ClassifierMixin, BaseEstimator):
    """The base of the learners. A subclass takes its settings from a class of `options.py`.

    As in scikit-learn, the constructor only stores the settings, `fit` checks them, and what it
    learns is in attributes that end in an underscore.
    """

    __metadata_request__fit: ClassVar[dict[str, bool]] = {"site": True}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        options = [base for base in cls.__bases__ if issubclass(base, TrainOptions)]
        if cls.__doc__ and options and "Args:" not in cls.__doc__:
            entries = "\n".join(setting_docs(*options).values()).replace("\n", "\n    ")
            cls.__doc__ = f"{cls.__doc__.rstrip()}\n\n    Args:\n    {entries}\n"

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def fit(self, X: Any, y: Any = None, site: Any = None) -> Self:
        """Train a new model at each site in turn, and write nothing.

        `fit(sites)` gives the model that `train` would, which leaves out any internal test.
        `fit(X, y)` develops the model on every row, and logs no notice. Either way the notices are
        kept in `notices_`.

        Args:
            X: The sites, each a path, a data frame or the result of `describe_site`, and several
                as a list or a dict by name. With `y`, it is a frame, an array or a list of rows, in
                which every column is a predictor.
            y: The label of each row. Of its two values, the event is `positive` if that is set,
                and otherwise the one that sorts last.
            site: With `y`, the name of each row's site. By default all the rows are of one site.
        """
        options = options_of(self)
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        with keep_notices(quietly=y is not None):
            if y is not None:
                with hide_progress():
                    self._fit_rows(options, X, y, site)
            elif site is not None or isinstance(X, np.ndarray):
                raise InputError(
                    "With an array or with `site`, `fit` requires y to be passed, but the target y "
                    "is None. Give the label of each row."
                )
            else:
                read = read_for(options, X)
                schedule = with_tests(options, read.development, read.card.split_seed)
                self.model_ = fit(options, schedule.require_training(), read.card)
                self.model_.card.add_sites(read.development)
            self.notices_ = kept_notices()
        return self

    def _fit_rows(self, options: TrainOptions, X: Any, y: Any, site: Any) -> None:
        if (kind := options.model_class()).data_type is not Stays:
            raise InputError(
                f"{type(self).__name__} learns from sites of photographs, and not from `X` and "
                "`y`. Give `fit` the sites' folders, with no `y`."
            )
        kind.check_options(options)
        columns = columns_of(X, kind.declared(options).categorical)
        classes, event, labels = _two_classes(y, options.positive)
        if len(labels) != (rows := len(next(iter(columns.values())))):
            raise InputError(f"`X` has {rows:,} rows, but `y` has {len(labels):,} labels.")
        if not (variables := variables_in(columns)):
            raise InputError(f"`X` has no numbers, and no category in {MIN_PATIENTS} rows or more.")
        sites = sites_of(cohort_of(columns, variables, labels), site)
        is_usual = options.positive is None and classes == (0, 1)
        positive = None if is_usual else str(classes[event])
        card = Card(options.seed or 0, positive=positive, classes=classes, target=COHORT_TARGET)
        card.adopt_limits(sites)
        model = fit(options, without_tests(options, sites, card).require_training(), card)
        model.card.add_sites(sites, whole=True)
        rarer = min(labels.sum(), rows - labels.sum())
        if rarer < card.min_patients or not getattr(model, "knows_outcome", True):
            warnings.warn(
                f"Under {card.min_patients} training rows have one of the labels. A model would "
                "give them away, so every risk is a placeholder.",
                stacklevel=3,
            )
        self._check_columns(X, reset=True)
        self.model_, self.table_ = model, _Table(list(columns), variables)

    def _check_columns(self, X: Any, *, reset: bool) -> None:
        """Record the names and the number of the columns, or compare them with the record."""
        try:
            validate_data(self, X, reset=reset, skip_check_array=True)
        except (ValueError, TypeError) as error:
            raise InputError(str(error)) from None

    @property
    def classes_(self) -> np.ndarray:
        """The two labels of `y`. A model that was fitted at sites has 0, and 1 for the event."""
        return np.array(self._labels[0])

    @property
    def _labels(self) -> tuple[Sequence[Label], bool]:
        """The two labels, and whether the second is the event."""
        card = self._cohort_model.card
        is_event = [card.is_event(label) for label in card.classes]
        return (card.classes, is_event[1]) if sum(is_event) == 1 else ((0, 1), True)

    @property
    def _cohort_model(self) -> Model:
        model = self._model
        if not model.card.target or model.card.target.timed:
            raise NotFitted(
                "This model did not learn from a cohort, so it cannot score rows of `X`. Use "
                "`predict_risks`."
            )
        return model

    def decision_function(self, X: Any) -> np.ndarray:
        """Return the calibrated log odds of `classes_[1]` at each row of a cohort."""
        model, columns = self._cohort_model, columns_of(X)
        table = vars(self).get("table_") or _Table([], [*cast(StayReader, model.reader(())).known])
        if table.columns:
            self._check_columns(X, reset=False)
            columns = dict(zip(table.columns, columns.values(), strict=True))
        cohort = cohort_of(columns, table.variables)
        model.require_defined(cohort, "`X`")
        if counts := counts_in_words(unlearned(cast(Any, model).variables, cohort)):
            warnings.warn(
                f"`X` has {counts}, which the model has not learned from. Their risks are less "
                "sure. `predict_risks` marks each such row.",
                stacklevel=2,
            )
        with keep_notices(quietly=True), hide_progress():
            logits = model.logits(cohort)
        logits = calibrated(logits, model.card.calibration)[:, 0]
        return logits if self._labels[1] else -logits

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the (N, 2) calibrated probabilities of `classes_` at the rows of a cohort."""
        logits = self.decision_function(X)
        return expit(np.column_stack([-logits, logits]))

    def predict(self, X: Any) -> np.ndarray:
        """Return the likelier label at each row. The alarm threshold has no part in this."""
        likelier = self.decision_function(X) > 0
        return self.classes_[likelier.astype(int)]


def _two_classes(y: Any, positive: object) -> tuple[tuple[Label, ...], int, np.ndarray]:
    """Return the two labels in order, the place of the event among them, and its (N,) mask."""
    try:
        y = column_or_1d(y, warn=True)
        kind = type_of_target(y, input_name="y", raise_unknown=True)
        classes, place = np.unique(y, return_inverse=True)
    except (ValueError, TypeError) as error:
        raise InputError(f"`y` must have one of two labels in every row. {error}") from None
    if kind != "binary":
        raise InputError(f"Only binary classification is supported, but `y` is {kind}.")
    if len(classes) < 2:
        raise InputError("`y` has only one class. It needs rows with the event, and rows without.")
    labels = tuple(label.item() if isinstance(label, np.generic) else label for label in classes)
    names = [label_name(label) for label in labels]
    if names[0] == names[1]:
        raise InputError(f"The labels of `y`, {listed(labels)}, are two spellings of one.")
    event = names[1] if positive is None else label_name(positive)
    if event not in names:
        raise InputError(
            f"`positive={positive}` is not a label of `y`, which has {listed(labels)}."
        )
    return labels, names.index(event), place == names.index(event)
