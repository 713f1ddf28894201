"""What a regression adds to a report: its methods, coefficients, tests and risk equation."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtr, stdtr, stdtrit

from secondsite.learners.regression.design import Input
from secondsite.learners.regression.inference import WaldTest
from secondsite.learners.regression.inputs import EVENTS_PER_COEFFICIENT
from secondsite.learners.regression.likelihood import Hazards
from secondsite.learners.regression.model import RegressionModel
from secondsite.metrics.calibration import Calibration
from secondsite.metrics.censoring import EVENT
from secondsite.metrics.estimate import Estimate
from secondsite.notices import notice
from secondsite.report.effects import MOST_LOG_RATIO, effect_supplement, ratio_name, ratio_of
from secondsite.report.page import Cell, ReportTable, Row, Section, Supplement
from secondsite.report.words import counted, with_interval
from secondsite.sites.records.dictionary import spelling
from secondsite.sites.records.levels import Level

MOST_ROWS = 200  # that a page shows of a table of terms
HAZARD_RULES = (
    "Each hazard is constant within a period. There it is exp(L + b), where L is the sum over the "
    "terms of that hazard's coefficient times the formula, and b is the period's baseline. Times "
    "are in the unit of follow-up, and the hazards are per horizon.",
    "Let h be the event's hazard and H the sum of it and any competing event's in a period, each "
    "multiplied by the part of the period before the time wanted, in horizons. The risk R by that "
    "time is the sum over the periods of S × (1 − exp(−H)) × h / H, where S is exp(−ΣH) over the "
    "earlier ones.",
)


def regression_methods(model: RegressionModel) -> list[str]:
    """Say what the model is, how it was penalised, and what became of missing values."""
    design, kind = model.design, "a logistic regression"
    if model.hazards:
        kind = "a piecewise exponential regression of the hazard"
    terms = counted(len(design.owners) - 1, "coefficient")
    text = [
        f"The model is {kind}, and has {terms} beside its intercept. It was fitted to sums over "
        "the training patients of its sites."
    ]
    if model.hazards:
        text.append(
            "It was fitted to all the follow-up, also beyond the horizon, and the events are "
            "counted here by the horizon."
        )
    if model.hazards and model.hazards.competing:
        text.append(
            "The hazard is cause-specific. The competing event has a second one with the same "
            "terms, and the risk is the cumulative incidence that the two give."
        )
    if model.formula:
        text.append(f'Its terms were specified by the formula "{model.formula}".')
    if splines := sum(bool(one.knots) for one in design.inputs):
        text.append(f"It has {counted(splines, 'restricted cubic spline')}.")
    text.append(_penalty(model))
    if model.inference.degrees:
        text.append(
            f"Missing values were imputed {model.imputations} times by chained equations with "
            "predictive mean matching, from the other predictors, the outcome and the site. The "
            "coefficients were pooled by Rubin's rules."
        )
    if model.imputer:
        whom = "A new patient's" if model.inference.degrees else "A"
        text.append(
            f"{whom} missing value is imputed by its conditional mean given that patient's other "
            "predictors, under a multivariate normal model that does not use the outcome."
        )
    else:
        text.append("A missing number counts as the training median.")
    if flags := int(design.is_flag.sum()):
        text.append(f"The model has {counted(flags, 'indicator')} of a value being missing.")
    return text


def _penalty(model: RegressionModel) -> str:
    if model.chosen:
        weights = ", ".join(f"{weight:,g} for the {kind}" for kind, weight in model.chosen.items())
        return f"A ridge penalty was chosen by marginal likelihood, with a weight of {weights}."
    if model.ridge:
        return f"There is a ridge penalty of {model.ridge / 2:g} × Σ (coefficient × scale)²."
    return "The coefficients are those of maximum likelihood, with no penalty."


def regression_supplement(model: RegressionModel) -> Supplement:
    _note_limits(model)
    count = len(model.design.owners)
    model, unnamed = _publishable(model)
    coefficients, effects = _coefficients(model), effect_supplement(model)
    sections = [_coefficient_section(model, coefficients, count), _equation_section(model)]
    if unnamed:
        limit = model.card.min_cell_count
        text = (
            f"Categories that under {limit} training patients are in might identify them, so "
            f"{counted(unnamed, 'such term')} of the model's file cannot be shown here. For a "
            "whole equation, merge them under [rename] in site.toml, or set "
            f"min_patients = {limit} there."
        )
        for section in sections:
            section.text.append(text)
    predictors = [
        {key: value for key, value in vars(one).items() if key in Input.__dataclass_fields__}
        | {"feature": name, "if_missing": stand_in}
        for one, name, stand_in in zip(
            model.design.inputs, _names(model), _stand_ins(model), strict=True
        )
    ]
    metrics: dict[str, Any] = {"coefficients": coefficients, "predictors": predictors}
    metrics["equation"] = equation(model)
    metrics |= {"tests": model.inference.tests, "penalties": model.chosen, **effects.metrics}
    if model.hazards:
        metrics["hazards"] = hazard_metrics(model, model.hazards)
    sections[1:1] = effects.sections
    return Supplement(sections=sections, metrics=metrics, coefficients=count - 1)


def _names(model: RegressionModel) -> list[str]:
    """Return each input's name, with its levels as they are spelled."""
    spelled = spelling(model.card.dictionary)
    return [
        ":".join(spelled(factor.name) for factor in one.factors)
        or replace(one.feature, variable=spelled(one.feature.variable)).name
        for one in model.design.inputs
    ]


