"""What a regression adds to a report: its coefficients, its effects and its risk equation."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from secondsite.learners.regression.design import Design, Input
from secondsite.learners.regression.likelihood import Hazards
from secondsite.learners.regression.model import RegressionModel
from secondsite.metrics.bootstrap import Z
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.censoring import EVENT
from secondsite.metrics.estimate import Estimate
from secondsite.notices import notice
from secondsite.progress import tracked
from secondsite.report.canvas import COLOURS, GUIDE, draw, label
from secondsite.report.page import Figure, ReportTable, Row, Section, Supplement
from secondsite.report.words import counted, with_interval
from secondsite.sites.records.levels import Level, category, level_of, variable_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

EVENTS_PER_COEFFICIENT = 5  # with fewer, a cohort's regression is likely to be overfitted
MOST_EFFECTS = 60  # that are drawn
MOST_LOG_ODDS = 50.0  # so that an odds ratio stays finite
HAZARD_RULES = (
    "Each hazard is constant within a period. There it is exp(L + b), where L is the sum over the "
    "terms of that hazard's coefficient times the formula, and b is the period's baseline. Times "
    "are in the unit of follow-up, and the hazards are per horizon.",
    "Let h be the event's hazard and H the sum of it and any competing event's in a period, each "
    "multiplied by the part of the period before the time wanted, in horizons. The risk R by that "
    "time is the sum over the periods of S × (1 − exp(−H)) × h / H, where S is exp(−ΣH) over the "
    "earlier ones.",
)


def regression_supplement(model: RegressionModel) -> Supplement:
    _note_limits(model)
    count = len(model.design.owners)
    model, unnamed = _publishable(model)
    beta, covariance = model.coefficients, model.covariance
    errors = np.sqrt(covariance.diagonal().clip(0))
    coefficients: list[dict[str, Any]] = [
        {"term": term, "value": b, "lower": b - Z * se, "upper": b + Z * se, "standard_error": se}
        for term, b, se in zip(model.design.terms, beta.tolist(), errors.tolist(), strict=True)
    ]
    for column in model.withheld:
        coefficients[column] |= dict.fromkeys(["lower", "upper", "standard_error"])
    sections = [
        _coefficient_section(model, coefficients, count),
        _effect_section(model, beta, covariance),
        _equation_section(model),
    ]
    if unnamed:
        limit = model.card.min_cell_count
        text = (
            f"Categories that under {limit} training patients are in might identify them, so "
            f"{counted(unnamed, 'such term')} of the model's file cannot be shown here. For a "
            "whole equation, merge them under [rename] in site.toml, or set "
            f"min_patients = {limit} there."
        )
        for section in sections[::2]:
            section.text.append(text)
    predictors = [
        vars(predictor) | {"feature": predictor.feature.name, "if_missing": stand_in}
        for predictor, stand_in in zip(model.design.inputs, model.stand_ins.tolist(), strict=True)
    ]
    metrics = {"coefficients": coefficients, "predictors": predictors, "equation": equation(model)}
    if model.hazards:
        metrics["hazards"] = hazard_metrics(model, model.hazards)
    return Supplement(sections=sections, metrics=metrics, coefficients=count - 1)


def _publishable(model: RegressionModel) -> tuple[RegressionModel, int]:
    """Return the model without the categories that a report may not name, and their number.

    Any other column that is `withheld` loses its variance, which tells how many patients it has.
    """
    design, hazards = model.design, model.hazards
    rare = (design.inputs[design.owners[at]] for at in model.withheld if not design.is_flag[at])
    names = {one.feature.variable for one in rare if isinstance(one.feature.variable, Level)}
    unnamed = [at for at, one in enumerate(design.inputs) if one.feature.variable in names]
    kept, secret = (
        ~np.isin(design.owners, unnamed),
        np.isin(range(len(design.owners)), model.withheld),
    )
    at, hidden = (
        hazards.spread(a, b).astype(bool) if hazards else a for a, b in ((kept, 1), (secret, 0))
    )
    inputs = tuple(one for one in design.inputs if one.feature.variable not in names)
    return replace(
        model,
        design=Design(inputs),
        hazards=hazards and replace(hazards, columns=int(kept.sum())),
        parameters=model.parameters[at],
        parameter_covariance=(model.parameter_covariance * np.outer(~hidden, ~hidden))[
            np.ix_(at, at)
        ],
        withheld=tuple(np.flatnonzero(secret[kept]).tolist()),
    ), len(names)


def _at_least(model: RegressionModel) -> str:
    return "at least " if model.card.development and model.card.development.rounded else ""


def _note_limits(model: RegressionModel) -> None:
    events, count = model.events, len(model.design.owners)
    if model.total is None and count > 1:
        notice(
            "The sums behind the regression could give away a patient's row, so its file holds the "
            "coefficients without them. No site can be added to it later."
        )
    fewer = min(events, model.patients - events)
    if count > 1 and not model.card.step and fewer < EVENTS_PER_COEFFICIENT * count:
        notice(
            f"The regression has {count:,} coefficients and under {EVENTS_PER_COEFFICIENT} "
            "training patients with the rarer outcome for each, so its risks may be too extreme. "
            "List fewer predictors in site.toml."
        )


def _ratio_name(model: RegressionModel) -> str:
    return "hazard ratio" if model.hazards else "odds ratio"


def _odds(log_odds: Any) -> Any:
    return np.exp(np.clip(log_odds, -MOST_LOG_ODDS, MOST_LOG_ODDS))


def _coefficient_section(
    model: RegressionModel, coefficients: list[dict[str, Any]], count: int
) -> Section:
    design, rows = model.design, list[Row]()
    each = zip(coefficients, design.owners, design.scales, design.is_flag, strict=True)
    for term, owner, scale, is_flag in each:
        curved = owner < 0 or (design.inputs[owner].knots and not is_flag)
        cells: Row = [f"{term['value']:z.4g}", "withheld", f"{_odds(term['value']):.4g}"]
        if term["standard_error"] is not None:
            ends = term["value"], term["lower"], term["upper"]
            beta, odds = (with_interval(Estimate(*each), "z.4g") for each in (ends, _odds(ends)))
            cells = [beta, f"{term['standard_error']:.3g}", odds]
        cells[2] = "–" if curved else cells[2]
        rows.append([term["term"], *cells, "–" if owner < 0 else f"{scale:g}"])
    kind, loss, name = "a logistic regression", "summed log loss", _ratio_name(model)
    if model.hazards:
        kind = "a regression of the event's hazard on patient-periods,"
        loss = "negative log likelihood"
    references = [predictor.feature.name for predictor in design.inputs if _is_reference(predictor)]
    text = [
        f"The model is {kind} with an intercept and {counted(count - 1, 'coefficient')}, fitted to "
        f"{_at_least(model)}{model.released_counts()[0]:,} training patients. "
        f"It minimises the {loss} plus a ridge "
        f"penalty of {model.ridge / 2:g} × Σ (coefficient × scale)². "
        "The intervals are 95% Wald intervals. They allow for any patient with several rows, but "
        "not for differences between sites."
    ]
    if references:
        text.append(f"The reference categories are {', '.join(references)}.")
    note = (
        f"The {name} is for one unit of the variable, or for a category against its reference. "
        f"Primes mark the further terms of a spline, which has no single {name} and is best "
        "read from its plot."
    )
    if model.withheld:
        note += (
            f" A term that under {model.card.min_cell_count} patients have, or lack, gets no "
            "standard error, from which their number would follow."
        )
    header = ["Term", "Coefficient", "Standard error", name.capitalize(), "Scale"]
    table = ReportTable("coefficients", "Coefficients, with 95% intervals", header, rows, note)
    return Section("Coefficients", text, tables=[table])


def _is_reference(predictor: Input) -> bool:
    return isinstance(predictor.feature.variable, Level) and not predictor.scales


def _effect_section(model: RegressionModel, beta: np.ndarray, covariance: np.ndarray) -> Section:
    """Plot the odds ratio of each variable's value, with the other features held fixed."""
    design, figures, ratio = model.design, list[Figure](), _ratio_name(model)

    def effects(rows: np.ndarray) -> np.ndarray:
        """Return the (3, N) odds ratios of these rows against the centres, with their intervals."""
        change = design.columns(rows) - design.columns(design.bounds[:1])
        error = np.sqrt(((change @ covariance) * change).sum(1).clip(0))
        return _odds(change @ beta + np.outer([0, -Z, Z], error))

    values = [
        (at, predictor)
        for at, predictor in enumerate(design.inputs)
        if predictor.feature.summary == "last"
    ]
    groups = [list(g) for _, g in groupby(values, lambda one: category(one[1].feature.variable))]
    secret = {design.owners[at] for at in model.withheld if not design.is_flag[at]}
    groups = [
        g for g in groups if any(predictor.scales for _, predictor in g) and g[0][0] not in secret
    ]
    for number, group in enumerate(tracked("Drawing the effects", groups[:MOST_EFFECTS]), 1):
        places, predictor = [at for at, _ in group], group[0][1]
        name = variable_of(predictor.feature.variable)
        if predictor.is_level:
            rows = np.tile(design.bounds[0], (len(group), 1))
            rows[np.arange(len(group)), places] = 1
            levels = [level_of(one.feature.variable) for _, one in group]
            plot, height = (
                partial(_plot_levels, ratio, name, levels, effects(rows)),
                1.1 + 0.3 * len(group),
            )
            against = levels[0] if _is_reference(predictor) else "none"
        else:
            rows = np.tile(design.bounds[0], (101, 1))
            rows[:, places[0]] = x = np.linspace(*_usual_range(predictor), len(rows))
            plot, height = partial(_plot_curve, ratio, name, x, effects(rows), predictor.knots), 2.4
            against = f"{predictor.centre:g}"
        figures.append(
            draw(f"effect_{number}", f"{name}: the {ratio} against {against}.", plot, height)
        )
    text = (
        f"Each plot shows how the {ratio} changes with one variable while everything else "
        "stays the same, with a 95% interval. Ticks mark the knots of a spline. These are "
        "associations, and not the effects of changing a variable."
    )
    if model.card.step:
        text += (
            " They are for the last value. The other summaries are in the table of coefficients."
        )
    if len(groups) > MOST_EFFECTS:
        text += f" Only the first {MOST_EFFECTS} variables are drawn."
    return Section("Effects of the predictors", [text], figures=figures)


