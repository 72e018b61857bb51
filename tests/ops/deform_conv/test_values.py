"""Deformable convolution on every backend in every framework, against the reference and recorded results."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from regionops.ops.deform_conv.api import deform_conv2d
from tests.ops.deform_conv.cases import ARRAYS, BARE, DEPTHWISE, LAYERS, NARROW, PLAIN, STRADDLING, Problem, problem
from tests.ops.deform_conv.running import assert_close, run, runs_triton, skip_in_the_interpreter
from tests.support.engines import ENGINES, NumPy, Torch, each_engine, name_of
from tests.support.marks import only, slow_in_the_interpreter
from tests.support.paths import DATA

COMPILED_PORTABLE = "jax-portable", "jax-gpu-portable", "tensorflow-portable"
# JAX and TensorFlow run the same code as these, and compile it anew for each shape.
each_implementation = pytest.mark.parametrize(
    "engine", [engine for engine in ENGINES if isinstance(engine, (NumPy, Torch))], ids=name_of
)


@pytest.mark.parametrize("layer", LAYERS, ids=name_of)
@each_implementation
@only("triton-interpreter", layer=[PLAIN, BARE, DEPTHWISE, NARROW])
def test_each_kind_of_layer(engine, layer):
    case = problem(layer, (2, 7, 6), stride=(2, 1), padding=(1, 2), dilation=(1, 2))
    assert_close(run(engine, case), case.expected())


@pytest.mark.parametrize("name", ["basic", "batch", "groups"])
@each_engine
@pytest.mark.only(*COMPILED_PORTABLE, name=["groups"])
def test_mxnet_modulated_convolution(engine, name):
    record = np.load(DATA / f"mxnet_modulated_conv_{name}.npz")
    options = json.loads(str(record["params"]))
    arrays = [record.get(key) for key in ("data", "offset", "weight", "bias", "mask", "output")]
    case = Problem(*arrays, *(tuple(options.get(key, (1, 1))) for key in ("stride", "pad", "dilate")))
    assert_close(run(engine, case, wanted=()), record)


@pytest.mark.parametrize(
    ("dtype", "geometry"),
    [("float16", "float32"), ("bfloat16", "bfloat16"), ("float16", "float16"), ("float64", "float64")],
)
@each_engine
@only(dtype=["float16"], geometry=["float32"])
@only(dtype=["float64"])
@only("triton-interpreter", dtype=["float16"])
def test_other_types_are_right_to_their_rounding(engine, dtype, geometry):
    if dtype not in engine.dtypes:
        pytest.skip("Triton's interpreter has no bfloat16")
    chosen = "float32" if engine.name in COMPILED_PORTABLE else "bfloat16"
    if not isinstance(engine, (NumPy, Torch)) and geometry != chosen:
        pytest.skip("slow to compile, so the adapters get bfloat16 and the compiled portable path mixed types")
    # So far along a row, a position rounded to a half type would be off by ten times the tolerance.
    case = problem(PLAIN, (1, 2, 42), geometry, stride=(1, 5))
    case = case.map(lambda array: array.astype(dtype), ("input", "weight", "bias", "gradient"))
    results = run(engine, case)
    assert all(got.dtype == (geometry if name in ("offset", "mask") else dtype) for name, got in results.items())
    assert_close(results, case.expected(), engine)


@each_implementation
def test_half_precision_sums_in_float32(engine):
    """Each sum has thousands of equal terms, and float16 would stop counting at 2048."""
    skip_in_the_interpreter(engine)
    case = problem(PLAIN, (1, 49, 52), "float16", padding=(0, 0)).map(np.ones_like)
    case.offset[:] = 0
    results = run(engine, case, wanted=("weight", "bias"))
    assert (results.pop("output") == 6 * 6 + 1).all()
    assert all((result == 48 * 50).all() for result in results.values())


@each_implementation
def test_nhwc(engine):
    case = problem(PLAIN, (2, 7, 6), stride=(2, 1), padding=(1, 2), dilation=(1, 2))
    assert_close(run(engine, case, layout="NHWC"), case.expected())


@each_engine
def test_no_images(engine):
    case = problem(PLAIN, (0, 5, 6))
    assert_close(run(engine, case), case.expected())


@each_implementation
def test_a_map_of_one_pixel(engine):
    skip_in_the_interpreter(engine)
    case = problem(PLAIN, (3, 1, 1))
    assert_close(run(engine, case), case.expected())


@each_implementation
def test_zero_offsets_and_a_mask_of_ones_make_an_ordinary_convolution(engine):
    skip_in_the_interpreter(engine)
    case = problem(STRADDLING, (2, 7, 6), stride=(1, 2), padding=(2, 1), dilation=(2, 1))
    case.offset[:], case.mask[:] = 0, 1
    names = "input", "weight", "bias"
    tensors = [torch.tensor(getattr(case, name), dtype=torch.float64, requires_grad=True) for name in names]
    output = torch.nn.functional.conv2d(*tensors, case.stride, case.padding, case.dilation, STRADDLING.groups)
    gradients = torch.autograd.grad(output, tensors, torch.tensor(case.gradient).double())
    assert_close(run(engine, case, names), {"output": output.detach(), **dict(zip(names, gradients, strict=True))})


@pytest.mark.parametrize("slope_at_border", [True, False])
@each_implementation
def test_samples_on_whole_coordinates_and_at_minus_one(engine, slope_at_border):
    case = replace(problem(BARE), slope_at_border=slope_at_border)
    case.offset[0], case.offset[1] = 0, np.round(2 * case.offset[1]) / 2
    expected = case.expected()
    # The second tap of the first row of positions reads row -1, straight above a pixel.
    assert (expected["offset"][0, 2, 0] != 0).all() if slope_at_border else not expected["offset"][0, 2, 0].any()
    assert_close(run(engine, case), expected)


@each_engine
@slow_in_the_interpreter
def test_infinite_and_huge_offsets_read_zero_and_have_no_gradient(engine):
    case = problem(PLAIN)
    far = np.random.default_rng(1).random(case.offset.shape) < 0.2
    case.offset[far] = np.resize([np.inf, -np.inf, 1e30, -1e30, 3e38, 2.0**31, -(2.0**31), 2.0**32, 2.0**64], far.sum())
    expected = case.expected()
    assert all(np.isfinite(part).all() for part in expected.values())
    results = run(engine, case)
    assert_close(results, expected)
    assert not engine.has_gradients or not results["offset"][far].any()


@each_engine
def test_a_nan_offset_reaches_what_uses_its_sample_and_nothing_else(engine):
    case = problem(PLAIN)
    broken = [(0, 0, 2, 3), (0, 3, 0, 0), (0, 2, 4, 1)]
    for place in broken:
        case.offset[place] = np.nan
    case.offset[0, 3, 4, 1] = np.inf  # the other half of the last pair
    expected, results = case.expected(), run(engine, case)
    assert np.isnan(expected["output"]).any(1).sum() == np.isnan(expected["mask"]).sum() == len(broken)
    assert np.isnan(expected["weight"]).any() and np.isfinite(expected["input"]).all()
    if engine.has_gradients:  # a broken sample's own offset gradient may be anything
        results["offset"] = np.where(np.isnan(expected["mask"]).repeat(2, 1), 0, results["offset"])
    assert_close(results, expected)


@each_engine
@slow_in_the_interpreter
def test_a_nan_pixel_reaches_only_the_samples_that_adjoin_it(engine):
    case = problem(PLAIN)
    case.input[0, 1, 0, 0] = case.input[0, 4, -1, -1] = case.input[1, 0, 2, 0] = case.input[1, 5, 0, -1] = np.nan
    expected = case.expected()
    assert 0 < np.isnan(expected["output"]).mean() < 0.5
    assert_close(run(engine, case), expected)


@each_engine
@slow_in_the_interpreter
def test_a_nan_upstream_reaches_only_the_pixels_that_its_position_reads(engine):
    if not engine.has_gradients:
        pytest.skip("NumPy has no gradients")
    case = problem(PLAIN)
    case.gradient[0, 3, 0, 0] = case.gradient[0, 0, -1, -1] = np.nan
    expected = case.expected()
    assert 0 < np.isnan(expected["input"]).mean() < 0.5
    results = run(engine, case)
    if runs_triton(engine):  # where it also fills the tiles of the map around those pixels, but no other image
        assert np.isnan(results["input"][np.isnan(expected["input"])]).all()
        results["input"], expected["input"] = results["input"][1], expected["input"][1]
    assert_close({name: results[name] for name in ("output", "input")}, expected)


@each_implementation
def test_all_samples_at_one_place(engine):
    skip_in_the_interpreter(engine)
    case = problem(BARE, (1, 6, 7))
    rows, columns = np.mgrid[:6, :7]
    for tap in range(9):
        case.offset[0, 2 * tap] = 4.25 - (rows - 1 + tap // 3)
        case.offset[0, 2 * tap + 1] = 2.5 - (columns - 1 + tap % 3)
    expected = case.expected()
    assert np.count_nonzero(expected["input"]) == 4 * BARE.channels
    assert_close(run(engine, case), expected)


@pytest.mark.parametrize("name", ARRAYS)
@each_engine
@only("triton-interpreter", name=["offset", "bias"])
def test_one_gradient_alone(engine, name):
    if not engine.has_gradients or "tensorflow" in engine.name:
        pytest.skip("this framework never asks for only some gradients")
    case = problem(PLAIN)
    results = run(engine, case, [name])
    assert name in results
    assert_close(results, case.expected())


@each_implementation
@pytest.mark.parametrize("layer", [DEPTHWISE, NARROW, STRADDLING], ids=name_of)
@only("triton-interpreter", layer=[STRADDLING])
def test_a_nan_stays_in_its_groups(engine, layer):
    case = problem(layer)
    case.offset[0, 0, 2, 3] = case.input[1, 5, 2, 2] = np.nan
    if not runs_triton(engine):  # where a NaN weight reaches the input gradient of adjacent groups too
        case.weight[-1, 0, 0, 0] = np.nan
    expected = case.expected()
    assert 0 < np.isnan(expected["output"]).mean() < 0.5
    assert_close(run(engine, case, ("input", "weight", "mask")), expected)


CASE = problem(PLAIN)


def test_offsets_and_masks_of_any_real_type():
    case = replace(CASE, offset=CASE.offset.round(), mask=(CASE.mask > 0.5).astype(np.float32))
    for offset_type, mask_type in (np.int64, bool), (np.float64, np.float16):
        arrays = case.arrays() | {"offset": case.offset.astype(offset_type), "mask": case.mask.astype(mask_type)}
        np.testing.assert_array_equal(case.call(**arrays), case.call(**case.arrays()))


def test_sizes_as_int_list_or_numpy_integer():
    case = problem(BARE, stride=(2, 2))
    arrays = case.input, case.offset, case.weight, None
    for stride, padding in (2, 1), ([2, 2], np.array([1, 1])), (np.int32(2), (np.int64(1), 1)):
        np.testing.assert_array_equal(deform_conv2d(*arrays, stride, padding), case.call(*arrays))
