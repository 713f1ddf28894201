"""Read a regression's report as a statistician would, and use nothing of the package."""

import csv
import math

import numpy as np


def table(folder, name):
    with (folder / "tables" / f"{name}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def spline(x, t, a, b, c):
    def cube(u):
        return max(u, 0) ** 3

    return (cube(x - t) - cube(x - b) * (c - t) / (c - b) + cube(x - c) * (b - t) / (c - b)) / (
        c - a
    ) ** 2


def columns_by_hand(folder, frame):
    """The value of each term of the risk equation for each row, and the terms' coefficients."""
    terms = table(folder, "risk_equation")
    formulas = [compile(term["Formula"], "formula", "eval") for term in terms]
    limits = {line["Predictor"]: line for line in table(folder, "risk_equation_predictors")}

    def value(term, formula, row):
        name, _, level = term["Predictor"].partition("=")
        x, line = row.get(name), limits.get(term["Predictor"], {})
        absent = x is None
        x = float(line.get("If missing", 0)) if absent else x.lower() == level if level else x
        x = min(
            max(x, float(line.get("Lower limit") or -math.inf)),
            float(line.get("Upper limit") or math.inf),
        )
        return eval(formula, {"x": x, "spline": spline, "missing": lambda _: absent})

    rows = frame.iter_rows(named=True)
    columns = [[value(*term, row) for term in zip(terms, formulas, strict=True)] for row in rows]
    return np.array(columns, float), np.array([float(term["Coefficient"]) for term in terms])


def ridge_by_hand(folder):
    """The weight of each coefficient's square in the penalty, for a cohort."""
    return np.array(
        [0.01, *(float(line["Scale"]) ** 2 for line in table(folder, "coefficients")[1:])]
    )
