"""Export a regression or trees as ONNX, from raw values to calibrated risks, and check the file."""

import json
from collections.abc import Sequence

import numpy as np
import polars as pl

from secondsite.errors import InputError
from secondsite.learners.abilities import OnnxFile
from secondsite.learners.tabular.model import TabularModel
from secondsite.learners.tabular.onnx_builder import Graph
from secondsite.learners.tabular.summaries import SUMMARIES, WINDOWS, Feature, input_columns
from secondsite.sites.records.cohort_table import stays_class
from secondsite.sites.records.stays import LEVEL_MARK, Target, step_setting

TOLERANCE = 1e-5
CHECK_ROWS = 200


def tabular_as_onnx(model: TabularModel) -> OnnxFile:
    inputs, columns = input_columns(model.features)
    if not inputs:
        raise InputError("The model reads no variable, so there is nothing to export.")
    target, graph = model.card.target or Target(), Graph()
    if not target.timed:
        rows = graph("Gather", "values", columns, axis=1)
    else:
        places = [SUMMARIES.index(own.summary) * len(inputs) for own in model.features] + columns
        rows = graph.cast(graph("Gather", _summaries(graph, inputs), places, axis=1), np.float32)
    (calibration,) = model.card.calibration
    raw = model.add_to_graph(graph, rows)
    logit = graph("Add", graph("Mul", raw, calibration.slope), calibration.intercept)
    outputs = {"risk": graph.cast(graph("Sigmoid", logit), np.float32)}
    outputs["logit"] = graph.cast(logit, np.float32)
    each = "step of one stay, from its first" if target.timed else "patient"
    description = {
        "input": f"values: float32, (N, {len(inputs)}), a row for each {each}. Its columns are "
        "`variables` in their own units, NaN where missing. A column such as sex=f is 1 in that "
        "category and 0 in any other.",
        "output": "risk and logit: float32, (N, 1), after calibration.",
        "variables": json.dumps([own.variable for own in inputs]),
        **{key: json.dumps(step) for key, step in step_setting(model.card.step).items()},
        **model.card.export_metadata(),
    }
    content = graph.to_bytes({"values": len(inputs)}, outputs, description)
    gap = _largest_gap(content, model, inputs, target)
    return OnnxFile.checked(content, description, gap, TOLERANCE)


def _summaries(graph: Graph, inputs: Sequence[Feature]) -> str:
    """Return every summary of every variable of one stay, as (T, summaries × variables)."""
    x = graph.cast("values", np.float64)
    not_given = graph("And", graph("IsNaN", x), [own.treatment for own in inputs])
    x = graph("Where", not_given, 0.0, x)
    measured, length = graph("Not", graph("IsNaN", x)), graph("Shape", x, end=1)
    step = graph("Unsqueeze", graph("Range", 0, graph("Squeeze", length), 1), [1])
    count = graph("CumSum", graph.cast(measured, np.int64), 0)
    # Row k holds the step of each variable's k-th measurement.
    final = graph("Sub", length, 1)
    steps = graph("TopK", graph("Where", measured, step, final), length, axis=0, largest=0)

    def earlier(of: str, back: int) -> str:
        """Return `of` at the measurement that came `back` before the latest, or NaN."""
        k = graph("Sub", count, back + 1)
        at = graph("GatherElements", steps, graph("Max", k, 0), axis=0)
        return graph("Where", graph("Less", k, 0), np.nan, graph("GatherElements", of, at, axis=0))

    last, times = earlier(x, 0), graph.cast(count, np.float64)
    clock = graph.cast(graph("Expand", step, graph("Shape", x)), np.float64)
    mean = graph("Div", graph("CumSum", graph("Where", measured, x, 0.0), 0), times)
    found = [graph("Sub", *pair) for pair in ((last, earlier(x, 1)), (clock, earlier(clock, 0)))]
    found = [last, *found, times, graph("Sub", last, mean)]
    for window in WINDOWS:
        found += _window(graph, x, last, graph("Sub", step, np.arange(window)))
    return graph("Concat", *found, axis=1)


def _window(graph: Graph, x: str, last: str, steps: str) -> list[str]:
    """Return the least, greatest, mean and SD of each variable at each step's (T, W) `steps`."""
    values = graph("Gather", x, graph("Max", steps, 0), axis=0)
    absent = graph("Or", graph("IsNaN", values), graph("Unsqueeze", graph("Less", steps, 0), [2]))
    gaps = graph("Where", absent, 0.0, graph("Sub", values, graph("Unsqueeze", last, [1])))
    count, total, squares = (
        graph("ReduceSum", own, [1], keepdims=0)
        for own in (graph.cast(graph("Not", absent), np.float64), gaps, graph("Mul", gaps, gaps))
    )
    low, high = (
        graph(extreme, graph("Where", absent, worst, values), axes=[1], keepdims=0)
        for extreme, worst in (("ReduceMin", np.inf), ("ReduceMax", -np.inf))
    )
    mean = graph("Add", last, graph("Div", total, count))
    spread = graph(
        "Max", graph("Sub", squares, graph("Div", graph("Mul", total, total), count)), 0.0
    )
    sd = graph("Sqrt", graph("Div", spread, graph("Sub", count, 1.0)))
    needs = (low, 1.0), (high, 1.0), (mean, 1.0), (sd, 2.0)
    return [graph("Where", graph("Less", count, fewest), np.nan, own) for own, fewest in needs]


def _largest_gap(
    content: bytes, model: TabularModel, inputs: Sequence[Feature], target: Target
) -> float:
    """Return the largest difference in risk between the file and the model, on random rows."""
    from onnxruntime import InferenceSession

    rng, names = np.random.default_rng(0), tuple(own.variable for own in inputs)
    scales = {own.name.casefold(): (own.centre, own.spread) for own in model.variables}
    centre, spread = np.array([scales.get(name.casefold(), (0, 1)) for name in names]).T
    values = centre + 2 * spread * rng.normal(size=(CHECK_ROWS, len(names)))
    values = np.where(
        [LEVEL_MARK in name for name in names], rng.random(values.shape) < 0.3, values
    )
    values = np.where(rng.random(values.shape) < 0.7, values, np.nan).astype(np.float32)
    offsets = np.array([0, CHECK_ROWS]) if target.timed else np.arange(CHECK_ROWS + 1)
    ids, zeros = pl.Series(offsets[1:]).cast(str), np.zeros(CHECK_ROWS)
    stays = stays_class(target, None)(ids, ids, offsets, zeros, zeros, values, names, target=target)
    session = InferenceSession(content, providers=["CPUExecutionProvider"])
    (risks,) = session.run(["risk"], {"values": values})
    return float(np.abs(risks - model.card.risks(model.logits(stays))).max())
