"""Deformable attention on every engine, against the reference and against other implementations."""

import ml_dtypes  # noqa: F401  (it gives NumPy bfloat16)
import numpy as np
import pytest
import torch

from tests.ops.ms_deform_attn.cases import SHAPES, Problem, at_coordinates, problem
from tests.ops.ms_deform_attn.running import assert_as_the_reference, run, run_unchecked
from tests.support.engines import NUMBA, each_engine
from tests.support.marks import only, slow_in_the_interpreter
from tests.support.paths import DATA
from tests.support.tolerances import assert_close

each_mode = pytest.mark.parametrize("mode", ["bilinear", "discrete"])
slow_in_jax_and_tensorflow = only("jax", "tensorflow", engine=[])


@each_engine
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
@only("jax", "jax-portable", "tensorflow", "tensorflow-portable", dtype=["float32"])
@only("triton-interpreter", dtype=["float32", "float16"])
@only("numpy", "torch", dtype=["float32", "float64", "bfloat16"])
def test_each_type(engine, dtype):
    if dtype not in engine.dtypes:
        pytest.skip("Triton's interpreter has no bfloat16")
    assert_as_the_reference(engine, problem(dtype=dtype))


@each_engine
@pytest.mark.parametrize("weights", ["float16", "float32"])
@only("numpy", "torch", "triton-interpreter", "jax", "tensorflow", engine=[])
def test_half_precision_locations(engine, weights):
    case = problem(dtype="float16")
    case.locations, case.weights = case.locations.astype("float16"), case.weights.astype(weights)
    assert_as_the_reference(engine, case)


@each_engine
@pytest.mark.parametrize("name", ["basic", "borders", "whole_cells"])
@slow_in_the_interpreter
@slow_in_jax_and_tensorflow
def test_the_results_recorded_from_mmcv(engine, name):
    record = np.load(DATA / f"mmcv_attention_{name}.npz")
    value, *samples = names = "value", "sampling_locations", "attention_weights"
    shapes = record["value_spatial_shapes"].tolist()
    case = Problem(record[value], shapes, *(record[each] for each in samples), record["grad_output"])
    assert_close(run(engine, case), [record["output"], *(record[f"grad_{each}"] for each in names)])


@each_engine
@slow_in_the_interpreter
@slow_in_jax_and_tensorflow
def test_a_batch_of_65_maps_of_one_pixel(engine):
    """The original's CUDA extension takes only a batch that 64 divides, or a smaller one."""
    case = problem([(1, 1)], 1, images=65, queries=1, heads=1, channels=1)
    case.locations[:], case.weights[:] = 0.5, 1
    assert np.array_equal(assert_as_the_reference(engine, case)[0], case.value[:, 0])


@each_engine
@only("torch", "triton-interpreter", "jax", "tensorflow", engine=[])
def test_locations_are_not_rounded_to_the_type_of_the_value(engine):
    """float16 would make this one 901/1024, which reads 0.5."""
    case = problem([(1, 1024)], 1, "float16", images=1, queries=1, heads=1, channels=1)
    case.value[0, :, 0, 0], case.locations[:], case.weights[:] = np.arange(1024) % 2, (900.75 / 1024, 0.5), 1
    assert run(engine, case)[0].tolist() == [[[0.25]]]


@each_engine
@each_mode
@pytest.mark.parametrize("points", [(3, 1, 2), (0, 2, 0), (0, 0, 0), 0], ids=str)
@only("triton-interpreter", mode=["bilinear"], points=[(3, 1, 2)])
@only("triton-interpreter", mode=["discrete"], points=[(0, 2, 0)])
@slow_in_jax_and_tensorflow
def test_unequal_points_and_levels_with_none(engine, mode, points):
    assert_as_the_reference(engine, problem([*SHAPES, (1, 1)], points, mode=mode))


@each_engine
@pytest.mark.parametrize("empty", ["images", "queries", "heads", "channels"])
@slow_in_jax_and_tensorflow
def test_empty_arrays(engine, empty):
    assert_as_the_reference(engine, problem(**{empty: 0}))


