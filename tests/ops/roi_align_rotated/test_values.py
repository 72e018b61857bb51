"""`roi_align_rotated`, against the reference, `roi_align` and the originals."""

import json
import math
import re

import numpy as np
import pytest

import regionops
from tests.ops.common.pooling import problem
from tests.ops.roi_align_rotated import reference
from tests.ops.roi_align_rotated.cases import rotated_problem, turned
from tests.support.engines import ENGINES, NUMBA, TRITON, each_engine, each_kernel, name_of
from tests.support.marks import only
from tests.support.paths import DATA
from tests.support.tolerances import assert_close

PORTABLE = next(engine for engine in ENGINES if engine.name == "torch-portable")
each_implementation = pytest.mark.parametrize("engine", [NUMBA, TRITON, PORTABLE], ids=name_of)


def pool(engine, maps, boxes, gradient, *arguments, **options):
    return engine(
        regionops.roi_align_rotated, maps, boxes, gradient.shape[2:], *arguments, gradient=gradient, **options
    )


@each_engine
@pytest.mark.parametrize(("sampling_ratio", "aligned"), [(2, True), (-1, False), (-1, True), (3, False)])
@only("triton-interpreter", "jax-portable", "tensorflow-portable", "tensorflow-xla", aligned=[True])
def test_awkward_padding_and_broken_boxes(engine, sampling_ratio, aligned):
    maps, boxes, gradient = rotated_problem(0, (2, 5, 7, 18), (3, 2), 0.5, awkward=True)
    boxes[0, 0], boxes[1, 5], boxes[2, 3], gradient[:3] = -1, math.nan, math.inf, math.nan
    arguments = maps, boxes, gradient, 0.5, sampling_ratio, aligned
    assert_close(pool(engine, *arguments), reference.roi_align_rotated(*arguments))


@each_kernel
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_other_types(engine, dtype):
    if dtype not in engine.dtypes:
        pytest.skip("Triton's interpreter has no bfloat16")
    arguments = *rotated_problem(1, (1, 35, 6, 9), (2, 3), 0.5, dtype), 0.5, 2
    assert_close(pool(engine, *arguments, clockwise=False), reference.roi_align_rotated(*arguments, clockwise=False))


@each_implementation
@pytest.mark.parametrize(("sampling_ratio", "aligned"), [(2, True), (-1, False), (-1, True)])
@only("triton-interpreter", sampling_ratio=[2])
def test_angle_zero_is_roi_align(engine, sampling_ratio, aligned):
    maps, boxes, gradient = problem(2, (2, 3, 8, 12), (4, 2), 0.5, count=12, awkward=True)
    boxes = (4 * boxes).round() / 4
    if not aligned:  # a box that is raised to one pixel grows from its corner in one, and from its centre in the other
        boxes[:, 3:] = np.maximum(boxes[:, 3:], boxes[:, 1:3] + 2)
    expected = NUMBA(regionops.roi_align, maps, boxes, (4, 2), 0.5, sampling_ratio, aligned, gradient=gradient)
    results = pool(engine, maps, turned(boxes, 0 * boxes[:, 0]), gradient, 0.5, sampling_ratio, aligned)
    assert_close(results[:2], expected[:2])


@each_implementation
@pytest.mark.parametrize("sides", [(6, 7), (1, 40), (23, 2)])
@only("triton-interpreter", sides=[(6, 7)])
def test_boxes_far_larger_than_the_map_lose_no_sample(engine, sides):
    maps, _, gradient = problem(3, (1, 2, *sides), (2, 3), 1, count=6)
    angles = 0.3, 0, math.pi / 2, -2.4, math.pi / 4, 1e-4
    boxes = np.float32([[0, 3 + 9 * place, 2, 260, 4 + 50 * place, angle] for place, angle in enumerate(angles)])
    assert_close(pool(engine, maps, boxes, gradient), reference.roi_align_rotated(maps, boxes, gradient))


@each_implementation
def test_time_does_not_grow_with_the_box(engine):
    sides = (1e7, 1e7), (1e12, 3), (3e38, 3e38), (2, 1e20)
    boxes = np.float32([[0, 2, 2, *each, 0.7] for each in sides] + [[0, 3e38, -3e38, 3e38, 1, 3e38]])
    output, grad_input, _ = pool(engine, np.ones((1, 1, 3, 4), "f"), boxes, np.ones((5, 1, 2, 2), "f"), 2.0)
    assert output.min() >= 0 and output.max() < 1e-6 and abs(grad_input).max() < 1e-6


@each_kernel
@pytest.mark.parametrize(("images", "count"), [(2, 0), (0, 0)])
def test_no_boxes(engine, images, count):
    arrays = np.ones((images, 3, 4, 5), "f"), np.zeros((count, 6), "f"), np.ones((count, 3, 2, 2), "f")
    assert_close(pool(engine, *arrays), reference.roi_align_rotated(*arrays))


def test_a_list_and_a_padded_batch_are_rows():
    maps, boxes, _ = rotated_problem(4, (2, 3, 8, 9), (2, 2), 1, count=6)
    boxes[:, 0] = 0, 0, 0, 1, 1, -1
    expected = regionops.roi_align_rotated(maps, boxes, 2)
    np.testing.assert_array_equal(regionops.roi_align_rotated(maps, [boxes[:3, 1:], boxes[3:5, 1:]], 2), expected[:5])
    np.testing.assert_array_equal(
        regionops.to_rois(boxes[:, 1:].reshape(2, 3, 5), np.array([3, 2]), rotated=True), boxes
    )


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        (
            np.zeros((3, 5)),
            "boxes must have shape (K, 6), with rows of (image index, cx, cy, w, h, angle), got (3, 5); put",
        ),
        (np.zeros((3, 9)), "boxes must have shape (K, 6), with rows of (image index, cx, cy, w, h, angle), got (3, 9)"),
        ([np.zeros((3, 4))], "boxes[0] must have shape (K, 5), with rows of (cx, cy, w, h, angle), got (3, 4)"),
        (np.ones((3, 6)), "boxes[0, 0] must be the index of one of the 1 images"),
    ],
)
def test_wrong_boxes_are_named(boxes, message):
    with pytest.raises(ValueError, match=re.escape(f"roi_align_rotated: {message}")):
        regionops.roi_align_rotated(np.zeros((1, 1, 4, 4)), boxes, 2)


@each_kernel
@pytest.mark.parametrize(
    "name", ["mmcv_align_rotated_clockwise", "mmcv_align_rotated_unaligned_adaptive", "detectron2_align_rotated_basic"]
)
@only("triton-interpreter", name=["mmcv_align_rotated_clockwise"])
def test_recorded_results(engine, name):
    recorded = np.load(DATA / f"{name}.npz")
    options = json.loads(str(recorded["params"])) | ({} if "mmcv" in name else {"degrees": True, "clockwise": False})
    results = engine(
        regionops.roi_align_rotated, recorded["input"], recorded["rois"], gradient=recorded["grad_output"], **options
    )
    for result, key in zip(results, ("output", "grad_input"), strict=False):
        np.testing.assert_allclose(result, recorded[key], rtol=1e-4, atol=1e-4)