def _terms(model: RegressionModel) -> list[str]:
    each = zip(model.design.inputs, _names(model), strict=True)
    return ["Intercept", *(term for one, name in each for term in one.terms_of(name))]


def _stand_ins(model: RegressionModel) -> list[float | None]:
    """Return what each input counts as if it is missing, or None if that depends on the patient."""
    fixed = (
        {} if model.imputer else dict(zip(model.design.read, model.stand_ins.tolist(), strict=True))
    )
    return [fixed.get(at) for at in range(len(model.design.inputs))]


def _publishable(model: RegressionModel) -> tuple[RegressionModel, int]:
    """Return the model without the categories that a report may not name, and their number.

    Any other column that is `withheld` loses its variance and its test, which tell how many
    patients it has.
    """
    design, hazards, inference = model.design, model.hazards, model.inference
    rare = (design.inputs[design.owners[at]] for at in model.withheld if not design.is_flag[at])
    names = set[str](name for one in rare if isinstance(name := one.feature.variable, Level))
    few = {one.name for one in model.known if one.stays < model.card.min_cell_count}
    names |= few & {
        i.feature.variable for i in design.inputs if i.named and i.is_level and not i.scales
    }
    unnamed = [
        at
        for at, one in enumerate(design.inputs)
        if names & {one.feature.variable, *(factor.name for factor in one.factors)}
    ]
    kept = ~np.isin(design.owners, unnamed)
    secret = np.isin(range(len(design.owners)), model.withheld)
    at, hidden = (
        hazards.spread(a, b).astype(bool) if hazards else a for a, b in ((kept, 1), (secret, 0))
    )
    shown = [design.inputs[owner] for owner in design.owners[1:][~(secret | design.is_flag)[1:]]]
    testable = {key for one in shown for key in (one.term.casefold(), *one.variables)}
    tests = (test for test in inference.tests if test.predictor.casefold() in testable)

    def of_kept(values: tuple[float, ...]) -> tuple[float, ...]:
        return tuple((values * ~hidden)[at].tolist()) if values else ()

    return replace(
        model,
        design=design.with_inputs(i for k, i in enumerate(design.inputs) if k not in unnamed),
        hazards=hazards and replace(hazards, columns=int(kept.sum())),
        parameters=model.parameters[at],
        parameter_covariance=(model.parameter_covariance * np.outer(~hidden, ~hidden))[
            np.ix_(at, at)
        ],
        inference=replace(
            inference,
            errors=of_kept(inference.errors),
            tests=tuple(tests),
            degrees=of_kept(inference.degrees),
            missing_information=of_kept(inference.missing_information),
        ),
        withheld=tuple(np.flatnonzero(secret[kept]).tolist()),
    ), len(unnamed)


def _at_least(model: RegressionModel) -> str:
    return "at least " if model.card.development and model.card.development.rounded else ""


def _note_limits(model: RegressionModel) -> None:
    events, count = model.events, len(model.design.owners)
    if model.total is None and count > 1 and not model.imputations:
        notice(
            "The sums behind the regression could give away a patient's row, so its file holds the "
            "coefficients without them. No site can be added to it later."
        )
    fewer = min(events, model.patients - events)
    if (
        count > 1
        and not (model.card.step or model.chosen)
        and fewer < EVENTS_PER_COEFFICIENT * count
    ):
        notice(
            f"The regression has {count:,} coefficients and under {EVENTS_PER_COEFFICIENT} "
            "training patients with the rarer outcome for each, so its risks may be too extreme. "
            "Give it fewer terms, or let the data choose the penalty."
        )


