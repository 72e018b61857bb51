"""What the convolution's Numba and Triton kernels must both do: agree with torchvision, on any size and strides."""

import numpy as np
import pytest
import torch

from tests.ops.deform_conv.cases import ARRAYS, DEPTHWISE, LAYERS, PLAIN, WIDE, problem
from tests.ops.deform_conv.running import (
    assert_agrees_with_torchvision,
    assert_close,
    random_problem,
    run,
    run_tensors,
    skip_in_the_interpreter,
)
from tests.support.drawing import PORTABLE
from tests.support.engines import NUMBA, TRITON, each_kernel, from_torch, name_of, to_torch
from tests.support.marks import slow_in_the_interpreter
from tests.support.strides import REARRANGEMENTS


@each_kernel
@pytest.mark.parametrize("layer", LAYERS, ids=name_of)
def test_random_geometry_agrees_with_torchvision(engine, layer):
    skip_in_the_interpreter(engine)
    assert_agrees_with_torchvision(engine, random_problem(np.random.default_rng(layer.outputs), layer))


@pytest.mark.parametrize("layer", [PLAIN, DEPTHWISE, WIDE], ids=name_of)
@pytest.mark.parametrize("size", [(1, 67, 93), (37, 9, 11)], ids=str)
def test_large_maps_and_large_batches(device, layer, size):
    assert_agrees_with_torchvision(NUMBA if device == "cpu" else TRITON, problem(layer, size))


@pytest.mark.parametrize("layer", [PLAIN, DEPTHWISE, WIDE], ids=name_of)
@pytest.mark.parametrize("size", [(1, 120, 130), (21, 25, 30)], ids=str)
def test_results_repeat_bit_for_bit_whatever_the_thread_count(device, layer, size, thread_count):
    case, runs = problem(layer, size), []
    for threads in 1, 2, 7:
        thread_count(threads)
        runs.append([result.tobytes() for result in run(NUMBA if device == "cpu" else TRITON, case).values()])
    assert runs[0] == runs[1] == runs[2]


@each_kernel
@pytest.mark.parametrize("rearrangement", REARRANGEMENTS)
def test_any_strides(engine, rearrangement):
    if rearrangement != "sliced":
        skip_in_the_interpreter(engine)

    def rearranged(array):
        tensor = to_torch(array, engine.device)
        return REARRANGEMENTS[rearrangement if tensor.ndim == 4 else "sliced"](tensor)

    tensors = problem(PLAIN).map(rearranged)
    before = tensors.map(lambda tensor: from_torch(tensor).copy())
    assert_close(run_tensors(engine, tensors), before.expected())
    for name in *ARRAYS, "gradient":
        np.testing.assert_array_equal(from_torch(getattr(tensors, name)), getattr(before, name))


@pytest.mark.parametrize("engine", [NUMBA, PORTABLE, TRITON], ids=name_of)
@pytest.mark.parametrize("names", [("input",), ("offset", "weight", "mask", "gradient")], ids="+".join)
@slow_in_the_interpreter
def test_results_follow_the_memory_format_of_their_arrays(engine, names):
    if "input" not in names:
        skip_in_the_interpreter(engine)
    case = problem(PLAIN)
    tensors = case.map(lambda array: to_torch(array, engine.device)).map(REARRANGEMENTS["channels-last"], names)
    results = run_tensors(engine, tensors)
    assert_close(results, case.expected())
    for name, result in results.items():
        follows = ("input" if name == "output" else name) in names
        assert result.is_contiguous(memory_format=torch.channels_last if follows else torch.contiguous_format), name


def test_images_more_than_two_billion_elements_apart(device):
    """Only the two images are ever touched, so on the CPU the rest takes no memory."""
    engine, case = NUMBA if device == "cpu" else TRITON, problem(PLAIN, dtype="float16")
    tensors = case.map(lambda array: to_torch(array, device))
    memory = torch.empty(2**31 + 1024, dtype=torch.float16, device=device)
    tensors.input = memory.as_strided(case.input.shape, (2**31 + 16, *tensors.input.stride()[1:])).copy_(tensors.input)
    assert_close(run_tensors(engine, tensors), case.expected(), engine)
