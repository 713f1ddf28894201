"""Write an equation as a calculator: one offline page that gives one patient's risk.

The page's script, templates/calculator.js, is the same for every equation, and reads that as JSON.
"""

import base64
import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from secondsite.errors import listed
from secondsite.learners.card import Validated
from secondsite.learners.equations.equation import Equation, Predictor
from secondsite.learners.regression.expressions import COMPARISONS, NAME, NUMBER, Expression
from secondsite.report.page import Cell, Page, ReportTable, Row, Section, rendered
from secondsite.report.words import cell, count_text, counted
from secondsite.sites.records.levels import variable_of
from secondsite.sites.records.units import possible_range
from secondsite.tables.durations import duration_words

MEASURES = {
    "auroc": "AUROC",
    "observed_expected": "Observed / expected",
    "slope": "Calibration slope",
}


def calculator(equation: Equation) -> bytes:
    """Return the content of the page."""
    sections = [_validation_section(equation), _method_section(equation)]
    return rendered(
        "calculator.html",
        page=Page(equation.title or "Risk calculator", sections, equation.simulated),
        heading=risk_of(equation),
        model=_model(equation),
        script=rendered("calculator.js"),
        style=rendered("calculator.css"),
        digest=_digest,
    ).encode()


def _digest(text: str) -> str:
    """Return the hash by which the page's security policy allows its own script or style."""
    return f"sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}"


def risk_of(equation: Equation) -> str:
    """Say what the risk is of, and by when."""
    words = f"The risk of {equation.outcome or 'the event'}"
    if equation.hours is None:
        return words
    if not equation.unit:
        return f"{words} by the time {equation.hours:g}"
    within = duration_words(equation.hours)
    return words if within in words else f"{words} within {within}"


@dataclass(frozen=True)
class _Field:
    """What the page asks of one variable. An answer is a number, or the place of a level.

    Attributes:
        first: The place of its number, or of its first level, among the equation's inputs.
        levels: Those of a category, and otherwise None.
        choices: The text and the answer of each choice, or None if a number is typed.
        optional: Whether it may be unknown.
        references: The answers with which a patient's may be compared, to show what moves the risk.
    """

    name: str
    label: str
    unit: str
    first: int
    levels: list[str] | None
    choices: list[tuple[str, float]] | None
    range: tuple[float, float] | None
    optional: bool
    references: list[float]


def _fields(equation: Equation) -> Iterator[_Field]:
    blank = np.full((1, len(equation.inputs)), np.nan)
    usual, first = equation.filled(blank)[0], 0
    read = {name.casefold() for tree in equation.expressions for name in _needed(tree)}
    ours, needed = any(site.trained for site in equation.sites), set(map(variable_of, read))
    for name, one in equation.variables.items():
        levels = [str(level) for level in one.levels] if one.is_category else None
        own = usual[first : first + len(levels or [name])]
        choices = _choices(one, ours)
        limits = None if choices else _range(equation, name, own[0], ours)
        known = not np.isnan(own).any()
        if levels and choices:  # the commonest, or else the first that has no term
            keys = [n.casefold() for n in equation.inputs[first : first + len(levels)]]
            unnamed = [*(key not in read for key in keys), True][: len(choices)]
            references = [float(np.argmax(own if known and own.any() else unnamed))]
        elif choices:
            answers = [answer for _, answer in choices]
            references = [min(answers, key=lambda x: abs(x - own[0])) if known else answers[0]]
        elif known or one.range:
            references = [float(f"{own[0] if known else np.mean(limits or 0):.3g}")]
        else:
            references = sorted(set(_around_cut_offs(equation, name)))
        optional = known or name.casefold() not in needed
        yield _Field(
            name, one.label or name, one.unit, first, levels, choices, limits, optional, references
        )
        first += len(own)


def _around_cut_offs(equation: Equation, name: str) -> Iterator[float]:
    """Yield each number that a term compares this variable with, and one on each side of it."""
    for one in (one for tree in equation.expressions for one in tree.walk()):
        if one.op in COMPARISONS and [n.casefold() for n in one.names] == [name.casefold()]:
            for cut in (float(side.value) for side in one.args if side.op == NUMBER):
                step = 1 if cut.is_integer() else 0.1
                yield from (cut - step, cut, cut + step)


def _needed(tree: Expression) -> Iterator[str]:
    """Yield the names whose values a term needs. `missing` needs none."""
    if tree.op == NAME:
        yield from tree.names
    elif tree.op != "missing":
        yield from (name for one in tree.args for name in _needed(one))


def _choices(one: Predictor, ours: bool) -> list[tuple[str, float]] | None:
    """Our own regression lists every level that it has learned, so it offers no other."""
    others = one.other_levels and not ours
    if one.is_category:
        return [(str(word), at) for at, word in enumerate([*one.levels, *["Other"] * others])]
    if set(one.levels) == {0, 1}:
        return [("No (0)", 0), ("Yes (1)", 1)]
    if one.levels and not others:
        return [(str(level).removesuffix(".0"), float(level)) for level in one.levels]
    return None