def _usual_range(predictor: Input) -> tuple[float, float]:
    """Return about the middle 95% of the training values, or a usual step from the centre."""
    if predictor.limits is None:
        return (
            (0, 1)
            if predictor.centre in (0, 1)
            else (predictor.centre - predictor.scales[0], predictor.centre + predictor.scales[0])
        )
    low, high = predictor.limits
    if predictor.centre in predictor.limits:  # a binary variable's limits are its two values
        return low, high
    return (2 * low + high) / 3, (low + 2 * high) / 3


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


def _plot_levels(
    ratio: str, name: str, levels: list[str], ratios: np.ndarray, axes: "Axes"
) -> None:
    axes.axvline(1, **GUIDE)
    axes.hlines(range(len(levels)), ratios[1], ratios[2], color=COLOURS[0])
    axes.plot(ratios[0], range(len(levels)), "s", color=COLOURS[0])
    axes.set_yticks(range(len(levels)), [label(level, 22) for level in levels])
    axes.set(
        xscale="log",
        xlabel=ratio.capitalize(),
        ylabel=label(name, 16),
        ylim=(len(levels) - 0.5, -0.5),
    )
    _log_axis(axes.xaxis, np.r_[ratios.ravel(), 1])


def equation(model: RegressionModel) -> list[dict[str, Any]]:
    """Return each term with its coefficient and its formula, in which x is its predictor."""
    formulas = [("", "1")]
    for predictor in model.design.inputs:
        name, centre, knots = predictor.feature.name, predictor.centre, predictor.knots
        linear = f"x - {centre!r}".replace("- -", "+ ") if centre else "x"
        splines = [
            f"spline(x, {t!r}, {knots[0]!r}, {knots[-2]!r}, {knots[-1]!r})" for t in knots[:-2]
        ]
        each = [linear, *splines][: len(predictor.scales)] + (
            ["missing(x)"] if predictor.flags_missing else []
        )
        formulas += [(name, formula) for formula in each]
    return [
        {"term": term, "coefficient": beta, "predictor": name, "formula": formula}
        for term, beta, (name, formula) in zip(
            model.design.terms, model.coefficients.tolist(), formulas, strict=True
        )
    ]