@each_engine
@pytest.mark.parametrize(("heads", "channels"), [(1, 1), (3, 7), (2, 33), (1, 130)])
@only("triton-interpreter", channels=[7])
@slow_in_jax_and_tensorflow
def test_odd_widths_of_a_head(engine, heads, channels):
    assert_as_the_reference(engine, problem(heads=heads, channels=channels))


@each_engine
@pytest.mark.parametrize("shape", [(2, 4), (4, 2)], ids=str)
@only("triton-interpreter", shape=[(2, 4)])
@slow_in_jax_and_tensorflow
def test_the_discrete_mode_clips_each_axis_to_its_own_side(engine, shape):
    """It turns to the next pixel at a pixel's centre, half a pixel before the nearest one changes."""
    coordinates, pixels = [-np.inf, -0.25, 0, 0.75, 1, 2, 1e30], np.array([0, 0, 1, 1, 2, 3, 9])
    case = at_coordinates(shape, coordinates, coordinates, mode="discrete", channels=1)
    case.value[0, :, 0, 0], case.weights[:] = [10 * y + x for y, x in np.ndindex(shape)], 1
    expected = 10 * pixels.clip(0, shape[0] - 1)[:, None] + pixels.clip(0, shape[1] - 1)
    assert np.array_equal(assert_as_the_reference(engine, case)[0].reshape(expected.shape), expected)


@each_engine
@pytest.mark.parametrize("like_grid_sample", [False, True])
@slow_in_jax_and_tensorflow
def test_whole_coordinates_on_and_off_the_map(engine, like_grid_sample):
    case = at_coordinates((2, 4), range(-2, 6), range(-2, 4), like_grid_sample=like_grid_sample)
    results = assert_as_the_reference(engine, case)
    if engine.has_gradients:
        at_minus_one = results[2].reshape(6, 8, 2)[2, 1, 0]
        assert bool(at_minus_one) == like_grid_sample


