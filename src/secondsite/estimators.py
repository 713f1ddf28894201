"""The learners that a user holds, and `load`, which gives a fitted one."""

from pkgutil import resolve_name
from typing import Any

from secondsite.arguments import ModelSource, checked
from secondsite.learners import registry
from secondsite.learners.estimator import FittedModel, Learner
from secondsite.learners.options import (
    ImageOptions,
    RegressionOptions,
    ScikitLearnOptions,
    TreesOptions,
    TwinOptions,
)


class Regression(RegressionOptions, Learner):
    """A logistic regression with splines, which equals the fit to all the sites' pooled rows."""


class Trees(TreesOptions, Learner):
    """Boosted trees that are grown at each site, and averaged."""


class Twin(TwinOptions, Learner):
    """CalTwin: a world model of a patient, which gives risks, forecasts and what-ifs.

    A setting that is None comes from the preset.
    """


class ImageClassifier(ImageOptions, Learner):
    """A classifier of photographs, for one event, several classes or several labels.

    A setting that is None comes from the preset.
    """


_BY_KIND = {learner.kind: learner for learner in (Regression, Trees, Twin, ImageClassifier)}


@checked
def load(model: ModelSource, *, device: str = "auto", **modules: Any) -> Any:
    """Open a model as a fitted learner.

    Args:
        model: A model's file or its run folder, a run, or a fitted learner, which is copied.
        device: Where to compute: "cpu", "cuda", "mps", or "auto" for a GPU if there is one.
        **modules: The user's own code, which no file holds, as it was given to the learner.

    Returns:
        A learner of the model's kind. A linear head from `prune` gives risks, but has no `fit`.
    """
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
    fitted.model_ = loaded
    return fitted
