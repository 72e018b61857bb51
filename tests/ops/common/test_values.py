"""`roi_align`, `prroi_pool` and `roi_pool` against the reference, on every backend in every framework."""

import numpy as np
import pytest

from tests.ops.common.cases import POOLINGS, each_pooling
from tests.ops.common.pooling import problem
from tests.ops.roi_align.cases import ADAPTIVE, ALIGN, OTHER_ALIGNS, PRECISE
from tests.ops.roi_pool.cases import MAXIMUM
from tests.support.engines import ENGINES, name_of
from tests.support.marks import only
from tests.support.tolerances import assert_close

pytestmark = pytest.mark.parametrize("engine", ENGINES, ids=name_of)


@pytest.mark.parametrize("pooling", POOLINGS + OTHER_ALIGNS, ids=name_of)
@only("jax-portable", pooling=[ALIGN])
@only("tensorflow-portable", pooling=[MAXIMUM])
@only("triton-interpreter", pooling=[ALIGN, PRECISE, MAXIMUM])
def test_random_and_awkward_boxes(engine, pooling):
    maps, boxes, gradient = problem(0, (2, 9, 11, 19), (3, 5), 0.25, awkward=True)
    results = engine(pooling, maps, boxes, (3, 5), 0.25, gradient=gradient)
    assert_close(results, pooling.expected(maps, boxes, gradient, 0.25))


@each_pooling
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
@only("triton-interpreter", pooling=[ALIGN], dtype=["float16"])
@only(dtype=["float64", "float16"])
@only(pooling=[ALIGN])
def test_other_types_are_right_to_their_rounding(engine, pooling, dtype):
    if dtype not in engine.dtypes:
        pytest.skip("Triton's interpreter has no bfloat16")
    maps, boxes, gradient = problem(1, (1, 40, 7, 9), (3, 3), 0.3, dtype)
    results = engine(pooling, maps, boxes, 3, 0.3, gradient=gradient)
    assert all(result.dtype == dtype for result in results[:2])
    assert_close(results, pooling.expected(maps, boxes, gradient, 0.3))


@each_pooling
@only("triton-interpreter", pooling=[MAXIMUM])
def test_nhwc(engine, pooling):
    maps, boxes, gradient = problem(2, (2, 9, 6, 7), (3, 5), 0.5)
    nhwc, nchw = (0, 2, 3, 1), (0, 3, 1, 2)
    results = engine(
        pooling,
        maps.transpose(nhwc).copy(),
        boxes,
        (3, 5),
        0.5,
        gradient=gradient.transpose(nhwc).copy(),
        layout="NHWC",
    )
    results = [result.transpose(nchw) if result.ndim == 4 else result for result in results]
    assert_close(results, pooling.expected(maps, boxes, gradient, 0.5))


@each_pooling
@pytest.mark.parametrize("map_shape", [(2, 9, 6, 7), (0, 9, 6, 7), (2, 9, 0, 0)], ids=str)
def test_no_boxes(engine, pooling, map_shape):
    maps, gradient = np.ones(map_shape, np.float32), np.ones((0, 9, 3, 5), np.float32)
    results = engine(pooling, maps, np.ones((0, 5), np.float32), (3, 5), gradient=gradient)
    assert_close(results, (gradient, 0 * maps, np.zeros((0, 5))))


@each_pooling
def test_padding_for_no_images(engine, pooling):
    maps, boxes, gradient = (
        np.ones((0, 9, 6, 7), "f4"),
        np.array([[-1, 0, 0, 3, 3]], "f4"),
        np.ones((1, 9, 3, 5), "f4"),
    )
    assert_close(engine(pooling, maps, boxes, (3, 5), gradient=gradient), (0 * gradient, maps, 0 * boxes))


@each_pooling
@only("triton-interpreter", pooling=[ALIGN])
def test_padding_and_broken_boxes_leave_the_others_alone(engine, pooling):
    maps, boxes, gradient = problem(3, (2, 9, 6, 7), (3, 5), 1.0, count=11)
    boxes[1, 0] = -1
    boxes[2] = -1, np.nan, 1, 6, np.inf
    boxes[3, 1], boxes[4, 3:], boxes[5, 2] = np.nan, np.inf, -np.inf
    if not engine.sees_values:
        boxes[6:10, 0] = 2, -2, 0.5, np.nan
    gradient[1:6] = np.nan
    expected = pooling.expected(maps, boxes, gradient, 1.0)
    assert not expected[0][1:3].any() and np.isnan(expected[0][3:6]).all() and np.isfinite(expected[1]).all()
    assert_close(engine(pooling, maps, boxes, (3, 5), gradient=gradient), expected)


@each_pooling
@pytest.mark.parametrize("value", [np.nan, np.inf])
@only("jax-portable", pooling=[MAXIMUM])
@only("tensorflow-portable", pooling=[PRECISE], value=[np.inf])
@only("triton-interpreter", value=[np.inf])
def test_a_bad_pixel_reaches_its_own_bins_and_no_other_box(engine, pooling, value):
    maps = np.ones((2, 9, 12, 12), np.float32)
    boxes = np.array([[0, 1, 1, 5, 5], [0, 7, 7, 11, 11], [1, 1, 1, 5, 5], [0, -9, -9, -5, -5], [-1, 0, 0, 5, 5]], "f4")
    gradient = np.ones((5, 9, 3, 5), np.float32)
    marked = maps.copy()
    marked[0, 4, 3, 3] = 1000
    clean, raised = (pooling.expected(each, boxes, gradient, 1.0)[0] for each in (maps, marked))
    maps[0, 4, 3, 3] = value
    maps[0, :, 0, 0] = 1 if pooling.options.get("aligned") else value  # an aligned box at 1 adjoins pixel 0
    (output,) = engine(pooling, maps, boxes, (3, 5))
    np.testing.assert_array_equal(output[raised > clean + 0.01], value)
    assert_close([output[1:]], [clean[1:]])
    assert_close([np.delete(output[0], 4, 0)], [np.delete(clean[0], 4, 0)])


@each_pooling
@only("triton-interpreter", pooling=[ADAPTIVE])
def test_huge_boxes(engine, pooling):
    maps, _, _ = problem(4, (1, 9, 8, 8), (3, 5), 1.0)
    boxes = np.array([[0, 0, 0, 8000, 8000], [0, -1e5, 1, 5e4, 6], [0, -3000, -4000, 5000, 4100]], np.float32)
    gradient = np.ones((3, 9, 3, 5), np.float32)
    expected = pooling.expected(maps, boxes, gradient, 1.0)
    assert_close(engine(pooling, maps, boxes, (3, 5), gradient=gradient)[:2], expected)


@each_pooling
@only("triton-interpreter", pooling=[PRECISE])
def test_the_largest_boxes_give_finite_results(engine, pooling):
    maps = np.ones((1, 9, 8, 8), np.float32)
    boxes = np.array([[0, 0, 0, 1e30, 1e30], [0, -1e30, -2e30, 1e30, 1e30], [0, -3e38, -3e38, 3e38, 3e38]], np.float32)
    results = engine(pooling, maps, boxes, (3, 5), 2.0, gradient=np.ones((3, 9, 3, 5), np.float32))
    assert all(np.isfinite(result).all() for result in results)
    if pooling in (ADAPTIVE, PRECISE):
        assert abs(results[0]).max() < 1e-30
