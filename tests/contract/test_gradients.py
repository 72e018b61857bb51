"""Every operator's derivatives agree with finite differences, and with each other in every mode."""

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck

from tests.support.torch_calls import each_backend, each_case, tensors

pytestmark = pytest.mark.usefixtures("both_ways")

each_differentiable = each_case(lambda case: case.variables)


@each_backend
@each_differentiable
def test_first_and_second_derivatives_match_finite_differences(device, case, backend, monkeypatch):
    monkeypatch.setenv("REGIONOPS_BACKEND", backend)
    given = tensors(case, device, 0, torch.float64, count=2, height=4, width=5)
    # An image index must stay whole, so only the corners vary.
    values = tuple(
        given[name][:, 1:].detach().requires_grad_() if name == "rois" else given[name] for name in case.variables
    )

    def transposed(*values):
        """This makes `grad_output` non-contiguous."""
        changed = dict(zip(case.variables, values, strict=True))
        if "rois" in changed:
            changed["rois"] = torch.cat([given["rois"][:, :1].detach(), changed["rois"]], 1)
        return case(given | changed)[0].transpose(0, -1).contiguous()

    # PyTorch's own sums, which the portable path uses, come in any order on a GPU.
    portable = backend == "portable"
    assert gradcheck(transposed, values, check_forward_ad=portable, fast_mode=portable, nondet_tol=1e-12 * portable)
    assert gradgradcheck(transposed, values, fast_mode=True, nondet_tol=1e-12)


@each_backend
@each_case(lambda case: not case.variables)
def test_selections_are_constants(device, case, backend, monkeypatch):
    monkeypatch.setenv("REGIONOPS_BACKEND", backend)
    assert not any(result.requires_grad for result in case(tensors(case, device)))


@each_case()
def test_grad_and_jvp_agree_with_the_kernels(device, case):
    def floats(seed):
        own = {name: each for name, each in tensors(case, device, seed, torch.float64).items() if each.requires_grad}
        return own | {"probe": torch.tensor(1.0 + seed, dtype=torch.float64, device=device, requires_grad=True)}

    constants, given, direction = tensors(case, device, 0, torch.float64), floats(0), floats(1)

    def loss(given):
        # The second term shows a selection in the gradient.
        result = case({name: given.get(name, constant) for name, constant in constants.items()})[0].double()
        return result.sin().sum() + result.detach().sum() * given["probe"]

    expected = dict(
        zip(given, torch.autograd.grad(loss(given), [*given.values()], materialize_grads=True), strict=True)
    )
    torch.testing.assert_close(torch.func.grad(loss)(given), expected)
    slope = sum((expected[name] * direction[name]).sum() for name in given)
    torch.testing.assert_close(torch.func.jvp(loss, (given,), (direction,))[1], slope)
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(given[name], direction[name]) for name in given}
        torch.testing.assert_close(forward_ad.unpack_dual(loss(duals)).tangent, slope)
