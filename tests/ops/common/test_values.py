"""Every backend in every framework against the reference and against recorded results."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import reference
from cases import ADAPTIVE, ALIGN, MAXIMUM, OTHER_ALIGNS, POOLINGS, PRECISE, assert_close, problem
from engines import ENGINES, name_of

import regionops

DATA = Path(__file__).parent / "data"

pytestmark = pytest.mark.parametrize("engine", ENGINES, ids=name_of)
each_pooling = pytest.mark.parametrize("pooling", POOLINGS, ids=name_of)

# These two take seconds to compile each case, from the portable code that NumPy and PyTorch run on all cases.
# So they share out the cases of a test between them.
in_portable_jax = functools.partial(pytest.mark.only, "jax-portable")
in_tensorflow_xla = functools.partial(pytest.mark.only, "tensorflow-xla")


@pytest.mark.parametrize("pooling", POOLINGS + OTHER_ALIGNS, ids=name_of)
@in_tensorflow_xla(pooling=POOLINGS)
def test_random_and_awkward_boxes(engine, pooling):
    maps, boxes, gradient = problem(0, (2, 9, 11, 19), (3, 5), 0.25, awkward=True)
    results = engine(pooling, maps, boxes, (3, 5), 0.25, gradient=gradient)
    assert_close(results, pooling.expected(maps, boxes, gradient, 0.25))


@each_pooling
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
@in_portable_jax(pooling=[ALIGN], dtype=["bfloat16"])
@in_portable_jax(pooling=[PRECISE], dtype=["float64"])
@in_portable_jax(pooling=[MAXIMUM], dtype=["float16"])
@in_tensorflow_xla(pooling=[ALIGN], dtype=["float64"])
@in_tensorflow_xla(pooling=[PRECISE], dtype=["float16"])
@in_tensorflow_xla(pooling=[MAXIMUM], dtype=["bfloat16"])
def test_other_types_are_right_to_their_rounding(engine, pooling, dtype):
    if dtype not in engine.dtypes:
        pytest.skip("Triton's interpreter has no bfloat16")
    maps, boxes, gradient = problem(1, (1, 40, 7, 9), (3, 3), 0.3, dtype)
    results = engine(pooling, maps, boxes, 3, 0.3, gradient=gradient)
    assert all(result.dtype == dtype for result in results[:2])
    assert_close(results, pooling.expected(maps, boxes, gradient, 0.3))


@each_pooling
@in_portable_jax(pooling=[ALIGN, PRECISE])
@in_tensorflow_xla(pooling=[MAXIMUM])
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
@in_portable_jax(pooling=[ALIGN, PRECISE, MAXIMUM])
@in_tensorflow_xla(pooling=[MAXIMUM])
@in_tensorflow_xla(pooling=[PRECISE], map_shape=[(2, 9, 6, 7)])
def test_no_boxes(engine, pooling, map_shape):
    maps, gradient = np.ones(map_shape, np.float32), np.ones((0, 9, 3, 5), np.float32)
    results = engine(pooling, maps, np.ones((0, 5), np.float32), (3, 5), gradient=gradient)
    assert_close(results, (gradient, 0 * maps, np.zeros((0, 5))))


@each_pooling
@in_portable_jax(pooling=[PRECISE, MAXIMUM])
@in_tensorflow_xla(pooling=[ALIGN])
def test_padding_for_no_images(engine, pooling):
    maps, boxes, gradient = (
        np.ones((0, 9, 6, 7), "f4"),
        np.array([[-1, 0, 0, 3, 3]], "f4"),
        np.ones((1, 9, 3, 5), "f4"),
    )
    assert_close(engine(pooling, maps, boxes, (3, 5), gradient=gradient), (0 * gradient, maps, 0 * boxes))


@each_pooling
@in_portable_jax(pooling=[ALIGN, PRECISE])
@in_tensorflow_xla(pooling=[ALIGN, MAXIMUM])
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
@in_portable_jax(pooling=[ALIGN, MAXIMUM])
@in_portable_jax(pooling=[ADAPTIVE], value=[np.inf])
@in_tensorflow_xla(pooling=[PRECISE, MAXIMUM])
def test_a_bad_cell_reaches_its_own_bins_and_no_other_box(engine, pooling, value):
    maps = np.ones((2, 9, 12, 12), np.float32)
    boxes = np.array([[0, 1, 1, 5, 5], [0, 7, 7, 11, 11], [1, 1, 1, 5, 5], [0, -9, -9, -5, -5], [-1, 0, 0, 5, 5]], "f4")
    gradient = np.ones((5, 9, 3, 5), np.float32)
    marked = maps.copy()
    marked[0, 4, 3, 3] = 1000
    clean, raised = (pooling.expected(each, boxes, gradient, 1.0)[0] for each in (maps, marked))
    maps[0, 4, 3, 3] = value
    maps[0, :, 0, 0] = 1 if pooling.options.get("aligned") else value  # an aligned box at 1 adjoins cell 0
    (output,) = engine(pooling, maps, boxes, (3, 5))
    np.testing.assert_array_equal(output[raised > clean + 0.01], value)
    assert_close([output[1:]], [clean[1:]])
    assert_close([np.delete(output[0], 4, 0)], [np.delete(clean[0], 4, 0)])


@each_pooling
@in_portable_jax(pooling=[ADAPTIVE, MAXIMUM])
@in_tensorflow_xla(pooling=[PRECISE])
def test_huge_boxes(engine, pooling):
    maps, _, _ = problem(4, (1, 9, 8, 8), (3, 5), 1.0)
    boxes = np.array([[0, 0, 0, 8000, 8000], [0, -1e5, 1, 5e4, 6], [0, -3000, -4000, 5000, 4100]], np.float32)
    gradient = np.ones((3, 9, 3, 5), np.float32)
    expected = pooling.expected(maps, boxes, gradient, 1.0)
    assert_close(engine(pooling, maps, boxes, (3, 5), gradient=gradient)[:2], expected)


@each_pooling
@in_portable_jax(pooling=[ADAPTIVE, PRECISE])
@in_tensorflow_xla(pooling=[ALIGN, MAXIMUM])
def test_the_largest_boxes_give_finite_results(engine, pooling):
    maps = np.ones((1, 9, 8, 8), np.float32)
    boxes = np.array([[0, 0, 0, 1e30, 1e30], [0, -1e30, -2e30, 1e30, 1e30], [0, -3e38, -3e38, 3e38, 3e38]], np.float32)
    results = engine(pooling, maps, boxes, (3, 5), 2.0, gradient=np.ones((3, 9, 3, 5), np.float32))
    assert all(np.isfinite(result).all() for result in results)
    if pooling in (ADAPTIVE, PRECISE):
        assert abs(results[0]).max() < 1e-30


def test_precise_pooling_keeps_its_digits_in_tiny_boxes(engine):
    maps, _, gradient = problem(5, (1, 9, 8, 300), (3, 5), 1.0, count=1)
    boxes = np.array([[0, 280.25, 3.5, 280.251, 3.5001]], np.float32)
    results = engine(PRECISE, maps, boxes, (3, 5), gradient=gradient)
    assert_close(results, PRECISE.expected(maps, boxes, gradient, 1.0))


def test_half_precision_sums_in_float32(engine):
    maps, boxes = np.ones((1, 1, 128, 128), np.float16), np.array([[0, 0, 0, 128, 128]], np.float32)
    if "interpreter" in engine.name or "portable" in engine.name or "xla" in engine.name:
        maps, boxes = (maps[..., :48, :48], boxes * 48 / 128)  # they take a step a cell; 48² is past float16's 2048
    assert engine(ADAPTIVE, maps, boxes, 1)[0].item() == 1


def test_roi_pool_indices_with_ties_nans_and_infinities(engine):
    _, boxes, _ = problem(6, (2, 9, 11, 19), (3, 5), 0.25, awkward=True)
    maps = np.random.default_rng(6).choice([-1.0, -0.0, 0.0, 1.0], (2, 9, 11, 19), p=[0.3, 0.3, 0.3, 0.1]).astype("f4")
    maps[0, 0], maps[0, 1], maps[1, 2, ::3, ::4], maps[1, 3, 2:, 5] = np.nan, -np.inf, np.nan, np.inf
    output, indices = engine(MAXIMUM, maps, boxes, (3, 5), 0.25, return_indices=True)
    expected = reference.roi_pool_with_indices(maps, boxes, (3, 5), 0.25)
    np.testing.assert_array_equal(indices, expected[1])
    assert indices.dtype == (np.int32 if "jax" in engine.name else np.int64)
    planes = maps[boxes[:, 0].astype(int)].reshape(len(boxes), 9, -1)
    chosen = np.take_along_axis(planes, indices.reshape(len(boxes), 9, -1), 2).reshape(indices.shape)
    for values in output, engine(MAXIMUM, maps, boxes, (3, 5), 0.25)[0]:
        np.testing.assert_array_equal(values, expected[0])
        assert (np.signbit(values) == np.signbit(chosen))[(indices >= 0) & (values == 0)].all()


def test_roi_pool_bin_edges_round_as_float32_does(engine):
    widths = np.arange(1, 120) if "interpreter" not in engine.name else np.array([21, 29, 57, 114])
    maps = np.tile(np.arange(130, dtype=np.float32), (1, 1, 1, 1))
    boxes = np.array([[0, 0, 0, width - 1, 0] for width in widths], np.float32)
    for ramp in maps, -maps:
        (output,) = engine(MAXIMUM, ramp, boxes, (1, 7))
        np.testing.assert_array_equal(output, reference.roi_pool_with_indices(ramp, boxes, (1, 7), 1.0)[0])


def test_the_original_precise_pooling(engine):
    record = np.load(DATA / "prroi_fractional.npz")
    options = json.loads(str(record["params"]))
    size = options["pooled_height"], options["pooled_width"]
    arguments = record["features"], record["rois"], size, options["spatial_scale"]
    results = engine(regionops.prroi_pool, *arguments, gradient=record["grad_output"])
    assert_close(results, (record["output"], record["grad_features"], record["grad_rois"]))


@pytest.mark.parametrize("case", ["basic", "edges", "float_edges", "ties"])
@in_portable_jax(case=["basic", "float_edges"])
@in_tensorflow_xla(case=["float_edges", "ties"])
def test_mxnet_roi_pooling(engine, case):
    record = np.load(DATA / f"mxnet_roi_pooling_{case}.npz")
    options, maps, boxes = json.loads(str(record["params"])), record["data"], record["rois"]
    boxes[(boxes[:, 0] < 0) | (boxes[:, 0] >= len(maps)), 0] = -1  # MXNet takes any such box for padding
    arguments = maps, boxes, options["pooled_size"], options["spatial_scale"]
    if case == "float_edges" and "interpreter" in engine.name:
        pytest.skip("takes a minute in the interpreter, where the test of bin edges above covers the same")
    results = engine(regionops.roi_pool, *arguments, gradient=record["grad_output"])
    np.testing.assert_array_equal(results[0], record["output"])
    assert_close(results, (record["output"], record["grad_data"]))
