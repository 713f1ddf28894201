"""Write a regression into an ONNX graph: its imputation, its terms and its hazards."""

from collections.abc import Callable
from functools import partial

import numpy as np

from secondsite.learners.regression.design import Design, spline_weights
from secondsite.learners.regression.expressions import COMPARISONS, NAME, NUMBER, Expression
from secondsite.learners.regression.imputation import Imputer
from secondsite.learners.regression.likelihood import LEAST_RISK, MOST_LOG_HAZARD, Hazards
from secondsite.learners.tabular.export import Graph
from secondsite.sites.records.levels import variable_of

MOST_STEPS = 150  # of conjugate gradients
_SAME = {
    "+": "Add",
    "-": "Sub",
    "*": "Mul",
    "and": "Mul",
    "/": "Div",
    "^": "Pow",
    "negative": "Neg",
}
_SAME |= {op: op.capitalize() for op in ("log", "exp", "sqrt", "abs", "min", "max")}
_SAME |= {"<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"}


def logits_in_graph(
    graph: Graph,
    rows: str,
    design: Design,
    hazards: Hazards | None,
    parameters: np.ndarray,
    stand_ins: np.ndarray,
) -> str:
    """Return the (N, 1) logits of float32 features. They are NaN where a term has no value."""
    x = graph.cast(rows, np.float64)
    missing = graph("IsNaN", x)
    x = graph(
        "Where",
        missing,
        _imputed(graph, x, missing, design.imputer) if design.imputer else stand_ins,
        x,
    )
    if design.products:
        values = [
            _value(graph, design, x, missing, design.inputs[at].value) for at in design.products
        ]
        values = [graph("Where", graph("IsInf", one), np.nan, one) for one in values]
        order = np.argsort([*design.read, *design.products])
        x = graph("Gather", graph("Concat", x, *values, axis=1), order, axis=1)
    linear = partial(_linear_predictor, graph, design, x, missing)
    logits = _by_horizon(graph, linear, hazards, parameters) if hazards else linear(parameters)
    return graph("Add", logits, graph("Mul", graph("ReduceSum", x, [1]), 0.0))  # or NaN


def _imputed(graph: Graph, x: str, missing: str, imputer: Imputer) -> str:
    """Return what `Imputer.filled` gives for missing values. ONNX cannot solve an equation, so this
    takes conjugate gradients, which are exact after as many steps as there are unknowns."""
    mask = graph.cast(missing, np.float64)

    def times(z: str) -> str:
        return graph("Mul", graph("MatMul", z, imputer.precision), mask)

    def dot(a: str, b: str) -> str:
        return graph("Add", graph("ReduceSum", graph("Mul", a, b), [1]), 1e-30)

    z = graph(
        "Div",
        graph("Sub", _clipped(graph, x, imputer.lows, imputer.highs), imputer.means),
        imputer.spreads,
    )
    z = graph("Where", missing, 0.0, z)
    left = direction = graph("Neg", times(z))
    size = dot(left, left)
    for _ in range(min(2 * len(imputer.names), MOST_STEPS)):
        moved = times(direction)
        step = graph("Div", size, dot(direction, moved))
        z = graph("Add", z, graph("Mul", step, direction))
        left, before = graph("Sub", left, graph("Mul", step, moved)), size
        size = dot(left, left)
        direction = graph("Add", left, graph("Mul", graph("Div", size, before), direction))
    x = graph("Add", graph("Mul", z, imputer.spreads), imputer.means)
    return _clipped(graph, x, imputer.lows, imputer.highs)


def _clipped(graph: Graph, x: object, low: object, high: object) -> str:
    return graph("Min", graph("Max", x, low), high)


