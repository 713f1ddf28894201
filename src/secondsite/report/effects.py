"""Show what each predictor of a regression does: its ratio between quartiles, and its plot."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from secondsite.learners.regression.design import Input
from secondsite.learners.regression.model import RegressionModel
from secondsite.metrics.bootstrap import Z
from secondsite.metrics.estimate import Estimate
from secondsite.report.canvas import COLOURS, GUIDE, draw, label
from secondsite.report.page import Figure, ReportTable, Row, Section, Supplement
from secondsite.report.words import with_interval
from secondsite.sites.records.dictionary import YES_OR_NO, spelling
from secondsite.sites.records.levels import category, level_of, variable_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_CURVES, MOST_LEVELS = 8, 40  # that are drawn
MOST_LOG_RATIO = 50.0  # so that a ratio stays finite


def ratio_name(model: RegressionModel) -> str:
    return "hazard ratio" if model.hazards else "odds ratio"


def ratio_of(logarithm: Any) -> Any:
    return np.exp(np.clip(logarithm, -MOST_LOG_RATIO, MOST_LOG_RATIO))


def _ratios(model: RegressionModel, rows: np.ndarray, against: np.ndarray) -> np.ndarray:
    """Return the (3, N) ratios of these features against those, with their intervals."""
    change = model.design.columns(rows) - model.design.columns(against)
    at = np.flatnonzero(change.any(0))
    change, covariance = change[:, at], model.covariance[np.ix_(at, at)]
    error = np.sqrt(((change @ covariance) * change).sum(1).clip(0))
    return ratio_of(change @ model.coefficients[at] + np.outer([0, -Z, Z], error))


def effect_supplement(model: RegressionModel) -> Supplement:
    """Give each predictor's ratio with the other features at their centres, and draw it."""
    design, ratio, spelled = model.design, ratio_name(model), spelling(model.card.dictionary)
    secret = {design.owners[at] for at in model.withheld if not design.is_flag[at]}
    used = {key for one in design.inputs if one.scales for key in one.variables}
    yes_or_no = {e.variable.casefold() for e in model.card.dictionary if e.type == YES_OR_NO}
    inputs = [design.inputs[at] for at in design.read]
    references = {
        category(name): level_of(spelled(name))
        for one in inputs[::-1]
        if one.is_level and not one.scales and not one.feature.treatment
        for name in [one.feature.variable]
    }
    contrasts: list[tuple[int, float, float, str]] = []  # a feature, from, to, and that in words
    for at, one in enumerate(inputs):
        name = one.feature.variable
        if one.feature.summary != "last" or design.read[at] in secret or not one.variables <= used:
            continue
        if one.is_level:
            if (level := level_of(spelled(name))) != references.get(category(name)):
                contrasts.append((at, 0, 1, f"{level} vs {references.get(category(name), 'none')}"))
        elif ends := one.limits if one.is_binary else one.quartiles or one.limits:
            is_word = one.is_binary and name.casefold() in yes_or_no
            words = "yes vs no" if is_word else f"{ends[1]:g} vs {ends[0]:g}"
            contrasts += [(at, *ends, words)] * (ends[0] < ends[1])

    against, rows = np.tile(design.centres, (2, len(contrasts), 1))
    for row, (at, low, high, _) in enumerate(contrasts):
        against[row, at], rows[row, at] = low, high
        if inputs[at].is_level:  # it takes the place of the reference
            rows[
                row, [k != at and i.variables == inputs[at].variables for k, i in enumerate(inputs)]
            ] = 0
    changed = (design.columns(rows) != design.columns(against)).any(1)
    contrasts, found = list(compress(contrasts, changed)), _ratios(model, rows, against)[:, changed]
    effects = [
        {"predictor": variable_of(inputs[at].feature.variable), "contrast": words}
        | dict(zip(("value", "lower", "upper"), ends, strict=True))
        for (at, _, _, words), ends in zip(contrasts, found.T.tolist(), strict=True)
    ]
    lines: list[Row] = [
        [str(effect["predictor"]), str(effect["contrast"]), with_interval(Estimate(*ends), "#.3g")]
        for effect, ends in zip(effects, found.T.tolist(), strict=True)
    ]
    note = "A number is compared between its quartiles, unless it mostly has one or two values."
    if any(len(one.variables) > 1 for one in design.inputs):
        note += (
            " Where predictors interact, each ratio is for the others' reference categories and "
            "medians."
        )
    caption = f"Each predictor's {ratio}, with a 95% interval"
    header = ["Predictor", "Comparison", ratio.capitalize()]
    table = ReportTable("effects", caption, header, lines, note, most_rows=2 * MOST_LEVELS)

    strength = {t.predictor: t.chi_squared - t.degrees for t in model.inference.tests[::-1]}
    order = sorted(
        range(len(effects)), key=lambda k: -strength.get(str(effects[k]["predictor"]), 0)
    )
    curved = {
        key for one in design.inputs if one.knots or len(one.factors) == 1 for key in one.variables
    }
    each = ((k, inputs[contrasts[k][0]]) for k in order)
    numbers = [k for k, one in each if one.quartiles and one.variables <= curved]
    others = [k for k in order if k not in numbers]
    figures = [
        _curve(model, contrasts[k][0], number)
        for number, k in enumerate(sorted(numbers[:MOST_CURVES]), 1)
    ]
    if shown := sorted(others[:MOST_LEVELS]):
        names = [label(f"{effects[k]['predictor']}: {effects[k]['contrast']}", 34) for k in shown]
        plot = partial(_plot_levels, ratio, names, found[:, shown])
        height = 0.8 + sum(0.22 + 0.14 * name.count("\n") for name in names)
        caption = f"The {ratio}s of the categories and the straight lines."
        figures.append(draw("effect_categories", caption, plot, height))
    text = (
        f"Each {ratio} is for a change in one predictor while everything else stays the same. "
        "These are associations, and not the effects of changing a predictor. The plots have 95% "
        "intervals, and ticks mark the knots of a predictor's own spline."
    )
    if model.card.step:
        text += " They are for the last value. The table of coefficients has the other summaries."
    if len(numbers) > MOST_CURVES or len(others) > MOST_LEVELS:
        text += (
            f" Only the strongest predictors are drawn: at most {MOST_CURVES} curves and "
            f"{MOST_LEVELS} other ratios."
        )
    section = Section("Effects of the predictors", [text], [], [table], figures)
    return Supplement(sections=[section] * bool(effects), metrics={"effects": effects})