def _coefficients(model: RegressionModel) -> list[dict[str, Any]]:
    """Return each term's estimate. After multiple imputation, its interval is Student's."""
    inference, found = model.inference, []
    each = zip(_terms(model), model.coefficients.tolist(), model.errors.tolist(), strict=False)
    for at, (term, beta, error) in enumerate(each):
        found.append({"term": term, "value": beta})
        if at in model.withheld:
            found[-1] |= dict.fromkeys(["lower", "upper", "standard_error", "p"])
            continue
        degrees, z = (
            inference.degrees[at] if inference.degrees else np.inf,
            abs(beta) / (error or 1),
        )
        margin = error * float(stdtrit(degrees, 0.975))
        p = 2 * float(stdtr(degrees, -z) if inference.degrees else ndtr(-z))
        found[-1] |= {
            "lower": beta - margin,
            "upper": beta + margin,
            "standard_error": error,
            "p": p,
        }
        if inference.degrees:
            found[-1] |= {
                "degrees": degrees,
                "missing_information": inference.missing_information[at],
            }
    return found


def _p_value(p: float) -> str:
    return "<0.001" if p < 0.001 else f"{p:.3f}" if p < 0.1 else f"{p:.2f}"


def _coefficient_section(
    model: RegressionModel, coefficients: list[dict[str, Any]], count: int
) -> Section:
    design, rows, name = model.design, list[Row](), ratio_name(model)
    scaled = bool(model.ridge and not model.chosen)
    header = ["Term", "Coefficient", "Standard error", name.capitalize()] + ["Scale"] * scaled
    header += ["Missing information"] * bool(model.inference.degrees)
    curved = {
        design.inputs[at].term for at in design.owners[design.is_bend] if design.inputs[at].factors
    }
    for at, (term, owner) in enumerate(zip(coefficients, design.owners, strict=True)):
        cells: Row = [f"{term['value']:z.4g}", "withheld", f"{ratio_of(term['value']):.4g}"]
        if term["standard_error"] is not None:
            ends = term["value"], term["lower"], term["upper"]
            beta, odds = (with_interval(Estimate(*each), "z.4g") for each in (ends, ratio_of(ends)))
            cells = [beta, f"{term['standard_error']:.3g}", odds]
        if (
            owner < 0
            or abs(term["value"]) > MOST_LOG_RATIO
            or design.inputs[owner].term in curved
            or design.is_bend[at]
            or (design.inputs[owner].knots and not design.is_flag[at])
        ):
            cells[2] = "–"
        cells += ["–" if owner < 0 else f"{design.scales[at]:g}"] * scaled
        if model.inference.degrees:
            cells.append(f"{term['missing_information']:.0%}" if "degrees" in term else "withheld")
        rows.append([term["term"], *cells])
    text = [
        f"The model has an intercept and {counted(count - 1, 'coefficient')}, fitted to "
        f"{_at_least(model)}{model.released_counts()[0]:,} training patients. {_penalty(model)} "
        "The intervals are 95% Wald intervals. They allow for any patient with several rows, but "
        "not for differences between sites."
    ]
    if model.chosen:
        text[0] += (
            " The estimates are shrunk towards no effect, which suits prediction. To report "
            "associations, fit the model with a penalty of 0."
        )
    if model.inference.degrees:
        text[0] += f" They are pooled over {model.imputations} imputations by Rubin's rules."
    elif any(one.imputed for one in design.inputs):
        text[0] += " They take the imputed values as known, which multiple imputation would not."
    owned = {one.variables for one in design.inputs if one.scales and one.is_level}
    each = zip(design.inputs, _names(model), strict=True)
    if references := [n for i, n in each if i.is_level and not i.scales and i.variables in owned]:
        text.append(f"The reference categories are {', '.join(references)}.")
    note = (
        f"The {name} is for one unit of the variable, or for a category against its reference. "
        f"Primes mark the further terms of a spline, which has no single {name}."
    )
    if model.withheld:
        note += (
            f" A term that under {model.card.min_cell_count} patients have, or lack, gets no "
            "standard error, from which their number would follow."
        )
    caption = "Coefficients, with 95% intervals"
    table = ReportTable("coefficients", caption, header, rows, note, most_rows=MOST_ROWS)
    return Section("Coefficients", text, tables=[table, *_test_table(model)])


