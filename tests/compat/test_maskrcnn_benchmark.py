"""The stand-in for `maskrcnn_benchmark._C` and `model._C`, called as their Python calls it."""

import math

import numpy as np
import pytest
import torch

import regionops
from regionops.compat import maskrcnn_benchmark as compiled
from tests.ops.deform_conv.reference import deform_conv2d
from tests.ops.roi_align.reference import roi_align
from tests.ops.roi_pool.reference import roi_pool, roi_pool_with_indices
from tests.support.tolerances import assert_close

# Ordinary, across the border, reversed, and off the map.
BOXES = [[0, 1.3, 2.2, 14.6, 11.1], [1, -5, -3.5, 9, 30], [1, 12, 9, 4, 3], [0, 60, 60, 70, 70]]


def normal(*shape, dtype="float32"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def on(device, *arrays):
    return [torch.tensor(array, device=device) for array in arrays]


def check(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_close([result.cpu().numpy()], [wanted])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("threshold", [0, 0.25, 0.3, 0.5, 0.7, 1])
def test_nms(device, dtype, threshold):
    random = np.random.default_rng(0)
    starts = random.integers(0, 10, (80, 2))
    boxes = np.hstack([starts, starts + random.integers(0, 10, (80, 2))]).astype(dtype)
    scores = random.random(80).round(1).astype(dtype)
    suppresses = np.greater_equal if torch.device(device).type == "cpu" else np.greater

    def iou(box, other):
        common = (np.minimum(box[2:], other[2:]) - np.maximum(box[:2], other[:2]) + 1).clip(0).prod()
        return common / ((box[2:] - box[:2] + 1).prod() + (other[2:] - other[:2] + 1).prod() - common)

    kept = []
    for index in torch.tensor(scores, device=device).sort(0, descending=True).indices.tolist():
        if not any(suppresses(iou(boxes[each], boxes[index]), np.float32(threshold)) for each in kept):
            kept.append(index)
    found = compiled.nms(*on(device, boxes, scores), threshold)
    assert found.tolist() == sorted(kept)
    assert (found.dtype, found.device.type) == (torch.int64, torch.device(device).type)


@pytest.mark.parametrize("shape", [(0,), (0, 4)])
def test_nms_of_no_boxes_is_on_the_cpu(device, shape):
    found = compiled.nms(torch.zeros(shape, device=device), torch.zeros(0, device=device), 0.5)
    assert (found.shape, found.dtype, found.device.type) == ((0,), torch.int64, "cpu")


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("samples", [-1, 0, 2])
def test_roi_align(device, dtype, samples):
    arrays = normal(2, 3, 9, 11, dtype=dtype), np.array(BOXES, dtype), normal(4, 3, 3, 2, dtype=dtype)
    maps, rois, grad = on(device, *arrays)
    rois[:, 0] += 0.5
    output = compiled.roi_align_forward(maps, rois, 0.3, 3, 2, samples)
    grad_input = compiled.roi_align_backward(grad, rois, 0.3, 3, 2, *maps.shape, samples)
    check([output, grad_input], roi_align(*arrays, float(np.float32(0.3)), samples)[:2])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_roi_pool(device, dtype):
    arrays = normal(2, 3, 9, 11, dtype=dtype).round(), np.array(BOXES, dtype), normal(4, 3, 3, 2, dtype=dtype)
    maps, rois, grad = on(device, *arrays)
    rois[:, 0] += 0.5
    output, argmax = compiled.roi_pool_forward(maps, rois, 0.5, 3, 2)
    grad_input = compiled.roi_pool_backward(grad, maps, rois, argmax, 0.5, 3, 2, *maps.shape)
    check([output, grad_input], roi_pool(*arrays, 0.5)[:2])
    assert argmax.dtype == torch.int32 and argmax.is_contiguous()
    assert argmax.tolist() == roi_pool_with_indices(*arrays[:2], (3, 2), 0.5)[1].tolist()


def test_pooling_of_no_boxes(device):
    maps, rois = on(device, normal(2, 3, 9, 11), normal(0, 5))
    aligned = compiled.roi_align_forward(maps, rois, 0.5, 3, 2, 0)
    pooled, argmax = compiled.roi_pool_forward(maps, rois, 0.5, 3, 2)
    assert aligned.shape == pooled.shape == argmax.shape == (0, 3, 3, 2)
    assert compiled.roi_align_backward(aligned, rois, 0.5, 3, 2, *maps.shape, 0).equal(0 * maps)
    assert compiled.roi_pool_backward(pooled, maps, rois, argmax, 0.5, 3, 2, *maps.shape).equal(0 * maps)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("gamma", [0, 1.5, 2])
def test_focal_loss(device, dtype, gamma):
    arrays = 2 * normal(6, 3, dtype=dtype), np.int32([-1, 0, 1, 2, 3, 4]), normal(6, 3, dtype=dtype)
    exact, expected = torch.tensor(arrays[0], dtype=torch.float64, requires_grad=True), torch.zeros(6, 3).double()
    for row, column in np.ndindex(6, 3):
        p, target = exact[row, column].sigmoid(), arrays[1][row]
        right, weight = (p, 0.25) if target == column + 1 else (1 - p, 0.75 * (target >= 0))
        expected[row, column] = -float(weight) * (1 - right) ** gamma * right.log()
    expected.backward(torch.tensor(arrays[2]).double())
    logits, targets, grad = on(device, *arrays)
    losses = compiled.sigmoid_focalloss_forward(logits, targets, 3, gamma, 0.25)
    d_logits = compiled.sigmoid_focalloss_backward(logits, targets, grad, 3, gamma, 0.25)
    assert losses.dtype == d_logits.dtype == logits.dtype
    check([losses, d_logits], [expected.detach().numpy(), exact.grad.numpy()])


def test_focal_loss_is_capped_only_for_a_positive(device):
    logits, targets = on(device, np.float32([[-200, 200]]), np.int32([1]))
    losses = compiled.sigmoid_focalloss_forward(logits, targets, 2, 2, 0.25)
    d_logits = compiled.sigmoid_focalloss_backward(logits, targets, torch.ones_like(logits), 2, 2, 0.25)
    check([losses, d_logits], np.array([[[0.25 * 126 * math.log(2), 0.75 * 200]], [[-0.25, 0.75]]]))


def test_deformable_convolution(device):
    arrays = normal(2, 4, 6, 7), normal(2, 12, 3, 6), normal(5, 4, 3, 2)
    maps, offset, weight, output = on(device, *arrays, normal(2, 5, 3, 6))
    unused = maps.new_empty(0)
    compiled.deform_conv_forward(maps, weight, offset, output, unused, unused, 2, 3, 1, 2, 0, 1, 1, 1, 1, 1, 2)
    check([output], deform_conv2d(*arrays, None, None, normal(2, 5, 3, 6), (2, 1), (1, 0), (1, 1))[:1])


def test_deformable_pooling(device):
    maps, rois, offset, grad = on(
        device, normal(2, 8, 9, 11), np.float32(BOXES), normal(4, 2, 3, 3), normal(4, 2, 3, 3)
    )
    output, counts, grad_input, grad_offset = map(torch.zeros_like, (grad, grad, maps, offset))
    settings = False, 0.5, 2, 2, 3, 3, 4, 0.1
    compiled.deform_psroi_pooling_forward(maps, rois, offset, output, counts, *settings)
    compiled.deform_psroi_pooling_backward(grad, maps, rois, offset, counts, grad_input, grad_offset, *settings)
    leaves = maps.requires_grad_(), offset.requires_grad_()
    expected = regionops.deform_ps_roi_pool(maps, rois, offset, 3, 0.5, group_size=2, sample_per_part=4, trans_std=0.1)
    assert output.equal(expected)
    assert all(map(torch.equal, (grad_input, grad_offset), torch.autograd.grad(expected, leaves, grad)))
    assert counts[0].max() == 16 and not counts[3].any()


def test_wrong_arguments():
    logits, targets, rois = torch.zeros(2, 3), torch.zeros(2, dtype=torch.int32), torch.zeros(1, 5)
    with pytest.raises(ValueError, match="logits"):
        compiled.sigmoid_focalloss_forward(logits, targets, 4, 2, 0.25)
    with pytest.raises(TypeError, match="targets must be integers"):
        compiled.sigmoid_focalloss_forward(logits, targets.float(), 3, 2, 0.25)
    with pytest.raises(ValueError, match="boxes"):
        compiled.nms(logits, logits[:, 0], 0.5)
    with pytest.raises(ValueError, match="grad"):
        compiled.roi_align_backward(torch.zeros(1, 3, 2, 2), rois, 1, 2, 2, 1, 4, 5, 5, 0)