@each_engine
@pytest.mark.parametrize("like_grid_sample", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@only("triton-interpreter", dtype=["float32"], like_grid_sample=[True])
@slow_in_jax_and_tensorflow
def test_rounding_decides_the_slope_at_a_pixels_centre(engine, dtype, like_grid_sample):
    """A new module samples there, and on a side that is no power of two it misses by a bit either way."""
    if like_grid_sample and (engine.name, dtype) == ("triton-interpreter", "float64"):
        pytest.skip("Triton's interpreter rounds a float64 fma twice")
    case = at_coordinates((3, 19), range(-1, 19), [0, 1], dtype=dtype, like_grid_sample=like_grid_sample)
    slopes = case.expected()[2]
    assert_as_the_reference(engine, case)
    case.like_grid_sample = not like_grid_sample
    assert abs(case.expected()[2] - slopes)[0, 1:20].max() > 1


def test_like_grid_sample_is_like_grid_sample():
    case = at_coordinates((2, 4), np.arange(-2, 6, 0.5), np.arange(-2, 4, 0.5), like_grid_sample=True)
    value, locations, weights = tensors = [torch.tensor(array, requires_grad=True) for array in case.arrays]
    maps, grid = value.view(1, 2, 4, -1).permute(0, 3, 1, 2), 2 * locations[:, :, 0, 0] - 1
    samples = torch.nn.functional.grid_sample(maps, grid, align_corners=False)
    output = samples[..., 0].transpose(1, 2) * weights[:, :, 0, 0]
    expected = output.detach(), *torch.autograd.grad(output, tensors, torch.tensor(case.gradient))
    assert_close(run(NUMBA, case), expected)


@each_engine
@each_mode
@only("jax", "tensorflow", "triton-interpreter", mode=["bilinear"])
def test_a_nan_location_spoils_only_its_head_and_an_infinite_one_is_off_the_map(engine, mode):
    case = problem(mode=mode)
    case.locations[0, 1, 0, 1, 0, 0] = case.locations[1, 2, 1, 0, 1, 1] = np.nan
    case.locations[0, 0, :, :, 0] = [[np.inf, 0.5], [0.5, -np.inf]]
    case.locations[1, 0, :, :, 1] = [[3e38, -3e38], [2.0**31, 0.5]]
    is_spoilt = np.zeros(case.gradient.shape, bool)
    is_spoilt[0, 1, :4] = is_spoilt[1, 2, 4:] = True
    case.gradient[is_spoilt] = np.nan
    output, *gradients = assert_as_the_reference(engine, case)
    assert np.array_equal(np.isnan(output), is_spoilt) and all(np.isfinite(each).all() for each in gradients)


@each_engine
@slow_in_jax_and_tensorflow
def test_a_sample_off_its_level_reads_nothing_of_the_others(engine):
    case = problem([(2, 2), (3, 5), (2, 2)], (0, 4, 0))
    case.value[:, :4] = case.value[:, -4:] = case.value[1] = np.nan
    results = run(engine, case)
    assert_close([result[0] for result in results], [result[0] for result in case.expected()])
    assert np.isfinite(results[0][0]).all()


@each_engine
@slow_in_jax_and_tensorflow
def test_the_weight_of_a_sample_off_its_level_is_not_used(engine):
    case = problem()
    case.locations[:, :, :, 0] = 5
    expected = case.expected()
    case.weights[:, :, :, 0] = np.nan, np.inf
    assert_close(run(engine, case), expected)


@each_engine
@pytest.mark.parametrize(("weight", "gradient"), [(2.0**-27, 2.0**15), (2.0**17, 2.0**-10)])
@slow_in_jax_and_tensorflow
def test_weights_beyond_the_range_of_a_float16_value(engine, weight, gradient):
    case = at_coordinates((2, 2), [0.5], [0.5], dtype="float16")
    case.value[:], case.gradient[:], case.weights = gradient, gradient, np.full(case.weights.shape, weight, "float32")
    output, *gradients = run(engine, case)
    assert (output == weight * gradient).all() and (not gradients or (gradients[0] == weight * gradient / 4).all())


@each_engine
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@only("numpy", "triton-interpreter", dtype=["int32"])
@slow_in_jax_and_tensorflow
def test_shapes_that_cannot_be_read_beforehand(engine, dtype):
    case = problem()
    assert_close(run_unchecked(engine, case, np.array(SHAPES, dtype)), case.expected())


HOSTILE_SHAPES = {
    "too-few": [(3, 5), (3, 2)],
    "too-many": [(3, 5), (4, 200)],
    "zero": [(23, 1), (0, 7)],
    "negative": [(-3, -5), (4, 2)],
    "cancelling": [(5, 5), (-1, 2)],
    "product-wraps": [(2**16, 2**16), (23, 1)],
    "largest": [(2**31 - 1, 2**31 - 1), (11, 2)],
    "side-wraps": [(2**32 + 3, 5), (4, 2)],
    "product-wraps-in-int64": [(2**32, 2**32), (23, 1)],
    "sum-wraps": [*[(2**15, 2**15)] * 4, (23, 1)],
}


@each_engine
@each_mode
@pytest.mark.parametrize("name", HOSTILE_SHAPES)
@only("triton-interpreter", mode=["bilinear"], name=["too-many", "side-wraps", "sum-wraps"])
@slow_in_jax_and_tensorflow
def test_unread_shapes_that_do_not_add_up_give_nan_and_no_gradient(engine, mode, name):
    shapes = np.array(HOSTILE_SHAPES[name])
    if "jax" in engine.name:  # which has no int64
        shapes = shapes.clip(None, 2**31 - 1)
    case = problem([(24 - len(shapes), 1), *[(1, 1)] * (len(shapes) - 1)], mode=mode)
    output, *gradients = run_unchecked(engine, case, shapes)
    assert np.isnan(output).all() and not any(gradient.any() for gradient in gradients)
