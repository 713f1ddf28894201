"""Train clinical models that hold up at a hospital they have never seen, and show whether they do.

Names load on first use, so that importing the package, or asking for help, costs nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from secondsite.errors import InputError
from secondsite.version import __version__

if TYPE_CHECKING:
    from secondsite.pruning.baselines import L1Pruner, MagnitudePruner
    from secondsite.pruning.greedy import GreedyFeaturePruner
    from secondsite.workflows.datasets import download, simulate
    from secondsite.workflows.demonstration import demo
    from secondsite.workflows.explanation import explain
    from secondsite.workflows.exporting import export
    from secondsite.workflows.following import follow
    from secondsite.workflows.forecasting import forecast
    from secondsite.workflows.image_training import train_images
    from secondsite.workflows.inspection import inspect
    from secondsite.workflows.planning import plan
    from secondsite.workflows.prediction import predict
    from secondsite.workflows.pruning import prune
    from secondsite.workflows.recalibration import recalibrate
    from secondsite.workflows.sites import describe_site
    from secondsite.workflows.studies.running import study
    from secondsite.workflows.training import train_twin
    from secondsite.workflows.validation import validate

__all__ = [
    "GreedyFeaturePruner",
    "InputError",
    "L1Pruner",
    "MagnitudePruner",
    "__version__",
    "demo",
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
    "train_twin",
    "validate",
]

_HOMES = {
    "GreedyFeaturePruner": "pruning.greedy",
    "L1Pruner": "pruning.baselines",
    "MagnitudePruner": "pruning.baselines",
    "demo": "workflows.demonstration",
    "describe_site": "workflows.sites",
    "download": "workflows.datasets",
    "explain": "workflows.explanation",
    "export": "workflows.exporting",
    "follow": "workflows.following",
    "forecast": "workflows.forecasting",
    "inspect": "workflows.inspection",
    "plan": "workflows.planning",
    "predict": "workflows.prediction",
    "prune": "workflows.pruning",
    "recalibrate": "workflows.recalibration",
    "simulate": "workflows.datasets",
    "study": "workflows.studies.running",
    "train_twin": "workflows.training",
    "train_images": "workflows.image_training",
    "validate": "workflows.validation",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
