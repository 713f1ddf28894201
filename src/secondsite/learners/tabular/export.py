"""Export a regression or trees as ONNX, from raw values to calibrated risks, and check the file."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import polars as pl
from onnx import TensorProto, helper, numpy_helper

from secondsite.errors import InputError
from secondsite.learners.abilities import OnnxFile, agreeing, onnx_runner
from secondsite.learners.card import Card
from secondsite.learners.tabular.summaries import SUMMARIES, WINDOWS, Feature, input_columns
from secondsite.learners.variables import Variable
from secondsite.sites.records.cohorts import stays_class
from secondsite.sites.records.levels import Level
from secondsite.sites.records.rates import LEEWAY, held_stay, rates_in, rates_metadata
from secondsite.sites.records.stays import VISIT, Step, Target, step_setting
from secondsite.sites.records.visits import GAP_VARIABLE
from secondsite.tables.durations import UNITS

TOLERANCE = 1e-5
CHECK_ROWS = 200
OPSETS = {"": 17, "ai.onnx.ml": 3}
IR_VERSION = 8


@dataclass
class Graph:
    """A graph under construction. Each of its values is known by a name."""

    nodes: list[Any] = field(default_factory=list)
    constants: list[Any] = field(default_factory=list)

    def __call__(self, operation: str, *inputs: Any, **attributes: Any) -> str:
        """Add an operation, and return its result. An input that is not a name is a constant."""
        names = [given if isinstance(given, str) else self._constant(given) for given in inputs]
        result = f"{operation}_{len(self.nodes)}"
        outputs = [result, f"{result}_indices"] if operation == "TopK" else [result]
        self.nodes.append(helper.make_node(operation, names, outputs, **attributes))
        return result

    def cast(self, value: str, kind: type) -> str:
        return self("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(kind)))

    def _constant(self, value: Any) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def to_bytes(
        self, inputs: Mapping[str, int], outputs: Mapping[str, str], metadata: Mapping[str, str]
    ) -> bytes:
        """Return the file. `inputs` has each one's width, and `outputs` each one's (N, 1) value."""
        ends = [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
        given, made = (
            [
                helper.make_tensor_value_info(name, TensorProto.FLOAT, ["N", n])
                for name, n in widths.items()
            ]
            for widths in (inputs, dict.fromkeys(outputs, 1))
        )
        model = helper.make_model(
            helper.make_graph([*self.nodes, *ends], "secondsite", given, made, self.constants),
            opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items()],
            ir_version=IR_VERSION,
        )
        helper.set_model_props(model, dict(metadata))
        return model.SerializeToString()


class Exported(Protocol):
    """What is needed of a model to export it. `TabularModel` describes each part."""

    card: Card

    @property
    def variables(self) -> Sequence[Variable]: ...

    @property
    def features(self) -> Sequence[Feature]: ...

    def ranges(self) -> dict[str, tuple[float, float]]: ...

    def add_to_graph(self, graph: Graph, rows: str) -> str: ...

    def logits(self, data: Any) -> np.ndarray: ...


def tabular_as_onnx(model: Exported) -> OnnxFile:
    inputs, columns = input_columns(model.features)
    if not inputs:
        raise InputError("The model reads no variable, so there is nothing to export.")
    target, graph, entries = model.card.target or Target(), Graph(), model.card.dictionary
    names = [feature.variable for feature in inputs]
    lasts = rates_in(entries, names)
    lapses = np.isfinite(lasts[lasts > 0]).any()
    if model.card.step == VISIT and lapses and GAP_VARIABLE not in names:
        inputs, lasts = [*inputs, Feature(GAP_VARIABLE)], np.r_[lasts, 0]  # it tells a rate's age
    if not target.timed:
        rows = graph("Gather", "values", columns, axis=1)
    else:
        places = [SUMMARIES.index(f.summary) * len(inputs) for f in model.features] + columns
        x = graph.cast("values", np.float64)
        x = _in_force(graph, x, inputs, lasts, model.card.step) if lasts.any() else x
        rows = graph.cast(graph("Gather", _summaries(graph, x, inputs), places, axis=1), np.float32)
    (calibration,) = model.card.calibration
    raw = model.add_to_graph(graph, rows)
    logit = graph("Add", graph("Mul", raw, calibration.slope), calibration.intercept)
    outputs = {"risk": graph.cast(graph("Sigmoid", logit), np.float32)}
    outputs["logit"] = graph.cast(logit, np.float32)
    ranges = model.ranges()
    each = "step of one stay, from its first" if target.timed else "patient"
    description = {
        "input": f"values: float32, (N, {len(inputs)}), a row for each {each}. Its columns are "
        "`variables` in their own units, NaN where missing. A column such as sex=f is 1 in that "
        "category and 0 in any other.",
        "output": "risk and logit: float32, (N, 1), after calibration.",
        **{key: json.dumps(step) for key, step in step_setting(model.card.step).items()},
        **rates_metadata(entries, names),
        **model.card.export_metadata(
            {f.variable: ranges.get(f.variable.casefold(), (0, 0)) for f in inputs}
        ),
    }
    content = graph.to_bytes({"values": len(inputs)}, outputs, description)
    gap = _largest_gap(content, model, inputs, target, lasts)
    return OnnxFile(content, description, agreeing(gap, TOLERANCE))


def _in_force(
    graph: Graph, x: str, inputs: Sequence[Feature], lasts: np.ndarray, step: Step | None
) -> str:
    """Return one stay's (T, V) values, with each rate kept in force for as long as it `lasts`."""
    length, names = graph("Shape", x, end=1), [feature.variable for feature in inputs]
    steps = graph("Unsqueeze", graph("Range", 0, graph("Squeeze", length), 1), [1])
    charted = graph("Not", graph("IsNaN", x))
    count = graph("CumSum", graph.cast(charted, np.int64), 0)
    marked = graph("Where", charted, steps, graph("Sub", length, 1))
    ordered = graph("TopK", marked, length, axis=0, largest=0)
    at = graph("GatherElements", ordered, graph("Max", graph("Sub", count, 1), 0), axis=0)
    hours = graph("Mul", graph.cast(steps, np.float64), 0.0 if step == VISIT else step or 1.0)
    if step == VISIT and GAP_VARIABLE in names:
        years = graph("Gather", x, [names.index(GAP_VARIABLE)], axis=1)
        years = graph("CumSum", graph("Where", graph("IsNaN", years), 0.0, years), 0)
        hours = graph("Mul", years, float(UNITS["years"]))
    hours = graph("Expand", hours, graph("Shape", x))
    age = graph("Sub", hours, graph("GatherElements", hours, at, axis=0))
    running = graph("And", graph("Greater", count, 0), graph("LessOrEqual", age, lasts * LEEWAY))
    running = graph("And", running, lasts > 0)
    return graph("Where", running, graph("GatherElements", x, at, axis=0), x)


