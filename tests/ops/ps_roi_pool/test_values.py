"""Position-sensitive pooling on every backend, against the plain loop.

Most tests share a few options and channel counts, since each new one compiles kernels.
"""

import dataclasses

import numpy as np
import pytest

import regionops
import regionops.torch
from tests.ops.ps_roi_pool.cases import ADAPTIVE, DEFORM, FIXED, MXNET, POOL, WIDE, PositionSensitive
from tests.ops.ps_roi_pool.running import cases, check
from tests.support.engines import ENGINES, NUMBA, TRITON, each_engine, name_of
from tests.support.marks import only
from tests.support.tolerances import assert_close

# These run every kernel and the portable path. The other engines run the same code, and take long to trace it.
DIRECT = [engine for engine in ENGINES if engine.name.startswith(("numpy", "torch", "triton"))]
each_direct_engine = pytest.mark.parametrize("engine", DIRECT, ids=name_of)


@each_engine
@only("jax-portable")
def test_random_and_awkward_boxes(engine):
    check(engine, ADAPTIVE, *ADAPTIVE.problem(0, images=1, sides=(4, 9), awkward=True))


@each_direct_engine
@cases(POOL, MXNET, FIXED, DEFORM)
def test_the_other_rules(engine, case):
    check(engine, case, *case.problem(1, images=2 if case is DEFORM else 1, sides=(4, 7), awkward=True))


@pytest.mark.parametrize("engine", [NUMBA, *DIRECT[3:]], ids=name_of)
@pytest.mark.parametrize(
    ("case", "dtype"),
    [(DEFORM, "float64"), (ADAPTIVE, "float64"), (DEFORM, "float16"), (POOL, "bfloat16")],
    ids=lambda value: getattr(value, "name", value),
)
@only(dtype=["float64", "float16"])
@only("triton-interpreter", dtype=["float16"])
def test_other_types_are_right_to_their_rounding(engine, case, dtype):
    if dtype not in engine.dtypes:
        pytest.skip("Triton's interpreter has no bfloat16")
    arrays, gradient = case.problem(2, images=1, sides=(4, 5), scale=0.3, dtype=dtype)
    arrays[1][3, 1] = np.nan
    results = case.run(engine, arrays, gradient, scale=0.3)
    assert [result.dtype for result in results] == [array.dtype for array in (arrays[0], *arrays)]
    assert_close(results, case.expected(arrays, gradient, 0.3))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_offsets_may_have_another_type_than_the_maps(device, dtype):
    arrays, gradient = DEFORM.problem(3)
    arrays[2] = arrays[2].astype(dtype)
    results = DEFORM.run(NUMBA if device == "cpu" else TRITON, arrays, gradient)
    assert results[3].dtype == dtype
    assert_close([*results[:3], results[3].astype(min(dtype, "float32"))], DEFORM.expected(arrays, gradient))


@each_direct_engine
@cases(ADAPTIVE, DEFORM, WIDE)
@only(case=[ADAPTIVE, DEFORM])
def test_nhwc(engine, case):
    arrays, gradient = case.problem(4, images=1, sides=(4, 5), count=3)
    moved = [np.moveaxis(array, 1, 3).copy() if array.ndim == 4 else array for array in (*arrays, gradient)]
    results = case.run(engine, moved[:-1], moved[-1], layout="NHWC")
    results = [np.moveaxis(result, 3, 1) if result.ndim == 4 else result for result in results]
    assert_close(results, case.expected(arrays, gradient))


@each_direct_engine
@pytest.mark.parametrize("missing", ["boxes", "images", "pixels", "channels"])
def test_empty_inputs(engine, missing):
    case = dataclasses.replace(DEFORM, channels=0) if missing == "channels" else DEFORM
    arrays, gradient = case.problem(7, sides=(3, 4), count=0 if missing in ("boxes", "pixels") else 2)
    if missing == "images":
        arrays[0], arrays[1][:, 0] = arrays[0][:0], -1
    if missing == "pixels":
        arrays[0] = arrays[0][:, :, :0, :0]
    assert_close(case.run(engine, arrays, gradient), [0 * array for array in (gradient, *arrays)])


