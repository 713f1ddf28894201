import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from secondsite.training import confidence_penalty


def penalty_and_gradient(probabilities, label, form):
    logits = torch.tensor([probabilities], dtype=torch.float64).log().requires_grad_()
    penalty = confidence_penalty(logits, torch.tensor([label]), form)
    return penalty.item(), torch.autograd.grad(penalty, logits)[0][0].tolist()


def test_ratio_by_hand():
    # 0.2 / (0.4 + 0.3). In the logits: +r for the true class, −r p_j / 0.7 for each wrong one.
    value, gradient = penalty_and_gradient([0.4, 0.3, 0.2, 0.1], 2, "ratio")
    assert value == pytest.approx(2 / 7)
    assert gradient == pytest.approx([-8 / 49, -6 / 49, 2 / 7, 0])


def test_excess_by_hand():
    # Σ c_j p_j with c = (1, 1, −2, 0) is 0.3, and its gradient is p_j (c_j − 0.3).
    value, gradient = penalty_and_gradient([0.4, 0.3, 0.2, 0.1], 2, "excess")
    assert value == pytest.approx(0.3)
    assert gradient == pytest.approx([0.28, 0.21, -0.46, -0.03])


@pytest.mark.parametrize("form", ["ratio", "excess"])
@pytest.mark.parametrize("probabilities", [[0.7, 0.3], [0.5, 0.5]])
def test_no_class_above_the_true_one_costs_nothing(form, probabilities):
    assert penalty_and_gradient(probabilities, 0, form) == (0, [0, 0])


@pytest.mark.parametrize(("form", "expected"), [("ratio", 0.25), ("excess", 0.6)])
def test_binary_and_several_labels(form, expected):
    logits, labels = torch.tensor([0.2, 0.8, 0.9]).logit(), torch.tensor([1.0, 0, 1])
    for shape in [(3,), (3, 1)]:
        each = confidence_penalty(logits.view(shape), labels, form)
        assert each.tolist() == pytest.approx([expected, expected, 0])
    together = confidence_penalty(logits[None], labels[None], form)
    assert together.tolist() == pytest.approx([2 * expected / 3])


@given(st.lists(st.floats(-1e4, 1e4), min_size=2, max_size=6), st.sampled_from(["ratio", "excess"]))
def test_it_lies_in_0_1_with_a_finite_gradient(values, form):
    logits = torch.tensor([values], requires_grad=True)
    penalty = confidence_penalty(logits, torch.tensor([0]), form)
    assert 0 <= penalty.item() <= 1
    assert torch.autograd.grad(penalty, logits)[0].isfinite().all()
