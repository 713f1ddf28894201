"""Every public function, class and method says in its docstring what each argument is."""

import inspect
import re

import pytest

import secondsite
from secondsite import training
from secondsite.forecasting.live import LivePatient

PUBLIC = {
    name: getattr(module, name) for module in (secondsite, training) for name in module.__all__
}
CALLABLES = {
    n: public
    for n, public in PUBLIC.items()
    if callable(public) and n not in ("InputError", "Samples")
}
CALLABLES |= {f"LivePatient.{name}": getattr(LivePatient, name) for name in ("update", "forecast")}
CALLABLES |= {
    f"{pruner}.{name}": getattr(PUBLIC[pruner], name)
    for pruner in ("GreedyFeaturePruner", "L1Pruner", "MagnitudePruner")
    for name in ("fit", "predict", "predict_proba", "decision_function", "score")
}


@pytest.mark.parametrize("name", CALLABLES)
def test_each_argument_is_explained(name):
    public = CALLABLES[name]
    explained = re.findall(r"^ +\**(\w+): \S", inspect.getdoc(public), re.MULTILINE)
    assert set(inspect.signature(public).parameters) - {"self"} <= set(explained)