@each_direct_engine
@cases(POOL, DEFORM)
@only("triton-interpreter", case=[POOL])
def test_padding_and_broken_boxes_leave_the_others_alone(engine, case):
    arrays, gradient = case.problem(8, images=1, sides=(4, 5), count=11)
    boxes = arrays[1]
    boxes[1, 0], boxes[2] = -1, (-1, np.nan, 1, 6, np.inf)
    boxes[3, 1], boxes[4, 3:], boxes[5, 2] = np.nan, np.inf, -np.inf
    if not engine.sees_values:
        boxes[6:10, 0] = 1, -2, 0.5, np.nan
    for array in gradient, *arrays[2:]:
        array[1:6] = np.nan
    expected = case.expected(arrays, gradient)
    assert not expected[0][1:3].any() and np.isnan(expected[0][3:6]).all() and np.isfinite(expected[1]).all()
    assert_close(case.run(engine, arrays, gradient), expected)


@each_engine
def test_hostile_offsets(engine):
    arrays, gradient = DEFORM.problem(0, images=1, sides=(4, 5), count=7)
    offset = arrays[2]
    hostile = np.random.default_rng(9).random(offset.shape) < 0.3
    offset[hostile] = np.resize([np.nan, np.inf, -np.inf, 1e30, -1e30, 3e38, 2.0**31, -(2.0**32)], hostile.sum())
    spoiled = np.isnan(DEFORM.expected(arrays, gradient)[0])
    gradient[spoiled] = np.nan
    expected = DEFORM.expected(arrays, gradient)
    assert 0 < spoiled.mean() < 0.2 and all(np.isfinite(each).all() for each in expected[1:])
    assert_close(DEFORM.run(engine, arrays, gradient), expected)


@each_direct_engine
def test_no_offsets_are_zero_offsets(engine):
    arrays, gradient = DEFORM.problem(10, images=1, sides=(4, 5))
    expected = DEFORM.expected([*arrays[:2], 0 * arrays[2]], gradient)
    assert_close(DEFORM.run(engine, arrays[:2], gradient), expected)


@each_direct_engine
@cases(POOL, ADAPTIVE, DEFORM)
@only("triton-interpreter", case=[POOL, DEFORM])
def test_huge_boxes(engine, case):
    """The first three are checked. For the rest, no loop over their samples would end."""
    arrays, gradient = case.problem(11, images=1, sides=(3, 4), count=6)
    arrays[1][:3, 1:] = [0, 0, 8000, 8000], [-1e5, 1, 5e4, 6], [-3000, -4000, 5000, 4100]
    arrays[1][3:, 1:] = [0, 0, 1e30, 1e30], [-1e30, -2e30, 1e30, 1e30], [-3e38, -3e38, 3e38, 3e38]
    gradient[3:] = 0
    results = case.run(engine, arrays, gradient)
    assert all(np.isfinite(result).all() for result in results)
    expected = case.expected([arrays[0], *(array[:3] for array in arrays[1:])], gradient[:3])
    assert_close([results[0][:3], *results[1:2]], expected)


@each_direct_engine
@cases(POOL, ADAPTIVE, DEFORM)
def test_a_bad_pixel_reaches_just_the_bins_that_give_it_weight(engine, case):
    arrays, gradient = case.problem(12, images=1, sides=(4, 5), count=8)
    clean = case.expected(arrays, gradient)[0]
    arrays[0][0, :, 1, 2] += 1000
    reached = case.expected(arrays, gradient)[0] != clean
    arrays[0][0, :, 1, 2] = np.inf
    assert 0 < reached.mean() < 1
    assert_close(case.run(engine, arrays, None), [np.where(reached, np.inf, clean)])


@each_direct_engine
def test_parts_round_as_float32_does(engine):
    """Bin 13 of 22 reads part 12. More positions than bins leave some channels unread."""
    case = PositionSensitive(
        "", regionops.deform_ps_roi_pool, (1, 22), {"group_size": (2, 1), "sample_per_part": 1}, 1, 1
    )
    arrays, gradient = case.problem(13, images=1, sides=(4, 5), count=1)
    arrays[1][0, 1:] = 2, 2, 6, 6
    expected = case.expected(arrays, gradient)
    assert expected[3][..., 12].any() and not expected[3][..., 13].any() and not expected[1][:, 1].any()
    assert_close(case.run(engine, arrays, gradient), expected)
