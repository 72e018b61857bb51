"""Every operator's derivatives agree with finite differences, and with each other in every mode."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

from tests.support.torch_calls import each_backend, each_call, tensors

pytestmark = pytest.mark.usefixtures("both_ways")

each_differentiable = each_call(lambda call: call.variables)


@each_backend
@each_differentiable
def test_first_and_second_derivatives_match_finite_differences(device, call, backend, monkeypatch):
    monkeypatch.setenv("REGIONOPS_BACKEND", backend)
    function, values = call.of_variables(tensors(device, 0, 2, (4, 5), torch.float64))

    def transposed(*values):
        """This makes the upstream gradient non-contiguous."""
        return function(*values).transpose(0, 3).contiguous()

    # PyTorch's own sums, which the portable path uses, come in any order on a GPU.
    portable = backend == "portable"
    assert gradcheck(transposed, values, check_forward_ad=portable, fast_mode=portable, nondet_tol=1e-12 * portable)
    assert gradgradcheck(transposed, values, fast_mode=True, nondet_tol=1e-12)


@each_backend
@each_call(lambda call: not call.variables)
def test_selections_are_constants(device, call, backend, monkeypatch):
    monkeypatch.setenv("REGIONOPS_BACKEND", backend)
    assert not any(result.requires_grad for result in call(tensors(device)))


@each_call()
def test_grad_and_jvp_agree_with_the_kernels(device, call):
    given, direction = (tensors(device, seed, dtype=torch.float64) for seed in (0, 1))

    def loss(given):
        # The second term shows a selection in the gradient.
        result = call(given)[0].double()
        return result.sin().sum() + result.detach().sum() * given["bias"].sum()

    expected = dict(
        zip(given, torch.autograd.grad(loss(given), [*given.values()], materialize_grads=True), strict=True)
    )
    torch.testing.assert_close(torch.func.grad(loss)(given), expected)
    slope = sum((expected[name] * direction[name]).sum() for name in given)
    torch.testing.assert_close(torch.func.jvp(loss, (given,), (direction,))[1], slope)
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(given[name], direction[name]) for name in given}
        torch.testing.assert_close(forward_ad.unpack_dual(loss(duals)).tangent, slope)
