"""Where attention's Numba kernels split their work, and their two ways of reading the value."""

import math
import tracemalloc
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch

from regionops.ops.ms_deform_attn.cpu import heads
from regionops.ops.ms_deform_attn.cpu.samples import BLOCK
from regionops.runtime.cpu import copies, jit, threads
from tests.ops.ms_deform_attn.cases import problem
from tests.ops.ms_deform_attn.running import assert_as_the_reference, run
from tests.support.engines import NUMBA

MODES = "bilinear", "discrete"


@pytest.fixture
def every_thread_is_used(monkeypatch):
    monkeypatch.setattr(threads, "_ELEMENTS_PER_THREAD", 1)


def assert_same_bits(found, expected):
    assert [array.tobytes() for array in found] == [array.tobytes() for array in expected]


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("channels", [1, 7, 8, 16, 32, 91])
def test_each_width_of_vector(channels, dtype):
    """91 channels are cut into 32, 32, 16, 8, 1, 1 and 1."""
    assert_as_the_reference(NUMBA, problem(dtype=dtype, channels=channels))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("queries", [1, BLOCK - 1, BLOCK, 2 * BLOCK + 9])
@pytest.mark.parametrize("points", [(1, 0), (2, 3), (4, 4), (9, 10)])
def test_blocks_of_any_size(points, queries, mode):
    assert_as_the_reference(NUMBA, problem(points=points, queries=queries, images=1, mode=mode))


@pytest.mark.parametrize("mode", MODES)
def test_a_nan_stays_out_of_the_blocks_and_heads_that_reuse_its_scratch(mode):
    case = problem(queries=2 * BLOCK + 3, mode=mode)
    case.locations[0, [1, BLOCK + 5], 0, 1, 0, 1] = case.gradient[0, [1, BLOCK + 5], 0] = np.nan
    case.weights[0, 1, 0] = np.nan
    output, *grads = run(NUMBA, case)
    assert np.isnan(output).sum() == 2 * case.value.shape[3]
    assert all(np.isfinite(grad).all() for grad in grads)


@pytest.mark.parametrize("mode", MODES)
def test_packed_and_direct_reads_give_the_same_bits(monkeypatch, mode):
    case = problem([(40, 30), (3, 4)], queries=40, channels=41, mode=mode)  # more pixels than are copied at a time
    monkeypatch.setattr(heads, "_MIN_READS_TO_PACK", 0)
    packed = assert_as_the_reference(NUMBA, case)
    monkeypatch.setattr(heads, "_MIN_READS_TO_PACK", math.inf)
    assert_same_bits(run(NUMBA, case), packed)


def test_numpy_arrays_reversed_read_only_and_swapped():
    case = problem([(20, 30), (3, 4)], queries=BLOCK + 1, channels=9)

    def reversed_on(axes):
        return lambda array: np.broadcast_to(np.flip(np.flip(array, axes).copy(), axes), array.shape)

    for form in *map(reversed_on, [None, (0, 1, 2), 3]), lambda array: array.astype(">f4"), np.asfortranarray:
        np.testing.assert_array_equal(case.call(*map(form, case.arrays)), case.call(*case.arrays))


@pytest.mark.parametrize("head_count", [1, 3, 8])
@pytest.mark.parametrize("queries", [5, 150])
def test_every_thread_count_gives_the_same_bits(every_thread_is_used, thread_count, queries, head_count):
    case = problem([(9, 11), (4, 5)], images=1, heads=head_count, queries=queries, channels=33)
    thread_count(1)
    expected = run(NUMBA, case)
    for count in 2, 3, 7:
        thread_count(count)
        assert_same_bits(run(NUMBA, case), expected)


@pytest.mark.parametrize("channels", [16, 17])
def test_a_gradient_that_is_written_past_the_caches(channels):
    """Only whole cache lines can be, which 17 channels are not. Each image is too small to be written so."""
    case = problem([(copies.STREAMED_BYTES // 2**16, 256)], heads=2, channels=channels)
    grad_value = run(NUMBA, case)[1]
    for image in range(2):
        alone = {name: vars(case)[name][image, None] for name in ("value", "locations", "weights", "gradient")}
        assert alone["value"].nbytes < copies.STREAMED_BYTES <= grad_value.nbytes
        assert_same_bits([run(NUMBA, replace(case, **alone))[1]], [grad_value[image]])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_backward_scratch_is_smaller_than_the_arrays_on_any_number_of_threads(
    every_thread_is_used, thread_count, dtype
):
    case = problem([(60, 60)], 4, dtype, images=1, heads=3, queries=1000, channels=32)
    arrays = [torch.from_numpy(array).requires_grad_() for array in case.arrays]
    output, grad_output = case.call(*arrays), torch.from_numpy(case.gradient)
    torch.autograd.grad(output, arrays, grad_output, retain_graph=True)
    thread_count(16)
    tracemalloc.start()  # it sees NumPy's arrays, which the scratch is, and not PyTorch's results
    try:
        torch.autograd.grad(output, arrays, grad_output)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 100_000 < peak < sum(array.nbytes for array in (*arrays, output))


def test_new_sizes_and_options_compile_nothing():
    run(NUMBA, problem())
    with mock.patch.object(jit, "_load_or_compile", side_effect=AssertionError("a new variant of a kernel")):
        assert_as_the_reference(NUMBA, problem([(30, 20)], 1, images=1, heads=1, channels=33))
        assert_as_the_reference(NUMBA, problem([(1, 1)] * 3, (1, 0, 5), queries=20, mode="discrete"))
        assert_as_the_reference(NUMBA, problem(like_grid_sample=True))


@pytest.mark.parametrize("width", [13, 19, 25, 167])
def test_like_grid_sample_takes_its_side_at_whole_coordinates(width):
    """Deformable DETR's initial offsets are whole pixels from a pixel's centre, but for rounding."""
    xs = ((torch.arange(width)[:, None] + 0.5) / width + torch.arange(-4, 5) / width).flatten()
    locations = torch.stack([xs, torch.full_like(xs, 0.6)], 1).requires_grad_()
    row, ones = torch.arange(1.0, width + 1) ** 2, torch.ones(1, len(xs), 1, 1, 1)
    case = problem([(1, width)], like_grid_sample=True)
    ours = case.call(row.view(1, -1, 1, 1), locations.view(*ones.shape, 2), ones)
    theirs = torch.nn.functional.grid_sample(row.view(1, 1, 1, -1), 2 * locations[None, None] - 1, align_corners=False)
    found, expected = (torch.autograd.grad(output.sum(), locations)[0][:, 0] for output in (ours, theirs))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
