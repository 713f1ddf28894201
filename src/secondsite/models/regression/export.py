"""Write a regression's risk equation into an ONNX graph."""

import numpy as np

from secondsite.models.regression.design import Design, spline_weights
from secondsite.models.tabular.onnx_builder import Graph


def equation_in_graph(graph: Graph, rows: str, design: Design, beta: np.ndarray) -> str:
    """Return the (N, 1) logits. Each spline is written as a weighted sum of truncated cubes."""
    linear, flags = np.zeros((2, len(design.inputs), 1))
    owners, knots, weights = list[int](), list[float](), list[float]()
    for at, own in enumerate(design.inputs):
        terms = beta[design.owners == at]
        linear[at] = terms[0] if own.scales else 0
        flags[at] = terms[-1] if own.flags_missing else 0
        if own.knots:
            owners += [at] * len(own.knots)
            knots += own.knots
            weights += list(spline_weights(own.knots) @ terms[1 : len(own.scales)])
    centre, low, high = design.bounds
    x = graph.cast(rows, np.float64)
    missing = graph("IsNaN", x)
    x = graph("Min", graph("Max", graph("Where", missing, centre, x), low), high)
    logit = graph("Add", graph("MatMul", graph("Sub", x, centre), linear), beta[0])
    logit = graph("Add", logit, graph("MatMul", graph.cast(missing, np.float64), flags))
    if not knots:
        return logit
    above = graph("Max", graph("Sub", graph("Gather", x, owners, axis=1), knots), 0.0)
    return graph(
        "Add", logit, graph("MatMul", graph("Pow", above, 3.0), np.array(weights)[:, None])
    )
