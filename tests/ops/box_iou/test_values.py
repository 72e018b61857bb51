"""`box_iou`, against torchvision and the reference."""

import math

import numpy as np
import pytest
import torch
import torchvision

import regionops
from tests.ops.box_iou import reference
from tests.ops.box_iou.running import each_implementation, overlaps
from tests.ops.nms.cases import awkward, clustered
from tests.support.drawing import SCATTERED, assert_same
from tests.support.engines import each_engine, each_kernel
from tests.support.marks import only
from tests.support.tolerances import assert_close

MODES = "iou", "iof", "giou", "diou", "ciou"
TORCHVISION = {
    "iou": torchvision.ops.box_iou,
    "giou": torchvision.ops.generalized_box_iou,
    "diou": torchvision.ops.distance_box_iou,
    "ciou": torchvision.ops.complete_box_iou,
}


def box_iou(engine, *arguments, **options):
    return overlaps(engine, regionops.box_iou, *arguments, **options)


@each_implementation
@pytest.mark.parametrize("mode", TORCHVISION)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@only("triton-interpreter", dtype=["float32"])
def test_values_and_gradients_are_torchvisions(engine, mode, dtype):
    boxes, grad_output = np.split(clustered(0, 70, dtype)[0], [37]), np.random.default_rng(0).normal(size=(37, 33))
    tensors = [torch.tensor(each, requires_grad=True) for each in boxes]
    output = TORCHVISION[mode](*tensors)
    expected = [
        each.detach().numpy() for each in (output, *torch.autograd.grad(output, tensors, torch.tensor(grad_output)))
    ]
    results = box_iou(engine, *boxes, grad_output, mode=mode)
    assert_close(results, expected)
    if mode != "ciou":  # whose arctangent is each library's own
        assert_same(results[:1], expected[:1])


@each_implementation
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("pixel_offset", [0, 1])
@pytest.mark.parametrize("aligned", [False, True])
@only("triton-interpreter", pixel_offset=[1], mode=["iof", "ciou"])
def test_shared_sides_and_empty_reversed_and_broken_boxes(engine, mode, pixel_offset, aligned):
    boxes = awkward(0, 2 * 2 * 21)[0].reshape(2, 2, 21, 4)
    if mode == "ciou":  # the reference has no derivative of `atan(w / 0)`
        boxes[..., 3] += 0.5 * (boxes[..., 3] - boxes[..., 1] + pixel_offset == 0)
    boxes[1, :, :4] = boxes[0, :, :4]
    boxes[0, 0, 5, 1], boxes[1, 0, 6, 2], boxes[1, 1, 7, 0] = math.nan, math.inf, -math.inf
    options = {"mode": mode, "pixel_offset": pixel_offset, "aligned": aligned}
    (output,) = reference.box_iou(*boxes, **options)
    grad_output = np.where(np.isfinite(output), np.random.default_rng(0).normal(size=output.shape), math.nan)
    expected = reference.box_iou(*boxes, grad_output, **options)
    assert all(np.isfinite(gradient).all() and gradient.any() for gradient in expected[1:])
    assert_close(box_iou(engine, *boxes, grad_output, strides=[SCATTERED] * 3, **options), expected)


@each_engine
def test_ciou_in_every_framework(engine):
    boxes = np.split(clustered(1, 20)[0], [9])
    boxes[1][0] = boxes[0][0]
    grad_output = np.random.default_rng(0).normal(size=(9, 11))
    assert_close(box_iou(engine, *boxes, grad_output, mode="ciou"), reference.box_iou(*boxes, grad_output, mode="ciou"))


@each_implementation
def test_a_flat_prediction_has_a_gradient_in_ciou(engine):
    flat, nearly_flat, target = [[1, 2, 5, 2]], np.float64([[1, 2, 5, 2 + 1e-9]]), [[0, 3, 6, 7]]
    expected = reference.box_iou(nearly_flat, target, np.ones((1, 1)), mode="ciou")
    assert_close(box_iou(engine, flat, target, [[1]], mode="ciou"), expected)


@each_kernel
@pytest.mark.parametrize(("rows", "columns"), [(0, 3), (3, 0), (1, 1), (3, 700), (150, 2)])
def test_any_number_of_boxes(engine, rows, columns):
    boxes = np.split(clustered(2, rows + columns)[0], [rows])
    grad_output = np.random.default_rng(0).normal(size=(rows, columns))
    assert_close(box_iou(engine, *boxes, grad_output, mode="giou"), reference.box_iou(*boxes, grad_output, mode="giou"))


@each_implementation
@pytest.mark.parametrize(("first", "second"), [((2, 3), (2, 3)), ((2, 1), (3,)), ((), (2,)), ((0,), (1,))])
def test_leading_axes_broadcast(engine, first, second):
    boxes = [clustered(3, math.prod(batch) * 4)[0].reshape(*batch, 4, 4) for batch in (first, second)]
    grad_output = np.random.default_rng(0).normal(size=(*np.broadcast_shapes(first, second), 4, 4))
    expected = reference.box_iou(*boxes, grad_output, mode="diou")
    assert_close(box_iou(engine, *boxes, grad_output, strides=[SCATTERED] * 3, mode="diou"), expected)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [("int64", "uint8", "float32"), ("float16", "bfloat16", "float32"), ("float32", "float64", "float64")],
)
def test_the_result_is_never_narrower_than_float32(device, first, second, result):
    boxes = torch.tensor([[0, 0, 250, 250], [0, 0, 250, 100]], device=device)
    with torch.autocast(device, torch.bfloat16):
        output = regionops.box_iou(boxes.to(getattr(torch, first)), boxes.to(getattr(torch, second)))
    torch.testing.assert_close(output.cpu(), torch.tensor([[1, 0.4], [0.4, 1]], dtype=getattr(torch, result)))


@pytest.mark.parametrize("mode", MODES)
def test_forward_mode_agrees_with_the_backward_kernels(mode):
    boxes = torch.tensor(awkward(1, 16, np.float64)[0]).reshape(2, 8, 4)
    boxes[..., 3] += 0.5
    boxes[0, 0, 0] = math.nan

    def function(boxes):
        return regionops.box_iou(*boxes, mode=mode)

    torch.testing.assert_close(torch.func.jacfwd(function)(boxes), torch.autograd.functional.jacobian(function, boxes))
