"""The learners that a user holds, and `load`, which gives a fitted one."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from secondsite.arguments import ModelSource, Sources, checked
from secondsite.errors import InputError, listed
from secondsite.learners import registry
from secondsite.learners.estimator import FittedModel, Learner
from secondsite.learners.options import (
    LEARNERS,
    ImageOptions,
    RegressionOptions,
    ScikitLearnOptions,
    TreesOptions,
    TwinOptions,
)
from secondsite.learners.predictions import checked_sites, table_order
from secondsite.learners.record import GIVEN
from secondsite.notices import keep_notices

if TYPE_CHECKING:
    from secondsite.learners.images.model import ImageModel
    from secondsite.learners.twin.model import TwinModel


class Regression(RegressionOptions, Learner):
    """A logistic regression with splines, which equals the fit to all the sites' pooled rows."""


class Trees(TreesOptions, Learner):
    """Boosted trees that are grown at each site, and averaged."""


class _Network(Learner):
    """A learner that is trained by epochs."""

    _model: "TwinModel | ImageModel"

    @property
    def history_(self) -> pl.DataFrame:
        """The losses of training, with a row for each site, round and epoch.

        The columns are `site` (or its fragment), `round`, `epoch`, `train_loss`, `tune_loss` and
        `kept`, which marks the epoch whose weights were kept. The losses are means over the
        samples, with the penalties. A tune loss that rests on too few patients is null. A
        committee of image heads has no epochs, and so no rows.
        """
        from secondsite.learners.torch_io import history_of  # it imports torch

        return history_of(self._model.journey.visits)


class Twin(TwinOptions, _Network):
    """CalTwin: a world model of a patient, which gives risks, forecasts and what-ifs.

    A setting that is None comes from the preset.
    """

    _model: "TwinModel"

    @checked
    @keep_notices()
    def states(self, sites: Sources) -> np.ndarray:
        """Return the state s_t, which is the encoder's output, at each row of `predict_risks`.

        Args:
            sites: The sites, in any form that `predict_risks` takes.

        Returns:
            An array of shape (rows, state).
        """
        read = list(checked_sites(self._model, sites))
        return np.concatenate([self._model.states(site.data) for site in read])[table_order(read)]

    def forecast(self, site: Sources, **arguments: Any) -> pl.DataFrame:
        """Return the forecast at a site, in a frame with the columns of forecast.csv.

        Args:
            site: A path, a data frame or the result of `describe_site`.
            **arguments: Those of `secondsite.forecast`: `steps` or `ahead`, and any of `at`,
                `plan`, `against`, `counterfactual`, `paths` and `seed`.
        """
        from secondsite.forecasting.forecast import forecast_frame  # it imports torch

        return forecast_frame(self._model, site, **arguments)

    def paths(self, site: Sources, **arguments: Any) -> pl.DataFrame:
        """Return the single paths that `forecast` summarises when it has the same arguments.

        Args:
            site: A path, a data frame or the result of `describe_site`.
            **arguments: `steps` or `ahead`, and any of `at`, `plan`, `paths` and `seed`.

        Returns:
            A frame with the columns `id`, `time`, `path`, `step`, `variable` and `value`.
        """
        from secondsite.forecasting.forecast import single_paths  # it imports torch

        return single_paths(self._model, site, **arguments)


class ImageClassifier(ImageOptions, _Network):
    """A classifier of photographs, for one event, several classes or several labels.

    A setting that is None comes from the preset.
    """


_BY_KIND = {learner.kind: learner for learner in (Regression, Trees, Twin, ImageClassifier)}


@checked
def load(model: ModelSource, *, device: str = "auto", **modules: Any) -> Any:
    """Open a model as a fitted learner.

    Args:
        model: A model's file or its run folder, an equation's TOML file, a run, or a fitted
            learner, which is copied.
        device: Where to compute: "cpu", "cuda", "mps", or "auto" for a GPU if there is one.
        **modules: The user's own code, which no file holds, as it was given to the learner.

    Returns:
        A learner of the model's kind. An equation, or a linear head from `prune`, gives risks but
        has no `fit`.
    """
    if modules:
        known = getattr(LEARNERS.get(registry.file_of(model).kind), "module_names", ())
        if unknown := sorted(modules.keys() - {*known}):
            takes = f"It takes {listed(f'`{name}`' for name in ('device', *known))}."
            raise InputError(f"For this model, `load` has no use for `{unknown[0]}`. {takes}")
    loaded = registry.load(model, device, modules)
    fitted: Any = FittedModel()
    learners: dict[str, Any] = _BY_KIND
    if loaded.kind == ScikitLearnOptions.kind:
        learners = {loaded.kind: resolve_name("secondsite.learners.scikit_learn:ScikitLearn")}
    if learner := learners.get(loaded.kind):
        fitted = learner(positive=loaded.card.positive, seed=loaded.card.split_seed)
        fitted.set_params(
            **loaded.learner_settings(), **{"device": device} if loaded.uses_torch else {}
        )
        if loaded.card.record.threshold == GIVEN:
            fitted.set_params(threshold=loaded.card.threshold)
    fitted.model_ = loaded
    return fitted