def _curve(model: RegressionModel, at: int, number: int) -> Figure:
    design, ratio = model.design, ratio_name(model)
    predictor, rows = design.inputs[design.read[at]], np.tile(design.centres, (101, 1))
    rows[:, at] = x = np.linspace(*_usual_range(model, predictor, at), len(rows))
    name, ratios = predictor.feature.variable, _ratios(model, rows, design.centres[None])
    plot = partial(_plot_curve, ratio, name, x, ratios, predictor.knots)
    return draw(f"effect_{number}", f"{name}: the {ratio} against {predictor.centre:g}.", plot, 2.4)


def _usual_range(model: RegressionModel, predictor: Input, at: int) -> tuple[float, float]:
    """Return about the middle 95% of the training values, and none that several did not reach."""
    assert predictor.limits
    low, high = predictor.limits
    low, high = (2 * low + high) / 3, (low + 2 * high) / 3
    if model.imputer:
        return max(low, model.imputer.lows[at]), min(high, model.imputer.highs[at])
    return low, high


def _log_axis(axis: Any, ratios: np.ndarray) -> None:
    from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

    span = ratios.max() / ratios.min()
    if span < 5:
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    else:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if span < 50 else (1,), numticks=7))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def _plot_curve(
    ratio: str, name: str, x: np.ndarray, ratios: np.ndarray, knots: Sequence[float], axes: "Axes"
) -> None:
    axes.axhline(1, **GUIDE)
    axes.fill_between(x, ratios[1], ratios[2], color=COLOURS[0], alpha=0.2, linewidth=0)
    axes.plot(x, ratios[0], color=COLOURS[0])
    axes.plot(knots, [0.03] * len(knots), "|", color="black", transform=axes.get_xaxis_transform())
    axes.set(yscale="log", xlabel=label(name), ylabel=ratio.capitalize())
    _log_axis(axes.yaxis, ratios)


def _plot_levels(ratio: str, names: list[str], ratios: np.ndarray, axes: "Axes") -> None:
    axes.axvline(1, **GUIDE)
    axes.hlines(range(len(names)), ratios[1], ratios[2], color=COLOURS[0])
    axes.plot(ratios[0], range(len(names)), "s", color=COLOURS[0], markersize=4)
    axes.set_yticks(range(len(names)), names, size=8)
    axes.set(xscale="log", xlabel=ratio.capitalize(), ylim=(len(names) - 0.5, -0.5))
    _log_axis(axes.xaxis, np.r_[ratios.ravel(), 1])
