"""Running out of memory, and not running out of it."""

import functools
import gc
import sys
from unittest import mock

import numpy as np
import pytest
import torch

from regionops.frameworks.torch import execution
from tests.support.case import collect
from tests.support.every_operator import WITH_KERNELS, step, tensors
from tests.support.isolation import isolated, mapped_and_resident_bytes, memory_cap
from tests.support.marks import on_linux

pytestmark = on_linux

ROOM = 256 << 20


def calls(name, device):
    """The families' `HUGE_RESULTS`, or `HUGE_SCRATCH`, of which some fail in the caller's thread and some in others."""

    def ones(*shape):
        return torch.ones(1, device=device).expand(shape)

    return [functools.partial(call, ones) for call in collect(name)]


@isolated
def test_running_out_of_memory_raises_and_the_next_call_works():
    given = tensors(0, height=60, width=70, count=200)
    expected = step(given)
    with memory_cap(ROOM):
        for call in *calls("HUGE_RESULTS", "cpu"), *calls("HUGE_SCRATCH", "cpu"):
            with pytest.raises((MemoryError, RuntimeError), match=r"Unable to allocate|can't allocate memory"):
                call()
        assert torch.equal(step(given), expected)


@pytest.mark.gpu
@isolated
def test_running_out_of_gpu_memory_raises_and_the_next_call_works():
    given = tensors(0, "cuda")
    expected = step(given)
    torch.cuda.set_per_process_memory_fraction(ROOM / torch.cuda.get_device_properties(0).total_memory)
    for call in calls("HUGE_RESULTS", "cuda"):
        with pytest.raises(torch.OutOfMemoryError):
            call()
        assert torch.equal(step(given), expected)


@pytest.mark.slow
@isolated
def test_ten_thousand_calls_of_changing_shapes_compile_nothing_and_keep_nothing(device):
    random = np.random.default_rng(0)

    def held_after(total):
        for seed in range(-(-total // len(WITH_KERNELS))):
            images, height, width, count = random.integers((1, 3, 3, 1), (4, 24, 24, 40)).tolist()
            step(tensors(seed, device, images=images, height=height, width=width, count=count))
            assert max(len(execution.plans), len(execution._host_plans)) <= execution._MAX_PLANS
        execution.plans.clear()
        execution._host_plans.clear()
        gc.collect()
        return np.array([mapped_and_resident_bytes()[1], sys.getallocatedblocks(), torch.cuda.memory_allocated()])

    step(tensors(0, device))
    # A kernel that is not yet in memory is first looked for on disk.
    with mock.patch("regionops.runtime.cache.load", side_effect=AssertionError("a new kernel is needed")):
        before = held_after(1500)
        host_bytes, objects, device_bytes = held_after(10_000) - before
    # One object that each call kept would be five times as many. CUDA loads PyTorch's kernels as shapes ask for them.
    assert objects < 2000 and device_bytes == 0, (objects, device_bytes)
    assert host_bytes < (64 if device == "cuda" else 16) << 20, host_bytes
