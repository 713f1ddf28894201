"""What a report says of an equation: where it comes from, its formula and its terms."""

from secondsite.learners.equations.equation import Equation, Recalibration
from secondsite.report.page import ReportTable, Row, Section, Supplement


def equation_supplement(equation: Equation) -> Supplement:
    """Return the equation as a section, and the sentences that name it."""
    title = equation.title and f"“{equation.title}”"
    named = {"The equation is": title, "Its outcome is": equation.outcome}
    opening = [f"{start} {text.rstrip('.')}." for start, text in named.items() if text]
    source = [f"Its source is {equation.source.rstrip('.')}."] * bool(equation.source)
    rows: list[Row] = [[text, f"{beta:.6g}"] for text, beta in equation.terms.items()]
    note = " ".join(
        f"{name} is in {one.unit}." for name, one in equation.variables.items() if one.unit
    )
    table = ReportTable("equation", "The equation's terms", ["Term", "Coefficient"], rows, note)
    text = [" ".join([*opening, *source, _formula(equation)])]
    return Supplement(
        opening=[" ".join(opening)] * bool(opening),
        sections=[Section("The equation", text, tables=[table])],
        development=source,
    )


def _formula(equation: Equation) -> str:
    total = "where S is the sum of each term times its coefficient. A true condition counts as 1."
    if (line := equation.calibration) != Recalibration():
        total += f" The risk's logit then becomes {line.intercept:z.6g} + {line.slope:.6g} × logit."
    if equation.intercept is not None:
        return f"The risk is 1 / (1 + exp(−({equation.intercept:z.6g} + S))), {total}"
    if survival := equation.survival_at(equation.hours or 0):
        centre = equation.mean_linear_predictor
        power = f"S {'+' if centre < 0 else '−'} {abs(centre):.6g}" if centre else "S"
        return f"The risk is 1 − {survival:.8g} ^ exp({power}), {total}"
    return f"The hazard of the event in each period is that of its file times exp(S), {total}"
