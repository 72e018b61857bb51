"""`multiscale_roi_align`."""

import numpy as np
import pytest
import torch
import torchvision

import regionops.torch
from regionops import multiscale_roi_align
from tests.ops.roi_align.multiscale import CANONICAL, SCALES, expected, level_of, problem, run
from tests.support.engines import ENGINES, NUMBA, TRITON, each_kernel, from_torch, name_of, to_torch
from tests.support.marks import only
from tests.support.tolerances import assert_close


@pytest.mark.parametrize("engine", ENGINES, ids=name_of)
@pytest.mark.parametrize("options", [{"sampling_ratio": 2}, {"sampling_ratio": 0, "aligned": True}], ids=str)
@pytest.mark.only("jax-portable", options=[{"sampling_ratio": 2}])
def test_each_box_is_pooled_from_its_level(engine, options):
    maps, boxes, gradient = problem(0)
    assert [*map(level_of, boxes[:3])] == [0, 1, 2]
    assert_close(run(engine, maps, boxes, gradient, **options), expected(maps, boxes, gradient, **options))


@each_kernel
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
@only(dtype=["float16"])
def test_other_types_channels_last(engine, dtype):
    if dtype not in engine.dtypes:
        pytest.skip("the interpreter has no bfloat16")
    maps, boxes, gradient = problem(1, dtype, channels=8, count=4)
    moved = [array.transpose(0, 2, 3, 1) for array in (*maps, gradient)]
    results = run(engine, moved[:-1], boxes, moved[-1], layout="NHWC")
    assert_close([array.transpose(0, 3, 1, 2) for array in results], expected(maps, boxes, gradient, sampling_ratio=2))


@each_kernel
@pytest.mark.parametrize("first", range(3))
@pytest.mark.parametrize("count", [4, 150], ids=["as they lie", "copied"])
@only("triton-interpreter", count=[4])
def test_each_level_has_strides_of_its_own(engine, first, count):
    if "interpreter" in engine.name and count > 4 and first:
        pytest.skip("slow in the interpreter")
    forms = [
        lambda tensor: tensor,
        lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
        lambda tensor: tensor.mT.contiguous().mT,
    ]
    maps, boxes, gradient = problem(2, channels=8, count=count)
    boxes[8:, 0] = -1
    tensors = [forms[level - first](to_torch(each, engine.device)).requires_grad_() for level, each in enumerate(maps)]
    with engine.context():
        output = multiscale_roi_align(tensors, to_torch(boxes, engine.device), (2, 3), SCALES, **CANONICAL)
        gradients = torch.autograd.grad(output, tensors, to_torch(gradient, engine.device))
    assert_close([*map(from_torch, (output, *gradients))], expected(maps, boxes, gradient, sampling_ratio=2))
    assert gradients[(1 + first) % 3].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("engine", [each for each in ENGINES if "torch" in each.name or each is TRITON], ids=name_of)
@pytest.mark.parametrize("sampling_ratio", [2, 0])
def test_padding_broken_and_reversed_boxes_and_levels_without_any(engine, sampling_ratio):
    maps, boxes, gradient = problem(3, count=6)
    boxes[1:] = (-1, 0, 0, 30, 30), (0, 0, 0, np.inf, 9), (1, np.nan, 0, 9, 9), (0, 20, 0, 0, 20), (1, 20, 20, 0, 0)
    gradient[1:4] = np.nan
    pooled, *gradients = run(engine, maps, boxes, gradient, sampling_ratio=sampling_ratio)
    assert not pooled[1].any() and np.isnan(pooled[2:4]).all() and not gradients[1].any()
    good = [0, 4, 5]
    assert_close([pooled[good], *gradients], expected(maps, boxes[good], gradient[good], sampling_ratio=sampling_ratio))


@each_kernel
def test_no_boxes(engine):
    maps, boxes, gradient = problem(4)
    assert_close(run(engine, maps, boxes[:0], gradient[:0]), [gradient[:0], *(0 * each for each in maps)])


@pytest.mark.parametrize("first_level", [2, 3])
def test_agreement_with_torchvision(device, first_level):
    torch.manual_seed(first_level)
    levels = range(first_level, 6)
    maps = [torch.randn(2, 40, 640 >> k, 832 >> k, dtype=torch.float64, device=device).requires_grad_() for k in levels]
    corners, sides = 300 * torch.rand(2, 400, 2), 8 * 100 ** torch.rand(2, 400, 2)
    sides[:, :3] = torch.tensor([112.0, 224, 448])[:, None]
    boxes = list(torch.cat([corners.round(), corners.round() + sides], 2).to(device, torch.float64))
    pooler = torchvision.ops.MultiScaleRoIAlign([*map(str, levels)], 7, 2)
    theirs = pooler(dict(zip(pooler.featmap_names, maps, strict=True)), boxes, [(640, 832)])
    ours = regionops.torch.MultiScaleRoIAlign(7, [2.0**-k for k in levels])(maps, boxes)
    grad_output = torch.randn_like(ours)
    torch.testing.assert_close(*([each, *torch.autograd.grad(each, maps, grad_output)] for each in (ours, theirs)))


def test_one_level_is_roi_align_and_a_missing_level_leaves_its_boxes_to_the_finer_one():
    maps, boxes, _ = problem(5)
    finest = regionops.roi_align(maps[0], boxes, 2, SCALES[0], 2)
    np.testing.assert_array_equal(multiscale_roi_align(maps[:1], boxes, 2, SCALES[:1]), finest)
    found = multiscale_roi_align(maps[::2], boxes, 2, SCALES[::2], **CANONICAL)
    np.testing.assert_array_equal(found[:2], finest[:2])
    np.testing.assert_array_equal(found[2:3], regionops.roi_align(maps[2], boxes[2:3], 2, SCALES[2], 2))


def test_gradients_repeat_bit_for_bit_whatever_the_thread_count(device, thread_count):
    maps, boxes, gradient = problem(6, channels=130, count=1500)
    runs = []
    for threads in 1, 2, 7:
        thread_count(threads)
        runs.append([each.tobytes() for each in run(NUMBA if device == "cpu" else TRITON, maps, boxes, gradient)])
    assert runs[0] == runs[1] == runs[2]


def test_a_level_that_is_frozen_gets_no_gradient(device):
    maps, boxes, gradient = problem(7)
    tensors = [to_torch(each, device).requires_grad_(level == 1) for level, each in enumerate(maps)]
    output = multiscale_roi_align(tensors, to_torch(boxes, device), (2, 3), SCALES, **CANONICAL)
    output.backward(to_torch(gradient, device))
    assert tensors[0].grad is None and tensors[2].grad is None
    assert_close([from_torch(tensors[1].grad)], expected(maps, boxes, gradient, sampling_ratio=2)[2:])