def _equation_section(model: RegressionModel) -> Section:
    (calibration,) = model.card.calibration
    logit = "L"
    if calibration != Calibration():
        logit = f"({calibration.intercept:.12g} + {calibration.slope:.12g} × L)"
    text = [
        f"The risk is 1 / (1 + exp(−{logit})), where L is the sum over the terms below of the "
        "coefficient times the formula."
    ]
    if model.hazards:
        text = [*HAZARD_RULES]
        if calibration != Calibration():
            text.append(
                f"The calibrated risk is 1 / (1 + exp(−{logit})), where L is ln(R / (1 − R))."
            )
    rules = [
        "In a formula, x is the term's predictor. A predictor such as sex=f is 1 in that category "
        "and 0 in any other, even one that training never saw.",
        "missing(x) is 1 if x is missing, and otherwise 0. In every other formula, a missing x is "
        "replaced as the table of predictors says, and an x beyond a limit by that limit.",
        "spline(x, t, a, b, c) = [(x − t)₊³ − (x − b)₊³ (c − t) / (c − b) + (x − c)₊³ (b − t) / "
        "(c − b)] / (c − a)², where (u)₊ is u if u is positive, and otherwise 0.",
    ]
    terms: list[Row] = [
        [term["term"], f"{term['coefficient']:z.12g}", term["predictor"], term["formula"]]
        for term in equation(model)
    ]
    predictors: list[Row] = [
        [
            predictor.feature.name,
            f"{predictor.centre:.12g}",
            *([f"{limit:.12g}" for limit in predictor.limits] if predictor.limits else ["", ""]),
            "; ".join(f"{knot:.12g}" for knot in predictor.knots),
            f"{stand_in:.12g}",
        ]
        for predictor, stand_in in zip(model.design.inputs, model.stand_ins, strict=True)
        if predictor.limits or predictor.centre or (predictor.scales and stand_in)
    ]
    tables = [
        ReportTable(
            "risk_equation", "The terms", ["Term", "Coefficient", "Predictor", "Formula"], terms
        ),
        ReportTable(
            "risk_equation_predictors",
            "The centres, the limits and the knots",
            ["Predictor", "Centre", "Lower limit", "Upper limit", "Knots", "If missing"],
            predictors,
            "A predictor that is not listed has the centre 0 and no limits, and is 0 if missing.",
        ),
    ]
    more = hazard_tables(model, model.hazards) if model.hazards else []
    return Section("Risk equation", text, rules, (tables if predictors else tables[:1]) + more)