def _value(graph: Graph, design: Design, x: str, missing: str, tree: Expression) -> str:
    """Return what `Expression.computed` gives, as (N, 1) or a number."""
    if tree.op == NUMBER:
        return graph("Identity", tree.value)
    if tree.op in (NAME, "missing"):
        at = design.place_of.get(tree.names[0].casefold())
        found = graph("Gather", x if tree.op == NAME else missing, [at or 0], axis=1)
        return graph("Mul", graph.cast(found, np.float64), float(at is not None))
    args = [_value(graph, design, x, missing, one) for one in tree.args]
    if tree.op in COMPARISONS:
        sides = [graph.cast(one, np.float32) for one in args]
        found = graph.cast(graph(_SAME.get(tree.op, "Equal"), *sides), np.float64)
        if name := tree.code_of:
            share = graph("Max", graph("Sub", 1.0, graph("Abs", graph("Sub", *args))), 0.0)
            blank = graph(
                "Gather", missing, [design.place_of[variable_of(name).casefold()]], axis=1
            )
            found = graph("Where", blank, share, found)
        found = graph("Sub", 1.0, found) if tree.op == "!=" else found
        return graph("Where", graph("Or", *(graph("IsNaN", one) for one in sides)), np.nan, found)
    if tree.op in _SAME:
        return graph(_SAME[tree.op], *args)
    if tree.op in ("log2", "log10"):
        return graph("Div", graph("Log", *args), np.log(int(tree.op[3:])))
    if tree.op == "clip":
        return _clipped(graph, *args)
    if tree.op == "not":
        return graph("Sub", 1.0, *args)
    if tree.op == "or":
        return graph("Sub", graph("Add", *args), graph("Mul", *args))
    value, t, a, b, c = args  # of a spline
    at_t, at_b, at_c = (
        graph("Pow", graph("Max", graph("Sub", value, k), 0.0), 3.0) for k in (t, b, c)
    )
    tails = graph(
        "Sub", graph("Mul", at_c, graph("Sub", b, t)), graph("Mul", at_b, graph("Sub", c, t))
    )
    whole = graph("Add", at_t, graph("Div", tails, graph("Sub", c, b)))
    return graph("Div", whole, graph("Pow", graph("Sub", c, a), 2.0))


def _linear_predictor(graph: Graph, design: Design, x: str, missing: str, beta: np.ndarray) -> str:
    """`x` has every input. Each spline is written as a weighted sum of truncated cubes."""
    linear, flags = np.zeros((2, len(design.inputs), 1))
    owners, knots, weights = list[int](), list[float](), list[float]()
    for at, predictor in enumerate(design.inputs):
        terms = beta[design.owners == at]
        linear[at] = terms[0] if predictor.scales else 0
        flags[at] = terms[-1] if predictor.flags_missing else 0
        if predictor.knots:
            owners += [at] * len(predictor.knots)
            knots += predictor.knots
            weights += list(spline_weights(predictor.knots) @ terms[1 : len(predictor.scales)])
    centre, low, high = design.bounds
    x = _clipped(graph, x, low, high)
    logit = graph("Add", graph("MatMul", graph("Sub", x, centre), linear), beta[0])
    logit = graph(
        "Add", logit, graph("MatMul", graph.cast(missing, np.float64), flags[design.read])
    )
    if not knots:
        return logit
    above = graph("Max", graph("Sub", graph("Gather", x, owners, axis=1), knots), 0.0)
    return graph(
        "Add", logit, graph("MatMul", graph("Pow", above, 3.0), np.array(weights)[:, None])
    )


def _by_horizon(
    graph: Graph, linear: Callable[[np.ndarray], str], hazards: Hazards, parameters: np.ndarray
) -> str:
    """Return the (N, 1) logits of the risk by the horizon, as `Hazards.risks` computes it."""
    each = []
    for block in (block for block in hazards.blocks if not block.cuts[0]):
        logs = graph("Add", linear(parameters[block.columns]), block.baseline(parameters))
        each.append(
            graph("Mul", graph("Exp", graph("Min", logs, MOST_LOG_HAZARD)), block.exposure(1.0))
        )
    either = each[0] if len(each) == 1 else graph("Add", *each)
    free_before = graph("Exp", graph("Neg", graph("CumSum", either, 1, exclusive=1)))
    ending = graph("Mul", free_before, graph("Sub", 1.0, graph("Exp", graph("Neg", either))))
    by_event = graph("Mul", ending, graph("Div", each[0], graph("Max", either, 1e-300)))
    risk = graph("Min", graph("Max", graph("ReduceSum", by_event, [1]), LEAST_RISK), 1 - LEAST_RISK)
    return graph("Log", graph("Div", risk, graph("Sub", 1.0, risk)))
