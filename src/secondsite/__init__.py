"""Train clinical models that hold up at a hospital they have never seen, and show whether they do.

Each name is imported when it is first used, which keeps `import secondsite` and `--help` quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from secondsite.errors import InputError
from secondsite.version import __version__

if TYPE_CHECKING:
    from secondsite.pruning.baselines import L1Pruner, MagnitudePruner
    from secondsite.pruning.greedy import GreedyFeaturePruner
    from secondsite.runs.sources import describe_site
    from secondsite.studies.crossvalidate import crossvalidate
    from secondsite.studies.run import study
    from secondsite.workflows.datasets import download, simulate
    from secondsite.workflows.demo import demo
    from secondsite.workflows.describe import describe
    from secondsite.workflows.explain import explain
    from secondsite.workflows.export import export
    from secondsite.workflows.follow import follow
    from secondsite.workflows.forecast import forecast
    from secondsite.workflows.inspect import inspect
    from secondsite.workflows.plan import plan
    from secondsite.workflows.predict import predict
    from secondsite.workflows.prune import prune
    from secondsite.workflows.recalibrate import recalibrate
    from secondsite.workflows.train import train_images, train_regression, train_trees, train_twin
    from secondsite.workflows.validate import validate

__all__ = [
    "GreedyFeaturePruner",
    "InputError",
    "L1Pruner",
    "MagnitudePruner",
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
    "plan",
    "predict",
    "prune",
    "recalibrate",
    "simulate",
    "study",
    "train_images",
    "train_regression",
    "train_trees",
    "train_twin",
    "validate",
]

_HOMES = {
    "GreedyFeaturePruner": "pruning.greedy",
    "L1Pruner": "pruning.baselines",
    "MagnitudePruner": "pruning.baselines",
    "crossvalidate": "studies.crossvalidate",
    "demo": "workflows.demo",
    "describe": "workflows.describe",
    "describe_site": "runs.sources",
    "download": "workflows.datasets",
    "explain": "workflows.explain",
    "export": "workflows.export",
    "follow": "workflows.follow",
    "forecast": "workflows.forecast",
    "inspect": "workflows.inspect",
    "plan": "workflows.plan",
    "predict": "workflows.predict",
    "prune": "workflows.prune",
    "recalibrate": "workflows.recalibrate",
    "simulate": "workflows.datasets",
    "study": "studies.run",
    "train_regression": "workflows.train",
    "train_trees": "workflows.train",
    "train_twin": "workflows.train",
    "train_images": "workflows.train",
    "validate": "workflows.validate",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
