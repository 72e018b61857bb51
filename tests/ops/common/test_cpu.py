"""The CPU's pooling kernels, where they change how they read, sum or write."""

import numpy as np
import pytest
from cases import ALIGN, MAXIMUM, POOLINGS, PRECISE, assert_close, problem
from engines import NUMBA, name_of
from numpy.lib.stride_tricks import as_strided

import regionops
from regionops.runtime.cpu import copies, simd
from regionops.runtime.cpu.clearing import clear
from regionops.runtime.cpu.jit import kernel
from regionops.runtime.cpu.memory import aligned_empty, as_stored


@kernel
def stream_or_copy_in_a_test(source, target, streams):
    origin, place, steps = simd.address(source), simd.address(target), simd.steps_of(target)
    if streams and copies.stream(origin, simd.steps_of(source)[1], place, steps, target.shape):
        return True
    copies.copy(origin, simd.steps_of(source), place, steps, target.shape)
    return False


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("streams", [False, True])
def test_copies_write_their_target_and_nothing_around_it(dtype, streams):
    random, streamed = np.random.default_rng(0), set()
    for channels, cells in (7, 9), (8, 15), (11, 40), (16, 16), (16, 49), (35, 17), (32, 257), (21, 530):
        source = random.normal(size=(cells, channels + 3)).astype(dtype).T[:channels]
        widened = source.astype(np.promote_types(dtype, "float32"), order="F")
        for steps in (cells, 1), (cells + 5, 1), (1, channels), (1, 64), (2 * cells, 2):
            for shift in 0, 3:
                found, expected = (aligned_empty((100 * cells + 256,), dtype) for _ in range(2))
                found[:] = expected[:] = -7
                strides = [step * found.itemsize for step in steps]
                target, wanted = (as_strided(each[shift:], source.shape, strides) for each in (found, expected))
                wanted[:] = source
                if stream_or_copy_in_a_test(widened, as_stored(target), streams):
                    streamed.add(steps[0] == 1)
                np.testing.assert_array_equal(found, expected)
    assert streamed == ({False, True} if streams else set())


@pytest.mark.parametrize("count", [1, 21, copies.STREAMED_BYTES // 4 + 21])
def test_clearing_stops_at_both_ends(count):
    values = aligned_empty((count + 6,), np.float32)
    values[:] = 1
    clear(values[3:-3], 2)
    assert not values[3:-3].any() and values.sum() == 6


@pytest.mark.parametrize("pooling", [ALIGN, MAXIMUM], ids=name_of)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_results_too_large_for_the_caches(pooling, layout):
    """A few boxes come again and again, on maps that are mostly empty, so that the oracle has little to do."""
    maps, boxes, gradient = problem(0, (1, 48, 20, 30), (7, 7), 1.0, count=8)
    boxes[:, 1:] = boxes[:, 1:].clip(0, 18)
    output, map_gradient = pooling.expected(maps, boxes, gradient, 1.0)[:2]
    repeats, margins = 225, [(0, 0), (0, 0), (0, 281), (0, 271)]
    maps, map_gradient = np.pad(maps, margins), np.pad(map_gradient, margins)
    boxes, output = np.tile(boxes, (repeats, 1)), np.tile(output, (repeats, 1, 1, 1))
    gradient = np.pad(gradient, [(0, len(boxes) - len(gradient)), (0, 0), (0, 0), (0, 0)])
    assert min(maps.nbytes, gradient.nbytes) >= copies.STREAMED_BYTES

    axes = (0, 1, 2, 3) if layout == "NCHW" else (0, 2, 3, 1)
    results = NUMBA(pooling, maps.transpose(axes), boxes, 7, gradient=gradient.transpose(axes), layout=layout)
    assert_close(results[:2], [output.transpose(axes), map_gradient.transpose(axes)])


@pytest.mark.parametrize("pooling", POOLINGS, ids=name_of)
@pytest.mark.parametrize("output_size", [(1, 1), (2, 3), (5, 4), (3, 9)], ids=str)
def test_bins_of_every_size_beside_boxes_that_miss_one_axis(pooling, output_size):
    """Samples that lie far apart skip rows, and `roi_pool` rewards small and large bins differently."""
    maps, boxes, gradient = problem(1, (1, 37, 60, 40), output_size, 1.0, count=12)
    boxes[:4, 1:] = (-30, 1, -20, 58), (2, -30, 38, -20), (1, 20, 39, 45), (5.5, 25.5, 7, 27)
    for chosen in slice(4), slice(None):
        results = NUMBA(pooling, maps, boxes[chosen], output_size, gradient=gradient[chosen])
        assert_close(results, pooling.expected(maps, boxes[chosen], gradient[chosen], 1.0))


@pytest.mark.parametrize("pooling", [ALIGN, PRECISE], ids=name_of)
@pytest.mark.parametrize(("channels", "dtype"), [(64, "float32"), (301, "float32"), (45, "float64")])
def test_channels_last_maps_with_whole_vectors_in_a_cell(pooling, channels, dtype):
    maps, boxes, gradient = problem(2, (2, channels, 9, 11), (3, 5), 1.0, dtype, awkward=True)
    expected = pooling.expected(maps, boxes, gradient, 1.0)[0]
    boxes[0, 0], boxes[1, 2], expected[0], expected[1] = -1, np.nan, 0, np.nan
    output = pooling(np.moveaxis(np.moveaxis(maps, 1, -1).copy(), -1, 1), boxes, (3, 5))
    assert_close([output], [expected])
    np.testing.assert_array_equal(output, pooling(maps, boxes, (3, 5)))


@pytest.mark.parametrize("channels", [1, 5, 37])
def test_the_first_of_equal_values_wins_even_if_they_are_infinite(channels):
    maps = np.full((1, channels, 4, 6), -np.inf, np.float32)
    maps[..., 1, 4] = maps[..., 2, 3] = 0
    indices = regionops.roi_pool(maps, np.float32([[0, 0, 1, 5, 3]]), (1, 2), return_indices=True).indices
    assert (indices == [6, 10]).all()
