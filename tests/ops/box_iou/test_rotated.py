"""`box_iou_rotated`, against exact polygon clipping, and against the originals where those are right."""

import functools
import json
import math

import numpy as np
import pytest
import torch

import regionops
from tests.ops.box_iou import reference
from tests.ops.box_iou.running import each_implementation, overlaps
from tests.support.drawing import SCATTERED, assert_same, on_threads
from tests.support.engines import NUMBA, TRITON, each_engine, each_kernel
from tests.support.marks import only
from tests.support.paths import DATA
from tests.support.rotated_boxes import hard_pairs, scattered
from tests.support.tolerances import assert_close

DETECTRON2 = {"degrees": True, "clockwise": False}


def box_iou(engine, *arguments, **options):
    return overlaps(engine, regionops.box_iou_rotated, *arguments, **options)


@functools.cache
def hard_problem(mode, degrees):
    boxes = hard_pairs(np.random.default_rng(degrees), 1500)
    if degrees:
        for each in boxes:
            each[:, 4] = np.degrees(each[:, 4].astype(np.float64)).round(5)
    (exact,) = reference.box_iou_rotated(*boxes, aligned=True, mode=mode, degrees=degrees)
    assert 0.4 < (exact > 0.01).mean() < 0.8
    return boxes, exact


@each_engine
@pytest.mark.parametrize(("mode", "degrees"), [("iou", False), ("iof", True)])
def test_hard_pairs_are_within_a_millionth(engine, mode, degrees):
    (first, second), exact = hard_problem(mode, degrees)
    both_orders = np.vstack([first, second]), np.vstack([second, first])
    output, swapped = np.split(box_iou(engine, *both_orders, aligned=True, mode=mode, degrees=degrees)[0], 2)
    np.testing.assert_allclose(output, exact, rtol=0, atol=1e-6)
    assert output.min() == 0 and output.max() == 1
    if mode == "iou":
        assert_same([output], [swapped])


@each_kernel
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_all_pairs_have_the_bits_of_numba_row_by_row(engine, dtype):
    """Comparing bounds first must lose no pair, however thin or far away."""
    first, second = hard_pairs(np.random.default_rng(2), 2 * 70, dtype)
    first, second = first.reshape(2, 70, 5), second.reshape(2, 70, 5)[:, :67]
    pairs = np.broadcast_arrays(first[:, :, None], second[:, None])
    assert_same(box_iou(engine, first, second), box_iou(NUMBA, *(each.copy() for each in pairs), aligned=True))


@each_implementation
@pytest.mark.parametrize(
    ("first", "second", "options", "expected"),
    [
        ((10, 60, 300, 110, 0.49), (10, 60, 301, 110, 0.49), {}, 300 / 301),
        ((900, 600, 1e-6, 1e-6, 0.5), (70, 60, 260, 40, 0.92), {}, 0),
        ((0, 0, 1, 1, 0.8), (0, 0, 2, 1, 0.8), {}, 0.5),
        ((0, 0, 5, 9, 65), (0, 0, 9, 5, 155), DETECTRON2, 1),
        ((0, 0, 4, 5, 61), (0, 0, 4, 5, 241), DETECTRON2, 1),
        ((3, 3, 1e-4, 1e-4, 1), (3, 3, 1e-4, 1e-4, 1), {}, 1),
        ((0, 0, -2, -2, 0), (0, 0, 2, 2, 0), {}, 0),
        ((0, 0, 0, 2, 0), (0, 0, 0, 2, 0), {}, 0),
        ((0, 0, 1e-8, 1e-8, 0), (0, 0, 1, 1, 0), {"mode": "iof"}, 0),
        ((400, 1, 1e-3, 1e-5, 2), (0, 0, 1000, 1000, 0.1), {"mode": "iof"}, 1),
        ((0, 0, 2, 2, 0), (2, 0, 2, 2, 90), {"degrees": True}, 0),
        ((1e30, 0, 2, 2, 1e30), (1e30, 0, 2, 2, 1e30), {}, 1),
    ],
)
def test_cases_that_other_libraries_get_wrong(engine, first, second, options, expected):
    (output,) = box_iou(engine, [first], [second], **options)
    assert output.item() == (expected if expected in (0, 0.5, 1) else pytest.approx(expected, abs=1e-7))


@functools.cache
def gradient_problem(dtype, aligned, **options):
    random = np.random.default_rng(3)
    first, second = (
        scattered(random, 2 * rows, 60, dtype=dtype).reshape(2, rows, 5) for rows in (5, 5 if aligned else 3)
    )
    first[..., 4] *= 60 if options.get("degrees") else 1
    first[0, 0, 2], first[0, 1, 4], second[1, 0, 0] = -first[0, 0, 2], math.nan, math.inf
    (output,) = reference.box_iou_rotated(first, second, aligned=aligned, **options)
    grad_output = np.where(np.isnan(output), math.nan, random.normal(size=output.shape)).astype(dtype)
    return (first, second, grad_output), reference.box_iou_rotated(first, second, grad_output, aligned, **options)


@each_implementation
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("options", [{}, {"mode": "iof", **DETECTRON2}], ids=["iou", "iof"])
@only("triton-interpreter", dtype=["float32"])
def test_gradients_with_empty_and_broken_boxes(engine, dtype, aligned, options):
    arrays, expected = gradient_problem(dtype, aligned, **options)
    assert_close(box_iou(engine, *arrays, strides=[SCATTERED] * 3, aligned=aligned, **options), expected)


