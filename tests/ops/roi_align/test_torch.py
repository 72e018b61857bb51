"""What is particular to the averaging operators in PyTorch."""

import pytest
import torch

import regionops
import regionops.torch
from tests.ops.common.running import tensors
from tests.ops.roi_align.cases import PRECISE
from tests.support.engines import kernels_used


def test_an_upstream_gradient_of_zeros_that_has_no_memory(device):
    """That is what the backward pass of `sgn` gives."""
    maps = torch.randn(2, 36, 5, 7, device=device, requires_grad=True)
    regionops.roi_align(maps, torch.tensor([[1.0, 1, 1, 3, 4]], device=device), 2).sgn().sum().backward()
    assert torch.equal(maps.grad, torch.zeros_like(maps))


def test_precise_pooling_of_whole_pixels_is_average_pooling(device):
    maps = torch.randn(2, 5, 9, 11, device=device)
    boxes = torch.tensor([[1.0, 2, 1, 10, 8]], device=device)
    expected = torch.nn.functional.avg_pool2d(maps, 2, 1)[1:, :, 1:8, 2:10]
    torch.testing.assert_close(regionops.prroi_pool(maps, boxes, (7, 8)), expected)


def test_second_derivatives_with_saved_tensor_hooks(device):
    maps, boxes, _ = tensors(device)

    def penalty_gradient():
        (first,) = torch.autograd.grad(PRECISE(maps, boxes, (3, 2)).square().sum(), maps, create_graph=True)
        return torch.autograd.grad(first.square().sum(), maps)

    expected = penalty_gradient()
    with torch.autograd.graph.save_on_cpu():
        torch.testing.assert_close(penalty_gradient(), expected)


@pytest.mark.parametrize(
    ("wanted", "kernel"), [(0, "_prroi_pool_map_gradient"), (1, "_prroi_pool_box_gradient")], ids=["maps", "boxes"]
)
def test_backward_computes_only_what_is_asked_for(device, wanted, kernel):
    arguments = [tensor.detach() for tensor in tensors(device)[:2]]
    arguments[wanted].requires_grad_()
    output = PRECISE(*arguments, 2)
    with kernels_used() as used:
        output.sum().backward()
    assert [each.name for each in used] == [kernel]