def _range(equation: Equation, name: str, usual: float, ours: bool) -> tuple[float, float] | None:
    """Return the values that the page accepts: those stated, or else those that are possible.

    A regression's limits are far wider than its data, so they lose what is impossible. A variable
    whose data seem impossible is something else than its name suggests, such as an age in days.
    """
    stated, possible = equation.predictor(name).range, possible_range(name)
    if not (stated and ours):
        return stated or possible
    (low, high), seen = stated, (usual, usual)
    if (imputer := equation.imputer) and name in imputer.names:
        at = imputer.names.index(name)
        seen = imputer.lows[at], imputer.highs[at]
        low = max(low, 0) if seen[0] >= 0 else low
    if possible and possible[0] <= seen[0] <= seen[1] <= possible[1]:
        return max(low, possible[0]), min(high, possible[1])
    return low, high


def _model(equation: Equation) -> dict[str, Any]:
    """Return all that the script needs, as JSON."""
    fields = list(_fields(equation))
    places = {name.casefold(): at for at, name in enumerate(equation.inputs)}
    asked = {field.name.casefold(): at for at, field in enumerate(fields)}

    def field_of(name: str) -> int:
        return asked[variable_of(name).casefold()]

    def plain(tree: Expression) -> object:
        if tree.op == NUMBER:
            return tree.value
        if tree.op == NAME:
            return [NAME, places[tree.names[0].casefold()]]
        if tree.op == "missing":
            return [tree.op, fields[field_of(tree.names[0])].first]
        return [tree.op, *map(plain, tree.args)]

    imputer, layout = None, equation.layout
    if given := equation.imputer:
        imputer = {key: getattr(given, key) for key in ("means", "spreads", "lows", "highs")}
        imputer["places"] = [places[name.casefold()] for name in given.names]
        imputer["precision"] = given.precision.tolist()
    stand_ins = (equation.predictor(name).stand_in(name) for name in equation.inputs)
    return {
        "fields": [vars(field) for field in fields],
        "terms": [
            {"text": text, "tree": plain(tree), "fields": [*map(field_of, _needed(tree))]}
            for text, tree in zip(equation.terms, equation.expressions, strict=True)
        ],
        "imputer": imputer,
        "standIns": [None if math.isnan(value) else value for value in stand_ins],
        "parameters": equation.parameters.tolist(),
        "covariance": equation.covariance,
        "followUp": equation.hours is not None,
        "exposures": layout and layout.blocks[0].exposure(1.0).tolist(),
        "calibration": equation.calibration.model_dump(),
    }


def _validation_section(equation: Equation) -> Section:
    def row(one: Validated) -> Row:
        where = listed(one.names, len(one.names)) if one.names else counted(one.sites, "site")
        each = ((getattr(one, key), key) for key in MEASURES)
        return [
            f"{one.words}: {where}" + " (measures of the average site)" * one.averaged,
            Cell(count_text(one.patients), f"({count_text(one.events)})"),
            *("–" if found.value is None else cell(found, key) for found, key in each),
        ]

    title, caution = "Where it was validated", "Check its risks at your own site before any use."
    if not equation.validations:
        text = "This model has not been validated, as far as its file records."
        return Section(title, [f"{text} {caution}"])
    if not any(one.role in ("external", "left out") for one in equation.validations):
        caution = f"Its file records no validation at a site that was new to it. {caution}"
    note = (
        "An AUROC of 0.5 is chance. Where the risks are right, observed/expected and the slope are "
        "both 1. A dash stands for what is undefined, or withheld to protect patients' privacy."
    )
    header = ["Validation", "Patients (events)", *MEASURES.values()]
    rows = [row(one) for one in equation.validations]
    caption = "Discrimination and calibration, with any 95% confidence intervals"
    return Section(title, [caution], tables=[ReportTable("", caption, header, rows, note)])


def _method_section(equation: Equation) -> Section:
    terms = counted(len(equation.terms), "term")
    text = [f"The risk comes from a {equation.kind} equation with {terms}."]
    if equation.hazards and equation.hazards.competing:
        text[0] += " It allows for a competing event, after which the event cannot happen."
    if equation.changes:
        text.append(f"It was changed afterwards: {'; '.join(equation.changes)}.")
    if equation.source:
        text.append(f"Its source is: {equation.source}")
    if equation.covariance:
        text.append(
            "The interval follows from the covariance of the coefficients, by the delta method. It "
            "leaves out differences between sites, and the uncertainty of any value that is not "
            "known and of any recalibration."
        )
        if equation.approximate_covariance:
            text[-1] += (
                " It is only approximate, because the covariance between predictors is left out to "
                "protect the patients behind the model."
            )
    else:
        text.append(
            "The equation gives no covariance of its coefficients, so there is no interval."
        )
    if equation.imputation:
        text.append(
            "A value that is not known is imputed from the patient's other values. For a category, "
            "that gives a share of each level."
        )
    trees = (one for tree in equation.expressions for one in tree.walk())
    if flagged := dict.fromkeys(variable_of(one.names[0]) for one in trees if one.op == "missing"):
        text.append(f"For {listed(flagged, 12)}, not being known has a term of its own.")
    return Section("How the risk is calculated", text)
