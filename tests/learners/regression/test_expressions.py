"""The grammar of terms, against Python's own arithmetic."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from secondsite.learners.regression.expressions import Expression, parse, with_types
from secondsite.sites.records.levels import Level

X = np.array([0.5, 1.1, 3.0], np.float32).astype(float)


def value(text, **values):
    return parse(text).computed(lambda name: values[str(name)], lambda name: np.isnan(X))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 - x - 2", 1 - X - 2),
        ("-x^2", -(X**2)),
        ("2^-x", 2**-X),
        ("2^x^2", 2 ** (X**2)),
        ("x ** 2 / 4 * 3", X**2 / 4 * 3),
        ("log(x) + max(x - 1, 0)", np.log(X) + np.maximum(X - 1, 0)),
        ("x > 1.1", [0, 0, 1]),
        ("x ≥ 1.1 & !(x == 3)", [0, 1, 0]),
        ("x < 1 or x > 2 and x > 4", [1, 0, 0]),
        ("x %in% c(0.5, 3, 3)", [1, 0, 1]),
    ],
)
def test_a_term_has_the_value_that_arithmetic_gives(text, expected):
    assert value(text, x=X) == pytest.approx(expected)


names = st.text(min_size=1).filter(lambda t: t.isascii() and t == t.strip())
leaves = st.one_of(
    st.floats(allow_nan=False, allow_infinity=False), names, st.builds(Level, names, names)
).map(Expression.of)
operators = st.sampled_from(["+", "-", "*", "/", "^", "<", "==", "and", "or", "min"])
trees = st.recursive(
    leaves,
    lambda inner: (
        st.builds(Expression, operators, st.tuples(inner, inner))
        | st.builds(Expression, st.sampled_from(["not", "log"]), st.tuples(inner))
    ),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(trees)
def test_any_tree_is_written_so_that_it_is_read_again(tree):
    assert parse(str(tree)) == tree


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("__import__('os')", "no function"),
        ("x.real[0]", "out of place"),
        ("lambda: 1", "product"),
        ("`or`(1, 2, 3)", "no function"),
        ("lg(x)", "Did you mean 'log'"),
        ("log(x, 2)", "takes 1"),
        ("1 < x < 2", "three things"),
        ("x = 1", '"=="'),
        ("heart rate", "backticks"),
        ("'x' + 1", "backticks"),
        ("(x", "not closed"),
        ("1e999", "too large"),
        ("(" * 5000 + "x", "too many brackets"),
        ("x" + " + x" * 5000, "too long"),
    ],
    ids=lambda text: text[:20],
)
def test_other_text_is_refused_with_its_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)


def test_a_comparison_follows_the_type_that_a_variable_is_read_as():
    typed = with_types(parse("(grade != 2) * (smoker == 'Yes')"), lambda name: name == "grade")
    assert str(typed) == "(not grade == '2') * (smoker == 1)"
    with pytest.raises(ValueError, match="grade is a category"):
        with_types(parse("log(grade)"), lambda name: True)
    with pytest.raises(ValueError, match="never 'male'"):
        with_types(parse("sex == 'male'"), lambda name: False)