def _test_table(model: RegressionModel) -> list[ReportTable]:
    """Give each predictor or interaction a row, with its overall test and that of its bends."""
    by_predictor: dict[str, dict[bool, WaldTest]] = {}
    for test in model.inference.tests:
        by_predictor.setdefault(test.predictor, {})[test.of == "non-linearity"] = test

    def cells(test: WaldTest | None) -> Row:
        if not test:
            return ["–", "–"]
        return [Cell(f"{test.chi_squared:.1f}", f"({test.degrees})"), _p_value(test.p)]

    rows: list[Row] = [
        [name, *cells(tests.get(False)), *cells(tests.get(True))]
        for name, tests in by_predictor.items()
    ]
    header = [
        "Predictor",
        "Overall χ² (df)",
        "Overall p",
        "Non-linearity χ² (df)",
        "Non-linearity p",
    ]
    note = "These are Wald tests. A predictor's tests include its terms in any interaction."
    if model.ridge:
        note += " The terms under test have their penalty taken off, and the others keep theirs."
    if model.inference.degrees:
        note += " The imputations are pooled by the F test of Li, Raghunathan and Rubin."
    caption = "Tests of the predictors"
    return [ReportTable("tests", caption, header, rows, note, most_rows=MOST_ROWS)] * bool(rows)


def equation(model: RegressionModel) -> list[dict[str, Any]]:
    """Return each term with its coefficient and its formula, in which x is its predictor."""
    formulas = [("", "1")]
    for predictor, name in zip(model.design.inputs, _names(model), strict=True):
        centre, knots = predictor.centre * (not predictor.named), predictor.knots
        name = str(predictor.value) if predictor.factors else name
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
            _terms(model), model.coefficients.tolist(), formulas, strict=True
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
    if_missing = "replaced as the table of predictors says"
    if model.imputer:
        if_missing = (
            "imputed from the patient's other predictors. The command export writes that model, "
            "with this equation, to a TOML file"
        )
    rules = [
        "In a formula, x is the term's predictor. A predictor such as sex=f is 1 in that category "
        "and 0 in any other, even one that training never saw.",
        "missing(x) is 1 if x is missing, and otherwise 0. In every other formula, an x beyond a "
        f"limit counts as that limit, and a missing x is {if_missing}.",
        "spline(x, t, a, b, c) = [(x − t)₊³ − (x − b)₊³ (c − t) / (c − b) + (x − c)₊³ (b − t) / "
        "(c − b)] / (c − a)², where (u)₊ is u if u is positive, and otherwise 0.",
    ]
    terms: list[Row] = [
        [term["term"], f"{term['coefficient']:z.12g}", term["predictor"], term["formula"]]
        for term in equation(model)
    ]
    predictors: list[Row] = [
        [
            name,
            f"{one.centre:.12g}",
            *([f"{end:.12g}" for end in one.limits] if one.limits and not one.named else ["", ""]),
            "; ".join(f"{knot:.12g}" for knot in one.knots),
            "imputed" if stand_in is None else f"{stand_in:.12g}",
        ]
        for one, name, stand_in in zip(
            model.design.inputs, _names(model), _stand_ins(model), strict=True
        )
        if not one.factors
        and (one.limits or (one.centre and not one.is_level) or (one.scales and stand_in))
    ]
    header = ["Term", "Coefficient", "Predictor", "Formula"]
    tables = [
        ReportTable("risk_equation", "The terms", header, terms, most_rows=MOST_ROWS),
        ReportTable(
            "risk_equation_predictors",
            "The centres, the limits and the knots",
            ["Predictor", "Centre", "Lower limit", "Upper limit", "Knots", "If missing"],
            predictors,
            "A predictor that is not listed has the centre 0 and no limits"
            + ("." if model.imputer else ", and is 0 if missing."),
            most_rows=MOST_ROWS,
        ),
    ]
    more = hazard_tables(model, model.hazards) if model.hazards else []
    return Section("Risk equation", text, rules, (tables if predictors else tables[:1]) + more)


def hazard_metrics(model: RegressionModel, hazards: Hazards) -> list[dict[str, Any]]:
    """Return each hazard's periods and coefficients. The last period has no end."""
    assert model.card.target is not None
    parameters, unit = model.parameters, hazards.horizon / model.card.target.unit
    errors = model.errors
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
        for at, term in enumerate(_terms(model))
    ]
    caption = "The coefficients of the other hazards"
    others = ReportTable("risk_equation_others", caption, ["Term", *names[1:]], terms)
    return [*tables, others] if names[1:] else tables
