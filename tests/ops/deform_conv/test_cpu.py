"""Where the convolution's Numba kernels split their work."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest

from regionops.ops.deform_conv.cpu import layer as cpu_layer
from regionops.ops.deform_conv.cpu import split_k
from regionops.runtime.cpu import jit
from tests.ops.deform_conv.cases import DEPTHWISE, LAYERS, PLAIN, WIDE, Layer, problem
from tests.ops.deform_conv.running import assert_agrees_with_torchvision, assert_close, random_problem, run, run_tensors
from tests.support.drawing import PORTABLE
from tests.support.engines import NUMBA, name_of, to_torch
from tests.support.marks import only


@pytest.mark.parametrize("seed", range(50))
def test_random_layers_agree_with_torchvision(seed):
    random = np.random.default_rng(seed)
    channels = int(random.choice([1, 3, 8, 12, 20, 32, 48, 66, 96, 160]))
    divisors = [size for size in range(1, channels + 1) if channels % size == 0]
    groups, offset_groups = (int(random.choice(divisors)) if random.random() < 0.6 else 1 for _ in range(2))
    outputs = groups * int(random.choice([1, 2, 3, 4, 8, 17, 40] if groups < 9 else [1, 1, 2, 4]))
    kernel = tuple(random.integers(1, 5, 2).tolist())
    layer = Layer("random", channels, outputs, kernel, groups, offset_groups, *random.random(2) < 0.7)
    case = random_problem(random, layer)
    assert_agrees_with_torchvision(NUMBA, case)
    if seed % 3 == 0:
        assert_agrees_with_torchvision(PORTABLE, case)


@pytest.mark.parametrize("layer", [PLAIN, WIDE], ids=name_of)
def test_numpy_arrays_reversed_read_only_and_swapped(layer):
    case = problem(layer)

    def reversed_view(array):
        return np.broadcast_to(np.flip(np.flip(array).copy()), array.shape)

    for form in reversed_view, lambda array: array.astype(">f4"), np.asfortranarray:
        np.testing.assert_array_equal(case.call(**case.map(form).arrays()), case.call(**case.arrays()))


@pytest.fixture
def chunks_of_few_images(monkeypatch):
    """Makes the CPU cut small problems as it does large ones."""
    monkeypatch.setattr(cpu_layer, "_CHUNK_BYTES", 1 << 17)
    monkeypatch.setattr(split_k, "_MIN_POSITIONS_PER_SPLIT", 5)


@pytest.mark.parametrize("layer", [PLAIN, DEPTHWISE, WIDE], ids=name_of)
@pytest.mark.parametrize("spread", [0, 0.3, 1, 8])
def test_the_cpu_gives_each_split_the_rows_that_it_reaches(chunks_of_few_images, layer, spread):
    case = problem(layer, (7, 23, 7), stride=(2, 1), padding=(3, 1), dilation=(2, 1))
    case.offset *= spread
    case.offset[2, 0, 5, 5], case.offset[4, 0, 0, 0], case.offset[5, ::2] = -9, 22, 100
    assert_agrees_with_torchvision(NUMBA, case)


def test_cpu_scratch_stops_growing_with_the_batch(chunks_of_few_images, thread_count):
    def peak(images):
        tensors = problem(WIDE, (images, 20, 20)).map(to_torch)
        tracemalloc.start()  # it sees NumPy's arrays, which the scratch is, and not PyTorch's results
        try:
            run_tensors(NUMBA, tensors)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    thread_count(1)
    run(NUMBA, problem(WIDE))
    assert 100_000 < peak(40) < 1.1 * peak(4)


def test_the_cpu_compiles_nothing_for_new_sizes():
    run(NUMBA, problem(PLAIN))
    with mock.patch.object(jit, "_load_or_compile", side_effect=AssertionError("a new variant of a kernel")):
        for layer in LAYERS:
            case = problem(layer, (3, 4, 9), stride=(2, 3))
            assert_close(run(NUMBA, case, ["offset"], layout="NHWC"), case.expected())


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@only(dtype=["float32", "float64"])
def test_each_width_of_vector_on_the_cpu(dtype):
    """45 channels are cut into 32, 8, 4 and 1, and the gradient of their offsets is summed over two blocks."""
    case = problem(Layer("every-width", 90, 22, (1, 2), groups=2, offset_groups=2), dtype=dtype)
    assert_close(run(NUMBA, case), case.expected())


def test_offsets_that_reach_far_join_the_cpu_jobs(monkeypatch):
    made, split = [], split_k.split_positions
    monkeypatch.setattr(split_k, "_PLANE_BYTES", 0)
    monkeypatch.setattr(split_k, "split_positions", lambda *given: made.append(split(*given)) or made[-1])
    case = problem(PLAIN, (1, 120, 130))
    case.offset[:, 0, :, 0], case.offset[:, 0, :, 1] = -200, 200
    assert_agrees_with_torchvision(NUMBA, case)
    assert len(made[0].rows) == 4
