"""The functions of `mmcv._ext` that are no region operators, called as mmcv's Python calls them."""

import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from regionops.compat import mmcv as ext
from tests.compat.mmcv_calls import assert_as_recorded, random, recorded, unwritten


def focal_loss(logits, target, weight=None, **options):
    """Each element's loss and derivative."""
    weight, before = logits.new_empty(0) if weight is None else weight, logits.clone()
    loss, slope = unwritten(logits), torch.zeros_like(logits)
    ext.sigmoid_focal_loss_forward(logits, target, weight, loss, **options)
    ext.sigmoid_focal_loss_backward(logits, target, weight, slope, **options)
    assert torch.equal(logits, before)
    return loss, slope


def test_focal_loss_as_recorded(device):
    data, options = recorded("mmcv_focal_basic", device)
    loss, slope = focal_loss(data["pred"], data["target"], **options)
    assert_as_recorded((loss, slope * data["grad_output"]), (data["output"], data["grad_pred"]))


@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
def test_focal_loss_weighs_whole_rows_and_background_by_one(gamma, device):
    logits, weight = (3 * random(4, 3, device=device)).requires_grad_(), random(3, device=device).abs()
    target = torch.tensor([2, 3, 0, 1], device=device)
    is_target = functional.one_hot(target, 4)[:, :3].double()
    right = (logits * (2 * is_target - 1)).sigmoid()
    wanted = -(0.7 - 0.4 * is_target) * (1 - right) ** gamma * right.log()
    wanted = wanted * functional.pad(weight, [0, 1], value=1)[target, None]
    got = focal_loss(logits.detach(), target, weight, gamma=gamma, alpha=0.3)
    assert_close(got, (wanted, *torch.autograd.grad(wanted.sum(), logits)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_focal_loss_of_confident_logits(dtype, device):
    logits = torch.tensor([[20, 200, -200], [-20, 200, -200]], dtype=dtype, device=device)
    loss, slope = focal_loss(logits, torch.tensor([2, 1], device=device), gamma=2.0, alpha=0.25)
    assert_close(loss, logits.new_tensor([[15, 150, 50], [0, 0, 0]]))
    assert_close(slope, logits.new_tensor([[0.75, 0.75, -0.25], [0, 0, 0]]))


def carafe(features, masks, grad_output, **options):
    output, saved, scratch = unwritten(grad_output), torch.zeros_like(features), features.new_empty(0)
    gradients = torch.zeros_like(features), torch.zeros_like(masks)
    ext.carafe_forward(features, masks, saved, scratch, scratch, output, **options)
    ext.carafe_backward(grad_output, saved, masks, *[scratch] * 4, *gradients, **options)
    return output, *gradients


@pytest.mark.parametrize(("size", "groups", "factor"), [(5, 1, 2), (3, 2, 3), (1, 3, 1)])
def test_carafe_sums_a_window_for_each_upsampled_pixel(size, groups, factor, device):
    features = random(2, 6, 3, 4, device=device).requires_grad_()
    masks = random(2, groups * size**2, 3 * factor, 4 * factor, device=device).requires_grad_()
    windows = functional.unfold(features, size, padding=size // 2).view(2, groups, -1, size**2, 3, 4)
    windows = windows.repeat_interleave(factor, 4).repeat_interleave(factor, 5)
    wanted = (windows * masks.unflatten(1, (groups, 1, -1))).sum(3).flatten(1, 2)
    grad_output = random(*wanted.shape, device=device)
    with torch.no_grad():
        got = carafe(features, masks, grad_output, kernel_size=size, group_size=groups, scale_factor=factor)
    assert_close(got, (wanted, *torch.autograd.grad(wanted, (features, masks), grad_output)))


def test_carafe_sums_half_types_in_float32_and_takes_no_images(device):
    tensors = [random(1, *shape, device=device).half() for shape in ((4, 5, 5), (25, 10, 10), (4, 10, 10))]
    options = {"kernel_size": 5, "group_size": 1, "scale_factor": 2}
    wanted = carafe(*(each.float() for each in tensors), **options)
    with torch.autocast(device):
        assert_close(carafe(*tensors, **options), [each.half() for each in wanted], rtol=0, atol=0)
    assert carafe(*(each[:0] for each in tensors), **options)[0].shape == (0, 4, 10, 10)


@pytest.mark.parametrize(
    ("size", "groups", "message"),
    [(2, 1, "kernel_size must be odd"), (3, 3, "group_size must divide the 4"), (5, 1, "masks must have shape")],
)
def test_carafe_refuses_sizes_that_do_not_fit(size, groups, message):
    tensors = torch.zeros(1, 4, 2, 2), torch.zeros(1, 9, 4, 4), torch.zeros(1, 4, 4, 4)
    with pytest.raises(ValueError, match=f"carafe_forward: {message}"):
        carafe(*tensors, kernel_size=size, group_size=groups, scale_factor=2)


@pytest.mark.parametrize("padding", [(1, 2), (0, 0)], ids=["same", "smaller result"])
def test_masked_convolution_is_convolution_where_the_mask_is_set(padding, device):
    maps, weight = random(1, 3, 6, 9, device=device), random(4, 3, 3, 5, device=device)
    mask = random(6, 9, device=device) > 0
    wanted = functional.conv2d(maps, weight, padding=padding)
    (height, width), pixels = wanted.shape[2:], mask.nonzero(as_tuple=True)
    columns, output = unwritten(maps.new_empty(45, len(pixels[0]))), torch.zeros_like(wanted)
    ext.masked_im2col_forward(maps, *pixels, columns, kernel_h=3, kernel_w=5, pad_h=padding[0], pad_w=padding[1])
    ext.masked_col2im_forward(weight.flatten(1) @ columns, *pixels, output, height=height, width=width, channels=4)
    assert_close(output, wanted * mask[:height, :width])


def feature_align(features, boxes, grad_output, **options):
    output, grad_input = unwritten(features), torch.zeros_like(features)
    ext.rotated_feature_align_forward(features, boxes, output, **options)
    ext.rotated_feature_align_backward(grad_output, boxes, grad_input, **options)
    return output, grad_input


@pytest.mark.parametrize("autocast", [False, True])
def test_feature_align_as_recorded(autocast, device):
    data, options = recorded("mmcv_feature_align_five_points", device)
    with torch.autocast(device, enabled=autocast):
        results = feature_align(data["features"], data["best_rbboxes"], data["grad_output"], **options)
    assert_as_recorded(results, (data["output"], data["grad_features"]))


def test_feature_align_reads_centres_with_y_first_and_up_to_a_pixel_off_the_map(device):
    features = torch.tensor([[[[1.0, 2, 3], [10, 20, 30]]]], device=device)
    centres = features.new_tensor([[0, 2], [0.5, 0], [-1, 3], [-1.1, 0], [0, 3.1], [math.nan, 0]])
    boxes = functional.pad(2 * centres, [0, 3]).view(1, 2, 3, 5)
    output, _ = feature_align(features, boxes, features, spatial_scale=0.5, points=1)
    assert_close(output, features + features.new_tensor([[3, 5.5, 3], [0, 0, math.nan]]), equal_nan=True)


def test_rotated_filter_as_recorded(device):
    data, _ = recorded("mmcv_rotated_filter_basic", device)
    output, grad_input = unwritten(data["output"]), torch.zeros_like(data["input"])
    ext.active_rotated_filter_forward(data["input"], data["indices"], output)
    ext.active_rotated_filter_backward(data["grad_output"], data["indices"], grad_input)
    assert_as_recorded((output, grad_input), (data["output"], data["grad_input"]))


def test_rotated_filter_leaves_out_indices_that_name_no_entry(device):
    filters = torch.tensor([1.0, 2, 3], device=device).view(1, 1, 1, 1, 3)
    indices = torch.tensor([-5, 1, 99], dtype=torch.int32, device=device).view(1, 1, 3, 1)
    output, grad_input = unwritten(filters[0]), torch.zeros_like(filters)
    ext.active_rotated_filter_forward(filters, indices, output)
    ext.active_rotated_filter_backward(filters[0], indices, grad_input)
    assert (output.flatten().tolist(), grad_input.flatten().tolist()) == ([2, 0, 0], [0, 1, 0])
