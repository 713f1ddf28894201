"""Train clinical models that hold up at a hospital they have never seen, and show whether they do.

Each name is imported when it is first used, which keeps `import secondsite` and `--help` quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from secondsite.errors import InputError as InputError
from secondsite.version import __version__ as __version__

_MODULES = {
    "commands.crossvalidate": ["crossvalidate"],
    "commands.datasets": ["download", "simulate"],
    "commands.demo": ["demo"],
    "commands.explain": ["explain"],
    "commands.export": ["export"],
    "commands.forecast": ["follow", "forecast"],
    "commands.inspect": ["describe", "inspect"],
    "commands.monitor": ["monitor"],
    "commands.plan": ["plan"],
    "commands.predict": ["predict"],
    "commands.prune": ["prune"],
    "commands.recalibrate": ["recalibrate"],
    "commands.study": ["study"],
    "commands.train": ["train", "train_images", "train_regression", "train_trees", "train_twin"],
    "commands.validate": ["validate"],
    "estimators": ["ImageClassifier", "Regression", "Trees", "Twin", "load"],
    "learners.scikit_learn": ["ScikitLearn"],
    "pruning.selectors": ["GreedyFeaturePruner", "L1Pruner", "MagnitudePruner"],
    "sites.sources": ["describe_site"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}

if TYPE_CHECKING:  # the same names, for type checkers and editors
    from secondsite.commands.crossvalidate import crossvalidate as crossvalidate
    from secondsite.commands.datasets import download as download
    from secondsite.commands.datasets import simulate as simulate
    from secondsite.commands.demo import demo as demo
    from secondsite.commands.explain import explain as explain
    from secondsite.commands.export import export as export
    from secondsite.commands.forecast import follow as follow
    from secondsite.commands.forecast import forecast as forecast
    from secondsite.commands.inspect import describe as describe
    from secondsite.commands.inspect import inspect as inspect
    from secondsite.commands.monitor import monitor as monitor
    from secondsite.commands.plan import plan as plan
    from secondsite.commands.predict import predict as predict
    from secondsite.commands.prune import prune as prune
    from secondsite.commands.recalibrate import recalibrate as recalibrate
    from secondsite.commands.study import study as study
    from secondsite.commands.train import train as train
    from secondsite.commands.train import train_images as train_images
    from secondsite.commands.train import train_regression as train_regression
    from secondsite.commands.train import train_trees as train_trees
    from secondsite.commands.train import train_twin as train_twin
    from secondsite.commands.validate import validate as validate
    from secondsite.estimators import ImageClassifier as ImageClassifier
    from secondsite.estimators import Regression as Regression
    from secondsite.estimators import Trees as Trees
    from secondsite.estimators import Twin as Twin
    from secondsite.estimators import load as load
    from secondsite.learners.scikit_learn import ScikitLearn as ScikitLearn
    from secondsite.pruning.selectors import GreedyFeaturePruner as GreedyFeaturePruner
    from secondsite.pruning.selectors import L1Pruner as L1Pruner
    from secondsite.pruning.selectors import MagnitudePruner as MagnitudePruner
    from secondsite.sites.sources import describe_site as describe_site


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(["InputError", "__version__", *_HOMES])


if not TYPE_CHECKING:  # a type checker would take a computed list for an empty one
    __all__ = __dir__()
