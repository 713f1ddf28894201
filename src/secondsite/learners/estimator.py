"""What every learner can do: fit and predict in memory, and save its model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import polars as pl
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from secondsite.arguments import Place, Sources, checked
from secondsite.errors import InputError
from secondsite.learners.base import Model
from secondsite.learners.fit import fit, read_for, with_tests
from secondsite.learners.options import options_of, setting_docs
from secondsite.learners.predictions import predictions_for
from secondsite.notices import keep_notices
from secondsite.storage.atomic import require_replaceable, write_files
from secondsite.storage.model_file import ModelFile, is_model_file


class NotFitted(InputError, NotFittedError):
    """A learner was asked for what only `fit` can give it."""


class FittedModel:
    """A model in memory, which gives risks and can be saved."""

    model_: Any

    @property
    def _model(self) -> Model:
        if not hasattr(self, "model_"):
            raise NotFitted(f"This {type(self).__name__} is not fitted. Call its `fit` first.")
        return self.model_

    @checked
    @keep_notices()
    def predict_risks(self, sites: Sources, *, by: str | Sequence[str] = ()) -> pl.DataFrame:
        """Return the risks at some sites, in a frame with the columns of predictions.csv.

        Args:
            sites: A path, a data frame or the result of `describe_site`; or a list or a dict of
                them. They need not have labels.
            by: A column to copy into the predictions, or a list of them.
        """
        return predictions_for(self._model, sites, by).frame()

    @checked
    def save(self, path: Place, *, force: bool = False) -> None:
        """Write the model's file, which `load` and every command can open.

        Args:
            path: The file to write. An earlier model file there is replaced.
            force: Whether to overwrite any other file.
        """
        file, path = self.model_file(), Path(path)
        if file.why_not_stored:
            raise InputError(f"The model cannot be stored. {file.why_not_stored}")
        require_replaceable(path, None, force or (path.is_file() and is_model_file(path)))
        write_files({path: file.to_bytes()})

    def model_file(self) -> ModelFile:
        """Return the content of the model's file. It lets a learner stand in for a model's path."""
        return self._model.to_file()


class Learner(FittedModel, BaseEstimator):
    """The base of the learners. A subclass takes its settings from a class of `options.py`.

    As in scikit-learn, the constructor only stores the settings, `fit` checks them, and what it
    learns is in attributes that end in an underscore.
    """

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__doc__ and hasattr(cls, "kind") and "Args:" not in cls.__doc__:
            (options,) = (base for base in cls.__bases__ if hasattr(base, "kind"))
            entries = "\n".join(setting_docs(options).values()).replace("\n", "\n    ")
            cls.__doc__ = f"{cls.__doc__.rstrip()}\n\n    Args:\n    {entries}\n"

    @keep_notices()
    def fit(self, X: Sources, y: None = None) -> Self:
        """Train a new model at each site in turn, as `train` does, and write nothing.

        Args:
            X: The sites. Each is a path, a data frame or the result of `describe_site`. Give
                several as a list, or as a dict by name.
            y: Nothing, since the sites have their labels.
        """
        options = options_of(self)
        read = read_for(options, X)
        schedule = with_tests(options, read.development, read.card.split_seed).require_training()
        model = fit(options, schedule, read.card)
        model.card.add_sites(read.development)
        self.model_ = model
        return self
