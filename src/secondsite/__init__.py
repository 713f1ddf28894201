"""Train clinical models that hold up at a hospital they have never seen, and show whether they do.

Each name is imported when it is first used, which keeps `import secondsite` and `--help` quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from secondsite.errors import InputError
from secondsite.version import __version__

if TYPE_CHECKING:
    from secondsite.commands.crossvalidate import crossvalidate
    from secondsite.commands.datasets import download, simulate
    from secondsite.commands.demo import demo
    from secondsite.commands.describe import describe
    from secondsite.commands.explain import explain
    from secondsite.commands.export import export
    from secondsite.commands.follow import follow
    from secondsite.commands.forecast import forecast
    from secondsite.commands.inspect import inspect
    from secondsite.commands.plan import plan
    from secondsite.commands.predict import predict
    from secondsite.commands.prune import prune
    from secondsite.commands.recalibrate import recalibrate
    from secondsite.commands.study import study
    from secondsite.commands.train import (
        train,
        train_images,
        train_regression,
        train_trees,
        train_twin,
    )
    from secondsite.commands.validate import validate
    from secondsite.estimators import ImageClassifier, Regression, Trees, Twin, load
    from secondsite.learners.scikit_learn import ScikitLearn
    from secondsite.pruning.selectors import GreedyFeaturePruner, L1Pruner, MagnitudePruner
    from secondsite.sites.sources import describe_site

__all__ = [
    "GreedyFeaturePruner",
    "ImageClassifier",
    "InputError",
    "L1Pruner",
    "MagnitudePruner",
    "Regression",
    "ScikitLearn",
    "Trees",
    "Twin",
    "__version__",
    "crossvalidate",
    "demo",
    "describe",
    "describe_site",
    "download",
    "explain",
    "export",
    "follow",
    "forecast",
    "inspect",
    "load",
    "plan",
    "predict",
    "prune",
    "recalibrate",
    "simulate",
    "study",
    "train",
    "train_images",
    "train_regression",
    "train_trees",
    "train_twin",
    "validate",
]

_HOMES = {
    "ScikitLearn": "learners.scikit_learn",
    **dict.fromkeys(["ImageClassifier", "Regression", "Trees", "Twin", "load"], "estimators"),
    "train": "commands.train",
    "GreedyFeaturePruner": "pruning.selectors",
    "L1Pruner": "pruning.selectors",
    "MagnitudePruner": "pruning.selectors",
    "crossvalidate": "commands.crossvalidate",
    "demo": "commands.demo",
    "describe": "commands.describe",
    "describe_site": "sites.sources",
    "download": "commands.datasets",
    "explain": "commands.explain",
    "export": "commands.export",
    "follow": "commands.follow",
    "forecast": "commands.forecast",
    "inspect": "commands.inspect",
    "plan": "commands.plan",
    "predict": "commands.predict",
    "prune": "commands.prune",
    "recalibrate": "commands.recalibrate",
    "simulate": "commands.datasets",
    "study": "commands.study",
    "train_regression": "commands.train",
    "train_trees": "commands.train",
    "train_twin": "commands.train",
    "train_images": "commands.train",
    "validate": "commands.validate",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
