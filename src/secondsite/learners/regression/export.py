"""Write a regression's risk equation into an ONNX graph."""

import numpy as np

from secondsite.learners.regression.design import Design, spline_weights
from secondsite.learners.regression.hazards import LEAST_RISK, MOST_LOG_HAZARD, Hazards
from secondsite.learners.tabular.onnx_builder import Graph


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


def hazards_in_graph(
    graph: Graph, rows: str, design: Design, hazards: Hazards, parameters: np.ndarray
) -> str:
    """Return the (N, 1) logits of the risk by the horizon, as `Hazards.risks` computes it."""
    each = []
    for block in (block for block in hazards.blocks if not block.cuts[0]):
        linear = equation_in_graph(graph, rows, design, parameters[block.columns])
        logs = graph("Min", graph("Add", linear, block.baseline(parameters)), MOST_LOG_HAZARD)
        each.append(graph("Mul", graph("Exp", logs), block.exposure(1.0)))
    either = each[0] if len(each) == 1 else graph("Add", *each)
    free_before = graph("Exp", graph("Neg", graph("CumSum", either, 1, exclusive=1)))
    ending = graph("Mul", free_before, graph("Sub", 1.0, graph("Exp", graph("Neg", either))))
    own = graph("Mul", ending, graph("Div", each[0], graph("Max", either, 1e-300)))
    risk = graph("Min", graph("Max", graph("ReduceSum", own, [1]), LEAST_RISK), 1 - LEAST_RISK)
    return graph("Log", graph("Div", risk, graph("Sub", 1.0, risk)))