def hazard_metrics(model: RegressionModel, hazards: Hazards) -> list[dict[str, Any]]:
    """Return each hazard's periods and coefficients. The last period has no end."""
    assert model.card.target is not None
    parameters, unit = model.parameters, hazards.horizon / model.card.target.unit
    errors = np.sqrt(model.parameter_covariance.diagonal().clip(0))
    return [
        {
            "cause": "event" if block.cause == EVENT else "competing event",
            "period_starts": (block.cuts[:-1] * unit).tolist(),
            "baseline": block.baseline(parameters).tolist(),
            "coefficients": parameters[block.columns].tolist(),
            "standard_errors": [error or None for error in errors[block.columns].tolist()],
        }
        for block in hazards.blocks
    ]


def hazard_tables(model: RegressionModel, hazards: Hazards) -> list[ReportTable]:
    """Tabulate the baselines, and the coefficients of any hazard but the first."""
    each = hazard_metrics(model, hazards)
    names = [
        hazard["cause"].capitalize()
        + (", beyond the horizon" if hazard["period_starts"][0] else "")
        for hazard in each
    ]
    periods: list[Row] = [
        [name, f"{start:.6g}", f"{baseline:z.12g}"]
        for name, hazard in zip(names, each, strict=True)
        for start, baseline in zip(hazard["period_starts"], hazard["baseline"], strict=True)
    ]
    unit = model.card.target.time_unit if model.card.target else ""
    header = ["Hazard", "The period starts at" + (f" ({unit})" if unit else ""), "Baseline"]
    tables = [ReportTable("risk_equation_periods", "The periods", header, periods)]
    terms: list[Row] = [
        [term, *(f"{hazard['coefficients'][at]:z.12g}" for hazard in each[1:])]
        for at, term in enumerate(model.design.terms)
    ]
    caption = "The coefficients of the other hazards"
    others = ReportTable("risk_equation_others", caption, ["Term", *names[1:]], terms)
    return [*tables, others] if names[1:] else tables
