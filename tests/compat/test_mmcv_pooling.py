"""RoI align, RoI pooling and precise RoI pooling of `mmcv._ext`, called as mmcv's Python calls them."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from regionops.compat import mmcv as ext
from tests.compat.mmcv_calls import assert_as_recorded, random, recorded, unwritten


def pooled(height, width, scale):
    return {"pooled_height": height, "pooled_width": width, "spatial_scale": scale}


def roi_align(maps, rois, grad_output, spatial_scale, sampling_ratio, pool_mode, aligned, output_size):
    options = {
        "aligned_height": output_size[0],
        "aligned_width": output_size[1],
        "spatial_scale": spatial_scale,
        "sampling_ratio": sampling_ratio,
        "pool_mode": {"max": 0, "avg": 1}.get(pool_mode, pool_mode),
        "aligned": aligned,
    }
    output, grad_input = unwritten(grad_output), torch.zeros_like(maps)
    argmax = [maps.new_zeros(output.shape if pool_mode == "max" else 0) for _ in "yx"]
    assert ext.roi_align_forward(maps, rois, output, *argmax, **options) is None
    ext.roi_align_backward(grad_output, rois, *argmax, grad_input, **options)
    return output, grad_input


@pytest.mark.parametrize("name", ["average", "max"])
def test_roi_align_as_recorded(name, device):
    data, options = recorded(f"mmcv_align_{name}", device)
    rois = data["rois"] + torch.tensor([0.75, 0, 0, 0, 0], device=device)  # indices are truncated
    results = roi_align(data["input"], rois, data["grad_output"], **options)
    assert_as_recorded(results, (data["output"], data["grad_input"]))


def test_roi_align_of_half_maps_keeps_the_boxes_exact(device):
    data, options = recorded("mmcv_align_average", device)
    maps, grad_output = data["input"].half(), data["grad_output"].half()
    with torch.autocast(device, torch.float16):
        results = roi_align(maps, data["rois"], grad_output, **options)
    wanted = roi_align(maps.float(), data["rois"], grad_output.float(), **options)
    assert_close(results, [each.half() for each in wanted])


def test_roi_align_of_no_boxes(device):
    data, options = recorded("mmcv_align_average", device)
    output, grad_input = roi_align(data["input"], data["rois"][:0], data["grad_output"][:0], **options)
    assert output.shape == (0, 3, 7, 7) and not grad_input.any()


def test_an_unknown_pool_mode_is_refused():
    data, options = recorded("mmcv_align_average", "cpu")
    with pytest.raises(ValueError, match=r"roi_align_forward: pool_mode must be 0 .* got 2"):
        roi_align(data["input"], data["rois"], data["grad_output"], **options | {"pool_mode": 2})


@pytest.mark.parametrize("name", ["clockwise", "unaligned_adaptive"])
def test_rotated_roi_align_as_recorded(name, device):
    data, options = recorded(f"mmcv_align_rotated_{name}", device)
    options |= pooled(*options.pop("output_size"), options["spatial_scale"])
    output, grad_input = unwritten(data["output"]), torch.zeros_like(data["input"])
    ext.roi_align_rotated_forward(data["input"], data["rois"], output, **options)
    ext.roi_align_rotated_backward(data["grad_output"], data["rois"], grad_input, **options)
    assert_as_recorded((output, grad_input), (data["output"], data["grad_input"]))


def test_precise_pooling_as_recorded(device):
    data, given = recorded("prroi_fractional", device)
    maps, rois, grad_output = data["features"], data["rois"], data["grad_output"]
    options = pooled(*grad_output.shape[2:], given["spatial_scale"])
    output, grad_input, grad_rois = unwritten(grad_output), torch.zeros_like(maps), torch.zeros_like(rois)
    ext.prroi_pool_forward(maps, rois, output, **options)
    ext.prroi_pool_backward(grad_output, rois, grad_input, **options)
    ext.prroi_pool_coor_backward(output, grad_output, maps, rois, grad_rois, **options)
    assert_as_recorded((output, grad_input, grad_rois), (data["output"], data["grad_features"], data["grad_rois"]))


def roi_pool(maps, rois, grad_output, scale):
    options = pooled(*grad_output.shape[2:], scale)
    output, argmax, grad_input = unwritten(grad_output), unwritten(grad_output.int()), torch.zeros_like(maps)
    ext.roi_pool_forward(maps, rois, output, argmax, **options)
    ext.roi_pool_backward(grad_output, rois, argmax, grad_input, **options)
    return output, argmax, grad_input


def roi_pool_by_loops(maps, rois, grad_output, scale):
    real = maps.dtype.type

    def pixels(start, end, bin, bins, length):
        start = start * real(scale)
        size = ((end + real(1)) * real(scale) - start) / real(bins)
        first, stop = math.floor(real(bin) * size + start), math.ceil(real(bin + 1) * size + start)
        return range(max(first, 0), min(stop, length) if size > 0 else 0)

    output, argmax = np.zeros_like(grad_output), np.full(grad_output.shape, -1, np.int32)
    grad_input = np.zeros_like(maps)
    for index in np.ndindex(output.shape):
        (image, x1, y1, x2, y2), channel = rois[index[0]], index[1]
        rows = pixels(y1, y2, index[2], output.shape[2], maps.shape[2])
        columns = pixels(x1, x2, index[3], output.shape[3], maps.shape[3])
        if rows and columns:
            y, x = max(itertools.product(rows, columns), key=maps[int(image), channel].__getitem__)
            output[index], argmax[index] = maps[int(image), channel, y, x], y * maps.shape[3] + x
            grad_input[int(image), channel, y, x] += grad_output[index]
    return output, argmax, grad_input


@pytest.mark.parametrize("channels", [3, 40])
def test_roi_pool_does_not_round_the_corners(channels, device):
    rois = [
        [0, 3.2, 2.7, 17.9, 21.4],
        [1, -9, -5, 200, 8],  # beyond the map
        [1, 0, 0, 113, 27],  # in float32, seven sevenths of 57 pixels end in the 58th
        [0, 7.1, 7.1, 7.3, 7.3],
        [0, 9, 3, 8, 12],  # no width
        [1, 9.5, 12.5, 9, 3],  # reversed
        [0, 300, 300, 400, 400],
    ]
    maps = random(2, channels, 12, 60, device=device, dtype=torch.float32).mul(4).round()  # with ties
    maps[1, :, :, 57] = 99
    arguments = maps, torch.tensor(rois, device=device), random(7, channels, 3, 7, device=device, dtype=torch.float32)
    wanted = roi_pool_by_loops(*(each.cpu().numpy() for each in arguments), 0.5)
    assert (wanted[0][2, :, :2, -1] == 99).all()
    assert_close(roi_pool(*arguments, 0.5), [torch.from_numpy(each).to(device) for each in wanted])


def test_roi_pool_of_padding_broken_and_no_boxes(device):
    maps, grad_output = random(1, 2, 5, 5, device=device), random(3, 2, 2, 2, device=device)
    rois = torch.tensor([[-1, 0, 0, 3, 3], [0, 0, 0, math.inf, 3], [0, math.nan, 0, 3, 3]], device=device)
    output, _, grad_input = roi_pool(maps, rois, grad_output, 1.0)
    assert not output[0].any() and output[1:].isnan().all() and not grad_input.any()
    assert not roi_pool(maps, rois[:0], grad_output[:0], 1.0)[2].any()


def test_roi_pool_names_the_row_of_a_box_without_an_image():
    rois = torch.tensor([[0, 0, 0, 3, 3], [4, 0, 0, 3, 3]])
    with pytest.raises(ValueError, match=r"roi_pool_forward: boxes\[1, 0\] must be the index"):
        roi_pool(torch.zeros(1, 2, 5, 5), rois, torch.zeros(2, 2, 3, 3), 1.0)
