"""Read a regression's report as a statistician would, and use nothing of the package."""

import csv
import json
import math

import numpy as np
from safetensors import safe_open


def table(folder, name):
    with (folder / "tables" / f"{name}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def spline(x, t, a, b, c):
    def cube(u):
        return max(u, 0) ** 3

    return (cube(x - t) - cube(x - b) * (c - t) / (c - b) + cube(x - c) * (b - t) / (c - b)) / (
        c - a
    ) ** 2


def imputed_by_hand(imputer, row):
    """Each predictor's value, or its conditional mean: μ_m + Σ_mo Σ_oo⁻¹ (x_o − μ_o)."""
    names = [name if isinstance(name, str) else tuple(name[:2]) for name in imputer["names"]]

    def value(name):
        x = row.get(name if isinstance(name, str) else name[0])
        return np.nan if x is None else x if isinstance(name, str) else x.lower() == name[1]

    x = np.array([value(name) for name in names], float)
    mean, sd, low, high = (np.array(imputer[k]) for k in ("means", "spreads", "lows", "highs"))
    if (m := np.isnan(x)).any():
        sigma = np.outer(sd, sd) * imputer["correlations"]
        gap = np.linalg.solve(sigma[~m][:, ~m], (x.clip(low, high) - mean)[~m])
        x[m] = (mean[m] + sigma[m][:, ~m] @ gap).clip(low[m], high[m])
    keys = (name if isinstance(name, str) else "=".join(name) for name in names)
    return {key.lower(): one for key, one in zip(keys, x, strict=True)}


def columns_by_hand(folder, frame):
    """The value of each term of the risk equation for each row, and the terms' coefficients."""
    terms = table(folder, "risk_equation")
    formulas = [compile(term["Formula"], "formula", "eval") for term in terms]
    limits = {line["Predictor"]: line for line in table(folder, "risk_equation_predictors")}

    with safe_open(folder / "model.safetensors", "np") as file:
        imputer = json.loads(file.metadata()["details"]).get("imputer")

    def value(term, formula, row, imputed):
        name, _, level = term["Predictor"].partition("=")
        x, line = row.get(name), limits.get(term["Predictor"], {})
        if absent := x is None:
            x = imputed.get(term["Predictor"].lower(), 0) if imputer else line.get("If missing", 0)
        elif level:
            x = x.lower() == level.lower()
        x = min(
            max(float(x), float(line.get("Lower limit") or -math.inf)),
            float(line.get("Upper limit") or math.inf),
        )
        return eval(formula, {"x": x, "spline": spline, "missing": lambda _: absent})

    rows = [(row, imputer and imputed_by_hand(imputer, row)) for row in frame.to_dicts()]
    columns = [[value(*term, *row) for term in zip(terms, formulas, strict=True)] for row in rows]
    return np.array(columns, float), np.array([float(term["Coefficient"]) for term in terms])


def ridge_by_hand(folder):
    """The weight of each coefficient's square in the penalty, for a cohort with a penalty of 1."""
    return np.array(
        [0.01, *(float(line["Scale"]) ** 2 for line in table(folder, "coefficients")[1:])]
    )
