"""`roi_align`, `prroi_pool` and `roi_pool` in PyTorch, and beside torchvision."""

import numpy as np
import pytest
import torch
import torchvision

import regionops
import regionops.torch
from tests.ops.common.cases import each_pooling
from tests.ops.common.pooling import problem
from tests.ops.common.running import tensors
from tests.support.engines import from_torch, to_torch
from tests.support.tolerances import assert_close


@pytest.mark.parametrize("seed", range(40))
def test_agreement_with_torchvision(device, seed):
    random = np.random.default_rng(seed)
    map_shape = random.integers(1, 4), random.choice([1, 3, 16, 72]), *random.integers(2, 50, 2)
    size, scale = [(7, 7), (3, 5)][seed % 2], random.choice([1, 0.25, 1 / 16, 0.3]).item()
    arrays = problem(seed, map_shape, size, scale, count=random.integers(1, 60), awkward=True)
    sampling_ratio, aligned = [-1, 2, 0, 3][seed // 2 % 4], seed % 3 == 0
    for name, options in ("roi_pool", ()), ("roi_align", (sampling_ratio, aligned)):
        results = []
        for package, where in (regionops, device), (torchvision.ops, "cpu"):
            maps, boxes, gradient = (to_torch(array, where) for array in arrays)
            if options and aligned and sampling_ratio <= 0:
                # torchvision fails to allocate for a box that is reversed on one axis.
                boxes[:, 3:] = boxes[:, 3:].maximum(boxes[:, 1:3])
            output = getattr(package, name)(maps.requires_grad_(), boxes, size, scale, *options)
            results.append([*map(from_torch, (output, *torch.autograd.grad(output, maps, gradient)))])
        assert_close(*results)
        if name == "roi_pool":
            np.testing.assert_array_equal(results[0][0], results[1][0])


@each_pooling
def test_torch_func_agrees_with_the_kernels_on_whole_coordinates(device, pooling):
    maps, boxes, gradient = tensors(device, "float64")
    boxes[0, 1:] = torch.tensor([2, 2, 10, 8])  # bins end on whole coordinates

    def loss(maps, boxes):
        return (pooling(maps, boxes, (3, 2), 0.5) * gradient).sum()

    expected = torch.autograd.grad(loss(maps, boxes.requires_grad_()), (maps, boxes), materialize_grads=True)
    torch.testing.assert_close(torch.func.grad(loss, (0, 1))(maps, boxes), expected)


def test_boxes_are_constants_unless_asked_for(device):
    maps, boxes, _ = tensors(device)
    for operator in regionops.roi_align, regionops.roi_pool:
        assert not operator(maps.detach(), boxes.requires_grad_(), 2).requires_grad


@pytest.mark.parametrize("operator", [regionops.roi_align, regionops.roi_pool])
def test_maps_and_results_may_change_in_place_before_backward(device, operator):
    maps, boxes, _ = tensors(device)
    (expected,) = torch.autograd.grad(operator(maps, boxes, 2).relu().sum(), maps)
    features = maps.clone()
    output = operator(features, boxes, 2).relu_()
    features.zero_()
    torch.testing.assert_close(torch.autograd.grad(output.sum(), maps)[0], expected)


@each_pooling
def test_the_gradient_has_the_maps_memory_format(device, pooling):
    maps, boxes, gradient = tensors(device)
    maps = maps.to(memory_format=torch.channels_last)
    assert torch.autograd.grad(pooling(maps, boxes, (3, 2)), maps, gradient)[0].stride() == maps.stride()


def test_direct_calls_are_checked_too(device):
    maps, boxes, gradient = tensors(device)
    with pytest.raises(TypeError, match="boxes must be float32 for float32 input, got float16"):
        torch.ops.regionops.roi_pool(maps, boxes.half(), 3, 2, 1.0, "NCHW", "auto")
    with pytest.raises(ValueError, match=r"grad_output must be float32 of shape \(4, 3, 3, 2\)"):
        torch.ops.regionops._prroi_pool_map_gradient(gradient[:1], boxes, 3, 2, 1.0, "NCHW", "auto", maps.shape, False)


def test_boxes_stay_resizable_once_their_indices_have_been_checked():
    rois = torch.tensor([[0.0, 1, 1, 6, 6]])
    output = regionops.roi_align(torch.ones(1, 1, 8, 8), rois, 2)
    assert rois.resize_(9, 5).shape == (9, 5)
    assert torch.ones(99, out=output.resize_(0)).sum() == 99