def _summaries(graph: Graph, x: str, inputs: Sequence[Feature]) -> str:
    """Return every summary of every variable of one stay, as (T, summaries × variables)."""
    not_given = graph("And", graph("IsNaN", x), [feature.treatment for feature in inputs])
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
        graph("ReduceSum", terms, [1], keepdims=0)
        for terms in (graph.cast(graph("Not", absent), np.float64), gaps, graph("Mul", gaps, gaps))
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
    return [graph("Where", graph("Less", count, fewest), np.nan, value) for value, fewest in needs]


def _largest_gap(
    content: bytes, model: Exported, inputs: Sequence[Feature], target: Target, lasts: np.ndarray
) -> float:
    """Return the largest difference in risk between the file and the model, on random rows."""
    rng, names = np.random.default_rng(0), tuple(feature.variable for feature in inputs)
    scales = {v.name.casefold(): (v.centre, v.spread) for v in model.variables}
    centre, spread = np.array([scales.get(name.casefold(), (0, 1)) for name in names]).T
    values = centre + 2 * spread * rng.normal(size=(CHECK_ROWS, len(names)))
    values = np.where(
        [isinstance(name, Level) for name in names], rng.random(values.shape) < 0.3, values
    )
    values = np.where(rng.random(values.shape) < 0.7, values, np.nan).astype(np.float32)
    offsets = np.array([0, CHECK_ROWS]) if target.timed else np.arange(CHECK_ROWS + 1)
    ids, zeros = pl.Series(offsets[1:]).cast(str), np.zeros(CHECK_ROWS)
    gaps = np.full(CHECK_ROWS, 0.0 if model.card.step == VISIT else model.card.step or 1.0)
    if model.card.step == VISIT and GAP_VARIABLE in names:
        gaps = np.nan_to_num(values[:, names.index(GAP_VARIABLE)]).astype(float) * UNITS["years"]
    held = held_stay(values, gaps.cumsum(), lasts)
    stays = stays_class(target, None)(ids, ids, offsets, zeros, zeros, held, names, target=target)
    risks, _ = onnx_runner(content)({"values": values})
    gaps = np.abs(risks - model.card.risks(model.logits(stays)))
    return float(np.nanmax(gaps))  # a random value may be one for which a term has none
