"""Write a cohort's regression as an equation that gives the same risks."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from secondsite.errors import InputError
from secondsite.learners.base import Model
from secondsite.learners.equations.equation import Equation
from secondsite.learners.equations.model import EquationModel, with_card
from secondsite.learners.regression.expressions import NAME, Expression
from secondsite.learners.regression.model import RegressionModel
from secondsite.metrics.calibration import Calibration
from secondsite.sites.records.dictionary import spelling
from secondsite.sites.records.levels import Level, level_of, variable_of


def equation_of(model: Model) -> Equation:
    """Return the equation that a model is, or that gives a regression's risks.

    It holds nothing that the model's own file does not.
    """
    if isinstance(model, EquationModel):
        return model.whole_equation()
    if not isinstance(model, RegressionModel):
        raise InputError(
            f"The model is {model.description}, which has no equation. A regression has one."
        )
    if not model.card.target or model.card.target.timed:
        raise InputError(
            "This regression reads summaries of a stay's past, which an equation cannot hold. "
            "Only a regression on a cohort table has one."
        )
    if len(model.shareable().design.owners) == 1:
        raise InputError("This regression has no term, so it has no equation.")
    try:
        return with_card(Equation.model_validate(_fields(model)), model.card)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ").rstrip(".")
        raise InputError(f"This regression cannot be written as an equation: {cause}.") from None


def _fields(model: RegressionModel) -> dict[str, Any]:
    card, design, imputer = model.card, model.design, model.imputer
    spell = spelling(card.dictionary)
    known = {feature.variable.casefold() for feature in model.features}

    def spelled(tree: Expression) -> Expression:
        if tree.op != NAME or not isinstance(tree.value, Level):
            return tree
        # A level that too few patients had is not among the features, and counts as absent.
        return Expression.of(spell(tree.value) if tree.value.casefold() in known else 0)

    trees = [tree.rewritten(spelled) for tree in design.expressions[1:]]
    terms, (line,) = [str(tree) for tree in trees], card.calibration
    read = {variable_of(name).casefold() for tree in trees for name in tree.names}
    predictors = _predictors(model, spell)
    labels = [e.column for e in card.dictionary if e.type == "label" and e.column != "label"]
    fields: dict[str, Any] = {
        "outcome": f'the outcome "{labels[0]}"' if labels else "",
        "terms": dict(zip(terms, model.coefficients[1:].tolist(), strict=True)),
        "predictors": {n: one for n, one in predictors.items() if imputer or n.casefold() in read},
        "calibration": {"intercept": float(line.intercept), "slope": float(line.slope)},
    }
    if model.inference.errors:  # an old file lacks the covariance between variables
        rows = enumerate(model.parameter_covariance.tolist())
        fields["covariance"] = [row[: at + 1] for at, row in rows]
        fields["approximate_covariance"] = model.inference.approximate
    if imputer:
        names = [str(Expression.of(spell(name))) for name in imputer.names]
        keys = "means", "spreads", "lows", "highs", "correlations"
        fields["imputation"] = {"terms": names} | {key: getattr(imputer, key) for key in keys}
    if not (hazards := model.hazards):
        return fields | {"intercept": float(model.parameters[0])}
    assert card.target is not None
    blocks = [
        {
            "intercept": float(model.parameters[block.columns][0]),
            "terms": dict(zip(terms, model.parameters[block.columns][1:].tolist(), strict=True)),
            "steps": model.parameters[block.steps].tolist(),
        }
        for block in hazards.blocks
    ]
    del blocks[0]["terms"]
    carries = hazards.scaled or line == Calibration()  # its calibration to other times, as we do
    return fields | {
        "horizon": hazards.horizon / card.target.unit,
        "time_unit": card.target.time_unit or None,
        "hazards": {
            **blocks[0],
            "starts": hazards.starts,
            "until": model.followed / hazards.horizon if carries else None,
            "competing": blocks[1] if hazards.competing else None,
        },
    }


def _predictors(model: RegressionModel, spell: Callable[[str], str]) -> dict[str, dict[str, Any]]:
    """Describe each variable, so that a site is read and filled in as the regression would."""
    found = defaultdict[str, dict[str, Any]](dict)
    inputs = [model.design.inputs[at] for at in model.design.read]
    for one, stand_in in zip(inputs, model.stand_ins.tolist(), strict=True):
        name = spell(one.feature.variable)
        keys = found[variable_of(name)]
        if isinstance(name, Level):
            keys |= {"levels": [*keys.get("levels", ()), level_of(name)], "other_levels": True}
            stand_in = keys.get("missing", {}) | {level_of(name): stand_in}
        elif one.is_binary:
            keys |= {"levels": one.limits, "other_levels": True, "range": one.limits}
        else:
            keys["range"] = one.limits
        keys |= {} if model.imputer else {"missing": stand_in}
    named = {name.casefold(): keys for name, keys in found.items()}
    for entry in model.card.dictionary:
        if keys := named.get(entry.variable.casefold(), {}):
            keys["unit"], keys["codes"] = (
                keys.get("unit") or entry.unit,
                keys.get("codes") or entry.missing,
            )
            renamed = {k: v for k, v in entry.levels.items() if k.casefold() != v.casefold()}
            keys["spellings"] = keys.get("spellings", {}) | renamed
            if entry.column.casefold() != entry.variable.casefold() and not entry.converted:
                keys["columns"] = [*keys.get("columns", ()), entry.column]
    return found