@each_implementation
def test_gradients_of_parallel_boxes(engine):
    """Where an edge lies on the other's outline it counts half, so equal boxes have none."""
    first = np.float32([[0, 0, 4, 2, 0], [0, 0, 4, 2, 30], [5, 5, 4, 2, 90], [0, 0, 4, 2, 0], [1, 1, 4, 2, 30]])
    second = np.float32([[1, 0.5, 4, 2, 0], [0, 0, 4, 2, 30], [5, 6, 4, 3, 180], [0, 0, 2, 2, 0], [1, 1, 2, 4, 120]])
    options = {"aligned": True, "degrees": True}
    results = box_iou(engine, first, second, np.ones(5), **options)
    assert_close(results, reference.box_iou_rotated(first, second, np.ones(5), **options))
    assert not results[1][[1, 4]].any() and not results[2][[1, 4]].any()


@each_kernel
@pytest.mark.parametrize(("rows", "columns"), [(0, 3), (3, 0), (2, 150), (70, 40)])
def test_any_number_of_boxes_on_any_number_of_threads(engine, rows, columns):
    random = np.random.default_rng(4)
    arrays = scattered(random, rows), scattered(random, columns), random.normal(size=(rows, columns))
    pairs = np.broadcast_arrays(arrays[0][:, None], arrays[1][None])
    output, first, second = box_iou(NUMBA, *(each.astype(np.float64) for each in pairs), arrays[2], aligned=True)
    results = box_iou(engine, *arrays)
    assert_close(results, [output, first.sum(1), second.sum(0)])
    if engine is not TRITON:
        with on_threads(3):
            assert_same(box_iou(engine, *arrays), results)


@each_implementation
def test_boxes_that_do_not_overlap_pass_on_no_infinite_gradient(engine):
    """As from `-log(iou)`. The second pair's upright bounds overlap."""
    first, second = np.float32([[0, 0, 4, 2, 0]] * 2), np.float32([[100, 0, 4, 2, 1], [3, 2, 4, 1, -0.8]])
    assert not any(each.any() for each in box_iou(engine, first, second, np.full(2, -math.inf, "f"), aligned=True))


@each_implementation
def test_a_float64_angle_of_many_turns(engine):
    arrays = np.float64([[0, 0, 10, 2, 1e6]]), np.float64([[0, 0, 10, 2, 0]])
    np.testing.assert_allclose(box_iou(engine, *arrays)[0], reference.box_iou_rotated(*arrays)[0], atol=1e-9)


@pytest.mark.parametrize("order", [2, 3])
def test_nested_reverse_mode_by_one_argument(order):
    boxes, other = torch.tensor([[[1, 1, 5, 3, 0.3]], [[2, 1, 4, 4, 1]]], dtype=torch.float64)
    derivatives = [lambda boxes: regionops.box_iou_rotated(boxes, other).sum()]
    for _ in range(order):
        derivatives.append(lambda boxes, lower=derivatives[-1]: torch.func.grad(lower)(boxes).sum())
    change = derivatives[-2](boxes + 1e-6) - derivatives[-2](boxes - 1e-6)
    torch.testing.assert_close(derivatives[-1](boxes), change / 2e-6, rtol=1e-6, atol=1e-8)


def test_derivatives_of_the_frameworks_own_are_right_for_parallel_boxes_too():
    boxes = torch.tensor(
        [[[0, 0, 4, 2, 0], [1, 1, 5, 3, 0.3]], [[1, 0.5, 4, 2, 0], [2, 1, 4, 4, 1]]], dtype=torch.float64
    )

    def total(boxes):
        return regionops.box_iou_rotated(*boxes).sum()

    def along(function):
        return lambda boxes: torch.func.jvp(function, (boxes,), (direction,))[1]

    direction, step = torch.rand(boxes.shape, dtype=boxes.dtype, generator=torch.Generator().manual_seed(0)), 1e-6
    torch.testing.assert_close(torch.func.grad(total)(boxes), torch.autograd.functional.jacobian(total, boxes))
    for function in along(total), along(along(total)):
        change = function(boxes + step * direction) - function(boxes - step * direction)
        torch.testing.assert_close(along(function)(boxes), change / (2 * step), rtol=1e-6, atol=1e-8)


@each_kernel
@pytest.mark.parametrize("name", ["mmcv_iou_pairwise", "mmcv_iou_aligned_iof_anticlockwise", "detectron2_iou_pairwise"])
def test_recorded_overlaps(engine, name):
    recorded = np.load(DATA / f"{name}.npz")
    prefix, options = ("b", json.loads(str(recorded["params"]))) if "mmcv" in name else ("", DETECTRON2)
    (output,) = box_iou(engine, recorded[f"{prefix}boxes1"], recorded[f"{prefix}boxes2"], **options)
    np.testing.assert_allclose(output, recorded["output"], rtol=0, atol=1e-5)


@each_kernel
def test_mmcvs_recorded_gradients(engine):
    recorded = np.load(DATA / "mmcv_diff_iou_basic.npz")
    results = box_iou(engine, recorded["box1"], recorded["box2"], recorded["grad_output"], aligned=True)
    for result, name in zip(results, ("output", "grad_box1", "grad_box2"), strict=True):
        np.testing.assert_allclose(result, recorded[name], rtol=1e-4, atol=1e-4)
