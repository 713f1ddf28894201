import torch
from hypothesis import given
from hypothesis import strategies as st

from secondsite.learners.twin.gru_kernel import run_gru


@given(
    st.integers(1, 30), st.integers(1, 9), st.sampled_from([4, 12, 64]), st.sampled_from([1, 30])
)
def test_outputs_and_gradients_equal_torchs(steps, stays, size, scale):
    torch.manual_seed(steps)
    gru = torch.nn.GRU(5, size)
    inputs = (scale * torch.randn(steps, stays, 5)).requires_grad_()
    weights = torch.randn(steps, stays, size)
    ours, theirs = run_gru(gru, inputs), gru(inputs)[0]
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)
    leaves = [inputs, *gru.parameters()]
    gradients = [torch.autograd.grad(output, leaves, weights) for output in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4 * scale)
